//! The symmetric heap.
#![allow(unsafe_code, reason = "calls back into C, and hands out and takes back handles")]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pindown::{
    Error, ErrorKind, Exchange, NodeExchange, Settings, SymmetricHeap, Target, unstable,
};

use crate::boundary::{
    self, Outcome, call, call_for, call_for_sized, call_to_open, given, quick_call,
    quick_call_for_sized, read_sized,
};
use crate::context::Handle;
use crate::devices::{self, Domain, Keys};

/// A heap of one size in every process (PE) of a job, where the same calls give the same offsets.
/// Every PE makes the collective calls in the same order, and each includes a barrier.
pub(crate) struct Symmetric(SymmetricHeap);

/// How the PEs reach each other, such as through MPI. Both functions return 0 on success, and
/// are called on the thread that makes a collective call.
#[repr(C)]
pub(crate) struct ExchangeSpec {
    user: *mut c_void,
    rank: usize,
    size: usize,
    /// Fills `all` with the `length` bytes of every PE's `mine`, in the order of their ranks.
    all_gather: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            mine: *const c_void,
            all: *mut c_void,
            length: usize,
        ) -> c_int,
    >,
    barrier: Option<unsafe extern "C" fn(user: *mut c_void) -> c_int>,
}

impl ExchangeSpec {
    /// Its size in version 1.0.
    const FIRST_SIZE: usize = 40;
}

// SAFETY: the header says on which thread it is called.
unsafe impl Send for ExchangeSpec {}

fn returned(name: &str, code: Option<c_int>) -> Result<(), Error> {
    match code.unwrap_or(libc::EINVAL) {
        0 => Ok(()),
        code => Err(Error::new(
            ErrorKind::Peer,
            format_args!("the exchange's {name} returned {code}; see its output"),
        )),
    }
}

impl Exchange for ExchangeSpec {
    type Error = Error;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the contract, and `all` has room for every PE.
        returned(
            "all_gather",
            self.all_gather.map(|it| unsafe {
                it(self.user, mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len())
            }),
        )
    }

    fn barrier(&mut self) -> Result<(), Error> {
        // SAFETY: the contract.
        returned("barrier", self.barrier.map(|it| unsafe { it(self.user) }))
    }
}

/// How to reach a range in another PE.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Reach {
    /// For loads and stores, or NULL if that PE is not attached.
    local: *mut c_void,
    /// For RDMA, if that PE has a key: virtual, or an offset if its rails are zero-based. For one that is attached, this PE needs a key too.
    address: u64,
    /// One for each of that PE's rails. They last until the heap is registered again or closed.
    rkeys: *const u64,
    rails: usize,
    /// How many bytes they reach from there on. That is less than the rest only if a heap takes several regions.
    reach: usize,
}

/// This PE's part of a symmetric heap.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Part {
    rank: usize,
    /// How many PEs there are.
    size: usize,
    base: *mut c_void,
    length: usize,
    page_size: usize,
    /// The verbs back end's, or else NULL.
    domain: *mut Domain,
    /// How many rails have a key for all of it. If it takes several regions, none has: pin a block, which hits.
    rails: usize,
    keys: [Keys; 32],
}

#[inline]
fn heap_of(heap: Option<&Symmetric>) -> Outcome<&SymmetricHeap> {
    given(heap, "the symmetric heap").map(|heap| &heap.0)
}

/// A PE whose settings are wrong still meets the others, so that they hear why.
///
/// # Safety
/// `settings` keeps the contract.
unsafe fn opened<E>(
    settings: *const c_char,
    connect: impl FnOnce(&Settings) -> Outcome<E>,
) -> Outcome<*mut Symmetric>
where
    E: Exchange<Error = Error> + Send + 'static,
{
    // SAFETY: the caller's promise.
    match unsafe { boundary::settings(settings) } {
        Ok(settings) => Ok(Box::into_raw(Box::new(Symmetric(SymmetricHeap::open(
            connect(&settings)?,
            &settings,
        )?)))),
        Err(failure) => {
            let kind = if failure.is(libc::ENOMEM) {
                ErrorKind::OutOfMemory
            } else {
                ErrorKind::InvalidInput
            };
            let reason = Error::new(kind, crate::last_error::get());
            let mut usable = Settings::load().unwrap_or_default();
            // SAFETY: as above.
            let pairs = unsafe { boundary::text(settings) }.unwrap_or_default().split(',');
            pairs.for_each(|pair| drop(usable.apply(pair)));
            Err(connect(&usable)
                .map_or(reason.clone(), |exchange| SymmetricHeap::refuse(exchange, reason))
                .into())
        }
    }
}

