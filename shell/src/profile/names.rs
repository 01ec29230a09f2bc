//! Naming the mapping that a buffer lies in, without asking the kernel on every miss.

use std::ops::ControlFlow;
use std::sync::Arc;

use pindown_core::Span;
use pindown_hal::{Mapping, Mappings, host};

/// How many mappings are remembered, and for how many misses each.
const MOST: usize = 32;
const USES: u32 = 64;

#[derive(Debug)]
pub(super) struct Names {
    mappings: Option<Mappings>,
    /// The latest first, each with the uses that it has left.
    known: Vec<(Span, Arc<str>, u32)>,
}

impl Names {
    pub(super) fn new() -> Self {
        Self { mappings: Mappings::open().ok(), known: Vec::with_capacity(MOST) }
    }

    /// With `is_new`, the mapping may have been made since it was last asked about.
    pub(super) fn of(&mut self, address: usize, is_new: bool) -> Arc<str> {
        let holds = |span: &Span| (span.start()..span.end()).contains(&address);
        if let Some((_, name, uses)) =
            self.known.iter_mut().find(|(span, _, uses)| holds(span) && *uses != 0 && !is_new)
        {
            *uses -= 1;
            return Arc::clone(name);
        }
        let visit = |mappings: &Mappings| {
            mappings.visit(Span::new(address, 1)?, ControlFlow::Break).ok()?
        };
        let Some(mapping) = self.mappings.as_ref().and_then(visit) else {
            return "[unknown]".into();
        };
        let name = name(&mapping);
        self.known.retain(|(span, ..)| !span.overlaps(mapping.span));
        self.known.truncate(MOST - 1);
        self.known.insert(0, (mapping.span, Arc::clone(&name), USES));
        name
    }
}

fn name(mapping: &Mapping) -> Arc<str> {
    match mapping {
        Mapping { is_private: false, .. } => {
            mapping.name().map_or("[unknown]".into(), |it| it.to_string_lossy().into())
        }
        Mapping { is_accessible: false, .. } => "[inaccessible]".into(),
        // A watch may have split off the heap's last page.
        _ if host::heap_end().wrapping_sub(mapping.span.end()) <= host::page_size().bytes() => {
            "[heap]".into()
        }
        _ => "[anonymous]".into(),
    }
}
