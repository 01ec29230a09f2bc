//! Memory that the processes of one host share: a file, a POSIX object or a SysV segment.
#![allow(unsafe_code, reason = "vouches for the mapping")]

mod anchor;
mod inspect;
mod location;
mod space;
mod sysv;

pub use inspect::SegmentStatus;
pub use location::Location;
pub use space::FileSystem;

use std::io;
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pindown_core::shared::{Attachment, Backing, SLOTS, SegmentDescriptor};
use pindown_core::{PageSize, Span};

use crate::{Error, ErrorKind, Pages, Process, host};
use anchor::{Anchor, Hold};

/// Every mapping is aligned to this, unless its maker chose the address.
const ALIGNMENT: usize = 2 << 20;

/// What to make, if the segment does not exist.
#[derive(Clone, Copy, Debug)]
pub struct Blueprint {
    /// It is rounded up to whole pages.
    pub len: usize,
    /// For `sysv`, whether to use huge pages. A file has those of its file system.
    pub is_huge: bool,
    /// Whether it is an error if the segment exists and is alive.
    pub is_exclusive: bool,
}

/// One attachment of a shared segment. The last to be dropped removes the segment.
#[derive(Debug)]
pub struct Segment {
    /// Dropped before the slot, so that nothing is stored once the slot looks free.
    memory: ManuallyDrop<Pages>,
    /// Taken last, so that a segment whose maker dies halfway never looks alive.
    slot: ManuallyDrop<Option<Hold>>,
    page_size: PageSize,
    descriptor: SegmentDescriptor,
    anchor: Anchor,
    timeout: Duration,
    /// Relaxed: it is read only in the drop.
    is_accepted: AtomicBool,
    process: &'static Process,
}

/// Maps what `anchor` stands for, over `place` or else anywhere.
fn map(anchor: &Anchor, place: Option<Pages>) -> Result<(Pages, PageSize), Error> {
    let failed = |cause| anchor.location.failure("map", cause);
    let record = (anchor.location.backing() == Backing::Sysv)
        .then(|| sysv::Record::read(&anchor.file))
        .transpose()?;
    let (len, page_size) = match record {
        Some(record) => (record.len, record.page_size),
        None => (
            anchor.file.metadata().map_err(failed)?.len().try_into().unwrap_or(usize::MAX),
            FileSystem::of_file(&anchor.file).map_err(failed)?.page_size,
        ),
    };
    if len == 0 || !len.is_multiple_of(page_size.bytes()) {
        return Err(truncated(&anchor.location));
    }
    let place = match place {
        Some(place) => place.shortened(len).ok_or(io::ErrorKind::InvalidInput.into()),
        None => Pages::reserve(len, page_size.bytes().max(ALIGNMENT)),
    };
    let place = place.map_err(failed)?;
    let mapped = record.map_or_else(|| place.replace_with(&anchor.file), |it| it.attach(&place));
    if let Err(cause) = mapped {
        // If the failure has left a hole, the addresses may be another thread's by now.
        if crate::memory::require_mapped(place.span()).is_err() {
            std::mem::forget(place);
        }
        return Err(failed(cause));
    }
    Ok((place, page_size))
}

fn truncated(location: &Location) -> Error {
    Error::new(
        ErrorKind::Corrupt,
        format_args!(
            "the size of {location} has changed; find what truncated it, and make a new one"
        ),
    )
}

/// Removes a segment that nobody has attached. The caller holds the gate.
fn bury(anchor: &Anchor) -> Result<(), Error> {
    if anchor.location.backing() == Backing::Sysv {
        // Its maker may have died before doing so.
        let _ = sysv::Record::read(&anchor.file).inspect(sysv::Record::mark_for_removal);
    }
    anchor.location.unlink().map_err(|cause| anchor.location.failure("remove", cause))
}

impl Segment {
    /// Attaches the segment at `location`, or makes it if there is none that is alive. However
    /// many processes race, one makes it, and the others wait until its `initialise` has returned.
    ///
    /// It is mapped over `place`, if that is given. Call [`accept`](Self::accept) next.
    pub fn open(
        location: &Location,
        blueprint: Blueprint,
        place: Option<Pages>,
        timeout: Duration,
        initialise: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let start = Instant::now();
        let (anchor, _gate) = loop {
            match Self::enter(location, timeout) {
                // Another process removed the name, or its directory, in between.
                Err(error)
                    if error.kind() == ErrorKind::NotFound
                        && start.elapsed() < timeout
                        && location.file_system().is_dir() => {}
                Ok(None) => {}
                Ok(Some(entered)) => break entered,
                Err(error) => return Err(error),
            }
        };
        if anchor.is_held(0..SLOTS) {
            if blueprint.is_exclusive {
                let message = format_args!(
                    "{location} is in use; choose another name or job, or attach to it"
                );
                return Err(Error::new(ErrorKind::Busy, message));
            }
            return Self::mapped(anchor, place, timeout)?.join();
        }
        let made = Self::make(anchor, blueprint, place, timeout);
        let made = made.and_then(|segment| initialise(&segment).and_then(|()| segment.join()));
        made.inspect(Self::accept).inspect_err(|_| _ = location.unlink())
    }

