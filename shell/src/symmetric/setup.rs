//! From nothing to a heap in every PE, or to the same failure in all.

use pindown_core::heap::Strategy;
use pindown_core::symmetric::{HeapDescriptor, Peer};
use pindown_core::unstable::candidates;
use pindown_hal::{Pages, Segment, error, host};

use super::memory::{Memory, Place};
use super::team::Team;
use crate::diagnostics::Fallbacks;
use crate::{Error, SegmentDescriptor, Settings, Span, Switch};

/// A multiple of every ordinary page size, so that all hosts round alike.
const UNIT: usize = 64 << 10;

/// What the PEs have told each other about their heaps.
pub(super) struct Described {
    /// How to reach each through the network.
    pub(super) peers: Vec<Peer>,
    /// The other PEs on this host, in the order of their ranks.
    pub(super) neighbours: Vec<Neighbour>,
    /// The bits that are set in any heap's address, and those that are in all.
    pub(super) base_bits: (u64, u64),
}

pub(super) struct Neighbour {
    pub(super) rank: usize,
    pub(super) segment: Option<Box<SegmentDescriptor>>,
    /// What [`Segment::id`] gave there, or nothing.
    pub(super) id: Vec<u8>,
}

/// The size and the strategy, once it is known that every PE has the same.
pub(super) fn terms(
    team: &mut Team,
    settings: &Settings,
    fallbacks: &Fallbacks,
) -> Result<(usize, Strategy), Error> {
    let (strategy, name) = match settings.strategy(fallbacks) {
        Strategy::Buddy => (Strategy::Buddy, "buddy"),
        _ => (Strategy::Tlsf, "tlsf"),
    };
    let len = settings
        .symmetric_size
        .max(1)
        .checked_next_multiple_of(UNIT)
        .filter(|&len| len as u64 <= 63 << 30);
    let len = len.ok_or_else(|| {
        error!(InvalidInput, "a symmetric heap has at most 63 GiB", "lower symmetric_size")
    });
    let is_aligned = settings
        .start_address
        .is_none_or(|start| start != 0 && start.is_multiple_of(host::page_size().bytes()));
    let len = len.and_then(|len| {
        is_aligned
            .then_some(len)
            .ok_or_else(|| error!(InvalidInput, "start_address has to be a page's start, above 0"))
    });
    let say = |len: &usize| {
        format!(
            "symmetric_size={len}, allocator={name}, check_collectives={}",
            settings.check_collectives
        )
        .into()
    };
    let (len, all) = team.share(len, say)?;
    match all.iter().position(|theirs| *theirs != all[0]) {
        None => Ok((len, strategy)),
        Some(rank) => {
            let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
            Err(error!(
                InvalidInput,
                "PE 0 has {first}, and PE {rank} has {other}", "give every PE the same"
            ))
        }
    }
}

/// The first candidate that every PE can reserve. One that has a `start_address` goes along with any.
pub(super) fn place(team: &mut Team, len: usize, settings: &Settings) -> Result<Place, Error> {
    // Room for the largest pages that a back end may use, where the address suits them.
    let page = host::huge_page_size()
        .filter(|_| settings.use_hugepages != Switch::Off)
        .map_or(UNIT, |it| it.bytes());
    let mut refuser = 0;
    for candidate in candidates(len) {
        let start = settings.start_address.unwrap_or(candidate.start());
        let roomy =
            Span::new(start, len.next_multiple_of(page)).filter(|_| start.is_multiple_of(page));
        let reserved = roomy
            .into_iter()
            .chain(Span::new(start, len))
            .find_map(|it| Pages::reserve_at(it).ok());
        let span = reserved.as_ref().map(Pages::span).or(Span::new(start, len));
        let answers =
            team.gather(&[u8::from(reserved.is_some() || settings.start_address.is_some())])?;
        match answers.iter().position(|&answer| answer == 0) {
            Some(rank) => refuser = rank,
            None => {
                let span = span.ok_or_else(|| {
                    error!(
                        InvalidInput,
                        "the heap would pass the end of the address space", "lower start_address"
                    )
                });
                return team.agree(span.map(|span| Place { span, reserved }));
            }
        }
    }
    Err(error!(
        Unavailable,
        "no address for {len} bytes is free in every PE, lastly in PE {refuser}",
        "set start_address, or raise ulimit -v"
    ))
}

/// Tells everyone about this PE's heap, unless `ready` is a failure, and hears about theirs.
pub(super) fn describe(
    team: &mut Team,
    ready: Result<&Memory, Error>,
    len: usize,
) -> Result<Described, Error> {
    let id = ready.as_ref().ok().and_then(|memory| memory.segment()).and_then(Segment::id);
    let mine = ready.and_then(|memory| {
        let rkeys: Vec<_> = memory.keys().iter().map(|keys| keys.rkey).collect();
        let segment = memory.segment().map(|segment| segment.descriptor().clone());
        let base = memory.span().start() as u64;
        let descriptor = HeapDescriptor::new(base, len as u64, host::identity(), &rkeys, segment)
            .ok_or_else(|| {
            error!(InvalidInput, "the heap cannot be described", "check start_address")
        })?;
        Ok(if memory.is_zero_based() { descriptor.zero_based() } else { descriptor })
    });
    let id = id.unwrap_or_default();
    let say = |mine: &HeapDescriptor| [&[id.len() as u8][..], &id, &mine.to_bytes()].concat();
    let (mine, all) = team.share(mine, say)?;
    // Every PE reads the same bytes, and so all fail alike.
    read_all(all, team.rank, &mine)
}

fn read_all(all: Vec<Vec<u8>>, own_rank: usize, own: &HeapDescriptor) -> Result<Described, Error> {
    let mut described = Described {
        peers: Vec::with_capacity(all.len()),
        neighbours: Vec::new(),
        base_bits: (0, u64::MAX),
    };
    for (rank, message) in all.into_iter().enumerate() {
        let parts = message.split_first().and_then(|(&len, it)| it.split_at_checked(len.into()));
        let (id, bytes) = parts.unwrap_or_default();
        let theirs = HeapDescriptor::from_bytes(bytes)
            .map_err(|error| Error::from(error).with_context(format_args!("from PE {rank}")))?;
        let peer = Peer::new(&theirs, None).filter(|_| theirs.size() == own.size());
        described.peers.push(peer.ok_or_else(|| {
            error!(Corrupt, "PE {rank} describes a heap of another size", "check the exchange")
        })?);
        let (any, all) = described.base_bits;
        described.base_bits = (any | theirs.base(), all & theirs.base());
        if rank != own_rank && theirs.node() == own.node() {
            let segment = theirs.segment().cloned().map(Box::new);
            described.neighbours.push(Neighbour { rank, segment, id: id.to_vec() });
        }
    }
    Ok(described)
}
