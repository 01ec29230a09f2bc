//! What `std`'s threads lack.
#![allow(unsafe_code, reason = "calls pthreads")]

use std::ffi::{CStr, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{io, mem, ptr};

use crate::locked;

/// The stack of a thread of pindown's, besides what its thread-locals take.
const STACK_BYTES: usize = 128 << 10;
/// glibc's `__pthread_get_minstack`, or null. Relaxed: `meet_loader` publishes it.
static LEAST_STACK: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// A thread that can be started in a forked child. Dropping it lets the thread run on.
///
/// One of `std`'s cannot: it takes a lock as it starts, which a thread of the parent may have held.
/// It also frees memory, for which glibc would reserve 64 MiB of addresses as the thread's heap.
pub(crate) struct Thread {
    id: libc::pthread_t,
    /// What the thread has taken its work from, which is freed once it has ended.
    parcel: ManuallyDrop<Box<dyn Send>>,
}

impl Thread {
    /// Starts a thread with a small stack, and with every signal blocked. `name` has at most 15 bytes.
    pub(crate) fn spawn<F: FnOnce() + Send + 'static>(
        name: &'static CStr,
        work: F,
    ) -> io::Result<Self> {
        meet_loader();
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first and destroyed last. If glibc has that
        // function, it has that type.
        unsafe {
            let attributes = attributes.as_mut_ptr();
            libc::pthread_attr_init(attributes);
            let least: Option<unsafe extern "C" fn(*const libc::pthread_attr_t) -> usize> =
                mem::transmute(LEAST_STACK.load(Relaxed));
            let least = least.map_or(libc::PTHREAD_STACK_MIN, |least| least(attributes));
            libc::pthread_attr_setstacksize(
                attributes,
                (least + STACK_BYTES).next_multiple_of(64 << 10),
            );
            let thread = with_signals_blocked(|| Self::start(name, attributes, work));
            libc::pthread_attr_destroy(attributes);
            thread
        }
    }

    /// Starts a thread that may run the program's code: it has the usual stack, and takes the
    /// signals that ask a process to end.
    pub(crate) fn spawn_ordinary(name: &'static CStr, work: fn()) -> io::Result<Self> {
        let work = move || {
            // SAFETY: zeros are an empty set, and the calls touch nothing else.
            unsafe {
                let mut signals = mem::zeroed();
                for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGQUIT] {
                    libc::sigaddset(&mut signals, signal);
                }
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, ptr::null_mut());
            }
            work();
        };
        // SAFETY: null stands for the default attributes.
        unsafe { Self::start(name, ptr::null(), work) }
    }

    /// # Safety
    /// `attributes` are null or initialised.
    unsafe fn start<F: FnOnce() + Send + 'static>(
        name: &'static CStr,
        attributes: *const libc::pthread_attr_t,
        work: F,
    ) -> io::Result<Self> {
        extern "C" fn run<F: FnOnce()>(parcel: *mut c_void) -> *mut c_void {
            // SAFETY: it is the box from below, which outlasts the thread. The name ends in a zero.
            let work = unsafe {
                let (name, work) = &mut *parcel.cast::<(&CStr, Option<F>)>();
                libc::pthread_setname_np(libc::pthread_self(), name.as_ptr());
                work.take()
            };
            let _ = work.map(|work| catch_unwind(AssertUnwindSafe(work)));
            ptr::null_mut()
        }
        let (given, mut id) = (Box::into_raw(Box::new((name, Some(work)))), MaybeUninit::uninit());
        // SAFETY: on success the id is set, and the box is not touched until the thread has ended.
        unsafe {
            let code = libc::pthread_create(id.as_mut_ptr(), attributes, run::<F>, given.cast());
            if code != 0 {
                drop(Box::from_raw(given));
                return Err(io::Error::from_raw_os_error(code));
            }
            Ok(Self { id: id.assume_init(), parcel: ManuallyDrop::new(Box::new(Parcel(given))) })
        }
    }

    pub(crate) fn join(self) {
        let (mut this, _uncancellable) = (ManuallyDrop::new(self), Uncancellable::new());
        // SAFETY: the thread has been neither joined nor detached, and will not be again.
        unsafe {
            if libc::pthread_join(this.id, ptr::null_mut()) == 0 {
                ManuallyDrop::drop(&mut this.parcel);
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // SAFETY: as in `join`.
        unsafe { libc::pthread_detach(self.id) };
    }
}

/// Does `job` for each number below `count`, on the calling thread and on up to `threads - 1` others.
///
/// No job starts after one has failed. If one panics, so does this call, once the others have ended.
pub fn in_parallel<E: Send>(
    threads: usize,
    count: usize,
    job: impl Fn(usize) -> Result<(), E> + Sync,
) -> Result<(), E> {
    // Relaxed: it only hands out numbers.
    let (next, failure) = (AtomicUsize::new(0), Mutex::new(None));
    let work = || {
        let mut numbers =
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&it| it < count);
        let outcome = catch_unwind(AssertUnwindSafe(|| numbers.try_for_each(&job)));
        if !matches!(outcome, Ok(Ok(()))) {
            next.store(count, Relaxed);
            locked(&failure).get_or_insert(outcome);
        }
    };
    // SAFETY: `work` does not unwind, and every thread that borrows it is joined below.
    let lent: &'static (dyn Fn() + Sync) = unsafe { mem::transmute(&work as &(dyn Fn() + Sync)) };
    // SAFETY: null stands for the default attributes.
    let start =
        || with_signals_blocked(|| unsafe { Thread::start(c"pindown-pin", ptr::null(), lent) });
    // Those that start do the work of any that cannot.
    let helpers: Vec<_> = (1..threads.min(count)).map_while(|_| start().ok()).collect();
    work();
    helpers.into_iter().for_each(Thread::join);
    locked(&failure).take().map_or(Ok(()), |outcome| outcome.unwrap_or_else(|it| resume_unwind(it)))
}

