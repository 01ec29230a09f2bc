//! `pindown segments`: the shared memory that jobs have, or have left behind.

use std::io::{self, Write};
use std::path::PathBuf;

use pindown::{OwnerStatus, SegmentStatus, Settings, SharedPool};
use serde_json::json;

use crate::{size, table};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Remove the segments that no process has attached.
    #[arg(long)]
    clean: bool,
    /// Look under this directory too, besides /dev/shm and /tmp.
    #[arg(long)]
    directory: Option<PathBuf>,
    /// Print one JSON object instead of the table.
    #[arg(long)]
    json: bool,
}

fn state(status: &SegmentStatus) -> &'static str {
    match (status.is_alive, status.was_removed) {
        (true, _) => "alive",
        (_, true) => "removed",
        _ => "dead",
    }
}

fn owner_state(status: &OwnerStatus) -> &'static str {
    if status.is_alive { "alive" } else { "dead" }
}

pub(crate) fn run(options: &Options, mut settings: Settings) -> anyhow::Result<()> {
    if let Some(directory) = &options.directory {
        anyhow::ensure!(directory.is_dir(), "{directory:?} is not a directory; check --directory");
        settings.shm_directory = Some(directory.clone());
    }
    let list = if options.clean { SharedPool::clean_segments } else { SharedPool::segments };
    let (mut segments, mut failures) = (Vec::new(), Vec::new());
    for status in list(&settings) {
        status.map_or_else(|error| failures.push(error.to_string()), |it| segments.push(it));
    }

    let out = &mut io::stdout().lock();
    if options.json {
        let segments = segments.iter().map(|it| {
            json!({
                "path": it.path.to_string_lossy(),
                "backend": it.backing.to_string(),
                "size": it.size,
                "used": it.used,
                "owners": Vec::from_iter(it.owners.iter().map(|it| json!({
                    "owner": it.owner.to_bits(),
                    "process": it.process,
                    "state": owner_state(it),
                    "blocks": it.blocks,
                    "bytes": it.bytes,
                }))),
                "attachments": it.attachments,
                "state": state(it),
            })
        });
        writeln!(out, "{}", json!({ "segments": segments.collect::<Vec<_>>() }))?;
    } else if segments.is_empty() {
        writeln!(out, "This user has no shared segment on this host.")?;
    } else {
        let heading = ["path", "backend", "state", "attached", "size", "used"].map(String::from);
        let rows = segments.iter().map(|it| {
            vec![
                it.path.to_string_lossy().escape_debug().to_string(),
                it.backing.to_string(),
                state(it).into(),
                it.attachments.to_string(),
                size::roughly(it.size),
                it.used.map_or("-".into(), size::roughly),
            ]
        });
        table::write(out, 3, &[heading.to_vec()].into_iter().chain(rows).collect::<Vec<_>>())?;
        for segment in segments.iter().filter(|it| !it.owners.is_empty()) {
            writeln!(out, "\nOwners in {}:", segment.path.to_string_lossy().escape_debug())?;
            let heading = ["owner", "process", "state", "blocks", "bytes"].map(String::from);
            let rows = segment.owners.iter().map(|it| {
                let process = it.process.map_or("-".into(), |id| id.to_string());
                vec![
                    it.owner.to_string(),
                    process,
                    owner_state(it).into(),
                    it.blocks.to_string(),
                    size::roughly(it.bytes),
                ]
            });
            table::write(out, 3, &[heading.to_vec()].into_iter().chain(rows).collect::<Vec<_>>())?;
        }
    }
    anyhow::ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
