//! A larger stack for the calls that open things, which a user-level thread's would not hold.
//!
//! They go through libibverbs, the dynamic loader and parsers, whose frames are not ours to shrink.
#![allow(unsafe_code, reason = "switches stacks")]

/// Runs `work` on the caller's stack if that is known to be large enough, and otherwise on a new one.
///
/// So a thread with an ordinary stack never leaves it, which its runtime may rely on.
pub fn with_ample_stack<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut outcome) = (Some(work), None);
    // Through a pointer, so that its frame is not made part of this one.
    run(std::hint::black_box(&mut || outcome = work.take().map(|work| work())));
    outcome.unwrap_or_else(|| unreachable!("`run` has called the closure"))
}

#[cfg(not(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64"))))]
fn run(work: &mut dyn FnMut()) {
    work();
}

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
use switching::run;

#[cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod switching {
    use std::cell::Cell;
    use std::mem::{self, MaybeUninit};
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
    use std::ptr;

    use pindown_core::Span;

    use crate::system::raw::protect;
    use crate::system::thread::Uncancellable;
    use crate::{Pages, host};

    const AMPLE: usize = 256 << 10;

    /// How much of the calling thread's own stack is left, if that is the one in use.
    fn room() -> Option<usize> {
        thread_local! {
            /// Kept, since for the first thread glibc reads the list of all mappings.
            static STACK: Cell<Option<Span>> = const { Cell::new(None) };
        }
        let stack = STACK.get().or_else(own_stack).inspect(|&stack| STACK.set(Some(stack)))?;
        (&raw const stack).addr().checked_sub(stack.start()).filter(|&room| room < stack.len())
    }

    fn own_stack() -> Option<Span> {
        let (mut attributes, mut lowest, mut len) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
        // SAFETY: the attributes are used only once they have been filled.
        unsafe {
            (libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0)
                .then_some(())?;
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut lowest, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
        Span::new(lowest.addr(), len)
    }

    pub(super) fn run(work: &mut dyn FnMut()) {
        extern "C" fn start(task: *mut &mut dyn FnMut()) {
            // SAFETY: it is the closure from below, whose thread is waiting.
            unsafe { (*task)() }
        }
        let (_uncancellable, page) = (Uncancellable::new(), host::page_size().bytes());
        let is_short = room().is_none_or(|room| room < AMPLE / 2);
        // Without the memory, the caller's stack may still do.
        let Some(stack) = is_short.then(|| Pages::new(page + AMPLE).ok()).flatten() else {
            return work();
        };
        let mut outcome = Ok(());
        let mut task: &mut dyn FnMut() =
            &mut || outcome = catch_unwind(AssertUnwindSafe(&mut *work));
        // SAFETY: the pages are ours: a guard, the stack, and at the top two contexts. glibc passes
        // a pointer whole on these processors, and no panic leaves `start`.
        unsafe {
            let _ =
                Span::new(stack.span().start(), page).map(|guard| protect(guard, libc::PROT_NONE));
            let bottom = stack.start().as_ptr().add(page);
            let there = bottom.add(AMPLE).cast::<libc::ucontext_t>().sub(2);
            libc::getcontext(there);
            (*there).uc_link = there.add(1);
            (*there).uc_stack.ss_sp = bottom.cast();
            (*there).uc_stack.ss_size = there.addr() - bottom.addr();
            let start = mem::transmute::<extern "C" fn(_), extern "C" fn()>(start);
            libc::makecontext(there, start, 1, &raw mut task);
            if libc::swapcontext(there.add(1), there) != 0 {
                task();
            }
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }
}
