//! The cache against a list of registrations and a simulated device, with faults and tiny limits.

use pindown_core::cache::hit::{self, RawLease};
use pindown_core::cache::{
    Cache, Config, Environment, Error, Lease, Monitor, Notice, Reader, Request, Unwatched,
};
use pindown_core::journal::{Entry, Event, Journal};
use pindown_core::sim::{self, FaultRates, Faulty, Key};
use pindown_core::{Access, PageSize, Span};

use crate::Script;
use crate::rig::{self, Call, OneThread, Spy};

const PAGES: usize = 48;
type Device = sim::Device<PAGES, 64>;
type Registrar<'d> = Spy<Faulty<&'d Device>>;

/// Holds releases back until it is asked to catch up, and refuses one page.
struct LateMonitor {
    journal: Journal<[Entry; 4]>,
    withheld: std::sync::Mutex<Vec<Span>>,
    notice: Notice,
    refuses: Span,
}

impl Monitor for LateMonitor {
    fn watch(&self, pages: Span) -> Result<Notice, Unwatched> {
        if pages.overlaps(self.refuses) { Err(Unwatched::SharedMapping) } else { Ok(self.notice) }
    }

    fn catch_up(&self) -> bool {
        let journal: &Journal = &self.journal;
        self.withheld
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|span| journal.record(Event::Released(span)));
        true
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Pin,
    Lookup,
    Uncached,
    Persistent,
}

/// What the model knows of a key that the device holds.
struct Known {
    key: Key,
    pages: Span,
    access: Access,
    /// Nothing has happened that rules out its use.
    is_valid: bool,
    is_persistent: bool,
}

struct Model<'c, 's> {
    cache: &'c Cache<'s, &'s Registrar<'s>>,
    device: &'s Device,
    monitor: &'s LateMonitor,
    config: Config,
    /// With no faults, overflows or late reports, the model knows what has to hit.
    is_exact: bool,
    known: Vec<Known>,
    leases: Vec<Lease<'c, Key>>,
    raw_leases: Vec<(RawLease, Key)>,
    served: u64,
    /// The bytes that pins have asked for, and those that were registered for them.
    asked: u64,
    registered: u64,
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let mut script = Script(bytes);
    let page = script.one_of(&[PageSize::KIB_4, PageSize::KIB_64, PageSize::MIB_2]);
    let base = 16 * page.bytes();
    let mut config = Config::new(
        page,
        script.one_of(&[1, 2, 5, 40]),
        script.one_of(&[3, 12, 400]) * page.bytes(),
    );
    config.leave_pinned = script.below(5) != 0;
    config.widen_rights = script.flag();
    config.index_pages = script.one_of(&[1, 8, 64]);
    (config.max_readers, config.spare_slots) = (2, script.one_of(&[0, 16, 200]));

    let is_exact = script.flag();
    let device = Device::new(base, page);
    let mut rates = FaultRates::default();
    if !is_exact {
        [rates.out_of_resources, rates.register, rates.deregister] =
            [(); 3].map(|()| script.one_of(&[0, 10]));
        device.set_max_bytes(script.one_of(&[8, 400]) * page.bytes());
    }
    let registrar = Spy::new(Faulty::new(&device, script.byte().into(), rates));
    let monitor = LateMonitor {
        journal: Journal::new(),
        withheld: Default::default(),
        notice: script.one_of(&[Notice::Prompt, Notice::Lagging]),
        refuses: Span::new(base + 40 * page.bytes(), 1).unwrap(),
    };
    let mut environment = Environment::BARE;
    (environment.journal, environment.monitor) = (&monitor.journal, &monitor);
    if script.flag() {
        environment.host = &OneThread;
    }

    let mut storage = Vec::new();
    let cache = rig::cache(&registrar, config, environment, &mut storage);
    let mut model = Model {
        cache: &cache,
        device: &device,
        monitor: &monitor,
        config,
        is_exact,
        known: Vec::new(),
        leases: Vec::new(),
        raw_leases: Vec::new(),
        served: 0,
        asked: 0,
        registered: 0,
    };
    while !script.is_over() {
        model.step(&mut script, base);
    }

