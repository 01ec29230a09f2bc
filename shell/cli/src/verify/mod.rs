//! `pindown verify`: whether any way of replacing pages leaves a stale key on this host.
//!
//! Each monitor is tried in a process of its own, since hooks are never removed.

mod allocator;
mod calls;
mod cases;
mod mapping;
mod probe;
mod races;
mod report;
mod sharing;

use std::io::{self, Write};
use std::process::{Command, Stdio};

use anyhow::{Context as _, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pindown::{Context, Monitor, Settings};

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
}

impl Options {
    fn apply(&self, settings: &mut Settings) {
        self.device.apply(settings);
        if self.withhold_invalidation {
            settings.monitor = Monitor::Manual;
        }
    }
}

/// Its flags say all that matters. Other settings could hide a stale key.
pub(crate) fn work(options: &Options) -> anyhow::Result<()> {
    let mut settings = Settings::default();
    options.apply(&mut settings);
    calls::end_after(WORKER_SECONDS);
    let column = cases::run_all(&settings, !options.withhold_invalidation);
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&column)?)?)
}

pub(crate) fn run(options: &Options, mut settings: Settings) -> anyhow::Result<()> {
    options.apply(&mut settings);
    let context = Context::open(&settings)?;
    let (selected, backend) = (context.statistics()?.monitor, context.device().backend());
    let mut monitors = vec![Monitor::Userfaultfd, Monitor::Hooks, Monitor::Both, Monitor::None];
    monitors.extend((selected == Monitor::Manual).then_some(selected));
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(monitors.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let columns = monitors.iter().map(|&monitor| {
        progress.set_message(monitor.to_string());
        let column = ask_worker(options, &settings, backend, monitor)
            .unwrap_or_else(|error| Column::Failed(format!("{error:#}")));
        progress.inc(1);
        (monitor, column)
    });
    let report = Report::new(&context, selected, columns.collect())?;
    drop(progress);

    let printed = report.write(&mut io::stdout().lock(), options.json);
    let stale = report.count(Outcome::Stale);
    ensure!(
        stale == 0,
        "{stale} cases left a stale key under {selected}; use another monitor on this host"
    );
    ensure!(report.passed, "the check of {selected} did not finish; see the notes");
    Ok(printed?)
}

fn ask_worker(
    options: &Options,
    settings: &Settings,
    backend: &str,
    monitor: Monitor,
) -> anyhow::Result<Column> {
    let mut worker = Command::new(std::env::current_exe()?);
    worker.args(["verify", "--worker", "--backend", backend]);
    worker.args(settings.device.iter().map(|device| format!("--device={device}")));
    match monitor {
        Monitor::Manual if options.withhold_invalidation => worker.arg("--withhold-invalidation"),
        _ => worker.arg(format!("--monitor={monitor}")),
    };
    let output = worker.stderr(Stdio::inherit()).output().context("cannot start the worker")?;
    if !output.status.success() {
        bail!("the worker ended with {}", output.status);
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}
