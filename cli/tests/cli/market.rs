//! Books and market-data rows, against real captures and the synthetic venue's true books.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use dz_analysis::loss::Opening;
use dz_analysis::market::{Books, Listed, Listener, Top, TopChange};
use dz_schemas::Uncertainty;
use dz_storage::{ArchiveWriter, CaptureFile, ObjectHeader, durable};
use dz_wire::message::{DefinitionLayout, Message, Messages, Quote};
use dz_wire::synth::{TrueBook, Venue, VenuePlan};
use dz_wire::*;
use serde_json::{Value, json};

use crate::loader::{configure, load, recently, rows};
use crate::rig::store::Store;
use crate::rig::*;

const FEEDS: [Feed; 3] = [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder];
type Owned = (Datagram<'static>, Vec<u8>);

fn owned(it: Datagram<'_>) -> Owned {
    (Datagram { payload: &[], ..it }, it.payload.into())
}

fn write(rig: &Rig, site: &str, datagrams: &[Owned], rotate_bytes: u64) {
    let writer =
        ArchiveWriter::new(&rig.path(&format!("{site}/synthetic")), ObjectHeader::synthetic(site));
    let mut writer = writer.unwrap().rotating_at(rotate_bytes);
    datagrams.iter().for_each(|(it, payload)| {
        writer.datagram(&Datagram { payload, wire_len: payload.len() as u32, ..*it }).unwrap()
    });
    writer.rotate().unwrap();
}

#[test]
fn real_captures_give_their_expected_messages_quotes_and_books() {
    let Some(captures) = shared("captures") else { return };
    let (rig, mut compared) = (Rig::offline(), 0);
    let paths = captures.read_dir().unwrap().map(|it| it.unwrap().path());
    for path in paths.filter(|it| it.extension().is_some_and(|it| it == "pcap")) {
        let expected: Value = durable::read_json(&path.with_extension("expected.json")).unwrap();
        let run = |line: &str| rig.run(&format!("{line} {}", path.display())).ok();
        let mut counts = BTreeMap::<String, u64>::new();
        for channel in run("sizing --json").json()["channels"].as_array().unwrap() {
            channel["messages"].as_object().unwrap().iter().for_each(|(name, it)| {
                *counts.entry(name.clone()).or_default() += it.as_u64().unwrap()
            });
        }
        assert_eq!(json!(counts), expected["messages"], "{path:?}");
        rig.sh("rm -rf t");
        run("rows --market-data --persist-snapshot-levels --format jsonl --out t");
        let events =
            rig.sh("cat t/event/* 2>/dev/null | grep -o '\"message_type\":\"[A-Za-z]*' || true");
        counts.retain(|name, _| {
            !["Heartbeat", "InstrumentDefinition", "ManifestSummary", "BatchBoundary"]
                .contains(&&**name)
        });
        assert!(
            counts.iter().all(|(name, count)| events.matches(&format!("\"{name}\n")).count()
                as u64
                == *count),
            "{path:?}"
        );

        let books = run("book --json").json();
        for want in ["last_quotes", "final_books"]
            .iter()
            .flat_map(|key| expected[key].as_array().into_iter().flatten())
        {
            let same = |it: &&Value| {
                [
                    ("source_addr", "source"),
                    ("channel_id", "channel"),
                    ("instrument_id", "instrument"),
                ]
                .iter()
                .all(|(a, b)| it[a] == want[b])
            };
            let it = books.as_array().unwrap().iter().find(same).unwrap();
            for (ours, theirs) in [
                ("bid_px_raw", "bid_price"),
                ("bid_qty_raw", "bid_qty"),
                ("ask_px_raw", "ask_price"),
                ("ask_qty_raw", "ask_qty"),
                ("bid_levels", "bid_levels"),
                ("ask_levels", "ask_levels"),
                ("per_instrument_seq", "last_instrument_seq"),
            ] {
                assert!(
                    want.get(theirs).is_none_or(|value| *value == it[ours]),
                    "{path:?} {ours}: {it} {want}"
                );
            }
            // The answer files take no account of a reset that a gap could hide.
            let is_whole =
                ["none", "unconfirmed"].map(Value::from).contains(&it["uncertain_reason"]);
            assert!(want.get("certain").is_none_or(|value| *value == is_whole), "{path:?}: {it}");
            assert_eq!(
                json!([it["symbol"], it["price_exp"]]),
                json!([want["definition"]["symbol"], want["definition"]["price_exponent"]])
            );
            compared += 1;
        }
    }
    assert!(compared > 15, "{compared}");
}

#[test]
fn a_real_book_built_from_deltas_equals_each_later_snapshot() {
    let Some(path) = shared("captures/nonconformant_mbp.pcap") else { return };
    let (mut books, mut states, mut later) = (Books::<()>::default(), HashMap::new(), Vec::new());
    let (mut begun, mut group) = (std::collections::HashSet::new(), None);
    let mut take = |it: &Datagram| {
        // The fold is shown the end of only each instrument's first snapshot.
        let (mut blanked, mut at) = (it.payload.to_vec(), HEADER_LEN);
        for message in Messages::new(it.payload).unwrap() {
            match (message, &mut group) {
                (Message::SnapshotBegin(begin, _), _) => {
                    let key = (begin.instrument_id(), begin.last_instrument_seq());
                    group =
                        (!begun.insert(key.0)).then(|| (key, [BTreeMap::new(), BTreeMap::new()]));
                }
                (Message::SnapshotLevel(it), Some((_, sides))) => {
                    _ = sides[usize::from(it.side())].insert(it.price(), it.quantity())
                }
                (Message::SnapshotEnd(_), Some(_)) => {
                    blanked[at] = 0x7F;
                    later.extend(group.take());
                }
                _ => {}
            }
            at += usize::from(it.payload[at + 1]);
        }
        books.datagram(&Datagram { payload: &blanked, ..*it });
        for (id, book) in books.market.channels()[0].books().filter(|(_, book)| book.established) {
            states.entry((id, book.instrument_seq)).or_insert_with(|| {
                [0, 1].map(|side| book.ladder.side(side).collect::<BTreeMap<_, _>>())
            });
        }
    };
    CaptureFile::open(&path).unwrap().drain(&mut take).unwrap();
    assert!(later.iter().all(|(key, sides)| states.get(key) == Some(sides)));
    assert_eq!(later.len(), 38 - begun.len());
}

/// Each row's instrument, era, top and certainty.
#[derive(Clone, Default)]
struct Tops(Vec<(u32, u8, Top, Uncertainty)>);

impl Listener for Tops {
    const WANTS_TOPS: bool = true;

    fn top_changed(&mut self, TopChange { cause, .. }: TopChange<'_>, (top, why, _): Listed) {
        self.0.push((cause.instrument_id, cause.arrival.reset_count, top, why));
    }
}

fn read(arrivals: &[Owned], mut cut: impl FnMut() -> bool) -> Books<Tops> {
    let mut books = Books::<Tops>::default();
    books.open(&Opening::default());
    for (it, payload) in arrivals {
        if cut() {
            books.market.close(&mut books.listener);
            books.market = durable::unpack(&durable::pack(&books.market).unwrap()).unwrap();
        }
        books.datagram(&Datagram { payload, ..*it });
    }
    books.finish();
    books
}

/// Whether what arrived, in the order sent, proves an instrument's book. It shares nothing with the fold.
fn is_provable(arrived: &[&Owned], id: u32) -> bool {
    let (mut deltas, mut snapshots, mut mktdata, mut group, mut reset) =
        (BTreeMap::new(), Vec::new(), Vec::new(), None, 0);
    let (mut quoted, mut next_snapshot, mut anchors) = (None, None, Vec::new());
    for (it, payload) in arrived {
        let seq = Header::new(payload).unwrap().sequence();
        mktdata.extend((it.role == PortRole::Mktdata).then_some(seq));
        if it.role == PortRole::Snapshot && next_snapshot.replace(seq + 1) != Some(seq) {
            group = None;
        }
        for message in Messages::new(payload).unwrap() {
            let mut delta = |of, number| _ = (of == id).then(|| deltas.insert(number, seq));
            match message {
                Message::LevelUpdate(it) => delta(it.instrument_id(), it.instrument_seq()),
                Message::OrderAdd(it) => delta(it.instrument_id(), it.instrument_seq()),
                Message::OrderCancel(it) => delta(it.instrument_id(), it.instrument_seq()),
                Message::OrderExecute(it) => delta(it.instrument_id(), it.instrument_seq()),
                Message::Quote(it) if it.instrument_id() == id => quoted = Some(seq),
                Message::InstrumentReset(it) if it.instrument_id() == id => reset = seq,
                Message::SnapshotBegin(it, _) => {
                    anchors.push(it.anchor_seq());
                    group = (it.instrument_id() == id)
                        .then(|| (it.anchor_seq(), it.last_instrument_seq()))
                }
                Message::SnapshotEnd(_) => snapshots.extend(group.take()),
                _ => {}
            }
        }
    }
    let is_unbroken_after = |seq: u64| {
        mktdata
            .last()
            .is_none_or(|last| (seq + 1..=*last).all(|it| mktdata.binary_search(&it).is_ok()))
    };
    let proves = |&(anchor, last): &(u64, u32)| {
        let later: Vec<_> = deltas.range(last + 1..).collect();
        anchor >= reset
            && later.iter().zip(last + 1..).all(|(it, number)| *it.0 == number)
            && is_unbroken_after(anchor)
            && anchors.iter().all(|other| *other <= anchor || Some(other) <= mktdata.last())
    };
    quoted.is_some_and(is_unbroken_after) || snapshots.iter().any(proves)
}

#[test]
fn a_book_is_certain_exactly_when_it_can_be_proved_and_is_then_the_true_one() {
    let (first, mut tally) = (rng().u64(..u64::MAX / 2), [0; 2]);
    for seed in (first..).take(std::env::var("SCENARIOS").map_or(150, |it| it.parse().unwrap())) {
        let (rng, feed) = (&mut fastrand::Rng::with_seed(seed), FEEDS[seed as usize % 3]);
        let plan = VenuePlan {
            instruments: 4,
            depth: 25,
            snapshot_every: 15,
            schema_version: rng.u8(1..=3),
            step_ns: rng.choice([100_000, 50_000_000]).unwrap(),
            ..VenuePlan::new(feed, seed)
        };
        let (mut venue, step_ns) = (Venue::new(plan.clone()), plan.step_ns);
        let (loss, disorder, reset_at) = (
            rng.choice([0.0, 0.01, 0.05]).unwrap(),
            rng.choice([0.0, 0.1]).unwrap(),
            rng.usize(100..700),
        );
        let (mut sent, mut truths) = (Vec::new(), HashMap::<(u8, u64), Vec<TrueBook>>::new());
        for nth in 0..rng.usize(150..600) {
            (nth == reset_at).then(|| venue.reset());
            sent.push(owned(venue.next_datagram()));
            let header = Header::new(&sent[nth].1).unwrap();
            if sent[nth].0.role == PortRole::Mktdata {
                truths.insert((header.reset_count(), header.sequence()), venue.books().into());
            }
        }
        let kept: Vec<_> = sent.iter().filter(|_| rng.f32() >= loss).collect();
        let mut arrivals = Vec::new();
        for (nth, (it, payload)) in kept.iter().enumerate() {
            for _ in 0..1 + usize::from(rng.f32() < disorder) {
                // What is overtaken before its port has been seen at all cannot be waited for.
                let late_ns =
                    if nth > 40 && rng.f32() < disorder { rng.u64(..5 * step_ns) } else { 0 };
                arrivals.push((Datagram { recv_ns: it.recv_ns + late_ns, ..*it }, payload.clone()));
            }
        }
        arrivals.sort_by_key(|(it, _)| it.recv_ns);

        let books = read(&arrivals, || false);
        assert!(
            books.listener.0 == read(&arrivals, || rng.u8(..60) == 0).listener.0,
            "scenario {seed}: cuts matter"
        );
        let era = Header::new(&kept[kept.len() - 1].1).unwrap().reset_count();
        let in_era: Vec<_> = kept
            .iter()
            .copied()
            .filter(|(_, it)| Header::new(it).unwrap().reset_count() == era)
            .collect();
        let known = |(it, payload): &&Owned| {
            (it.role == PortRole::Mktdata).then(|| Header::new(payload).unwrap().sequence())
        };
        let latest = in_era.iter().filter_map(known).max().unwrap_or(0);
        for (id, book) in books.market.channels()[0].books() {
            assert_eq!(
                book.is_certain(),
                is_provable(&in_era, id),
                "scenario {seed}, {feed}, instrument {id}: {:?}",
                book.uncertainty
            );
            tally[usize::from(book.is_certain())] += 1;
            // A snapshot may be of a later instant than the last mktdata datagram that arrived.
            let mut since =
                (latest..).map_while(|seq| truths.get(&(era, seq))).map(|it| &it[id as usize]);
            let is_true = |truth: &TrueBook| {
                let levels = [0, 1].map(|side| book.ladder.side(side).collect::<BTreeMap<_, _>>());
                truth.top() == book.top().map(|it| it.map(|it| (it.price, it.quantity)))
                    && (feed == Feed::TopOfBook || levels == truth.levels)
            };
            assert!(!book.is_certain() || since.any(is_true), "scenario {seed}, instrument {id}");
        }
        assert!(
            loss > 0.0 || books.listener.0.iter().all(|it| it.3 != Uncertainty::Gap),
            "scenario {seed}: a gap with no loss"
        );
    }
    assert!(tally.iter().all(|count| *count > 10), "{tally:?}");
}

#[test]
fn prices_either_side_of_a_restated_exponent_and_a_blind_interval_read_correctly() {
    let rig = Rig::offline();
    let template = owned(Venue::new(VenuePlan::new(Feed::TopOfBook, 0)).next_datagram()).0;
    let (mut seqs, mut now_ns) = ([0; 3], template.recv_ns);
    let mut make = |exponent: Option<i8>, price| {
        let (mut body, role) =
            (Vec::new(), if exponent.is_some() { PortRole::Refdata } else { PortRole::Mktdata });
        match exponent {
            Some(it) => {
                DefinitionLayout::of(Feed::TopOfBook, 2).encode(&mut body, 7, "B\u{1b}TC", (it, 0));
            }
            None => _ = Quote::encode(&mut body).instrument_id(7).bid_price(price).bid_quantity(3),
        }
        (seqs[role as usize], now_ns) = (
            seqs[role as usize] + 1000 * u64::from(seqs[0] == 0 && exponent.is_none()) + 1,
            now_ns + SECOND,
        );
        let (sequence, declared_len) = (seqs[role as usize], 24 + body.len() as u16);
        let header = HeaderFields {
            magic: 0x445A,
            schema_version: 2,
            sequence,
            send_ns: now_ns,
            declared_len,
            ..Default::default()
        };
        let dst = std::net::SocketAddrV4::new(synth::GROUP, synth::PORTS[role as usize]);
        (
            Datagram { role, dst, recv_ns: now_ns, ..template },
            [&header.encode()[..], &body].concat(),
        )
    };
    let sent = [
        make(Some(-2), 0),
        make(None, 1250),
        make(Some(-2), 0),
        make(Some(-3), 0),
        make(None, 12_600),
    ];
    write(&rig, "ams", &sent, 1);
    let book = |at: u64| rig.run(&format!("book ams --symbol 7 --at {at}")).ok().out;
    assert!(
        book(sent[2].0.recv_ns).contains("3  12.50")
            && book(sent[4].0.recv_ns).contains("3  12.600")
    );
    assert!(book(sent[4].0.recv_ns).starts_with(
        "B\\u{1b}TC (instrument 7) from 192.0.2.10 channel 0 on 233.252.0.10 at ams: certain\nAs of 20"
    ));
    assert!(book(sent[4].0.recv_ns + 1).contains("uncertain: the input ends before that time"));
    assert!(book(sent[3].0.recv_ns).contains("since it was listed"), "its scale has changed");
    rig.run("book ams --symbol ETH").refused(&["no book has the symbol"]);
    rig.run("rows ams --market-data --format jsonl --out t").ok();
    let pairs = |table, a: &str| {
        rows(&rig, "t", table).iter().map(|it| json!([it[a], it["price_exp"]])).collect::<Value>()
    };
    assert_eq!(pairs("event", "bid_px_raw"), json!([[1250, -2], [12_600, -3]]));
    assert_eq!(pairs("instrument", "from_sequence"), json!([[1, -2], [1, -2], [3, -3]]));
    assert!(rig.run("sizing ams").ok().out.contains("the window held no burst"));

    rig.sh("rm ams/synthetic/*-2.*");
    assert!(
        book(sent[2].0.recv_ns).contains("uncertain: the recorder was blind")
            && book(sent[1].0.recv_ns).contains(": certain")
    );
}

#[test]
fn an_instant_inside_a_gap_is_uncertain_and_uncertain_books_are_counted() {
    let rig = Rig::offline();
    let mut venue = Venue::new(VenuePlan { instruments: 3, ..VenuePlan::new(Feed::TopOfBook, 1) });
    let mut sent = Vec::from_iter((0..200).map(|_| owned(venue.next_datagram())));
    let is_quotes = |it: &Owned| it.0.role == PortRole::Mktdata;
    let at = 100 + sent[100..].windows(3).position(|it| it.iter().all(is_quotes)).unwrap() + 1;
    let at_ns = sent[at].0.recv_ns;
    write(&rig, "whole", &sent, 4000);
    sent.remove(at);
    write(&rig, "lossy", &sent, 4000);
    for (site, reason) in [("whole", "none"), ("lossy", "gap")] {
        let book = &rig.run(&format!("book {site} --at {} --json", at_ns - 1)).ok().json()[0];
        assert_eq!(
            json!([book["uncertain_reason"], book["as_of_ts"]]),
            json!([reason, sent[at - 1].0.recv_ns])
        );
    }
    let said = |flag| rig.run(&format!("book lossy --at {at_ns} {flag}")).ok().out;
    assert!(said("").starts_with("3 uncertain books as of 20") && said("").lines().count() == 1);
    assert_eq!(said("--uncertain").matches("uncertain: a gap").count(), 3);
}

#[test]
fn a_message_gets_the_definition_that_follows_it_or_null_exponents() {
    let rig = Rig::offline();
    let mut venue =
        Venue::new(VenuePlan { step_ns: 10_000_000, ..VenuePlan::new(Feed::TopOfBook, 1) });
    let mut sent = Vec::from_iter((0..6000).map(|_| owned(venue.next_datagram())).skip(100));
    write(&rig, "late", &sent, 100_000);
    sent.retain(|it| it.0.role != PortRole::Refdata);
    write(&rig, "never", &sent, 100_000);
    let [late, never] = ["late", "never"].map(|site| {
        rig.run(&format!("rows {site} --market-data --format jsonl --out {site}-t")).ok();
        ["event", "book_top"].map(|table| rows(&rig, &format!("{site}-t"), table))
    });
    for (late, never) in late.iter().zip(&never) {
        assert!(late.len() == never.len() && late.len() > 1000);
        assert!(late.iter().all(|it| it["price_exp"].is_i64() && it["symbol"] != ""));
        assert!(never.iter().all(|it| it["price_exp"].is_null() && it["undefined"] == 1));
    }
}

#[test]
fn the_shared_faults_give_their_right_answers() {
    let (Some(dir), rig) = (shared("faults/books"), Rig::offline()) else { return };
    let run = |command, name| rig.run(&format!("{command} {}/{name}.pcap", dir.display()));
    for (name, index, expected) in [
        (
            "mbo-lost-reset-never-heals",
            0,
            json!({"bid_qty_raw": 828, "ask_qty_raw": 1224, "book_certain": true}),
        ),
        ("mbo-lost-tail-anchor-shows-it", 1, json!({"uncertain_reason": "gap"})),
        ("tob-lost-exponent", 0, json!({"price_exp": null})),
        ("mbp-relist-seen", 0, json!({"uncertain_reason": "no_anchor", "bid_levels": 0})),
        ("tob-gone-side-with-quantity", 0, json!({"bid_qty_raw": null, "ask_px_raw": 1001})),
    ] {
        let book = &run("book --json", name).ok().json()[index];
        assert!(
            expected.as_object().unwrap().iter().all(|(key, it)| book[key] == *it),
            "{name}: {book}"
        );
    }
    for (name, code) in [
        ("mbp-relist-lost", 0),
        ("mbp-relist-late", 0),
        ("mbp-last-instrument-seq-zero", 1),
        ("mbp-diverges-beside-lost-heartbeats", 1),
        ("tob-bad-strikes", 1),
    ] {
        assert_eq!(run("conformance", name).code, code, "{name}");
    }
    run("rows --market-data --format jsonl --out t", "../../captures/tob_btc_dual").ok();
    let is_btc = |it: &&Value| it["source_addr"] == "192.0.2.1" && it["symbol"] == "BTC";
    assert_eq!(rows(&rig, "t", "event").iter().filter(is_btc).count(), 4370);
}

#[test]
fn turning_market_data_on_back_fills_and_restarts_change_no_row() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let Some(store) = Store::with_schema(&rig) else { return };
    let mut venue = Venue::new(VenuePlan {
        start_ns: recently(),
        step_ns: 10_000_000,
        snapshot_every: 20,
        ..VenuePlan::new(Feed::MarketByOrder, rng.u64(..))
    });
    let sent: Vec<_> =
        (0..3000).map(|_| owned(venue.next_datagram())).filter(|_| rng.u8(..200) > 0).collect();
    write(&rig, "ams", &sent, 200 << 10);
    write(&rig, "whole", &sent, u64::MAX);
    configure(&rig, "ams", "", &store.table(&store.endpoint));
    load(&rig, "--once").ok();
    configure(
        &rig,
        "ams",
        "max_objects_per_pass = 2",
        &(store.table(&store.endpoint) + "[[market_data]]\nfeed = \"synthetic\"\nmagic = 0x4444"),
    );
    assert!(
        load(&rig, "--check")
            .ok()
            .out
            .contains("market_data feed=synthetic magic=0x4444 snapshot_levels=consumed")
    );
    let passes =
        (0..).take_while(|_| !load(&rig, "--once").ok().err.contains(": 0 objects loaded")).count();
    assert!(passes > 2, "{passes}");

    rig.run("rows whole --market-data --format jsonl --out t").ok();
    for (table, column) in [("event", "book_levels_after"), ("book_top", "book_certain")] {
        let whole = rows(&rig, "t", table);
        let expected = format!(
            "{}\t{}",
            whole.len(),
            whole.iter().map(|it| it[column].as_u64().unwrap()).sum::<u64>()
        );
        assert_eq!(
            store.query(&format!("SELECT count(), sum({column}) FROM db.{table} FINAL")),
            expected
        );
    }
    assert_eq!(
        store.query("SELECT count(), uniqExact(instrument_id) FROM db.instrument FINAL"),
        "20\t20"
    );
    assert_ne!(store.query("SELECT * FROM db.book_top_occurrence LIMIT 1"), "");
}

