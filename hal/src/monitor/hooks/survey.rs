//! Making sure that every system call in the process's code is harmless or hooked.
//!
//! The loader's `mmap` announces a library before its constructors run. From then until it has been
//! judged, the survey is not complete, and the caches use no region that relies on the hooks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use pindown_core::Span;
use pindown_core::journal::Event;

use super::install::Libc;
use super::judge::Judgement;
use super::loaded::{self, Code};
use super::patch::{self, Outcome};
use super::site::Owner;
use super::stock::take_stock;
use super::{Hazard, Hooks, chain, verdict};
use crate::system::process::PerProcess;
use crate::system::raw::RawPages;
use crate::system::thread::{Thread, Uncancellable};
use crate::{Error, Tracker, host, locked, with_ample_stack};

/// The most work that a call does itself, as bytes of code: about 5 ms. More is left to a thread.
const IN_A_CALL: usize = 12 << 20;
/// What opening a file costs, and reading a line of the list of mappings, in the same unit.
const FILE_COST: usize = 64 << 10;
const LINE_COST: usize = 2 << 10;

const NOBODY: usize = 0;
const OWN_THREAD: usize = 1;

static SURVEY: PerProcess<Survey> = PerProcess::new();

/// SeqCst throughout: a round's events come before it counts as done.
#[derive(Default)]
pub(super) struct Survey {
    /// How many arrivals of code have been dealt with.
    done: AtomicUsize,
    /// Who is at work: one of the two constants, or a thread's identity. Only that one takes the locks.
    worker: AtomicUsize,
    progress: Mutex<Progress>,
    thread: Mutex<Option<Thread>>,
}

#[derive(Default)]
struct Progress {
    /// The code that was mapped when it was last listed, and what of that is yet to be judged.
    known: Vec<Code>,
    queue: Vec<Code>,
    /// How many loads of code that list accounts for.
    loads: Option<usize>,
    /// By the address of their first site.
    stubs: BTreeMap<usize, ManuallyDrop<RawPages>>,
    /// Whether stock has been taken, with no code running without its hooks since.
    has_stock: bool,
}

impl Survey {
    /// Brings the calling process's up to date, or leaves that to a thread.
    pub(super) fn start(hooks: &'static Hooks) -> Result<(), Error> {
        let (survey, me) = (SURVEY.get_or_default()?, host::thread_identity());
        let is_brief = |_: &u32| ![NOBODY, OWN_THREAD, me].contains(&survey.worker.load(SeqCst));
        Self::advance(hooks);
        (0..).take_while(is_brief).for_each(host::pause);
        Ok(())
    }

    #[inline]
    pub(super) fn is_complete(libc: &Libc) -> bool {
        // In this order, since a repair resets the count before it mends the canaries.
        libc.is_unchanged()
            && SURVEY.existing().is_some_and(|it| it.done.load(SeqCst) == verdict::arrivals())
    }

    /// Does what there is to do, unless another thread is. It never waits for one.
    #[cold]
    pub(super) fn advance(hooks: &'static Hooks) {
        let Some((survey, tracker)) = SURVEY.existing().zip(Tracker::existing()) else { return };
        if !hooks.libc.is_unchanged() {
            tracker.journal().record(Event::Suspected(Span::ALL));
        }
        if survey.worker.compare_exchange(NOBODY, host::thread_identity(), SeqCst, SeqCst).is_err()
        {
            return;
        }
        let finish = move || {
            while !hooks.is_settled() {
                survey.round(hooks, tracker, usize::MAX);
            }
            survey.worker.store(NOBODY, SeqCst);
        };
        with_ample_stack(|| {
            let _uncancellable = Uncancellable::new();
            if hooks.is_settled() || survey.round(hooks, tracker, IN_A_CALL) {
                return survey.worker.store(NOBODY, SeqCst);
            }
            let mut thread = locked(&survey.thread);
            thread.take().map(Thread::join);
            survey.worker.store(OWN_THREAD, SeqCst);
            *thread = Thread::spawn(c"pindown-survey", finish).map_err(|_| finish()).ok();
        });
    }

