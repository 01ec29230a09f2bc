//! The cache over a simulated GPU, whose allocations are freed unseen and whose addresses are reused.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pindown_core::cache::{Config, DeviceMemory, Environment, Error, Location, Reader};
use pindown_core::journal::{Entry, Event, Journal};
use pindown_core::sim::{FaultRates, Faulty};
use pindown_core::{Access, DeviceError, DeviceLimits, DmaBuf, PageSize, Registrar, Span};

use crate::Script;
use crate::rig::{self, OneThread};

const PAGE: usize = 4096;
/// Allocations are made of these, so that several share a page.
const UNIT: usize = PAGE / 4;
const GPU: usize = 1 << 24;
const HOST: usize = 1 << 20;
const MAX_BYTES: usize = 4 * PAGE;
const ON_DEMAND: Access = Access::REMOTE_READ;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Unidentified,
    Managed,
}

#[derive(Clone, Copy)]
struct Allocation {
    span: Span,
    id: u64,
    kind: Kind,
}

#[derive(Default)]
struct State {
    allocations: Vec<Allocation>,
    /// It numbers allocations and keys, and so tells which came first.
    clock: u64,
    regions: BTreeMap<u64, Span>,
    open_dmabuf: Option<Span>,
}

/// Both the GPU's driver and the card.
struct Node {
    state: Mutex<State>,
    exports: bool,
    has_peer_memory: bool,
    max_region_bytes: usize,
}

impl Node {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn at(&self, address: usize) -> Option<Allocation> {
        let holds = |it: &&Allocation| (it.span.start()..it.span.end()).contains(&address);
        self.state().allocations.iter().find(holds).copied()
    }

    fn add(&self, pages: Span) -> u64 {
        let mut state = self.state();
        state.clock += 1;
        let key = state.clock;
        state.regions.insert(key, pages);
        key
    }
}

impl DeviceMemory for Node {
    fn locate(&self, address: usize) -> Location {
        match self.at(address) {
            None => Location::Host,
            Some(Allocation { kind: Kind::Managed, .. }) => {
                Location::Refused { reason: "it is managed", remedy: "copy it" }
            }
            Some(Allocation { span, id, kind }) => {
                Location::Allocation { span, id: (kind == Kind::Plain).then_some(id) }
            }
        }
    }

    fn export(
        &self,
        pages: Span,
        inside: usize,
        register: &mut dyn FnMut(DmaBuf) -> Result<(), DeviceError>,
    ) {
        assert!(self.at(inside).is_some() && (pages.start()..pages.end()).contains(&inside));
        if self.exports {
            self.state().open_dmabuf = Some(pages);
            let _ = register(DmaBuf::new(3, 0));
            self.state().open_dmabuf = None;
        }
    }
}

#[allow(unsafe_code, reason = "the trait has an unsafe method")]
impl Registrar for Node {
    type Key = u64;

    fn register(&self, pages: Span, _: Access) -> Result<u64, DeviceError> {
        if pages.start() < GPU { Ok(self.add(pages)) } else { Err(DeviceError::BadAddress) }
    }

    unsafe fn deregister(&self, key: u64, pages: Span) -> Result<(), DeviceError> {
        assert_eq!(self.state().regions.remove(&key), Some(pages));
        Ok(())
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(usize::MAX, self.max_region_bytes)
    }

    fn register_device_memory(
        &self,
        pages: Span,
        _: Access,
        dmabuf: Option<DmaBuf>,
    ) -> Result<u64, DeviceError> {
        assert!(dmabuf.is_none() || self.state().open_dmabuf == Some(pages));
        (dmabuf.is_some() || self.has_peer_memory)
            .then(|| self.add(pages))
            .ok_or(DeviceError::BadAddress)
    }

    fn is_on_demand(&self, access: Access) -> bool {
        access == ON_DEMAND
    }
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let mut script = Script(bytes);
    let (exports, has_peer_memory) = (script.below(4) != 0, script.flag());
    let max_region_bytes = script.one_of(&[usize::MAX, usize::MAX, 8 * PAGE]);
    let node = Node { state: Mutex::default(), exports, has_peer_memory, max_region_bytes };
    // With room for every region and no faults, the model knows what has to hit.
    let (is_exact, mut rates) = (script.flag(), FaultRates::default());
    if !is_exact {
        [rates.out_of_resources, rates.register, rates.deregister] = [10; 3];
    }
    let mut config = Config::new(PageSize::KIB_4, if is_exact { 1000 } else { 4 }, MAX_BYTES);
    config.index_pages = script.one_of(&[1, 64]);
    let (ring, mut environment) = (Journal::<[Entry; 4]>::new(), Environment::BARE);
    environment.journal = &ring;
    environment.device_memory = Some(&node);
    if script.flag() {
        environment.host = &OneThread;
    }
    let (registrar, mut storage) = (Faulty::new(&node, script.byte().into(), rates), Vec::new());
    let cache = rig::cache(&registrar, config, environment, &mut storage);
    // The allocation that each key of the GPU was made for, and those that have a cached region.
    let (mut owners, mut cached) = (BTreeMap::new(), Vec::new());
    let (mut leases, mut on_demand_key) = (Vec::new(), None);

