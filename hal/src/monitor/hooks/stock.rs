//! Taking stock of the mappings that the hooks did not see being made.

use std::io;

use pindown_core::Span;
use pindown_core::unstable::Kind;

use crate::monitor::mappings::{HUGE_ANONYMOUS, List};
use crate::{Tracker, host};

/// The most that the first thread's stack is taken to grow, which it does with no call.
const LARGEST_STACK: usize = 64 << 30;

/// Brings the record into line with the kernel's list. The stack and the heap of `brk` become of known
/// origin, and with `adopts_all` so does everything else.
pub(super) fn take_stock(tracker: &Tracker, adopts_all: bool) -> io::Result<()> {
    let stack_limit =
        host::limit(rustix::process::Resource::Stack).unwrap_or(usize::MAX).min(LARGEST_STACK);
    let (mut list, mut previous_end) = (List::open()?, 0);
    // Held throughout, so that no hook's newer word is overwritten. It is let go before the list is freed.
    let mut record = tracker.record();
    while let Some((mapping, name)) = list.next()? {
        let span = mapping.span;
        let kind = Kind::of(mapping.is_private && name != HUGE_ANONYMOUS, mapping.is_accessible);
        Span::between(previous_end, span.start()).inspect(|&hole| record.forget(hole));
        if name == b"[stack]" {
            let lowest = span.end().saturating_sub(stack_limit).max(previous_end);
            record.adopt(Span::between(lowest, span.end()).map_or(span, |it| it.hull(span)), kind);
        } else if record.origin(span) == Some(Kind::Shared) {
            // The list does not say who shares it.
        } else if adopts_all || name == b"[heap]" {
            record.adopt(span, kind);
        } else {
            record.set_kind(span, kind);
        }
        if name.starts_with(b"/SYSV") {
            record.attached(span);
        }
        previous_end = span.end();
    }
    Ok(())
}
