//! A setting with three values.

/// Whether to use something that may not be available.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Switch {
    /// Do without.
    Off,
    /// Fail if it cannot be had.
    On,
    /// Try, and report if it cannot be had.
    #[default]
    Auto,
}

impl Switch {
    /// Reads `off`, `no`, `n`, `false` or `0`; `on`, `yes`, `y`, `true` or `1`; `auto`, `try` or `-1`; in
    /// either case.
    pub fn from_name(name: &str) -> Option<Self> {
        let is_among = |names: &[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(name.trim()));
        let names: [(&[&str], _); 3] = [
            (&["off", "no", "n", "false", "0"], Self::Off),
            (&["on", "yes", "y", "true", "1"], Self::On),
            (&["auto", "try", "-1"], Self::Auto),
        ];
        names.into_iter().find(|(names, _)| is_among(names)).map(|(_, switch)| switch)
    }
}

impl core::fmt::Display for Switch {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::On => "on",
            Self::Auto => "auto",
        })
    }
}
