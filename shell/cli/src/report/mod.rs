//! `pindown report`: the sum of a job's reports, and the processes that differ from the rest.

mod odd;
mod plot;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use pindown::Report;
use serde_json::{Value, json};

use crate::text::printable;

const LARGEST_FILE: u64 = 64 << 20;
/// The most odd processes that the text names.
const SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The files that PINDOWN_REPORT has written.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print one JSON object instead of the text.
    #[arg(long)]
    json: bool,
    /// Also draw each process's pins, as SVG.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

/// The whole reports in one file, which may be several that were joined, and whether it is empty or cut short.
fn read(path: &Path) -> anyhow::Result<(Vec<Report>, bool)> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is over 64 MiB; check the path");
    ensure!(!bytes.contains(&0), "it is not UTF-8; save it as that");
    let (bytes, mut is_cut) = (bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes), false);
    let values = serde_json::Deserializer::from_slice(bytes).into_iter().take_while(|value| {
        is_cut = value.as_ref().is_err_and(serde_json::Error::is_eof);
        !is_cut
    });
    let report = |value: serde_json::Result<Value>| {
        let value = value.context("it is not whole JSON, as PINDOWN_REPORT=FILE writes")?;
        let is_report =
            ["backend", "hits", "misses"].iter().all(|field| value.get(field).is_some());
        ensure!(
            is_report,
            "it lacks backend, hits or misses; pass the files that PINDOWN_REPORT has written"
        );
        Ok(serde_json::from_value(value)?)
    };
    let reports = values.map(report).collect::<anyhow::Result<Vec<_>>>()?;
    let is_cut = is_cut || reports.is_empty();
    Ok((reports, is_cut))
}

fn label(report: &Report) -> String {
    let rank = report.rank.map_or(String::new(), |rank| format!("rank {rank}, "));
    printable(&format!("{rank}pid {} on {}", report.pid, report.host))
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    let (mut reports, mut cut) = (Vec::new(), Vec::new());
    for path in &options.files {
        let (whole, is_cut) =
            read(path).with_context(|| format!("cannot read the report {path:?}"))?;
        reports.extend(whole);
        cut.extend(is_cut.then(|| path.to_string_lossy()));
    }
    let why = "is empty or cut short; perhaps its process was killed, or its disk was full";
    ensure!(!reports.is_empty(), "there is no whole report: {:?} {why}", options.files[0]);
    cut.iter().try_for_each(|path| writeln!(io::stderr(), "pindown: left out: {path:?} {why}"))?;
    reports.sort_by(|a, b| (a.rank, &a.host, a.pid).cmp(&(b.rank, &b.host, b.pid)));
    let mut sum = Report::default();
    reports.iter().for_each(|report| sum.add(report));
    let odd = odd::find(&reports);
    if let Some(path) = &options.plot {
        ensure!(
            !options.files.iter().any(|it| fs::canonicalize(it).ok() == fs::canonicalize(path).ok() && path.exists()),
            "{path:?} is one of the reports; give --plot another file"
        );
        fs::write(path, plot::svg(&reports, &sum)?)
            .with_context(|| format!("cannot write {path:?}"))?;
    }

    let out = &mut io::stdout().lock();
    if options.json {
        let mut object = serde_json::to_value(&sum)?;
        object.as_object_mut().into_iter().for_each(|it| {
            it.retain(|name, _| !["host", "pid", "rank", "command"].contains(&&**name))
        });
        let odd = odd.iter().map(|(it, reasons)| json!({ "rank": it.rank, "host": it.host, "pid": it.pid, "reasons": reasons }));
        (object["processes"], object["odd"]) = (reports.len().into(), odd.collect());
        object["cut_files"] = cut.into();
        return Ok(writeln!(out, "{object}")?);
    }
    match &reports[..] {
        [one] => write!(out, "{}:\n{sum}", label(one))?,
        _ => write!(out, "{} processes together:\n{sum}\n", reports.len())?,
    }
    if reports.len() > 1 {
        writeln!(
            out,
            "{}",
            if odd.is_empty() { "No process stands out." } else { "These are the odd ones:" }
        )?;
    }
    for (report, reasons) in odd.iter().take(SHOWN) {
        writeln!(out, "  {}: {}", label(report), printable(&reasons.join("; ")))?;
    }
    if odd.len() > SHOWN {
        writeln!(out, "  and {} more, which --json lists", odd.len() - SHOWN)?;
    }
    Ok(())
}
