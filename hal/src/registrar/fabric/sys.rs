//! The parts of libfabric's ABI that pindown uses, which are the same from release 1.5 to 2.x.
//!
//! Its calls on objects go through tables of functions, so an adopted domain needs no symbol. Each
//! struct here is the start of the real one. `tests/c/fabric.c` checks them against the headers.

use std::ffi::{c_char, c_int, c_void};
use std::io;

use crate::system::library::library;

/// `FI_VERSION(2, 6)`, the newest interface that these have been checked against.
pub(crate) const NEWEST: u32 = 2 << 16 | 6;

pub(crate) const RMA: u64 = 1 << 2;
pub(crate) const READ: u64 = 1 << 8;
pub(crate) const WRITE: u64 = 1 << 9;
pub(crate) const RECV: u64 = 1 << 10;
pub(crate) const SEND: u64 = 1 << 11;
pub(crate) const REMOTE_READ: u64 = 1 << 12;
pub(crate) const REMOTE_WRITE: u64 = 1 << 13;
pub(crate) const COMPLETION: u64 = 1 << 24;
pub(crate) const DELIVERY_COMPLETE: u64 = 1 << 28;
/// `OFI_MR_NOCACHE`, with which libfabric's own layers register past a provider's cache. It has not changed since 1.9.
pub(crate) const MR_NOCACHE: u64 = 1 << 60;

/// Before release 1.5, this stood for `MR_VIRT_ADDR`, `MR_ALLOCATED` and `MR_PROV_KEY`.
pub(crate) const MR_BASIC: c_int = 1;
pub(crate) const MR_LOCAL: c_int = 1 << 2;
pub(crate) const MR_RAW: c_int = 1 << 3;
pub(crate) const MR_VIRT_ADDR: c_int = 1 << 4;
pub(crate) const MR_ALLOCATED: c_int = 1 << 5;
pub(crate) const MR_PROV_KEY: c_int = 1 << 6;
pub(crate) const MR_ENDPOINT: c_int = 1 << 9;

pub(crate) const CLASS_DOMAIN: usize = 2;
pub(crate) const ENABLE: c_int = 6;
pub(crate) const EP_RDM: c_int = 3;
pub(crate) const THREAD_SAFE: c_int = 1;
pub(crate) const CQ_FORMAT_CONTEXT: c_int = 1;
pub(crate) const EAVAIL: c_int = 259;
pub(crate) const ENOKEY: c_int = 266;

#[repr(C)]
pub(crate) struct Info {
    _next: *mut Info,
    pub(crate) caps: u64,
    _mode_to_receive_attributes: [u64; 9],
    pub(crate) endpoint: *mut EndpointAttributes,
    pub(crate) domain: *mut DomainAttributes,
    pub(crate) fabric: *mut FabricAttributes,
}

#[repr(C)]
pub(crate) struct EndpointAttributes {
    pub(crate) kind: c_int,
    _protocol: [u32; 2],
    pub(crate) max_msg_size: usize,
}

#[repr(C)]
pub(crate) struct DomainAttributes {
    _domain: *mut c_void,
    pub(crate) name: *mut c_char,
    pub(crate) threading: c_int,
    _progress_to_av_type: [c_int; 4],
    pub(crate) mr_mode: c_int,
    pub(crate) mr_key_size: usize,
}

#[repr(C)]
pub(crate) struct FabricAttributes {
    _fabric_and_name: [*mut c_void; 2],
    pub(crate) provider: *mut c_char,
}

/// The start of every object.
#[repr(C)]
pub(crate) struct Fid {
    pub(crate) class: usize,
    _context: *mut c_void,
    pub(crate) operations: *const Operations,
}

