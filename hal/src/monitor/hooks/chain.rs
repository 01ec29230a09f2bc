//! What all copies of pindown in a process share: one set of hooks, and the right to patch.
//!
//! The first copy's chain serves them all. Each stub starts with its address, where later copies
//! find it. The layouts here are a contract between releases, whose version is in `MAGIC`.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use super::functions::byte_at;
use crate::host;
use crate::system::raw::Call;

const MAGIC: [u8; 8] = *b"pindown1";
pub(super) const HEADER_BYTES: usize = 16;

/// Makes a call, and returns its result or its negated error code.
pub(super) type Link = unsafe extern "C" fn(&Call) -> isize;

const NOBODY: usize = 0;
/// Some other library has made libc's code writable.
const NEIGHBOUR: usize = 1;
/// About a second, in rounds of `host::pause`.
const MAX_PAUSES: u32 = 10_000;

/// Stores release and loads acquire, so that a link or a patch is complete when it is seen.
#[repr(C)]
pub(super) struct Chain {
    /// The newest copy's `Link`.
    first: AtomicPtr<()>,
    /// Who is patching: one of the two constants, or a thread's identity.
    writer: AtomicUsize,
}

static OWN: Chain =
    Chain { first: AtomicPtr::new(ptr::null_mut()), writer: AtomicUsize::new(NOBODY) };
static JOINED: AtomicPtr<Chain> = AtomicPtr::new(ptr::null_mut());
/// The `Link` of the copy before this one. Null stands for the kernel.
static NEXT: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

#[inline]
fn joined() -> Option<&'static Chain> {
    // SAFETY: a chain is a static of a copy that stays loaded.
    unsafe { JOINED.load(Acquire).as_ref() }
}

pub(super) fn is_joined() -> bool {
    joined().is_some()
}

/// The chain to use, given where the hook in `syscall` leads. `None` if that is no stub of ours.
pub(super) fn find(stub: Option<usize>) -> Option<&'static Chain> {
    let Some(stub) = stub.filter(|_| !is_joined()) else { return joined().or(Some(&OWN)) };
    // Within its page, which is known to be mapped.
    let header = (stub % 4096 >= HEADER_BYTES).then(|| stub - HEADER_BYTES)?;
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
        if !is_joined() {
            NEXT.store(self.first.load(Acquire), Release);
            JOINED.store(ptr::from_ref(self).cast_mut(), Release);
            self.first.store(link as *mut (), Release);
        }
    }
}

/// Where this copy's stubs lead.
///
/// # Safety
/// libc was about to make `call`.
pub(super) unsafe extern "C" fn dispatch(call: &Call) -> isize {
    // SAFETY: the caller's promise.
    unsafe { follow(joined().map_or(ptr::null_mut(), |chain| chain.first.load(Acquire)), call) }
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

/// The right to patch libc.
pub(super) struct Turn(&'static Chain);

impl Drop for Turn {
    fn drop(&mut self) {
        let _ = self.0.writer.compare_exchange(host::thread_identity(), NOBODY, Release, Relaxed);
    }
}

/// `None` if the calling thread has the turn already.
pub(super) fn await_turn() -> Option<Turn> {
    joined().filter(|chain| claim(chain, host::thread_identity())).map(Turn)
}

/// Another library is about to make libc's code writable.
pub(super) fn neighbour_begins() {
    joined().map(|chain| claim(chain, NEIGHBOUR));
}

/// Notes that another library has made the code read-only again.
pub(super) fn neighbour_ends() {
    let _ = joined().map(|it| it.writer.compare_exchange(NEIGHBOUR, NOBODY, Release, Relaxed));
}

/// A writer that takes too long has left the code writable for good, or was lost in a fork.
fn claim(chain: &Chain, writer: usize) -> bool {
    let (mut expected, mut awaited, mut round) = (NOBODY, NOBODY, 0);
    while let Err(holder) = chain.writer.compare_exchange(expected, writer, AcqRel, Acquire) {
        if holder == host::thread_identity() || holder == writer {
            return holder == NEIGHBOUR;
        }
        round = if mem::replace(&mut awaited, holder) == holder { round + 1 } else { 0 };
        expected = if round < MAX_PAUSES { NOBODY } else { holder };
        host::pause(round);
    }
    true
}
