//! From nothing to a heap in every PE, or to the same failure in all.

use pindown_core::heap::Strategy;
use pindown_core::symmetric::{HeapDescriptor, Peer};
use pindown_core::unstable::candidates;
use pindown_hal::{Pages, Segment, error, host};

use super::memory::{Memory, Place};
use super::team::Team;
use crate::caches::announce_release;
use crate::diagnostics::Fallbacks;
use crate::{Error, Settings, Span, Switch};

/// A multiple of every ordinary page size, so that all hosts round alike.
const UNIT: usize = 64 << 10;

/// Another PE's heap, mapped here.
#[derive(Debug)]
pub(super) struct Attached(Segment);

impl Drop for Attached {
    fn drop(&mut self) {
        announce_release(self.0.span());
    }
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
) -> Result<Vec<HeapDescriptor>, Error> {
    let mine = ready.and_then(|memory| {
        let rkeys: Vec<_> = memory.keys().iter().map(|keys| keys.rkey).collect();
        let segment = memory.segment().map(|segment| segment.descriptor().clone());
        HeapDescriptor::new(
            memory.span().start() as u64,
            len as u64,
            host::identity(),
            &rkeys,
            segment,
        )
        .ok_or_else(|| error!(InvalidInput, "the heap cannot be described", "check start_address"))
    });
    let (_, all) = team.share(mine, |descriptor| descriptor.to_bytes().to_vec())?;
    let read = |(rank, bytes): (usize, &Vec<u8>)| match HeapDescriptor::from_bytes(bytes)
        .map_err(Error::from)
    {
        Ok(descriptor) if descriptor.size() == len as u64 => Ok(descriptor),
        Ok(_) => {
            Err(error!(Corrupt, "PE {rank} describes a heap of another size", "check the exchange"))
        }
        Err(error) => Err(error.with_context(format_args!("from PE {rank}"))),
    };
    team.agree(all.iter().enumerate().map(read).collect())
}

/// Maps the heaps of the PEs on this host, as far as `attach_peers` asks.
pub(super) fn attach(
    rank: usize,
    all: &[HeapDescriptor],
    settings: &Settings,
    fallbacks: &Fallbacks,
) -> Result<Vec<(usize, Attached)>, Error> {
    let mut attached = Vec::new();
    // Each starts after itself, so that they do not all queue for one segment.
    for peer in
        (rank + 1..all.len()).chain(0..rank).filter(|&peer| all[peer].node() == all[rank].node())
    {
        let attach = || {
            let unshareable = || {
                error!(Unavailable, "the heap of PE {peer} is not shareable", "change shared_mr")
            };
            Segment::attach(all[peer].segment().ok_or_else(unshareable)?, settings.timeout)
                .inspect(Segment::accept)
        };
        let segment = fallbacks.obtain(
            settings.attach_peers,
            &format!("the memory of PE {peer} directly"),
            attach,
        )?;
        attached.extend(segment.map(|segment| (peer, Attached(segment))));
    }
    Ok(attached)
}

pub(super) fn peers(
    all: &[HeapDescriptor],
    own: (usize, Span),
    attached: &[(usize, Attached)],
) -> Result<Vec<Peer>, Error> {
    let mut mappings = vec![None; all.len()];
    attached
        .iter()
        .map(|(rank, it)| (*rank, it.0.span()))
        .chain([own])
        .for_each(|(rank, span)| mappings[rank] = Some(span));
    let peers =
        all.iter().zip(mappings).map(|(descriptor, mapping)| Peer::new(descriptor, mapping));
    peers.collect::<Option<_>>().ok_or_else(|| {
        error!(Corrupt, "a PE's segment is smaller than its heap", "check the exchange")
    })
}
