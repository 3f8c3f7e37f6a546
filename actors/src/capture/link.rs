//! Follows a feed's device by name, and keeps its taps supplied and its group joined.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use dz_runtime::{Actor, Context, Mailbox, mailbox, wall_ns};
use dz_storage::Framing;
use dz_wire::{Cause, Unwatched};
use enumset::EnumSet;
use nix::poll::{PollFd, PollFlags, poll};

use super::delivery::TapReport;
use super::device::Device;
use super::hook::{Hook, Hooks};
use super::host_notes::{HostNews, HostNotes};
use super::netlink::{Netlink, addresses};
use super::ring::{Ring, RingSocket};
use super::ring_intake::RingIntake;
use super::sink::Now;
use super::socket_intake::{Port, SocketIntake};
use super::sockets::Member;
use super::tap::{Event, Intake, Outage, Tap};
use super::{filter, membership};
use crate::health::{Health, StayMissing};
use crate::{CaptureMode, CaptureSettings, FeedSettings, lock};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// A membership that a switch forgot is renewed after this much silence.
const REJOIN_AFTER: Duration = Duration::from_secs(30);

/// What is known of the host, for one feed's metrics and status.
#[derive(Clone, Debug, Default)]
pub(crate) struct HostStatus {
    /// Since the start.
    pub drops: BTreeMap<Cause, u64>,
    /// The devices below the captured one.
    pub underlay: Vec<String>,
    pub underlay_is_down: bool,
    pub unwatched: EnumSet<Unwatched>,
}

#[derive(Default)]
pub(crate) struct LinkReport {
    /// The group is joined on a device that is up. Whether anything arrives is another matter.
    pub joined: AtomicBool,
    /// When that last became so.
    pub joined_ns: AtomicU64,
    pub host: Mutex<HostStatus>,
    /// Numbers that were skipped, and had not come five seconds later.
    pub missing: AtomicU64,
    pub rejoins: AtomicU64,
    pub rejoin_failures: AtomicU64,
    pub mailbox_drops: AtomicU64,
}

impl LinkReport {
    /// The group is joined, and the device and whatever carries it are up.
    pub fn is_joined(&self) -> bool {
        self.joined.load(Relaxed) && !lock(&self.host).underlay_is_down
    }
}

/// The ways to a feed's taps and back.
#[derive(Clone)]
pub(super) struct Taps {
    mailboxes: Vec<Mailbox<Event>>,
    reports: Vec<Arc<Mutex<TapReport>>>,
    pub news: Mailbox<HostNews>,
    /// The stamp of a recent packet; 0 before the first.
    pub latest_ns: Arc<AtomicU64>,
}

impl Taps {
    /// False if any refused it.
    pub fn tell_all(&self, event: impl Fn() -> Event) -> bool {
        self.mailboxes.iter().filter(|mailbox| mailbox.offer(event()).is_err()).count() == 0
    }

    /// Datagrams that did not fit the feed's protocol.
    pub fn unfit(&self) -> u64 {
        let of_ring = |report| {
            lock::<TapReport>(report).health.counters.roles.iter().map(|it| it.unfit).sum::<u64>()
        };
        self.reports.iter().map(|it| of_ring(it)).sum()
    }

    /// Packets that held several datagrams.
    pub fn joined_by_offload(&self) -> u64 {
        self.reports.iter().map(|report| lock(report).health.counters.joined).sum()
    }
}

struct Attachment {
    device: Device,
    members: Vec<Arc<Member>>,
    rings: Vec<Arc<RingSocket>>,
    hook: Option<Arc<Hook>>,
    has_carrier: bool,
    /// When the device was last seen as `device` describes it.
    seen_ns: u64,
}

pub(crate) struct Link {
    pub(super) feed: FeedSettings,
    capture: CaptureSettings,
    ring_cpus: Vec<usize>,
    pub(super) taps: Taps,
    pub report: Arc<LinkReport>,
    netlink: Netlink,
    watch: Netlink,
    attachment: Option<Attachment>,
    ever_attached: bool,
    hooks: Arc<Hooks>,
    next_check: Instant,
    /// The latest stamp, and since when it has stood there.
    heard: (u64, Instant),
    stay_missing: StayMissing,
    warned_of_offload: bool,
    warned_of_protocol: bool,
}