/// Sets a heap up. Collective: if one PE fails at any step, all fail with its reason.
/// `exchange_size` is sizeof(*exchange).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_open(
    settings: *const c_char,
    exchange: *const ExchangeSpec,
    exchange_size: usize,
    out: Option<&mut MaybeUninit<*mut Symmetric>>,
) -> c_int {
    // SAFETY: the contract.
    call_to_open(out, || unsafe {
        given((!exchange.is_null()).then_some(()), "the exchange")?;
        let exchange = read_sized(exchange, exchange_size, ExchangeSpec::FIRST_SIZE)?;
        given(exchange.all_gather.and(exchange.barrier), "a function of the exchange")?;
        opened(settings, |_| Ok(exchange))
    })
}

/// Sets a heap up among the processes of this node that have the same job setting. With a `size` of
/// 0, the launcher gives the rank and the size.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_open_node(
    settings: *const c_char,
    rank: usize,
    size: usize,
    out: Option<&mut MaybeUninit<*mut Symmetric>>,
) -> c_int {
    let connect = |settings: &Settings| {
        Ok(if size == 0 {
            NodeExchange::from_launcher(settings)
        } else {
            NodeExchange::open(rank, size, settings)
        }?)
    };
    // SAFETY: the contract.
    call_to_open(out, || unsafe { opened(settings, connect) })
}

/// Sets a heap up among all the processes that mpirun or srun --mpi=pmix started.
/// In an MPI program, call MPI_Init first.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_open_pmix(
    settings: *const c_char,
    out: Option<&mut MaybeUninit<*mut Symmetric>>,
) -> c_int {
    #[cfg(feature = "pmix")]
    let connect = |settings: &Settings| Ok(pindown::Pmix::open(settings.timeout)?);
    #[cfg(not(feature = "pmix"))]
    let connect = |_: &Settings| {
        Err::<NodeExchange, _>(boundary::failure(
            libc::ENOTSUP,
            "this libpindown has no PMIx support; install it with --features pmix",
        ))
    };
    // SAFETY: the contract.
    call_to_open(out, || unsafe { opened(settings, connect) })
}

/// Frees this PE's part. Pass a barrier first, so that no peer is still using it. NULL is accepted.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_close(heap: *mut Symmetric) -> c_int {
    // SAFETY: the contract, and it came from `opened`.
    unsafe { boundary::close(heap) }
}

/// Registers the heap and the global variables with every rail of `context` until the heap is closed, and exchanges the keys.
/// Collective. No other thread may use the heap meanwhile.
#[unsafe(no_mangle)]
extern "C" fn pindown_symmetric_register(
    heap: Option<&mut Symmetric>,
    context: Option<&Handle>,
) -> c_int {
    let is_null =
        || Error::new(ErrorKind::InvalidInput, "the context is null").with_remedy("pass one");
    let context = context.map(|handle| &handle.context).ok_or_else(is_null);
    call(|| Ok(unstable::register_or_refuse(&mut given(heap, "the symmetric heap")?.0, context)?))
}

/// A block of at least `size` bytes. An `alignment` of 0 means 64. Collective.
#[unsafe(no_mangle)]
extern "C" fn pindown_symmetric_allocate(
    heap: Option<&Symmetric>,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    call_for(out, || Ok(heap_of(heap)?.allocate_aligned(size, alignment.max(1))?.as_ptr().cast()))
}

