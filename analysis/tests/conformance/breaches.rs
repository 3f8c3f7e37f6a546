//! For each rule, one script that keeps to it, and the same script breaking it.

use std::collections::BTreeSet;

use dz_analysis::conformance::{Need, Options, Rule};
use dz_wire::Feed::{
    self, MarketByOrder as Mbo, MarketByPrice as Mbp, Midpoint as Mid, TopOfBook as Tob,
};
use dz_wire::PortRole::{Mktdata, Refdata};
use dz_wire::SECOND;
use dz_wire::message::{Heartbeat, Quote};
use strum::IntoEnumIterator;

use crate::script::{A, B, C, MILLISECOND, Script};
use crate::{judge_in_objects, judge_whole};

/// They count something, and cannot be violated.
const TALLIES: [Rule; 5] = [
    Rule::SchemaSuperseded,
    Rule::UnknownType,
    Rule::RepeatSnapshot,
    Rule::SourceCount,
    Rule::MethodRange,
];
const NEGATIVE: [u8; 8] = (-1_i64).to_le_bytes();

/// A rule that nothing can break without breaking this one too.
fn implied(rule: Rule) -> Option<Rule> {
    match rule {
        Rule::DefinitionCount => Some(Rule::SetChange),
        Rule::SetChange => Some(Rule::DefinitionCount),
        Rule::BatchAtomicity => Some(Rule::FullFillFlag),
        Rule::EmptyGroup => Some(Rule::GroupTotal),
        Rule::QuoteLength | Rule::MidpointLength => Some(Rule::MessageLength),
        _ => None,
    }
}

fn only_schema(rule: Rule) -> Option<u8> {
    use Rule::*;
    match rule {
        DefaultMethod => Some(1),
        SchemaSuperseded | MethodStated | WindowFields | EmptyWindow | TradeMethodFlags
        | MidpointSource => Some(3),
        _ => rule.spec().id.starts_with("STRIKE.").then_some(3),
    }
}

/// Lists the third instrument, which has a strike.
fn list_strike(it: &mut Script, flags: u8) -> &mut Script {
    it.listed.push(C);
    it.bump().summary().strike(C, flags)
}

/// A VWAP over a second, with no volume.
fn empty_window(it: &mut Script) -> &mut Script {
    let body = &mut it.midpoint(A, 5).sent.last_mut().unwrap().body;
    (body[11], body[37]) = (8, 4);
    it
}

struct Either {
    is_broken: bool,
}

impl Either {
    fn of<T>(&self, sound: T, broken: T) -> T {
        if self.is_broken { broken } else { sound }
    }
}

fn check(rule: Rule, feed: Feed, play: fn(&mut Script, Either)) {
    let needs = |need| rule.spec().needs.contains(&need);
    let options = Options {
        heartbeat_ns: needs(Need::Heartbeat).then_some(SECOND),
        manifest_cadence_ns: needs(Need::ManifestCadence).then_some(SECOND),
        definition_cycle_ns: needs(Need::DefinitionCycle).then_some(2 * SECOND),
        ..Default::default()
    };
    let feeds = if rule.spec().feeds.is_empty() && feed == Mid {
        vec![Mid, Tob, Mbp, Mbo, Feed::PerpStats, Feed::OrderIntent]
    } else {
        vec![feed]
    };
    for (feed, schema) in feeds.into_iter().flat_map(|feed| [(feed, 1), (feed, 3)]) {
        if only_schema(rule).is_some_and(|own| own != schema) {
            continue;
        }
        let [sound, broken] = [false, true].map(|is_broken| {
            let mut script = Script::new(feed, schema, is_broken);
            play(&mut script, Either { is_broken });
            let (arrivals, mut rng) = (script.heartbeat().arrivals(), fastrand::Rng::with_seed(1));
            let whole = judge_whole(&arrivals, &options);
            let in_objects = judge_in_objects(&arrivals, &options, || rng.bool());
            assert_eq!(
                in_objects.violations(),
                whole.violations(),
                "{feed} {schema}: {in_objects:#?}"
            );
            whole
        });
        assert_eq!(sound.examples, [""; 0], "{feed} {schema}");
        let violated: BTreeSet<_> = broken.violations().into_keys().collect();
        if TALLIES.contains(&rule) {
            assert!(
                violated.is_empty() && broken.of(rule).pass > sound.of(rule).pass,
                "{broken:#?}"
            );
        } else {
            assert!(sound.of(rule).pass > 0, "{feed} {schema} never passes: {:?}", sound.of(rule));
            let expected = [rule].into_iter().chain(implied(rule)).collect();
            assert_eq!(
                violated,
                expected,
                "{feed} {schema}: {:?} {:#?}",
                broken.of(rule),
                broken.examples
            );
        }
    }
}

