//! Seeded failures round any registrar.
#![allow(unsafe_code, reason = "forwards the unsafe method `deregister`")]

use spin::mutex::SpinMutex;

use crate::{Access, DeviceError, DeviceLimits, DmaBuf, Registrar, Span};

/// `EIO`.
const INJECTED: DeviceError = DeviceError::Other(5);

/// How often a [`Faulty`] registrar fails, in percent. The default is never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FaultRates {
    /// Registrations that report [`DeviceError::OutOfResources`].
    pub out_of_resources: u8,
    /// Registrations that fail for good.
    pub register: u8,
    /// Deregistrations that fail.
    pub deregister: u8,
}

/// Makes a registrar fail at random. The same seed and calls give the same failures.
#[derive(Debug)]
pub struct Faulty<R> {
    inner: R,
    state: SpinMutex<(u64, FaultRates)>,
}

impl<R> Faulty<R> {
    /// Wraps `inner`.
    pub const fn new(inner: R, seed: u64, rates: FaultRates) -> Self {
        Self { inner, state: SpinMutex::new((seed, rates)) }
    }

    /// Changes the rates, say to let a test clean up.
    pub fn set_rates(&self, rates: FaultRates) {
        self.state.lock().1 = rates;
    }

    fn fail(&self, rate: fn(&FaultRates) -> u8, error: DeviceError) -> Result<(), DeviceError> {
        let (random, rates) = &mut *self.state.lock();
        // Knuth's MMIX generator, whose high bits are the good ones.
        *random =
            random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        if (*random >> 33) % 100 < u64::from(rate(rates)) { Err(error) } else { Ok(()) }
    }
}

impl<R: Registrar> Registrar for Faulty<R> {
    type Key = R::Key;

    fn register(&self, pages: Span, access: Access) -> Result<R::Key, DeviceError> {
        self.fail(|rates| rates.out_of_resources, DeviceError::OutOfResources)?;
        self.fail(|rates| rates.register, INJECTED)?;
        self.inner.register(pages, access)
    }

    unsafe fn deregister(&self, key: R::Key, pages: Span) -> Result<(), DeviceError> {
        self.fail(|rates| rates.deregister, INJECTED)?;
        // SAFETY: the key is the inner registrar's own, so the caller's promise carries over.
        unsafe { self.inner.deregister(key, pages) }
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        self.inner.check(pages)
    }

    fn limits(&self) -> DeviceLimits {
        self.inner.limits()
    }

    fn register_device_memory(
        &self,
        pages: Span,
        access: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<R::Key, DeviceError> {
        self.fail(|rates| rates.out_of_resources, DeviceError::OutOfResources)?;
        self.fail(|rates| rates.register, INJECTED)?;
        self.inner.register_device_memory(pages, access, dmabuf)
    }

    fn is_on_demand(&self, access: Access) -> bool {
        self.inner.is_on_demand(access)
    }

    fn is_thread_bound(&self) -> bool {
        self.inner.is_thread_bound()
    }
}
