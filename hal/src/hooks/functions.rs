//! Which functions are hooked, and where they are.

use std::ffi::{CStr, c_long, c_void};
use std::{mem, ptr};

use pindown_core::Span;

/// Older versions of glibc lack the ones after this many.
const REQUIRED: usize = 8;

const FUNCTIONS: [(&CStr, c_long); 11] = [
    (c"munmap", libc::SYS_munmap),
    (c"mmap", libc::SYS_mmap),
    (c"mremap", libc::SYS_mremap),
    (c"madvise", libc::SYS_madvise),
    (c"brk", libc::SYS_brk),
    (c"shmdt", libc::SYS_shmdt),
    (c"shmat", libc::SYS_shmat),
    (c"mprotect", libc::SYS_mprotect),
    (c"posix_madvise", libc::SYS_madvise),
    (c"process_madvise", libc::SYS_process_madvise),
    (c"remap_file_pages", libc::SYS_remap_file_pages),
];

pub(super) struct Function {
    pub(super) name: &'static CStr,
    pub(super) system_call: c_long,
    pub(super) code: Span,
}

impl Function {
    pub(super) fn bytes(&self) -> Vec<u8> {
        // SAFETY: libc's code is readable, and stays mapped.
        let byte = |address| unsafe { ptr::with_exposed_provenance::<u8>(address).read_volatile() };
        (self.code.start()..self.code.end()).map(byte).collect()
    }
}

/// libc's own functions, whatever may stand in front of them in the symbol table.
pub(super) fn locate() -> Result<Vec<Function>, String> {
    const RTLD_DL_SYMENT: i32 = 1;
    // SAFETY: with `RTLD_NOLOAD`, no code is run.
    let library =
        unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() {
        return Err("glibc is not loaded as a shared library".into());
    }
    let code = |name: &CStr| {
        // SAFETY: the library is open, and `dladdr1` points `symbol` into its symbol table.
        unsafe {
            let (address, mut symbol) =
                (libc::dlsym(library, name.as_ptr()), ptr::null_mut::<c_void>());
            libc::dladdr1(address, &mut mem::zeroed(), &mut symbol, RTLD_DL_SYMENT);
            Span::new(
                address.expose_provenance(),
                symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize,
            )
        }
    };
    let mut found = Vec::new();
    for (index, (name, system_call)) in FUNCTIONS.into_iter().enumerate() {
        match code(name) {
            Some(code) => found.push(Function { name, system_call, code }),
            None if index < REQUIRED => return Err(format!("libc has no {name:?}")),
            None => {}
        }
    }
    Ok(found)
}

/// Keeps the object that holds this code mapped, even after `dlclose`.
pub(super) fn stay_loaded() {
    // SAFETY: `dladdr` fills `object`, and with `RTLD_NOLOAD` no code is run. For the program
    // itself `dlopen` may fail, but that cannot be unloaded anyway.
    unsafe {
        let mut object: libc::Dl_info = mem::zeroed();
        if libc::dladdr(stay_loaded as *const c_void, &mut object) != 0 {
            libc::dlopen(
                object.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
            libc::dlerror();
        }
    }
}
