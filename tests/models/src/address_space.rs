//! The record of origins and watches against a kernel and a cache of a few pages.
//!
//! Calls go through the hooks or round them, and the record may be full or locked. Whatever
//! happens, a page that is cached is the one that was pinned, and is watched.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Mutex;

use pindown_core::cache::{Cache, Config, Environment, Notice, Reader, Unwatched};
use pindown_core::journal::{Entry, Event, Journal};
use pindown_core::unstable::{AddressSpace, Classifier, Kind, Record, System, Terms};
use pindown_core::{Access, PageSize, Span, SpinLock, Storage};

use crate::Script;
use crate::rig::{self, Scripted};

const PAGES: usize = 24;
const PAGE: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Page {
    /// What is mapped there, and whether the hooks saw that.
    mapping: Option<(Kind, bool)>,
    is_watched: bool,
    /// The page was pinned, and has not been replaced since.
    is_pinned: bool,
}

type Registrar = Scripted<fn(Span) -> Result<(), pindown_core::DeviceError>>;

#[derive(Clone)]
struct Machine<'c, 's> {
    pages: Rc<RefCell<[Page; PAGES]>>,
    cache: &'c Cache<'s, Registrar>,
}

impl Machine<'_, '_> {
    fn edit(&self, span: Span, edit: impl Fn(&mut Page)) {
        let mut pages = self.pages.borrow_mut();
        (0..PAGES).filter(|&index| page(index).overlaps(span)).for_each(|it| edit(&mut pages[it]));
    }

    fn all(&self, span: Span, holds: impl Fn(Page) -> bool) -> bool {
        (0..PAGES).all(|index| !page(index).overlaps(span) || holds(self.pages.borrow()[index]))
    }

    /// Replaces `span`, and returns whether the kernel reports that.
    fn replace(&self, span: Span, mapping: Option<(Kind, bool)>) -> bool {
        let is_reported = !self.all(span, |page| !page.is_watched);
        self.edit(span, |page| *page = Page { mapping, ..Page::default() });
        is_reported
    }
}

impl System for Machine<'_, '_> {
    fn start_watch(&self, span: Span) -> bool {
        self.edit(span, |page| page.is_watched = page.mapping.is_some());
        true
    }

    fn end_watch(&self, span: Span) {
        self.edit(span, |page| page.is_watched = false);
    }

    fn report(&self, event: Event) {
        assert!(self.cache.try_apply(event));
    }

    fn has_regions(&self, span: Span) -> bool {
        self.cache.try_has_regions(span).unwrap()
    }
}

/// Gives the answer that it was handed, once, and otherwise refuses.
#[derive(Default)]
struct Prompted(Mutex<Option<Terms>>);

impl Classifier for Prompted {
    fn watch(&self, _: Span, _: bool) -> Result<Terms, Unwatched> {
        self.0.lock().unwrap().take().ok_or(Unwatched::Refused)
    }

    fn is_current(&self, _: Span, _: u64) -> bool {
        unreachable!("no region has a check")
    }
}

