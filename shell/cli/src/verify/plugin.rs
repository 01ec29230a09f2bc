//! The cases of code that comes and goes. The loader unloads a plugin with calls of its own.
#![allow(unsafe_code, reason = "loads and unloads a library")]

use std::ffi::{CString, c_void};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use anyhow::Result;

use super::calls::{Unsupported, Way, call, memory_file, require_same_address};
use super::mapping::around_private;
use super::probe::{PAGES, Probe, bytes};

/// A shared library with no code: one page for its headers, and then `PAGES` of zeroed data.
fn library() -> Result<Vec<u8>> {
    const HEADER: u64 = 64;
    const SEGMENT: u64 = 56;
    const DYNAMIC: u64 = HEADER + 3 * SEGMENT;
    const TABLES: u64 = DYNAMIC + 3 * 16;
    const END: u64 = TABLES + 24;
    const DT_STRTAB: u64 = 5;
    const DT_SYMTAB: u64 = 6;
    // The command's own header names this processor and its conventions.
    let mut file = vec![0; HEADER as usize];
    File::open("/proc/self/exe")?.read_exact(&mut file)?;
    file[16..18].copy_from_slice(&libc::ET_DYN.to_ne_bytes());
    // The entry point, and the places of the segments' and the sections' headers.
    file[24..48].copy_from_slice([0, HEADER, 0].map(u64::to_ne_bytes).as_flattened());
    file[54..].copy_from_slice([SEGMENT as u16, 3, 0, 0, 0].map(u16::to_ne_bytes).as_flattened());
    for (kind, start, in_file, in_memory, align) in [
        (libc::PT_LOAD, 0, END, bytes(1 + PAGES) as u64, bytes(1) as u64),
        (libc::PT_DYNAMIC, DYNAMIC, TABLES - DYNAMIC, TABLES - DYNAMIC, 8),
        (libc::PT_GNU_STACK, 0, 0, 0, 16),
    ] {
        file.extend([kind, libc::PF_R | libc::PF_W].map(u32::to_ne_bytes).as_flattened());
        file.extend(
            [start, start, start, in_file, in_memory, align].map(u64::to_ne_bytes).as_flattened(),
        );
    }
    file.extend([DT_STRTAB, TABLES, DT_SYMTAB, TABLES].map(u64::to_ne_bytes).as_flattened());
    // The end of that list, and tables with only their empty entry.
    file.resize(END as usize, 0);
    Ok(file)
}

struct Plugin(NonNull<c_void>);

impl Plugin {
    fn load(path: &CString) -> Result<Self> {
        // SAFETY: the library has no code.
        let handle = NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) });
        Ok(Self(handle.ok_or(Unsupported("dlopen failed".into()))?))
    }

    fn data(&self) -> usize {
        let mut map = std::ptr::null::<usize>();
        // SAFETY: `dlinfo` gives the library's `link_map`, whose first word is its base.
        unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref().map_or(0, |base| base + bytes(1))
        }
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        // SAFETY: nothing points into it.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

pub(super) fn reload(probe: &mut Probe<'_>) -> Result<()> {
    let mut file = memory_file()?;
    file.write_all(&library()?)?;
    let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let plugin = Plugin::load(&path)?;
    let address = plugin.data();
    // SAFETY: the pages are the plugin's, and it has no use for them.
    unsafe { probe.before(address)? };
    drop(plugin);
    let plugin = Plugin::load(&path)?;
    require_same_address(address, plugin.data())?;
    // SAFETY: as above.
    unsafe { probe.after(address) }
}

/// Code that arrives once the pages are cached, and runs before anyone has looked at it, as a constructor does.
pub(super) fn discard_in_new_code(probe: &mut Probe<'_>) -> Result<()> {
    // SAFETY: the range is the case's own.
    around_private(probe, |_, address| unsafe {
        call!(Way::Raw, madvise, SYS_madvise, address, bytes(PAGES), libc::MADV_DONTNEED).map(drop)
    })
}
