//! How each rule's opportunities ended.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use dz_wire::PortRole;
use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};

use super::rules::Rule;

/// Kept of each rule on each instance.
pub const EXAMPLES_MAX: usize = 3;
/// Of one channel. Past this, a breach is only suspected.
const HELD_MAX: usize = 1 << 16;

/// Why an opportunity could not be decided.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    EnumCount,
    EnumIter,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Doubt {
    Loss,
    ColdStart,
    Reorder,
    Pending,
    Overflow,
    Truncated,
    InsufficientWindow,
    Superseded,
    Untrusted,
    Transition,
}

impl Doubt {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Loss => "a gap may hide the evidence",
            Self::ColdStart => "the earlier state was never seen",
            Self::Reorder => "it arrived too late to be put in order",
            Self::Pending => "another port had not caught up",
            Self::Overflow => "the history that it needs was beyond a limit",
            Self::Truncated => "the input or the era ended midway",
            Self::InsufficientWindow => "too little was observed",
            Self::Superseded => "another finding covers it",
            Self::Untrusted => "the instrument's history is incomplete",
            Self::Transition => "the manifest was changing",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Outcome {
    Pass,
    Violation,
    /// It looks broken, on less evidence than a violation takes.
    Suspected,
    Unverifiable(Doubt),
    Na,
}

/// The datagram that an opportunity is in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct At {
    pub role: PortRole,
    pub seq: u64,
    pub recv_ns: u64,
    pub send_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Example {
    pub at: At,
    pub instrument_id: Option<u32>,
    pub expected: String,
    pub found: String,
}

/// The instrument, what was expected and what was found.
pub(super) type Breach = (Option<u32>, String, String);

pub(super) fn breach(
    instrument_id: impl Into<Option<u32>>,
    expected: impl Display,
    found: impl Display,
) -> Breach {
    (instrument_id.into(), expected.to_string(), found.to_string())
}

pub(super) fn too_long(limit_ns: u64, found_ns: u64) -> Breach {
    let [limit, found] = [limit_ns, found_ns].map(Duration::from_nanos);
    breach(None, format_args!("at most {limit:?}"), format_args!("{found:?}"))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub pass: u64,
    pub violation: u64,
    pub suspected: u64,
    pub na: u64,
    doubts: [u64; Doubt::COUNT],
}

impl Counts {
    pub fn unverifiable(&self) -> u64 {
        self.doubts.iter().sum()
    }

    /// The reasons that occurred.
    pub fn doubts(&self) -> impl Iterator<Item = (Doubt, u64)> + use<> {
        Doubt::iter().zip(self.doubts).filter(|(_, count)| *count > 0)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        let Self { pass, violation, suspected, na, doubts } = self;
        let theirs = [other.pass, other.violation, other.suspected, other.na];
        let ours = [pass, violation, suspected, na].into_iter().chain(doubts);
        ours.zip(theirs.into_iter().chain(other.doubts)).for_each(|(a, b)| *a = with(*a, b));
    }
}

/// One rule on one instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub counts: Counts,
    /// Of the first violations and suspicions.
    pub examples: Vec<Example>,
    /// The least and greatest sequence number of the violations.
    pub violated: Option<(u64, u64)>,
}

/// One instance's findings since they were last taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RuleCounts {
    /// Apart from the rest, since nearly every opportunity ends here.
    #[serde(skip, default = "no_passes")]
    passes: Box<[u64; Rule::COUNT]>,
    /// By rule, once there is any.
    #[serde(skip)]
    others: Vec<Finding>,
    /// What has been reported ahead of being found: see [`super::Judge::take`].
    pub reported: BTreeMap<Rule, Counts>,
}

#[cold]
fn no_findings() -> Vec<Finding> {
    vec![Finding::default(); Rule::COUNT]
}

fn no_passes() -> Box<[u64; Rule::COUNT]> {
    Box::new([0; Rule::COUNT])
}

impl Default for RuleCounts {
    fn default() -> Self {
        Self { passes: no_passes(), others: Vec::new(), reported: BTreeMap::new() }
    }
}

impl RuleCounts {
    #[inline(always)]
    fn finding(&mut self, rule: Rule) -> &mut Finding {
        if self.others.is_empty() {
            self.others = no_findings();
        }
        &mut self.others[rule as usize]
    }

    /// Everything that was counted, reported before or not.
    pub fn drain(&mut self) -> BTreeMap<Rule, Finding> {
        let others = std::mem::take(&mut self.others).into_iter().map(Some);
        let all =
            Rule::iter().zip(self.passes.iter_mut()).zip(others.chain(std::iter::repeat(None)));
        let all = all.map(|((rule, passes), finding)| {
            let mut finding = finding.unwrap_or_default();
            finding.counts.pass = std::mem::take(passes);
            (rule, finding)
        });
        all.filter(|(_, finding)| !finding.counts.is_empty()).collect()
    }

