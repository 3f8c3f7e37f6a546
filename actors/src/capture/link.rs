//! Follows a feed's device by name, and keeps its taps supplied and its group joined.

use std::any::Any;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use dz_runtime::{Context, Mailbox, mailbox, wall_ns};
use dz_storage::Framing;
use dz_wire::{Cause, Loss};
use nix::poll::{PollFd, PollFlags, poll};

use super::device::{Device, DropCounters, Netlink, addresses};
use super::ring::{Ring, RingSocket};
use super::ring_intake::RingIntake;
use super::socket_intake::{Port, SocketIntake};
use super::sockets::Member;
use super::tap::{Event, Intake, Outage};
use super::{Now, Tap, TapReport, filter};
use crate::health::Health;
use crate::{CaptureMode, CaptureSettings, FeedSettings, lock};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A membership that a switch forgot is renewed after this much silence.
const REJOIN_AFTER: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct LinkReport {
    /// The group is joined on a device that is up. Whether anything arrives is another matter.
    pub joined: AtomicBool,
    pub interface_drops: AtomicU64,
    pub rejoins: AtomicU64,
    pub rejoin_failures: AtomicU64,
    pub mailbox_drops: AtomicU64,
}

struct Attachment {
    device: Device,
    underlay: Option<(u32, DropCounters)>,
    members: Vec<Arc<Member>>,
    rings: Vec<Arc<RingSocket>>,
    has_carrier: bool,
    /// When the device was last seen as `device` describes it.
    seen_ns: u64,
    /// When its drop counters were last passed on.
    counted_ns: u64,
}

pub(crate) struct Link {
    feed: FeedSettings,
    capture: CaptureSettings,
    ring_cpus: Vec<usize>,
    taps: Vec<(Mailbox<Event>, Arc<Mutex<TapReport>>)>,
    pub report: Arc<LinkReport>,
    netlink: Netlink,
    watch: Netlink,
    attachment: Option<Attachment>,
    ever_attached: bool,
    /// Closed here once the taps have drained them, since closing a ring blocks.
    retired: Vec<Arc<dyn Any + Send + Sync>>,
    next_check: Instant,
    /// The datagram count, and since when it has stood there.
    heard: (u64, Instant),
    warned_of_offload: bool,
}

impl Link {
    /// One tap for each of `ring_cpus`. Nothing is opened until [`Self::check`].
    pub fn new(
        feed: &FeedSettings,
        capture: &CaptureSettings,
        ring_cpus: Vec<usize>,
    ) -> io::Result<(Self, Vec<Tap>)> {
        let now = Now::read();
        let new_tap = |ring| {
            let (sender, events) = mailbox(64);
            let tap = Tap::new(ring as u16, events, Health::new(feed), now);
            ((sender, tap.shared_report()), tap)
        };
        let (senders, taps) = (0..ring_cpus.len()).map(new_tap).unzip();
        let link = Self {
            feed: feed.clone(),
            capture: capture.clone(),
            ring_cpus,
            taps: senders,
            report: Arc::default(),
            netlink: Netlink::new()?,
            watch: Netlink::watching()?,
            attachment: None,
            ever_attached: false,
            retired: Vec::new(),
            next_check: now.instant,
            heard: (0, now.instant),
            warned_of_offload: false,
        };
        Ok((link, taps))
    }

    pub fn is_attached(&self) -> bool {
        self.attachment.is_some()
    }

    /// The link as an actor.
    pub fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        while !context.stop.is_requested() {
            context.fault_point();
            self.check()?;
            let mut waits =
                [self.as_fd(), context.stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let timeout = self.next_check.saturating_duration_since(Instant::now());
            let _ = poll(&mut waits, timeout.as_millis() as u16 + 1);
        }
        self.check_now()
    }

    /// Catches up with the device if it has changed or a look is due. A device that is missing
    /// or down is no error.
    pub fn check(&mut self) -> anyhow::Result<()> {
        let (changed, was_down) =
            self.watch.changes(self.attachment.as_ref().map(|it| it.device.index));
        if was_down {
            self.detach();
        }
        if changed || Instant::now() >= self.next_check { self.check_now() } else { Ok(()) }
    }

