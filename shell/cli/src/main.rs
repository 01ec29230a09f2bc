//! The `pindown` command.

#![deny(unsafe_code)]

mod device;
mod doctor;
mod segments;
mod settings;
mod size;
mod table;
mod transfer;
mod verify;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use pindown::Settings;

/// Measures and checks memory registration on this host.
#[derive(Parser)]
#[command(name = "pindown", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Read settings from this TOML file [default: the one that PINDOWN_CONFIG names].
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Set these, over the file and the PINDOWN_* variables.
    #[arg(long, global = true, value_name = "NAME=VALUE,...")]
    set: Vec<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Move data through registered buffers, and compare the ways of registering them.
    Transfer(transfer::Options),
    /// Replace pinned pages in every known way, and check that no monitor hands out a stale key.
    Verify(verify::Options),
    /// Say why registration is slow or failing on this host, and how to fix it.
    Doctor(doctor::Options),
    /// Show each setting's value, and where it came from.
    Settings(settings::Options),
    /// List this user's shared segments, and remove those that killed jobs left behind.
    Segments(segments::Options),
    /// Print the completions for a shell.
    Completions { shell: clap_complete::Shell },
}

impl Arguments {
    fn settings(&self) -> anyhow::Result<Settings> {
        let mut settings =
            if self.config.is_some() { Settings::default() } else { Settings::load()? };
        if let Some(path) = &self.config {
            settings.read_file(path)?;
            settings.read_environment()?;
        }
        settings.apply(&self.set.join(","))?;
        for warning in settings.warnings() {
            let _ = writeln!(io::stderr(), "pindown: warning: {warning}");
        }
        Ok(settings)
    }

    fn run(&self) -> anyhow::Result<()> {
        match &self.command {
            Command::Transfer(options) => transfer::run(options, self.settings()?),
            Command::Verify(options) if options.worker => verify::work(options),
            Command::Verify(options) => verify::run(options, self.settings()?),
            Command::Doctor(options) => doctor::run(options, &self.settings()?),
            Command::Settings(options) => settings::run(options, &self.settings()?),
            Command::Segments(options) => segments::run(options, self.settings()?),
            Command::Completions { shell } => {
                // The generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Self::command(), "pindown", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
        }
    }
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
    let _ = writeln!(io::stderr(), "pindown: {error:#}");
    ExitCode::FAILURE
}
