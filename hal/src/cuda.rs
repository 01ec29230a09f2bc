//! The memory of NVIDIA's GPUs, through the driver's library if the program has loaded it.
//!
//! | Memory | Its id |
//! | --- | --- |
//! | `cuMemAlloc` | The buffer id, which NVIDIA documents as never being reused |
//! | `cuMemMap` | Also the physical block and where it is mapped, since a reservation outlasts its mappings |
//! | `cuMemAllocAsync` | None. Its pool may move pages in stream order, which no id is documented to show |
#![allow(unsafe_code, reason = "calls libcuda")]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::{mem, ptr};

use pindown_core::cache::{DeviceMemory, Location};
use pindown_core::{DeviceError, DmaBuf, Span};

use crate::monitor::mappings::List;
use crate::system::loader;
use crate::system::streams::above_standard_streams;
use crate::system::topology::sysfs;
use crate::with_ample_stack;

/// `CUresult`, of which 0 is success.
type Code = c_uint;
type Context = *mut c_void;
const INVALID_CONTEXT: Code = 201;
const NOT_SUPPORTED: Code = 801;

/// Values of `CUpointer_attribute`.
mod attribute {
    pub(super) const CONTEXT: u32 = 1;
    pub(super) const MEMORY_TYPE: u32 = 2;
    pub(super) const SYNC_MEMOPS: u32 = 6;
    pub(super) const BUFFER_ID: u32 = 7;
    pub(super) const IS_MANAGED: u32 = 8;
    pub(super) const DEVICE_ORDINAL: u32 = 9;
    pub(super) const RANGE_START_ADDR: u32 = 11;
    pub(super) const RANGE_SIZE: u32 = 12;
    pub(super) const MEMPOOL_HANDLE: u32 = 17;
    pub(super) const MAPPING_BASE_ADDR: u32 = 19;
    pub(super) const MEMORY_BLOCK_ID: u32 = 20;
}
/// The values of `CUdevice_attribute` for the PCI domain, bus and device.
const BUS_ID: [c_uint; 3] = [50, 33, 34];
const MEMORY_TYPE_DEVICE: u64 = 2;
const HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;
/// Set in the ids of memory from `cuMemMap`.
const MAPPED: u64 = 1 << 63;

/// Declares the functions that are used. An older driver may lack any of them.
macro_rules! functions {
    ($($field:ident = $symbol:literal ($($parameter:ty),*);)*) => {
        /// The driver's library, which stays loaded.
        #[derive(Debug)]
        pub struct Cuda { $($field: Option<unsafe extern "C" fn($($parameter),*) -> Code>,)* }

        impl Cuda {
            /// # Safety
            /// `library` is a handle of `libcuda.so.1` that is never closed.
            unsafe fn new(library: *mut c_void) -> Self {
                let find = |symbol: &CStr| {
                    // SAFETY: the caller's promise.
                    unsafe { libc::dlsym(library, symbol.as_ptr()) }
                };
                // SAFETY: those are the types in `cuda.h`, and null is `None`.
                unsafe { Self { $($field: mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($parameter),*) -> Code>>(find($symbol)),)* } }
            }
        }
    };
}

functions! {
    get_attributes = c"cuPointerGetAttributes"(c_uint, *const c_uint, *const *mut u64, u64);
    get_attribute = c"cuPointerGetAttribute"(*mut u64, c_uint, u64);
    set_attribute = c"cuPointerSetAttribute"(*const c_uint, c_uint, u64);
    get_range = c"cuMemGetAddressRange_v2"(*mut u64, *mut usize, u64);
    get_handle = c"cuMemGetHandleForAddressRange"(*mut c_int, u64, usize, c_uint, u64);
    device_attribute = c"cuDeviceGetAttribute"(*mut c_int, c_uint, c_int);
    retain_allocation = c"cuMemRetainAllocationHandle"(*mut u64, u64);
    release_allocation = c"cuMemRelease"(u64);
    push_context = c"cuCtxPushCurrent_v2"(Context);
    pop_context = c"cuCtxPopCurrent_v2"(*mut Context);
    primary_state = c"cuDevicePrimaryCtxGetState"(c_int, *mut c_uint, *mut c_int);
    retain_primary = c"cuDevicePrimaryCtxRetain"(*mut Context, c_int);
    release_primary = c"cuDevicePrimaryCtxRelease_v2"(c_int);
}

/// Calls one of those functions.
macro_rules! call {
    ($cuda:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: every pointer is to a local that has room for the answer, and the driver checks the rest.
        $cuda.$function.map_or(NOT_SUPPORTED, |function| unsafe { function($($argument),*) })
    };
}

