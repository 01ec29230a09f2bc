//! On x86-64, `syscall` is too short to become a jump. So a longer instruction before it does, and
//! the stub runs what lay between the two.

use std::arch::{asm, naked_asm};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};
use pindown_core::Span;

use super::chain::{KNOWS_RING, OWN, dispatch};
use super::intercept::CALLS;
use super::site::{Entrance, Owner, Site};
use crate::monitor::uffd::REGISTER;

pub(super) const REACH: usize = 1 << 31;
pub(super) const STUB_BYTES: usize = 128;
/// The most that a stub copies. A split site then has its `syscall` within one cache line.
const RUN_BYTES: usize = 60;

/// How much of a function another library may overwrite: a jump of 13 bytes, after an `endbr64`.
const HEAD_BYTES: usize = 17;

const SYSCALL: [u8; 2] = [0x0F, 0x05];
const JUMP: u8 = 0xE9;
const JUMP_BYTES: usize = 5;
const SHORT_JUMP: u8 = 0xEB;

impl Site {
    /// What comes before the `syscall`.
    fn run(&self) -> &[u8] {
        if self.room == 0 { &self.bytes[..self.bytes.len() - SYSCALL.len()] } else { &[] }
    }

    fn syscall(&self) -> usize {
        self.address + self.run().len()
    }

    /// Whether its first two bytes lie in two cache lines, so that they cannot change at once.
    fn is_split(&self) -> bool {
        is_split(self.address)
    }
}

fn is_split(address: usize) -> bool {
    address % 64 == 63
}

/// Decodes a function's instructions. It stops at padding, and at a debugger's breakpoint, after
/// which nothing can be trusted.
fn decode(code: &[u8], address: usize) -> impl Iterator<Item = Instruction> {
    let instructions = Decoder::with_ip(64, code, address as u64, DecoderOptions::NONE).into_iter();
    instructions.take_while(|it| !it.is_invalid() && it.mnemonic() != Mnemonic::Int3)
}

/// Whether the function at `address` leaves itself at once.
pub(super) fn is_diverted(code: &[u8], address: usize) -> bool {
    let first_jump = decode(code, address).find(|it| it.flow_control() != FlowControl::Next);
    first_jump.is_some_and(|jump| match jump.flow_control() {
        FlowControl::IndirectBranch => true,
        // One further in is a hook of ours.
        FlowControl::UnconditionalBranch if jump.ip() as usize - address <= 4 => {
            (jump.near_branch_target() as usize).wrapping_sub(address) >= code.len()
        }
        _ => false,
    })
}

/// Where the first instruction of `code`, which is at `address`, jumps to.
pub(super) fn jump_target(code: &[u8], address: usize) -> Option<usize> {
    let (&JUMP, rest) = code.split_first()? else { return None };
    let distance = i32::from_le_bytes(*rest.first_chunk()?);
    Some((address + JUMP_BYTES).wrapping_add_signed(distance as isize))
}

/// Whether the function can be followed as far as the kernel, or a stub.
pub(super) fn is_legible(code: &[u8], address: usize) -> bool {
    let leaves = |it: &Instruction| {
        it.is_jmp_near() && (it.near_branch_target() as usize).wrapping_sub(address) >= code.len()
    };
    decode(code, address).any(|it| it.mnemonic() == Mnemonic::Syscall || leaves(&it))
}

