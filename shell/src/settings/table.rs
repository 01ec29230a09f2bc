//! Every setting: its name, type, default, help and aliases.

use std::path::PathBuf;
use std::time::Duration;

use pindown_core::cache::{DeviceMemory, Monitor as Watcher};
use pindown_core::shared::SizePolicy;
use pindown_core::{PageSize, Switch};
use pindown_hal::host::AUTO_TIME;

use super::kinds::{
    ADDRESS, COUNT, FLAG, INTEGER, Kind, PAGE_SIZE, PAGES, PATH, PATH_OR_OFF, SIZE, SWITCH,
    SWITCH_OR_UNNAMED, TEXT, TIME, TRANSPORTS, UNNAMED, optional,
};
use super::{Backend, History, LogLevel, Monitor, ShmBackend, Supplied, SymmetricBackend};

use crate::diagnostics::STANDARD_ERROR;

pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    /// Earlier ones win over later ones.
    pub(super) aliases: &'static [&'static str],
    /// Aliases that bring a warning.
    pub(super) deprecated: &'static [&'static str],
    pub(super) accepts: fn() -> String,
    pub(super) set: fn(&mut Settings, &str) -> Option<()>,
    pub(super) show: fn(&Settings) -> String,
}

macro_rules! settings {
    ($(
        $(#[doc = $help:literal])*
        $name:ident: $type:ty = $default:expr, $kind:expr $(, named $is_named:ident)?
        $(, aliases [$($alias:literal),*])? $(, deprecated [$($old:literal),*])?;
    )*) => {
        /// The choices of one context, shared pool or symmetric heap.
        ///
        /// [`load`](Self::load) reads the user's file and variables, and `default` reads nothing.
        /// Change fields afterwards.
        ///
        /// ```
        /// let mut settings = pindown::Settings::load()?;
        /// settings.apply("max_bytes=1.5 GiB, mpi_leave_pinned=0")?;
        /// settings.widen_rights = true;
        /// assert_eq!((settings.max_bytes, settings.leave_pinned), (Some(3 << 29), pindown::Switch::Off));
        /// # Ok::<(), pindown::Error>(())
        /// ```
        #[derive(Clone, Debug)]
        pub struct Settings {
            $($(#[doc = $help])* pub $name: $type,)*
            pub(super) history: History,
            pub(crate) watchers: Supplied<dyn Watcher + Send>,
            pub(crate) device_memory: Supplied<dyn DeviceMemory + Send>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* history: History::default(), watchers: Supplied::default(), device_memory: Supplied::default() }
            }
        }

        pub(super) const ROWS: &[Row] = &[$({
            const KIND: Kind<$type> = $kind;
            Row {
                name: stringify!($name),
                help: concat!($($help),*),
                aliases: &[$($($alias),*)?],
                deprecated: &[$($($old),*)?],
                accepts: KIND.accepts,
                set: |settings, text| {
                    $(settings.history.$is_named = !text.eq_ignore_ascii_case(UNNAMED);)?
                    (KIND.parse)(text).map(|value| settings.$name = value)
                },
                show: |settings| {
                    $(if !settings.history.$is_named && settings.$name == Switch::Auto {
                        return UNNAMED.into();
                    })?
                    (KIND.show)(&settings.$name)
                },
            }
        }),*];
    };
}

settings! {
    /// What registers memory.
    backend: Backend = Backend::Auto, Backend::KIND;
    /// The RDMA device, such as `mlx5_0` or `mlx5_0:1`, or several with commas for as many rails.
    /// Naming one means the verbs back end. For libfabric it is a provider, such as `tcp` or `verbs:mlx5_0`. `auto` is the first with an active port.
    device: Option<String> = None, optional!(TEXT);
    /// How many rails to open, up to 32: active RDMA devices, or else rings. `auto` is one, or as
    /// many as `device` names.
    rails: Option<usize> = None, optional!(COUNT);
    /// Whether to switch on libibverbs' fork protection where the kernel needs it.
    fork_support: Switch = Switch::Auto, SWITCH,
        aliases ["opal_verbs_want_fork_support"], deprecated ["btl_openib_want_fork_support"];
    /// Whether the card pages memory in on demand, where it can for the rights asked. Such regions
    /// pin nothing, and are cached even without a monitor.
    on_demand: Switch = Switch::Off, SWITCH;
    /// The program's kinds of queue pair, and `srq` if it has shared receive queues. Only what all of them can do
    /// is paged on demand.
    transports: String = "rc".into(), TRANSPORTS;
    /// What tells the cache that pages were released.
    monitor: Monitor = Monitor::Auto, Monitor::KIND;
    /// Whether to add libc hooks to the monitor. `off` patches nothing, unless the monitor is `hooks`
    /// or `both`. `default` leaves it to the monitor, as does `Switch::Auto` in the field.
    use_mem_hooks: Switch = Switch::Auto, SWITCH_OR_UNNAMED, named names_hooks,
        aliases ["mpool_base_use_mem_hooks"], deprecated ["mpool_use_mem_hooks"];
    /// Whether to stop glibc's `malloc` from returning memory, for the whole process and for good.
    /// It raises the hit rate, and replaces no monitor.
    disable_sbrk: Switch = Switch::Off, SWITCH,
        aliases ["mpool_base_disable_sbrk"], deprecated ["mpool_disable_sbrk"];
    /// Vouches that nothing takes pages from shared and file-backed mappings except by unmapping
    /// them here: no hole is punched and no file is truncated, in any process. They are then
    /// cached on any file system, and without inotify.
    cache_shared_mappings: bool = false, FLAG;
    /// Whether regions stay cached after their last lease. `auto` is on if a monitor works.
    leave_pinned: Switch = Switch::Auto, SWITCH, aliases ["mpi_leave_pinned"];
    /// Whether a key may carry remote rights that were not asked for, or reach all of a GPU's allocation. It raises the hit rate.
    widen_rights: bool = false, FLAG;
    /// Regions at one time on each rail. `auto` is what the device and `max_bytes` hold, up to
    /// 1,048,576, and fewer under `ulimit -v`.
    max_regions: Option<usize> = None, optional!(COUNT);
    /// Bytes pinned at one time, on all rails together. With `auto`, idle regions keep within this
    /// process's share of the node's memory, and the memlock limit bounds the rest.
    max_bytes: Option<usize> = None, optional!(PAGES);
    /// Whether a thread of pindown's deregisters freed memory. Otherwise the next pin does.
    collector: bool = true, FLAG;
    /// Requests are rounded outward to this. `auto` is the system's page size. With a larger one,
    /// all of the rounded range has to be mapped, and `userfaultfd` alone caches nothing.
    page_size: Option<PageSize> = None, optional!(PAGE_SIZE);

    /// How much pindown's own log says. A logger of the program's gets the warnings in any case.
    log: LogLevel = LogLevel::Off, LogLevel::KIND;
    /// The file that the log is added to, or `stderr`. In it, `%p` is the process id, `%r` the rank
    /// and `%h` the host.
    log_file: PathBuf = STANDARD_ERROR.into(), PATH;
    /// The file for a report in JSON, with the same codes, or `stderr` for one in text. It is written
    /// when a context is closed or the process exits.
    report: Option<PathBuf> = None, PATH_OR_OFF;
    /// Whether `pindown top` can see the process. That takes a thread.
    publish: bool = false, FLAG;
    /// Whether to find out what each miss costs and why it happens, which slows misses a little. `log`,
    /// `report` and `publish` each switch it on too.
    profile: bool = false, FLAG;

    /// How many rails one message may use, up to 4.
    max_rdma_per_request: usize = 4, COUNT;
    /// A larger message that is not registered goes as fragments.
    min_pipeline_size: usize = 256 << 10, SIZE;
    /// The size of a fragment. It is rounded down to pages, and to what the rails and limits allow.
    fragment_size: usize = 1 << 20, SIZE;
    /// How many fragments of a message are registered at a time, up to 16.
    pipeline_depth: usize = 4, COUNT;
    /// Whether fragments stay cached, in place of whole messages. It needs a working monitor, and
    /// gives way only to `leave_pinned=on`.
    leave_pinned_pipeline: Switch = Switch::Off, SWITCH,
        aliases ["mpi_leave_pinned_pipeline", "pml_ob1_leave_pinned_pipeline"];

    /// How pools place blocks: `bucket`, `tlsf` (or `basic`, `ptmalloc`) or `buddy`. A symmetric
    /// heap takes `bucket` to mean `tlsf`.
    allocator: String = "bucket".into(), TEXT, aliases ["mpool_sm_allocator"];
    /// The most that one registered pool holds. `auto` is as much as may be pinned.
    pool_max_bytes: Option<usize> = None, optional!(PAGES);
    /// Whether freeing a leased block of a registered pool is an error. It slows every pin.
    check_leases: bool = false, FLAG;
    /// How many blocks that are still allocated at close to list on standard error. Below 0, all.
    show_leaks: i64 = 0, INTEGER, aliases ["mpi_show_mpi_alloc_mem_leaks"];

    /// What shared pools are made of.
    shm_backend: ShmBackend = ShmBackend::Auto, ShmBackend::KIND;
    /// Where job directories are made. `auto` is `/dev/shm`.
    shm_directory: Option<PathBuf> = None, optional!(PATH);
    /// Processes with the same job find each other's shared pools. `auto` is the launcher's id.
    job: Option<String> = None, optional!(TEXT);
    /// Whether shared pools and symmetric heaps have huge pages.
    use_hugepages: Switch = Switch::Auto, SWITCH, aliases ["sshmem_sysv_use_hp"];
    /// The size of a new shared pool. `auto` is `per_peer_size` for each of `local_processes`,
    /// held between `min_size` and `max_size`.
    shared_size: Option<usize> = None, optional!(SIZE);
    /// The job's processes on this node. `auto` is what the launcher says, or else 1.
    local_processes: Option<usize> = None, optional!(COUNT);
    /// Bytes of a shared pool for each local process.
    per_peer_size: usize = SizePolicy::DEFAULT.per_peer_size as usize, SIZE, aliases ["mpool_sm_per_peer_size"];
    /// The least size of a shared pool.
    min_size: usize = SizePolicy::DEFAULT.min_size as usize, SIZE, aliases ["mpool_sm_min_size"];
    /// The largest size of a shared pool.
    max_size: usize = SizePolicy::DEFAULT.max_size as usize, SIZE, aliases ["mpool_sm_max_size"];
    /// Whether a new shared pool that runs out of room frees the blocks of the processes that have gone. The program
    /// then has to transfer each block that it hands on.
    free_abandoned: bool = false, FLAG;
    /// How long to wait for another process. `auto` is 30 s for a shared segment's lock, and for a PE as long as it lives.
    timeout: Duration = AUTO_TIME, TIME;

    /// What a symmetric heap is made of.
    symmetric_backend: SymmetricBackend = SymmetricBackend::Auto, SymmetricBackend::KIND;
    /// The size of each PE's heap. `SHMEM_SYMMETRIC_SIZE` sets it too, or else `SHMEM_SYMMETRIC_HEAP_SIZE` or
    /// `SMA_SYMMETRIC_SIZE`.
    symmetric_size: usize = 256 << 20, SIZE;
    /// Whether the program's global and static variables are registered with a symmetric heap, so that peers can reach them.
    symmetric_data: Switch = Switch::Auto, SWITCH;
    /// Where this PE's heap starts. With `auto`, the PEs agree on one address.
    start_address: Option<usize> = None, optional!(ADDRESS), aliases ["sshmem_base_start_address"];
    /// The RDMA device of the symmetric heap's verbs back end. `auto` is the first that is active.
    hca_name: Option<String> = None, optional!(TEXT), aliases ["sshmem_verbs_hca_name"];
    /// Whether PEs on the same node can map the pages of the verbs back end.
    shared_mr: Switch = Switch::Auto, SWITCH, aliases ["sshmem_verbs_shared_mr"];
    /// Whether each page of a heap that is not registered goes to the NUMA node that first touches it.
    /// `auto` is on where that cannot end in `SIGBUS`. `on` holds for shared pools too, and allows more than the host's memory.
    first_touch: Switch = Switch::Auto, SWITCH;
    /// Whether to map the heaps of the PEs on the same node. `auto` maps a SysV heap when it is first used.
    attach_peers: Switch = Switch::Auto, SWITCH;
    /// Whether each collective call checks that every PE made the same one.
    check_collectives: bool = false, FLAG;
}
