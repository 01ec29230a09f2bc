//! What is found out by trying it.

use pindown::{Access, Backend, Context, Error, Monitor, Settings, SharedPool, ShmBackend, Switch};
use pindown_hal::{Loopback, Pages, host, lacks_atomics};

use super::{Finding, Status};

pub(super) fn all(settings: &Settings) -> Vec<Finding> {
    let mut findings = devices();
    let mut has_fast_backend = false;
    for backend in [Backend::Verbs, Backend::IoUring, Backend::Mlock] {
        let outcome = try_backend(backend, settings);
        let is_needed =
            settings.backend == backend || backend == Backend::Mlock && !has_fast_backend;
        has_fast_backend |= outcome.is_ok();
        findings.push(of_trial(
            format!("backend {backend}"),
            is_needed,
            outcome.as_ref().map(|_| "registers memory").map_err(Error::clone),
        ));
        findings.extend(outcome.iter().filter(|_| backend == Backend::Verbs).flat_map(abilities));
        if backend == Backend::Verbs && (outcome.is_ok() || settings.on_demand != Switch::Off) {
            findings.push(super::on_demand::trial(settings));
        }
    }
    findings.push(fork_safety(settings));
    findings.extend(super::monitors::all(settings));
    let is_caching = settings.monitor != Monitor::None
        && (settings.leave_pinned, settings.leave_pinned_pipeline) != (Switch::Off, Switch::Off);
    if !is_caching {
        let finding = Finding::ok("settings", "every use of a buffer registers it afresh");
        findings.push(finding.unless(
            false,
            Status::Problem,
            "see where monitor and leave_pinned are set, with pindown settings",
        ));
    }
    findings.extend(shared_memory(settings));
    findings
}

fn of_trial(topic: String, is_needed: bool, outcome: Result<&str, Error>) -> Finding {
    let status = if is_needed { Status::Problem } else { Status::Note };
    outcome.map_or_else(
        |error| Finding::failed(&topic, status, &error),
        |found| Finding::ok(&topic, found),
    )
}

#[cfg(feature = "verbs")]
fn devices() -> Vec<Finding> {
    let of_port = |port: Result<pindown_hal::Port, Error>| match port {
        Ok(port) => {
            let state = if port.is_active { "active" } else { "not active" };
            let found = format_args!("{state}, {} Gbit/s", f64::from(port.link.bandwidth) / 1000.0);
            let finding =
                Finding::ok(format_args!("device {}:{}", port.device, port.number), found);
            finding.unless(
                port.is_active,
                Status::Problem,
                "check the cable, the link and the subnet manager",
            )
        }
        Err(error) => Finding::failed("device", Status::Problem, &error),
    };
    match pindown_hal::Port::all() {
        Ok(ports) => ports.into_iter().map(of_port).collect(),
        Err(error) => vec![Finding::failed("devices", Status::Note, &error)],
    }
}

#[cfg(not(feature = "verbs"))]
fn devices() -> Vec<Finding> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    vec![match &names[..] {
        [] => Finding::ok("devices", "no RDMA device").unless(
            false,
            Status::Note,
            "if there is a card, load its driver and ib_uverbs",
        ),
        _ => Finding::ok(
            "devices",
            format_args!("{}, which this build cannot use", names.join(", ")),
        )
        .unless(false, Status::Problem, "rebuild with --features verbs"),
    }]
}

fn try_backend(backend: Backend, user: &Settings) -> Result<Context, Error> {
    let mut settings = Settings::default();
    (settings.backend, settings.monitor, settings.fork_support) =
        (backend, Monitor::None, user.fork_support);
    settings.device = user.device.clone().filter(|_| backend == Backend::Verbs);
    let (context, page) = (Context::open(&settings)?, Pages::new(1)?);
    drop(context.pin(page.start().as_ptr(), 1, Access::LOCAL_WRITE)?);
    Ok(context)
}

/// What a card that registers memory cannot do.
fn abilities(context: &Context) -> Vec<Finding> {
    let self_test = Loopback::new(context.device()).err();
    let self_test = self_test.map(|error| Finding::failed("self-test", Status::Note, &error));
    let atomics = lacks_atomics(context.device()).then(|| {
        let fix = "do them in software, since a symmetric heap's keys do not allow them";
        Finding::ok("atomics", "the device has none").unless(false, Status::Note, fix)
    });
    self_test.into_iter().chain(atomics).collect()
}

fn fork_safety(settings: &Settings) -> Finding {
    let is_forced = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"]
        .into_iter()
        .find(|name| std::env::var_os(name).is_some());
    match (is_forced, host::copies_pinned_pages_on_fork()) {
        (Some(name), copies) => Finding::ok(
            "fork",
            format_args!(
                "{name} hides registered pages from children, which may only exec or exit"
            ),
        )
        .unless(
            !copies,
            Status::Note,
            format_args!("unset {name}, which this kernel does not need"),
        ),
        (None, true) => Finding::ok("fork", "the kernel keeps pinned pages with the parent"),
        (None, false) if settings.fork_support == Switch::Off => {
            Finding::ok("fork", "each fork empties the cache").unless(
                false,
                Status::Problem,
                "set fork_support=auto, or run Linux 5.12 or later",
            )
        }
        (None, false) => Finding::ok("fork", "a child may only exec or exit").unless(
            false,
            Status::Note,
            "run Linux 5.12 or later",
        ),
    }
}

fn shared_memory(user: &Settings) -> Vec<Finding> {
    let mut settings = user.clone();
    (settings.job, settings.shared_size) =
        (Some(format!("doctor-{}", std::process::id())), Some(4 << 20));
    let (mut working, mut findings) = (Vec::new(), Vec::new());
    for backend in [ShmBackend::Mmap, ShmBackend::Posix, ShmBackend::Sysv] {
        settings.shm_backend = backend;
        match SharedPool::open("trial", &settings) {
            Ok(_) => working.push(backend.to_string()),
            Err(error) => findings.push(of_trial(
                format!("shm {backend}"),
                backend == user.shm_backend,
                Err(error),
            )),
        }
    }
    let found = if working.is_empty() {
        "no back end works".into()
    } else {
        format!("work on {}", working.join(", "))
    };
    findings.push(Finding::ok("shared pools", found).unless(
        !working.is_empty(),
        Status::Problem,
        "see above",
    ));
    findings
}
