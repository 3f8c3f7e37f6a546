//! Reads a feed's sockets, one for each port role, and merges them by receive time.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dz_storage::pcapng::{FALLBACK_COMMENT, PacketBlock};
use dz_wire::packet::{Inspection, Udp};
use dz_wire::{Cause, PortRole, StampKind};

use super::delivery::Delivery;
use super::sink::{Captured, Drained, Sink};
use super::snmp::Snmp;
use super::sockets::{Batch, Member, Received};

/// After this many, the actor's other feeds and its disk have a turn.
const BATCHES_PER_TURN: usize = 32;
/// While a queue overflows, every datagram brings news of drops, and a reading is dear.
const OVERFLOW_READ_EVERY: Duration = Duration::from_millis(10);

/// Tells which of a socket's drops were for bad checksums. The socket counts them with its
/// overflows, and only the namespace counts them apart.
struct ChecksumErrors {
    snmp: Snmp,
    /// The namespace's total, as far as it is of no further concern to this socket.
    settled: u64,
    /// When a reading last found none.
    none_at: Option<Instant>,
}

impl ChecksumErrors {
    fn open() -> io::Result<Self> {
        let snmp = Snmp::open()?;
        Ok(Self { settled: snmp.read()?.udp_checksum_errors, snmp, none_at: None })
    }

    fn total(&self) -> u64 {
        self.snmp.read().map_or(self.settled, |it| it.udp_checksum_errors)
    }

    /// Another socket's error can pass for ours, which withholds a verdict and falsifies none.
    fn among(&mut self, drops: u64, now: Instant) -> u64 {
        if self.none_at.is_some_and(|at| now < at + OVERFLOW_READ_EVERY) {
            return 0;
        }
        let errors = self.total().saturating_sub(self.settled).min(drops);
        self.settled += errors;
        self.none_at = (errors == 0).then_some(now);
        errors
    }
}

pub(super) struct Port {
    pub member: Arc<Member>,
    role: PortRole,
    dst: SocketAddrV4,
    batch: Batch,
    next: usize,
    /// When the batch was read: the stamp of last resort.
    read_ns: u64,
    /// When the socket was found empty, if the latest read found it so.
    empty_at_ns: Option<u64>,
    /// The kernel's drop counter as far as it has been declared. A new socket's is 0.
    declared: u32,
    checksum_errors: Option<ChecksumErrors>,
}

impl Port {
    pub fn new(member: Arc<Member>, role: PortRole, dst: SocketAddrV4) -> io::Result<Self> {
        let (batch, checksum_errors) = (Batch::new()?, ChecksumErrors::open().ok());
        let (next, read_ns, empty_at_ns, declared) = Default::default();
        Ok(Self { member, role, dst, batch, next, read_ns, empty_at_ns, declared, checksum_errors })
    }

    fn head(&self) -> Option<&Received> {
        self.batch.received.get(self.next)
    }

    fn head_ns(&self) -> Option<u64> {
        self.head().map(|head| head.stamp_ns.unwrap_or(self.read_ns))
    }

    fn declare<S: Sink>(&mut self, drops: u32, delivery: &mut Delivery<'_, S>) {
        // A datagram queued before the counter was last polled states less than was declared.
        if let more @ 1..=0x7FFF_FFFF = drops.wrapping_sub(self.declared) {
            let errors = self.checksum_errors.as_mut();
            let corrupt = errors.map_or(0, |it| it.among(more.into(), delivery.now.instant));
            // Those are declared with the host's counters.
            delivery.health().counters.roles[self.role as usize].corrupt += corrupt;
            delivery.lost(Cause::Socket, Some(self.role), u64::from(more) - corrupt);
            self.declared = drops;
        }
    }

    fn receive(&mut self) -> io::Result<()> {
        (self.next, self.read_ns) = (0, dz_runtime::wall_ns());
        self.batch.receive(&self.member.socket)?;
        self.empty_at_ns = self.head().is_none().then_some(self.read_ns);
        Ok(())
    }

