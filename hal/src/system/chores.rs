//! Work that no call of the program's asks for: round a fork, and on the collector's thread.
//!
//! The collector makes a round five times a second, and at once when it is hurried. Any chore may call a
//! registrar, so no round runs during a fork or once the process is exiting.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::fork::MAX_PAUSES;
use super::last_thread::exit_if_alone;
use super::lock::{after, sleep, wake_one};
use super::process::PerProcess;
use super::thread::{Thread, Uncancellable, at_exit};
use crate::{Error, Process, host, locked};

const ROUND: Duration = Duration::from_millis(200);
/// Filling this much memory again takes a hundred times as long as waking the collector.
const WORTH_WAKING: usize = 4 << 20;

/// SeqCst throughout: a round marks its chore and then reads this, and a fork or an exit does the opposite.
static FORKS_AND_EXITS: AtomicUsize = AtomicUsize::new(0);
static ALL: PerProcess<All> = PerProcess::new();

/// When a [`Chore`] is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// On the collector's thread.
    Round,
    /// On a thread that is about to fork.
    BeforeFork,
    /// On that thread, in the parent.
    AfterFork,
}

type Work = Box<dyn Fn(Occasion) + Send>;

struct Entry {
    /// Locked while it runs, so that it never runs after its [`Chore`] has been dropped.
    work: Mutex<Option<Work>>,
    /// The thread that is running it, or 0.
    runner: AtomicUsize,
}

#[derive(Default)]
struct All {
    list: Mutex<List>,
    /// 1 if the collector has been hurried since it began its last round.
    alarm: AtomicU32,
}

#[derive(Default)]
struct List {
    entries: BTreeMap<usize, Arc<Entry>>,
    /// With the flag that stops it.
    collector: Option<(Thread, Arc<AtomicBool>)>,
}

impl All {
    /// Each entry, with no lock held between them and nothing allocated.
    fn entries(&self) -> impl Iterator<Item = Arc<Entry>> {
        let from = |first| {
            locked(&self.list).entries.range(first..).next().map(|(&at, it)| (at, Arc::clone(it)))
        };
        std::iter::successors(from(0), move |&(at, _)| from(at + 1)).map(|(_, entry)| entry)
    }

    fn run(&self, occasion: Occasion) {
        let (me, _uncancellable) = (host::thread_identity(), Uncancellable::new());
        // The work may itself have forked.
        for entry in self.entries().filter(|it| it.runner.load(SeqCst) != me) {
            let work = locked(&entry.work);
            entry.runner.store(me, SeqCst);
            if occasion != Occasion::Round || FORKS_AND_EXITS.load(SeqCst) == 0 {
                let _ = work.as_ref().map(|it| catch_unwind(AssertUnwindSafe(|| it(occasion))));
            }
            entry.runner.store(0, SeqCst);
        }
    }

    fn collect(&self, is_stopping: &AtomicBool) {
        loop {
            let _ = sleep(&self.alarm, 0, Some(&after(ROUND)));
            self.alarm.store(0, SeqCst);
            if is_stopping.load(SeqCst) || exit_if_alone() {
                return;
            }
            self.run(Occasion::Round);
        }
    }

    fn wake(&self) {
        if self.alarm.swap(1, SeqCst) == 0 {
            wake_one(&self.alarm);
        }
    }
}

/// Has some work done on each [`Occasion`], until this is dropped.
pub struct Chore {
    number: usize,
    all: &'static All,
    process: &'static Process,
}

impl Chore {
    /// `work` gets no round until some chore has started the collector.
    pub fn new(work: impl Fn(Occasion) + Send + 'static) -> Result<Self, Error> {
        let (all, process) = (ALL.get_or_default()?, Process::current()?);
        let entry = Arc::new(Entry { work: Mutex::new(Some(Box::new(work))), runner: 0.into() });
        let entries = &mut locked(&all.list).entries;
        let number = entries.last_key_value().map_or(0, |(last, _)| last + 1);
        entries.insert(number, entry);
        Ok(Self { number, all, process })
    }

    /// Starts the process's collector, unless it is running. It ends with the last chore.
    pub fn start_collector(&self) -> Result<(), Error> {
        static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_EXIT_HANDLER.swap(true, SeqCst) {
            at_exit(before_exit);
        }
        if locked(&self.all.list).collector.is_some() {
            return Ok(());
        }
        // Under no lock, since this takes one of the loader's.
        let (all, flag) = (self.all, Arc::new(AtomicBool::new(false)));
        let is_stopping = Arc::clone(&flag);
        let thread = Thread::spawn(c"pindown-collect", move || all.collect(&is_stopping)).map_err(
            |cause| Error::system("start the collector's thread", cause, "raise ulimit -u"),
        )?;
        let rival = locked(&all.list).collector.replace((thread, flag));
        self.stop(rival);
        Ok(())
    }

    fn stop(&self, collector: Option<(Thread, Arc<AtomicBool>)>) {
        if let Some((thread, is_stopping)) = collector {
            is_stopping.store(true, SeqCst);
            self.all.wake();
            thread.join();
        }
    }

    /// Waits until its work is not running.
    pub fn await_round(&self) {
        let entry = locked(&self.all.list).entries.get(&self.number).cloned();
        entry.inspect(|entry| drop(locked(&entry.work)));
    }

    /// Brings the next round forward, if `bytes` of memory may be waiting for it. This is safe inside `malloc`.
    #[inline]
    pub fn hurry(bytes: usize) {
        if bytes >= WORTH_WAKING {
            ALL.existing().inspect(|all| all.wake());
        }
    }
}

impl Drop for Chore {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            return;
        }
        let mut list = locked(&self.all.list);
        let entry = list.entries.remove(&self.number);
        let collector = if list.entries.is_empty() { list.collector.take() } else { None };
        drop(list);
        entry.map(|entry| locked(&entry.work).take());
        self.stop(collector);
    }
}

impl fmt::Debug for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chore").finish_non_exhaustive()
    }
}

/// For before a fork, for the parent and for the child.
pub(super) const FORK_HANDLERS: [Option<extern "C" fn()>; 3] = {
    extern "C" fn before() {
        FORKS_AND_EXITS.fetch_add(1, SeqCst);
        ALL.existing().inspect(|all| all.run(Occasion::BeforeFork));
    }
    extern "C" fn in_parent() {
        ALL.existing().inspect(|all| all.run(Occasion::AfterFork));
        FORKS_AND_EXITS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS_AND_EXITS.store(0, SeqCst);
    }
    [Some(before), Some(in_parent), Some(in_child)]
};

/// The handlers that follow may destroy what a registrar needs.
extern "C" fn before_exit() {
    FORKS_AND_EXITS.fetch_add(1, SeqCst);
    let me = host::thread_identity();
    for entry in ALL.existing().into_iter().flat_map(All::entries) {
        let is_running = |_: &u32| ![0, me].contains(&entry.runner.load(SeqCst));
        (0..MAX_PAUSES).take_while(is_running).for_each(host::pause);
    }
}