/// A case of a rule for every feed that names `Mid` is played on all six.
macro_rules! cases {
    ($it:ident, $either:ident; $($rule:ident on $feed:ident: $play:expr;)*) => {
        $(
            #[test]
            #[allow(non_snake_case, unused_variables)]
            fn $rule() {
                check(Rule::$rule, $feed, |$it, $either| _ = $play);
            }
        )*

        #[test]
        fn every_rule_has_a_case() {
            assert_eq!(BTreeSet::from([$(Rule::$rule),*]), Rule::iter().collect());
        }
    };
}

/// Each of `count` turns takes `millis`, and ends with a summary.
fn turns(it: &mut Script, count: usize, millis: u64, turn: fn(&mut Script) -> &mut Script) {
    (0..count).for_each(|_| _ = turn(it.wait(millis)).summary());
}

fn turns_saying(it: &mut Script, valid: u8) {
    (0..3).for_each(|_| _ = it.summary_of(valid, 5, 2).define(A).wait(900).quote(A));
}

fn unknown(it: &mut Script, type_id: u8) -> &mut Script {
    it.send(Mktdata, |out| out.extend([type_id, 4, 0, 0]))
}

fn skip_counter(it: &mut Script) -> &mut Script {
    it.if_broken(|it| it.book(A).counter += 1).add(A, 2)
}

fn restart_counter(it: &mut Script) -> &mut Script {
    it.add(A, 2).snapshot(A).if_broken(|it| it.book(A).counter = 0).add(A, 3)
}

/// Something rests that no delta told of.
fn diverge(it: &mut Script) -> &mut Script {
    it.add(A, 2).if_broken(|it| _ = it.book(A).resting.insert(9, 9));
    it.snapshot(A).snapshot(B).add(A, 3).snapshot(A)
}

fn list_another(it: &mut Script) -> &mut Script {
    it.define(A).if_sound(|it| _ = it.bump().summary_of(1, 6, 3)).define(C)
}

