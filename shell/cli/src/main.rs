//! The `pindown` command.

#![deny(unsafe_code)]

mod device;
mod segments;
mod size;
mod table;
mod transfer;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Measures and checks memory registration on this host.
#[derive(Parser)]
#[command(name = "pindown", version)]
enum Command {
    /// Move data through registered buffers, and compare caching with registering for each use.
    Transfer(transfer::Options),
    /// Replace pinned pages in every known way, and check that no monitor hands out a stale key.
    Verify(verify::Options),
    /// List this user's shared segments, and remove those that killed jobs left behind.
    Segments(segments::Options),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Transfer(options) => transfer::run(&options),
        Command::Verify(options) => verify::run(&options),
        Command::Segments(options) => segments::run(&options, pindown::Settings::default()),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader that has seen enough is no failure.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "pindown: {error:#}");
    ExitCode::FAILURE
}
