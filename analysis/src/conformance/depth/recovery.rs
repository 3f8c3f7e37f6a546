//! What must follow a market-by-order instrument's reset: its snapshot, and then its deltas.

use dz_wire::PortRole::{Mktdata, Snapshot};
use serde::{Deserialize, Serialize};

use super::group::Group;
use crate::conformance::context::RuleContext;
use crate::conformance::rules::Rule;
use crate::conformance::tally::{At, Doubt, Outcome, breach};

/// Each step returns whether nothing is left to judge.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Recovery {
    instrument_id: u32,
    anchor: u64,
    reset: At,
    /// The first delta since: its counter, its datagram, and whether one before it may be lost.
    resumed: Option<(u32, At, Option<Doubt>)>,
    /// The counter of the recovery snapshot.
    counter: Option<u32>,
    /// A snapshot sent since with an earlier anchor, which may just have been in flight.
    stale: Option<(u64, At)>,
}

impl Recovery {
    pub fn new(instrument_id: u32, anchor: u64, reset: &At) -> Self {
        Self { instrument_id, anchor, reset: *reset, resumed: None, counter: None, stale: None }
    }

    pub fn awaits_snapshot(&self) -> bool {
        self.counter.is_none()
    }

    pub fn resume(&mut self, counter: u32, at: &At, context: &mut RuleContext<'_>) -> bool {
        self.resumed = Some((counter, *at, context.run(Mktdata).doubt_since(self.reset.seq)));
        self.judge_counter(context)
    }

    fn judge_counter(&self, context: &mut RuleContext<'_>) -> bool {
        let Some(((counter, at, lost), last)) = self.resumed.zip(self.counter) else {
            return false;
        };
        let next = last.wrapping_add(1);
        let what = || breach(self.instrument_id, next, counter);
        context.tallies.check_unless(Rule::RecoveryCounter, &at, counter == next, lost, what);
        true
    }

    /// Set unless the snapshot port is seen whole from the reset until after `send_ns`.
    fn doubt_until(&self, send_ns: u64, context: &RuleContext<'_>) -> Option<Doubt> {
        (!context.run(Snapshot).covers(self.reset.send_ns, send_ns)).then_some(Doubt::Loss)
    }

    pub fn snapshot(&mut self, group: &Group, context: &mut RuleContext<'_>) -> bool {
        if !self.awaits_snapshot() {
            return false;
        } else if group.anchor < self.anchor.min(self.reset.seq) {
            let is_after = group.begin.send_ns > self.reset.send_ns;
            self.stale = is_after.then_some((group.anchor, group.begin)).or(self.stale);
            return false;
        }
        let is_its_own = group.anchor == self.anchor;
        let lost = self.doubt_until(self.reset.send_ns, context);
        let is_early = self.resumed.is_some_and(|(_, at, _)| at.send_ns < group.begin.send_ns);
        self.judge_order(!is_early, lost, context);
        // A later reset, with the anchor that this has, may have been lost.
        let doubt = lost
            .or(context.run(Mktdata).doubt_since(self.reset.seq))
            .or(is_early.then_some(Doubt::Superseded));
        let what = || breach(self.instrument_id, self.anchor, group.anchor);
        if !context.tallies.check_unless(
            Rule::RecoveryAnchor,
            &group.begin,
            is_its_own,
            doubt,
            what,
        ) {
            context.tallies.doubt(
                Rule::RecoveryCounter,
                &self.reset,
                doubt.unwrap_or(Doubt::Superseded),
            );
            return true;
        }
        self.counter = Some(group.counter);
        self.judge_counter(context)
    }

    fn judge_order(&self, holds: bool, doubt: Option<Doubt>, context: &mut RuleContext<'_>) {
        let at = self.resumed.filter(|_| !holds).map_or(self.reset, |(_, at, _)| at);
        context.tallies.check_unless(Rule::RecoveryFollows, &at, holds, doubt, || {
            breach(
                self.instrument_id,
                format_args!("a snapshot anchored at {}", self.anchor),
                "a delta",
            )
        });
    }

    /// Whether the snapshot port has gone past the first delta with no snapshot. None may be in hand.
    pub fn is_missed(&self, context: &mut RuleContext<'_>) -> bool {
        let Some((_, resumed, _)) = self.resumed.filter(|_| self.awaits_snapshot()) else {
            return false;
        };
        if context.run(Snapshot).latest.is_none_or(|it| it.send_ns <= resumed.send_ns) {
            return false;
        }
        let lost = self.doubt_until(resumed.send_ns, context);
        let superseded = lost.unwrap_or(Doubt::Superseded);
        match self.stale {
            Some((anchor, at)) => {
                let what = || breach(self.instrument_id, self.anchor, anchor);
                context.tallies.check_unless(Rule::RecoveryAnchor, &at, false, lost, what);
                self.judge_order(false, Some(superseded), context);
            }
            None => {
                self.judge_order(false, lost, context);
                context.tallies.doubt(Rule::RecoveryAnchor, &self.reset, superseded);
            }
        }
        context.tallies.doubt(Rule::RecoveryCounter, &self.reset, superseded);
        true
    }

    pub fn give_up(&self, why: Doubt, context: &mut RuleContext<'_>) {
        let has_port = context.run(Snapshot).latest.is_some();
        let outcome = if has_port { Outcome::Unverifiable(why) } else { Outcome::Na };
        let open = [Rule::RecoveryCounter, Rule::RecoveryFollows, Rule::RecoveryAnchor];
        for rule in &open[..if self.awaits_snapshot() { 3 } else { 1 }] {
            context.tallies.record(*rule, &self.reset, outcome, Default::default);
        }
    }
}
