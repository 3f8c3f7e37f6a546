//! Cuts out of a run the numbers that may be another era's.

use dz_wire::SECOND;

use crate::facts::Fact;
use crate::limits::STAMPS_DISORDER_NS;
use crate::mark::{Mark, Waypoint};

/// Which send times of a run do not say what era a number is of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Doubt {
    /// The publisher restarted at this send time. A quiet port's numbers can seem to run on across
    /// that, and it is not known which came on which side.
    Restart { sent_ns: u64 },
    /// From the receive time `from_ns`, send times up to `used_ns` came for a second time.
    TimesRepeated { from_ns: u64, used_ns: u64 },
}

impl Doubt {
    /// How many of `points` are sound at the start, and how many at the end.
    fn sound(self, first: &Mark, points: &[Waypoint]) -> (usize, usize) {
        let at_end = |ns: u64| points.iter().rev().take_while(|it| it.send_ns >= ns).count();
        match self {
            Self::Restart { sent_ns } => {
                (points.iter().take_while(|it| it.send_ns < sent_ns).count(), at_end(sent_ns))
            }
            Self::TimesRepeated { from_ns, used_ns } => {
                let rises = |it: &&[Waypoint]| {
                    it[0].send_ns <= it[1].send_ns.saturating_add(STAMPS_DISORDER_NS)
                };
                let before_step = 1 + points.windows(2).take_while(rises).count();
                let is_early = |it: &&Waypoint| {
                    let since_ns = it.send_ns.saturating_sub(points[0].send_ns);
                    first.recv_ns.saturating_add(since_ns) <= from_ns.saturating_add(SECOND)
                };
                let early = points[..before_step].iter().take_while(is_early).count();
                (
                    if first.recv_ns <= from_ns { early } else { 0 },
                    at_end(used_ns.saturating_add(1)),
                )
            }
        }
    }

    /// What `run` still proves.
    pub fn cut(self, run: Fact) -> Vec<Fact> {
        let Fact::Held { session, first, last, ref waypoints } = run else { return vec![run] };
        let point = |it: Mark| Waypoint { seq: it.seq, send_ns: it.send_ns.unwrap_or(0) };
        let points = [&[point(first)], &waypoints[..], &[point(last)]].concat();
        let (at_start, at_end) = self.sound(&first, &points);
        if at_start.max(at_end) == points.len() {
            return vec![run];
        }
        let (earlier, later) = (&points[..at_start], &points[points.len() - at_end..]);
        // It is taken to have had the same latency as the nearer end.
        let mark = |end: Mark, it: &Waypoint| Mark {
            seq: it.seq,
            send_ns: Some(it.send_ns),
            recv_ns: end.recv_ns.wrapping_add(it.send_ns.wrapping_sub(point(end).send_ns)),
            ..end
        };
        let held = |first, last, points: &[Waypoint]| {
            let waypoints = points.get(1..points.len() - 1).unwrap_or_default().into();
            Fact::Held { session, first, last, waypoints }
        };
        let before = earlier.last().map(|it| mark(first, it));
        let after = later.first().map(|it| mark(last, it));
        let between = Fact::Unaccounted {
            from_ns: before.unwrap_or(first).recv_ns,
            to_ns: after.unwrap_or(last).recv_ns,
        };
        let before = before.map(|it| held(first, it, earlier));
        [before, Some(between), after.map(|it| held(it, last, later))]
            .into_iter()
            .flatten()
            .collect()
    }
}