    let statistics = cache.statistics().unwrap();
    assert_eq!(statistics.hits + statistics.misses.total(), model.served);
    assert!(
        statistics.peak_regions <= config.max_regions && statistics.peak_bytes <= config.max_bytes
    );
    assert_eq!((statistics.regions, statistics.bytes), (device.regions(), device.bytes()));
    assert_eq!(hit::has_leases(&cache), model.held().next().is_some());
    model.release_all();
    drop(model);
    assert!(!hit::has_leases(&cache));
    registrar.inner.set_rates(FaultRates::default());
    if bytes.len().is_multiple_of(2) {
        cache.flush().unwrap();
        assert_eq!(device.regions(), 0);
    }
    drop(cache);
    assert_eq!((device.regions(), device.bad_deregistrations()), (0, 0));
}

impl Model<'_, '_> {
    fn step(&mut self, script: &mut Script<'_>, base: usize) {
        let quarter = self.config.page_size.bytes() / 4;
        let start = base + script.below(4 * PAGES) * quarter + script.below(2);
        let longest = script.one_of(&[2, 8, 40]);
        let buffer = Span::new(start, 1 + script.below(longest) * quarter).unwrap();
        match script.below(32) {
            0..12 => self.request(Way::Pin, buffer, script),
            12 if script.below(4) == 0 => {
                // Many in flight: a pin with the usual rights by reader 0, whose lease is kept.
                (0..script.below(64))
                    .for_each(|_| self.request(Way::Pin, buffer, &mut Script(&[1, 2, 0, 1])))
            }
            12 => self.batch(buffer, script),
            13 if !self.leases.is_empty() => {
                let lease = self.leases.swap_remove(script.below(self.leases.len().min(256)));
                let key = lease.key();
                match hit::into_raw(script.one_of(&[rig::reader(0), Reader::SHARED]), lease) {
                    Ok(raw) => self.raw_leases.push((raw, key)),
                    Err(lease) => {
                        assert!(self.config.spare_slots < 200 || self.held().count() > 8);
                        self.leases.push(lease)
                    }
                }
            }
            17 if !self.raw_leases.is_empty() => {
                let index = script.below(self.raw_leases.len().min(256));
                let (raw, _) = self.raw_leases.swap_remove(index);
                rig::release(self.cache, raw);
            }
            14 | 15 => self.request(Way::Lookup, buffer, script),
            16 => {
                let way = script.one_of(&[Way::Uncached, Way::Persistent]);
                self.request(way, buffer, script);
            }
            17..24 if !self.leases.is_empty() => {
                drop(self.leases.swap_remove(script.below(self.leases.len().min(256))))
            }
            24 => self.leases.extend(self.leases.first().map(|lease| lease.try_clone().unwrap())),
            25..29 => self.replace(buffer, script),
            29 => self.revoke(script.one_of(&[buffer, buffer, Span::ALL])),
            30 if self.cache.collect().is_ok() && self.is_exact => {
                self.learn(None);
                assert!(self.known.iter().all(|known| known.is_valid || self.is_leased(known.key)));
            }
            31 if script.below(8) == 0 => self.go_round(base, script.byte()),
            31 => self.release_all(),
            _ => {}
        }
        self.learn(None);

        let is_registered = |key| self.known.iter().any(|known| known.key == key);
        assert!(self.held().all(is_registered), "a leased key was deregistered");
        assert!(
            self.device.regions() <= self.config.max_regions
                && self.device.bytes() <= self.config.max_bytes
        );
        if self.is_exact && !self.config.leave_pinned {
            assert!(
                self.known.iter().all(|known| known.is_persistent || self.is_leased(known.key))
            );
        }
    }

    /// Loops over a few more pages than fit, for long enough that eviction notices.
    fn go_round(&mut self, base: usize, choice: u8) {
        let page = self.config.page_size.bytes();
        let room = self.config.max_regions.min(self.config.max_bytes / page);
        let count = (room + 1 + usize::from(choice % 3)).min(PAGES);
        for index in (0..count).cycle().take(2 * count + 40) {
            // A pin with the usual rights, whose lease ends at once.
            let mut plain = Script(&[1]);
            self.request(Way::Pin, Span::new(base + index * page, 1).unwrap(), &mut plain);
        }
    }

