//! The list of cases, and running it.

use pindown::{
    Access, BlindSpot, Context, Device, ErrorKind, Monitor, Registrar, Settings, Switch,
};

use pindown_hal::RawCode;

use super::calls::{Unsupported, Way};
use super::probe::{Finding, PAGES, Probe, bytes};
use super::report::{Column, Outcome};
use super::{allocator, files, mapping, plugin, races, sharing};

type Run = fn(&mut Probe<'_>) -> anyhow::Result<()>;

const LIBC: &[Way] = &[Way::Libc];
const ANY: &[Way] = &[Way::Libc, Way::Syscall, Way::Inline, Way::Raw];
/// The order in which they run. Each of the last two changes the process for good.
const WAYS: [Way; 5] = [Way::Libc, Way::Syscall, Way::Inline, Way::Late, Way::Raw];

/// What a case does to the pinned pages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    /// It replaces them, so the next pin has to register.
    Replaces,
    /// It replaces them, and the kernel raises no event.
    ReplacesSilently,
    /// It takes them out of their file, which `cache_shared_mappings` promises that nobody does.
    ChangesFile,
    /// libc replaces them, and says nothing if it cannot because they are locked.
    ReplacesUnlessLocked,
    /// They may stay, and all that counts is that the data arrives.
    MayKeep,
    /// They may stay, and if they do not the kernel raises no event.
    MayMoveSilently,
    /// Threads replace them while others pin, and all that counts is that the data arrives.
    Races,
}

use Effect::{
    ChangesFile, MayKeep, MayMoveSilently, Races, Replaces, ReplacesSilently, ReplacesUnlessLocked,
};

