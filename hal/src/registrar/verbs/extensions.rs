//! The verbs that `verbs.h` reaches through inline functions, which no binding can export.
//!
//! Each is stored before the device's context, at a distance that is part of the library's ABI.

use std::{io, ptr};

use super::returned;
use super::sys;

/// The function that is stored `words` before `context`, if there is one.
///
/// # Safety
/// `context` is open, and `F` is the type of that function's pointer.
unsafe fn function<F>(context: *mut sys::ibv_context, words: usize) -> Option<F> {
    let start = context.cast::<usize>();
    // SAFETY: the caller's promise. An extended context ends a struct whose size comes just before it.
    unsafe {
        let is_there = (*context).abi_compat.addr() == usize::MAX
            && start.sub(1).read() >= words * size_of::<usize>() + size_of::<sys::ibv_context>();
        is_there.then(|| start.sub(words).cast::<Option<F>>().read())?
    }
}

/// The port's `active_speed_ex`, or 0. Only that field can say XDR, and the exported
/// `ibv_query_port` stops short of it.
pub(super) fn extended_speed(context: *mut sys::ibv_context, number: u8) -> u32 {
    type Query =
        unsafe extern "C" fn(*mut sys::ibv_context, u8, *mut sys::ibv_port_attr, usize) -> i32;
    let (mut port, size) = (sys::ibv_port_attr::default(), size_of::<sys::ibv_port_attr>());
    // SAFETY: callers pass an open context, and `query_port` is told the size of what it fills.
    unsafe { function::<Query>(context, 40).map(|query| query(context, number, &mut port, size)) };
    port.active_speed_ex
}

/// The extended attributes. They are all zeros if the device does not give them.
pub(super) fn attributes(context: *mut sys::ibv_context) -> sys::ibv_device_attr_ex {
    type Query = unsafe extern "C" fn(
        *mut sys::ibv_context,
        *const u32,
        *mut sys::ibv_device_attr_ex,
        usize,
    ) -> i32;
    let (mut device, size) =
        (sys::ibv_device_attr_ex::default(), size_of::<sys::ibv_device_attr_ex>());
    // SAFETY: callers pass an open context, and `query_device_ex` is told the size of what it fills.
    unsafe { function::<Query>(context, 13).map(|it| it(context, ptr::null(), &mut device, size)) };
    device
}

/// Has the driver fault `range` in, in the background.
///
/// # Safety
/// `domain` is live.
pub(super) unsafe fn prefetch(
    domain: *mut sys::ibv_pd,
    mut range: sys::ibv_sge,
    for_writing: bool,
) -> io::Result<()> {
    type Advise = unsafe extern "C" fn(*mut sys::ibv_pd, u32, u32, *mut sys::ibv_sge, u32) -> i32;
    // SAFETY: the caller's promise. `advise_mr` takes 0 to prefetch, and 1 to do so for writing.
    unsafe {
        let advise = function::<Advise>((*domain).context, 39).ok_or(io::ErrorKind::Unsupported)?;
        returned(advise(domain, for_writing.into(), 0, &mut range, 1))
    }
}
