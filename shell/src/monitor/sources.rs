//! The hooks and the userfaultfd of one context, and what becomes of them as the process changes.

use std::ops::ControlFlow;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Once, OnceLock};

use pindown_core::cache::Unwatched;
use pindown_core::unstable::Kind;
use pindown_core::{Span, Switch};
use pindown_hal::{
    Error, Health, Hooks, Mapping, Mappings, Process, Tracker, Userfaultfd, error, host,
    with_ample_stack,
};

use super::choice::Choice;
use super::headroom::Headroom;
use super::kernel::inexactness;
use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};

pub(super) struct Knowledge {
    pub(super) origin: Option<Kind>,
    pub(super) is_watched: bool,
    /// Of the whole process: memory of known origin has been unmapped round libc.
    pub(super) is_bypassed: bool,
}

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
    /// Unset while working hooks are the only monitor. It is decided when they are lost.
    userfaultfd: OnceLock<Option<Userfaultfd>>,
    is_layered: bool,
    /// Regions take in pages that are not the caller's, which another thread may be discarding.
    /// Only hooks give a notice once that is done.
    pub(super) needs_hooks: bool,
    pub(super) mappings: Mappings,
    pub(super) headroom: Headroom,
    pub(super) tracker: &'static Tracker,
    pub(super) process: &'static Process,
    pub(super) fallbacks: Arc<Fallbacks>,
    loss: Once,
    bypass: Once,
    closing: Once,
    /// Relaxed: a late value only registers a message whole that could have been pipelined.
    is_lost: AtomicBool,
}

impl Sources {
    pub(super) fn new(
        Choice { hooks, userfaultfd, mappings, is_layered }: Choice,
        settings: &Settings,
        fallbacks: &Arc<Fallbacks>,
    ) -> Result<Option<Self>, Error> {
        let Some(mappings) = mappings.filter(|_| hooks.is_some() || userfaultfd.is_some()) else {
            return Ok(None);
        };
        let needs_hooks = settings.page_size.is_some_and(|size| size > host::page_size());
        if needs_hooks && hooks.is_none() {
            fallbacks.report(error!(
                Unavailable,
                "not caching: a page_size above the system's needs hooks, or monitor=manual"
            ));
        }
        let headroom = Headroom::default();
        if userfaultfd.is_some() {
            headroom.count(&mappings, fallbacks);
        }
        Ok(Some(Self {
            hooks,
            userfaultfd: userfaultfd.map_or_else(OnceLock::new, |it| Some(it).into()),
            is_layered,
            needs_hooks,
            mappings,
            headroom,
            tracker: Tracker::current()?,
            process: Process::current()?,
            fallbacks: Arc::clone(fallbacks),
            loss: Once::new(),
            bypass: Once::new(),
            closing: Once::new(),
            is_lost: AtomicBool::new(false),
        }))
    }

    /// The monitor that they make now.
    pub(super) fn kind(&self) -> Monitor {
        let has_hooks = self.has_hooks();
        let is_bypassed = has_hooks && self.tracker.record().is_some_and(|it| it.is_bypassed());
        if is_bypassed {
            self.note_bypass();
        }
        match self.userfaultfd() {
            Some(userfaultfd) if self.finds_closed(userfaultfd) => Monitor::None,
            None if has_hooks => Monitor::Hooks,
            Some(userfaultfd) if is_bypassed && !userfaultfd.is_probe_sound() => Monitor::None,
            Some(_) if has_hooks && self.is_layered && !is_bypassed => Monitor::Layered,
            Some(_) if has_hooks => Monitor::Both,
            Some(userfaultfd) if inexactness(userfaultfd).is_none() => Monitor::Userfaultfd,
            _ => Monitor::None,
        }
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
        self.userfaultfd.get()?.as_ref()
    }

    /// Looks whether the program has closed `userfaultfd`, and says so once if it has.
    #[cold]
    pub(super) fn finds_closed(&self, userfaultfd: &Userfaultfd) -> bool {
        userfaultfd.check();
        userfaultfd.has_failed() && {
            self.closing.call_once(|| {
                self.is_lost.store(true, Relaxed);
                self.fallbacks.report(error!(
                    Unavailable,
                    "not caching: the program has closed pindown's userfaultfd",
                    "leave that descriptor open, or close every context and open it again"
                ));
            });
            true
        }
    }

