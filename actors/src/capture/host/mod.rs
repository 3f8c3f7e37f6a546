//! Watches the whole way in: from the NIC, through any tunnel, to the ring or the socket.
//!
//! What the host drops there never reaches a tap, and would look like the network's loss. So the
//! host's counters are read ten times a second, and each feed's archive is told what they
//! counted, and for which time that is known.

mod counting;
mod feed;
mod ingress;
mod meters;
mod outage;
mod rounds;
mod shortfall;

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use dz_runtime::{Actor, Context, Inbox, Mailbox, mailbox, wall_ns};
use dz_wire::Unwatched;
use enumset::EnumSet;
use nix::poll::{PollFd, PollFlags, poll};

use super::device::Device;
use super::netlink::Netlink;
use super::packet_socket::{StartsAt, open_packet_socket};
use super::sink::Now;
use crate::{CaptureMode, FeedSettings};
use feed::FeedWatch;
pub(crate) use feed::Watched;
use ingress::{Ingress, Search};
use meters::{Meters, Turn, When};
use outage::{Down, Looks};
use rounds::Rounds;

const READ_EVERY: Duration = Duration::from_millis(100);
/// However often devices change. It is also time enough for a queue in the host to drain.
const PAUSE: Duration = Duration::from_millis(10);
/// The two clocks differ by more than this only if one was stepped.
const CLOCK_STEP_NS: u64 = 50_000_000;

pub(crate) struct HostWatch {
    netlink: Netlink,
    changes: Netlink,
    mode: CaptureMode,
    devices: Vec<DeviceWatch>,
    /// Each message lists all the feeds to watch from then on.
    inbox: Inbox<Vec<Watched>>,
    /// `None` before the first reading.
    read_at: Option<Now>,
}

/// The feeds that share a device.
#[derive(Default)]
struct DeviceWatch {
    settings: Vec<FeedSettings>,
    feeds: Vec<FeedWatch>,
    /// As last seen, while the device was there.
    ingress: Option<Ingress>,
    meters: Option<Meters>,
    rounds: Rounds,
}

/// One round of readings.
struct Round<'a> {
    netlink: &'a Netlink,
    mode: CaptureMode,
    at: When,
    previous_ns: u64,
    /// As devices were since the previous round.
    changes: &'a [Device],
    clock_stepped: bool,
}

impl HostWatch {
    /// Nothing is read until [`Self::check`].
    pub fn new(mode: CaptureMode) -> io::Result<(Self, Mailbox<Vec<Watched>>)> {
        let (netlink, changes, (mailbox, inbox)) =
            (Netlink::new()?, Netlink::watching()?, mailbox(16));
        Ok((Self { netlink, changes, mode, devices: Vec::new(), inbox, read_at: None }, mailbox))
    }

    /// Watches these feeds and no others. One that was watched already carries on.
    pub fn watch(&mut self, feeds: Vec<Watched>) {
        let mut groups = Vec::<Vec<Watched>>::new();
        for feed in feeds {
            let has_room = |it: &&mut Vec<Watched>| {
                shares_a_device(&it[0].settings, &feed.settings) && it.len() < counting::FEEDS_MAX
            };
            match groups.iter_mut().find(has_room) {
                Some(group) => group.push(feed),
                None => groups.push(vec![feed]),
            }
        }
        let mut earlier = std::mem::take(&mut self.devices);
        for group in groups {
            let same =
                earlier.iter().position(|it| shares_a_device(&it.settings[0], &group[0].settings));
            let mut device = same.map(|nth| earlier.remove(nth)).unwrap_or_default();
            device.watch(group);
            self.devices.push(device);
        }
    }

    /// Takes a reading if one is due.
    pub fn check(&mut self) -> io::Result<()> {
        let is_due = self.read_at.is_none_or(|at| Instant::now() >= at.instant + READ_EVERY);
        if is_due { self.read(Turn::Regular) } else { Ok(()) }
    }

    /// Takes the last readings, and declares what no later one can confirm.
    pub fn finish(&mut self) -> io::Result<()> {
        self.read(Turn::Regular)?;
        std::thread::sleep(PAUSE);
        self.read(Turn::Last)
    }

    fn read(&mut self, turn: Turn) -> io::Result<()> {
        let (changes, now) = (self.changes.changes(), Now::read());
        let previous = self.read_at.replace(now).unwrap_or(now);
        let elapsed_ns = (now.instant - previous.instant).as_nanos() as u64;
        let round = Round {
            netlink: &self.netlink,
            mode: self.mode,
            at: When { now_ns: now.wall_ns, turn },
            previous_ns: previous.wall_ns,
            changes: &changes.devices,
            clock_stepped: now.wall_ns.abs_diff(previous.wall_ns + elapsed_ns) > CLOCK_STEP_NS,
        };
        self.devices.iter_mut().try_for_each(|device| device.read(&round))
    }
}

impl Actor for HostWatch {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        // A failure may have come between a reading and its declaration.
        if context.state.restarts() > 0 {
            self.devices.iter_mut().for_each(|device| device.meters = None);
        }
        while !context.stop.is_requested() {
            context.fault_point();
            let mut waits = [self.changes.as_fd(), context.stop.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let is_early = poll(&mut waits, READ_EVERY.as_millis() as u16) != Ok(0);
            while let Some(feeds) = self.inbox.try_next() {
                self.watch(feeds);
            }
            self.read(Turn::Regular)?;
            if is_early {
                context.sleep(PAUSE).await;
            }
        }
        Ok(self.finish()?)
    }
}

