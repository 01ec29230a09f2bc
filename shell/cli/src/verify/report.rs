//! The table of case by monitor.

use std::collections::BTreeMap;
use std::io::{self, Write};

use pindown::{Context, Monitor};
use serde::{Deserialize, Serialize};

use super::cases;
use crate::{device, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Outcome {
    Ok,
    PerUse,
    Blind,
    Stale,
    Unsupported,
    Error,
}

const LEGEND: [(Outcome, &str, &str); 6] = [
    (Outcome::Ok, "ok", "it was cached, and the next key was right"),
    (Outcome::PerUse, "per use", "such memory is never cached, so the key was right"),
    (Outcome::Blind, "blind", "the key was stale, in a blind spot that the monitor declares"),
    (Outcome::Stale, "STALE", "the key was stale, and should not have been"),
    (Outcome::Unsupported, "n/a", "this host cannot run it"),
    (Outcome::Error, "ERROR", "the case itself failed"),
];

/// What a worker found.
#[derive(Serialize, Deserialize)]
pub(super) enum Column {
    /// For each case, the outcome and perhaps a remark.
    Done(Vec<(Outcome, Option<String>)>),
    Unavailable(String),
    Failed(String),
}

#[derive(Serialize)]
struct Row {
    case: String,
    results: BTreeMap<String, Outcome>,
}

#[derive(Serialize)]
pub(super) struct Report {
    backend: &'static str,
    #[serde(skip)]
    path: String,
    monitor: String,
    pub(super) passed: bool,
    monitors: Vec<String>,
    cases: Vec<Row>,
    notes: Vec<String>,
}

impl Report {
    pub(super) fn new(
        context: &Context,
        selected: Monitor,
        note: Option<String>,
        columns: Vec<(Monitor, Column)>,
    ) -> anyhow::Result<Self> {
        let mut report = Self {
            backend: context.device().backend(),
            path: device::describe(context),
            monitor: selected.to_string(),
            passed: false,
            monitors: columns.iter().map(|(monitor, _)| monitor.to_string()).collect(),
            cases: cases::all()
                .map(|case| Row { case: case.name(), results: BTreeMap::new() })
                .collect(),
            notes: note.into_iter().chain(context.statistics()?.fallbacks).collect(),
        };
        for (monitor, column) in columns {
            let (results, rest, reason) = match column {
                Column::Done(results) => (results, Outcome::Error, None),
                Column::Unavailable(reason) => (Vec::new(), Outcome::Unsupported, Some(reason)),
                Column::Failed(reason) => (Vec::new(), Outcome::Error, Some(reason)),
            };
            report.notes.extend(reason.map(|reason| format!("{monitor}: {reason}")));
            let mut results = results.into_iter();
            for row in &mut report.cases {
                let (outcome, remark) = results.next().unwrap_or((rest, None));
                row.results.insert(monitor.to_string(), outcome);
                let note = remark.filter(|_| monitor == selected || outcome == Outcome::Error);
                report
                    .notes
                    .extend(note.map(|remark| format!("{} under {monitor}: {remark}", row.case)));
            }
        }
        let has_sound_case = report.count(Outcome::Ok) + report.count(Outcome::PerUse) != 0;
        report.passed =
            has_sound_case && report.count(Outcome::Stale) + report.count(Outcome::Error) == 0;
        Ok(report)
    }

    pub(super) fn has_run(&self) -> bool {
        self.count(Outcome::Unsupported) != self.cases.len()
    }

    /// Under the selected monitor.
    pub(super) fn count(&self, outcome: Outcome) -> usize {
        self.cases.iter().filter(|row| row.results.get(&self.monitor) == Some(&outcome)).count()
    }

    pub(super) fn write(&self, out: &mut impl Write, as_json: bool) -> io::Result<()> {
        if as_json {
            return writeln!(out, "{}", serde_json::to_string(self)?);
        }
        let label = |outcome| {
            LEGEND.iter().find(|entry| entry.0 == outcome).map_or("", |entry| entry.1).to_owned()
        };
        let mut lines = vec![[&["case".to_owned()], &self.monitors[..]].concat()];
        for row in &self.cases {
            let cells = self.monitors.iter().map(|monitor| label(row.results[monitor]));
            lines.push([row.case.clone()].into_iter().chain(cells).collect());
        }
        writeln!(out, "{}; selected monitor: {}\n", self.path, self.monitor)?;
        table::write(out, usize::MAX, &lines)?;
        writeln!(out, "\n inline: made without libc, by an instruction that gets a hook")?;
        writeln!(out, "    raw: made without libc, in a way that cannot be hooked")?;
        for (outcome, label, meaning) in LEGEND {
            if self.cases.iter().any(|row| row.results.values().any(|&found| found == outcome)) {
                writeln!(out, "{label:>7}: {meaning}")?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "   note: {note}"))?;
        match self.passed {
            true => writeln!(
                out,
                "\nPassed: no stale key under {} outside its blind spots.",
                self.monitor
            ),
            false if !self.has_run() => writeln!(out, "\nNot checked: no case can run here."),
            false => writeln!(out, "\nFAILED under {}.", self.monitor),
        }
    }
}