/// A box that another thread uses until it ends.
struct Parcel<T>(*mut T);

// SAFETY: it stands for a box.
unsafe impl<T: Send> Send for Parcel<T> {}

impl<T> Drop for Parcel<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its thread has ended.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// Work to do as a thread ends.
///
/// A thread-local's destructor would not do. Arranging for one aborts if there is no memory, and
/// comes too late if the thread is already running the destructors of its `pthread` keys.
#[derive(Debug)]
pub struct AtThreadExit {
    /// 0, or one more than the key.
    key: AtomicUsize,
    work: fn(),
}

impl AtThreadExit {
    /// One that runs `work` in each thread that has armed it.
    pub const fn new(work: fn()) -> Self {
        Self { key: AtomicUsize::new(0), work }
    }

    /// Has the calling thread do the work as it ends. Returns whether that could be arranged.
    pub fn arm(&'static self) -> bool {
        // SAFETY: the key is live, and its destructor expects this value.
        self.key().is_some_and(|key| unsafe {
            libc::pthread_setspecific(key, ptr::from_ref(self).cast()) == 0
        })
    }

    fn key(&self) -> Option<libc::pthread_key_t> {
        unsafe extern "C" fn run(this: *mut c_void) {
            let _uncancellable = Uncancellable::new();
            // SAFETY: it is the `static` that `arm` has stored.
            let _ = catch_unwind(unsafe { (*this.cast::<AtThreadExit>()).work });
        }
        // Acquire and AcqRel: the key is made before it is used.
        if self.key.load(Acquire) == 0 {
            meet_loader();
            let mut key = 0;
            // SAFETY: the call only fills `key`, and a key that has lost the race was never used.
            unsafe {
                (libc::pthread_key_create(&mut key, Some(run)) == 0).then_some(())?;
                if self.key.compare_exchange(0, key as usize + 1, AcqRel, Acquire).is_err() {
                    libc::pthread_key_delete(key);
                }
            }
        }
        Some((self.key.load(Acquire) - 1) as libc::pthread_key_t)
    }
}

/// Has `exit` run `work`, also in forked children. Without memory for that, it does not.
pub fn at_exit(work: extern "C" fn()) {
    meet_loader();
    // SAFETY: the function's code stays loaded.
    unsafe { libc::atexit(work) };
}

/// Keeps the object that holds this code mapped after `dlclose`, since hooks, threads and
/// destructors point into it, and looks up what starting a thread needs.
///
/// Only the first call takes the loader's lock. `Process::current` makes that, before any lock of pindown's exists.
pub(crate) fn meet_loader() {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    // Acquire and Release: for `LEAST_STACK`.
    if IS_DONE.load(Acquire) {
        return;
    }
    // SAFETY: `dladdr` fills `object`, and with `RTLD_NOLOAD` no code is run. For the program
    // itself `dlopen` may fail, but that cannot be unloaded anyway.
    unsafe {
        let least = libc::dlsym(libc::RTLD_DEFAULT, c"__pthread_get_minstack".as_ptr());
        LEAST_STACK.store(least, Relaxed);
        let mut object: libc::Dl_info = mem::zeroed();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(meet_loader as *const c_void, &mut object) != 0
            && libc::dlopen(object.dli_fname, flags).is_null()
            || least.is_null()
        {
            libc::dlerror();
        }
    }
    IS_DONE.store(true, Release);
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
}

/// A guard that makes `pthread_cancel` of the calling thread wait. Unwinding through Rust would
/// abort.
#[derive(Debug)]
pub struct Uncancellable(i32);

impl Uncancellable {
    /// Defers cancellation until the guard is dropped, on the same thread.
    #[inline]
    #[expect(clippy::new_without_default, reason = "it has an effect")]
    pub fn new() -> Self {
        const PTHREAD_CANCEL_DISABLE: i32 = 1;
        let mut before = 0;
        // SAFETY: it writes only `before`.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
        Self(before)
    }
}

impl Drop for Uncancellable {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

/// Runs `work` with no handler able to interrupt it. A thread that it starts stays that way.
pub(crate) fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid set, and the calls write only to the sets.
    let before = unsafe {
        let [mut all, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let result = work();
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    result
}
