//! The table of `pindown top`.

use std::io::{self, Write};

use super::Row;
use crate::text::{leading_cause, printable, shortened};
use crate::{size, table};

const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";

fn cells(row: &Row) -> Vec<String> {
    let Row { report, recent } = row;
    let (pinned, most) = (size::roughly(report.pinned_bytes), size::roughly(report.max_bytes));
    // An idle process shows all of its past.
    let period = if recent.hit_rate().is_some() { recent } else { report };
    let cause = leading_cause(period);
    let mapping = report.mappings.iter().find(|it| Some(&*it.cause) == cause);
    vec![
        report.pid.to_string(),
        report.rank.map_or("-".into(), |rank| rank.to_string()),
        shortened(&printable(&report.command), 15),
        period.hit_rate().map_or("-".into(), |rate| format!("{:.1}%", 100.0 * rate)),
        format!("{:.0}", row.registrations_per_second()),
        format!("{pinned} / {most}"),
        printable(cause.unwrap_or("-")),
        mapping.map_or("-".into(), |it| shortened(&printable(&it.name), 48)),
    ]
}

/// With `is_live`, it replaces what the terminal shows, as far as it fits.
pub(super) fn write(out: &mut impl Write, rows: &[Row], is_live: bool) -> io::Result<()> {
    let heading = ["pid", "rank", "command", "hits", "reg/s", "pinned / limit", "cause", "mapping"];
    let mut lines = Vec::new();
    if rows.is_empty() {
        writeln!(
            lines,
            "None of your processes here publishes. Start them with PINDOWN_PUBLISH=on."
        )?;
    } else {
        let all: Vec<_> = [heading.map(String::from).to_vec()]
            .into_iter()
            .chain(rows.iter().map(cells))
            .collect();
        table::write(&mut lines, usize::MAX, &all)?;
    }
    let text = String::from_utf8_lossy(&lines);
    let advice = rows.iter().find_map(|row| {
        Some(format!("{}: {}", row.report.pid, printable(row.report.advice.first()?)))
    });
    if !is_live {
        return write!(out, "{text}{}", advice.map_or(String::new(), |it| format!("\n{it}\n")));
    }

    let (height, width) = console::Term::stdout().size();
    let advice = format!("\n{}", advice.unwrap_or_default());
    let advice: Vec<_> =
        textwrap::wrap(&advice, usize::from(width).max(2) - 1).into_iter().take(5).collect();
    let table = text.lines().take(usize::from(height).saturating_sub(advice.len() + 1));
    let mut screen = HOME.to_owned();
    for line in table.chain(advice.iter().map(AsRef::as_ref)) {
        screen += &format!(
            "{}{ERASE_LINE}\n",
            console::truncate_str(line, usize::from(width).max(2) - 1, "…")
        );
    }
    write!(out, "{screen}{ERASE_BELOW}")?;
    out.flush()
}
