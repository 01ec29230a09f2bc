//! The result, as a table or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::{size, table};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub(super) enum Mode {
    Uncached,
    Cached,
    Pool,
    Pipeline,
}

impl Mode {
    /// The first is what the others are compared with.
    pub(super) const ALL: [Self; 4] = [Self::Uncached, Self::Cached, Self::Pool, Self::Pipeline];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Uncached => "uncached",
            Self::Cached => "cached",
            Self::Pool => "pool",
            Self::Pipeline => "pipeline",
        }
    }
}

impl From<Mode> for &str {
    fn from(mode: Mode) -> Self {
        mode.name()
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) mode: Mode,
    pub(super) size: usize,
    pub(super) bytes_per_second: f64,
    pub(super) transfers: u64,
    pub(super) registrations: u64,
    pub(super) bytes_by_rail: Vec<u64>,
    #[serde(skip)]
    pub(super) verified: bool,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) backend: &'static str,
    #[serde(skip)]
    pub(super) path: String,
    pub(super) monitor: String,
    pub(super) verified: bool,
    pub(super) rows: Vec<Row>,
    pub(super) notes: Vec<String>,
}

impl Report {
    pub(super) fn write(&self, out: &mut impl Write, as_json: bool) -> io::Result<()> {
        if as_json {
            return writeln!(out, "{}", serde_json::to_string(self)?);
        }
        let mut lines = vec![
            ["size", "mode", "MB/s", "speed-up", "transfers", "registrations"]
                .map(String::from)
                .to_vec(),
        ];
        for rows in
            self.rows.chunk_by(|last, next| next.size == last.size && next.mode != Mode::ALL[0])
        {
            lines.extend(rows.iter().map(|row| {
                vec![
                    size::format(row.size),
                    row.mode.name().into(),
                    format!("{:.1}", row.bytes_per_second / 1e6),
                    match rows[0].mode {
                        Mode::Uncached => {
                            format!("{:.2}x", row.bytes_per_second / rows[0].bytes_per_second)
                        }
                        _ => "-".into(),
                    },
                    row.transfers.to_string(),
                    row.registrations.to_string(),
                ]
            }));
        }
        writeln!(out, "{}; monitor: {}\n", self.path, self.monitor)?;
        table::write(out, 2, &lines)?;
        writeln!(
            out,
            "\n{}",
            if self.verified { "Every byte arrived." } else { "SOME BYTES DID NOT ARRIVE." }
        )?;
        self.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))
    }
}
