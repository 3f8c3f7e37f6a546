//! A publisher that resets, relists and changes exponents, held against the books that it really had.

use std::collections::BTreeMap;
use std::ops::Range;

use dz_analysis::conformance::Options;
use dz_analysis::market::{Books, Listed, Listener, TopChange};
use dz_schemas::Uncertainty;
use dz_wire::{Feed, Header, Observer, PortRole};
use fastrand::Rng;

use crate::conformant::{mistreat, seeds, trade};
use crate::script::{MILLISECOND, Script, price, side};
use crate::{Arrival, judge_whole};

type Levels = [BTreeMap<i64, u64>; 2];

/// An instrument as the publisher had it, from a send time on.
#[derive(Debug, PartialEq)]
struct State {
    from_ns: u64,
    levels: Levels,
    exponent: i8,
}

impl State {
    fn top(&self) -> [Option<(i64, u64)>; 2] {
        [self.levels[0].last_key_value(), self.levels[1].first_key_value()]
            .map(|it| it.map(|(price, quantity)| (*price, *quantity)))
    }
}

#[derive(Default)]
struct Truth(BTreeMap<u32, Vec<State>>);

impl Truth {
    /// What is listed has been so since `from_ns`.
    fn note(&mut self, it: &mut Script, from_ns: u64) {
        for id in it.listed.clone() {
            let mut levels = Levels::default();
            for (key, quantity) in &it.book(id).resting {
                levels[usize::from(side(*key))].insert(price(*key), *quantity);
            }
            let (exponent, states) =
                (it.exponents.get(&id).copied().unwrap_or(0), self.0.entry(id).or_default());
            if states.last().is_none_or(|last| (&last.levels, last.exponent) != (&levels, exponent))
            {
                states.push(State { from_ns, levels, exponent });
            }
        }
    }

    /// Those that it had at some time between these.
    fn between(&self, id: u32, from_ns: u64, to_ns: u64) -> &[State] {
        let states = &self.0[&id];
        let after = |ns| states.partition_point(|it| it.from_ns <= ns);
        &states[after(from_ns).saturating_sub(1)..after(to_ns)]
    }
}

/// Each turn takes a second, and begins with a summary.
fn publish(rng: &mut Rng) -> (Vec<Arrival>, Truth) {
    let feed = rng.choice([Feed::MarketByPrice, Feed::MarketByOrder]).unwrap();
    let (it, mut truth) =
        (&mut Script::new(feed, rng.choice([1, 3]).unwrap(), false), Truth::default());
    it.step_ns = 10 * MILLISECOND;
    truth.note(it, 0);
    let (mut key, mut delisted, start_ns) = (10, None, it.now_ns);
    let mut act = |it: &mut Script, truth: &mut Truth, rng: &mut Rng| {
        let from_ns = it.now_ns + 1;
        key += 1;
        trade(it, key, rng);
        truth.note(it, from_ns);
    };
    for turn in 0..60 {
        it.now_ns = it.now_ns.max(start_ns + 100 * it.step_ns * turn);
        let (id, from_ns) = (*rng.choice(&it.listed).unwrap(), it.now_ns + 1);
        let mut has_changed = true;
        match (rng.u8(..30), delisted) {
            (0, None) => {
                it.listed.retain(|own| *own != id);
                delisted = Some((id, turn));
            }
            // Its book is another, which no delta tells of.
            (..10, Some((id, since))) if turn >= since + 3 => {
                it.book(id).resting =
                    (0..rng.u64(..3)).map(|nth| (1000 + 3 * turn + nth, 7)).collect();
                it.exponents.insert(id, -rng.i8(0..3));
                (delisted, _) = (None, it.listed.push(id));
            }
            _ => has_changed = false,
        }
        truth.note(it, from_ns);
        if has_changed {
            it.bump().summary().listed.clone().into_iter().for_each(|id| _ = it.define(id));
        } else {
            it.summary().define(id);
        }
        let (id, from_ns) = (*rng.choice(&it.listed).unwrap(), it.now_ns + 1);
        match rng.u8(..40) {
            0..3 => {
                it.reset(id).book(id).resting.pop_first();
                truth.note(it, from_ns);
                it.snapshot(id);
            }
            3 => {
                it.new_era().heartbeat().summary();
                it.listed.clone().into_iter().for_each(|id| _ = it.define(id));
            }
            _ => {}
        }
        (0..rng.u8(1..4)).for_each(|_| act(it, &mut truth, rng));
        let taken = it.take_snapshot(it.listed[turn as usize % it.listed.len()]);
        it.send_snapshot_amid(taken, |it| _ = (rng.u8(..8) == 0).then(|| act(it, &mut truth, rng)));
    }
    (it.heartbeat().summary().arrivals(), truth)
}

#[derive(Debug)]
struct Row {
    id: u32,
    arrival: dz_analysis::market::Arrival,
    state: Listed,
    exponent: Option<i8>,
}

#[derive(Default)]
struct Rows {
    all: Vec<Row>,
    /// For each era, the send times of the first and last refdata datagram that came in its turn.
    refdata_ns: BTreeMap<u8, Range<u64>>,
    mktdata_ns: u64,
}