    /// What is new in `ended`, a copy of this tally that saw the input end here.
    pub fn report(&mut self, ended: &mut Self) -> BTreeMap<Rule, Finding> {
        let (mut all, found) = (ended.drain(), self.drain());
        let earlier = std::mem::take(&mut self.reported);
        for (rule, finding) in &mut all {
            let mut ahead = finding.counts.clone();
            found.get(rule).inspect(|it| ahead.combine(&it.counts, u64::saturating_sub));
            self.reported.extend((!ahead.is_empty()).then_some((*rule, ahead)));
            earlier.get(rule).inspect(|it| finding.counts.combine(it, u64::saturating_sub));
        }
        all.retain(|_, finding| !finding.counts.is_empty());
        all
    }
}

/// A breach that a new listing of its instrument would explain.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HeldBreach {
    pub instrument_id: u32,
    pub outcome: Outcome,
    /// All that it rests on had been sent by this time, once that has been looked at.
    pub sent_by_ns: Option<u64>,
    rule: Rule,
    at: At,
    breach: Breach,
}

/// A channel's tallies.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Tallies {
    pub by_role: [RuleCounts; 3],
    held: Vec<HeldBreach>,
    /// The send time of the latest summary, in any era.
    pub summary_ns: Option<u64>,
}

impl Tallies {
    #[inline(always)]
    pub fn pass(&mut self, rule: Rule, at: &At) {
        self.by_role[at.role as usize].passes[rule as usize] += 1;
    }

    #[inline]
    pub fn doubt(&mut self, rule: Rule, at: &At, why: Doubt) {
        self.by_role[at.role as usize].finding(rule).counts.doubts[why as usize] += 1;
    }

    #[inline]
    pub fn na(&mut self, rule: Rule, at: &At) {
        self.by_role[at.role as usize].finding(rule).counts.na += 1;
    }

    /// For a rule whose evidence is all at hand. Returns `holds`.
    #[inline(always)]
    pub fn check(
        &mut self,
        rule: Rule,
        at: &At,
        holds: bool,
        what: impl FnOnce() -> Breach,
    ) -> bool {
        self.check_unless(rule, at, holds, None, what)
    }

    /// With a doubt, a breach is not the publisher's for certain. Returns `holds`.
    #[inline(always)]
    pub fn check_unless(
        &mut self,
        rule: Rule,
        at: &At,
        holds: bool,
        doubt: Option<Doubt>,
        what: impl FnOnce() -> Breach,
    ) -> bool {
        if holds {
            self.pass(rule, at);
        } else {
            self.record(rule, at, doubt.map_or(Outcome::Violation, Outcome::Unverifiable), what);
        }
        holds
    }

    /// `what` is called only if an example is wanted.
    #[cold]
    #[inline(never)]
    pub fn record(&mut self, rule: Rule, at: &At, outcome: Outcome, what: impl FnOnce() -> Breach) {
        let is_breach = matches!(outcome, Outcome::Violation | Outcome::Suspected);
        if !(is_breach && rule.assumes_one_listing()) {
            self.count(rule, at, outcome, what);
        } else if self.held.len() == HELD_MAX {
            self.count(rule, at, Outcome::Suspected, what);
        } else {
            let (breach, at, sent_by_ns) = (what(), *at, None);
            let instrument_id = breach.0.unwrap_or_default();
            self.held.push(HeldBreach { instrument_id, outcome, sent_by_ns, rule, at, breach });
        }
    }

    /// Counts each held breach for which `decide` gives an outcome.
    pub fn release(&mut self, mut decide: impl FnMut(&mut HeldBreach) -> Option<Outcome>) {
        let mut held = std::mem::take(&mut self.held);
        held.retain_mut(|it| {
            let counted =
                decide(it).map(|own| self.count(it.rule, &it.at, own, || it.breach.clone()));
            counted.is_none()
        });
        self.held = held;
    }

    fn count(&mut self, rule: Rule, at: &At, outcome: Outcome, what: impl FnOnce() -> Breach) {
        let tally = &mut self.by_role[at.role as usize];
        let reported = tally.reported.get(&rule).map_or(0, |it| it.violation + it.suspected);
        let finding = match outcome {
            Outcome::Pass => return self.pass(rule, at),
            Outcome::Unverifiable(why) => return self.doubt(rule, at, why),
            Outcome::Na => return self.na(rule, at),
            Outcome::Violation | Outcome::Suspected => tally.finding(rule),
        };
        let Finding { counts, examples, violated } = finding;
        let is_violation = outcome == Outcome::Violation;
        *(if is_violation { &mut counts.violation } else { &mut counts.suspected }) += 1;
        if counts.violation + counts.suspected <= reported {
            return;
        }
        if is_violation {
            let (first, last) = violated.unwrap_or((at.seq, at.seq));
            *violated = Some((first.min(at.seq), last.max(at.seq)));
        }
        if examples.len() < EXAMPLES_MAX {
            let (instrument_id, expected, found) = what();
            examples.push(Example { at: *at, instrument_id, expected, found });
        }
    }
}
