//! The engine counts on where a counter wraps. Rows have the numbers that were on the wire, which
//! are the same at every site, so a range is cut there.

use dz_schemas::{GapRow, RunRow, Waypoint};

/// `mask` is the greatest number.
#[inline(always)]
pub(super) fn push_gap(gaps: &mut Vec<GapRow>, gap: GapRow, mask: u64) {
    if gap.missing_to <= mask {
        return gaps.push(gap);
    }
    let mut explained = gap.missing_count - gap.unexplained_count.unwrap_or(0);
    for (from, to) in laps(gap.missing_from, gap.missing_to, mask) {
        let missing_count = to - from + 1;
        let unexplained_count = Some(missing_count.saturating_sub(explained));
        explained = explained.saturating_sub(missing_count);
        let (missing_from, missing_to) = (from & mask, to & mask);
        gaps.push(GapRow {
            missing_from,
            missing_to,
            missing_count,
            unexplained_count,
            ..gap.clone()
        });
    }
}

/// Each piece gets the nearest send times that are known to lie around it.
#[inline(always)]
pub(super) fn push_run(runs: &mut Vec<RunRow>, run: RunRow, mask: u64) {
    if run.last_seq <= mask {
        return runs.push(run);
    }
    for (from, to) in laps(run.first_seq, run.last_seq, mask) {
        let points = || run.waypoints.iter();
        let before = points().rfind(|it| it.seq <= from).map(|it| it.send_ts);
        let after = points().find(|it| it.seq >= to).map(|it| it.send_ts);
        let within = points().filter(|it| from < it.seq && it.seq < to);
        runs.push(RunRow {
            first_seq: from & mask,
            last_seq: to & mask,
            first_send_ts: before.unwrap_or(run.first_send_ts),
            last_send_ts: after.unwrap_or(run.last_send_ts),
            waypoints: within.map(|it| Waypoint { seq: it.seq & mask, ..*it }).collect(),
            ..run.clone()
        });
    }
}

/// The first and last number of each lap's part of a range.
fn laps(from: u64, to: u64, mask: u64) -> impl Iterator<Item = (u64, u64)> {
    let starts = std::iter::successors(Some(from), move |start| (start | mask).checked_add(1));
    starts.take_while(move |start| *start <= to).map(move |start| (start, to.min(start | mask)))
}
