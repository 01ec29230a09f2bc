//! Reading the kernel's list of all mappings.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use pindown_core::Span;

use super::{FileView, HUGE_ANONYMOUS, Mapping, PATH};
use crate::system::thread::Uncancellable;

/// The mappings in order. Once it is open, it allocates nothing.
pub(crate) struct List {
    reader: BufReader<File>,
    line: Vec<u8>,
    /// Last, since closing is a cancellation point like opening and reading.
    _uncancellable: Uncancellable,
}

impl List {
    pub(crate) fn open() -> io::Result<Self> {
        let _uncancellable = Uncancellable::new();
        // The kernel may write each byte of a path as four.
        let line = Vec::with_capacity(4 * libc::PATH_MAX as usize + 256);
        let open = |path| File::open(path).map(|file| BufReader::with_capacity(2048, file));
        // It is the only one that an emulator translates.
        let mut reader = open("/proc/self/maps").or_else(|_| open(PATH))?;
        if !matches!(reader.fill_buf(), Ok([_, ..])) {
            drop(reader);
            reader = open(PATH)?;
        }
        Ok(Self { reader, line, _uncancellable })
    }

    /// The next mapping, and its name.
    pub(crate) fn next(&mut self) -> io::Result<Option<(Mapping, &[u8])>> {
        self.line.clear();
        match self.reader.read_until(b'\n', &mut self.line)? {
            0 => Ok(None),
            _ => Ok(Some(parse_mapping(&self.line).ok_or(io::ErrorKind::InvalidData)?)),
        }
    }
}

/// Reads a line of `/proc/self/maps`: `start-end rwxp offset major:minor inode name`.
pub fn parse_mapping(line: &[u8]) -> Option<(Mapping, &[u8])> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
    let mut field = || str::from_utf8(fields.next()?.trim_ascii()).ok();
    let (rights, offset, (major, minor), inode) =
        (field()?, field()?, field()?.split_once(':')?, field()?.parse().ok()?);
    let [offset, major, minor] = [offset, major, minor].map(|it| u64::from_str_radix(it, 16).ok());
    let (name, span) =
        (fields.next().unwrap_or_default().trim_ascii(), Span::between(start?, end?)?);
    let view = FileView {
        device: libc::makedev(major? as u32, minor? as u32),
        inode,
        shift: offset?.wrapping_sub(span.start() as u64),
        is_shared: !rights.ends_with('p'),
        is_writable: rights.contains('w'),
        is_executable: rights.contains('x'),
    };
    let is_private = !view.is_shared && ((view.device, inode) == (0, 0) || name == HUGE_ANONYMOUS);
    let (is_accessible, file) = (!rights.starts_with("---"), (!is_private).then_some(view));
    let mapping = Mapping { span, is_private, is_accessible, file };
    Some((mapping, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_is_told_apart() {
        let kind = |line: &[u8]| {
            parse_mapping(line).map(|(mapping, _)| (mapping.is_private, mapping.is_accessible))
        };
        assert_eq!(kind(b"1000-3000 rw-p 00000000 00:00 0 \n"), Some((true, true)));
        assert_eq!(kind(b"1000-3000 rw-p 00000000 00:00 0      [heap]\n"), Some((true, true)));
        assert_eq!(kind(b"1000-3000 ---p 00000000 00:00 0\n"), Some((true, false)));
        assert_eq!(
            kind(b"1000-3000 rw-p 00000000 00:0f 91   /anon_hugepage (deleted)\n"),
            Some((true, true))
        );
        assert_eq!(
            kind(b"1000-3000 rw-s 00000000 00:01 0    /SYSV00000000 (deleted)\n"),
            Some((false, true))
        );
        assert_eq!(kind(b"1000-3000 rw-p 00000000 fe:00 17   /a b\xff\n"), Some((false, true)));
        assert_eq!(kind(b"nonsense\n"), None);
    }
}
