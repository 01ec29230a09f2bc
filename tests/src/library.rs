//! Shared libraries that a test loads.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStringExt;
use std::{env, mem, ptr};

/// A loaded library. It stays loaded until `close`.
#[derive(Clone, Copy, Debug)]
pub struct Library(*mut c_void);

impl Library {
    /// Loads `name`, and offers its symbols to later ones.
    pub fn load(name: &CStr) -> Self {
        Self::open(name, libc::RTLD_GLOBAL)
    }

    /// Loads `examples/plugin.rs`, which has its own copy of pindown.
    pub fn plugin() -> Self {
        let path =
            env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples/libplugin.so");
        Self::open(&CString::new(path.into_os_string().into_vec()).unwrap(), libc::RTLD_LOCAL)
    }

    /// Loads the plugin, has it open a context with `settings`, and adds its `plugin_key`.
    pub fn plugin_with(settings: &CStr) -> (Self, extern "C" fn(usize) -> u32) {
        let plugin = Self::plugin();
        // SAFETY: those are the functions' types.
        unsafe {
            let open = plugin.get::<extern "C" fn(*const c_char) -> bool>(c"plugin_open");
            assert!(open(settings.as_ptr()));
            (plugin, plugin.get(c"plugin_key"))
        }
    }

    fn open(name: &CStr, scope: i32) -> Self {
        // SAFETY: the libraries' initialisers are trusted.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | scope) };
        assert!(!handle.is_null(), "cannot load {name:?}");
        Self(handle)
    }

    /// What it calls `name`.
    ///
    /// # Safety
    /// `T` is a pointer to that.
    pub unsafe fn get<T>(self, name: &CStr) -> T {
        // SAFETY: the caller's promise.
        unsafe {
            mem::transmute_copy(&ptr::NonNull::new(libc::dlsym(self.0, name.as_ptr())).unwrap())
        }
    }

    /// Unloads it, unless something else keeps it.
    ///
    /// # Safety
    /// Nothing of it is used afterwards, unless it is kept.
    pub unsafe fn close(self) {
        // SAFETY: the caller's promise.
        assert_eq!(unsafe { libc::dlclose(self.0) }, 0);
    }
}
