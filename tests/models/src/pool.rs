//! A hosted pool, against the bound on what it pins.

use pindown::{Block, Context, Device, Hints, Keys, Monitor, Settings};
use pindown_core::{Access, DeviceError, Registrar, Span};

use crate::Script;

const MAX_BYTES: usize = 16 << 20;
/// The constant of the bound, for that `max_bytes`.
const SLACK: usize = MAX_BYTES / 8;
const MOST_LIVE: usize = 4 << 20;

struct Card;

#[allow(unsafe_code, reason = "the trait has an unsafe method")]
impl Registrar for Card {
    type Key = Keys;

    fn register(&self, _: Span, _: Access) -> Result<Keys, DeviceError> {
        Ok(Keys::numbered(0))
    }

    unsafe fn deregister(&self, _: Keys, _: Span) -> Result<(), DeviceError> {
        Ok(())
    }
}

/// Allocates and frees bursts of blocks. The pool must stay within three times the most that was
/// live, plus its slack, and give nearly all of it back in the end.
pub fn check(bytes: &[u8]) {
    let (mut script, mut settings) = (Script(bytes), Settings::default());
    (settings.monitor, settings.max_bytes) = (Monitor::None, Some(MAX_BYTES));
    settings.allocator = script.one_of(&["bucket", "tlsf", "buddy"]).into();
    let context = Context::with_device(Device::custom(Card), &settings).unwrap();
    let pool = context.pool(&Hints::default()).unwrap();
    let (mut bursts, mut peak): (Vec<(Vec<Block>, usize)>, _) = (Vec::new(), 0);
    while !script.is_over() {
        let size = (64 + script.below(64)) << script.below(15);
        let count = 1 << script.below(8);
        let live: usize = bursts.iter().map(|(_, bytes)| bytes).sum();
        if script.below(3) == 0 || live + size * count > MOST_LIVE {
            let index = script.below(bursts.len().clamp(1, 256));
            bursts.drain(index..bursts.len().min(index + 1));
            continue;
        }
        let blocks: Vec<_> = (0..count).map(|_| pool.block(size).unwrap()).collect();
        // The buddy allocator's rounding is the price of choosing it.
        let rounded = if settings.allocator == "buddy" { size.next_power_of_two() } else { size };
        bursts.push((blocks, rounded * count));
        peak = peak.max(live + rounded * count);
        let pinned = context.statistics().unwrap().cache.peak_bytes;
        assert!(pinned <= 3 * peak + SLACK, "{pinned} bytes are pinned for {peak}");
    }
    drop(bursts);
    context.trim().unwrap();
    assert_eq!(context.statistics().unwrap().cache.bytes, 0);
}
