//! pindown's own watchers, and a list of watchers.

use std::sync::Arc;

use pindown_core::Span;
use pindown_core::cache::{Monitor as Watcher, Notice, Unwatched};
use pindown_core::unstable::Kind;
use pindown_hal::{Userfaultfd, host};

use super::kernel::{self, inexactness};
use super::sources::{Knowledge, Scope, Sources};
use crate::settings::Monitor;

/// How many pauses a pin waits for other threads' unmaps before it registers instead: about 4 ms.
const CATCH_UP_ROUNDS: u32 = 100;

/// A list of watchers, of which the first that can decides.
pub(super) struct Watchers(pub(super) Vec<Arc<dyn Watcher + Send>>);

impl Watchers {
    /// Those that `sources` make, for mappings within `scope`.
    pub(super) fn over(sources: &Arc<Sources>, scope: Scope) -> Self {
        let first: Option<Arc<dyn Watcher + Send>> = match sources.kind() {
            Monitor::Layered => Some(Arc::new(Layered(Arc::clone(sources), scope))),
            Monitor::Hooks => Some(Arc::new(HooksAlone(Arc::clone(sources), scope))),
            _ => None,
        };
        Self(
            first.into_iter().chain([Arc::new(Checked(Arc::clone(sources), scope)) as _]).collect(),
        )
    }

    #[inline]
    pub(super) fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let mut reason = Unwatched::NoMonitor;
        for watcher in &self.0 {
            match watcher.watch(pages) {
                Err(Unwatched::NoMonitor) => {}
                Err(Unwatched::Refused) => reason = Unwatched::Refused,
                answer => return answer,
            }
        }
        Err(reason)
    }

    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        self.0.iter().all(|watcher| watcher.catch_up())
    }
}

/// The program reports every release.
pub(super) struct Manual;

impl Watcher for Manual {
    fn watch(&self, _: Span) -> Result<Notice, Unwatched> {
        Ok(Notice::Prompt)
    }
}

/// The hooks vouch for what they saw being mapped.
struct HooksAlone(Arc<Sources>, Scope);

impl Watcher for HooksAlone {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let sources = &*self.0;
        sources.has_hooks().then_some(()).ok_or(Unwatched::NoMonitor)?;
        let origin = sources.look_up(pages)?.origin;
        if origin != Some(Kind::Ordinary) {
            sources.admit(pages, self.1, |_, _| origin.is_some())?;
        }
        Ok(Notice::Prompt)
    }
}

/// The hooks vouch for what they saw being mapped, and the kernel watches it too.
///
/// The kernel's report of an unmap comes after the address can be reused. That is harmless here: if
/// either the unmap or the new mapping goes through libc, the hooks have ended the old regions.
struct Layered(Arc<Sources>, Scope);

impl Watcher for Layered {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let sources = &*self.0;
        let userfaultfd =
            sources.userfaultfd().filter(|it| !it.has_failed() && sources.has_hooks());
        let userfaultfd = userfaultfd.ok_or(Unwatched::NoMonitor)?;
        let Knowledge { origin, is_watched, is_bypassed } = sources.look_up(pages)?;
        if is_bypassed {
            sources.note_bypass();
        }
        let kind = origin.filter(|_| !is_bypassed).ok_or(Unwatched::NoMonitor)?;
        if kind != Kind::Ordinary || !is_watched {
            // This asks the kernel what they are, since a call round libc may have changed that unseen.
            kernel::watch(sources, userfaultfd, (pages, self.1), true)?;
        }
        Ok(Notice::Prompt)
    }
}

/// The kernel watches, and each hit asks it whether a report is on its way.
struct Checked(Arc<Sources>, Scope);

impl Watcher for Checked {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let sources = &*self.0;
        let has_hooks = sources.has_hooks();
        let userfaultfd = sources.userfaultfd().ok_or(Unwatched::NoMonitor)?;
        let Knowledge { origin, is_bypassed, .. } = sources.look_up(pages)?;
        let is_known = has_hooks && origin.is_some();
        // What the kernel cannot do, the hooks have to. An unsound probe is still right about the
        // first unmap, and that one ends every region.
        let is_exact = inexactness(userfaultfd).is_none()
            || is_known && (userfaultfd.is_probe_sound() || !is_bypassed);
        if !is_exact
            || sources.needs_hooks && !has_hooks
            || userfaultfd.has_failed() && sources.finds_closed(userfaultfd)
        {
            return Err(Unwatched::Refused);
        }
        kernel::watch(sources, userfaultfd, (pages, self.1), is_known).map(|()| Notice::Lagging)
    }

    fn catch_up(&self) -> bool {
        self.0
            .userfaultfd()
            .is_none_or(|userfaultfd| userfaultfd.is_quiet() || await_quiet(&self.0, userfaultfd))
    }
}

#[cold]
fn await_quiet(sources: &Sources, userfaultfd: &Userfaultfd) -> bool {
    // An unmap is mostly over before it is worth asking whether the descriptor is still there.
    let is_there = |&round: &u32| round != 16 || !sources.finds_closed(userfaultfd);
    (0..CATCH_UP_ROUNDS).take_while(is_there).any(|round| {
        host::pause(round);
        userfaultfd.is_quiet()
    })
}
