//! From the settings to the monitors that run.

use pindown_core::Switch;
use pindown_hal::{Error, Hooks, Mappings, Userfaultfd, error, host};

use crate::diagnostics::Fallbacks;
use crate::settings::{Monitor, Settings};

pub(super) struct Choice {
    pub(super) hooks: Option<&'static Hooks>,
    /// Present if it was asked for by name.
    pub(super) userfaultfd: Option<Userfaultfd>,
    pub(super) mappings: Mappings,
    /// `Auto`, `Hooks`, `Layered` or `Both`.
    pub(super) wanted: Monitor,
}

/// `None` if there are to be neither hooks nor a userfaultfd.
pub(super) fn choose(settings: &Settings, fallbacks: &Fallbacks) -> Result<Option<Choice>, Error> {
    let (monitor, wish) = (settings.monitor, settings.hooks_wish());
    let (wanted, hooks) = match (monitor, wish) {
        (Monitor::None, Some(wish @ Switch::On)) | (Monitor::Layered, Some(wish @ Switch::Off)) => {
            return Err(error!(
                InvalidInput,
                "use_mem_hooks={wish} contradicts monitor={monitor}", "drop one of the two"
            ));
        }
        (Monitor::None, _) | (Monitor::Manual, None | Some(Switch::Off)) => return Ok(None),
        (Monitor::Auto | Monitor::Fastest, None) => (Monitor::Auto, Switch::Auto),
        (Monitor::Auto | Monitor::Fastest, Some(wish)) => (Monitor::Both, wish),
        (Monitor::Userfaultfd, _) => (Monitor::Both, wish.unwrap_or(Switch::Off)),
        (Monitor::Manual, Some(wish)) => (Monitor::Hooks, wish),
        (Monitor::Hooks | Monitor::Layered | Monitor::Both, _) => (monitor, Switch::On),
    };
    let needs_userfaultfd =
        matches!(monitor, Monitor::Layered | Monitor::Both | Monitor::Userfaultfd);
    let need = if needs_userfaultfd || hooks == Switch::On { Switch::On } else { Switch::Auto };
    let Some(mappings) = fallbacks.obtain(need, "a monitor", Mappings::open)? else {
        return Ok(None);
    };
    let userfaultfd = needs_userfaultfd.then(Userfaultfd::open).transpose()?;
    // Last, since hooks cannot be taken back.
    let hooks = fallbacks.obtain(hooks, "hooks", Hooks::install)?;
    Ok((hooks.is_some() || wanted != Monitor::Hooks).then_some(Choice {
        hooks,
        userfaultfd,
        mappings,
        wanted,
    }))
}

/// Refuses the settings that need a monitor, given that none works.
pub(super) fn do_without(settings: &Settings, fallbacks: &Fallbacks) -> Result<(), Error> {
    let wishes = [
        ("leave_pinned", settings.leave_pinned),
        ("leave_pinned_pipeline", settings.leave_pinned_pipeline),
    ];
    let Some((name, _)) = wishes.into_iter().find(|&(_, wish)| wish == Switch::On) else {
        return Ok(());
    };
    let reasons = fallbacks.messages().pop().unwrap_or_else(|| "monitor is none".into());
    Err(error!(Unavailable, "{name}=on needs a working monitor ({reasons})", "try {name}=auto"))
}

pub(super) fn disable_sbrk(settings: &Settings, fallbacks: &Fallbacks) -> Result<(), Error> {
    let refusal = || error!(Unavailable, "disable_sbrk needs glibc's malloc", "switch it off");
    let disable = || host::keep_freed_memory().then_some(()).ok_or_else(refusal);
    fallbacks.obtain(settings.disable_sbrk, "disable_sbrk", disable).map(drop)
}