cases! { it, either;
    Magic on Mid: it.heartbeats(3).spoil(0, |it| it.header.magic = 0x1234);
    Schema on Mid: it.heartbeat().spoil(0, |it| it.header.schema_version = 4);
    MessageCount on Mid: it.heartbeat().spoil(0, |it| it.header.message_count = 2);
    DatagramLength on Mid: it.heartbeat().spoil(0, |it| it.header.declared_len += 4);
    MessageLength on Mid: it.heartbeat().shorten();
    Placement on Mid: it.send(either.of(Mktdata, Refdata), |out| _ = Heartbeat::encode(out).channel_id(1));
    UnknownType on Mid: it.if_broken(|it| _ = unknown(it, 0x55));
    HeartbeatChannel on Mid: it.heartbeat().put(4, [9]);
    DivergentDatagram on Mid: {
        it.sent.push(it.sent.last().unwrap().clone());
        it.put(8, [7])
    };
    SendTime on Mid: it.heartbeat().spoil(0, |it| it.header.send_ns -= 2 * MILLISECOND);
    HeartbeatCadence on Mid: it.wait(either.of(999, 1000));
    SequenceRestart on Mid: it.heartbeats(20).if_broken(|it| it.next[0] = 0).heartbeat();

    ManifestCadence on Mid: it.summary().wait(either.of(999, 1000)).summary();
    CycleCoverage on Mid: turns(it, 2, 2000, |it| it.define(A).if_sound(|it| _ = it.define(B)));
    DefinitionCount on Mid: list_another(it);
    SetChange on Mid: list_another(it);
    CountChange on Mid: it.summary_of(1, 5, either.of(2, 3));
    DefinitionTag on Mid: it.bump().summary().define_under(A, either.of(6, 5));
    ValidWhileServing on Tob: it.summary_of(0, 5, 2).if_sound(|it| _ = it.end_session()).summary();
    ReachesReady on Mid: turns(it.bump(), 6, 900, |it| it.define(A).if_sound(|it| _ = it.define(B)));
    DefinitionBurst on Mid: turns(it, 2, 2000, |it| {
        it.define(A).if_broken(|it| it.now_ns -= it.step_ns).define(B)
    });
    ManifestRegress on Mid: it.summary_of(1, either.of(6, 4), 2);
    ManifestStep on Mid: it.summary_of(1, either.of(6, 7), 2);
    ManifestNonzero on Mid: it.summary_of(1, 6, either.of(1, 0));
    ManifestState on Mid: it.summary_of(either.of(1, 2), 5, 2);

    ResetAnchor on Mbp: it.reset(A).put(12, [99]);
    ReservedType on Mbo: unknown(it, either.of(0x55, 3));
    ReservedBits on Mbo: it.add(A, 2).put(11, [0x80]);
    Side on Mbo: it.add(A, 2).put(10, [2]);
    Aggressor on Mbo: it.trade(A, 0).put(10, [3]);
    AddQuantity on Mbo: it.add(A, 2).put(40, [0]);
    SnapshotOrderFields on Mbo: it.add(C, 1).snapshot(C).put_back(1, 17, [0x80]);
    Density on Mbo: skip_counter(it);
    FirstValue on Mbo: it.add(C, 1).put(12, [2]);
    CounterRestart on Mbo: restart_counter(it);
    DivergentDelta on Mbo: {
        it.add(A, 2).book(A).counter -= 1;
        it.add(A, either.of(2, 4))
    };
    CounterWrap on Mbo: {
        // Nothing is known of the instrument before the loss.
        it.heartbeat().sent.pop();
        it.book(C).counter = u32::MAX - either.of(2, 1);
        it.add(C, 1).add(C, 2)
    };
    EraStart on Mbo: {
        let next = it.heartbeats(20).next[0];
        it.new_era().if_broken(|it| it.next[0] = next)
    };
    BatchOrder on Mbo: it.batch(5).batch(either.of(6, 4));
    DanglingFill on Mbo: it.fill(A, 1, 5).put(16, [99]);
    DanglingCancel on Mbo: it.cancel(A, 1).put(16, [99]);
    DuplicateAdd on Mbo: it.add(A, either.of(3, 1));
    AfterRemoval on Mbo: it.add(A, 3).cancel(A, 1).cancel(A, either.of(3, 1));
    AggressorSide on Mbo: it.fill(A, 1, 5).put(10, [1]);
    OrderSource on Mbo: it.add(A, 2).cancel(A, 2).put(8, [2]);
    TradeGrouping on Mbo: it.fill(A, 1, 5).trade(A, either.of(1, 2));
    Overfill on Mbo: it.fill(A, 1, 0).put(48, [11]);
    FullFillFlag on Mbo: it.fill(A, 1, 5).put(11, [1]);
    BatchAtomicity on Mbo: it.batch(1).fill(A, 1, 0).put(11, [0]).batch(2);
    AddPriceBound on Mbo: it.add(A, 2).put(32, NEGATIVE);
    FillPriceBound on Mbo: it.fill(A, 1, 5).put(40, NEGATIVE);
    SnapshotPriceBound on Mbo: it.snapshot(A).put_back(1, 28, NEGATIVE);
    Grouping on Mbo: it.snapshot(A).if_broken(Script::unsend).snapshot(B);
    GroupTotal on Mbo: it.snapshot(A).put_back(2, 16, [2]);
    GroupEnd on Mbo: it.snapshot(A).put(16, [99]);
    GroupTag on Mbo: it.snapshot(A).put_back(1, 4, [99]);
    GroupDuplicate on Mbo: it.add(A, 3).snapshot(A).put_back(1, 8, [1]);
    EmptyGroup on Mbo: it.if_sound(|it| _ = it.cancel(A, 1)).snapshot(A).put_back(2, 16, [0]);
    AnchorExists on Mbo: it.snapshot(A).put_back(2, 8, [99]).put(8, [99]);
    AnchorOrder on Mbo: {
        let (id, anchor, book) = it.heartbeat().snapshot(A).take_snapshot(A);
        it.send_snapshot((id, anchor - either.of(0, 1), book))
    };
    SnapshotIdOrder on Mbo: it.if_broken(|it| it.book(A).snapshots = 0).snapshot(A);
    SnapshotCounter on Mbo: it.snapshot(A).put_back(2, 24, [4]);
    RepeatSnapshot on Mbo: it.if_broken(|it| _ = it.snapshot(A));
    RoundRobin on Mbo: turns(it, 4, 1, |it| it.snapshot(A).if_sound(|it| _ = it.snapshot(B)));
    OrdersAudit on Mbo: diverge(it);
    RecoveryFollows on Mbo: it.reset(A).if_sound(|it| _ = it.snapshot(A)).add(A, 2).snapshot(B);
    RecoveryAnchor on Mbo: it.reset(A).if_broken(|it| _ = it.heartbeat()).snapshot(A);
    RecoveryCounter on Mbo: skip_counter(it.reset(A).snapshot(A));

    QuoteLength on Tob: it.quote(A).shorten();
    GonePrice on Tob: it.send(Mktdata, |out| _ = Quote::encode(out).instrument_id(A).source_id(1).flags(4)).put(20, [99]);
    Crossed on Tob: it.quote(A).put(20, [101]);
    UpdateFlags on Tob: it.quote(A).put(10, [0]);
    QuoteSource on Tob: it.quote(A).put(8, 1024_u16.to_le_bytes());
    SourceCount on Tob: it.quote(A).put(52, [0]);
    Listed on Tob: it.quote(either.of(B, C)).summary();
    TradeFields on Tob: it.trade(A, 1).put(11, [8]);

    MidpointLength on Mid: it.midpoint(A, 1).shorten();
    MethodRange on Mid: it.midpoint(A, either.of(4, 6));
    QualityFlags on Mid: it.midpoint(A, 1).put(11, [0x10]);
    ComputeTime on Mid: it.midpoint(A, 1).put(20, [4]);
    DefaultMethod on Mid: it.midpoint(either.of(A, B), 0);
    MidpointBound on Mid: it.midpoint(A, 1).put(28, NEGATIVE);

    MethodStated on Mid: it.midpoint(A, either.of(1, 0));
    WindowFields on Mid: empty_window(it).put(37, [0]).midpoint(A, 1).put(40, [1]);
    EmptyWindow on Mid: empty_window(it).put(11, [0]);
    TradeMethodFlags on Mid: it.midpoint(A, 4).put(11, [2]);
    MidpointSource on Mid: it.midpoint(A, 1).put(8, [2]);

    SchemaSuperseded on Mid: it.heartbeat().spoil(0, |it| it.header.schema_version = 1);
    ServesWhileInvalid on Tob: turns_saying(it.new_era(), either.of(1, 0));
    StrikeFollows on Tob: list_strike(it, 1).put(134, [B as u8]);
    StrikeFields on Mbp: list_strike(it, 0).put(158, [1]);
    StrikeNotEmpty on Tob: list_strike(it, 0b0111).put(150, [5]);
    StrikePresence on Mbp: list_strike(it, 0).strike(C, 1).if_broken(|it| _ = it.define(C));
    StrikeStaysFixed on Tob: list_strike(it, 1).strike(C, either.of(4, 0));

    SnapshotFlag on Mbp: it.add(A, 2).put(2, [1]);
    LevelDensity on Mbp: skip_counter(it);
    LevelCounterRestart on Mbp: restart_counter(it);
    AbsoluteApply on Mbp: it.add(A, 2).put(11, [3]);
    LevelGrouping on Mbp: it.snapshot(A).put_back(2, 16, [2]);
    LevelsAudit on Mbp: diverge(it);
}

