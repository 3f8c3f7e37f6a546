//! Which recording received each datagram first, and by how much.

use dz_wire::{Envelope, SECOND};
use foldhash::HashMap;

use super::{Distribution, Stream};
use crate::loss::INSTANCES_MAX;

/// Copies further apart than this are not compared.
pub const RACE_NS: u64 = SECOND;
/// Over all instances. Past it, a datagram is forgotten before its time is up.
const SLOTS_MAX: usize = 1 << 22;

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub stream: Stream,
    seq: u64,
    send_ns: u64,
    pub recv_ns: u64,
}

impl Arrival {
    /// `None` for a heartbeat that takes no number, since many are alike.
    #[inline]
    pub fn of(envelope: &Envelope) -> Option<Self> {
        let Envelope { destination, seq, count, send_ns, recv_ns, .. } = *envelope;
        let stream = (envelope.instance(), *destination.ip());
        (count > 0).then_some(Self { stream, seq, send_ns: send_ns.unwrap_or(0), recv_ns })
    }
}

/// One recording's results, over the datagrams that another received too.
#[derive(Clone, Debug, Default)]
pub struct Standing {
    /// For each that it had first, the time until the second had it.
    pub lead: Distribution,
    /// Those that it and another had first, in the same nanosecond.
    pub ties: u64,
}

/// A datagram's first arrival.
#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    seq: u64,
    send_ns: u64,
    recv_ns: u64,
    lane: u32,
    is_used: bool,
    is_decided: bool,
}

/// Takes arrivals in order of receive time.
#[derive(Debug)]
pub struct Race {
    pub standings: Vec<Standing>,
    /// Datagrams that two or more received.
    pub compared: u64,
    /// Each instance's recent datagrams, at their numbers modulo a power of two.
    rings: Vec<(Stream, Vec<Slot>)>,
    index: HashMap<Stream, usize>,
    latest: usize,
    slots: usize,
}

impl Race {
    pub fn new(lanes: usize) -> Self {
        let (compared, rings, index, latest, slots) = Default::default();
        Self { standings: vec![Standing::default(); lanes], compared, rings, index, latest, slots }
    }

    #[inline]
    pub fn take(&mut self, lane: usize, arrival: &Arrival) {
        let Arrival { stream, seq, send_ns, recv_ns } = *arrival;
        if self.rings.get(self.latest).is_none_or(|(latest, _)| *latest != stream) {
            self.latest = match self.index.get(&stream) {
                Some(index) => *index,
                None if self.rings.len() == INSTANCES_MAX => return,
                None => {
                    self.index.insert(stream, self.rings.len());
                    self.rings.push((stream, vec![Slot::default()]));
                    self.rings.len() - 1
                }
            };
        }
        let ring = &mut self.rings[self.latest].1;
        let is_recent = |slot: &Slot| slot.is_used && slot.recv_ns.abs_diff(recv_ns) <= RACE_NS;
        let mut at = seq as usize & (ring.len() - 1);
        while ring[at].seq != seq && is_recent(&ring[at]) && self.slots + ring.len() <= SLOTS_MAX {
            self.slots += ring.len();
            ring.extend_from_within(..);
            let mask = ring.len() - 1;
            (ring.iter_mut().enumerate())
                .for_each(|(at, slot)| slot.is_used &= slot.seq as usize & mask == at);
            at = seq as usize & mask;
        }
        let (slot, lane) = (&mut ring[at], lane as u32);
        if (slot.seq, slot.send_ns) != (seq, send_ns) || !is_recent(slot) {
            *slot = Slot { seq, send_ns, recv_ns, lane, is_used: true, is_decided: false };
        } else if slot.lane != lane && !slot.is_decided {
            (slot.is_decided, self.compared) = (true, self.compared + 1);
            // Stamps can run backwards, so the first to be taken need not be the first.
            let winner = if recv_ns < slot.recv_ns { lane } else { slot.lane };
            match recv_ns.abs_diff(slot.recv_ns) {
                0 => [lane, slot.lane].iter().for_each(|it| self.standings[*it as usize].ties += 1),
                lead_ns => self.standings[winner as usize].lead.record(lead_ns as i64),
            }
        }
    }
}
