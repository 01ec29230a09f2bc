//! On aarch64, a site is `svc #0`. It becomes a branch, which the architecture allows while other
//! threads run it.

use std::arch::naked_asm;
use std::ffi::c_long;
use std::ptr;

use pindown_core::Span;

use super::intercept::intercept;

pub(super) const REACH: usize = 1 << 27;
pub(super) const STUB_BYTES: usize = 32;

const SVC: u32 = 0xD400_0001;

fn instructions(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

fn branch(from: usize, to: usize) -> u32 {
    0x1400_0000 | (to.wrapping_sub(from) >> 2) as u32 & 0x03FF_FFFF
}

pub(super) fn starts_with_jump(code: &[u8]) -> bool {
    let is_branch_to_register = |instruction: u32| instruction & !0x3E0 == 0xD61F_0000;
    let is_branch = |instruction: u32| instruction >> 26 == 0b101;
    instructions(code).take(6).any(is_branch_to_register)
        || instructions(code).take(1).any(is_branch)
}

/// The offsets of the sites.
pub(super) fn sites(code: &[u8], _: usize, _: c_long) -> Vec<usize> {
    (0..)
        .step_by(4)
        .zip(instructions(code))
        .filter(|&(_, it)| it == SVC)
        .map(|(offset, _)| offset)
        .collect()
}

pub(super) fn stub(address: usize, site: usize, _: c_long) -> [u8; STUB_BYTES] {
    let code = [
        0xA9BF_7BF0, // stp x16, x30, [sp, #-16]!
        0x5800_00B0, // ldr x16, the address at the end
        0xD63F_0200, // blr x16
        0xA8C1_7BF0, // ldp x16, x30, [sp], #16
        branch(address + 16, site + 4),
        0,
    ];
    let mut bytes = code
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .chain((entry as *const () as usize).to_ne_bytes());
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}

/// # Safety
/// `site` came from `sites` and is writable, and `stub` is its stub.
pub(super) unsafe fn write_jump(site: usize, stub: usize, synchronise: fn() -> bool) {
    // SAFETY: the caller's promise. An aligned store of one instruction is atomic.
    unsafe {
        ptr::with_exposed_provenance_mut::<u32>(site).write_volatile(branch(site, stub).to_le())
    };
    Span::new(site, 4).into_iter().for_each(flush);
    synchronise();
}

/// Makes what was stored in `code` visible to instruction fetches.
pub(super) fn flush(code: Span) {
    unsafe extern "C" {
        fn __clear_cache(start: usize, end: usize);
    }
    // SAFETY: the range is mapped, and its contents do not change.
    unsafe { __clear_cache(code.start(), code.end()) };
}

/// Stands in for `svc`: it keeps the flags and every register but x0. The stub keeps x16 and x30.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "hint #34", // bti c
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
        "bl {intercept}",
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
        "ret",
        intercept = sym intercept,
    )
}
