//! What vouches for one context's memory: a list of watchers, of which the first that can decides.
//!
//! | Monitor | The program's own watchers, and then |
//! | --- | --- |
//! | `layered` | `Layered`, `Checked` |
//! | `userfaultfd`, `both` | `Checked` |
//! | `hooks` | `HooksAlone`, and `Checked` for when the hooks are lost |
//! | `manual` | `Manual` |
//!
//! No key goes out but through the cache's gate, which reads the canary and the journal.

mod choice;
mod headroom;
mod kernel;
mod sources;
mod watchers;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use pindown_core::cache::{Monitor as Watcher, Notice, Unwatched};
use pindown_core::{Span, Switch};
use pindown_hal::{Error, Tracker, error};

use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};
use sources::Sources;
use watchers::{Checked, HooksAlone, Layered, Manual};

pub(crate) struct Monitors {
    watchers: Vec<Arc<dyn Watcher + Send>>,
    /// Present if there are hooks or a userfaultfd.
    sources: Option<Arc<Sources>>,
    /// Whether the program vouches for some memory itself.
    is_manual: bool,
    fallbacks: Arc<Fallbacks>,
}

impl Monitors {
    pub(crate) fn start(settings: &Settings, fallbacks: Arc<Fallbacks>) -> Result<Self, Error> {
        let choice = choice::choose(settings, &fallbacks)?;
        let mut watchers = settings.watchers.0.0.clone();
        let sources = Sources::new(choice, settings, &fallbacks)?.map(Arc::new);
        let is_manual =
            !watchers.is_empty() || settings.monitor == Monitor::Manual && sources.is_none();
        match &sources {
            Some(sources) => {
                match sources.kind() {
                    Monitor::Layered => watchers.push(Arc::new(Layered(Arc::clone(sources)))),
                    Monitor::Hooks => watchers.push(Arc::new(HooksAlone(Arc::clone(sources)))),
                    _ => {}
                }
                watchers.push(Arc::new(Checked(Arc::clone(sources))));
            }
            None if settings.monitor == Monitor::Manual => watchers.push(Arc::new(Manual)),
            None => {}
        }
        Ok(Self { watchers, sources, is_manual, fallbacks })
    }

    /// The monitor that is at work now.
    pub(crate) fn kind(&self) -> Monitor {
        match self.sources.as_ref().map_or(Monitor::None, |sources| sources.kind()) {
            Monitor::None if self.is_manual => Monitor::Manual,
            kind => kind,
        }
    }

    /// Whether there was a monitor, and it has been found that none is left.
    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.sources.as_ref().is_some_and(|sources| sources.is_lost()) && !self.is_manual
    }

    /// What the caches have to subscribe to.
    pub(crate) fn tracker(&self) -> Option<&'static Tracker> {
        self.sources.as_ref().map(|sources| sources.tracker)
    }

    /// Ends the watches in `span` that no context's regions need.
    pub(crate) fn end_idle_watches(&self, span: Span) {
        self.sources.as_ref().inspect(|sources| kernel::end_idle_watches(sources, span));
    }

    /// Whether whole buffers stay cached, and whether fragments do instead.
    pub(crate) fn what_stays(&self, settings: &Settings) -> (bool, bool) {
        let (works, fragments) = (self.kind() != Monitor::None, settings.leave_pinned_pipeline);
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

impl Watcher for Monitors {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let mut reason = Unwatched::NoMonitor;
        for watcher in &self.watchers {
            match watcher.watch(pages) {
                Err(Unwatched::NoMonitor) => {}
                Err(Unwatched::Refused) => reason = Unwatched::Refused,
                answer => return answer,
            }
        }
        Err(reason)
    }

    fn catch_up(&self) -> bool {
        self.watchers.iter().all(|watcher| watcher.catch_up())
    }

    fn canary(&self) -> &AtomicUsize {
        self.sources.as_ref().and_then(|sources| sources.canary()).unwrap_or(Manual.canary())
    }

    fn review(&self) {
        self.sources.as_ref().map(|sources| sources.has_hooks());
    }
}

impl fmt::Debug for Monitors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitors").field("sources", &self.sources).finish_non_exhaustive()
    }
}