    /// Deals with all that has happened so far. Returns `false` if that costs more than `budget`.
    fn round(&self, hooks: &Hooks, tracker: &Tracker, budget: usize) -> bool {
        let (goal, mut progress) = (verdict::arrivals(), locked(&self.progress));
        if !hooks.libc.is_unchanged() {
            self.done.store(0, SeqCst);
            progress.note_missed_calls(tracker);
            crate::system::loader::note_mapping();
            if let Err(reason) = hooks.libc.hook() {
                tracker.journal().record(Event::Suspected(Span::ALL));
                let _ =
                    hooks.loss.set(format!("another library has overwritten them, and {reason}"));
                return true;
            }
        }
        let unlisted = |cause| {
            verdict::note(Hazard::Remaps, || format!("the mappings cannot be listed: {cause}"))
        };
        match progress.judge_all(&hooks.libc, tracker, budget) {
            Ok(true) => {}
            Ok(false) => return false,
            Err(cause) => {
                unlisted(cause);
                progress.has_stock = false;
            }
        }
        if !std::mem::replace(&mut progress.has_stock, true) {
            take_stock(tracker, verdict::current().0 != Hazard::Remaps).unwrap_or_else(unlisted);
            tracker.journal().record(Event::Suspected(Span::ALL));
        }
        self.done.store(goal, SeqCst);
        true
    }
}

impl Progress {
    fn note_missed_calls(&mut self, tracker: &Tracker) {
        self.has_stock = false;
        tracker.record().forget_sharers();
    }

    /// Judges the code that is new. Returns `false` once that would cost more than `budget`.
    fn judge_all(&mut self, libc: &Libc, tracker: &Tracker, mut budget: usize) -> io::Result<bool> {
        // Code that had no hooks yet may have mapped more, so hooking any calls for another list.
        let mut is_listed = false;
        while !std::mem::replace(&mut is_listed, true) {
            let loads = verdict::loads();
            let Some(all) = loaded::list(budget / LINE_COST)? else { return Ok(false) };
            if !self.enqueue(all, libc, loads) {
                self.note_missed_calls(tracker);
            }
            while let Some(code) = self.queue.pop_if(|code| FILE_COST + code.span.len() <= budget) {
                budget -= FILE_COST + code.span.len();
                if !self.judge(&code)? {
                    self.note_missed_calls(tracker);
                    is_listed = false;
                }
            }
            if !self.queue.is_empty() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes in a new list. Returns `false` if some of the `loads` so far do not show in it: that code has been
    /// unloaded, or is an old library that has been loaded again and so has lost its hooks.
    fn enqueue(&mut self, mut all: Vec<Code>, libc: &Libc, loads: usize) -> bool {
        let holds = |code: &Code, at| (code.span.start()..code.span.end()).contains(at);
        all.retain(|code| !libc.parts.iter().any(|at| holds(code, at)));
        let is_new = |code: &&Code| {
            !self.known.iter().any(|old| old.is_beside(code) && old.span.covers(code.span))
        };
        let new: Vec<_> = all.iter().filter(is_new).cloned().collect();
        let is_whole = self.loads.replace(loads).is_none_or(|before| loads - before <= new.len());
        match is_whole {
            true => self.queue.extend(new),
            false => self.queue.clone_from(&all),
        }
        // The smallest is judged first, which puts the loader ahead of whatever needs a thread.
        self.queue.sort_by_key(|code| Reverse(code.span.len()));
        self.known = all;
        is_whole
    }

    /// Hooks what can be hooked in `code`, and notes what cannot. Returns whether it had no calls to miss.
    fn judge(&mut self, code: &Code) -> io::Result<bool> {
        let name = code.name.display();
        let mut hook = || loop {
            let Judgement { sites, hazard } = code.judge()?;
            verdict::note(hazard, || hazard.blame(&name));
            let (Some(first), Some(chain)) = (sites.first(), chain::find(None)) else {
                return Ok(hazard == Hazard::None);
            };
            // SAFETY: `arch` found the sites, in the file of that one mapping.
            match unsafe { patch::divert(chain, &sites, Owner::Other) }? {
                Outcome::Patched(stubs) => {
                    // The older ones were for a library that has been unloaded.
                    self.stubs.insert(first.address, stubs).map(ManuallyDrop::into_inner);
                    return Ok(false);
                }
                // Another copy of pindown may have been late.
                Outcome::Needless => return Ok(false),
                Outcome::Changed => {
                    return Err(io::Error::other("it has a breakpoint, or has been patched"));
                }
                Outcome::Busy => chain::await_neighbour(),
            }
        };
        hook().or_else(|cause| {
            // If not, it has been unloaded, but may have run.
            if code.is_mapped()? {
                verdict::note(Hazard::Remaps, || {
                    format!("{name} cannot be read or hooked: {cause}")
                });
            }
            Ok(false)
        })
    }
}
