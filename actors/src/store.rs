//! Where one feed's datagrams go, as the recorder and its endpoints deal with either mode.

use std::sync::Arc;
use std::time::Duration;

use crate::archive::{FeedRun, FeedStore};
use crate::recorder::SHUTDOWN_LIMIT;
use crate::{Settings, lock};

pub(crate) enum Store {
    Archive {
        files: Arc<FeedStore>,
        run: Arc<FeedRun>,
    },
    #[cfg(feature = "rows")]
    Inline(Arc<crate::inline::InlineFeed>),
}

impl Store {
    pub fn rotate(&self) {
        match self {
            Self::Archive { run, .. } => run.rotate(),
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.rotate(),
        }
    }

    pub fn is_writable(&self) -> bool {
        match self {
            Self::Archive { run, .. } => run.is_writable(),
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.is_writable(),
        }
    }

    /// When, in Unix nanoseconds, and what.
    pub fn last_fault(&self) -> Option<(u64, String)> {
        match self {
            Self::Archive { files, .. } => lock(&files.report).last_fault.clone(),
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.last_fault(),
        }
    }

    /// The feed goes on under new settings.
    pub fn reloaded(&self, settings: &Settings) {
        match self {
            Self::Archive { run, .. } => run.set_config_hash(&settings.identity.config_hash),
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.share_spool_among(settings.feeds.len()),
        }
    }

    /// Nothing more will come.
    pub fn capture_ended(&self) {
        match self {
            Self::Archive { run, .. } => run.end(),
            #[cfg(feature = "rows")]
            Self::Inline(_) => {}
        }
    }

    /// Called as each stage after capture is stopped. Returns how long a shutdown may take.
    #[cfg_attr(not(feature = "rows"), expect(unused_variables, reason = "only inline mode asks"))]
    pub fn winding_down(&self, stage: usize) -> Duration {
        match self {
            Self::Archive { .. } => SHUTDOWN_LIMIT,
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.winding_down(stage),
        }
    }

    /// Segments are still on their way, with actors that other feeds share.
    pub fn is_publishing(&self) -> bool {
        match self {
            Self::Archive { files, .. } => !files.is_all_published(),
            #[cfg(feature = "rows")]
            Self::Inline(_) => false,
        }
    }

    /// Its actors have ended. `watched_until_ns` is set if they did so in good order.
    pub fn stopped(&self, watched_until_ns: Option<u64>) {
        match self {
            Self::Archive { files, run } => {
                watched_until_ns.iter().for_each(|it| run.watched_until(files, *it))
            }
            #[cfg(feature = "rows")]
            Self::Inline(feed) => feed.recount(),
        }
    }
}
