//! Prints one TSV row for each workload of `../peers/README.md`, as the peers' harnesses do.
//!
//! `cargo bench -p pindown --bench rows -- [WORKLOAD_REGEX [PEER_REGEX]]`

mod cache;
mod heap;
mod heaps;
mod measure;
mod rails;
mod scale;
mod symmetric;

use std::env;
use std::process::{Command, ExitCode};

use regex_lite::Regex;

/// A peer's name, a workload and its parameter.
type Row = (&'static str, &'static str, usize);

/// Some rows, and how to measure one.
type Family = (fn() -> Vec<Row>, fn(&str, &str, usize) -> f64);

const FAMILIES: &[Family] = &[
    (cache::rows, cache::run),
    (heap::rows, heap::run),
    (symmetric::rows, symmetric::run),
    (rails::rows, rails::run),
    (scale::rows, scale::run),
];

/// Marks the fresh process that measures one row.
const ONE_ROW: &str = "--row";

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [flag, peer, workload, parameter] = &arguments[..]
        && flag == ONE_ROW
    {
        // glibc skips its locks until a first thread exists, and HPC runtimes have threads.
        std::thread::scope(|scope| _ = scope.spawn(|| ()));
        let is_ours =
            |(rows, _): &&Family| rows().iter().any(|row| row.0 == peer && row.1 == workload);
        let (_, run) = FAMILIES.iter().find(is_ours).ok_or("there is no such row")?;
        let value = run(peer, workload, parameter.parse()?);
        println!("{peer}\t{workload}\t{parameter}\t{value:.1}");
        return Ok(ExitCode::SUCCESS);
    }
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(ExitCode::SUCCESS);
    }

    let filter = |index| Regex::new(arguments.get(index).map_or("", String::as_str));
    let (workloads, peers) = (filter(0)?, filter(1)?);
    println!("peer\tworkload\tparameter\tns_per_op");
    let mut status = ExitCode::SUCCESS;
    for (peer, workload, parameter) in FAMILIES.iter().flat_map(|(rows, _)| rows()) {
        let row = [ONE_ROW, peer, workload, &parameter.to_string()];
        if workloads.is_match(workload)
            && peers.is_match(peer)
            && !Command::new(env::current_exe()?).args(row).status()?.success()
        {
            eprintln!("failed: {peer} {workload}:{parameter}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
