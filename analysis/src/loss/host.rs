//! What the host's counters say of a gap. They are polled, so they are matched by time.

use std::collections::VecDeque;

use dz_schemas::Reason;
use dz_wire::{Cause, DRIVER_DELAY_NS, Loss, SECOND, Unwatched, Watch};
use enumset::EnumSet;
use serde::{Deserialize, Serialize};

use super::cover::{Claim, Lookup, Supply, cover};
use super::ruling::{Case, Ruling};

const KEPT_NS: u64 = 600 * SECOND;
/// Far more than a recorder writes in that time.
const NOTES_MAX: usize = 65_536;
const WATCHES_MAX: usize = 256;
/// A datagram may be dropped a little outside its neighbours' stamps: it may be out of order, or
/// have waited in a queue after they were stamped.
pub(super) const SLACK_NS: u64 = SECOND / 10;

/// Each cause but [`Cause::Interface`], with its reason and its name in the evidence. The first
/// that touches a gap gives the reason.
const COUNTERS: [(Cause, Reason, &str); 6] = [
    (Cause::Host, Reason::HostDrops, "seen at the NIC only"),
    (Cause::HostInexact, Reason::HostDrops, "fragments or damaged packets seen at the NIC only"),
    (Cause::UdpChecksum, Reason::CorruptDatagram, "Udp InCsumErrors"),
    (Cause::IpDiscards, Reason::IpDiscards, "Ip InReceives over InDelivers"),
    (Cause::InterfaceErrors, Reason::InterfaceErrors, "rx_errors"),
    (Cause::Membership, Reason::MembershipLapsed, "membership renewed"),
];

