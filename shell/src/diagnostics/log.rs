//! The log that a user can switch on without the program's help.
//!
//! Every line also goes to the `log` crate, whose logger is the program's.

use std::ffi::OsString;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use log::{Level, LevelFilter};
use pindown_hal::{Output, host, launcher};

/// The name that stands for standard error, in the place of a path.
pub(crate) const STANDARD_ERROR: &str = "stderr";

/// The hashes of the warnings that have been written, with the id of the process. It takes no lock,
/// which a fork could copy. Relaxed: they guard no memory.
static WARNED: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];

#[derive(Clone, Debug)]
pub(crate) struct Log {
    level: LevelFilter,
    /// `None` for standard error.
    file: Option<PathBuf>,
}

impl Log {
    pub(crate) fn new(level: LevelFilter, file: &Path) -> Self {
        Self { level, file: (level != LevelFilter::Off).then(|| destination(file)).flatten() }
    }

    pub(crate) fn is_on(&self, level: Level) -> bool {
        level <= self.level
    }

    pub(crate) fn say(&self, level: Level, message: impl Display) {
        log::log!(level, "{message}");
        self.write(level, message);
    }

    /// Writes to this log alone. A warning is written only the first time.
    pub(crate) fn write(&self, level: Level, message: impl Display) {
        if self.is_on(level) {
            let message = message.to_string();
            if level > Level::Warn || is_new(&message) {
                self.write_line(level, &message);
            }
        }
    }

    /// Writes whatever the level is, about something else that the user has asked for.
    pub(crate) fn complain(&self, message: impl Display) {
        Self { level: LevelFilter::Error, file: self.file.clone() }.say(Level::Error, message);
    }

    fn write_line(&self, level: Level, message: &str) {
        let rank = launcher::rank().map_or("-".into(), |rank| rank.to_string());
        let (host, level) = (host::name(), level.as_str().to_ascii_lowercase());
        let line = format!("pindown [{host} pid {} rank {rank}] {level}: {message}", process::id());
        let line = printable(&line) + "\n";
        let to_file = self
            .file
            .as_deref()
            .map(|path| Output::Append(path).write(&line).map_err(|it| (path, it)));
        if let Some(Err((path, cause))) = &to_file {
            let message = format!("cannot write the log to {path:?}: {cause}; check log_file");
            Self { level: self.level, file: None }.write(Level::Error, message);
        }
        if !matches!(to_file, Some(Ok(()))) {
            // There is nobody else to tell.
            let _ = Output::StandardError.write(&line);
        }
    }
}

fn is_new(message: &str) -> bool {
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((process::id(), message)) | 1;
    let claim = |entry: &AtomicU64| match entry.compare_exchange(0, hash, Relaxed, Relaxed) {
        Ok(_) => Some(true),
        Err(other) => (other == hash).then_some(false),
    };
    WARNED.iter().find_map(claim).unwrap_or(false)
}

/// The file that `pattern` names for this process, or `None` for standard error.
pub(crate) fn destination(pattern: &Path) -> Option<PathBuf> {
    (pattern != Path::new(STANDARD_ERROR)).then_some(())?;
    let (mut path, mut rest) = (Vec::new(), pattern.as_os_str().as_bytes());
    while let Some(&byte) = rest.split_off_first() {
        let value = match (byte, rest.first()) {
            (b'%', Some(b'p')) => process::id().to_string(),
            (b'%', Some(b'r')) => launcher::rank().unwrap_or(0).to_string(),
            (b'%', Some(b'h')) => host::name(),
            (b'%', Some(b'%')) => "%".into(),
            _ => {
                path.push(byte);
                continue;
            }
        };
        path.extend(value.bytes());
        rest = &rest[1..];
    }
    // The program may change its directory later.
    let path = PathBuf::from(OsString::from_vec(path));
    Some(std::path::absolute(&path).unwrap_or(path))
}

pub(crate) fn printable(text: &str) -> String {
    pindown_core::unstable::Printable(text).to_string()
}
