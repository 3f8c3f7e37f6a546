//! Reads one recording, and keeps what a report needs of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use dz_analysis::cross_site::{Numbered, Sites};
use dz_analysis::edges::Heard;
use dz_analysis::incident::{Arrival, Stream, Traffic};
use dz_analysis::lines::Sighting;
use dz_analysis::loss::{LossFold, retract};
use dz_analysis::market::ChannelKey;
use dz_analysis::overruns::OverrunClaims;
use dz_schemas::{EraRow, GapRow, Listened, RunRow, Verdict};
use dz_storage::{Flaws, Recording, Window};
use dz_wire::{
    Cause, ChannelInstance, Datagram, Ending, Envelope, Flow, Loss, Note, Observer, PortRole,
    Protocol, Source,
};
use serde::Serialize;

use super::line_search::LineSearch;
use super::plan::Sought;
use super::span::{Span, hull};
use super::spill::Spill;
use crate::interleave::Outlet;
use crate::{Inputs, Problems, declared_around};

/// Declared losses that are listed. Beyond this, the last of a cause widens.
const LOSSES_MAX: usize = 10_000;
const RESTARTS_MAX: usize = 1000;
/// Between foreign files. After a longer pause, the capture may have been stopped.
const FILES_APART_NS: u64 = 60 * dz_wire::SECOND;

/// An arrival, for the race between vantages or for that between one vantage's lines.
#[derive(Clone, Copy)]
pub(super) enum Raced {
    Vantages(Arrival),
    Lines(Sighting),
}

/// One channel instance at one vantage, within the window.
#[derive(Default, Serialize)]
pub struct Instance {
    pub datagrams: u64,
    pub missing: u64,
    pub gaps: u64,
    pub duplicates: u64,
    pub reordered: u64,
    pub late: u64,
    pub eras: u64,
    pub shared_counter: bool,
}

impl Instance {
    /// It may have been heard only outside the window.
    pub fn is_present(&self) -> bool {
        self.datagrams > 0 || self.gaps > 0
    }
}

/// What one recording holds. All but the rows and the packets is of the window alone.
#[derive(Default)]
pub struct Reading {
    /// Which of the recording's files were opened.
    pub files: Range<usize>,
    pub packets: u64,
    pub span_ns: Option<Span>,
    /// Of all that was read.
    pub whole_span_ns: Option<Span>,
    /// From when to when the recorder listened, in all that was read.
    pub listened_ns: Option<Span>,
    pub traffic: Traffic,
    /// By feed and stream.
    pub instances: BTreeMap<(Arc<str>, Stream), Instance>,
    /// Of each that was heard, in the window or not.
    pub streams: BTreeMap<Stream, (Protocol, PortRole)>,
    /// Datagrams of an opaque feed, and those that do not fit their protocol.
    pub unjudged: u64,
    /// Datagrams of instances beyond the cap.
    pub untracked: u64,
    pub flaws: Flaws,
    pub losses: Vec<Loss>,
    /// Declared or not, in order, and none touching another.
    pub blind: Vec<Span>,
    /// The first eras that followed another.
    pub restarts: Vec<EraRow>,
    pub(super) heard: Heard,
    pub(super) sites: Sites,
    pub(super) overrun_claims: OverrunClaims,
    pub(super) sought: Sought,
    /// In the window or not: the recorder says that some gap is not its own.
    pub(super) has_clean_gap: bool,
    pub(super) runs: Spill<RunRow>,
    pub(super) gaps: Spill<GapRow>,
    /// For each object that turned out not to be whole, how many gaps were kept by then, and its start.
    retractions: Vec<(usize, u64)>,
}

/// What to read.
pub(super) struct Task<'a> {
    pub inputs: &'a Inputs,
    pub problems: &'a Problems,
    pub window: Window,
    pub recording: &'a Recording,
    pub vantage: usize,
    pub files: Range<usize>,
    /// There is another vantage to hold it against.
    pub is_raced: bool,
    pub line_search: LineSearch,
    /// Held by the reader that is closing its last gaps.
    pub closing: &'a Mutex<()>,
}

impl Task<'_> {
    /// Whether another vantage or line may need to know what it holds.
    fn is_compared(&self) -> bool {
        self.is_raced || !matches!(self.line_search, LineSearch::Never)
    }
}

struct Reader<'a, 'b> {
    task: &'a Task<'a>,
    fold: LossFold,
    reading: Reading,
    race: Option<&'a mut Outlet<'b, Raced>>,
    line_search: LineSearch,
    /// The latest datagram was in the window.
    is_inside: bool,
    /// The least and greatest receive time since that last changed.
    stretch_ns: Span,
    /// How many of the fold's untracked datagrams have been counted.
    untracked: u64,
}

