//! What a segment is called on this host, and opening that name safely.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fmt, io};

use pindown_core::shared::{Backing, SegmentDescriptor};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::shm;

use super::FileSystem;
use crate::system::descriptor::KeptFile;
use crate::system::streams::above_standard_streams;
use crate::{Error, error, host};

/// Where Linux keeps the objects of `shm_open`.
const POSIX_DIRECTORY: &str = "/dev/shm";
const SYSV_MARK: &str = "+sysv";
const LONGEST_NAME: usize = 80;

/// The name of a segment: a file for `mmap`, an object for `posix`, and for `sysv` a small file
/// that holds its id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    path: PathBuf,
    backing: Backing,
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn prefix() -> String {
    format!("pindown.{}.", user())
}

/// Every byte that could mean something in a path becomes `%XX`.
fn escaped(text: &str, also_plain: &[u8]) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric()
        || b"_-".contains(&byte)
        || also_plain.contains(&byte)
    {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

/// Whether no other kernel has the file system of `path`, so that each host name there is this host's.
fn is_local(path: &Path) -> bool {
    let system = path.parent().and_then(|it| FileSystem::of_file(&File::open(it).ok()?).ok());
    system.is_some_and(|it| it.is_in_ordinary_memory || it.page_size != host::page_size())
}

fn refusal(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

impl Location {
    /// `DIRECTORY/pindown.UID.JOB/NAME.HOST`, or for `posix` the object `/pindown.UID.JOB.NAME.HOST`.
    pub fn new(backing: Backing, directory: &Path, job: &str, name: &str) -> Result<Self, Error> {
        let [job, name] = [("job", job), ("name", name)].map(|(what, text)| match escaped(text, b"") {
            plain if (1..=LONGEST_NAME).contains(&plain.len()) => Ok(plain),
            _ => Err(error!(InvalidInput, "the {what} {text:?} must have 1 to {LONGEST_NAME} bytes, where all but letters, \
                 digits, - and _ count three times")),
        });
        let (job, name, node) = (prefix() + &job?, name?, escaped(&host::name(), b"."));
        let directory = std::path::absolute(directory).map_err(|cause| {
            error!(InvalidInput, "{directory:?} is no directory: {cause}", "change shm_directory")
        })?;
        let path = match backing {
            Backing::Posix => format!("/{job}.{name}.{node}").into(),
            Backing::Sysv => directory.join(job).join(format!("{name}{SYSV_MARK}.{node}")),
            _ => directory.join(job).join(format!("{name}.{node}")),
        };
        let location = Self { path, backing };
        location.descriptor(backing, 0, [0; 2]).map(|_| location)
    }

    pub(super) fn of(descriptor: &SegmentDescriptor) -> Self {
        let path = PathBuf::from(OsStr::from_bytes(descriptor.path()));
        // A POSIX object too may stand for a SysV segment.
        let is_object = path.parent() == Some(Path::new("/"));
        Self { path, backing: if is_object { Backing::Posix } else { descriptor.backing() } }
    }

    pub(super) fn descriptor(
        &self,
        backing: Backing,
        size: usize,
        identity: [u64; 2],
    ) -> Result<SegmentDescriptor, Error> {
        SegmentDescriptor::new(backing, size as u64, identity, self.path.as_os_str().as_bytes())
            .ok_or_else(|| {
                error!(InvalidInput, "{self} is too long a path", "choose a shorter shm_directory")
            })
    }

    /// This user's segments on this host that are POSIX objects or lie under `directories`.
    pub fn list(directories: &[PathBuf]) -> Vec<Self> {
        let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
        let (prefix, node) = (prefix(), escaped(&host::name(), b"."));
        let ours = |directory| {
            entries(directory).filter(|it| it.file_name().as_bytes().starts_with(prefix.as_bytes()))
        };
        let is_file = |entry: &fs::DirEntry| entry.file_type().is_ok_and(|it| it.is_file());
        let objects = ours(Path::new(POSIX_DIRECTORY)).filter(is_file);
        let objects = objects
            .map(|it| Self { path: Path::new("/").join(it.file_name()), backing: Backing::Posix });
        let files = directories.iter().flat_map(|it| ours(it)).flat_map(|job| entries(&job.path()));
        // In a directory that hosts share, another host's locks may not show.
        let files = files.filter(is_file).filter_map(|file| {
            let whole = file.file_name().into_string().ok()?;
            let (name, _) =
                whole.split_once('.').filter(|it| it.1 == node || is_local(&file.path()))?;
            let is_sysv = name.ends_with(SYSV_MARK);
            Some(Self {
                path: file.path(),
                backing: if is_sysv { Backing::Sysv } else { Backing::Mmap },
            })
        });
        let mut all: Vec<_> = objects.chain(files).collect();
        all.sort();
        all.dedup();
        all
    }

    /// The same segment under another of this host's names, as a container has, if there is one.
    pub(super) fn namesake(&self) -> Option<Self> {
        let (own, is_posix) = (self.path.file_name()?.to_str()?, self.backing == Backing::Posix);
        let directory = if is_posix { Path::new(POSIX_DIRECTORY) } else { self.path.parent()? };
        let stem: String = own.split_inclusive('.').take(if is_posix { 4 } else { 1 }).collect();
        let is_namesake = |entry: &fs::DirEntry| {
            entry.file_name().to_str().is_some_and(|it| it != own && it.starts_with(&stem))
                && entry.metadata().is_ok_and(|it| it.is_file() && it.uid() == user())
        };
        let other = fs::read_dir(directory)
            .ok()?
            .flatten()
            .find(is_namesake)
            .filter(|it| is_local(&it.path()))?;
        Some(Self { path: self.path.with_file_name(other.file_name()), backing: self.backing })
    }

    /// What the segment is made of.
    pub fn backing(&self) -> Backing {
        self.backing
    }

    /// The file, or the object's name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory whose file system holds the name.
    pub fn file_system(&self) -> &Path {
        let above_job =
            self.path.parent().and_then(Path::parent).filter(|_| self.backing != Backing::Posix);
        above_job.unwrap_or(Path::new(POSIX_DIRECTORY))
    }

    /// The job's directory, if nobody else can change it.
    fn directory(&self, creates: bool) -> io::Result<(File, &OsStr)> {
        let (path, name) =
            self.path.parent().zip(self.path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        match creates.then(|| DirBuilder::new().mode(0o700).create(path)) {
            Some(Err(error)) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let directory = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW)
            .open(path)?;
        let status = directory.metadata()?;
        if status.uid() != user() || status.mode() & 0o022 != 0 {
            return Err(refusal(
                "its directory belongs to another user, or others may write there",
            ));
        }
        Ok((directory, name))
    }

    /// Opens the file, if it is this user's alone. With `creates`, the file has to be new.
    pub(super) fn open(&self, creates: bool) -> io::Result<KeptFile> {
        above_standard_streams(|| KeptFile::new(self.open_anywhere(creates)?))
    }

    fn open_anywhere(&self, creates: bool) -> io::Result<File> {
        let creation = if creates { OFlags::CREATE | OFlags::EXCL } else { OFlags::empty() };
        let caution = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let (flags, mode) = (creation | caution | OFlags::RDWR, Mode::RUSR | Mode::WUSR);
        let file = File::from(if self.backing == Backing::Posix {
            shm::open(&self.path, shm::OFlags::from_bits_retain(flags.bits()), mode)?
        } else {
            let (directory, name) = self.directory(creates)?;
            rustix::fs::openat(directory, name, flags, mode)?
        });
        let status = file.metadata()?;
        if !status.is_file()
            || status.uid() != user()
            || status.nlink() > 1
            || status.mode() & 0o077 != 0
        {
            return Err(refusal(
                "it belongs to another user, is open to others, or is no plain file",
            ));
        }
        Ok(file)
    }

    /// Removes the name, and the job's directory if that leaves it empty.
    pub(super) fn unlink(&self) -> io::Result<()> {
        if self.backing == Backing::Posix {
            return Ok(shm::unlink(&self.path)?);
        }
        let (directory, name) = self.directory(false)?;
        rustix::fs::unlinkat(directory, name, AtFlags::empty())?;
        self.path.parent().map(fs::remove_dir);
        Ok(())
    }

    pub(super) fn failure(&self, action: &str, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::NotFound => error!(
                NotFound,
                "cannot {action} {self}: it is gone, or on another host",
                "attach while its maker has it open"
            ),
            _ if cause.raw_os_error() == Some(libc::EBADF) => Error::system(
                format_args!("{action} {self}"),
                cause,
                "leave pindown's file descriptors open",
            ),
            _ => Error::system(
                format_args!("{action} {self}"),
                cause,
                "remove what is in the way, or choose another job, shm_directory or shm_backend",
            ),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.path)
    }
}