const CASES: &[(&str, &[Way], Effect, Run)] = &[
    ("munmap", ANY, Replaces, mapping::unmap_all),
    ("munmap of the middle", ANY, Replaces, mapping::unmap_middle),
    ("mmap with MAP_FIXED", ANY, Replaces, mapping::map_over),
    ("mremap away", ANY, Replaces, mapping::move_away),
    ("mremap with MREMAP_DONTUNMAP", ANY, Replaces, mapping::move_and_keep),
    ("mremap onto it", ANY, Replaces, mapping::move_onto),
    ("mremap shrinking it", ANY, Replaces, mapping::shrink),
    ("brk shrinking the heap", ANY, Replaces, allocator::shrink_break),
    ("MADV_DONTNEED", ANY, Replaces, |probe| mapping::advise(probe, &[libc::MADV_DONTNEED])),
    ("MADV_DONTNEED_LOCKED", ANY, Replaces, |probe| {
        mapping::advise(probe, &[libc::MADV_DONTNEED_LOCKED])
    }),
    ("MADV_FREE", ANY, Replaces, |probe| mapping::advise(probe, &[libc::MADV_FREE])),
    ("MADV_GUARD_INSTALL", ANY, ReplacesSilently, |probe| mapping::advise(probe, &mapping::GUARD)),
    ("posix_madvise", LIBC, Replaces, mapping::advise_through_posix),
    ("process_madvise", ANY, Replaces, mapping::advise_own_process),
    ("madvise by io_uring", &[Way::Late], Replaces, mapping::advise_through_ring),
    ("shmat with SHM_REMAP", ANY, ReplacesSilently, sharing::attach_over),
    ("shmdt", ANY, ReplacesSilently, sharing::detach),
    ("MADV_REMOVE", ANY, Replaces, sharing::remove),
    ("a child's hole in anonymous shared memory", LIBC, ChangesFile, sharing::remove_in_child),
    ("a hole in an alias of anonymous shared memory", LIBC, ChangesFile, sharing::remove_in_alias),
    ("punching a hole in the file", LIBC, ChangesFile, sharing::punch_hole),
    ("truncating a shared file", LIBC, ChangesFile, |probe| {
        sharing::truncate(probe, libc::MAP_SHARED)
    }),
    ("truncating a private file", LIBC, ChangesFile, |probe| {
        sharing::truncate(probe, libc::MAP_PRIVATE)
    }),
    ("truncating a file in /dev/shm", LIBC, ChangesFile, |probe| {
        files::change_elsewhere(probe, files::MEMORY, libc::MAP_SHARED, files::truncate)
    }),
    ("punching a hole in a file in /dev/shm", LIBC, ChangesFile, |probe| {
        files::change_elsewhere(probe, files::MEMORY, libc::MAP_SHARED, files::punch_hole)
    }),
    ("MADV_REMOVE in another process", LIBC, ChangesFile, |probe| {
        files::change_elsewhere(probe, files::MEMORY, libc::MAP_SHARED, files::remove)
    }),
    ("truncating a file on a disk", LIBC, ChangesFile, |probe| {
        files::change_elsewhere(probe, files::DISK, libc::MAP_PRIVATE, files::truncate)
    }),
    ("munmap of a file in /dev/shm", ANY, Replaces, |probe| {
        files::replace(probe, files::MEMORY, libc::MAP_SHARED, false)
    }),
    ("munmap of a file on a disk", ANY, Replaces, |probe| {
        files::replace(probe, files::DISK, libc::MAP_PRIVATE, false)
    }),
    ("munmap under a persistent pin", LIBC, Replaces, |probe| {
        files::replace(probe, files::DISK, libc::MAP_PRIVATE, true)
    }),
    ("MADV_DONTNEED on a static array", LIBC, Replaces, files::discard_static),
    ("free of a large block", LIBC, Replaces, allocator::free_large),
    ("realloc of a large block", LIBC, Replaces, allocator::shrink_large),
    ("malloc_trim", LIBC, ReplacesUnlessLocked, allocator::trim),
    ("a thread's stack being reused", LIBC, ReplacesUnlessLocked, allocator::reuse_stack),
    ("dlclose", LIBC, Replaces, plugin::reload),
    ("madvise by code that was loaded since", &[Way::Late], Replaces, plugin::discard_in_new_code),
    ("mprotect and back", ANY, MayMoveSilently, |probe| mapping::protect(probe, libc::PROT_READ)),
    ("PROT_NONE and back", LIBC, MayMoveSilently, |probe| mapping::protect(probe, libc::PROT_NONE)),
    ("MADV_PAGEOUT", LIBC, MayKeep, |probe| mapping::advise(probe, &[libc::MADV_PAGEOUT])),
    ("fork, then a write", LIBC, MayKeep, sharing::fork),
    ("three threads reusing addresses", ANY, Races, races::reuse_addresses),
    (
        "a merge racing MADV_DONTNEED",
        &[Way::Libc, Way::Raw],
        MayKeep,
        races::merge_while_discarding,
    ),
];

/// The cases in which `disable_sbrk` keeps the pages.
const BY_MALLOC: [&str; 3] = ["free of a large block", "realloc of a large block", "malloc_trim"];

pub(super) struct Case {
    title: &'static str,
    way: Way,
    effect: Effect,
    run: Run,
}

pub(super) fn all() -> impl Iterator<Item = Case> {
    WAYS.into_iter().flat_map(|way| {
        let cases = CASES.iter().filter(move |case| case.1.contains(&way));
        cases.map(move |&(title, _, effect, run)| Case { title, way, effect, run })
    })
}

impl Case {
    pub(super) fn name(&self) -> String {
        match self.way {
            Way::Libc => self.title.into(),
            Way::Syscall => format!("{} through syscall()", self.title),
            Way::Inline => format!("inline {}", self.title),
            Way::Late | Way::Raw => format!("raw {}", self.title),
        }
    }

