//! `pindown verify`: whether any way of replacing pages leaves a stale key on this host.
//!
//! Each monitor is tried in a process of its own, since hooks are never removed. A case that makes
//! the monitor more careful for good is the last of its process, so that it hides nothing from the next.

mod allocator;
mod calls;
mod cases;
mod files;
mod mapping;
mod plugin;
mod probe;
mod races;
mod report;
mod sharing;

use std::io::{self, Write};
use std::process::{Command, Stdio};

use anyhow::{Context as _, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pindown::{Monitor, Settings};

use crate::device;
use report::{Column, Outcome, Report};

/// After this a worker is taken to hang, and the kernel ends it.
const WORKER_SECONDS: u32 = 300;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    device: device::Options,
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
    /// Show that the check can fail: select the manual monitor, and report nothing to it.
    #[arg(long, conflicts_with = "monitor")]
    withhold_invalidation: bool,
    /// Try only the selected monitor, in this process, and print its column.
    #[arg(long, hide = true)]
    pub(crate) worker: bool,
    /// The number of the worker's first case.
    #[arg(long, hide = true, default_value_t = 0)]
    first_case: usize,
    /// The worker's settings.
    #[arg(long, hide = true, default_value = "")]
    in_force: String,
}

impl Options {
    fn apply(&self, settings: &mut Settings) {
        self.device.apply(settings);
        if self.withhold_invalidation {
            settings.monitor = Monitor::Manual;
        }
    }
}

/// The settings that a worker takes from the user. The others choose the monitor, which each worker
/// is told, or do not bear on which keys are handed out, or would leave the cases no room.
const IN_FORCE: [&str; 8] = [
    "cache_shared_mappings",
    "check_leases",
    "disable_sbrk",
    "fork_support",
    "leave_pinned",
    "leave_pinned_pipeline",
    "on_demand",
    "widen_rights",
];

pub(crate) fn work(options: &Options) -> anyhow::Result<()> {
    let mut settings = Settings::default();
    settings.apply(&options.in_force)?;
    options.apply(&mut settings);
    calls::end_after(WORKER_SECONDS);
    let column = cases::run_from(options.first_case, &settings, !options.withhold_invalidation);
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&column)?)?)
}

pub(crate) fn run(options: &Options, mut settings: Settings) -> anyhow::Result<()> {
    options.apply(&mut settings);
    let (context, note) = device::open(&mut settings)?;
    let (selected, backend) =
        (selected(&settings, context.statistics()?.monitor), context.device().backend());
    use Monitor::{Auto, Both, Hooks, Layered, Userfaultfd};
    let mut monitors = vec![Auto, Layered, Userfaultfd, Hooks, Both, Monitor::None];
    monitors.extend((selected == Monitor::Manual).then_some(selected));
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(monitors.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let columns = monitors.iter().map(|&monitor| {
        progress.set_message(monitor.to_string());
        let column = column(&settings, backend, monitor, options.withhold_invalidation);
        progress.inc(1);
        (monitor, column)
    });
    let report = Report::new(&context, selected, note, columns.collect())?;
    drop(progress);

    let printed = report.write(&mut io::stdout().lock(), options.json);
    let stale = report.count(Outcome::Stale);
    ensure!(
        stale == 0,
        "{stale} cases left a stale key under {selected}; use another monitor on this host"
    );
    ensure!(report.has_run(), "the check of {selected} could not run; see the notes");
    ensure!(report.passed, "the check of {selected} did not finish; see the notes");
    Ok(printed?)
}

/// The column that stands for `settings`, which have given this process the monitor `at_work`.
fn selected(settings: &Settings, at_work: Monitor) -> Monitor {
    let follows_the_code = matches!(settings.monitor, Monitor::Auto | Monitor::Fastest);
    if follows_the_code && at_work == Monitor::Hooks { Monitor::Auto } else { at_work }
}

/// The cases that leave a stale key outside the blind spots of `monitor`, or why they did not run.
pub(crate) fn stale_cases(
    settings: &Settings,
    backend: &str,
    monitor: Monitor,
) -> Result<Vec<String>, String> {
    let mut plain = Settings::default();
    plain.device = settings.device.clone();
    let results = match column(&plain, backend, monitor, false) {
        Column::Done(results) => results,
        Column::Unavailable(reason) | Column::Failed(reason) => return Err(reason),
    };
    let stale = cases::all().zip(results).filter(|(_, (outcome, _))| *outcome == Outcome::Stale);
    Ok(stale.map(|(case, _)| case.name()).collect())
}

fn column(settings: &Settings, backend: &str, monitor: Monitor, withholds: bool) -> Column {
    let mut results = Vec::new();
    while results.len() < cases::all().count() {
        match ask_worker(settings, backend, monitor, withholds, results.len()) {
            Ok(Column::Done(more)) if more.is_empty() => break,
            Ok(Column::Done(more)) => results.extend(more),
            Ok(other) => return other,
            Err(error) => return Column::Failed(crate::describe(&error)),
        }
    }
    Column::Done(results)
}

fn ask_worker(
    settings: &Settings,
    backend: &str,
    monitor: Monitor,
    withholds: bool,
    first_case: usize,
) -> anyhow::Result<Column> {
    let mut worker = Command::new(std::env::current_exe()?);
    worker.args([
        "verify",
        "--worker",
        "--backend",
        backend,
        &format!("--first-case={first_case}"),
    ]);
    let in_force = settings.describe().into_iter().filter(|it| IN_FORCE.contains(&it.name));
    // A column for a monitor that was not selected must still open.
    let in_force =
        in_force.map(|it| match it.value == "on" && it.name.starts_with("leave_pinned") {
            true => format!("{}=auto", it.name),
            false => format!("{}={}", it.name, it.value),
        });
    worker.arg(format!("--in-force={}", in_force.collect::<Vec<_>>().join(",")));
    worker.args(settings.device.iter().map(|device| format!("--device={device}")));
    match monitor {
        Monitor::Manual if withholds => worker.arg("--withhold-invalidation"),
        _ => worker.arg(format!("--monitor={monitor}")),
    };
    let output = worker.stderr(Stdio::inherit()).output().context("cannot start the worker")?;
    if !output.status.success() {
        bail!("the worker ended with {}", output.status);
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}
