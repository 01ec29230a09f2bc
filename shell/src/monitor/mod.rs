//! The monitors of one context, and the memory that they vouch for.

mod choice;
mod headroom;

pub(crate) use choice::obtain;

use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use pindown_core::cache::{self, Notice, Unwatched};
use pindown_core::journal::Event;
use pindown_core::{Span, Switch};
use pindown_hal::{Canary, Error, Hooks, Mapping, Mappings, Process, Userfaultfd, host};

use crate::settings::{Monitor, Settings};
use crate::statistics::Fallbacks;

/// How many pauses a pin waits for other threads' unmaps before it registers instead: about 4 ms.
const CATCH_UP_ROUNDS: u32 = 100;

#[derive(Debug)]
pub(crate) struct Monitors {
    /// Unset while working hooks are the only monitor. It is decided when they are lost.
    userfaultfd: OnceLock<Option<Userfaultfd>>,
    hooks: Option<&'static Hooks>,
    /// Set once the loss of the hooks has been dealt with.
    fallen_back: OnceLock<()>,
    mappings: Option<Mappings>,
    is_manual: bool,
    cache_shared_mappings: bool,
    /// Regions take in pages that are not the caller's, which another thread may be discarding.
    /// Only hooks give a notice once that is done.
    needs_hooks: bool,
    process: &'static Process,
    fallbacks: Arc<Fallbacks>,
}

impl Monitors {
    pub(crate) fn start(settings: &Settings, fallbacks: Arc<Fallbacks>) -> Result<Self, Error> {
        let choice::Choice { hooks, userfaultfd, mappings } = choice::choose(settings, &fallbacks)?;
        let needs_hooks = settings.page_size.is_some_and(|size| size > host::page_size());
        if needs_hooks && hooks.is_none() && userfaultfd.is_some() {
            fallbacks.report(
                "not caching: a page_size above the system's needs monitor=hooks, both or manual",
            );
        }
        let is_open_question = hooks.is_some() && userfaultfd.is_none();
        Ok(Self {
            userfaultfd: if is_open_question { OnceLock::new() } else { userfaultfd.into() },
            hooks,
            fallen_back: OnceLock::new(),
            mappings,
            is_manual: settings.monitor == Monitor::Manual && hooks.is_none(),
            cache_shared_mappings: settings.cache_shared_mappings,
            needs_hooks,
            process: Process::current()?,
            fallbacks,
        })
    }

    pub(crate) fn kind(&self) -> Monitor {
        match (self.userfaultfd().is_some(), self.has_hooks()) {
            (true, true) => Monitor::Both,
            (true, false) => Monitor::Userfaultfd,
            (false, true) => Monitor::Hooks,
            _ if self.is_manual => Monitor::Manual,
            _ => Monitor::None,
        }
    }

    /// Whether whole buffers stay cached, and whether fragments do instead.
    pub(crate) fn what_stays(&self, settings: &Settings) -> (bool, bool) {
        let (works, fragments) = (self.kind() != Monitor::None, settings.leave_pinned_pipeline);
        if settings.leave_pinned == Switch::On && fragments == Switch::On {
            self.fallbacks.report(
                "not using leave_pinned_pipeline: leave_pinned is on too, and wins; switch one off",
            );
        }
        let keeps_fragments = fragments != Switch::Off && settings.leave_pinned != Switch::On;
        if keeps_fragments && !works {
            self.fallbacks.report("not using leave_pinned_pipeline: no monitor works");
        }
        (
            works && settings.leave_pinned != Switch::Off && !keeps_fragments,
            works && keeps_fragments,
        )
    }

    /// What the shortest hit checks in place of [`check_hooks`](Self::check_hooks).
    pub(crate) fn canary(&self) -> Canary {
        self.hooks.map_or_else(Canary::constant, Hooks::canary)
    }

    /// Falls back if the hooks have been overwritten. Call it before any other use of the cache.
    #[inline]
    pub(crate) fn check_hooks(&self) {
        if self.hooks.is_some() && self.fallen_back.get().is_none() && !self.has_hooks() {
            self.fall_back();
        }
    }