#[repr(C)]
pub(crate) struct Operations {
    _size: usize,
    pub(crate) close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub(crate) bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub(crate) control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

/// An object with one table of its own.
#[repr(C)]
pub(crate) struct Object<T> {
    pub(crate) fid: Fid,
    pub(crate) table: *const T,
}

/// A function that makes an object from attributes of type `A`.
type Open<A, T> = unsafe extern "C" fn(*mut Fid, *mut A, *mut *mut T, *mut c_void) -> c_int;

#[repr(C)]
pub(crate) struct FabricTable {
    _size: usize,
    pub(crate) domain: Open<Info, Domain>,
}

#[repr(C)]
pub(crate) struct Domain {
    pub(crate) fid: Fid,
    pub(crate) table: *const DomainTable,
    pub(crate) regions: *const RegionTable,
}

/// Zeros ask for the provider's defaults.
pub(crate) type AddressVectorAttributes = [u64; 6];

#[derive(Default)]
#[repr(C)]
pub(crate) struct QueueAttributes {
    pub(crate) size_and_flags: [u64; 2],
    pub(crate) format: c_int,
    pub(crate) wait_object_to_wait_set: [c_int; 5],
}

#[repr(C)]
pub(crate) struct DomainTable {
    _size: usize,
    pub(crate) av_open: Open<AddressVectorAttributes, Object<AddressVectorTable>>,
    pub(crate) cq_open: Open<QueueAttributes, Object<QueueTable>>,
    pub(crate) endpoint: Open<Info, Endpoint>,
}

#[repr(C)]
pub(crate) struct RegionTable {
    _size: usize,
    pub(crate) register: unsafe extern "C" fn(
        domain: *mut Fid,
        address: *const c_void,
        len: usize,
        access: u64,
        offset: u64,
        key: u64,
        flags: u64,
        out: *mut *mut Region,
        context: *mut c_void,
    ) -> c_int,
}

#[repr(C)]
pub(crate) struct Region {
    _fid: Fid,
    pub(crate) descriptor: *mut c_void,
    pub(crate) key: u64,
}

#[repr(C)]
pub(crate) struct AddressVectorTable {
    _size: usize,
    pub(crate) insert:
        unsafe extern "C" fn(*mut Fid, *const u8, usize, *mut u64, u64, *mut c_void) -> c_int,
}

/// `fi_cq_err_entry`, with room for the field that release 1.20 added.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Failure {
    _context_to_overflow: [u64; 7],
    pub(crate) code: c_int,
    _rest: [c_int; 7],
}

#[repr(C)]
pub(crate) struct QueueTable {
    _size: usize,
    pub(crate) read: unsafe extern "C" fn(*mut Fid, *mut *mut c_void, usize) -> isize,
    _read_from: usize,
    pub(crate) read_error: unsafe extern "C" fn(*mut Fid, *mut Failure, u64) -> isize,
}

#[repr(C)]
pub(crate) struct Endpoint {
    _fid_and_table: Object<c_void>,
    pub(crate) connections: *const ConnectionTable,
    _messages: *const c_void,
    pub(crate) rma: *const RmaTable,
}

#[repr(C)]
pub(crate) struct ConnectionTable {
    _size_and_set_name: [usize; 2],
    pub(crate) get_name: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub(crate) struct RmaTable {
    _size_to_writev: [usize; 6],
    pub(crate) write_message: unsafe extern "C" fn(*mut Fid, *const RmaMessage, u64) -> isize,
}

#[repr(C)]
pub(crate) struct RmaMessage {
    pub(crate) local: *const libc::iovec,
    pub(crate) descriptor: *mut *mut c_void,
    pub(crate) local_count: usize,
    pub(crate) peer: u64,
    /// The address, the length and the key.
    pub(crate) remote: *const [u64; 3],
    pub(crate) remote_count: usize,
    pub(crate) context: *mut c_void,
    pub(crate) data: u64,
}

library! {
    c"libfabric.so.1", "install libfabric (libfabric1), or choose another backend";
    pub(crate) fn fi_version() -> u32;
    pub(crate) fn fi_dupinfo(info: *const Info) -> *mut Info;
    pub(crate) fn fi_freeinfo(info: *mut Info);
    pub(crate) fn fi_getinfo(version: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const Info, out: *mut *mut Info) -> c_int;
    pub(crate) fn fi_fabric(attributes: *mut FabricAttributes, out: *mut *mut Object<FabricTable>, context: *mut c_void) -> c_int;
}

/// A call's result. Failures are negative: `errno` values, and libfabric's own from 256 on.
pub(crate) fn returned(code: c_int) -> io::Result<c_int> {
    if code < 0 { Err(io::Error::from_raw_os_error(code.saturating_neg())) } else { Ok(code) }
}

/// # Safety
/// `object` is null, or live and not used again if this succeeds.
pub(crate) unsafe fn close<T>(object: *mut T) -> io::Result<()> {
    let object = object.cast::<Fid>();
    // SAFETY: the caller's promise.
    returned(if object.is_null() { 0 } else { unsafe { ((*(*object).operations).close)(object) } })
        .map(drop)
}

/// Binds `object` to each of `others` with its flags, and enables it.
///
/// # Safety
/// All are live.
pub(crate) unsafe fn enable(object: *mut Fid, others: &[(*mut Fid, u64)]) -> io::Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let operations = &*(*object).operations;
        for &(other, flags) in others {
            returned((operations.bind)(object, other, flags))?;
        }
        returned((operations.control)(object, ENABLE, std::ptr::null_mut())).map(drop)
    }
}
