//! Offers buffers to the sender, and checks every byte that it writes into them.

use pindown::{Access, Context, Device, Settings, Verbs};
use pindown_tutorial::{BUFFERS, Connection, LENGTH, MESSAGES, Result, Side, pattern};

fn receive(peer: &mut Connection, cache: &Context, buffer: &mut [u8], number: usize) -> Result<()> {
    // Where `reg_mr` would be. The rkey works until the lease is dropped.
    let lease = cache.pin(buffer.as_mut_ptr(), buffer.len(), Access::REMOTE_WRITE)?;
    println!("message {number}: buffer {:p}, rkey {:#x}", lease.address(), lease.keys().rkey);
    peer.tell(lease.address().addr() as u64)?;
    peer.tell(lease.keys().rkey)?;
    peer.hear()?; // The sender's write has completed.
    drop(lease); // The memory region stays in the cache.

    if !buffer.iter().copied().eq(pattern(number)) {
        return Err(format!("message {number} did not arrive").into());
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut peer = Connection::open(Side::Receiver)?;
    let settings = Settings::load()?;
    // SAFETY: `peer` keeps the protection domain, and is dropped after the cache. The sender writes
    // a buffer only while `receive` waits for it.
    let verbs = unsafe { Verbs::adopt(peer.pd.pd().as_ptr().cast(), settings.fork_support)? };
    let cache = Context::with_device(Device::Verbs(verbs), &settings)?;

    for round in 0..BUFFERS {
        let mut buffer = vec![0; LENGTH];
        for message in 1..=MESSAGES {
            receive(&mut peer, &cache, &mut buffer, round * MESSAGES + message)?;
        }
        drop(buffer); // pindown notices this by itself.
    }

    let seen = cache.statistics()?.cache;
    println!("every byte arrived: {} hits, {} misses", seen.hits, seen.misses.total());
    Ok(cache.close()?)
}
