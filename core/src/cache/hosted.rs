//! Calls on a cache that only pindown's hosted crates make.

use super::environment::Inspector;
use super::observer::Observer;
use super::{Cache, Environment, Error, Lease, Limit};
use crate::journal::Event;
use crate::{Access, Lock, Registrar, Span};

/// Does [`Cache::pin_owned`]. With `widens_rights`, the region serves requests for fewer rights too.
pub fn pin_owned<'c, R: Registrar, L: Lock>(
    cache: &'c Cache<'_, R, L>,
    span: Span,
    access: Access,
    widens_rights: bool,
) -> Result<Lease<'c, R::Key>, Error> {
    cache.register_owned(span, access, widens_rights)
}

/// Deregisters what was invalidated and is not leased, as a miss does. Failures go to the host.
pub fn collect_invalidated<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>) {
    let _ = cache.current_metadata().map(|mut metadata| cache.collect_garbage(&mut metadata));
}

/// Corrects the `error` of a batch that held the distinct `regions`, since no retry can release those.
pub fn batch_error<R: Registrar, L: Lock>(
    cache: &Cache<'_, R, L>,
    error: Error,
    regions: impl Iterator<Item = Span>,
) -> Error {
    let (Error::Exhausted { bytes, limit, pinned_bytes, .. }, Ok(metadata)) =
        (error, cache.metadata())
    else {
        return error;
    };
    let in_tree =
        |pages| metadata.tree.covering(pages).find(|&(_, it)| it == pages).map(|(id, _)| id);
    let own = regions.filter_map(|pages| match in_tree(pages) {
        Some(id) if metadata.phase(id).is_lasting() => None,
        Some(id) => Some(metadata.backing(id).charge(pages)),
        None => Some(pages.len()),
    });
    let (count, own_bytes) = own.fold((0, 0), |(count, sum), bytes| (count + 1, sum + bytes));
    let lasting_bytes = cache.budget().lasting();
    let staying = lasting_bytes + own_bytes;
    let is_hopeless = match limit {
        Limit::Regions(most) => metadata.lasting + count >= most,
        Limit::Bytes(most) => bytes > most.saturating_sub(staying),
        _ => pinned_bytes <= staying && metadata.charged <= metadata.lasting + count,
    };
    let bytes = bytes + own_bytes;
    if is_hopeless { Error::NoRoom { bytes, limit, lasting_bytes } } else { error }
}

/// Has caches ask `inspector` about new regions, in place of the monitor's `watch`.
pub fn set_inspector<'s>(environment: &mut Environment<'s>, inspector: &'s dyn Inspector) {
    environment.inspector = Some(inspector);
}

/// Does [`Cache::evict`] with a region whose end helps against `limit`.
pub fn evict_for<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>, limit: Limit) -> bool {
    cache.evict_for(limit) == Ok(true)
}

/// Has caches tell `observer` of each registration and each deregistration.
pub fn set_observer<'s>(environment: &mut Environment<'s>, observer: &'s dyn Observer) {
    environment.observer = Some(observer);
}

/// Has `around` run the only part of a release that can call the registrar, the host or the observer.
pub fn set_around_release(environment: &mut Environment<'_>, around: fn(&dyn Fn())) {
    environment.around_release = around;
}

/// Applies `event` without waiting, and returns whether it could. If not, record it in the journal.
#[inline]
pub fn try_apply<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>, event: Event) -> bool {
    cache.try_apply(event)
}

/// Whether a region that relies on a monitor touches `span`. `None` if the cache is busy.
pub fn try_has_regions<R: Registrar, L: Lock>(cache: &Cache<'_, R, L>, span: Span) -> Option<bool> {
    cache.try_has_regions(span)
}
