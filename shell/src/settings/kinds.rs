//! How each kind of value is read and written.

use std::path::PathBuf;
use std::time::Duration;

use pindown_core::unstable::parse_size;
use pindown_core::{PageSize, Switch};
use pindown_hal::host::AUTO_TIME;

use crate::diagnostics::STANDARD_ERROR;

pub(super) struct Kind<T> {
    pub(super) accepts: fn() -> String,
    /// The text is trimmed.
    pub(super) parse: fn(&str) -> Option<T>,
    /// What `parse` reads back as the same value.
    pub(super) show: fn(&T) -> String,
}

/// `kind`, or `auto` for none.
macro_rules! optional {
    ($kind:expr) => {
        Kind {
            accepts: || format!("{}, or auto", ($kind.accepts)()),
            parse: |text| match text.is_empty() || text.eq_ignore_ascii_case("auto") {
                true => Some(None),
                false => ($kind.parse)(text).map(Some),
            },
            show: |value| value.as_ref().map_or("auto".into(), $kind.show),
        }
    };
}
pub(super) use optional;

pub(super) const SWITCH: Kind<Switch> =
    Kind { accepts: || "on, off, auto".into(), parse: Switch::from_name, show: Switch::to_string };

/// The value of a switch that nobody has set, where that differs from `auto`.
pub(super) const UNNAMED: &str = "default";

pub(super) const SWITCH_OR_UNNAMED: Kind<Switch> = Kind {
    accepts: || format!("{}, {UNNAMED}", (SWITCH.accepts)()),
    parse: |text| {
        Switch::from_name(text).or(text.eq_ignore_ascii_case(UNNAMED).then_some(Switch::Auto))
    },
    ..SWITCH
};

pub(super) const FLAG: Kind<bool> = Kind {
    accepts: || "on, off".into(),
    parse: |text| {
        Switch::from_name(text).filter(|&it| it != Switch::Auto).map(|it| it == Switch::On)
    },
    show: |&is_on| if is_on { "on" } else { "off" }.into(),
};

pub(super) const SIZE: Kind<usize> = Kind {
    accepts: || "a size such as 4096, 512m or 1.5 GiB".into(),
    parse: |text| {
        let is_unlimited = ["unlimited", "inf"].iter().any(|it| text.eq_ignore_ascii_case(it));
        if is_unlimited { Some(usize::MAX) } else { parse_size(text) }
    },
    show: |&bytes| match (bytes, (bytes.trailing_zeros() / 10).min(4)) {
        (usize::MAX, _) => "unlimited".into(),
        (0, _) | (_, 0) => bytes.to_string(),
        (_, unit) => format!("{} {}iB", bytes >> (10 * unit), &" KMGT"[unit as usize..][..1]),
    },
};

pub(super) const PAGES: Kind<usize> = Kind {
    accepts: || "a size of at least 4096, such as 512m or 1.5 GiB".into(),
    parse: |text| (SIZE.parse)(text).filter(|&bytes| bytes >= 4096),
    ..SIZE
};

pub(super) const COUNT: Kind<usize> = Kind {
    accepts: || "a whole number from 1".into(),
    parse: |text| {
        (SIZE.parse)(text).filter(|&count| count != 0 && !text.trim_end_matches(".0").contains('.'))
    },
    show: |&count| if count == usize::MAX { "unlimited".into() } else { count.to_string() },
};

pub(super) const INTEGER: Kind<i64> = Kind {
    accepts: || "a whole number".into(),
    parse: |text| text.parse().ok(),
    show: i64::to_string,
};

pub(super) const ADDRESS: Kind<usize> = Kind {
    accepts: || "an address such as 0x200000000000".into(),
    parse: parse_size,
    show: |address| format!("{address:#x}"),
};

pub(super) const PAGE_SIZE: Kind<PageSize> = Kind {
    accepts: || "a power of two such as 64k or 2m".into(),
    parse: |text| parse_size(text).and_then(PageSize::new),
    show: |size| (SIZE.show)(&size.bytes()),
};

pub(super) const TEXT: Kind<String> =
    Kind { accepts: || "a name".into(), parse: |text| Some(text.into()), show: String::clone };

pub(super) const TRANSPORTS: Kind<String> = Kind {
    accepts: || "rc, uc, ud, xrc or srq, joined by +".into(),
    parse: |text| {
        let names: Vec<_> =
            text.split(['+', ',']).map(|it| it.trim().to_ascii_lowercase()).collect();
        let is_known = |name: &String| ["rc", "uc", "ud", "xrc", "srq"].contains(&name.as_str());
        (names.iter().all(is_known) && names != ["srq"]).then(|| names.join("+"))
    },
    ..TEXT
};

pub(super) const PATH: Kind<PathBuf> = Kind {
    accepts: || "a path".into(),
    parse: |text| Some(text.into()),
    show: |path| path.display().to_string(),
};

pub(super) const PATH_OR_OFF: Kind<Option<PathBuf>> = Kind {
    accepts: || format!("a path, {STANDARD_ERROR} or off"),
    parse: |text| {
        Some(match Switch::from_name(text) {
            _ if text.is_empty() => None,
            Some(Switch::Off) => None,
            Some(_) => Some(STANDARD_ERROR.into()),
            None => Some(text.into()),
        })
    },
    show: |path| path.as_ref().map_or("off".into(), PATH.show),
};

pub(super) const TIME: Kind<Duration> = Kind {
    accepts: || "a time such as 30, 500ms or 2 min, or auto".into(),
    parse: |text| {
        if text.eq_ignore_ascii_case("unlimited") {
            return Some(Duration::MAX);
        }
        if text.eq_ignore_ascii_case("auto") {
            return Some(AUTO_TIME);
        }
        let number = text.trim_end_matches(char::is_alphabetic);
        let seconds = match text[number.len()..].to_ascii_lowercase().as_str() {
            "ms" => 0.001,
            "" | "s" | "sec" => 1.0,
            "m" | "min" => 60.0,
            _ => return None,
        };
        Duration::try_from_secs_f64(number.trim().parse::<f64>().ok()? * seconds).ok()
    },
    show: |&time| match time {
        AUTO_TIME => "auto".into(),
        Duration::MAX => "unlimited".into(),
        _ => format!("{} s", time.as_secs_f64()),
    },
};
