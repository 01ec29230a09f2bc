//! The heaps of the PEs on this host, as this process maps them.
//!
//! A SysV heap is mapped when it is first used, so that starting a PE costs no system call for each
//! peer. A file cannot be opened once its name is gone, so those are mapped at the start.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use pindown_hal::{Pages, Process, Segment, Uncancellable, error, host, locked, with_ample_stack};

use super::setup::Neighbour;
use crate::caches::announce_release;
use crate::diagnostics::Fallbacks;
use crate::{Error, Settings, Span, Switch};

const UNREACHABLE: usize = 0;
const NOT_YET: usize = 1;

#[derive(Debug)]
enum Mapping {
    /// The id of its segment.
    Due(Vec<u8>),
    Joined(Box<Segment>),
    ById(Pages),
}

impl Mapping {
    fn span(&self) -> Option<Span> {
        match self {
            Self::Due(_) => None,
            Self::Joined(segment) => Some(segment.span()),
            Self::ById(pages) => Some(pages.span()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Neighbours {
    /// For each PE, where its heap is mapped, or one of the two constants. Stores release and loads
    /// acquire, so that the mapping is made before it is used.
    starts: Vec<AtomicUsize>,
    /// In the order of their ranks.
    mappings: Mutex<Vec<(usize, Mapping)>>,
    len: usize,
    process: &'static Process,
}

fn what(pe: usize) -> String {
    format!("the memory of PE {pe} directly")
}

impl Neighbours {
    /// Maps what cannot wait, as far as `attach_peers` asks. With `on`, nothing can.
    pub(super) fn new(
        (rank, size, own): (usize, usize, Span),
        mut others: Vec<Neighbour>,
        settings: &Settings,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        let starts = (0..size).map(|pe| if pe == rank { own.start() } else { UNREACHABLE }.into());
        let this = Self {
            starts: starts.collect(),
            mappings: Mutex::default(),
            len: own.len(),
            process: Process::current()?,
        };
        // Each starts after itself, so that they do not all queue for one segment.
        let earlier = others.partition_point(|it| it.rank < rank);
        others.rotate_left(earlier);
        let namespace = Segment::ipc_namespace();
        for Neighbour { rank: pe, segment, id } in others {
            let is_near = namespace.filter(|_| !id.is_empty()).map(|it| id.ends_with(&it));
            let attach = || {
                if is_near == Some(false) {
                    return Err(error!(
                        Unavailable,
                        "the heap of PE {pe} is in another IPC namespace",
                        "share that, or use symmetric_backend=mmap"
                    ));
                }
                let unshareable = || {
                    error!(Unavailable, "the heap of PE {pe} is not shareable", "change shared_mr")
                };
                let segment =
                    Segment::attach(&*segment.ok_or_else(unshareable)?, settings.lock_timeout())?;
                segment.accept();
                Ok(Mapping::Joined(segment.into()))
            };
            let mapping = match settings.attach_peers {
                Switch::Auto if is_near == Some(true) => Some(Mapping::Due(id)),
                wish => fallbacks.obtain(wish, &what(pe), attach)?,
            };
            if let Some(mapping) = mapping {
                mapping.span().into_iter().for_each(host::leave_out_of_core_dumps);
                this.starts[pe].store(mapping.span().map_or(NOT_YET, Span::start), Release);
                locked(&this.mappings).push((pe, mapping));
            }
        }
        locked(&this.mappings).sort_unstable_by_key(|&(pe, _)| pe);
        Ok(this)
    }

    /// Where the heap of `pe` is mapped, if it can be.
    #[inline]
    pub(super) fn start_of(&self, pe: usize, fallbacks: &Fallbacks) -> Option<usize> {
        match self.starts.get(pe)?.load(Acquire) {
            UNREACHABLE => None,
            NOT_YET => self.map(pe, fallbacks),
            start => Some(start),
        }
    }

    #[cold]
    #[inline(never)]
    fn map(&self, pe: usize, fallbacks: &Fallbacks) -> Option<usize> {
        let _uncancellable = Uncancellable::new();
        let mut mappings = locked(&self.mappings);
        let index = mappings.binary_search_by_key(&pe, |&(pe, _)| pe).ok()?;
        let mapping = &mut mappings[index].1;
        if let (Mapping::Due(id), NOT_YET) = (&*mapping, self.starts[pe].load(Acquire)) {
            let too_small =
                || error!(Corrupt, "its segment is smaller than its heap", "check the exchange");
            let whole =
                |it: Pages| if it.span().len() >= self.len { Ok(it) } else { Err(too_small()) };
            let skip = |error| fallbacks.skip(what(pe), error);
            if let Ok(pages) =
                with_ample_stack(|| Segment::map_by_id(id).and_then(whole).map_err(skip))
            {
                host::leave_out_of_core_dumps(pages.span());
                *mapping = Mapping::ById(pages);
            }
        }
        let start = mapping.span().map(Span::start);
        self.starts[pe].store(start.unwrap_or(UNREACHABLE), Release);
        start
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        // In a forked child, something else may have been mapped at those addresses, and the list may be half changed.
        match self.process.is_inherited() {
            true => std::mem::forget(std::mem::take(&mut self.mappings)),
            false => locked(&self.mappings)
                .iter()
                .filter_map(|(_, it)| it.span())
                .for_each(announce_release),
        }
    }
}
