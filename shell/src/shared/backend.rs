//! Choosing what a shared segment is made of.

use std::path::{Path, PathBuf};

use pindown_core::Switch;
use pindown_core::shared::Backing;
use pindown_hal::launcher;
use pindown_hal::{FileSystem, Location, Pages, Segment, SegmentOptions, error, host};

use crate::diagnostics::Fallbacks;
use crate::settings::ShmBackend;
use crate::{Error, ErrorKind, SegmentStatus, Settings};

const DEFAULT_DIRECTORY: &str = "/dev/shm";
/// For the small file that goes with a SysV segment, where the other is missing.
const SPARE_DIRECTORY: &str = "/tmp";

/// Starts the name of each segment that is not the program's.
pub(crate) const OWN_PREFIX: &str = "pindown-";

/// Every directory that segments may lie under.
fn directories(settings: &Settings) -> Vec<PathBuf> {
    let defaults = [DEFAULT_DIRECTORY, SPARE_DIRECTORY].map(PathBuf::from);
    settings.shm_directory.iter().cloned().chain(defaults).collect()
}

/// Inspects each of this user's segments. It leaves out the segments that go while it looks.
pub(super) fn inspect_all(
    settings: &Settings,
    inspect: fn(&Location) -> Result<SegmentStatus, Error>,
) -> Vec<Result<SegmentStatus, Error>> {
    let is_there = |status: &Result<_, Error>| {
        !status.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound)
    };
    Location::list(&directories(settings)).iter().map(inspect).filter(is_there).collect()
}

pub(crate) fn has_huge_pages(directory: &Path) -> bool {
    FileSystem::of(directory).is_ok_and(|it| it.page_size > host::page_size())
}

/// Where `name` would be, if `backing` works here. It asks nothing that changes as segments come
/// and go, so that all the processes of a job come to the same answer.
pub(crate) fn probe(
    backing: Backing,
    job: &str,
    name: &str,
    settings: &Settings,
) -> Result<Location, Error> {
    let mut directories = directories(settings);
    directories.retain(|directory| {
        backing != Backing::Sysv
            || host::can_create_in(directory).is_ok() && !has_huge_pages(directory)
    });
    let directory = directories.first().map_or(Path::new(DEFAULT_DIRECTORY), PathBuf::as_path);
    let location = Location::new(backing, directory, job, name)?;
    let directory = location.file_system();
    host::can_create_in(directory).map_err(|cause| {
        error!(Unavailable, "cannot create files in {directory:?}: {cause}", "set shm_directory")
    })?;
    match (backing, settings.use_hugepages, has_huge_pages(directory)) {
        (Backing::Sysv, ..) => Ok(location),
        (_, Switch::On, false) => Err(error!(
            Unavailable,
            "use_hugepages is on, and {directory:?} is no hugetlbfs",
            "set shm_directory to one, or use sysv"
        )),
        (_, Switch::Off, true) => Err(error!(
            Unavailable,
            "use_hugepages is off, and {directory:?} is a hugetlbfs", "change one"
        )),
        _ => Ok(location),
    }
}

pub(crate) fn job(settings: &Settings) -> Result<String, Error> {
    settings.job.clone().map_or_else(launcher::job, Ok)
}

pub(crate) fn choose(
    name: &str,
    settings: &Settings,
    fallbacks: &Fallbacks,
) -> Result<Location, Error> {
    let job = job(settings)?;
    let candidates: &[_] = match settings.shm_backend {
        ShmBackend::Auto => &[Backing::Mmap, Backing::Posix, Backing::Sysv],
        ShmBackend::Mmap => &[Backing::Mmap],
        ShmBackend::Posix => &[Backing::Posix],
        ShmBackend::Sysv => &[Backing::Sysv],
    };
    fallbacks.first_that_works(candidates, |backing| probe(backing, &job, name, settings))
}

/// The options for a segment of `len` bytes that processes find by its name.
pub(crate) fn named(len: usize, is_exclusive: bool, settings: &Settings) -> SegmentOptions {
    let first_touch = Some(settings.first_touch).filter(|&it| it == Switch::On);
    let may_be_sysv = settings.shm_backend == ShmBackend::Auto;
    SegmentOptions { len, is_huge: false, is_exclusive, first_touch, may_be_sysv }
}

/// Opens the segment, with huge pages as far as `use_hugepages` asks and the host allows.
/// `place` gives the addresses for each attempt.
pub(crate) fn open(
    location: &Location,
    options: SegmentOptions,
    settings: &Settings,
    fallbacks: &Fallbacks,
    mut place: impl FnMut() -> Result<Option<Pages>, Error>,
    initialise: impl Fn(&Segment) -> Result<(), Error>,
) -> Result<Segment, Error> {
    let directory = location.file_system();
    if FileSystem::of(directory).is_ok_and(|it| it.is_networked) {
        fallbacks.report(error!(
            Unavailable,
            "{directory:?} is on a network file system, which is slow",
            "set shm_directory to a local one"
        ));
    }
    let mut open = |is_huge| {
        Segment::open(
            location,
            SegmentOptions { is_huge, ..options },
            place()?,
            settings.lock_timeout(),
            &initialise,
        )
    };
    let mut why_not_huge = format!("{directory:?} is no hugetlbfs");
    let segment = match (location.backing(), settings.use_hugepages) {
        (Backing::Sysv, Switch::Auto) => open(true).or_else(|error| match error.kind() {
            ErrorKind::TimedOut => Err(error),
            _ => {
                why_not_huge = error.to_string();
                open(false)
            }
        })?,
        (_, wish) => open(wish == Switch::On)?,
    };
    if segment.descriptor().backing() != location.backing() {
        let reason =
            error!(OutOfMemory, "{directory:?} had no room for the segment, so it is a SysV one");
        fallbacks.skip(location.backing(), reason);
    }
    match settings.use_hugepages {
        _ if segment.page_size() > host::page_size() => {}
        Switch::Auto => {
            fallbacks.report(error!(Unavailable, "not using huge pages: {why_not_huge}"))
        }
        Switch::On => {
            return Err(error!(
                Unavailable,
                "use_hugepages is on, and {location} was made without them",
                "use the same settings everywhere"
            ));
        }
        Switch::Off => {}
    }
    Ok(segment)
}