#[test]
fn injected_leads_come_back_with_states_missing_on_each_side() {
    for other_source in [synth::SOURCE_ADDR, Ipv4Addr::new(192, 0, 2, 77)] {
        let (rig, mut rng) = (Rig::offline(), rng());
        let Some(store) = Store::with_schema(&rig) else { return };
        // A thin book, so that states come again sooner than the lead.
        let plan = VenuePlan {
            start_ns: recently(),
            instruments: 2,
            depth: 6,
            ..VenuePlan::new(Feed::TopOfBook, rng.u64(..))
        };
        for (site, source_addr, lag_ns, skip) in
            [("ams", synth::SOURCE_ADDR, 0, 0), ("fra", other_source, 20_000_000, 300)]
        {
            let mut venue = Venue::new(VenuePlan { source_addr, ..plan.clone() });
            let mut sent: Vec<_> = (0..4000)
                .map(|_| owned(venue.next_datagram()))
                .skip(skip)
                .filter(|_| rng.u8(..100) > 0)
                .collect();
            sent.iter_mut().for_each(|(it, _)| it.recv_ns += lag_ns + rng.u64(..50_000));
            write(&rig, site, &sent, u64::MAX);
            configure(
                &rig,
                site,
                "",
                &(store.table(&store.endpoint)
                    + "[[market_data]]\nfeed = \"synthetic\"\nmagic = 0x445A"),
            );
            load(&rig, "--once").ok();
        }
        let counts = store.query(
            "SELECT countIf(abs(lead_ms - 20) < 0.06 AND first_observation = 'ams/synth'), countIf(abs(lead_ms - 20) >= 0.06), countIf(lead_ms IS NULL),
                sum(observations), (SELECT count() FROM db.book_top_change) FROM db.book_top_race",
        );
        let [right, wrong, unpaired, listed, states] =
            counts.split('\t').map(|it| it.parse().unwrap()).collect::<Vec<u64>>()[..]
        else {
            panic!()
        };
        assert!(
            wrong == 0 && unpaired > 0 && right > 5 * unpaired && listed == states,
            "{other_source}: {counts}"
        );
    }
}