    fn check_now(&mut self) -> anyhow::Result<()> {
        let (now, spec) = (Now::read(), self.feed.spec.clone());
        self.next_check = now.instant + CHECK_EVERY;
        let device = self.find_device()?.filter(Device::is_up);
        if self.attachment.as_ref().map(|it| it.device.index) != device.as_ref().map(|it| it.index)
        {
            self.detach();
        }
        match device {
            Some(device) if self.is_attached() => self.tend(device, now)?,
            Some(device) => match self.attach(&device) {
                // It went again while we were opening it.
                Err(error) if is_transient(&error) => {
                    self.next_check = now.instant + CHECK_EVERY / 10
                }
                outcome => outcome
                    .map_err(explain)
                    .with_context(|| format!("feed {spec}: cannot capture on {}", device.name))?,
            },
            None => {}
        }
        self.retired.retain(|resource| Arc::strong_count(resource) > 1);
        let drops = self.taps.iter().map(|(mailbox, _)| mailbox.drops()).sum();
        self.report.mailbox_drops.store(drops, Relaxed);
        Ok(())
    }

    fn find_device(&self) -> io::Result<Option<Device>> {
        let address = match self.feed.interface.as_deref().map(|text| (text, text.parse())) {
            Some((_, Ok(Ipv4Addr::UNSPECIFIED))) | None => return self.routed_device(),
            Some((name, Err(_))) => return self.netlink.by_name(name),
            Some((_, Ok(address))) => address,
        };
        self.device_with(address)
    }

    fn device_with(&self, address: Ipv4Addr) -> io::Result<Option<Device>> {
        let owner = addresses()?.into_iter().find(|(_, it)| *it == address);
        owner.map_or(Ok(None), |(name, _)| self.netlink.by_name(&name))
    }

    /// The device that the routing table gives the group. Connecting sends nothing.
    fn routed_device(&self) -> io::Result<Option<Device>> {
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        if probe.connect((self.feed.group, 1)).is_err() {
            return Ok(None);
        }
        match probe.local_addr()?.ip() {
            std::net::IpAddr::V4(address) if !address.is_unspecified() => self.device_with(address),
            // Only the loopback device has no address that it would send from.
            _ => self.netlink.by_name("lo"),
        }
    }

    fn attach(&mut self, device: &Device) -> io::Result<()> {
        let (intakes, members, rings, framing) = match self.capture.mode {
            CaptureMode::Afpacket => self.open_rings(device)?,
            CaptureMode::Socket => self.open_sockets(device)?,
        };
        members.iter().try_for_each(|member| member.join())?;
        let at_ns = wall_ns();
        let local_addr = self.feed.interface.as_ref().and_then(|text| {
            let first = || addresses().ok()?.into_iter().find(|(name, _)| *name == device.name);
            text.parse().ok().or_else(|| first().map(|(_, address)| address))
        });
        for ((mailbox, _), intake) in self.taps.iter().zip(intakes) {
            let event = Event::Attached { intake: Box::new(intake), framing, local_addr, at_ns };
            mailbox.offer(event).map_err(|_| io::Error::from_raw_os_error(libc::EAGAIN))?;
        }
        self.attachment = Some(Attachment {
            underlay: self.underlay(device)?,
            device: device.clone(),
            members,
            rings,
            has_carrier: true,
            seen_ns: at_ns,
            counted_ns: at_ns,
        });
        self.heard.1 = Instant::now();
        if std::mem::replace(&mut self.ever_attached, true) {
            self.report.rejoins.fetch_add(1, Relaxed);
        }
        tracing::info!("feed {}: joined {} on {}", self.feed.spec, self.feed.group, device.name);
        self.tend(device.clone(), Now::read())
    }

