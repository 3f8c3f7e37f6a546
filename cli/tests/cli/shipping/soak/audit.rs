//! Holds what the store says against the publisher's own record.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use dz_wire::SECOND;

use super::SITES;
use super::publisher::{Fate, Record};
use crate::rig::store::Store;

/// How far from a recorder's own loss a verdict may be withheld, or fall on the recorder.
const NEAR_NS: u64 = 2 * SECOND;
/// A device's drops are allowed to have been counted late.
const NEAR_DEVICE_DROPS_NS: u64 = 4 * SECOND;

const WITHHELD_FOR_THE_HOST: [&str; 7] = [
    "partial_own_loss",
    "near_own_loss",
    "host_drops",
    "interface_drops",
    "ip_discards",
    "corrupt_datagram",
    "host_unwatched",
];

#[derive(Debug)]
struct Gap {
    site: usize,
    stream: (u8, u16),
    numbers: RangeInclusive<usize>,
    between_ns: (u64, u64),
    verdict: String,
    reason: String,
}

fn gaps(store: &Store) -> Vec<Gap> {
    let rows = store.query(
        "SELECT site, substring(feed, 2), dst_port, missing_from, missing_to,
            toUnixTimestamp64Nano(before_ts), toUnixTimestamp64Nano(after_ts), verdict, reason
        FROM db.sequence_gap_cross_site",
    );
    let parse = |line: &str| {
        let columns: Vec<_> = line.split('\t').collect();
        let number = |nth: usize| columns[nth].parse::<u64>().unwrap();
        Gap {
            site: SITES.iter().position(|it| *it == columns[0]).unwrap(),
            stream: (number(1) as u8, number(2) as u16),
            numbers: number(3) as usize..=number(4) as usize,
            between_ns: (number(5), number(6)),
            verdict: columns[7].into(),
            reason: columns[8].into(),
        }
    };
    rows.lines().map(parse).collect()
}

/// Of each number: how many `datagram` rows it has, and how many gaps it is in.
#[derive(Clone, Copy, Debug, Default)]
struct Mentions {
    held: u8,
    missing: u8,
    blind: bool,
}

/// Returns all that is wrong. What was sent after `until_ns` need not be accounted for, since a
/// gap takes a later arrival.
pub fn audit(store: &Store, record: &Record, until_ns: u64) -> Vec<String> {
    let (gaps, mut wrong) = (gaps(store), Vec::new());
    // When each site lost something through a fault of its own.
    let mut own_losses = SITES.map(|_| Vec::new());
    for (nth, site) in SITES.into_iter().enumerate() {
        for (&(feed, port), sent) in record {
            let mut mentions = vec![Mentions::default(); sent.len()];
            let held = store.query(&format!(
                "SELECT sequence_number FROM db.datagram FINAL
                WHERE site = '{site}' AND feed = 'f{feed}' AND dst_port = {port}"
            ));
            held.lines().for_each(|it| mentions[it.parse::<usize>().unwrap()].held += 1);
            for gap in gaps.iter().filter(|it| (it.site, it.stream) == (nth, (feed, port))) {
                for it in &mut mentions[gap.numbers.clone()] {
                    (it.missing, it.blind) = (it.missing + 1, gap.reason == "blind");
                }
            }
            let mut unaccounted = Vec::new();
            for (number, (sent, it)) in sent.iter().zip(mentions).enumerate() {
                let fate = sent.fates[nth];
                if it.missing > 0 && matches!(fate, Fate::Delivered | Fate::Corrupted) {
                    own_losses[nth].push(sent.at_ns);
                }
                let accounted = match (it.held, it.missing) {
                    (0, 0) => sent.at_ns > until_ns,
                    (0, 1) => true,
                    (1, 0) => fate == Fate::Delivered,
                    // Its rows were stored, and it was evicted before a killed loader could note that.
                    (1, 1) => fate == Fate::Delivered && it.blind,
                    _ => false,
                };
                unaccounted.extend((!accounted).then_some((number, sent.at_ns, fate, it)));
            }
            if let Some((first, last)) = unaccounted.first().zip(unaccounted.last()) {
                let count = unaccounted.len();
                wrong.push(format!("{site} f{feed}:{port}: {count} from {first:?} to {last:?}"));
            }
        }
        own_losses[nth].sort_unstable();
    }

    let mut tally = BTreeMap::<_, (usize, usize)>::new();
    for gap in &gaps {
        let troubled = |site: usize| {
            let (times, (from_ns, to_ns)) = (&own_losses[site], gap.between_ns);
            let next = times.get(times.partition_point(|it| it + NEAR_NS < from_ns));
            let overlaps = |it: &&Gap| it.between_ns.0 <= to_ns && from_ns <= it.between_ns.1;
            let mut there = gaps.iter().filter(|it| it.site == site).filter(overlaps);
            next.is_some_and(|it| {
                *it < to_ns + NEAR_NS
                    || (*it < to_ns + NEAR_DEVICE_DROPS_NS
                        && there.any(|it| it.reason == "interface_drops"))
            })
        };
        let fates: Vec<_> =
            record[&gap.stream][gap.numbers.clone()].iter().map(|it| it.fates[gap.site]).collect();
        let all = |allowed: &[Fate]| fates.iter().all(|it| allowed.contains(it));
        let right = match (&*gap.verdict, &*gap.reason) {
            ("publisher", _) => all(&[Fate::NeverSent]),
            ("path", _) => all(&[Fate::LostOnPath]),
            ("recorder", "own_loss" | "host_loss") => all(&[Fate::Delivered, Fate::Corrupted]),
            ("recorder", "blind") => troubled(gap.site),
            ("unverifiable", reason) if WITHHELD_FOR_THE_HOST.contains(&reason) => {
                troubled(gap.site)
            }
            ("unverifiable", "site_withholds") => {
                all(&[Fate::NeverSent, Fate::LostOnPath]) && (0..SITES.len()).any(troubled)
            }
            _ => false,
        };
        if !right && gap.between_ns.1 < until_ns {
            let runs: Vec<_> = fates.chunk_by(|a, b| a == b).map(|it| (it[0], it.len())).collect();
            wrong.push(format!("{gap:?} was {runs:?}"));
        }
        let entry = tally.entry((&*gap.verdict, &*gap.reason)).or_default();
        *entry = (entry.0 + 1, entry.1 + fates.len());
    }
    println!("{} datagrams numbered", record.values().map(Vec::len).sum::<usize>());
    for ((verdict, reason), (gaps, missing)) in &tally {
        println!("{verdict:>12} {reason:<17} {gaps:>6} gaps {missing:>8} missing");
    }
    for reason in
        ["blind", "held_elsewhere", "missed_everywhere", "interface_drops", "corrupt_datagram"]
    {
        if !tally.keys().any(|it| it.1 == reason) {
            wrong.push(format!("no gap is {reason}"));
        }
    }
    let judged = store.query("SELECT uniqExact(site) FROM db.conformance_judged");
    let violated = store.query(
        "SELECT site, rule_id, sum(violation_count) AS times FROM db.conformance_finding_latest
        GROUP BY site, rule_id HAVING times > 0",
    );
    if judged != "2" || !violated.is_empty() {
        wrong.push(format!("{judged} sites judged conformance, and found: {violated}"));
    }
    wrong
}
