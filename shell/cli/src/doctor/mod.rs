//! `pindown doctor`: why registration is slow or failing on this host, and the fix.

mod limits;
mod monitors;
mod on_demand;
mod program;
mod trials;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use anstyle::AnsiColor;
use pindown::Settings;
use serde::Serialize;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Instead of this host, examine a program or a library: which monitor its code allows.
    program: Option<PathBuf>,
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something optional is missing.
    Note,
    /// Registration is slow or fails because of it.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    topic: String,
    status: Status,
    found: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(topic: impl Display, found: impl Display) -> Self {
        Self { topic: topic.to_string(), status: Status::Ok, found: found.to_string(), fix: None }
    }

    /// Gives it `status` and `fix`, unless all `is_well`.
    fn unless(self, is_well: bool, status: Status, fix: impl Display) -> Self {
        if is_well { self } else { Self { status, fix: Some(fix.to_string()), ..self } }
    }

    fn failed(topic: impl Display, status: Status, error: &pindown::Error) -> Self {
        let remedy = error.remedy().unwrap_or("choose another");
        Self::ok(topic, error.reason()).unless(false, status, remedy)
    }
}

pub(crate) fn run(options: &Options, settings: &Settings) -> anyhow::Result<()> {
    let findings = match &options.program {
        Some(program) => program::all(program, monitors::has_userfaultfd())?,
        None => trials::all(settings).into_iter().chain(limits::all(settings)).collect(),
    };
    let host = pindown_hal::host::name();
    // It drops the colours on a pipe, and under NO_COLOR.
    let out = &mut anstream::stdout().lock();
    if options.json {
        return Ok(writeln!(out, "{}", serde_json::json!({ "host": host, "findings": findings }))?);
    }
    let width = findings.iter().map(|it| it.topic.len()).max().unwrap_or(0);
    for Finding { topic, status, found, fix } in &findings {
        let (word, colour) = match status {
            Status::Ok => ("ok", AnsiColor::Green),
            Status::Note => ("note", AnsiColor::Yellow),
            Status::Problem => ("problem", AnsiColor::Red),
        };
        let style = colour.on_default();
        writeln!(out, "{style}{word:7}{style:#}  {topic:width$}  {found}")?;
        fix.iter().try_for_each(|fix| writeln!(out, "{:7}  {:width$}  fix: {fix}", "", ""))?;
    }
    let problems = findings.iter().filter(|it| it.status == Status::Problem).count();
    Ok(writeln!(
        out,
        "\nProblems on {host}: {problems}. `pindown verify` shows what each monitor sees."
    )?)
}
