//! Attempts to reach undefined behaviour from safe code, none of which may compile.
//!
//! A lease that outlives its context:
//! ```compile_fail,E0505
//! fn attempt(context: pindown::Context) {
//!     let lease = context.pin(&0, 1, pindown::Access::empty());
//!     drop(context);
//!     drop(lease);
//! }
//! ```
//! A plan that does:
//! ```compile_fail,E0505
//! fn attempt(context: pindown::Context) {
//!     let route = context.route(&0, 1, pindown::Access::empty());
//!     drop(context);
//!     drop(route);
//! }
//! ```
//! Freeing a buffer's memory behind its back:
//! ```compile_fail,E0133
//! fn attempt(context: &pindown::Context, mut buffer: pindown::Buffer) {
//!     let _ = context.free(buffer.as_mut_ptr());
//! }
//! ```
//! Writing a buffer while its lease says that a device may be reading it:
//! ```compile_fail,E0502
//! fn attempt(mut buffer: pindown::Buffer) {
//!     let lease = buffer.lease();
//!     buffer[0] = 1;
//!     drop(lease);
//! }
//! ```
//! A slice over a block that peers may write:
//! ```compile_fail,E0308
//! fn attempt(block: &pindown::Block) -> &[u8] {
//!     block
//! }
//! ```
//! Rust values in a pool whose rights were not checked:
//! ```compile_fail,E0277
//! fn attempt(pool: pindown::Pool) {
//!     allocator_api2::boxed::Box::new_in(0, pool);
//! }
//! ```
//! Remote keys that are kept while the heap gets new ones:
//! ```compile_fail,E0502
//! fn attempt(heap: &mut pindown::SymmetricHeap, context: &pindown::Context) {
//!     let remote = heap.translate_remote(&0, 1, 0);
//!     let _ = heap.register(context);
//!     drop(remote);
//! }
//! ```
//! A reader's slots for two threads:
//! ```compile_fail,E0133
//! pindown_core::cache::Reader::new(0);
//! ```
//! A cache's storage that is used for something else meanwhile:
//! ```compile_fail,E0499
//! fn attempt(bytes: &mut [core::mem::MaybeUninit<u8>]) {
//!     drop([pindown_core::Storage::new(bytes), pindown_core::Storage::new(bytes)]);
//! }
//! ```
