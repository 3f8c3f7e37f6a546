//! Judges a publisher against the specs.
//!
//! A breach is a violation only if no datagram was missed between the pieces of its evidence.
//! Sequence numbers prove that, so it does not matter whose loss a gap was.
//!
//! ```
//! use dz_analysis::conformance::{Judge, Options, Rule};
//! use dz_wire::Source;
//! use dz_wire::synth::{Content, Fault, Plan, Publisher};
//!
//! let faults = vec![Fault::SequenceGap, Fault::BackwardMotion];
//! let plan = Plan { faults, content: Content::Quotes(1), ..Plan::new(100) };
//! let mut judge = Judge::new(Options::default());
//! let Ok(()) = Publisher::new(plan).drain(&mut judge);
//!
//! let findings = &judge.finish().instances[0].findings;
//! let violated = findings.iter().filter(|(_, it)| it.counts.violation > 0);
//! assert!(violated.map(|(rule, _)| rule).eq([&Rule::DivergentDatagram]));
//! ```

mod channel;
mod context;
mod depth;
mod destination;
mod era;
mod fields;
mod judgement;
mod options;
mod port;
mod refdata;
mod rules;
mod strikes;
mod tally;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use dz_wire::{ChannelInstance, Datagram, Feed, Header, Note, Observer, PortRole, SegmentId};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::loss::Opening;
use crate::market::sorted;
use channel::{Channel, Name, Seen};
use destination::Destination;
pub use judgement::{InstanceFindings, Judgement, Standing, Window};
pub use options::Options;
use port::Held;
pub use rules::{Need, RULE_SET_VERSION, Rule, RuleSpec, Severity};
pub use tally::{At, Counts, Doubt, Example, Finding};

/// Of one recording. The datagrams of any more are counted, and not judged.
pub const INSTANCES_MAX: usize = 3 * 4096;

/// A source, a destination, a channel and a role.
type Key = (Ipv4Addr, SocketAddrV4, u8, PortRole);

/// Judges one vantage's datagrams. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Judge {
    options: Options,
    channels: Vec<Channel>,
    #[serde(serialize_with = "sorted")]
    index: HashMap<Key, (usize, PortRole)>,
    latest: Option<(Key, (usize, PortRole))>,
    last_segment: Option<SegmentId>,
    destinations: BTreeMap<SocketAddrV4, Destination>,
    refused: u64,
}

impl Judge {
    pub fn new(options: Options) -> Self {
        Self { options, ..Default::default() }
    }

    /// Call before each object's first datagram.
    pub fn open(&mut self, opening: &Opening) {
        if !opening.follows(self.last_segment.as_ref()) {
            self.blind();
        }
        self.last_segment = opening.chain.as_ref().map(|it| it.id.clone());
    }

    /// The object that was opened last.
    pub fn last_segment(&self) -> Option<&SegmentId> {
        self.last_segment.as_ref()
    }

    /// The first datagram of an instance, or one of a destination whose feed is not known.
    #[cold]
    fn admit(&mut self, key: Key, datagram: &Datagram<'_>) {
        let (source_addr, dst, channel_id, _) = key;
        if self.channels.len().max(self.index.len()).max(self.destinations.len()) >= INSTANCES_MAX {
            self.refused += 1;
            return;
        }
        let destination =
            self.destinations.entry(dst).or_insert_with(|| Destination::new(&self.options));
        let Some((magic, role)) = destination.carries(datagram) else {
            if destination.hold(datagram, &self.options) {
                self.decide(dst);
            }
            return;
        };
        let index = self.channel_for((source_addr, dst, channel_id, role), magic);
        self.channels[index].instances[role as usize]
            .get_or_insert(Seen { dst_port: dst.port(), ..Default::default() });
        // One with no feed yet is looked up each time, in case its magic comes right.
        if magic != 0 {
            self.index.insert(key, (index, role));
        }
        self.channels[index].take(datagram, role, &self.options);
    }

