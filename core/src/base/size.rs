//! Sizes as people type them.

/// Reads a number of bytes such as `4096`, `64k`, `1.5 MiB` or `0x1000`, in either case.
///
/// Every unit is a power of 1,024, and a fraction of a byte rounds up.
///
/// ```
/// use pindown_core::unstable::parse_size;
///
/// assert_eq!(parse_size(" 1.5 MiB "), Some(3 << 19));
/// assert_eq!([".5K", "0x200", "512b"].map(parse_size), [Some(512); 3]);
/// assert_eq!(["", "k", "-1", "1.2.3", "4x", "0x+1", "99999999999t"].map(parse_size), [None; 7]);
/// ```
pub fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim();
    if let Some(digits) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        return usize::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'));
    }
    let (number, unit) =
        text.split_at(text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len()));
    let is = |bytes: &[u8], name: &str| bytes.eq_ignore_ascii_case(name.as_bytes());
    let shift = match unit.trim_start().as_bytes() {
        [] | [b'b' | b'B'] => 0,
        [prefix, rest @ ..] if is(rest, "") || is(rest, "b") || is(rest, "ib") => {
            10 + 10 * b"kmgt".iter().position(|known| known.eq_ignore_ascii_case(prefix))?
        }
        _ => return None,
    };

    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mut digits = whole.chars().chain(fraction.chars()).peekable();
    digits.peek()?;
    let scaled = digits.try_fold(0_u128, |sum, digit| {
        sum.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())
    })?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    scaled.checked_mul(1 << shift)?.div_ceil(divisor).try_into().ok()
}

/// Reads `SHMEM_SYMMETRIC_SIZE` as the OpenSHMEM specification has it: a number with any fraction,
/// and perhaps one of `k`, `m`, `g` and `t` in either case, after which the rest is ignored.
///
/// ```
/// use pindown_core::unstable::parse_shmem_size;
///
/// assert_eq!(["3.1M", ".5m", "20kk", "0"].map(parse_shmem_size), [3_250_586, 1 << 19, 20 << 10, 0].map(Some));
/// assert_eq!(["-1", "m", "12 pages"].map(parse_shmem_size), [None; 3]);
/// ```
pub fn parse_shmem_size(text: &str) -> Option<usize> {
    parse_size(text.split_inclusive(['k', 'K', 'm', 'M', 'g', 'G', 't', 'T']).next()?)
}
