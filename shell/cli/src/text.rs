//! Showing text that came from elsewhere.

use pindown::Report;

pub(crate) fn printable(text: &str) -> String {
    pindown_core::unstable::Printable(text).to_string()
}

/// At most `most` characters of `text`: its end, which tells paths apart best.
pub(crate) fn shortened(text: &str, most: usize) -> String {
    match text.chars().count().saturating_sub(most) {
        0 => text.into(),
        excess => "…".chars().chain(text.chars().skip(excess + 1)).collect(),
    }
}

/// The cause of most of the misses, if there were any.
pub(crate) fn leading_cause(report: &Report) -> Option<&str> {
    let causes = report.misses_by_cause.iter().filter(|(_, count)| **count != 0);
    causes.max_by_key(|(_, count)| **count).map(|(cause, _)| cause.as_str())
}
