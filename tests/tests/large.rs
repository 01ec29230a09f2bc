//! Buffers, pools and heaps that are larger than one region, on many rails.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::{env, fs};

use pindown::unstable::Transfer;
use pindown::{
    Access, Backend, Context, Device, DeviceError, DeviceLimits, ErrorKind, Keys, Monitor,
    NodeExchange, Piece, Rail, Registrar, Settings, SharedPool, Span, Switch, SymmetricBackend,
    SymmetricHeap,
};
use pindown_tests::{
    Buffer, Child, arrives, isolated, isolated_with, on_real_devices, own_job, page, settings,
    under, until,
};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const TIB: usize = 1 << 40;
const READ: Access = Access::REMOTE_READ;

/// What the cards of one node have registered. They touch no memory.
#[derive(Default)]
struct Node {
    regions: Mutex<BTreeMap<u64, (usize, Span)>>,
    calls: AtomicUsize,
    /// The number of the call that fails.
    fails_at: Option<usize>,
    /// No call ends before this many have begun.
    waits_for: usize,
}

struct Card {
    node: Arc<Node>,
    rail: usize,
    largest: usize,
}

impl Registrar for Card {
    type Key = Keys;

    fn register(&self, pages: Span, _: Access) -> Result<Keys, DeviceError> {
        assert!(pages.len() <= self.largest);
        let number = self.node.calls.fetch_add(1, SeqCst) + 1;
        until(|| self.node.calls.load(SeqCst) >= self.node.waits_for);
        if self.node.fails_at == Some(number) {
            return Err(DeviceError::Other(libc::ENODEV));
        }
        self.node.regions.lock().unwrap().insert(number as u64, (self.rail, pages));
        Ok(Keys::numbered(number as u64))
    }

    unsafe fn deregister(&self, keys: Keys, pages: Span) -> Result<(), DeviceError> {
        assert_eq!(self.node.regions.lock().unwrap().remove(&keys.rkey), Some((self.rail, pages)));
        Ok(())
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(usize::MAX, self.largest)
    }
}

impl Node {
    fn card(self: &Arc<Self>, rail: usize, largest: usize) -> Rail {
        Device::custom(Card { node: Arc::clone(self), rail, largest }).into()
    }

    fn open(self, rails: usize, largest: usize) -> (Arc<Self>, Context) {
        let node = Arc::new(self);
        let cards: Vec<_> = (0..rails).map(|rail| node.card(rail, largest)).collect();
        (node, Context::with_rails(cards, &under(Monitor::Auto)).unwrap())
    }

    fn live(&self) -> usize {
        self.regions.lock().unwrap().len()
    }

    fn assert_reaches(&self, rail: usize, key: u64, start: usize, len: usize) {
        let (own_rail, span) = self.regions.lock().unwrap()[&key];
        assert!(own_rail == rail && span.covers(Span::new(start, len).unwrap()));
    }

    /// Sends a message, and checks that each piece has a key that reaches it.
    fn send(&self, context: &Context, start: usize, len: usize) -> Vec<Piece> {
        let mut transfer = Transfer::new(context.route(start as _, len, READ).unwrap());
        let mut pieces = Vec::new();
        while let Some(piece) = transfer.next_piece().unwrap() {
            self.assert_reaches(
                piece.rail,
                piece.key.unwrap().rkey,
                start + piece.offset,
                piece.len as usize,
            );
            transfer.complete(piece.offset).unwrap();
            pieces.push(piece);
        }
        assert_eq!(transfer.completed(), len);
        pieces
    }
}

/// Untouched memory that starts at a multiple of `align`.
fn untouched(len: usize, align: usize) -> usize {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: it is a new mapping.
    let start = unsafe { libc::mmap(0 as _, len + align, 3, flags, -1, 0) };
    assert_ne!(start, libc::MAP_FAILED);
    start.addr().next_multiple_of(align)
}

