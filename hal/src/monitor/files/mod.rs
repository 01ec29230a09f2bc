//! Noticing that a mapped file has lost pages, by whichever process's call.
//!
//! inotify has queued its event by the time such a call returns, so a hit needs only to see that the
//! queue holds nothing new. A few dummy events are kept in it. The length that means "nothing new"
//! is then one that another file is unlikely to show, should the program have reused the descriptor.
//!
//! A write through Linux AIO raises no event, and with `O_DIRECT` it replaces a disk file's pages. So a hit on
//! such a file also compares the time of its last change.
#![allow(unsafe_code, reason = "asks for the length of the queue")]

mod find;

pub use find::MappedFile;
#[cfg(has_hooks)]
pub(crate) use find::is_the_file;

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use crate::system::descriptor::{KeptFile, turn_of};
use crate::system::raw::raw;
use crate::{Error, Uncancellable, locked};

/// From 3 to 9, so that two copies of pindown probably differ.
fn dummies() -> usize {
    3 + (dummies as *const () as usize >> 12) % 7
}

/// The state of a file at some moment. Any loss of pages ends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    /// Below [`FileChanges::SLOTS`].
    pub slot: usize,
    count: u64,
}

#[derive(Debug, Default)]
struct Table {
    /// It is made on first use, since a user may have only 128.
    queue: Option<KeptFile>,
    /// The slot of each of the kernel's watches.
    slots: BTreeMap<i32, usize>,
    /// The slot for each of the caller's keys.
    known: BTreeMap<u64, usize>,
    last_slot: usize,
    /// For each slot whose file is on a disk: its watch, its path and its stamp.
    stamps: BTreeMap<usize, (i32, PathBuf, Option<Stamp>)>,
}

/// A file's number, and when it was last written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp(u64, SystemTime);

impl Stamp {
    /// The clock that stamps files moves at least this often.
    const TICK: Duration = Duration::from_millis(11);

    fn of(file: io::Result<Metadata>) -> Option<Self> {
        file.and_then(|it| Ok(Self(it.ino(), it.modified()?))).ok()
    }

    /// Waits until another write would change it.
    fn ripen(&self) {
        let age = self.1.elapsed().unwrap_or(Self::TICK);
        (Uncancellable::new(), std::thread::sleep(Self::TICK.saturating_sub(age))).1
    }
}

/// The files that one context watches. Beyond [`SLOTS`](Self::SLOTS), the oldest counts as changed.
///
/// Every ordering is `SeqCst`, which is free beside the system calls that the loads and stores go with.
#[derive(Debug)]
pub struct FileChanges {
    table: Mutex<Table>,
    /// What ends a file's version.
    events: WatchFlags,
    /// The queue's descriptor, or -1, and how often pindown had been given that number.
    number: AtomicI32,
    turn: AtomicU32,
    /// It is odd while events are being read, and moves before and after.
    reading: AtomicU64,
    /// How often the file in each slot has changed, or has left it.
    counts: Box<[AtomicU64]>,
    has_stamps: AtomicBool,
}

impl FileChanges {
    /// One more than the number of files that can be watched.
    pub const SLOTS: usize = 1024;
    /// The slot that changes whenever any other does.
    pub const ANY: usize = 0;

    /// An empty set, in which a file changes when it may have lost pages.
    pub fn of_pages() -> Self {
        let (counts, events) = ((0..Self::SLOTS).map(|_| 0.into()).collect(), WatchFlags::MODIFY);
        Self {
            table: Mutex::default(),
            events,
            number: (-1).into(),
            turn: 0.into(),
            reading: 0.into(),
            counts,
            has_stamps: false.into(),
        }
    }

    /// An empty set, in which a file changes only when it has neither a name nor a mapping left.
    pub fn of_removal() -> Self {
        Self { events: WatchFlags::DELETE_SELF, ..Self::of_pages() }
    }

    /// The present version of the file in `slot`. It costs one system call, or for a disk file two.
    pub fn version(&self, slot: usize) -> FileVersion {
        self.catch_up();
        if self.has_stamps.load(SeqCst) {
            self.compare_stamps(&mut locked(&self.table), slot);
        }
        self.stored(slot)
    }

    fn compare_stamps(&self, table: &mut Table, slot: usize) {
        let files = table.stamps.range(slot..=if slot == Self::ANY { Self::SLOTS } else { slot });
        let changed = files.filter(|(_, (_, path, stamp))| Stamp::of(path.metadata()) != *stamp);
        let changed: Vec<_> = changed.map(|(_, &(watch, ..))| watch).collect();
        changed.into_iter().for_each(|watch| self.remove(table, watch));
    }

    fn catch_up(&self) {
        let before = self.reading.load(SeqCst);
        if !self.is_quiet() || before % 2 == 1 || self.reading.load(SeqCst) != before {
            let table = &mut *locked(&self.table);
            // Another thread may have read it meanwhile.
            if !self.is_quiet() {
                self.read(table);
            }
        }
    }

