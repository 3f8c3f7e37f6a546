//! The line that says what became of a feed's datagrams.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use crate::board::{FeedBoard, Store};
use crate::lock;

/// One feed's totals for a run.
#[derive(Clone, Debug)]
pub struct FeedSummary {
    pub spec: String,
    pub capture_drops: u64,
    pub write_drops: u64,
    pub drained: u64,
    /// What became of the datagrams that were kept.
    pub outcome: String,
    /// Taken from the ring, and in no published object: left in staging, or lost and declared.
    pub unpublished: u64,
    pub last_fault: Option<String>,
}

impl FeedSummary {
    pub(super) fn of(feed: &FeedBoard) -> Self {
        let taps = feed.taps();
        let counters = || taps.iter().map(|tap| &tap.health.counters);
        let write_drops = counters().map(|it| it.writer_drops).sum();
        let (outcome, unpublished) = match &feed.store {
            Store::Archive { files, run } => {
                let (report, kept) = (lock(&files.report), run.published.load(Relaxed));
                let (objects, evicted) = (report.published, report.evicted);
                let packets: u64 = taps.iter().map(|tap| tap.packets).sum();
                (
                    format!(
                        "{kept} datagrams archived, {objects} published segments, {evicted} evicted"
                    ),
                    packets.saturating_sub(write_drops + kept),
                )
            }
            #[cfg(feature = "rows")]
            Store::Inline(inline) => {
                let kept =
                    counters().map(|it| it.datagrams()).sum::<u64>().saturating_sub(write_drops);
                (format!("{kept} datagrams derived, {}", inline.summary()), 0)
            }
        };
        Self {
            spec: feed.settings.spec.clone(),
            capture_drops: counters().map(|it| it.ring_drops + it.socket_drops()).sum(),
            write_drops,
            drained: taps.iter().map(|tap| tap.drained).sum(),
            outcome,
            unpublished,
            last_fault: feed.store.last_fault().map(|(_, what)| what),
        }
    }
}

impl fmt::Display for FeedSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spec, outcome, capture_drops, write_drops, drained, unpublished, .. } = self;
        // What a full queue costs is among the write drops; the field is kept for log parsers.
        write!(
            f,
            "feed {spec}: {outcome}, {capture_drops} capture drops, 0 queue drops, {write_drops} write drops, {drained} drained at shutdown"
        )?;
        if *unpublished > 0 {
            write!(f, "; {unpublished} more were captured and not published")?;
        }
        self.last_fault.iter().try_for_each(|fault| write!(f, "; last archive fault: {fault}"))
    }
}
