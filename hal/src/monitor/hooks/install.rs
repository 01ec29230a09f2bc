//! From libc's functions to working hooks.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use pindown_core::Span;

use super::functions::{Function, Library, bytes_of};
use super::patch::{self, Outcome};
use super::site::{Entrance, Owner};
use super::{arch, chain, self_test};
use crate::host;
use crate::system::loader::with_loader_locked;

/// The first word of a hooked function, which whoever hooks it or unhooks it changes.
#[derive(Debug)]
struct Canary {
    /// Relaxed: it is only compared.
    word: &'static AtomicUsize,
    /// SeqCst: the events of a repair come before it.
    expected: AtomicUsize,
}

/// The process's libc, with hooks in its memory calls.
#[derive(Debug)]
pub(super) struct Libc {
    functions: Vec<Function>,
    /// `munmap`'s is the first.
    canaries: Vec<Canary>,
    /// An address in the code of each library that releases memory only through those functions.
    pub(super) parts: Vec<usize>,
}

impl Libc {
    pub(super) fn install() -> Result<Self, String> {
        // A thread's last memory calls come after that sanitizer has ended its record of the thread.
        if cfg!(thread_sanitizer) {
            return Err("they would crash in a build for ThreadSanitizer".into());
        }
        let library =
            Library::open(c"libc.so.6").ok_or("glibc is not loaded as a shared library")?;
        let functions = library.hooked_functions()?;
        let canary = |function: &Function| Canary {
            // SAFETY: libc's code is readable and stays mapped, and the word is only loaded.
            word: unsafe { &*ptr::with_exposed_provenance(function.code.start() & !7) },
            expected: AtomicUsize::new(0),
        };
        // Before glibc 2.34, threads have a library of their own.
        let threads =
            Library::open(c"libpthread.so.0").and_then(|it| it.address(c"pthread_create"));
        let parts = library.address(c"munmap").into_iter().chain(threads).collect();
        let libc = Self { canaries: functions.iter().map(canary).collect(), functions, parts };
        libc.hook().map(|()| libc)
    }

    pub(super) fn canary(&self) -> Option<&'static AtomicUsize> {
        self.canaries.first().map(|canary| canary.word)
    }

    /// Whether nobody has touched it since the hooks were tested.
    #[inline]
    pub(super) fn is_unchanged(&self) -> bool {
        self.canaries.iter().all(|it| it.word.load(Relaxed) == it.expected.load(SeqCst))
    }

    /// Whether `pages` hold any of the hooked functions.
    pub(super) fn is_within(&self, pages: Span) -> bool {
        self.functions.iter().any(|function| function.code.overlaps(pages))
    }

    /// Hooks whatever is not hooked yet, and tests the result.
    pub(super) fn hook(&self) -> Result<(), String> {
        // A hook cannot find this out for itself.
        host::mprotect_moves_pinned_pages();
        // Another thread or library may be patching too, and code that is half done makes no sense.
        let after_the_other = |_| {
            with_loader_locked(libc::munmap as *const () as usize, |_| ());
            self.try_patch()
        };
        while let Outcome::Changed | Outcome::Busy = self.try_patch().or_else(after_the_other)? {}
        let words: Vec<_> = self.canaries.iter().map(|it| it.word.load(Relaxed)).collect();
        self_test::run().map_err(|name| format!("calls of {name} do not go through libc"))?;
        self.canaries.iter().zip(words).for_each(|(it, word)| it.expected.store(word, SeqCst));
        Ok(())
    }

    /// Nothing is written until every function has been understood.
    fn try_patch(&self) -> Result<Outcome, String> {
        chain::await_neighbour();
        let (mut sites, mut known_stub) = (Vec::new(), None);
        for Function { name, code, is_required } in &self.functions {
            let bytes = bytes_of(*code);
            // Another library's hook ends up in `syscall`, or at a site that the survey finds.
            if arch::is_diverted(&bytes, code.start()) {
                continue;
            }
            if *is_required && !arch::is_legible(&bytes, code.start()) {
                return Err(format!("libc's {name:?} has a breakpoint, or is of an unknown shape"));
            }
            for (index, entrance) in
                arch::entrances(&bytes, code.start(), &[]).into_iter().enumerate()
            {
                match entrance {
                    Entrance::Open { site: Some(site), .. } => sites.push(site),
                    Entrance::Open { .. } if *is_required => {
                        return Err(format!("libc's {name:?} is of an unknown shape"));
                    }
                    Entrance::Hooked { stub, .. } if *name == c"syscall" && index == 0 => {
                        known_stub = Some(stub)
                    }
                    _ => {}
                }
            }
        }
        let chain = chain::find(known_stub)
            .ok_or("another library, or an older pindown, has hooked libc's syscall")?;
        // SAFETY: `arch` found the sites, and libc stays loaded.
        unsafe { patch::divert(chain, &sites, Owner::Libc, false) }.map_err(|cause| {
            format!("libc's code cannot be patched, which takes mprotect and membarrier: {cause}")
        })
    }
}
