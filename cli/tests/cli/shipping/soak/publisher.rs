//! Sends two feeds to every site's tunnel, loses some on purpose, and keeps its own record.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use dz_actors::Sender;
use dz_runtime::wall_ns;
use dz_wire::packet::Udp;
use dz_wire::synth::{Venue, VenuePlan};
use dz_wire::{Datagram, Feed};

use super::SITES;
use crate::rig::{Numbered, pause, with_udp_checksum};

/// What became of one datagram on its way to one site.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    NeverSent,
    LostOnPath,
    /// A bit of it flipped on the way.
    Corrupted,
    /// It was sent whole to the site's NIC.
    Delivered,
}

#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at_ns: u64,
    pub fates: [Fate; SITES.len()],
}

/// By feed and port, and then by sequence number.
pub type Record = BTreeMap<(u8, u16), Vec<Sent>>;

#[derive(Default)]
pub struct Publisher {
    /// For each site, how many of its next datagrams to damage.
    pub corrupt: [AtomicUsize; SITES.len()],
    /// Datagrams to send at once.
    pub burst: AtomicUsize,
    pub loses: AtomicBool,
    pub stop: AtomicBool,
}

/// One feed's run of losses: how many are left, and at which site, or else at the publisher.
#[derive(Default)]
struct Losing(u32, Option<usize>);

impl Publisher {
    /// Feed 0 is up to 1,000 datagrams of noise a second, and feed 1 is 50 of a real market.
    pub fn run(
        &self,
        mut tunnels: Vec<Sender>,
        mut rng: fastrand::Rng,
        deadline: Instant,
    ) -> Record {
        let plan = VenuePlan::new(Feed::MarketByPrice, rng.u64(..));
        let mut venue = Venue::new(VenuePlan {
            snapshot_every: 10,
            start_ns: wall_ns(),
            step_ns: 20_000_000,
            ..plan
        });
        let (mut noise, market_group) = (Numbered::to(0, 200), *Numbered::to(1, 0).dst.ip());
        let (mut record, mut losing) = (Record::new(), [Losing::default(), Losing::default()]);
        let mut send = |feed: u8, port: u16, frame: &[u8]| {
            let Losing(left, site) = &mut losing[usize::from(feed)];
            if *left == 0 && self.loses.load(Relaxed) && rng.u32(..[400, 100][feed as usize]) == 0 {
                (*left, *site) = (rng.u32(1..8), rng.bool().then(|| rng.usize(..SITES.len())));
            }
            let fates = std::array::from_fn(|nth| match *site {
                None if *left > 0 => Fate::NeverSent,
                Some(site) if *left > 0 && site == nth => Fate::LostOnPath,
                _ => self.offer(nth, &mut tunnels[nth], frame, &mut rng),
            });
            *left = left.saturating_sub(1);
            record.entry((feed, port)).or_default().push(Sent { at_ns: wall_ns(), fates });
        };
        while !self.stop.load(Relaxed) && Instant::now() < deadline {
            for _ in 0..20 + self.burst.swap(0, Relaxed) {
                send(0, noise.dst.port(), &noise.frame());
            }
            let Datagram { src, mut dst, ttl, payload, .. } = venue.next_datagram();
            dst.set_ip(market_group);
            let udp = Udp { src, dst, ttl, payload, wire_len: payload.len() as u32 };
            send(1, dst.port(), &[&udp.sendable_headers()[..], payload].concat());
            pause(20);
        }
        record
    }

    fn offer(
        &self,
        site: usize,
        tunnel: &mut Sender,
        frame: &[u8],
        rng: &mut fastrand::Rng,
    ) -> Fate {
        let mut frame = with_udp_checksum(frame.into());
        let damages = self.corrupt[site].fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
        if damages.is_ok() {
            let at = rng.usize(42..frame.len());
            frame[at] ^= 1 << rng.u8(..8);
        }
        // A tunnel whose far end is down may refuse it.
        let _ = tunnel.frame(&frame, &[]).and_then(|()| tunnel.flush());
        if damages.is_ok() { Fate::Corrupted } else { Fate::Delivered }
    }
}
