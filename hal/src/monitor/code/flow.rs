//! Following a register back through a function, to the constants that it can hold.

use std::collections::BTreeSet;

/// A register's number.
pub(super) type Register = u32;

#[derive(Clone, Copy)]
pub(super) enum Value {
    /// Its low half, which is all that the kernel reads of a number or of advice.
    Constant(u32),
    Copy(Register),
}

/// What an instruction does to the registers.
pub(super) struct Effect {
    /// A bit for each that it may write.
    pub(super) writes: u32,
    /// What it writes, if that is plain.
    pub(super) value: Option<Value>,
}

/// Where control goes from an instruction. Places are offsets into the code.
pub(super) struct Instruction {
    pub(super) start: u32,
    pub(super) len: u8,
    pub(super) is_system_call: bool,
    pub(super) is_padding: bool,
    pub(super) falls_through: bool,
    pub(super) jumps_to: Option<u32>,
    /// Whether it jumps to an address that it computes.
    pub(super) jumps_anywhere: bool,
}

/// What may be a table of jumps. Each entry starts with 32 bits that are added to `base`.
pub(super) struct Table {
    pub(super) address: usize,
    pub(super) stride: usize,
    pub(super) base: usize,
}

/// The ways through a function.
pub(super) struct Paths<'a, E> {
    all: &'a [Instruction],
    /// The place that each jump goes to, and the jump's index, in order.
    jumps: Vec<(u32, usize)>,
    /// Where control also comes from elsewhere.
    entries: &'a [u32],
    /// Whether control runs into each instruction from the one before.
    is_fallen_into: Vec<bool>,
    effect_at: E,
}

impl<'a, E: Fn(usize) -> Effect> Paths<'a, E> {
    pub(super) fn new(all: &'a [Instruction], entries: &'a [u32], effect_at: E) -> Self {
        let jump = |(index, it): (usize, &Instruction)| Some((it.jumps_to?, index));
        let mut jumps: Vec<_> = all.iter().enumerate().filter_map(jump).collect();
        jumps.sort_unstable();
        let mut paths = Self { all, jumps, entries, is_fallen_into: vec![true], effect_at };
        for (index, it) in all.iter().enumerate() {
            // Padding after a jump is never run.
            let is_run = !it.is_padding
                || paths.is_fallen_into[index]
                || paths.jumps_to(index).next().is_some()
                || entries.contains(&it.start);
            paths.is_fallen_into.push(is_run && it.falls_through);
        }
        paths
    }

    fn jumps_to(&self, index: usize) -> impl Iterator<Item = usize> {
        let place = self.all[index].start;
        let from_here = &self.jumps[self.jumps.partition_point(|&(to, _)| to < place)..];
        from_here.iter().take_while(move |&&(to, _)| to == place).map(|&(_, jump)| jump)
    }

    /// Every value that `register` can have before the instruction `index`, unless one is no constant.
    pub(super) fn values(&self, index: usize, register: Register) -> Option<Vec<u32>> {
        let (mut values, mut seen) = (Vec::new(), BTreeSet::new());
        let mut open = vec![(index, register)];
        while let Some((index, register)) = open.pop() {
            // Control comes to the first from a caller, and to one with no way in from the unwinder.
            let before =
                index.checked_sub(1).filter(|_| !self.entries.contains(&self.all[index].start))?;
            let before = self.is_fallen_into[index].then_some(before);
            let mut ways = self.jumps_to(index).chain(before).peekable();
            ways.peek()?;
            for way in ways.filter(|&way| seen.insert((way, register))) {
                let Effect { writes, value } = (self.effect_at)(self.all[way].start as usize);
                match if writes >> register & 1 == 0 { Value::Copy(register) } else { value? } {
                    Value::Constant(value) => values.push(value),
                    Value::Copy(source) => open.push((way, source)),
                }
            }
        }
        // A loop with no way in is entered by one that is not known.
        (!values.is_empty()).then_some(values)
    }
}
