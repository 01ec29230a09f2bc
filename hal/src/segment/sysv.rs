//! System V segments, and the record of one that its file holds.
#![allow(unsafe_code, reason = "calls libc")]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use pindown_core::PageSize;

use crate::system::error::checked;
use crate::{Error, Pages, error, host};

/// A segment's record. Its file holds these four fields, each in eight little-endian bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Record {
    id: i32,
    pub(super) len: usize,
    pub(super) page_size: PageSize,
    /// Mostly tells it from a segment with the same id in another namespace.
    made_at: i64,
}

fn status(id: i32) -> io::Result<libc::shmid_ds> {
    // SAFETY: zeros are a valid `shmid_ds`, which the call fills.
    unsafe {
        let mut status = std::mem::zeroed();
        checked(libc::shmctl(id, libc::IPC_STAT, &mut status)).map(|_| status)
    }
}

/// The segment goes once nothing has it attached. Until then, Linux lets others attach it.
fn mark_for_removal(id: i32) {
    // SAFETY: it touches no memory.
    unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) };
}

impl Record {
    pub(super) const BYTES: usize = 32;

    /// Makes a segment of `len` bytes, which are whole pages. Call
    /// [`mark_for_removal`](Self::mark_for_removal) whatever follows.
    pub(super) fn create(len: usize, page_size: PageSize, is_sparse: bool) -> Result<Self, Error> {
        let is_huge = page_size > host::page_size();
        let flags = libc::IPC_CREAT | 0o600 | if is_huge { libc::SHM_HUGETLB } else { 0 };
        let flags = flags | if is_sparse && !is_huge { libc::SHM_NORESERVE } else { 0 };
        // SAFETY: it touches no memory.
        let id = checked(unsafe { libc::shmget(libc::IPC_PRIVATE, len, flags) });
        let made = id.and_then(|id| Ok((id, status(id).inspect_err(|_| mark_for_removal(id))?)));
        let (id, status) = made.map_err(|cause| {
            let (pages, remedy) = match is_huge {
                true => (" in huge pages", "raise vm.nr_hugepages, and join vm.hugetlb_shm_group"),
                false => ("", "raise kernel.shmmax, kernel.shmall and kernel.shmmni, or choose another back end"),
            };
            Error::system(format_args!("get a SysV segment of {len} bytes{pages}"), cause, remedy)
        })?;
        Ok(Self { id, len, page_size, made_at: status.shm_ctime as _ })
    }

    pub(super) fn write(&self, file: &File) -> io::Result<()> {
        file.write_all_at(self.to_bytes().as_flattened(), 0)
    }

    pub(super) fn to_bytes(self) -> [[u8; 8]; 4] {
        [self.id as u64, self.len as u64, self.page_size.bytes() as u64, self.made_at as u64]
            .map(u64::to_le_bytes)
    }

    /// The record in `file`, if its segment exists.
    pub(super) fn read(file: &File) -> Result<Self, Error> {
        let mut bytes = [0; Self::BYTES];
        let is_whole = file.read_exact_at(&mut bytes, 0).is_ok();
        Self::from_bytes(if is_whole { &bytes } else { &[] })
    }

    /// The record that `to_bytes` gave, if its segment exists.
    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let record = bytes.as_chunks().0.first_chunk::<4>().and_then(|fields| {
            let [id, len, page, made_at] = fields.map(u64::from_le_bytes);
            let (id, len, page_size) =
                (id.try_into().ok()?, len.try_into().ok()?, PageSize::new(page.try_into().ok()?)?);
            let status = status(id)
                .ok()
                .filter(|it| it.shm_segsz == len && it.shm_ctime as u64 == made_at)?;
            Some(Self { id, len, page_size, made_at: status.shm_ctime as _ })
        });
        record.ok_or_else(|| {
            error!(
                NotFound,
                "the SysV segment is gone, or in another IPC namespace",
                "share that too, or use shm_backend=mmap"
            )
        })
    }

    pub(super) fn mark_for_removal(&self) {
        mark_for_removal(self.id);
    }

    /// Maps the segment over `place`, which has this segment's length.
    pub(super) fn attach(&self, place: &Pages) -> io::Result<()> {
        // SAFETY: the segment replaces only `place`, which nothing uses yet.
        match unsafe { libc::shmat(self.id, place.start().as_ptr().cast(), libc::SHM_REMAP) }
            as isize
        {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
