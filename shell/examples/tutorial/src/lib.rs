//! What the sender and the receiver share: a reliable connection, set up over a TCP socket.
//!
//! This is ordinary verbs code, and registers no memory.

use std::io::{Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid};
use sideway::ibverbs::completion::{
    BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus,
};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::protection_domain::ProtectionDomain;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
    SetScatterGatherEntry, WorkRequestFlags,
};

/// The bytes in each message.
pub const LENGTH: usize = 256 << 10;
/// How many buffers each side allocates in turn.
pub const BUFFERS: usize = 2;
/// How many messages each buffer is used for.
pub const MESSAGES: usize = 3;

const PORT: u8 = 1;

/// A result with any error.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The bytes of the message with this number. None is 0.
pub fn pattern(number: usize) -> impl Iterator<Item = u8> {
    (0..LENGTH).map(move |index| ((index + number) % 251 + 1) as u8)
}

/// Which end of the connection a program is.
pub enum Side {
    /// Listens on the socket.
    Receiver,
    /// Connects to it.
    Sender,
}

/// A queue pair that is connected to the other side's, and a socket for addresses and keys.
pub struct Connection {
    /// The queue pair's protection domain.
    pub pd: Arc<ProtectionDomain>,
    qp: BasicQueuePair,
    cq: Arc<BasicCompletionQueue>,
    socket: TcpStream,
}

impl Connection {
    /// Connects to the other side, as the command line says.
    pub fn open(side: Side) -> Result<Self> {
        let arguments: Vec<String> = std::env::args().skip(1).collect();
        let [name, gid_index, host, port] = arguments.as_slice() else {
            return Err("the arguments are DEVICE GID_INDEX RECEIVER_IPV4 TCP_PORT".into());
        };
        let devices = DeviceList::new()?;
        let device =
            devices.iter().find(|it| it.name() == *name).ok_or("no such device")?.open()?;
        let pd = device.alloc_pd()?;
        let cq = device.create_cq_builder().setup_cqe(1).build()?;
        let qp =
            pd.create_qp_builder().setup_send_cq(cq.clone()).setup_recv_cq(cq.clone()).build()?;

        let address = (host.as_str(), port.parse()?);
        let socket = match side {
            Side::Sender => TcpStream::connect(address)?,
            Side::Receiver => {
                let listener = TcpListener::bind(address)?;
                println!("waiting for the sender");
                listener.accept()?.0
            }
        };
        let mut connection = Self { pd, qp, cq, socket };
        connection.connect_queue_pair(&device, gid_index.parse()?)?;
        Ok(connection)
    }

    /// Exchanges addresses with the other side, and makes the queue pair ready to send.
    fn connect_queue_pair(&mut self, device: &DeviceContext, gid_index: u8) -> Result<()> {
        self.tell(self.qp.qp_number().into())?;
        self.tell(device.query_port(PORT)?.lid().into())?;
        let gid = Ipv6Addr::from(device.query_gid(PORT, gid_index.into())?);
        self.socket.write_all(&gid.octets())?;

        let (number, lid) = (self.hear()?.try_into()?, self.hear()?.try_into()?);
        let mut gid = [0; 16];
        self.socket.read_exact(&mut gid)?;
        let mut route = AddressHandleAttribute::new();
        route
            .setup_port(PORT)
            .setup_dest_lid(lid)
            .setup_grh_dest_gid(&Gid::from(Ipv6Addr::from(gid)))
            .setup_grh_src_gid_index(gid_index)
            .setup_grh_hop_limit(64);

        self.qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::Init)
                .setup_pkey_index(0)
                .setup_port(PORT)
                .setup_access_flags(AccessFlags::RemoteWrite),
        )?;
        self.qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToReceive)
                .setup_address_vector(&route)
                .setup_path_mtu(Mtu::Mtu1024)
                .setup_dest_qp_num(number)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(0)
                .setup_min_rnr_timer(0),
        )?;
        self.qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToSend)
                .setup_timeout(18)
                .setup_retry_cnt(7)
                .setup_rnr_retry(0)
                .setup_sq_psn(0)
                .setup_max_read_atomic(0),
        )?;
        Ok(())
    }

    /// Sends a number to the other side over the socket.
    pub fn tell(&mut self, number: u64) -> Result<()> {
        Ok(self.socket.write_all(&number.to_be_bytes())?)
    }

    /// Waits for the other side's next number.
    pub fn hear(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.socket.read_exact(&mut bytes)?;
        Ok(u64::from_be_bytes(bytes))
    }

    /// Posts an RDMA write of `from`, and waits for its completion.
    pub fn rdma_write(&mut self, from: &[u8], lkey: u32, to: u64, rkey: u32) -> Result<()> {
        let length = from.len().try_into()?;
        let mut batch = self.qp.start_post_send();
        let request = batch.construct_wr(0, WorkRequestFlags::Signaled).setup_write(rkey, to);
        // SAFETY: the card only reads `from`, which is borrowed until the completion.
        unsafe { request.setup_sge(lkey, from.as_ptr().expose_provenance() as u64, length) };
        batch.post()?;

        let status = loop {
            match self.cq.start_poll() {
                Ok(mut completions) => break completions.next().ok_or("no completion")?.status(),
                Err(PollCompletionQueueError::CompletionQueueEmpty) => {}
                Err(error) => return Err(error.into()),
            }
        };
        match WorkCompletionStatus::from(status) {
            WorkCompletionStatus::Success => Ok(()),
            failure => Err(format!("the RDMA write failed with {failure:?}").into()),
        }
    }
}
