//! Counting the holes that are punched in anonymous shared memory.
//!
//! Only descendants can share such memory, and they inherit the hooks. So each process has a shared
//! page of counters, and a hook raises those of its own process and of all that it was forked from.
#![allow(unsafe_code, reason = "keeps counters in shared pages")]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{io, mem, ptr};

use crate::system::raw::RawPages;

/// One process's counters.
// SeqCst throughout: a count comes before or after a system call, in another process.
#[derive(Debug)]
pub struct Holes {
    /// Calls that have begun, and that have returned.
    begun: AtomicUsize,
    ended: AtomicUsize,
    /// Those of the process that this one was forked from.
    older: AtomicPtr<Holes>,
}

static NEWEST: AtomicPtr<Holes> = AtomicPtr::new(ptr::null_mut());

impl Holes {
    /// New counters, for the memory that is mapped from now on.
    pub(crate) fn new() -> io::Result<&'static Self> {
        let page = mem::ManuallyDrop::new(RawPages::shared(size_of::<Self>())?);
        let new = ptr::with_exposed_provenance_mut::<Self>(page.span().start());
        // SAFETY: the page is never unmapped, and zeros are valid.
        let holes = unsafe { &*new };
        NEWEST.update(SeqCst, SeqCst, |older| (holes.older.store(older, SeqCst), new).1);
        Ok(holes)
    }

    /// A word that changes before each hole is punched.
    pub fn counter(&self) -> &AtomicUsize {
        &self.begun
    }

    /// Its value, unless a hole may be in the making.
    pub fn count(&self) -> Option<usize> {
        let ended = self.ended.load(SeqCst);
        (self.begun.load(SeqCst) == ended).then_some(ended)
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

    /// Tells every ancestor that this process, whose counters are `own`, may punch holes unseen from now on.
    pub(crate) fn lose_count(own: Option<&Self>) {
        let others = Self::all().filter(|&holes| own.is_none_or(|own| !ptr::eq(own, holes)));
        others.for_each(|holes| _ = holes.begun.fetch_add(1, SeqCst));
    }
}
