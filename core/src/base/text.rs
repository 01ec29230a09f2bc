//! Showing sizes and other people's text.

use core::fmt::{self, Display, Write};

/// A size in the largest unit that it fills, with at most one decimal.
#[derive(Clone, Copy, Debug)]
pub struct Roughly(pub u64);

impl Display for Roughly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.0.max(1).ilog2().min(40) / 10;
        let tenths = (u128::from(self.0) * 10 + (1 << (10 * unit) >> 1)) >> (10 * unit);
        let name = ["B", "KiB", "MiB", "GiB", "TiB"][unit as usize];
        match tenths % 10 {
            _ if self.0 == u64::MAX => f.write_str("unlimited"),
            0 => write!(f, "{} {name}", tenths / 10),
            tenth => write!(f, "{}.{tenth} {name}", tenths / 10),
        }
    }
}

/// Text with escapes in the place of whatever a terminal would act on, or could not show.
#[derive(Clone, Copy, Debug)]
pub struct Printable<'t>(pub &'t str);

impl Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show =
            |c: char| if "\"'\\".contains(c) { f.write_char(c) } else { c.escape_debug().fmt(f) };
        self.0.chars().try_for_each(show)
    }
}