    /// Takes the gate of a file that is alive or empty. `None` if it had to remove a dead one.
    fn enter(location: &Location, timeout: Duration) -> Result<Option<(Anchor, Hold)>, Error> {
        let (anchor, is_new) = match Anchor::open(location, true) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                (Anchor::open(location, false), false)
            }
            result => (result, true),
        };
        let anchor = anchor.map_err(|cause| location.failure("create", cause))?;
        let is_empty = || anchor.file.metadata().is_ok_and(|it| it.len() == 0 && it.nlink() != 0);
        let gate = anchor.gate(timeout).inspect_err(|error| {
            if is_new && matches!(error.kind(), ErrorKind::System(_)) && is_empty() {
                let _ = location.unlink();
            }
        })?;
        if anchor.is_held(0..SLOTS) || is_empty() {
            return Ok(Some((anchor, gate)));
        }
        bury(&anchor).map(|()| None)
    }

    fn make(
        anchor: Anchor,
        blueprint: Blueprint,
        place: Option<Pages>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let location = anchor.location.clone();
        let page_size = match location.backing() {
            Backing::Sysv if blueprint.is_huge => host::huge_page_size()
                .ok_or_else(|| Error::unavailable("this kernel has no huge pages"))?,
            Backing::Sysv => host::page_size(),
            _ => {
                FileSystem::of_file(&anchor.file)
                    .map_err(|cause| location.failure("examine", cause))?
                    .page_size
            }
        };
        let len = blueprint.len.checked_next_multiple_of(page_size.bytes());
        let len =
            len.filter(|len| (1..=host::physical_bytes()).contains(len)).ok_or_else(|| {
                let message = format_args!(
                    "a segment cannot have {} bytes; choose from 1 to this host's memory",
                    blueprint.len
                );
                Error::new(ErrorKind::InvalidInput, message)
            })?;
        if location.backing() != Backing::Sysv {
            return space::reserve(&anchor.file, len, &location)
                .and_then(|()| Self::mapped(anchor, place, timeout));
        }
        let record = sysv::Record::create(len, page_size)?;
        let written = record.write(&anchor.file).map_err(|cause| location.failure("write", cause));
        let segment = written.and_then(|()| Self::mapped(anchor, place, timeout));
        record.mark_for_removal();
        segment
    }

    /// Attaches the segment that `descriptor` names. Call [`accept`](Self::accept) next.
    pub fn attach(descriptor: &SegmentDescriptor, timeout: Duration) -> Result<Self, Error> {
        let location = Location::of(descriptor);
        let anchor =
            Anchor::open(&location, false).map_err(|cause| location.failure("attach", cause))?;
        let _gate = anchor.gate(timeout)?;
        if anchor.identity != descriptor.identity() || !anchor.is_held(0..SLOTS) {
            return Err(location.failure("attach", io::ErrorKind::NotFound.into()));
        }
        let segment = Self::mapped(anchor, None, timeout)?.join()?;
        if segment.descriptor == *descriptor { Ok(segment) } else { Err(truncated(&location)) }
    }

    /// Takes a slot. The caller holds the gate.
    fn join(mut self) -> Result<Self, Error> {
        let location = &self.anchor.location;
        *self.slot =
            self.anchor.try_hold_slot().map_err(|cause| location.failure("lock", cause))?;
        if self.slot.is_none() {
            let message = format_args!(
                "{location} has its limit of {SLOTS} attachments; close one, or use a second pool"
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(self)
    }

    fn mapped(anchor: Anchor, place: Option<Pages>, timeout: Duration) -> Result<Self, Error> {
        let location = &anchor.location;
        let (memory, page_size) = map(&anchor, place)?;
        Ok(Self {
            descriptor: location.descriptor(memory.span().len(), anchor.identity)?,
            process: Process::current()?,
            memory: ManuallyDrop::new(memory),
            slot: ManuallyDrop::new(None),
            page_size,
            anchor,
            timeout,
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

    /// Whether this is a forked child's copy, which has no slot.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Removes the name, so that nobody else can attach. The memory lasts until all have detached.
    pub fn remove(&self) -> Result<(), Error> {
        match self.anchor.gate(self.timeout) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            gate => gate.and_then(|_gate| bury(&self.anchor)),
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // In a forked child, something else may have been mapped at those addresses.
        if self.is_inherited() {
            return;
        }
        // Without the gate, what is left counts as dead, and the next open replaces it.
        let gate =
            self.is_accepted.get_mut().then(|| self.anchor.gate(self.timeout).ok()).flatten();
        let slot = self.slot();
        if gate.is_some() && !self.anchor.is_held(0..slot) && !self.anchor.is_held(slot + 1..SLOTS)
        {
            let _ = bury(&self.anchor);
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
    #[inline(always)]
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
        self.anchor.is_held(slot..slot.saturating_add(1))
    }

    fn wait(&self, round: u32) -> bool {
        host::nap(round) < self.timeout
    }
}
