//! What every call does: checking arguments, catching panics, and deferring cancellation.
#![allow(unsafe_code, reason = "reads and writes what C points to")]

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use pindown::{Access, CacheError, Error, ErrorKind, Settings, Switch};
use pindown_hal::{Uncancellable, with_ample_stack};

use crate::{last_error, reserve};

/// About the most that opening a context, a pool or a heap takes from `malloc`.
pub(crate) const BYTES_TO_OPEN: usize = 1 << 20;

/// An `errno` value, whose message has been kept.
pub(crate) struct Failure(c_int);

impl Failure {
    pub(crate) fn is(&self, code: c_int) -> bool {
        self.0 == code
    }
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn c_text(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

#[cold]
pub(crate) fn failure(code: c_int, message: impl Display) -> Failure {
    last_error::set(message);
    Failure(code)
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Unavailable => libc::ENOTSUP,
            ErrorKind::NotFound => libc::ENOENT,
            ErrorKind::OutOfMemory => libc::ENOMEM,
            ErrorKind::Busy => libc::EBUSY,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::Corrupt => libc::EBADMSG,
            ErrorKind::Version => libc::EPROTO,
            ErrorKind::Peer => libc::ECONNABORTED,
            ErrorKind::Inherited => libc::ECHILD,
            ErrorKind::System(code @ 1..) => code,
            ErrorKind::System(_) => libc::EIO,
            _ => libc::EINVAL,
        };
        failure(code, error)
    }
}

impl From<CacheError> for Failure {
    #[cold]
    fn from(error: CacheError) -> Self {
        match error {
            CacheError::Exhausted { .. } => failure(libc::EAGAIN, error),
            CacheError::NotCached => failure(libc::ENOENT, error),
            _ => Error::from(error).into(),
        }
    }
}

/// Runs the body of a call, and returns its code. A `pthread_cancel` waits until it is over.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Outcome) -> c_int {
    let _uncancellable = Uncancellable::new();
    quick_call(body)
}

/// Does [`call`] for a body that reaches no cancellation point, or defers cancellation before it does.
#[inline(always)]
pub(crate) fn quick_call(body: impl FnOnce() -> Outcome) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(Failure(code))) => code,
        Err(_) => failure(libc::ENOTRECOVERABLE, "pindown has met a bug of its own; report it").0,
    }
}

/// Runs the body of a call with a result, which is all zeros after a failure.
#[inline(always)]
pub(crate) fn call_for<T: Copy>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> c_int {
    let _uncancellable = Uncancellable::new();
    quick_call_for(out, body)
}

/// Does [`call_for`] for a body that opens something, and so may need more stack than the caller has.
pub(crate) fn call_to_open<T: Copy>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> c_int {
    call_for(out, || with_ample_stack(body))
}

