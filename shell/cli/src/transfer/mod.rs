//! `pindown transfer`: what caching is worth on this host, by message size.

mod measure;
mod plot;
mod report;
mod send;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use pindown::{Context, Settings};
use pindown_hal::host;

use crate::{device, size};
use report::{Mode, Report};
use send::Sender;

const DEFAULT_SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
const MAX_SIZES: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    device: device::Options,
    /// Up to 64 message sizes, such as 4k,64k,1m [default: 4k to 1m].
    #[arg(long, value_delimiter = ',', value_parser = size::parse)]
    sizes: Vec<usize>,
    /// How many devices or rings the pipeline spreads its fragments over.
    #[arg(long)]
    rails: Option<usize>,
    /// Draw the result into this SVG file.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options, mut settings: Settings) -> anyhow::Result<()> {
    ensure!(options.sizes.len() <= MAX_SIZES, "--sizes takes at most {MAX_SIZES} sizes");
    options.device.apply(&mut settings);
    settings.rails = options.rails.or(settings.rails);
    let (context, note) = device::open(&mut settings)?;
    let mut sender = Sender::new(&context)?;
    let mut notes = Vec::from_iter(note);
    let wanted = rows_that_fit(&options.sizes, &context, &mut notes)?;

    let count = wanted.len();
    let duration = Duration::from_millis(300).min(Duration::from_secs(6) / count as u32);
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(count as u64)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let mut rows = Vec::new();
    for (size, mode) in wanted {
        progress.set_message(format!("{} {}", size::format(size), mode.name()));
        rows.push(measure::row(&mut sender, mode, size, duration)?);
        progress.inc(1);
    }
    drop(progress);

    let statistics = context.statistics()?;
    notes.extend(statistics.fallbacks);
    let report = Report {
        backend: context.device().backend(),
        path: device::describe(&context),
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

/// Every mode but the pipeline needs a message's source and its destination pinned at once.
fn rows_that_fit(
    asked: &[usize],
    context: &Context,
    notes: &mut Vec<String>,
) -> anyhow::Result<Vec<(usize, Mode)>> {
    let (page, max_bytes) = (host::page_size().bytes(), context.statistics()?.cache.max_bytes);
    // A pool pins on every rail, and the device's own queues count against the limit too.
    let most_pages = max_bytes / page / 8 * 7 / 2 / context.devices().count();
    let mut rows = Vec::new();
    for &size in if asked.is_empty() { &DEFAULT_SIZES } else { asked } {
        let shown = size::format(size);
        ensure!(
            size <= host::physical_bytes() / 4,
            "two buffers of {shown} need over half of this host's memory; lower --sizes"
        );
        let fits = size.div_ceil(page) <= most_pages;
        if !fits {
            notes.push(format!("only the pipeline moves {shown}, since {max_bytes} bytes may be pinned; see ulimit -l"));
        }
        rows.extend(
            Mode::ALL
                .into_iter()
                .filter(|&mode| fits || mode == Mode::Pipeline)
                .map(|mode| (size, mode)),
        );
    }
    Ok(rows)
}
