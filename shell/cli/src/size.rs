//! Sizes, as people type and read them.

/// Reads `4096`, `64k`, `1.5 MiB` or `0x1000`.
pub(crate) fn parse(text: &str) -> Result<usize, String> {
    pindown_core::unstable::parse_size(text)
        .filter(|&bytes| bytes != 0)
        .ok_or_else(|| format!("{text:?} is not a size above 0; write it like 4096, 64k or 1.5MiB"))
}

/// The largest unit that divides `bytes`.
pub(crate) fn format(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) =
        units.into_iter().find(|&(shift, _)| bytes.trailing_zeros() >= shift).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// The largest unit that `bytes` fill, with one decimal.
pub(crate) fn roughly(bytes: u64) -> String {
    pindown_core::unstable::Roughly(bytes).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("1", 1), (" 64K ", 65_536), ("1.5 MiB", 3 << 19), ("0x1000", 4096), (".5k", 512)]
        {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
        for text in ["", "0", "-1", "k", "1.2.3", "4x", "99999999999999999999t"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert_eq!([format(4097), format(8192), format(3 << 20)], ["4097 B", "8 KiB", "3 MiB"]);
    }
}
