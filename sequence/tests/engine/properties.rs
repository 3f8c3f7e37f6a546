//! What holds in every world.

use std::collections::BTreeSet;

use dz_sequence::{Fact, Run};
use dz_wire::sequence::{Arrival, Tracker};

use crate::vantage::*;
use crate::world::{World, each_seed};

fn sorted(gaps: impl IntoIterator<Item = (u64, u64)>) -> Vec<(u64, u64)> {
    let mut gaps = Vec::from_iter(gaps);
    gaps.sort_unstable();
    gaps
}

#[test]
fn the_gaps_and_eras_are_the_senders_and_the_reorder_buffer_agrees() {
    each_seed(|seed| {
        let world = World::new(seed, seed % 2 == 0);
        let (facts, order) = hear(&world.envelopes());
        assert_eq!(sorted(facts.gaps().map(|it| it.hole.missing())), world.gaps());
        assert_eq!(sorted(order.gaps), world.gaps());

        let eras = world.sent.last().unwrap().era as usize + 1;
        let ports = BTreeSet::from_iter(world.sent.iter().map(|it| it.envelope.role)).len();
        assert_eq!((facts.eras(), order.new_eras), (eras * ports, eras - 1));

        // Each datagram once, and each counter's in the order sent.
        let given: Vec<_> = order.datagrams.iter().map(|at| world.arrivals[*at].0).collect();
        let arrived = BTreeSet::from_iter(world.arrivals.iter().map(|(sent, _)| *sent));
        assert_eq!((given.len(), BTreeSet::from_iter(given.clone())), (arrived.len(), arrived));
        for role in dz_wire::PortRole::ALL {
            let is_own =
                |at: &&usize| world.shares_counter || world.sent[**at].envelope.role == role;
            assert!(given.iter().filter(is_own).is_sorted());
        }
    });
}

#[test]
fn runs_give_what_single_datagrams_give() {
    each_seed(|seed| {
        let arrivals = World::new(seed, false).envelopes();
        let mut runs = Vec::<Run>::new();
        let mut previous_ns = 0;
        for it in &arrivals {
            // A run keeps only its ends, so the times between them are exact only if they are even.
            let is_even = it.send_ns.is_none_or(|ns| ns == it.recv_ns) && it.recv_ns % 20_000 == 0;
            let is_next = std::mem::replace(&mut previous_ns, it.recv_ns) % 20_000 == 0;
            if !(is_even && is_next && runs.last_mut().is_some_and(|run| run.extend(it))) {
                runs.push(Run::new(*it));
            }
        }
        let (mut engine, mut facts) = (engine(), Facts::default());
        assert!(runs.iter().all(|run| engine.take_run(run, &mut facts) == 0));
        finish(&mut engine, &mut facts);
        assert!(runs.len() < arrivals.len());
        assert_eq!(facts.all, hear(&arrivals).0.all);
    });
}

#[test]
fn a_long_run_is_held_whole() {
    let first = envelope(dz_wire::PortRole::Mktdata, 0, START_NS);
    let mut run = Run::new(first);
    (1..100_000).for_each(|seq| assert!(run.extend(&dz_wire::Envelope { seq, ..first })));
    let (mut engine, mut facts) = (engine(), Facts::default());
    engine.take_run(&run, &mut facts);
    finish(&mut engine, &mut facts);
    let held = facts.all.iter().filter_map(|(_, it)| match it {
        Fact::Held { first, last, .. } => Some((first.seq, last.seq, last.position)),
        _ => None,
    });
    assert!(held.eq([(0, 99_999, 100_000)]));
}

#[test]
fn the_health_counters_find_what_the_engine_does() {
    each_seed(|seed| {
        let world = World::new(seed, false);
        let mut arrivals = world.envelopes();
        arrivals.retain(|it| it.role == dz_wire::PortRole::Mktdata);
        let mut tracker = Tracker::new(&arrivals[0]);
        let (mut eras, mut missing, mut duplicates) = (1, 0, 0);
        for arrival in &arrivals[1..] {
            match tracker.track(arrival) {
                Arrival::InOrder => {}
                Arrival::Gap { missing: more } => missing += more,
                Arrival::Reordered => missing -= 1,
                Arrival::Duplicate => duplicates += 1,
                Arrival::Reset => eras += 1,
                other => panic!("{other:?}"),
            }
        }
        let (facts, order) = hear(&arrivals);
        let in_gaps: u64 = facts.gaps().map(|it| it.hole.count()).sum();
        assert_eq!((eras, missing, duplicates), (facts.eras(), in_gaps, order.others.len()));
    });
}
