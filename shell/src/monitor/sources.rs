//! The hooks and the userfaultfd of one context, and what becomes of them as the process changes.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};

use pindown_core::Span;
use pindown_core::cache::{Notice, Unwatched};
use pindown_core::journal::Event;
use pindown_core::unstable::{Kind, Terms};
use pindown_hal::{
    Cuda, Error, Hazard, Hooks, Mapping, Mappings, Process, Tracker, Userfaultfd, error, host,
    with_ample_stack,
};

use super::choice::Choice;
use super::headroom::Headroom;
use super::kernel::{self, inexactness};
use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};

/// How many pauses a pin waits for other threads' unmaps before it registers instead: about 4 ms.
const CATCH_UP_ROUNDS: u32 = 100;

/// The mappings that a watcher takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// Those whose pages only this process can take away.
    Private,
    /// Any, since the caller answers for every loss of pages but an unmap.
    Any,
}

#[derive(Debug)]
pub(super) struct Sources {
    hooks: Option<&'static Hooks>,
    /// Unset until it is needed.
    userfaultfd: OnceLock<Result<Userfaultfd, Error>>,
    /// `Auto`, or the monitor that was asked for by name.
    wanted: Monitor,
    /// Whether the program vouches that no shared mapping loses pages.
    pub(super) is_vouched: bool,
    /// Regions take in pages that are not the caller's, which another thread may be discarding.
    /// Only hooks give a notice once that is done.
    pub(super) needs_hooks: bool,
    pub(super) mappings: Mappings,
    pub(super) headroom: Headroom,
    pub(super) tracker: &'static Tracker,
    pub(super) process: &'static Process,
    pub(super) fallbacks: Arc<Fallbacks>,
    /// The grade of the last trouble that was reported. Relaxed: it guards no memory.
    reported: AtomicU8,
    /// Relaxed: a late value only registers a message whole that could have been pipelined.
    is_lost: AtomicBool,
    /// Whether it has ended its watches for a GPU. Relaxed: it guards no memory.
    has_yielded: AtomicBool,
}

