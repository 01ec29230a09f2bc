//! Opening and closing a context, and ending its regions.
#![allow(unsafe_code, reason = "hands out and takes back handles")]

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pindown::{CacheError, Context, Error, Settings, Switch, embed, unstable};

use crate::boundary::{
    self, Outcome, call, call_for, call_to_open, failure, given, quick_call, read_sized,
};
use crate::devices::{self, Callbacks, Domain, RailSpec};
use crate::pool::PoolHandle;
use crate::reserve;

/// A device or several, their registration caches, and pools of registered memory.
#[repr(C)]
pub(crate) struct Handle {
    /// The inlined pin reads `directory` and `cache` only if it knows this version of them.
    version: u64,
    directory: usize,
    /// The first private word of its leases, and of no other handle's, although a later one may have the
    /// same address. The inlined unpin takes only such a lease, so another version has something else here.
    pub(crate) stamp: u64,
    cache: [usize; 9],
    /// They borrow `context`, so they come before that and are dropped first.
    pools: Mutex<Pools>,
    pub(crate) context: Context,
    /// The setting, for rails that are added.
    fork_support: Switch,
    /// Transfers that have not been ended.
    pub(crate) transfers: AtomicUsize,
    /// `context` has been moved out, and may call the program's allocator or registrar as it goes.
    /// Relaxed: only the closing thread is still calling.
    is_closing: AtomicBool,
}

type Pools = BTreeMap<String, Box<PoolHandle>>;

/// The version of the layout that `pindown_hit.h` is written for.
const HIT_VERSION: u64 = 3;

impl Handle {
    pub(crate) fn pools(&self) -> Outcome<MutexGuard<'_, Pools>> {
        // In a forked child, a thread that is gone may hold the lock.
        if self.context.is_inherited() {
            return Err(CacheError::Inherited.into());
        }
        Ok(self.pools.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[inline]
pub(crate) fn context_of(handle: Option<&Handle>) -> Outcome<&Context> {
    given(handle, "the context").map(|handle| &handle.context)
}

/// Frees the bytes of a handle that has been moved out of its box.
struct Freed(*mut MaybeUninit<Handle>);

impl Drop for Freed {
    fn drop(&mut self) {
        // SAFETY: it came from `opened`, and is not used again.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

fn opened(settings: &Settings, context: Result<Context, Error>) -> Outcome<*mut Handle> {
    /// Relaxed: it guards no memory.
    static NEXT_STAMP: AtomicU64 = AtomicU64::new(1);
    let context = context?;
    let layout = unstable::hit_layout(&context);
    let (directory, cache) = layout.unwrap_or_default();
    Ok(Box::into_raw(Box::new(Handle {
        version: if layout.is_some() { HIT_VERSION } else { 0 },
        directory,
        stamp: NEXT_STAMP.fetch_add(1, Relaxed),
        cache,
        pools: Mutex::default(),
        context,
        fork_support: settings.fork_support,
        transfers: 0.into(),
        is_closing: false.into(),
    })))
}

/// Opens a context over `registrar`, or with NULL over the back end that the settings choose.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_open(
    settings: *const c_char,
    registrar: Option<&Callbacks>,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> c_int {
    call_to_open(out, || {
        // SAFETY: the contract.
        let settings = unsafe { boundary::settings(settings) }?;
        opened(
            &settings,
            match registrar {
                Some(callbacks) => Context::with_device(callbacks.device()?, &settings),
                None => Context::open(&settings),
            },
        )
    })
}

/// Opens a context over the program's own protection domain, which has to outlive it.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_open_verbs(
    settings: *const c_char,
    domain: *mut Domain,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe {
        let settings = boundary::settings(settings)?;
        opened(
            &settings,
            Context::with_device(devices::adopted(domain, settings.fork_support)?, &settings),
        )
    })
}

/// Opens a context over 1 to 32 rails, of which those that need no key come last.
/// `rail_size` is sizeof(pindown_rail).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_open_rails(
    settings: *const c_char,
    rails: *const RailSpec,
    count: usize,
    rail_size: usize,
    out: Option<&mut MaybeUninit<*mut Handle>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe {
        if rails.is_null() || !(1..=32).contains(&count) {
            return Err(failure(
                libc::EINVAL,
                "there must be 1 to 32 rails; check the array and its length",
            ));
        }
        let settings = boundary::settings(settings)?;
        let rail = |index: usize| {
            read_sized(rails.byte_add(index * rail_size), rail_size, RailSpec::FIRST_SIZE)?
                .rail(settings.fork_support)
        };
        opened(
            &settings,
            Context::with_rails((0..count).map(rail).collect::<Outcome<Vec<_>>>()?, &settings),
        )
    })
}

