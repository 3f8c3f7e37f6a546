//! Cuts a run where its numbers stop being of one era.

use crate::facts::Fact;
use crate::mark::{Mark, Waypoint};

/// Tells what `run` proves, given that the publisher restarted at the send time `restarted_ns`. A quiet
/// port's numbers can seem to run on across that, and it is not known which came on which side.
pub(crate) fn around_restart(run: Fact, restarted_ns: Option<u64>, mut tell: impl FnMut(&Fact)) {
    let Fact::Held { session, first, last, ref waypoints } = run else { return tell(&run) };
    if !(first.send_ns < restarted_ns && restarted_ns < last.send_ns) {
        return tell(&run);
    }
    let (earlier, later) =
        waypoints.split_at(waypoints.partition_point(|it| Some(it.send_ns) < restarted_ns));
    // It is taken to have had the same latency as the nearer end.
    let mark = |end: Mark, it: &Waypoint| {
        let recv_ns = end.recv_ns.wrapping_add(it.send_ns.wrapping_sub(end.send_ns.unwrap_or(0)));
        Mark { seq: it.seq, send_ns: Some(it.send_ns), recv_ns, ..end }
    };
    let before = earlier.last().map_or(first, |it| mark(first, it));
    let after = later.first().map_or(last, |it| mark(last, it));
    let facts = [
        Fact::Held { session, first, last: before, waypoints: earlier.into() },
        Fact::Unaccounted { from_ns: before.recv_ns, to_ns: after.recv_ns },
        Fact::Held { session, first: after, last, waypoints: later.into() },
    ];
    facts.iter().for_each(tell);
}
