//! The vocabulary of the core: addresses, rights, errors, and the traits that an embedder supplies.

pub(crate) mod access;
pub(crate) mod arena;
pub(crate) mod error;
pub(crate) mod gaps;
pub(crate) mod lock;
pub(crate) mod registrar;
#[cfg(feature = "unstable")]
pub(crate) mod size;
pub(crate) mod source;
pub(crate) mod span;
pub(crate) mod switch;
#[cfg(feature = "unstable")]
pub(crate) mod text;
pub(crate) mod wire;
