//! Names through which processes find their first blocks.

use super::layout::{ROOT_WORDS, ROOTS, ROOTS_AT};
use super::metadata::HeapMetadata;
use super::{Attachment, Error, Heap, Owner};

type Name = [u32; ROOT_WORDS as usize - 1];

fn packed(name: &str) -> Result<Name, Error> {
    let mut bytes = [0; size_of::<Name>()];
    let place = bytes.get_mut(..name.len()).filter(|_| !name.is_empty() && !name.contains('\0'));
    place
        .ok_or(Error::Limit("a root's name has 1 to 32 bytes, none of them zero"))?
        .copy_from_slice(name.as_bytes());
    Ok(core::array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index])))
}

fn places() -> impl Iterator<Item = u32> {
    (0..ROOTS).map(|root| ROOTS_AT + root * ROOT_WORDS)
}

/// Where the roots start.
fn granules(metadata: &HeapMetadata<'_>) -> impl Iterator<Item = u32> {
    places().filter_map(|place| metadata.get(place).checked_sub(1))
}

pub(super) fn is_root(metadata: &HeapMetadata<'_>, granule: u32) -> bool {
    granules(metadata).any(|it| it == granule)
}

fn find(metadata: &HeapMetadata<'_>, name: Name) -> Option<u32> {
    places().find(|&place| {
        metadata.get(place) != 0
            && (place + 1..).zip(name).all(|(at, word)| metadata.get(at) == word)
    })
}

impl<A: Attachment> Heap<'_, A> {
    /// The offset of the root called `name`.
    pub fn root(&self, name: &str) -> Result<Option<u64>, Error> {
        let name = packed(name)?;
        self.locked(|metadata| {
            find(metadata, name).map(|place| self.root_at(metadata, place)).transpose()
        })
    }

    /// Makes the block at `offset` the root called `name`, unless there is one. Returns the offset
    /// that the root has now. There are 16 roots, and a name has up to 32 bytes. A root is the pool's.
    pub fn publish_root(&self, name: &str, offset: u64) -> Result<u64, Error> {
        let name = packed(name)?;
        self.locked(|metadata| {
            let start = self.allocated_at(metadata, offset)?.start;
            if let Some(place) = find(metadata, name) {
                return self.root_at(metadata, place);
            }
            let place = places().find(|&place| metadata.get(place) == 0);
            let place = place.ok_or(Error::Limit("a shared pool has 16 roots; remove one"))?;
            (place..)
                .zip([start + 1].into_iter().chain(name))
                .for_each(|(at, word)| metadata.set(at, word));
            metadata.commit()?;
            self.give(start, Owner::POOL);
            Ok(offset)
        })
    }

    /// Forgets the root called `name`, and returns its offset. The block stays allocated, and is
    /// the caller's unless it has another name.
    pub fn remove_root(&self, name: &str) -> Result<Option<u64>, Error> {
        let name = packed(name)?;
        self.locked(|metadata| {
            let Some(place) = find(metadata, name) else { return Ok(None) };
            let offset = self.root_at(metadata, place)?;
            // First, since a sweep gives a dead owner's root back to the pool.
            let start = metadata.get(place) - 1;
            if granules(metadata).filter(|&it| it == start).count() == 1 {
                let _ = self.transfer(offset, Owner::POOL, self.owner());
            }
            metadata.set(place, 0);
            metadata.commit().map(|()| Some(offset))
        })
    }

    fn root_at(&self, metadata: &HeapMetadata<'_>, place: u32) -> Result<u64, Error> {
        let start =
            metadata.get(place).checked_sub(1).filter(|&start| start < self.layout.granules);
        start.map(|start| self.layout.offset_at(start)).ok_or(Error::Corrupt)
    }
}
