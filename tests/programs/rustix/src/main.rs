//! Maps, discards and unmaps memory with `rustix`, which enters the kernel without libc.

use std::ffi::c_void;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[link(name = "check")]
unsafe extern "C" {
    #[link_name = "use"]
    fn use_buffer(address: *mut c_void, length: usize);
    fn finish();
}

fn main() -> rustix::io::Result<()> {
    const LENGTH: usize = 1 << 16;
    // A call with no argument, which in a debug build leaves a hook the least room.
    std::hint::black_box(rustix::process::getpid());
    // SAFETY: the pages are this program's own.
    unsafe {
        for _ in 0..25 {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            let buffer =
                mm::mmap_anonymous(std::ptr::null_mut(), LENGTH, rights, MapFlags::PRIVATE)?;
            use_buffer(buffer, LENGTH);
            mm::madvise(buffer, LENGTH, Advice::LinuxDontNeed)?;
            use_buffer(buffer, LENGTH);
            mm::munmap(buffer, LENGTH)?;
        }
        finish();
    }
    Ok(())
}
