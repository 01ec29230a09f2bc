//! From nothing to a heap in every PE, or to the same failure in all.

use pindown_core::heap::Strategy;
use pindown_core::symmetric::{HeapDescriptor, Peer};
use pindown_core::unstable::candidates;
use pindown_hal::{Pages, Segment, error, host};

use super::memory::{Memory, Place};
use super::team::Team;
use crate::caches::Registration;
use crate::diagnostics::Fallbacks;
use crate::{Error, SegmentDescriptor, Settings, Span, Switch};

/// A multiple of every ordinary page size, so that all hosts round alike.
const UNIT: usize = 64 << 10;

/// For all the regions of one PE together.
const MOST_KEYS: u64 = 1 << 20;

/// What the PEs have told each other about their heaps.
pub(super) struct Described {
    /// How to reach each through the network.
    pub(super) peers: Peers,
    /// The other PEs on this host, in the order of their ranks.
    pub(super) neighbours: Vec<Neighbour>,
    /// The bits that are set in any heap's address, and those that are in all.
    pub(super) base_bits: (u64, u64),
}

/// The keys of each PE's heap, and of its global variables if any PE has keys.
#[derive(Debug, Default)]
pub(super) struct Peers {
    pub(super) heaps: Vec<Peer<Box<[u64]>>>,
    pub(super) data: Vec<Peer<Box<[u64]>>>,
}

/// What one PE has said about a range of its memory.
struct Said {
    descriptor: HeapDescriptor,
    /// What [`Segment::id`] gave there, or nothing.
    id: Vec<u8>,
    peer: Peer<Box<[u64]>>,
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
        .filter(|&len| len as u64 <= 15 << 40);
    let len = len.ok_or_else(|| {
        error!(InvalidInput, "a symmetric heap has at most 15 TiB", "lower symmetric_size")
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
    let heap = ready.as_ref().map_err(Error::clone).map(|memory| {
        let span = Span::new(memory.span().start(), len).unwrap_or(memory.span());
        (span, memory.registered().map(|it| &it.heap), memory.segment())
    });
    let heaps = exchange(team, heap)?;
    // Every PE reads the same bytes, and so all fail alike.
    if let Some(rank) =
        heaps.iter().position(|it| it.descriptor.size() != heaps[0].descriptor.size())
    {
        return Err(error!(
            Corrupt,
            "PE {rank} describes a heap of another size", "check the exchange"
        ));
    }
    let mut described =
        Described { peers: Peers::default(), neighbours: Vec::new(), base_bits: (0, u64::MAX) };
    if heaps.iter().any(|it| !it.descriptor.rkeys().is_empty()) {
        let memory = ready?;
        let data = memory.registered().and_then(|it| it.data.as_ref());
        let all = exchange(team, Ok((memory.data.unwrap_or(memory.span()), data, None)))?;
        // A PE that runs another program has other variables.
        let size = all[team.rank].descriptor.size();
        let is_alike =
            all.iter().all(|it| it.descriptor.size() == size || it.descriptor.rkeys().is_empty());
        described.peers.data = all.into_iter().map(|it| it.peer).filter(|_| is_alike).collect();
    }
    let node = heaps[team.rank].descriptor.node();
    for (rank, Said { descriptor, id, peer }) in heaps.into_iter().enumerate() {
        described.peers.heaps.push(peer);
        let (any, all) = described.base_bits;
        described.base_bits = (any | descriptor.base(), all & descriptor.base());
        if rank != team.rank && descriptor.node() == node {
            let segment = descriptor.segment().cloned().map(Box::new);
            described.neighbours.push(Neighbour { rank, segment, id });
        }
    }
    Ok(described)
}

/// Tells everyone about a range of this PE's, its keys and its segment, and hears about theirs.
fn exchange(
    team: &mut Team,
    mine: Result<(Span, Option<&Registration>, Option<&Segment>), Error>,
) -> Result<Vec<Said>, Error> {
    let message = mine.and_then(|(span, registration, segment)| {
        let rkeys: Vec<_> =
            registration.iter().flat_map(|it| it.regions()).map(|it| it.keys.rkey).collect();
        let first = &rkeys[..registration.map_or(0, Registration::rails)];
        let (base, len, named) =
            (span.start() as u64, span.len() as u64, segment.map(|it| it.descriptor().clone()));
        let mut descriptor = HeapDescriptor::new(base, len, host::identity(), first, named)
            .ok_or_else(|| {
                error!(InvalidInput, "the heap cannot be described", "check start_address")
            })?;
        if registration.is_some_and(Registration::is_zero_based) {
            descriptor = descriptor.zero_based();
        }
        let (id, shift) = (
            segment.and_then(Segment::id).unwrap_or_default(),
            registration.map_or(64, Registration::shift),
        );
        Ok(([&[shift, id.len() as u8][..], &id, &descriptor.to_bytes()].concat(), rkeys))
    });
    let ((_, mut rkeys), messages) = team.share(message, |it| it.0.clone())?;
    let read = |(rank, message): (usize, &Vec<u8>)| {
        let ([shift, len], rest) =
            message.split_first_chunk().map_or(([0; 2], &[][..]), |(a, b)| (*a, b));
        let (id, bytes) = rest.split_at_checked(len.into()).unwrap_or_default();
        let descriptor = HeapDescriptor::from_bytes(bytes);
        descriptor
            .map(|it| (it, shift, id.to_vec()))
            .map_err(|it| Error::from(it).with_context(format_args!("from PE {rank}")))
    };
    let all = messages.iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    let count_of = |it: &HeapDescriptor, shift| it.key_count(shift).min(MOST_KEYS) as usize;
    // A descriptor has room only for the keys of the first region.
    let counts = all.iter().map(|(it, shift, _)| (count_of(it, *shift), it.rkeys().len()));
    rkeys.resize(counts.filter(|(all, first)| all > first).max().map_or(0, |it| it.0), 0);
    let further =
        team.gather(Vec::from_iter(rkeys.iter().map(|it| it.to_le_bytes())).as_flattened())?;
    let finish = |(rank, (descriptor, shift, id)): (usize, (HeapDescriptor, u8, _))| {
        let theirs =
            further.as_chunks().0[rank * rkeys.len()..].iter().take(count_of(&descriptor, shift));
        let keys = if rkeys.len() > descriptor.rkeys().len() {
            theirs.map(|&it| u64::from_le_bytes(it)).collect()
        } else {
            descriptor.rkeys().into()
        };
        let peer = Peer::in_parts(&descriptor, shift, keys).ok_or_else(|| {
            error!(InvalidInput, "PE {rank} has more than {MOST_KEYS} keys", "lower symmetric_size")
        })?;
        Ok(Said { descriptor, id, peer })
    };
    all.into_iter().enumerate().map(finish).collect()
}
