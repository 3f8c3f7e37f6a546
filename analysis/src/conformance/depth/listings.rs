//! Which instruments a change of the manifest may have delisted. Such a book goes with no cancels.
//!
//! Refdata may tell of that late. So a breach that a new listing could explain is held until a later
//! summary shows that there was none.

use std::collections::BTreeSet;

use dz_wire::PortRole::{Mktdata, Snapshot};
use dz_wire::SECOND;
use dz_wire::message::ManifestSummary;
use serde::{Deserialize, Serialize};

use crate::conformance::context::RuleContext;
use crate::conformance::refdata::Refdata;
use crate::conformance::tally::{At, Doubt, Outcome};

/// With fewer intervals than this, the cadence is taken to be at least the recommended one.
const INTERVALS_MIN: u32 = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Listings {
    manifest_seq: u16,
    /// The books have been pruned to its set.
    is_pruned: bool,
    /// The send times of its first summary and of its latest.
    first_ns: u64,
    latest_ns: u64,
    /// The longest time between two summaries with none missed, and how many such there have been.
    cadence_ns: u64,
    intervals: u32,
}

/// Every instrument but these may have been delisted by `sent_ns`.
pub(super) struct Delisting {
    pub kept: BTreeSet<u32>,
    pub sent_ns: u64,
}

/// The latest send time of anything that a book is made from.
fn market_ns(context: &RuleContext<'_>) -> u64 {
    let sent = [Mktdata, Snapshot].map(|role| context.run(role).latest.map_or(0, |it| it.send_ns));
    sent[0].max(sent[1])
}

impl Listings {
    pub fn new(it: ManifestSummary<'_>, at: &At) -> Self {
        let (manifest_seq, first_ns) = (it.manifest_seq(), at.send_ns);
        Self {
            manifest_seq,
            is_pruned: false,
            first_ns,
            latest_ns: first_ns,
            cadence_ns: 0,
            intervals: 0,
        }
    }

    pub fn summary(
        &mut self,
        it: ManifestSummary<'_>,
        at: &At,
        refdata: &Refdata,
        unbroken_from_ns: u64,
    ) -> Option<Delisting> {
        let earlier_ns = std::mem::replace(&mut self.latest_ns, at.send_ns);
        if unbroken_from_ns <= earlier_ns && earlier_ns < at.send_ns {
            self.cadence_ns = self.cadence_ns.max(at.send_ns - earlier_ns);
            self.intervals = self.intervals.saturating_add(1);
        }
        let step = it.manifest_seq().wrapping_sub(self.manifest_seq);
        let missed_a_set = step > 1 || (step == 1 && !self.is_pruned);
        if step > 0 {
            (self.manifest_seq, self.is_pruned, self.first_ns) =
                (it.manifest_seq(), false, at.send_ns);
        }
        let sent_ns = self.first_ns;
        if missed_a_set {
            return Some(Delisting { kept: BTreeSet::new(), sent_ns });
        }
        self.prune(refdata)
    }

    /// Call when the set may have become complete.
    pub fn prune(&mut self, refdata: &Refdata) -> Option<Delisting> {
        let is_current = refdata.manifest.is_some_and(|it| it.seq == self.manifest_seq);
        let kept = (is_current && !self.is_pruned).then(|| refdata.set()).flatten()?;
        self.is_pruned = true;
        Some(Delisting { kept, sent_ns: self.first_ns })
    }

    /// Counts the held breaches that were sent before the latest summary.
    pub fn confirm(&self, context: &mut RuleContext<'_>) {
        let market_ns = market_ns(context);
        context.tallies.summary_ns = Some(self.latest_ns);
        context.tallies.release(|it| {
            (*it.sent_by_ns.get_or_insert(market_ns) <= self.latest_ns).then_some(it.outcome)
        });
    }

    /// The era or the input has ended. If a summary is overdue, it may have told of a new listing.
    pub fn finish(own: Option<Self>, context: &mut RuleContext<'_>) {
        let cadence_ns = match own {
            Some(it) if it.intervals >= INTERVALS_MIN => it.cadence_ns,
            _ => own.map_or(0, |it| it.cadence_ns).max(SECOND),
        };
        let (market_ns, summary_ns) = (market_ns(context), context.tallies.summary_ns);
        context.tallies.release(|it| {
            let since_ns =
                it.sent_by_ns.unwrap_or(market_ns).saturating_sub(summary_ns.unwrap_or(u64::MAX));
            Some(if since_ns / 2 > cadence_ns { Outcome::Suspected } else { it.outcome })
        });
    }
}

impl Delisting {
    pub fn excuse_held(&self, context: &mut RuleContext<'_>) {
        let excused = Outcome::Unverifiable(Doubt::Transition);
        context.tallies.release(|it| (!self.kept.contains(&it.instrument_id)).then_some(excused));
    }
}
