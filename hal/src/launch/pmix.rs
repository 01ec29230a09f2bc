//! The exchange that `mpirun` and `srun` offer, through libpmix.
#![allow(unsafe_code, reason = "calls libpmix")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{ptr, slice};

use pindown_core::symmetric::Exchange;

use crate::system::library::library;
use crate::system::streams::above_standard_streams;
use crate::{Error, Process, error, host};

// From pmix_common.h. The PMIx standard fixes these and the structs.
const RANK_WILDCARD: u32 = u32::MAX - 1;
const GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const NOT_FOUND: c_int = -46;
const OPERATION_SUCCEEDED: c_int = -157;

/// The default timeout where the launcher outlives a PE. It does not report the death, and a fence
/// never ends once some node has no PE left.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Bytes {
    start: *const u8,
    len: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    bytes: Bytes,
    _largest: [usize; 3],
    _aligned: u64,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(name: &str, flag: bool) -> Self {
        let mut key = [0; _];
        key.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
        Self { key, flags: 0, value: Value { kind: BOOL, data: Data { flag } } }
    }
}

type Done = extern "C" fn(c_int, *mut c_void);

library! {
    c"libpmix.so.2", "install the launcher's PMIx library (libpmix2), and put it on the library path";
    fn PMIx_Init(me: *mut Proc, info: *const Info, count: usize) -> c_int;
    fn PMIx_Finalize(info: *const Info, count: usize) -> c_int;
    fn PMIx_Put(scope: u8, key: *const c_char, value: *const Value) -> c_int;
    fn PMIx_Commit() -> c_int;
    fn PMIx_Fence_nb(who: *const Proc, who_count: usize, info: *const Info, count: usize, done: Done, user: *mut c_void) -> c_int;
    fn PMIx_Get(who: *const Proc, key: *const c_char, info: *const Info, count: usize, value: *mut *mut Value) -> c_int;
    fn PMIx_Error_string(status: c_int) -> *const c_char;
}

fn checked(call: &str, status: c_int) -> Result<(), Error> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the library returns a static string for any status.
    let cause = unsafe { CStr::from_ptr(PMIx_Error_string(status)) }.to_string_lossy();
    Err(error!(
        Unavailable,
        "{call} failed with {cause}", "see the output of the other PEs and of the launcher"
    ))
}

/// All that a fence uses until it is done, which may be after its caller has given up.
struct Fence {
    everyone: Proc,
    collect: Info,
    done: mpsc::Sender<c_int>,
}

/// An [`Exchange`] among all the processes of a job that `mpirun` or `srun --mpi=pmix` started.
///
/// The launcher keeps whatever is gathered until the job ends.
pub struct Pmix {
    me: Proc,
    size: usize,
    timeout: Duration,
    report: Box<dyn Fn(Duration) + Send + Sync + UnwindSafe + RefUnwindSafe>,
    /// The launcher lets the job go on without a PE that dies, and a fence then stops waiting for it.
    outlives_a_pe: bool,
    process: &'static Process,
}

impl Pmix {
    /// Connects to the launcher. Each later call waits up to `timeout` for the other PEs.
    ///
    /// In an MPI program, call `MPI_Init` first. Open MPI aborts if PMIx was started before it.
    pub fn open(timeout: Duration) -> Result<Self, Error> {
        crate::with_ample_stack(|| above_standard_streams(|| Self::connect(timeout)))
    }

    fn connect(timeout: Duration) -> Result<Self, Error> {
        if std::env::var_os("PMIX_NAMESPACE").is_none() {
            return Err(error!(
                Unavailable,
                "no PMIx launcher started this process", "use mpirun or srun --mpi=pmix"
            ));
        }
        load()?;
        let (mut me, process) = (Proc { namespace: [0; _], rank: 0 }, Process::current()?);
        // SAFETY: the library is loaded, and writes only `me`.
        checked("PMIx_Init", unsafe { PMIx_Init(&mut me, ptr::null(), 0) })?;
        let outlives_a_pe = std::env::var_os("OMPI_MCA_orte_enable_recovery").is_some();
        let timeout =
            if outlives_a_pe && timeout == host::AUTO_TIME { RECOVERY_TIMEOUT } else { timeout };
        let mut pmix =
            Self { me, size: 0, timeout, report: Box::new(drop), outlives_a_pe, process };
        // SAFETY: that is the field for this kind.
        let number = |data: Data| Some(unsafe { data.number } as usize);
        pmix.size = pmix.get(RANK_WILDCARD, c"pmix.job.size", UINT32, number)?;
        Ok(pmix)
    }

