//! The answer in plain words, for the terminal and the page alike.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::incident::Stream;
use dz_query::Problems;
use dz_query::report::{Count, GapSummary, LineSet, Part, Ruled, Silence, Span, Survey, hull};
use dz_schemas::{Reason, Verdict};
use dz_storage::{Window, format_micros};
use dz_wire::{Cause, ChannelInstance, Loss, Protocol};

use super::warnings::{uncovered, warnings};
use crate::commands::inputs::Narrowing;
use crate::text::{counted, duration, number, series};

const GROUPS_NAMED: usize = 4;
const WARNINGS_SHOWN: usize = 10;

/// Everything that a person is told.
pub struct Report<'a> {
    pub(super) survey: &'a Survey,
    /// The options that narrowed it.
    narrowed: String,
    pub(super) problems: &'a Problems,
    /// The time that timelines show.
    pub(super) span_ns: Span,
    pub(super) summary: GapSummary,
    pub(super) silences: Vec<Silence<'a>>,
    pub(super) line_sets: Vec<LineSet<'a>>,
    on_several_groups: BTreeSet<ChannelInstance>,
}

/// What went missing for one reason.
pub struct Finding {
    pub reason: Reason,
    pub count: Count,
    /// As in "7 at ams and 7 at fra".
    pub places: String,
}

/// What a protocol's numbers count.
pub fn unit(protocol: Protocol) -> &'static str {
    if protocol.counts_messages() { "message" } else { "datagram" }
}

/// Who a verdict blames, to follow "lost".
pub fn culprit(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Recorder => "by the recorder",
        Verdict::Upstream => "by the network device",
        Verdict::Path => "on the path",
        Verdict::Publisher => "by the publisher",
        Verdict::Unverifiable => "for a cause that cannot be proved",
    }
}

impl<'a> Report<'a> {
    pub fn of(
        survey: &'a Survey,
        narrowing: &Narrowing,
        problems: &'a Problems,
    ) -> anyhow::Result<Self> {
        let Window { from_ns, to_ns } = survey.window;
        // A window that lies within a gap or an outage has no arrivals to bound it.
        let is_cut = |(first, last): Span| (first.max(from_ns), last.min(to_ns));
        let read = hull(survey.parts().filter_map(|it| it.reading.whole_span_ns)).map(is_cut);
        let span_ns = read.filter(|(first, last)| first <= last).unwrap_or((from_ns, to_ns));
        let silences = survey.silences();
        let span_ns =
            hull(silences.iter().map(|it| it.span_ns).chain([span_ns])).unwrap_or(span_ns);
        let summary = survey.gap_summary(span_ns)?;
        let narrowed = Vec::from_iter(narrowing.words()).join(" ");
        let streams = survey.parts().flat_map(|it| it.reading.instances.keys().map(|it| it.1));
        let streams = Vec::from_iter(BTreeSet::from_iter(streams));
        let repeated = streams.windows(2).filter(|pair| pair[0].0 == pair[1].0);
        let on_several_groups = repeated.map(|pair| pair[0].0).collect();
        let line_sets = survey.line_sets()?;
        Ok(Self {
            survey,
            narrowed,
            problems,
            span_ns,
            summary,
            silences,
            line_sets,
            on_several_groups,
        })
    }

    /// The longest gaps, longest first.
    pub fn worst(&self) -> &[Ruled] {
        &self.summary.worst
    }

    pub(super) fn totals<K: Ord>(&self, key: impl Fn(Reason, usize) -> K) -> BTreeMap<K, Count> {
        let mut totals = BTreeMap::<K, Count>::new();
        for (&(reason, vantage), count) in &self.summary.counts {
            totals.entry(key(reason, vantage)).or_default().add(*count);
        }
        totals
    }

    pub(super) fn missing(&self) -> Count {
        self.totals(|_, _| ()).into_values().next().unwrap_or_default()
    }

    /// What a publisher never sent counts once. Any other loss counts wherever it happened.
    fn by_verdict(&self) -> BTreeMap<Verdict, Count> {
        let mut totals = self.totals(|reason, _| reason.verdict());
        totals.entry(Verdict::Publisher).and_modify(|count| *count = self.summary.never_sent());
        totals
    }

    /// As `192.0.2.10/1:40000`, with its group if that tells it from another, or is how its
    /// venue names it.
    pub(super) fn label(&self, (instance, group): Stream) -> String {
        let ChannelInstance { source_addr, channel_id, dst_port } = instance;
        let label = format!("{source_addr}/{channel_id}:{dst_port}");
        if self.on_several_groups.contains(&instance)
            || !self.survey.protocol((instance, group)).is_doublezero()
        {
            format!("{label} to {group}")
        } else {
            label
        }
    }

