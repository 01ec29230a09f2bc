//! Plans and pipelines, over simulated devices that fail at random.

use pindown_core::cache::{Budget, Config, Environment, Request};
use pindown_core::rails::{Link, Network, Piece, Pipeline, Policy, Rails, Route};
use pindown_core::sim::{self, FaultRates, Faulty};
use pindown_core::{Access, DeviceError, DeviceLimits, PageSize, Registrar, Span};

use crate::Script;
use crate::rig::{self, reader};

const PAGE: usize = 4096;
const PAGES: usize = 64;
const BASE: usize = 0x10_3000;

type Device = sim::Device<PAGES, 32>;

/// A device whose regions have at most this size.
struct Narrow<'d>(&'d Device, usize);

#[allow(unsafe_code, reason = "the trait has an unsafe method")]
impl Registrar for Narrow<'_> {
    type Key = sim::Key;

    fn register(&self, pages: Span, access: Access) -> Result<sim::Key, DeviceError> {
        assert!(pages.len() <= self.1);
        self.0.register(pages, access)
    }

    unsafe fn deregister(&self, key: sim::Key, pages: Span) -> Result<(), DeviceError> {
        // SAFETY: the caller's promise.
        unsafe { self.0.deregister(key, pages) }
    }

    fn check(&self, pages: Span) -> Result<(), DeviceError> {
        self.0.check(pages)
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(self.0.limits().max_regions, self.1)
    }
}

struct Model<'m> {
    devices: &'m [Device],
    links: &'m [Link],
    policy: Policy,
    message: Span,
    /// Whether it may be sent as several messages, each with a plan of its own.
    is_cut: bool,
}

impl Model<'_> {
    /// `piece` has to come next, after `end` bytes.
    fn check(&self, piece: Piece<sim::Key>, end: &mut usize) {
        assert!(
            piece.offset == *end && (1..=self.links[piece.rail].max_piece).contains(&piece.len)
        );
        *end += piece.len as usize;
        self.check_key(piece);
    }

    fn check_key(&self, piece: Piece<sim::Key>) {
        let span = Span::new(self.message.start() + piece.offset, piece.len as usize).unwrap();
        assert!(
            self.message.covers(span) && piece.key.is_some() == (piece.rail < self.devices.len())
        );
        piece.key.inspect(|&key| {
            self.devices[piece.rail].transfer(key, span, Access::REMOTE_READ).unwrap()
        });
    }

    fn check_rails(&self, mut rails: Vec<usize>) {
        rails.sort_unstable();
        rails.dedup();
        assert!(self.is_cut || rails.len() <= self.policy.max_rdma_per_request);
    }

    fn run(&self, mut pipeline: Pipeline<'_, '_, Faulty<Narrow<'_>>>, script: &mut Script<'_>) {
        let (mut in_flight, mut rails, mut end, mut completed) = (Vec::new(), Vec::new(), 0, 0);
        let cancels_after = script.one_of(&[usize::MAX, usize::MAX, 3]);
        while !pipeline.is_done() && rails.len() < cancels_after {
            match pipeline.next_fragment(reader(0)) {
                Ok(Some(piece)) => {
                    self.check(piece, &mut end);
                    assert!(self.is_cut || piece.len as usize <= self.policy.fragment_size);
                    in_flight.push(piece);
                    rails.push(piece.rail);
                    assert!(in_flight.len() <= self.policy.pipeline_depth);
                }
                Ok(None) => {
                    let piece = in_flight.swap_remove(script.below(in_flight.len()));
                    self.check_key(piece);
                    pipeline.complete(piece.offset).unwrap();
                    assert!(pipeline.complete(piece.offset).is_err());
                    completed += piece.len as usize;
                }
                Err(stopped) => {
                    assert_eq!(
                        (stopped.completed, pipeline.next_fragment(reader(0))),
                        (completed, Err(stopped))
                    );
                    assert!(in_flight.iter().all(|piece| pipeline.complete(piece.offset).is_err()));
                    break;
                }
            }
        }
        assert_eq!(pipeline.is_done(), completed == self.message.len());
        assert_eq!(pipeline.cancel(), completed);
        self.check_rails(rails);
    }
}

