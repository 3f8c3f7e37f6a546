//! Creating the schema, and upgrading the first recorder's.

use dz_schemas::{EventRow, Rows};
use dz_storage::durable;

use crate::loader::{archive, configure, load, recently};
use crate::rig::store::Store;
use crate::rig::*;

const INSTANCE: &str = "source_addr, channel_id, dst_port";

#[test]
fn the_checked_in_sql_is_what_the_row_types_give() {
    let printed = Rig::offline().run("schema print").ok().out;
    let tables = printed.split("\n\n--").next().unwrap();
    assert!(
        tables == include_str!("../../../schemas/sql/tables.sql").trim_end(),
        "write this to schemas/sql/tables.sql:\n{tables}"
    );
}

#[test]
fn stored_exponents_of_0_become_null_where_there_was_no_definition() {
    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    for table in ["event", "book_top"] {
        store.execute(&format!("ALTER TABLE db.{table} MODIFY COLUMN price_exp Int8 DEFAULT 0"));
        store.execute(&format!("ALTER TABLE db.{table} MODIFY COLUMN price_exp REMOVE DEFAULT"));
        store.execute(&format!(
            "INSERT INTO db.{table} (recv_ts, instrument_id, undefined) SELECT now64(), number, number FROM numbers(2)"
        ));
    }
    assert_eq!(store.apply(&rig).matches("MODIFY COLUMN").count(), 2);
    assert!(!store.apply(&rig).contains("MODIFY COLUMN"));
    for table in ["event", "book_top"] {
        let query = format!("SELECT price_exp IS NULL FROM db.{table} ORDER BY instrument_id");
        wait_until("the rows are rewritten", || store.query(&query) == "0\n1");
    }

    // As a spool holds them.
    let row = |undefined| EventRow { price_exp: Some(-2), undefined, ..Default::default() };
    let mut rows = Rows::of(&[row(false), row(true)], &Default::default());
    let at = rows.table.columns.iter().position(|it| it.name == "price_exp").unwrap();
    rows.columns[at].present.clear();
    let rows: Rows = durable::unpack(&durable::pack(&rows).unwrap()).unwrap();
    assert_eq!(
        (&*rows.columns[at].present, &*rows.columns[at].numbers),
        (&[true, false][..], &[-2_i64 as u64][..])
    );
}

#[test]
fn an_upgrade_keeps_every_row_the_operators_ttl_and_their_columns() {
    let rig = Rig::offline();
    let Some((store, current)) = Store::empty().zip(Store::with_schema(&rig)) else { return };
    store.execute(&format!("CREATE DATABASE {}", store.database));
    let added = "'copy_index', 'loaded_ts', 'retracted', 'reason', 'clean', 'before_send_ts', 'after_send_ts', 'shared_counter', \
        'duplicate_count', 'reordered_count', 'late_count', 'untracked_count', 'send_recv_ms'";
    for (table, version, time, key, rest) in [
        (
            "datagram",
            "",
            "recv_ts",
            "sequence_number, site, recv_ts",
            "TTL toDateTime(recv_ts) + INTERVAL 9 DAY",
        ),
        ("era", "anchor_certain", "anchor_ts", "site, recorder, anchor_ts", ""),
        (
            "segment_coverage",
            "",
            "start_ts",
            "segment_seq, site, recorder, start_ts",
            "SETTINGS index_granularity = 4096",
        ),
        ("sequence_gap", "", "before_ts", "era_anchor_ts, missing_from, site", ""),
    ] {
        let group = if matches!(table, "era" | "segment_coverage") { "group_addr" } else { "" };
        let columns = current.query(&format!(
            "SELECT name, type FROM system.columns WHERE database = '{}' AND table = '{table}' AND name NOT IN ({added}, '{group}')", current.database
        ));
        store.execute(&format!(
            "CREATE TABLE db.{table} ({}, remark String DEFAULT 'mine') ENGINE = ReplacingMergeTree({version})
             PARTITION BY toYYYYMMDD({time}) ORDER BY ({INSTANCE}, {key}) {rest}", columns.replace('\n', ", ")
        ));
        store.execute(&format!("INSERT INTO db.{table} (site, channel_id, {time}) SELECT 'old', number, now64() - INTERVAL 5 DAY FROM numbers(50)"));
    }
    store.execute("CREATE VIEW db.era_opening AS SELECT * FROM db.era");
    archive(&rig, "ams", recently(), 0..0);
    configure(&rig, "ams", "", &store.table(&store.endpoint));
    load(&rig, "--check").refused(&[
        "column datagram.copy_index is missing",
        "table sequence_run is missing",
        "schema apply",
    ]);

    let plan = rig.run("schema apply --config loader.toml --dry-run").ok().out;
    load(&rig, "--check").refused(&["earlier sort key"]);
    // An upgrade that was cut off just after an exchange.
    let exchange = plan.split(";\n").position(|sql| sql.contains("EXCHANGE TABLES")).unwrap();
    plan.split(";\n").take(exchange + 1).for_each(|sql| store.execute(sql));
    assert_eq!(store.apply(&rig).matches("EXCHANGE TABLES").count(), 3);
    assert!(!store.apply(&rig).contains("INSERT INTO"));
    load(&rig, "--check").ok();
    load(&rig, "--once").ok();
    load(&rig, "--once --reload").ok();
    for (table, loaded) in
        [("datagram", 6001), ("era", 6), ("segment_coverage", 6), ("sequence_gap", 1)]
    {
        let counts = store.query(&format!("SELECT countIf(site = 'old' AND remark = 'mine'), countIf(site = 'ams') FROM db.{table} FINAL"));
        assert_eq!(counts, format!("50\t{loaded}"), "{table}");
    }
    let engines = store.query(&format!(
        "SELECT name, engine_full FROM system.tables WHERE database = '{}'",
        store.database
    ));
    assert!(
        engines.contains("toIntervalDay(9)")
            && engines.contains("index_granularity = 4096")
            && !engines.contains("upgrading")
    );
}

#[test]
fn the_sql_for_clusters_and_accounts_parses() {
    let rig = Rig::offline();
    let Some(store) = Store::empty() else { return };
    for line in [
        "print --cluster main --database a`b'c",
        "print --accounts",
        "print --accounts --cluster main",
    ] {
        let printed = rig.run(&format!("schema {line}")).ok().out;
        for sql in printed.split_terminator(";\n") {
            store.query(&format!("SELECT formatQuery({})", dz_schemas::ddl::literal(sql)));
        }
        assert!(
            printed
                .lines()
                .filter(|it| it.ends_with("TO dz_loader;"))
                .all(|it| it.contains(" INSERT ON "))
        );
    }
}
