//! Making sure that every system call in the process's code is harmless or hooked.
//!
//! The loader's `mmap` announces a library before its constructors run. From then until it has been
//! judged, the survey is not complete, and the caches use no region that relies on the hooks.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use pindown_core::Span;
use pindown_core::journal::Event;

use super::install::Libc;
use super::judge::Judgement;
use super::loaded::{self, Code};
use super::patch::{self, Outcome};
use super::site::Owner;
use super::stock::take_stock;
use super::{Hazard, Hooks, chain, verdict};
use crate::system::loader;
use crate::system::process::PerProcess;
use crate::system::raw::RawPages;
use crate::system::thread::{Thread, Uncancellable};
use crate::{Error, Tracker, host, locked, with_ample_stack};

/// The most work that a call does itself, as bytes of code: about 5 ms. More is left to a thread.
const IN_A_CALL: usize = 12 << 20;
/// What opening a file costs, and reading a line of the list of mappings, in the same unit.
const FILE_COST: usize = 64 << 10;
const LINE_COST: usize = 2 << 10;

/// How long one call waits for that thread, and how old the thread may be for that. An MPI program's code
/// takes it about 10 ms, so the first pins are cached there too. Beside more code, pins register instead.
const LONGEST_WAIT: Duration = Duration::from_millis(6);
const YOUTH: Duration = Duration::from_millis(30);

const NOBODY: usize = 0;
const OWN_THREAD: usize = 1;

static SURVEY: PerProcess<Survey> = PerProcess::new();

/// SeqCst throughout: a round's events come before it counts as done.
#[derive(Default)]
pub(super) struct Survey {
    /// How many arrivals of code have been dealt with.
    done: AtomicUsize,
    /// Who is at work: one of the two constants, or a thread's identity. Only that one takes the next two locks.
    worker: AtomicUsize,
    progress: Mutex<Progress>,
    thread: Mutex<Option<Thread>>,
    /// When the thread was started.
    start: Mutex<Option<Instant>>,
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
        // Not for ever, since that thread may be waiting for the loader's lock, and the caller have it.
        (0..10_000).take_while(is_brief).for_each(host::pause);
        Self::await_thread(hooks);
        Ok(())
    }

    /// The time decides only whether the caller's next pin is cached.
    #[cold]
    pub(super) fn await_thread(hooks: &Hooks) {
        let Some(start) = SURVEY.existing().and_then(|it| *locked(&it.start)) else { return };
        let end = (start + YOUTH).min(Instant::now() + LONGEST_WAIT);
        (64..).take_while(|_| !hooks.is_settled() && Instant::now() < end).for_each(host::pause);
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
            while !hooks.is_settled() && survey.round(hooks, tracker, usize::MAX).is_ok() {}
            survey.worker.store(NOBODY, SeqCst);
        };
        with_ample_stack(|| {
            let _uncancellable = Uncancellable::new();
            if hooks.is_settled() || survey.round(hooks, tracker, IN_A_CALL).unwrap_or(true) {
                return survey.worker.store(NOBODY, SeqCst);
            }
            let mut thread = locked(&survey.thread);
            thread.take().into_iter().for_each(Thread::join);
            *locked(&survey.start) = Some(Instant::now());
            survey.worker.store(OWN_THREAD, SeqCst);
            *thread = Thread::spawn(c"pindown-survey", finish).map_err(|_| finish()).ok();
        });
    }

    /// Deals with all that has happened so far. Returns `false` if that costs more than `budget`, and
    /// fails only for want of something that a later round may have.
    fn round(&self, hooks: &Hooks, tracker: &Tracker, budget: usize) -> io::Result<bool> {
        let (goal, mut progress) = (verdict::arrivals(), locked(&self.progress));
        if !hooks.libc.is_unchanged() {
            self.done.store(0, SeqCst);
            progress.note_missed_calls(tracker);
            loader::note_mapping();
            if let Err(reason) = hooks.libc.hook() {
                tracker.journal().record(Event::Suspected(Span::ALL));
                let _ =
                    hooks.loss.set(format!("another library has overwritten them, and {reason}"));
                return Ok(true);
            }
        }
        let mut work = || {
            let is_done = progress.judge_all(&hooks.libc, tracker, budget)?;
            if is_done && !progress.has_stock {
                // From here on, the hooks see a ring being used.
                loaded::has_ring()?.then(verdict::note_ring);
                take_stock(tracker, verdict::current().0 != Hazard::Remaps)?;
                tracker.journal().record(Event::Suspected(Span::ALL));
                progress.has_stock = true;
            }
            io::Result::Ok(is_done)
        };
        match work() {
            Ok(true) => {}
            Err(cause) if !is_passing(&cause) => {
                verdict::note(Hazard::Remaps, || format!("the mappings cannot be listed: {cause}"));
                tracker.journal().record(Event::Suspected(Span::ALL));
            }
            unfinished => return unfinished,
        }
        self.done.store(goal, SeqCst);
        Ok(true)
    }
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EBADF))
}

