//! Calls on rails that only pindown's hosted crates make.

use super::{Plan, Rails};
use crate::cache::{Reader, Request};
use crate::{Lock, Registrar};

/// The lock-free start of [`Rails::route`], for a message that every rail has cached.
#[inline(always)]
pub fn try_plan<'c, R: Registrar, L: Lock>(
    rails: &Rails<'c, '_, R, L>,
    reader: Reader,
    turn: usize,
    request: Request,
) -> Option<Plan<'c, R::Key>> {
    rails.try_plan(reader, turn, request)
}
