//! Gives arrivals to an engine and a reorder buffer, and keeps all that they say.

use std::net::{Ipv4Addr, SocketAddrV4};

use dz_sequence::*;
use dz_wire::{Envelope, PortRole, SECOND};

pub const MILLISECOND: u64 = 1_000_000;
pub const START_NS: u64 = 1_000_000 * SECOND;

/// Sent at `ns`, and received at once.
pub fn envelope(role: PortRole, seq: u64, ns: u64) -> Envelope {
    Envelope {
        source: SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1),
        destination: SocketAddrV4::new(dz_wire::synth::GROUP, role as u16),
        channel_id: 0,
        role,
        protocol: Default::default(),
        feed: None,
        session: 0,
        seq,
        count: 1,
        send_ns: Some(ns),
        recv_ns: ns,
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Facts {
    /// Each with its port.
    pub all: Vec<(u16, Fact)>,
    pub placements: Vec<Placement>,
}

impl Listener for Facts {
    fn fact(&mut self, stream: Stream<'_>, fact: &Fact) {
        match fact {
            Fact::Placed(placement) => self.placements.push(*placement),
            _ => self.all.push((stream.port, fact.clone())),
        }
    }
}

impl Facts {
    pub fn gaps(&self) -> impl Iterator<Item = &Gap> {
        self.all.iter().filter_map(|(_, it)| if let Fact::Gap(gap) = it { Some(gap) } else { None })
    }

    /// The gaps that someone could be blamed for.
    pub fn sure_gaps(&self) -> Vec<(u64, u64)> {
        self.gaps().filter(|it| !it.doubtful).map(|it| it.hole.missing()).collect()
    }

    pub fn eras(&self) -> usize {
        self.all.iter().filter(|(_, it)| matches!(it, Fact::Era { .. })).count()
    }
}

/// What the reorder buffer gave out.
#[derive(Debug, Default)]
pub struct Order {
    /// Indexes of arrivals.
    pub datagrams: Vec<usize>,
    pub others: Vec<usize>,
    pub gaps: Vec<(u64, u64)>,
    pub new_eras: usize,
}

impl Order {
    fn step(&mut self, step: Step<'_, usize>) {
        match step {
            Step::NewEra(_) => self.new_eras += 1,
            Step::Gap { missing, .. } => self.gaps.push(missing),
            Step::Datagram(it) => self.datagrams.push(it),
            Step::Late(it)
            | Step::Duplicate { copy: it, .. }
            | Step::OldCopy(it)
            | Step::Stray(it) => self.others.push(it),
            Step::Blind { .. } => unreachable!("none was declared"),
        }
    }
}

pub fn engine() -> Engine {
    let mut engine = Engine::default();
    engine.blind();
    engine.open(None);
    engine
}

pub fn finish(engine: &mut Engine, facts: &mut Facts) {
    engine.finish(facts);
    engine.tell_arrivals(facts);
}

pub fn hear(arrivals: &[Envelope]) -> (Facts, Order) {
    let (mut engine, mut reorder) = (engine(), Reorder::default());
    let (mut facts, mut order) = (Facts::default(), Order::default());
    for (index, envelope) in arrivals.iter().enumerate() {
        let taken = engine.take(envelope, &mut facts).unwrap();
        if reorder.pass(&envelope.into(), &taken) {
            order.datagrams.push(index);
        } else {
            reorder.hold(envelope.into(), &taken, 1, index);
        }
        facts.placements.drain(..).for_each(|it| reorder.place(it, taken.now_ns));
        reorder.release(Some(taken.now_ns), |step| order.step(step));
    }
    finish(&mut engine, &mut facts);
    facts.placements.drain(..).for_each(|it| reorder.place(it, engine.now_ns()));
    reorder.release(None, |step| order.step(step));
    assert!(reorder.is_empty());
    assert_eq!(order.datagrams.len() + order.others.len(), arrivals.len());
    (facts, order)
}
