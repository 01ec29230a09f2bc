//! On x86-64, a site is `mov eax, NUMBER` with `syscall` after it. The `mov` becomes a jump.

use std::arch::{asm, naked_asm};
use std::ffi::c_long;

use pindown_core::Span;

use super::intercept::intercept;

pub(super) const REACH: usize = 1 << 31;
pub(super) const STUB_BYTES: usize = 32;

const SYSCALL: [u8; 2] = [0x0F, 0x05];
const MOV_EAX: u8 = 0xB8;
const JUMP: u8 = 0xE9;
const JUMP_BYTES: usize = 5;

pub(super) fn starts_with_jump(code: &[u8]) -> bool {
    const ENDBR64: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
    // An indirect jump, or an address loaded into rax or r11 for one. A direct one may be pindown's.
    let code = code.strip_prefix(&ENDBR64).unwrap_or(code);
    match code {
        [JUMP, _, _, _, _, rest @ ..] => !rest.starts_with(&SYSCALL),
        _ => matches!(code, [0xFF, 0x25, ..] | [0x48, 0xB8, ..] | [0x49, 0xBB, ..]),
    }
}

/// The offsets of the sites, or none if the function enters the kernel in any other way too.
pub(super) fn sites(code: &[u8], address: usize, system_call: c_long) -> Vec<usize> {
    let [a, b, c, d] = (system_call as u32).to_le_bytes();
    let site_before = |offset: usize| {
        let site = offset.checked_sub(JUMP_BYTES)?;
        // The first two bytes have to change at once, so they must share a cache line.
        (code[site..offset] == [MOV_EAX, a, b, c, d] && (address + site) % 64 != 63).then_some(site)
    };
    let entries = (0..code.len()).filter(|&offset| code[offset..].starts_with(&SYSCALL));
    entries.map(site_before).collect::<Option<_>>().unwrap_or_default()
}

/// `syscall` destroys rcx and r11, so the stub may too.
pub(super) fn stub(_: usize, site: usize, system_call: c_long) -> [u8; STUB_BYTES] {
    let parts: [&[u8]; 7] = [
        &[MOV_EAX],
        &(system_call as u32).to_le_bytes(),
        &[0x48, 0xB9], // mov rcx, the instruction after `syscall`
        &(site + JUMP_BYTES + SYSCALL.len()).to_le_bytes(),
        &[0x49, 0xBB], // mov r11, entry
        &(entry as *const () as usize).to_le_bytes(),
        &[0x41, 0xFF, 0xE3], // jmp r11
    ];
    let mut bytes = parts.into_iter().flatten().copied();
    std::array::from_fn(|_| bytes.next().unwrap_or(0xCC))
}

/// Threads that arrive meanwhile spin on a two-byte jump to itself.
///
/// # Safety
/// `site` came from `sites` and is writable, and `stub` is its stub.
pub(super) unsafe fn write_jump(site: usize, stub: usize, synchronise: fn() -> bool) {
    let [a, b, c, d] = (stub.wrapping_sub(site + JUMP_BYTES) as u32).to_le_bytes();
    for (offset, pair) in [(0, [0xEB, 0xFE]), (3, [c, d]), (2, [b, c]), (0, [JUMP, a])] {
        // SAFETY: the caller's promise. The instruction is whole or unreachable after each store.
        unsafe {
            asm!("mov word ptr [{}], {:x}", in(reg) site + offset, in(reg) u16::from_le_bytes(pair), options(nostack))
        };
        synchronise();
    }
}

/// The instruction cache follows stores by itself.
pub(super) fn flush(_: Span) {}

/// Stands in for `syscall`: it keeps the red zone and every register but rax, rcx and r11.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        "endbr64",
        "lea rsp, [rsp - 128]",
        // The last seven are a `Call`.
        ".irp register, rcx, rbp, r9, r8, r10, rdx, rsi, rdi, rax",
        "push \\register",
        ".endr",
        "mov rbp, rsp",
        "mov rdi, rsp",
        "and rsp, -16",
        "sub rsp, 256",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "call {intercept}",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "lea rsp, [rbp + 8]",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp, rcx",
        "pop \\register",
        ".endr",
        "lea rsp, [rsp + 128]",
        "notrack jmp rcx",
        intercept = sym intercept,
    )
}
