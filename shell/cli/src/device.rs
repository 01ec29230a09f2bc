//! Choosing a device, and copying through it.
#![allow(unsafe_code, reason = "has the device read and write memory")]

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use pindown::{Backend, Context, Device, Error, ErrorKind, Lease, Monitor, Settings};
use pindown_hal::{Endpoint, Loopback};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Options {
    /// What registers memory: auto, verbs, io_uring, mlock or libfabric.
    #[arg(long)]
    backend: Option<Backend>,
    /// The RDMA device, such as mlx5_0 or mlx5_0:1, or libfabric's provider, such as tcp; several with commas [default: the first that is active].
    #[arg(long)]
    device: Option<String>,
    /// What notices released memory: auto, hooks, layered, both, userfaultfd, manual or none.
    #[arg(long)]
    monitor: Option<Monitor>,
}

impl Options {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.backend = self.backend.unwrap_or(settings.backend);
        settings.monitor = self.monitor.unwrap_or(settings.monitor);
        settings.device = self.device.clone().or(settings.device.take());
    }
}

/// Opens a context whose device can copy to itself, and says why if that is not the first choice.
///
/// With no back end or device named, a card that the self-test cannot drive gives way to io_uring or
/// mlock. `settings` then name that one.
pub(crate) fn open(settings: &mut Settings) -> Result<(Context, Option<String>), Error> {
    let context = Context::open(settings)?;
    let is_named = settings.backend != Backend::Auto || settings.device.is_some();
    let refusal = Loopback::new(context.device()).err();
    let Some(refusal) = refusal.filter(|it| it.kind() == ErrorKind::Unavailable && !is_named)
    else {
        return Ok((context, None));
    };
    drop(context);
    let mut open = |backend| {
        settings.backend = backend;
        Context::open(settings)
    };
    let context = open(Backend::IoUring).or_else(|_| open(Backend::Mlock))?;
    Ok((context, Some(format!("not using verbs: {}", refusal.reason()))))
}

/// How data moves in `context`, for people.
pub(crate) fn describe(context: &Context) -> String {
    match context.device() {
        #[cfg(feature = "verbs")]
        Device::Verbs(_) => {
            let port = |device: &Device| match device {
                Device::Verbs(verbs) => verbs.port().map(|(name, port)| format!("{name}:{port}")),
                _ => None,
            };
            let ports: Vec<_> = context.devices().filter_map(port).collect();
            format!("verbs on {}, RDMA writes between two queue pairs", ports.join(" and "))
        }
        Device::Fabric(fabric) => {
            format!("libfabric on {}, RDMA writes between two endpoints", fabric.name())
        }
        Device::IoUring(_) => "io_uring, fixed writes and reads".into(),
        other => format!("{}, copies by the processor", other.backend()),
    }
}

/// Copies the buffer of `from` into that of `to`.
///
/// # Safety
/// Both are mapped and distinct, and nothing else uses them meanwhile.
pub(crate) unsafe fn copy(
    loopback: &mut Loopback<'_>,
    from: &Lease<'_>,
    to: &Lease<'_>,
) -> anyhow::Result<()> {
    let len = from.len().min(to.len());
    let from = Endpoint { address: from.address(), keys: from.keys() };
    let to = loopback.target(to.address(), to.keys(), to.region());
    // SAFETY: the caller's promise.
    unsafe { loopback.copy(from, to, len) }.with_context(|| format!("cannot copy {len} bytes"))
}

/// Retries for a while: io_uring's limit is shared by all of a user's processes, and older kernels
/// refund it a second late.
pub(crate) fn patiently<T, E: Into<Error>>(
    mut pin: impl FnMut() -> Result<T, E>,
) -> Result<T, Error> {
    let mut deadline = None;
    loop {
        match pin().map_err(Into::into) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && Instant::now()
                        < *deadline
                            .get_or_insert_with(|| Instant::now() + Duration::from_secs(3)) =>
            {
                thread::sleep(Duration::from_millis(2));
            }
            result => return result,
        }
    }
}
