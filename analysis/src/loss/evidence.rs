//! What a vantage has declared about itself, and what that makes of its gaps.

use std::collections::VecDeque;

use dz_schemas::Reason;
use dz_wire::{Cause, Flaw, Note, PortRole, SpanKey};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::cover::{Claim, Lookup, Supply, cover};
use super::host::HostEvidence;
use super::ruling::{Case, Ruling};

/// A drop that no gap accounts for was of something. Within this many positions of a gap it may
/// have been one of its numbers, even on a feed that has never been seen out of order.
pub(super) const SURPLUS_REACH: u64 = 8;
/// Likewise for what went unwatched: one swapped pair is enough to put a number there.
const BLIND_REACH: u64 = 2;
const BLIND_TIMES_MAX: usize = 64;
const OPEN_SPANS_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Kind {
    /// Counted drops of the recorder's own.
    Drops,
    Blind,
    /// Some of the drops counted elsewhere may have fallen here.
    Doubt,
    /// Read from a file that proves arrivals only.
    Incomplete,
    Corrupt,
    Offload,
    Unfit,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Evidence {
    /// Over slots, in order of their ends.
    spans: Vec<Supply<Kind>>,
    /// Each with its first slot.
    open: Vec<(SpanKey, u64)>,
    pub incomplete_from: Option<u64>,
    #[serde(flatten)]
    pub host: HostEvidence,
    /// The latest blind intervals' times, each with its slot. A short outage can be noticed only
    /// after the datagrams that followed it.
    blind_times: VecDeque<((u64, u64), u64)>,
    compacted_len: usize,
}

impl Evidence {
    pub fn add(&mut self, kind: Kind, range: (u64, u64), count: u64, role: Option<PortRole>) {
        // Only an arrival brings on compaction, and notes can come without end between two.
        let mut here = self.spans.iter_mut().rev().take_while(|it| it.range.1 == range.1);
        match here.find(|it| (it.kind, it.range, it.role) == (kind, range, role)) {
            Some(same) => {
                same.count = same.count.saturating_add(count);
                same.left = same.left.saturating_add(count);
            }
            None => self.spans.push(Supply { kind, range, count, left: count, role }),
        }
    }

    pub fn note(&mut self, note: &Note, slot: u64) {
        let opened = self.open.iter().position(|(key, _)| Some(*key) == note.key());
        match *note {
            Note::Doubt { .. } => self.add(Kind::Doubt, (slot, slot), 0, None),
            // Each object repeats what is open, so that it stands alone.
            Note::Opens { .. } if opened.is_some() || self.open.len() == OPEN_SPANS_MAX => {}
            Note::Opens { key, .. } => self.open.push((key, slot)),
            Note::Watched { watch, .. } => self.host.watched(watch),
            Note::Unreadable { flaw, .. } => {
                let kind = match flaw {
                    Flaw::Corrupt => Kind::Corrupt,
                    Flaw::Offload => Kind::Offload,
                    Flaw::Unfit => Kind::Unfit,
                };
                self.add(kind, (slot, slot), 0, None);
            }
            Note::Loss { loss, .. } if loss.cause.is_polled() => self.host.loss(&loss),
            Note::Loss { loss, .. } => {
                let from = opened.map_or(slot, |at| self.open.swap_remove(at).1);
                let kind = if loss.cause == Cause::Blind { Kind::Blind } else { Kind::Drops };
                self.add(kind, (from, slot), loss.capture_drops(), loss.role);
                if kind == Kind::Blind {
                    self.blind_times.push_back(((loss.from_ns, loss.to_ns), slot));
                    self.blind_times
                        .drain(..self.blind_times.len().saturating_sub(BLIND_TIMES_MAX));
                }
            }
        }
    }

    /// What follows does not carry on from what came before.
    pub fn break_off(&mut self, slot: u64) {
        // The counts of the spans still open were lost with the rest.
        let from = self.open.drain(..).map(|(_, from)| from).fold(slot, u64::min);
        self.add(Kind::Blind, (from, slot), 0, None);
    }

    pub fn is_crowded(&self) -> bool {
        self.spans.len() > 2 * self.compacted_len + 64
    }

    /// Merges spans that no gap could tell apart, since no pin lies between their ends. Those that
    /// end after `recent_slot` stay as they are.
    pub fn compact(&mut self, mut pins: Vec<u64>, recent_slot: u64) {
        pins.sort_unstable();
        let side = |slot| pins.partition_point(|pin| *pin < slot);
        let (mut merged, mut alike) = (Vec::<Supply<Kind>>::new(), HashMap::default());
        for span in
            self.spans.drain(..).filter(|it| side(it.range.1) > 0 || it.range.1 > recent_slot)
        {
            let class = (side(span.range.0), side(span.range.1), span.kind, span.role);
            let index = *alike.entry(class).or_insert(merged.len());
            match merged.get_mut(index).filter(|_| span.range.1 <= recent_slot) {
                Some(first) => {
                    first.range = (first.range.0.min(span.range.0), span.range.1);
                    first.count = first.count.saturating_add(span.count);
                    first.left = first.left.saturating_add(span.left);
                }
                None => merged.push(span),
            }
        }
        merged.sort_by_key(|span| span.range.1);
        (self.compacted_len, self.spans) = (merged.len(), merged);
    }

    /// Whether judging looks at the gaps that are not due.
    pub fn has_counts(&self) -> bool {
        self.spans.iter().any(|span| span.left > 0) || self.host.has_counts()
    }

    /// Rules on the cases that are due, in their order. `slot` is the present one, and `reach` is
    /// how many positions out of order the feed's datagrams have been arriving.
    pub fn judge(&mut self, cases: &[Case], slot: u64, reach: u64) -> Vec<Ruling> {
        let closed = self.spans.len();
        let open = self.open.iter().map(|(key, from)| {
            (if key.cause == Cause::Blind { Kind::Blind } else { Kind::Doubt }, *from, key.role)
        });
        let open: Vec<_> =
            open.chain(self.incomplete_from.map(|from| (Kind::Incomplete, from, None))).collect();
        open.into_iter().for_each(|(kind, from, role)| self.add(kind, (from, slot), 0, role));

        let claims: Vec<_> = cases.iter().map(|case| case.claim).collect();
        let (ours, surplus) = cover(&mut self.spans, &claims);
        let spans = Lookup::new(&self.spans);
        let mut rulings: Vec<_> = (cases.iter().zip(ours))
            .map(|(case, ours)| own_ruling(&spans, &surplus, case.claim, ours, reach))
            .collect();
        self.spans.truncate(closed);
        for (Case { claim, times_ns, .. }, ruling) in cases.iter().zip(&mut rulings) {
            let mut declared_since =
                self.blind_times.iter().rev().take_while(|(_, slot)| *slot > claim.range.1);
            if declared_since
                .any(|((from_ns, to_ns), _)| *from_ns < times_ns.1 && times_ns.0 < *to_ns)
            {
                ruling.reason = Reason::Blind;
            }
        }

        self.host.judge(cases, &mut rulings);
        rulings
            .into_iter()
            .zip(cases)
            .filter(|(_, case)| case.claim.due)
            .map(|(it, _)| it)
            .collect()
    }
}

fn own_ruling(
    spans: &Lookup<'_, Kind>,
    surplus: &[u64],
    claim: Claim,
    covered: bool,
    reach: u64,
) -> Ruling {
    let (mut admitted, mut touched) = (0_u64, [false; 7]);
    for (_, span) in spans.touching(claim) {
        admitted = admitted.saturating_add(span.count);
        touched[span.kind as usize] = true;
    }
    // A number that was out of order would have been lost outside its neighbours' arrivals.
    let within = |reach: u64| {
        let range = (claim.range.0.saturating_sub(reach), claim.range.1.saturating_add(reach));
        spans.touching(Claim { range, ..claim })
    };
    let could_hide = || {
        // On a feed that is out of order, even a drop that another gap has taken may be this one's.
        within(reach.max(SURPLUS_REACH)).any(|(index, _)| surplus[index] > 0)
            || within(reach).next().is_some()
            || within(reach.max(BLIND_REACH)).any(|(_, span)| span.kind != Kind::Drops)
    };
    let is_near = |kind| within(reach.max(BLIND_REACH)).any(|(_, span)| span.kind == kind);
    let (is_corrupt, is_joined) = (is_near(Kind::Corrupt), is_near(Kind::Offload));
    let is_unfit = is_near(Kind::Unfit);
    let reason = if touched[Kind::Blind as usize] {
        Reason::Blind
    } else if covered {
        Reason::OwnLoss
    } else if admitted > 0 {
        Reason::PartialOwnLoss
    } else if is_joined {
        Reason::Offload
    } else if is_corrupt {
        Reason::CorruptDatagram
    } else if is_unfit {
        Reason::UncertainSeries
    } else if touched[Kind::Incomplete as usize] {
        Reason::IncompleteCapture
    } else if touched[Kind::Doubt as usize] || could_hide() {
        Reason::NearOwnLoss
    } else {
        Reason::SingleSite
    };
    let (interface_drops, spare_overruns, host_evidence) = Default::default();
    let mut ruling = Ruling { reason, admitted, interface_drops, spare_overruns, host_evidence };
    if is_joined {
        ruling.add_evidence("offload joined datagrams", 0);
    }
    if is_unfit {
        ruling.add_evidence("a datagram here does not fit the protocol", 0);
    }
    if is_corrupt {
        ruling.add_evidence("bad UDP checksum", 0);
    }
    ruling
}