/// Where the function at `address` enters the kernel. Other code jumps to the offsets `entries`.
pub(super) fn entrances(code: &[u8], address: usize, entries: &[u32]) -> Vec<Entrance> {
    if !code.array_windows().any(|&pair| pair == SYSCALL) {
        return Vec::new();
    }
    let all: Vec<_> = decode(code, address).collect();
    let is_target = |it: &Instruction| {
        entries.contains(&((it.ip() as usize - address) as u32))
            || all.iter().any(|jump| jump.near_branch_target() == it.ip())
    };
    let entrance = |index: usize| {
        let is_straight = |it: &&Instruction| it.flow_control() == FlowControl::Next;
        let first = index - all[..index].iter().rev().take_while(is_straight).count();
        let jump =
            all[..first].last().filter(|it| it.flow_control() == FlowControl::UnconditionalBranch);
        let stub = jump.map(|jump| jump.near_branch_target() as usize);
        if let Some(stub) = stub.filter(|stub| stub.wrapping_sub(address) >= code.len())
            && !all[first..=index].iter().any(is_target)
        {
            return Entrance::Hooked { at: all[index].ip() as usize, stub };
        }
        let offset = |index: usize| all[index].ip() as usize - address;
        let can_move = |&start: &usize| {
            !all[start].is_ip_rel_memory_operand()
                && !is_target(&all[start + 1])
                && offset(index) - offset(start) <= RUN_BYTES
        };
        let start = (first..index).rev().take_while(can_move).find(|&start| {
            all[start].len() >= JUMP_BYTES
                && (!is_split(address + offset(start)) || can_repeat(&all[start..index]))
        });
        let is_in_head = |it: &&Instruction| it.ip() as usize - address < HEAD_BYTES;
        let tail = all[index + 1..].iter().take_while(|it| is_straight(it) && is_in_head(it));
        let end = offset(index) + SYSCALL.len();
        let site = start.map(|start| Site {
            address: address + offset(start),
            bytes: code[offset(start)..end].to_vec(),
            room: 0,
            tail: code[end..][..tail.map(Instruction::len).sum()].to_vec(),
        });
        Entrance::Open { at: address + offset(index), site }
    };
    (0..all.len())
        .filter(|&index| all[index].mnemonic() == Mnemonic::Syscall)
        .map(entrance)
        .collect()
}

/// A site for the `syscall` at `address`, by a short jump past the `rest` of its function into what `follows`.
pub(super) fn site_by_padding(address: usize, rest: &[u8], follows: &[u8]) -> Option<Site> {
    let is_filler = |it: Instruction| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    let is_padding = Decoder::new(64, follows, DecoderOptions::NONE).into_iter().all(is_filler);
    let is_in_reach = rest.len() - SYSCALL.len() <= i8::MAX as usize;
    let bytes = [rest, follows.get(..JUMP_BYTES)?].concat();
    (is_padding && is_in_reach && !is_split(address)).then_some(Site {
        address,
        bytes,
        room: rest.len(),
        tail: Vec::new(),
    })
}

fn register(instruction: &Instruction, operand: u32) -> Register {
    instruction.op_register(operand).full_register()
}

/// Whether `run` starts by loading a constant, and does no harm if it runs again and again with a
/// wrong one, and then once with the right one.
fn can_repeat(run: &[Instruction]) -> bool {
    let is_harmless = |(index, it): (usize, &Instruction)| {
        let (target, source) = (register(it, 0), register(it, 1));
        let is_simple = match it.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movsxd => it.op1_kind() != OpKind::Memory,
            Mnemonic::Or => source == Register::None && it.op1_kind() != OpKind::Memory,
            Mnemonic::Xor => source == target,
            _ => false,
        };
        let is_overwritten = |later: &Instruction| [source, target].contains(&register(later, 0));
        is_simple && target != Register::None && !run[index + 1..].iter().any(is_overwritten)
    };
    run.first()
        .is_some_and(|it| it.code() == iced_x86::Code::Mov_r32_imm32 && it.len() == JUMP_BYTES)
        && run.iter().enumerate().all(is_harmless)
}

/// As much of the straight `code` at `from` as can run at `to`.
fn relocated(code: &[u8], from: usize, to: usize) -> Vec<u8> {
    let mut decoder = Decoder::with_ip(64, code, from as u64, DecoderOptions::NONE);
    let mut moved = Vec::new();
    while decoder.can_decode() {
        let (start, it) = (moved.len(), decoder.decode());
        let distance = it.ip_rel_memory_address().wrapping_sub((to + start + it.len()) as u64);
        let mut bytes = code[start..][..it.len()].to_vec();
        if it.is_ip_rel_memory_operand() {
            let Ok(distance) = i32::try_from(distance as i64) else { break };
            let at = decoder.get_constant_offsets(&it).displacement_offset();
            bytes[at..][..4].copy_from_slice(&distance.to_le_bytes());
        }
        moved.extend(bytes);
    }
    moved
}