const NAME: &[u8] = b"libcuda.so";
static FOUND: OnceLock<Cuda> = OnceLock::new();
/// The counts of mappings and of loaded objects when the library was last looked for. They are
/// stored with Release and loaded with Acquire, so that whoever sees them sees what was found.
static MAPPINGS_SEEN: AtomicUsize = AtomicUsize::new(0);
static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);

impl Cuda {
    /// Whether [`loaded`](Self::loaded) is worth calling, in a process that has hooks. It only reads flags.
    #[inline]
    pub fn may_be_loaded() -> bool {
        MAPPINGS_SEEN.load(Acquire) != loader::mappings_made() || FOUND.get().is_some()
    }

    /// The library, if the program has loaded it.
    pub fn loaded() -> Option<&'static Self> {
        if FOUND.get().is_none() {
            let (mappings, loads) = (loader::mappings_made(), loader::loads());
            if Some(LOADS_SEEN.load(Acquire)) != loads {
                // `dlopen` waits for other threads' constructors, and erases the program's `dlerror`.
                if loader::has_loaded(NAME).or_else(|| with_ample_stack(Self::is_mapped_at_all))? {
                    with_ample_stack(Self::look);
                }
                LOADS_SEEN.store(loads.unwrap_or(0), Release);
            }
            MAPPINGS_SEEN.store(mappings, Release);
        }
        FOUND.get()
    }

    /// Whether kernels on a GPU may read ordinary memory, which the driver refuses where a `userfaultfd` watches it.
    /// That is its HMM, unless switched off. With `looks`, it asks the kernel whether the library has come.
    pub fn may_read_host_memory(looks: bool) -> bool {
        /// The count of mappings at the last look. Relaxed, like the next: they guard no memory.
        static LOOKED_AT: AtomicUsize = AtomicUsize::new(0);
        static IS_MAPPED: AtomicBool = AtomicBool::new(false);
        static HAS_HMM: OnceLock<bool> = OnceLock::new();
        let has_news = || {
            // Without hooks it stays at its first value.
            let count = loader::mappings_made();
            LOOKED_AT.swap(count, Relaxed) != count || count == 1
        };
        if looks && !IS_MAPPED.load(Relaxed) && has_news() && Self::is_mapped_at_all() == Some(true)
        {
            IS_MAPPED.store(true, Relaxed);
        }
        let is_disabled =
            || std::fs::read(sysfs().join("module/nvidia_uvm/parameters/uvm_disable_hmm"));
        (FOUND.get().is_some() || IS_MAPPED.load(Relaxed))
            && *HAS_HMM.get_or_init(|| !is_disabled().is_ok_and(|it| it.starts_with(b"Y")))
    }

    /// Asks the kernel, for when the loader cannot be asked.
    #[cold]
    fn is_mapped_at_all() -> Option<bool> {
        let mut list = List::open().ok()?;
        while let Some((_, name)) = list.next().ok()? {
            if name.windows(NAME.len()).any(|it| it == NAME) {
                return Some(true);
            }
        }
        Some(false)
    }

    fn look() {
        // SAFETY: with `RTLD_NOLOAD` no code is run, and the handle is never closed.
        unsafe {
            let library =
                libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !library.is_null() {
                let _ = FOUND.set(Self::new(library));
            }
            libc::dlerror();
        }
    }

    /// Zeros for memory that the driver does not know, or before it has been initialised.
    fn attributes<const N: usize>(&self, names: [u32; N], address: usize) -> [u64; N] {
        // A smaller answer fills the low bytes, on every processor that has this driver.
        let mut values = [0; N];
        let places = values.each_mut().map(ptr::from_mut);
        match call!(self.get_attributes(
            N as c_uint,
            names.as_ptr(),
            places.as_ptr(),
            address as u64
        )) {
            0 => values,
            _ => [0; N],
        }
    }

    /// An attribute that `cuPointerGetAttributes` is not documented to give.
    fn attribute(&self, name: u32, address: usize) -> Option<u64> {
        let mut value = 0;
        (call!(self.get_attribute(&mut value, name, address as u64)) == 0).then_some(value)
    }

    /// Does `work`, in the context of the memory at `address` if the calling thread has none.
    fn in_context(&self, address: usize, mut work: impl FnMut() -> Code) -> Code {
        let mut code = work();
        if code != INVALID_CONTEXT {
            return code;
        }
        let [own, device] =
            self.attributes([attribute::CONTEXT, attribute::DEVICE_ORDINAL], address);
        let (mut context, device) =
            (ptr::with_exposed_provenance_mut(own as usize), device as c_int);
        // Pools and mappings belong to no context. Retaining an inactive one would create it.
        let (mut flags, mut is_active) = (0, 0);
        let is_retained = own == 0
            && call!(self.primary_state(device, &mut flags, &mut is_active)) == 0
            && is_active != 0
            && call!(self.retain_primary(&mut context, device)) == 0;
        if !context.is_null() && call!(self.push_context(context)) == 0 {
            code = work();
            let _ = call!(self.pop_context(&mut context));
        }
        if is_retained {
            let _ = call!(self.release_primary(device));
        }
        code
    }

    fn is_mapped(&self, address: usize) -> bool {
        let mut handle = 0;
        let is_mapped = call!(self.retain_allocation(&mut handle, address as u64)) == 0;
        is_mapped.then(|| call!(self.release_allocation(handle))).is_some()
    }

    fn mapping_id(&self, address: usize, buffer_id: u64) -> Option<u64> {
        let [block, base] = [attribute::MEMORY_BLOCK_ID, attribute::MAPPING_BASE_ADDR]
            .map(|name| self.attribute(name, address));
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Some(hasher.hash_one((buffer_id, block?, base.filter(|&base| base != 0)?)) | MAPPED)
    }

    fn extent(&self, address: usize, is_mapped: bool) -> Option<Span> {
        let (mut start, mut len) = (0, 0);
        if self.in_context(address, || call!(self.get_range(&mut start, &mut len, address as u64)))
            != 0
        {
            // For a mapping, these would give all of its reservation.
            let names = [attribute::RANGE_START_ADDR, attribute::RANGE_SIZE];
            let range = (!is_mapped).then(|| self.attributes(names, address))?;
            (start, len) = (range[0], range[1] as usize);
        }
        Span::new(start as usize, len).filter(|it| (it.start()..it.end()).contains(&address))
    }
}

