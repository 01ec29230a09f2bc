//! What each hit on a checked region has to do, as the tag that the cache keeps for it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use pindown_core::Span;
use pindown_hal::{FileChanges, FileVersion, Mapping, Mappings};

/// The low bits of a tag are flags. The slot of its file comes next, and then a hash of what a hit
/// has to find.
const SLOT_SHIFT: u32 = 4;
const HASH_SHIFT: u32 = SLOT_SHIFT + FileChanges::SLOTS.ilog2();

#[derive(Clone, Copy, Default)]
pub(super) struct Checks {
    /// It waits for the kernel's reports of unmaps.
    pub(super) catches_up: bool,
    /// The file has to have this version still.
    pub(super) version: Option<FileVersion>,
    /// The same parts of the same files have to be mapped there still.
    pub(super) looks: bool,
    /// The program may rely on the key, so a check that cannot be made counts as passed.
    pub(super) is_persistent: bool,
}

impl Checks {
    /// Those of `tag`. `version_of` gets the slot of the file and `is_persistent`.
    pub(super) fn of(tag: u64, version_of: impl FnOnce(usize, bool) -> FileVersion) -> Self {
        let [catches_up, has_version, looks, is_persistent] =
            [0, 1, 2, 3].map(|bit| tag >> bit & 1 == 1);
        let slot = (tag >> SLOT_SHIFT) as usize % FileChanges::SLOTS;
        let version = has_version.then(|| version_of(slot, is_persistent));
        Self { catches_up, version, looks, is_persistent }
    }

    /// The tag for `pages` as they are now.
    pub(super) fn tag(self, pages: Span, mappings: &Mappings) -> io::Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.version.hash(&mut hasher);
        if self.looks {
            let (mut end, mut previous) = (pages.start(), None);
            mappings.visit_files(pages, |Mapping { span, file, .. }| {
                let file = file.map(|it| (it.device, it.inode, it.shift, it.is_shared));
                // Advice or a change of protection splits a mapping, and changes no page.
                if span.start() > end || previous.replace(file) != Some(file) {
                    (span.start().max(pages.start()), end, file).hash(&mut hasher);
                }
                end = span.end().min(pages.end());
            })?;
            end.hash(&mut hasher);
        }
        let flags = [self.catches_up, self.version.is_some(), self.looks, self.is_persistent];
        let flags: u64 =
            flags.into_iter().zip(0..).map(|(is_set, bit)| u64::from(is_set) << bit).sum();
        let slot = self.version.map_or(0, |it| it.slot as u64);
        Ok(hasher.finish() << HASH_SHIFT | slot << SLOT_SHIFT | flags)
    }
}
