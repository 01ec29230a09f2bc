//! `mlockall(MCL_CURRENT)`, without faulting in the hundreds of MiB of tables that are never used.

use pindown_core::unstable::gaps;

use crate::monitor::mappings::List;
use crate::system::raw::raw;
use crate::system::storage::tables;

/// Does what `mlockall(flags)` does, but the tables' pages are locked only as they are touched. `None` if
/// nothing has been done.
pub(super) fn lock_all_but_tables(flags: usize) -> Option<isize> {
    let (tables, mut list) = (tables()?, List::open().ok()?);
    let mut mappings = Vec::new();
    while let Some((mapping, _)) = list.next().ok()? {
        mappings.push(mapping.span);
    }
    // SAFETY: none of these calls changes any contents.
    unsafe {
        raw(libc::SYS_mlockall, [flags | libc::MCL_ONFAULT as usize]).ok()?;
        if flags & libc::MCL_FUTURE as usize != 0 {
            // Alone, that leaves the present mappings as they are.
            raw(libc::SYS_mlockall, [libc::MCL_FUTURE as usize]).ok()?;
        }
        for part in mappings.into_iter().flat_map(|it| gaps(it, tables.iter().copied())) {
            // The kernel ignores what it cannot fault in, too.
            let _ = raw(libc::SYS_mlock, [part.start(), part.len()]);
        }
    }
    Some(0)
}
