//! From one vantage's arrivals and declared losses to eras, gaps and their verdicts.
//!
//! Everything is decided by arrivals and their stamps, never by where an object ends, so the
//! same traffic gives the same gaps however it is cut.

mod channel;
mod closing;
mod cover;
mod era;
mod evidence;
mod host;
mod series;

use std::sync::Arc;

use dz_schemas::{CoverageRow, EraRow, GapRow, Reason, RunRow, Verdict};
use dz_wire::{
    Cause, Chain, Datagram, DropScope, Ending, Feed, Header, Note, Observer, SECOND, SegmentId,
};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use channel::{Channel, ChannelKey};
use era::Mark;
use evidence::{Evidence, Kind};
use series::{Event, Moment};

/// How long a gap waits for its numbers, in receive time.
pub const GAP_OPEN_NS: u64 = 5 * SECOND;
/// Channel instances tracked at once. Datagrams of others are counted as untracked.
pub const INSTANCES_MAX: usize = 16_384;
const PORTS_MAX: usize = 16;
/// Irregular arrivals after which gaps are looked at without waiting for the next second.
const CHECK_AFTER: u32 = 32_768;
/// How long an arrival out of order keeps nearby losses suspect.
pub const REACH_KEPT_NS: u64 = 600 * SECOND;

fn is_due(opened_ns: u64, now_ns: u64) -> bool {
    now_ns.abs_diff(opened_ns) > GAP_OPEN_NS
}

/// What is known of an object, a window or a file before it is read.
#[derive(Clone, Debug, Default)]
pub struct Opening {
    /// Unset lets each channel's magic name its feed.
    pub feed: Option<Arc<str>>,
    pub chain: Option<Chain>,
    /// It holds or declares everything that reached the recorder.
    pub complete: bool,
    pub drop_scope: Option<DropScope>,
    /// Its gaps are clean only in times that it says were watched.
    pub watches_host: bool,
}

impl Opening {
    /// Whether nothing lies between the object `last` and this one.
    pub fn follows(&self, last: Option<&SegmentId>) -> bool {
        self.chain.as_ref().is_none_or(|chain| chain.follows(last))
    }
}

/// Takes back what a gap proved, since its object, which began at `start_ns`, was not whole.
pub fn retract(gap: &mut GapRow, start_ns: u64) {
    if gap.after_ts.0 >= start_ns && (gap.clean || gap.verdict == Verdict::Upstream) {
        (gap.clean, gap.reason) = (false, Reason::IncompleteCapture);
        gap.verdict = gap.reason.verdict();
    }
}

/// Rows that are final. The caller takes them whenever it likes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub eras: Vec<EraRow>,
    pub runs: Vec<RunRow>,
    pub gaps: Vec<GapRow>,
    pub coverage: Vec<CoverageRow>,
    #[serde(skip)]
    events: Vec<Event>,
}

impl Findings {
    pub fn append(&mut self, mut other: Self) {
        if self.gaps.is_empty() && self.runs.is_empty() {
            std::mem::swap(self, &mut other);
        }
        self.eras.append(&mut other.eras);
        self.runs.append(&mut other.runs);
        self.gaps.append(&mut other.gaps);
        self.coverage.append(&mut other.coverage);
    }
}

/// Of the object being read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Totals {
    start_ns: u64,
    end_ns: u64,
    capture_drops: u64,
    interface_drops: u64,
    untracked: u64,
}

/// The fold of one feed at one vantage. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LossFold {
    #[serde(skip)]
    pub findings: Findings,
    channels: Vec<Channel>,
    #[serde(skip)]
    index: HashMap<ChannelKey, usize>,
    latest: usize,
    instances: usize,
    evidence: Evidence,
    /// Of the latest arrival; the first is 1.
    position: u64,
    /// The greatest receive time so far.
    now_ns: u64,
    next_check_ns: u64,
    /// Since the last check.
    irregular: u32,
    /// Some gap is open, or some arrival undecided.
    unsettled: bool,
    /// How many positions out of order anything has arrived, and when anything last did.
    reach: (u64, u64),
    unwatched_slot: u64,
    /// The first arrival after that slot.
    watched_since_ns: Option<u64>,
    /// The object's first slot.
    opened_slot: u64,
    object: u64,
    last_segment: Option<SegmentId>,
    feed: Option<Arc<str>>,
    drop_scope: Option<DropScope>,
    totals: Totals,
}

