//! Taking over a stored segment of version 1.
//!
//! Processes that write version 1 need not keep the rule of `full.rs`, so they cannot share a pool
//! with those that rely on it. They refuse version 2, and here their live pools are refused.
//!
//! Such a segment has no room for owners, so its blocks are all the pool's.

use super::layout::{FIRST_VERSION, Header, VERSION};
use super::{Attachment, Error, lock};
use crate::sync::{Acquire, Relaxed, Release};

/// Raises the segment's version, unless a process of an earlier release is using it.
pub(super) fn upgrade(header: &Header, attachment: &impl Attachment) -> Result<(), Error> {
    // Acquire: pairs with the store below.
    let is_old = || header.version.load(Acquire) == FIRST_VERSION;
    let is_in_use = || {
        let mut others = (0..).zip(&header.slots).filter(|&(slot, _)| slot != attachment.slot());
        others.any(|(slot, state)| lock::is_attached(state) && attachment.is_held(slot))
    };
    if !is_old() {
        return Ok(());
    }
    if is_in_use() {
        // The user may be one of this release, which has just upgraded it.
        return if is_old() { Err(Error::EarlierRelease) } else { Ok(()) };
    }
    attachment.before_store();
    // Relaxed: the version publishes it. There may be spares, whatever the count says.
    header.without_spares.store(0, Relaxed);
    attachment.before_store();
    header.version.store(VERSION, Release);
    Ok(())
}