    /// Pins pieces of `buffer` as one batch, with a gap or other rights now and then.
    fn batch(&mut self, buffer: Span, script: &mut Script<'_>) {
        let (page, mut requests) = (self.config.page_size, Vec::new());
        for start in (buffer.start()..buffer.end()).step_by(page.bytes() / 2) {
            let access =
                script.one_of(&[Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_WRITE]);
            let access = if script.below(4) == 0 { access } else { Access::REMOTE_WRITE };
            requests.extend((script.below(4) != 3).then_some(Request::new(start, 1, access)));
        }
        self.asked += (requests.len() * page.bytes()) as u64;
        let (cache, mut leases) = (self.cache, Vec::new());
        let result = cache.pin_batch(rig::reader(0), &requests, |request, lease| {
            let (piece, access) = (Span::new(request.buffer().0, 1).unwrap(), request.access());
            let is_alike = |it: &&Request| it.access() == access;
            let alike =
                requests.iter().filter(is_alike).map(|it| Span::new(it.buffer().0, 1).unwrap());
            self.learn(Some((Way::Pin, &alike.collect::<Vec<_>>())));
            assert_eq!(self.device.transfer(lease.key(), piece, access), Ok(()));
            assert!(self.serves(lease.access(), access));
            self.served += 1;
            leases.push(request);
            self.leases.push(lease);
        });
        assert!(requests.starts_with(&leases) && result.is_ok() == (leases == requests));
    }

    fn release_all(&mut self) {
        self.leases.clear();
        std::mem::take(&mut self.raw_leases)
            .into_iter()
            .for_each(|(raw, _)| rig::release(self.cache, raw));
    }

    fn held(&self) -> impl Iterator<Item = Key> {
        self.leases.iter().map(Lease::key).chain(self.raw_leases.iter().map(|&(_, key)| key))
    }

    fn is_leased(&self, key: Key) -> bool {
        self.held().any(|held| held == key)
    }

    fn serves(&self, has: Access, asked: Access) -> bool {
        has.contains(asked.with_implied() - Access::RELAXED_ORDERING)
            && (self.config.widen_rights || has.remote() == asked.remote())
            && (asked.contains(Access::RELAXED_ORDERING) || !has.contains(Access::RELAXED_ORDERING))
    }

    /// Takes in the registrar's calls, made for `request` if any. Returns whether one registered.
    fn learn(&mut self, request: Option<(Way, &[Span])>) -> bool {
        let valid: Vec<_> =
            self.known.iter().filter(|known| known.is_valid).map(|known| known.pages).collect();
        let idle = self.known.iter().filter(|known| !self.is_leased(known.key));
        let idle: Vec<_> = idle.map(|known| known.pages).collect();
        let mut has_registered = false;
        for call in self.cache.registrar().take_calls() {
            match call {
                Call::Deregistered(key) => {
                    let gone = self
                        .known
                        .remove(self.known.iter().position(|known| known.key == key).unwrap());
                    assert!(
                        !(gone.is_valid && gone.is_persistent),
                        "a persistent region was evicted"
                    );
                }
                Call::Registered(key, pages, access) => {
                    let (way, asked) = request.expect("only a pin registers");
                    for page in (pages.start()..pages.end()).step_by(self.config.page_size.bytes())
                    {
                        let holds = |span: &Span| {
                            span.overlaps(Span::new(page, self.config.page_size.bytes()).unwrap())
                        };
                        assert!(
                            !self.is_exact || asked.iter().any(holds) || valid.iter().any(holds),
                            "a page was guessed"
                        );
                    }
                    self.registered += pages.len() as u64;
                    assert!(
                        self.registered <= 2 * self.asked,
                        "merges have more than doubled the bytes"
                    );
                    let is_asked = |page| {
                        let page = Span::new(page, self.config.page_size.bytes()).unwrap();
                        asked.iter().any(|it| it.overlaps(page))
                    };
                    let is_idle_and_holds = |page| {
                        idle.iter().any(|span: &Span| (span.start()..span.end()).contains(&page))
                    };
                    let mut added = (pages.start()..pages.end())
                        .step_by(self.config.page_size.bytes())
                        .filter(|&page| !is_asked(page));
                    assert!(added.all(is_idle_and_holds), "a leased region was registered again");
                    let is_persistent = way == Way::Persistent;
                    let is_valid =
                        is_persistent || way == Way::Pin && !pages.overlaps(self.monitor.refuses);
                    self.known.push(Known { key, pages, access, is_valid, is_persistent });
                    has_registered = true;
                }
            }
        }
        has_registered
    }

