//! The bindings of `ibverbs-sys`, with the functions that pindown calls loaded at run time.
//!
//! A function that is not listed here would link libibverbs, which `tests/run c` refuses. Whatever
//! makes or adopts an object of the library calls `load` first.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) use ibverbs_sys::*;

use crate::system::library::library;

macro_rules! checked_library {
    ($(fn $function:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        library! {
            c"libibverbs.so.1", "install rdma-core 35 or later (libibverbs1 and ibverbs-providers)";
            $(pub(crate) fn $function($($argument: $type),*) $(-> $result)?;)*
        }
        // Each has the type of its binding.
        $(const _: unsafe extern "C" fn($($type),*) $(-> $result)? = ibverbs_sys::$function;)*
    };
}

checked_library! {
    fn ibv_is_fork_initialized() -> ibv_fork_status;
    fn ibv_fork_init() -> c_int;
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device);
    fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(context: *mut ibv_context) -> c_int;
    fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(context: *mut ibv_context, port: u8, out: *mut _compat_ibv_port_attr) -> c_int;
    fn _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, out: *mut ibv_gid_entry, flags: u32, size: usize) -> c_int;
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(domain: *mut ibv_pd, address: *mut c_void, len: usize, iova: u64, access: c_uint) -> *mut ibv_mr;
    fn ibv_reg_dmabuf_mr(domain: *mut ibv_pd, offset: u64, len: usize, iova: u64, file: c_int, access: c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
    fn ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    fn ibv_create_qp(domain: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(pair: *mut ibv_qp, values: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char;
}
