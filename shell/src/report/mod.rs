//! What a context has done and why, in a form for people and for JSON.

mod text;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a context, a process or a job has done, summed over its rails. It holds no key and no address.
///
/// With `serde` it is the JSON of the setting `report`, and it displays as that setting's text.
/// Unless the context has `profile` in effect, the times, `mappings` and most of the advice are
/// missing, and every miss of a buffer that no region touched counts as its first use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// The host's name.
    pub host: String,
    /// The process's id.
    pub pid: u32,
    /// The process's rank in its job, if a launcher has given it one.
    pub rank: Option<u64>,
    /// The program's name.
    pub command: String,
    /// How long the context has been open.
    pub seconds: f64,
    /// What registers memory. If that differs between rails or processes, it has each with commas.
    pub backend: String,
    /// The monitor that is at work, in the same form.
    pub monitor: String,
    /// Pins that a cached region served.
    pub hits: u64,
    /// Pins that registered.
    pub misses: u64,
    /// Those, by the name of their cause.
    pub misses_by_cause: BTreeMap<String, u64>,
    /// Calls of `pin` that failed.
    pub failed_pins: u64,
    /// The time that misses took to watch and register memory.
    pub registration_seconds: f64,
    /// The time that deregistering took.
    pub deregistration_seconds: f64,
    /// Idle regions that were dropped to make room.
    pub evictions: u64,
    /// Regions that are registered now.
    pub regions: u64,
    /// The bytes that count against `max_bytes` now.
    pub pinned_bytes: u64,
    /// The limit on those. Of several contexts, the highest.
    pub max_bytes: u64,
    /// If buffers were evicted and used again, about how many bytes it would have taken to keep them.
    pub working_set_bytes: Option<u64>,
    /// The pools of registered memory.
    pub pools: Vec<PoolReport>,
    /// The mappings that missed most, from the worst.
    pub mappings: Vec<MappingReport>,
    /// Each thing that was tried and could not be had.
    pub fallbacks: Vec<String>,
    /// What is wrong, each with its remedy, from the worst.
    pub advice: Vec<String>,
}

/// One pool in a [`Report`], or all with the same name and rights.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolReport {
    /// The name that it was made with.
    pub name: Option<String>,
    /// Its rights, as in the hint `access`.
    pub access: String,
    /// Chunks that are registered.
    pub chunks: u64,
    /// Their size.
    pub bytes: u64,
}

/// The misses in one mapping of a [`Report`], or in all with the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MappingReport {
    /// The path of its file, or a word in brackets such as `[heap]` or `[anonymous]`.
    pub name: String,
    /// Pins that registered.
    pub misses: u64,
    /// The bytes that they registered.
    pub bytes: u64,
    /// The cause of most of them.
    pub cause: String,
}

impl Report {
    /// The share of pins that hit, from 0 to 1, unless there were none.
    pub fn hit_rate(&self) -> Option<f64> {
        let pins = self.hits as f64 + self.misses as f64;
        (pins != 0.0).then(|| self.hits as f64 / pins)
    }

    /// One line of JSON, unless it would be over 4 MiB.
    pub(crate) fn to_json(&self) -> Option<String> {
        [16 << 10, 4 << 20].into_iter().find_map(|room| {
            let mut bytes = vec![0; room];
            let len = serde_json_core::to_slice(self, &mut bytes).ok()?;
            bytes.truncate(len);
            String::from_utf8(bytes).ok()
        })
    }

    /// Adds the counts of `other`. It keeps its own host, process and rank.
    pub fn add(&mut self, other: &Self) {
        // Where the two say the same but for the figures, the one that needed more room is right for both.
        let other_comes_first =
            (other.working_set_bytes, other.misses) > (self.working_set_bytes, self.misses);
        let counts = [
            (&mut self.hits, other.hits),
            (&mut self.misses, other.misses),
            (&mut self.failed_pins, other.failed_pins),
            (&mut self.evictions, other.evictions),
            (&mut self.regions, other.regions),
            (&mut self.pinned_bytes, other.pinned_bytes),
        ];
        counts.into_iter().for_each(|(sum, more)| add(sum, more));
        for (cause, &count) in &other.misses_by_cause {
            add(self.misses_by_cause.entry(cause.clone()).or_default(), count);
        }
        self.registration_seconds += other.registration_seconds;
        self.deregistration_seconds += other.deregistration_seconds;
        self.seconds = self.seconds.max(other.seconds);
        self.max_bytes = self.max_bytes.max(other.max_bytes);
        self.working_set_bytes = self.working_set_bytes.max(other.working_set_bytes);
        for (names, more) in
            [(&mut self.backend, &other.backend), (&mut self.monitor, &other.monitor)]
        {
            *names = distinct(names.split(',').chain(more.split(',')));
        }

        for pool in &other.pools {
            match self
                .pools
                .iter_mut()
                .find(|it| (&it.name, &it.access) == (&pool.name, &pool.access))
            {
                Some(own) => [(&mut own.chunks, pool.chunks), (&mut own.bytes, pool.bytes)]
                    .into_iter()
                    .for_each(|(sum, more)| add(sum, more)),
                None => self.pools.push(pool.clone()),
            }
        }
        for mapping in &other.mappings {
            match self.mappings.iter_mut().find(|it| it.name == mapping.name) {
                Some(own) => {
                    if mapping.misses > own.misses {
                        own.cause.clone_from(&mapping.cause);
                    }
                    add(&mut own.misses, mapping.misses);
                    add(&mut own.bytes, mapping.bytes);
                }
                None => self.mappings.push(mapping.clone()),
            }
        }
        self.mappings.sort_by_key(|it| std::cmp::Reverse(it.misses));
        self.mappings.truncate(MOST_ENTRIES);
        for (own, more) in
            [(&mut self.advice, &other.advice), (&mut self.fallbacks, &other.fallbacks)]
        {
            let both = if other_comes_first {
                [&more[..], own].concat()
            } else {
                [own, &more[..]].concat()
            };
            let mut wordings = std::collections::BTreeSet::new();
            let is_new =
                |text: &String| wordings.insert(text.replace(|c: char| c.is_ascii_digit(), ""));
            *own = both.into_iter().filter(is_new).take(MOST_ENTRIES).collect();
        }
    }
}

/// The longest that adding reports makes a list.
const MOST_ENTRIES: usize = 100;

fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

/// Each of `names` once, with commas.
pub(crate) fn distinct<'n>(names: impl Iterator<Item = &'n str>) -> String {
    let names: std::collections::BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();
    Vec::from_iter(names).join(",")
}
