//! What stands for `hooks` where there can be none.
#![allow(missing_docs, reason = "`hooks` has them")]

use std::io::{self, Read, Seek};
use std::sync::atomic::AtomicUsize;

use crate::{Error, Hazard, Tracker, error};

#[derive(Debug)]
pub enum Hooks {}

impl Hooks {
    pub fn install() -> Result<&'static Self, Error> {
        Err(error!(
            Unavailable,
            "cannot use libc hooks: they need glibc on x86-64 or aarch64",
            "use monitor=userfaultfd"
        ))
    }

    pub fn is_settled(&self) -> bool {
        match *self {}
    }

    pub fn settle(&self) -> bool {
        match *self {}
    }

    pub fn hazard(&self) -> (Hazard, &'static str) {
        match *self {}
    }

    pub fn loss(&self) -> Option<&str> {
        match *self {}
    }

    pub fn are_lost() -> bool {
        false
    }

    pub fn await_survey(&self) {}

    pub fn recover(&self, _: &Tracker) {}

    pub fn canary(&self) -> Option<&'static AtomicUsize> {
        match *self {}
    }

    pub fn survey_file(_: impl Read + Seek) -> io::Result<(usize, Hazard)> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
