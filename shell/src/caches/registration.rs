//! Shared memory that is registered with a context for as long as it is mapped.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pindown_core::cache::Pin;
use pindown_core::journal::Event;
use pindown_hal::{Process, error};

use super::{Caches, User};
use crate::{Access, Error, Keys, Span};

#[derive(Debug)]
pub(crate) struct Registration {
    caches: User,
    span: Span,
    access: Access,
    /// For each rail.
    pub(crate) keys: Vec<Keys>,
    /// Last, so that the caches count as having a registration until its user has gone.
    _counted: Counted,
}

#[derive(Debug)]
struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        // Release: pairs with `has_registrations`.
        self.0.fetch_sub(1, Release);
    }
}

impl Caches {
    pub(crate) fn has_registrations(&self) -> bool {
        // Acquire: a registration that has ended has also let go of the caches.
        self.registrations.load(Acquire) != 0
    }
}

impl Registration {
    /// Registers `span`, which has no other registration here, since ending one would end both.
    pub(crate) fn new(caches: &User, span: Span, access: Access) -> Result<Self, Error> {
        if span.to_pages(caches.page_size) != Some(span) {
            return Err(error!(
                InvalidInput,
                "that memory is not whole pages of the context's page_size", "lower it"
            ));
        }
        // Relaxed: the program orders this before it closes the context.
        caches.registrations.fetch_add(1, Relaxed);
        let _counted = Counted(Arc::clone(&caches.registrations));
        // Made first, so that a failure rolls the other rails back.
        let mut registration =
            Self { caches: caches.clone(), span, access, keys: Vec::new(), _counted };
        registration.add_new_rails()?;
        Ok(registration)
    }

    /// Registers it with each rail for which it has no key yet.
    pub(crate) fn add_new_rails(&mut self) -> Result<(), Error> {
        let access = self.access | Access::LOCAL_WRITE;
        let pin = Pin::Owned { widens_rights: false, is_private: false };
        while let Some(keys) = self.caches.pin_lasting(self.keys.len(), self.span, access, pin)? {
            self.keys.push(keys);
        }
        Ok(())
    }

    /// Leaves `rights` out on the rails to come, and returns whether it had them.
    pub(crate) fn give_up(&mut self, rights: Access) -> bool {
        let had = self.access;
        self.access -= rights;
        had != self.access
    }

    pub(crate) fn is_zero_based(&self) -> bool {
        self.caches.is_zero_based(0)
    }

    pub(crate) fn is_with(&self, caches: &User) -> bool {
        self.caches.has_same_caches(caches)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // What is leased goes with its last lease, and failures are logged. Until then the device
        // keeps the shared pages themselves, which unmapping does not free.
        let _ = self.caches.on_every_rail(|cache| cache.revoke_owned(self.span));
    }
}

/// Tells every context that `span` is about to be unmapped.
pub(crate) fn announce_release(span: Span) {
    if let Ok(process) = Process::current() {
        process.journal().record(Event::Released(span));
    }
}
