//! The part of a region that is read without the lock.
#![allow(unsafe_code, reason = "the key is guarded by leases, not by a lock")]

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;

use bytemuck::Zeroable;

use super::classify::Check;
use crate::sync::{AcqRel, Acquire, AtomicUsize, Relaxed, Release};
use crate::{Access, Span};

// Each low bit of the state conflicts with some requests, so that a hit is one `test`.

/// Bits 0 to 3: the rights that the region lacks, placed as in `Access`.
const RIGHTS: usize = 0b1111;
/// The region has relaxed ordering, which conflicts with strict requests.
const RELAXED: usize = Access::RELAXED_ORDERING.bits() as usize;
/// Bits 5 to 7: the remote rights that it has, which conflict with requests without them.
const SURPLUS_SHIFT: u32 = 4;
const REMOTE: usize = Access::all().remote().bits() as usize;
/// The region has a remote right, which conflicts with requests that ask for none.
pub(super) const EXPOSED: usize = 1 << 8;
/// The region takes no lease without the lock.
pub(super) const CLOSED: usize = 1 << 9;
/// The clock bit, inverted. The hit that clears it does so atomically, so a region that was never
/// hit is in nobody's slot, and can go without a barrier.
pub(super) const UNTOUCHED: usize = 1 << 10;
/// A hit must let the monitor catch up first.
pub(super) const LAGGING: usize = 1 << 11;
/// The host has no barrier, so taking and releasing a slot each need a fence.
pub(super) const FENCED: usize = 1 << 12;
/// Whoever releases a lease must see whether it was the last, and if so deregister.
pub(super) const RETIRED: usize = 1 << 13;
/// Whoever releases the last counted lease must put it back on the clock.
pub(super) const PARKED: usize = 1 << 14;
/// A hit must pass the region's [`Check`] first.
pub(super) const CHECKED: usize = 1 << 15;
/// A hit has to ask a question. A region has at most one of the two.
pub(super) const ASKS: usize = LAGGING | CHECKED;
/// The remaining bits count the leases that hold no slot.
pub(super) const ONE_LEASE: usize = 1 << 16;

/// The flags that rule a region out for a request.
#[inline(always)]
pub(super) const fn conflicts_with(request: Access) -> usize {
    const TABLE: [u16; 32] = {
        let (mut table, mut bits) = ([0; 32], 0);
        while bits < table.len() {
            let asked = Access::from_bits_retain(bits as u32).with_implied().bits() as usize;
            let surplus = match asked & REMOTE {
                0 => EXPOSED,
                remote => (REMOTE & !remote) << SURPLUS_SHIFT,
            };
            table[bits] = (asked & RIGHTS | !asked & RELAXED | surplus) as u16;
            bits += 1;
        }
        table
    };
    TABLE[request.bits() as usize % TABLE.len()] as usize
}

/// The flags that describe the rights of a region with `access`.
pub(super) const fn rights_flags(access: Access, widen_rights: bool) -> usize {
    let has = access.bits() as usize;
    let surplus = match has & REMOTE {
        remote if remote != 0 && !widen_rights => remote << SURPLUS_SHIFT | EXPOSED,
        _ => 0,
    };
    !has & RIGHTS | has & RELAXED | surplus
}

/// The bounds and the key change only while the region is closed and nobody holds a lease.
#[derive(Zeroable)]
#[repr(C, align(64))]
#[zeroable(bound = "")]
pub(super) struct Region<K> {
    state: AtomicUsize,
    /// Relaxed, like `len`: they are trusted only after a lease has acquired the state.
    start: AtomicUsize,
    len: AtomicUsize,
    key: UnsafeCell<MaybeUninit<K>>,
    /// Set if the state has `CHECKED`, and guarded as the key is.
    check: UnsafeCell<MaybeUninit<Check>>,
}

// SAFETY: the key is written only when no other thread may read it: see `publish`.
unsafe impl<K: Send + Sync> Sync for Region<K> {}

impl<K: Copy> Region<K> {
    #[inline]
    pub(super) fn state(&self) -> usize {
        // Acquire: pairs with `publish` for the bounds and the key, and with `uncount` for the
        // work of those who held a lease.
        self.state.load(Acquire)
    }

    /// Whether it has none of the flags in `conflicts`, and covers the buffer.
    #[inline(always)]
    pub(super) fn serves(&self, address: usize, len: usize, conflicts: usize) -> bool {
        self.state() & conflicts == 0 && self.covers(address, len)
    }

