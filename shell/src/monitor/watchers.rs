//! The program's own watchers.

use std::sync::Arc;

use pindown_core::Span;
use pindown_core::cache::{Monitor as Watcher, Notice, Unwatched};

/// A list of watchers, of which the first that can decides.
pub(super) struct Watchers(pub(super) Vec<Arc<dyn Watcher + Send>>);

impl Watcher for Watchers {
    #[inline]
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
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
    fn catch_up(&self) -> bool {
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