    for _ in 0..400 {
        if script.is_over() {
            break;
        }
        let address = GPU + script.below(96) * UNIT;
        let (reader, found) = (script.one_of(&[rig::reader(0), Reader::SHARED]), node.at(address));
        match (script.below(16), found) {
            (0..3, _) => {
                let span = Span::new(address, script.one_of(&[1, 3, 9, 40]) * UNIT).unwrap();
                let kind = script.one_of(&[
                    Kind::Plain,
                    Kind::Plain,
                    Kind::Plain,
                    Kind::Unidentified,
                    Kind::Managed,
                ]);
                let state = &mut *node.state();
                state.clock += 1;
                state.allocations.retain(|it| !it.span.overlaps(span));
                state.allocations.push(Allocation { span, id: state.clock, kind });
            }
            (3, Some(freed)) => node.state().allocations.retain(|it| it.id != freed.id),
            (4, _) => leases.clear(),
            (5, _) if is_exact => {
                leases.clear();
                cache.collect().unwrap();
                let state = node.state();
                let is_live = |key| {
                    owners.get(key).is_none_or(|id| state.allocations.iter().any(|it| it.id == *id))
                };
                assert!(state.regions.keys().all(is_live), "freed memory stays registered");
            }
            (6, _) => {
                drop(cache.pin(reader, HOST + script.below(16) * PAGE, PAGE, Access::empty()))
            }
            (7, _) => {
                // It is more than the budget, and a release ends its key.
                let (span, is_released) = (Span::new(HOST, 8 * PAGE).unwrap(), script.flag());
                if is_released {
                    environment.journal.record(Event::Released(span));
                }
                let key = cache.pin(reader, HOST, span.len(), ON_DEMAND).map(|lease| lease.key());
                if is_exact && let Some(old) = on_demand_key.replace(key.unwrap()) {
                    assert_eq!(key != Ok(old), is_released);
                }
            }
            (way, Some(allocation)) => {
                let buffer = Span::new(address, 1 + script.one_of(&[0, 1, 5, 20]) * UNIT).unwrap();
                let (is_inside, access) = (allocation.span.covers(buffer), Access::REMOTE_WRITE);
                let result = match way {
                    8 => cache.lookup(reader, address, buffer.len(), access),
                    9 => cache.pin_uncached(address, buffer.len(), access).map(Some),
                    10 => cache.pin_persistent(address, buffer.len(), access).map(Some),
                    _ => cache.pin(reader, address, buffer.len(), access).map(Some),
                };
                let must_hit = is_exact
                    && is_inside
                    && !matches!(way, 9 | 10)
                    && cached.contains(&allocation.id);
                let lease = match result {
                    Ok(Some(lease)) => lease,
                    Err(Error::DeviceMemory { .. }) if is_exact => {
                        assert!(
                            allocation.kind == Kind::Managed
                                || !is_inside
                                || !(exports || has_peer_memory)
                        );
                        continue;
                    }
                    other => {
                        assert!(
                            !must_hit && (!is_exact || way == 8 || buffer.len() > 4 * PAGE),
                            "{other:?}"
                        );
                        continue;
                    }
                };
                let (key, is_identified) =
                    (lease.key(), allocation.kind == Kind::Plain && is_inside);
                assert!(allocation.kind != Kind::Managed && lease.region().covers(buffer));
                assert!(!must_hit || owners.contains_key(&key), "a cached allocation was missed");
                assert_eq!(
                    *owners.entry(key).or_insert(allocation.id),
                    allocation.id,
                    "a stale key"
                );
                let whole = allocation.span.to_pages(PageSize::KIB_4).unwrap();
                if way > 10 && is_identified && lease.region() == whole {
                    cached.push(allocation.id);
                } else if way == 10 && !is_identified {
                    // The caller has vouched for it, and so has to end it before it is freed.
                    cache.invalidate(buffer);
                    cached.clear();
                }
                leases.extend(script.flag().then_some(lease));
            }
            _ => {}
        }
        let state = node.state();
        assert!(leases.iter().all(|lease| state.regions.contains_key(&lease.key())));
    }
    drop(leases);
    registrar.set_rates(FaultRates::default());
    cache.flush().unwrap();
    assert!(node.state().regions.is_empty());
    // Nothing is left charged.
    assert!(cache.pin(Reader::SHARED, HOST, MAX_BYTES, Access::empty()).is_ok());
}
