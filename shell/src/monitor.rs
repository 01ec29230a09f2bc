//! Choosing the monitor.

use pindown_core::cache::{self, Notice, Unwatched};
use pindown_core::{Span, Switch};
use pindown_hal::SetupError;

use crate::settings::{Monitor, Settings, invalid};

#[derive(Debug)]
pub(crate) struct Monitors {
    kind: Monitor,
}

impl Monitors {
    pub(crate) fn start(settings: &Settings) -> Result<Self, SetupError> {
        if settings.leave_pinned == Switch::On && settings.monitor == Monitor::None {
            return Err(invalid("leave_pinned=on needs a monitor; choose one"));
        }
        Ok(Self { kind: settings.monitor })
    }

    pub(crate) fn kind(&self) -> Monitor {
        self.kind
    }
}

impl cache::Monitor for Monitors {
    fn watch(&self, _: Span) -> Result<Notice, Unwatched> {
        match self.kind {
            Monitor::Manual => Ok(Notice::Prompt),
            Monitor::None => Err(Unwatched::NoMonitor),
        }
    }
}
