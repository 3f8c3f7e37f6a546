//! Nothing that a network or a recorder does to a conformant feed may make a violation.

use dz_analysis::conformance::{Options, Rule};
use dz_wire::synth::{Venue, VenuePlan};
use dz_wire::{Feed, SECOND};
use fastrand::Rng;

use crate::script::{A, B, MILLISECOND, Script};
use crate::{Arrival, Totals, judge_in_objects, judge_whole};

/// `SCENARIOS` runs more.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SCENARIOS").map_or(600, |it| it.parse().unwrap())
}

/// A start and an end anywhere, and loss, copies and delays at rates of their own.
pub fn mistreat(sent: &[Arrival], rng: &mut Rng) -> Vec<Arrival> {
    let start = if rng.bool() { 0 } else { rng.usize(..sent.len() / 2) };
    let [loss, burst, copy, delay] =
        [(); 4].map(|()| rng.choice([0.0, 0.0, 0.003, 0.02, 0.2]).unwrap());
    let step_ns = (sent[sent.len() - 1].recv_ns - sent[0].recv_ns) / sent.len() as u64;
    let most_ns = rng.choice([3 * step_ns, 40 * step_ns, 7 * SECOND]).unwrap();
    let lags_ns = [(); 3].map(|()| if rng.u8(..4) == 0 { rng.u64(..=most_ns) } else { 0 });
    let (mut arrivals, mut lost) = (Vec::new(), 0);
    for it in &sent[start..rng.usize(sent.len() * 3 / 4..=sent.len())] {
        lost = if rng.f64() < burst / 10.0 { rng.usize(..60) } else { lost.max(1) - 1 };
        for nth in 0..usize::from(lost == 0 && rng.f64() >= loss) + usize::from(rng.f64() < copy) {
            let late_ns = if nth > 0 || rng.f64() < delay { rng.u64(..=most_ns) } else { 0 };
            arrivals.push(Arrival {
                recv_ns: it.recv_ns + lags_ns[it.role as usize] + late_ns,
                ..it.clone()
            });
        }
    }
    arrivals.sort_by_key(|it| it.recv_ns);
    arrivals
}

/// Returns the totals, so that the caller can see that the rules had something to decide.
fn survives(feed_of: fn(&mut Rng) -> (Vec<Arrival>, Options)) -> Totals {
    let (mut all, mut failures) = (Totals::default(), Vec::new());
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (sent, options) = feed_of(rng);
        let arrivals = mistreat(&sent, rng);
        let in_objects = judge_in_objects(&arrivals, &options, || rng.usize(..arrivals.len()) < 4);
        for totals in [judge_whole(&arrivals, &options), in_objects] {
            failures.extend(totals.examples.first().map(|it| format!("seed {seed}: {it}")));
            totals
                .counts
                .iter()
                .for_each(|(rule, it)| all.counts.entry(*rule).or_default().add(it));
        }
    }
    assert!(
        failures.is_empty(),
        "{} failures: {:#?}",
        failures.len(),
        &failures[..failures.len().min(20)]
    );
    all
}

#[test]
fn a_busy_venue_is_never_blamed() {
    let totals = survives(|rng| {
        let feed = rng.choice([Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder]).unwrap();
        let mut venue = Venue::new(VenuePlan {
            schema_version: rng.u8(1..=3),
            instruments: rng.u32(1..6),
            depth: rng.usize(1..60),
            snapshot_every: rng.u64(2..30),
            step_ns: rng.choice([10_000, MILLISECOND, 100 * MILLISECOND]).unwrap(),
            ..VenuePlan::new(feed, rng.u64(..))
        });
        let next = |_| {
            (rng.u16(..700) == 0).then(|| venue.reset());
            let it = venue.next_datagram();
            Arrival { recv_ns: it.recv_ns, role: it.role, payload: it.payload.into() }
        };
        ((0..600).map(next).collect(), Options::default())
    });
    for rule in [Rule::OrdersAudit, Rule::LevelsAudit, Rule::DanglingCancel, Rule::Listed] {
        assert!(totals.of(rule).pass > 1000 && totals.of(rule).unverifiable() > 0, "{rule:?}");
    }
}

/// One event on one listed instrument.
pub fn trade(it: &mut Script, key: u64, rng: &mut Rng) {
    let id = *rng.choice(&it.listed).unwrap();
    let resting = rng.choice(it.book(id).resting.clone());
    match (it.feed, rng.u8(..12), resting) {
        (Feed::TopOfBook, 0, _) => it.trade(id, key),
        (Feed::TopOfBook, ..) => it.quote(id),
        (Feed::Midpoint, ..) => it.midpoint(id, u8::from(id != A || it.schema == 3)),
        (Feed::OrderIntent | Feed::PerpStats, ..) => it.heartbeat(),
        (_, 0, _) => it.batch(key as u32),
        (Feed::MarketByPrice, 1, _) => it.clear_bids(id),
        (_, 2..=4, Some((key, _))) => it.cancel(id, key),
        (_, 5..=7, Some((key, quantity))) => {
            it.fill(id, key, rng.u64(..quantity) / 2).trade(id, key)
        }
        _ => it.add(id, key),
    };
}

