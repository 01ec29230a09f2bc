//! What stands for `install` where there can be no hooks.

use std::io;

use crate::Tracker;

#[derive(Debug)]
pub(super) enum Libc {}

impl Libc {
    pub(super) fn locate() -> Result<Self, String> {
        Err("they need glibc on x86-64 or aarch64".into())
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = usize> {
        std::iter::empty()
    }

    pub(super) fn hook(&self, _: impl FnOnce()) -> Result<(), String> {
        match *self {}
    }

    pub(super) fn sees_malloc(&self, _: &Tracker) -> bool {
        match *self {}
    }

    pub(super) fn await_turn() -> Option<()> {
        None
    }
}

pub(super) fn survey(_: &Tracker, _: bool, _: bool) -> io::Result<()> {
    Ok(())
}
