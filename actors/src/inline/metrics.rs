//! The `dz_recorder_inline_*` families, and the same facts for `/status`.

use std::sync::atomic::Ordering::Relaxed;

use dz_runtime::wall_ns;
use dz_schemas::TRANSPORT_TABLES;
use serde_json::{Value, json};

use super::InlineFeed;
use crate::http::exposition::{Exposition, Labels, seconds};
use crate::lock;

/// `dropped` and `restarts` are counted by capture and by the supervisor.
#[rustfmt::skip]
pub(crate) fn render(out: &mut Exposition, labels: &Labels, feed: &InlineFeed, dropped: u64, restarts: u64) {
    let (posted, last_fault, report) = (feed.outbox.progress(), feed.last_fault(), lock(&feed.report).clone());
    for (family, value) in [
        (("inline_ring_dropped_total", "Datagrams dropped because the deriver was behind."), dropped),
        (("inline_windows_derived_total", "Windows that held something."), report.derived),
        (("inline_windows_empty_total", "Window intervals that passed with no datagram."), report.empty),
        (("inline_windows_landed_total", "Spooled windows that were acknowledged and are in the ledger."), posted.entries),
        (("inline_posts_failed_total", "Posts that failed after all their attempts."), posted.failed_posts),
        (("inline_stage_restarts_total", "Times that the deriver, the replayer or the poster failed and was started again."), restarts),
        (("inline_windows_evicted_total", "Windows deleted to keep the spool within its budget."), report.evicted),
        (("inline_windows_discarded_total", "Windows that were damaged, or still could not be written at shutdown."), report.discarded),
    ] {
        out.count(family, labels, value);
    }
    for table in TRANSPORT_TABLES {
        let rows = report.rows.rows.get(table.name).copied().unwrap_or(0);
        out.count(("inline_rows_derived_total", "Rows derived, by table."), &labels.with("grain", table.name), rows);
    }
    for (family, value) in [
        (("inline_spool_bytes", "Bytes that the spool has on disk."), report.spool_bytes as f64),
        (("inline_spool_budget_bytes", "The feed's share of inline.spool_max."), feed.spool_budget.load(Relaxed) as f64),
        (("inline_spool_windows", "Windows on disk, those being posted included."), report.spool_windows as f64),
        (("inline_oldest_unposted_age_seconds", "Time since the start of the oldest spooled window; 0 if there is none."), seconds(report.oldest_ns.map_or(0, |it| wall_ns().saturating_sub(it)))),
        (("inline_last_error_timestamp_seconds", "Time of the latest failure; 0 if there was none."), seconds(last_fault.as_ref().map_or(0, |(at_ns, _)| *at_ns))),
    ] {
        out.gauge(family, labels, value);
    }
    if let Some((_, error)) = last_fault {
        // Without its figures, which would make a new series of every failure.
        let text: String = error.chars().take(160).map(|it| if it.is_ascii_digit() { '#' } else { it }).collect();
        out.gauge(("inline_last_error_info", "Always 1; the label is the latest failure, which /status gives in full."), &labels.with("error", text), 1.0);
    }
}

pub(crate) fn status(feed: &InlineFeed) -> Value {
    let (posted, report) = (feed.outbox.progress(), lock(&feed.report).clone());
    json!({
        "windows_derived": report.derived,
        "windows_landed": posted.entries,
        "windows_evicted": report.evicted,
        "windows_discarded": report.discarded,
        "rows_derived": report.rows.rows,
        "spool_bytes": report.spool_bytes,
        "spool_windows": report.spool_windows,
        "oldest_unposted_ns": report.oldest_ns,
    })
}
