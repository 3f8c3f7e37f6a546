//! The judge and the books, against publishers that keep to the spec and publishers that do not.

mod books;
mod breaches;
mod conformant;
mod script;

use std::collections::BTreeMap;
use std::net::SocketAddrV4;

use dz_analysis::conformance::{Counts, Judge, Judgement, Options, Rule};
use dz_wire::synth::{GROUP, PORTS, SOURCE_ADDR};
use dz_wire::{Datagram, Observer, PortRole};

/// A datagram as it reached the recorder.
#[derive(Clone)]
struct Arrival {
    recv_ns: u64,
    role: PortRole,
    payload: Vec<u8>,
}

impl Arrival {
    fn datagram(&self) -> Datagram<'_> {
        Datagram {
            protocol: Default::default(),
            recv_ns: self.recv_ns,
            stamp_kind: Default::default(),
            src: SocketAddrV4::new(SOURCE_ADDR, 50000),
            dst: SocketAddrV4::new(GROUP, PORTS[self.role as usize]),
            role: self.role,
            ttl: 1,
            payload: &self.payload,
            wire_len: self.payload.len() as u32,
            drops_before: 0,
        }
    }
}

#[derive(Debug, Default)]
struct Totals {
    counts: BTreeMap<Rule, Counts>,
    examples: Vec<String>,
}

impl Totals {
    fn add(&mut self, judgement: Judgement) {
        for (rule, finding) in judgement.instances.into_iter().flat_map(|it| it.findings) {
            self.counts.entry(rule).or_default().add(&finding.counts);
            self.examples
                .extend(finding.examples.iter().map(|it| format!("{rule:?} {:?}: {it}", it.at)));
        }
    }

    fn violations(&self) -> BTreeMap<Rule, u64> {
        self.counts.iter().map(|(rule, it)| (*rule, it.violation)).filter(|it| it.1 > 0).collect()
    }

    fn of(&self, rule: Rule) -> Counts {
        self.counts.get(&rule).cloned().unwrap_or_default()
    }
}

/// As the command does.
fn judge_whole(arrivals: &[Arrival], options: &Options) -> Totals {
    let (mut judge, mut totals) = (Judge::new(options.clone()), Totals::default());
    arrivals.iter().for_each(|it| judge.datagram(&it.datagram()));
    totals.add(judge.finish());
    totals
}

/// As the loader does: findings are taken, and the state is saved, after each object.
fn judge_in_objects(
    arrivals: &[Arrival],
    options: &Options,
    mut cuts: impl FnMut() -> bool,
) -> Totals {
    let (mut judge, mut totals) = (Judge::new(options.clone()), Totals::default());
    for arrival in arrivals {
        judge.datagram(&arrival.datagram());
        if cuts() {
            totals.add(judge.take());
            judge = rmp_serde::from_slice(&rmp_serde::to_vec_named(&judge).unwrap()).unwrap();
        }
    }
    totals.add(judge.take());
    totals
}
