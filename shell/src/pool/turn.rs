//! One thread at a time grows a pool, so that threads which run short together add one chunk.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use pindown_hal::{host, locked};

/// After this a thread goes on without the turn, since the registrar may be waiting for it.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Turns {
    /// The identity of the thread that has the turn.
    holder: Mutex<Option<usize>>,
    ended: Condvar,
}

/// Ends the turn when it is dropped.
pub(super) struct Turn<'t>(Option<&'t Turns>);

impl Turns {
    /// Waits for the turn. A registrar that allocates has it already.
    pub(super) fn take(&self) -> Turn<'_> {
        let me = host::thread_identity();
        let is_anothers = |holder: &mut Option<usize>| holder.is_some_and(|it| it != me);
        let waited = self.ended.wait_timeout_while(locked(&self.holder), LONGEST_WAIT, is_anothers);
        let (mut holder, _) = waited.unwrap_or_else(PoisonError::into_inner);
        Turn(holder.is_none().then(|| {
            *holder = Some(me);
            self
        }))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Some(turns) = self.0 {
            *locked(&turns.holder) = None;
            turns.ended.notify_one();
        }
    }
}
