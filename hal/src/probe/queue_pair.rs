//! One reliable queue pair, for self-checks and examples.
#![allow(unsafe_code, reason = "calls libibverbs")]

use std::ffi::CStr;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{io, mem};

use sys::ibv_qp_attr_mask as Mask;

use crate::registrar::verbs::{Verbs, failure, returned, sys};
use crate::{Endpoint, Error, error, host};

/// `IBV_QPF_GRH_REQUIRED`: even on InfiniBand, the port needs a global route.
const GRH_REQUIRED: u8 = 1;
const GID_TYPE_ROCE_V2: u32 = 2;
const TIMEOUT: Duration = Duration::from_secs(30);

/// A queue pair that does RDMA writes, one at a time. Runtimes bring their own.
pub struct QueuePair<'d> {
    verbs: &'d Verbs,
    port: u8,
    attributes: sys::ibv_port_attr,
    /// The index and value of the port's address, where it needs one.
    gid: Option<(u8, sys::ibv_gid)>,
    queue: NonNull<sys::ibv_cq>,
    /// Null after a failure.
    pair: *mut sys::ibv_qp,
}

// SAFETY: libibverbs objects are not tied to a thread.
unsafe impl Send for QueuePair<'_> {}

impl<'d> QueuePair<'d> {
    /// Makes a queue pair on a device that pindown opened.
    pub fn new(verbs: &'d Verbs) -> Result<Self, Error> {
        let (card, port) = verbs.own.as_ref().ok_or_else(|| {
            error!(Unavailable, "a queue pair needs a device that pindown opened")
        })?;
        let (port, attributes) = (*port, card.port(*port)?);
        if attributes.state != sys::ibv_port_state::IBV_PORT_ACTIVE {
            let name = card.name();
            return Err(error!(
                Unavailable,
                "port {port} of {name} is not active", "check its link"
            ));
        }
        let is_ethernet = u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let is_routed = is_ethernet || attributes.flags & GRH_REQUIRED != 0;
        // SAFETY: the context is open, and its device lasts as long.
        if unsafe { (*(*card.context()).device).transport_type } == sys::IBV_TRANSPORT_IWARP {
            return Err(cannot_test(
                card.name(),
                "is an iWARP device, which only rdma_cm can connect",
            ));
        }
        let gid =
            is_routed.then(|| best_gid(card.context(), port, attributes.gid_tbl_len)).flatten();
        // SAFETY: the context is open.
        let queue =
            unsafe { sys::ibv_create_cq(card.context(), 4, ptr::null_mut(), ptr::null_mut(), 0) };
        let queue = NonNull::new(queue)
            .ok_or_else(|| failure("create a completion queue", io::Error::last_os_error()))?;
        let mut wanted = sys::ibv_qp_init_attr {
            send_cq: queue.as_ptr(),
            recv_cq: queue.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and the queue are live.
        let pair = unsafe { sys::ibv_create_qp(verbs.domain.as_ptr(), &mut wanted) };
        let made = Self { verbs, port, attributes, gid, queue, pair };
        match pair.is_null().then(io::Error::last_os_error) {
            None => Ok(made),
            Some(cause)
                if matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS)) =>
            {
                Err(cannot_test(card.name(), "has no reliable connected queue pairs"))
            }
            Some(cause) => Err(failure("create a queue pair", cause)),
        }
    }

    /// What the other end needs in order to connect: the GID, the pair's number, and the LID.
    pub fn address(&self) -> [u8; 24] {
        let mut bytes = [0; 24];
        // SAFETY: every view of the union is plain bytes, and the pair is null or live.
        let (gid, number) = unsafe {
            (self.gid.unwrap_or_default().1.raw, self.pair.as_ref().map_or(0, |it| it.qp_num))
        };
        bytes[..16].copy_from_slice(&gid);
        bytes[16..20].copy_from_slice(&number.to_le_bytes());
        bytes[20..22].copy_from_slice(&self.attributes.lid.to_le_bytes());
        bytes
    }

    /// Takes it through the three states that end with it ready to send to `peer`.
    ///
    /// # Safety
    /// Until the pair is dropped, the peer writes only where that is safe for the memory.
    pub unsafe fn connect(&mut self, peer: [u8; 24]) -> io::Result<()> {
        let ([gid @ .., a, b, c, d, low, high, _, _], pair) = (peer, self.live()?);
        let mut path = sys::ibv_ah_attr {
            dlid: u16::from_le_bytes([low, high]),
            port_num: self.port,
            ..Default::default()
        };
        if let Some((sgid_index, _)) = self.gid {
            path.is_global = 1;
            path.grh = sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: gid },
                sgid_index,
                hop_limit: 64,
                ..Default::default()
            };
        }
        let mut values = sys::ibv_qp_attr {
            port_num: self.port,
            qp_access_flags: sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
            ah_attr: path,
            path_mtu: self.attributes.active_mtu,
            dest_qp_num: u32::from_le_bytes([a, b, c, d]),
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        };
        let steps = [
            (
                sys::ibv_qp_state::IBV_QPS_INIT,
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            ),
            (
                sys::ibv_qp_state::IBV_QPS_RTR,
                Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN
                    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | Mask::IBV_QP_MIN_RNR_TIMER,
            ),
            (
                sys::ibv_qp_state::IBV_QPS_RTS,
                Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY
                    | Mask::IBV_QP_SQ_PSN
                    | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            ),
        ];
        steps.into_iter().try_for_each(|(state, mask)| {
            values.qp_state = state;
            // SAFETY: the pair is live.
            returned(unsafe {
                sys::ibv_modify_qp(pair, &mut values, (mask | Mask::IBV_QP_STATE).0 as i32)
            })
        })
    }

    fn live(&self) -> io::Result<*mut sys::ibv_qp> {
        if self.pair.is_null() { Err(io::ErrorKind::NotConnected.into()) } else { Ok(self.pair) }
    }

    /// Does one RDMA write and waits for it. After a failure, make a new pair.
    ///
    /// # Safety
    /// As for [`Loopback::copy`](crate::Loopback::copy), where `to` is in the peer's memory.
    pub unsafe fn write(&mut self, from: Endpoint, to: Endpoint, len: u32) -> io::Result<()> {
        // SAFETY: the caller's promise. After a failure the pair goes, and the work with it.
        unsafe { self.post(from, to, len) }
            .and_then(|()| self.wait())
            .inspect_err(|_| self.destroy())
    }

    /// # Safety
    /// As for `write`, until the work completes or the pair is destroyed.
    unsafe fn post(&self, from: Endpoint, to: Endpoint, length: u32) -> io::Result<()> {
        let mut piece = sys::ibv_sge {
            addr: from.address.expose_provenance() as u64,
            length,
            lkey: from.keys.lkey as u32,
        };
        let mut request = sys::ibv_send_wr {
            sg_list: &mut piece,
            num_sge: 1,
            opcode: sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            send_flags: sys::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        request.wr.rdma.remote_addr = to.address.expose_provenance() as u64;
        request.wr.rdma.rkey = to.keys.rkey as u32;
        let post = self.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the pair is live, and the caller answers for the memory.
        returned(unsafe { post(self.live()?, &mut request, &mut ptr::null_mut()) })
    }

    fn wait(&self) -> io::Result<()> {
        let poll = self.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let (mut completion, start, mut round) = (sys::ibv_wc::default(), Instant::now(), 0);
        // SAFETY: the queue is live, and there is room for one completion.
        while crate::system::error::checked(unsafe {
            poll(self.queue.as_ptr(), 1, &mut completion)
        })? == 0
        {
            if start.elapsed() > TIMEOUT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            round += 1;
            host::pause(round / 1024);
        }
        completion.error().map_or(Ok(()), |(status, _)| {
            // SAFETY: the library returns a static string for any status.
            Err(io::Error::other(
                unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_string_lossy(),
            ))
        })
    }

    fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the queue and its context live as long as `self`.
        unsafe { &(*self.queue.as_ref().context).ops }
    }

    fn destroy(&mut self) {
        if let Some(pair) = NonNull::new(mem::take(&mut self.pair)) {
            let qp_state = sys::ibv_qp_state::IBV_QPS_ERR;
            let mut stopped = sys::ibv_qp_attr { qp_state, ..Default::default() };
            // SAFETY: the pair is ours, and is not used again. Either call ends its work.
            unsafe {
                sys::ibv_modify_qp(pair.as_ptr(), &mut stopped, Mask::IBV_QP_STATE.0 as i32);
                sys::ibv_destroy_qp(pair.as_ptr());
            }
        }
    }
}