    fn refill<S: Sink>(&mut self, delivery: &mut Delivery<'_, S>) -> io::Result<()> {
        let was_empty = self.empty_at_ns.is_some();
        self.receive()?;
        if self.head().is_none() && !was_empty {
            // Drops that are counted before the queue is seen empty came after all that it held.
            let drops = self.member.drops()?;
            if drops != self.declared {
                self.receive()?;
                self.declare(self.head().map_or(drops, |head| head.drops), delivery);
            }
        }
        self.declare(self.head().map_or(self.declared, |head| head.drops), delivery);
        Ok(())
    }

    /// False if the datagram must stay in the batch.
    #[inline]
    fn deliver<S: Sink>(&mut self, recv_ns: u64, delivery: &mut Delivery<'_, S>) -> bool {
        let Received { src, dst, stamp_ns, ttl, len, .. } = self.batch.received[self.next];
        if dst.is_some_and(|dst| dst != *self.dst.ip()) {
            delivery.health().counters.foreign_group += 1;
        } else {
            let payload = self.batch.payload(self.next);
            let udp = Udp { src, dst: self.dst, ttl, payload, wire_len: len as u32 };
            let (stamp_kind, comment) = match stamp_ns {
                Some(_) => (StampKind::KernelSoftware, None),
                None => (StampKind::ApplicationFallback, Some(FALLBACK_COMMENT)),
            };
            let (role, head) = (self.role, &udp.synthesised_headers());
            let block = PacketBlock {
                role,
                recv_ns,
                head,
                body: payload,
                cut: 0,
                drops_before: 0,
                comment,
            };
            let (udp, inspection) = (Some(udp), Inspection::Passed);
            if !delivery.packet(&Captured { block, stamp_kind, udp, fragment: None, inspection }) {
                return false;
            }
        }
        self.next += 1;
        self.declare(self.head().map_or(self.declared, |head| head.drops), delivery);
        true
    }
}

pub(super) struct SocketIntake {
    pub ports: Vec<Port>,
}

impl SocketIntake {
    pub fn drain<S: Sink>(&mut self, delivery: &mut Delivery<'_, S>) -> io::Result<Drained> {
        for _ in 0..BATCHES_PER_TURN {
            for port in self.ports.iter_mut().filter(|port| port.head().is_none()) {
                port.refill(delivery)?;
            }
            // A socket that was empty may since have received something earlier than a head.
            let horizon_ns = self.ports.iter().filter_map(|port| port.empty_at_ns).min();
            let has_waited = |port: &Port| horizon_ns.is_none_or(|ns| ns >= port.read_ns);
            loop {
                let heads = self.ports.iter_mut().filter_map(|port| Some((port.head_ns()?, port)));
                let Some((recv_ns, port)) = heads.min_by_key(|(recv_ns, _)| *recv_ns) else {
                    return Ok(Drained::Empty);
                };
                // Had the clock stepped back, the horizon would never reach the stamp.
                let stepped = horizon_ns.is_some_and(|ns| ns.abs_diff(port.read_ns) > 1_000_000);
                if horizon_ns.is_some_and(|ns| recv_ns > ns) && !has_waited(port) && !stepped {
                    break;
                }
                if !port.deliver(recv_ns, delivery) {
                    return Ok(Drained::Blocked);
                }
                if port.head().is_none() {
                    break;
                }
            }
        }
        Ok(Drained::Busy)
    }

    /// Once the queues are empty for good: declares the drops that no datagram has stated.
    pub fn write_off<S: Sink>(&mut self, delivery: &mut Delivery<'_, S>) -> io::Result<()> {
        self.ports
            .iter_mut()
            .try_for_each(|port| port.member.drops().map(|drops| port.declare(drops, delivery)))
    }

    /// Declares drops on sockets that have been idle, such as datagrams larger than the buffer.
    pub fn poll_drops(&mut self) {
        self.ports.iter_mut().for_each(|port| port.empty_at_ns = None);
        let Some(total) = self.ports[0].checksum_errors.as_ref().map(ChecksumErrors::total) else {
            return;
        };
        for port in &mut self.ports {
            // With no drop left to explain, the errors so far were other sockets'.
            let is_explained = port.member.drops().is_ok_and(|drops| drops == port.declared);
            if let Some(errors) = port.checksum_errors.as_mut().filter(|_| is_explained) {
                errors.settled = total;
            }
        }
    }
}
