//! What a comparison found.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use serde::Serialize;
use serde_json::Value;
use strum::Display;

use super::{Position, Skipped};
use crate::venue::Refusals;

/// Symbols or keys that are named. Further ones are counted under the empty name.
const NAMED_MAX: usize = 65_536;
/// That are listed. The summary counts all.
const FINDINGS_MAX: usize = 1_000_000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// Something was compared, and there is no finding.
    pub clean: bool,
    pub summary: Summary,
    /// Sorted by key, depth first.
    pub findings: Vec<Finding>,
    /// Messages that only one side has, by the reason that this proves nothing.
    pub unverifiable: BTreeMap<&'static str, u64>,
    /// Each with the symbols or channels that it is about.
    pub caveats: BTreeMap<Caveat, BTreeSet<String>>,
    pub skipped: Skipped,
    pub adapter_refusals: Refusals,
    /// Events that have no message, by reason and then by field.
    pub lowering_refusals: BTreeMap<&'static str, BTreeMap<&'static str, u64>>,
    /// How often the venue offered each symbol that the archive does not define.
    pub undefined_symbols: BTreeMap<String, u64>,
    /// How often the adapter met each key that it does not know.
    pub ignored_keys: BTreeMap<String, u64>,
}

/// Summed over the publishers and channels that carry each instrument.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub on_wire: u64,
    pub re_lowered: u64,
    pub keys: u64,
    /// Pairs that differ only in when and how they travelled.
    pub identical: u64,
    pub fields_differ: u64,
    pub re_lowered_not_on_wire: u64,
    pub on_wire_not_re_lowered: u64,
    pub unverifiable: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// Dropped.
    ReLoweredNotOnWire,
    /// Invented.
    OnWireNotReLowered,
    /// Altered.
    FieldsDiffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum Key {
    /// The number is the wire's. A message that was never sent counts from the recording's first.
    Depth {
        instrument_id: u32,
        per_instrument_seq: u64,
    },
    Quote {
        instrument_id: u32,
        timestamp_ns: u64,
        update_flags: u64,
    },
    Trade {
        instrument_id: u32,
        timestamp_ns: u64,
        trade_id: u64,
    },
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub outcome: Outcome,
    pub key: Key,
    pub symbol: Option<String>,
    pub message_type: &'static str,
    /// The publisher.
    pub source_addr: Ipv4Addr,
    pub upstream: Option<Source>,
    pub wire: Option<Position>,
    pub fields: Vec<Difference>,
}

/// Where an event is in the venue's recording.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Source {
    /// Among all the messages given, from 0.
    pub payload_index: u64,
    pub event_index: u64,
    pub recv_ts: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub field: &'static str,
    pub re_lowered: Value,
    pub on_wire: Value,
}

/// Limits what a comparison shows, and is not the publisher's fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
pub enum Caveat {
    ReferenceDataIncomplete,
    ScaleRestated,
    SymbolRepublishedUnderANewId,
    IdSharedByTwoSymbols,
    ContractFactorNotOnTheWire,
    EraChangeInsideWindow,
    WindowMayNotStartAtEraBoundary,
    InstrumentAdmittedInsideWindow,
    AmbiguousJoinKey,
}

impl Summary {
    pub fn findings(&self) -> u64 {
        self.fields_differ + self.re_lowered_not_on_wire + self.on_wire_not_re_lowered
    }
}

pub(super) fn count_name(counts: &mut BTreeMap<String, u64>, name: &str) {
    let (name, has_room) = (&name[..name.floor_char_boundary(255)], counts.len() < NAMED_MAX);
    match counts.get_mut(name) {
        Some(count) => *count += 1,
        None => *counts.entry(if has_room { name } else { "" }.into()).or_default() += 1,
    }
}

impl Report {
    pub(super) fn caveat(&mut self, caveat: Caveat, subject: String) {
        self.caveats.entry(caveat).or_default().insert(subject);
    }

    pub(super) fn undefined(&mut self, symbol: &str) {
        count_name(&mut self.undefined_symbols, symbol);
    }

    /// One key is judged, which the venue, the wire or both have.
    pub(super) fn count(&mut self, [at_venue, on_wire]: [bool; 2]) {
        self.summary.keys += 1;
        self.summary.re_lowered += u64::from(at_venue);
        self.summary.on_wire += u64::from(on_wire);
    }

    pub(super) fn excuse(&mut self, why: &'static str) {
        self.summary.unverifiable += 1;
        *self.unverifiable.entry(why).or_default() += 1;
    }

    pub(super) fn find(&mut self, finding: Finding) {
        *match finding.outcome {
            Outcome::ReLoweredNotOnWire => &mut self.summary.re_lowered_not_on_wire,
            Outcome::OnWireNotReLowered => &mut self.summary.on_wire_not_re_lowered,
            Outcome::FieldsDiffer => &mut self.summary.fields_differ,
        } += 1;
        if self.findings.len() < FINDINGS_MAX {
            self.findings.push(finding);
        }
    }

    pub(super) fn close(&mut self) {
        self.findings.sort_by_key(|it| {
            let upstream = it.upstream.map(|it| (it.payload_index, it.event_index));
            (it.key, it.source_addr, upstream, it.wire.map(|it| it.point))
        });
        self.clean = self.findings.is_empty() && self.summary.identical > 0;
    }
}
