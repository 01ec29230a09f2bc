//! On x86-64, the two bytes of `syscall` are also found inside other instructions, and in tables.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
};

use super::CONTEXT;
use super::flow::{Effect, Instruction, Register, Table, Value};

pub(super) const SYSTEM_CALL: [u8; 2] = [0x0F, 0x05];
pub(super) const NUMBER: Register = 0;
pub(super) const THIRD_ARGUMENT: Register = 2;

/// rax, rcx, rdx, rsi, rdi and r8 to r11.
const LOST_IN_A_CALL: u32 = 0b1111_1100_0111;
/// rax, rcx and r11.
const LOST_IN_THE_KERNEL: u32 = 0b1000_0000_0011;
const LONGEST_INSTRUCTION: usize = 15;
/// `mov rax, 15` starts the return from a signal, whose entry in the table for unwinding is a byte early.
const SIGNAL_RETURN: [u8; 7] = [0x48, 0xC7, 0xC0, 15, 0, 0, 0];

/// Where decoding from some byte leads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    AtTheCall,
    PastIt,
    Nonsense,
}

/// Where to decode `context` from, unless the bytes `at` that place cannot be an instruction.
pub(super) fn first_instruction(context: &[u8], at: usize, _offset: usize) -> Option<usize> {
    (!context[..at].ends_with(&SIGNAL_RETURN)).then_some(())?;
    let mut decoder = Decoder::new(64, context, DecoderOptions::NONE);
    let mut decode_at = |start| (decoder.set_position(start).ok(), decoder.decode()).1;
    let mut outcomes = [Outcome::PastIt; CONTEXT + 1 + LONGEST_INSTRUCTION];
    outcomes[at] = Outcome::AtTheCall;
    for start in (0..at).rev() {
        let it = decode_at(start);
        outcomes[start] =
            if is_nonsense(&it) { Outcome::Nonsense } else { outcomes[start + it.len()] };
    }
    // In code, an instruction starts at one of these. A short context starts with its section.
    let first_few = &outcomes[..if at < CONTEXT { 1 } else { LONGEST_INSTRUCTION }];
    let follows_data = !first_few.contains(&Outcome::PastIt);
    let mut loads_number = |start| {
        let it = decode_at(start);
        let is_small = it.try_immediate(1).map_or(follows_data, |value| value < 1024);
        it.mnemonic() == Mnemonic::Mov && general(it.op0_register()) == Some(NUMBER) && is_small
    };
    let mut starts = (0..=at).filter(|&start| outcomes[start] == Outcome::AtTheCall);
    starts.find(|&start| start < first_few.len() || loads_number(start))
}

/// Whether `code` is instructions up to `call`, and none starts there wherever the first does.
pub(super) fn is_inside_an_instruction(code: &[u8], call: usize) -> bool {
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    // For each place that decoding from one of the first bytes reaches, whether it does so without nonsense.
    let mut reached = vec![None; call + 1 + LONGEST_INSTRUCTION];
    reached[..LONGEST_INSTRUCTION].fill(Some(true));
    for start in 0..call {
        if let Some(is_sane) = reached[start] {
            let it = (decoder.set_position(start).ok(), decoder.decode()).1;
            *reached[start + it.len()].get_or_insert(false) |= is_sane && !is_nonsense(&it);
        }
    }
    reached[call].is_none() && reached[call..].contains(&Some(true))
}

/// Whether `code`, which is in no known function, may be what a call returns to, and no table.
pub(super) fn may_follow_a_call(code: &[u8]) -> bool {
    let all = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    let is_whole =
        |it: &iced_x86::Instruction| it.ip() as usize + LONGEST_INSTRUCTION <= code.len();
    let is_last = |it: &iced_x86::Instruction| {
        !falls_through(it) || is_call(it) || matches!(it.mnemonic(), Mnemonic::Hlt | Mnemonic::Int3)
    };
    all.take_while(is_whole)
        .find(|it| is_nonsense(it) || is_last(it))
        .is_none_or(|it| !is_nonsense(&it))
}

