//! `pindown transfer`: what caching is worth on this host, by message size.

mod measure;
mod plot;
mod report;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use pindown::Context;
use pindown_hal::Loopback;

use crate::{device, size};
use report::{Mode, Report};

const DEFAULT_SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
const MAX_SIZES: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    device: device::Options,
    /// Up to 64 message sizes, such as 4k,64k,1m [default: 4k to 1m, as far as they can be pinned].
    #[arg(long, value_delimiter = ',', value_parser = size::parse)]
    sizes: Vec<usize>,
    /// Draw the result into this SVG file.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> anyhow::Result<()> {
    ensure!(options.sizes.len() <= MAX_SIZES, "--sizes takes at most {MAX_SIZES} sizes");
    let context = Context::open(&options.device.settings())?;
    let mut loopback = Loopback::new(context.device())?;
    let mut notes = Vec::new();
    let sizes = sizes_that_fit(&options.sizes, context.statistics()?.cache.max_bytes, &mut notes)?;

    let count = sizes.len() * Mode::ALL.len();
    let duration = Duration::from_millis(300).min(Duration::from_secs(6) / count as u32);
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(count as u64)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let mut rows = Vec::new();
    for size in sizes {
        for mode in Mode::ALL {
            progress.set_message(format!("{} {}", size::format(size), mode.name()));
            rows.push(measure::row(&context, &mut loopback, mode, size, duration)?);
            progress.inc(1);
        }
    }
    drop(progress);

    let statistics = context.statistics()?;
    notes.extend(statistics.fallbacks);
    let report = Report {
        backend: context.device().backend(),
        path: device::describe(context.device()),
        monitor: statistics.monitor.to_string(),
        verified: rows.iter().all(|row| row.verified),
        rows,
        notes,
    };
    let plotted = options.plot.as_ref().map_or(Ok(()), |path| {
        std::fs::write(path, plot::svg(&report)?)
            .with_context(|| format!("cannot write the plot to {}", path.display()))
    });
    let printed = report.write(&mut io::stdout().lock(), options.json);
    ensure!(report.verified, "some bytes did not arrive; do not trust this device or driver");
    plotted?;
    Ok(printed?)
}

/// A message needs its source and its destination pinned at once.
fn sizes_that_fit(
    asked: &[usize],
    max_bytes: usize,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<usize>> {
    let page = pindown_hal::host::page_size().bytes();
    let fits = |size: &usize| size.div_ceil(page) <= max_bytes / page / 2;
    let complaint = |size| {
        let size = size::format(size);
        format!(
            "two buffers of {size} exceed the {max_bytes} bytes that may be pinned; raise ulimit -l, or lower --sizes"
        )
    };
    let sizes = if asked.is_empty() { &DEFAULT_SIZES } else { asked };
    let (fitting, too_large): (Vec<_>, Vec<_>) = sizes.iter().copied().partition(fits);
    if let Some(&size) = too_large.first() {
        ensure!(asked.is_empty() && !fitting.is_empty(), complaint(size));
        notes.push(format!("stopped early: {}", complaint(size)));
    }
    Ok(fitting)
}