/// Replays `bytes`.
pub fn check(bytes: &[u8]) {
    let mut script = Script(bytes);
    let mut policy = Policy::DEFAULT;
    (policy.leave_pinned, policy.leave_pinned_pipeline) =
        script.one_of(&[(true, false), (false, true), (false, false)]);
    (policy.max_rdma_per_request, policy.pipeline_depth) =
        (1 + script.below(4), script.one_of(&[1, 2, 4, 16]));
    policy.min_pipeline_size = script.one_of(&[0, 3 * PAGE, usize::MAX]);
    policy.fragment_size = script.one_of(&[1000, PAGE, 3 * PAGE + 1, 8 * PAGE, usize::MAX]);
    let mut links = vec![Link::UNKNOWN; 1 + script.below(8)];
    for link in &mut links {
        link.bandwidth = script.one_of(&[1, 7, 100, 100, 100, 400_000, u32::MAX, 0]);
        (link.min_piece, link.max_piece) =
            (script.one_of(&[0, 100, 20_000]), script.one_of(&[3000, 30_000, u32::MAX, u32::MAX]));
    }
    let network = Network::new(&links, policy).unwrap();

    let devices: Vec<_> = (0..script.one_of(&[8, 8, 2, 0]).min(links.len()))
        .map(|_| Device::new(BASE, PageSize::KIB_4))
        .collect();
    devices.iter().for_each(|device| device.map(Span::new(BASE, (PAGES - 1) * PAGE).unwrap()));
    let budget = Budget::new(script.one_of(&[PAGE, 6 * PAGE, 70 * PAGE, usize::MAX]));
    let (mut config, mut environment) =
        (Config::new(PageSize::KIB_4, script.one_of(&[1, 3, 20]), 0), Environment::BARE);
    (config.leave_pinned, environment.budget) = (policy.leave_pinned, Some(&budget));
    let mut rates = FaultRates::default();
    (rates.out_of_resources, rates.register) = script.one_of(&[(0, 0), (20, 0), (10, 10)]);
    let (mut storage, seed) = (vec![Vec::new(); devices.len()], script.byte().into());
    let largest = script.one_of(&[usize::MAX, usize::MAX, 5 * PAGE, 16 * PAGE]);
    let make = |(device, bytes)| {
        rig::cache(Faulty::new(Narrow(device, largest), seed, rates), config, environment, bytes)
    };
    let caches: Vec<_> = devices.iter().zip(&mut storage).map(make).collect();
    let rails = Rails::new(&network, &caches);

    while !script.is_over() {
        let start = script.below(256) * 1000;
        let len =
            1 + ((script.below(256) * 1021) >> script.one_of(&[0, 3, 8])) % (PAGES * PAGE - start);
        let model = Model {
            devices: &devices,
            links: &links,
            policy,
            message: Span::new(BASE + start, len).unwrap(),
            is_cut: largest != usize::MAX,
        };
        match rails.route(
            reader(0),
            script.below(256),
            Request::new(BASE + start, len, Access::REMOTE_READ),
        ) {
            Ok(Route::Direct(plan)) => {
                let mut end = 0;
                plan.pieces().for_each(|piece| model.check(piece, &mut end));
                assert_eq!(end, len);
                model.check_rails(plan.pieces().map(|piece| piece.rail).collect());
            }
            Ok(Route::Pipelined(pipeline)) => model.run(pipeline, &mut script),
            Err(error) => {
                assert!(rates.register != 0 || start + len > (PAGES - 1) * PAGE, "{error}")
            }
        }
        let keeps_nothing = !policy.leave_pinned && !policy.leave_pinned_pipeline;
        if keeps_nothing || script.below(4) == 0 {
            // A flush fails while any lease is left.
            caches.iter().filter(|_| !keeps_nothing).for_each(|cache| cache.flush().unwrap());
            assert!(budget.used() == 0 && devices.iter().all(|device| device.regions() == 0));
        }
    }
}