/// Does [`call_for`] as a [`quick_call`].
#[inline(always)]
pub(crate) fn quick_call_for<T: Copy>(
    out: Option<&mut MaybeUninit<T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> c_int {
    quick_call(|| {
        let out = given(out, "the place for the result")?;
        body().map(|value| _ = out.write(value)).inspect_err(|_| *out = MaybeUninit::zeroed())
    })
}

/// Runs the body of a call whose result is a struct that may have grown since the caller was
/// compiled. What is unknown here reads as zeros.
///
/// # Safety
/// `out` is null, or has `size` bytes.
pub(crate) unsafe fn call_for_sized<T: Copy>(
    out: *mut T,
    size: usize,
    body: impl FnOnce() -> Outcome<T>,
) -> c_int {
    let _uncancellable = Uncancellable::new();
    // SAFETY: the caller's promise.
    unsafe { quick_call_for_sized(out, size, body) }
}

/// Does [`call_for_sized`] as a [`quick_call`].
///
/// # Safety
/// As for that.
pub(crate) unsafe fn quick_call_for_sized<T: Copy>(
    out: *mut T,
    size: usize,
    body: impl FnOnce() -> Outcome<T>,
) -> c_int {
    quick_call(|| {
        let out =
            given(std::ptr::NonNull::new(out), "the place for the result")?.cast::<u8>().as_ptr();
        // SAFETY: the caller's promise.
        unsafe {
            out.write_bytes(0, size);
            body().map(|value| out.copy_from((&raw const value).cast(), size.min(size_of::<T>())))
        }
    })
}

/// # Safety
/// `handle` is null, or a box that is not used again.
pub(crate) unsafe fn close<T>(handle: *mut T) -> c_int {
    call(|| {
        // SAFETY: the caller's promise.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    })
}

/// Reads a struct that had at least `least` bytes in every release.
///
/// # Safety
/// `from` has `size` bytes, and zeros are valid for every field of `T`.
pub(crate) unsafe fn read_sized<T>(from: *const T, size: usize, least: usize) -> Outcome<T> {
    // SAFETY: the caller's promise.
    unsafe {
        let is_new = |index| from.cast::<u8>().add(index).read() != 0;
        if size < least || size > 4096 || (size_of::<T>()..size).any(is_new) {
            return Err(failure(
                libc::EINVAL,
                format_args!(
                    "a struct of {size} bytes is wrong, or needs a newer libpindown; pass its sizeof"
                ),
            ));
        }
        let mut value = MaybeUninit::<T>::zeroed();
        value.as_mut_ptr().cast::<u8>().copy_from(from.cast(), size.min(size_of::<T>()));
        Ok(value.assume_init())
    }
}

/// Writes a text and its zero, as far as they fit.
///
/// # Safety
/// `buffer` is null, or has `size` bytes.
pub(crate) unsafe fn write_text(buffer: *mut c_char, size: usize, text: impl Display) -> Outcome {
    let (text, buffer) =
        (c_text(text), given(std::ptr::NonNull::new(buffer), "the buffer")?.as_ptr());
    let needed = text.count_bytes() + 1;
    if let Some(last) = size.min(needed).checked_sub(1) {
        // SAFETY: the caller's promise.
        unsafe {
            buffer.copy_from(text.as_ptr(), last);
            buffer.add(last).write(0);
        }
    }
    if size < needed {
        Err(failure(
            libc::ERANGE,
            format_args!("the text needs {needed} bytes; pass a larger buffer"),
        ))
    } else {
        Ok(())
    }
}

/// Writes as many of `all` as fit, and returns their count.
///
/// # Safety
/// `list` is null, or has room for `capacity`.
pub(crate) unsafe fn write_list<T>(
    list: *mut T,
    capacity: usize,
    all: impl ExactSizeIterator<Item = T>,
) -> Outcome<usize> {
    let count = given((!list.is_null() || capacity == 0).then_some(all.len()), "the list")?;
    // SAFETY: the caller's promise.
    all.take(capacity).enumerate().for_each(|(index, it)| unsafe { list.add(index).write(it) });
    Ok(count)
}

#[inline]
pub(crate) fn given<T>(argument: Option<T>, what: &'static str) -> Outcome<T> {
    #[cold]
    #[inline(never)]
    fn is_null(what: &str) -> Failure {
        failure(libc::EINVAL, format_args!("{what} is null; pass one"))
    }
    argument.ok_or_else(|| is_null(what))
}

#[inline]
pub(crate) fn rights(bits: u32) -> Outcome<Access> {
    Access::from_bits(bits).ok_or_else(|| {
        failure(
            libc::EINVAL,
            "the access has unknown bits; use the PINDOWN_ flags, or pindown_access_from_verbs",
        )
    })
}

/// Null is the empty text.
///
/// # Safety
/// `text` is null, or ends in a zero and lasts for `'t`.
pub(crate) unsafe fn text<'t>(text: *const c_char) -> Outcome<&'t str> {
    // SAFETY: the caller's promise.
    let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
    text.to_str()
        .map_err(|_| failure(libc::EINVAL, format_args!("{text:?} is not UTF-8; convert it")))
}

/// The user's settings under those of `words`, which may also say where not to look.
///
/// Every call that opens something starts here, so it also checks that there is memory for that.
///
/// # Safety
/// As for [`text`].
pub(crate) unsafe fn settings(words: *const c_char) -> Outcome<Settings> {
    reserve::require(BYTES_TO_OPEN)?;
    let (mut reads_environment, mut file, mut rest) = (true, None, Vec::new());
    // SAFETY: the caller's promise.
    for pair in unsafe { text(words) }?.split(',') {
        let (name, value) = pair.split_once('=').unwrap_or_default();
        match (name.trim().to_ascii_lowercase().as_str(), value.trim(), Switch::from_name(value)) {
            ("environment", _, Some(switch)) => reads_environment = switch != Switch::Off,
            ("environment", value, None) => {
                return Err(failure(
                    libc::EINVAL,
                    format_args!("environment cannot be {value:?}; it takes: on, off"),
                ));
            }
            ("config", path, switch) => file = Some((switch != Some(Switch::Off)).then_some(path)),
            _ => rest.push(pair),
        }
    }
    let mut settings = match file {
        None if reads_environment => Settings::load()?,
        file => Settings::load_from(file.flatten().map(Path::new), reads_environment)?,
    };
    settings.apply(&rest.join(","))?;
    Ok(settings)
}

/// The rights that IBV_ACCESS_* flags stand for, whose bits differ. If one stands for none, a pin with the
/// result fails.
#[unsafe(no_mangle)]
extern "C" fn pindown_access_from_verbs(flags: c_uint) -> u32 {
    Access::from_verbs(flags).map_or(u32::MAX, |it| it.bits())
}

/// The IBV_ACCESS_* flags that a registrar passes to ibv_reg_mr for `access`.
#[unsafe(no_mangle)]
extern "C" fn pindown_access_to_verbs(access: u32) -> c_uint {
    Access::from_bits_truncate(access).to_verbs()
}

/// The library's version, such as "1.2.3".
#[unsafe(no_mangle)]
extern "C" fn pindown_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(super::call(|| std::panic::resume_unwind(Box::new(()))), libc::ENOTRECOVERABLE);
        assert!(crate::last_error::get().contains("bug"));
    }
}