#[test]
fn four_tib_are_registered_on_32_rails_and_everything_inside_hits() {
    let (node, context) = Node::default().open(32, 256 * GIB);
    let start = untouched(4 * TIB, 256 * GIB);
    let registration = context.register(start as _, 4 * TIB, READ).unwrap();
    assert_eq!((registration.regions().len(), node.live()), (16 * 32, 16 * 32));
    for (index, region) in registration.regions().enumerate() {
        let span = Span::new(start + index / 32 * 256 * GIB, 256 * GIB).unwrap();
        assert_eq!((region.rail, region.span), (index % 32, span));
        node.assert_reaches(region.rail, region.keys.rkey, span.start(), span.len());
    }
    context.flush().unwrap();
    assert!(context.pin_on(31, (start + 3 * TIB) as _, GIB, READ).unwrap().lease().is_some());
    node.send(&context, start + TIB + 5, 3 * GIB);
    let over_a_cut = node.send(&context, start + TIB - 100, 300);
    assert_eq!(Vec::from_iter(over_a_cut.iter().map(|it| it.len)), [100, 200]);
    let mut pipeline = context.pipeline((start + TIB - 100) as _, 300, READ).unwrap();
    assert_eq!(pipeline.next_fragment().unwrap().unwrap().len, 100);
    drop((pipeline, registration));
    assert_eq!((node.calls.load(SeqCst), node.live()), (16 * 32, 0));
}

#[test]
fn after_a_failure_nothing_stays_registered() {
    let start = untouched(32 * MIB, 8 * MIB);
    for number in 1..=12 {
        let (node, context) = Node { fails_at: Some(number), ..Node::default() }.open(3, 8 * MIB);
        let error = context.register(start as _, 32 * MIB, READ).unwrap_err();
        assert_eq!((error.kind(), node.live()), (ErrorKind::System(libc::ENODEV), 0));
        assert_eq!(context.register(start as _, 32 * MIB, READ).unwrap().regions().len(), 12);
    }
}

#[test]
fn rails_register_at_the_same_time_and_find_the_pages_there() {
    let (_, context) = Node { waits_for: 4, ..Node::default() }.open(4, GIB);
    let (start, mut present) = (untouched(16 * MIB, GIB), vec![0; 16 * MIB / page()]);
    let _registration = context.register(start as _, 16 * MIB, Access::REMOTE_WRITE).unwrap();
    // SAFETY: there is a byte for each page.
    assert_eq!(unsafe { libc::mincore(start as _, 16 * MIB, present.as_mut_ptr()) }, 0);
    assert!(present.iter().all(|it| it & 1 == 1));
}

#[test]
fn a_registration_gets_keys_for_a_later_rail() {
    let ((node, context), start) = (Node::default().open(1, MIB), untouched(2 * MIB, MIB));
    let mut registration = context.register(start as _, 2 * MIB, READ).unwrap();
    context.add_rail(node.card(1, MIB)).unwrap();
    registration.add_new_rails().unwrap();
    assert_eq!(Vec::from_iter(registration.regions().map(|it| it.rail)), [0, 1, 0, 1]);
    drop(registration);
    assert_eq!(node.live(), 0);
}

#[test]
fn a_persistent_region_outlasts_a_registration_of_the_same_pages() {
    let ((node, context), start) = (Node::default().open(1, MIB), untouched(MIB, MIB));
    let registration = context.register(start as _, MIB, READ).unwrap();
    let key = context.pin_persistent(start as _, MIB, READ).unwrap().keys().rkey;
    registration.close().unwrap();
    node.assert_reaches(0, key, start, MIB);
}

#[test]
fn a_message_over_the_largest_region_is_cached_in_parts_until_it_is_released() {
    isolated(|| {
        let ((node, context), buffer) =
            (Node::default().open(1, MIB), Buffer::new(5 * MIB / page()));
        let keys = || {
            Vec::from_iter(
                node.send(&context, buffer.at(0).addr(), 5 * MIB).iter().map(|it| it.key),
            )
        };
        let old = keys();
        assert!(old.len() >= 5 && keys() == old);
        buffer.replace();
        assert!(keys().iter().all(|key| !old.contains(key)));
    });
}

#[test]
fn a_pools_block_may_have_four_tib() {
    isolated(|| {
        let (node, context) = Node::default().open(2, 64 * GIB);
        let block =
            context.allocate(4 * TIB, &"access=remote_read".parse().unwrap()).unwrap().as_ptr();
        let (calls, last) = (node.calls.load(SeqCst), block.wrapping_add(4 * TIB - 1));
        node.assert_reaches(1, context.find(last).unwrap().keys[1].rkey, last.addr(), 1);
        node.send(&context, block.addr() + TIB, 65 * GIB);
        assert_eq!(node.calls.load(SeqCst), calls);
        // SAFETY: it is not used again.
        unsafe { context.free(block) }.unwrap();
        context.trim().unwrap();
        assert_eq!(node.live(), 0);
    });
}

/// Settings for a segment that gets its pages only as they are used.
fn sparse(bytes: usize) -> Settings {
    let mut settings = own_job(bytes);
    (settings.first_touch, settings.shm_backend) = (Switch::On, pindown::ShmBackend::Sysv);
    settings
}

