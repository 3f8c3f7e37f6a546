//! Re-lowering: turns a venue's events into the messages that a faithful publisher would send,
//! and holds those against the ones that an archive has.
//!
//! Read the archive into an [`Archived`], then give a [`Comparison`] the venue's messages. A
//! message that only one side has is a finding only where the other side was watching.

mod archived;
mod body;
mod bracket;
mod doubts;
mod judge;
mod lower;
mod pairing;
mod publisher;
mod report;

use std::net::Ipv4Addr;

use dz_wire::Feed;

use super::{Adapter, Event, Exponents, Payload, Reports};
pub use archived::{Archived, Position, Skipped};
use doubts::{Doubts, Point};
use publisher::Publisher;
pub use report::{Caveat, Difference, Finding, Key, Outcome, Report, Source, Summary};

/// Of each side, since both are held in memory.
pub const MESSAGES_MAX: u64 = 10_000_000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{source_addr} uses the Source IDs {found:?} on {feed}, and a comparison needs exactly one"
    )]
    SourceId { source_addr: Ipv4Addr, feed: Feed, found: Vec<u16> },
    #[error("there are over {MESSAGES_MAX} messages to compare; choose a shorter time")]
    TooMany,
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
}

impl Comparison {
    pub fn new(mut archived: Archived) -> Result<Self, Error> {
        let mut report = Report { skipped: archived.finish()?, ..Default::default() };
        Ok(Self {
            publishers: Publisher::all_in(&archived, &mut report)?,
            archived,
            report,
            doubts: Doubts::since(Point::FIRST),
            latest: Point::FIRST,
            payload_index: 0,
            next_event: None,
            has_events: false,
        })
    }

    /// Messages are missing before the next one.
    pub fn gap(&mut self, adapter: &mut impl Adapter) {
        self.doubts.begin(self.latest);
        adapter.on_gap();
    }

    /// Takes the venue's messages in the order that they were received.
    pub fn payload(&mut self, adapter: &mut impl Adapter, it: Payload<'_>) -> Result<(), Error> {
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
        if self.report.summary.re_lowered > MESSAGES_MAX { Err(Error::TooMany) } else { Ok(()) }
    }

    pub fn finish(mut self) -> Report {
        self.doubts.begin(self.latest);
        self.report.summary.re_lowered = 0;
        for publisher in &mut self.publishers {
            judge::judge(publisher, &self.archived, &self.doubts, &mut self.report);
        }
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

    fn desynchronised(&mut self, symbol: &str) {
        let named = self.publishers.iter_mut().filter_map(|it| it.instrument(symbol));
        named.for_each(|it| it.venue_doubts.begin(it.latest));
    }

    fn event(&mut self, symbol: &str, timestamp_ns: u64, event: Event<'_>) {
        let Some(at) = self.next_event else { return };
        (self.next_event, self.has_events) = (Some(at.next()), true);
        // Not before, since a client can list its instruments long before it has connected.
        self.doubts.end(at);
        let mut is_defined = false;
        for publisher in &mut self.publishers {
            is_defined |= publisher.expect(symbol, (timestamp_ns, event), at, &mut self.report);
        }
        if !is_defined {
            self.report.undefined(symbol);
        }
    }
}
