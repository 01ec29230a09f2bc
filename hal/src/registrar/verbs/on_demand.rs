//! On-demand paging, with which the card faults pages in as it needs them and follows every remap.

use std::ffi::c_void;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pindown_core::{Access, Span};

use super::sys;
use super::{Verbs, extensions, keys_of};
use crate::system::memory::pointer_to;
use crate::{Error, Keys, error};

/// What one call can prefetch.
const PIECE: usize = 1 << 30;

/// What a device can page on demand.
#[derive(Debug)]
pub(super) struct OnDemand {
    /// The operations that can fault on each of the program's transports, or that it does not have.
    operations: u32,
    /// A region over all addresses for sending, and one for receiving too. `None` if there is none.
    implicit: [OnceLock<Option<Keys>>; 2],
    /// Relaxed: a late value costs one failed call.
    prefetches: AtomicBool,
}

/// What can fault on all of `transports`. With `srq` among them, receiving goes through a shared queue.
fn operations(device: &sys::ibv_device_attr_ex, transports: &str) -> u32 {
    const RDMA: u32 =
        sys::IBV_ODP_SUPPORT_READ | sys::IBV_ODP_SUPPORT_WRITE | sys::IBV_ODP_SUPPORT_ATOMIC;
    let (named, caps) =
        (|name| transports.split('+').any(|it| it == name), device.odp_caps.per_transport_caps);
    let through_srq = |can: u32| {
        let receives = can & sys::IBV_ODP_SUPPORT_SRQ_RECV != 0;
        can & !sys::IBV_ODP_SUPPORT_RECV | if receives { sys::IBV_ODP_SUPPORT_RECV } else { 0 }
    };
    let all = [
        ("rc", caps.rc_odp_caps),
        ("uc", caps.uc_odp_caps | RDMA & !sys::IBV_ODP_SUPPORT_WRITE),
        ("ud", caps.ud_odp_caps | RDMA),
        ("xrc", through_srq(device.xrc_odp_caps)),
    ];
    let used = all.into_iter().filter(|it| named(it.0));
    used.map(|(_, can)| if named("srq") { through_srq(can) } else { can })
        .reduce(|a, b| a & b)
        .unwrap_or(0)
}

impl OnDemand {
    /// `transports` names the program's kinds of queue pair, joined by `+`.
    pub(super) fn of(context: *mut sys::ibv_context, transports: &str) -> Result<Self, Error> {
        let device = extensions::attributes(context);
        let has = |ability| device.odp_caps.general_caps & u64::from(ability) != 0;
        let implicit = || match has(sys::IBV_ODP_SUPPORT_IMPLICIT) {
            true => OnceLock::new(),
            false => None.into(),
        };
        let operations = operations(&device, transports);
        let this = Self { operations, implicit: [implicit(), implicit()], prefetches: true.into() };
        match has(sys::IBV_ODP_SUPPORT) && this.supports(Access::empty()) {
            true => Ok(this),
            false => Err(error!(
                Unavailable,
                "the device has no on-demand paging for {transports}",
                "see odp_caps in ibv_devinfo -v, or set on_demand=auto"
            )),
        }
    }

    pub(super) fn supports(&self, access: Access) -> bool {
        let needs = [
            (Access::empty(), sys::IBV_ODP_SUPPORT_SEND),
            (Access::LOCAL_WRITE, sys::IBV_ODP_SUPPORT_RECV),
            (Access::REMOTE_READ, sys::IBV_ODP_SUPPORT_READ),
            (Access::REMOTE_WRITE, sys::IBV_ODP_SUPPORT_WRITE),
            (Access::ATOMIC, sys::IBV_ODP_SUPPORT_ATOMIC),
        ];
        let mut needs =
            needs.into_iter().filter(|&(right, _)| access.with_implied().contains(right));
        needs.all(|(_, operation)| self.operations & operation != 0)
    }

    /// The keys for `pages`: an implicit region's, unless a peer could use them.
    ///
    /// An implicit rkey would reach all of the process's memory, and no revoke could end it.
    pub(super) fn register(&self, verbs: &Verbs, pages: Span, access: Access) -> io::Result<Keys> {
        let (domain, writes) =
            (verbs.domain.as_ptr(), access.with_implied().contains(Access::LOCAL_WRITE));
        let register = |address: *mut c_void, len, access| {
            let flags = Access::to_verbs(access) | sys::ibv_access_flags::IBV_ACCESS_ON_DEMAND.0;
            // SAFETY: the domain is live, and the region pins nothing.
            unsafe {
                keys_of(sys::ibv_reg_mr_iova2(domain, address, len, address.addr() as u64, flags))
            }
        };
        let everything =
            || register(std::ptr::null_mut(), usize::MAX, access & Access::LOCAL_WRITE).ok();
        let implicit = &self.implicit[usize::from(writes)];
        let implicit = access.remote().is_empty().then(|| *implicit.get_or_init(everything));
        let keys = implicit
            .flatten()
            .map_or_else(|| register(pointer_to(pages), pages.len(), access), Ok)?;

        for start in (pages.start()..pages.end()).step_by(PIECE) {
            let length = PIECE.min(pages.end() - start) as u32;
            let range = sys::ibv_sge { addr: start as u64, length, lkey: keys.lkey as u32 };
            // SAFETY: the domain is live.
            let prefetch = || unsafe { extensions::prefetch(domain, range, writes) };
            // Without it, the first transfer is only slower.
            if self.prefetches.load(Relaxed)
                && prefetch().is_err_and(|it| it.kind() == io::ErrorKind::Unsupported)
            {
                self.prefetches.store(false, Relaxed);
            }
        }
        Ok(keys)
    }

    /// The implicit regions that have been made. They last as long as the device.
    pub(super) fn implicit_keys(&self) -> impl Iterator<Item = Keys> {
        self.implicit.iter().filter_map(|keys| *keys.get()?)
    }
}
