//! What all copies of pindown in a process share: one set of hooks, and the right to patch.
//!
//! The first copy's chain serves them all. Each stub starts with its address, where later copies
//! find it. The layouts here are a contract between releases, whose version is in `MAGIC`.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use super::functions::byte_at;
use crate::host;
use crate::system::raw::{Call, is_readable};

const MAGIC: [u8; 8] = *b"pindown2";
pub(super) const HEADER_BYTES: usize = 16;

/// Makes a call, and returns its result or its negated error code.
pub(super) type Link = unsafe extern "C" fn(&Call) -> isize;

const NOBODY: usize = 0;
/// Some other library has made libc's code writable.
const NEIGHBOUR: usize = 1;
/// How long pindown's own repair lets that library work: about a second, in rounds of `host::pause`.
const MAX_PAUSES: u32 = 10_000;

/// Stores release and loads acquire, so that a link or a patch is complete when it is seen.
#[repr(C)]
pub(super) struct Chain {
    /// The newest copy's `Link`.
    first: AtomicPtr<()>,
    /// Who is patching: one of the two constants, or one more than the id of the process in which pindown is.
    writer: AtomicUsize,
}

pub(super) static OWN: Chain =
    Chain { first: AtomicPtr::new(ptr::null_mut()), writer: AtomicUsize::new(NOBODY) };
static JOINED: AtomicPtr<Chain> = AtomicPtr::new(ptr::null_mut());
/// The `Link` of the copy before this one. Null stands for the kernel.
static NEXT: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
/// The first `Link` when a call of an io_uring last went through. While it is still the first, every copy
/// knows that the program has a ring, and a stub may leave such calls alone.
pub(super) static KNOWS_RING: AtomicPtr<()> = AtomicPtr::new(ptr::dangling_mut());

#[inline]
fn joined() -> Option<&'static Chain> {
    // SAFETY: a chain is a static of a copy that stays loaded.
    unsafe { JOINED.load(Acquire).as_ref() }
}

/// The chain to use, given where the hook in `syscall` leads. `None` if that is no stub of ours.
pub(super) fn find(stub: Option<usize>) -> Option<&'static Chain> {
    joined().or_else(|| stub.map_or(Some(&OWN), behind))
}

/// The chain that `stub` leads to, if it is one of ours.
pub(super) fn behind(stub: usize) -> Option<&'static Chain> {
    let header =
        (stub % 4096 >= HEADER_BYTES && is_readable(stub & !7)).then(|| stub - HEADER_BYTES)?;
    let word = |offset| std::array::from_fn(|index| byte_at(header + offset + index));
    // SAFETY: as in `joined`, since the magic says what follows.
    (word(0) == MAGIC)
        .then(|| unsafe { &*ptr::with_exposed_provenance(usize::from_ne_bytes(word(8))) })
}

impl Chain {
    /// What stands before each stub's code.
    pub(super) fn header(&self) -> impl Iterator<Item = u8> {
        MAGIC.into_iter().chain(ptr::from_ref(self).expose_provenance().to_ne_bytes())
    }

    /// Puts `link` first, unless this copy has joined already. The caller holds the loader's lock.
    pub(super) fn join(&'static self, link: Link) {
        if joined().is_none() {
            NEXT.store(self.first.load(Acquire), Release);
            JOINED.store(ptr::from_ref(self).cast_mut(), Release);
            self.first.store(link as *mut (), Release);
        }
    }
}

/// Where this copy's stubs lead.
///
/// # Safety
/// A hooked site was about to make `call`.
pub(super) unsafe extern "C" fn dispatch(call: &Call) -> isize {
    let first = joined().map_or(ptr::null_mut(), |chain| chain.first.load(Acquire));
    // SAFETY: the caller's promise.
    let result = unsafe { follow(first, call) };
    if call.number as i32 == libc::SYS_io_uring_enter as i32 && KNOWS_RING.load(Acquire) != first {
        KNOWS_RING.store(first, Release);
    }
    result
}

/// Hands `call` to the older copies, and so to the kernel.
///
/// # Safety
/// As for `dispatch`.
#[inline]
pub(super) unsafe fn pass_on(call: &Call) -> isize {
    // SAFETY: the caller's promise.
    unsafe { follow(NEXT.load(Acquire), call) }
}

/// # Safety
/// As for `dispatch`, and `link` is null or a `Link`.
#[inline]
unsafe fn follow(link: *mut (), call: &Call) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        match mem::transmute::<*mut (), Option<Link>>(link) {
            Some(link) => link(call),
            None => call.make(),
        }
    }
}

/// The right to patch. Its holder has the loader's lock, blocks signals, and waits for nothing.
pub(super) struct Turn(&'static Chain);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.writer.store(NOBODY, Release);
    }
}

fn own_process() -> usize {
    std::process::id() as usize + 1
}

impl Chain {
    /// `None` while another library is patching libc.
    pub(super) fn turn(&'static self) -> Option<Turn> {
        let take = |writer| (writer != NEIGHBOUR).then(own_process);
        self.writer.fetch_update(AcqRel, Acquire, take).ok().map(|_| Turn(self))
    }
}

/// Lets another library finish patching libc. One that takes too long has left the code writable for good.
pub(super) fn await_neighbour() {
    let is_at_work = |_: &u32| joined().is_some_and(|it| it.writer.load(Acquire) == NEIGHBOUR);
    if (0..MAX_PAUSES).take_while(is_at_work).map(host::pause).count() == MAX_PAUSES as usize {
        neighbour_ends();
    }
}

/// Another library is about to make libc's code writable. A turn of another process was lost in a fork.
pub(super) fn neighbour_begins() {
    let take = |writer| (writer != own_process()).then_some(NEIGHBOUR);
    while joined().is_some_and(|it| it.writer.fetch_update(AcqRel, Acquire, take).is_err()) {
        host::pause(u32::MAX);
    }
}

/// Notes that another library has made the code read-only again.
pub(super) fn neighbour_ends() {
    let _ = joined().map(|it| it.writer.compare_exchange(NEIGHBOUR, NOBODY, Release, Relaxed));
}
