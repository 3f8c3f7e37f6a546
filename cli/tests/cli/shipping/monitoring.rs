//! The alerts and the dashboards, on a real Prometheus and the ClickHouse engine.

use std::collections::BTreeSet;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{OTHER_SOURCE_ADDR, Venue, VenuePlan};
use dz_wire::{Datagram, Feed, SECOND};
use serde_json::Value;

use super::{ROOT, read};
use crate::loader::{archive, configure, load, recently};
use crate::rig::store::{LOADER, Store};
use crate::rig::*;

const PROMETHEUS: &str = "127.0.0.1:9090";

/// The queries of a dashboard's variables, and of its panels.
fn queries(dashboard: &str, key: &str) -> (Vec<String>, Vec<String>) {
    let json: Value = serde_json::from_str(&read(&format!("deploy/grafana/{dashboard}"))).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let variables =
        list(&json["templating"]["list"]).into_iter().filter(|it| it["type"] == "query");
    let panels = list(&json["panels"]).into_iter().filter(|it| it["type"] != "row");
    (
        variables.map(|it| text(&it["query"])).collect(),
        panels.flat_map(|it| list(&it["targets"])).map(|it| text(&it[key])).collect(),
    )
}

/// False too while Prometheus is starting.
fn has_series(query: &str) -> bool {
    let encoded: String = query.bytes().map(|it| format!("%{it:02x}")).collect();
    let answer =
        sh(&format!("curl -s --noproxy '*' {PROMETHEUS}/api/v1/query?query={encoded} || true"));
    let answer: Value = serde_json::from_str(&answer).unwrap_or_default();
    assert!(answer["status"] != "error", "{query}: {answer}");
    let series = answer["data"]["result"].as_array();
    series.is_some_and(|it| it.iter().any(|it| it["value"][1] != "NaN"))
}

#[test]
fn every_alert_fires_in_a_case_and_has_a_runbook_entry() {
    let Some(()) = tools(&["promtool"]) else { return };
    sh(&format!(
        "cd {ROOT}/deploy/prometheus
        promtool check config prometheus.yml >&2; promtool test rules alerts.test.yml >&2"
    ));
    let [rules, cases, runbook] =
        ["deploy/prometheus/alerts.yml", "deploy/prometheus/alerts.test.yml", "docs/runbook.md"]
            .map(read);
    let alerts: Vec<_> =
        rules.lines().filter_map(|it| it.trim().strip_prefix("- alert: ")).collect();
    let entries: Vec<_> = runbook.lines().filter_map(|it| it.strip_prefix("### ")).collect();
    assert_eq!(alerts, entries);
    for alert in alerts {
        assert!(cases.contains(&format!("alertname=\"{alert}\"")), "{alert} has no case");
        assert!(rules.contains(&format!("runbook.md#{}\n", alert.to_lowercase())), "{alert}");
    }
}

#[test]
fn live_programs_give_every_series_that_the_health_panels_and_the_alerts_ask_for() {
    let Some(((), rig)) = tools(&["prometheus", "curl"]).zip(Rig::new()) else { return };
    let file = config(&feed(0, "sub0"), "", "rotate_interval = \"500ms\"");
    let _archive = rig.record(&file);
    let live = file.split("[archive]").next().unwrap().replace("r1", "r2");
    rig.write("live.toml", live + "[metrics]\nlisten_addr = \"127.0.0.1:9200\"");
    let tables = "[files]\ndir = \"tables\"";
    rig.write(
        "inline.toml",
        format!("[inline]\nspool_dir = \"disk\"\nledger = \"live\"\n{tables}"),
    );
    let loader = "[loader]\nsite = \"ams\"\nrecorder = \"r1\"\nobjects_dir = \"disk/completed\"";
    rig.write("loader.toml", format!("{loader}\nledger = \"ledger\"\npoll_interval = 1\n{tables}"));
    rig.sh(&format!(
        "cp {ROOT}/deploy/prometheus/*.yml .
        sed -i 's/15s/500ms/; s/\"127.0.0.1:9100\"/&, \"127.0.0.1:9200\"/' prometheus.yml"
    ));
    let _others = [
        (RECORDER, "--config live.toml --inline-config inline.toml --run-for 5m"),
        (LOADER, "--config loader.toml --watch"),
        ("prometheus", &format!("--config.file prometheus.yml --storage.tsdb.path tsdb --web.listen-address {PROMETHEUS}")),
    ]
    .map(|(program, line)| Process::spawn(&mut rig.command(program, line)));
    let _traffic = Numbered::to(0, 100).in_background(1);

    let (variables, panels) = queries("recorder-health.json", "expr");
    let variables = variables.iter().map(|it| {
        let (series, label) = it["label_values(".len()..it.len() - 1].rsplit_once(", ").unwrap();
        format!("count by ({label}) ({series}) unless on ({label}) vector(1)")
    });
    let rules = read("deploy/prometheus/alerts.yml");
    let words = rules.split(|it: char| !it.is_ascii_alphanumeric() && !"_:".contains(it));
    let families: BTreeSet<_> =
        words.filter(|it| it.starts_with("dz_") || it.starts_with("dz:")).map(Into::into).collect();
    let jobs =
        rules.match_indices("up{").map(|(at, _)| rules[at..].split(' ').next().unwrap().into());
    assert!(panels.len() > 20 && families.len() > 20);
    for query in variables.chain(panels).chain(families).chain(jobs) {
        let values = [
            ("$site", "ams"),
            ("$recorder", "(r1|r2)"),
            ("$feed", "f0"),
            ("$__rate_interval", "1m"),
        ];
        let query = values.iter().fold(query, |query, (name, value)| query.replace(name, value));
        wait_until(&query, || has_series(&query));
    }
}

