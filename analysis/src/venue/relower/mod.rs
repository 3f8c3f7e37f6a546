//! Re-lowering: turns a venue's events into the messages that a faithful publisher would send,
//! and holds those against the ones that an archive has.
//!
//! Read the archive into an [`Archived`] for its context. Then give a [`Comparison`] a second reading
//! and the venue's messages in turn. A message that only one side has is a finding only where the
//! other side was watching.

mod archived;
mod body;
mod bracket;
mod doubts;
mod judge;
mod lower;
mod pairing;
mod publisher;
mod report;

use dz_wire::SECOND;

use super::{Adapter, Event, Exponents, Payload, Reports};
use archived::Sent;
pub use archived::{Archived, Position, Reading, Skipped};
use body::Item;
use bracket::{VENUE, WIRE};
use doubts::{Doubts, Point};
use judge::Round;
use publisher::Publisher;
pub use report::{Caveat, Difference, Finding, Key, Outcome, Report, Source, Summary};

/// Messages of both sides that are gathered for a round of judging.
pub const ROUND_LEN: usize = 1 << 18;
/// Messages that may wait for their partners.
pub const WAITING_MAX: usize = 1 << 23;
/// How far both sides must be past a message for its partner to be missing, on the venue's clock.
const PATIENCE_NS: u64 = 15 * SECOND;

/// How far one side has got: the median of its latest timestamps, since a few may be wild.
#[derive(Default)]
struct Progress {
    latest: Vec<u64>,
    reached_ns: u64,
}

impl Progress {
    const SAMPLES: usize = 64;

    /// Returns the time by which the side had this message.
    fn take(&mut self, timestamp_ns: u64) -> u64 {
        self.latest.push(timestamp_ns);
        if self.latest.len() == Self::SAMPLES {
            self.reached_ns = *self.latest.select_nth_unstable(Self::SAMPLES / 2).1;
            self.latest.clear();
        }
        self.reached_ns.max(timestamp_ns)
    }
}

/// One venue recording against every publisher in one archive.
pub struct Comparison {
    archived: Archived,
    publishers: Vec<Publisher>,
    report: Report,
    /// Where the venue's recording may lack something.
    doubts: Doubts,
    /// The end of the latest message inside the window.
    latest: Point,
    /// Of the message being read.
    payload_index: u64,
    /// Where its next event is, unless it is outside the window.
    next_event: Option<Point>,
    has_events: bool,
    /// By side.
    progress: [Progress; 2],
    /// Messages that wait to be judged, and how many did after the last round.
    pending: usize,
    stayed: usize,
    round_len: usize,
}

impl Comparison {
    /// `archived` is the reading for context. `round_len` is usually [`ROUND_LEN`].
    pub fn new(mut archived: Archived, round_len: usize) -> Self {
        let mut report = Report { skipped: archived.finish(), ..Default::default() };
        Self {
            publishers: Publisher::all_in(&archived, &mut report),
            archived,
            report,
            doubts: Doubts::since(Point::FIRST),
            latest: Point::FIRST,
            payload_index: 0,
            next_event: None,
            has_events: false,
            progress: Default::default(),
            pending: 0,
            stayed: 0,
            round_len,
        }
    }

    /// Takes what the reading for messages has gathered.
    pub fn take_wire(&mut self, wire: &mut Archived) {
        for Sent { instrument_id, item } in wire.take_sent() {
            let Position { feed, channel, .. } = **item.datagram.as_ref().expect("it was sent");
            let item = Item { reached_ns: self.progress[WIRE].take(item.body.timestamp), ..item };
            let is_its =
                |it: &&mut Publisher| (it.feed, it.source_addr) == (feed, channel.source_addr);
            if let Some(publisher) = self.publishers.iter_mut().find(is_its) {
                publisher.take_sent(channel, instrument_id, item);
                self.pending += 1;
            }
        }
        self.judge_if_full();
    }

    /// Whether to give it the venue's next message before any more of the wire's.
    pub fn is_venue_behind(&self) -> bool {
        self.progress[VENUE].reached_ns <= self.progress[WIRE].reached_ns
    }

