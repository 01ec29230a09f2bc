//! Showing a process's state to its user's other processes.
//!
//! The text lies in a memfd, which others open through `/proc`. So the kernel lets only the same user
//! read it, and it goes with the process however that ends. Its first and last lines are the number
//! of the edition, which tells a reader that it has read a whole one.
#![allow(unsafe_code, reason = "writes to a descriptor whose identity it has checked")]

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::fs::{MemfdFlags, Mode, SeekFrom};

use crate::Error;
use crate::system::descriptor::KeptFile;
use crate::system::fork::{HeldForks, Uninherited};
use crate::system::last_thread::exit_if_alone;
use crate::system::lock::{after, sleep, wake_one};
use crate::system::output::write_all;
use crate::system::streams::above_standard_streams;
use crate::system::thread::Thread;

const NAME: &str = "pindown-report";
const LONGEST_TEXT: u64 = 4 << 20;

/// A thread that keeps some text up to date, until this is dropped. A forked child must not drop it.
pub struct Publisher {
    thread: Option<Thread>,
    /// 1 once the thread is to stop. `SeqCst` costs nothing at this rate.
    stop: Arc<AtomicU32>,
}

impl Publisher {
    /// How often the text is made anew.
    pub const PERIOD: Duration = Duration::from_millis(500);

    /// Publishes what `text` returns, now and once in each period.
    pub fn start(text: impl Fn() -> Option<String> + Send + 'static) -> Result<Self, Error> {
        let failure =
            |cause| Error::system("publish the report", cause, "raise ulimit -n and ulimit -u");
        let (stop, mut file) = (Arc::new(AtomicU32::new(0)), make_file().map_err(failure)?);
        let word = Arc::clone(&stop);
        let publish = move || {
            let mut is_exiting = false;
            for edition in (0_u64..).take_while(|_| word.load(SeqCst) == 0) {
                if !file.identity.is_current()
                    && let Ok(new) = make_file()
                {
                    file = new;
                }
                // After a failure, readers have the last edition.
                let _ = text().map(|text| write(&file, &format!("{edition}\n{text}\n{edition}\n")));
                is_exiting = is_exiting || exit_if_alone();
                let _ = sleep(&word, 0, Some(&after(Self::PERIOD)));
            }
        };
        // Of the threads with this name, one ends the process when the program's have all ended.
        Ok(Self { thread: Some(Thread::spawn(c"pindown-keeper", publish).map_err(failure)?), stop })
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.stop.store(1, SeqCst);
        wake_one(&self.stop);
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

impl std::fmt::Debug for Publisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}

fn make_file() -> io::Result<Uninherited> {
    above_standard_streams(|| {
        let forks = HeldForks::new();
        let file = rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?;
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        Ok(Uninherited::new(KeptFile::new(file)?, &forks))
    })
}

fn write(file: &Uninherited, text: &str) -> io::Result<()> {
    // A copy cannot become another file between the check and the write.
    // SAFETY: the number is not -1, and copying one that is closed only fails.
    let original = unsafe { BorrowedFd::borrow_raw(file.identity.checked()?) };
    let _forks = HeldForks::new();
    let copy = File::from(rustix::io::fcntl_dupfd_cloexec(original, file.identity.number())?);
    let status = copy.metadata()?;
    if file.identity.inode() != Some((status.dev(), status.ino())) {
        return Ok(());
    }
    rustix::fs::seek(&copy, SeekFrom::Start(0))?;
    write_all(std::os::fd::AsFd::as_fd(&copy), text)?;
    copy.set_len(text.len() as u64)
}

/// What one of this user's processes publishes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Publication {
    /// The process's id, as the caller's `/proc` has it.
    pub pid: u32,
    path: PathBuf,
}

impl Publication {
    /// Those of every process of this user that can be seen.
    pub fn all() -> io::Result<Vec<Self>> {
        let (user, link) =
            (rustix::process::geteuid().as_raw(), format!("/memfd:{NAME} (deleted)"));
        let of_process = |process: fs::DirEntry| {
            let pid = process.file_name().to_str()?.parse().ok()?;
            // The first thread has no descriptors once it has ended.
            let tables = fs::read_dir(process.path().join("task")).ok()?.flatten().take(4);
            let files =
                tables.filter_map(|it| fs::read_dir(it.path().join("fd")).ok()).flatten().flatten();
            let is_ours = |path: &PathBuf| {
                fs::read_link(path).is_ok_and(|it| it == Path::new(&link))
                    && path.metadata().is_ok_and(|it| it.uid() == user)
            };
            Some(Self { pid, path: files.map(|it| it.path()).find(is_ours)? })
        };
        let mut all: Vec<_> = fs::read_dir("/proc")?.flatten().filter_map(of_process).collect();
        all.sort();
        Ok(all)
    }

    /// The number of the latest edition, and its text. `None` if it is being written, or has gone.
    pub fn read(&self) -> Option<(u64, String)> {
        // The number may by now be that of any file, such as a pipe whose data is not ours to take.
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(&self.path).ok()?;
        let own = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
        fs::read_link(&own).ok().filter(|it| it.to_string_lossy().contains(NAME))?;
        let mut all = String::new();
        File::open(own).ok()?.take(LONGEST_TEXT).read_to_string(&mut all).ok()?;
        let (first, rest) = all.split_once('\n')?;
        let (text, last) = rest.strip_suffix('\n')?.rsplit_once('\n')?;
        Some((first.parse().ok().filter(|_| first == last)?, text.into()))
    }
}
