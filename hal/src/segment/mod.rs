//! Memory that the processes of one host share: a file, a POSIX object or a SysV segment.
#![allow(unsafe_code, reason = "vouches for the mapping")]

mod inspect;
mod location;
mod lock_file;
mod space;
mod sysv;

pub use inspect::{OwnerStatus, SegmentStatus};
pub use location::Location;
pub use space::FileSystem;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pindown_core::shared::{Attachment, Backing, SLOTS, SegmentDescriptor};
use pindown_core::{PageSize, Span, Switch};

use crate::system::memory::{fault_in, require_mapped};
use crate::{Error, ErrorKind, MemoryLimits, Pages, Process, error, host};
use lock_file::{ByteLock, LockFile};

/// Every mapping is aligned to this, unless its maker chose the address.
const ALIGNMENT: usize = 2 << 20;
/// How long a killed process may keep its locks once its memory has gone.
const DYING_TIME: Duration = Duration::from_secs(2);

/// What to make, if the segment does not exist.
#[derive(Clone, Copy, Debug)]
pub struct SegmentOptions {
    /// It is rounded up to whole pages.
    pub len: usize,
    /// For `sysv`, whether to use huge pages. A file has those of its file system.
    pub is_huge: bool,
    /// Whether it is an error if the segment exists and is alive.
    pub is_exclusive: bool,
    /// Whether each page is placed when it is first touched. `Auto` leaves it to that where it cannot
    /// end in `SIGBUS`. With `None`, as for a pool, only ordinary SysV pages are left to it.
    pub first_touch: Option<Switch>,
    /// Whether to make a SysV segment if the file system has no room for the file.
    pub may_be_sysv: bool,
}

/// One attachment of a shared segment. The last to be dropped removes the segment.
#[derive(Debug)]
pub struct Segment {
    /// Dropped before the slot, so that nothing is stored once the slot looks free.
    memory: ManuallyDrop<Pages>,
    /// Taken last, so that a segment whose maker dies halfway never looks alive.
    slot: ManuallyDrop<Option<ByteLock>>,
    page_size: PageSize,
    descriptor: SegmentDescriptor,
    lock_file: LockFile,
    timeout: Duration,
    was_placed: bool,
    /// Relaxed: it is read only in the drop.
    is_accepted: AtomicBool,
    process: &'static Process,
}

/// Maps what `lock_file` stands for, over `place` or else anywhere.
fn map(lock_file: &LockFile, place: Option<Pages>) -> Result<(Pages, PageSize), Error> {
    let failed = |cause| lock_file.location.failure("map", cause);
    let file = lock_file.file()?;
    let record =
        (lock_file.backing() == Backing::Sysv).then(|| sysv::Record::read(file)).transpose()?;
    let (len, page_size) = match record {
        Some(record) => (record.len, record.page_size),
        None => (
            file.metadata().map_err(failed)?.len().try_into().unwrap_or(usize::MAX),
            FileSystem::of_file(file).map_err(failed)?.page_size,
        ),
    };
    if len == 0 || !len.is_multiple_of(page_size.bytes()) {
        return Err(truncated(&lock_file.location));
    }
    let place = place_with(place, len, page_size, |place| {
        record.map_or_else(|| place.replace_with(file), |it| it.attach(place))
    });
    Ok((place.map_err(failed)?, page_size))
}

/// Has `replace` map `len` bytes over `place`, or else anywhere.
fn place_with(
    place: Option<Pages>,
    len: usize,
    page_size: PageSize,
    replace: impl FnOnce(&Pages) -> io::Result<()>,
) -> io::Result<Pages> {
    let place = match place {
        Some(place) => place.shortened(len).ok_or(io::ErrorKind::InvalidInput.into()),
        None => Pages::reserve(len, page_size.bytes().max(ALIGNMENT)),
    }?;
    if let Err(cause) = replace(&place) {
        // If the failure has left a hole, the addresses may be another thread's by now.
        if require_mapped(place.span()).is_err() {
            std::mem::forget(place);
        }
        return Err(cause);
    }
    Ok(place)
}

