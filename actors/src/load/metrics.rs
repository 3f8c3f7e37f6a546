//! The `dz_loader_*` families.

use dz_query::plan::Awaited;
use dz_runtime::wall_ns;
use dz_schemas::TABLES;
use strum::IntoEnumIterator;

use super::shared::{Fault, Load, Report, Skip};
use crate::http::exposition::{Exposition, Labels, seconds};
use crate::lock;

/// What the judging load has not judged, by reason.
fn refusals(report: &Report, failed_writes: u64) -> [(&'static str, u64); 4] {
    let faults = |kinds: &[Fault]| kinds.iter().filter_map(|it| report.faults.get(it)).sum::<u64>();
    [
        ("overflow", report.unjudged_datagrams),
        ("evicted", report.skipped.get(&Skip::Evicted).copied().unwrap_or(0)),
        ("given_up", faults(&[Fault::Digest, Fault::Manifest, Fault::Replay, Fault::Scope])),
        ("failed", faults(&[Fault::Sink, Fault::Ledger, Fault::Io]) + failed_writes),
    ]
}

#[rustfmt::skip]
pub(super) fn render(load: &Load, judging: Option<&Load>) -> String {
    let (mut out, outbox) = (Exposition::new("dz_loader_"), &load.outbox);
    let host = Labels::default().with("site", &load.settings.site).with("recorder", &load.settings.recorder);
    let (unloaded, market_data) = (load.unloaded(Awaited::Entry), load.unloaded(Awaited::Recipe));
    let (held, posted) = (outbox.held(|_| true).len(), outbox.progress());
    let age = |ends_ns: &[u64]| seconds(ends_ns.iter().min().map_or(0, |it| wall_ns().saturating_sub(*it)));
    let (entries, report) = (outbox.ledger().map_or(0, |it| it.entries().len()), lock(&load.report));
    let judged = judging.map(|it| it.outbox.progress()).unwrap_or_default();
    let unjudged = judging.map(|it| it.unloaded(Awaited::Recipe)).unwrap_or_default();
    let refused = judging.map(|it| refusals(&lock(&it.report), judged.failed_posts + judged.failed_appends));
    for (reason, count) in refused.unwrap_or_else(|| refusals(&Report::default(), 0)) {
        out.count(("conformance_refused_total", "What was not judged: datagrams for overflow, and otherwise objects or attempts."), &host.with("reason", reason), count);
    }
    for (family, value) in [
        (("conformance_objects_judged_total", "Judgements recorded in their ledger."), judged.entries),
        (("objects_loaded_total", "Objects recorded in the ledger."), posted.entries),
        (("batches_failed_total", "Posts that failed after all their attempts."), posted.failed_posts),
        (("bytes_read_total", "File sizes of the objects that were loaded."), posted.bytes_read),
        (("bytes_written_total", "Bytes of rows given to the sink; for ClickHouse, before compression."), posted.totals.bytes),
        (("passes_total", "Scans of the objects directory."), report.passes),
    ] {
        out.count(family, &host, value);
    }
    for reason in Skip::iter() {
        let family = ("objects_skipped_total", "Objects that a pass left out. One evicted before it was loaded counts once.");
        out.count(family, &host.with("reason", reason), report.skipped.get(&reason).copied().unwrap_or(0));
    }
    for kind in Fault::iter() {
        let of_poster = match kind { Fault::Sink => posted.failed_posts, Fault::Ledger => posted.failed_appends, _ => 0 };
        out.count(("errors_total", "Failures, by what failed."), &host.with("kind", kind), report.faults.get(&kind).unwrap_or(&0) + of_poster);
    }
    for table in TABLES {
        let rows = [&posted, &judged].into_iter().filter_map(|it| it.totals.rows.get(table.name)).sum();
        out.count(("rows_written_total", "Rows that the sink has acknowledged, by table."), &host.with("grain", table.name), rows);
    }
    for (reason, count) in dz_analysis::market::Refusal::iter().zip(posted.totals.refusals) {
        out.count(("market_data_refused_total", "Datagrams, messages and snapshots that were not used as they stood."), &host.with("reason", <&str>::from(reason)), count);
    }
    let last_error_ns = report.last_fault_ns.max(posted.last_failure.map_or(0, |(at_ns, _)| at_ns));
    for (family, value) in [
        (("last_error_timestamp_seconds", "Time of the latest failure; 0 if there was none."), seconds(last_error_ns)),
        (("last_pass_timestamp_seconds", "Time of the latest scan."), seconds(report.last_pass_ns)),
        (("objects_present", "Objects with manifests that the latest scan found."), report.present as f64),
        (("unloaded_objects", "This host's objects that wait to be loaded, held ones included."), unloaded.len() as f64),
        (("held_objects", "Objects that are derived and not yet acknowledged."), held as f64),
        (("damaged_objects", "Objects that are left out because they are damaged."), report.damaged as f64),
        (("oldest_unloaded_age_seconds", "Time since the end of the oldest object that waits; 0 if none does."), age(&unloaded)),
        (("market_data_unloaded_objects", "Objects of [[market_data]] feeds that lack those rows."), market_data.len() as f64),
        (("market_data_oldest_unloaded_age_seconds", "Time since the end of the oldest of those; 0 if there is none."), age(&market_data)),
        (("conformance_unjudged_objects", "Objects of [[conformance]] feeds that these rules have not judged."), unjudged.len() as f64),
        (("conformance_oldest_unjudged_age_seconds", "Time since the end of the oldest of those; 0 if there is none."), age(&unjudged)),
        (("ledger_entries", "Objects in the ledger."), entries as f64),
        (("scanned_feeds_without_objects", "Entries of loader.feeds that have no directory."), report.absent_feeds as f64),
    ] {
        out.gauge(family, &host, value);
    }
    out.render()
}
