//! Sends datagrams on a device at the times that a schedule gives them.

use std::io;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dz_analysis::incident::{Distribution, Schedule};
use dz_wire::Datagram;

use crate::capture::Device;
use crate::sender::{BATCH, Sender};

/// A sleep overshoots by about this much, so the end of each wait is spun.
const SPIN_NS: u64 = 120_000;
/// Batches between looks for a request to stop, while nothing sleeps.
const BATCHES_UNWATCHED: u64 = 64;

/// What a [`Replayer`] sent.
#[derive(Clone, Debug, Default)]
pub struct Replayed {
    pub datagrams: u64,
    /// Of payload.
    pub bytes: u64,
    /// From the first datagram's turn until the last was with the device.
    pub elapsed_ns: u64,
    /// How long after its time each was with the device. Empty at top speed.
    pub lateness: Distribution,
}

/// `W` waits for up to the given time, and returns true if the replay should stop.
pub struct Replayer<W> {
    sender: Sender,
    schedule: Schedule,
    wait: W,
    limit_ns: u64,
    started: Option<Instant>,
    /// When each queued datagram was due.
    queued: Vec<Option<u64>>,
    batches: u64,
    sent: Replayed,
}

impl<W: FnMut(Duration) -> bool> Replayer<W> {
    /// Refuses a device that may lead to live subscribers, unless `allow_live`. Nothing is sent
    /// later than `limit_ns` after the first datagram.
    pub fn open(
        interface: &str,
        allow_live: bool,
        (schedule, limit_ns): (Schedule, u64),
        wait: W,
    ) -> anyhow::Result<Self> {
        let device = Device::named(interface)?;
        let is_private = device.hardware_type == libc::ARPHRD_LOOPBACK
            || matches!(&*device.kind, "veth" | "tun");
        ensure!(
            is_private || allow_live,
            "{interface} is not a loopback, veth or tun device, so live subscribers could take \
             these old prices for new; pass --allow-live if none can"
        );
        ensure!(device.is_up(), "{interface} is down; run `ip link set {interface} up`");
        ensure!(device.has_carrier(), "{interface} has no carrier; bring its other end up");
        let sender = Sender::on(&device).context("sending needs root, or CAP_NET_RAW")?;
        let (started, queued, batches, sent) = Default::default();
        Ok(Self { sender, schedule, wait, limit_ns, started, queued, batches, sent })
    }

    /// Waits for the datagram's turn. All that are due go out in one system call.
    #[inline]
    pub fn send(&mut self, datagram: &Datagram<'_>) -> io::Result<ControlFlow<()>> {
        self.started.get_or_insert_with(Instant::now);
        let due_ns = self.schedule.due_ns(datagram.recv_ns);
        let is_early = due_ns.is_some_and(|it| it > self.sent.elapsed_ns);
        if is_early || self.queued.len() == BATCH {
            self.flush()?;
            if self.stops_before(due_ns.unwrap_or(0)) {
                return Ok(ControlFlow::Break(()));
            }
        }
        self.sender.datagram(datagram)?;
        self.queued.push(due_ns);
        self.sent.datagrams += 1;
        self.sent.bytes += datagram.payload.len() as u64;
        Ok(ControlFlow::Continue(()))
    }

    pub fn finish(mut self) -> io::Result<Replayed> {
        self.flush()?;
        Ok(self.sent)
    }

    fn now_ns(&self) -> u64 {
        self.started.map_or(0, |it| it.elapsed().as_nanos() as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.queued.is_empty() {
            return Ok(());
        }
        self.sender.flush()?;
        (self.sent.elapsed_ns, self.batches) = (self.now_ns(), self.batches + 1);
        for due_ns in self.queued.drain(..).flatten() {
            self.sent.lateness.record(self.sent.elapsed_ns.saturating_sub(due_ns) as i64);
        }
        Ok(())
    }

    /// Waits until `due_ns`, unless the replay ends first.
    fn stops_before(&mut self, due_ns: u64) -> bool {
        let now_ns = self.sent.elapsed_ns;
        if due_ns.max(now_ns) >= self.limit_ns {
            return true;
        }
        if self.batches.is_multiple_of(BATCHES_UNWATCHED) && (self.wait)(Duration::ZERO) {
            return true;
        }
        let mut left_ns = due_ns.saturating_sub(now_ns);
        while left_ns > 0 {
            if left_ns > SPIN_NS && (self.wait)(Duration::from_nanos(left_ns - SPIN_NS)) {
                return true;
            }
            std::hint::spin_loop();
            left_ns = due_ns.saturating_sub(self.now_ns());
        }
        false
    }
}
