//! Keeping registered pages with the parent when it forks.

use std::io;
use std::ops::ControlFlow;
use std::sync::Mutex;

use pindown_core::{Access, Span, Switch};

use super::sys;
use super::{Verbs, returned};
use crate::registrar::is_asked_to_hide;
use crate::system::error::checked;
use crate::system::lock::locked;
use crate::system::memory::{fault_in, pointer_to};
use crate::system::process::PerProcess;
use crate::{Error, Mappings, Pages, host};

/// What keeps a registered page with the parent of a fork.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkSafety {
    /// The kernel gives the child a copy.
    Copied,
    /// libibverbs hides the page from the child, which may then only exec or exit.
    Hidden,
    /// Nothing does, for this reason.
    Unprotected(String),
}

impl ForkSafety {
    /// Switches on libibverbs' protection if the kernel needs it. It may be repeated.
    ///
    /// Opening or adopting a device calls this. It fails after any registration in the process,
    /// so a program that registers memory itself calls it first.
    #[doc(alias = "ibv_fork_init")]
    pub fn init(fork_support: Switch) -> Result<Self, Error> {
        sys::load()?;
        // The library takes no lock of its own.
        static TURN: PerProcess<Mutex<()>> = PerProcess::new();
        let _turn = locked(TURN.get_or_default()?);
        // SAFETY: it only reads.
        match unsafe { sys::ibv_is_fork_initialized() } {
            // Initialising now would hide pages for no gain, and break huge pages.
            sys::IBV_FORK_UNNEEDED => return Ok(Self::Copied),
            sys::IBV_FORK_ENABLED => return Ok(Self::Hidden),
            _ if fork_support == Switch::Off => {
                return Ok(Self::Unprotected("fork_support is off".into()));
            }
            _ => {}
        }
        // SAFETY: it takes no argument, and pindown's calls of it are serialised.
        let Err(cause) = returned(unsafe { sys::ibv_fork_init() }) else { return Ok(Self::Hidden) };
        let remedy = "it has to come before the process's first registration: open pindown earlier, \
                      set RDMAV_FORK_SAFE=1, or use Linux 5.12 or later";
        let error =
            Error::system(format_args!("make verbs fork-safe on {}", host::name()), cause, remedy);
        if fork_support == Switch::On {
            Err(error)
        } else {
            Ok(Self::Unprotected(error.to_string()))
        }
    }
}

/// Whether the library hides what is registered. Under a kernel that copies, it denies doing so
/// even when it does, so this registers the middle of a mapping and sees if that splits it.
pub(super) fn hides_pages(verbs: &Verbs) -> bool {
    let observe = || {
        let page = host::page_size().bytes();
        let scratch = Pages::new(3 * page).ok()?;
        let middle = Span::new(scratch.start().addr().get() + page, page)?;
        let mappings = Mappings::open().ok()?;
        let region = verbs.register_raw(middle, Access::LOCAL_WRITE).ok()?;
        let is_split = mappings.visit(middle, |mapping| ControlFlow::Break(mapping.span == middle));
        // SAFETY: it was just made.
        unsafe { sys::ibv_dereg_mr(region.handle.cast()) };
        is_split.ok()?
    };
    verbs.fork_safety == ForkSafety::Hidden || observe().unwrap_or_else(is_asked_to_hide)
}

/// Hiding splits a mapping. The kernel joins its parts again only if it had been written to before that.
pub(super) fn prepare_to_split(pages: Span) {
    let page = host::page_size();
    for start in [pages.start(), pages.end() - page.bytes()] {
        // The registration finds whatever is wrong with the page.
        let _ = Span::new(start, page.bytes()).map(|it| fault_in(it, page));
    }
}

/// The library counts by address, and so skips a new mapping under a region that is still
/// registered for the old one.
pub(super) fn hide(pages: Span) -> io::Result<()> {
    // SAFETY: it changes no contents in this process.
    match checked(unsafe { libc::madvise(pointer_to(pages), pages.len(), libc::MADV_DONTFORK) }) {
        // Part of a huge page cannot be hidden. The library rounds those ranges outward itself.
        Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(error),
        _ => Ok(()),
    }
}
