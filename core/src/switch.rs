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
