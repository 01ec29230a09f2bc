//! On aarch64, a site is `svc #0`. It becomes a branch, which the architecture allows while other
//! threads run it.

use std::arch::naked_asm;
use std::ptr;

use object::NativeEndian;
use object::elf::{FileHeader64, GNU_PROPERTY_AARCH64_FEATURE_1_AND};
use object::read::elf::NoteIterator;
use pindown_core::Span;

use super::chain::dispatch;
use super::intercept::CALLS;
use super::site::{Entrance, Owner, Site};
use crate::host;
use crate::monitor::uffd::REGISTER;
use crate::system::loader::Object;

pub(super) const REACH: usize = 1 << 27;
pub(super) const STUB_BYTES: usize = 128;
/// How many of a function's instructions another library may overwrite: five, after a landing pad.
const HEAD: usize = 6;

const PROT_BTI: i32 = 0x10;
const PT_GNU_PROPERTY: u32 = 0x6474_E553;
const SVC: u32 = 0xD400_0001;

fn instructions(code: &[u8]) -> Vec<u32> {
    code.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
}

fn branch(from: usize, to: usize) -> u32 {
    0x1400_0000 | (to.wrapping_sub(from) >> 2) as u32 & 0x03FF_FFFF
}

fn branch_target(from: usize, instruction: u32) -> Option<usize> {
    let offset = (instruction << 6) as i32 >> 4;
    (instruction >> 26 == 0b101).then(|| from.wrapping_add_signed(offset as isize))
}

/// Whether the function at `address` leaves itself at once.
pub(super) fn is_diverted(code: &[u8], address: usize) -> bool {
    let is_branch_to_register = |instruction: u32| instruction & !0x3E0 == 0xD61F_0000;
    jump_target(code, address).is_some()
        || instructions(code).into_iter().take(6).any(is_branch_to_register)
}

/// Where the first instruction of `code`, which is at `address`, jumps to.
pub(super) fn jump_target(code: &[u8], address: usize) -> Option<usize> {
    branch_target(address, u32::from_le_bytes(*code.first_chunk()?))
}

/// Whether the function can be followed as far as the kernel: it has no breakpoint.
pub(super) fn is_legible(code: &[u8], address: usize) -> bool {
    let is_breakpoint = |instruction: u32| instruction == 0xD420_0000;
    !entrances(code, address, &[]).is_empty() && !instructions(code).into_iter().any(is_breakpoint)
}

/// Where the function at `address` enters the kernel.
pub(super) fn entrances(code: &[u8], address: usize, _entries: &[u32]) -> Vec<Entrance> {
    let all = instructions(code);
    let entrance = |(index, &instruction): (usize, &u32)| {
        let at = address + 4 * index;
        if instruction != SVC {
            let stub = branch_target(at, instruction)?;
            return (stub.wrapping_sub(address) >= code.len())
                .then_some(Entrance::Hooked { at, stub });
        }
        let tail = code.get(4 * (index + 1)..4 * HEAD.min(all.len())).unwrap_or_default().to_vec();
        let site = Site { address: at, bytes: SVC.to_le_bytes().to_vec(), room: 0, tail };
        Some(Entrance::Open { at, site: Some(site) })
    };
    all.iter().enumerate().filter_map(entrance).collect()
}

/// Every `svc` is a site by itself.
pub(super) fn site_by_padding(_: usize, _: &[u8], _: &[u8]) -> Option<Site> {
    None
}

/// What does at `to` what `instruction` does at `from`, if it is of a kind that libc has after a call.
fn relocated(instruction: u32, from: usize, to: usize) -> Option<Vec<u32>> {
    const RET: u32 = 0xD65F_03C0;
    let distance = (instruction << 8) as i32 >> 13;
    match instruction {
        // b.cond, which becomes its opposite round a branch that reaches further.
        _ if instruction & 0xFF00_0010 == 0x5400_0000 => {
            let target = from.wrapping_add_signed(4 * distance as isize);
            Some(vec![0x5400_0040 | (instruction & 15 ^ 1), branch(to + 4, target)])
        }
        // adrp
        _ if instruction & 0x9F00_0000 == 0x9000_0000 => {
            let moved_by = (to >> 12).wrapping_sub(from >> 12) as u32;
            let pages = ((distance << 2) as u32 | instruction >> 29 & 3).wrapping_sub(moved_by);
            Some(vec![instruction & 0x9F00_001F | (pages & 3) << 29 | pages << 3 & 0x00FF_FFE0])
        }
        // Other branches, adr, and loads of a literal.
        _ if instruction & 0x1C00_0000 == 0x1400_0000 && instruction != RET => None,
        _ if instruction & 0x1F00_0000 == 0x1000_0000 => None,
        _ if instruction & 0x3B00_0000 == 0x1800_0000 => None,
        _ => Some(vec![instruction]),
    }
}

