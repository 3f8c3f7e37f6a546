//! What a judge found, by instance and by rule, and as rows.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_schemas::{FindingRow, JudgedRow, Origin, Rows, Time};
use dz_wire::{ChannelInstance, Feed, PortRole};
use strum::IntoEnumIterator;

use super::options::Options;
use super::rules::{Need, RULE_SET_VERSION, Rule, Severity};
use super::tally::{Counts, Example, Finding};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Judgement {
    pub instances: Vec<InstanceFindings>,
    /// Datagrams of instances beyond the limit.
    pub refused: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstanceFindings {
    pub instance: ChannelInstance,
    pub group_addr: Ipv4Addr,
    pub role: PortRole,
    /// Unset if no datagram had a feed's magic.
    pub feed: Option<Feed>,
    /// Which of its channel's ports have been seen, by role.
    pub roles: [bool; 3],
    pub datagrams: u64,
    /// The first and last number to arrive.
    pub seqs: (u64, u64),
    /// Of the rules that had an opportunity.
    pub findings: BTreeMap<Rule, Finding>,
}

/// How a rule of one of the feeds fared over all instances.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Ran(Counts),
    /// With the option's name.
    NeedsOption(&'static str),
    NeedsPort(PortRole),
    /// Nothing that it is about was sent.
    NoOpportunity,
}

impl Standing {
    pub fn counts(&self) -> Option<&Counts> {
        if let Self::Ran(counts) = self { Some(counts) } else { None }
    }

    pub fn why_not_run(&self) -> Option<String> {
        match self {
            Self::Ran(_) => None,
            Self::NeedsOption(name) => Some(format!("--{name} is not set")),
            Self::NeedsPort(role) => Some(format!("there was no {role} traffic")),
            Self::NoOpportunity => Some("nothing that they are about was sent".into()),
        }
    }
}

impl InstanceFindings {
    fn lacks_port(&self, rule: Rule) -> Option<PortRole> {
        rule.spec().needs.iter().find_map(|need| match need {
            Need::Port(role) if !self.roles[*role as usize] => Some(*role),
            _ => None,
        })
    }

    fn rules(&self) -> impl Iterator<Item = Rule> {
        let applies = |rule: &Rule| self.feed.is_some_and(|feed| rule.spec().applies_to(feed));
        Rule::iter().filter(move |rule| applies(rule) || self.findings.contains_key(rule))
    }
}

impl Judgement {
    /// Every rule of the feeds that were seen.
    pub fn standings<'a>(
        instances: impl IntoIterator<Item = &'a InstanceFindings>,
        options: &Options,
    ) -> BTreeMap<Rule, Standing> {
        let mut all = BTreeMap::new();
        for it in instances {
            for rule in it.rules() {
                let option = rule.spec().needs.iter().find_map(|need| need.unset_option(options));
                let idle = option
                    .map(Standing::NeedsOption)
                    .or(it.lacks_port(rule).map(Standing::NeedsPort));
                let idle = idle.unwrap_or(Standing::NoOpportunity);
                match (all.entry(rule).or_insert(idle.clone()), it.findings.get(&rule)) {
                    (Standing::Ran(total), Some(finding)) => total.add(&finding.counts),
                    (standing, Some(finding)) => *standing = Standing::Ran(finding.counts.clone()),
                    (standing @ Standing::NeedsPort(_), None) => *standing = idle,
                    _ => {}
                }
            }
        }
        all
    }
}

/// The object that a judgement is of.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    pub origin: &'a Origin,
    pub feed: &'a str,
    pub span_ns: (u64, u64),
    pub run_ns: u64,
}

/// From worst to best. A suspicion counts as unverifiable.
const VERDICTS: [&str; 4] = ["violation", "unverifiable", "pass", "na"];

impl Judgement {
    /// The rows of `conformance_finding`, with `all` not only of violations, and `conformance_judged`.
    pub fn rows(&self, window: Window<'_>, all: bool) -> [Rows; 2] {
        let Window { origin, feed, span_ns, run_ns } = window;
        let (run_ts, window_start, window_end) = (Time(run_ns), Time(span_ns.0), Time(span_ns.1));
        let (mut findings, mut judged, rule_set_version) =
            (Vec::new(), Vec::new(), RULE_SET_VERSION);
        let blank = JudgedRow {
            run_ts,
            rule_set_version,
            feed,
            window_start,
            window_end,
            group_addr: Ipv4Addr::UNSPECIFIED,
            source_addr: Ipv4Addr::UNSPECIFIED,
            channel_id: 0,
            dst_port: 0,
            pass: 0,
            violation: 0,
            unverifiable: 0,
            na: 0,
            violation_must: 0,
            violation_should: 0,
            violation_info: 0,
            refused: 0,
        };
        for it in &self.instances {
            let (ChannelInstance { source_addr, channel_id, dst_port }, group_addr) =
                (it.instance, it.group_addr);
            let mut row =
                JudgedRow { group_addr, source_addr, channel_id, dst_port, ..blank.clone() };
            let unrun = Finding::default();
            // A rule that lacks a port is shown once for its channel.
            let is_first = it.roles.iter().position(|seen| *seen) == Some(it.role as usize);
            for rule in it.rules() {
                let (lacks, spec) = (it.lacks_port(rule).filter(|_| is_first), rule.spec());
                let Some(finding) = it.findings.get(&rule).or(lacks.map(|_| &unrun)) else {
                    continue;
                };
                let Counts { pass, violation, suspected, na, .. } = finding.counts;
                let unverifiable = finding.counts.unverifiable() + suspected;
                let worst =
                    [violation, unverifiable, pass].iter().position(|it| *it > 0).unwrap_or(3);
                *[&mut row.violation, &mut row.unverifiable, &mut row.pass, &mut row.na][worst] +=
                    1;
                *match spec.severity {
                    Severity::Must => &mut row.violation_must,
                    Severity::Should => &mut row.violation_should,
                    Severity::Info => &mut row.violation_info,
                } += u32::from(violation > 0);
                let (first_seq, last_seq) = finding.violated.unwrap_or(it.seqs);
                findings.extend((all || violation > 0).then(|| FindingRow {
                    run_ts,
                    rule_set_version,
                    feed,
                    group_addr,
                    source_addr,
                    channel_id,
                    dst_port,
                    window_start,
                    window_end,
                    first_seq,
                    last_seq,
                    rule_id: spec.id,
                    severity: spec.severity.into(),
                    port_role: it.role,
                    verdict: VERDICTS[worst],
                    detail: detail(finding, lacks),
                    pass_count: pass,
                    violation_count: violation,
                    unverifiable_count: unverifiable,
                    na_count: na,
                }));
            }
            judged.push(row);
        }
        if judged.is_empty() {
            judged.push(blank);
        }
        judged[0].refused = self.refused.try_into().unwrap_or(u32::MAX);
        [Rows::of(&findings, origin), Rows::of(&judged, origin)]
    }
}

/// The first example, and then in brackets why anything could not be decided.
fn detail(finding: &Finding, lacks: Option<PortRole>) -> String {
    let example = finding.examples.first().map(|it| format!("number {}: {it}", it.at.seq));
    let reasons = finding.counts.doubts().map(|(why, _)| format!("[{}]", <&str>::from(why)));
    let lacks = lacks.map(|role| format!("[no {role} traffic]"));
    example.into_iter().chain(reasons).chain(lacks).collect::<Vec<_>>().join(" ")
}

impl std::fmt::Display for Example {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.instrument_id.map(|id| write!(f, "instrument {id}: ")).transpose()?;
        write!(f, "expected {}, found {}", self.expected, self.found)
    }
}
