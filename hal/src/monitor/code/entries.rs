//! The places in some code that control reaches by no jump of its own.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek};
use std::ops::Range;

use super::arch;
use super::elf::{Image, Section};
use super::flow::Instruction;

/// Code that is shorter may share its end with its neighbours, as wrappers in assembly do.
const NEIGHBOURHOOD: usize = 192;

/// Those places, as offsets into `code`, which is `bytes` and decodes to `all`.
pub(super) fn find(
    image: &mut Image<impl Read + Seek>,
    section: &Section,
    code: &Range<usize>,
    (bytes, all): (&[u8], &[Instruction]),
) -> io::Result<Vec<u32>> {
    let target = |base: usize, it: &Instruction| {
        Some(base.wrapping_add_signed(it.jumps_to? as i32 as isize))
    };
    // A compiler moves unlikely blocks to a function of their own, from which they jump back.
    let mut related = BTreeSet::new();
    for place in all.iter().filter_map(|it| target(code.start, it)) {
        if !code.contains(&place) && section.offsets.contains(&place) {
            related.extend(image.function_at(section, place)?.map(|it| (it.start, it.end)));
        }
    }
    let mut places = Vec::new();
    if all.iter().any(|it| it.jumps_anywhere) {
        let is_ours = |it: &usize| {
            code.contains(it) || related.iter().any(|&(start, end)| (start..end).contains(it))
        };
        let Some(tables) = arch::tables(bytes, section.address_of(code.start)) else {
            return Ok(all.iter().map(|it| it.start).collect());
        };
        for table in &tables {
            let others = tables.iter().map(|it| it.address).filter(|&it| it > table.address);
            for address in (table.address..others.min().unwrap_or(usize::MAX)).step_by(table.stride)
            {
                let [entry] = image.words(address)?;
                let place = section.offset_of(table.base.wrapping_add_signed(entry as isize));
                let Some(place) = place.filter(|it| entry != 0 && is_ours(it)) else { break };
                places.push(place);
            }
        }
    }
    if code.len() < NEIGHBOURHOOD {
        related.insert((
            code.start.saturating_sub(NEIGHBOURHOOD).max(section.offsets.start),
            code.start,
        ));
        related.insert((code.end, (code.end + NEIGHBOURHOOD).min(section.offsets.end)));
    }
    for (start, end) in related {
        let mut bytes = vec![0; end - start];
        image.read_at(start, &mut bytes)?;
        places.extend(arch::decode(&bytes).flatten().filter_map(|it| target(start, &it)));
    }
    Ok(places
        .into_iter()
        .filter(|it| code.contains(it))
        .map(|it| (it - code.start) as u32)
        .collect())
}
