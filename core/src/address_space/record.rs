//! The record itself, and what each change of memory does to it.
//!
//! Pages leave `watched` only together with their regions.

use super::ranges::{Ranges, after};
use crate::journal::Event;
use crate::{Span, Storage};

/// The kernel and the caches, as a [`Record`] uses them. No call may allocate or free memory.
pub trait System {
    /// Has the kernel report the releases of `span`, and returns whether it will.
    fn start_watch(&self, span: Span) -> bool;

    /// Ends the watch on `span`.
    fn end_watch(&self, span: Span);

    /// Tells every cache.
    fn report(&self, event: Event);

    /// Whether any cache has a region that touches `span`. In doubt, one has.
    fn has_regions(&self, span: Span) -> bool;
}

/// What memory of known origin is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Private and anonymous, in pages of the usual size.
    Ordinary,
    /// It would be ordinary, but is `PROT_NONE`.
    Inaccessible,
    /// Anonymous and shared, and so known only to this process and its descendants.
    Shared,
    /// Anything else. Only the kernel can say more.
    Other,
}

impl Kind {
    /// The kind of a mapping, given whether it is private, anonymous and in pages of the usual
    /// size.
    pub fn of(is_plain: bool, is_accessible: bool) -> Self {
        match (is_plain, is_accessible) {
            (false, _) => Self::Other,
            (true, false) => Self::Inaccessible,
            (true, true) => Self::Ordinary,
        }
    }
}

/// The origins and the watches of one address space. When it is full, it forgets.
pub struct Record<'s, S> {
    /// What it acts on.
    pub system: S,
    known: Ranges<'s>,
    /// These two mean something only inside `known`. `other` wins.
    other: Ranges<'s>,
    inaccessible: Ranges<'s>,
    /// It means something only inside `other`.
    shared: Ranges<'s>,
    /// The last byte of each System V segment, since detaching one names no length.
    segment_ends: Ranges<'s>,
    watched: Ranges<'s>,
    /// What a registrar may have hidden from forked children since it was mapped.
    hidden: Ranges<'s>,
    has_lost_all: bool,
}

impl<'s, S: System> Record<'s, S> {
    pub(super) const fn storage_bytes(capacity: usize) -> usize {
        Ranges::storage_bytes(capacity).saturating_mul(7)
    }

    pub(super) fn new(system: S, capacity: usize, storage: &mut Storage<'s>) -> Option<Self> {
        let mut ranges = || Ranges::new(capacity, storage);
        Some(Self {
            system,
            known: ranges()?,
            other: ranges()?,
            inaccessible: ranges()?,
            watched: ranges()?,
            segment_ends: ranges()?,
            shared: ranges()?,
            hidden: ranges()?,
            has_lost_all: false,
        })
    }

    /// What `span` is, if all of it is of known origin. Of a mixture, it gives the worst.
    pub fn origin(&self, span: Span) -> Option<Kind> {
        self.known.run_around(span)?;
        Some(match (self.other.overlaps(span), self.inaccessible.overlaps(span)) {
            (true, false) if self.shared.run_around(span).is_some() => Kind::Shared,
            (is_other, is_inaccessible) => Kind::of(!is_other, !is_inaccessible),
        })
    }

    /// The longest range round `pages` that is all ordinary and of known origin, and if asked, watched.
    pub fn ordinary_run(&self, pages: Span, is_watched: bool) -> Option<Span> {
        let mut run = self.known.run_around(pages)?;
        if is_watched {
            run = run.intersection(self.watched.run_around(pages)?)?;
        }
        run.intersection(self.other.gap_around(pages)?)?
            .intersection(self.inaccessible.gap_around(pages)?)
    }

    /// Whether every origin has been forgotten since this was last asked.
    pub fn take_total_loss(&mut self) -> bool {
        core::mem::take(&mut self.has_lost_all)
    }

    /// Whether all of `span` is watched.
    pub fn is_watched(&self, span: Span) -> bool {
        self.watched.run_around(span).is_some()
    }

    /// The first run of watched addresses that overlaps `span`, whole.
    pub fn first_watch(&self, span: Span) -> Option<Span> {
        self.watched.first_run(span)
    }

    /// Tells every cache.
    pub fn report(&self, event: Event) {
        self.system.report(event);
    }

