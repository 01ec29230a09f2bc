//! Shared libraries that are loaded when they are first needed, so that pindown links none of them.
//!
//! The copy that the process already has comes first, since its objects work with no other.
#![allow(unsafe_code, reason = "calls the dynamic loader")]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use super::stack::with_ample_stack;
use crate::{Error, error};

/// A library in which functions are looked up. It is never unloaded.
pub(crate) struct Library {
    name: &'static CStr,
    remedy: &'static str,
    /// Null until a function is missing from the process's global scope.
    handle: *mut c_void,
}

impl Library {
    pub(crate) fn new(name: &'static CStr, remedy: &'static str) -> Self {
        Self { name, remedy, handle: ptr::null_mut() }
    }

    /// The function that the linker would have bound, or else the library's own.
    pub(crate) fn find(&mut self, symbol: &CStr) -> Result<NonNull<c_void>, Error> {
        // SAFETY: the handle is the default one or open, and the symbol ends in a zero.
        let find_in = |handle| NonNull::new(unsafe { libc::dlsym(handle, symbol.as_ptr()) });
        if let Some(function) = find_in(libc::RTLD_DEFAULT) {
            return Ok(function);
        }
        if self.handle.is_null() {
            // SAFETY: it runs the library's constructors, as linking it would have.
            let open = || unsafe { libc::dlopen(self.name.as_ptr(), libc::RTLD_NOW) };
            self.handle = with_ample_stack(open);
        }
        NonNull::new(self.handle).and_then(|it| find_in(it.as_ptr())).ok_or_else(|| {
            // SAFETY: the text is null, or lasts until this thread next calls the loader.
            let cause = unsafe { libc::dlerror().as_ref().map_or(c"", |it| CStr::from_ptr(it)) };
            let (name, cause) = (self.name.to_string_lossy(), cause.to_string_lossy());
            error!(Unavailable, "cannot load {name}: {cause}", ("{}", self.remedy))
        })
    }
}

/// Defines `load`, and the listed functions of a library, which may be called once `load` has succeeded.
macro_rules! library {
    ($name:literal, $remedy:literal; $($visibility:vis fn $function:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case, reason = "they have the library's names")]
        struct Functions { $($function: unsafe extern "C" fn($($type),*) $(-> $result)?,)* }

        static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        pub(crate) fn load() -> Result<(), $crate::Error> {
            use std::{ffi::{CStr, c_void}, mem::transmute, ptr::NonNull};
            if FUNCTIONS.get().is_none() {
                let mut library = $crate::system::library::Library::new($name, $remedy);
                let _ = FUNCTIONS.set(Functions { $($function: {
                    let symbol = concat!(stringify!($function), "\0").as_bytes();
                    let found = library.find(CStr::from_bytes_with_nul(symbol).unwrap_or_default())?;
                    // SAFETY: that is the function's type in the library's header.
                    unsafe { transmute::<NonNull<c_void>, unsafe extern "C" fn($($type),*) $(-> $result)?>(found) }
                },)* });
            }
            Ok(())
        }

        $(
            /// # Safety
            /// `load` has succeeded, and the library's own rules hold.
            #[inline]
            #[allow(non_snake_case, reason = "it has the library's name")]
            $visibility unsafe fn $function($($argument: $type),*) $(-> $result)? {
                // SAFETY: the caller's promise.
                unsafe { (FUNCTIONS.get().unwrap_unchecked().$function)($($argument),*) }
            }
        )*
    };
}
pub(crate) use library;