/// The code of the stub that starts at `address`. It gives `entry` a `syscall` instruction in rcx,
/// which like r11 that instruction would destroy anyway.
///
/// That is the site's own if it is left whole and has no tail, so that a thread which sleeps there can be unwound.
pub(super) fn stub(site: &Site, owner: Owner, address: usize) -> Vec<u8> {
    const LOADS_BYTES: usize = 23;
    HAS_XSAVE.store(is_x86_feature_detected!("xsave"), Relaxed);
    let entry = if owner == Owner::Libc { entry } else { careful_entry };
    let run = site.run();
    let own = address + run.len() + LOADS_BYTES;
    let back = site.syscall().wrapping_sub(own + JUMP_BYTES) as u32;
    let tail = if owner == Owner::Libc { &site.tail[..] } else { &[] };
    let tail = relocated(tail, site.syscall() + SYSCALL.len(), own + SYSCALL.len());
    let is_whole = !site.is_split() && site.room == 0 && tail.is_empty();
    let parts: [&[u8]; 10] = [
        run,
        &[0x48, 0xB9], // mov rcx
        &(if is_whole { site.syscall() } else { own }).to_le_bytes(),
        &[0x49, 0xBB], // mov r11
        &(entry as *const () as usize).to_le_bytes(),
        &[0x41, 0xFF, 0xE3], // jmp r11
        &SYSCALL,
        &tail,
        &[JUMP],
        &back.to_le_bytes(),
    ];
    parts.concat()
}

/// Threads that arrive meanwhile go round a loop: a jump to itself, or at a split site a jump from
/// the place of `syscall` back to the start, which stays.
///
/// # Safety
/// `site` came from `entrances` and is writable, and `stub` is its stub.
pub(super) unsafe fn write_jump(site: &Site, stub: usize, synchronise: fn() -> bool) {
    let store = |address: usize, bytes: &[u8]| {
        // SAFETY: the caller's promise. Every instruction is whole or unreachable after each store.
        unsafe {
            match *bytes {
                [byte] => {
                    asm!("mov byte ptr [{}], {}", in(reg) address, in(reg_byte) byte, options(nostack))
                }
                [low, high] => {
                    asm!("mov word ptr [{}], {:x}", in(reg) address, in(reg) u16::from_le_bytes([low, high]), options(nostack))
                }
                _ => {}
            }
        }
        synchronise();
    };
    let jump = site.address + site.room;
    let [a, b, c, d] = (stub.wrapping_sub(jump + JUMP_BYTES) as u32).to_le_bytes();
    if site.room != 0 {
        (jump..).zip([JUMP, a, b, c, d]).for_each(|(address, byte)| store(address, &[byte]));
        store(site.address, &[SHORT_JUMP, (site.room - SYSCALL.len()) as u8]);
    } else if site.is_split() {
        store(site.syscall(), &[SHORT_JUMP, site.bytes.len().wrapping_neg() as u8]);
        store(site.address + 1, &[a, b]);
        store(site.address + 3, &[c, d]);
        store(site.address, &[JUMP]);
    } else {
        store(site.address, &[SHORT_JUMP, 0xFE]);
        store(site.address + 3, &[c, d]);
        store(site.address + 2, &[b]);
        store(site.address, &[JUMP, a]);
    }
}

/// The instruction cache follows stores by itself.
pub(super) fn flush(_: Span) {}

/// The rights that guard code against stray branches. Here pages have none.
pub(super) fn guard_of(_: &crate::system::loader::Object<'_>, _: Span) -> i32 {
    0
}

/// For `careful_entry`. Relaxed: patching makes every thread pass a fence.
static HAS_XSAVE: AtomicBool = AtomicBool::new(false);