#[test]
fn a_recording_begun_inside_a_snapshot_is_audited_from_the_next() {
    for (feed, rule) in [(Mbo, Rule::OrdersAudit), (Mbp, Rule::LevelsAudit)] {
        let mut script = Script::new(feed, 3, true);
        let start = script.add(A, 5).add(A, 6).snapshot(A).sent.len() - 2;
        diverge(script.add(A, 7).snapshot(A)).heartbeat();
        let totals = judge_whole(&script.arrivals()[start..], &Options::default());
        assert_eq!(totals.violations(), [(rule, 1)].into(), "{:#?}", totals.examples);
    }
}

#[test]
fn appended_fields_and_unknown_types_are_no_fault_and_do_not_decide_a_ports_role() {
    let mut script = Script::new(Tob, 3, true);
    let start = script.sent.len();
    script.send(Refdata, |out| out.extend([0x55, 4, 0, 0])).summary().define(A).define(B);
    script.quote(A).spoil(0, |it| {
        it.body.extend([7; 8]);
        (it.body[1], it.header.declared_len) = (68, 92);
    });
    let mut judge =
        dz_analysis::conformance::Judge::new(Options { finds_roles: true, ..Default::default() });
    for arrival in &script.arrivals()[start..] {
        dz_wire::Observer::datagram(
            &mut judge,
            &dz_wire::Datagram { role: Mktdata, ..arrival.datagram() },
        );
    }
    let mut totals = crate::Totals::default();
    totals.add(judge.finish());
    assert_eq!((totals.of(Rule::QuoteLength).pass, totals.of(Rule::Placement).pass), (1, 4));
    assert_eq!(totals.examples, [""; 0]);
}