    fn is_quiet(&self) -> bool {
        let (number, mut bytes) = (self.number.load(SeqCst), 0_u32);
        let arguments =
            [number as usize, libc::FIONREAD as usize, (&raw mut bytes).expose_provenance()];
        // SAFETY: whatever the file is, the request writes one `int` and changes nothing.
        let _ = unsafe { raw(libc::SYS_ioctl, arguments) };
        bytes as usize == dummies() * size_of::<libc::inotify_event>()
            && turn_of(number) == self.turn.load(SeqCst)
    }

    fn stored(&self, slot: usize) -> FileVersion {
        FileVersion { slot, count: self.counts[slot % Self::SLOTS].load(SeqCst) }
    }

    /// The version of the file that was watched under `key`, if it has not changed since.
    pub fn known(&self, key: u64) -> Option<FileVersion> {
        let slot = *locked(&self.table).known.get(&key)?;
        let version = self.version(slot);
        (locked(&self.table).known.get(&key) == Some(&slot)).then_some(version)
    }

    /// Watches `file` until its next change. `None` if it cannot change.
    pub fn watch(&self, file: &MappedFile, key: Option<u64>) -> Result<Option<FileVersion>, Error> {
        let Some(handle) = &file.handle else { return Ok(None) };
        // An event that is still queued may be the end of an earlier watch on this file.
        self.catch_up();
        let stamp = file.is_on_disk.then(|| Stamp::of(handle.metadata()).inspect(Stamp::ripen));
        let table = &mut *locked(&self.table);
        let (watch, version) = self.add(table, handle, key).map_err(|cause| {
            let remedy =
                "make it readable, or raise fs.inotify.max_user_instances and max_user_watches";
            Error::system("watch its file", cause, remedy)
        })?;
        if let Some(stamp) = stamp {
            table.stamps.entry(version.slot).or_insert_with(|| (watch, file.path.clone(), stamp));
            self.has_stamps.store(true, SeqCst);
        }
        Ok(Some(version))
    }

    fn add(
        &self,
        table: &mut Table,
        handle: &File,
        key: Option<u64>,
    ) -> io::Result<(i32, FileVersion)> {
        if table.queue.is_none() {
            let queue =
                KeptFile::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
            add_dummies(queue.get()?)?;
            let number = queue.identity().number();
            self.turn.store(turn_of(number), SeqCst);
            self.number.store(number, SeqCst);
            table.queue = Some(queue);
        }
        let queue = table.queue.as_ref().ok_or(io::ErrorKind::NotFound)?.get()?;
        let path = format!("/proc/thread-self/fd/{}", handle.as_raw_fd());
        let watch = inotify::add_watch(queue, path, self.events | WatchFlags::ONESHOT)?;
        if !table.slots.contains_key(&watch) {
            let slot = table.last_slot % (Self::SLOTS - 1) + 1;
            if let Some((&oldest, _)) = table.slots.iter().find(|&(_, &it)| it == slot) {
                self.remove(table, oldest);
            }
            table.last_slot = slot;
            table.slots.insert(watch, slot);
        }
        let slot = table.slots[&watch];
        if table.known.len() >= 4 * Self::SLOTS {
            table.known.clear();
        }
        table.known.extend(key.map(|key| (key, slot)));
        Ok((watch, self.stored(slot)))
    }

    fn remove(&self, table: &mut Table, watch: i32) {
        let _ = table.queue.as_ref().map(|it| it.get().map(|it| inotify::remove_watch(it, watch)));
        self.end(table, watch);
    }

    fn end(&self, table: &mut Table, watch: i32) {
        if let Some(slot) = table.slots.remove(&watch) {
            table.stamps.remove(&slot);
            table.known.retain(|_, &mut it| it != slot);
            [slot, Self::ANY].into_iter().for_each(|it| _ = self.counts[it].fetch_add(1, SeqCst));
        }
    }

    /// Applies every event. If any may have been lost, every file counts as changed.
    #[cold]
    fn read(&self, table: &mut Table) {
        let Some(queue) = table.queue.take() else { return };
        self.reading.fetch_add(1, SeqCst);
        let outcome = queue.get().and_then(|file| {
            let mut buffer = [MaybeUninit::uninit(); 512];
            let mut events = inotify::Reader::new(file, &mut buffer);
            loop {
                match events.next().map(|event| event.wd()) {
                    Err(Errno::AGAIN) => return add_dummies(file),
                    Ok(-1) => return Err(io::ErrorKind::OutOfMemory.into()),
                    watch => self.end(table, watch?),
                }
            }
        });
        if outcome.is_ok() {
            table.queue = Some(queue);
        } else {
            self.number.store(-1, SeqCst);
            while let Some(&watch) = table.slots.keys().next() {
                self.end(table, watch);
            }
        }
        self.reading.fetch_add(1, SeqCst);
    }
}

/// Removing a watch queues an event.
fn add_dummies(queue: &File) -> io::Result<()> {
    (0..dummies()).try_for_each(|_| {
        let watch = inotify::add_watch(queue, c"/proc", WatchFlags::DELETE_SELF)?;
        Ok(inotify::remove_watch(queue, watch)?)
    })
}
