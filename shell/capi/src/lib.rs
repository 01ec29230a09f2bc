//! libpindown: pindown for C and C++. `include/pindown.h` is generated from these files.
//!
//! Every function trusts its C caller in the same way: a pointer is null or valid for its type, a
//! text ends in a zero, an array has the length that is given, and a handle has not been closed.
//! A `SAFETY` comment that cites the contract means this.

#![deny(unsafe_code)]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod boundary;
mod context;
mod devices;
mod last_error;
mod lease;
mod logging;
mod pool;
mod region;
mod registration;
mod reserve;
mod shared;
mod statistics;
mod symmetric;
mod transfer;
