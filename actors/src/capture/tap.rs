//! One ring of one feed (or its sockets), across every device that it is attached to in turn.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, TryLockError};
use std::time::{Duration, Instant};

use dz_runtime::Inbox;
use dz_storage::Framing;
use dz_wire::Cause;
use enumset::{EnumSet, EnumSetType};

use super::delivery::{Account, Delivery, TapReport};
use super::filter;
use super::host_notes::HostNotes;
use super::ring_intake::RingIntake;
use super::sink::{Drained, LINGER, Now, Sink};
use super::socket_intake::SocketIntake;
use super::undeclared::{Next, UndeclaredLosses};
use crate::health::Health;

/// A packet that passed the filter just before it was closed is in the ring well within this.
const IN_FLIGHT: Duration = Duration::from_millis(5);
/// From its stamp until a packet is in the ring, on all but a starved CPU.
const STAMP_TO_RING: Duration = Duration::from_millis(10);
const RETIRE_LIMIT: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_millis(90);

pub(super) enum Intake {
    Ring(RingIntake),
    Sockets(SocketIntake),
}

/// What a link and the host watch tell the taps. Times are Unix nanoseconds.
pub(super) enum Event {
    Attached {
        intake: Box<Intake>,
        framing: Framing,
        local_addr: Option<Ipv4Addr>,
        at_ns: u64,
    },
    /// The device is gone or down.
    Detached(Outage),
    CarrierLost(Outage),
    CarrierBack {
        at_ns: u64,
    },
    /// The NIC below the device is down, or the tunnel's address is gone.
    UnderlayLost(Outage),
    UnderlayBack {
        at_ns: u64,
    },
    Mtu(u32),
}

/// What is out of order. A blind interval lasts until none is.
#[derive(Debug, EnumSetType)]
enum Failed {
    Device,
    Underlay,
}

/// When sight was lost, as far as the link can tell.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outage {
    /// The device was last seen working.
    pub seen_ns: u64,
    /// It was still on when it was noticed, so every packet so far came before it. Otherwise some
    /// may have come after.
    pub is_ongoing: bool,
}

impl Outage {
    fn since(seen_ns: u64) -> Self {
        Self { seen_ns, is_ongoing: true }
    }

    fn began_ns(self, latest_packet_ns: u64) -> u64 {
        if self.is_ongoing { self.seen_ns.max(latest_packet_ns) } else { self.seen_ns }
    }
}

pub(crate) struct Tap {
    events: Inbox<Event>,
    /// An event that could not be acted on yet.
    deferred: Option<Event>,
    intake: Option<Box<Intake>>,
    /// The intake takes nothing new: since when, and when sight was lost.
    retiring: Option<(Instant, Outage)>,
    /// Packets handed on when the request to stop came.
    stopping: Option<u64>,
    /// Rises whenever [`Self::descriptors`] would change.
    generation: u64,
    account: Account,
    failed: EnumSet<Failed>,
    /// The first of a feed's taps writes them for all.
    host_notes: Option<HostNotes>,
    feed_latest_ns: Arc<AtomicU64>,
    shared: Arc<Mutex<TapReport>>,
    reported: (Instant, u64),
    rate_mark: (Instant, u64),
}

impl Tap {
    pub(super) fn new(
        ring: u16,
        events: Inbox<Event>,
        host_notes: Option<HostNotes>,
        feed_latest_ns: Arc<AtomicU64>,
        health: Health,
    ) -> Self {
        let now = Now::read();
        let (ring_fill, datagrams_per_second, blind_ns, blind_since_ns, drained) =
            Default::default();
        let report = TapReport {
            health,
            ring_fill,
            datagrams_per_second,
            blind_ns,
            blind_since_ns,
            packets: 0,
            drained,
        };
        let (undeclared, latest_ns) = (UndeclaredLosses::new(ring), now.wall_ns);
        Self {
            events,
            deferred: None,
            intake: None,
            retiring: None,
            stopping: None,
            generation: 0,
            failed: EnumSet::empty(),
            host_notes,
            feed_latest_ns,
            shared: Arc::new(Mutex::new(report.clone())),
            account: Account { undeclared, report, latest_ns, packets: 0, full_since: None },
            reported: (now.instant, 0),
            rate_mark: (now.instant, 0),
        }
    }

    pub fn shared_report(&self) -> Arc<Mutex<TapReport>> {
        self.shared.clone()
    }

    pub fn health(&self) -> &Health {
        &self.account.report.health
    }

    /// Packets handed on or discarded so far.
    pub fn packets(&self) -> u64 {
        self.account.packets
    }

    /// The stamp of the latest packet that was handed on.
    pub fn latest_ns(&self) -> u64 {
        self.account.latest_ns
    }

