//! A report for people.

use std::fmt;

use pindown_core::unstable::Roughly;

use super::Report;
use crate::diagnostics::printable;

const SHOWN_MAPPINGS: usize = 5;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![("back end", format!("{}, monitor {}", self.backend, self.monitor))];
        let rate =
            self.hit_rate().map_or(String::new(), |rate| format!(" ({:.1}% hits)", 100.0 * rate));
        let failures = if self.failed_pins == 0 {
            String::new()
        } else {
            format!(", {} failed", self.failed_pins)
        };
        lines.push(("pins", format!("{} hits, {} misses{failures}{rate}", self.hits, self.misses)));
        let mut causes: Vec<_> =
            self.misses_by_cause.iter().filter(|(_, count)| **count != 0).collect();
        causes.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let causes: Vec<_> =
            causes.iter().map(|(cause, count)| format!("{count} {cause}")).collect();
        lines.extend((!causes.is_empty()).then(|| ("misses", causes.join(", "))));
        let Self { registration_seconds, deregistration_seconds, seconds, .. } = self;
        let time = format!(
            "{registration_seconds:.3} s registering, {deregistration_seconds:.3} s deregistering, open for {seconds:.3} s"
        );
        lines.push(("time", time));
        let (pinned, most) = (Roughly(self.pinned_bytes), Roughly(self.max_bytes));
        lines.push((
            "pinned",
            format!(
                "{pinned} in {} regions, max_bytes {most}, {} evictions",
                self.regions, self.evictions
            ),
        ));
        lines.extend(self.pools.iter().map(|pool| {
            let name = pool.name.as_ref().map_or(String::new(), |name| format!("{name:?}, "));
            (
                "pool",
                format!("{name}{}: {} in {} chunks", pool.access, Roughly(pool.bytes), pool.chunks),
            )
        }));
        lines.extend(self.mappings.iter().take(SHOWN_MAPPINGS).map(|it| {
            (
                "mapping",
                format!(
                    "{}: {} misses, mostly {}, {} registered",
                    it.name,
                    it.misses,
                    it.cause,
                    Roughly(it.bytes)
                ),
            )
        }));
        lines.extend(self.fallbacks.iter().map(|it| ("fallback", it.clone())));
        lines.extend(self.advice.iter().map(|it| ("advice", it.clone())));
        lines.iter().try_for_each(|(label, text)| writeln!(f, "  {label:8}  {}", printable(text)))
    }
}