#[test]
fn a_shared_pool_may_have_over_four_tib() {
    isolated(|| {
        let (node, context) = Node::default().open(2, 512 * GIB);
        let pool = SharedPool::open("pool", &sparse(5 * TIB)).unwrap();
        pool.register(&context, READ).unwrap();
        let (calls, block) = (node.calls.load(SeqCst), pool.allocate(4 * TIB).unwrap());
        let last = pool.address(block + 4 * TIB as u64 - 1, 1).unwrap();
        // SAFETY: it is in the test's own block.
        unsafe { last.write(1) };
        node.send(&context, last.addr().get() - GIB, GIB);
        assert_eq!((node.calls.load(SeqCst), pool.free(block)), (calls, Ok(())));
        drop(pool);
        assert_eq!(node.live(), 0);
    });
}

#[test]
fn a_symmetric_heap_may_have_over_four_tib() {
    isolated(|| {
        let mut settings = sparse(0);
        (settings.symmetric_size, settings.symmetric_backend) = (5 * TIB, SymmetricBackend::Sysv);
        let pe = |rank| {
            let exchange = NodeExchange::open(rank, 2, &settings).unwrap();
            let mut heap = SymmetricHeap::open(exchange, &settings).unwrap();
            let (node, context) = Node::default().open(2, 512 * GIB);
            heap.register(&context).unwrap();
            let block = heap.allocate(4 * TIB).unwrap().as_ptr();
            for address in [block, block.wrapping_add(4 * TIB - 1)] {
                let remote = heap.translate_remote(address, 1, rank).unwrap();
                node.assert_reaches(1, remote.rkeys[1], address.addr(), remote.reach);
                assert_eq!(heap.translate_remote(address, 1, 1 - rank).unwrap().rkeys.len(), 2);
            }
            assert!(heap.translate_remote(block, TIB, 1 - rank).is_err());
            heap.free(block).unwrap();
        };
        assert!([0, 1].map(|rank| Child::fork(|| pe(rank))).into_iter().all(Child::succeeds));
    });
}

/// Adds a card to a made-up sysfs, at `path` under its devices.
fn plug_in(root: &Path, name: &str, path: &str, node: u32) {
    let (device, class) =
        (root.join("devices").join(path), root.join("class/infiniband").join(name));
    [&device, &class].into_iter().for_each(|it| fs::create_dir_all(it).unwrap());
    fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
    symlink(device, class.join("device")).unwrap();
}

#[test]
fn routes_prefer_the_cards_of_the_buffers_socket() {
    let root = env::temp_dir().join(format!("pindown-sysfs-{}", std::process::id()));
    isolated_with(&[("SYSFS_PATH", root.to_str().unwrap())], || {
        let (root, buffer) = (env::var("SYSFS_PATH").unwrap(), Buffer::new(4 * MIB / page()));
        let (node, near) =
            (Arc::new(Node::default()), pindown_hal::node_of(buffer.at(0).addr()).unwrap());
        let cards = (0..4).map(|rail| {
            let (name, socket) = (format!("mlx5_{rail}"), near + 1 - rail % 2);
            plug_in(
                root.as_ref(),
                &name,
                &format!("pci0000:{socket}0/0000:{socket}0:0{rail}.0"),
                socket,
            );
            let mut card = node.card(rail as usize, GIB);
            card.card = Some(name);
            card
        });
        let context = Context::with_rails(cards, &under(Monitor::Auto)).unwrap();
        let rails = || {
            let mut rails = Vec::from_iter(
                node.send(&context, buffer.at(0).addr(), 4 * MIB).iter().map(|it| it.rail),
            );
            rails.sort_unstable();
            rails
        };
        assert_eq!([rails(), rails()], [[1, 3]; 2]);
        let _registration = context.register(buffer.at(0), 4 * MIB, READ).unwrap();
        assert_eq!([rails(), rails()], [[1, 3]; 2]);
    });
    fs::remove_dir_all(root).unwrap();
}

fn a_registered_buffer_receives_data(backend: Backend) {
    let (context, buffer) =
        (Context::open(&settings(backend, Monitor::Auto)).unwrap(), Buffer::new(64));
    let registration = context.register(buffer.at(0), 64 * page(), Access::REMOTE_WRITE).unwrap();
    let keys = registration.regions().next().unwrap().keys;
    // SAFETY: the pages are the test's own.
    assert!(unsafe { arrives(&context, buffer.at(63), keys) }.unwrap());
    assert_eq!(buffer.pin(&context).unwrap().keys(), keys);
}

on_real_devices!(a_registered_buffer_receives_data);