    /// A hook is about to unmap `span`. It returns what the memory was, to restore if the call fails.
    pub fn unmapping(&mut self, span: Span) -> Option<Kind> {
        self.report(Event::Released(span));
        // Ending the watch first spares the call a report to wait for.
        self.end_watches(span);
        let origin = self.origin(span);
        match origin {
            // It is in no other set. What is lost for want of room is merely unknown too.
            Some(Kind::Ordinary) => _ = self.known.cut(span),
            _ => self.forget(span),
        }
        origin
    }

    /// A hook has mapped `span`, or has failed to unmap it.
    ///
    /// Whatever is cached there is older, and was released round the hooks.
    pub fn mapped(&mut self, span: Span, kind: Option<Kind>) {
        self.report(Event::Released(span));
        self.end_watches(span);
        let Some(kind) = kind else { return self.forget(span) };
        self.adopt(span, kind);
        self.take_hidden(span, |_| ());
        if kind == Kind::Ordinary {
            self.join_neighbours(span);
        }
    }

    /// A hook is about to drop the pages of `span`, whose mapping stays. Returns whether it has
    /// suspended a watch, so that no report holds up the call or other threads' hits.
    pub fn discarding(&mut self, span: Span) -> bool {
        self.report(Event::Released(span));
        self.suspend(span)
    }

    /// Ends the regions and the watch in `span` if all of it is watched, and returns whether it was.
    pub fn suspend(&mut self, span: Span) -> bool {
        self.watched.run_around(span).inspect(|_| self.give_up(span)).is_some()
    }

    /// A hook has dropped the pages of `span`, which may have been registered meanwhile.
    pub fn discarded(&mut self, span: Span, was_watched: bool) {
        self.report(Event::Suspected(span));
        if was_watched {
            self.watch(span);
        }
    }

    /// A hook has changed the protection of `span`.
    pub fn protected(&mut self, span: Span, is_accessible: bool) {
        if is_accessible {
            self.inaccessible.remove(span).inspect(|&lost| self.forget_origin(lost));
        } else {
            self.report(Event::Suspected(span));
            if !self.inaccessible.insert(span) {
                self.forget_origin(span);
            }
        }
    }

    /// A hook may have replaced `span` by memory of another kind.
    pub fn doubt(&mut self, span: Span) {
        self.report(Event::Suspected(span));
        // What is lost for want of room is merely of another kind too.
        let _ = self.shared.remove(span);
        if !self.other.insert(span) {
            self.forget_origin(span);
        }
    }

    /// Notes that a child may have the shared memory that is mapped by now, and lack some hooks.
    pub fn forget_sharers(&mut self) {
        // No run is long enough to be split.
        let _ = self.shared.remove(Span::ALL);
    }

    /// Notes that `span` is being hidden from forked children.
    pub fn hiding(&mut self, span: Span) {
        // Too much is better than too little.
        if !self.hidden.insert(span) {
            self.hidden.insert(Span::ALL);
        }
    }

    /// Forgets what was hidden in `span`, and shows `visit` each part.
    #[inline]
    pub fn take_hidden(&mut self, span: Span, mut visit: impl FnMut(Span)) {
        while let Some(part) = self.hidden.first_part(span) {
            if self.hidden.cut(part).is_some() {
                self.hidden.insert(Span::ALL);
                return visit(span);
            }
            visit(part);
        }
    }

    /// Notes that `span` is a System V segment.
    pub fn attached(&mut self, span: Span) {
        self.segment_ends.insert(Span::stored(span.end() - 1, span.end()));
    }

    /// The segment that starts with `first_page`, or in doubt all that could belong to it.
    pub fn segment_at(&self, first_page: Span) -> Span {
        let run = self.other.run_around(first_page).unwrap_or(first_page);
        let above = Span::stored(first_page.start(), run.end());
        self.segment_ends.first_part(above).map_or(above, |last| last.hull(first_page))
    }

    /// The kernel has reported that `span` was unmapped, or moved away.
    pub fn unmap_reported(&mut self, span: Span) {
        self.report(Event::Released(span));
        // Not `end_watches`: the addresses may be another mapping's by now.
        self.forget_watches(span);
        self.forget(span);
    }

    /// The kernel has reported that a watched mapping was moved to `span`, and its watch with it.
    pub fn move_reported(&mut self, span: Span) {
        self.forget(span);
        if !self.watched.insert(span) {
            self.system.end_watch(span);
        }
    }

    /// Ends the watches and the regions in `span`, for another watcher that wants it.
    pub fn give_up(&mut self, span: Span) {
        let mut rest = Some(span);
        while let Some(part) = rest.and_then(|rest| self.watched.first_part(rest)) {
            self.report(Event::Suspected(part));
            self.end_watches(part);
            rest = after(part, span);
        }
    }

