//! Which processes differ from the rest of their job.

use std::collections::BTreeMap;

use pindown::Report;

use crate::text::leading_cause;

/// The lower of the two in the middle, so that of two processes the worse one stands out.
fn median(reports: &[Report], value: impl Fn(&Report) -> f64) -> f64 {
    let mut values: Vec<_> = reports.iter().map(value).collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied().unwrap_or(0.0)
}

/// What most of them have. Among equals, it is that of the processes with the fewest misses.
fn usual(reports: &[Report], value: fn(&Report) -> &String) -> Option<&String> {
    let mut counts = BTreeMap::<_, (usize, i128)>::new();
    for report in reports {
        let (count, merit) = counts.entry(value(report)).or_default();
        (*count, *merit) = (*count + 1, *merit - i128::from(report.misses));
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(value, _)| value)
}

/// Each odd process with what is odd about it, from the one that has spent most time registering.
pub(super) fn find(reports: &[Report]) -> Vec<(&Report, Vec<String>)> {
    let miss_rate = |it: &Report| 1.0 - it.hit_rate().unwrap_or(1.0);
    let [misses, rate] = [median(reports, |it| it.misses as f64), median(reports, miss_rate)];
    let [seconds, failures] = [
        median(reports, |it| it.registration_seconds),
        median(reports, |it| it.failed_pins as f64),
    ];
    let (backend, monitor) = (usual(reports, |it| &it.backend), usual(reports, |it| &it.monitor));
    let reasons = |it: &Report| {
        let differs = |name, own: &String, usual: Option<&String>| {
            usual
                .filter(|&usual| usual != own)
                .map(|usual| format!("its {name} is {own}, where most have {usual}"))
        };
        let cause = leading_cause(it).unwrap_or("of no known cause");
        let misses_more = it.misses as f64 > misses + 20.0
            && (it.misses as f64 > 2.0 * misses || miss_rate(it) > rate + 0.2);
        [
            differs("back end", &it.backend, backend),
            differs("monitor", &it.monitor, monitor),
            misses_more.then(|| {
                format!("{} misses, mostly {cause}, where the median is {misses}", it.misses)
            }),
            (it.registration_seconds > 3.0 * seconds + 0.05).then(|| {
                format!(
                    "{:.3} s registering, where the median is {seconds:.3} s",
                    it.registration_seconds
                )
            }),
            (it.failed_pins as f64 > 2.0 * failures)
                .then(|| format!("{} pins failed", it.failed_pins)),
        ]
    };
    let all = reports.iter().map(|it| (it, Vec::from_iter(reasons(it).into_iter().flatten())));
    let mut odd: Vec<_> = all.filter(|(_, reasons)| !reasons.is_empty()).collect();
    odd.sort_by(|(a, _), (b, _)| b.registration_seconds.total_cmp(&a.registration_seconds));
    odd
}
