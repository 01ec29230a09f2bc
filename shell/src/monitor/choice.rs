//! From the settings to the monitors that run.

use pindown_core::Switch;
use pindown_hal::{Error, ErrorKind, Hooks, Mappings, Userfaultfd};

use crate::settings::{Monitor, Settings, invalid};
use crate::statistics::Fallbacks;

#[derive(Default)]
pub(super) struct Choice {
    pub(super) hooks: Option<&'static Hooks>,
    pub(super) userfaultfd: Option<Userfaultfd>,
    /// Present if either of the two is.
    pub(super) mappings: Option<Mappings>,
}

/// The outcome of a three-valued switch for `what`.
pub(crate) fn obtain<T>(
    switch: Switch,
    what: &str,
    fallbacks: &Fallbacks,
    get: impl FnOnce() -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    match switch {
        Switch::Off => Ok(None),
        Switch::On => get().map(Some),
        Switch::Auto => Ok(get()
            .inspect_err(|error| fallbacks.report(format_args!("not using {what}: {error}")))
            .ok()),
    }
}

pub(super) fn choose(settings: &Settings, fallbacks: &Fallbacks) -> Result<Choice, Error> {
    let (userfaultfd, hooks) = match (settings.monitor, settings.use_mem_hooks) {
        (Monitor::None, Switch::On) => {
            return Err(invalid("use_mem_hooks=on contradicts monitor=none; drop one of the two"));
        }
        (Monitor::None, _) => (Switch::Off, Switch::Off),
        (Monitor::Auto, hooks) => (Switch::Auto, hooks),
        (Monitor::Userfaultfd, hooks) => (Switch::On, hooks),
        (Monitor::Manual, hooks) => (Switch::Off, hooks),
        (Monitor::Hooks, _) => (Switch::Off, Switch::On),
        (Monitor::Both, _) => (Switch::On, Switch::On),
    };

    let mut choice = Choice::default();
    let switches = [userfaultfd, hooks];
    let needs_mappings =
        [Switch::On, Switch::Auto].into_iter().find(|wish| switches.contains(wish));
    choice.mappings =
        obtain(needs_mappings.unwrap_or(Switch::Off), "a monitor", fallbacks, Mappings::open)?;
    if choice.mappings.is_some() {
        choice.userfaultfd = obtain(userfaultfd, "userfaultfd", fallbacks, Userfaultfd::open)?;
        // Last, since hooks cannot be taken back.
        choice.hooks = obtain(hooks, "hooks", fallbacks, Hooks::install)?;
    }
    let is_unwatched = choice.hooks.is_none() && choice.userfaultfd.is_none();
    let wishes = [
        ("leave_pinned", settings.leave_pinned),
        ("leave_pinned_pipeline", settings.leave_pinned_pipeline),
    ];
    if let Some((name, _)) = wishes.into_iter().find(|&(_, wish)| wish == Switch::On)
        && is_unwatched
        && settings.monitor != Monitor::Manual
    {
        let reasons = fallbacks.all().pop().unwrap_or_else(|| "monitor is none".into());
        let message = format_args!(
            "{name}=on needs a working monitor ({reasons}); try monitor=hooks, or {name}=auto"
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }

    obtain(settings.disable_sbrk, "disable_sbrk", fallbacks, || {
        let message = "disable_sbrk needs glibc's malloc; switch it off";
        pindown_hal::keep_freed_memory()
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    })?;
    Ok(choice)
}
