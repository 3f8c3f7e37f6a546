//! A synthetic publisher: a repeatable feed with chosen faults, and a record of them.
//!
//! ```
//! use dz_wire::synth::{Fault, Plan, Publisher};
//!
//! let mut publisher = Publisher::new(Plan { faults: vec![Fault::Duplicate], ..Plan::new(10) });
//! let mut sent = 0;
//! while publisher.next_datagram().is_some() {
//!     sent += 1;
//! }
//! assert_eq!((sent, publisher.injected()[0].sequence), (11, 5));
//! ```

mod quotes;
mod venue;

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::Serialize;
use strum::{Display, EnumIter, EnumString, VariantNames};

use crate::{
    Datagram, Feed, Flow, HEADER_LEN, HeaderFields, Observer, PortRole, Source, StampKind,
};
use quotes::Market;
pub use venue::{TrueBook, Venue, VenuePlan};

pub const SOURCE_ADDR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
/// The second publisher of [`Fault::NewSource`] and [`Fault::SourceDisappears`].
pub const OTHER_SOURCE_ADDR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 11);
pub const GROUP: Ipv4Addr = Ipv4Addr::new(233, 252, 0, 10);
/// In the order of [`PortRole::ALL`].
pub const PORTS: [u16; 3] = [40000, 40001, 40002];
pub const CHANNEL_ID: u8 = 1;
/// Numbers skipped by [`Fault::SequenceGap`], and withheld by [`Fault::Starvation`].
pub const GAP_LEN: u64 = 7;
/// Datagrams that a plan needs for each of its faults, so that they stay apart.
pub const ROOM_PER_FAULT: u64 = 32;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Display, EnumIter, EnumString, VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    /// Seven numbers are skipped.
    SequenceGap,
    /// The number three back is sent again, freshly stamped.
    BackwardMotion,
    /// The Reset Count rises and the numbers start again.
    Reset,
    /// From here on, a second publisher sends every other datagram.
    NewSource,
    /// One datagram arrives twice.
    Duplicate,
    /// Two numbers change places.
    ReorderedPair,
    /// Every tenth header claims 9000 bytes.
    OversizedDeclaredLength,
    /// Every tenth header has schema version 0xFE.
    UnknownSchemaVersion,
    /// Channel 2 sends nothing.
    SilentChannel,
    /// Until here, a second publisher sends every other datagram.
    SourceDisappears,
    /// The recorder drops seven datagrams, and says so on the next.
    Starvation,
}

/// What each datagram carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// One heartbeat: 40 bytes.
    Heartbeat,
    /// This many top-of-book quotes of 60 bytes, from a moving market.
    Quotes(u8),
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub count: u64,
    pub faults: Vec<Fault>,
    /// Moves the faults and drives the market. Without one, faults are evenly spaced.
    pub seed: Option<u64>,
    pub content: Content,
    pub source_addr: Ipv4Addr,
    pub dst: SocketAddrV4,
    /// The first datagram's send and receive time, in Unix nanoseconds.
    pub start_ns: u64,
    pub step_ns: u64,
}

impl Plan {
    pub fn new(count: u64) -> Self {
        Self {
            count,
            faults: Vec::new(),
            seed: None,
            content: Content::Heartbeat,
            source_addr: SOURCE_ADDR,
            dst: SocketAddrV4::new(GROUP, PORTS[0]),
            start_ns: 1_700_000_000_123_456_789,
            step_ns: 1_000_037,
        }
    }
}

/// One fault, where it fell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Injection {
    pub fault: Fault,
    /// Of the datagram, from 0.
    pub index: u64,
    /// The main publisher's next number at that point: a gap's first missing one.
    pub sequence: u64,
    pub reset_count: u8,
    /// Numbers that never arrive because of it.
    pub missing: u64,
}

pub struct Publisher {
    plan: Plan,
    /// Each fault's index, ascending.
    schedule: Vec<(u64, Fault)>,
    market: Market,
    injected: Vec<Injection>,
    index: u64,
    sequence: u64,
    other_sequence: u64,
    reset_count: u8,
    /// Numbers to send ahead of the series, last first.
    detour: Vec<u64>,
    /// The previous datagram, if it is to be sent again.
    repeat: Option<Datagram<'static>>,
    payload: Vec<u8>,
}