fn is_nonsense(it: &iced_x86::Instruction) -> bool {
    use Mnemonic::{Int, Int1, Iretd, Lodsb, Lodsd, Retf, Xlatb};
    it.is_invalid()
        || it.is_privileged() && it.mnemonic() != Mnemonic::Hlt
        || matches!(it.mnemonic(), Int | Int1 | Iretd | Retf | Xlatb | Lodsb | Lodsd)
}

fn falls_through(it: &iced_x86::Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    !matches!(it.flow_control(), Exception | IndirectBranch | Return | UnconditionalBranch)
}

/// The number of a general register of 32 or 64 bits.
fn general(register: iced_x86::Register) -> Option<Register> {
    (register.is_gpr32() || register.is_gpr64()).then(|| register.number() as Register)
}

fn is_call(it: &iced_x86::Instruction) -> bool {
    matches!(it.flow_control(), FlowControl::Call | FlowControl::IndirectCall)
}

/// The instructions of `code`, with `None` for bytes that are none.
pub(super) fn decode(code: &[u8]) -> impl Iterator<Item = Option<Instruction>> {
    let describe = |it: iced_x86::Instruction| Instruction {
        start: it.ip32(),
        len: it.len() as u8,
        is_system_call: it.mnemonic() == Mnemonic::Syscall,
        is_padding: matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
        falls_through: falls_through(&it),
        jumps_to: (it.op0_kind() == OpKind::NearBranch64 && !is_call(&it))
            .then(|| it.near_branch_target() as u32),
        jumps_anywhere: it.flow_control() == FlowControl::IndirectBranch
            && !it.is_ip_rel_memory_operand(),
    };
    let all = Decoder::new(64, code, DecoderOptions::NONE).into_iter();
    all.map(move |it| (!it.is_invalid()).then(|| describe(it)))
}

/// Whatever may be a table of jumps of the function `code`, which is at `address`.
pub(super) fn tables(code: &[u8], address: usize) -> Option<Vec<Table>> {
    let table = |it: iced_x86::Instruction| {
        let address = it.memory_displacement64() as usize;
        match it.mnemonic() {
            Mnemonic::Lea if it.is_ip_rel_memory_operand() => {
                Some(Table { address, stride: 4, base: address })
            }
            Mnemonic::Jmp | Mnemonic::Mov if it.memory_index_scale() == 8 => {
                Some(Table { address, stride: 8, base: 0 })
            }
            _ => None,
        }
    };
    Some(
        Decoder::with_ip(64, code, address as u64, DecoderOptions::NONE)
            .into_iter()
            .filter_map(table)
            .collect(),
    )
}

/// That of the first instruction of `code`.
pub(super) fn effect(code: &[u8]) -> Effect {
    let it = Decoder::new(64, code, DecoderOptions::NONE).decode();
    let value = match (it.mnemonic(), it.op1_kind()) {
        (Mnemonic::Mov, OpKind::Register) => general(it.op1_register()).map(Value::Copy),
        (Mnemonic::Mov, _) => it.try_immediate(1).ok().map(|it| Value::Constant(it as u32)),
        (Mnemonic::Xor, _) if it.op0_register() == it.op1_register() => Some(Value::Constant(0)),
        _ => None,
    };
    let writes = match it.mnemonic() {
        Mnemonic::Syscall => LOST_IN_THE_KERNEL,
        _ if is_call(&it) => LOST_IN_A_CALL,
        _ => (InstructionInfoFactory::new().info(&it).used_registers().iter())
            .filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead))
            .filter_map(|used| general(used.register().full_register()))
            .fold(0, |all, register| all | 1 << register),
    };
    Effect { writes, value: value.filter(|_| general(it.op0_register()).is_some()) }
}
