//! Capture and health with no archive, no executor and no thread of its own.

use std::os::fd::AsFd;

use dz_wire::packet::{Inspection, Ipv4, Udp};
use dz_wire::protocol::Fitness;
use dz_wire::{Flaw, Flow, Note, Observer, Protocol, Reassembler, Source};
use nix::poll::{PollFd, PollFlags, poll};

use super::host::{HostWatch, Watched};
use super::link::Link;
use super::sink::{Captured, Drained, Full, Now, Sink};
use super::tap::Tap;
use crate::health::Health;
use crate::{CaptureSettings, FeedSettings};

const WAIT_MS: u16 = 20;

/// One live feed as a [`Source`]. It follows its device and declares its losses as the recorder does.
pub struct LiveCapture {
    link: Link,
    host: HostWatch,
    tap: Tap,
    decoder: LiveDecoder,
}

impl LiveCapture {
    /// Joins the feed, or waits for its device if that is not up yet.
    pub fn open(feed: &FeedSettings, capture: &CaptureSettings) -> anyhow::Result<Self> {
        let (mut link, mut taps) = Link::new(feed, capture, vec![0], Default::default())?;
        let mut tap = taps.remove(0);
        let mut host = HostWatch::new(capture.mode)?.0;
        host.watch(vec![Watched::of(&link)]);
        host.check()?;
        link.check()?;
        if !link.is_attached() {
            tap.blind_from(dz_runtime::wall_ns());
        }
        Ok(Self { link, host, tap, decoder: LiveDecoder::new(feed.protocol) })
    }

    pub fn health(&self) -> &Health {
        self.tap.health()
    }

    /// Takes nothing new. Polling ends once what is queued has been delivered.
    pub fn stop(&mut self) {
        // Without this reading the last moments are unproved, which is all that a failure costs.
        let _ = self.host.finish();
        self.tap.stop(Now::read());
    }
}

impl Source for LiveCapture {
    type Error = anyhow::Error;

    /// Waits up to 20 ms if nothing is queued.
    fn poll(&mut self, observer: &mut impl Observer) -> anyhow::Result<Flow> {
        self.link.check()?;
        self.host.check()?;
        let drained = self.tap.turn(&mut self.decoder.feeding(observer), Now::read())?;
        if self.tap.is_finished() {
            return Ok(Flow::End);
        }
        if drained == Drained::Empty {
            let intake = self.tap.descriptors().into_iter().filter(|_| !self.tap.is_unsettled());
            let waits =
                intake.chain([self.link.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut waits.collect::<Vec<_>>(), WAIT_MS);
        }
        Ok(Flow::More)
    }
}

/// Turns captured packets into datagrams.
pub(crate) struct LiveDecoder {
    protocol: Protocol,
    /// By role.
    fitness: [Fitness; 3],
    fragments: Reassembler,
    /// Declared drops that no datagram has carried yet: by role, then for any role.
    owed: [u64; 4],
}

impl LiveDecoder {
    pub fn new(protocol: Protocol) -> Self {
        let (fitness, fragments, owed) = Default::default();
        Self { protocol, fitness, fragments, owed }
    }

    #[inline]
    pub fn feeding<'a>(&'a mut self, observer: &'a mut impl Observer) -> impl Sink {
        Observing { decoder: self, observer }
    }
}

struct Observing<'a, O> {
    decoder: &'a mut LiveDecoder,
    observer: &'a mut O,
}

impl<O: Observer> Sink for Observing<'_, O> {
    #[inline]
    fn packet(&mut self, packet: &Captured<'_>) -> Result<(), Full> {
        let LiveDecoder { protocol, fitness, fragments, owed } = self.decoder;
        let (role, recv_ns, stamp_kind) =
            (packet.block.role, packet.block.recv_ns, packet.stamp_kind);
        let mut deliver = |udp: Udp<'_>, inspection| {
            let unreadable = |flaw| Note::Unreadable { flaw, at_ns: recv_ns };
            if inspection == Inspection::BadChecksum {
                return self.observer.note(&unreadable(Flaw::Corrupt));
            }
            let fits = fitness[role as usize].admits(*protocol, &udp);
            let protocol = if fits { *protocol } else { protocol.unfit() };
            let mut datagrams = udp.datagrams(protocol, inspection == Inspection::OverMtu);
            for udp in &mut datagrams {
                let drops_before =
                    [role as usize, 3].map(|at| std::mem::take(&mut owed[at])).iter().sum();
                self.observer.datagram(&udp.received(
                    recv_ns,
                    stamp_kind,
                    role,
                    protocol,
                    drops_before,
                ));
            }
            if datagrams.has_remainder() {
                self.observer.note(&unreadable(Flaw::Offload));
            } else if !fits {
                self.observer.note(&unreadable(Flaw::Unfit));
            }
        };
        match (packet.fragment.map(Ipv4::new), packet.udp) {
            (Some(Some(ip)), _) => fragments.push(ip, recv_ns, Inspection::NotDone, deliver),
            (None, Some(udp)) => deliver(udp, packet.inspection),
            _ => {}
        }
        Ok(())
    }

    fn note(&mut self, note: &Note) -> Result<(), Full> {
        if let Note::Loss { loss, .. } = note {
            self.decoder.owed[loss.role.map_or(3, |role| role as usize)] += loss.capture_drops();
        }
        self.observer.note(note);
        Ok(())
    }
}
