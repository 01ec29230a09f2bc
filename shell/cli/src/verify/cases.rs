//! The list of cases, and running it.

use pindown::{BlindSpot, Context, Monitor, Settings};

use super::calls::{Unsupported, Way};
use super::probe::{Finding, Probe};
use super::report::{Column, Outcome};
use super::{allocator, mapping, races, sharing};

type Run = fn(&mut Probe<'_>) -> anyhow::Result<()>;

const LIBC: &[Way] = &[Way::Libc];
const RAW: &[Way] = &[Way::Raw];
const EITHER: &[Way] = &[Way::Libc, Way::Raw];

/// What a case does to the pinned pages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    /// It replaces them, so the next pin has to register.
    Replaces,
    /// The same, and the kernel raises no event.
    ReplacesSilently,
    /// They may stay, and all that counts is that the data arrives.
    MayKeep,
}

use Effect::{MayKeep, Replaces, ReplacesSilently};

const CASES: &[(&str, &[Way], Effect, Run)] = &[
    ("munmap", EITHER, Replaces, mapping::unmap_all),
    ("munmap of the middle", EITHER, Replaces, mapping::unmap_middle),
    ("mmap with MAP_FIXED", EITHER, Replaces, mapping::map_over),
    ("mremap away", EITHER, Replaces, mapping::move_away),
    ("mremap with MREMAP_DONTUNMAP", EITHER, Replaces, mapping::move_and_keep),
    ("mremap onto it", EITHER, Replaces, mapping::move_onto),
    ("mremap shrinking it", EITHER, Replaces, mapping::shrink),
    ("brk shrinking the heap", EITHER, Replaces, allocator::shrink_break),
    ("MADV_DONTNEED", EITHER, Replaces, |probe| mapping::advise(probe, &[libc::MADV_DONTNEED])),
    ("MADV_DONTNEED_LOCKED", EITHER, Replaces, |probe| {
        mapping::advise(probe, &[libc::MADV_DONTNEED_LOCKED])
    }),
    ("MADV_FREE", EITHER, Replaces, |probe| mapping::advise(probe, &[libc::MADV_FREE])),
    ("MADV_GUARD_INSTALL", EITHER, ReplacesSilently, |probe| {
        mapping::advise(probe, &mapping::GUARD)
    }),
    ("posix_madvise", LIBC, Replaces, mapping::advise_through_posix),
    ("process_madvise", EITHER, Replaces, mapping::advise_own_process),
    ("madvise by io_uring", RAW, Replaces, mapping::advise_through_ring),
    ("shmat with SHM_REMAP", EITHER, ReplacesSilently, sharing::attach_over),
    ("shmdt", EITHER, ReplacesSilently, sharing::detach),
    ("MADV_REMOVE", EITHER, Replaces, sharing::remove),
    ("punching a hole in the file", LIBC, Replaces, sharing::punch_hole),
    ("truncating a shared file", LIBC, Replaces, |probe| {
        sharing::truncate(probe, libc::MAP_SHARED)
    }),
    ("truncating a private file", LIBC, Replaces, |probe| {
        sharing::truncate(probe, libc::MAP_PRIVATE)
    }),
    ("free of a large block", LIBC, Replaces, allocator::free_large),
    ("realloc of a large block", LIBC, Replaces, allocator::shrink_large),
    ("malloc_trim", LIBC, Replaces, allocator::trim),
    ("a thread's stack being reused", LIBC, Replaces, allocator::reuse_stack),
    ("mprotect and back", LIBC, MayKeep, mapping::protect),
    ("MADV_PAGEOUT", LIBC, MayKeep, |probe| mapping::advise(probe, &[libc::MADV_PAGEOUT])),
    ("fork, then a write", LIBC, MayKeep, sharing::fork),
    ("three threads reusing addresses", EITHER, MayKeep, races::reuse_addresses),
    ("a merge racing MADV_DONTNEED", EITHER, MayKeep, races::merge_while_discarding),
];

pub(super) struct Case {
    title: &'static str,
    way: Way,
    effect: Effect,
    run: Run,
}

pub(super) fn all() -> impl Iterator<Item = Case> {
    [Way::Libc, Way::Raw].into_iter().flat_map(|way| {
        let cases = CASES.iter().filter(move |case| case.1.contains(&way));
        cases.map(move |&(title, _, effect, run)| Case { title, way, effect, run })
    })
}

impl Case {
    pub(super) fn name(&self) -> String {
        format!("{}{}", if self.way == Way::Raw { "raw " } else { "" }, self.title)
    }

    fn is_blind_spot_of(&self, monitor: Monitor) -> bool {
        monitor.blind_spots().contains(&match (self.way, self.effect == ReplacesSilently) {
            (Way::Libc, false) => return false,
            (Way::Libc, true) => BlindSpot::SilentCall,
            (Way::Raw, false) => BlindSpot::RawCall,
            (Way::Raw, true) => BlindSpot::RawSilentCall,
        })
    }

    fn outcome(
        &self,
        context: &Context,
        monitor: Monitor,
        reports: bool,
    ) -> anyhow::Result<(Outcome, Option<String>)> {
        let mut probe = Probe::new(context, self.way, reports && monitor == Monitor::Manual)?;
        let result = (self.run)(&mut probe);
        let Finding { was_cached, has_hit_again, has_lost_data } = probe.finding;
        drop(probe);
        context.flush()?;
        let is_stale = has_lost_data || has_hit_again && self.effect != MayKeep;
        Ok(match result {
            _ if is_stale && self.is_blind_spot_of(monitor) => (Outcome::Blind, None),
            _ if has_lost_data => (Outcome::Stale, Some("data was lost".into())),
            _ if is_stale => (Outcome::Stale, Some("the old key was handed out again".into())),
            Err(error) if error.is::<Unsupported>() => {
                (Outcome::Unsupported, Some(error.to_string()))
            }
            Err(error) => return Err(error),
            Ok(()) => (if was_cached { Outcome::Ok } else { Outcome::PerUse }, None),
        })
    }
}

/// Under the manual monitor, each release is reported only if `reports`.
pub(super) fn run_all(settings: &Settings, reports: bool) -> Column {
    let context = match Context::open(settings) {
        Ok(context) => context,
        Err(error) => return Column::Unavailable(error.to_string()),
    };
    let outcome = |case: Case| {
        case.outcome(&context, settings.monitor, reports)
            .unwrap_or_else(|error| (Outcome::Error, Some(format!("{error:#}"))))
    };
    Column::Done(all().map(outcome).collect())
}
