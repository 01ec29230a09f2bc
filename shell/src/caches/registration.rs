//! A buffer that stays registered with every rail until its owner says otherwise.
#![allow(unsafe_code, reason = "its leases borrow from the caches that it keeps open")]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use pindown_core::cache::{Pin, Serves};
use pindown_core::journal::Event;
use pindown_hal::{Process, error};

use super::{Caches, CoreLease, MemoryRegion, User};
use crate::{Access, Error, Keys, Span};

/// A buffer of any size that is registered with every rail, from [`Context::register`](crate::Context::register).
///
/// Its keys work until it is dropped. Like a lease, it does not keep the memory alive.
#[derive(Debug)]
#[must_use = "the buffer is deregistered when this is dropped"]
pub struct Registration {
    /// They borrow from `caches`, and are never lent out.
    leases: Vec<(MemoryRegion, CoreLease<'static>)>,
    caches: User,
    parts: Vec<Span>,
    access: Access,
    pin: Pin,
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
    /// `pin` is one that always makes a new region.
    pub(crate) fn new(
        caches: &User,
        buffer: Span,
        access: Access,
        pin: Pin,
    ) -> Result<Self, Error> {
        let parts = caches.parts_of(buffer)?;
        // Relaxed: the program orders this before it closes the context.
        caches.registrations.fetch_add(1, Relaxed);
        let _counted = Counted(Arc::clone(&caches.registrations));
        let mut registration =
            Self { leases: Vec::new(), caches: caches.clone(), parts, access, pin, _counted };
        registration.add_new_rails().map(|()| registration)
    }

    /// Registers memory that is pindown's for as long as this lasts.
    pub(crate) fn owned(
        caches: &User,
        span: Span,
        access: Access,
        serves: Serves,
    ) -> Result<Self, Error> {
        if span.to_pages(caches.page_size) != Some(span) {
            return Err(error!(
                InvalidInput,
                "that memory is not whole pages of the context's page_size", "lower it"
            ));
        }
        Self::new(
            caches,
            span,
            access | Access::LOCAL_WRITE,
            Pin::Owned { serves, is_private: false },
        )
    }

    /// Its regions, in the order of their addresses and then of their rails. Send these to peers.
    pub fn regions(&self) -> impl ExactSizeIterator<Item = MemoryRegion> {
        self.leases.iter().map(|it| it.0)
    }

    /// Registers it with the rails that have been added to its context since, or after a failure with none of them.
    pub fn add_new_rails(&mut self) -> Result<(), Error> {
        // SAFETY: `self` keeps the caches open for longer than the leases.
        let caches: &'static Caches = unsafe { &*std::ptr::from_ref::<Caches>(&self.caches) };
        let rails = self.rails()..caches.all().len();
        self.leases.extend(caches.noted(caches.register(
            &self.parts,
            rails,
            self.access,
            self.pin,
        ))?);
        self.leases.sort_by_key(|(region, _)| region.span.start());
        Ok(())
    }

    /// Ends it as a drop does, and says if a device has refused. A region that is leased goes with its last lease.
    pub fn close(mut self) -> Result<(), Error> {
        self.caches.end(std::mem::take(&mut self.leases));
        Ok(self.caches.on_every_rail(|cache| cache.collect().map(drop))?)
    }

    pub(crate) fn access(&self) -> Access {
        self.access
    }

    pub(crate) fn rails(&self) -> usize {
        self.leases.len() / self.parts.len()
    }

    /// Its key for each rail, unless it takes several regions.
    pub(crate) fn whole_keys(&self) -> Vec<Keys> {
        self.regions().map(|it| it.keys).filter(|_| self.parts.len() == 1).collect()
    }

    /// It is cut into regions at each multiple of 2 to this power, which is 64 if it is not cut.
    pub(crate) fn shift(&self) -> u8 {
        let cuts = self.parts.iter().skip(1).map(|it| it.start().trailing_zeros());
        cuts.min().unwrap_or(u64::BITS) as u8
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
        // What others have leased goes with its last lease. Until then the device keeps the pages themselves.
        self.caches.end(std::mem::take(&mut self.leases));
        if matches!(self.pin, Pin::Owned { serves: Serves::SameRights, .. }) {
            // The memory is about to go, and so do the keys that pins have made inside it.
            self.parts
                .iter()
                .for_each(|&part| _ = self.caches.on_every_rail(|cache| cache.revoke(part)));
        }
    }
}

/// Tells every context that `span` is about to be unmapped.
pub(crate) fn announce_release(span: Span) {
    if let Ok(process) = Process::current() {
        process.journal().record(Event::Released(span));
    }
}
