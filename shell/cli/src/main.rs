//! The `pindown` command.

#![deny(unsafe_code)]

mod device;
mod doctor;
mod report;
mod segments;
mod settings;
mod size;
mod table;
mod text;
mod top;
mod transfer;
mod verify;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};
use pindown::Settings;

/// Measures and checks memory registration on this host.
#[derive(Parser)]
#[command(name = "pindown", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    sources: Sources,
}

// Before the command and after it. As global flags, the later would replace the earlier.
#[derive(Args)]
#[command(next_help_heading = "Settings")]
struct Sources {
    /// Read settings from this file [default: the one that PINDOWN_CONFIG names].
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set these, over the file and the PINDOWN_* variables.
    #[arg(long, value_name = "NAME=VALUE,...")]
    set: Vec<String>,
}

#[derive(Args)]
struct Configured<O: Args> {
    #[command(flatten)]
    options: O,
    #[command(flatten)]
    sources: Sources,
}

#[derive(Subcommand)]
enum Command {
    /// Move data through registered buffers, and compare the ways of registering them.
    Transfer(Configured<transfer::Options>),
    /// Replace pinned pages in every known way, and check that no monitor hands out a stale key.
    Verify(Configured<verify::Options>),
    /// Say why registration is slow or failing on this host, and how to fix it.
    Doctor(Configured<doctor::Options>),
    /// Show the hits and misses of this user's running processes that have PINDOWN_PUBLISH=on.
    Top(top::Options),
    /// Sum the reports that a job has written under PINDOWN_REPORT, and point out the odd processes.
    Report(report::Options),
    /// Show each setting's value, and where it came from.
    Settings(Configured<settings::Options>),
    /// List this user's shared segments, and remove those that killed jobs left behind.
    Segments(Configured<segments::Options>),
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
}

impl Arguments {
    fn settings(&self, later: &Sources) -> anyhow::Result<Settings> {
        let config = later.config.as_ref().or(self.sources.config.as_ref());
        let mut settings =
            config.map_or_else(Settings::load, |it| Settings::load_from(Some(it), true))?;
        settings.apply(&[&self.sources.set[..], &later.set].concat().join(","))?;
        for warning in settings.warnings() {
            let _ = writeln!(io::stderr(), "pindown: warning: {warning}");
        }
        Ok(settings)
    }

    fn run(&self) -> anyhow::Result<()> {
        match &self.command {
            Command::Transfer(it) => transfer::run(&it.options, self.settings(&it.sources)?),
            Command::Verify(it) if it.options.worker => verify::work(&it.options),
            Command::Verify(it) => verify::run(&it.options, self.settings(&it.sources)?),
            Command::Doctor(it) => doctor::run(&it.options, &self.settings(&it.sources)?),
            Command::Top(options) => top::run(options),
            Command::Report(options) => report::run(options),
            Command::Settings(it) => settings::run(&it.options, &self.settings(&it.sources)?),
            Command::Segments(it) => segments::run(&it.options, self.settings(&it.sources)?),
            Command::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Self::command(), "pindown", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
        }
    }
}

/// An error and its causes, down to the library's, whose message has its own source in it already.
fn describe(error: &anyhow::Error) -> String {
    let depth = error.chain().position(|cause| cause.is::<pindown::Error>());
    let causes = error.chain().take(depth.map_or(usize::MAX, |depth| depth + 1));
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn main() -> ExitCode {
    let Err(error) = Arguments::parse().run() else { return ExitCode::SUCCESS };
    // A reader that has seen enough is no failure.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "pindown: {}", describe(&error));
    ExitCode::FAILURE
}
