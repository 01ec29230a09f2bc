//! What a caller may wish of registered memory.

use std::str::FromStr;

use pindown_core::unstable::parse_size;
use pindown_hal::error;

use crate::{Access, Error, PageSize, Switch};

/// Chooses a [`Pool`](crate::Pool). Start from the default, or parse `key=value,key=value`, where
/// the keys are the names of the fields.
///
/// ```
/// let hints: pindown::Hints = "page_size=2m, access=remote_read+remote_write".parse()?;
/// assert_eq!(hints.page_size, Some(pindown::PageSize::MIB_2));
/// # Ok::<(), pindown::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hints {
    /// A pool of its own with this name. The first use decides what it is like, and later ones
    /// need give only the name.
    pub pool: Option<String>,
    /// The rights of the keys, besides `LOCAL_WRITE`. Default: no more.
    pub access: Option<Access>,
    /// A power of two. Default: 64.
    pub alignment: Option<usize>,
    /// Huge pages of this size, or else the next smaller kind that there is.
    pub page_size: Option<PageSize>,
    /// Which huge pages count: hugetlb under `Off`, transparent under `On`, and either by default.
    pub transparent: Switch,
    /// The NUMA node to lie on.
    pub numa_node: Option<u32>,
    /// Whether to fail, and not fall back, if the page size or the node cannot be had.
    pub require: bool,
    /// Whether a pin that asks for only some of the pool's remote rights gets the pool's key, and so
    /// all of them. Otherwise such a pin registers its buffer again.
    pub widen_rights: bool,
    /// The most that this pool holds, in the place of the setting `pool_max_bytes`.
    pub max_bytes: Option<usize>,
    /// How much it registers at once and then keeps, whatever is in use and whoever needs room.
    pub reserve: Option<usize>,
}

/// What sets pools apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Kind {
    pub(super) access: Access,
    pub(super) page_size: Option<PageSize>,
    pub(super) transparent: Switch,
    pub(super) numa_node: Option<u32>,
    pub(super) require: bool,
    pub(super) widen_rights: bool,
    pub(super) max_bytes: Option<usize>,
    pub(super) reserve: usize,
}

impl Kind {
    pub(super) const PLAIN: Self = Self {
        access: Access::LOCAL_WRITE,
        page_size: None,
        transparent: Switch::Auto,
        numa_node: None,
        require: false,
        widen_rights: false,
        max_bytes: None,
        reserve: 0,
    };

    /// Itself, but for what `hints` say.
    pub(super) fn with(self, hints: &Hints) -> Self {
        Self {
            access: hints.access.map_or(self.access, |it| it.with_implied() | Access::LOCAL_WRITE),
            page_size: hints.page_size.or(self.page_size),
            transparent: if hints.transparent == Switch::Auto {
                self.transparent
            } else {
                hints.transparent
            },
            numa_node: hints.numa_node.or(self.numa_node),
            require: hints.require || self.require,
            widen_rights: hints.widen_rights || self.widen_rights,
            max_bytes: hints.max_bytes.or(self.max_bytes),
            reserve: hints.reserve.unwrap_or(self.reserve),
        }
    }
}

/// A key, what it accepts, and how to store it.
type Key = (&'static str, &'static str, fn(&mut Hints, &str) -> Option<()>);

const KEYS: [Key; 10] = [
    ("pool", "a name", |hints, text| (!text.is_empty()).then(|| hints.pool = Some(text.into()))),
    (
        "access",
        "local_write, remote_read, remote_write, atomic or relaxed_ordering, joined by +",
        |hints, text| {
            let right = |name: &str| Access::from_name(&name.trim().to_ascii_uppercase());
            text.split(['+', '|'])
                .map(right)
                .collect::<Option<_>>()
                .map(|it| hints.access = Some(it))
        },
    ),
    ("alignment", "a power of two", |hints, text| {
        parse_size(text).filter(|it| it.is_power_of_two()).map(|it| hints.alignment = Some(it))
    }),
    ("page_size", "a power of two, such as 2m or 1g", |hints, text| {
        parse_size(text).and_then(PageSize::new).map(|it| hints.page_size = Some(it))
    }),
    ("transparent", "on, off or auto", |hints, text| {
        Switch::from_name(text).map(|it| hints.transparent = it)
    }),
    ("numa_node", "a number", |hints, text| text.parse().ok().map(|it| hints.numa_node = Some(it))),
    ("require", "on or off", |hints, text| flag(text).map(|it| hints.require = it)),
    ("widen_rights", "on or off", |hints, text| flag(text).map(|it| hints.widen_rights = it)),
    ("max_bytes", "a size of at least 4096, such as 512m", |hints, text| {
        parse_size(text).filter(|&it| it >= 4096).map(|it| hints.max_bytes = Some(it))
    }),
    ("reserve", "a size such as 64m", |hints, text| {
        parse_size(text).map(|it| hints.reserve = Some(it))
    }),
];

fn flag(text: &str) -> Option<bool> {
    Switch::from_name(text).filter(|&it| it != Switch::Auto).map(|it| it == Switch::On)
}

impl Hints {
    pub(super) fn checked_alignment(&self) -> Result<usize, Error> {
        match self.alignment.unwrap_or(1) {
            align if align.is_power_of_two() => Ok(align),
            align => Err(error!(
                InvalidInput,
                "the hint alignment cannot be {align}", "give a power of two"
            )),
        }
    }
}

impl FromStr for Hints {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut hints = Self::default();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (name, value) = (name.trim(), value.trim());
            let (name, accepted, store) =
                KEYS.iter().find(|key| key.0.eq_ignore_ascii_case(name)).ok_or_else(|| {
                    let known = KEYS.map(|key| key.0).join(", ");
                    error!(InvalidInput, "no hint is named {name:?}", "choose among: {known}")
                })?;
            store(&mut hints, value).ok_or_else(|| {
                error!(InvalidInput, "the hint {name} cannot be {value:?}", "give {accepted}")
            })?;
        }
        Ok(hints)
    }
}
