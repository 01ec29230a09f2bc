//! What vouches for one context's memory: the program's own watchers, and then the hooks and the kernel.
//! What those refuse because it has a file goes to `Files`.
//!
//! No key goes out but through the cache's gate, which reads the canary and the journal.

mod checks;
mod choice;
mod files;
mod headroom;
mod kernel;
mod sources;
mod watchers;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use pindown_core::cache::{Monitor as Watcher, Notice, Unwatched};
use pindown_core::unstable::{Classifier, Terms};
use pindown_core::{Span, Switch};
use pindown_hal::{Error, Tracker, error};

use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};
use checks::Checks;
use files::Files;
use sources::{Scope, Sources};
use watchers::{Manual, Watchers};

pub(crate) struct Monitors {
    /// The program's, which come first. Under `manual`, the last takes everything.
    own: Watchers,
    /// Present if `sources` is.
    files: Option<Files>,
    /// Present if there are hooks or a userfaultfd.
    sources: Option<Arc<Sources>>,
    fallbacks: Arc<Fallbacks>,
}

impl Monitors {
    /// `is_needed` is false if every region will be paged on demand.
    pub(crate) fn start(
        settings: &Settings,
        is_needed: bool,
        fallbacks: Arc<Fallbacks>,
    ) -> Result<Self, Error> {
        let choice = choice::choose(settings, &fallbacks)?;
        let sources =
            choice.map(|it| Sources::new(it, settings, &fallbacks)).transpose()?.map(Arc::new);
        let mut own = Watchers(settings.watchers.0.clone());
        if settings.monitor == Monitor::Manual && sources.is_none() {
            own.0.push(Arc::new(Manual));
        }
        let monitors = Self { own, files: sources.clone().map(Files::new), sources, fallbacks };
        if is_needed && monitors.kind() == Monitor::None {
            choice::do_without(settings, &monitors.fallbacks)?;
        }
        choice::disable_sbrk(settings, &monitors.fallbacks).map(|()| monitors)
    }

    pub(crate) fn has_hooks(&self) -> bool {
        self.sources.as_ref().is_some_and(|sources| sources.has_hooks())
    }

    /// The monitor that is at work now.
    pub(crate) fn kind(&self) -> Monitor {
        match self.sources.as_ref().map_or(Monitor::None, |sources| sources.kind()) {
            Monitor::None if !self.own.0.is_empty() => Monitor::Manual,
            kind => kind,
        }
    }

    /// Whether there was a monitor, and it has been found that none is left.
    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.sources.as_ref().is_some_and(|sources| sources.is_lost()) && self.own.0.is_empty()
    }

    /// What the caches have to subscribe to.
    pub(crate) fn tracker(&self) -> Option<&'static Tracker> {
        self.sources.as_ref().map(|sources| sources.tracker)
    }

    /// Ends every watch, if the process has got a GPU that they would shut out.
    pub(crate) fn yield_to_gpu(&self) {
        self.sources.as_ref().inspect(|sources| sources.yield_to_gpu());
    }

    /// Ends the watches in `span` that no context's regions need.
    pub(crate) fn end_idle_watches(&self, span: Span) {
        self.sources.as_ref().inspect(|sources| kernel::end_idle_watches(sources, span));
    }

    /// Whether whole buffers stay cached, and whether fragments do instead.
    pub(crate) fn what_stays(&self, settings: &Settings, is_needed: bool) -> (bool, bool) {
        let works = self.kind() != Monitor::None || !is_needed;
        let fragments = settings.leave_pinned_pipeline;
        if settings.leave_pinned == Switch::On && fragments == Switch::On {
            self.fallbacks.report(error!(
                Unavailable,
                "not using leave_pinned_pipeline: leave_pinned is on too, and wins",
                "switch one off"
            ));
        }
        let keeps_fragments = fragments != Switch::Off && settings.leave_pinned != Switch::On;
        if keeps_fragments && !works {
            self.fallbacks
                .report(error!(Unavailable, "not using leave_pinned_pipeline: no monitor works"));
        }
        (
            works && settings.leave_pinned != Switch::Off && !keeps_fragments,
            works && keeps_fragments,
        )
    }
}

impl Classifier for Monitors {
    fn watch(&self, pages: Span, is_persistent: bool) -> Result<Terms, Unwatched> {
        let passed_on = match self.own.watch(pages) {
            Err(why @ (Unwatched::NoMonitor | Unwatched::Refused)) => why,
            answer => return answer.map(Terms::Notice),
        };
        let (sources, files) = self.sources.as_ref().zip(self.files.as_ref()).ok_or(passed_on)?;
        match sources.recorded_terms(pages, is_persistent) {
            // The program's watchers have to be asked about the rest of that range.
            Some(Terms::Within(_)) if !self.own.0.is_empty() => {
                return Ok(Terms::Notice(Notice::Prompt));
            }
            Some(terms) => return Ok(terms),
            None => {}
        }
        match sources.watch(pages, Scope::Private) {
            Err(why) if why == Unwatched::SharedMapping || is_persistent => {
                files.watch(pages, is_persistent)
            }
            Ok(Notice::Lagging) if is_persistent => {
                files.terms(pages, Checks { catches_up: true, is_persistent, ..Checks::default() })
            }
            Err(Unwatched::NoMonitor) => Err(passed_on),
            answer => answer.map(Terms::Notice),
        }
    }

    fn is_current(&self, pages: Span, tag: u64) -> bool {
        self.files.as_ref().is_some_and(|files| files.is_current(pages, tag))
    }

    fn counter(&self) -> &AtomicUsize {
        self.tracker().map_or(Manual.canary(), |tracker| tracker.holes.counter())
    }

    fn is_settled(&self) -> bool {
        self.sources.as_ref().is_none_or(|sources| sources.is_settled())
    }
}

impl Watcher for Monitors {
    /// The caches ask the classifier instead.
    fn watch(&self, _: Span) -> Result<Notice, Unwatched> {
        Err(Unwatched::Refused)
    }

    fn catch_up(&self) -> bool {
        self.own.catch_up() && self.sources.as_ref().is_none_or(|sources| sources.catch_up())
    }

    fn canary(&self) -> &AtomicUsize {
        self.sources.as_ref().and_then(|sources| sources.canary()).unwrap_or(Manual.canary())
    }

    fn review(&self) {
        self.sources.as_ref().inspect(|sources| sources.review());
    }
}

impl fmt::Debug for Monitors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitors").field("sources", &self.sources).finish_non_exhaustive()
    }
}