impl LossFold {
    /// Call before each object's first datagram. True if the chain breaks here.
    pub fn open(&mut self, opening: &Opening) -> bool {
        self.reindex();
        let id = opening.chain.as_ref().map(|chain| chain.id.clone());
        if !opening.follows(self.last_segment()) && self.object > 0 {
            self.break_off();
        } else if self.object == 0 {
            self.look_away();
        }
        if !opening.complete {
            self.evidence.incomplete_from.get_or_insert(self.slot());
        } else if let Some(from) = self.evidence.incomplete_from.take() {
            self.evidence.add(Kind::Incomplete, (from, self.slot()), 0, None);
        }
        let watches_from = self.evidence.host.watches_from_slot.or(Some(self.slot()));
        self.evidence.host.watches_from_slot = watches_from.filter(|_| opening.watches_host);
        (self.last_segment, self.object, self.opened_slot) = (id, self.object + 1, self.slot());
        (self.feed, self.drop_scope) = (opening.feed.clone(), opening.drop_scope);
        self.totals.start_ns = u64::MAX;
        self.unwatched_slot == self.slot()
    }

    /// Call after each object's last datagram. Gaps that are still open stay open.
    pub fn close(&mut self) {
        self.take_coverage();
        self.totals = Totals::default();
        self.take_runs(false);
    }

    /// Gives rows to the arrivals so far, so that part of an object can be counted by itself.
    pub fn take_coverage(&mut self) {
        for channel in &mut self.channels {
            channel.take_coverage(&self.totals, &mut self.findings.coverage);
        }
    }

    /// The least receive time of the object being read.
    pub fn start_ns(&self) -> u64 {
        self.totals.start_ns
    }

    /// Datagrams of the object being read whose instances are beyond the cap.
    pub fn untracked(&self) -> u64 {
        self.totals.untracked
    }

    /// The times of the neighbours of each gap that an arrival at `now_ns` could still fill.
    pub fn open_gaps(&self, now_ns: u64) -> impl Iterator<Item = (u64, u64)> {
        let believed = self.channels.iter().flat_map(|channel| {
            channel.all().filter(|it| channel.believes(*it)).map(|it| channel.series(it))
        });
        let holes = believed.flat_map(|series| &series.eras).flat_map(|era| &era.holes);
        holes
            .filter(move |hole| !is_due(hole.opened_ns, now_ns))
            .map(|hole| (hole.before.recv_ns, hole.after.recv_ns))
    }

    /// Between objects: nothing has arrived up to `now_ns`, so gaps may fall due.
    pub fn pass_time(&mut self, now_ns: u64) {
        if now_ns >= self.next_check_ns {
            self.now_ns = self.now_ns.max(now_ns);
            self.close_gaps(closing::Which::Due);
            self.take_runs(false);
        }
    }

    /// The input has ended: closes every gap.
    pub fn finish(&mut self) {
        self.close_gaps(closing::Which::All);
        self.take_runs(true);
    }

    /// The object that was opened last.
    pub fn last_segment(&self) -> Option<&SegmentId> {
        self.last_segment.as_ref()
    }

    /// Catches the index up after channels were evicted, or the fold was deserialised.
    fn reindex(&mut self) {
        if self.index.len() != self.channels.len() {
            self.index = self.channels.iter().map(|channel| channel.key).zip(0..).collect();
        }
    }

    fn slot(&self) -> u64 {
        self.position + 1
    }

    fn break_off(&mut self) {
        self.evidence.break_off(self.slot());
        self.look_away();
    }

    fn look_away(&mut self) {
        // Several notes can stand at one slot, and there may be very many channels.
        if self.unwatched_slot != self.slot() {
            self.channels.iter_mut().for_each(Channel::doubt_anchors);
        }
        (self.unwatched_slot, self.watched_since_ns, self.next_check_ns) = (self.slot(), None, 0);
    }

    fn moment(&self) -> Moment {
        let Self { now_ns, object, unwatched_slot, .. } = *self;
        let watched_long = self.watched_since_ns.is_some_and(|since| is_due(since, now_ns));
        Moment { now_ns, object, unwatched_slot, watched_long }
    }

    /// Takes an arrival. Returns the name of its feed, and whether its channel's ports share a counter.
    #[inline(always)]
    pub fn take(&mut self, datagram: &Datagram<'_>, header: Header<'_>) -> (&str, bool) {
        let recv_ns = datagram.recv_ns;
        self.now_ns = self.now_ns.max(recv_ns);
        if recv_ns >= self.next_check_ns || is_due(recv_ns, self.now_ns) {
            self.tick(recv_ns);
        }
        self.position += 1;
        self.totals.start_ns = self.totals.start_ns.min(recv_ns);
        self.totals.end_ns = self.totals.end_ns.max(recv_ns);

        let (source_addr, group_addr) = (*datagram.src.ip(), *datagram.dst.ip());
        let key = ChannelKey { source_addr, group_addr, channel_id: header.channel_id() };
        let same = self.channels.get(self.latest).filter(|channel| channel.key == key);
        let port = same
            .map(|it| it.latest.0)
            .filter(|&at| self.channels[self.latest].ports[at].number == datagram.dst.port());
        let Some(port) = port.or_else(|| self.switch(key, datagram, header)) else {
            self.totals.untracked += 1;
            return (self.feed.as_deref().unwrap_or_else(|| feed_name(header)), false);
        };

        let (seq, reset) = (header.sequence(), header.reset_count());
        let mark = Mark { seq, send_ns: header.send_ns(), recv_ns, position: self.position };
        let channel = &mut self.channels[self.latest];
        channel.latest = (port, seq, reset);
        let channel::Port { series, tally, .. } = &mut channel.ports[port];
        if tally.count == 0 {
            tally.first_seq = seq;
        }
        (tally.count, tally.last_seq) = (tally.count + 1, seq);
        tally.reset_counts[usize::from(reset / 64)] |= 1 << (reset % 64);
        let onward = series.try_onward(reset, mark, self.object);
        let jointly =
            channel.joint.as_mut().is_none_or(|it| it.try_onward(reset, mark, self.object));
        if !(onward && jointly) {
            self.take_irregular(
                [(!onward).then_some(Some(port)), (!jointly).then_some(None)],
                reset,
                mark,
            );
        }
        let channel = &self.channels[self.latest];
        (&channel.feed, channel.is_shared())
    }

