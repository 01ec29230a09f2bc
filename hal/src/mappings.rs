//! What the kernel has mapped where.
#![allow(unsafe_code, reason = "makes the PROCMAP_QUERY ioctl")]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;

use pindown_core::Span;

use crate::Error;
use crate::error::checked;

/// Not `/proc/self`, whose maps are empty once the first thread has exited.
const PATH: &str = "/proc/thread-self/maps";
/// The file that stands behind anonymous huge pages. Nobody else can reach it.
const HUGE_ANONYMOUS: &[u8] = b"/anon_hugepage (deleted)";

/// One mapping of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mapping {
    /// All of it.
    pub span: Span,
    /// Whether it is private and anonymous, so that only this process can take its pages away.
    pub is_private: bool,
    /// Whether it is anything but `PROT_NONE`.
    pub is_accessible: bool,
}

/// Looks mappings up: in logarithmic time from Linux 6.11, and before that by reading their list.
#[derive(Debug)]
pub struct Mappings {
    /// Open if the kernel answers queries.
    queries: Option<File>,
}

#[derive(Default)]
#[repr(C)]
struct ProcmapQuery {
    size: u64,
    query_flags: u64,
    query_addr: u64,
    vma_start: u64,
    vma_end: u64,
    vma_flags: u64,
    vma_page_size: u64,
    vma_offset: u64,
    inode: u64,
    device: [u32; 2],
    vma_name_size: u32,
    build_id_size: u32,
    vma_name_addr: u64,
    build_id_addr: u64,
}

impl Mappings {
    /// It describes the process that opened it, and not a forked child.
    pub fn open() -> Result<Self, Error> {
        let file = File::open(PATH)
            .map_err(|cause| Error::system(format_args!("open {PATH}"), cause, "mount /proc"))?;
        Ok(Self { queries: query(&file, 0).is_ok().then_some(file) })
    }

    /// Shows `visit` each mapping that overlaps `span`, in order, until it breaks.
    pub fn visit<B>(
        &self,
        span: Span,
        mut visit: impl FnMut(Mapping) -> ControlFlow<B>,
    ) -> io::Result<Option<B>> {
        let mut step = |mapping: Mapping| {
            if mapping.span.overlaps(span) {
                visit(mapping).map_break(Some)?;
            }
            if mapping.span.end() >= span.end() {
                ControlFlow::Break(None)
            } else {
                ControlFlow::Continue(())
            }
        };
        if let Some(file) = &self.queries {
            let mut address = span.start();
            while let Some(mapping) = query(file, address)? {
                address = mapping.span.end();
                if let ControlFlow::Break(answer) = step(mapping) {
                    return Ok(answer);
                }
            }
            return Ok(None);
        }

        let (mut reader, mut line) =
            (BufReader::with_capacity(2048, File::open(PATH)?), Vec::new());
        while reader.read_until(b'\n', &mut line)? != 0 {
            if let ControlFlow::Break(answer) =
                step(parse(&line).ok_or(io::ErrorKind::InvalidData)?)
            {
                return Ok(answer);
            }
            line.clear();
        }
        Ok(None)
    }
}

/// The mapping at `address`, or else the next.
fn query(file: &File, address: usize) -> io::Result<Option<Mapping>> {
    const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<ProcmapQuery>(b'f' as u32, 17);
    const ACCESSIBLE: u64 = 0b111;
    const SHARED: u64 = 0x8;
    const COVERING_OR_NEXT: u64 = 0x10;

    let ask = |name: &mut [u8]| {
        let mut query = ProcmapQuery {
            size: size_of::<ProcmapQuery>() as u64,
            query_flags: COVERING_OR_NEXT,
            query_addr: address as u64,
            vma_name_size: name.len() as u32,
            vma_name_addr: if name.is_empty() {
                0
            } else {
                name.as_mut_ptr().expose_provenance() as u64
            },
            ..ProcmapQuery::default()
        };
        // SAFETY: the kernel writes only to `query` and to `name`, whose size it is told.
        checked(unsafe { libc::ioctl(file.as_raw_fd(), PROCMAP_QUERY, &mut query) }).map(|_| query)
    };
    let found = match ask(&mut []) {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(None),
        found => found?,
    };
    let is_anonymous = || {
        let mut name = [0; HUGE_ANONYMOUS.len() + 1];
        found.inode == 0 && found.device == [0, 0]
            || found.vma_page_size >= 1 << 16
                && ask(&mut name).is_ok()
                && name.starts_with(HUGE_ANONYMOUS)
    };
    let span = Span::between(found.vma_start as usize, found.vma_end as usize);
    Ok(span.map(|span| Mapping {
        span,
        is_private: found.vma_flags & SHARED == 0 && is_anonymous(),
        is_accessible: found.vma_flags & ACCESSIBLE != 0,
    }))
}

/// Reads `start-end rwxp offset major:minor inode name`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
    let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?.trim_ascii());
    let name = fields.next().unwrap_or_default().trim_ascii();
    let is_anonymous = device == b"00:00" && inode == b"0" || name == HUGE_ANONYMOUS;
    Some(Mapping {
        span: Span::between(start?, end?)?,
        is_private: rights.ends_with(b"p") && is_anonymous,
        is_accessible: !rights.starts_with(b"---"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_is_told_apart() {
        let kind =
            |line: &[u8]| parse(line).map(|mapping| (mapping.is_private, mapping.is_accessible));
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

    #[test]
    fn the_list_and_the_query_agree() -> Result<(), Box<dyn std::error::Error>> {
        let kinds = |mappings: Mappings, span| {
            mappings.visit(span, |found| {
                ControlFlow::Break((found.is_private, found.span.covers(span)))
            })
        };
        let heap = Box::new(0_u8);
        for (address, is_private) in [(&raw const *heap, true), (PATH.as_ptr(), false)] {
            let span = Span::new(address.addr(), 1).ok_or("a span")?;
            assert_eq!(kinds(Mappings::open()?, span)?, Some((is_private, true)));
            assert_eq!(kinds(Mappings { queries: None }, span)?, Some((is_private, true)));
        }
        Ok(())
    }
}
