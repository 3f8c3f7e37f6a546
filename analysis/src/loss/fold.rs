//! Gives a vantage's datagrams to the engine, and its notes to the evidence.

use std::collections::BTreeMap;

use dz_schemas::{GapRow, ListeningRow, Reason, Time, Verdict};
use dz_sequence::{Engine, GAP_OPEN_NS, Placements, Stream, Taken};
use dz_wire::{Cause, Datagram, Ending, Envelope, Note, Observer, SECOND, SegmentId};

use super::evidence::Kind;
use super::host::SLACK_NS;
use super::listening::Span;
use super::opening::Opening;
use super::rows::{Findings, RowWriter, Totals, Vantage};

/// An arrival may have no row yet for this long: a gap before it waits, and is looked at each second.
const UNSETTLED_NS: u64 = GAP_OPEN_NS + 2 * SECOND;
/// How often time alone gives a `listening` row.
const QUIET_ROW_EVERY_NS: u64 = 30 * SECOND;

/// Takes back what a gap proved, since its object, which began at `start_ns`, was not whole.
pub fn retract(gap: &mut GapRow, start_ns: u64) {
    if gap.after_ts.0 >= start_ns && (gap.clean || gap.verdict == Verdict::Upstream) {
        (gap.clean, gap.reason) = (false, Reason::IncompleteCapture);
        gap.verdict = gap.reason.verdict();
    }
}

/// The fold of one feed at one vantage. Serialise it between objects to carry on later.
#[derive(Clone, Debug, Default)]
pub struct LossFold {
    pub findings: Findings,
    /// Set it to have them kept, for whoever puts the datagrams in order.
    pub(crate) placements: Option<Placements>,
    pub(crate) engine: Engine,
    pub(super) vantage: Vantage,
    /// The object's first slot.
    pub(super) opened_slot: u64,
    pub(super) last_segment: Option<SegmentId>,
}

impl LossFold {
    #[inline(always)]
    fn parts(&mut self) -> (&mut Engine, RowWriter<'_>) {
        let Self { findings, placements, engine, vantage, .. } = self;
        (engine, RowWriter { vantage, findings, placements })
    }

    /// With no other vantage, only the runs that came after their gaps had closed bear on anything.
    pub fn list_only_late_runs(&mut self) {
        self.vantage.lists_only_late_runs = true;
    }

    /// Call before each object's first datagram. True if the chain breaks here.
    pub fn open(&mut self, opening: &Opening) -> bool {
        let slot = self.engine.slot();
        if !self.engine.has_begun() {
            self.engine.blind();
        } else if !opening.follows(self.last_segment()) {
            self.break_off();
            self.vantage.listening.break_off();
        }
        let Vantage { evidence, drop_scope, totals, listening, joined, .. } = &mut self.vantage;
        listening.open(opening);
        joined.clone_from(&opening.joined);
        if !opening.complete {
            evidence.incomplete_from.get_or_insert(slot);
        } else if let Some(from) = evidence.incomplete_from.take() {
            evidence.add(Kind::Incomplete, (from, slot), 0, None);
        }
        let watches_from = evidence.host.watches_from_slot.or(Some(slot));
        evidence.host.watches_from_slot = watches_from.filter(|_| opening.watches_host);
        *drop_scope = opening.drop_scope;
        totals.start_ns = u64::MAX;
        self.last_segment = opening.chain.as_ref().map(|chain| chain.id.clone());
        self.opened_slot = slot;
        self.engine.open(opening.feed.clone());
        self.engine.is_blind()
    }

    /// Call after each object's last datagram. Gaps that are still open stay open.
    pub fn close(&mut self) {
        self.take_coverage();
        let Vantage { totals, listening, .. } = &mut self.vantage;
        let Totals { start_ns, end_ns, last_ns, untracked, .. } = std::mem::take(totals);
        if start_ns <= end_ns {
            listening.covers(start_ns, end_ns);
        }
        if untracked > 0 {
            listening.trouble(Reason::Capped, start_ns, end_ns);
        }
        // The clock stepped back, and had not caught up.
        if last_ns.saturating_add(SLACK_NS) < end_ns {
            listening.trouble(Reason::HostUnwatched, last_ns, end_ns);
        }
        listening.advance();
        let to_ns = listening.to_ns().unwrap_or(0);
        let (engine, mut rows) = self.parts();
        // Every gap would close at the next arrival too, so where the object ends changes nothing.
        if to_ns.saturating_sub(engine.now_ns()) > GAP_OPEN_NS {
            engine.pass_time(to_ns, &mut rows);
        }
        engine.tell_held(&mut rows);
        self.take_listening(self.settled_ns());
    }

