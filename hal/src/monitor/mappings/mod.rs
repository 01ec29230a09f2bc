//! What the kernel has mapped where.

mod census;
mod list;
mod query;
mod search;

pub use census::Census;
pub(crate) use list::List;
pub use list::parse_mapping;

use std::fs::{self, File};
use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Mutex;

use pindown_core::Span;

use crate::Error;
use crate::system::descriptor::KeptFile;
use search::Search;

/// Not `/proc/self`, whose maps are empty once the first thread has exited.
const PATH: &str = "/proc/thread-self/maps";
/// The file that stands behind anonymous huge pages. Nobody else can reach it.
pub(crate) const HUGE_ANONYMOUS: &[u8] = b"/anon_hugepage (deleted)";

/// The inodes of the rings whose queues a loopback has mapped.
pub(crate) static OWN_RINGS: Mutex<Vec<u64>> = Mutex::new(Vec::new());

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
    /// What it shows, unless it is private and anonymous. Only [`Mappings::visit_files`] always gives it.
    pub file: Option<FileView>,
}

/// Which part of which file a mapping shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FileView {
    /// The file system's number.
    pub device: u64,
    /// The file's number there.
    pub inode: u64,
    /// What is added to an address to get its position in the file. It wraps.
    pub shift: u64,
    /// Whether its pages are the file's own, and never copies.
    pub is_shared: bool,
    /// Whether the process may write to it.
    pub is_writable: bool,
    /// Whether the process may run it.
    pub is_executable: bool,
}

/// The link in `/proc` to the file of the mapping `span`.
pub(crate) fn link_of(span: Span) -> io::Result<PathBuf> {
    // Not `/proc/self`, which has no links once the first thread has exited.
    let thread = fs::read_link("/proc/thread-self")?;
    let thread = thread.file_name().ok_or(io::ErrorKind::InvalidData)?.display();
    Ok(format!("/proc/{thread}/map_files/{:x}-{:x}", span.start(), span.end()).into())
}

impl Mapping {
    /// The name of its file.
    pub fn name(&self) -> io::Result<PathBuf> {
        fs::read_link(link_of(self.span)?)
    }
}

/// Looks mappings up, at a cost that does not grow with their number wherever the kernel allows.
#[derive(Debug)]
pub struct Mappings(Method);

#[derive(Debug)]
enum Method {
    Query(KeptFile),
    Search(Search),
    List,
}

impl Mappings {
    /// Opens the mappings of the calling process. A forked child has to open its own.
    pub fn open() -> Result<Self, Error> {
        let file = File::open(PATH)
            .and_then(KeptFile::new)
            .map_err(|cause| Error::system(format_args!("open {PATH}"), cause, "mount /proc"))?;
        Ok(Self(match file.get().and_then(|file| query::query(file, 0)) {
            Ok(_) => Method::Query(file),
            Err(_) => Search::tested().map_or(Method::List, Method::Search),
        }))
    }

    /// Whether a look-up has to read the list of all mappings.
    pub fn is_slow(&self) -> bool {
        matches!(self.0, Method::List)
    }

    /// Shows `visit` each mapping that overlaps `span`, in order, until it breaks. It may read
    /// from `span`.
    pub fn visit<B>(
        &self,
        span: Span,
        mut visit: impl FnMut(Mapping) -> ControlFlow<B>,
    ) -> io::Result<Option<B>> {
        self.walk(span, true, &mut visit)
    }

    /// Whether [`visit_files`](Self::visit_files) is cheap, as it is from Linux 6.11 on.
    pub fn has_query(&self) -> bool {
        matches!(self.0, Method::Query(_))
    }

    /// Shows `visit` each mapping that overlaps `span`, with its file. Returns how many other
    /// mappings had to be read for that.
    pub fn visit_files(&self, span: Span, mut visit: impl FnMut(Mapping)) -> io::Result<usize> {
        let mut others = 0;
        let mut visit = |mapping: Mapping| {
            if mapping.span.overlaps(span) {
                visit(mapping)
            } else {
                others += 1
            }
            ControlFlow::<()>::Continue(())
        };
        match Span::between(0, span.end()).filter(|_| !self.has_query()) {
            Some(up_to) => walk_list(up_to, &mut visit)?,
            None => self.walk(span, false, &mut visit)?,
        };
        Ok(others)
    }

    /// Shows `visit` every mapping.
    pub fn visit_all<B>(
        &self,
        mut visit: impl FnMut(Mapping) -> ControlFlow<B>,
    ) -> io::Result<Option<B>> {
        match self.0 {
            Method::Query(_) => self.walk(Span::ALL, false, &mut visit),
            _ => walk_list(Span::ALL, &mut visit),
        }
    }

