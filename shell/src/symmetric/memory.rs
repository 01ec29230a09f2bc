//! One PE's memory, from the first back end that works.

use libc::{EINVAL, EOPNOTSUPP};
use pindown_core::cache::Serves;
use pindown_core::shared::Backing;
use pindown_hal::{
    Pages, Process, Segment, SegmentOptions, error, has_raw_keys, hides_pages, host, lacks_atomics,
    program_data,
};

use crate::caches::{Registration, announce_release};
use crate::diagnostics::Fallbacks;
use crate::shared::backend;
use crate::{
    Access, Backend, Context, Error, ErrorKind, Keys, Monitor, PageSize, Settings, Span, Switch,
    SymmetricBackend,
};

const RIGHTS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
const ATOMICS: &str = "atomics in the heap's keys";

#[derive(Debug)]
enum Mapping {
    Shareable(Box<Segment>),
    Private(Unshared),
}

#[derive(Debug)]
struct Unshared {
    pages: Option<Pages>,
    span: Span,
    process: &'static Process,
}

impl Drop for Unshared {
    fn drop(&mut self) {
        // In a forked child, something else may have been mapped at those addresses.
        std::mem::forget(self.pages.take_if(|_| self.process.is_inherited()));
    }
}

/// The fields are dropped in this order, so that it is deregistered before it is unmapped.
#[derive(Debug)]
pub(super) struct Memory {
    /// At most one with each context.
    pub(super) registrations: Vec<Registered>,
    /// The one that peers know of.
    pub(super) current: usize,
    pub(super) context: Option<Context>,
    mapping: Mapping,
    pub(super) backend: SymmetricBackend,
    /// The program's global variables, unless they are not to be symmetric.
    pub(super) data: Option<Span>,
    wants_data: Switch,
}

/// What is registered with one context.
#[derive(Debug)]
pub(super) struct Registered {
    pub(super) heap: Registration,
    /// The heap's keys, if it takes one region.
    keys: Vec<Keys>,
    /// The program's global variables.
    pub(super) data: Option<Registration>,
}

/// The addresses for a heap. Each attempt uses the reservation up, and the next makes it again.
pub(super) struct Place {
    pub(super) span: Span,
    pub(super) reserved: Option<Pages>,
}

impl Place {
    fn take(&mut self) -> Result<Pages, Error> {
        self.reserved.take().map_or_else(|| Pages::reserve_at(self.span), Ok).map_err(|cause| {
            error!(
                Busy,
                ("cannot have the addresses {}: {cause}", self.span),
                "change start_address"
            )
        })
    }
}

struct Maker<'m> {
    place: Place,
    len: usize,
    settings: &'m Settings,
    fallbacks: &'m Fallbacks,
}

impl Maker<'_> {
    /// `first_touch` is `None` for memory that is about to be registered, which touches every page.
    fn shareable(
        &mut self,
        backing: Backing,
        first_touch: Option<Switch>,
    ) -> Result<Mapping, Error> {
        // The name is unique, so a job that cannot be known does no harm.
        let job = backend::job(self.settings).unwrap_or_else(|_| "default".into());
        let location = backend::probe(backing, &job, &super::unique_name(), self.settings)?;
        let place = || self.place.take().map(Some);
        let segment = backend::open(
            &location,
            SegmentOptions {
                len: self.len,
                is_huge: false,
                is_exclusive: true,
                first_touch,
                may_be_sysv: false,
            },
            self.settings,
            self.fallbacks,
            place,
            |_| Ok(()),
        )?;
        segment.accept();
        if segment.was_placed() && first_touch == Some(Switch::Auto) {
            self.fallbacks.report(error!(
                Unavailable,
                "not leaving the placement of pages to their first touch, which could end in SIGBUS here",
                "set first_touch=on to take that risk"
            ));
        }
        Ok(Mapping::Shareable(segment.into()))
    }

    fn private(&mut self) -> Result<Mapping, Error> {
        if self.settings.use_hugepages == Switch::On {
            return Err(error!(
                Unavailable,
                "a heap that is not shareable has no huge pages",
                "change shared_mr or use_hugepages"
            ));
        }
        let pages = self.place.take()?.into_writable(self.len);
        let pages = pages.or(Err(pindown_core::OutOfMemory { bytes: self.len }))?;
        Ok(Mapping::Private(Unshared {
            span: pages.span(),
            pages: Some(pages),
            process: Process::current()?,
        }))
    }

    fn verbs(&mut self) -> Result<Memory, Error> {
        if self.settings.first_touch == Switch::On {
            return Err(error!(
                Unavailable,
                "first_touch is on, and registering a heap touches every page", "change one"
            ));
        }
        let mut settings = Settings::default();
        (settings.backend, settings.monitor) = (Backend::Verbs, Monitor::None);
        (settings.fork_support, settings.max_bytes) =
            (self.settings.fork_support, self.settings.max_bytes);
        settings.device.clone_from(&self.settings.hca_name);
        let (context, fallbacks, wish) =
            (Context::open(&settings)?, self.fallbacks, self.settings.shared_mr);
        let wants_data = self.settings.symmetric_data;
        let registered = |mapping: Mapping| {
            let mut memory = Memory::new(mapping, SymmetricBackend::Verbs, wants_data);
            memory.register(&context, fallbacks)?;
            Ok(memory)
        };
        let share = || {
            fallbacks.first_that_works(&[Backing::Sysv, Backing::Mmap], |it| {
                self.shareable(it, None).and_then(registered)
            })
        };
        let mut memory = match fallbacks.obtain(wish, "shared_mr", share)? {
            Some(memory) => memory,
            None => self.private().and_then(registered)?,
        };
        memory.context = Some(context);
        Ok(memory)
    }
}

