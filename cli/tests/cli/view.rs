//! Loads worlds into ClickHouse, and holds its view against the report.

#![allow(dead_code, reason = "the worlds' oracles are in `query/tests`")]

#[path = "../../../query/tests/simulation/files.rs"]
mod files;
#[path = "../../../query/tests/simulation/troubled.rs"]
mod troubled;
#[path = "../../../query/tests/simulation/venue.rs"]
pub mod venue;
#[path = "../../../query/tests/simulation/world.rs"]
mod world;

use std::net::Ipv4Addr;

use dz_analysis::Deriver;
use dz_query::Problems;
use dz_schemas::Rows;
use dz_sinks::RowSink;
use dz_sinks::clickhouse::{ClickHouse, Limits};
use dz_wire::Source;

use crate::rig::store::Store;
use crate::rig::{Rig, rng};
use world::World;

#[test]
fn the_view_in_clickhouse_rules_as_the_report_does() {
    let Some(store) = Store::with_schema(&Rig::offline()) else { return };
    let limits = Limits {
        batching: Default::default(),
        max_rows: 1 << 20,
        max_bytes: 1 << 30,
        attempts: 1,
        concurrency: 1,
    };
    let (sink, mut rng) = (ClickHouse::new(store.server(), limits), rng());
    let (mut blocks, mut expected) = (Vec::new(), Vec::new());
    for nth in 0..std::env::var("SCENARIOS").map_or(120, |it| it.parse().unwrap()) {
        // Worlds that shared a group and a time would hear of each other's publishers.
        let (seed, address) = (rng.u64(..), Ipv4Addr::from_bits(0xE900_0000 + 2 * nth));
        let files = if nth % 3 == 2 {
            let files = files::Files::empty();
            venue::Venue::new(seed, address).write(&files.inputs.paths[0], &mut rng).unwrap();
            files
        } else {
            let mut world = if nth % 3 == 0 {
                World::new(seed, address)
            } else {
                World::troubled(seed, address).0
            };
            world.group = address;
            world.sites.iter_mut().for_each(|site| site.recorder += &format!("-{nth}"));
            world.write(&mut rng)
        };
        let problems = Problems::default();
        let mut write = |rows: &Rows| {
            if rows.len > 0 && rows.table.name != "datagram" {
                blocks.extend(sink.unit("").write(rows).unwrap());
            }
        };
        for recording in files.inputs.find(&problems) {
            let mut deriver = Deriver::default();
            let read = files.inputs.read(&recording, &problems, |_, opened| {
                let mut deriving = deriver.open(&opened.opening, opened.origin.clone(), &mut write);
                opened.file.drain(&mut deriving)?;
                deriving.close();
                Ok(())
            });
            read.unwrap();
            deriver.finish(&mut write);
        }
        let survey = files.survey();
        let describe = |gap: dz_query::report::Ruled| {
            let name = |it: &usize| &*survey.vantages[*it].recorder;
            let mut holders: Vec<_> = gap.seen_at.iter().map(name).collect();
            holders.sort_unstable();
            let (row, reason) = (&gap.row, <&str>::from(gap.row.reason));
            let (from, to, site) =
                (row.missing_from, row.missing_to, &survey.vantages[gap.vantage].site);
            let place = format!(
                "{} {site}/{} {} {from}-{to}",
                row.source_addr,
                name(&gap.vantage),
                row.dst_port
            );
            let times = format!("{} {} {}", row.before_ts.0, row.after_ts.0, u8::from(gap.at_edge));
            let others =
                format!("{} {} {}", holders.concat(), gap.absent.len(), gap.withholding.join(""));
            expected.push(format!("{place} {times} {} {reason} {others}.", row.verdict));
            Ok(())
        };
        survey.each_gap(describe).unwrap();
    }
    sink.post(&mut blocks, &|_| false).unwrap();
    let found = store.query(
        "SELECT format('{} {}/{} {} {}-{} {} {} {} {} {} {} {} {}.', source_addr, site, recorder, dst_port, missing_from, missing_to,
            toUnixTimestamp64Nano(before_ts), toUnixTimestamp64Nano(after_ts), at_edge, verdict, reason,
            arrayStringConcat(arraySort(arrayMap(it -> it.2, seen_at))), absent_sites, arrayStringConcat(withholding_sites))
         FROM db.sequence_gap_cross_site",
    );
    let mut found: Vec<_> = found.lines().map(String::from).collect();
    found.sort_unstable();
    expected.sort_unstable();
    let only = |a: &[String], b: &[String]| {
        Vec::from_iter(a.iter().filter(|it| b.binary_search(it).is_err()).take(5).cloned())
    };
    assert_eq!((only(&found, &expected), only(&expected, &found)), (vec![], vec![]));
    assert_eq!(found.len(), expected.len());
    for words in [" 0 path", " 1 path", " 1 unverifiable", "publisher", "site_withholds"] {
        assert!(found.iter().any(|it| it.contains(words)), "{words}");
    }
}
