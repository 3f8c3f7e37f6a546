//! Places in one side's input, and the stretches in which it may lack something.

/// Ordered as the input is, however coarse its clock and even if that steps back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Point {
    /// The greatest receive time so far.
    pub ns: u64,
    /// The datagram or payload, and in the low bits the place within it.
    place: u64,
}

/// A payload of 8 MiB has fewer events than this many bits can count.
const WITHIN: u64 = (1 << 24) - 1;

impl Point {
    pub const FIRST: Self = Self { ns: 0, place: 0 };
    pub const LAST: Self = Self { ns: u64::MAX, place: u64::MAX };

    /// Before everything received at `from_ns`, and after everything received at `to_ns`.
    pub fn around(from_ns: u64, to_ns: u64) -> (Self, Self) {
        (Self { ns: from_ns, place: 0 }, Self { ns: to_ns, place: u64::MAX })
    }

    /// The start of the `nth` datagram or payload, which follows this point.
    pub fn then(self, recv_ns: u64, nth: u64) -> Self {
        Self { ns: self.ns.max(recv_ns), place: nth * (WITHIN + 1) }
    }

    /// From a start: its message or event with this index.
    pub fn member(self, index: usize) -> Self {
        Self { place: self.place + (index as u64 + 1).min(WITHIN), ..self }
    }

    pub fn next(self) -> Self {
        Self { place: (self.place + 1).min(self.place | WITHIN), ..self }
    }

    /// The end of the datagram or payload.
    pub fn last(self) -> Self {
        Self { place: self.place | WITHIN, ..self }
    }

    /// Of a member: its datagram or payload, and its index in that.
    pub fn indexes(self) -> (u64, u64) {
        (self.place / (WITHIN + 1), (self.place & WITHIN).saturating_sub(1))
    }
}

/// Stretches are added in the order that they end.
#[derive(Clone, Debug, Default)]
pub(super) struct Doubts {
    /// Apart from each other.
    spans: Vec<(Point, Point)>,
    since: Option<Point>,
}

impl Doubts {
    pub fn since(from: Point) -> Self {
        Self { spans: Vec::new(), since: Some(from) }
    }

    pub fn add(&mut self, mut from: Point, to: Point) {
        while let Some((earlier, _)) = self.spans.pop_if(|it| from <= it.1) {
            from = from.min(earlier);
        }
        self.spans.push((from, to));
    }

    /// Starts one that lasts until [`Self::end`], or for ever.
    pub fn begin(&mut self, from: Point) {
        self.since.get_or_insert(from);
    }

    pub fn end(&mut self, to: Point) {
        if let Some(from) = self.since.take() {
            self.add(from, to);
        }
    }

    /// Whether something strictly between the two points may be missing. Without `edges`, the
    /// stretches before the input's start and after its end do not count.
    pub fn touch(&self, (from, to): (Point, Point), edges: bool) -> bool {
        let later = &self.spans[self.spans.partition_point(|it| it.1 <= from)..];
        let next = later.iter().map(|it| it.0).find(|start| edges || *start > Point::FIRST);
        next.into_iter().chain(self.since.filter(|_| edges)).any(|start| start < to)
    }
}
