//! Regions that no report keeps exact, so that each hit has to ask whether they still are.
//!
//! The lease comes first, which keeps the region's check from changing. The question comes next,
//! and last a look whether the region was invalidated meanwhile, since asking may apply reports.
#![allow(unsafe_code, reason = "confirms leases, and reads the check that they guard")]

use super::lease::Hold;
use super::metadata::CacheMetadata;
use super::region::{CHECKED, CLOSED, Check, conflicts_with};
use super::{Cache, Error, Lease, Location, Reader, Request};
use crate::{Lock, Registrar, Span};

/// How many regions one step of a review looks at.
const BATCH: usize = 16;

impl<R: Registrar, L: Lock> Cache<'_, R, L> {
    /// The check of a valid region, if it has one.
    #[inline]
    pub(super) fn check_of(&self, metadata: &CacheMetadata<'_>, id: u32) -> Option<Check> {
        let region = self.region(id);
        let has_one = region.state() & CHECKED != 0 && metadata.phase(id).is_valid();
        // SAFETY: a valid region stays registered while the lock is held.
        has_one.then(|| unsafe { region.check() })
    }

    /// Asks whether a region of `pages` is still right for the buffer at `address`.
    fn passes(&self, check: Check, pages: Span, address: usize) -> bool {
        match check {
            Check::Tag(tag) => {
                self.environment.inspector.is_some_and(|it| it.is_current(pages, tag))
            }
            Check::Allocation { id, .. } => {
                self.environment.device_memory.is_some_and(|it| it.is_current(address, id))
            }
            Check::Unidentified { .. } => self.environment.device_memory.is_some_and(|it| {
                matches!(it.locate(address), Location::Allocation { id: None, .. })
            }),
        }
    }

    /// A hit without the lock on the hinted region `id`, which has a check.
    #[inline(never)]
    pub(super) fn checked_hit(
        &self,
        reader: Reader,
        id: u32,
        pages: Span,
        Request { address, access, .. }: Request,
    ) -> Option<Lease<'_, R::Key>> {
        self.lease_hinted_if(reader, id, pages, conflicts_with(access), |region| {
            // SAFETY: the caller holds a lease. The id may by now be another region's.
            let check = (region.state() & CHECKED != 0).then(|| unsafe { region.check() });
            check.is_some_and(|check| self.passes(check, region.pages(), address))
                && self.is_gate_open()
                && region.state() & CLOSED == 0
        })
    }

    /// Counts a hit on `id`, which was found under the lock, or else invalidates it.
    #[inline(never)]
    pub(super) fn confirm_checked<'c>(
        &'c self,
        hold: Hold<'c, R::Key>,
        id: u32,
        address: usize,
    ) -> Result<Option<Lease<'c, R::Key>>, Error> {
        // SAFETY: the region was valid, with a check, when the lease was counted.
        let (check, lease) = unsafe { (hold.region.check(), hold.confirm()) };
        let has_passed = self.passes(check, lease.region(), address);
        // It is dropped before the lease is, whose release may take it.
        let mut metadata = self.current_metadata()?;
        if metadata.phase(id).is_valid() {
            if has_passed {
                metadata.statistics.hits += 1;
                return Ok(Some(lease));
            }
            metadata.statistics.invalidations += 1;
            self.retire(&mut metadata, id);
        }
        Ok(None)
    }

    /// Invalidates the regions in `span` that `accept` takes and that fail their checks.
    ///
    /// It looks at a few, from those that start at `from` on, and returns where to go on.
    pub(super) fn review(
        &self,
        span: Span,
        from: usize,
        accept: fn(&Check) -> bool,
    ) -> Result<Option<usize>, Error> {
        let (mut found, mut next) = (heapless::Vec::<_, BATCH>::new(), None);
        {
            let metadata = self.current_metadata()?;
            let Some(rest) = Span::between(span.start().max(from), span.end()) else {
                return Ok(None);
            };
            let later = metadata.tree.overlapping(rest).filter(|(_, it)| it.start() >= from);
            for (index, (id, pages)) in later.enumerate() {
                if index == BATCH {
                    next = Some(pages.start().max(from + 1));
                    break;
                }
                found.extend(self.check_of(&metadata, id).filter(accept).map(|it| (id, pages, it)));
            }
        }
        for (id, pages, check) in found {
            if !self.passes(check, pages, check.anchor(pages)) {
                let mut metadata = self.metadata()?;
                // A region that has taken the id since, and is the same in every way, has failed too.
                if self.check_of(&metadata, id) == Some(check) && self.region(id).pages() == pages {
                    metadata.statistics.invalidations += 1;
                    self.retire(&mut metadata, id);
                }
            }
        }
        Ok(next)
    }

    /// Invalidates every region that fails its check.
    pub(super) fn review_all(&self) -> Result<(), Error> {
        let (hull, mut from) = (self.metadata()?.checked_hull, Some(0));
        while let Some((hull, start)) = hull.zip(from) {
            from = self.review(hull, start, |_| true)?;
        }
        Ok(())
    }
}
