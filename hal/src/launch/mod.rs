//! What the job's launcher offers: its variables, and an exchange through PMIx.

pub mod environment;
#[cfg(feature = "pmix")]
pub(crate) mod pmix;
mod proxy;
