//! What the sequence header says about a feed's health, in plain counters owned by one thread.

mod histogram;
mod instances;
mod missing;

use std::net::Ipv4Addr;

use dz_wire::packet::Udp;
use dz_wire::protocol::Fitness;
use dz_wire::{
    Cause, DATAGRAM_CAP, Datagram, Envelope, HEADER_LEN, PortRole, Protocol, SECOND, StampKind,
};

use crate::FeedSettings;
pub use histogram::Histogram;
pub use instances::{EraHealth, InstanceHealth, Instances};
pub(crate) use missing::StayMissing;

const LATENCY_MAX_NS: u64 = 10 * SECOND;
/// Distinct magics, and schema versions, that get a series of their own.
const VALUES_MAX: usize = 16;
const HEARTBEAT_LEN: u32 = 40;

#[derive(Clone, Debug)]
pub struct Health {
    pub counters: Counters,
    pub instances: Instances,
    expected_sources: Vec<Ipv4Addr>,
    protocol: Protocol,
    /// By role.
    fitness: [Fitness; 3],
}

#[derive(Clone, Debug)]
pub struct Counters {
    /// In the order of [`PortRole::ALL`].
    pub roles: [RoleCounters; 3],
    pub magics: ValueCounts,
    pub schema_versions: ValueCounts,
    pub ring_drops: u64,
    pub writer_drops: u64,
    pub unexpected_source: u64,
    pub unexpected_role: u64,
    pub foreign_group: u64,
    pub over_mtu: u64,
    /// Packets in which offload had joined several datagrams.
    pub joined: u64,
    pub latest_ns: u64,
}

#[derive(Clone, Debug)]
pub struct RoleCounters {
    pub configured: bool,
    pub datagrams: u64,
    pub bytes: u64,
    pub latest_ns: u64,
    pub socket_drops: u64,
    /// Had bad checksums, and count nowhere else.
    pub corrupt: u64,
    pub fallback_stamps: u64,
    pub short: u64,
    /// Not of the feed's protocol.
    pub unfit: u64,
    pub declared_over_cap: u64,
    pub declared_under_header: u64,
    pub declared_exceeds_received: u64,
    pub declared_below_received: u64,
    pub latency: Histogram,
    pub latency_of_fallback: u64,
    pub latency_negative: u64,
    pub latency_implausible: u64,
}

/// Datagrams by the value of one header field, with bounded cardinality.
#[derive(Clone, Debug, Default)]
pub struct ValueCounts {
    pub values: Vec<(u16, u64)>,
    pub other: u64,
}

impl ValueCounts {
    #[inline]
    pub fn add(&mut self, value: u16, count: u64) {
        let has_room = self.values.len() < VALUES_MAX;
        match self.values.iter_mut().find(|(known, _)| *known == value) {
            Some((_, total)) => *total += count,
            None if has_room => self.values.push((value, count)),
            None => self.other += count,
        }
    }
}

impl Counters {
    pub fn datagrams(&self) -> u64 {
        self.roles.iter().map(|role| role.datagrams).sum()
    }

    pub fn socket_drops(&self) -> u64 {
        self.roles.iter().map(|role| role.socket_drops).sum()
    }
}

impl Health {
    pub fn new(feed: &FeedSettings) -> Self {
        let role = |role| RoleCounters {
            configured: feed.ports.iter().any(|(it, _)| *it == role),
            datagrams: 0,
            bytes: 0,
            latest_ns: 0,
            socket_drops: 0,
            corrupt: 0,
            fallback_stamps: 0,
            short: 0,
            unfit: 0,
            declared_over_cap: 0,
            declared_under_header: 0,
            declared_exceeds_received: 0,
            declared_below_received: 0,
            latency: Histogram::latency(),
            latency_of_fallback: 0,
            latency_negative: 0,
            latency_implausible: 0,
        };
        let counters = Counters {
            roles: PortRole::ALL.map(role),
            magics: ValueCounts::default(),
            schema_versions: ValueCounts { values: vec![(3, 0), (1, 0)], other: 0 },
            ring_drops: 0,
            writer_drops: 0,
            unexpected_source: 0,
            unexpected_role: 0,
            foreign_group: 0,
            over_mtu: 0,
            joined: 0,
            latest_ns: 0,
        };
        Self {
            counters,
            instances: Instances::new(feed),
            expected_sources: feed.expected_sources.clone(),
            protocol: feed.protocol,
            fitness: Default::default(),
        }
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline(always)]
    pub fn observe(&mut self, role: PortRole, recv_ns: u64, stamp_kind: StampKind, udp: &Udp<'_>) {
        let (feed, source_addr) = (&mut self.counters, *udp.src.ip());
        let counters = &mut feed.roles[role as usize];
        let fallback = stamp_kind == StampKind::ApplicationFallback;
        counters.datagrams += 1;
        counters.bytes += u64::from(udp.wire_len);
        (feed.latest_ns, counters.latest_ns) = (recv_ns, recv_ns);
        if fallback || !counters.configured {
            counters.fallback_stamps += u64::from(fallback);
            feed.unexpected_role += u64::from(!counters.configured);
        }
        if !self.expected_sources.is_empty() && !self.expected_sources.contains(&source_addr) {
            feed.unexpected_source += 1;
        }
        if !self.fitness[role as usize].admits(self.protocol, udp) {
            return counters.unfit += 1;
        }
        let datagram = udp.received(recv_ns, stamp_kind, role, self.protocol, 0);
        datagram.with_envelope(
            #[inline(always)]
            |envelope| self.observe_header(&datagram, envelope),
        );
    }

    #[inline(always)]
    fn observe_header(&mut self, datagram: &Datagram<'_>, envelope: Option<&Envelope>) {
        let Datagram { role, recv_ns, stamp_kind, wire_len, .. } = *datagram;
        let (feed, fallback) = (&mut self.counters, stamp_kind == StampKind::ApplicationFallback);
        let counters = &mut feed.roles[role as usize];
        let Some(envelope) = envelope else {
            return counters.short += u64::from(self.protocol.is_doublezero());
        };
        match envelope.send_ns.map(|send_ns| recv_ns.checked_sub(send_ns)) {
            None => {}
            _ if fallback => counters.latency_of_fallback += 1,
            Some(Some(latency @ ..=LATENCY_MAX_NS)) => counters.latency.record(latency),
            Some(Some(_)) => counters.latency_implausible += 1,
            Some(None) => counters.latency_negative += 1,
        }
        let mut heartbeat = envelope.count == 0;
        if let Some(header) = datagram.header() {
            let (declared, received) = (header.declared_len(), wire_len as usize);
            if declared != received || declared > DATAGRAM_CAP {
                counters.declared_over_cap += u64::from(declared > DATAGRAM_CAP);
                counters.declared_under_header += u64::from(declared < HEADER_LEN);
                counters.declared_exceeds_received += u64::from(declared > received);
                counters.declared_below_received += u64::from(declared < received);
            }
            feed.magics.add(header.magic(), 1);
            feed.schema_versions.add(header.schema_version().into(), 1);
            heartbeat = header.message_count() == 1 && wire_len == HEARTBEAT_LEN;
        }
        self.instances.observe(envelope, heartbeat);
    }

    pub(crate) fn count_drops(&mut self, cause: Cause, role: Option<PortRole>, count: u64) {
        *match (cause, role) {
            (Cause::Writer, _) => &mut self.counters.writer_drops,
            (_, Some(role)) => &mut self.counters.roles[role as usize].socket_drops,
            (_, None) => &mut self.counters.ring_drops,
        } += count;
    }
}
