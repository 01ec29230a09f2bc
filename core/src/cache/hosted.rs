//! Calls on a cache that only pindown's hosted crates make.

use super::{Cache, Error, Lease};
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
