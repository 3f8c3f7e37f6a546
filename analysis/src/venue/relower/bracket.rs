//! Where one side would have a message that only the other has.

use foldhash::HashMap;

use super::body::Item;
use super::doubts::Point;
use super::pairing::Sides;
use crate::loss::GAP_OPEN_NS;

/// Indexes of [`Sides`].
pub(super) const VENUE: usize = 0;
pub(super) const WIRE: usize = 1;
/// Fewer pairs than this say nothing of how the clocks relate.
const SAMPLES_MIN: u64 = 4;
const LANDMARK_EVERY_NS: u64 = dz_wire::SECOND / 10;

type Interval = (i128, i128);

/// The least and greatest difference between two clocks.
#[derive(Clone, Copy, Default)]
struct Lag {
    range: Option<Interval>,
    samples: u64,
}

impl Lag {
    fn add(&mut self, from_ns: u64, to_ns: u64) {
        let lag = i128::from(to_ns) - i128::from(from_ns);
        let (least, most) = self.range.unwrap_or((lag, lag));
        (self.range, self.samples) = (Some((least.min(lag), most.max(lag))), self.samples + 1);
    }

    /// What the second clock can read when the first reads `ns`, at five times the range seen.
    fn predict(&self, ns: u64) -> Option<Interval> {
        let (least, most) = self.range.filter(|_| self.samples >= SAMPLES_MIN)?;
        let (ns, slack) = (i128::from(ns), 2 * (most - least));
        Some((ns + least - slack, ns + most + slack))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Bracket {
    /// Indexes, on the other side, of its stream's nearest paired messages.
    pub neighbours: [Option<usize>; 2],
    pub span: (Point, Point),
}

/// How the two sides relate, going by one publisher's identical pairs.
#[derive(Default)]
pub(super) struct Bearings {
    /// For each side: to the other's receive time from its own, and from the venue's timestamp.
    lags: [[Lag; 2]; 2],
    /// Each pair's place on the wire and then at the venue, in order.
    landmarks: Vec<(Point, Point)>,
}

impl Bearings {
    pub fn add<'a>(&mut self, pairs: impl Iterator<Item = [&'a Item; 2]>) {
        // Those of earlier rounds are thinned, since there is one for each message.
        self.landmarks.dedup_by_key(|it| it.0.ns / LANDMARK_EVERY_NS);
        for pair in pairs.filter(|[ours, theirs]| !ours.is_counted && ours.is_borne_out_by(theirs))
        {
            for side in [VENUE, WIRE] {
                self.lags[side][0].add(pair[side].point.ns, pair[1 - side].point.ns);
                self.lags[side][1].add(pair[side].body.timestamp, pair[1 - side].point.ns);
            }
            self.landmarks.push((pair[WIRE].point, pair[VENUE].point));
        }
        self.landmarks.sort();
    }

    /// For each message of one stream's `side` that has no identical partner, by its index.
    pub fn brackets(
        &self,
        sides: Sides<'_>,
        pairs: &[(u32, u32)],
        side: usize,
    ) -> HashMap<usize, Bracket> {
        let (own, other) = (sides[side], sides[1 - side]);
        let pairs = pairs.iter().map(|&(a, b)| [a as usize, b as usize]);
        let mut anchors: Vec<_> = pairs.map(|it| (it[side], it[1 - side])).collect();
        let mut is_settled = vec![false; own.len()];
        for &(at, to) in &anchors {
            let [ours, theirs] =
                if side == VENUE { [&own[at], &other[to]] } else { [&other[to], &own[at]] };
            is_settled[at] = ours.is_borne_out_by(theirs);
        }
        let open: Vec<_> = (0..own.len()).filter(|at| !is_settled[*at]).collect();
        if open.is_empty() {
            return HashMap::default();
        }
        // A pair that differs may be two strangers, unless differing is the rule.
        if 2 * (own.len() - open.len()) >= anchors.len() {
            anchors.retain(|(at, _)| is_settled[*at]);
        }
        anchors.sort_unstable();
        // Of several that are the same, any may be the one that is missing, so none is a neighbour.
        let mut twins: HashMap<_, _> = open.iter().map(|&at| (&own[at].body, (at, at))).collect();
        for (at, item) in own.iter().enumerate() {
            twins.entry(&item.body).and_modify(|it| *it = (it.0.min(at), it.1.max(at)));
        }
        anchors.retain(|&(at, _)| !is_settled[at] || !twins.contains_key(&own[at].body));
        let bracket = |at: usize| {
            let (item, (first, last)) = (&own[at], twins[&own[at].body]);
            let before = anchors[..anchors.partition_point(|it| it.0 < first)].last();
            let after = anchors.get(anchors.partition_point(|it| it.0 <= last));
            let neighbours = [before, after].map(|it| it.map(|it| it.1));
            let points = match side == WIRE && anchors.is_empty() {
                true => self.landmarks_around(item.point),
                false => neighbours.map(|it| it.map(|at| other[at].point)),
            };
            let (from, to) = self.span(side, item, points);
            // Until a stream has shown itself in the recording, it may not have been subscribed to.
            let from = if side == WIRE && points[0].is_none() { Point::FIRST } else { from };
            Bracket { neighbours, span: (from, to) }
        };
        open.into_iter().map(|at| (at, bracket(at))).collect()
    }

    fn landmarks_around(&self, on_wire: Point) -> [Option<Point>; 2] {
        let (before, after) =
            self.landmarks.split_at(self.landmarks.partition_point(|it| it.0 < on_wire));
        [before.last(), after.first()].map(|it| it.map(|it| it.1))
    }

    /// Between the neighbours. The clocks narrow that where there is none, or it is far off.
    fn span(
        &self,
        side: usize,
        item: &Item,
        [before, after]: [Option<Point>; 2],
    ) -> (Point, Point) {
        let (from, to) = (before.unwrap_or(Point::FIRST), after.unwrap_or(Point::LAST));
        let (from, to) = (from.min(to), from.max(to));
        let [by_arrival, by_stamp] = self.lags[side];
        let predicted =
            by_arrival.predict(item.point.ns).zip(by_stamp.predict(item.body.timestamp));
        let Some((a, b)) = predicted else { return (from, to) };
        let (early, late) = match (a.0.max(b.0), a.1.min(b.1)) {
            (early, late) if early <= late => (early, late),
            _ => (a.0.min(b.0), a.1.max(b.1)),
        };
        let margin = |neighbour: Option<Point>| neighbour.map_or(0, |_| i128::from(GAP_OPEN_NS));
        let ns = |it: i128| it.clamp(0, u64::MAX.into()) as u64;
        let (early, late) = Point::around(ns(early - margin(before)), ns(late + margin(after)));
        Some((from.max(early), to.min(late))).filter(|it| it.0 < it.1).unwrap_or((from, to))
    }
}