fn truncated(location: &Location) -> Error {
    error!(
        Corrupt,
        "the size of {location} has changed", "find what truncated it, and make a new one"
    )
}

/// Removes a segment that nobody has attached. The caller holds the gate.
fn remove_dead(lock_file: &LockFile) -> Result<(), Error> {
    if lock_file.backing() == Backing::Sysv {
        // Its maker may have died before doing so.
        let _ =
            lock_file.file().and_then(sysv::Record::read).inspect(sysv::Record::mark_for_removal);
    }
    lock_file.location.unlink().map_err(|cause| lock_file.location.failure("remove", cause))
}

impl Segment {
    /// Attaches the segment at `location`, or makes it if there is none that is alive. However
    /// many processes race, one makes it, and the others wait until its `initialise` has returned.
    ///
    /// It is mapped over `place`, if that is given. Call [`accept`](Self::accept) next.
    pub fn open(
        location: &Location,
        options: SegmentOptions,
        place: Option<Pages>,
        timeout: Duration,
        initialise: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let (start, mut location) = (Instant::now(), location.clone());
        let (lock_file, _gate) = loop {
            let (lock_file, gate, is_alive) = match Self::enter(&location, timeout) {
                // Another process removed the name, or its directory, in between.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && start.elapsed() < timeout
                        && location.file_system().is_dir() =>
                {
                    continue;
                }
                Ok(None) => continue,
                Ok(Some(entered)) => entered,
                Err(error) => return Err(error),
            };
            if is_alive && options.is_exclusive {
                return Err(error!(
                    Busy,
                    "{location} is in use", "choose another name or job, or attach to it"
                ));
            } else if is_alive {
                // A dying process loses a SysV segment before it loses its lock.
                match Self::hold(&lock_file) {
                    Ok(_held) => return Self::mapped(lock_file, place, timeout)?.join(),
                    Err(error) if start.elapsed() >= DYING_TIME => return Err(error),
                    Err(_) => {}
                }
            // Each maker looks only once its own file is there, so of two, one sees the other.
            } else if let Some(other) = location.namesake() {
                location.unlink().map_err(|cause| location.failure("remove", cause))?;
                location = other;
            } else {
                break (lock_file, gate);
            }
            drop((gate, lock_file));
            // It is random, since both makers may have given way.
            std::thread::sleep(Duration::from_micros(
                RandomState::new().hash_one(std::process::id()) % 2000,
            ));
        };
        let made = Self::make(lock_file, options, place, timeout);
        let made = made.and_then(|segment| initialise(&segment).and_then(|()| segment.join()));
        made.inspect(Self::accept).inspect_err(|_| _ = location.unlink())
    }

    /// Maps a SysV segment, which then outlasts its other users.
    fn hold(lock_file: &LockFile) -> Result<Option<(Pages, PageSize)>, Error> {
        (lock_file.backing() == Backing::Sysv).then(|| map(lock_file, None)).transpose()
    }