    fn open_rings(&self, device: &Device) -> io::Result<Opened> {
        let ethernet = device.is_ethernet();
        let open = |_| Ring::open(device.index, ethernet, self.capture.buffer);
        let rings: Vec<Ring> = self.ring_cpus.iter().map(open).collect::<io::Result<_>>()?;
        let sockets: Vec<_> = rings.iter().map(|ring| ring.socket().clone()).collect();
        if sockets.len() > 1 {
            RingSocket::fan_out(&sockets, &self.ring_cpus)?;
        }
        // Only now: until it has joined the fanout, every ring sees every packet.
        let ports: Vec<u16> = self.feed.ports.iter().map(|(_, port)| *port).collect();
        let program = filter::feed(self.feed.group, &ports, ethernet);
        sockets.iter().try_for_each(|socket| socket.set_filter(program.clone()))?;
        let intake =
            |ring| Intake::Ring(RingIntake::new(ring, &self.feed.ports, ethernet, device.mtu));
        let member = Arc::new(Member::silent(self.feed.group, device.index)?);
        let framing = if ethernet { Framing::Ethernet } else { Framing::BareIp };
        Ok((rings.into_iter().map(intake).collect(), vec![member], sockets, framing))
    }

    fn open_sockets(&self, device: &Device) -> io::Result<Opened> {
        let open = |&(role, port)| {
            let dst = SocketAddrV4::new(self.feed.group, port);
            Port::new(
                Arc::new(Member::receiving(dst, device.index, self.capture.buffer)?),
                role,
                dst,
            )
        };
        let ports: Vec<Port> = self.feed.ports.iter().map(open).collect::<io::Result<_>>()?;
        let members = ports.iter().map(|port| port.member.clone()).collect();
        Ok((vec![Intake::Sockets(SocketIntake { ports })], members, Vec::new(), Framing::Socket))
    }

    fn underlay(&self, device: &Device) -> io::Result<Option<(u32, DropCounters)>> {
        let found = match (&self.feed.underlay, device.underlay()) {
            (Some(name), _) => self.netlink.by_name(name)?,
            (None, Some(index)) => self.netlink.by_index(index)?,
            (None, None) => None,
        };
        Ok(found.map(|underlay| (underlay.index, underlay.drops)))
    }

    fn tell_all(&self, event: impl Fn() -> Event) -> bool {
        self.taps.iter().filter(|(mailbox, _)| mailbox.offer(event()).is_err()).count() == 0
    }

    fn detach(&mut self) {
        let Some(Attachment { device, rings, members, seen_ns, .. }) = self.attachment.take()
        else {
            return;
        };
        self.report.joined.store(false, Relaxed);
        // If the device comes back they receive again, and would repeat what their successors get.
        rings.iter().for_each(|ring| drop(ring.set_filter(filter::reject_all())));
        members.iter().for_each(|member| drop(member.leave()));
        let is_ongoing =
            self.netlink.by_index(device.index).is_ok_and(|now| now.is_none_or(|it| !it.is_up()));
        self.tell_all(|| Event::Detached(Outage { seen_ns, is_ongoing }));
        self.retired.extend(rings.into_iter().map(|ring| ring as Arc<dyn Any + Send + Sync>));
        tracing::warn!("feed {}: {} is down or gone; waiting for it", self.feed.spec, device.name);
    }