/// Assembly that goes to the label 3 for a call that the hooks take, and otherwise does `$leave`.
macro_rules! entry_code {
    ($enter:literal, $leave:literal, $($line:literal,)* ; $($operands:tt)*) => {
        naked_asm!(
            "endbr64",
            $enter,
            ".irp number, {0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}, {9}, {10}, {11}, {12}, {13}",
            "cmp eax, \\number",
            "je 3f",
            ".endr",
            "cmp eax, {ioctl}",
            "jne 2f",
            "cmp esi, {register}",
            "je 3f",
            "2:",
            $leave,
            "notrack jmp rcx",
            $($line,)*
            const CALLS[0], const CALLS[1], const CALLS[2], const CALLS[3], const CALLS[4],
            const CALLS[5], const CALLS[6], const CALLS[7], const CALLS[8], const CALLS[9],
            const CALLS[10], const CALLS[11], const CALLS[12], const CALLS[13],
            ioctl = const libc::SYS_ioctl,
            register = const REGISTER as i32,
            $($operands)*
        )
    };
}

/// Goes to the `syscall` at rcx, or for a memory call stands in for it. It keeps the red zone, and
/// every general and SSE register but rax, rcx and r11.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    entry_code!(
        "",
        "",
        "3: lea rsp, [rsp - 128]",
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
        "call {dispatch}",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "lea rsp, [rbp + 8]",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp, rcx",
        "pop \\register",
        ".endr",
        "lea rsp, [rsp + 128]",
        "add rcx, 2",
        "notrack jmp rcx",
        ;
        dispatch = sym dispatch,
    )
}

/// Does `entry`, and like the kernel also keeps the flags and the AVX and AVX-512 registers.
#[unsafe(naked)]
unsafe extern "C" fn careful_entry() {
    entry_code!(
        "lea rsp, [rsp - 128]; pushfq",
        "popfq; lea rsp, [rsp + 128]",
        ".macro pindown_vectors action",
        "cmp byte ptr [rip + {has_xsave}], 0",
        "je 9f",
        "mov r11, rax; mov rcx, rdx; mov eax, 0xE4; xor edx, edx",
        "\\action [rsp]",
        "mov rax, r11; mov rdx, rcx",
        "9:",
        ".endm",
        // Saving the vectors would cost each call of a ring 200 ns. A chain starts with its first link.
        "3: cmp eax, {ring_call}; jne 5f",
        "mov r11, [rip + {chain}]; cmp r11, [rip + {knows_ring}]; je 2b",
        "5: cld; push rcx; push rbp; mov rbp, rsp",
        // The area for those registers. Its header has to start as zeros.
        "sub rsp, 2688; and rsp, -64",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "mov qword ptr [rsp + 512 + 8 * \\n], 0",
        ".endr",
        "pindown_vectors xsave64",
        "lea rcx, [rip + 4f]",
        "jmp {entry}",
        // `entry` comes back two bytes further.
        "4: ud2",
        "pindown_vectors xrstor64",
        ".purgem pindown_vectors",
        "mov rsp, rbp; pop rbp; pop rcx; add rcx, 2",
        "popfq; lea rsp, [rsp + 128]",
        "notrack jmp rcx",
        ;
        has_xsave = sym HAS_XSAVE,
        ring_call = const libc::SYS_io_uring_enter,
        chain = sym OWN,
        knows_ring = sym KNOWS_RING,
        entry = sym entry,
    )
}