    #[cold]
    fn take_irregular(&mut self, series: [Option<channel::Which>; 2], reset: u8, mark: Mark) {
        let at = self.moment();
        for which in series.into_iter().flatten() {
            let by = self.channels[self.latest].take(which, reset, mark, at, &mut self.findings);
            if by > 0 {
                self.reach = (self.reach.0.max(2 * by), self.now_ns);
            }
        }
        (self.unsettled, self.irregular) = (true, self.irregular + 1);
        let crowded = self.channels[self.latest]
            .ports
            .iter()
            .any(|it| it.series.eras.len() > closing::ERAS_MAX);
        if self.irregular >= CHECK_AFTER || crowded {
            self.close_gaps(closing::Which::Due);
        }
    }

    /// Finds the channel and port of an arrival that is not on the latest's.
    fn switch(
        &mut self,
        key: ChannelKey,
        datagram: &Datagram<'_>,
        header: Header<'_>,
    ) -> Option<usize> {
        let has_room = self.instances < INSTANCES_MAX;
        self.latest = match self.index.get(&key) {
            Some(index) => *index,
            None if has_room => {
                let feed = self.feed.clone().unwrap_or_else(|| feed_name(header).into());
                self.index.insert(key, self.channels.len());
                self.channels.push(Channel::new(key, feed));
                self.channels.len() - 1
            }
            None => return None,
        };
        let channel = &mut self.channels[self.latest];
        let port = match channel.ports.iter().position(|port| port.number == datagram.dst.port()) {
            Some(port) => port,
            None if has_room && channel.ports.len() < PORTS_MAX => {
                self.instances += 1;
                channel.add_port(datagram.dst.port(), datagram.role)
            }
            None => return None,
        };
        if port != channel.latest.0 {
            channel.changed_port(port, header);
        }
        Some(port)
    }

    #[cold]
    fn tick(&mut self, recv_ns: u64) {
        // After the clock has stepped back, nothing would fall due until it had caught up.
        let stepped_back = is_due(recv_ns, self.now_ns);
        self.close_gaps(if stepped_back { closing::Which::All } else { closing::Which::Due });
        self.now_ns = if stepped_back { recv_ns } else { self.now_ns };
        self.watched_since_ns.get_or_insert(recv_ns);
        self.next_check_ns = (self.now_ns / SECOND + 1).saturating_mul(SECOND);
        if self.now_ns.abs_diff(self.reach.1) > REACH_KEPT_NS {
            self.reach.0 = 0;
        }
    }
}

fn feed_name(header: Header<'_>) -> &'static str {
    Feed::from_magic(header.magic()).map_or("unknown", Into::into)
}

impl Observer for LossFold {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if let Some(header) = Header::new(datagram.payload) {
            self.take(datagram, header);
        }
    }

    fn note(&mut self, note: &Note) {
        self.evidence.note(note, self.slot());
        let Note::Loss { loss, .. } = note else { return };
        let totals = &mut self.totals;
        totals.capture_drops = totals.capture_drops.saturating_add(loss.capture_drops());
        match loss.cause {
            Cause::Blind => self.look_away(),
            Cause::Interface => {
                totals.interface_drops =
                    totals.interface_drops.saturating_add(loss.count.unwrap_or(0));
            }
            _ => {}
        }
    }

    fn end(&mut self, ending: Ending) {
        if ending == Ending::Whole {
            return;
        }
        // Only now is it known that the object proved less than it claimed.
        self.evidence.add(Kind::Incomplete, (self.opened_slot, self.slot()), 0, None);
        self.findings.gaps.iter_mut().for_each(|gap| retract(gap, self.totals.start_ns));
        if self.last_segment.is_some() {
            self.break_off();
        }
    }
}
