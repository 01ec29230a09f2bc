//! Runs a program with the calls forbidden that Docker's default profile forbids and pindown tries.
//!
//! usage: confined PROGRAM [ARGUMENT...]

use std::os::unix::process::CommandExt;
use std::process::Command;

fn main() -> std::io::Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments.next().ok_or(std::io::ErrorKind::InvalidInput)?;
    pindown_tests::confine();
    Err(Command::new(program).args(arguments).exec())
}
