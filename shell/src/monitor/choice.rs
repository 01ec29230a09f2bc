//! From the settings to the monitors that run.

use pindown_core::Switch;
use pindown_hal::{Error, Hooks, Mappings, Userfaultfd, error};

use super::kernel::inexactness;
use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};

#[derive(Default)]
pub(super) struct Choice {
    pub(super) hooks: Option<&'static Hooks>,
    pub(super) userfaultfd: Option<Userfaultfd>,
    /// Present if either of the two is.
    pub(super) mappings: Option<Mappings>,
    /// Whether, with both, memory of known origin is spared the check.
    pub(super) is_layered: bool,
}

pub(super) fn choose(
    settings: &Settings,
    is_needed: bool,
    fallbacks: &Fallbacks,
) -> Result<Choice, Error> {
    let (monitor, wish) = (settings.monitor, settings.hooks_wish());
    let (userfaultfd, hooks) = match (monitor, wish) {
        (Monitor::None, Some(wish @ Switch::On)) | (Monitor::Layered, Some(wish @ Switch::Off)) => {
            return Err(error!(
                InvalidInput,
                "use_mem_hooks={wish} contradicts monitor={monitor}", "drop one of the two"
            ));
        }
        (Monitor::Auto | Monitor::Fastest, None) if !is_needed => (Switch::Off, Switch::Off),
        (Monitor::None, _) => (Switch::Off, Switch::Off),
        (Monitor::Auto | Monitor::Fastest, _) => (Switch::Auto, wish.unwrap_or(Switch::Auto)),
        (Monitor::Userfaultfd, _) => (Switch::On, wish.unwrap_or(Switch::Off)),
        (Monitor::Manual, _) => (Switch::Off, wish.unwrap_or(Switch::Off)),
        (Monitor::Hooks, _) => (Switch::Off, Switch::On),
        (Monitor::Both | Monitor::Layered, _) => (Switch::On, Switch::On),
    };
    let is_default = (monitor, wish) == (Monitor::Auto, None);
    let is_layered = is_default || matches!(monitor, Monitor::Layered | Monitor::Fastest);

    let mut choice = Choice { is_layered, ..Choice::default() };
    let switches = [userfaultfd, hooks];
    let needs_mappings =
        [Switch::On, Switch::Auto].into_iter().find(|wish| switches.contains(wish));
    choice.mappings =
        fallbacks.obtain(needs_mappings.unwrap_or(Switch::Off), "a monitor", Mappings::open)?;
    if choice.mappings.is_some() {
        choice.userfaultfd = fallbacks.obtain(userfaultfd, "userfaultfd", Userfaultfd::open)?;
        // Last, since hooks cannot be taken back. Alone they miss more, so they have to be asked for.
        if !is_default || choice.userfaultfd.is_some() {
            choice.hooks = fallbacks.obtain(hooks, "hooks", Hooks::install)?;
        }
    }
    if let Some(reason) = choice.userfaultfd.as_ref().and_then(inexactness) {
        if choice.hooks.is_some() {
            fallbacks
                .report(error!(Unavailable, "not caching memory that libc did not map: {reason}"));
        } else {
            fallbacks.report(error!(
                Unavailable,
                "not using userfaultfd without hooks: {reason}",
                "set monitor=fastest, or run Linux 5.19"
            ));
            choice.userfaultfd = None;
        }
    }
    if choice.hooks.is_some_and(|hooks| !hooks.sees_malloc()) {
        fallbacks.report(error!(
            Unavailable,
            "not trusting the hooks with malloc's memory: that allocator goes round libc"
        ));
    }

    let is_unwatched =
        choice.hooks.is_none() && choice.userfaultfd.is_none() && settings.watchers.0.is_empty();
    let wishes = [
        ("leave_pinned", settings.leave_pinned),
        ("leave_pinned_pipeline", settings.leave_pinned_pipeline),
    ];
    if let Some((name, _)) = wishes.into_iter().find(|&(_, wish)| wish == Switch::On)
        && is_unwatched
        && is_needed
        && settings.monitor != Monitor::Manual
    {
        let reasons = fallbacks.messages().pop().unwrap_or_else(|| "monitor is none".into());
        return Err(error!(
            Unavailable,
            "{name}=on needs a working monitor ({reasons})", "try monitor=fastest, or {name}=auto"
        ));
    }

    fallbacks.obtain(settings.disable_sbrk, "disable_sbrk", || {
        pindown_hal::keep_freed_memory().then_some(()).ok_or_else(|| {
            error!(Unavailable, "disable_sbrk needs glibc's malloc", "switch it off")
        })
    })?;
    Ok(choice)
}