impl std::fmt::Debug for QueuePair<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("QueuePair").field("port", &self.port).finish_non_exhaustive()
    }
}

impl Drop for QueuePair<'_> {
    fn drop(&mut self) {
        // A forked child shares the parent's objects.
        if !self.verbs.process.is_inherited() {
            self.destroy();
            // SAFETY: the queue is ours, and its pair is gone.
            unsafe { sys::ibv_destroy_cq(self.queue.as_ptr()) };
        }
    }
}

fn cannot_test(device: &str, reason: &str) -> Error {
    error!(
        Unavailable,
        "the self-test cannot run: {device} {reason}",
        "registration is unaffected, and --backend io_uring tests the monitors without the card"
    )
}

/// The port's best address. RoCE v2 crosses routers where v1 does not, and IPv4 where a link-local address does not.
fn best_gid(context: *mut sys::ibv_context, port: u8, count: i32) -> Option<(u8, sys::ibv_gid)> {
    let addresses = (0..count.min(256) as u32).filter_map(|index| {
        let (mut entry, size) = (sys::ibv_gid_entry::default(), size_of::<sys::ibv_gid_entry>());
        // SAFETY: the context is open, and every view of the union is plain bytes.
        let (code, bytes) = unsafe {
            (
                sys::_ibv_query_gid_ex(context, port.into(), index, &mut entry, 0, size),
                entry.gid.raw,
            )
        };
        let address = std::net::Ipv6Addr::from(bytes);
        let rank = (entry.gid_type != GID_TYPE_ROCE_V2, address.to_ipv4_mapped().is_none());
        (code == 0 && !address.is_unspecified()).then_some((rank, index as u8, entry.gid))
    });
    addresses.min_by_key(|&(rank, ..)| rank).map(|(_, index, gid)| (index, gid))
}
