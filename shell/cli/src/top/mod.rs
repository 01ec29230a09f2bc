//! `pindown top`: this user's processes on this host that publish their reports.

mod prometheus;
mod screen;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use pindown::Report;
use pindown_hal::{Publication, Publisher};
use serde_json::json;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print once, and end.
    #[arg(long)]
    once: bool,
    /// Print one JSON object on a line instead of each table.
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print once, in the text format of Prometheus.
    #[arg(long)]
    prometheus: bool,
}

/// One process.
struct Row {
    /// All that it has done.
    report: Report,
    /// Its hits, its misses and their causes since the last look.
    recent: Report,
}

impl Row {
    fn new(report: Report, before: Option<&Report>) -> Self {
        let mut recent = report.clone();
        // A report that has gone back is that of a later context, or process.
        if let Some(before) =
            before.filter(|it| it.seconds <= report.seconds && it.misses <= report.misses)
        {
            recent.seconds -= before.seconds;
            (recent.hits, recent.misses) =
                (report.hits.saturating_sub(before.hits), report.misses - before.misses);
            for (cause, count) in &mut recent.misses_by_cause {
                *count =
                    count.saturating_sub(before.misses_by_cause.get(cause).copied().unwrap_or(0));
            }
        }
        Self { report, recent }
    }

    fn registrations_per_second(&self) -> f64 {
        if self.recent.seconds > 0.0 {
            self.recent.misses as f64 / self.recent.seconds
        } else {
            0.0
        }
    }
}

/// The report that each process makes next. One that makes none in time, as a stopped one does, gives its last.
fn next_reports() -> anyhow::Result<BTreeMap<u32, Report>> {
    let all = Publication::all().context("cannot list the processes in /proc")?;
    let mut editions: Vec<_> = all.iter().map(|it| (it, it.read(), false)).collect();
    let deadline = Instant::now() + 3 * Publisher::PERIOD;
    while editions.iter().any(|(.., is_new)| !is_new) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(50));
        for (publication, last, is_new) in editions.iter_mut().filter(|(.., is_new)| !is_new) {
            if let Some(now) = publication.read().filter(|now| Some(now) != last.as_ref()) {
                (*last, *is_new) = (Some(now), true);
            }
        }
    }
    let report = |(publication, edition, is_new): (&Publication, Option<(u64, String)>, bool)| {
        (is_new || publication.read().is_some()).then_some(())?;
        let mut report: Report = serde_json::from_str(&edition?.1).ok()?;
        // Inside a container, a process knows itself by another number.
        report.pid = publication.pid;
        Some((publication.pid, report))
    };
    Ok(editions.into_iter().filter_map(report).collect())
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    let (out, mut before) = (&mut io::stdout().lock(), next_reports()?);
    if options.prometheus {
        return Ok(prometheus::write(out, &Vec::from_iter(before.into_values()))?);
    }
    let is_live = !options.once && out.is_terminal();
    loop {
        let now = next_reports()?;
        let mut rows: Vec<_> =
            now.iter().map(|(pid, it)| Row::new(it.clone(), before.get(pid))).collect();
        rows.sort_by(|a, b| b.registrations_per_second().total_cmp(&a.registrations_per_second()));
        if options.json {
            let process = |row: &Row| {
                let mut object = json!(row.report);
                object["hit_rate"] = json!(row.report.hit_rate());
                object["registrations_per_second"] = json!(row.registrations_per_second());
                object
            };
            writeln!(out, "{}", json!({ "processes": Vec::from_iter(rows.iter().map(process)) }))?;
        } else {
            screen::write(out, &rows, is_live)?;
        }
        if options.once {
            return Ok(());
        }
        before = now;
        thread::sleep(Publisher::PERIOD * if rows.is_empty() { 2 } else { 1 });
    }
}
