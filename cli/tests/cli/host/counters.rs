//! A NIC's own counters, which no virtual device has, in objects that are written to state them.

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Plan, Publisher};
use dz_wire::{Cause, Loss, Note, SECOND};

use super::*;

const START_NS: u64 = 1_800_000_000 * SECOND;
const STEP_NS: u64 = SECOND / 100;
/// The first number that is missing.
const MISSING_FROM: u64 = 1000;

#[derive(Clone, Copy)]
struct Case {
    /// How many each of the first site's feeds lacks. The second site has everything.
    missing: &'static [u64],
    dropped: u64,
    overruns: u64,
    /// How long after the gap the driver counted them.
    delay_millis: u64,
    reason: &'static str,
}

const CASE: Case = Case { missing: &[10], dropped: 0, overruns: 0, delay_millis: 0, reason: "" };
const CASES: [Case; 9] = [
    Case { dropped: 10, reason: "interface_drops", ..CASE },
    Case { dropped: 1, delay_millis: 2900, reason: "interface_drops", ..CASE },
    Case { dropped: 10, delay_millis: 4000, reason: "held_elsewhere", ..CASE },
    Case { overruns: 9, reason: "interface_drops", ..CASE },
    Case { overruns: 10, delay_millis: 2000, reason: "interface_overruns", ..CASE },
    Case { missing: &[10, 10], overruns: 10, reason: "interface_drops", ..CASE },
    Case { missing: &[10, 4, 6], overruns: 19, reason: "interface_drops", ..CASE },
    Case { missing: &[10, 4, 6], overruns: 20, reason: "interface_overruns", ..CASE },
    Case { missing: &[10, 0], overruns: 10, reason: "interface_overruns", ..CASE },
];

/// Writes 20 s of each feed at each site, under `dir`, in objects of about 2 s.
fn write_case(rig: &Rig, dir: &str, nth_case: u8, case: Case) {
    let counted_at = MISSING_FROM + 20 + case.delay_millis / 10;
    for (site, is_lossy) in SITES.into_iter().zip([true, false]) {
        for (nth, missing) in (0..).zip(case.missing) {
            let mut header =
                ObjectHeader { feed: format!("f{nth}"), ..ObjectHeader::synthetic(site) };
            header.identity.recorder = format!("r{nth_case}");
            // Within one environment, each case would lack the others' publishers.
            header.identity.env = format!("e{nth_case}");
            let path = rig.path(&format!("{dir}/{site}/f{nth}"));
            let mut archive = ArchiveWriter::new(&path, header).unwrap().rotating_at(20_000);
            let source_addr = [192, 0, nth_case, nth].into();
            let mut publisher = Publisher::new(Plan { source_addr, ..Plan::new(2000) });
            for number in 0..2000 {
                let (mut datagram, now_ns) =
                    (publisher.next_datagram().unwrap(), START_NS + number * STEP_NS);
                datagram.recv_ns = now_ns;
                if !is_lossy || !(MISSING_FROM..MISSING_FROM + missing).contains(&number) {
                    archive.datagram(&datagram).unwrap();
                }
                if is_lossy && number == counted_at {
                    let count = case.dropped + case.overruns;
                    let loss =
                        Loss::counted(Cause::Interface, count, now_ns - 20 * STEP_NS, now_ns);
                    let loss = Loss { overruns: Some(case.overruns), ..loss };
                    archive.note(&Note::Loss { ring: 0, loss }).unwrap();
                }
            }
            archive.rotate().unwrap();
        }
    }
}

fn expected(case: Case) -> Vec<&'static str> {
    case.missing.iter().filter(|it| **it > 0).map(|_| case.reason).collect()
}

#[test]
fn late_counts_reach_their_gap_and_each_excuses_one_datagram_of_one_feed() {
    let rig = Rig::offline();
    let gap_ns = START_NS + MISSING_FROM * STEP_NS;
    let [from, to] = [gap_ns - STEP_NS, gap_ns + STEP_NS].map(dz_storage::format_time);
    for (nth, case) in (0..).zip(CASES) {
        write_case(&rig, &format!("c{nth}"), nth, case);
        for narrowing in ["", &format!("--from {from} --to {to}")] {
            let report = Report(rig.run(&format!("report c{nth} --json {narrowing}")).ok().json());
            let reasons: Vec<_> = report.from(MISSING_FROM).iter().map(|it| it.2).collect();
            assert_eq!(reasons, expected(case), "case {nth} {narrowing}");
        }
    }
}

#[cfg(feature = "rows")]
#[test]
fn the_view_withholds_as_the_report_does_even_from_rows_of_the_first_release() {
    use crate::rig::store::{LOADER, Store};

    let rig = Rig::offline();
    let Some(store) = Store::with_schema(&rig) else { return };
    for (nth, case) in (0..).zip(CASES) {
        write_case(&rig, &format!("c{nth}"), nth, case);
        for site in SITES {
            let file = format!(
                "[loader]\nsite = \"{site}\"\nrecorder = \"r{nth}\"\nobjects_dir = \"c{nth}/{site}\"\n\
                 ledger = \"{site}{nth}.jsonl\"\n[metrics]\nlisten_addr = \"127.0.0.1:0\"\n{}",
                store.table(&store.endpoint)
            );
            rig.write("loader.toml", file);
            Ran::of(&mut rig.command(LOADER, "--config loader.toml --once")).ok();
        }
    }
    let assert_rules = || {
        let found = store.query("SELECT reason FROM db.sequence_gap_cross_site ORDER BY recorder");
        assert_eq!(
            Vec::from_iter(found.lines()),
            Vec::from_iter(CASES.into_iter().flat_map(expected))
        );
        let verdicts = "SELECT DISTINCT verdict FROM db.sequence_gap_cross_site WHERE reason = 'interface_drops'";
        assert_eq!(store.query(verdicts), "unverifiable");
    };
    assert_rules();
    store.execute(
        "INSERT INTO db.sequence_gap SELECT * REPLACE (
            toUInt8(verdict != 'upstream') AS clean, '' AS host_evidence, NULL AS spare_overruns,
            if(verdict = 'upstream', 'interface_overruns', 'single_site') AS reason, now64(9) AS loaded_ts)
        FROM db.sequence_gap FINAL",
    );
    assert_rules();
}