/// The reason of a gap that a loss with this cause could explain some of.
pub(super) fn reason_of(cause: Cause) -> Reason {
    match COUNTERS.iter().find(|it| it.0 == cause) {
        Some((_, reason, _)) => *reason,
        None if cause == Cause::Interface => Reason::InterfaceDrops,
        None => Reason::NearOwnLoss,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct HostEvidence {
    /// `count` is every drop. `kind` is how many were overruns, and `left` is of those.
    interface: VecDeque<Supply<Option<u64>>>,
    /// The other counters. Only the feed's own packets are ever `left` to cover a gap.
    #[serde(default)]
    counters: VecDeque<Supply<Cause>>,
    /// Some drops up to this time have been forgotten.
    #[serde(default)]
    forgotten_ns: u64,
    /// In order of time. A gap is clean only within these, if the recorder says that it watches.
    #[serde(default)]
    watches: VecDeque<Watch>,
    /// The slots from the first object that says so.
    #[serde(default)]
    pub watches_from_slot: Option<u64>,
}

/// Appends `supply`, and returns the end of the latest that had to make way.
fn remember<K>(all: &mut VecDeque<Supply<K>>, mut supply: Supply<K>) -> u64 {
    supply.range.1 = supply.range.1.max(all.back().map_or(0, |it| it.range.1));
    let old = all.partition_point(|it| supply.range.1 - it.range.1 > KEPT_NS);
    let excess = all.len().saturating_sub(NOTES_MAX);
    let forgotten_ns = all.drain(..old.max(excess)).next_back().map_or(0, |it| it.range.1);
    all.push_back(supply);
    forgotten_ns
}

impl HostEvidence {
    pub fn loss(&mut self, loss: &Loss) {
        let (range, count) = ((loss.from_ns, loss.to_ns), loss.count.unwrap_or(0));
        let forgotten_ns = match loss.cause {
            Cause::Interface => {
                let (kind, left) = (loss.overruns, loss.overruns.unwrap_or(0));
                remember(&mut self.interface, Supply { kind, range, count, left, role: None })
            }
            kind => {
                let left = if kind == Cause::Host { count } else { 0 };
                remember(&mut self.counters, Supply { kind, range, count, left, role: None })
            }
        };
        self.forgotten_ns = self.forgotten_ns.max(forgotten_ns);
    }

    /// A watch is stated again each time that it grows.
    pub fn watched(&mut self, watch: Watch) {
        while self.watches.pop_back_if(|it| it.from_ns >= watch.from_ns).is_some() {}
        // They overlap only if the clock stepped back, and then the same stamps come again.
        self.watches.back_mut().into_iter().for_each(|it| it.to_ns = it.to_ns.min(watch.from_ns));
        self.watches.push_back(watch);
        self.watches.drain(..self.watches.len().saturating_sub(WATCHES_MAX));
    }

    /// Whether judging looks at the gaps that are not due.
    pub fn has_counts(&self) -> bool {
        self.interface.iter().any(|it| it.left > 0) || self.counters.iter().any(|it| it.left > 0)
    }

    /// Whether every counted drop of the time of `case` is known.
    fn knows(&self, case: &Case) -> bool {
        let (from_ns, to_ns) = case.times_ns;
        let is_remembered = self.forgotten_ns == 0 || self.forgotten_ns < from_ns;
        let needs_watch = self.watches_from_slot.is_some_and(|slot| slot <= case.claim.range.1);
        let spans = |it: &Watch| it.from_ns <= from_ns && to_ns <= it.to_ns;
        is_remembered && (!needs_watch || self.watches.iter().rev().any(spans))
    }

    fn unwatched(&self, case: &Case) -> EnumSet<Unwatched> {
        let (from_ns, to_ns) = case.times_ns;
        let recent = self.watches.iter().rev().take_while(|it| from_ns <= it.to_ns);
        recent.filter(|it| it.from_ns <= to_ns).flat_map(|it| it.except).collect()
    }

    /// Adds the host's evidence to each ruling, and decides those that nothing else has.
    pub fn judge(&mut self, cases: &[Case], rulings: &mut [Ruling]) {
        // The host may have dropped any of what is missing that the recorder did not.
        let claims = |rulings: &[Ruling], delay_ns: u64| -> Vec<_> {
            let claim = |(case, ruling): (&Case, &Ruling)| {
                let is_explained = matches!(ruling.reason, Reason::OwnLoss | Reason::HostLoss);
                let count = if is_explained { 0 } else { case.claim.count };
                let (from_ns, to_ns) = case.times_ns;
                let range =
                    (from_ns.saturating_sub(SLACK_NS), to_ns.saturating_add(SLACK_NS + delay_ns));
                Claim { range, count, role: None, ..case.claim }
            };
            cases.iter().zip(rulings).map(claim).collect()
        };
        let (prompt, counters) = (claims(rulings, 0), self.counters.make_contiguous());
        let (covered, surplus) = cover(counters, &prompt);
        let counters = Lookup::new(counters);
        for ((ruling, claim), covered) in rulings.iter_mut().zip(&prompt).zip(covered) {
            // Packets that were only queued are counted too, and then more are than are missing.
            let is_exact = || counters.touching(*claim).all(|(at, _)| surplus[at] == 0);
            if ruling.reason == Reason::SingleSite && covered && is_exact() {
                ruling.reason = Reason::HostLoss;
            }
        }

        let delayed = claims(rulings, DRIVER_DELAY_NS);
        let (overrun, spare) = cover(self.interface.make_contiguous(), &delayed);
        let interface = Lookup::new(self.interface.as_slices().0);
        let counters = Lookup::new(self.counters.as_slices().0);
        for (nth, case) in cases.iter().enumerate().filter(|(_, case)| case.claim.due) {
            let (ruling, prompt, delayed) = (&mut rulings[nth], prompt[nth], delayed[nth]);
            let mut withholding = None;
            for (cause, reason, name) in COUNTERS.iter().filter(|_| !self.counters.is_empty()) {
                let claim = if *cause == Cause::InterfaceErrors { delayed } else { prompt };
                let counts = counters.touching(claim).filter(|(_, it)| it.kind == *cause);
                if let Some(count) = counts.map(|(_, it)| it.count).reduce(u64::saturating_add) {
                    withholding = withholding.or(Some(*reason));
                    ruling.add_evidence(name, count);
                }
            }

            let drops = || interface.touching(delayed);
            ruling.interface_drops = drops().map(|(_, it)| it.count).fold(0, u64::saturating_add);
            let overruns = drops().filter_map(|(_, it)| it.kind).fold(0, u64::saturating_add);
            let spare = drops().map(|(at, _)| spare[at]).fold(0, u64::saturating_add);
            ruling.spare_overruns = (overruns > 0 || overrun[nth]).then_some(spare);
            let dropped = ruling.interface_drops.saturating_sub(overruns);
            for (name, count) in [("NIC overruns", overruns), ("rx_dropped", dropped)] {
                if count > 0 {
                    withholding = withholding.or(Some(Reason::InterfaceDrops));
                    ruling.add_evidence(name, count);
                }
            }

            let (unwatched, is_known) = (self.unwatched(case), self.knows(case));
            for place in unwatched {
                ruling.add_evidence(format_args!("not watched: {}", place.meaning()), 0);
            }
            if !is_known && ruling.reason != Reason::Blind {
                ruling.add_evidence("the host's counters are not known for all of this time", 0);
            }
            if !is_known || unwatched.iter().any(Unwatched::withholds) {
                withholding = withholding.or(Some(Reason::HostUnwatched));
            }

            if ruling.reason == Reason::SingleSite {
                let explained = overrun[nth].then_some(Reason::InterfaceOverruns);
                ruling.reason = explained.or(withholding).unwrap_or(Reason::SingleSite);
            }
        }
    }
}