impl Listener for Rows {
    const WANTS_TOPS: bool = true;

    fn top_changed(&mut self, TopChange { cause, .. }: TopChange<'_>, state: Listed) {
        let exponent = cause.definition.map(|it| it.price_exp);
        self.all.push(Row { id: cause.instrument_id, arrival: *cause.arrival, state, exponent });
    }

    fn datagram(
        &mut self,
        _: &dz_analysis::market::Channel,
        it: &dz_analysis::market::Arrival,
        _: &[u8],
    ) {
        match it.role {
            PortRole::Refdata => {
                self.refdata_ns.entry(it.reset_count).or_insert(it.send_ns..0).end = it.send_ns
            }
            PortRole::Mktdata => self.mktdata_ns = it.send_ns,
            PortRole::Snapshot => {}
        }
    }
}

fn read(arrivals: &[Arrival]) -> Books<Rows> {
    let mut books = Books::<Rows>::default();
    arrivals.iter().for_each(|it| books.datagram(&it.datagram()));
    books.finish();
    books
}

/// Returns how many certain rows there were, or what was wrong.
fn check(books: &Books<Rows>, truth: &Truth, sent: &[Arrival]) -> Result<usize, String> {
    let Rows { all, refdata_ns, mktdata_ns } = &books.listener;
    // Nothing can tell of a new listing before the first refdata of an era, or after the last.
    let can_know =
        |reset_count, send_ns| refdata_ns.get(&reset_count).is_some_and(|it| it.contains(&send_ns));
    let begun_ns = |end_ns: u64| {
        let begins =
            sent.iter().filter(|it| it.role == PortRole::Snapshot && it.payload[24] == 0x20);
        begins.map(|it| it.recv_ns).take_while(|ns| *ns < end_ns).last().unwrap()
    };
    let certain = all.iter().filter(|it| it.state.1 == Uncertainty::None);
    let certain =
        Vec::from_iter(certain.filter(|it| can_know(it.arrival.reset_count, it.arrival.send_ns)));
    for row @ Row { id, arrival, state, exponent } in &certain {
        let states = match arrival.role {
            PortRole::Snapshot => truth.between(*id, begun_ns(arrival.send_ns), arrival.recv_ns),
            _ => truth.between(*id, arrival.send_ns, arrival.send_ns),
        };
        let top = state.0.map(|it| it.map(|it| (it.price, it.quantity)));
        if !states.iter().any(|it| it.top() == top && exponent.is_none_or(|own| own == it.exponent))
        {
            return Err(format!(
                "{row:?} is none of {:?}",
                states.iter().map(|it| (it.top(), it.exponent)).collect::<Vec<_>>()
            ));
        }
    }
    let era = all.last().map_or(0, |it| it.arrival.reset_count);
    for (id, book) in books.market.channels().iter().flat_map(|it| it.books()) {
        let levels = [0, 1].map(|side| book.ladder.side(side).collect::<BTreeMap<_, _>>());
        let is_true = truth.between(id, *mktdata_ns, u64::MAX).iter().any(|it| it.levels == levels);
        if book.is_certain() && can_know(era, *mktdata_ns) && !is_true {
            return Err(format!("the last book of {id} is {levels:?}"));
        }
    }
    Ok(certain.len())
}

#[test]
fn whatever_the_network_does_no_certain_book_is_wrong_and_nobody_is_blamed() {
    let (mut certain, mut failures) = (0, Vec::new());
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (sent, truth) = publish(rng);
        let arrivals = mistreat(&sent, rng);
        match check(&read(&arrivals), &truth, &sent) {
            Ok(count) => certain += count,
            Err(why) => failures.push(format!("seed {seed}: {why}")),
        }
        let totals = judge_whole(&arrivals, &Options::default());
        if !totals.violations().is_empty() {
            failures.push(format!("seed {seed}: {:?} {:?}", totals.violations(), totals.examples));
        }
    }
    assert!(failures.is_empty(), "{}:\n{}", failures.len(), failures.join("\n"));
    assert!(certain > 10 * seeds().count(), "{certain}");
}

#[test]
fn with_nothing_lost_a_book_is_certain_from_its_snapshot_and_has_its_exponent() {
    for seed in seeds() {
        let rng = &mut Rng::with_seed(seed);
        let (mut sent, truth) = publish(rng);
        let original = sent.clone();
        let is_one_era = sent.iter().all(|it| Header::new(&it.payload).unwrap().reset_count() == 0);
        let lags_ns = [(); 3].map(|()| rng.u64(..200_000) * u64::from(is_one_era));
        sent.iter_mut().for_each(|it| it.recv_ns += lags_ns[it.role as usize]);
        sent.sort_by_key(|it| it.recv_ns);
        let books = read(&sent);
        check(&books, &truth, &original).unwrap();
        for row in &books.listener.all {
            let is_doubted = matches!(row.state.1, Uncertainty::Gap | Uncertainty::Unconfirmed);
            let is_undefined = row.state.1 == Uncertainty::None && row.exponent.is_none();
            assert!(!is_doubted && !is_undefined, "seed {seed}: {row:?}");
        }
    }
}