impl Publisher {
    pub fn new(plan: Plan) -> Self {
        let mut rng = fastrand::Rng::with_seed(plan.seed.unwrap_or(0));
        let stride = plan.count / (plan.faults.len() as u64 + 1);
        let schedule = (1..).zip(&plan.faults).map(|(nth, &fault)| {
            let shift = plan.seed.map_or(0, |_| rng.u64(0..=stride / 4));
            (nth * stride + shift, fault)
        });
        Self {
            schedule: schedule.collect(),
            market: Market::new(rng),
            plan,
            injected: Vec::new(),
            index: 0,
            sequence: 0,
            other_sequence: 0,
            reset_count: 0,
            detour: Vec::new(),
            repeat: None,
            payload: Vec::new(),
        }
    }

    /// Replaces [`Plan::start_ns`], for a sender that was not ready when it made the plan.
    pub fn start_at(&mut self, start_ns: u64) {
        self.plan.start_ns = start_ns;
    }

    /// The faults injected so far.
    pub fn injected(&self) -> &[Injection] {
        &self.injected
    }

    pub fn next_datagram(&mut self) -> Option<Datagram<'_>> {
        let datagram = self.repeat.take().or_else(|| self.compose())?;
        Some(Datagram { payload: &self.payload, ..datagram })
    }

    fn compose(&mut self) -> Option<Datagram<'static>> {
        let due = self.schedule.get(self.injected.len()).filter(|(at, _)| *at <= self.index);
        let fault = due.filter(|_| self.index < self.plan.count).map(|&(_, fault)| fault);
        fault.into_iter().for_each(|fault| self.inject(fault));
        if self.index >= self.plan.count {
            return None;
        }

        let from_other = fault.is_none() && self.is_others_turn();
        let take = |counter: &mut u64| std::mem::replace(counter, *counter + 1);
        let (source_addr, sequence, reset_count) = if from_other {
            (OTHER_SOURCE_ADDR, take(&mut self.other_sequence), 0)
        } else {
            let sequence = self.detour.pop().unwrap_or_else(|| take(&mut self.sequence));
            (self.plan.source_addr, sequence, self.reset_count)
        };
        let now_ns = self.plan.start_ns + self.plan.step_ns * self.index;
        self.encode(sequence, reset_count, now_ns);

        let datagram = Datagram {
            protocol: crate::Protocol::DOUBLEZERO,
            recv_ns: now_ns,
            stamp_kind: match self.index % 97 {
                0 => StampKind::ApplicationFallback,
                _ => StampKind::KernelSoftware,
            },
            src: SocketAddrV4::new(source_addr, 50000),
            dst: self.plan.dst,
            role: PortRole::Mktdata,
            ttl: 8,
            payload: &[],
            wire_len: self.payload.len() as u32,
            drops_before: if fault == Some(Fault::Starvation) { GAP_LEN } else { 0 },
        };
        self.repeat = (fault == Some(Fault::Duplicate)).then_some(datagram);
        self.index += 1;
        Some(datagram)
    }

    fn inject(&mut self, fault: Fault) {
        let missing = matches!(fault, Fault::SequenceGap | Fault::Starvation) as u64 * GAP_LEN;
        let Self { index, sequence, reset_count, .. } = *self;
        self.injected.push(Injection { fault, index, sequence, reset_count, missing });
        self.sequence += missing;
        match fault {
            Fault::Starvation => self.index += GAP_LEN,
            Fault::BackwardMotion => self.detour.push(sequence.saturating_sub(3)),
            Fault::Reset => (self.reset_count, self.sequence) = (reset_count.wrapping_add(1), 0),
            Fault::ReorderedPair => {
                self.detour.extend([sequence, sequence + 1]);
                self.sequence += 2;
            }
            _ => {}
        }
    }

    fn is_others_turn(&self) -> bool {
        self.index % 2 == 1
            && self.schedule.iter().any(|&(at, fault)| match fault {
                Fault::NewSource => self.index > at,
                Fault::SourceDisappears => self.index < at,
                _ => false,
            })
    }

    fn encode(&mut self, sequence: u64, reset_count: u8, now_ns: u64) {
        self.payload.clear();
        self.payload.resize(HEADER_LEN, 0);
        let (feed, message_count) = match self.plan.content {
            Content::Heartbeat => {
                crate::message::Heartbeat::encode(&mut self.payload)
                    .channel_id(CHANNEL_ID)
                    .timestamp(now_ns);
                (Feed::Synthetic, 1)
            }
            Content::Quotes(count) => {
                (0..count).for_each(|_| self.market.quote(now_ns, &mut self.payload));
                (Feed::TopOfBook, count)
            }
        };
        let every_tenth =
            |fault| self.index.is_multiple_of(10) && self.plan.faults.contains(&fault);
        let header = HeaderFields {
            magic: feed.magic(),
            schema_version: if every_tenth(Fault::UnknownSchemaVersion) { 0xFE } else { 3 },
            channel_id: CHANNEL_ID,
            sequence,
            send_ns: now_ns,
            message_count,
            reset_count,
            declared_len: match every_tenth(Fault::OversizedDeclaredLength) {
                true => 9000,
                false => self.payload.len() as u16,
            },
        };
        self.payload[..HEADER_LEN].copy_from_slice(&header.encode());
    }
}