    /// After a turn that began at `now`: packets still to come will be stamped later than this.
    pub fn passed_ns(&self, drained: Drained, now: Now) -> u64 {
        let out_of_sight = match self.intake.as_deref() {
            _ if drained != Drained::Empty => return self.account.latest_ns,
            Some(Intake::Ring(intake)) if intake.ring.has_begun_next() => LINGER,
            _ => STAMP_TO_RING,
        };
        self.account.latest_ns.max(now.wall_ns - out_of_sight.as_nanos() as u64)
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Readable when there are packets.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match self.intake.as_deref() {
            Some(Intake::Ring(intake)) => vec![intake.ring.as_fd()],
            Some(Intake::Sockets(intake)) => {
                intake.ports.iter().map(|it| it.member.socket.as_fd()).collect()
            }
            None => Vec::new(),
        }
    }

    /// Whether it is between devices, and so should be looked at more often.
    pub fn is_unsettled(&self) -> bool {
        self.intake.is_none() || self.retiring.is_some()
    }

    fn is_listening(&self) -> bool {
        !self.is_unsettled() && self.account.undeclared.is_empty()
    }

    /// Nothing is seen from `from_ns` until the next attachment.
    pub fn blind_from(&mut self, from_ns: u64) {
        self.fail(Failed::Device, from_ns);
    }

    fn fail(&mut self, what: Failed, from_ns: u64) {
        self.failed.insert(what);
        self.open_blindness(from_ns);
    }

    fn recover(&mut self, what: Failed, at_ns: u64, now: Now) {
        self.failed.remove(what);
        self.end_blindness(at_ns, now);
    }

    fn open_blindness(&mut self, from_ns: u64) {
        self.account.undeclared.open(Cause::Blind, from_ns);
        self.account.report.blind_since_ns.get_or_insert(from_ns);
    }

    fn end_blindness(&mut self, at_ns: u64, now: Now) {
        if !self.failed.is_empty() {
            return;
        }
        self.account.undeclared.end_blindness(at_ns, now);
        let report = &mut self.account.report;
        report.blind_ns +=
            report.blind_since_ns.take().map_or(0, |since| at_ns.saturating_sub(since));
    }

    /// What the sink took after `kept_ns` may not have been kept.
    pub fn lost_since(&mut self, kept_ns: u64, now: Now) {
        self.open_blindness(kept_ns);
        self.end_blindness(now.wall_ns, now);
    }

    /// Takes nothing new from here on. It is finished once what is queued has been handed on.
    pub fn stop(&mut self, now: Now) {
        if self.stopping.is_none() {
            self.stopping = Some(self.account.packets);
            self.retire(Outage::since(now.wall_ns), now);
        }
    }

    pub fn is_finished(&self) -> bool {
        let has_said_all = self.host_notes.as_ref().is_none_or(HostNotes::is_finished);
        self.stopping.is_some()
            && self.intake.is_none()
            && self.account.undeclared.is_empty()
            && has_said_all
    }

    fn retire(&mut self, outage: Outage, now: Now) {
        // On a device that is gone these can fail, and nothing can arrive anyway.
        match self.intake.as_deref() {
            Some(Intake::Ring(intake)) => {
                drop(intake.ring.socket().set_filter(filter::reject_all()))
            }
            Some(Intake::Sockets(intake)) => {
                intake.ports.iter().for_each(|it| drop(it.member.leave()))
            }
            None => return,
        }
        self.retiring.get_or_insert((now.instant, outage));
    }

    /// Moves what is waiting into `sink`.
    pub fn turn<S: Sink>(&mut self, sink: &mut S, now: Now) -> io::Result<Drained> {
        while self.retiring.is_none()
            && let Some(event) = self.deferred.take().or_else(|| self.events.try_next())
        {
            self.deferred = self.apply(event, sink, now);
            if self.deferred.is_some() {
                break;
            }
        }
        let packets = self.account.packets;
        let mut delivery = Delivery { account: &mut self.account, sink, now };
        let drained = match self.intake.as_deref_mut() {
            Some(Intake::Ring(intake)) => intake.drain(&mut delivery)?,
            Some(Intake::Sockets(intake)) => intake.drain(&mut delivery)?,
            None => Drained::Empty,
        };
        let finished_retiring = match (self.retiring, self.intake.as_deref_mut()) {
            (Some((since, _)), Some(intake)) => {
                intake.try_finish(drained, now.instant - since, &mut delivery)?
            }
            _ => false,
        };
        if let Some((_, outage)) = self.retiring.take_if(|_| finished_retiring) {
            (self.intake, self.generation) = (None, self.generation + 1);
            // A stop is followed by the next run's declaration, not by this one's.
            if self.stopping.is_none() {
                self.blind_from(outage.began_ns(self.account.latest_ns));
            }
        }

        let next = match drained {
            _ if self.stopping.is_some() && self.intake.is_none() => Next::End(now),
            Drained::Empty => Next::Quiet(now),
            Drained::Busy | Drained::Blocked => Next::Unknown,
        };
        if self.account.undeclared.pending {
            Delivery { account: &mut self.account, sink, now }.declare(next);
        }
        if self.is_listening() {
            sink.listening();
        }
        if self.account.packets != packets {
            self.feed_latest_ns.store(self.account.latest_ns, Relaxed);
        }
        if let Some(notes) = &mut self.host_notes {
            notes.turn(next, self.account.latest_ns, now.instant, sink);
        }
        if now.instant >= self.reported.0 + REPORT_EVERY {
            self.report(now.instant);
        }
        Ok(drained)
    }