fn page(index: usize) -> Span {
    Span::new((1 + index) * PAGE, PAGE).unwrap()
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    type Space<'c, 's> = AddressSpace<'s, Machine<'c, 's>, SpinLock>;
    let mut script = Script(bytes);
    let (capacity, goes_round) = (script.one_of(&[1, 2, 3, PAGES]), script.flag());
    let (ring, mut environment) = (Journal::<[Entry; 8]>::new(), Environment::BARE);
    let classifier = Prompted::default();
    environment.journal = &ring;
    environment.classifier = Some(&classifier);
    let mut metadata = Vec::new();
    let mut storage = Box::new_uninit_slice(Space::storage_bytes(capacity));
    let config = Config::new(PageSize::KIB_4, 64, usize::MAX);
    let cache = rig::cache::<Registrar>(Scripted(|_| Ok(())), config, environment, &mut metadata);
    let machine = Machine { pages: Rc::default(), cache: &cache };
    let space = Space::new(machine.clone(), &ring, capacity, Storage::new(&mut storage)).unwrap();
    // With room and with the lock, the record has to know all that the hooks saw.
    let mut is_complete = capacity == PAGES;

    while !script.is_over() {
        let first = script.below(PAGES);
        let span = page(first).hull(page((first + script.below(6)).min(PAGES - 1)));
        let kind = script.one_of(&[
            Kind::Ordinary,
            Kind::Ordinary,
            Kind::Inaccessible,
            Kind::Shared,
            Kind::Other,
        ]);
        let is_mapped = machine.all(span, |page| page.mapping.is_some());
        let held = (script.below(16) == 0).then(|| space.lock().unwrap());
        is_complete &= held.is_none();
        let hook = |event: fn(Span) -> Event, change: &dyn Fn(&mut Record<'_, Machine<'_, '_>>)| {
            space.change(event(span), change);
        };
        let mut is_reported = false;
        match script.below(9) {
            step @ 0..=2 => {
                hook(Event::Released, &|record| _ = record.unmapping(span));
                is_reported = machine.replace(span, (step != 0).then_some((kind, true)));
                assert!(!is_reported || !is_complete, "the hook has left a watch");
                if step != 0 {
                    hook(Event::Released, &|record| record.mapped(span, Some(kind)));
                }
            }
            3 if goes_round && held.is_none() => {
                if machine.replace(span, script.flag().then_some((kind, false))) {
                    space.lock().unwrap().unmap_reported(span);
                } else {
                    // Nobody can know. The record's origins are wrong from here on.
                    hook(Event::Suspected, &|record| record.forget(span));
                }
            }
            4 if is_mapped => {
                let was_watched = space.change(Event::Released(span), |it| it.discarding(span));
                if !machine.all(span, |page| !page.is_watched) {
                    hook(Event::Released, &|record| record.report(Event::Released(span)));
                }
                machine.edit(span, |page| page.is_pinned = false);
                hook(Event::Suspected, &|record| record.discarded(span, was_watched == Some(true)));
            }
            5 if is_mapped && matches!(kind, Kind::Ordinary | Kind::Inaccessible) => {
                hook(Event::Suspected, &|record| record.join_neighbours(span));
                // The record takes shared memory for another kind only while it is inaccessible.
                is_complete &=
                    machine.all(span, |page| page.mapping.is_none_or(|it| it.0 != Kind::Shared));
                let protect = |(old, is_seen)| match old {
                    Kind::Shared | Kind::Other => (old, is_seen),
                    _ => (kind, is_seen),
                };
                machine.edit(span, |page| page.mapping = page.mapping.map(protect));
                hook(Event::Suspected, &|record| record.protected(span, kind == Kind::Ordinary));
            }
            6 if held.is_none() => {
                cache.revoke(span).unwrap();
                let mut record = space.lock().unwrap();
                if let Some(run) = record.first_watch(span) {
                    let is_idle = !machine.has_regions(run);
                    record.end_idle_watch(run, &[run]);
                    assert!(!is_idle || machine.all(run, |page| !page.is_watched));
                }
            }
            7.. if is_mapped && held.is_none() => {
                let is_kept = |terms| {
                    *classifier.0.lock().unwrap() = terms;
                    let before = cache.statistics().unwrap().misses.unwatchable;
                    drop(cache.pin(Reader::SHARED, span.start(), span.len(), Access::empty()));
                    cache.statistics().unwrap().misses.unwatchable == before
                };
                let was_new = machine.all(span, |page| !page.is_pinned);
                let is_ordinary = |page: Page| page.mapping == Some((Kind::Ordinary, true));
                let mut record = space.lock().unwrap();
                // An earlier answer for a whole range may spare the question.
                let is_spared = is_kept(None);
                assert!(!is_spared || !was_new || machine.all(span, is_ordinary));
                if is_spared
                    || record
                        .ordinary_run(span, true)
                        .is_some_and(|run| is_kept(Some(Terms::Within(run))))
                    || (record.is_watched(span)
                        || record.watch_known(span, span)
                        || record.watch(span))
                        && is_kept(Some(Terms::Notice(Notice::Prompt)))
                {
                    machine.edit(span, |page| page.is_pinned = true);
                }
            }
            _ => {}
        }
        drop(held);

        let mut record = space.lock().unwrap();
        if is_reported {
            record.unmap_reported(span);
        }
        for (span, page) in (0..PAGES).map(page).zip(*machine.pages.borrow()) {
            let is_cached =
                cache.lookup(Reader::SHARED, span.start(), 1, Access::empty()).unwrap().is_some();
            assert!(!is_cached || page.is_pinned && page.is_watched, "{span}");
            assert!(!record.is_watched(span) || page.is_watched, "{span}");
            let seen = page.mapping.filter(|&(_, is_seen)| is_seen).map(|(kind, _)| kind);
            let origin = record.origin(span);
            assert!(
                origin == seen || !is_complete && matches!(origin, None | Some(Kind::Other)),
                "{span}: {origin:?}, {seen:?}"
            );
        }
    }
}
