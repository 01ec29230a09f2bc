//! Where an ELF file has code, and where its functions start and end.

use std::collections::btree_map::{BTreeMap, Entry};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD, SHF_EXECINSTR};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{NativeEndian, ReadCache};

/// The start of `.eh_frame_hdr` as every linker writes it: version 1, a 32-bit pointer, a 32-bit
/// count, and pairs of 32-bit offsets from the header, sorted by the first.
const TABLE_FORMAT: [u8; 4] = [1, 0x1B, 0x03, 0x3B];
/// A longer function is not decoded whole.
const LONGEST_FUNCTION: usize = 1 << 20;

/// A part of the file that is loaded.
#[derive(Clone)]
pub(super) struct Section {
    pub(super) offsets: Range<usize>,
    /// Where the linker has put its first byte.
    address: usize,
}

impl Section {
    fn new((offset, len): (u64, u64), address: u64) -> Self {
        Self {
            offsets: offset as usize..offset.saturating_add(len) as usize,
            address: address as _,
        }
    }

    pub(super) fn address_of(&self, offset: usize) -> usize {
        self.address.wrapping_add(offset - self.offsets.start)
    }

    pub(super) fn offset_of(&self, address: usize) -> Option<usize> {
        let offset = self.offsets.start.checked_add(address.checked_sub(self.address)?)?;
        self.offsets.contains(&offset).then_some(offset)
    }
}

/// A file that holds code. What its headers do not say, it takes to be code of no known function.
pub(crate) struct Image<F> {
    file: F,
    len: usize,
    code: Vec<Section>,
    segments: Vec<Section>,
    /// The address of `.eh_frame_hdr`.
    table: Option<usize>,
    /// What has been read of the tables for unwinding, by offset.
    blocks: BTreeMap<usize, Vec<u8>>,
}

impl<F: Read + Seek> Image<F> {
    pub(crate) fn new(mut file: F) -> io::Result<Self> {
        let len = file.seek(SeekFrom::End(0))? as usize;
        let (data, endian) = (ReadCache::new(file), NativeEndian);
        let header = FileHeader64::parse(&data).ok();
        let sections = header.and_then(|it| it.section_headers(endian, &data).ok());
        let code = (sections.unwrap_or_default().iter())
            .filter(|it| it.sh_flags(endian).contains(SHF_EXECINSTR))
            .filter_map(|it| Some(Section::new(it.file_range(endian)?, it.sh_addr(endian))))
            .collect();
        let segments = header.and_then(|it| it.program_headers(endian, &data).ok());
        let of_type = |kind| {
            let all =
                segments.unwrap_or_default().iter().filter(move |it| it.p_type(endian) == kind);
            all.map(|it| Section::new(it.file_range(endian), it.p_vaddr(endian)))
        };
        let table = of_type(PT_GNU_EH_FRAME).next().map(|it| it.address);
        let segments = of_type(PT_LOAD).collect();
        Ok(Self { file: data.into_inner(), len, code, segments, table, blocks: BTreeMap::new() })
    }

    /// For a file that is read from memory, where `.bss` may lie over its list of sections.
    pub(crate) fn without_sections(self) -> Self {
        Self { code: Vec::new(), ..self }
    }

    /// Whether it is a program or a library.
    pub(crate) fn is_loadable(&self) -> bool {
        !self.segments.is_empty()
    }

    pub(crate) fn read_at(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset as u64))?;
        self.file.read_exact(bytes)
    }

    pub(super) fn code_within(&self, mapped: Range<usize>) -> Vec<Section> {
        let whole = [Section { offsets: 0..self.len, address: 0 }];
        let best = [&self.code[..], &self.segments].into_iter().find(|it| !it.is_empty());
        let cut = |Section { offsets, address }: &Section| {
            let start = offsets.start.max(mapped.start);
            let address = address.wrapping_add(start - offsets.start);
            Section { offsets: start..offsets.end.min(mapped.end).min(self.len), address }
        };
        best.unwrap_or(&whole).iter().map(cut).filter(|it| !it.offsets.is_empty()).collect()
    }

    /// The function round `offset`, which is in `section`, if the table for unwinding has one.
    pub(super) fn function_at(
        &mut self,
        section: &Section,
        offset: usize,
    ) -> io::Result<Option<Range<usize>>> {
        let Some(table) = self.table else { return Ok(None) };
        let wanted = section.address_of(offset);
        let relative = |base: usize, word: i32| base.wrapping_add_signed(word as isize);
        let [format, _, count] = self.words(table)?;
        let count = if format.to_ne_bytes() == TABLE_FORMAT { count as u32 as usize } else { 0 };
        let (mut low, mut high, mut last_below) = (0, count, None);
        while low < high {
            let middle = low.midpoint(high);
            let entry =
                self.words(table.wrapping_add(12 + 8 * middle))?.map(|it| relative(table, it));
            match entry {
                [start, frame] if start <= wanted => {
                    (low, last_below) = (middle + 1, Some((start, frame)))
                }
                _ => high = middle,
            }
        }
        let Some((start, frame)) = last_below else { return Ok(None) };
        // After the length and the parent, a frame description has the start, relative to that word.
        let [begin, len] = self.words(frame.wrapping_add(8))?;
        let is_usual = relative(frame.wrapping_add(8), begin) == start;
        let first =
            section.offset_of(start).filter(|_| is_usual && len as usize <= LONGEST_FUNCTION);
        let function = first.map(|first| first..(first + len as usize).min(section.offsets.end));
        Ok(function.filter(|it| it.contains(&offset)))
    }

    /// What is loaded at `address`, or zeros if the file does not have it.
    pub(super) fn words<const N: usize>(&mut self, address: usize) -> io::Result<[i32; N]> {
        const BLOCK: usize = 2048;
        let offset = self.segments.iter().find_map(|segment| segment.offset_of(address));
        let Some(offset) = offset.filter(|&offset| offset < self.len) else { return Ok([0; N]) };
        let start = offset / BLOCK * BLOCK;
        let block = match self.blocks.entry(start) {
            Entry::Occupied(block) => block.into_mut(),
            Entry::Vacant(place) => {
                let mut block = vec![0; (BLOCK + 16).min(self.len - start)];
                self.file.seek(SeekFrom::Start(start as u64))?;
                self.file.read_exact(&mut block).map(|()| place.insert(block))?
            }
        };
        let words = block[offset - start..].as_chunks().0.first_chunk();
        Ok(words.map_or([0; N], |words| words.map(i32::from_ne_bytes)))
    }
}