    #[cold]
    fn fall_back(&self) {
        // In a forked child, a thread that is gone may have been in here.
        if self.process.is_inherited() {
            return;
        }
        self.fallen_back.get_or_init(|| {
            let open = || obtain(Switch::Auto, "userfaultfd", &self.fallbacks, Userfaultfd::open);
            self.userfaultfd.get_or_init(|| open().ok().flatten());
            self.process.journal().record(Event::Suspected(Span::ALL));
            let kind = self.kind();
            self.fallbacks.report(format_args!(
                "another library overwrote the libc hooks; the monitor is now {kind}"
            ));
        });
    }

    fn has_hooks(&self) -> bool {
        self.hooks.is_some_and(Hooks::are_intact)
    }

    #[inline]
    fn userfaultfd(&self) -> Option<&Userfaultfd> {
        self.userfaultfd.get()?.as_ref()
    }

    fn was_just_mapped(&self, pages: Span) -> bool {
        matches!(self.process.journal().latest(), Some(Event::Mapped(span)) if span.covers(pages))
    }

    /// Admits each mapping under `pages`, and has `userfaultfd` watch it.
    fn admit(
        &self,
        mappings: &Mappings,
        pages: Span,
        userfaultfd: Option<&Userfaultfd>,
    ) -> Result<(), Unwatched> {
        let mut admitted_to = pages.start();
        let refusal = mappings.visit(pages, |mapping: Mapping| {
            let watch = |userfaultfd: &Userfaultfd| userfaultfd.watch(mapping).is_ok();
            if !mapping.is_accessible {
                ControlFlow::Break(Unwatched::Inaccessible)
            } else if !mapping.is_private && !self.cache_shared_mappings {
                ControlFlow::Break(Unwatched::SharedMapping)
            } else if mapping.span.start() > admitted_to || !userfaultfd.is_none_or(watch) {
                ControlFlow::Break(Unwatched::Refused)
            } else {
                admitted_to = mapping.span.end();
                ControlFlow::Continue(())
            }
        });
        match refusal {
            Ok(None) if admitted_to >= pages.end() => Ok(()),
            Ok(Some(why)) => Err(why),
            _ => Err(Unwatched::Refused),
        }
    }
}

impl cache::Monitor for Monitors {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        if self.is_manual {
            return Ok(Notice::Prompt);
        }
        let mappings = self.mappings.as_ref().ok_or(Unwatched::NoMonitor)?;
        match self.userfaultfd() {
            Some(_) if self.needs_hooks && !self.has_hooks() => Err(Unwatched::Refused),
            Some(_) if !headroom::allows_watch(mappings, &self.fallbacks) => {
                Err(Unwatched::Refused)
            }
            Some(userfaultfd) => {
                // Another thread may change the rest of a mapping between the query and the watch.
                let admit = || self.admit(mappings, pages, Some(userfaultfd));
                admit()
                    .or_else(|why| if why == Unwatched::Refused { admit() } else { Err(why) })?;
                Ok(Notice::Lagging)
            }
            // A buffer is often pinned straight after it is mapped, and then needs no query.
            None if self.was_just_mapped(pages) && self.has_hooks() => Ok(Notice::Prompt),
            None if self.has_hooks() => self.admit(mappings, pages, None).map(|()| Notice::Prompt),
            None => Err(Unwatched::NoMonitor),
        }
    }

    fn catch_up(&self) -> bool {
        let Some(userfaultfd) = self.userfaultfd() else { return true };
        userfaultfd.is_quiet() || await_quiet(userfaultfd)
    }
}

#[cold]
fn await_quiet(userfaultfd: &Userfaultfd) -> bool {
    (0..CATCH_UP_ROUNDS).take_while(|_| !userfaultfd.has_failed()).any(|round| {
        host::pause(round);
        userfaultfd.is_quiet()
    })
}