#[cfg(test)]
#[expect(clippy::unwrap_used, reason = "a test")]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread::JoinHandle;

    use super::*;
    use crate::system::raw::{RawPages, protect};

    const ADDRESS: usize = 0x1000;

    /// The site's offset, for a function with one entrance.
    fn only_site(code: &[u8], address: usize) -> Option<usize> {
        match &entrances(code, address, &[])[..] {
            [Entrance::Open { site, .. }] => site.as_ref().map(|it| it.address - address),
            _ => Some(usize::MAX),
        }
    }

    #[test]
    fn the_site_is_the_nearest_long_instruction_that_every_path_takes() {
        let site = |code: &[u8]| only_site(code, ADDRESS);
        // mov ecx, 12; mov rsi, rdi; mov eax, ecx; syscall
        assert_eq!(site(&[0xB9, 12, 0, 0, 0, 0x48, 0x89, 0xFE, 0x89, 0xC8, 0x0F, 0x05]), Some(0));
        // mov eax, 0x50F; syscall, whose constant looks like another
        assert_eq!(site(&[0xB8, 0x0F, 0x05, 0, 0, 0x0F, 0x05]), Some(0));
        // jz to the syscall; mov eax, 9; syscall
        assert_eq!(site(&[0x74, 5, 0xB8, 9, 0, 0, 0, 0x0F, 0x05]), None);
        // mov eax, 9; lea rdi, [rip]; syscall
        assert_eq!(site(&[0xB8, 9, 0, 0, 0, 0x48, 0x8D, 0x3D, 0, 0, 0, 0, 0x0F, 0x05]), None);
        // mov eax, 9; add edi, eax; syscall, which must not be repeated
        let counts = [0xB8, 9, 0, 0, 0, 0x01, 0xC7, 0x0F, 0x05];
        assert_eq!([site(&counts), only_site(&counts, ADDRESS + 63)], [Some(0), None]);
    }

    #[test]
    fn other_libraries_jumps_are_recognised() {
        let far = |register: [u8; 2], jump: &[u8]| {
            [&register, &0x1234_usize.to_le_bytes()[..], jump].concat()
        };
        assert!(is_diverted(&[JUMP, 0xFB, 0, 0, 0, 0x0F, 0x05], ADDRESS));
        assert!(is_diverted(&far([0x48, 0xB8], &[0xFF, 0xE0]), ADDRESS));
        assert!(is_diverted(&far([0x49, 0xBB], &[0x41, 0xFF, 0xE3]), ADDRESS));
        assert!(!is_diverted(&[0xB8, 11, 0, 0, 0, 0x0F, 0x05, 0xC3], ADDRESS));
    }

    #[test]
    fn a_breakpoint_makes_a_function_illegible() {
        assert!(is_legible(&[0xB8, 12, 0, 0, 0, 0x0F, 0x05], ADDRESS));
        assert!(!is_legible(&[0xCC, 12, 0, 0, 0, 0x0F, 0x05], ADDRESS));
    }

    #[test]
    fn a_thread_that_arrives_after_any_step_of_a_patch_makes_the_right_call() {
        // mov eax, getpid; or r10d, 0x40; syscall; ret
        const CODE: [u8; 12] = [0xB8, 39, 0, 0, 0, 0x41, 0x83, 0xCA, 0x40, 0x0F, 0x05, 0xC3];
        static FUNCTION: AtomicUsize = AtomicUsize::new(0);
        static CALLERS: Mutex<Vec<JoinHandle<u32>>> = Mutex::new(Vec::new());
        fn send_a_thread() -> bool {
            // SAFETY: the address holds that function.
            let function: extern "C" fn() -> u32 =
                unsafe { std::mem::transmute(FUNCTION.load(SeqCst)) };
            let (arriving, arrival) = std::sync::mpsc::channel();
            CALLERS
                .lock()
                .unwrap()
                .push(std::thread::spawn(move || (arriving.send(()), function()).1));
            arrival.recv().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(5));
            true
        }
        for offset in [0, 59, 62, 63, 100] {
            let pages = RawPages::map(0, 4096).unwrap();
            let [address, stub_address] = [offset, 1024].map(|it| pages.span().start() + it);
            let site = match entrances(&CODE, address, &[]).pop() {
                _ if offset == 100 => site_by_padding(address + 9, &CODE[9..], &[0xCC; 5]).unwrap(),
                Some(Entrance::Open { site: Some(site), .. }) => site,
                _ => unreachable!("it has a site at {offset}"),
            };
            FUNCTION.store(address, SeqCst);
            // SAFETY: the pages are ours, and outlive the threads that run them.
            unsafe {
                protect(pages.span(), libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC)
                    .unwrap();
                for (at, code) in
                    [(address, &CODE[..]), (stub_address, &stub(&site, Owner::Other, stub_address))]
                {
                    std::ptr::copy(code.as_ptr(), at as *mut u8, code.len());
                }
                write_jump(&site, stub_address, send_a_thread);
            }
            let callers = std::mem::take(&mut *CALLERS.lock().unwrap());
            let results: Vec<_> = callers.into_iter().map(|it| it.join().unwrap()).collect();
            assert!(results.len() >= 4 && results.iter().all(|&it| it == std::process::id()));
        }
    }
}
