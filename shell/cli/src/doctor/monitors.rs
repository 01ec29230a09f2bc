//! Which monitors work here. One is called sound only after it has passed the cases of `verify`.

use pindown::{Backend, Context, Error, Monitor, Settings, Statistics, Switch};
use pindown_hal::Mappings;

use super::{Finding, Status};
use crate::verify;

pub(super) fn all(settings: &Settings) -> Vec<Finding> {
    let at_work = open(settings.clone());
    let selected = at_work.as_ref().map_or(settings.monitor, |statistics| statistics.monitor);
    let mut monitors = vec![
        (Monitor::Hooks, "a hit makes no system call"),
        (Monitor::Layered, "a hit makes no system call, also in a program that uses io_uring"),
        (Monitor::Userfaultfd, "a hit costs a system call"),
    ];
    monitors.extend((selected == Monitor::Both).then_some((selected, "a hit costs a system call")));
    let mut findings = vec![selection(settings, at_work)];
    let backend = backend(settings);
    for (monitor, cost) in monitors {
        let status = if monitor == selected { Status::Problem } else { Status::Note };
        findings.push(trial(settings, &backend, monitor, cost, status));
    }
    if Mappings::open().is_ok_and(|mappings| mappings.is_slow()) {
        let finding = Finding::ok("mappings", "some misses read the list of all mappings");
        let fix = "run Linux 6.11, or do without vm.overcommit_memory=2 and ulimit -d";
        findings.push(finding.unless(false, Status::Note, fix));
    }
    findings
}

/// Opens a context with a registrar that cannot fail, so that only the monitor is tried.
fn open(mut settings: Settings) -> Result<Statistics, Error> {
    (settings.backend, settings.device, settings.rails) = (Backend::Mlock, None, None);
    settings.on_demand = Switch::Off;
    Ok(Context::open(&settings)?.statistics()?)
}

fn under(monitor: Monitor) -> Result<Statistics, Error> {
    let mut settings = Settings::default();
    settings.monitor = monitor;
    open(settings)
}

pub(super) fn has_userfaultfd() -> bool {
    under(Monitor::Userfaultfd).is_ok_and(|it| it.monitor == Monitor::Userfaultfd)
}

/// What the settings get.
fn selection(settings: &Settings, at_work: Result<Statistics, Error>) -> Finding {
    let monitor = match at_work {
        Ok(statistics) => statistics.monitor,
        Err(error) => return Finding::failed("selected monitor", Status::Problem, &error),
    };
    let finding = Finding::ok("selected monitor", monitor);
    if monitor != Monitor::None || settings.monitor == Monitor::None {
        return finding;
    }
    finding.unless(false, Status::Problem, "see the monitors below, or use pools or monitor=manual")
}

/// The back end that the settings get, whether or not their monitor works.
fn backend(settings: &Settings) -> Result<&'static str, String> {
    let mut plain = settings.clone();
    (plain.monitor, plain.use_mem_hooks) = (Monitor::None, Switch::Off);
    (plain.leave_pinned, plain.leave_pinned_pipeline) = (Switch::Off, Switch::Off);
    crate::device::open(&mut plain)
        .map(|(it, _)| it.device().backend())
        .map_err(|error| error.to_string())
}

fn trial(
    settings: &Settings,
    backend: &Result<&str, String>,
    monitor: Monitor,
    cost: &str,
    status: Status,
) -> Finding {
    let topic = format!("monitor {monitor}");
    match under(monitor) {
        Err(error) => return Finding::failed(topic, status, &error),
        Ok(statistics) if statistics.monitor != monitor => {
            let mut fallbacks = statistics.fallback_errors.into_iter();
            let reason = fallbacks.find(|it| it.reason().contains("userfaultfd"));
            let unknown = || Error::new(pindown::ErrorKind::Unavailable, "it falls back");
            return Finding::failed(topic, status, &reason.unwrap_or_else(unknown));
        }
        Ok(_) => {}
    }
    match backend.clone().and_then(|backend| verify::stale_cases(settings, backend, monitor)) {
        Ok(cases) if cases.is_empty() => Finding::ok(topic, format_args!("works; {cost}")),
        Ok(cases) => {
            Finding::ok(topic, format_args!("leaves a stale key after: {}", cases.join(", ")))
                .unless(false, status, "use another monitor on this host")
        }
        Err(reason) => Finding::ok(
            topic,
            format_args!("opens, but could not be checked: {reason}"),
        )
        .unless(false, Status::Note, "mend that, and run pindown verify"),
    }
}
