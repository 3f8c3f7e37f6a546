//! Hands an intake's packets and losses to a sink, and keeps count of both.

use std::time::{Duration, Instant};

use dz_wire::packet::Inspection;
use dz_wire::{Cause, PortRole};

use super::sink::{Captured, Now, Sink};
use super::undeclared::{Next, UndeclaredLosses};
use crate::health::Health;

/// While a sink is full for less than this, packets wait in the ring, which is the larger buffer.
const PATIENCE: Duration = Duration::from_millis(500);

/// A tap as others see it. The tap only ever tries the lock.
#[derive(Clone)]
pub(crate) struct TapReport {
    pub health: Health,
    pub ring_fill: f64,
    pub datagrams_per_second: f64,
    /// Of intervals that are over.
    pub blind_ns: u64,
    /// When the present blind interval began.
    pub blind_since_ns: Option<u64>,
    /// Handed on or discarded.
    pub packets: u64,
    /// Packets handed on after the request to stop.
    pub drained: u64,
}

/// Where the tap is in its traffic, and what it owes.
pub(super) struct Account {
    pub undeclared: UndeclaredLosses,
    pub report: TapReport,
    /// The stamp of the latest packet that the sink took.
    pub latest_ns: u64,
    pub packets: u64,
    pub full_since: Option<Instant>,
}

/// Carries an intake's packets and losses to the sink.
pub(super) struct Delivery<'a, S> {
    pub account: &'a mut Account,
    pub sink: &'a mut S,
    pub now: Now,
}

impl<S: Sink> Delivery<'_, S> {
    /// False if the packet must be offered again later.
    #[inline(always)]
    pub fn packet(&mut self, packet: &Captured<'_>) -> bool {
        let (role, recv_ns) = (packet.block.role, packet.block.recv_ns);
        let clear =
            !self.account.undeclared.pending || self.declare(Next::Packet { role, recv_ns });
        if clear && self.sink.packet(packet).is_ok() {
            (self.account.latest_ns, self.account.full_since) = (recv_ns, None);
        } else if !self.discard() {
            return false;
        }
        self.account.packets += 1;
        if let Some(udp) = &packet.udp {
            let Captured { stamp_kind, inspection, .. } = *packet;
            let health = self.health();
            let (protocol, counters) = (health.protocol(), &mut health.counters);
            counters.over_mtu += u64::from(inspection == Inspection::OverMtu);
            if inspection == Inspection::BadChecksum {
                counters.roles[role as usize].corrupt += 1;
                return true;
            }
            let datagrams = udp.datagrams(protocol, inspection == Inspection::OverMtu);
            counters.joined += u64::from(datagrams.are_joined());
            for udp in datagrams {
                health.observe(role, recv_ns, stamp_kind, &udp);
            }
        }
        true
    }

    #[cold]
    fn discard(&mut self) -> bool {
        let full_since = *self.account.full_since.get_or_insert(self.now.instant);
        let given_up = self.now.instant >= full_since + PATIENCE;
        if given_up {
            self.lost(Cause::Writer, None, 1);
        }
        given_up
    }

    #[cold]
    pub fn declare(&mut self, next: Next) -> bool {
        self.account.undeclared.declare(next, self.sink).is_ok()
    }

    pub fn health(&mut self) -> &mut Health {
        &mut self.account.report.health
    }

    pub fn lost(&mut self, cause: Cause, role: Option<PortRole>, count: u64) {
        if count > 0 {
            self.account.undeclared.settle(cause, role, self.account.latest_ns, count, self.now);
            self.health().count_drops(cause, role, count);
        }
    }

    pub fn may_have_lost(&mut self, cause: Cause) {
        self.account.undeclared.open(cause, self.account.latest_ns);
    }

    pub fn doubt(&mut self) {
        self.account.undeclared.doubt(self.account.latest_ns);
    }
}