impl DeviceMemory for Cuda {
    fn locate(&self, address: usize) -> Location {
        let names = [attribute::MEMORY_TYPE, attribute::IS_MANAGED, attribute::BUFFER_ID];
        let [kind, is_managed, buffer_id] = self.attributes(names, address);
        if is_managed != 0 {
            return Location::Refused {
                reason: "it is CUDA's managed memory, whose pages move between the GPU and the host",
                remedy: "copy it to or from memory of cudaMalloc or of the host",
            };
        }
        if kind != MEMORY_TYPE_DEVICE {
            return Location::Host;
        }
        let is_mapped = self.is_mapped(address);
        let Some(span) = self.extent(address, is_mapped) else {
            return Location::Refused {
                reason: "CUDA does not say which allocation it lies in",
                remedy: "check that it is allocated and mapped, and make a context current",
            };
        };
        let id = match self.attributes([attribute::MEMPOOL_HANDLE], address) {
            [0] if is_mapped => self.mapping_id(address, buffer_id),
            [0] => Some(buffer_id).filter(|id| (1..MAPPED).contains(id)),
            _ => None,
        };
        Location::Allocation { span, id }
    }

    fn is_current(&self, address: usize, id: u64) -> bool {
        let [buffer_id] = self.attributes([attribute::BUFFER_ID], address);
        if id & MAPPED == 0 {
            buffer_id == id
        } else {
            self.mapping_id(address, buffer_id) == Some(id)
        }
    }

    fn bus_id(&self, address: usize) -> Option<[u32; 3]> {
        let ([device], mut id) = (self.attributes([attribute::DEVICE_ORDINAL], address), [0; 3]);
        let ask = |(name, number)| call!(self.device_attribute(number, name, device as c_int)) == 0;
        BUS_ID
            .into_iter()
            .zip(id.each_mut().map(ptr::from_mut))
            .all(ask)
            .then(|| id.map(|it| it as u32))
    }

    fn export(
        &self,
        pages: Span,
        inside: usize,
        register: &mut dyn FnMut(DmaBuf) -> Result<(), DeviceError>,
    ) {
        // Otherwise a copy to the memory may return before the card can see the data. Only memory
        // of `cuMemAlloc` takes it.
        self.in_context(inside, || {
            call!(self.set_attribute(&1, attribute::SYNC_MEMOPS, inside as u64))
        });
        let (start, mut descriptor) = (pages.start() as u64, -1);
        let export = || {
            call!(self.get_handle(&mut descriptor, start, pages.len(), HANDLE_TYPE_DMA_BUF_FD, 0))
        };
        if above_standard_streams(|| self.in_context(inside, export)) == 0 && descriptor >= 0 {
            // SAFETY: the driver has made it for this call.
            let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
            let _ = register(DmaBuf::new(file.as_raw_fd(), 0));
        }
    }
}