    /// Takes the gate of a file that is alive or else empty, and says which. `None` if it had to remove a dead one.
    fn enter(
        location: &Location,
        timeout: Duration,
    ) -> Result<Option<(LockFile, ByteLock, bool)>, Error> {
        let (lock_file, is_new) = match LockFile::open(location, true) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                (LockFile::open(location, false), false)
            }
            result => (result, true),
        };
        let lock_file = lock_file.map_err(|cause| location.failure("create", cause))?;
        let file = lock_file.file()?;
        let is_empty = || file.metadata().is_ok_and(|it| it.len() == 0 && it.nlink() != 0);
        let gate = lock_file.gate(timeout).inspect_err(|error| {
            if is_new && matches!(error.kind(), ErrorKind::System(_)) && is_empty() {
                let _ = location.unlink();
            }
        })?;
        let is_alive = lock_file.is_held(0..SLOTS);
        if is_alive || is_empty() {
            return Ok(Some((lock_file, gate, is_alive)));
        }
        remove_dead(&lock_file).map(|()| None)
    }

    fn make(
        lock_file: LockFile,
        options: SegmentOptions,
        place: Option<Pages>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let location = lock_file.location.clone();
        let page_size = match location.backing() {
            Backing::Sysv if options.is_huge => host::huge_page_size()
                .ok_or_else(|| error!(Unavailable, "this kernel has no huge pages"))?,
            Backing::Sysv => host::page_size(),
            _ => {
                FileSystem::of_file(lock_file.file()?)
                    .map_err(|cause| location.failure("examine", cause))?
                    .page_size
            }
        };
        let len = options.len.checked_next_multiple_of(page_size.bytes());
        let is_sparse = options.first_touch == Some(Switch::On);
        let most = if is_sparse { isize::MAX as usize } else { host::physical_bytes() };
        let len = len.filter(|len| (1..=most).contains(len)).ok_or_else(|| {
            error!(
                InvalidInput,
                ("a segment cannot have {} bytes", options.len),
                "choose from 1 to this host's memory"
            )
        })?;
        let free = FileSystem::of_file(lock_file.file()?).ok().and_then(|it| it.free_bytes);
        let is_short = page_size == host::page_size() && free.is_some_and(|free| free < len as u64);
        if location.backing() != Backing::Sysv && !(options.may_be_sysv && is_short) {
            let first_touch = options.first_touch.unwrap_or(Switch::Off);
            let was_placed = space::reserve(lock_file.file()?, len, first_touch, &location)?;
            let mut segment = Self::mapped(lock_file, place, timeout)?;
            segment.was_placed = was_placed;
            return Ok(segment);
        }
        // Ordinary SysV pages never raise `SIGBUS`. Huge ones are reserved, but a cgroup can refuse them.
        let places = match options.first_touch {
            Some(Switch::On) => false,
            wish => options.is_huge || wish == Some(Switch::Off),
        };
        if places && !options.is_huge {
            MemoryLimits::current().require_room(len)?;
        }
        let (file, record) = (lock_file.file()?, sysv::Record::create(len, page_size, is_sparse)?);
        let written = record.write(file).map_err(|cause| location.failure("write", cause));
        let segment = written.and_then(|()| Self::mapped(lock_file, place, timeout));
        record.mark_for_removal();
        let mut segment = segment?;
        if places {
            fault_in(segment.span(), page_size).map_err(|cause| {
                error!(
                    OutOfMemory,
                    ("cannot get {len} bytes in pages of {}: {cause}", page_size.bytes()),
                    "raise the cgroup's limit on them, or set use_hugepages=off"
                )
            })?;
        }
        segment.was_placed = places;
        Ok(segment)
    }

    /// Attaches the segment that `descriptor` names. Call [`accept`](Self::accept) next.
    pub fn attach(descriptor: &SegmentDescriptor, timeout: Duration) -> Result<Self, Error> {
        let location = Location::of(descriptor);
        let lock_file =
            LockFile::open(&location, false).map_err(|cause| location.failure("attach", cause))?;
        let _gate = lock_file.gate(timeout)?;
        if lock_file.identity != descriptor.identity() || !lock_file.is_held(0..SLOTS) {
            return Err(location.failure("attach", io::ErrorKind::NotFound.into()));
        }
        let segment = Self::mapped(lock_file, None, timeout)?.join()?;
        if segment.descriptor == *descriptor { Ok(segment) } else { Err(truncated(&location)) }
    }

    /// What lets another process [`map_by_id`](Self::map_by_id) it even once its name is removed.
    /// Only a SysV segment has that. It ends in [`ipc_namespace`](Self::ipc_namespace).
    pub fn id(&self) -> Option<Vec<u8>> {
        let file =
            self.lock_file.file().ok().filter(|_| self.descriptor.backing() == Backing::Sysv)?;
        let record = sysv::Record::read(file).ok()?.to_bytes();
        Some([record.as_flattened(), &Self::ipc_namespace()?].concat())
    }

    /// What the ids of this process's SysV segments count in. In another, the same id is another segment.
    pub fn ipc_namespace() -> Option<[u8; 8]> {
        let namespace = std::fs::metadata("/proc/self/ns/ipc").ok()?;
        Some(std::os::unix::fs::MetadataExt::ino(&namespace).to_le_bytes())
    }

    /// Maps the memory of a segment that some process still has, without joining it.
    pub fn map_by_id(id: &[u8]) -> Result<Pages, Error> {
        let record = sysv::Record::from_bytes(id)?;
        place_with(None, record.len, record.page_size, |place| record.attach(place))
            .map_err(|cause| Error::system("attach a SysV segment", cause, "raise ulimit -v"))
    }

    /// Takes a slot. The caller holds the gate.
    fn join(mut self) -> Result<Self, Error> {
        let location = &self.lock_file.location;
        *self.slot =
            self.lock_file.try_hold_slot().map_err(|cause| location.failure("lock", cause))?;
        if self.slot.is_none() {
            return Err(error!(
                Busy,
                "{location} has its limit of {SLOTS} attachments",
                "close one, or use a second pool"
            ));
        }
        Ok(self)
    }

    fn mapped(lock_file: LockFile, place: Option<Pages>, timeout: Duration) -> Result<Self, Error> {
        let location = &lock_file.location;
        let (memory, page_size) = map(&lock_file, place)?;
        Ok(Self {
            descriptor: location.descriptor(
                lock_file.backing(),
                memory.span().len(),
                lock_file.identity,
            )?,
            process: Process::current()?,
            memory: ManuallyDrop::new(memory),
            slot: ManuallyDrop::new(None),
            page_size,
            lock_file,
            timeout,
            was_placed: false,
            is_accepted: false.into(),
        })
    }

    /// Says that the segment is what the caller was after. Until then, a drop removes nothing.
    pub fn accept(&self) {
        self.is_accepted.store(true, Relaxed);
    }

    /// What another process needs in order to attach.
    pub fn descriptor(&self) -> &SegmentDescriptor {
        &self.descriptor
    }

    /// Its addresses in this process.
    pub fn span(&self) -> Span {
        self.memory.span()
    }

    /// The size of the pages that it has.
    pub fn page_size(&self) -> PageSize {
        self.page_size
    }

    /// Whether this attachment made it, and gave it all its pages then.
    pub fn was_placed(&self) -> bool {
        self.was_placed
    }

    /// The process that attached it. A forked child's copy has no slot.
    #[inline]
    pub fn process(&self) -> &'static Process {
        self.process
    }

    /// Removes the name, so that nobody else can attach. The memory lasts until all have detached.
    pub fn remove(&self) -> Result<(), Error> {
        match self.lock_file.gate(self.timeout) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            gate => gate.and_then(|_gate| remove_dead(&self.lock_file)),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // In a forked child, something else may have been mapped at those addresses.
        if self.process.is_inherited() {
            return;
        }
        // Without the gate, what is left counts as dead, and the next open replaces it.
        let gate =
            self.is_accepted.get_mut().then(|| self.lock_file.gate(self.timeout).ok()).flatten();
        // A slot that has been lost may be another's.
        let slot = if self.has_slot() { self.slot() } else { SLOTS };
        if gate.is_some()
            && !self.lock_file.is_held(0..slot)
            && !self.lock_file.is_held(slot + 1..SLOTS)
        {
            let _ = remove_dead(&self.lock_file);
        }
        // SAFETY: they are not used again.
        unsafe {
            ManuallyDrop::drop(&mut self.memory);
            ManuallyDrop::drop(&mut self.slot);
        }
    }
}

// SAFETY: the mapping is shared, writable, and lasts until the drop. It is lent only as a pointer.
unsafe impl Attachment for Segment {
    #[inline]
    fn memory(&self) -> NonNull<[u8]> {
        self.memory.bytes()
    }

    fn alignment(&self) -> usize {
        ALIGNMENT.min(1 << self.span().start().trailing_zeros())
    }

    fn slot(&self) -> u32 {
        self.slot.as_ref().map_or(SLOTS, |hold| hold.byte)
    }

    fn is_held(&self, slot: u32) -> bool {
        self.lock_file.is_held(slot..slot.saturating_add(1))
    }

    #[inline]
    fn has_slot(&self) -> bool {
        self.slot.as_ref().is_none_or(ByteLock::is_held)
    }

    fn process_id(&self) -> u32 {
        std::process::id()
    }

    fn wait(&self, round: u32) -> bool {
        host::nap(round) < self.timeout
    }
}
