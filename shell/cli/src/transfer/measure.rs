//! One row: messages of one size, pinned in one way.
#![allow(unsafe_code, reason = "shares buffers with the device")]

use std::slice;
use std::time::{Duration, Instant};

use pindown::{Access, Block, Context, Hints};
use pindown_hal::Pages;

use super::report::{Mode, Row};
use super::send::Sender;
use crate::device::patiently;

const FEWEST_TRANSFERS: u64 = 2;

enum Memory {
    Foreign(Pages),
    Registered(Block),
}

impl Memory {
    fn new(context: &Context, mode: Mode, size: usize) -> anyhow::Result<Self> {
        if mode != Mode::Pool {
            return Ok(Self::Foreign(Pages::new(size)?));
        }
        let mut hints = Hints::default();
        hints.access = Some(Access::REMOTE_WRITE);
        let pool = context.pool(&hints)?;
        Ok(Self::Registered(patiently(|| pool.block(size))?))
    }

    fn start(&self) -> *mut u8 {
        match self {
            Self::Foreign(pages) => pages.start().as_ptr(),
            Self::Registered(block) => block.address(),
        }
    }
}

/// Measures one row. Only pinning, copying and releasing are timed. Filling and checking are not.
pub(super) fn row(
    sender: &mut Sender<'_>,
    mode: Mode,
    size: usize,
    duration: Duration,
) -> anyhow::Result<Row> {
    let context = sender.context;
    let misses = || {
        context.statistics().map(|it| it.rails.iter().map(|rail| rail.misses.total()).sum::<u64>())
    };
    let misses_before = misses()?;
    let memory = [Memory::new(context, mode, size)?, Memory::new(context, mode, size)?];
    let [source, target] = memory.each_ref().map(Memory::start);
    sender.bytes_by_rail.fill(0);

    let (mut transfers, mut verified, mut busy) = (0, true, Duration::ZERO);
    let deadline = Instant::now() + duration;
    while transfers < FEWEST_TRANSFERS || Instant::now() < deadline {
        transfers += 1;
        // SAFETY: the buffers are ours, and the device uses them only during `send`.
        fill(unsafe { slice::from_raw_parts_mut(source, size) }, transfers);
        let start = Instant::now();
        // SAFETY: as above.
        unsafe { sender.send(mode, [source, target], size)? };
        busy += start.elapsed();
        // SAFETY: as above.
        verified &=
            unsafe { slice::from_raw_parts(source, size) == slice::from_raw_parts(target, size) };
    }
    let registrations = misses()? - misses_before;
    drop(memory);
    context.flush()?;
    context.trim()?;

    let bytes_per_second = size as f64 * transfers as f64 / busy.as_secs_f64();
    Ok(Row {
        mode,
        size,
        bytes_per_second,
        transfers,
        registrations,
        bytes_by_rail: sender.bytes_by_rail.clone(),
        verified,
    })
}

/// Every byte differs from the last message's, so a write that goes astray cannot pass.
fn fill(bytes: &mut [u8], message: u64) {
    let mask = u64::from_ne_bytes([message as u8; 8]);
    let word = |index: usize| {
        ((index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) & !0x0101_0101_0101_0101 ^ mask)
            .to_le_bytes()
    };
    let (words, tail) = bytes.as_chunks_mut::<8>();
    tail.copy_from_slice(&word(words.len())[..tail.len()]);
    for (index, place) in words.iter_mut().enumerate() {
        *place = word(index);
    }
}