    /// The channel that an instance joins, or a new one.
    fn channel_for(&mut self, (source_addr, dst, channel_id, role): Key, magic: u16) -> usize {
        // A header with no feed's magic does not name a channel either.
        let channel_id = if magic == 0 { 0 } else { channel_id };
        let name = Name { source_addr, group_addr: *dst.ip(), channel_id, magic };
        let mut new = Channel::new(name, &self.options);
        for (index, channel) in
            self.channels.iter_mut().enumerate().filter(|(_, it)| it.name == name)
        {
            match channel.instances[role as usize] {
                Some(seen) if seen.dst_port == dst.port() => return index,
                None if !channel.is_alone => return index,
                _ => (channel.is_alone, new.is_alone) = (true, true),
            }
        }
        self.channels.push(new);
        self.channels.len() - 1
    }

    fn decide(&mut self, dst: SocketAddrV4) {
        let held = self.destinations.get_mut(&dst).map(|it| it.decide(&self.options));
        for (source_addr, Held { at, payload, wire_len }) in held.into_iter().flatten() {
            let (src, At { role, recv_ns, .. }, payload) =
                (SocketAddrV4::new(source_addr, 0), at, &*payload);
            let (stamp_kind, ttl, drops_before) = Default::default();
            self.datagram(&Datagram {
                recv_ns,
                stamp_kind,
                src,
                dst,
                role,
                protocol: dz_wire::Protocol::DOUBLEZERO,
                ttl,
                payload,
                wire_len,
                drops_before,
            });
        }
    }

    /// Nothing was watched for a while before the next datagram.
    fn blind(&mut self) {
        self.channels.iter_mut().for_each(Channel::blind);
    }

    fn decide_all(&mut self) {
        let destinations: Vec<_> = self.destinations.keys().copied().collect();
        destinations.into_iter().for_each(|dst| self.decide(dst));
    }

    /// The input has ended.
    pub fn finish(mut self) -> Judgement {
        self.decide_all();
        let instances = self.channels.iter_mut().flat_map(|channel| {
            channel.finish(&self.options);
            let found = channel.tallies.by_role.each_mut().map(|tally| tally.drain());
            describe(channel, found)
        });
        Judgement { instances: instances.collect(), refused: self.refused }
    }

    /// Between objects: what is new since the last call, as if the input ended here.
    ///
    /// So a violation is reported with the object that holds it even while it waits behind a gap
    /// or in a journal, and is not counted again when its turn comes.
    pub fn take(&mut self) -> Judgement {
        // A vote cannot be reported ahead, since it decides which channels there are.
        self.decide_all();
        let mut instances = Vec::new();
        for channel in &mut self.channels {
            let mut ended = channel.clone();
            ended.finish(&self.options);
            let found = [0, 1, 2]
                .map(|role| channel.tallies.by_role[role].report(&mut ended.tallies.by_role[role]));
            instances.extend(
                describe(channel, found)
                    .into_iter()
                    .filter(|it| it.datagrams > 0 || !it.findings.is_empty()),
            );
            channel.instances.iter_mut().flatten().for_each(|seen| seen.datagrams = 0);
        }
        Judgement { instances, refused: std::mem::take(&mut self.refused) }
    }
}

fn describe(channel: &Channel, found: [BTreeMap<Rule, Finding>; 3]) -> Vec<InstanceFindings> {
    let Name { source_addr, group_addr, channel_id, magic } = channel.name;
    let roles = channel.instances.map(|it| it.is_some());
    let each = PortRole::ALL.into_iter().zip(channel.instances).zip(found);
    let each = each.filter_map(|((role, seen), findings)| {
        let Seen { dst_port, datagrams, seqs } = seen?;
        let (instance, feed) =
            (ChannelInstance { source_addr, channel_id, dst_port }, Feed::from_magic(magic));
        Some(InstanceFindings {
            instance,
            group_addr,
            role,
            feed,
            roles,
            datagrams,
            seqs,
            findings,
        })
    });
    each.collect()
}

impl Observer for Judge {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if !datagram.protocol.is_meant_as_doublezero() {
            return;
        }
        let channel_id = Header::new(datagram.payload).map_or(0, Header::channel_id);
        let key = (*datagram.src.ip(), datagram.dst, channel_id, datagram.role);
        if self.latest.is_none_or(|(latest, _)| latest != key) {
            let Some(index) = self.index.get(&key) else { return self.admit(key, datagram) };
            self.latest = Some((key, *index));
        }
        if let Some((_, (index, role))) = self.latest {
            self.channels[index].take(datagram, role, &self.options);
        }
    }

    fn note(&mut self, note: &Note) {
        if note.blind_from_ns().is_some() {
            self.blind();
        }
    }
}
