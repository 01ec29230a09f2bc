//! Each PE writes into its neighbour's symmetric heap and global variable, and checks what arrived in its own.
//!
//! ```sh
//! cargo build -p pindown --example neighbours --features pmix,verbs
//! mpirun -n 4 target/debug/examples/neighbours
//! ```
//!
//! With `PINDOWN_ATTACH_PEERS=off`, or across nodes, the data moves by RDMA write. Arguments name
//! the RDMA devices that the PEs take in turn. With `ROUNDS=N`, they then pass that many barriers.

use std::error::Error;
use std::slice;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use pindown::{Context, Device, Exchange, Keys, Pmix, Settings, SymmetricHeap, Target};
use pindown_hal::{Endpoint, QueuePair};

const LEN: usize = 100_000;
/// Each PE has it at another address.
static FLAG: AtomicU8 = AtomicU8::new(0);

/// What a runtime does with queue pairs of its own.
fn write_by_rdma(
    heap: &mut SymmetricHeap,
    settings: &Settings,
    [outbox, inbox]: [*mut u8; 2],
) -> Result<(), Box<dyn Error>> {
    let own = heap.context().is_none().then(|| Context::open(settings)).transpose()?;
    if let Some(context) = &own {
        heap.register(context)?;
    }
    let Some(Device::Verbs(verbs)) = own.as_ref().or(heap.context()).map(Context::device) else {
        return Err("this host has no RDMA device".into());
    };
    let (mut to_next, mut from_previous) = (QueuePair::new(verbs)?, QueuePair::new(verbs)?);
    let (next, previous) =
        ((heap.rank() + 1) % heap.size(), (heap.rank() + heap.size() - 1) % heap.size());
    let mut addresses = vec![[[0; 24]; 2]; heap.size()];
    let mine = [to_next.address(), from_previous.address()];
    Pmix::open(settings.timeout)?
        .all_gather(mine.as_flattened(), addresses.as_flattened_mut().as_flattened_mut())?;
    // SAFETY: the peers write nothing but the inbox, as below.
    unsafe {
        to_next.connect(addresses[next][1])?;
        from_previous.connect(addresses[previous][0])?;
    }
    heap.barrier()?;

    let from = Endpoint { address: outbox, keys: heap.keys()[0] };
    for (target, len) in [(inbox, LEN), (FLAG.as_ptr(), 1)] {
        let remote = heap.translate_remote(target, len, next)?;
        let to =
            Endpoint { address: remote.address as *mut u8, keys: Keys::numbered(remote.rkeys[0]) };
        // SAFETY: only this PE writes its neighbour's, which are not read before the barrier.
        unsafe { to_next.write(from, to, len as u32)? };
    }
    heap.barrier()?;
    assert_eq!(FLAG.load(SeqCst), (previous + 1) as u8);
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut settings = Settings::load()?;
    let exchange = Pmix::open(settings.timeout)?;
    let (rank, size) = (exchange.rank(), exchange.size());
    if let Some(device) = std::env::args().skip(1).collect::<Vec<_>>().into_iter().cycle().nth(rank)
    {
        (settings.hca_name, settings.device) = (Some(device.clone()), Some(device));
    }
    let mut heap = SymmetricHeap::open(exchange, &settings)?;
    let [outbox, inbox] = [heap.allocate(LEN)?.as_ptr(), heap.allocate(LEN)?.as_ptr()];
    let message_of =
        |rank: usize| (0..LEN).map(|index| (index % 251 + rank + 1) as u8).collect::<Vec<_>>();
    // SAFETY: no other PE uses the outbox.
    unsafe { outbox.copy_from(message_of(rank).as_ptr(), LEN) };

    let is_all_local =
        (0..size).all(|pe| matches!(heap.translate(inbox, LEN, pe), Ok(Target::Local(_))));
    if is_all_local {
        // SAFETY: only this PE writes its neighbour's inbox, which is not read before the barrier.
        unsafe { heap.put(inbox, outbox, LEN, (rank + 1) % size)? };
        heap.barrier()?;
    } else {
        write_by_rdma(&mut heap, &settings, [outbox, inbox])?;
    }
    // SAFETY: the write is over.
    assert!(unsafe { slice::from_raw_parts(inbox, LEN) } == message_of((rank + size - 1) % size));
    let way = if is_all_local { "put" } else { "RDMA write" };
    println!(
        "PE {rank} of {size}: {} heap at {}, {LEN} bytes arrived by {way}",
        heap.backend(),
        heap.span()
    );
    let rounds = std::env::var("ROUNDS").map_or(Ok(0), |it| it.parse::<u64>())?;
    (0..rounds)
        .try_for_each(|_| heap.barrier())
        .map_err(|error| format!("PE {rank} stops: {error}").into())
}
