//! Calls on a cache that only pindown's hosted crates make.

use super::{Cache, Error, Lease, Limit};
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
    let is_lasting = |pages| {
        metadata.tree.covering(pages).any(|(id, it)| it == pages && metadata.phase(id).is_lasting())
    };
    let own = regions.filter(|&pages| !is_lasting(pages));
    let (count, own_bytes) = own.fold((0, 0), |(count, sum), it| (count + 1, sum + it.len()));
    let lasting_bytes = cache.budget().lasting();
    let staying = lasting_bytes + own_bytes;
    let is_hopeless = match limit {
        Limit::Regions(most) => metadata.lasting + count >= most,
        Limit::Bytes(most) => bytes > most.saturating_sub(staying),
        _ => pinned_bytes <= staying,
    };
    let bytes = bytes + own_bytes;
    if is_hopeless { Error::NoRoom { bytes, limit, lasting_bytes } } else { error }
}