impl Source for Publisher {
    type Error = Infallible;

    fn poll(&mut self, observer: &mut impl Observer) -> Result<Flow, Infallible> {
        let Some(datagram) = self.next_datagram() else { return Ok(Flow::End) };
        observer.datagram(&datagram);
        Ok(Flow::More)
    }
}

#[cfg(test)]
mod tests {
    use foldhash::HashMap;
    use strum::IntoEnumIterator;

    use super::*;
    use crate::sequence::{Arrival, Tracker};

    #[test]
    fn the_tracker_sees_each_fault_for_what_it_is() {
        for fault in Fault::iter() {
            let mut publisher = Publisher::new(Plan { faults: vec![fault], ..Plan::new(100) });
            let (mut trackers, mut seen, mut sent) = (HashMap::<_, Tracker>::default(), vec![], 0);
            while let Some(datagram) = publisher.next_datagram() {
                let it = datagram.envelope().unwrap();
                let known = trackers.entry(it.instance()).and_modify(|t| seen.push(t.track(&it)));
                known.or_insert_with(|| Tracker::new(&it));
                sent += 1;
            }
            seen.retain(|arrival| *arrival != Arrival::InOrder);
            let gap = |missing| Arrival::Gap { missing };
            let expected = match fault {
                Fault::SequenceGap => (vec![gap(7)], 1, 100),
                Fault::Starvation => (vec![gap(7)], 1, 93),
                Fault::BackwardMotion => (vec![Arrival::Duplicate], 1, 100),
                Fault::Duplicate => (vec![Arrival::Duplicate], 1, 101),
                Fault::Reset => (vec![Arrival::Reset], 1, 100),
                Fault::ReorderedPair => (vec![gap(1), Arrival::Reordered], 1, 100),
                Fault::NewSource | Fault::SourceDisappears => (vec![], 2, 100),
                Fault::OversizedDeclaredLength
                | Fault::UnknownSchemaVersion
                | Fault::SilentChannel => (vec![], 1, 100),
            };
            assert_eq!((seen, trackers.len(), sent), expected, "{fault}");
            assert_eq!(publisher.injected()[0].index, 50, "{fault}");
        }
    }

    #[test]
    fn a_seed_gives_the_same_bytes_and_another_seed_does_not() {
        let bytes = |seed| {
            let plan = Plan { seed: Some(seed), content: Content::Quotes(20), ..Plan::new(5) };
            let mut all = Vec::new();
            let Ok(()) = Publisher::new(plan).drain(&mut |d: &Datagram| all.extend(d.payload));
            all as Vec<u8>
        };
        assert_eq!((bytes(1).len(), bytes(1)), (5 * 1224, bytes(1)));
        assert_ne!(bytes(1), bytes(2));
    }
}
