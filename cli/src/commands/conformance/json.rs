//! The report as the spec's checker gives it under `rules`, with what that leaves out beside it.

use std::collections::BTreeMap;

use dz_analysis::conformance::{
    Counts, Example, InstanceFindings, RULE_SET_VERSION, Rule, Standing,
};
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use super::judged::Judged;

fn entry(rule: Rule, it: &Counts) -> Value {
    let counts = [
        ("pass", it.pass),
        ("violation", it.violation),
        ("suspected", it.suspected),
        ("unverifiable", it.unverifiable()),
        ("na", it.na),
    ];
    let counts: BTreeMap<_, _> = counts.into_iter().filter(|(_, count)| *count > 0).collect();
    let mut entry = json!({ "rule_id": rule.spec().id, "counts": counts });
    for (why, count) in it.doubts() {
        entry["unverifiable_by_reason"][<&str>::from(why)] = count.into();
    }
    entry
}

fn by_id(mut entries: Vec<Value>) -> Vec<Value> {
    entries.sort_by(|a, b| a["rule_id"].as_str().cmp(&b["rule_id"].as_str()));
    entries
}

fn instance((site, it): &(String, InstanceFindings)) -> Value {
    let example = |Example { at, instrument_id, expected, found }: &Example| {
        json!({
            "recv_ts": dz_storage::format_time(at.recv_ns), "sequence_number": at.seq,
            "instrument_id": instrument_id, "expected": expected, "found": found,
        })
    };
    let rules = it.findings.iter().map(|(rule, finding)| {
        let mut entry = entry(*rule, &finding.counts);
        if !finding.examples.is_empty() {
            entry["examples"] = finding.examples.iter().map(example).collect();
        }
        entry
    });
    json!({
        "site": site, "feed": it.feed.map(<&str>::from), "group_addr": it.group_addr,
        "source_addr": it.instance.source_addr, "channel_id": it.instance.channel_id,
        "dst_port": it.instance.dst_port, "port_role": it.role, "datagrams": it.datagrams,
        "rules": by_id(rules.collect()),
    })
}

pub fn report(judged: &Judged, problems: &[String]) -> Value {
    let (mut rules, mut not_run) = (Vec::new(), Vec::new());
    for (rule, standing) in &judged.standings {
        match standing {
            Standing::Ran(counts) => rules.push(entry(*rule, counts)),
            Standing::NeedsPort(_) => {
                rules.push(json!({ "rule_id": rule.spec().id, "counts": { "na": 1 } }))
            }
            _ => {}
        }
        not_run.extend(
            standing.why_not_run().map(|why| json!({ "rule_id": rule.spec().id, "reason": why })),
        );
    }
    json!({
        "rule_set_version": RULE_SET_VERSION, "rules": by_id(rules), "not_run": by_id(not_run),
        "instances": judged.instances.iter().map(instance).collect::<Value>(), "problems": problems,
    })
}

pub fn rules() -> Value {
    let rule = |rule: Rule| {
        let it = rule.spec();
        let feeds: Vec<_> = it.feed_names().collect();
        json!({ "rule_id": it.id, "severity": it.severity, "feeds": feeds, "section": it.section, "meaning": it.meaning })
    };
    Rule::iter().map(rule).collect()
}
