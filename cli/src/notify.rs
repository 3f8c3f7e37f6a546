//! Tells systemd that we are ready, and alive. Started any other way, this does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

use crate::text::plain;

const PERIOD_MAX: Duration = Duration::from_secs(5);

pub struct Manager {
    /// How often to call [`Self::alive`].
    pub period: Duration,
}

impl Manager {
    /// Ready means started. A device, a disk or a server that is not there yet is waited for.
    pub fn ready() -> Self {
        tell(NotifyState::Ready);
        Self {
            period: sd_notify::watchdog_enabled().map_or(PERIOD_MAX, |it| PERIOD_MAX.min(it / 4)),
        }
    }

    pub fn alive(&self) {
        tell(NotifyState::Watchdog);
    }

    /// The line that `systemctl status` shows.
    pub fn report(&self, problems: &[String]) {
        let line = if problems.is_empty() { "recording".into() } else { problems.join("; ") };
        // systemd ignores a message of over 4 KiB.
        tell(NotifyState::Status(&plain(&line[..line.floor_char_boundary(1024)])));
    }

    pub fn stopping(self) {
        tell(NotifyState::Stopping);
    }
}

fn tell(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