    fn request(&mut self, way: Way, buffer: Span, script: &mut Script<'_>) {
        let usual =
            [Access::empty(), Access::LOCAL_WRITE, Access::REMOTE_WRITE, Access::REMOTE_WRITE];
        let access = if script.below(4) == 0 {
            Access::from_bits_truncate(script.byte().into())
        } else {
            script.one_of(&usual)
        };
        let reader = script.one_of(&[
            rig::reader(0),
            rig::reader(0),
            rig::reader(1),
            rig::reader(2),
            Reader::SHARED,
        ]);
        // A leased region may have been absorbed, and its heir evicted.
        let must_hit = self.known.iter().any(|known| {
            let is_kept =
                known.is_persistent || !self.is_leased(known.key) || !self.config.leave_pinned;
            known.is_valid
                && is_kept
                && known.pages.covers(buffer)
                && self.serves(known.access, access)
        });

        let (address, len) = (buffer.start(), buffer.len());
        let bytes = buffer.to_pages(self.config.page_size).unwrap().len();
        self.asked += if way == Way::Lookup { 0 } else { bytes as u64 };
        let result = match way {
            Way::Pin => self.cache.pin(reader, address, len, access).map(Some),
            Way::Lookup => self.cache.lookup(reader, address, len, access),
            Way::Uncached => self.cache.pin_uncached(address, len, access).map(Some),
            Way::Persistent => self.cache.pin_persistent(address, len, access).map(Some),
        };
        let has_registered = self.learn(Some((way, &[buffer])));
        assert!(!(way == Way::Lookup && has_registered));
        if self.is_exact && must_hit && matches!(way, Way::Pin | Way::Lookup) {
            assert!(matches!(result, Ok(Some(_))) && !has_registered, "a valid region was missed");
        }
        match result {
            Ok(Some(lease)) => {
                assert_eq!(self.device.transfer(lease.key(), buffer, access), Ok(()));
                let known = self.known.iter().find(|known| known.key == lease.key()).unwrap();
                assert_eq!((lease.region(), lease.access()), (known.pages, known.access));
                assert!(self.serves(known.access, access) && (known.is_valid || has_registered));
                self.served += 1;
                self.leases.extend(script.flag().then_some(lease));
            }
            Err(error @ (Error::Exhausted { .. } | Error::NoRoom { .. })) if self.is_exact => {
                let lasting = || self.known.iter().filter(|it| it.is_valid && it.is_persistent);
                let lasting_bytes: usize = lasting().map(|known| known.pages.len()).sum();
                let could_fit = lasting().count() < self.config.max_regions
                    && lasting_bytes + bytes <= self.config.max_bytes;
                assert_eq!(error.is_retryable(), could_fit, "{error}");
                let is_needed = |known: &Known| {
                    known.is_valid && known.is_persistent || self.is_leased(known.key)
                };
                assert!(self.known.iter().all(is_needed), "an idle region was spared");
            }
            Ok(None)
            | Err(
                Error::Exhausted { .. }
                | Error::NoRoom { .. }
                | Error::TooLarge { .. }
                | Error::Register { .. },
            ) => {}
            Err(other) => panic!("{other}"),
        }
    }

    fn replace(&mut self, buffer: Span, script: &mut Script<'_>) {
        let is_vouched =
            self.known.iter().any(|known| known.is_persistent && known.pages.overlaps(buffer));
        match script.below(3) {
            1.. if !is_vouched && self.config.leave_pinned | !self.is_exact => {
                self.monitor.withheld.lock().unwrap().push(buffer);
                if self.monitor.notice == Notice::Prompt || self.is_exact {
                    self.monitor.catch_up();
                }
                if self.is_exact {
                    self.cache.statistics().unwrap();
                }
            }
            _ => {
                self.cache.invalidate(buffer);
                assert_eq!(self.cache.registrar().take_calls(), [], "invalidating only marks");
            }
        }
        self.rule_out(buffer);
        match script.below(8) {
            0 => self.device.unmap(buffer),
            1 => self.device.map_read_only(buffer),
            _ => self.device.map(buffer),
        }
    }

    fn rule_out(&mut self, span: Span) {
        self.known
            .iter_mut()
            .filter(|known| known.pages.overlaps(span))
            .for_each(|known| known.is_valid = false);
    }

    fn revoke(&mut self, span: Span) {
        self.rule_out(span);
        let result = self.cache.revoke(span);
        self.learn(None);
        let left: Vec<_> = self.known.iter().filter(|known| known.pages.overlaps(span)).collect();
        match result {
            Ok(()) => assert!(left.is_empty(), "a revoked key still works"),
            Err(Error::Leased { regions, .. }) => {
                assert!(
                    regions == left.len() && left.iter().all(|known| self.is_leased(known.key))
                );
            }
            Err(Error::Deregister { .. }) => assert!(!self.is_exact && !left.is_empty()),
            Err(other) => panic!("{other}"),
        }
    }
}