impl Reading {
    /// Each arrival in the window also goes to `race`.
    pub(super) fn of(
        task: &Task<'_>,
        race: Option<&mut Outlet<'_, Raced>>,
    ) -> anyhow::Result<Self> {
        let Task { inputs, problems, window, recording, ref files, .. } = *task;
        let mut reader = Reader {
            task,
            fold: LossFold::default(),
            reading: Self { files: files.clone(), ..Default::default() },
            race,
            line_search: task.line_search.clone(),
            is_inside: true,
            stretch_ns: (u64::MAX, 0),
            untracked: 0,
        };
        if !task.is_compared() {
            reader.fold.list_only_late_runs();
        }
        let mut unseen = declared_around(recording, window, |at| files.contains(&at));
        let listed = &recording.inputs[files.clone()];
        let (mut starts_ns, mut ended_ns) =
            (listed.iter().map(|it| (&it.path, it.span_ns.0)), None);
        let packets = inputs.read_these(recording, listed, problems, |input, opened| {
            let start_ns = starts_ns.find(|it| *it.0 == input.path).map(|it| it.1);
            let pause = ended_ns
                .zip(start_ns)
                .filter(|(from_ns, to_ns): &Span| to_ns.saturating_sub(*from_ns) > FILES_APART_NS);
            unseen.extend(pause.map(|(from_ns, to_ns)| Loss::blind(from_ns, to_ns)));
            unseen.extend(opened.unrecorded);
            reader.fold.open(&opened.opening);
            let mut drain = || {
                while opened.file.poll(&mut reader)? == Flow::More {
                    reader.collect()?;
                    reader.race.as_deref_mut().map_or(Ok(()), Outlet::pass)?;
                }
                Ok(())
            };
            let outcome = drain();
            ended_ns = Some(opened.file.latest_ns())
                .filter(|ns| *ns > 0 && input.section.identity.is_none());
            reader.end_stretch();
            reader.fold.close();
            reader.untracked = 0;
            outcome
        })?;
        reader.close_gaps()?;
        reader.reading.runs.finish();
        reader.reading.gaps.finish();

        let mut reading = Self { packets, ..reader.reading };
        reading.traffic.finish();
        if recording.only.is_some() && packets > 0 && reading.instances.is_empty() {
            // Its losses are another feed's.
            return Ok(Self { losses: Vec::new(), ..reading });
        }
        unseen.retain(|it| window.touches((it.from_ns, it.to_ns)));
        reading.losses.extend(unseen.extract_if(.., |it| it.cause != Cause::Blind));
        let blind = reading.losses.iter().chain(&unseen).filter(|it| it.cause == Cause::Blind);
        reading.blind = blind.map(|it| (it.from_ns, it.to_ns)).collect();
        reading.blind.sort_unstable();
        reading.blind.dedup_by(|next, last| {
            let touches = next.0 <= last.1;
            last.1 = last.1.max(if touches { next.1 } else { 0 });
            touches
        });
        Ok(reading)
    }

    /// Takes back what the `nth` gap proved, if its object turned out not to be whole.
    fn correct(&self, nth: usize, gap: &mut GapRow) {
        let later = self.retractions.iter().filter(|(gaps, _)| nth < *gaps);
        later.for_each(|(_, start_ns)| retract(gap, *start_ns));
    }

    pub(super) fn load_gaps(&self, chunk: usize) -> anyhow::Result<Vec<GapRow>> {
        let mut gaps: Vec<_> = self.gaps.load(chunk)?.rows().collect();
        (self.gaps.first_of(chunk)..).zip(&mut gaps).for_each(|(nth, gap)| self.correct(nth, gap));
        Ok(gaps)
    }

    /// Whether the chunk's gaps are as they were found.
    pub(super) fn stands(&self, chunk: usize) -> bool {
        self.retractions.iter().all(|(gaps, _)| *gaps <= self.gaps.first_of(chunk))
    }

    /// They must be of one stream.
    pub(super) fn count<'a>(&mut self, gaps: impl Iterator<Item = &'a GapRow>) {
        let mut gaps = gaps.peekable();
        let Some(first) = gaps.peek() else { return };
        let it = self.instance(&first.feed, (first.instance(), first.group_addr));
        for gap in gaps {
            (it.missing, it.gaps) = (it.missing.saturating_add(gap.missing_count), it.gaps + 1);
        }
    }

    fn instance(&mut self, feed: &Arc<str>, stream: Stream) -> &mut Instance {
        self.instances.entry((feed.clone(), stream)).or_default()
    }
}

impl Reader<'_, '_> {
    #[inline(always)]
    fn take(&mut self, datagram: &Datagram<'_>, envelope: Option<&Envelope>) {
        if let Some(envelope) = envelope {
            self.fold.take(envelope);
        }
        if !self.is_inside {
            return;
        }
        self.reading.traffic.take(datagram, envelope);
        let Some(envelope) = envelope else {
            return self.reading.unjudged += u64::from(!datagram.protocol.is_judged());
        };
        let Some(Outlet { batch, .. }) = &mut self.race else { return };
        if self.task.is_raced {
            batch
                .items
                .extend(Arrival::of(envelope).map(|it| (envelope.recv_ns, Raced::Vantages(it))));
        }
        if self.line_search.wants(envelope) {
            batch.items.extend(
                Sighting::of(datagram, envelope).map(|it| (envelope.recv_ns, Raced::Lines(it))),
            );
        }
    }

