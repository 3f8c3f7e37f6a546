//! Takes each arrival to its channel, port and era.

use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::sequence::unwrapped;
use dz_wire::{Envelope, PortRole, SECOND};

use crate::channel::{Channel, Counter, Latest};
use crate::closing::Closing;
use crate::facts::{ChannelKey, Listener, Stream, Taken};
use crate::limits::{ERAS_MAX, INSTANCES_MAX, PORTS_MAX, REACH_KEPT_NS, is_due};
use crate::mark::{Hole, Mark};
use crate::state::{Engine, Reach};

/// Irregular arrivals after which gaps are looked at without waiting for the next second.
const CHECK_AFTER: u32 = 32_768;
const UNKNOWN_FEED: &str = "unknown";

impl Engine {
    /// Call before each object's first arrival, so that each era is told once in each object.
    /// `feed` names the channels that it brings.
    pub fn open(&mut self, feed: Option<Arc<str>>) {
        (self.object, self.feed) = (self.object + 1, feed);
    }

    /// As given to [`Self::open`].
    pub fn feed(&self) -> Option<&Arc<str>> {
        self.feed.as_ref()
    }

    /// Whether an object has been opened.
    pub fn has_begun(&self) -> bool {
        self.object > 0
    }

    /// Nothing was watched for a while before the next arrival.
    pub fn blind(&mut self) {
        // Several notes can stand at one slot, and there may be very many channels.
        if !self.is_blind() {
            self.channels.iter_mut().for_each(Channel::doubt_anchors);
        }
        (self.unwatched_slot, self.watched_since_ns, self.next_check_ns) = (self.slot(), None, 0);
    }

    /// Whether nothing has arrived since [`Self::blind`].
    pub fn is_blind(&self) -> bool {
        self.unwatched_slot == self.slot()
    }

    /// The name of the feed of a channel that `envelope` brings.
    fn feed_name(&self, envelope: &Envelope) -> &str {
        let protocol = Some(envelope.protocol).filter(|it| !it.is_doublezero());
        let named = envelope.feed.map(Into::into).or(protocol.map(|it| it.name()));
        self.feed.as_deref().or(named).unwrap_or(UNKNOWN_FEED)
    }

    /// The name of the feed of `envelope`, which was taken last.
    #[inline(always)]
    pub fn feed_of(&self, envelope: &Envelope) -> &str {
        match self.latest_port(envelope) {
            Some(_) => &self.channels[self.latest].feed,
            None => self.feed_name(envelope),
        }
    }

    /// `None` if its instance is beyond the cap.
    #[inline(always)]
    pub fn take(&mut self, envelope: &Envelope, to: &mut impl Listener) -> Option<Taken> {
        let Envelope { session, recv_ns, .. } = *envelope;
        self.now_ns = self.now_ns.max(recv_ns);
        if recv_ns >= self.next_check_ns || is_due(recv_ns, self.now_ns) {
            self.tick(recv_ns, to);
        }
        self.position += 1;
        let mut mark = Mark::of(envelope, self.position);
        let port = self.latest_port(envelope).or_else(|| self.switch(*envelope, to))?;

        let (channel, object) = (&mut self.channels[self.latest], self.object);
        if !envelope.protocol.is_doublezero()
            && let Some(era) =
                channel.ports[port].series.eras.iter().rfind(|it| it.session == session)
        {
            mark.seq = unwrapped(mark.seq, envelope.protocol.number_mask(), era.high.seq);
        }
        channel.latest = Latest { port, seq: mark.end().saturating_sub(1), session };
        let own = &mut channel.ports[port];
        // A port that opens with heartbeats shows its role only later.
        own.role = envelope.role;
        own.arrivals.add(session, mark.seq, 1);
        let next_in_era = own.series.continued_by(session, &mark, object).map(|era| {
            era.high = mark;
            era.index
        });
        let is_next_jointly = channel.joint.as_mut().is_none_or(|joint| {
            joint.continued_by(session, &mark, object).map(|era| era.high = mark).is_some()
        });
        if next_in_era.is_none() || !is_next_jointly {
            let counters = [
                next_in_era.is_none().then_some(Counter::Port(port)),
                (!is_next_jointly).then_some(Counter::Joint),
            ];
            self.take_irregular(counters, session, mark, to);
        }
        let channel = &self.channels[self.latest];
        let (channel, shares_counter) = (channel.key, channel.is_shared());
        Some(Taken {
            channel,
            shares_counter,
            position: self.position,
            now_ns: self.now_ns,
            next_in_era,
        })
    }

    /// The index of the latest arrival's port, if `envelope` came on it too.
    #[inline(always)]
    pub(crate) fn latest_port(&self, envelope: &Envelope) -> Option<usize> {
        let Channel { key, ports, latest, .. } = self.channels.get(self.latest)?;
        let is_same = key.source_addr == *envelope.source.ip()
            && key.group_addr == *envelope.destination.ip()
            && key.channel_id == envelope.channel_id
            && ports[latest.port].number == envelope.destination.port();
        is_same.then_some(latest.port)
    }

