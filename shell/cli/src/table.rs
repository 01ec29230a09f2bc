//! Columns of text.

use std::io::{self, Write};

/// Writes `rows` with the first `left` columns flush left and the rest flush right.
pub(crate) fn write(out: &mut impl Write, left: usize, rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    for row in rows {
        let cells = row.iter().enumerate().map(|(column, cell)| match width(column).unwrap_or(0) {
            width if column < left => format!("{cell:<width$}"),
            width => format!("{cell:>width$}"),
        });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
