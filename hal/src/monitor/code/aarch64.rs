//! On aarch64, every aligned `svc #0` in a section of code is taken for a call.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

use super::flow::{Effect, Instruction, Register, Table, Value};

pub(super) const SYSTEM_CALL: [u8; 4] = 0xD400_0001_u32.to_le_bytes();
pub(super) const NUMBER: Register = 8;
pub(super) const THIRD_ARGUMENT: Register = 2;

/// x0 to x18, and x30.
const LOST_IN_A_CALL: u32 = 0x4007_FFFF;
const NOP: [u8; 4] = 0xD503_201F_u32.to_le_bytes();
/// The register that reads as zero.
const ZERO: u16 = 31;

/// Where to decode the context from, unless the bytes `at` that place, and at `offset` in the file, are no call.
pub(super) fn first_instruction(_context: &[u8], at: usize, offset: usize) -> Option<usize> {
    offset.is_multiple_of(4).then_some(at % 4)
}

fn first_of(code: &[u8]) -> Option<(Opcode, [Operand; 4])> {
    InstDecoder::default().decode(&mut U8Reader::new(code)).ok().map(|it| (it.opcode, it.operands))
}

/// The instructions of `code`.
pub(super) fn decode(code: &[u8]) -> impl Iterator<Item = Option<Instruction>> {
    use Opcode::{ADRP, B, BL, BR, BRAA, BRAAZ, RET, RETAA, RETAB};
    let describe = |(start, word): (u32, &[u8; 4])| {
        let (opcode, operands) = first_of(word).unzip();
        let target = operands.iter().flatten().find_map(|operand| match *operand {
            Operand::PCOffset(distance) => Some(start.wrapping_add(distance as u32)),
            _ => None,
        });
        Instruction {
            start,
            len: 4,
            is_system_call: *word == SYSTEM_CALL,
            is_padding: *word == NOP,
            falls_through: !matches!(opcode, Some(B | BR | BRAA | BRAAZ | RET | RETAA | RETAB)),
            jumps_to: target.filter(|_| !matches!(opcode, Some(BL | ADRP))),
            jumps_anywhere: matches!(opcode, Some(BR | BRAA | BRAAZ)),
        }
    };
    (0..).step_by(4).zip(code.as_chunks().0).map(describe).map(Some)
}

pub(super) fn is_inside_an_instruction(_: &[u8], _: usize) -> bool {
    false
}

pub(super) fn may_follow_a_call(_: &[u8]) -> bool {
    true
}

/// They have too many forms, so any instruction is taken to be in one. Its call is then hooked.
pub(super) fn tables(_: &[u8], _: usize) -> Option<Vec<Table>> {
    None
}

/// That of the first instruction of `code`. One that the decoder does not know may write any register.
pub(super) fn effect(code: &[u8]) -> Effect {
    use Opcode::{BL, BLR, BLRAA, BLRAAZ, MOVZ, ORR, SVC};
    use Operand::{ImmShift, RegShift};
    let (writes, value) = match first_of(code) {
        None => (u32::MAX, None),
        Some((SVC, _)) => (1, None),
        Some((BL | BLR | BLRAA | BLRAAZ, _)) => (LOST_IN_A_CALL, None),
        Some((MOVZ, [target, ImmShift(value, 0), ..])) => {
            (named(&target), Some(Value::Constant(value.into())))
        }
        Some((
            ORR,
            [target, Operand::Register(_, ZERO), RegShift(_, 0, _, source @ ..ZERO), _],
        )) => (named(&target), Some(Value::Copy(source.into()))),
        Some((_, operands)) => (operands.iter().fold(0, |all, operand| all | named(operand)), None),
    };
    Effect { writes, value }
}

/// A bit for each register of `operand` that an instruction could write.
fn named(operand: &Operand) -> u32 {
    match *operand {
        Operand::RegisterPair(_, first) => 3 << first,
        Operand::Register(_, register)
        | Operand::RegisterOrSP(_, register)
        | Operand::RegPreIndex(register, _, true)
        | Operand::RegPostIndex(register, _)
        | Operand::RegPostIndexReg(register, _) => 1 << register,
        _ => 0,
    }
}
