//! What a program and its user can choose.

mod choices;
mod kinds;
mod sources;
mod table;

pub use choices::{Backend, BlindSpot, LogLevel, Monitor, ShmBackend, SymmetricBackend};
pub use sources::Origin;
pub use table::Settings;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use pindown_core::Switch;
use pindown_core::cache::{DeviceMemory, Monitor as Watcher};
use pindown_core::heap::Strategy;
use pindown_hal::{Error, error, host};

use crate::diagnostics::{Fallbacks, Log};
use table::{ROWS, Row};

#[derive(Clone, Debug, Default)]
struct History {
    /// Where each setting was last set by name, and to what.
    origins: BTreeMap<&'static str, (Origin, String)>,
    warnings: Vec<String>,
    /// Whether `use_mem_hooks` was set by name, which tells its `auto` from its default.
    names_hooks: bool,
}

/// What the program has supplied. A panic cannot leave the list itself half changed.
pub(crate) struct Supplied<T: ?Sized>(pub(crate) AssertUnwindSafe<Vec<Arc<T>>>);

impl<T: ?Sized> Default for Supplied<T> {
    fn default() -> Self {
        Self(AssertUnwindSafe(Vec::new()))
    }
}

impl<T: ?Sized> Clone for Supplied<T> {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.0.clone()))
    }
}

impl<T: ?Sized> fmt::Debug for Supplied<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.len().fmt(f)
    }
}

/// One setting, described.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its name.
    pub name: &'static str,
    /// Its value, as text that can be read back.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// Its default.
    pub default: String,
    /// The values that it takes.
    pub accepts: String,
    /// What it does.
    pub help: &'static str,
    /// Open MPI's names for it.
    pub aliases: &'static [&'static str],
    /// Further names, which bring a warning.
    pub deprecated_aliases: &'static [&'static str],
}

/// A name, a value, and where they stood.
type Assignment = (String, String, Origin);

impl Row {
    /// The setting's names, in the order in which they win.
    fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.name].into_iter().chain(self.aliases.iter().chain(self.deprecated).copied())
    }
}

/// The row for `name`, and the rank of that name among the row's.
fn find(name: &str, origin: &Origin) -> Result<(&'static Row, usize), Error> {
    let plain = name.trim().to_ascii_lowercase().replace('-', "_");
    let plain = plain.strip_prefix("pindown_").unwrap_or(&plain);
    let found =
        ROWS.iter().find_map(|row| Some((row, row.names().position(|known| known == plain)?)));
    found.ok_or_else(|| {
        let start: String = plain.chars().take(64).collect();
        let distance = |known: &&str| strsim::damerau_levenshtein(known, &start);
        let is_like = |known: &&str| {
            distance(known) <= known.len().div_ceil(4) || start.len() > 3 && known.contains(&start)
        };
        let nearest = ROWS.iter().flat_map(Row::names).filter(is_like).min_by_key(distance);
        let remedy = nearest
            .map_or("pindown settings lists them".into(), |it| format!("did you mean {it}?"));
        error!(InvalidInput, "no setting is named {start:?} (in {origin})", "{remedy}")
    })
}