/// The code of the stub that starts at `address`. A call that `entry` leaves is made with the
/// stack as it was, which `clone` needs.
pub(super) fn stub(site: &Site, owner: Owner, address: usize) -> Vec<u8> {
    const RESTORE: u32 = 0xA8C1_7BF0; // ldp x16, x30, [sp], #16
    let entry = entry as *const () as usize;
    let mut code = vec![
        0xA9BF_7BF0, // stp x16, x30, [sp, #-16]!
        0x5800_00F0, // ldr x16, the address below
        0xD63F_0200, // blr x16
        0xB500_00F0, // cbnz x16, the second restore
        RESTORE,
        SVC,
        0x1400_0005, // b, past the second restore
        0,
        entry as u32,
        (entry >> 32) as u32,
        RESTORE,
    ];
    let mut back = site.address + 4;
    for instruction in instructions(if owner == Owner::Libc { &site.tail } else { &[] }) {
        let Some(moved) = relocated(instruction, back, address + 4 * code.len()) else { break };
        code.extend(moved);
        back += 4;
    }
    code.push(branch(address + 4 * code.len(), back));
    code.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// # Safety
/// `site` came from `entrances` and is writable, and `stub` is its stub.
pub(super) unsafe fn write_jump(site: &Site, stub: usize, synchronise: fn() -> bool) {
    let place = ptr::with_exposed_provenance_mut::<u32>(site.address);
    // SAFETY: the caller's promise. An aligned store of one instruction is atomic.
    unsafe { place.write_volatile(branch(site.address, stub).to_le()) };
    Span::new(site.address, 4).into_iter().for_each(flush);
    synchronise();
}

/// `PROT_BTI`, if the loader has given that to the `code` of `object`, and no earlier patch may have taken it away.
///
/// Another library's patch overwrites a function's landing pad, and so must never get it back.
pub(super) fn guard_of(object: &Object<'_>, code: Span) -> i32 {
    const HWCAP2_BTI: libc::c_ulong = 1 << 17;
    let is_marked = |(notes, _): (Span, u32)| {
        // SAFETY: the notes are in a segment that is loaded and read-only.
        let notes = unsafe {
            std::slice::from_raw_parts(ptr::with_exposed_provenance(notes.start()), notes.len())
        };
        let note = NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian, 8, notes)
            .ok()?
            .next()
            .ok()??;
        let mut properties = note.gnu_properties(NativeEndian)?.flatten();
        let features = properties.find(|it| it.pr_type() == GNU_PROPERTY_AARCH64_FEATURE_1_AND)?;
        Some(features.data_u32(NativeEndian).ok()? & 1 == 1)
    };
    let is_untouched = |page| host::page_entry(page).is_some() && !host::is_private_page(page);
    // SAFETY: it only reads.
    let is_guarded = unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_BTI != 0
        && object.segments(PT_GNU_PROPERTY).find_map(is_marked) == Some(true)
        && (code.start()..code.end()).step_by(host::page_size().bytes()).all(is_untouched);
    if is_guarded { PROT_BTI } else { 0 }
}

/// Makes what was stored in `code` visible to instruction fetches.
pub(super) fn flush(code: Span) {
    unsafe extern "C" {
        fn __clear_cache(start: usize, end: usize);
    }
    // SAFETY: the range is mapped, and its contents do not change.
    unsafe { __clear_cache(code.start(), code.end()) };
}

/// Stands in for the `svc` of a memory call, and returns in x16 whether it did. It keeps the flags
/// and every other register but x0. The stub keeps x16 and x30.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "hint #34", // bti c
        ".irp number, {0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {9}, {10}, {11}, {12}, {13}",
        "sub w16, w8, #\\number",
        "cbz w16, 3f",
        ".endr",
        "sub w16, w8, #{ioctl}",
        "cbnz w16, 2f",
        "movz w16, #({register} & 0xFFFF)",
        "movk w16, #({register} >> 16), lsl #16",
        "eor w16, w16, w1",
        "cbz w16, 3f",
        "2: mov x16, #0",
        "ret",
        "3:",
        // A `Call` at 0, which is x8 and then x0 to x5. The flags at 80, x30 at 168, vectors at 176.
        "sub sp, sp, #688",
        "str x8, [sp]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 17, 18",
        "str x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "mrs x16, nzcv",
        "str x16, [sp, #80]",
        "stp x9, x30, [sp, #160]",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "str q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "mov x0, sp",
        "bl {dispatch}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "ldr q\\n, [sp, #176 + 16 * \\n]",
        ".endr",
        "ldp x9, x30, [sp, #160]",
        "ldr x16, [sp, #80]",
        "msr nzcv, x16",
        ".irp n, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 14, 15, 17, 18",
        "ldr x\\n, [sp, #8 + 8 * \\n]",
        ".endr",
        "add sp, sp, #688",
        "mov x16, #1",
        "ret",
        const CALLS[0], const CALLS[1], const CALLS[2], const CALLS[3], const CALLS[4], const CALLS[5],
        const CALLS[6], const CALLS[7], const CALLS[8], const CALLS[9], const CALLS[10], const CALLS[11],
        const CALLS[12], const CALLS[13],
        ioctl = const libc::SYS_ioctl,
        register = const REGISTER as u32,
        dispatch = sym dispatch,
    )
}