/// Lists or delists an instrument. The summary comes before the definitions, or after them.
fn change_the_set(it: &mut Script, rng: &mut Rng) {
    match rng.usize(..2 * it.listed.len()) {
        index if (2..it.listed.len()).contains(&index) => _ = it.listed.remove(index),
        _ if it.listed.len() < 5 => it.listed.push(it.manifest_seq.into()),
        _ => {}
    }
    it.bump();
    rng.bool().then(|| it.summary());
    it.listed.clone().into_iter().for_each(|id| _ = it.define(id));
    it.summary();
}

#[test]
fn a_publisher_that_uses_all_that_the_spec_allows_is_never_blamed() {
    let totals = survives(|rng| {
        use Feed::*;
        let feed = rng
            .choice([TopOfBook, Midpoint, MarketByPrice, MarketByOrder, MarketByOrder, PerpStats])
            .unwrap();
        let it = &mut Script::new(feed, rng.choice([1, 3]).unwrap(), false);
        it.step_ns = rng.choice([1000, MILLISECOND, 40 * MILLISECOND]).unwrap();
        let mut taken = None;
        for turn in 0..80_u64 {
            (0..rng.u64(1..5)).for_each(|nth| trade(it, 10 + 5 * turn + nth, rng));
            // The deltas went on while this was on its way.
            taken.take().map(|snapshot| it.send_snapshot(snapshot));
            let id = *rng.choice(&it.listed).unwrap();
            match rng.u8(..60) {
                0..=1 => change_the_set(it, rng),
                2..=4 if it.has_depth() => {
                    it.reset(id).book(id).resting.pop_first();
                    it.snapshot(id);
                }
                5 => _ = it.new_era().heartbeat().summary(),
                6 => {
                    _ = it
                        .summary_of(0, it.manifest_seq, 0)
                        .end_session()
                        .wait(9000)
                        .new_era()
                        .heartbeat()
                        .summary()
                }
                _ => {}
            }
            let id = it.listed[turn as usize % it.listed.len()];
            it.define(id).summary();
            taken = it.has_depth().then(|| it.take_snapshot(id));
        }
        // No turn takes more than 60 datagrams.
        let turn_ns = 60 * it.step_ns.max(MILLISECOND);
        let (heartbeat_ns, manifest_cadence_ns) = (Some(turn_ns), Some(turn_ns));
        let options = Options {
            heartbeat_ns,
            manifest_cadence_ns,
            definition_cycle_ns: Some(3 * turn_ns),
            ..Default::default()
        };
        (it.arrivals(), options)
    });
    let decided = [
        Rule::OrdersAudit,
        Rule::LevelsAudit,
        Rule::RecoveryCounter,
        Rule::RoundRobin,
        Rule::CycleCoverage,
        Rule::ManifestStep,
        Rule::TradeGrouping,
        Rule::ReachesReady,
        Rule::MidpointBound,
    ];
    decided
        .into_iter()
        .for_each(|rule| assert!(totals.of(rule).pass > 100, "{rule:?}: {:?}", totals.of(rule)));
}

#[test]
fn no_bytes_make_the_judge_panic() {
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let it = &mut Script::new(
            rng.choice([Feed::MarketByPrice, Feed::MarketByOrder]).unwrap(),
            3,
            false,
        );
        for turn in 0..20 {
            trade(it, 10 + turn, rng);
            rng.bool().then(|| it.reset(A));
            it.snapshot(rng.u32(A..=B)).summary().define(B);
        }
        let mut arrivals = it.arrivals();
        for _ in 0..rng.usize(1..60) {
            let index = rng.usize(..arrivals.len());
            let payload = &mut arrivals[index].payload;
            let at = rng.usize(2..payload.len());
            let (len, byte) =
                (rng.usize(1..=8), rng.choice([0, 0xFF, 0xFF, rng.clone().u8(..)]).unwrap());
            payload[at..].iter_mut().take(len).for_each(|it| *it = byte);
        }
        let options = Options {
            heartbeat_ns: Some(1),
            manifest_cadence_ns: Some(1),
            definition_cycle_ns: Some(1),
            ..Default::default()
        };
        assert_eq!(
            judge_whole(&arrivals, &options).of(Rule::Magic).pass,
            arrivals.len() as u64,
            "seed {seed}"
        );
    }
}