    fn tend(&mut self, device: Device, now: Now) -> io::Result<()> {
        let underlay = self.underlay(&device)?;
        let Some(mut attachment) = self.attachment.take() else { return Ok(()) };
        let flapped = device.carrier_changes != attachment.device.carrier_changes;
        let seen_ns = attachment.seen_ns;
        if attachment.has_carrier && (flapped || !device.has_carrier()) {
            let only_change =
                device.carrier_changes.wrapping_sub(attachment.device.carrier_changes) <= 1;
            let outage = Outage { seen_ns, is_ongoing: only_change && !device.has_carrier() };
            attachment.has_carrier = !self.tell_all(|| Event::CarrierLost(outage));
        }
        if !attachment.has_carrier && device.has_carrier() {
            attachment.has_carrier = self.tell_all(|| Event::CarrierBack { at_ns: now.wall_ns });
        }
        self.report.joined.store(device.has_carrier(), Relaxed);
        if device.mtu != attachment.device.mtu {
            self.tell_all(|| Event::Mtu(device.mtu));
        }

        let (own, own_overruns) = device.drops.since(&attachment.device.drops);
        let below = underlay.zip(attachment.underlay).filter(|(now, then)| now.0 == then.0);
        let (below, below_overruns) = below.map_or((0, 0), |(now, then)| now.1.since(&then.1));
        let counted =
            Loss::counted(Cause::Interface, own + below, attachment.counted_ns, wall_ns());
        // A stacked device often repeats the counters of the one below it.
        let loss = Loss { overruns: Some(own_overruns.max(below_overruns)), ..counted };
        let mut drops = attachment.device.drops;
        if own + below == 0 || self.taps[0].0.offer(Event::InterfaceDrops(loss)).is_ok() {
            self.report.interface_drops.fetch_add(own + below, Relaxed);
            (drops, attachment.underlay, attachment.counted_ns) =
                (device.drops, underlay, now.wall_ns);
        }
        (attachment.device, attachment.seen_ns) = (device, now.wall_ns);
        attachment.device.drops = drops;
        self.listen(&attachment, now.instant);
        self.attachment = Some(attachment);
        Ok(())
    }

    /// Acts on what the taps have heard, or have not.
    fn listen(&mut self, attachment: &Attachment, now: Instant) {
        let (mut datagrams, mut over_mtu) = (0, 0);
        for (_, report) in &self.taps {
            let counters = &lock(report).health.counters;
            (datagrams, over_mtu) =
                (datagrams + counters.datagrams(), over_mtu + counters.over_mtu);
        }
        let (spec, name) = (&self.feed.spec, &attachment.device.name);
        if over_mtu > 0 && !std::mem::replace(&mut self.warned_of_offload, true) {
            tracing::warn!(
                "feed {spec}: packets exceed the MTU of {name}, so offload may be merging datagrams; \
                 run `ethtool -K {name} rx-gro-list off rx-udp-gro-forwarding off`"
            );
        }
        if datagrams != self.heard.0 {
            self.heard = (datagrams, now);
        } else if now >= self.heard.1 + REJOIN_AFTER {
            self.heard.1 = now;
            // All leave before any joins, or the kernel would send no new report.
            attachment.members.iter().for_each(|member| drop(member.leave()));
            let rejoined = attachment.members.iter().try_for_each(|member| member.join());
            let counter =
                if rejoined.is_ok() { &self.report.rejoins } else { &self.report.rejoin_failures };
            counter.fetch_add(1, Relaxed);
        }
    }
}

type Opened = (Vec<Intake>, Vec<Arc<Member>>, Vec<Arc<RingSocket>>, Framing);

/// Readable when [`Link::check`] has something to do.
impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}

fn is_transient(error: &io::Error) -> bool {
    use libc::{EADDRNOTAVAIL, EAGAIN, ENETDOWN, ENETUNREACH, ENODEV, ENXIO};
    matches!(
        error.raw_os_error(),
        Some(ENODEV | ENXIO | ENETDOWN | ENETUNREACH | EADDRNOTAVAIL | EAGAIN)
    )
}

fn explain(error: io::Error) -> anyhow::Error {
    let fix = match error.raw_os_error() {
        Some(libc::EPERM) => crate::preflight::NET_RAW_FIX,
        Some(libc::ENOBUFS) => {
            "raise the sysctls net.ipv4.igmp_max_memberships and net.core.optmem_max"
        }
        Some(libc::ENOMEM) => "lower capture.buffer, or give the recorder more memory",
        Some(libc::EADDRINUSE) => "stop the program that holds the port without SO_REUSEADDR",
        _ => return error.into(),
    };
    anyhow::anyhow!("{error}\n  fix: {fix}")
}
