//! Vouching for mapped files, which can lose pages in two ways.
//!
//! | Loss | What shows it |
//! | --- | --- |
//! | The file is truncated or gets a hole | inotify. Loaded objects and what the program vouches for need nothing |
//! | The mapping goes | The usual watchers. Where they cannot, a look at what is mapped there now |
//!
//! That look is enough for a shared mapping, whose pages are the file's own however often it is mapped.
//! A private one has copies, so it needs a watcher.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pindown_core::Span;
use pindown_core::cache::{Notice, Unwatched};
use pindown_core::unstable::Terms;
use pindown_hal::{
    Error, FileChanges, FileVersion, FileView, MappedFile, Mapping, error, host, loaded_object_at,
};

use super::checks::Checks;
use super::sources::{Scope, Sources};

/// A mapping that was refused is examined again after this many pins.
const REFUSALS: u64 = 255;
/// A look that reads more mappings than this, and than the region has pages, costs more than it saves.
const CHEAP_TO_LIST: usize = 1000;

pub(super) struct Files {
    sources: Arc<Sources>,
    changes: FileChanges,
    /// For vouched files, whose number a later file could get once they are gone.
    removals: FileChanges,
    /// Each holds the hash of a mapping, and below it how many more pins it is refused without a look.
    /// Relaxed: a wrong value only costs time.
    refused: Box<[AtomicU64]>,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Files {
    pub(super) fn new(sources: Arc<Sources>) -> Self {
        let refused = (0..64).map(|_| 0.into()).collect();
        Self {
            sources,
            changes: FileChanges::of_pages(),
            removals: FileChanges::of_removal(),
            refused,
        }
    }

    /// Vouches for `pages`, some of which the usual watchers do not take.
    #[cold]
    pub(super) fn watch(&self, pages: Span, is_persistent: bool) -> Result<Terms, Unwatched> {
        let mut mappings = Vec::new();
        let listed = self.sources.mappings.visit(pages, |mapping| {
            mappings.push(mapping);
            ControlFlow::<()>::Continue(())
        });
        let parts = || mappings.iter().filter_map(|it| Some((it, it.span.intersection(pages)?)));
        let is_whole = parts().map(|(_, part)| part.len()).sum::<usize>() == pages.len();
        if listed.is_err() || !is_whole || self.sources.needs_hooks && !self.sources.has_hooks() {
            return Err(Unwatched::Refused);
        }
        if !is_persistent && mappings.iter().any(|it| !it.is_accessible) {
            return Err(Unwatched::Inaccessible);
        }

        // It is read first, so that it covers a change to one file while the next is being watched.
        let has_several = mappings.iter().filter(|it| !it.is_private).count() > 1;
        let any = has_several.then(|| self.queue(is_persistent).version(FileChanges::ANY));
        let mut checks = Checks { is_persistent, ..Checks::default() };
        for (mapping, part) in parts() {
            if mapping.is_private {
                match self.sources.watch(part, Scope::Any) {
                    Err(why) if !is_persistent => return Err(why),
                    notice => checks.catches_up |= notice == Ok(Notice::Lagging),
                }
            } else {
                self.watch_remembering(mapping, part, &mut checks)?;
            }
        }
        checks.version = checks.version.map(|version| any.unwrap_or(version));
        self.terms(pages, checks)
    }

    /// The cheapest terms that make `checks`.
    pub(super) fn terms(&self, pages: Span, checks: Checks) -> Result<Terms, Unwatched> {
        Ok(match checks {
            Checks { version: None, looks: false, catches_up: false, .. } => {
                Terms::Notice(Notice::Prompt)
            }
            Checks { version: None, looks: false, is_persistent: false, .. } => {
                Terms::Notice(Notice::Lagging)
            }
            _ => Terms::Checked(
                checks.tag(pages, &self.sources.mappings).or(Err(Unwatched::Refused))?,
            ),
        })
    }

    fn queue(&self, is_persistent: bool) -> &FileChanges {
        if is_persistent || self.sources.is_vouched { &self.removals } else { &self.changes }
    }

    pub(super) fn is_current(&self, pages: Span, tag: u64) -> bool {
        let checks = Checks::of(tag, |slot, is_persistent| self.queue(is_persistent).version(slot));
        let has_caught_up = match checks {
            Checks { catches_up: false, .. } => true,
            Checks { is_persistent: true, .. } => (self.sources.await_reports(), true).1,
            _ => self.sources.catch_up(),
        };
        has_caught_up
            && checks
                .tag(pages, &self.sources.mappings)
                .map_or(checks.is_persistent, |now| now == tag)
    }

    /// Does `watch_file`, unless that has refused the mapping lately.
    fn watch_remembering(
        &self,
        mapping: &Mapping,
        part: Span,
        checks: &mut Checks,
    ) -> Result<(), Unwatched> {
        let name = mapping.name().unwrap_or_default();
        let key = hash((mapping.span, part.len(), mapping.file, &name));
        let entry = &self.refused[key as usize % self.refused.len()];
        let count_down =
            |old: u64| (old | REFUSALS == key | REFUSALS && old & REFUSALS != 0).then(|| old - 1);
        if checks.is_persistent || entry.fetch_update(Relaxed, Relaxed, count_down).is_err() {
            let Err(error) = self.watch_file(mapping, &name, part, checks) else { return Ok(()) };
            entry.store(key | REFUSALS, Relaxed);
            self.sources
                .fallbacks
                .warn_once(error.reason(), format_args!("{name:?} is never cached: {error}"));
        }
        Err(if self.sources.is_vouched { Unwatched::Refused } else { Unwatched::SharedMapping })
    }

    fn watch_file(
        &self,
        mapping: &Mapping,
        name: &Path,
        part: Span,
        checks: &mut Checks,
    ) -> Result<(), Error> {
        let (is_loaded, is_persistent) = (self.is_loaded(name, part), checks.is_persistent);
        // Truncating a loaded object would take the program's code away too.
        let is_vouched = is_loaded || is_persistent || self.sources.is_vouched;
        if !is_vouched {
            checks.version = self.version(mapping, name)?.or(checks.version);
        }
        let (is_hooked, has_query) =
            (self.sources.is_hooked(part), self.sources.mappings.has_query());
        if let Ok(notice) = self.sources.watch(part, Scope::Any) {
            checks.catches_up |= notice == Notice::Lagging;
            // The kernel reports neither `shmdt` nor `remap_file_pages`.
            let is_shared = mapping.file.is_some_and(|it| it.is_shared && has_query);
            checks.looks |= !is_hooked && (is_shared || MappedFile::is_segment(name));
            return Ok(());
        }
        if is_hooked && (is_loaded || is_vouched && !has_query) {
            return Ok(());
        }

        let (view, listed) = self.view(mapping)?;
        if !(view.is_shared || is_persistent || is_vouched && is_hooked) {
            return Err(error!(
                Unavailable,
                "the kernel cannot watch this private mapping of a file",
                "map it shared, run Linux 6.7, or use hooks and set cache_shared_mappings=on"
            ));
        }
        if !is_persistent && listed > CHEAP_TO_LIST.max(part.len() / host::page_size().bytes()) {
            return Err(error!(
                Unavailable,
                "checking it would mean reading the list of all mappings, which is long",
                "pin more of it at once, or run Linux 6.11"
            ));
        }
        if is_vouched
            && !is_hooked
            && let Some(file) = MappedFile::vouched(mapping.span, view, name)
        {
            match self.removals.watch(&file, None) {
                Err(error) if !is_persistent => return Err(error),
                version => checks.version = version.ok().flatten().or(checks.version),
            }
        }
        checks.looks = true;
        Ok(())
    }

    /// Whether `part` is in a loaded object, and still shows that object's file, which has `name`.
    fn is_loaded(&self, name: &Path, part: Span) -> bool {
        let start = loaded_object_at(part).and_then(|start| Span::new(start, 1));
        let first =
            start.and_then(|start| self.sources.mappings.visit(start, ControlFlow::Break).ok()?);
        first.is_some_and(|first| first.name().is_ok_and(|it| it == name))
    }

    /// The mapping's file, and how many other mappings had to be read to learn that.
    fn view(&self, mapping: &Mapping) -> Result<(FileView, usize), Error> {
        let mut view = mapping.file.filter(|_| self.sources.mappings.has_query());
        let listed = match view {
            Some(_) => Ok(0),
            None => self.sources.mappings.visit_files(mapping.span, |it| view = it.file),
        };
        view.zip(listed.ok())
            .ok_or_else(|| error!(Unavailable, "the mapping has changed meanwhile"))
    }

    /// Watches the mapping's file for changes, unless it can have none.
    fn version(&self, mapping: &Mapping, name: &Path) -> Result<Option<FileVersion>, Error> {
        MappedFile::check_name(name)?;
        // Without the query, the file that has the name stands in, which spares later misses the list.
        let key = match mapping.file.filter(|_| self.sources.mappings.has_query()) {
            Some(view) => Some(hash((view.device, view.inode, view.is_shared, name))),
            None => name.metadata().ok().map(|it| hash((it.dev(), it.ino(), mapping.span, name))),
        };
        if let Some(version) = key.and_then(|key| self.changes.known(key)) {
            return Ok(Some(version));
        }
        let (view, _) = self.view(mapping)?;
        // Kernels that have the query refuse to pin such pages for writing.
        let may_be_written =
            view.is_shared && view.is_writable && !self.sources.mappings.has_query();
        let file = MappedFile::find(mapping.span, view, name)?;
        if file.is_on_disk && may_be_written {
            return Err(error!(
                Unavailable,
                "what a card writes to it would reach the disk only once the region has ended",
                "map it read-only, or set cache_shared_mappings=on and revoke it before each msync"
            ));
        }
        self.changes.watch(&file, key)
    }
}
