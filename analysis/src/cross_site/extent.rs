//! The numbers and times that a row speaks of, and whether two rows speak of the same.

use std::hash::BuildHasher;
use std::net::Ipv4Addr;

use dz_schemas::{GapRow, RunRow, Time};
use dz_wire::{ChannelInstance, SECOND};
use foldhash::quality::FixedState;

/// How far apart two sites' clocks may be.
pub const CLOCK_SLACK_NS: u64 = 60 * SECOND;
/// How far apart two lines may stamp one number, since each may pack and send by itself.
pub const LINE_SLACK_NS: u64 = SECOND / 10;
const REACH_BUCKETS: usize = 32;

/// When some numbers were sent and received: the least and greatest time of each.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    sent: (u64, u64),
    received: (u64, u64),
}

#[inline]
fn ordered([a, b]: [Time; 2]) -> (u64, u64) {
    // As the tables hold them.
    (a.min(b).0.min(i64::MAX as u64), a.max(b).0.min(i64::MAX as u64))
}

fn hull(a: (u64, u64), b: (u64, u64)) -> (u64, u64) {
    (a.0.min(b.0), a.1.max(b.1))
}

fn overlap(a: (u64, u64), b: (u64, u64), slack: u64) -> bool {
    a.0 <= b.1.saturating_add(slack) && b.0 <= a.1.saturating_add(slack)
}

impl Times {
    /// The least and greatest receive time.
    pub fn received(self) -> (u64, u64) {
        self.received
    }

    /// The least that covers both.
    fn with(self, other: Self) -> Self {
        Self { sent: hull(self.sent, other.sent), received: hull(self.received, other.received) }
    }

    /// Send times are on one clock at every site, and two eras never share any.
    #[inline]
    pub(super) fn meets(self, other: Self) -> bool {
        overlap(self.sent, other.sent, 0) && overlap(self.received, other.received, CLOCK_SLACK_NS)
    }
}

/// A stream, and a Reset Count.
pub type Series = (ChannelInstance, Ipv4Addr, u8);

/// A range of one series' numbers, and its times.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// The first and the last.
    pub seqs: (u64, u64),
    pub times: Times,
}

impl Extent {
    #[inline]
    pub fn new(seqs: (u64, u64), sent: [Time; 2], received: [Time; 2]) -> Self {
        Self { seqs, times: Times { sent: ordered(sent), received: ordered(received) } }
    }

    /// With all the send times that its numbers may have on another line.
    pub(super) fn on_another_line(mut self) -> Self {
        let (from_ns, to_ns) = self.times.sent;
        self.times.sent = (from_ns.saturating_sub(LINE_SLACK_NS), to_ns + LINE_SLACK_NS);
        self
    }

    /// The least that covers both.
    #[inline]
    fn with(self, other: Self) -> Self {
        Self { seqs: hull(self.seqs, other.seqs), times: self.times.with(other.times) }
    }
}

/// A row that speaks of a range of one series' numbers.
pub trait Numbered {
    fn series(&self) -> Series;
    fn extent(&self) -> Extent;

    fn times(&self) -> Times {
        self.extent().times
    }
}

impl Numbered for GapRow {
    fn series(&self) -> Series {
        (self.instance(), self.group_addr, self.reset_count)
    }

    #[inline]
    fn extent(&self) -> Extent {
        let sent = [self.before_send_ts, self.after_send_ts];
        Extent::new((self.missing_from, self.missing_to), sent, [self.before_ts, self.after_ts])
    }
}

impl Numbered for RunRow {
    fn series(&self) -> Series {
        (self.instance(), self.group_addr, self.reset_count)
    }

    fn extent(&self) -> Extent {
        let sent = [self.first_send_ts, self.last_send_ts];
        Extent::new((self.first_seq, self.last_seq), sent, [self.first_ts, self.last_ts])
    }
}

/// What many rows speak of, in a fixed room. Rows whose reaches do not meet have no bearing on
/// each other, so they need not be in memory together.
#[derive(Clone, Debug)]
pub struct Reach {
    /// The least receive time.
    pub earliest_ns: u64,
    /// Of the series that hash to each.
    buckets: [Option<Extent>; REACH_BUCKETS],
}

impl Reach {
    pub fn of(groups: impl Iterator<Item = (Series, impl Iterator<Item = Extent>)>) -> Self {
        let mut buckets = [None; REACH_BUCKETS];
        for (series, extents) in groups {
            let bucket =
                &mut buckets[FixedState::default().hash_one(series) as usize % REACH_BUCKETS];
            *bucket = extents.chain(*bucket).reduce(Extent::with);
        }
        let earliest_ns = buckets.iter().flatten().map(|it| it.times.received.0).min();
        Self { earliest_ns: earliest_ns.unwrap_or(u64::MAX), buckets }
    }

    /// The same, but meeting the rows of any series, since another line's hash to another bucket.
    pub fn of_any_series(&self) -> Self {
        let all = self.buckets.iter().flatten().copied().reduce(Extent::with);
        Self { buckets: [all.map(Extent::on_another_line); REACH_BUCKETS], ..*self }
    }

    pub fn meets(&self, other: &Self) -> bool {
        let mut pairs = self.buckets.iter().zip(&other.buckets).filter_map(|(a, b)| a.zip(*b));
        pairs.any(|(a, b)| overlap(a.seqs, b.seqs, 0) && a.times.meets(b.times))
    }
}