    #[cold]
    fn take_irregular(
        &mut self,
        counters: [Option<Counter>; 2],
        session: u64,
        mark: Mark,
        to: &mut impl Listener,
    ) {
        let mut turn = self.turn();
        let channel = &mut self.channels[self.latest];
        for counter in counters.into_iter().flatten() {
            let disorder =
                channel.step(counter, &mut turn, to, |it, turn| it.take(session, mark, turn));
            if disorder > 0 {
                let positions = self.reach.positions.max(2 * disorder);
                self.reach = Reach { positions, at_ns: self.now_ns };
            }
        }
        channel.cross_holes();
        let is_crowded = channel.ports.iter().any(|it| it.series.eras.len() > ERAS_MAX);
        (self.spare, self.unsettled, self.irregular) = (turn, true, self.irregular + 1);
        if self.irregular >= CHECK_AFTER || is_crowded {
            self.close_gaps(Closing::Due, to);
        }
    }

    /// Makes the channel of `envelope` the latest, and returns the index of its port.
    fn switch(&mut self, envelope: Envelope, to: &mut impl Listener) -> Option<usize> {
        self.reindex();
        let address = (*envelope.source.ip(), envelope.destination, envelope.channel_id);
        let (at, port) = match self.index.get(&address) {
            Some(known) => *known,
            None => {
                let added = self.add_instance(&envelope)?;
                self.index.insert(address, added);
                added
            }
        };
        self.latest = at;
        let channel = &mut self.channels[at];
        if port != channel.latest.port {
            channel.changed_port(port, envelope.session, &Mark::of(&envelope, self.position), to);
        }
        Some(port)
    }

    /// Gives a new port to the channel of the same feed, or to a new one.
    #[cold]
    fn add_instance(&mut self, envelope: &Envelope) -> Option<(usize, usize)> {
        if self.instances >= INSTANCES_MAX {
            return None;
        }
        let (source_addr, group_addr) = (*envelope.source.ip(), *envelope.destination.ip());
        let mut key =
            ChannelKey { source_addr, group_addr, channel_id: envelope.channel_id, nth_feed: 0 };
        let feed = self.feed_name(envelope);
        let at = loop {
            match self.channels.iter().position(|it| it.key == key) {
                Some(at) => {
                    let known = &*self.channels[at].feed;
                    // Only DoubleZero's ports belong together. Any other's is a stream of its own.
                    let is_kin = [self.channels[at].protocol, envelope.protocol]
                        .iter()
                        .all(|it| it.is_doublezero());
                    if is_kin && (known == feed || [known, feed].contains(&UNKNOWN_FEED)) {
                        break at;
                    }
                    key.nth_feed = key.nth_feed.checked_add(1)?;
                }
                None => {
                    let feed = self.feed.clone().unwrap_or_else(|| feed.into());
                    self.channels.push(Channel::new(key, feed, envelope.protocol));
                    break self.channels.len() - 1;
                }
            }
        };
        let channel = &mut self.channels[at];
        if channel.ports.len() >= PORTS_MAX {
            return None;
        }
        self.instances += 1;
        Some((at, channel.add_port(envelope.destination.port(), envelope.role)))
    }

    #[cold]
    fn tick(&mut self, recv_ns: u64, to: &mut impl Listener) {
        // After the clock has stepped back, nothing would fall due until it had caught up.
        if is_due(recv_ns, self.now_ns) {
            self.close_gaps(Closing::All, to);
            self.now_ns = recv_ns;
        } else {
            self.close_gaps(Closing::Due, to);
        }
        self.watched_since_ns.get_or_insert(recv_ns);
        self.next_check_ns = (self.now_ns / SECOND + 1).saturating_mul(SECOND);
        if self.now_ns.abs_diff(self.reach.at_ns) > REACH_KEPT_NS {
            self.reach.positions = 0;
        }
    }

    /// Nothing has arrived up to `now_ns`, so gaps may fall due.
    pub fn pass_time(&mut self, now_ns: u64, to: &mut impl Listener) {
        if now_ns >= self.next_check_ns {
            self.now_ns = self.now_ns.max(now_ns);
            self.close_gaps(Closing::Due, to);
            self.tell_held(to);
        }
    }

    /// Tells each port's arrivals since this was last called.
    pub fn tell_arrivals(&mut self, to: &mut impl Listener) {
        self.channels.iter_mut().for_each(|channel| channel.tell_arrivals(to));
    }

    /// Tells the numbers held so far. A new era waits, since it can still grow downward.
    pub fn tell_held(&mut self, to: &mut impl Listener) {
        self.tell_runs(Closing::Due, to);
    }

    /// The input has ended: closes every gap.
    pub fn finish(&mut self, to: &mut impl Listener) {
        self.close_gaps(Closing::All, to);
        self.tell_runs(Closing::All, to);
    }

    /// The role, group and number of each instance's port.
    pub fn ports(&self) -> impl Iterator<Item = (PortRole, Ipv4Addr, u16)> {
        self.channels.iter().flat_map(|Channel { key, ports, .. }| {
            ports.iter().map(|port| (port.role, key.group_addr, port.number))
        })
    }

    /// Each instance, as a port of its channel.
    pub fn streams(&self) -> impl Iterator<Item = Stream<'_>> {
        self.channels
            .iter()
            .flat_map(|it| (0..it.ports.len()).map(|at| it.stream(Counter::Port(at))))
    }

    /// The gaps that an arrival at `now_ns` could still fill.
    pub fn open_gaps(&self, now_ns: u64) -> impl Iterator<Item = &Hole> {
        let believed = self.channels.iter().flat_map(|it| it.believed().map(|own| it.series(own)));
        let holes = believed.flat_map(|series| &series.eras).flat_map(|era| &era.holes);
        holes.filter(move |hole| !is_due(hole.opened_ns, now_ns))
    }
}
