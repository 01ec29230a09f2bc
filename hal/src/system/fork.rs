//! The fork handlers: what they release in the parent, and what they close in a child.
#![allow(unsafe_code, reason = "installs fork handlers")]

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use pindown_core::Lock;
use pindown_core::journal::Event;

use super::chores;
use super::descriptor::{Identity, KeptFile};
use crate::{Error, FutexLock, Process, host, locked};

static FORKS: FutexLock = FutexLock::UNLOCKED;

/// Forks under way, and calls of the loader. SeqCst: each side raises its count and then reads the other's.
static FORKING: AtomicUsize = AtomicUsize::new(0);
static VISITS: AtomicUsize = AtomicUsize::new(0);
/// How many pauses a fork gives those calls: about a second.
pub(super) const MAX_PAUSES: u32 = 10_000;

/// Announces a call of the loader, whose lock a child would inherit.
///
/// It is no lock: the caller never waits, and a fork waits only for a while. A visit that lasts is waiting
/// for the program, which then has the loader's lock at the fork whatever pindown does.
pub(super) struct LoaderVisit(());

impl LoaderVisit {
    pub(super) fn unless_forking() -> Option<Self> {
        let visit = (VISITS.fetch_add(1, SeqCst), Self(())).1;
        (FORKING.load(SeqCst) == 0).then_some(visit)
    }
}

impl Drop for LoaderVisit {
    fn drop(&mut self) {
        VISITS.fetch_sub(1, SeqCst);
    }
}

/// A guard that makes `fork` wait.
pub(crate) struct HeldForks(());

impl HeldForks {
    pub(crate) fn new() -> Self {
        FORKS.lock();
        Self(())
    }
}

impl Drop for HeldForks {
    fn drop(&mut self) {
        // SAFETY: `new` locked it, and a futex does not mind which thread unlocks.
        unsafe { FORKS.unlock() };
    }
}

/// It is locked only while forks are held, so a child finds it unlocked.
static UNINHERITED: Mutex<Vec<(usize, KeptFile)>> = Mutex::new(Vec::new());

/// Keeps a file open in this process, and closes it in each forked child. A child never drops it.
#[derive(Debug)]
pub(crate) struct Uninherited {
    pub(crate) identity: Identity,
    /// Unlike the descriptor's number, no later file has it.
    serial: usize,
}

impl Uninherited {
    pub(crate) fn new(file: KeptFile, _: &HeldForks) -> Self {
        let (mut files, identity) = (locked(&UNINHERITED), file.identity());
        let serial = files.last().map_or(0, |(last, _)| last + 1);
        files.push((serial, file));
        Self { identity, serial }
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        let _forks = HeldForks::new();
        locked(&UNINHERITED).retain(|&(serial, _)| serial != self.serial);
    }
}

/// Handlers run in the reverse of the order in which they were installed. Those that keep pindown waiting go
/// in when it is loaded, so that a fork has all of the program's locks before it stops pindown.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn install() {
        // An allocator installs its own at its first use. They have to come later, since a fork waits for
        // threads that allocate.
        let _ = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(1);
        // A failure comes up again at the first open.
        let _ = install_inner_handlers();
    }
    install
};

/// Installs `handlers`, unless the flag says so. A child inherits both. Relaxed: it guards no memory.
fn install_once(flag: &AtomicBool, handlers: [Option<extern "C" fn()>; 3]) -> c_int {
    if flag.swap(true, Relaxed) {
        return 0;
    }
    let [before, parent, child] = handlers.map(|it| it.map(|it| it as unsafe extern "C" fn()));
    // SAFETY: the child's handler uses only atomics and system calls, which are allowed after a fork.
    let code = unsafe { libc::pthread_atfork(before, parent, child) };
    flag.store(code == 0, Relaxed);
    code
}

pub(super) fn install_handlers() -> Result<(), Error> {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    // A linker keeps only those objects of an archive that are named.
    std::hint::black_box(&AT_LOAD);
    match install_inner_handlers().max(install_once(&IS_INSTALLED, chores::FORK_HANDLERS)) {
        0 => Ok(()),
        code => {
            let cause = std::io::Error::from_raw_os_error(code);
            Err(Error::system("install fork handlers", cause, "free some memory"))
        }
    }
}

fn install_inner_handlers() -> c_int {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        FORKING.fetch_add(1, SeqCst);
        (0..MAX_PAUSES).take_while(|_| VISITS.load(SeqCst) != 0).for_each(host::pause);
        std::mem::forget(HeldForks::new());
        record_fork();
    }
    extern "C" fn in_parent() {
        record_fork();
        FORKING.fetch_sub(1, SeqCst);
        drop(HeldForks(()));
    }
    fn record_fork() {
        if let Some(process) = Process::existing() {
            process.journal().record(Event::Forked);
        }
    }
    extern "C" fn in_child() {
        [&FORKING, &VISITS].into_iter().for_each(|count| count.store(0, SeqCst));
        drop(HeldForks(()));
        locked(&UNINHERITED).clear();
        Process::existing().inspect(|process| process.disown());
    }
    install_once(&IS_INSTALLED, [Some(before), Some(in_parent), Some(in_child)])
}