    /// The extent of each mapping that overlaps `span`.
    pub fn extents(&self, span: Span) -> io::Result<Vec<Span>> {
        let mut extents = Vec::new();
        self.walk(span, false, &mut |mapping| {
            extents.push(mapping.span);
            ControlFlow::<()>::Continue(())
        })?;
        Ok(extents)
    }

    /// The mapping at `address`, if it is anonymous and may be `PROT_NONE`: a guard, or room to grow.
    pub fn reservation_at(&self, address: usize) -> Option<Span> {
        let mapping = match &self.0 {
            Method::Search(search) => search.at(address, false)?,
            _ => self.walk(Span::new(address, 1)?, false, &mut ControlFlow::Break).ok()??,
        };
        (mapping.is_private && !mapping.is_accessible).then_some(mapping.span)
    }

    /// Visits the mappings in `rest`. Without `may_read`, a search takes memory that was never
    /// touched to be inaccessible.
    fn walk<B>(
        &self,
        mut rest: Span,
        may_read: bool,
        visit: &mut impl FnMut(Mapping) -> ControlFlow<B>,
    ) -> io::Result<Option<B>> {
        loop {
            let next = match &self.0 {
                Method::Query(file) => match file.get() {
                    Ok(file) => query::query(file, rest.start())?,
                    // The program has closed it.
                    Err(_) => return walk_list(rest, visit),
                },
                Method::Search(search) => match search.at(rest.start(), may_read) {
                    None => return walk_list(rest, visit),
                    found => found,
                },
                Method::List => return walk_list(rest, visit),
            };
            let Some(mapping) = next.filter(|it| it.span.overlaps(rest)) else { return Ok(None) };
            if let ControlFlow::Break(answer) = visit(mapping) {
                return Ok(Some(answer));
            }
            match Span::between(mapping.span.end(), rest.end()) {
                Some(above) => rest = above,
                None => return Ok(None),
            }
        }
    }
}

fn walk_list<B>(
    span: Span,
    visit: &mut impl FnMut(Mapping) -> ControlFlow<B>,
) -> io::Result<Option<B>> {
    let mut list = List::open()?;
    while let Some((mapping, _)) = list.next()? {
        if mapping.span.overlaps(span)
            && let ControlFlow::Break(answer) = visit(mapping)
        {
            return Ok(Some(answer));
        }
        if mapping.span.end() >= span.end() {
            break;
        }
    }
    Ok(None)
}

#[cfg(test)]
#[expect(clippy::unwrap_used, reason = "a test")]
mod tests {
    use super::*;
    use crate::host;

    #[test]
    fn the_list_the_search_and_the_query_agree() {
        let page = host::page_size().bytes();
        // Reservations on both sides keep other tests' mappings from merging with the subjects.
        let window = crate::Pages::reserve(5000 * page, 1).unwrap();
        let part =
            |first, pages| Span::new(window.span().start() + first * page, pages * page).unwrap();
        let subjects = [(part(1, 1), true), (part(2, 7), false), (part(9, 4321), true)];
        for (span, _) in subjects.into_iter().filter(|&(_, is_filled)| is_filled) {
            #[allow(unsafe_code, reason = "fills a window of its own")]
            // SAFETY: the part is inside the window, and unused.
            unsafe {
                crate::system::raw::protect(span, libc::PROT_READ | libc::PROT_WRITE).unwrap()
            };
            crate::system::memory::fault_in(span, host::page_size()).unwrap();
        }
        let search = Search::tested().unwrap();
        assert!(search.at(part(9, 1).start(), true).is_some());
        for mappings in
            [Mappings::open().unwrap(), Mappings(Method::Search(search)), Mappings(Method::List)]
        {
            let at = |address| {
                mappings.visit(Span::new(address, 1).unwrap(), ControlFlow::Break).unwrap().unwrap()
            };
            for (span, is_accessible) in subjects {
                for address in [span.start(), span.start() + span.len() / 2, span.end() - 1] {
                    assert_eq!(
                        at(address),
                        Mapping { span, is_private: true, is_accessible, file: None }
                    );
                }
            }
            let file = at(PATH.as_ptr().addr());
            assert!(!file.is_private && file.is_accessible);
            let mut views = [None; 2];
            for (it, view) in [&mappings, &Mappings(Method::List)].into_iter().zip(&mut views) {
                it.visit_files(file.span, |mapping| *view = mapping.file).unwrap();
            }
            assert!(views[0] == views[1] && views[0].is_some_and(|it| it.inode != 0));
            assert_eq!(file.name().unwrap(), std::env::current_exe().unwrap());
            assert_eq!(mappings.extents(part(1, 9)).unwrap(), subjects.map(|(span, _)| span));
            assert_eq!(mappings.reservation_at(part(2, 1).start()), Some(part(2, 7)));
            assert_eq!(mappings.reservation_at(part(1, 1).start()), None);
        }
    }
}
