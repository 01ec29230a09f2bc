//! Stand-ins for hardware, for an embedder's tests.

mod device;
mod faults;

pub use device::{Device, Key, TransferError};
pub use faults::{FaultRates, Faulty};