    /// `wanted` is the monitor that was asked for, and `at_work` the one that it has become.
    fn is_blind_spot_of(&self, wanted: Monitor, at_work: Monitor) -> bool {
        let is_silent = matches!(self.effect, ReplacesSilently | MayMoveSilently);
        let has_hooks = at_work != Monitor::Userfaultfd;
        let is_hooked = has_hooks && !matches!(self.way, Way::Late | Way::Raw);
        wanted.blind_spots().iter().any(|spot| match spot {
            BlindSpot::SilentCall => is_silent && !has_hooks,
            BlindSpot::RawSilentCall => is_silent && !is_hooked,
            BlindSpot::RawCall => !is_silent && !is_hooked,
            _ => false,
        })
    }

    fn outcome(
        &self,
        context: &Context,
        settings: &Settings,
        reports: bool,
    ) -> anyhow::Result<(Outcome, Option<String>)> {
        let monitor = settings.monitor;
        let mut probe = Probe::new(context, self.way, reports && monitor == Monitor::Manual)?;
        let result = (self.run)(&mut probe);
        let Finding { was_cached, has_hit_again, has_lost_data } = probe.finding;
        drop(probe);
        context.flush()?;
        let at_work = context.statistics()?.monitor;
        let must_miss = match self.effect {
            _ if context.device().is_on_demand(Access::REMOTE_WRITE) => false,
            _ if settings.disable_sbrk != Switch::Off && BY_MALLOC.contains(&self.title) => false,
            Replaces | ReplacesSilently | ChangesFile => true,
            ReplacesUnlessLocked => !matches!(context.device(), Device::Mlock(_)),
            MayKeep | MayMoveSilently | Races => false,
        };
        let is_stale = has_lost_data || has_hit_again && must_miss;
        Ok(match result {
            _ if is_stale && self.is_blind_spot_of(monitor, at_work) => (Outcome::Blind, None),
            _ if is_stale && self.effect == ChangesFile && settings.cache_shared_mappings => (
                Outcome::Blind,
                Some("cache_shared_mappings=on promises that nobody does that".into()),
            ),
            _ if has_lost_data => (Outcome::Stale, Some("data was lost".into())),
            _ if is_stale => (Outcome::Stale, Some("the old key was handed out again".into())),
            Err(error) if error.is::<Unsupported>() || is_over_limit(&error) => {
                (Outcome::Unsupported, Some(error.to_string()))
            }
            Err(error) => return Err(error),
            Ok(()) => (if was_cached { Outcome::Ok } else { Outcome::PerUse }, None),
        })
    }
}

/// io_uring charges a whole huge page for any part of one, which a small limit may not allow.
fn is_over_limit(error: &anyhow::Error) -> bool {
    error.downcast_ref::<pindown::Error>().is_some_and(|it| it.kind() == ErrorKind::OutOfMemory)
}

/// Runs the cases from number `first` on, until one would change the process for good, or has.
///
/// Under the manual monitor, each release is reported only if `reports`.
pub(super) fn run_from(first: usize, settings: &Settings, reports: bool) -> Column {
    let mut cases = all().skip(first).peekable();
    let is_raw = cases.peek().is_some_and(|case| case.way == Way::Raw);
    // Beforehand, so that the cases meet a monitor that knows of it.
    let _ = is_raw.then(RawCode::load);
    let context = match open(settings) {
        Ok(context) => context,
        Err(error) => return Column::Unavailable(crate::describe(&error)),
    };
    let mut outcomes = Vec::new();
    while let Some(case) = cases.next_if(|case| (case.way == Way::Raw) == is_raw) {
        let outcome = case.outcome(&context, settings, reports);
        outcomes
            .push(outcome.unwrap_or_else(|error| (Outcome::Error, Some(crate::describe(&error)))));
        if case.way == Way::Late {
            break;
        }
    }
    Column::Done(outcomes)
}

/// A context that has room for a case.
fn open(settings: &Settings) -> anyhow::Result<Context> {
    let (context, pages) = (Context::open(settings)?, pindown_hal::Pages::new(bytes(PAGES))?);
    drop(Probe::new(&context, Way::Libc, false)?.pin(pages.start().addr().get(), PAGES)?);
    context.flush()?;
    Ok(context)
}
