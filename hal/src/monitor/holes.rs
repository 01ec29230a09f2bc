//! Counting the holes that are punched in anonymous shared memory.
//!
//! Only descendants can share such memory, and they inherit the hooks. So each process has a shared
//! page of counters, and a hook raises those of its own process and of all that it was forked from.
//!
//! A descendant that loads code may punch holes unseen from then on. Whatever it can have is then no
//! longer cached, unless every descendant has ended or called `exec` by the time that is noticed.
#![allow(unsafe_code, reason = "keeps counters in shared pages")]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{io, mem, ptr};

use pindown_core::unstable::{Record, System};

use crate::host;
use crate::system::raw::{RawPages, protect};

/// One process's counters.
// SeqCst throughout: a count comes before or after a system call, in another process.
#[derive(Debug)]
pub struct Holes {
    /// Calls that have begun, and that have returned.
    begun: AtomicUsize,
    ended: AtomicUsize,
    /// Whether a descendant may lack some hooks, which the record has yet to learn.
    is_distrusted: AtomicBool,
    /// A private page that is never touched again, so that each descendant shares it.
    witness: usize,
    /// Those of the process that this one was forked from.
    older: AtomicPtr<Holes>,
}

static NEWEST: AtomicPtr<Holes> = AtomicPtr::new(ptr::null_mut());

impl Holes {
    /// New counters, for the memory that is mapped from now on.
    pub(crate) fn new() -> io::Result<&'static Self> {
        let pages = [RawPages::shared(size_of::<Self>())?, RawPages::map(0, 1)?];
        let [page, witness] = pages.map(|it| mem::ManuallyDrop::new(it).span());
        let new = ptr::with_exposed_provenance_mut::<Self>(page.start());
        // SAFETY: the pages are ours and are never unmapped, and zeros are valid.
        let holes = unsafe {
            ptr::with_exposed_provenance_mut::<usize>(witness.start()).write_volatile(page.start());
            protect(witness, libc::PROT_READ)?;
            (*new).witness = witness.start();
            &*new
        };
        NEWEST.update(SeqCst, SeqCst, |older| (holes.older.store(older, SeqCst), new).1);
        Ok(holes)
    }

    /// A word that changes before each hole is punched.
    pub fn counter(&self) -> &AtomicUsize {
        &self.begun
    }

    /// Its value, unless a hole may be in the making. [`review`](Self::review) has to follow.
    pub fn count(&self) -> Option<usize> {
        let ended = self.ended.load(SeqCst);
        (self.begun.load(SeqCst) == ended).then_some(ended)
    }

    /// Has `record` forget the shared memory that a descendant without all hooks may have. This is safe inside a hook.
    pub fn review(&self, record: &mut Record<'_, impl System>) {
        if self.is_distrusted.swap(false, SeqCst) && self.is_witness_exclusive() != Some(true) {
            record.forget_sharers();
        }
    }

    fn is_witness_exclusive(&self) -> Option<bool> {
        const PRESENT_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 56;
        host::page_entry(self.witness).map(|it| it & PRESENT_AND_EXCLUSIVE == PRESENT_AND_EXCLUSIVE)
    }
}

#[cfg(has_hooks)]
impl Holes {
    fn all() -> impl Iterator<Item = &'static Self> + Clone {
        // SAFETY: these are null or pages from `new`, which a child has at the same addresses.
        let follow = |link: &AtomicPtr<Self>| unsafe { link.load(SeqCst).as_ref() };
        std::iter::successors(follow(&NEWEST), move |holes| follow(&holes.older))
    }

    /// Runs a call that may punch one.
    pub(crate) fn punching<T>(call: impl FnOnce() -> T) -> T {
        let all = Self::all();
        all.clone().for_each(|holes| _ = holes.begun.fetch_add(1, SeqCst));
        let result = call();
        all.for_each(|holes| _ = holes.ended.fetch_add(1, SeqCst));
        result
    }

    /// Notes that a descendant may lack some hooks.
    pub(crate) fn distrust(&self) {
        self.begun.fetch_add(1, SeqCst);
        self.is_distrusted.store(true, SeqCst);
        self.ended.fetch_add(1, SeqCst);
    }

    /// Tells every ancestor that this process, whose counters are `own`, may lack some hooks from now on.
    pub(crate) fn distrust_all_but(own: Option<&Self>) {
        Self::all()
            .filter(|&holes| own.is_none_or(|own| !ptr::eq(own, holes)))
            .for_each(Self::distrust);
    }
}
