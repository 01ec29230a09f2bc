//! What tests use, an embedder's as well as pindown's own.

pub mod conformance;
#[cfg(all(test, loom))]
mod models;
pub mod sim;
