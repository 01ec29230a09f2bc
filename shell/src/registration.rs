//! Shared memory that is registered with a context for as long as it is mapped.

use std::sync::Arc;

use pindown_core::journal::Event;
use pindown_hal::Process;

use crate::engine::Engine;
use crate::{Access, Context, Error, Keys, Span};

#[derive(Debug)]
pub(crate) struct Registration {
    engine: Arc<Engine>,
    span: Span,
    /// For each rail.
    pub(crate) keys: Vec<Keys>,
    /// Last, so that the context counts as in use until `engine` has been let go.
    _token: Arc<()>,
}

impl Registration {
    /// The span has no other with this context, since ending one would end both.
    pub(crate) fn new(context: &Context, span: Span, access: Access) -> Result<Self, Error> {
        if span.to_pages(context.engine.page_size) != Some(span) {
            return Err(crate::settings::invalid(
                "that memory is not whole pages of the context's page_size; lower it",
            ));
        }
        let (engine, _token) =
            (Arc::clone(&context.engine), Arc::clone(&context.engine.registrations));
        // Made first, so that a failure rolls the other rails back.
        let mut registration = Self { engine, span, keys: Vec::new(), _token };
        registration.keys = context.engine.pin_owned(span, access | Access::LOCAL_WRITE)?;
        Ok(registration)
    }

    pub(crate) fn is_with(&self, context: &Context) -> bool {
        Arc::ptr_eq(&self.engine, &context.engine)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // What is leased goes with its last lease, and failures are logged. Until then the device
        // keeps the shared pages themselves, which unmapping does not free.
        let _ = self.engine.on_every_rail(|cache| cache.revoke_owned(self.span));
    }
}

/// Tells every context that `span` is about to be unmapped.
pub(crate) fn announce_release(span: Span) {
    if let Ok(process) = Process::current() {
        process.journal().record(Event::Released(span));
    }
}