impl Link {
    /// One tap for each of `ring_cpus`. Nothing is opened until [`Self::check`].
    pub fn new(
        feed: &FeedSettings,
        capture: &CaptureSettings,
        ring_cpus: Vec<usize>,
        hooks: Arc<Hooks>,
    ) -> io::Result<(Self, Vec<Tap>)> {
        let now = Now::read();
        let (latest_ns, (news, inbox)) = (Arc::<AtomicU64>::default(), mailbox(64));
        let mut host_notes = Some(HostNotes::new(inbox, latest_ns.clone()));
        let new_tap = |ring| {
            let ((sender, events), health) = (mailbox(64), Health::new(feed));
            (sender, Tap::new(ring as u16, events, host_notes.take(), latest_ns.clone(), health))
        };
        let (mailboxes, taps): (_, Vec<_>) = (0..ring_cpus.len()).map(new_tap).unzip();
        let reports = taps.iter().map(Tap::shared_report).collect();
        let link = Self {
            feed: feed.clone(),
            capture: capture.clone(),
            ring_cpus,
            taps: Taps { mailboxes, reports, news, latest_ns },
            report: Arc::default(),
            netlink: Netlink::new()?,
            watch: Netlink::watching()?,
            attachment: None,
            ever_attached: false,
            hooks,
            next_check: now.instant,
            heard: (0, now.instant),
            stay_missing: StayMissing::default(),
            warned_of_offload: false,
            warned_of_protocol: false,
        };
        Ok((link, taps))
    }

    pub fn is_attached(&self) -> bool {
        self.attachment.is_some()
    }

    /// Catches up with the device if it has changed or a look is due. A device that is missing
    /// or down is no error.
    pub fn check(&mut self) -> anyhow::Result<()> {
        let changes = self.watch.changes();
        let index = self.attachment.as_ref().map(|it| it.device.index);
        if changes.devices.iter().any(|it| Some(it.index) == index && !it.is_up()) {
            self.detach();
        }
        if changes.any || Instant::now() >= self.next_check { self.check_now() } else { Ok(()) }
    }

