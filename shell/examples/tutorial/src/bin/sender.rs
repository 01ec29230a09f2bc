//! Writes messages into the receiver's buffers.

use pindown::{Access, Context, Device, Settings, Verbs};
use pindown_tutorial::{BUFFERS, Connection, LENGTH, MESSAGES, Result, Side, pattern};

fn send(peer: &mut Connection, cache: &Context, buffer: &[u8]) -> Result<()> {
    let (address, rkey) = (peer.hear()?, peer.hear()?);

    // The card only reads this buffer, which needs no access flag.
    let lease = cache.pin(buffer.as_ptr(), buffer.len(), Access::empty())?;
    peer.rdma_write(buffer, lease.keys().lkey.try_into()?, address, rkey.try_into()?)?;
    drop(lease); // Only after the completion.
    peer.tell(LENGTH as u64)
}

fn main() -> Result<()> {
    let mut peer = Connection::open(Side::Sender)?;
    let settings = Settings::load()?;
    // SAFETY: `peer` keeps the protection domain, and is dropped after the cache. No region of
    // this program has a remote right.
    let verbs = unsafe { Verbs::adopt(peer.pd.pd().as_ptr().cast(), settings.fork_support)? };
    let cache = Context::with_device(Device::Verbs(verbs), &settings)?;

    for round in 0..BUFFERS {
        let mut buffer = Vec::with_capacity(LENGTH);
        for message in 1..=MESSAGES {
            buffer.clear();
            buffer.extend(pattern(round * MESSAGES + message));
            send(&mut peer, &cache, &buffer)?;
        }
    }
    Ok(cache.close()?)
}