    /// A hook has changed `span` without the record, so only the kernel can say what is there now.
    pub(super) fn lose_track(&mut self, span: Span) {
        self.report(Event::Suspected(span));
        // Ending them could split a mapping that is still there.
        self.forget_watches(span);
        if span == Span::ALL {
            self.has_lost_all = true;
            self.forget(span);
        } else {
            self.adopt(span, Kind::Other);
        }
    }

    /// Counts `span` as being of known origin from now on.
    pub fn adopt(&mut self, span: Span, kind: Kind) {
        self.known.insert(span);
        self.set_kind(span, kind);
    }

    /// Corrects the kind of whatever is known in `span`.
    pub fn set_kind(&mut self, span: Span, kind: Kind) {
        let put = |set: &mut Ranges<'_>, belongs| match belongs {
            true => (!set.insert(span)).then_some(span),
            false => set.remove(span),
        };
        // What is lost for want of room is merely of another kind.
        put(&mut self.shared, kind == Kind::Shared);
        let lost = [
            put(&mut self.other, matches!(kind, Kind::Shared | Kind::Other)),
            put(&mut self.inaccessible, kind == Kind::Inaccessible),
        ];
        lost.into_iter().flatten().for_each(|lost| self.forget_origin(lost));
        // No run is long enough to be split.
        let _ = self.segment_ends.remove(span);
    }

    /// Counts `span` as being of unknown origin from now on.
    pub fn forget(&mut self, span: Span) {
        self.forget_origin(span);
        self.set_kind(span, Kind::Ordinary);
    }

    /// Watches `mapping` as far as the memory round `pages` is of known origin. That leaves out
    /// whatever a hook is unmapping, which would otherwise wait for its report.
    pub fn watch_known(&mut self, pages: Span, mapping: Span) -> bool {
        let extent = self.known.run_around(pages).and_then(|run| run.intersection(mapping));
        extent.is_some_and(|extent| self.watch(extent))
    }

    /// Starts or renews the watch on `span`, and returns whether it could.
    pub fn watch(&mut self, span: Span) -> bool {
        self.watched.has_room_for(span)
            && self.system.start_watch(span)
            && self.watched.insert(span)
    }

    /// Ends the watch on `run`, which lies in `mappings`, unless a region needs some of them.
    pub fn end_idle_watch(&mut self, run: Span, mappings: &[Span]) {
        let all = mappings.iter().fold(run, |all, &mapping| all.hull(mapping));
        // `mappings` may be out of date, so a run that has changed is left for next time.
        if self.first_watch(run) != Some(run) || self.system.has_regions(all) {
            return;
        }
        for &mapping in mappings {
            // One that reaches further has grown with its watch, or has another watcher's, which
            // older kernels would let us end. Starting a watch tells them apart.
            if !run.covers(mapping) && self.system.start_watch(mapping) {
                self.system.end_watch(mapping);
            }
        }
        self.end_watches(all);
    }

    /// Forgets the watches in `span`, which have ended by other means.
    pub fn forget_watches(&mut self, span: Span) {
        if let Some(lost) = self.watched.remove(span) {
            self.report(Event::Suspected(lost));
            self.system.end_watch(lost);
        }
    }

    #[inline]
    fn end_watches(&mut self, span: Span) {
        let mut rest = Some(span);
        while let Some(part) = rest.and_then(|rest| self.watched.first_part(rest)) {
            self.forget_watches(part);
            self.system.end_watch(part);
            rest = after(part, span);
        }
    }

    /// Watches the private memory in `span` that lies beside a watch. The kernel then merges the
    /// two mappings as it would have without us, which it cannot once the new one has been touched.
    pub fn join_neighbours(&mut self, span: Span) {
        let mut rest = Some(span).filter(|&span| self.watched.touches(span));
        while let Some(gap) = rest.and_then(|rest| self.watched.first_gap(rest)) {
            if matches!(self.origin(gap), Some(Kind::Ordinary | Kind::Inaccessible)) {
                self.watch(gap);
            }
            rest = after(gap, span);
        }
    }

    fn forget_origin(&mut self, span: Span) {
        // What is lost for want of room is merely unknown too.
        let _ = self.known.remove(span);
    }
}

impl<S> core::fmt::Debug for Record<'_, S> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Record").finish_non_exhaustive()
    }
}