    pub(super) fn headline(&self) -> String {
        let Some((stream, (from_ns, to_ns))) = self.survey.silence_everywhere(&self.silences)
        else {
            return self.headline_of_gaps();
        };
        let (label, length) = (self.label(stream), duration(to_ns - from_ns));
        let place = if self.survey.vantages.len() > 1 { " at every site" } else { "" };
        let silence =
            format!("{label} was silent{place} for {length} from {}.", format_micros(from_ns));
        if self.missing().gaps == 0 && !self.survey.protocol(stream).is_doublezero() {
            // It may send no heartbeats, and so have had nothing to say.
            format!("No gap was found, but {silence}")
        } else if self.missing().gaps == 0 {
            silence
        } else {
            format!("{silence} {}", self.headline_of_gaps())
        }
    }

    fn headline_of_gaps(&self) -> String {
        let mut total = Count::default();
        self.by_verdict().into_values().for_each(|count| total.add(count));
        if total.gaps == 0 {
            return self.headline_without_gaps();
        }
        let (missing, gaps) = (counted(total.missing, self.unit()), counted(total.gaps, "gap"));
        let summed = self.summary.counts.keys().filter(|it| it.0.verdict() != Verdict::Publisher);
        match BTreeSet::from_iter(summed.map(|(_, vantage)| vantage)).len() {
            0 | 1 => format!("{missing} missing in {gaps}."),
            count => format!("{missing} missing in {gaps}, summed over {count} recorders."),
        }
    }

