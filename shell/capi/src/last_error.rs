//! Each thread's last error. A short one needs no memory, and nothing to be done as the thread ends.
#![allow(unsafe_code, reason = "exports a function")]

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::fmt::{self, Display, Write};
use std::mem::{self, ManuallyDrop};

use pindown_hal::AtThreadExit;

/// With its final zero. Every thread of the process has these bytes, so they are few.
const SHORT: usize = 384;

struct Message {
    short: [u8; SHORT],
    len: usize,
    /// All of the text and a zero, if it did not fit and there was memory for it.
    long: Vec<u8>,
}

impl Message {
    const EMPTY: Self = Self { short: [0; _], len: 0, long: Vec::new() };

    fn text(&self) -> &CStr {
        let bytes = if self.long.is_empty() { &self.short[..] } else { &self.long };
        CStr::from_bytes_until_nul(bytes).unwrap_or_default()
    }

    fn push(&mut self, text: &str) -> fmt::Result {
        let room = SHORT - 1 - self.len;
        if self.long.is_empty() && text.len() <= room {
            self.short[self.len..][..text.len()].copy_from_slice(text.as_bytes());
            self.len += text.len();
            return Ok(());
        }
        if !AT_EXIT.arm() || self.long.try_reserve(SHORT + text.len()).is_err() {
            let _ =
                self.long.is_empty().then(|| self.push(&text[..text.floor_char_boundary(room)]));
            return Err(fmt::Error);
        }
        if self.long.pop().is_none() {
            self.long.extend(&self.short[..self.len]);
        }
        self.long.extend(text.bytes().chain([0]));
        Ok(())
    }
}

impl Write for Message {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.split('\0').enumerate().try_for_each(|(index, part)| {
            self.push(if index == 0 { "" } else { "\\0" }).and_then(|()| self.push(part))
        })
    }
}

thread_local! {
    static LAST: ManuallyDrop<RefCell<Message>> = const { ManuallyDrop::new(RefCell::new(Message::EMPTY)) };
}

static AT_EXIT: AtThreadExit = AtThreadExit::new(|| {
    LAST.with(|last| drop(last.try_borrow_mut().map(|mut it| mem::take(&mut it.long))))
});

pub(crate) fn set(text: impl Display) {
    // Made apart, since allocating may call back into the library.
    let mut message = Message::EMPTY;
    // After a failure it keeps the start.
    let _ = write!(message, "{text}");
    LAST.with(|last| drop(last.replace(message)));
}

pub(crate) fn get() -> String {
    LAST.with(|last| last.borrow().text().to_string_lossy().into_owned())
}

/// Why this thread's last call failed: the cause and the remedy. It lasts until the next failure.
#[unsafe(no_mangle)]
extern "C" fn pindown_last_error() -> *const c_char {
    LAST.with(|last| last.borrow().text().as_ptr())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_message_of_any_length_comes_back_whole() {
        for len in [0, 1, 190, 191, 192, 5000, 3] {
            let text = "é".repeat(len);
            super::set(format_args!("{text}\0{text}"));
            assert_eq!(super::get(), format!("{text}\\0{text}"));
        }
    }
}
