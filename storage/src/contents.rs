//! Counts an object's content for its manifest: while writing it, and again to verify it.

use dz_wire::packet::{Inspection, Link, Udp};
use dz_wire::{Cause, ChannelInstance, Envelope, Loss, Protocol, Reassembler};
use foldhash::HashMap;

use crate::InstanceCoverage;

const INSTANCES_MAX: usize = 4096;
const LOSSES_MAX: usize = 1024;

#[derive(Default)]
pub(crate) struct Contents {
    /// By port role.
    pub packets: [u64; 3],
    /// The least and greatest receive time.
    pub span: Option<(u64, u64)>,
    pub losses: Vec<Loss>,
    pub payloads: Payloads,
    pub corrupt: u64,
    /// Manifests before format 2 count each UDP packet as one sound datagram.
    pub takes_packets_whole: bool,
    fragments: Reassembler,
}

#[derive(Default)]
pub(crate) struct Payloads {
    pub bytes: u64,
    pub short: u64,
    pub unlisted: u64,
    pub protocol: Protocol,
    instances: Vec<InstanceCoverage>,
    index: HashMap<ChannelInstance, usize>,
    latest: usize,
}

impl Contents {
    pub fn of(protocol: Protocol) -> Self {
        Self { payloads: Payloads { protocol, ..Default::default() }, ..Default::default() }
    }

    #[inline]
    pub fn packet(&mut self, role: usize, recv_ns: u64, frame: &[u8], inspection: Inspection) {
        self.packets[role] += 1;
        let (least, greatest) = self.span.unwrap_or((recv_ns, recv_ns));
        self.span = Some((least.min(recv_ns), greatest.max(recv_ns)));
        let Some(ip) = Link::Ethernet.ipv4(frame) else { return };
        self.fragments.push(ip, recv_ns, inspection, |udp, inspection| match inspection {
            _ if self.takes_packets_whole => self.payloads.add(udp),
            Inspection::BadChecksum => self.corrupt += 1,
            _ => {
                let datagrams =
                    udp.datagrams(self.payloads.protocol, inspection == Inspection::OverMtu);
                datagrams.for_each(|udp| self.payloads.add(udp));
            }
        });
    }

    /// Lists `loss`. Once the list is full it widens an entry instead, so totals stay exact.
    pub fn loss(&mut self, loss: &Loss) {
        let full = self.losses.len() >= LOSSES_MAX;
        let alike = |other: &&mut Loss| (other.cause, other.role) == (loss.cause, loss.role);
        let same_blindness = |other: &Loss| {
            loss.cause == Cause::Blind && loss.from_ns <= other.to_ns && other.from_ns <= loss.to_ns
        };
        match self.losses.iter_mut().rev().find(alike) {
            Some(latest) if full || same_blindness(latest) => latest.absorb(loss),
            _ => self.losses.push(*loss),
        }
    }

    pub fn total(&self, counts: impl Fn(&Loss) -> bool) -> u64 {
        let counted = self.losses.iter().filter(|loss| counts(loss)).filter_map(|loss| loss.count);
        counted.fold(0, u64::saturating_add)
    }
}

impl Payloads {
    #[inline]
    fn add(&mut self, udp: Udp<'_>) {
        self.bytes += udp.payload.len() as u64;
        let datagram = udp.received(0, Default::default(), Default::default(), self.protocol, 0);
        // Manifests have always called a DoubleZero header short unless all of it is there.
        let is_whole = !self.protocol.is_doublezero() || datagram.header().is_some();
        datagram.with_envelope(
            #[inline(always)]
            |envelope| match envelope.filter(|_| is_whole) {
                Some(envelope) => self.cover(envelope),
                None => self.short += 1,
            },
        );
    }

    #[inline(always)]
    fn cover(&mut self, envelope: &Envelope) {
        let instance = envelope.instance();
        if self.instances.get(self.latest).is_none_or(|latest| latest.instance() != instance) {
            let Some(index) = self.find(instance, envelope.seq) else { return self.unlisted += 1 };
            self.latest = index;
        }
        let (coverage, reset_count) = (&mut self.instances[self.latest], envelope.session as u8);
        coverage.last_seq = envelope.seq.wrapping_add(envelope.count.into()).wrapping_sub(1);
        coverage.count += 1;
        if let Err(at) = coverage.reset_counts_seen.binary_search(&reset_count) {
            coverage.reset_counts_seen.insert(at, reset_count);
        }
    }

    fn find(&mut self, instance: ChannelInstance, first_seq: u64) -> Option<usize> {
        let known = self.index.get(&instance).copied();
        if known.is_some() || self.instances.len() == INSTANCES_MAX {
            return known;
        }
        self.index.insert(instance, self.instances.len());
        self.instances.push(InstanceCoverage {
            source: instance.source_addr,
            channel_id: instance.channel_id,
            dst_port: instance.dst_port,
            first_seq,
            last_seq: 0,
            count: 0,
            reset_counts_seen: Vec::new(),
        });
        Some(self.instances.len() - 1)
    }

    pub fn instances(&self) -> Vec<InstanceCoverage> {
        let mut sorted = self.instances.clone();
        sorted.sort_by_key(InstanceCoverage::instance);
        sorted
    }
}