    /// Hands `event` back if it has to wait.
    fn apply(&mut self, event: Event, sink: &mut impl Sink, now: Now) -> Option<Event> {
        match event {
            // The message that the previous device had gone was dropped.
            Event::Attached { .. } if self.intake.is_some() => {
                self.retire(Outage::since(0), now);
                return Some(event);
            }
            Event::Attached { framing, local_addr, .. }
                if sink.attached(framing, local_addr).is_err() =>
            {
                return Some(event);
            }
            Event::Attached { intake, at_ns, .. } => {
                (self.intake, self.generation) = (Some(intake), self.generation + 1);
                self.recover(Failed::Device, at_ns, now);
                if self.stopping.is_some() {
                    self.retire(Outage::since(now.wall_ns), now);
                }
            }
            Event::Detached(outage) => self.retire(outage, now),
            Event::CarrierLost(outage) => self.blind_from(outage.began_ns(self.account.latest_ns)),
            Event::CarrierBack { at_ns } => self.recover(Failed::Device, at_ns, now),
            Event::UnderlayLost(outage) => {
                self.fail(Failed::Underlay, outage.began_ns(self.account.latest_ns))
            }
            Event::UnderlayBack { at_ns } => self.recover(Failed::Underlay, at_ns, now),
            Event::Mtu(mtu) => {
                if let Some(Intake::Ring(intake)) = self.intake.as_deref_mut() {
                    intake.set_mtu(mtu);
                }
            }
        }
        None
    }

    /// Copies the report out, unless a reader holds it.
    pub fn report(&mut self, now: Instant) {
        let Account { report, packets, .. } = &mut self.account;
        if let elapsed @ 1.0.. = (now - self.rate_mark.0).as_secs_f64() {
            report.datagrams_per_second = (*packets - self.rate_mark.1) as f64 / elapsed;
            self.rate_mark = (now, *packets);
            if let Some(Intake::Sockets(intake)) = self.intake.as_deref_mut() {
                intake.poll_drops();
            }
        }
        report.packets = *packets;
        report.drained = self.stopping.map_or(0, |before| *packets - before);
        report.ring_fill = match self.intake.as_deref() {
            Some(Intake::Ring(intake)) => intake.fill(),
            _ => 0.0,
        };
        let Ok(mut shared) = self.shared.try_lock() else { return };
        // The instance table is large, and changes only with a packet.
        if *packets != self.reported.1 {
            shared.health.instances.clone_from(&report.health.instances);
        }
        shared.health.counters.clone_from(&report.health.counters);
        (shared.ring_fill, shared.datagrams_per_second) =
            (report.ring_fill, report.datagrams_per_second);
        (shared.blind_ns, shared.blind_since_ns) = (report.blind_ns, report.blind_since_ns);
        (shared.packets, shared.drained) = (report.packets, report.drained);
        self.reported = (now, *packets);
    }

    /// The last report. False if a reader holds it.
    pub fn try_to_report_finally(&mut self, now: Instant) -> bool {
        self.report(now);
        let shared = self.shared.try_lock();
        let is_held = matches!(shared, Err(TryLockError::WouldBlock));
        shared.into_iter().for_each(|mut shared| shared.clone_from(&self.account.report));
        !is_held
    }
}

impl Intake {
    /// True once a retiring intake has handed on or written off all that it received.
    fn try_finish<S: Sink>(
        &mut self,
        drained: Drained,
        retiring_for: Duration,
        delivery: &mut Delivery<'_, S>,
    ) -> io::Result<bool> {
        let exhausted = match self {
            _ if retiring_for < IN_FLIGHT => false,
            Self::Ring(intake) => intake.is_exhausted()?,
            Self::Sockets(_) => drained == Drained::Empty,
        };
        // Only a block that the kernel never hands over is given up; a backlog is worked off.
        let finished = exhausted || (retiring_for >= RETIRE_LIMIT && drained == Drained::Empty);
        match self {
            Self::Ring(intake) if finished => intake.write_off(delivery),
            Self::Sockets(intake) if finished => intake.write_off(delivery)?,
            _ => {}
        }
        Ok(finished)
    }
}