/// As Grafana and its ClickHouse plugin would, over a range of seconds.
fn expand(sql: &str, (from, to): (u64, u64)) -> String {
    let mut sql = sql.replace("${database}.", "db.").replace("${feed:singlequote}", "'synthetic'");
    for (name, text) in [
        ("$__timeFilter(", "@ >= $__fromTime AND @ <= $__toTime"),
        ("$__timeInterval(", "toStartOfInterval(toDateTime(@), INTERVAL 60 second)"),
    ] {
        while let Some((before, rest)) = sql.split_once(name) {
            let (column, after) = rest.split_once(')').unwrap();
            sql = [before, &text.replace('@', column), after].concat();
        }
    }
    sql.replace("$__fromTime", &format!("toDateTime({from})"))
        .replace("$__toTime", &format!("toDateTime({to})"))
}

/// Two sites with gaps, two that race on a market, and a venue that is ahead of both.
fn fill(rig: &Rig, store: &Store, start_ns: u64) {
    archive(rig, "ams", start_ns, 1995..2000);
    archive(rig, "fra", start_ns, 5990..5993);
    for (site, behind_ns) in [("nyc", 0), ("tyo", 2_000_000)] {
        let (dir, header) = (rig.path(&format!("{site}/synthetic")), ObjectHeader::synthetic(site));
        let mut writer = ArchiveWriter::new(&dir, header).unwrap();
        let plan =
            VenuePlan { source_addr: OTHER_SOURCE_ADDR, ..VenuePlan::new(Feed::TopOfBook, 1) };
        let mut venue = Venue::new(VenuePlan { start_ns: start_ns + 600 * SECOND, ..plan });
        for _ in 0..300 {
            let sent = venue.next_datagram();
            writer.datagram(&Datagram { recv_ns: sent.recv_ns + behind_ns, ..sent }).unwrap();
        }
        writer.rotate().unwrap();
    }
    for site in ["ams", "fra", "nyc", "tyo"] {
        let market = "[[market_data]]\nfeed = \"synthetic\"\nmagic = 0x445A\n\
                      [[conformance]]\nfeed = \"synthetic\"\nverdicts = \"all\"";
        configure(rig, site, market, &store.table(&store.endpoint));
        load(rig, "--once").ok();
    }
    let columns = "feed, symbol, book_key, price_exp, qty_exp";
    store.execute(&format!(
        "INSERT INTO db.venue_book_top (observation, recv_ts, change_index, {columns})
        SELECT 'venue', recv_ts - INTERVAL 1 MILLISECOND, message_index, {columns}
        FROM db.book_top WHERE site = 'nyc'"
    ));
}

#[test]
fn every_sql_panel_and_every_query_in_the_manual_finds_rows() {
    let (rig, start_ns) = (Rig::offline(), recently());
    let Some(store) = Store::with_schema(&rig) else { return };
    fill(&rig, &store, start_ns);
    let (start, (variables, panels)) =
        (start_ns / SECOND, queries("loss-and-races.json", "rawSql"));
    assert!(panels.len() > 5);
    for sql in variables.iter().chain(&panels) {
        assert_ne!(store.query(&expand(sql, (start - 60, start + 900))), "", "{sql}");
        assert_eq!(store.query(&expand(sql, (start - 900, start - 60))), "", "{sql}");
    }

    let manual = read("docs/queries.md");
    let blocks = super::blocks(&manual, "sql");
    assert!(blocks.len() > 5);
    for sql in blocks {
        assert_ne!(store.query(&sql.replace("recorder.", "db.").replace(';', "")), "", "{sql}");
    }
}
