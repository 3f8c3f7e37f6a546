//! Whether the snapshots go round every listed instrument.

use std::collections::{BTreeMap, VecDeque};

use dz_wire::PortRole::{Refdata as REFDATA, Snapshot};
use serde::{Deserialize, Serialize};

use crate::conformance::context::RuleContext;
use crate::conformance::refdata::Refdata;
use crate::conformance::rules::Rule;
use crate::conformance::tally::{At, Doubt, breach};

/// Rotations' starts that are kept.
const STARTS_MAX: usize = 3;

/// A rotation ends when an instrument's turn comes again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Rotation {
    /// By instrument, the rotation of its latest snapshot, and of its latest that was a turn.
    latest: BTreeMap<u32, (u64, Option<u64>)>,
    number: u64,
    /// The first begins of the open rotation and the two before it.
    starts: VecDeque<At>,
    /// Two rotations that wait for a summary to show that the set did not change under them: the
    /// number and start of the first, and the end of the second.
    closed: Option<(u64, At, At)>,
    has_judged: bool,
}

impl Rotation {
    /// A snapshot that may be a reset's covers its instrument, and is no turn.
    pub fn snapshot(&mut self, id: u32, is_turn: bool, begin: &At, context: &RuleContext<'_>) {
        if !context.is_by_order() {
            return;
        }
        let (seen, turn) = self.latest.entry(id).or_default();
        if is_turn && *turn == Some(self.number) || self.starts.is_empty() {
            self.number += 1;
            self.starts.push_back(*begin);
            self.starts.drain(..self.starts.len().saturating_sub(STARTS_MAX));
            if self.starts.len() == STARTS_MAX {
                self.closed.get_or_insert((self.number - 2, self.starts[0], *begin));
            }
        }
        (*seen, *turn) = (self.number, is_turn.then_some(self.number).or(*turn));
    }

    /// Call after each summary.
    pub fn judge(&mut self, refdata: &Refdata, context: &mut RuleContext<'_>) {
        let Some(manifest) = refdata.manifest.filter(|_| refdata.is_complete()) else { return };
        let Some((first, start, end)) =
            self.closed.take_if(|(.., end)| manifest.latest.send_ns > end.send_ns)
        else {
            return;
        };
        // The set may be newer than the rotations, unless its manifest was there first.
        let is_from_start = context.run(REFDATA).from == 0 && !manifest.is_change;
        let changed =
            (!is_from_start && manifest.first.send_ns > start.send_ns).then_some(Doubt::Transition);
        let doubt = context.run(Snapshot).doubt_since(start.seq).or(changed);
        self.has_judged = true;
        for id in refdata.set().into_iter().flatten() {
            let holds = self.latest.get(&id).is_some_and(|(seen, _)| *seen >= first);
            context.tallies.check_unless(Rule::RoundRobin, &end, holds, doubt, || {
                breach(id, format_args!("a snapshot since number {}", start.seq), "none")
            });
        }
    }

    pub fn finish(&mut self, refdata: &Refdata, context: &mut RuleContext<'_>) {
        self.judge(refdata, context);
        let Some(at) = context.run(Snapshot).latest.filter(|_| !self.has_judged) else { return };
        let Some(set) = refdata.set() else {
            return context.tallies.doubt(Rule::RoundRobin, &at, Doubt::ColdStart);
        };
        for holds in set.iter().map(|id| self.latest.contains_key(id)) {
            let doubt = Some(Doubt::InsufficientWindow);
            context.tallies.check_unless(Rule::RoundRobin, &at, holds, doubt, Default::default);
        }
    }
}
