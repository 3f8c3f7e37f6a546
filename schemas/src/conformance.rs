//! The tables that say whether a publisher kept to the spec.

use std::net::Ipv4Addr;

use dz_wire::PortRole;

use crate::Time;
use crate::table::table;

table! {
    /// How one rule fared on one instance in one object.
    #[derive(Clone, Debug)]
    FindingRow<'a> in "conformance_finding"
    by [rule_id, source_addr, channel_id, dst_port, window_start, site, recorder, rule_set_version,
        group_addr]
    on window_start, LatestRun, ttl None;
    run_ts: Time = "When the rules ran.",
    rule_id: &'a str,
    severity: &'a str,
    rule_set_version: &'a str,
    site,
    recorder,
    env,
    feed: &'a str,
    group_addr: Ipv4Addr,
    port_role: PortRole,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    window_start: Time = "The object's least and greatest receive time.",
    window_end: Time,
    verdict: &'a str = "The worst outcome of the rule's opportunities.",
    detail: String,
    object_key,
    derivation,
    first_seq: u64 = "The first and last datagram with that outcome.",
    last_seq: u64,
    pass_count: u64,
    violation_count: u64,
    unverifiable_count: u64,
    na_count: u64,
}

table! {
    /// One instance of one judged object. The counts are of rules, by verdict.
    #[derive(Clone, Debug)]
    JudgedRow<'a> in "conformance_judged"
    by [feed, group_addr, source_addr, channel_id, dst_port, window_start, object_key, site,
        recorder, rule_set_version]
    on window_start, LatestRun, ttl None;
    run_ts: Time,
    rule_set_version: &'a str,
    site,
    recorder,
    env,
    feed: &'a str,
    group_addr: Ipv4Addr,
    source_addr: Ipv4Addr,
    channel_id: u8,
    dst_port: u16,
    window_start: Time,
    window_end: Time,
    object_key,
    derivation,
    pass: u32,
    violation: u32,
    unverifiable: u32,
    na: u32,
    violation_must: u32,
    violation_should: u32,
    violation_info: u32,
    refused: u32 = "The object's datagrams that were beyond a limit, and not judged.",
}