    /// So many messages lack a partner that the two sides' timestamps cannot be of one clock.
    pub fn is_overfull(&self) -> bool {
        self.stayed > WAITING_MAX
    }

    /// The archive has no more.
    pub fn end_wire(&mut self) {
        self.progress[WIRE].reached_ns = u64::MAX;
    }

    /// The venue's recording has no more.
    pub fn end_venue(&mut self) {
        self.progress[VENUE].reached_ns = u64::MAX;
    }

    fn judge_if_full(&mut self) {
        if self.pending >= self.round_len + 2 * self.stayed {
            let reached_ns = self.progress[VENUE].reached_ns.min(self.progress[WIRE].reached_ns);
            let is_patient = self.stayed < self.round_len;
            self.judge(reached_ns.saturating_sub(PATIENCE_NS), is_patient);
        }
    }

    fn judge(&mut self, passed_ns: u64, is_patient: bool) {
        let mut venue = self.doubts.clone();
        venue.begin(self.latest);
        let round = Round { archived: &self.archived, venue: &venue, passed_ns, is_patient };
        let stayed =
            self.publishers.iter_mut().map(|it| judge::judge(it, &round, &mut self.report));
        self.stayed = stayed.sum();
        self.pending = self.stayed;
    }

    /// Messages are missing before the next one.
    pub fn gap(&mut self, adapter: &mut impl Adapter) {
        self.doubts.begin(self.latest);
        adapter.on_gap();
    }

    /// Takes the venue's messages in the order that they were received.
    pub fn payload(&mut self, adapter: &mut impl Adapter, it: Payload<'_>) {
        let start = self.latest.then(it.recv_ns, self.payload_index);
        let is_inside = self.archived.window.contains(&it.recv_ns);
        self.next_event = None;
        adapter.poll_listings(self);
        self.next_event = is_inside.then(|| start.next());
        let outcome = adapter.on_payload(it, self);
        if is_inside {
            self.latest = start.last();
            if let Err(refusal) = outcome {
                let first = || format!("message {}: {}", self.payload_index, refusal.detail);
                self.report.adapter_refusals.add(refusal.reason.into(), 1, first);
                // The publisher may have understood it.
                self.doubts.add(start, self.latest);
            }
        }
        self.payload_index += 1;
        self.judge_if_full();
    }

    pub fn finish(mut self) -> Report {
        self.judge(u64::MAX, false);
        self.report.close();
        self.report
    }
}

impl Reports for Comparison {
    /// The exponents are the archive's, whatever the venue lists.
    fn list(&mut self, symbol: &str, _: Exponents) {
        let late_at = self.has_events.then_some(self.next_event.unwrap_or(self.latest));
        self.publishers.iter_mut().for_each(|it| it.list(symbol, late_at, &mut self.report));
    }

    fn delist(&mut self, symbol: &str) {
        let named = self.publishers.iter_mut().filter_map(|it| it.instrument(symbol));
        named.for_each(|it| it.is_delisted = true);
    }

    fn identify(&mut self, _sid: Option<u64>, _seq: Option<u64>) {}

    fn ignored(&mut self, key: &str) {
        report::count_name(&mut self.report.ignored_keys, key);
    }

    fn desynchronised(&mut self, symbol: &str) {
        let named = self.publishers.iter_mut().filter_map(|it| it.instrument(symbol));
        named.for_each(|it| it.venue_doubts.begin(it.latest));
    }

    fn event(&mut self, symbol: &str, timestamp_ns: u64, event: Event<'_>) {
        let Some(at) = self.next_event else { return };
        (self.next_event, self.has_events) = (Some(at.next()), true);
        // Not before, since a client can list its instruments long before it has connected.
        self.doubts.end(at);
        let (mut is_defined, at) = (false, (at, self.progress[VENUE].take(timestamp_ns)));
        for publisher in &mut self.publishers {
            let expected = publisher.expect(symbol, (timestamp_ns, event), at, &mut self.report);
            is_defined |= expected.is_some();
            self.pending += expected.unwrap_or(0);
        }
        if !is_defined {
            self.report.undefined(symbol);
        }
    }
}
