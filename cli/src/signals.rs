//! The signals of a long-running process.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Stop,
    Rotate,
    Reload,
}

pub struct Signals {
    requests: mpsc::Receiver<Request>,
    sender: mpsc::Sender<Request>,
}

impl Signals {
    /// From here on the first signal to stop is a request, and the second exits with 130.
    pub fn listen() -> io::Result<Self> {
        Self::with_hangup_as(Request::Stop)
    }

    /// Likewise, for a process that gives SIGHUP a meaning.
    pub fn with_hangup_as(hangup: Request) -> io::Result<Self> {
        // Past a file size limit, a write should fail like any other rather than kill.
        let mut signals =
            signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGXFSZ])?;
        let (sender, requests) = mpsc::channel();
        let from_signals = sender.clone();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            let mut is_stopping = false;
            for signal in signals.forever().filter(|signal| *signal != SIGXFSZ) {
                let request = match signal {
                    SIGUSR1 => Request::Rotate,
                    SIGHUP => hangup,
                    _ => Request::Stop,
                };
                if request == Request::Stop && std::mem::replace(&mut is_stopping, true) {
                    signal_hook::low_level::exit(130);
                }
                let _ = from_signals.send(request);
            }
        })?;
        Ok(Self { requests, sender })
    }

    /// For requests that come another way than by a signal.
    pub fn sender(&self) -> mpsc::Sender<Request> {
        self.sender.clone()
    }

    /// Waits up to `limit` for a request to stop.
    #[cfg(feature = "rows")]
    pub fn stop_within(&self, limit: Duration) -> bool {
        self.within(limit) == Some(Request::Stop)
    }

    /// Waits up to `limit` for a signal.
    pub fn within(&self, limit: Duration) -> Option<Request> {
        self.requests.recv_timeout(limit).ok()
    }
}
