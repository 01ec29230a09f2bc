//! Finding out why pins miss, what that costs, and what would help. A hit never comes here.

mod advice;
mod ended;
mod names;

pub(crate) use advice::Cause;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use log::Level;
use pindown_core::Span;
use pindown_core::cache::{Limit, Misses};
use pindown_core::unstable::{End, Observer};
use pindown_hal::{host, locked};

use crate::diagnostics::Fallbacks;
use crate::report::{MappingReport, Report};
use advice::Facts;
use ended::{Amount, Ended};
use names::Names;

/// Further mappings are counted together.
const MOST_NAMES: usize = 256;
const REPORTED_MAPPINGS: usize = 10;

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    misses: [u64; Cause::COUNT],
    bytes: u64,
    /// Those of them that are private copies of a file's pages.
    copied: u64,
}

impl Tally {
    fn add(&mut self, cause: Cause, bytes: usize) {
        self.misses[cause as usize] += 1;
        self.bytes += bytes as u64;
    }
}

#[derive(Debug)]
struct State {
    all: Tally,
    by_name: BTreeMap<Arc<str>, Tally>,
    names: Names,
    /// The rails' addresses are kept apart by their top bits.
    ended: Ended,
    held: Amount,
    shortage: Option<(Limit, Amount)>,
    registering: u64,
    deregistering: u64,
    failed_pins: u64,
    /// Which causes the log has named.
    has_warned: [bool; Cause::COUNT],
}

/// One context's.
#[derive(Debug)]
pub(crate) struct Profile {
    state: Mutex<State>,
    start: Instant,
    leaves_pinned: bool,
    has_monitor: bool,
    fallbacks: Arc<Fallbacks>,
}

/// A [`Profile`] as one rail's cache sees it.
#[derive(Debug)]
pub(crate) struct RailProfile(pub(crate) Arc<Profile>, pub(crate) usize);

impl Profile {
    pub(crate) fn new(leaves_pinned: bool, has_monitor: bool, fallbacks: Arc<Fallbacks>) -> Self {
        let state = Mutex::new(State {
            all: Tally::default(),
            by_name: BTreeMap::new(),
            names: Names::new(),
            ended: Ended::default(),
            held: Amount::default(),
            shortage: None,
            registering: 0,
            deregistering: 0,
            failed_pins: 0,
            has_warned: [false; _],
        });
        Self { state, start: Instant::now(), leaves_pinned, has_monitor, fallbacks }
    }

    pub(crate) fn note_failure(&self) {
        locked(&self.state).failed_pins += 1;
    }

    /// Whether a report can be made without waiting.
    pub(crate) fn is_free(&self) -> bool {
        !matches!(self.state.try_lock(), Err(std::sync::TryLockError::WouldBlock))
    }

    fn sentence(&self, state: &State, cause: Cause) -> Option<String> {
        let (mapping, _) = state.by_name.iter().max_by_key(|(_, it)| it.misses[cause as usize])?;
        let (has_monitor, shortage) = (self.has_monitor, state.shortage);
        advice::sentence(
            cause,
            &Facts { mapping, has_monitor, shortage, memlock_limit: host::memlock_limit() },
        )
    }

    /// Puts all that it knows into `report`.
    pub(crate) fn fill(&self, report: &mut Report) {
        let (state, causes) =
            (locked(&self.state), Cause::counts(&Misses::default()).map(|(it, _)| it));
        report.misses_by_cause =
            causes.map(|it| (it.name().into(), state.all.misses[it as usize])).into();
        (report.misses, report.failed_pins) = (state.all.misses.iter().sum(), state.failed_pins);
        report.registration_seconds = state.registering as f64 / 1e9;
        report.deregistration_seconds = state.deregistering as f64 / 1e9;
        report.working_set_bytes = state.shortage.map(|(_, needed)| needed.bytes);
        let mapping = |(name, tally): (&Arc<str>, &Tally)| MappingReport {
            name: name.to_string(),
            misses: tally.misses.iter().sum(),
            bytes: tally.bytes,
            cause: causes
                .iter()
                .max_by_key(|&&it| tally.misses[it as usize])
                .map_or("", |it| it.name())
                .into(),
        };
        report.mappings = state.by_name.iter().map(mapping).collect();
        report.mappings.sort_by_key(|it| std::cmp::Reverse(it.misses));
        report.mappings.truncate(REPORTED_MAPPINGS);

        let count = |cause: Cause| state.all.misses[cause as usize];
        let mut worth: Vec<_> =
            causes.into_iter().filter(|&it| count(it) >= it.threshold()).collect();
        worth.sort_by_key(|&it| std::cmp::Reverse(count(it)));
        report.advice.extend(worth.into_iter().filter_map(|it| self.sentence(&state, it)));
        let copying =
            state.by_name.iter().filter_map(|(name, it)| advice::copying(name, it.copied));
        report.advice.extend(copying.take(REPORTED_MAPPINGS));
    }
}

