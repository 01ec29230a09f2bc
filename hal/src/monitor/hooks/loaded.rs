//! The files of code that are mapped, and reading them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use pindown_core::Span;

use super::judge::{Judgement, judge};
use crate::monitor::code::Image;
use crate::monitor::files::is_the_file;
use crate::monitor::mappings::{List, OWN_RINGS};
use crate::system::descriptor::KeptFile;
use crate::{FileView, Mapping};

/// A private, executable mapping of a file. Code that is made at run time is in shared or anonymous memory.
#[derive(Clone)]
pub(super) struct Code {
    pub(super) span: Span,
    view: FileView,
    pub(super) name: PathBuf,
}

/// All the code that is mapped, unless the list of mappings has more than `most_lines`.
pub(super) fn list(most_lines: usize) -> io::Result<Option<Vec<Code>>> {
    let (mut list, mut all) = (List::open()?, Vec::<Code>::new());
    for _ in 0..most_lines {
        let Some((Mapping { span, file, .. }, name)) = list.next()? else {
            // An emulator's list may show none of the code that it runs.
            let is_true = all.iter().any(|code| code.holds(libc::munmap as *const () as usize));
            return is_true.then_some(Some(all)).ok_or_else(|| io::Error::other("libc is missing"));
        };
        if let Some(view) =
            file.filter(|it| it.is_executable && !it.is_shared && name != b"/dev/zero")
        {
            let mut code = Code { span, view, name: OsStr::from_bytes(name).into() };
            // A change of protection splits a mapping.
            let below = all.pop_if(|last| last.is_beside(&code) && last.span.end() == span.start());
            if let Some(below) = below {
                code.span = below.span.hull(span);
                code.view.is_writable |= below.view.is_writable;
            }
            all.push(code);
        }
    }
    Ok(None)
}

/// Whether the program's io_uring's queues are mapped, or a thread of the kernel's polls one.
pub(super) fn has_ring() -> io::Result<bool> {
    let mut list = List::open()?;
    while let Some((Mapping { file, .. }, name)) = list.next()? {
        let is_ours =
            |view: FileView| OWN_RINGS.try_lock().is_ok_and(|it| it.contains(&view.inode));
        if name == b"anon_inode:[io_uring]" && !file.is_some_and(is_ours) {
            return Ok(true);
        }
    }
    let polls = |thread: fs::DirEntry| {
        fs::read(thread.path().join("comm")).is_ok_and(|it| it.starts_with(b"iou-sqp-"))
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().any(polls))
}

impl Code {
    /// The address that the file's first byte would have.
    pub(super) fn base(&self) -> usize {
        self.view.shift.wrapping_neg() as usize
    }

    /// Whether both are of one file, at one place.
    pub(super) fn is_beside(&self, other: &Self) -> bool {
        let place = |FileView { device, inode, shift, .. }| (device, inode, shift);
        place(self.view) == place(other.view)
    }

    pub(super) fn is_writable(&self) -> bool {
        self.view.is_writable
    }

    pub(super) fn holds(&self, address: usize) -> bool {
        (self.span.start()..self.span.end()).contains(&address)
    }

    /// Whether it is this copy's own shared library, whose calls the tests have surveyed.
    pub(super) fn is_only_pindown(&self) -> bool {
        self.holds(list as *const () as usize) && self.name.ends_with("libpindown.so.1")
    }

    /// The base alone does not say so: in a copy that is loaded a page lower, the variables have that base.
    pub(super) fn is_mapped(&self) -> io::Result<bool> {
        let own = offsets(self.span, self.base());
        let overlaps = |part: &Range<usize>| part.start < own.end && own.start < part.end;
        Ok(self.parts()?.iter().any(|(part, base)| *base == self.base() && overlaps(part)))
    }

    /// Reads the file, which unlike its mapping cannot go meanwhile, and does not make the process larger.
    /// One that was deleted or replaced is read from memory.
    pub(super) fn judge(&self) -> io::Result<Judgement> {
        let from_file = || {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().read(true).custom_flags(flags).open(&self.name).ok();
            let file = KeptFile::new(file.filter(|file| is_the_file(file, self.view))?).ok()?;
            self.judge_in(Image::new(file.get().ok()?).ok()?).ok()
        };
        from_file().map(Ok).unwrap_or_else(|| {
            let memory = KeptFile::new(File::open("/proc/thread-self/mem")?)?;
            self.judge_in(
                Image::new(InMemory { memory, parts: self.parts()?, position: 0 })?
                    .without_sections(),
            )
        })
    }

    fn judge_in(&self, mut image: Image<impl Read + Seek>) -> io::Result<Judgement> {
        if !image.is_loadable() && reading_implies_running() {
            return Ok(Judgement::default());
        }
        judge(&mut image, offsets(self.span, self.base()), self.base())
    }

    /// Each mapping of the file, this one first, as its offsets and what makes them addresses.
    fn parts(&self) -> io::Result<Vec<(Range<usize>, usize)>> {
        let (mut list, mut parts) = (List::open()?, Vec::new());
        while let Some((Mapping { span, file, .. }, _)) = list.next()? {
            let view =
                file.filter(|it| (it.device, it.inode) == (self.view.device, self.view.inode));
            let base = view.map(|view| view.shift.wrapping_neg() as usize);
            parts.extend(base.map(|base| (offsets(span, base), base)));
        }
        parts.sort_by_key(|&(_, base)| base != self.base());
        Ok(parts)
    }
}

fn offsets(span: Span, base: usize) -> Range<usize> {
    span.start().wrapping_sub(base)..span.end().wrapping_sub(base)
}

/// Before Linux 5.8, a program with an executable stack has every mapping executable, data files too.
fn reading_implies_running() -> bool {
    let text = fs::read_to_string("/proc/thread-self/personality").unwrap_or_default();
    i32::from_str_radix(text.trim(), 16).is_ok_and(|flags| flags & libc::READ_IMPLIES_EXEC != 0)
}

/// As much of a file as is mapped.
struct InMemory {
    memory: KeptFile,
    parts: Vec<(Range<usize>, usize)>,
    position: usize,
}

impl Read for InMemory {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let part = self.parts.iter().find(|(offsets, _)| offsets.contains(&self.position));
        let Some((offsets, base)) = part else { return Ok(0) };
        let (most, address) =
            (bytes.len().min(offsets.end - self.position), base.wrapping_add(self.position));
        self.memory
            .get()?
            .read_at(&mut bytes[..most], address as u64)
            .inspect(|len| self.position += len)
    }
}

impl Seek for InMemory {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position as usize,
            SeekFrom::End(0) => {
                self.parts.iter().map(|(offsets, _)| offsets.end).max().unwrap_or(0)
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(self.position as u64)
    }
}