impl Settings {
    /// Sets one setting from text. The name may be an alias.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        self.assign(vec![(name.into(), value.into(), Origin::Code)])
    }

    /// Sets several from `name=value,name=value`, or none if one is wrong. A value may hold commas,
    /// if no `=` follows them.
    pub fn apply(&mut self, text: &str) -> Result<(), Error> {
        self.assign(sources::pairs(text))
    }

    /// Adds a watcher of the program's own to the contexts that are opened with these settings.
    ///
    /// Before a buffer is registered, the watchers are asked in the order in which they were added,
    /// and then the monitor. The first that vouches for the pages decides how they are cached, and
    /// has to call [`Context::invalidate`](crate::Context::invalidate) when they go. To pass, answer
    /// [`Unwatched::NoMonitor`](crate::Unwatched) or `Refused`. Any other refusal is final.
    pub fn add_watcher(&mut self, watcher: Arc<dyn Watcher + Send>) {
        self.watchers.0.push(watcher);
    }

    /// Has the contexts that are opened with these settings recognise another vendor's device memory.
    ///
    /// They ask in the order of adding, and last of all CUDA.
    pub fn add_device_memory(&mut self, memory: Arc<dyn DeviceMemory + Send>) {
        self.device_memory.0.push(memory);
    }

    /// An empty record of fallbacks, with the log that these settings ask for.
    pub(crate) fn fallbacks(&self) -> Fallbacks {
        let level = match self.log {
            LogLevel::Off => log::LevelFilter::Off,
            LogLevel::Warn => log::LevelFilter::Warn,
            LogLevel::Info => log::LevelFilter::Info,
            LogLevel::Debug => log::LevelFilter::Debug,
        };
        Fallbacks::new(Log::new(level, &self.log_file), self.warnings())
    }

    /// How long to wait for a process that holds a lock of a shared segment.
    pub(crate) fn lock_timeout(&self) -> Duration {
        if self.timeout == host::AUTO_TIME { Duration::from_secs(30) } else { self.timeout }
    }

    pub(crate) fn is_profiled(&self) -> bool {
        self.profile || self.publish || self.report.is_some() || self.log != LogLevel::Off
    }

    /// `use_mem_hooks`, unless it has been left to the monitor.
    pub(crate) fn hooks_wish(&self) -> Option<Switch> {
        Some(self.use_mem_hooks).filter(|&wish| wish != Switch::Auto || self.history.names_hooks)
    }

    /// Applies all that one source says. Within it, a setting's own name wins over an alias.
    fn assign(&mut self, assignments: Vec<Assignment>) -> Result<(), Error> {
        let resolve = |(name, value, origin): Assignment| {
            find(&name, &origin).map(|(row, rank)| (row, rank, value, origin))
        };
        let mut resolved = assignments.into_iter().map(resolve).collect::<Result<Vec<_>, _>>()?;
        resolved.sort_by_key(|&(_, rank, ..)| std::cmp::Reverse(rank));
        let mut changed = self.clone();
        for (row, rank, value, origin) in resolved {
            let name = row.names().nth(rank).unwrap_or(row.name);
            (row.set)(&mut changed, value.trim()).ok_or_else(|| {
                let (value, accepts) =
                    (value.chars().take(80).collect::<String>(), (row.accepts)());
                error!(
                    InvalidInput,
                    "{name} cannot be {value:?} (in {origin})", "it takes: {accepts}"
                )
            })?;
            if row.deprecated.contains(&name) {
                changed.warn(format!("{name} (in {origin}) is deprecated; use {}", row.name));
            }
            changed.history.origins.insert(row.name, (origin, (row.show)(&changed)));
        }
        *self = changed;
        Ok(())
    }

    fn warn(&mut self, warning: String) {
        log::warn!("{warning}");
        self.history.warnings.push(warning);
    }

    /// The deprecated names and unknown variables that were met. They are logged too.
    pub fn warnings(&self) -> &[String] {
        &self.history.warnings
    }

    /// Every setting, with its value and where that came from.
    pub fn describe(&self) -> Vec<Setting> {
        let defaults = Self::default();
        let describe = |row: &Row| {
            let (value, default) = ((row.show)(self), (row.show)(&defaults));
            let origin = match self.history.origins.get(row.name) {
                Some((origin, then)) if *then == value => origin.clone(),
                None if value == default => Origin::Default,
                _ => Origin::Code,
            };
            let (name, help, aliases, deprecated_aliases) =
                (row.name, row.help.trim(), row.aliases, row.deprecated);
            Setting {
                name,
                value,
                origin,
                default,
                accepts: (row.accepts)(),
                help,
                aliases,
                deprecated_aliases,
            }
        };
        ROWS.iter().map(describe).collect()
    }

    /// What `allocator` names, or else the default.
    pub(crate) fn strategy(&self, fallbacks: &Fallbacks) -> Strategy {
        Strategy::from_name(&self.allocator).unwrap_or_else(|| {
            let names: Vec<_> =
                pindown_core::unstable::STRATEGY_NAMES.iter().map(|named| named.0).collect();
            fallbacks.report(error!(
                Unavailable,
                ("no allocator is named {:?}, so using bucket", self.allocator),
                ("choose one of: {}", names.join(", "))
            ));
            Strategy::default()
        })
    }
}