impl Sources {
    pub(super) fn new(
        Choice { hooks, userfaultfd, mappings, wanted }: Choice,
        settings: &Settings,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Self, Error> {
        let needs_hooks = settings.page_size.is_some_and(|size| size > host::page_size());
        if needs_hooks && hooks.is_none() {
            fallbacks.report(error!(
                Unavailable,
                "not caching: a page_size above the system's needs hooks, or monitor=manual"
            ));
        }
        let sources = Self {
            hooks,
            userfaultfd: userfaultfd.map_or_else(OnceLock::new, |it| Ok(it).into()),
            wanted,
            is_vouched: settings.cache_shared_mappings,
            needs_hooks,
            mappings,
            headroom: Headroom::default(),
            tracker: Tracker::current()?,
            process: Process::current()?,
            fallbacks: Arc::clone(fallbacks),
            reported: 0.into(),
            is_lost: false.into(),
            has_yielded: false.into(),
        };
        if !matches!(sources.mode(), Monitor::Hooks | Monitor::None) {
            sources.headroom.count(&sources.mappings, fallbacks);
        }
        Ok(sources)
    }

    /// The monitor that they make now.
    pub(super) fn kind(&self) -> Monitor {
        self.settle();
        self.userfaultfd().map(Userfaultfd::check);
        self.mode()
    }

    /// The cheapest monitor that is exact, by what is known so far, and no cheaper than the one that was asked for.
    #[inline]
    fn mode(&self) -> Monitor {
        match (self.wanted, self.hazard()) {
            (Monitor::Auto, Some(Hazard::None)) | (Monitor::Hooks, Some(_)) => Monitor::Hooks,
            (_, hazard) => self.mode_with_watches(hazard),
        }
    }

    /// What the hooks cannot see. `None` if there are none that work.
    #[inline]
    fn hazard(&self) -> Option<Hazard> {
        self.hooks.filter(|hooks| hooks.loss().is_none()).map(|hooks| hooks.hazard().0)
    }

    fn mode_with_watches(&self, hazard: Option<Hazard>) -> Monitor {
        if self.process.is_inherited() {
            return Monitor::None;
        }
        if self.wanted == Monitor::Auto && Cuda::may_read_host_memory(false) {
            return self.mode_beside_gpu();
        }
        let opened = self.userfaultfd.get_or_init(|| with_ample_stack(Userfaultfd::open));
        let mode = match (opened, hazard) {
            (Ok(userfaultfd), _) if userfaultfd.has_failed() => Monitor::None,
            (Ok(_), Some(Hazard::None | Hazard::Discards)) if self.wanted != Monitor::Both => {
                Monitor::Layered
            }
            (Ok(_), Some(Hazard::None | Hazard::Discards)) => Monitor::Both,
            (Ok(userfaultfd), Some(_)) if inexactness(userfaultfd).is_none() => Monitor::Both,
            (Ok(userfaultfd), None) if inexactness(userfaultfd).is_none() => Monitor::Userfaultfd,
            (Err(_), Some(Hazard::None)) => Monitor::Hooks,
            _ => Monitor::None,
        };
        let is_closed = opened.as_ref().is_ok_and(Userfaultfd::has_failed);
        let grade = if is_closed { u8::MAX } else { hazard.map_or(u8::MAX - 1, |it| it as u8) };
        if self.reported.load(Relaxed) < grade && self.reported.fetch_max(grade, Relaxed) < grade {
            self.is_lost.store(mode == Monitor::None, Relaxed);
            self.trouble(mode, opened).into_iter().for_each(|it| self.fallbacks.report(it));
        }
        mode
    }

    /// Does without watches, and ends those that there are.
    #[cold]
    fn mode_beside_gpu(&self) -> Monitor {
        if !self.has_yielded.swap(true, Relaxed) {
            self.is_lost.store(true, Relaxed);
            let mut record = self.tracker.record();
            record.give_up(Span::ALL);
            record.report(Event::Suspected(Span::ALL));
            drop(record);
            let cause =
                self.hooks.map_or("there are no hooks", |it| it.loss().unwrap_or(it.hazard().1));
            self.fallbacks.report(error!(
                Unavailable,
                "not caching the host's memory: {cause}, and a GPU could not read what userfaultfd watches",
                "set monitor=both if no kernel reads memory from malloc, or use a pool"
            ));
        }
        Monitor::None
    }

    /// Ends the watches once a GPU's library has come, even in a process that pins nothing more.
    pub(super) fn yield_to_gpu(&self) {
        if self.wanted == Monitor::Auto
            && self.userfaultfd().is_some()
            && Cuda::may_read_host_memory(true)
        {
            // A watch may have begun just as the others ended.
            self.tracker.record().give_up(Span::ALL);
            self.mode_beside_gpu();
        }
    }

    /// Why the monitor is `mode` and no better.
    #[cold]
    fn trouble(&self, mode: Monitor, opened: &Result<Userfaultfd, Error>) -> Option<Error> {
        if opened.as_ref().is_ok_and(Userfaultfd::has_failed) {
            return Some(error!(
                Unavailable,
                "not caching: the program has closed pindown's userfaultfd",
                "leave that descriptor open, or close every context and open it again"
            ));
        }
        let cause = self.hooks.map(|hooks| hooks.loss().unwrap_or(hooks.hazard().1));
        let and_cause = cause.map_or(String::new(), |cause| format!("{cause}, and "));
        Some(match (opened, mode) {
            (Err(error), _) => error
                .clone()
                .with_context(format_args!("not caching: {and_cause}there is no userfaultfd")),
            (Ok(userfaultfd), Monitor::None) => {
                let flaw = inexactness(userfaultfd)?;
                error!(Unavailable, "not caching: {and_cause}{flaw}", "run Linux 5.19")
            }
            (_, Monitor::Both) if self.wanted == Monitor::Both => return None,
            (_, Monitor::Layered) if self.wanted == Monitor::Layered => return None,
            (_, Monitor::Layered) => {
                error!(Unavailable, ("watching memory with userfaultfd: {}", cause?))
            }
            (_, Monitor::Both) => error!(Unavailable, ("checking every hit: {}", cause?)),
            _ => error!(Unavailable, ("not using hooks: {}", cause?), "the monitor is now {mode}"),
        })
    }

    #[inline]
    pub(super) fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    pub(super) fn canary(&self) -> Option<&'static AtomicUsize> {
        self.hooks?.canary()
    }

    #[inline]
    pub(super) fn userfaultfd(&self) -> Option<&Userfaultfd> {
        self.userfaultfd.get()?.as_ref().ok()
    }

    pub(super) fn has_hooks(&self) -> bool {
        self.hazard().is_some()
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.hooks.is_none_or(Hooks::is_settled)
    }

    /// Has the hooks look at what has changed in the process. Returns whether they are done.
    #[inline]
    pub(super) fn settle(&self) -> bool {
        self.hooks.is_none_or(|hooks| !self.process.is_inherited() && hooks.settle())
    }

    /// Does `settle`, and waits a little if that has been left to a thread.
    #[inline]
    pub(super) fn review(&self) {
        if !self.settle() && !self.process.is_inherited() {
            self.hooks.inspect(|hooks| hooks.await_survey());
        }
    }