    /// Fetches PE `rank`'s value for `key`, which the launcher or a fence has brought to this node.
    ///
    /// `kind` is a number or a byte object, and `read` is shown only data of that kind.
    fn get<T>(
        &self,
        rank: u32,
        key: &CStr,
        kind: u16,
        read: impl FnOnce(Data) -> Option<T>,
    ) -> Result<T, Error> {
        // Otherwise it would wait for ever for what a dead PE never put.
        let immediate = Info::flag("pmix.immediate", true);
        let mut found = ptr::null_mut();
        // SAFETY: on success, the library hands over a value from `malloc`, and its bytes likewise.
        let result = unsafe {
            match PMIx_Get(&Proc { rank, ..self.me }, key.as_ptr(), &immediate, 1, &mut found) {
                NOT_FOUND if rank != RANK_WILDCARD => {
                    return Err(error!(
                        Unavailable,
                        "PE {rank} or another on its node has ended, or made another call",
                        "see their output, and make the same calls in every PE"
                    ));
                }
                status => checked("PMIx_Get", status)?,
            }
            let value = found.as_ref().filter(|value| value.kind == kind);
            let result = value.and_then(|value| read(value.data));
            value
                .filter(|_| kind == BYTE_OBJECT)
                .inspect(|value| libc::free(value.data.bytes.start.cast_mut().cast()));
            libc::free(found.cast());
            result
        };
        result.ok_or_else(|| {
            error!(Corrupt, "PE {rank} sent something else", "make the same calls in every PE")
        })
    }

    fn fence(&self, collects: bool) -> Result<(), Error> {
        extern "C" fn done(status: c_int, fence: *mut c_void) {
            // SAFETY: it is the box from below, and the library calls this once.
            let _ = unsafe { Box::from_raw(fence.cast::<Fence>()) }.done.send(status);
        }
        let (sender, receiver) = mpsc::channel();
        let fence = Box::into_raw(Box::new(Fence {
            everyone: Proc { rank: RANK_WILDCARD, ..self.me },
            collect: Info::flag("pmix.collect", collects),
            done: sender,
        }));
        // SAFETY: the box lives until `done`, which the library calls only if it returns 0.
        match unsafe {
            PMIx_Fence_nb(
                &raw const (*fence).everyone,
                1,
                &raw const (*fence).collect,
                1,
                done,
                fence.cast(),
            )
        } {
            0 => {}
            OPERATION_SUCCEEDED => done(0, fence.cast()),
            status => done(status, fence.cast()),
        }
        let (start, mut until) = (Instant::now(), host::FIRST_REPORT);
        loop {
            match receiver.recv_timeout(until.min(self.timeout).saturating_sub(start.elapsed())) {
                Ok(status) => return checked("PMIx_Fence", status),
                Err(_) if until < self.timeout => (self.report)(until),
                Err(_) => {
                    let remedy = "check that all run and make the same calls, or raise timeout";
                    return Err(error!(TimedOut, "some PE did not arrive in time", "{remedy}"));
                }
            }
            until = until.saturating_mul(2);
        }
    }

    /// Has a long wait call `report` now and then, with the time so far.
    #[doc(hidden)]
    pub fn report_waits(
        &mut self,
        report: impl Fn(Duration) + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
    ) {
        self.report = Box::new(report);
    }

    fn require_own(&self) -> Result<(), Error> {
        self.process.require_own("exchange", "a child is no PE")
    }
}

impl Exchange for Pmix {
    type Error = Error;

    fn rank(&self) -> usize {
        self.me.rank as usize
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<(), Error> {
        /// For the process, since keys outlast this value. Relaxed: it guards no memory.
        static ROUND: AtomicUsize = AtomicUsize::new(0);
        if mine.len().checked_mul(self.size) != Some(all.len()) {
            return Err(error!(
                InvalidInput,
                "all_gather needs room for exactly every PE's bytes", "check both lengths"
            ));
        }
        self.require_own()?;
        if mine.is_empty() {
            return Ok(());
        }
        let key =
            CString::new(format!("pindown.{}", ROUND.fetch_add(1, Relaxed))).unwrap_or_default();
        let value = Value {
            kind: BYTE_OBJECT,
            data: Data { bytes: Bytes { start: mine.as_ptr(), len: mine.len() } },
        };
        // SAFETY: the library copies the key and the value.
        unsafe {
            checked("PMIx_Put", PMIx_Put(GLOBAL, key.as_ptr(), &value))?;
            checked("PMIx_Commit", PMIx_Commit())?;
        }
        self.fence(true)?;
        (0..).zip(all.chunks_mut(mine.len())).try_for_each(|(rank, theirs)| {
            // SAFETY: that is the field for this kind, and it has the bytes that it says.
            self.get(rank, &key, BYTE_OBJECT, |data| unsafe {
                (data.bytes.len == theirs.len()).then(|| {
                    theirs.copy_from_slice(slice::from_raw_parts(data.bytes.start, data.bytes.len))
                })
            })
        })
    }

    fn barrier(&mut self) -> Result<(), Error> {
        if self.outlives_a_pe {
            return self.all_gather(&[0], &mut vec![0; self.size]);
        }
        self.require_own().and_then(|()| self.fence(false))
    }
}

impl std::fmt::Debug for Pmix {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pmix(PE {} of {})", self.me.rank, self.size)
    }
}

impl Drop for Pmix {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            // SAFETY: it pairs with this value's `PMIx_Init`, which the library counts.
            unsafe { PMIx_Finalize(ptr::null(), 0) };
        }
    }
}