/// Adds a rail while other threads may use the context, and gives its number. The pools' memory is
/// registered with it at once. `rail_size` is sizeof(*rail).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_add_rail(
    context: Option<&Handle>,
    rail: *const RailSpec,
    rail_size: usize,
    out: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe {
        let handle = given(context, "the context")?;
        given((!rail.is_null()).then_some(()), "the rail")?;
        reserve::require(boundary::BYTES_TO_OPEN)?;
        let rail = read_sized(rail, rail_size, RailSpec::FIRST_SIZE)?.rail(handle.fork_support)?;
        Ok(handle.context.add_rail(rail)?)
    })
}

/// Deregisters everything, and frees the context and its pools. NULL is accepted.
/// While it has leases, transfers, or a buffer, shared pool or symmetric heap registered, it returns EBUSY
/// and stays open. After any other result it is gone, and EIO means that some key still works.
/// No other call on it may be running.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_close(context: *mut Handle) -> c_int {
    call(|| {
        // SAFETY: the contract. A forked child frees nothing, since it may be half changed.
        let Some(handle) = unsafe { context.as_ref() }.filter(|it| !it.context.is_inherited())
        else {
            return Ok(());
        };
        // Acquire: pairs with the end of a transfer.
        if handle.transfers.load(Acquire) != 0 || embed::is_in_use(&handle.context) {
            return Err(failure(
                libc::EBUSY,
                "the context still has leases, transfers or registrations; end them, and close it again",
            ));
        }
        handle.is_closing.store(true, Relaxed);
        // SAFETY: it came from `opened`, and nothing borrows it any more. Its bytes are freed last.
        let (_bytes, Handle { pools, context, .. }) =
            (Freed(context.cast()), unsafe { context.read() });
        drop(pools);
        context.close().map_err(|error| failure(libc::EIO, error))
    })
}

/// The protection domain of a verbs rail, in which the program makes its queue pairs.
#[unsafe(no_mangle)]
extern "C" fn pindown_protection_domain(
    context: Option<&Handle>,
    rail: usize,
    out: Option<&mut MaybeUninit<*mut Domain>>,
) -> c_int {
    call_for(out, || devices::domain_of(context_of(context)?.devices().nth(rail)))
}

/// Reports that these bytes are about to be released, so that no region touching them is used again.
/// Leases keep their keys. It does not allocate or deregister, so an allocator or a registrar may call
/// it, even while pindown_close is calling them.
#[unsafe(no_mangle)]
extern "C" fn pindown_invalidate(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
) -> c_int {
    quick_call(|| {
        let handle = given(context, "the context")?;
        if !handle.is_closing.load(Relaxed) {
            handle.context.invalidate(address.cast(), length);
        }
        Ok(())
    })
}

/// Deregisters every region that touches these bytes. After 0, none of their keys works.
#[unsafe(no_mangle)]
extern "C" fn pindown_revoke(
    context: Option<&Handle>,
    address: *const c_void,
    length: usize,
) -> c_int {
    call(|| Ok(context_of(context)?.revoke(address.cast(), length)?))
}

/// Revokes everything but the keys of pools.
#[unsafe(no_mangle)]
extern "C" fn pindown_flush(context: Option<&Handle>) -> c_int {
    call(|| Ok(context_of(context)?.flush()?))
}

/// Deregisters what was invalidated and is not leased. Misses do this too. It also finds the regions
/// of freed GPU memory and of changed files.
#[unsafe(no_mangle)]
extern "C" fn pindown_collect(context: Option<&Handle>) -> c_int {
    call(|| Ok(context_of(context)?.collect().map(drop)?))
}

/// Deregisters one cached region of `rail` that has no lease. ENOENT means that there is none.
#[unsafe(no_mangle)]
extern "C" fn pindown_evict(context: Option<&Handle>, rail: usize) -> c_int {
    call(|| match context_of(context)?.evict(rail)? {
        true => Ok(()),
        false => Err(failure(libc::ENOENT, "no cached region is idle; unpin something")),
    })
}