    fn check_now(&mut self) -> anyhow::Result<()> {
        let (now, spec) = (Now::read(), self.feed.spec.clone());
        self.next_check = now.instant + CHECK_EVERY;
        let device = self.netlink.device_of(&self.feed)?.filter(Device::is_up);
        let is_stale = |it: &Attachment| {
            Some(it.device.index) != device.as_ref().map(|it| it.index)
                || it.hook.as_ref().is_some_and(|hook| hook.is_broken())
        };
        if self.attachment.as_ref().is_some_and(is_stale) {
            self.detach();
        }
        match device {
            Some(device) if self.is_attached() => self.tend(device, now),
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
        self.hooks.sweep();
        let drops = self.taps.mailboxes.iter().map(Mailbox::drops).sum();
        self.report.mailbox_drops.store(drops, Relaxed);
        Ok(())
    }

    fn attach(&mut self, device: &Device) -> io::Result<()> {
        let Opened { intakes, members, rings, hook, framing } = match self.capture.mode {
            CaptureMode::Afpacket => self.open_rings(device)?,
            CaptureMode::Socket => self.open_sockets(device)?,
        };
        members.iter().try_for_each(|member| member.join())?;
        let at_ns = wall_ns();
        let local_addr = self.feed.interface.as_ref().and_then(|text| {
            let first = || addresses().ok()?.into_iter().find(|(name, _)| *name == device.name);
            text.parse().ok().or_else(|| first().map(|(_, address)| address))
        });
        for (mailbox, intake) in self.taps.mailboxes.iter().zip(intakes) {
            let event = Event::Attached { intake: Box::new(intake), framing, local_addr, at_ns };
            mailbox.offer(event).map_err(|_| io::Error::from_raw_os_error(libc::EAGAIN))?;
        }
        self.attachment = Some(Attachment {
            device: device.clone(),
            members,
            rings,
            hook,
            has_carrier: true,
            seen_ns: at_ns,
        });
        self.heard.1 = Instant::now();
        if std::mem::replace(&mut self.ever_attached, true) {
            self.report.rejoins.fetch_add(1, Relaxed);
        }
        tracing::info!("feed {}: joined {} on {}", self.feed.spec, self.feed.group, device.name);
        self.tend(device.clone(), Now { wall_ns: at_ns, ..Now::read() });
        Ok(())
    }

    fn open_rings(&self, device: &Device) -> io::Result<Opened> {
        let open = |_| Ring::open(device, self.capture.buffer);
        let rings: Vec<Ring> = self.ring_cpus.iter().map(open).collect::<io::Result<_>>()?;
        let sockets: Vec<_> = rings.iter().map(|ring| ring.socket().clone()).collect();
        let with_cpus = Vec::from_iter(sockets.iter().cloned().zip(self.ring_cpus.iter().copied()));
        let hook = Some(self.hooks.add(device, &self.feed, &with_cpus)?);
        let intake = |ring| Intake::Ring(RingIntake::new(ring, &self.feed.ports, device));
        let member = Arc::new(Member::silent(self.feed.group, device.index)?);
        let framing = if device.is_ethernet() { Framing::Ethernet } else { Framing::BareIp };
        let intakes = rings.into_iter().map(intake).collect();
        Ok(Opened { intakes, members: vec![member], rings: sockets, hook, framing })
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
        let intakes = vec![Intake::Sockets(SocketIntake { ports })];
        Ok(Opened { intakes, members, rings: Vec::new(), hook: None, framing: Framing::Socket })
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
        self.taps.tell_all(|| Event::Detached(Outage { seen_ns, is_ongoing }));
        tracing::warn!("feed {}: {} is down or gone; waiting for it", self.feed.spec, device.name);
    }

    fn tend(&mut self, device: Device, now: Now) {
        let Some(mut attachment) = self.attachment.take() else { return };
        let flapped = device.carrier_changes != attachment.device.carrier_changes;
        let seen_ns = attachment.seen_ns;
        if attachment.has_carrier && (flapped || !device.has_carrier()) {
            let only_change =
                device.carrier_changes.wrapping_sub(attachment.device.carrier_changes) <= 1;
            let outage = Outage { seen_ns, is_ongoing: only_change && !device.has_carrier() };
            attachment.has_carrier = !self.taps.tell_all(|| Event::CarrierLost(outage));
        }
        if !attachment.has_carrier && device.has_carrier() {
            attachment.has_carrier =
                self.taps.tell_all(|| Event::CarrierBack { at_ns: now.wall_ns });
        }
        if !self.report.joined.load(Relaxed) {
            self.report.joined_ns.store(now.wall_ns, Relaxed);
        }
        self.report.joined.store(device.has_carrier(), Relaxed);
        if device.mtu != attachment.device.mtu {
            self.taps.tell_all(|| Event::Mtu(device.mtu));
        }
        (attachment.device, attachment.seen_ns) = (device, now.wall_ns);
        self.read_health(&attachment.device.name, now.instant);
        self.renew_if_silent(&attachment.members[0], now);
        self.attachment = Some(attachment);
    }

    fn read_health(&mut self, device: &str, now: Instant) {
        let reports = self.taps.reports.iter();
        let instances = reports.flat_map(|it| Vec::from_iter(lock(it).health.instances.iter()));
        self.report.missing.fetch_add(self.stay_missing.sample(instances, now), Relaxed);
        if !self.warned_of_protocol && self.taps.unfit() > 0 {
            self.warned_of_protocol = true;
            tracing::warn!(
                "feed {}: some traffic does not fit the protocol {}, so it is kept and not judged; \
                 check feed.protocol",
                self.feed.spec,
                self.feed.protocol
            );
        }
        if !self.warned_of_offload && self.taps.joined_by_offload() > 0 {
            self.warned_of_offload = true;
            tracing::warn!(
                "feed {}: offload joins datagrams on {device}, so they share a receive time; \
                 run `ethtool -K {device} rx-gro-list off rx-udp-gro-forwarding off`",
                self.feed.spec
            );
        }
    }

    fn renew_if_silent(&mut self, member: &Member, now: Now) {
        let latest_ns = self.taps.latest_ns.load(Relaxed);
        if latest_ns != self.heard.0 {
            self.heard = (latest_ns, now.instant);
        } else if now.instant >= self.heard.1 + REJOIN_AFTER {
            self.heard.1 = now.instant;
            self.taps.news.hint(HostNews::of_renewal(now.wall_ns));
            let counter = match membership::announce(member) {
                Ok(()) => &self.report.rejoins,
                Err(_) => &self.report.rejoin_failures,
            };
            counter.fetch_add(1, Relaxed);
        }
    }
}

impl Actor for Link {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        while !context.stop.is_requested() {
            context.fault_point();
            self.check()?;
            let timeout = self.next_check.saturating_duration_since(Instant::now());
            let mut waits =
                [self.as_fd(), context.stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut waits, timeout.as_millis() as u16 + 1);
        }
        self.check_now()
    }
}

struct Opened {
    intakes: Vec<Intake>,
    members: Vec<Arc<Member>>,
    rings: Vec<Arc<RingSocket>>,
    hook: Option<Arc<Hook>>,
    framing: Framing,
}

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
