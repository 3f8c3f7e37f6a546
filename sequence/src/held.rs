//! Cuts out of a run the numbers that may be another era's.

use dz_wire::SECOND;

use crate::facts::Fact;
use crate::limits::{GAP_OPEN_NS, STAMPS_DISORDER_NS};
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
        let Some(held) = Held::of(&run) else { return vec![run] };
        let Held { first, last, ref points, .. } = held;
        let (at_start, at_end) = self.sound(&first, points);
        if at_start.max(at_end) == points.len() {
            return vec![run];
        }
        let (earlier, later) = (&points[..at_start], &points[points.len() - at_end..]);
        let between = Fact::Unaccounted {
            from_ns: earlier.last().map_or(first, |it| arrival(first, it)).recv_ns,
            to_ns: later.first().map_or(last, |it| arrival(last, it)).recv_ns,
        };
        let facts = [held.part(earlier, first), Some(between), held.part(later, last)];
        facts.into_iter().flatten().collect()
    }
}

/// A restart can hide in a long pause, if the new numbers happen to carry on from the old. So no
/// run speaks of the send times within one.
pub(crate) fn split_at_pauses(run: Fact) -> Vec<Fact> {
    let Some(held) = Held::of(&run) else { return vec![run] };
    let runs_on = |a: &Waypoint, b: &Waypoint| {
        b.seq.abs_diff(a.seq) > 1 || b.send_ns.saturating_sub(a.send_ns) < GAP_OPEN_NS
    };
    held.points.chunk_by(runs_on).filter_map(|points| held.part(points, held.first)).collect()
}

/// A [`Fact::Held`] whose `points` include its ends.
struct Held {
    session: u64,
    first: Mark,
    last: Mark,
    points: Vec<Waypoint>,
}

impl Held {
    fn of(run: &Fact) -> Option<Self> {
        let Fact::Held { session, first, last, ref waypoints } = *run else { return None };
        let point = |it: Mark| Waypoint { seq: it.seq, send_ns: it.send_ns.unwrap_or(0) };
        let points = [&[point(first)], &waypoints[..], &[point(last)]].concat();
        Some(Self { session, first, last, points })
    }

    /// The run over some of its points, which are taken to have had the latency of `like`.
    fn part(&self, points: &[Waypoint], like: Mark) -> Option<Fact> {
        // A heartbeat has the same number as the datagram after it, so each end prefers its own.
        let mark = |it: &Waypoint, ends: [Mark; 2]| {
            ends.into_iter().find(|end| end.seq == it.seq).unwrap_or_else(|| arrival(like, it))
        };
        let first = mark(points.first()?, [self.first, self.last]);
        let last = mark(points.last()?, [self.last, self.first]);
        let waypoints = points.get(1..points.len() - 1).unwrap_or_default().into();
        Some(Fact::Held { session: self.session, first, last, waypoints })
    }
}

/// The arrival of `point`, if it had the latency of `like`.
fn arrival(like: Mark, point: &Waypoint) -> Mark {
    let later_ns = point.send_ns.wrapping_sub(like.send_ns.unwrap_or(0));
    let recv_ns = like.recv_ns.wrapping_add(later_ns);
    Mark { seq: point.seq, count: 1, send_ns: Some(point.send_ns), recv_ns, ..like }
}