impl RailProfile {
    fn apart(&self, span: Span) -> Span {
        Span::new(span.start() ^ self.1 << (usize::BITS - 6), span.len()).unwrap_or(span)
    }
}

impl Observer for RailProfile {
    fn now(&self) -> u64 {
        self.0.start.elapsed().as_nanos() as u64
    }

    fn registered(&self, asked: Span, region: Span, reason: Misses, since: u64) {
        let (profile, took) = (&*self.0, self.now().saturating_sub(since));
        let counted = Cause::counts(&reason).into_iter().find(|&(_, count)| count != 0);
        let counted = counted.map_or(Cause::FirstUse, |(cause, _)| cause);
        let mut guard = locked(&profile.state);
        let state = &mut *guard;
        // The middle, since neighbours may share the pages at the ends.
        let middle = asked.len() / 2;
        let cause = match state.ended.at(self.apart(asked).start() + middle) {
            _ if !matches!(counted, Cause::FirstUse | Cause::Partial | Cause::Rights) => counted,
            _ if !profile.leaves_pinned => Cause::CacheOff,
            Some((End::Evicted(limit), more)) => {
                let most = state.shortage.map_or(Amount::default(), |(_, it)| it);
                let bytes = most.bytes.max(state.held.bytes + more.bytes);
                let regions = most.regions.max(state.held.regions + more.regions);
                state.shortage = Some((limit, Amount { bytes, regions }));
                Cause::Capacity
            }
            Some((End::Invalidated, _)) if counted == Cause::FirstUse => Cause::Released,
            _ => counted,
        };
        state.ended.remove(self.apart(region));
        state.held = Amount {
            bytes: state.held.bytes + region.len() as u64,
            regions: state.held.regions + 1,
        };
        state.registering += took;

        let mut name = state
            .names
            .of(asked.start() + middle, matches!(cause, Cause::FirstUse | Cause::Released));
        if state.by_name.len() >= MOST_NAMES && !state.by_name.contains_key(&name) {
            name = "[others]".into();
        }
        state.all.add(cause, region.len());
        let tally = state.by_name.entry(Arc::clone(&name)).or_default();
        tally.add(cause, region.len());
        let was_copied = cause == Cause::FirstUse
            && name.starts_with('/')
            && host::is_private_page(asked.start() + middle);
        let before = tally.copied;
        tally.copied += if was_copied { region.len() as u64 } else { 0 };
        // Each time that it has grown fourfold.
        let has_grown = (before | 1).ilog(4) != (tally.copied | 1).ilog(4);
        let copying = advice::copying(&name, tally.copied).filter(|_| has_grown);

        let is_due = state.all.misses[cause as usize] >= cause.threshold()
            && !std::mem::replace(&mut state.has_warned[cause as usize], true);
        let warning = is_due.then(|| profile.sentence(state, cause)).flatten();
        drop(guard);
        let log = &profile.fallbacks.log;
        warning.iter().chain(&copying).for_each(|warning| log.say(Level::Warn, warning));
        let (rail, cause) = (self.1, cause.name());
        log.say(
            Level::Debug,
            format_args!("registered {region} in {name:?} on rail {rail} in {took} ns: {cause}"),
        );
    }

    fn deregistered(&self, region: Span, end: End, since: u64) {
        let took = self.now().saturating_sub(since);
        {
            let state = &mut *locked(&self.0.state);
            state.deregistering += took;
            let Amount { bytes, regions } = state.held;
            state.held = Amount {
                bytes: bytes.saturating_sub(region.len() as u64),
                regions: regions.saturating_sub(1),
            };
            if end != End::Unleased {
                state.ended.add(self.apart(region), end);
            }
        }
        let why = match end {
            End::Evicted(_) => "evicted",
            End::Invalidated => "invalidated or merged",
            End::Unleased => "its last lease has ended",
        };
        self.0
            .fallbacks
            .log
            .say(Level::Debug, format_args!("deregistered {region} on rail {}: {why}", self.1));
    }
}