    /// Whether there are hooks that work. It falls back if they have been lost.
    #[inline]
    pub(super) fn has_hooks(&self) -> bool {
        let health = self.hooks.map(Hooks::health);
        if let Some(Health::Lost(reason)) = health {
            self.fall_back(reason);
        }
        health == Some(Health::Working)
    }

    #[cold]
    fn fall_back(&self, reason: &str) {
        self.loss.call_once(|| {
            let open = || {
                self.fallbacks
                    .obtain(Switch::Auto, "userfaultfd", || with_ample_stack(Userfaultfd::open))
            };
            let userfaultfd = self.userfaultfd.get_or_init(|| open().ok().flatten());
            let is_left = userfaultfd.as_ref().is_some_and(|it| inexactness(it).is_none());
            self.is_lost.store(!is_left, Relaxed);
            let kind = if is_left { Monitor::Userfaultfd } else { Monitor::None };
            self.fallbacks.report(error!(
                Unavailable,
                "not using hooks: {reason}", "the monitor is now {kind}"
            ));
        });
    }

    /// The range round `pages` in which a miss needs nothing done, since the hooks saw it being mapped as
    /// ordinary memory, and under `layered` the kernel watches it already.
    pub(super) fn vouched_run(&self, pages: Span) -> Option<Span> {
        let userfaultfd = self.has_hooks().then(|| self.userfaultfd())?;
        userfaultfd.is_none_or(|it| self.is_layered && !it.has_failed()).then_some(())?;
        let mut record = self.tracker.record().filter(|it| !it.is_bypassed())?;
        record.note_miss(pages);
        record.ordinary_run(pages, userfaultfd.is_some())
    }

    /// What the record says of `pages`, which have missed.
    #[inline]
    pub(super) fn look_up(&self, pages: Span) -> Result<Knowledge, Unwatched> {
        loop {
            let mut record = self.tracker.record().ok_or(Unwatched::Refused)?;
            let Some(hooks) = self.hooks.filter(|_| record.take_total_loss()) else {
                record.note_miss(pages);
                let (origin, is_bypassed) = (record.origin(pages), record.is_bypassed());
                let is_watched = record.is_watched(pages);
                return Ok(Knowledge { origin, is_watched, is_bypassed });
            };
            drop(record);
            hooks.recover(self.tracker);
            self.fallbacks.report(error!(
                Unavailable,
                "no longer trusting the hooks with older mappings: a thread was stopped inside \
                 one while others made thousands of memory calls",
                "stop threads for less long"
            ));
        }
    }

    /// Waits up to about a second while the kernel says that the report of an unmap is pending.
    pub(super) fn await_reports(&self) {
        let is_pending = |_: &u32| self.userfaultfd().is_some_and(Userfaultfd::is_pending);
        (0..10_000).take_while(is_pending).for_each(host::pause);
    }

    /// Whether the hooks can be expected to see `pages` being released.
    pub(super) fn is_hooked(&self, pages: Span) -> bool {
        self.has_hooks()
            && self.look_up(pages).is_ok_and(|it| it.origin.is_some() && !it.is_bypassed)
    }

    /// Says once what it costs that memory which libc mapped was unmapped round libc.
    #[cold]
    pub(super) fn note_bypass(&self) {
        let Some(userfaultfd) = self.userfaultfd() else { return };
        let cost = match (userfaultfd.is_probe_sound(), self.is_layered) {
            (false, _) => "not caching on this kernel",
            (true, true) => "checking every hit",
            (true, false) => return,
        };
        self.bypass.call_once(|| {
            self.is_lost.fetch_or(!userfaultfd.is_probe_sound(), Relaxed);
            self.fallbacks.report(error!(
                Unavailable,
                "{cost}: something goes round libc to unmap memory that libc mapped",
                "have it call libc"
            ));
        });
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
