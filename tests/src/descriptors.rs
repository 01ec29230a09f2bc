//! Treating file descriptors as a careless program does.

use std::fs;

/// The numbers that are open.
pub fn open_descriptors() -> Vec<i32> {
    // SAFETY: it only asks.
    (0..1024).filter(|&number| unsafe { libc::fcntl(number, libc::F_GETFD) } >= 0).collect()
}

/// Closes every descriptor above 2, as a daemon does, and gives each number to one file of its own.
/// The result checks that the file is still there and untouched.
pub fn take_over_descriptors() -> impl Fn() {
    let numbers: Vec<_> = open_descriptors().into_iter().filter(|&number| number > 2).collect();
    // SAFETY: only pindown has descriptors here, and it has to cope.
    let file = unsafe {
        let file = libc::memfd_create(c"log".as_ptr(), 0);
        assert_eq!(libc::pwrite(file, c"log".as_ptr().cast(), 3, 0), 3);
        numbers.iter().for_each(|&number| assert_eq!(libc::dup2(file, number), number));
        file
    };
    assert!(!numbers.is_empty());
    move || {
        for &number in numbers.iter().chain([&file]) {
            assert_eq!(fs::read(format!("/proc/self/fd/{number}")).unwrap(), b"log");
            // SAFETY: it only asks.
            assert_eq!(unsafe { libc::lseek(number, 0, libc::SEEK_CUR) }, 0);
        }
    }
}