    /// Counts the arrivals since the window's edge was last crossed, or the object began.
    #[cold]
    fn end_stretch(&mut self) {
        let Self { task, fold, reading, is_inside, .. } = self;
        fold.take_coverage();
        for row in fold.findings.coverage.drain(..) {
            let stream = (row.instance(), row.group_addr);
            reading.sites.record(task.vantage, stream, row.start_ts.0);
            let it = reading.instance(&row.feed, stream);
            it.shared_counter |= row.shared_counter;
            if *is_inside {
                it.datagrams += row.datagram_count;
                it.duplicates += row.duplicate_count;
                it.reordered += row.reordered_count;
                it.late += row.late_count;
            }
        }
        let untracked = fold.untracked() - std::mem::replace(&mut self.untracked, fold.untracked());
        let span = Some(std::mem::replace(&mut self.stretch_ns, (u64::MAX, 0)));
        let span = span.filter(|(least, greatest)| least <= greatest);
        reading.whole_span_ns = hull(reading.whole_span_ns.into_iter().chain(span));
        if *is_inside {
            reading.untracked += untracked;
            reading.span_ns = hull(reading.span_ns.into_iter().chain(span));
        }
    }

    /// Every open gap becomes a row at once. Sites that end together take turns, so that the room
    /// for those rows is not needed once for each.
    fn close_gaps(&mut self) -> anyhow::Result<()> {
        let _turn = self.task.closing.lock().expect("nothing panics");
        self.fold.finish();
        self.collect()?;
        let streams = self.fold.streams().map(|it| {
            let ChannelKey { source_addr, group_addr, channel_id, .. } = it.channel;
            (
                (ChannelInstance { source_addr, channel_id, dst_port: it.port }, group_addr),
                (it.protocol, it.role),
            )
        });
        self.reading.streams = streams.collect();
        self.fold = LossFold::default();
        Ok(())
    }

    /// Takes the fold's finished rows.
    fn collect(&mut self) -> anyhow::Result<()> {
        let (window, reading, findings) =
            (self.task.window, &mut self.reading, &mut self.fold.findings);
        for era in findings.eras.drain(..).filter(|it| !it.continuation) {
            let it = reading.instance(&era.feed, (era.instance(), era.group_addr));
            if era.anchor_ts.0 < window.from_ns {
                it.eras = it.eras.max(1);
            } else if window.contains(era.anchor_ts.0) {
                it.eras += 1;
                if it.eras > 1 && reading.restarts.len() < RESTARTS_MAX {
                    reading.restarts.push(era);
                }
            }
        }
        for row in findings.listening.drain(..) {
            reading.heard.add_listening(&row);
            let span = (row.state == Listened::Listening).then_some((row.from_ts.0, row.to_ts.0));
            reading.listened_ns = hull(reading.listened_ns.into_iter().chain(span));
        }
        let is_same = |a: &GapRow, b: &GapRow| a.series() == b.series();
        for gaps in findings.gaps.chunk_by(is_same) {
            let within = gaps.iter().filter(|gap| window.touches(gap.times().received()));
            reading.count(within.clone());
            reading.sought.add(within);
        }
        for gap in findings.gaps.drain(..) {
            reading.has_clean_gap |= gap.clean || gap.verdict == Verdict::Upstream;
            reading.overrun_claims.add(self.task.vantage, &gap);
            if self.task.is_compared() {
                reading.heard.add_gap(&gap);
            }
            reading.gaps.push(gap)?;
        }
        for run in findings.runs.drain(..) {
            if self.task.is_compared() {
                reading.heard.add_run(&run);
            }
            reading.runs.push(run)?;
        }
        Ok(())
    }
}

impl Observer for Reader<'_, '_> {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let recv_ns = datagram.recv_ns;
        if self.task.window.contains(recv_ns) != self.is_inside {
            self.end_stretch();
            self.is_inside = !self.is_inside;
        }
        self.stretch_ns = (self.stretch_ns.0.min(recv_ns), self.stretch_ns.1.max(recv_ns));
        datagram.with_envelope(
            #[inline(always)]
            |envelope| self.take(datagram, envelope),
        );
    }

    fn note(&mut self, note: &Note) {
        self.fold.note(note);
        if let Note::Unreadable { flaw, at_ns } = *note
            && self.task.window.contains(at_ns)
        {
            self.reading.flaws.count(flaw);
        }
        let Note::Loss { loss, .. } = note else { return };
        let losses = &mut self.reading.losses;
        let full = losses.len() >= LOSSES_MAX;
        match losses.iter_mut().rev().take_while(|_| full).find(|it| it.cause == loss.cause) {
            _ if !self.task.window.touches((loss.from_ns, loss.to_ns)) => {}
            Some(latest) => latest.absorb(loss),
            None => losses.push(*loss),
        }
    }

    fn end(&mut self, ending: Ending) {
        if ending != Ending::Whole {
            self.reading.retractions.push((self.reading.gaps.len(), self.fold.start_ns()));
        }
        self.fold.end(ending);
    }
}