#[test]
fn a_book_is_forgotten_when_its_instrument_is_delisted_or_may_have_been() {
    for is_seen in [true, false] {
        let mut script = Script::new(Mbp, 3, false);
        let it = script.bump().summary_of(1, 6, 1).define(A).summary_of(1, 6, 1);
        it.sent.truncate(it.sent.len() - if is_seen { 0 } else { 3 });
        it.book(B).resting.clear();
        it.bump().summary().define(A).define(B).summary().heartbeats(9).wait(6000);
        (0..9).for_each(|_| _ = it.summary());
        it.add(B, 2).snapshot(B).snapshot(B).heartbeat();
        let totals = judge_whole(&it.arrivals(), &Options::default());
        assert_eq!((totals.of(Rule::LevelsAudit).pass, totals.examples), (1, vec![]));
    }
}

#[test]
fn a_falling_batch_id_is_only_suspected_for_a_while_after_a_gap() {
    let mut it = Script::new(Mbo, 3, false);
    it.heartbeat().sent.pop();
    it.batch(2).batch(1).wait(5000).batch(0);
    let counts = judge_whole(&it.arrivals(), &Options::default()).of(Rule::BatchOrder);
    assert_eq!((counts.suspected, counts.violation), (1, 1));
}

#[test]
fn snapshots_that_lag_far_behind_their_deltas_are_audited_after_the_first() {
    let mut it = Script::new(Mbp, 3, false);
    it.step_ns = 1000;
    for _ in 0..3 {
        let taken = it.take_snapshot(A);
        (0..40_000).for_each(|nth| _ = it.fill(A, 1, 1 + nth % 9));
        it.send_snapshot(taken);
    }
    let totals = judge_whole(&it.arrivals(), &Options::default());
    assert_eq!((totals.of(Rule::LevelsAudit).pass, totals.examples), (2, vec![]));
}

#[test]
fn a_wrong_counter_in_a_market_by_price_snapshot_is_a_violation() {
    let mut it = Script::new(Mbp, 3, true);
    it.add(A, 2).snapshot(A).put_back(3, 24, [0]).heartbeat();
    let totals = judge_whole(&it.arrivals(), &Options::default());
    assert_eq!(totals.violations(), [(Rule::LevelsAudit, 1)].into());
}

#[test]
fn lost_heartbeats_do_not_hide_a_book_that_keeps_differing() {
    for (feed, rule) in [(Mbo, Rule::OrdersAudit), (Mbp, Rule::LevelsAudit)] {
        // A snapshot that is anchored in a gap may be that of a reset there.
        for is_anchored_in_gap in [false, true] {
            let mut it = Script::new(feed, 3, false);
            for key in 10..16 {
                it.book(A).resting.insert(key, 9);
                it.heartbeat().sent.pop();
                (!is_anchored_in_gap).then(|| it.heartbeat());
                it.snapshot(A).heartbeat().summary();
            }
            let counts = judge_whole(&it.arrivals(), &Options::default()).of(rule);
            let expected = if is_anchored_in_gap { (0, 5) } else { (5, 1) };
            assert_eq!((counts.violation, counts.suspected), expected, "{feed}");
        }
    }
}