impl Progress {
    fn note_missed_calls(&mut self, tracker: &Tracker) {
        self.has_stock = false;
        tracker.holes.distrust();
        tracker.holes.review(&mut tracker.record());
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
            let cost = self.queue.iter().map(|code| FILE_COST + code.span.len()).sum();
            let Some(left) = budget.checked_sub(cost) else { return Ok(false) };
            while let Some(code) = self.queue.last().cloned() {
                let Some(is_quiet) = self.judge(&code, budget > IN_A_CALL)? else {
                    return Ok(false);
                };
                if !is_quiet {
                    self.note_missed_calls(tracker);
                    is_listed = false;
                }
                self.queue.pop();
            }
            budget = left;
        }
        Ok(true)
    }

    /// Takes in a new list. Returns `false` if one of the `loads` so far does not show in it: that code has been
    /// unloaded, or is an old library that has been loaded again and so has lost its hooks.
    fn enqueue(&mut self, mut all: Vec<Code>, libc: &Libc, loads: usize) -> bool {
        all.retain(|code| !code.is_only_pindown() && !libc.parts.iter().any(|&at| code.holds(at)));
        let is_new = |code: &&Code| {
            !self.known.iter().any(|old| old.is_beside(code) && old.span.covers(code.span))
        };
        let mut new: Vec<_> = all.iter().filter(is_new).collect();
        self.queue.extend(new.iter().copied().cloned());
        let shows =
            |at| new.iter().position(|code| code.holds(at)).map(|it| new.swap_remove(it)).is_some();
        let places = verdict::places_of(self.loads.replace(loads).unwrap_or(loads)..loads);
        let is_whole = places.is_some_and(|places| places.into_iter().all(shows));
        if !is_whole {
            self.queue.clone_from(&all);
        }
        self.known = all;
        is_whole
    }

    /// Hooks what can be hooked in `code`, and notes what cannot. Returns whether it had no calls to miss, or
    /// `None` if that takes waiting for the loader, which only the survey's own thread may do.
    fn judge(&mut self, code: &Code, may_wait: bool) -> io::Result<Option<bool>> {
        let (name, mut loads) = (code.name.display(), None);
        loop {
            let outcome = match self.hook(code) {
                Ok((Hazard::None, has_sites)) => return Ok(Some(!has_sites)),
                Err(cause) if is_passing(&cause) => return Err(cause),
                Err(_) if !may_wait => return Ok(None),
                outcome => outcome,
            };
            // It may be coming or going. A failure counts only if nothing was loaded from before it until after.
            let before = loads.replace(verdict::loads());
            outcome.is_err().then(loader::await_loads);
            match outcome {
                // It has been unloaded, but may have run.
                _ if !code.is_mapped()? => {}
                Ok((hazard, _)) => verdict::note(hazard, || hazard.blame(name)),
                // A load is counted only some time after its first mapping.
                Err(_) if before != Some((loader::await_loads(), verdict::loads()).1) => continue,
                Err(cause) => verdict::note(Hazard::Remaps, || {
                    format!("{name} cannot be read or hooked: {cause}")
                }),
            }
            return Ok(Some(false));
        }
    }

    /// Returns the hazard that is left, and whether there were sites to hook.
    fn hook(&mut self, code: &Code) -> io::Result<(Hazard, bool)> {
        let Judgement { sites, hazard } = code.judge()?;
        while let Some((first, chain)) = sites.first().zip(chain::find(None)) {
            // SAFETY: `arch` found the sites, in the file of that one mapping.
            match unsafe { patch::divert(chain, &sites, Owner::Other, code.is_writable()) }? {
                // The older ones were for a library that has been unloaded.
                Outcome::Patched(stubs) => {
                    _ = self.stubs.insert(first.address, stubs).map(ManuallyDrop::into_inner)
                }
                Outcome::Needless => {}
                Outcome::Changed => {
                    return Err(io::Error::other("it has a breakpoint, or has been patched"));
                }
                Outcome::Busy => {
                    chain::await_neighbour();
                    continue;
                }
            }
            break;
        }
        Ok((hazard, !sites.is_empty()))
    }
}
