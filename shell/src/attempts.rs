//! Attempts to reach undefined behaviour from safe code, none of which may compile. Only
//! `tests/run attempts` checks the error codes too.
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
//! Writing a buffer while a lease borrows it:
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
//! A pipeline that outlives its context:
//! ```compile_fail,E0505
//! fn attempt(context: pindown::Context) {
//!     let pipeline = context.pipeline(&0, 1, pindown::Access::empty());
//!     drop(context);
//!     drop(pipeline);
//! }
//! ```
//! A heap's context that outlives the heap:
//! ```compile_fail,E0505
//! fn attempt(heap: pindown::SymmetricHeap) {
//!     let context = heap.context();
//!     drop(heap);
//!     context.map(pindown::Context::flush);
//! }
//! ```
//! Deregistering a key behind the cache's back:
//! ```compile_fail,E0133
//! fn attempt(device: &pindown::Device, lease: pindown::Lease<'_>) {
//!     let _ = pindown::Registrar::deregister(device, lease.keys(), lease.region());
//! }
//! ```
//! A registrar that is freed before its context:
//! ```compile_fail,E0597
//! fn attempt(local: pindown::Device) -> pindown::Device {
//!     pindown::Device::custom(&local)
//! }
//! ```
//! Moving a shared block while another thread uses it:
//! ```compile_fail,E0133
//! fn attempt(pool: &pindown::SharedPool) {
//!     let _ = pool.reallocate(64, 1000, 1);
//! }
//! ```
//! The same in the core:
//! ```compile_fail,E0133
//! use pindown_core::{cache::Reader, shared};
//! fn attempt(heap: &shared::Heap<'_, impl shared::Attachment>) {
//!     let _ = heap.reallocate(Reader::SHARED, 64, 1000, 1);
//! }
//! ```
//! Writing into another PE's memory:
//! ```compile_fail,E0133
//! fn attempt(heap: &pindown::SymmetricHeap, block: *mut u8) {
//!     let _ = heap.put(block, &0, 1, 0);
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
