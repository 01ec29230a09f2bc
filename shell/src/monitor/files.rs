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
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pindown_core::Span;
use pindown_core::cache::{Notice, Unwatched};
use pindown_core::unstable::Terms;
use pindown_hal::{
    Error, FileChanges, FileVersion, FileView, MappedFile, Mapping, error, host, is_loaded_object,
};

use super::sources::Sources;
use super::watchers::Watchers;

/// The low bits of a tag say what each hit has to do. The slot of its file comes next, and then a
/// hash of what the hit has to find.
const CATCHES_UP: u64 = 1;
const HAS_VERSION: u64 = 2;
const LOOKS: u64 = 4;
const SLOT_SHIFT: u32 = 3;
const HASH_SHIFT: u32 = SLOT_SHIFT + FileChanges::SLOTS.ilog2();

/// A mapping that was refused is examined again after this many pins.
const REFUSALS: u64 = 255;
/// A look that reads more mappings than this, and than the region has pages, costs more than it saves.
const CHEAP_TO_LIST: usize = 1000;

/// What the hits on a region have to do.
#[derive(Clone, Copy, Default)]
struct Needs {
    catches_up: bool,
    version: Option<FileVersion>,
    looks: bool,
}

pub(super) struct Files {
    sources: Arc<Sources>,
    /// The usual watchers, which here take a mapping of any kind.
    watchers: Watchers,
    /// Whether the program vouches that no file loses pages.
    is_vouched: bool,
    changes: FileChanges,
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
    pub(super) fn new(sources: Arc<Sources>, watchers: Watchers, is_vouched: bool) -> Self {
        let refused = (0..64).map(|_| 0.into()).collect();
        Self { sources, watchers, is_vouched, changes: FileChanges::default(), refused }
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
        let any = has_several.then(|| self.changes.version(FileChanges::ANY));
        let mut needs = Needs::default();
        for (mapping, part) in parts() {
            if mapping.is_private {
                match self.watchers.watch(part) {
                    Err(why) if !is_persistent => return Err(why),
                    notice => needs.catches_up |= notice == Ok(Notice::Lagging),
                }
            } else {
                self.watch_remembering(mapping, part, is_persistent, &mut needs)?;
            }
        }
        needs.version = needs.version.map(|version| any.unwrap_or(version));
        needs.catches_up &= !is_persistent;
        Ok(match needs {
            Needs { version: None, looks: false, catches_up } => {
                Terms::Notice(if catches_up { Notice::Lagging } else { Notice::Prompt })
            }
            _ => Terms::Checked(self.tag(pages, needs).ok_or(Unwatched::Refused)?),
        })
    }

    /// Does `watch_file`, unless that has refused the mapping lately.
    fn watch_remembering(
        &self,
        mapping: &Mapping,
        part: Span,
        is_persistent: bool,
        needs: &mut Needs,
    ) -> Result<(), Unwatched> {
        let name = || mapping.name().unwrap_or_default();
        let key = hash((mapping.span, part.len(), mapping.file, mapping.file.is_none().then(name)));
        let entry = &self.refused[key as usize % self.refused.len()];
        let count_down =
            |old: u64| (old | REFUSALS == key | REFUSALS && old & REFUSALS != 0).then(|| old - 1);
        if is_persistent || entry.fetch_update(Relaxed, Relaxed, count_down).is_err() {
            let Err(error) = self.watch_file(mapping, part, is_persistent, needs) else {
                return Ok(());
            };
            entry.store(key | REFUSALS, Relaxed);
            self.sources.fallbacks.warn_once(error, || format!("not caching {:?}", name()));
        }
        Err(if self.is_vouched { Unwatched::Refused } else { Unwatched::SharedMapping })
    }

    fn watch_file(
        &self,
        mapping: &Mapping,
        part: Span,
        is_persistent: bool,
        needs: &mut Needs,
    ) -> Result<(), Error> {
        // Truncating a loaded object would take the program's code away too.
        let is_loaded = is_loaded_object(part);
        let is_vouched = is_loaded || is_persistent || self.is_vouched;
        if !is_vouched {
            needs.version = self.version(mapping)?.or(needs.version);
        }
        if let Ok(notice) = self.watchers.watch(part) {
            needs.catches_up |= notice == Notice::Lagging;
            return Ok(());
        }

        let is_hooked = self.sources.is_hooked(part);
        if is_hooked && (is_loaded || is_vouched && !self.sources.mappings.has_query()) {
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
        needs.looks = true;
        Ok(())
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
    fn version(&self, mapping: &Mapping) -> Result<Option<FileVersion>, Error> {
        let name = mapping.name().unwrap_or_default();
        MappedFile::check_name(&name)?;
        // Without the query, the file that has the name stands in, which spares later misses the list.
        let key = match mapping.file.filter(|_| self.sources.mappings.has_query()) {
            Some(view) => Some(hash((view.device, view.inode, view.is_shared, &name))),
            None => name.metadata().ok().map(|it| hash((it.dev(), it.ino(), mapping.span, &name))),
        };
        if let Some(version) = key.and_then(|key| self.changes.known(key)) {
            return Ok(Some(version));
        }
        let (view, _) = self.view(mapping)?;
        // Kernels that have the query refuse to pin such pages for writing.
        let may_be_written =
            view.is_shared && view.is_writable && !self.sources.mappings.has_query();
        let file = MappedFile::find(mapping.span, view, &name)?;
        if file.is_on_disk && may_be_written {
            return Err(error!(
                Unavailable,
                "what a card writes to it would reach the disk only once the region has ended",
                "map it read-only, or set cache_shared_mappings=on and revoke it before each msync"
            ));
        }
        self.changes.watch(&file, key)
    }

    /// The tag for `pages` as they are now. `None` if they are not all mapped.
    fn tag(&self, pages: Span, Needs { catches_up, version, looks }: Needs) -> Option<u64> {
        let (mut hasher, mut bytes) = (DefaultHasher::new(), 0);
        version.hash(&mut hasher);
        if looks {
            let note = |mapping: Mapping| {
                let part = mapping.span.intersection(pages);
                bytes += part.map_or(0, Span::len);
                let file = mapping.file.map(|it| (it.device, it.inode, it.shift, it.is_shared));
                (part, file).hash(&mut hasher);
            };
            self.sources.mappings.visit_files(pages, note).ok()?;
            (bytes == pages.len()).then_some(())?;
        }
        let flags = [(catches_up, CATCHES_UP), (version.is_some(), HAS_VERSION), (looks, LOOKS)];
        let flags: u64 = flags.into_iter().filter(|(has, _)| *has).map(|(_, flag)| flag).sum();
        let slot = version.map_or(0, |it| it.slot as u64);
        Some(hasher.finish() << HASH_SHIFT | slot << SLOT_SHIFT | flags)
    }

    pub(super) fn is_current(&self, pages: Span, tag: u64) -> bool {
        let slot = (tag >> SLOT_SHIFT) as usize % FileChanges::SLOTS;
        let version = (tag & HAS_VERSION != 0).then(|| self.changes.version(slot));
        let needs = Needs { catches_up: tag & CATCHES_UP != 0, version, looks: tag & LOOKS != 0 };
        (!needs.catches_up || self.watchers.catch_up()) && self.tag(pages, needs) == Some(tag)
    }
}
