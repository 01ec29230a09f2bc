//! Finding the system calls in a file of machine code, and which calls they can be.
//!
//! It searches for the instruction's bytes, and decodes only the functions in which it finds them.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod elf;
mod entries;
mod flow;

use std::io::{self, Read, Seek};
use std::ops::Range;

pub(super) use elf::Image;
use elf::Section;
use flow::Instruction;
use memchr::memmem::Finder;

use crate::system::raw::OWN_MARK;

/// Below the size at which `malloc` would map the buffer, and then raise its threshold for the program.
const CHUNK_BYTES: usize = 64 << 10;
/// How much is decoded on each side of a call that is in no known function.
const CONTEXT: usize = 64;
const LONG_CONTEXT: usize = 1024;

/// An instruction that enters the kernel. Its values are `None` unless they are constants on every path.
pub(super) struct SystemCall {
    /// Where it is in the file.
    pub(super) offset: usize,
    pub(super) numbers: Option<Vec<u32>>,
    /// The third argument, which is followed only for `madvise`.
    pub(super) advice: Option<Vec<u32>>,
}

/// Some code that makes system calls.
pub(super) struct Caller {
    /// Where it starts in the file.
    pub(super) offset: usize,
    pub(super) bytes: Vec<u8>,
    /// Whether it is a whole function, by the file's table for unwinding.
    pub(super) is_function: bool,
    /// The offsets into it that other code or a table jumps to.
    pub(super) entries: Vec<u32>,
    pub(super) calls: Vec<SystemCall>,
}

/// The code that makes system calls in the `mapped` part of `image`. Those of pindown are left out.
pub(super) fn callers(
    image: &mut Image<impl Read + Seek>,
    mapped: Range<usize>,
) -> io::Result<Vec<Caller>> {
    let mut found: Vec<Caller> = Vec::new();
    for section in image.code_within(mapped) {
        let mut decoded_to = 0;
        for (offset, context) in candidates(image, section.offsets.clone())? {
            if offset < decoded_to {
                continue;
            }
            let function = image.function_at(&section, offset)?;
            // A short function settles it as cheaply.
            if function.as_ref().is_none_or(|it| it.len() > 4 * LONG_CONTEXT)
                && is_false_on_a_longer_look(image, &section, offset..context.end)?
            {
                continue;
            }
            let whole = function.map(|it| Caller::read(image, &section, it, true)).transpose()?;
            // Decoding stops at data, and at an instruction that is newer than the decoder.
            match whole.filter(|&(_, end)| end > offset) {
                Some((caller, end)) => {
                    decoded_to = end;
                    found.push(caller);
                }
                None => {
                    let (mut caller, _) = Caller::read(image, &section, context, false)?;
                    let after = &caller.bytes[offset + arch::SYSTEM_CALL.len() - caller.offset..];
                    // Data seldom has a small number in the right place.
                    let is_code = |it: &SystemCall| {
                        it.numbers.iter().flatten().any(|&it| it < 1024)
                            || arch::may_follow_a_call(after)
                    };
                    caller.calls.retain(|call| call.offset == offset && is_code(call));
                    found.push(caller);
                }
            }
            found.pop_if(|caller| caller.calls.is_empty());
        }
    }
    Ok(found)
}

/// Each place in `code` that looks like a system call, with the instructions round it.
fn candidates(
    image: &mut Image<impl Read + Seek>,
    code: Range<usize>,
) -> io::Result<Vec<(usize, Range<usize>)>> {
    let (finder, mut found) = (Finder::new(&arch::SYSTEM_CALL), Vec::new());
    let mut buffer = vec![0; code.len().min(CHUNK_BYTES + 2 * CONTEXT)];
    for chunk in code.clone().step_by(CHUNK_BYTES) {
        let start = chunk.saturating_sub(CONTEXT).max(code.start);
        let bytes = &mut buffer[..code.end.min(chunk + CHUNK_BYTES + CONTEXT) - start];
        image.read_at(start, bytes)?;
        for at in finder.find_iter(bytes) {
            let (from, to) = (at.saturating_sub(CONTEXT), bytes.len().min(at + CONTEXT));
            if (chunk..chunk + CHUNK_BYTES).contains(&(start + at))
                && !is_own(&bytes[at..])
                && let Some(first) =
                    arch::first_instruction(&bytes[from..to], at - from, start + at)
            {
                found.push((start + at, start + from + first..start + to));
            }
        }
    }
    Ok(found)
}

/// Decoding from the wrong byte can stay wrong for all of a short context.
fn is_false_on_a_longer_look(
    image: &mut Image<impl Read + Seek>,
    section: &Section,
    call: Range<usize>,
) -> io::Result<bool> {
    let start = call.start.saturating_sub(LONG_CONTEXT).max(section.offsets.start);
    let mut bytes = vec![0; call.end - start];
    image.read_at(start, &mut bytes)?;
    Ok(arch::is_inside_an_instruction(&bytes, call.start - start))
}

fn is_own(call: &[u8]) -> bool {
    call.get(arch::SYSTEM_CALL.len()..).is_some_and(|rest| rest.starts_with(&OWN_MARK))
}

impl Caller {
    /// It also returns how far `code` could be decoded.
    fn read(
        image: &mut Image<impl Read + Seek>,
        section: &Section,
        code: Range<usize>,
        is_function: bool,
    ) -> io::Result<(Self, usize)> {
        let mut bytes = vec![0; code.len()];
        image.read_at(code.start, &mut bytes)?;
        let all: Vec<_> = arch::decode(&bytes).map_while(|it| it).collect();
        let end =
            code.start + all.last().map_or(0, |last| last.start as usize + usize::from(last.len));
        let is_foreign =
            |it: &Instruction| it.is_system_call && !is_own(&bytes[it.start as usize..]);
        let (mut entries, mut calls) = (Vec::new(), Vec::new());
        if all.iter().any(is_foreign) {
            entries = entries::find(image, section, &code, (&bytes, &all))?;
            let paths = flow::Paths::new(&all, &entries, |start| arch::effect(&bytes[start..]));
            for (index, it) in all.iter().enumerate().filter(|(_, it)| is_foreign(it)) {
                let numbers = paths.values(index, arch::NUMBER);
                let advises = numbers.iter().flatten().any(|&it| libc::SYS_madvise == it.into());
                let advice = advises.then(|| paths.values(index, arch::THIRD_ARGUMENT)).flatten();
                calls.push(SystemCall { offset: code.start + it.start as usize, numbers, advice });
            }
        }
        Ok((Self { offset: code.start, bytes, is_function, entries, calls }, end))
    }
}
