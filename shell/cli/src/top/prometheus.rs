//! Reports in the text format of Prometheus.

use std::io::{self, Write};

use pindown::Report;

use crate::text::printable;

/// A sample's further labels, and its value.
type Samples = Vec<(Vec<(&'static str, String)>, f64)>;
type Metric = (&'static str, &'static str, fn(&Report) -> Samples);

fn one(value: f64) -> Samples {
    vec![(Vec::new(), value)]
}

/// Those whose names end in `_total` are counters, and the others gauges.
const METRICS: [Metric; 10] = [
    ("info", "The back end and the monitor.", |it| {
        vec![(vec![("backend", it.backend.clone()), ("monitor", it.monitor.clone())], 1.0)]
    }),
    ("hits_total", "Pins that a cached region served.", |it| one(it.hits as f64)),
    ("misses_total", "Pins that registered, by their cause.", |it| {
        it.misses_by_cause
            .iter()
            .map(|(cause, &count)| (vec![("cause", cause.clone())], count as f64))
            .collect()
    }),
    ("mapping_misses_total", "Pins that registered, in the mappings with most.", |it| {
        it.mappings
            .iter()
            .map(|it| (vec![("mapping", it.name.clone())], it.misses as f64))
            .collect()
    }),
    ("failed_pins_total", "Pins that failed.", |it| one(it.failed_pins as f64)),
    ("evictions_total", "Idle regions that were dropped to make room.", |it| {
        one(it.evictions as f64)
    }),
    ("registration_seconds_total", "Time spent registering.", |it| one(it.registration_seconds)),
    ("regions", "Regions that are registered.", |it| one(it.regions as f64)),
    ("pinned_bytes", "Bytes that count against the limit.", |it| one(it.pinned_bytes as f64)),
    ("max_bytes", "The limit on pinned bytes.", |it| one(it.max_bytes as f64)),
];

pub(super) fn write(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    for (name, help, samples) in METRICS {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(out, "# HELP pindown_{name} {help}\n# TYPE pindown_{name} {kind}")?;
        for report in reports {
            let rank = report.rank.map(|rank| ("rank", rank.to_string()));
            let own = [("pid", report.pid.to_string()), ("command", report.command.clone())];
            for (more, value) in samples(report) {
                let labels = own
                    .iter()
                    .chain(&rank)
                    .chain(&more)
                    .map(|(name, text)| format!("{name}=\"{}\"", escaped(text)));
                writeln!(out, "pindown_{name}{{{}}} {value}", Vec::from_iter(labels).join(","))?;
            }
        }
    }
    Ok(())
}

/// The format has an escape for a line's end, and none for the other control characters.
fn escaped(text: &str) -> String {
    let lines =
        text.split('\n').map(|line| printable(line).replace('\\', "\\\\").replace('"', "\\\""));
    Vec::from_iter(lines).join("\\n")
}
