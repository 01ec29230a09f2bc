//! The fork handlers: what they release in the parent, and what they close in a child.
#![allow(unsafe_code, reason = "installs fork handlers")]

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use pindown_core::Lock;
use pindown_core::journal::Event;

use super::descriptor::{Identity, KeptFile};
use super::process::PerProcess;
use super::thread::Uncancellable;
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

type Work = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
struct Preparations {
    /// Locked while they run, so that none runs after its [`BeforeFork`] has been dropped.
    all: Mutex<Vec<Work>>,
    /// The thread that is running them, or 0. Relaxed: it is compared only with the caller's own.
    runner: AtomicUsize,
}

static PREPARATIONS: PerProcess<Preparations> = PerProcess::new();

/// Has some work done before each `fork`, until this is dropped.
pub struct BeforeFork(Work, &'static Process);

impl BeforeFork {
    /// `work` runs on the thread that forks, and may call a registrar.
    pub fn new(work: impl Fn() + Send + Sync + 'static) -> Result<Self, Error> {
        let (work, process): (Work, _) = (Arc::new(work), Process::current()?);
        locked(&PREPARATIONS.get_or_default()?.all).push(Arc::clone(&work));
        Ok(Self(work, process))
    }

    fn run_all() {
        let (Some(preparations), me) = (PREPARATIONS.existing(), host::thread_identity()) else {
            return;
        };
        // The work may itself have forked.
        if preparations.runner.load(Relaxed) != me {
            let (all, _uncancellable) = (locked(&preparations.all), Uncancellable::new());
            preparations.runner.store(me, Relaxed);
            for work in all.iter() {
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(&**work));
            }
            preparations.runner.store(0, Relaxed);
        }
    }
}

impl Drop for BeforeFork {
    fn drop(&mut self) {
        if let Some(preparations) = PREPARATIONS.existing().filter(|_| !self.1.is_inherited()) {
            locked(&preparations.all).retain(|work| !Arc::ptr_eq(work, &self.0));
        }
    }
}

impl fmt::Debug for BeforeFork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BeforeFork").finish_non_exhaustive()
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
    extern "C" fn prepare() {
        BeforeFork::run_all();
    }
    // A linker keeps only those objects of an archive that are named.
    std::hint::black_box(&AT_LOAD);
    match install_inner_handlers().max(install_once(&IS_INSTALLED, [Some(prepare), None, None])) {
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
