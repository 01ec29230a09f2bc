//! What tests need round a cache.
#![allow(unsafe_code, reason = "tests vouch for their readers and their host")]

use std::sync::Mutex;

use pindown_core::cache::hit::{self, RawLease, Release};
use pindown_core::cache::{Cache, Config, Environment, Host, Reader};
use pindown_core::{Access, DeviceError, DeviceLimits, Registrar, Span, Storage};

/// Makes a cache whose storage is `bytes`.
pub fn cache<'s, R: Registrar>(
    registrar: R,
    config: Config,
    environment: Environment<'s>,
    bytes: &'s mut Vec<u8>,
) -> Cache<'s, R> {
    bytes.reserve_exact(config.storage_bytes::<R::Key>());
    Cache::new(registrar, config, environment, Storage::new(bytes.spare_capacity_mut())).unwrap()
}

/// Makes a cache with no environment, and storage that is never freed.
pub fn lasting_cache<'s, R: Registrar>(registrar: R, config: Config) -> Cache<'s, R> {
    let bytes = Box::leak(Box::new_uninit_slice(config.storage_bytes::<R::Key>()));
    Cache::new(registrar, config, Environment::BARE, Storage::new(bytes)).unwrap()
}

/// Reader `number`. The test gives each number to one thread.
pub fn reader(number: usize) -> Reader {
    // SAFETY: as stated above. This crate is only for tests.
    unsafe { Reader::new(number) }
}

/// Releases `raw`, which is this cache's, and checks that a second release is refused.
pub fn release<R: Registrar>(cache: &Cache<'_, R>, raw: RawLease) {
    // SAFETY: as stated above, and no other thread has it.
    unsafe {
        match hit::release_fast::<R::Key>(raw) {
            Release::Unfinished => hit::release_slow(cache, raw),
            outcome => assert_eq!(outcome, Release::Done),
        }
        assert_eq!(hit::release_fast::<R::Key>(raw), Release::NotHeld);
    }
}

/// A host for tests with one thread, which reach the unfenced hit through it.
#[derive(Debug)]
pub struct OneThread;

// SAFETY: there is no other thread to fence.
unsafe impl Host for OneThread {
    fn barrier(&self) -> bool {
        true
    }
}

/// A call that a [`Spy`] passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call<K> {
    /// The registration has pinned its pages, and is about to return.
    Registered(K, Span, Access),
    /// The key is gone.
    Deregistered(K),
}

/// A registrar that keeps a log of what succeeded.
#[derive(Debug)]
pub struct Spy<R: Registrar> {
    /// The registrar that does the work.
    pub inner: R,
    calls: Mutex<Vec<Call<R::Key>>>,
}

impl<R: Registrar> Spy<R> {
    /// Wraps `inner`.
    pub fn new(inner: R) -> Self {
        Self { inner, calls: Mutex::default() }
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<Call<R::Key>> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }
}

impl<R: Registrar> Registrar for Spy<R> {
    type Key = R::Key;

    fn register(&self, pages: Span, access: Access) -> Result<R::Key, DeviceError> {
        let key = self.inner.register(pages, access)?;
        self.calls.lock().unwrap().push(Call::Registered(key, pages, access));
        Ok(key)
    }

    unsafe fn deregister(&self, key: R::Key, pages: Span) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise carries over.
        unsafe { self.inner.deregister(key, pages)? };
        self.calls.lock().unwrap().push(Call::Deregistered(key));
        Ok(())
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        self.inner.check(pages)
    }

    fn limits(&self) -> DeviceLimits {
        self.inner.limits()
    }
}

/// A registrar with no limits, whose key is the region. It calls its function for each.
#[derive(Debug)]
pub struct Scripted<F>(pub F);

impl<F: Fn(Span) -> Result<(), DeviceError> + Sync> Registrar for Scripted<F> {
    type Key = Span;

    fn register(&self, pages: Span, _: Access) -> Result<Span, DeviceError> {
        self.0(pages).map(|()| pages)
    }

    unsafe fn deregister(&self, key: Span, pages: Span) -> Result<(), DeviceError> {
        assert_eq!(key, pages);
        Ok(())
    }
}