impl Memory {
    fn new(mapping: Mapping, backend: SymmetricBackend, wants_data: Switch) -> Self {
        let data = (wants_data != Switch::Off).then(program_data).flatten();
        Self {
            registrations: Vec::new(),
            current: 0,
            context: None,
            mapping,
            backend,
            data,
            wants_data,
        }
    }

    pub(super) fn make(
        place: Place,
        len: usize,
        settings: &Settings,
        fallbacks: &Fallbacks,
    ) -> Result<Self, Error> {
        use SymmetricBackend::{Auto, Mmap, Sysv, Verbs};
        let candidates: &[_] = if settings.symmetric_backend == Auto {
            &[Verbs, Sysv, Mmap]
        } else {
            &[settings.symmetric_backend]
        };
        let first_touch = Some(settings.first_touch);
        let mut maker = Maker { place, len, settings, fallbacks };
        fallbacks.first_that_works(candidates, |backend| match backend {
            Verbs => maker.verbs(),
            Sysv => maker
                .shareable(Backing::Sysv, first_touch)
                .map(|it| Self::new(it, Sysv, settings.symmetric_data)),
            _ => maker
                .shareable(Backing::Mmap, first_touch)
                .map(|it| Self::new(it, Mmap, settings.symmetric_data)),
        })
    }

    pub(super) fn register(
        &mut self,
        context: &Context,
        fallbacks: &Fallbacks,
    ) -> Result<(), Error> {
        let is_zero_based = context.caches.is_zero_based(0);
        if context.devices().any(has_raw_keys)
            || (0..context.devices().count())
                .any(|rail| context.caches.is_zero_based(rail) != is_zero_based)
        {
            return Err(error!(
                InvalidInput,
                "a symmetric heap needs keys of 64 bits, and rails that all take addresses or all take offsets",
                "register it with a context of such rails"
            ));
        }
        self.current =
            self.registrations.iter().take_while(|it| !it.heap.is_with(&context.caches)).count();
        if self.current == self.registrations.len() {
            let heap = self.registration(context, fallbacks)?;
            self.registrations.push(Registered { heap, keys: Vec::new(), data: None });
        }
        let Registered { heap, keys, data } = &mut self.registrations[self.current];
        match heap.add_new_rails() {
            Err(error) if refuses_rights(&error) && heap.give_up(Access::ATOMIC) => {
                heap.add_new_rails().map(|()| fallbacks.skip(ATOMICS, error))
            }
            outcome => outcome,
        }?;
        *keys = heap.whole_keys();
        let Some(span) = self.data else { return Ok(()) };
        let register = || match data {
            Some(data) => (data.give_up(!heap.access()), data.add_new_rails()).1,
            None if self.wants_data == Switch::Auto && context.devices().any(hides_pages) => {
                Err(error!(
                    Unavailable,
                    "fork protection would hide them from the program's children",
                    "set symmetric_data=on if it never forks"
                ))
            }
            None if self.wants_data == Switch::Auto && !context.caches.is_cheap(span) => {
                Err(error!(
                    OutOfMemory,
                    ("their {} bytes would take much of what may be pinned", span.len()),
                    "set symmetric_data=on, or raise max_bytes and the memlock limit (ulimit -l)"
                ))
            }
            // The program may release their pages, so its own pins are cached as ever.
            None => Registration::owned(&context.caches, span, heap.access(), Serves::Nobody)
                .map(|it| *data = Some(it)),
        };
        fallbacks.obtain(self.wants_data, "keys for global variables", register).map(drop)
    }

    /// What is registered with the context that peers know of.
    pub(super) fn registered(&self) -> Option<&Registered> {
        self.registrations.get(self.current)
    }

    /// A registration with atomics, unless some device lacks them or refuses that right.
    fn registration(
        &self,
        context: &Context,
        fallbacks: &Fallbacks,
    ) -> Result<Registration, Error> {
        context.caches.touch(self.span(), RIGHTS)?;
        let register =
            |rights| Registration::owned(&context.caches, self.span(), rights, Serves::SameRights);
        let reason = match context.devices().any(lacks_atomics) {
            true => error!(Unavailable, "the device has none", "do them in software"),
            false => match register(RIGHTS | Access::ATOMIC) {
                Err(error) if refuses_rights(&error) => error,
                outcome => return outcome,
            },
        };
        register(RIGHTS).inspect(|_| fallbacks.skip(ATOMICS, reason))
    }

    pub(super) fn keys(&self) -> &[Keys] {
        self.registered().map_or(&[], |registered| &registered.keys)
    }

    /// All that is mapped, which huge pages may make more than the heap.
    pub(super) fn span(&self) -> Span {
        match &self.mapping {
            Mapping::Shareable(segment) => segment.span(),
            Mapping::Private(unshared) => unshared.span,
        }
    }

    pub(super) fn segment(&self) -> Option<&Segment> {
        match &self.mapping {
            Mapping::Shareable(segment) => Some(segment),
            Mapping::Private(_) => None,
        }
    }

    pub(super) fn page_size(&self) -> PageSize {
        self.segment().map_or_else(host::page_size, Segment::page_size)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        announce_release(self.span());
    }
}

fn refuses_rights(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::System(EOPNOTSUPP | EINVAL))
}
