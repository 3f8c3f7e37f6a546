//! Reads everything that counts drops along one ingress, for as long as that stays the same.

use std::io;

use dz_wire::{Cause, DRIVER_DELAY_NS, Loss, Unwatched};
use enumset::EnumSet;

use super::counting::{PacketCounts, Sockets, Traffic};
use super::ingress::Ingress;
use super::shortfall::{Change, Shortfall};
use crate::capture::device::Drops;
use crate::capture::snmp::{Snmp, StackCounters};
use crate::{CaptureMode, FeedSettings};

/// What one reading says of one feed.
#[derive(Clone, Debug)]
pub(super) struct Reading {
    pub losses: Vec<Loss>,
    /// Every loss up to this time is in this reading or an earlier one.
    pub settled_ns: u64,
    /// More packets came out somewhere than were seen to go in.
    pub has_surplus: bool,
}

impl Reading {
    fn take(
        &mut self,
        shortfall: &mut Shortfall,
        cause: Cause,
        at: When,
        sample: impl FnMut() -> io::Result<i64>,
    ) -> io::Result<()> {
        match shortfall.read(cause, at.now_ns, sample)? {
            Change::None => {}
            Change::Lost(loss) => self.losses.push(loss),
            Change::Surplus => self.has_surplus = true,
        }
        if at.turn == Turn::Last {
            self.losses.extend(std::iter::from_fn(|| shortfall.confirm(cause)));
        }
        self.settled_ns = self.settled_ns.min(shortfall.settled_ns);
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct When {
    /// From before the devices were read.
    pub now_ns: u64,
    pub turn: Turn,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Regular,
    /// No reading will follow to confirm this one.
    Last,
}

struct Counted {
    counts: PacketCounts,
    feeds: Vec<Shortfall>,
    portless: Shortfall,
}

struct Stack {
    snmp: Snmp,
    counters: StackCounters,
    /// Only sockets lie beyond IP.
    undelivered: Option<Shortfall>,
}

pub(super) struct Meters {
    feeds: usize,
    /// `None` without the privilege, or with nothing between the NIC and the ring.
    counted: Option<Counted>,
    stack: Option<Stack>,
    _link_control: Sockets,
    read_ns: u64,
    /// When the host last saw a packet that it might rightly discard.
    damaged_ns: u64,
    /// What the meters that could not be had would have watched.
    pub lacking: EnumSet<Unwatched>,
}

impl Meters {
    pub fn open(ingress: &Ingress, feeds: &[FeedSettings], mode: CaptureMode, now_ns: u64) -> Self {
        let uses_sockets = mode == CaptureMode::Socket;
        let count = || -> io::Result<_> {
            let mut counts = PacketCounts::open(ingress, feeds, mode)?;
            let mut start = |traffic| Shortfall::new(now_ns, || counts.difference(traffic));
            let feeds =
                (0..feeds.len()).map(Traffic::Feed).map(&mut start).collect::<io::Result<_>>()?;
            Ok(Counted { portless: start(Traffic::Portless)?, feeds, counts })
        };
        let open_stack = || -> io::Result<_> {
            let snmp = Snmp::open()?;
            let undelivered = || Shortfall::new(now_ns, || Ok(snmp.read()?.undelivered));
            let undelivered = uses_sockets.then(undelivered).transpose()?;
            Ok(Stack { counters: snmp.read()?, undelivered, snmp })
        };
        let (mut counted, mut stack, mut lacking) = (None, None, EnumSet::empty());
        if uses_sockets || ingress.is_stacked() {
            match count() {
                Ok(opened) => counted = Some(opened),
                Err(error) if uses_sockets && error.kind() == io::ErrorKind::PermissionDenied => {
                    lacking |= Unwatched::NetfilterIngress
                }
                Err(_) => lacking |= Unwatched::Counters,
            }
            stack = open_stack().ok();
            if stack.is_none() {
                lacking |= Unwatched::Counters;
            }
        }
        let _link_control = Sockets::for_link_control(ingress).unwrap_or_default();
        let (feeds, read_ns) = (feeds.len(), now_ns);
        Self { feeds, counted, stack, _link_control, read_ns, damaged_ns: 0, lacking }
    }

    /// The same meters for other feeds, unless they count each feed apart.
    pub fn for_feeds(self, feeds: usize) -> Option<Self> {
        self.counted.is_none().then_some(Self { feeds, ..self })
    }

    /// A reading for each feed. `previous` is the ingress as it was at the last.
    pub fn read(
        &mut self,
        now: &Ingress,
        previous: &Ingress,
        at: When,
    ) -> io::Result<Vec<Reading>> {
        let has_hardware = now.devices.iter().any(|it| it.is_hardware());
        let settled_ns = at.now_ns.saturating_sub(if has_hardware { DRIVER_DELAY_NS } else { 0 });
        let mut shared = Reading { losses: Vec::new(), settled_ns, has_surplus: false };
        let from_ns = std::mem::replace(&mut self.read_ns, at.now_ns);
        let counted = |cause, count| Loss::counted(cause, count, from_ns, at.now_ns);

        let Drops { dropped, errors, overruns } = self.device_drops(now, previous, at.now_ns);
        let interface = counted(Cause::Interface, dropped + overruns);
        shared.losses.push(Loss { overruns: Some(overruns), ..interface });
        shared.losses.push(counted(Cause::InterfaceErrors, errors));
        if let Some(Stack { snmp, counters, undelivered }) = &mut self.stack {
            let earlier = std::mem::replace(counters, snmp.read()?);
            let bad_checksums = counters.udp_checksum_errors - earlier.udp_checksum_errors;
            if bad_checksums > 0 || counters.incomplete != earlier.incomplete {
                self.damaged_ns = at.now_ns;
            }
            if let Some(undelivered) = undelivered {
                shared.losses.push(counted(Cause::UdpChecksum, bad_checksums));
                let mut first = Some(counters.undelivered);
                let sample = || first.take().map_or_else(|| Ok(snmp.read()?.undelivered), Ok);
                shared.take(undelivered, Cause::IpDiscards, at, sample)?;
            }
        }
        shared.losses.retain(|loss| loss.count > Some(0));

        let Some(Counted { counts, feeds, portless }) = &mut self.counted else {
            return Ok(vec![shared; self.feeds]);
        };
        shared.take(portless, Cause::HostInexact, at, || counts.difference(Traffic::Portless))?;
        let of_feed = |(nth, shortfall): (usize, &mut Shortfall)| {
            let is_exact = self.damaged_ns <= shortfall.settled_ns;
            let cause = if is_exact { Cause::Host } else { Cause::HostInexact };
            let mut reading = shared.clone();
            reading.take(shortfall, cause, at, || counts.difference(Traffic::Feed(nth)))?;
            Ok(reading)
        };
        feeds.iter_mut().enumerate().map(of_feed).collect()
    }

    /// Of the devices whose drops the packet counts do not hold already.
    fn device_drops(&mut self, now: &Ingress, previous: &Ingress, now_ns: u64) -> Drops {
        let mut total = Drops::default();
        for device in &now.devices {
            let Some(earlier) = previous.device(device.index) else { continue };
            let drops = device.drops.since(&earlier.drops);
            if drops.errors > 0 {
                self.damaged_ns = now_ns;
            }
            if self.counted.is_none() || !now.is_above_a_nic(device.index) {
                total.dropped += drops.dropped;
                total.errors += drops.errors;
                // A stacked device often repeats the counters of the one below it.
                total.overruns = total.overruns.max(drops.overruns);
            }
        }
        total
    }
}
