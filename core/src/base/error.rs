//! What every error of the core has in common: a reason and a remedy, kept apart.

use core::fmt::{self, Display};

/// An error whose message is a reason and then a remedy.
pub trait Explain: core::error::Error {
    /// What went wrong.
    fn reason(&self) -> impl Display;

    /// What to do about it, or nothing if the reason says that already.
    fn remedy(&self) -> &'static str;
}

/// Implements [`Explain`], `Display` and `Error` from `pattern => (reason), remedy;` for each case.
macro_rules! explain {
    ($type:ty { $($case:pat => ($($reason:tt)+), $remedy:expr;)+ }) => {
        #[allow(unused_variables, reason = "the reason and the remedy share a pattern")]
        impl $crate::base::error::Explain for $type {
            fn reason(&self) -> impl core::fmt::Display {
                core::fmt::from_fn(|f| match *self { $($case => write!(f, $($reason)+),)+ })
            }

            fn remedy(&self) -> &'static str {
                match *self { $($case => $remedy,)+ }
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $crate::base::error::display(self, f)
            }
        }

        impl core::error::Error for $type {}
    };
}
pub(crate) use explain;

pub(crate) fn display(error: &impl Explain, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match error.remedy() {
        "" => write!(f, "{}", error.reason()),
        remedy => write!(f, "{}; {remedy}", error.reason()),
    }
}

/// A rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub(crate) &'static str);

pub(crate) fn require(holds: bool, rule: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(Violation(rule)) }
}

explain!(Violation { Self(rule) => ("it does not hold that {rule}"), ""; });

/// The limit that a request met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// `max_regions`, with its value.
    Regions(usize),
    /// `max_bytes`, with its value.
    Bytes(usize),
    /// The largest region that the device takes.
    RegionBytes(usize),
    /// The registrar is out of resources, though the cache's own limits leave room.
    Device,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Regions(most) => write!(f, "max_regions is {most}"),
            Self::Bytes(most) => write!(f, "max_bytes is {most}"),
            Self::RegionBytes(most) => write!(f, "the device's largest region is {most} bytes"),
            Self::Device => f.write_str("the device or the kernel refuses more"),
        }
    }
}
