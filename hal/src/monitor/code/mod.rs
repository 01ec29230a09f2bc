//! Finding the system calls in a file of machine code, and which calls they can be.
//!
//! It searches for the instruction's bytes, and decodes only the functions in which it finds them.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod elf;
mod flow;

use std::io::{self, Read, Seek};
use std::ops::Range;

pub(super) use elf::Image;
use memchr::memmem::Finder;

use crate::system::raw::OWN_MARK;

/// Below the size at which `malloc` would map the buffer, and then raise its threshold for the program.
const CHUNK_BYTES: usize = 64 << 10;
/// How much is decoded on each side of a call that is in no known function.
const CONTEXT: usize = 64;

/// An instruction that enters the kernel. Its values are `None` unless they are constants on every path.
pub(super) struct SystemCall {
    /// Where it is in the file.
    pub(super) offset: usize,
    pub(super) numbers: Option<Vec<u32>>,
    pub(super) third_arguments: Option<Vec<u32>>,
}

/// Some code that makes system calls.
pub(super) struct Caller {
    /// Where it starts in the file.
    pub(super) offset: usize,
    pub(super) bytes: Vec<u8>,
    /// Whether it is a whole function, by the file's table for unwinding.
    pub(super) is_function: bool,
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
            let whole = function.map(|it| Caller::read(image, it, true)).transpose()?;
            // Decoding stops at data, and at an instruction that is newer than the decoder.
            match whole.filter(|&(_, end)| end > offset) {
                Some((caller, end)) => {
                    decoded_to = end;
                    found.push(caller);
                }
                None => {
                    let (mut caller, _) = Caller::read(image, context, false)?;
                    caller.calls.retain(|call| call.offset == offset);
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

fn is_own(call: &[u8]) -> bool {
    call.get(arch::SYSTEM_CALL.len()..).is_some_and(|rest| rest.starts_with(&OWN_MARK))
}

impl Caller {
    /// It also returns how far `code` could be decoded.
    fn read(
        image: &mut Image<impl Read + Seek>,
        code: Range<usize>,
        is_function: bool,
    ) -> io::Result<(Self, usize)> {
        let mut bytes = vec![0; code.len()];
        image.read_at(code.start, &mut bytes)?;
        let all = arch::decode(&bytes);
        let paths = flow::Paths::new(&all, |start| arch::effect(&bytes[start..]));
        let places = all.iter().map(|it| it.start as usize).enumerate();
        let foreign =
            places.filter(|&(index, at)| all[index].is_system_call && !is_own(&bytes[at..]));
        let calls = foreign.map(|(index, at)| SystemCall {
            offset: code.start + at,
            numbers: paths.values(index, arch::NUMBER),
            third_arguments: paths.values(index, arch::THIRD_ARGUMENT),
        });
        let (calls, end) = (
            calls.collect(),
            all.last().map_or(0, |last| last.start as usize + usize::from(last.len)),
        );
        Ok((Self { offset: code.start, bytes, is_function, calls }, code.start + end))
    }
}
