//! Which rails are nearest to a buffer, on a host where that differs.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pindown_core::cache::DeviceMemory;
use pindown_hal::{Place, locked, node_of};

/// Memory has one place for at least this many bytes, or is taken to.
const STRETCH: usize = 2 << 20;
const HINTS: usize = 1 << 14;

#[derive(Debug)]
pub(super) struct Nearness {
    /// For each rail. One whose place is not known is near to everything.
    places: Vec<Option<Place>>,
    /// The nearest rails of each GPU so far.
    of_gpus: Mutex<BTreeMap<[u32; 3], u32>>,
    /// The number of a stretch, and below it the rails that were nearest. Relaxed: it is only a preference.
    hints: Box<[AtomicU64]>,
}

impl Nearness {
    /// `None` if every rail is as near as any other.
    pub(super) fn new(names: &[Option<String>]) -> Option<Self> {
        (names.len() > 1).then_some(())?;
        let places: Vec<_> = names.iter().map(|name| Place::of_card(name.as_ref()?)).collect();
        let mut known = places.iter().flatten();
        let differ = known.next().is_some_and(|first| known.any(|it| it != first));
        let hints = differ.then(|| (0..HINTS).map(|_| AtomicU64::new(u64::MAX)).collect())?;
        Some(Self { places, of_gpus: Mutex::default(), hints })
    }

    /// A bit for each rail that was nearest to `address` when that was last found out.
    #[inline]
    pub(super) fn recall(&self, address: usize) -> Option<u32> {
        let hint = self.hints[address / STRETCH % HINTS].load(Relaxed);
        ((hint >> 32) as u32 == (address / STRETCH) as u32).then_some(hint as u32)
    }

    /// A bit for each rail that is nearest to `address`.
    pub(super) fn find(&self, address: usize, memory: &dyn DeviceMemory) -> u32 {
        let near = match memory.is_active().then(|| memory.bus_id(address)).flatten() {
            Some(id) => {
                *locked(&self.of_gpus).entry(id).or_insert_with(|| self.nearest(Place::on_bus(id)))
            }
            None => self.nearest(node_of(address).map(Place::of_node)),
        };
        let hint = ((address / STRETCH) as u64) << 32 | u64::from(near);
        self.hints[address / STRETCH % HINTS].store(hint, Relaxed);
        near
    }

    fn nearest(&self, memory: Option<Place>) -> u32 {
        let nearness = self.places.iter().map(|it| Some(it.as_ref()?.nearness(memory.as_ref()?)));
        let best = nearness.clone().flatten().max();
        nearness.enumerate().map(|(rail, it)| u32::from(it.is_none() || it == best) << rail).sum()
    }
}
