//! Which of libc's functions are hooked, and where they are.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use pindown_core::Span;

/// Every glibc has these. `munmap` comes first, for the sake of the canary.
const ALWAYS: [&CStr; 9] = [
    c"munmap",
    c"mmap",
    c"mremap",
    c"madvise",
    c"brk",
    c"shmdt",
    c"shmat",
    c"mprotect",
    c"syscall",
];
/// Older ones lack some of these.
const IF_PRESENT: [&CStr; 4] =
    [c"posix_madvise", c"process_madvise", c"remap_file_pages", c"pkey_mprotect"];
/// No key goes stale without these. They let the program have a userfaultfd of its own, and lock its
/// memory without our tables.
const IF_POSSIBLE: [&CStr; 2] = [c"ioctl", c"mlockall"];

#[derive(Debug)]
pub(super) struct Function {
    pub(super) name: &'static CStr,
    pub(super) code: Span,
    pub(super) is_required: bool,
}

/// A copy of `code`, which belongs to a loaded object.
pub(super) fn bytes_of(code: Span) -> Vec<u8> {
    (code.start()..code.end()).map(byte_at).collect()
}

/// A byte of a loaded object's code.
pub(super) fn byte_at(address: usize) -> u8 {
    // SAFETY: such code is readable. Volatile, since other libraries write it unannounced.
    unsafe { ptr::with_exposed_provenance::<u8>(address).read_volatile() }
}

/// One of glibc's libraries, whatever may stand in front of it in the symbol table.
pub(super) struct Library(*mut c_void);

impl Library {
    /// The one of that name, if it is loaded.
    pub(super) fn open(name: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no code is run. The program must not find our failure in `dlerror`.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!handle.is_null()).then_some(Self(handle)).or_else(|| (libc::dlerror(), None).1)
        }
    }

    /// Where it, or a library that it needs, defines `name`.
    pub(super) fn address(&self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is open. The program must not find our failure in `dlerror`.
        unsafe {
            let address = libc::dlsym(self.0, name.as_ptr()).expose_provenance();
            (address != 0).then_some(address).or_else(|| (libc::dlerror(), None).1)
        }
    }

    pub(super) fn hooked_functions(&self) -> Result<Vec<Function>, String> {
        let mut found = Vec::new();
        for name in ALWAYS.into_iter().chain(IF_PRESENT).chain(IF_POSSIBLE) {
            match self.code(name) {
                Some(code) => {
                    found.push(Function { name, code, is_required: !IF_POSSIBLE.contains(&name) })
                }
                None if ALWAYS.contains(&name) => return Err(format!("libc has no {name:?}")),
                None => {}
            }
        }
        Ok(found)
    }

    fn code(&self, name: &CStr) -> Option<Span> {
        const RTLD_DL_SYMENT: i32 = 1;
        let (address, mut entry) = (self.address(name)?, ptr::null_mut::<c_void>());
        // SAFETY: `dladdr1` points `entry` into the library's symbol table.
        unsafe {
            libc::dladdr1(address as _, &mut mem::zeroed(), &mut entry, RTLD_DL_SYMENT);
            Span::new(address, entry.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize)
        }
    }
}
