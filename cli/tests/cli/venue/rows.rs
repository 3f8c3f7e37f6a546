//! `venue rows`, and the views over what it writes.

use std::collections::HashMap;

use dz_query::venue::Progress;
use dz_storage::venue::Found;
use dz_wire::Feed;
use serde_json::{Value, json};

use super::world::*;
use crate::loader::{configure, load};
use crate::rig::store::Store;
use crate::rig::*;

#[expect(dead_code, reason = "its main is not run")]
#[path = "../../../examples/venue_adapter.rs"]
mod example;

const LISTING: &str = r#"{"type":"listing","symbol":"A","price_exp":-2,"qty_exp":0}"#;

/// Each is the keys of an event of `A`, or a whole message if it does not start with a key.
fn said(lines: &[&str]) -> Vec<(u64, String)> {
    let now = dz_runtime::wall_ns() / dz_wire::SECOND / 86_400 * 86_400 * dz_wire::SECOND;
    let whole = |it: &str| match it.starts_with('"') {
        true => format!(r#"{{"symbol":"A","ts":1,"type":{it}}}"#),
        false => it.into(),
    };
    (now..).zip(lines.iter().map(|it| whole(it))).collect()
}

fn table(rig: &Rig, name: &str) -> Vec<Value> {
    let text = rig.sh(&format!("cat t/{name}/* 2>/dev/null || true"));
    let mut rows: Vec<Value> = text.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    rows.sort_by_key(|it| {
        [&it["segment_seq"], &it["message_index"], &it["change_index"]].map(Value::as_u64)
    });
    rows
}

fn tops(rig: &Rig) -> Vec<String> {
    let side = |row: &Value, side: &str| {
        let [price, quantity, count] =
            ["px_raw", "qty_raw", "source_count"].map(|it| &row[format!("{side}_{it}")]);
        format!("{price}x{quantity}({count})").replace("(null)", "").replace("nullxnull", "-")
    };
    table(rig, "venue_book_top")
        .iter()
        .map(|it| format!("{} {}", side(it, "bid"), side(it, "ask")))
        .collect()
}

fn total(rig: &Rig, column: &str) -> u64 {
    table(rig, "venue_object").iter().map(|it| it[column].as_u64().unwrap()).sum()
}

const ROWS: &str = "venue rows venue --out t --format jsonl";

#[test]
fn a_book_gives_rows_only_while_it_is_whole_wherever_the_objects_end() {
    let script = [
        (r#""level","side":"bid","px":"1","qty":"1""#, ""),
        (LISTING, ""),
        (r#""level","side":"bid","px":"2","qty":"1""#, ""),
        (r#""book","bids":[["99.5","12"],["99","3"]],"asks":[["100.5",7]]"#, "9950x12 10050x7"),
        (r#""level","side":"bid","px":"98","qty":"4""#, ""),
        (r#""level","side":"bid","px":"99.50","qty":"0""#, "9900x3 10050x7"),
        (r#""level","side":"bid","px":"99.001","qty":"5""#, ""),
        (r#""level","side":"ask","px":1.002e2,"qty":"5""#, "9900x3 10020x5"),
        (r#""clear","side":"ask","px":"100.5""#, ""),
        (r#""level","side":"ask","px":"100.2","qty":0"#, "9900x3 -"),
        (r#""trade","px":"1","qty":"1""#, ""),
        (r#""desync""#, ""),
        (r#""level","side":"bid","px":"99.2","qty":"1""#, ""),
        (r#""clear","side":"both""#, ""),
        (r#""level","side":"bid","px":"-0.5","qty":"1""#, "-50x1 -"),
        (
            r#""quote","bid":["99.5","12",2],"ask":["100.5","7",3],"sid":4,"seq":"5""#,
            "9950x12(2) 10050x7(3)",
        ),
        (r#""quote","bid":["99.5","12",2],"ask":["100.5","7",3]"#, ""),
        (r#""level","side":"ask","px":"100.5","qty":"7""#, "9950x12(2) 10050x7"),
        (r#""quote","bid":["0","0",0],"ask":null"#, "0x0 -"),
        (r#""quote","bid":["1","1"]"#, ""),
        (r#""quote","bid":null,"aks":null"#, ""),
        (r#"{"type":"quo"#, ""),
        ("pong", ""),
        (r#""delisting""#, ""),
        (r#""quote","bid":["1","1"],"ask":null"#, ""),
        (r#""listing","price_exp":"-3","qty_exp":0.0"#, ""),
        (LISTING, ""),
        (
            "\u{FEFF}[{\"type\":\"quote\",\"symbol\":\"\\u0041\",\"ts\":1,\"bid\":[1,1],\"ask\":null},{}]\r",
            "1000x1 -",
        ),
    ];
    let expected: Vec<_> = script.iter().map(|it| it.1).filter(|it| !it.is_empty()).collect();
    for each in [1, 4, 100] {
        let rig = Rig::offline();
        record(&rig, &said(&script.map(|it| it.0)), each);
        let printed = rig.run(ROWS).ok().out;
        assert!(printed.contains("ignored_key"), "{printed}");
        assert_eq!(tops(&rig), expected);
        let counts = [
            "message",
            "refused",
            "event",
            "unpriced",
            "unknown_instrument",
            "desync",
            "unanchored",
            "book_top",
            "ignored_key",
        ];
        assert_eq!(
            counts.map(|it| total(&rig, &format!("{it}_count"))),
            [28, 5, 19, 1, 2, 1, 2, 9, 1]
        );
        let quote = &table(&rig, "venue_book_top")[5];
        assert_eq!(quote["book_key"], 0xE262_FFA6_6427_DB4A_u64);
        assert_eq!([&quote["upstream_sid"], &quote["upstream_seq"]], [4, 5]);
        if each == 100 {
            let refusals = json!([["malformed", 1], ["schema", 3], ["truncated", 1]]);
            assert_eq!(table(&rig, "venue_object")[0]["refusals"], refusals);
        }
    }
}

#[test]
fn a_missing_or_changed_object_voids_the_books_and_erases_no_row() {
    let rig = Rig::offline();
    let level = |price: u8| format!(r#""level","side":"bid","px":{price},"qty":1"#);
    let (book, levels) = (r#""book","bids":[],"asks":[]"#, [1, 2, 3, 4, 5].map(level));
    let lines = [LISTING, book, &levels[0], &levels[1], &levels[2], &levels[3], book, &levels[4]];
    let objects = record(&rig, &said(&lines), 2);
    let whole = std::fs::read(&objects[1]).unwrap();
    std::fs::write(&objects[1], [&whole[..20], &[!whole[20]], &whole[21..]].concat()).unwrap();
    rig.run(ROWS).refused(&[objects[1].file_name().unwrap().to_str().unwrap(), "sha256"]);
    assert_eq!((tops(&rig), total(&rig, "unanchored_count")), (vec!["500x1 -".into()], 2));

    // With a state, what was evicted since the last run is not needed.
    std::fs::write(&objects[1], whole).unwrap();
    rig.sh(&format!("rm -r t; mv {} held", objects[2].display()));
    rig.sh(&format!("mv {} last", objects[3].display()));
    rig.run(&format!("{ROWS} --state state")).ok();
    rig.sh(&format!("rm {}; mv held {}", objects[0].display(), objects[2].display()));
    assert!(rig.run(&format!("{ROWS} --state state")).ok().out.contains("2 messages in 1 object"));
    assert_eq!(tops(&rig), ["100x1 -", "200x1 -", "300x1 -", "400x1 -"]);
    rig.run(ROWS).refused(&["listings or books are in an earlier object"]);
    assert_eq!(tops(&rig).len(), 4);
}

#[test]
fn the_published_example_reads_with_no_manifest() {
    let (rig, hex) =
        (Rig::offline(), "445a55505354524d010001000200017773000000002a36fe9c9717020000007b7d");
    rig.write("venue/a.dzus", hex::decode(hex).unwrap());
    assert_eq!(rig.run("venue cat venue --stamps").ok().out, "1700000000000000000\tws\t{}\n");
    rig.run("venue rows venue --out t").ok();
    rig.run(ROWS).ok();
    rig.sh("rm t/venue_object/*.parquet");
    let row = &table(&rig, "venue_object")[0];
    assert_eq!((&row["connections"], &row["refusals"]), (&json!(["ws"]), &json!([["schema", 1]])));
    rig.write("venue/a.dzus", &hex::decode(hex).unwrap()[..17]);
    rig.run(ROWS).refused(&["a.dzus: holds no message"]);
}

#[test]
fn the_example_adapter_gives_rows() {
    let rig = Rig::offline();
    record(
        &rig,
        &said(&["T,BTC-USD,1700000000000,99.50,12,100.50,7", "T,BTC-USD,1,,,1,1", "X"]),
        3,
    );
    let recording = Found::at(&[rig.path("venue")]).recordings.remove(0);
    let derived = Progress::<example::Acme>::default().derive(
        (&recording.header, &recording.objects[0]),
        1,
        |_| {},
    );
    let counts = derived.unwrap().counts;
    assert_eq!((counts.book_top_count, counts.refusals), (2, vec![("schema", 1)]));
}

fn insert(rig: &Rig, store: &Store) {
    rig.run(&format!(
        "venue rows venue --endpoint {} --database {}",
        store.endpoint, store.database
    ))
    .ok();
}

#[test]
fn deriving_an_object_again_replaces_all_its_rows() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    let quote = |price: u8| format!(r#""quote","bid":[{price},1],"ask":null"#);
    let settled = "SELECT groupArray(bid_px_raw) FROM (SELECT * FROM db.venue_book_top_settled ORDER BY recv_ts)";
    let mut lines = said(&[LISTING, &quote(1), &quote(2), &quote(3)]);
    for (changed, expected) in [(None, "[100,200,300]"), (Some(2), "[100,300]"), (Some(0), "[]")] {
        changed.into_iter().for_each(|nth: usize| lines[nth].1 = "?".into());
        record(&rig, &lines, 4);
        insert(&rig, &store);
        assert_eq!(store.query(settled), expected);
    }
    let object = "SELECT connections, refusals FROM db.venue_object ORDER BY run_ts DESC LIMIT 1";
    assert_eq!(store.query(object), "['ws']\t[('malformed',2)]");
}

#[test]
fn the_race_gives_the_delay_across_objects_and_with_states_missing_on_either_side() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let Some(store) = Store::with_schema(&rig) else { return };
    for feed in [Feed::TopOfBook, Feed::MarketByPrice] {
        let world = World::new(&mut rng, feed, 3000);
        let (mut heard, mut sent) = (world.steps.clone(), world.sent(&world.steps));
        // A book of deltas that lacks one is another book from there on.
        if feed == Feed::TopOfBook {
            heard.retain(|_| rng.u8(..20) > 0);
            sent.retain(|it| it.1 != dz_wire::PortRole::Mktdata || rng.u8(..20) > 0);
        }
        let mut said = world.said(&heard);
        said.iter_mut().for_each(|it| it.1 = it.1.replace("ETH-USD", "eth-usd "));
        record(&rig, &said, 101);
        archive(&rig, &sent);
        rig.sh("rm -rf ledger* state*");
        ["book_top", "venue_book_top"]
            .into_iter()
            .for_each(|it| store.execute(&format!("TRUNCATE TABLE db.{it}")));
        let market = format!("[[market_data]]\nfeed = \"synthetic\"\nmagic = {}\n", feed.magic());
        configure(&rig, "ams", "", &(store.table(&store.endpoint) + &market));
        load(&rig, "--once --reload").ok();
        insert(&rig, &store);

        // A state that both have at one tick is a pair, and every other row stands alone.
        let mut seen = HashMap::<_, [u64; 2]>::new();
        let rows = store.query(
            "SELECT startsWith(observation, 'venue'), toUnixTimestamp64Nano(recv_ts), symbol_key, book_key FROM db.feed_race_occurrence",
        );
        for row in rows.lines().map(|it| it.splitn(3, '\t').collect::<Vec<_>>()) {
            let is_venue = u64::from(row[0] == "1");
            seen.entry((row[1].parse::<u64>().unwrap() + is_venue * DELAY_NS, row[2]))
                .or_default()[is_venue as usize] += 1;
        }
        let pairs: u64 = seen.values().map(|[a, b]| a.min(b)).sum();
        let alone: u64 = seen.values().map(|[a, b]| a.abs_diff(*b)).sum();
        assert!(
            pairs > 1000 && (alone > 100 || feed == Feed::MarketByPrice && alone == 0),
            "{pairs} {alone}"
        );
        let races = "SELECT countIf(lead_ms = 2.5 AND first_observation = 'venue/ams/v' AND last_observation = 'ams/synth' \
            AND exponents_agree AND symbols_agree = (symbol_key != 'ETH-USD')), countIf(lead_ms IS NULL), count() FROM db.feed_race";
        assert_eq!(store.query(races), format!("{pairs}\t{alone}\t{}", pairs + alone));
    }
    let numbered = "SELECT countIf(occurrence != nth) FROM (SELECT *, row_number() OVER (PARTITION BY symbol_key, book_key \
        ORDER BY recv_ts, toUInt64(extract(object_key, '-([0-9]+)[.]dzus')), occurrence) AS nth FROM db.venue_book_top_occurrence)";
    assert_eq!(store.query(numbered), "0");
    store.execute("INSERT INTO db.venue_book_top SELECT * REPLACE ('third' AS observation, -3 AS price_exp) FROM db.venue_book_top");
    assert_eq!(
        store.query("SELECT DISTINCT observations, exponents_agree FROM db.feed_race"),
        "3\t0"
    );
}