/// Changes a block's size. After a failure the block is as it was, and `*out` is NULL. Collective.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_reallocate(
    heap: Option<&Symmetric>,
    block: *mut c_void,
    size: usize,
    alignment: usize,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    call_for(out, || {
        // SAFETY: the program gives the block up, as it does to `realloc`.
        Ok(unsafe { heap_of(heap)?.reallocate(block.cast(), size, alignment.max(1)) }?
            .as_ptr()
            .cast())
    })
}

/// Frees a block. NULL is accepted. Collective.
#[unsafe(no_mangle)]
extern "C" fn pindown_symmetric_free(heap: Option<&Symmetric>, block: *mut c_void) -> c_int {
    call(|| Ok(heap_of(heap)?.free(block.cast())?))
}

/// Returns once every PE has called it.
#[unsafe(no_mangle)]
extern "C" fn pindown_symmetric_barrier(heap: Option<&Symmetric>) -> c_int {
    call(|| Ok(heap_of(heap)?.barrier()?))
}

/// Where PE `pe` has the `length` bytes that are at `address` here, in the heap or among the program's global
/// variables. `size` is sizeof(*out).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_translate(
    heap: Option<&Symmetric>,
    address: *const c_void,
    length: usize,
    pe: usize,
    out: *mut Reach,
    size: usize,
) -> c_int {
    let translate = || {
        let (heap, address) = (heap_of(heap)?, address.cast());
        let (local, remote) = match heap.translate(address, length, pe)? {
            Target::Local(local) => (local.cast(), unstable::keys_for(heap, address, length, pe)),
            Target::Remote(remote) => (ptr::null_mut(), Some(remote)),
        };
        let (address, rkeys, rails, reach) = remote.map_or((0, ptr::null(), 0, 0), |it| {
            (it.address, it.rkeys.as_ptr(), it.rkeys.len(), it.reach)
        });
        Ok(Reach { local, address, rkeys, rails, reach })
    };
    // SAFETY: the contract.
    unsafe { quick_call_for_sized(out, size, translate) }
}

/// Copies from `source` to PE `pe`'s object at `symmetric`. That PE has to be attached.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_put(
    heap: Option<&Symmetric>,
    symmetric: *mut c_void,
    source: *const c_void,
    length: usize,
    pe: usize,
) -> c_int {
    quick_call(|| {
        given((!source.is_null() || length == 0).then_some(()), "the source")?;
        // SAFETY: the contract, and the program keeps copies apart as it does for `memcpy`.
        Ok(unsafe { heap_of(heap)?.put(symmetric.cast(), source.cast(), length, pe) }?)
    })
}

/// Copies from PE `pe`'s object at `symmetric` to `destination`. That PE has to be attached.
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_get(
    heap: Option<&Symmetric>,
    destination: *mut c_void,
    symmetric: *const c_void,
    length: usize,
    pe: usize,
) -> c_int {
    quick_call(|| {
        given((!destination.is_null() || length == 0).then_some(()), "the destination")?;
        // SAFETY: as in `pindown_symmetric_put`.
        Ok(unsafe { heap_of(heap)?.get(destination.cast(), symmetric.cast(), length, pe) }?)
    })
}

/// Describes this PE's part. `size` is sizeof(*out).
#[unsafe(no_mangle)]
unsafe extern "C" fn pindown_symmetric_get_info(
    heap: Option<&Symmetric>,
    out: *mut Part,
    size: usize,
) -> c_int {
    let describe = || {
        let heap = heap_of(heap)?;
        Ok(Part {
            rank: heap.rank(),
            size: heap.size(),
            base: ptr::with_exposed_provenance_mut(heap.span().start()),
            length: heap.span().len(),
            page_size: heap.page_size().bytes(),
            domain: heap.context().map_or(Ok(ptr::null_mut()), |context| {
                devices::domain_of(Some(context.device()))
            })?,
            rails: heap.keys().len(),
            keys: std::array::from_fn(|rail| {
                heap.keys().get(rail).map_or(Keys::NONE, |&it| it.into())
            }),
        })
    };
    // SAFETY: the contract.
    unsafe { call_for_sized(out, size, describe) }
}