    /// The terms for `pages`, if the record alone can give them.
    pub(super) fn recorded_terms(&self, pages: Span, is_persistent: bool) -> Option<Terms> {
        let mode = self.settle().then(|| self.mode())?;
        let mut record = self.tracker.record();
        if let Monitor::Hooks | Monitor::Layered = mode
            && let Some(run) = record.ordinary_run(pages, mode == Monitor::Layered)
        {
            return Some(Terms::Within(run));
        }
        let count = self.tracker.holes.count().filter(|_| !is_persistent && !self.is_vouched)?;
        self.tracker.holes.review(&mut record);
        let is_counted =
            record.origin(pages) == Some(Kind::Shared) && self.hazard() == Some(Hazard::None);
        is_counted.then_some(Terms::Counted(count))
    }

    /// Vouches for `pages`, which have missed, if they are within `scope`.
    ///
    /// Under `layered`, the kernel's report of an unmap comes after the address can be reused. That is
    /// harmless, since every call that could map it again is hooked.
    pub(super) fn watch(&self, pages: Span, scope: Scope) -> Result<Notice, Unwatched> {
        self.settle().then_some(()).ok_or(Unwatched::Pending)?;
        let (mode, (origin, is_watched)) = (self.mode(), self.look_up(pages));
        let is_known = origin.is_some() && self.has_hooks();
        match (mode, self.userfaultfd()) {
            (Monitor::Hooks, _) if origin == Some(Kind::Ordinary) => Ok(Notice::Prompt),
            (Monitor::Hooks, _) => {
                self.admit(pages, scope, |_, _| is_known).map(|()| Notice::Prompt)
            }
            (Monitor::None, _) | (_, None) => Err(Unwatched::NoMonitor),
            (Monitor::Layered, _) if origin == Some(Kind::Ordinary) && is_watched => {
                Ok(Notice::Prompt)
            }
            (Monitor::Layered, _) if is_known => {
                kernel::watch(self, pages, scope, true).map(|()| Notice::Prompt)
            }
            // What the kernel cannot do, the hooks have to.
            (_, Some(userfaultfd)) if !is_known && inexactness(userfaultfd).is_some() => {
                Err(Unwatched::Refused)
            }
            _ if self.needs_hooks && !self.has_hooks() => Err(Unwatched::Refused),
            _ => kernel::watch(self, pages, scope, is_known).map(|()| Notice::Lagging),
        }
    }

    /// The origin of `pages`, and whether they are watched.
    fn look_up(&self, pages: Span) -> (Option<Kind>, bool) {
        loop {
            let mut record = self.tracker.record();
            let Some(hooks) = self.hooks.filter(|_| record.take_total_loss()) else {
                return (record.origin(pages), record.is_watched(pages));
            };
            drop(record);
            hooks.recover(self.tracker);
        }
    }

    /// Whether the hooks can be expected to see `pages` being unmapped.
    pub(super) fn is_hooked(&self, pages: Span) -> bool {
        let sees_unmaps = |hazard| hazard != Hazard::Remaps || self.wanted == Monitor::Hooks;
        self.settle() && self.hazard().is_some_and(sees_unmaps) && self.look_up(pages).0.is_some()
    }

    /// Whether every release of watched memory so far has been reported. It waits a little for that.
    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        self.userfaultfd().is_none_or(|it| it.is_quiet() || self.await_quiet(it))
    }

    #[cold]
    fn await_quiet(&self, userfaultfd: &Userfaultfd) -> bool {
        // An unmap is mostly over before it is worth asking whether the descriptor is still there.
        let is_there = |&round: &u32| round != 16 || self.kind() != Monitor::None;
        (0..CATCH_UP_ROUNDS).take_while(is_there).any(|round| {
            host::pause(round);
            userfaultfd.is_quiet()
        })
    }

    /// Waits up to about a second while the kernel says that the report of an unmap is pending.
    pub(super) fn await_reports(&self) {
        let is_pending = |_: &u32| self.userfaultfd().is_some_and(Userfaultfd::is_pending);
        (0..10_000).take_while(is_pending).for_each(host::pause);
    }

    /// Asks the kernel whether each mapping under `pages` may be cached, and then has `watch` take
    /// it, with its part of the pages.
    pub(super) fn admit(
        &self,
        pages: Span,
        scope: Scope,
        watch: impl Fn(Span, Span) -> bool,
    ) -> Result<(), Unwatched> {
        let mut admitted_to = pages.start();
        let refusal = self.mappings.visit(pages, |mapping: Mapping| {
            let part = pages.intersection(mapping.span).filter(|it| it.start() == admitted_to);
            if !mapping.is_accessible && scope == Scope::Private {
                ControlFlow::Break(Unwatched::Inaccessible)
            } else if !mapping.is_private && scope == Scope::Private {
                ControlFlow::Break(Unwatched::SharedMapping)
            } else if part.is_some_and(|part| watch(part, mapping.span)) {
                admitted_to = mapping.span.end();
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(Unwatched::Refused)
            }
        });
        match refusal {
            Ok(None) if admitted_to >= pages.end() => Ok(()),
            Ok(Some(why)) => Err(why),
            _ => Err(Unwatched::Refused),
        }
    }
}