    /// What the gaps' numbers count.
    pub(super) fn unit(&self) -> &'static str {
        let streams = self.summary.marks.keys().map(|(_, stream)| *stream);
        let mut units = BTreeSet::from_iter(streams.map(|it| unit(self.survey.protocol(it))));
        units.pop_first().filter(|_| units.is_empty()).unwrap_or("sequence number")
    }

    /// What is left once each line has filled the others' gaps.
    pub(super) fn arbitration(&self) -> Option<String> {
        let has_gaps =
            self.line_sets.iter().flat_map(|it| &it.lines).any(|it| it.instance.gaps > 0);
        has_gaps.then(|| match self.survey.missing_after_arbitration(&self.line_sets) {
            0 => "After arbitration between lines, nothing is missing.".into(),
            left => {
                format!("After arbitration between lines: {} missing.", counted(left, self.unit()))
            }
        })
    }

    /// How foreign files were sorted into recordings, if there are several.
    pub(super) fn grouping(&self) -> Option<String> {
        let foreign = || {
            self.survey.parts().filter(|it| {
                it.recording.inputs.iter().all(|it| it.stem().is_none())
                    && it.recording.is_foreign()
            })
        };
        let describe = |part: Part<'_>| {
            let (site, files) = (self.survey.name(part.vantage), &part.recording.inputs);
            let name = |at: usize| files[at].path.file_name().unwrap_or_default().to_string_lossy();
            match files.len() {
                1 if site.ends_with(&*name(0)) => format!("{site} alone"),
                1 => format!("{} as {site}", name(0)),
                count => {
                    format!("{count} files in a row, {} to {}, as {site}", name(0), name(count - 1))
                }
            }
        };
        let more =
            foreign().count().checked_sub(GROUPS_NAMED + 1).map(|it| format!("{} more", it + 1));
        let groups =
            Vec::from_iter(foreign().take(GROUPS_NAMED).map(describe).chain(more)).join("; ");
        let files: usize = foreign().map(|it| it.recording.inputs.len()).sum();
        (files > 1).then(|| format!("Grouped: {groups}. --site NAME=PATH overrides that."))
    }

    /// Finding no gap is not always an all-clear.
    fn headline_without_gaps(&self) -> String {
        let heard_elsewhere = self.silences.iter().find_map(|it| Some((it, it.heard_at?)));
        if self.survey.span_ns().is_none() {
            match self.narrowed.as_str() {
                "" => "No feed datagrams.".into(),
                narrowed => format!("No feed datagrams with {narrowed}."),
            }
        } else if self.survey.parts().all(|it| it.reading.instances.is_empty()) {
            let datagrams = counted(self.survey.total(|it| it.traffic.total.datagrams), "datagram");
            format!("{datagrams} came, with no numbers to judge them by.")
        } else if self.problems.shows_host_loss() {
            "No gap was found, but some datagrams reached the NIC and not the tunnel.".into()
        } else if heard_elsewhere.is_some_and(|(silence, other)| silence.part.vantage == other) {
            "No gap was found, but one line was silent while another was not.".into()
        } else if let Some((silence, other)) = heard_elsewhere {
            let [silent, other] = [silence.part.vantage, other].map(|it| self.survey.name(it));
            format!("No gap was found, but {silent} heard nothing of a channel while {other} did.")
        } else if let unjudged @ 1.. = self.survey.total(|it| it.unjudged) {
            format!("No gap was found, but {} went unjudged.", counted(unjudged, "datagram"))
        } else if uncovered(self.survey).is_some() {
            "No gap was found, but the inputs do not cover all of the time.".into()
        } else {
            "No sequence number is missing.".into()
        }
    }

    /// Whose fault it was, in one sentence.
    pub(super) fn blame(&self) -> Option<String> {
        let mut totals = Vec::from_iter(self.by_verdict());
        totals.sort_by_key(|(_, count)| std::cmp::Reverse(count.missing));
        let share = |(verdict, count): &(_, Count)| {
            format!("{} {}", number(count.missing), culprit(*verdict))
        };
        match totals[..] {
            [] => None,
            [(Verdict::Unverifiable, _)] => {
                Some("These inputs cannot prove whose fault it was.".into())
            }
            [(verdict, _)] => Some(format!("All of it was lost {}.", culprit(verdict))),
            _ => Some(format!("Lost: {}.", series(totals.iter().map(share)))),
        }
    }

    /// Most missing first.
    pub(super) fn findings(&self) -> Vec<Finding> {
        let finding = |(reason, count): (Reason, Count)| {
            let own = self.summary.counts.range((reason, 0)..=(reason, usize::MAX));
            let place = |((_, vantage), count): (&(_, usize), &Count)| {
                format!("{} at {}", number(count.missing), self.survey.name(*vantage))
            };
            Finding { reason, count, places: series(own.map(place)) }
        };
        let mut findings: Vec<_> =
            self.totals(|reason, _| reason).into_iter().map(finding).collect();
        findings.sort_by_key(|it| std::cmp::Reverse(it.count.missing));
        findings
    }

    /// What was read, and then when it was received.
    pub(super) fn covered(&self) -> [String; 2] {
        let survey = self.survey;
        let files = counted(survey.total(|it| it.files.len() as u64), "file");
        let Some((first_ns, last_ns)) = survey.span_ns() else {
            let packets = counted(survey.total(|it| it.packets), "packet");
            let held = survey.parts().flat_map(|it| {
                let objects = it.recording.inputs.iter().filter(|it| it.stem().is_some());
                objects.map(|it| it.span_ns).chain(it.reading.whole_span_ns)
            });
            let nearest = hull(held).map(|(first, last)| [first, last].map(format_micros));
            let nearest =
                nearest.map(|[from, to]| format!("the nearest inputs span {from} to {to}."));
            let stop = if nearest.is_some() { ";" } else { "." };
            return [format!("Read {packets} in {files}{stop}"), nearest.unwrap_or_default()];
        };
        let parts: Vec<_> = survey.parts().collect();
        let feeds: BTreeSet<_> = parts.iter().flat_map(|it| it.feeds()).collect();
        let of = if feeds.is_empty() { String::new() } else { format!(" of {}", series(feeds)) };
        let datagrams = counted(survey.total(|it| it.traffic.total.datagrams), "datagram");
        let names = series(survey.vantages.iter().map(|it| &it.name));
        let ([from, to], length) =
            ([first_ns, last_ns].map(format_micros), duration(last_ns - first_ns));
        [
            format!("Covered: {datagrams}{of} at {names}, in {files},"),
            format!("for {length} from {from} to {to}."),
        ]
    }

    /// The recorders' own counted drops, if there are any.
    pub(super) fn declared(&self) -> Option<String> {
        let total = |count: fn(&Loss) -> u64| {
            self.survey.total(|it| it.losses.iter().map(count).fold(0, u64::saturating_add))
        };
        let own = (total(Loss::capture_drops), "drop", "of their own");
        let device = (total(|it| it.overruns.unwrap_or(0)), "overrun", "of their devices");
        let in_host = |it: &Loss| it.count.filter(|_| it.cause == Cause::Host).unwrap_or(0);
        let host = (total(in_host), "drop", "in their hosts");
        let some = [own, host, device].into_iter().filter(|(count, ..)| *count > 0);
        let said = series(some.map(|(count, noun, of)| format!("{} {of}", counted(count, noun))));
        (!said.is_empty()).then(|| format!("The recorders declare {said}."))
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let mut all = warnings(self.survey, self.problems);
        if all.len() > WARNINGS_SHOWN + 1 {
            let more = all.drain(WARNINGS_SHOWN..).len();
            all.push(format!("There are {more} more, which --json lists."));
        }
        all
    }

    pub(super) fn evidence(&self, gap: &Ruled) -> String {
        let Ruled { row, seen_at, absent, withholding, .. } = gap;
        let holder =
            |it: &usize| if *it == gap.vantage { "another line" } else { self.survey.name(*it) };
        let holders = series(seen_at.iter().map(holder));
        let facts = [
            (row.reason == Reason::Blind).then(|| "blind".to_owned()),
            (gap.at_edge && !row.clean && row.reason != Reason::Blind)
                .then(|| <&str>::from(row.reason).replace('_', " ")),
            (row.admitted_recorder > 0)
                .then(|| format!("{} declared", counted(row.admitted_recorder, "drop"))),
            (!row.host_evidence.is_empty()).then(|| row.host_evidence.to_string()),
            (!seen_at.is_empty()).then(|| format!("held by {holders}")),
            (!absent.is_empty()).then(|| format!("also missed at {}", series(absent))),
            (!withholding.is_empty()).then(|| format!("{} cannot say", series(withholding))),
        ];
        let facts = facts.into_iter().flatten().reduce(|all, fact| format!("{all}; {fact}"));
        facts.unwrap_or_else(|| <&str>::from(row.reason).replace('_', " "))
    }
}