/// An unset interface is found by the route to the feed's own group.
fn shares_a_device(a: &FeedSettings, b: &FeedSettings) -> bool {
    let is_named = a.interface.as_ref().is_some_and(|it| it != "0.0.0.0");
    (&a.interface, &a.underlay) == (&b.interface, &b.underlay) && (is_named || a.group == b.group)
}

impl DeviceWatch {
    fn watch(&mut self, feeds: Vec<Watched>) {
        let is_same = |(old, new): (&FeedWatch, &Watched)| old.is_of(new);
        if self.feeds.len() == feeds.len() && self.feeds.iter().zip(&feeds).all(is_same) {
            return;
        }
        // Counting by feed starts again, which leaves the others a moment unproved.
        self.meters = self.meters.take().and_then(|meters| meters.for_feeds(feeds.len()));
        self.settings = feeds.iter().map(|it| it.settings.clone()).collect();
        let mut earlier = std::mem::take(&mut self.feeds);
        for feed in feeds {
            let known =
                earlier.iter().position(|it| it.is_of(&feed)).map(|nth| earlier.remove(nth));
            self.feeds.push(known.unwrap_or_else(|| FeedWatch::new(feed)));
        }
    }

    fn read(&mut self, round: &Round<'_>) -> io::Result<()> {
        let Round { netlink, mode, at, changes, .. } = *round;
        let previous = self.ingress.as_ref();
        let Some(ingress) = find(netlink, &self.settings[0], previous)? else {
            // The link declares that time.
            self.meters = None;
            return Ok(());
        };
        let previous_ns = round.previous_ns;
        let looks =
            Looks { netlink, now: &ingress, now_ns: at.now_ns, previous, previous_ns, changes };
        let began = Down::between(&looks)?;
        let is_mended = |down: &Down| down.is_mended(netlink, &ingress).unwrap_or(false);
        for feed in &mut self.feeds {
            feed.follow_outage(began.as_ref(), at.now_ns, is_mended);
        }

        // A device that was down has let go of its sockets, and takes them back in another order.
        let was_different = |then: &Device| {
            let state = |it: &Device| (it.is_up(), it.has_xdp);
            ingress.device(then.index).is_some_and(|now| state(now) != state(then))
        };
        let is_same = previous.is_some_and(|it| it.is_same_as(&ingress))
            && !changes.iter().any(was_different)
            && !round.clock_stepped;
        let (Some(meters), Some(previous), true) = (&mut self.meters, previous, is_same) else {
            return self.start(netlink, mode, ingress);
        };
        let except = unwatched(netlink, &ingress, meters.lacking)?;
        let readings = meters.read(&ingress, previous, at)?;
        self.rounds.add(at.now_ns, wall_ns());
        for (feed, mut reading) in self.feeds.iter_mut().zip(readings) {
            reading.losses.iter_mut().for_each(|loss| self.rounds.extend(loss));
            feed.take(reading, except, at.now_ns);
        }
        self.ingress = Some(ingress);
        Ok(())
    }

    /// Opens meters for an ingress that is new. The watch begins once they are all counting.
    fn start(&mut self, netlink: &Netlink, mode: CaptureMode, ingress: Ingress) -> io::Result<()> {
        let meters = Meters::open(&ingress, &self.settings, mode, wall_ns());
        // Opening takes a while, and stops link control frames from counting as drops.
        let again = find(netlink, &self.settings[0], Some(&ingress))?;
        let ingress = again.filter(|it| it.is_same_as(&ingress)).unwrap_or(ingress);
        let (except, now_ns) = (unwatched(netlink, &ingress, meters.lacking)?, wall_ns());
        let names = Vec::from_iter(ingress.devices[1..].iter().map(|it| it.name.clone()));
        self.feeds.iter_mut().for_each(|feed| feed.start(&names, except, now_ns));
        (self.meters, self.ingress) = (Some(meters), Some(ingress));
        Ok(())
    }
}

/// `None` while the feed's device is missing or down.
fn find(
    netlink: &Netlink,
    feed: &FeedSettings,
    previous: Option<&Ingress>,
) -> io::Result<Option<Ingress>> {
    let search = Search { netlink, configured: feed.underlay.as_deref(), previous };
    netlink.device_of(feed)?.filter(Device::is_up).map(|it| search.below(it)).transpose()
}

/// `lacking` is what the meters leave out.
fn unwatched(
    netlink: &Netlink,
    ingress: &Ingress,
    mut lacking: EnumSet<Unwatched>,
) -> io::Result<EnumSet<Unwatched>> {
    // The privilege that counts past netfilter's ingress hook counts past tc's too.
    if lacking.contains(Unwatched::NetfilterIngress)
        && netlink.ingress_filtered()?.into_iter().any(|index| ingress.device(index).is_some())
    {
        lacking |= Unwatched::TcIngress;
    }
    if ingress.devices.iter().any(|it| it.has_xdp) {
        lacking |= Unwatched::Xdp;
    }
    if ingress.is_incomplete {
        lacking |= Unwatched::Underlay;
    }
    Ok(lacking)
}

/// What would be watched for `feed` on the host as it is now. `None` if its device is not up.
pub(crate) fn describe_watch(
    feed: &FeedSettings,
    mode: CaptureMode,
) -> io::Result<Option<(Vec<Device>, EnumSet<Unwatched>)>> {
    let netlink = Netlink::new()?;
    let Some(ingress) = find(&netlink, feed, None)? else { return Ok(None) };
    let cannot_count = mode == CaptureMode::Socket && open_packet_socket(StartsAt::Ip).is_err();
    let lacking = cannot_count.then_some(Unwatched::NetfilterIngress).into_iter().collect();
    let places = unwatched(&netlink, &ingress, lacking)?;
    Ok(Some((ingress.devices, places)))
}