    /// Every arrival up to this time has its row.
    fn settled_ns(&self) -> u64 {
        self.engine.now_ns().saturating_sub(UNSETTLED_NS)
    }

    fn take_listening(&mut self, settled_ns: u64) {
        let all = self.engine.ports().chain(self.vantage.joined.iter().copied());
        let roles: BTreeMap<_, _> = all.map(|(role, group, port)| ((group, port), role)).collect();
        let ports: Vec<_> = roles.into_iter().map(|(it, role)| (role, it.0, it.1)).collect();
        let row = |Span { state, from_ns, to_ns }| ListeningRow {
            feed: self.engine.feed().cloned().unwrap_or_default(),
            state,
            from_ts: Time(from_ns),
            to_ts: Time(to_ns),
            ports: ports.clone(),
        };
        let spans = self.vantage.listening.take(settled_ns);
        self.findings.listening.extend(spans.into_iter().map(row));
    }

    /// Gives rows to the arrivals so far, so that part of an object can be counted by itself.
    pub fn take_coverage(&mut self) {
        let (engine, mut rows) = self.parts();
        engine.tell_arrivals(&mut rows);
    }

    /// The least receive time of the object being read.
    pub fn start_ns(&self) -> u64 {
        self.vantage.totals.start_ns
    }

    /// Datagrams of the object being read whose instances are beyond the cap.
    pub fn untracked(&self) -> u64 {
        self.vantage.totals.untracked
    }

    /// The times of the neighbours of each gap that an arrival at `now_ns` could still fill.
    pub fn open_gaps(&self, now_ns: u64) -> impl Iterator<Item = (u64, u64)> {
        self.engine.open_gaps(now_ns).map(|hole| (hole.before.recv_ns, hole.after.recv_ns))
    }

    /// Between objects: nothing has arrived up to `now_ns`, so gaps may fall due.
    pub fn pass_time(&mut self, now_ns: u64) {
        let (engine, mut rows) = self.parts();
        engine.pass_time(now_ns, &mut rows);
        let listening = &mut self.vantage.listening;
        if listening.to_ns().is_some_and(|to_ns| now_ns >= to_ns.saturating_add(QUIET_ROW_EVERY_NS))
        {
            listening.covers(now_ns, now_ns);
            listening.advance();
            self.take_listening(self.settled_ns());
        }
    }

    /// The input has ended: closes every gap.
    pub fn finish(&mut self) {
        let (engine, mut rows) = self.parts();
        engine.finish(&mut rows);
        self.vantage.listening.advance_if_later();
        self.take_listening(u64::MAX);
    }

    /// Each instance that has been heard.
    pub fn streams(&self) -> impl Iterator<Item = Stream<'_>> {
        self.engine.streams()
    }

    /// The object that was opened last.
    pub fn last_segment(&self) -> Option<&SegmentId> {
        self.last_segment.as_ref()
    }

    fn break_off(&mut self) {
        self.vantage.evidence.break_off(self.engine.slot());
        self.engine.blind();
    }

    /// `None` if its instance is beyond the cap.
    #[inline(always)]
    pub fn take(&mut self, envelope: &Envelope) -> Option<Taken> {
        let (engine, mut rows) = self.parts();
        let taken = engine.take(envelope, &mut rows);
        let totals = &mut self.vantage.totals;
        totals.start_ns = totals.start_ns.min(envelope.recv_ns);
        totals.end_ns = totals.end_ns.max(envelope.recv_ns);
        totals.last_ns = envelope.recv_ns;
        totals.untracked += u64::from(taken.is_none());
        taken
    }
}

impl Observer for LossFold {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if let Some(envelope) = datagram.envelope() {
            self.take(&envelope);
        }
    }

    fn note(&mut self, note: &Note) {
        let Vantage { evidence, totals, listening, .. } = &mut self.vantage;
        listening.note(note);
        evidence.note(note, self.engine.slot());
        let Note::Loss { loss, .. } = note else { return };
        totals.capture_drops = totals.capture_drops.saturating_add(loss.capture_drops());
        match loss.cause {
            Cause::Blind => self.engine.blind(),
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
        let (slots, start_ns) = ((self.opened_slot, self.engine.slot()), self.start_ns());
        self.vantage.evidence.add(Kind::Incomplete, slots, 0, None);
        self.vantage.listening.retract();
        self.findings.gaps.iter_mut().for_each(|gap| retract(gap, start_ns));
        if self.last_segment.is_some() {
            self.break_off();
        }
    }
}
