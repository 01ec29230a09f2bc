//! The journal and the record of origins against a pin.

extern crate std;

use std::sync::OnceLock;

use loom::thread;

use super::{Card, Machine, Model, PAGE, Yielding, bytes, check, leaked, pin};
use crate::address_space::{AddressSpace, Kind, System};
use crate::cache::{Config, Environment, Monitor, Notice, Unwatched};
use crate::journal::{Entry, Event, Journal};
use crate::sync::{Acquire, AtomicBool, Release};
use crate::{PageSize, Span, Storage};

const PINNED: Span = Span::stored(PAGE, 2 * PAGE);
const OTHER: Span = Span::stored(8 * PAGE, 9 * PAGE);

fn cache(machine: &'static Machine, mut environment: Environment<'static>) -> &'static Model {
    let mut config = Config::new(PageSize::KIB_4, 3, usize::MAX);
    (config.max_readers, environment.host) = (1, machine);
    let storage = Storage::new(bytes(config.storage_bytes::<usize>()));
    leaked(Model::new(Card::new(), config, environment, storage).unwrap())
}

/// Runs `model` on a cache in which key 0 has been hit, whose journal has one entry. The flag
/// stands for the kernel letting the program go on, after which key 0 must not be handed out.
fn check_journal(model: fn(&'static Model, &'static Journal, &'static AtomicBool)) {
    check(100, true, move |machine| {
        let mut environment = Environment::BARE;
        environment.journal = leaked(Journal::<[Entry; 1]>::new());
        let (cache, is_released) = (cache(machine, environment), &*leaked(AtomicBool::new(false)));
        (0..3).for_each(|_| drop(pin(cache)));
        let releaser = thread::spawn(move || model(cache, environment.journal, is_released));
        let was_released = is_released.load(Acquire);
        assert!(pin(cache).key() != 0 || !was_released);
        releaser.join().unwrap();
        assert_ne!(pin(cache).key(), 0);
    });
}

#[test]
fn an_event_against_a_hit() {
    check_journal(|_, journal, is_released| {
        journal.record(Event::Released(PINNED));
        is_released.store(true, Release);
    });
}

#[test]
fn an_event_that_another_writer_overwrites() {
    check_journal(|_, journal, is_released| {
        let other = thread::spawn(|| journal.record(Event::Released(OTHER)));
        journal.record(Event::Released(PINNED));
        is_released.store(true, Release);
        other.join().unwrap();
    });
}

#[test]
fn a_fetch_that_lets_the_program_go_on_before_it_applies_its_event() {
    check_journal(|cache, journal, is_released| {
        journal.record_with(|| {
            is_released.store(true, Release);
            Some(Event::Released(PINNED)).filter(|&event| !cache.try_apply(event))
        });
    });
}

/// Hooks alone, which vouch for ordinary memory. The kernel, which is asked about any other, has none.
struct Hooks {
    journal: Journal<[Entry; 2]>,
    cache: OnceLock<&'static Model>,
    space: OnceLock<&'static AddressSpace<'static, &'static Hooks, Yielding>>,
}

impl System for &Hooks {
    fn start_watch(&self, _: Span) -> bool {
        false
    }

    fn end_watch(&self, _: Span) {}

    fn report(&self, event: Event) {
        if !self.cache.get().unwrap().try_apply(event) {
            Journal::record(&self.journal, event);
        }
    }

    fn has_regions(&self, _: Span) -> bool {
        true
    }
}

impl Monitor for Hooks {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        let origin = self.space.get().unwrap().lock().and_then(|record| record.origin(pages));
        origin.filter(|&it| it == Kind::Ordinary).map(|_| Notice::Prompt).ok_or(Unwatched::Refused)
    }
}

/// The hook may find the record locked, the cache locked, or neither. No notice follows an unmap.
#[test]
fn a_miss_against_an_unmap_leaves_nothing_cached() {
    check(140, true, |machine| {
        let hooks = &*leaked(Hooks {
            journal: Journal::new(),
            cache: OnceLock::new(),
            space: OnceLock::new(),
        });
        let mut environment = Environment::BARE;
        (environment.journal, environment.monitor) = (&hooks.journal, hooks);
        let cache = *hooks.cache.get_or_init(|| cache(machine, environment));
        let space =
            AddressSpace::new(hooks, &hooks.journal, 2, Storage::new(bytes(1 << 18))).unwrap();
        let space = *hooks.space.get_or_init(|| leaked(space));
        space.lock().unwrap().adopt(PINNED, Kind::Ordinary);

        let hook =
            thread::spawn(|| space.change(Event::Released(PINNED), |it| it.unmapping(PINNED)));
        (0..2).for_each(|_| drop(pin(cache)));
        hook.join().unwrap();
        assert_ne!(pin(cache).key(), pin(cache).key());
    });
}
