//! From libc's functions to working hooks.

use std::ffi::c_long;

use pindown_core::Span;

use super::arch;
use super::chain::{self, Turn};
use super::functions::{self, Function, bytes_of};
use super::objects::{Object, with_loader_locked};
use super::site::{Entrance, Site};
pub(super) use super::survey::survey;
use super::{patch, self_test};
use crate::{Tracker, host};

/// Where the hooks go.
#[derive(Debug)]
pub(super) struct Libc {
    functions: Vec<Function>,
    loader: Object,
    /// Whether the program's `malloc` is libc's own.
    has_own_malloc: bool,
}

impl Libc {
    pub(super) fn locate() -> Result<Self, String> {
        // A thread's last memory calls come after that sanitizer has ended its record of the thread.
        if cfg!(thread_sanitizer) {
            return Err("they would crash in a build for ThreadSanitizer".into());
        }
        let library = functions::Library::open()?;
        let loader = library.address(c"__tls_get_addr").and_then(Object::holding);
        Ok(Self {
            functions: library.hooked_functions()?,
            loader: loader.ok_or("the dynamic loader has no table of its functions")?,
            has_own_malloc: library.provides(c"malloc"),
        })
    }

    /// Where each hooked function starts.
    pub(super) fn entries(&self) -> impl Iterator<Item = usize> {
        self.functions.iter().map(|function| function.code.start())
    }

    /// Whether `pages` hold any of those functions.
    pub(super) fn is_within(&self, pages: Span) -> bool {
        self.functions.iter().any(|function| function.code.overlaps(pages))
    }

    /// Keeps other libraries, threads and copies of pindown from patching libc meanwhile.
    pub(super) fn await_turn() -> Option<Turn> {
        chain::await_turn()
    }

    /// Hooks whatever is not hooked yet, calls `patched`, and tests the result.
    pub(super) fn hook(&self, patched: impl FnOnce()) -> Result<(), String> {
        // A hook cannot find this out for itself.
        host::mprotect_moves_pinned_pages();
        // Another thread or copy of pindown may be patching too, and code that is half done makes no sense.
        let after_the_other = |_| {
            with_loader_locked(|| ());
            self.try_patch()
        };
        while !self.try_patch().or_else(after_the_other)? {}
        patched();
        self_test::run().map_err(|name| format!("calls of {name} do not go through libc"))
    }

    /// Nothing is written until every function has been understood.
    fn try_patch(&self) -> Result<bool, String> {
        let (mut own, mut neighbours, mut known_stub) = (Vec::new(), Vec::new(), None);
        for Function { name, code, is_required } in &self.functions {
            let bytes = bytes_of(*code);
            // Another library's hook ends up in `syscall`. UCX 1.12 and 1.13 have their own instruction
            // for `brk`, which no test could show, since any call of it races with `malloc`.
            if let Some(target) = arch::diversion(&bytes, code.start()) {
                if let Some(object) = Object::holding(target).filter(|_| *name == c"brk") {
                    neighbours = sites_for(libc::SYS_brk, &object)
                        .ok_or("another library's brk is of an unknown shape")?;
                }
                continue;
            }
            if *is_required && !arch::is_legible(&bytes, code.start()) {
                return Err(format!("libc's {name:?} has a breakpoint, or is of an unknown shape"));
            }
            for (index, entrance) in arch::entrances(&bytes, code.start()).into_iter().enumerate() {
                match entrance {
                    Entrance::Open { site: Some(site), .. } => own.push(site),
                    Entrance::Open { .. } if *is_required => {
                        return Err(format!("libc's {name:?} is of an unknown shape"));
                    }
                    Entrance::Hooked { stub } if *name == c"syscall" && index == 0 => {
                        known_stub = Some(stub)
                    }
                    _ => {}
                }
            }
        }

        let mut loaders = Vec::new();
        if known_stub.is_none() && !chain::is_joined() {
            loaders = sites_for(libc::SYS_munmap, &self.loader)
                .filter(|sites| !sites.is_empty())
                .ok_or("the dynamic loader's munmap is of an unknown shape")?;
            // It makes every stack executable for a library that asks for that.
            if host::mprotect_moves_pinned_pages() {
                let sites = sites_for(libc::SYS_mprotect, &self.loader);
                loaders
                    .extend(sites.ok_or("the dynamic loader's mprotect is of an unknown shape")?);
            }
            // Without these, what it maps is merely of unknown origin.
            loaders.extend(sites_for(libc::SYS_mmap, &self.loader).unwrap_or_default());
        }
        let chain = chain::find(known_stub).ok_or("another library has hooked libc's syscall")?;
        // SAFETY: `arch` found the sites, and each list's are in one object.
        unsafe { patch::divert(chain, &[own, loaders, neighbours]) }.map_err(|cause| {
            format!("libc's code cannot be patched, which takes mprotect and membarrier: {cause}")
        })
    }

    /// Whether the hooks see `malloc` get memory.
    pub(super) fn sees_malloc(&self, tracker: &Tracker) -> bool {
        self.has_own_malloc || self_test::sees_malloc(tracker)
    }
}

/// The sites in `object` that make `system_call`, unless one of them cannot be hooked.
fn sites_for(system_call: c_long, object: &Object) -> Option<Vec<Site>> {
    let entrances =
        object.functions().flat_map(|code| arch::entrances(&bytes_of(code), code.start()));
    entrances
        .filter_map(|entrance| match entrance {
            Entrance::Open { number, site } if number == Some(system_call) => Some(site),
            _ => None,
        })
        .collect()
}