    /// Its state has to be read first.
    #[inline(always)]
    pub(super) fn covers(&self, address: usize, len: usize) -> bool {
        let offset = address.wrapping_sub(self.start.load(Relaxed));
        // A length of 0 wraps to one that never fits.
        self.len.load(Relaxed).checked_sub(offset).is_some_and(|room| len.wrapping_sub(1) < room)
    }

    #[inline]
    pub(super) fn pages(&self) -> Span {
        let start = self.start.load(Relaxed);
        Span::stored(start, start + self.len.load(Relaxed))
    }

    pub(super) fn access(&self) -> Access {
        let state = self.state();
        Access::from_bits_retain((!state & RIGHTS | state & RELAXED) as u32)
    }

    /// # Safety
    /// The region is registered and stays so during the call.
    #[inline]
    pub(super) unsafe fn key(&self) -> K {
        // SAFETY: `publish` wrote the key, and nothing writes it while the region is registered.
        unsafe { (*self.key.get()).assume_init() }
    }

    /// # Safety
    /// As for `key`, and the state has `CHECKED`.
    #[inline]
    pub(super) unsafe fn check(&self) -> Check {
        // SAFETY: it was written before the region was published with that flag.
        unsafe { (*self.check.get()).assume_init() }
    }

    /// Makes the region the closed record of a registration to come, with these `rights_flags`.
    pub(super) fn reserve(&self, pages: Span, rights: usize) {
        // Relaxed: as in `vacate`.
        self.state.store(CLOSED | UNTOUCHED | rights, Relaxed);
        self.start.store(pages.start(), Relaxed);
        self.len.store(pages.len(), Relaxed);
    }

    pub(super) fn vacate(&self) {
        // Relaxed: a closed region lets nobody read anything.
        self.state.store(CLOSED | UNTOUCHED, Relaxed);
    }

    /// Stores the key and the check, and counts the first lease.
    ///
    /// # Safety
    /// The caller reserved the region, and has not published it since.
    pub(super) unsafe fn publish(&self, key: K, check: Option<Check>, state: usize) {
        // SAFETY: a reserved region is closed and has no lease, so nobody else uses either.
        unsafe { ((*self.key.get()).write(key), check.map(|it| (*self.check.get()).write(it))) };
        // Release: pairs with `state`.
        self.state.store(state | UNTOUCHED | ONE_LEASE, Release);
    }

    /// Sets `flags` and returns the state before.
    #[inline]
    pub(super) fn raise(&self, flags: usize) -> usize {
        // AcqRel: sees the slot of the hit that cleared `UNTOUCHED`, and releases of leases.
        self.state.fetch_or(flags, AcqRel)
    }

    pub(super) fn lower(&self, flags: usize) {
        // Relaxed: a read-modify-write carries on the release of `publish`.
        self.state.fetch_and(!flags, Relaxed);
    }

    /// Sets the clock bit and adds `leases`, unless the region has one of the flags in `conflicts`.
    #[inline]
    pub(super) fn touch(&self, conflicts: usize, leases: usize) -> bool {
        let admit = |state: usize| match state & conflicts {
            0 => (state & !UNTOUCHED).checked_add(leases),
            _ => None,
        };
        // AcqRel: acquires the key, and releases the caller's slot to `raise`.
        self.state.fetch_update(AcqRel, Relaxed, admit).is_ok()
    }

    /// Counts one more lease beside one that the caller holds.
    #[inline]
    pub(super) fn count(&self) -> bool {
        // Relaxed: the release of the caller's own lease publishes it.
        self.state.fetch_update(Relaxed, Relaxed, |state| state.checked_add(ONE_LEASE)).is_ok()
    }

    /// Releases a counted lease, and returns the state after.
    #[inline]
    pub(super) fn uncount(&self) -> usize {
        // Release: the holder's use of the key comes before the deregistration.
        self.state.fetch_sub(ONE_LEASE, Release) - ONE_LEASE
    }

    /// Does `uncount`, unless no lease is counted.
    #[inline]
    pub(super) fn try_uncount(&self) -> Option<usize> {
        // Release: as in `uncount`.
        let before =
            self.state.fetch_update(Release, Relaxed, |state| state.checked_sub(ONE_LEASE));
        before.ok().map(|state| state - ONE_LEASE)
    }
}
