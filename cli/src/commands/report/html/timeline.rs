//! A lane for each vantage's channel instance, with its gaps and its blind time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use dz_analysis::incident::Stream;
use dz_query::report::Part;
use dz_query::report::{BINS, share};
use dz_query::report::{Instance, Span};
use dz_schemas::Verdict;
use dz_storage::format_micros;
use maud::{Markup, html};
use strum::IntoEnumIterator;

use super::axis::{grid_lines, labels, percent};
use crate::commands::report::account::{Report, culprit};
use crate::text::{counted, number, plain};

const LANES_MAX: usize = 60;

struct Lane<'a> {
    part: Part<'a>,
    feed: &'a str,
    stream: Stream,
    instance: &'a Instance,
}

/// The first and last index of each run of true.
fn runs(flags: impl Iterator<Item = bool>) -> Vec<(usize, usize)> {
    let mut runs = Vec::<(usize, usize)>::new();
    for (at, _) in flags.enumerate().filter(|(_, flag)| *flag) {
        match runs.last_mut().filter(|(_, last)| last + 1 == at) {
            Some((_, last)) => *last = at,
            None => runs.push((at, at)),
        }
    }
    runs
}

impl Report<'_> {
    pub(super) fn timeline(&self) -> Markup {
        let mut lanes = Vec::new();
        for part in self.survey.parts() {
            let present = part.reading.instances.iter().filter(|(_, it)| it.is_present());
            lanes.extend(present.map(|((feed, stream), instance)| Lane {
                part,
                feed,
                stream: *stream,
                instance,
            }));
        }
        let all = lanes.len();
        lanes.sort_by_key(|it| Reverse((it.instance.missing, it.instance.datagrams)));
        lanes.truncate(LANES_MAX);
        lanes.sort_by_key(|it| (it.part.vantage, it.feed, it.stream));
        let verdicts: BTreeSet<_> =
            self.summary.counts.keys().map(|(reason, _)| reason.verdict()).collect();
        html! { @if !lanes.is_empty() { section {
            h2 { "Timeline" @if all > lanes.len() { ", the worst " (lanes.len()) " of " (number(all as u64)) " instances" } }
            p.legend {
                span.heard { "received" }
                @for verdict in verdicts { span class=(verdict) { "lost " (culprit(verdict)) } }
                @if lanes.iter().any(|it| !it.part.reading.blind.is_empty()) { span.blind { "blind" } }
                @if !self.silences.is_empty() { span.silent { "silent" } }
            }
            div.lanes {
                @for own in lanes.chunk_by(|a, b| (a.part.vantage, a.feed) == (b.part.vantage, b.feed)) {
                    h3 { (plain(self.survey.name(own[0].part.vantage))) " " span.note { (plain(own[0].feed)) } }
                    @for lane in own { span.name { (self.label(lane.stream)) } (self.lane(lane)) }
                }
                span {} (labels(self.span_ns))
            }
        } } }
    }

    fn lane(&self, lane: &Lane<'_>) -> Markup {
        let Lane { part: Part { vantage, reading, .. }, stream, instance, .. } = *lane;
        let bar = |class: &str, (from, to): (f64, f64), (y, height): (f64, f64), title: &str| {
            html! {
                rect class=(class) x=(percent(from)) width=(percent((to - from).max(0.001)))
                    y=(percent(y)) height=(percent(height)) { title { (title) } }
            }
        };
        let place =
            |(from_ns, to_ns): Span| (share(from_ns, self.span_ns), share(to_ns, self.span_ns));
        let column = |ns| (share(ns, self.span_ns) * (BINS - 1) as f64).round() as usize;
        let columns = |(first, last): (usize, usize)| {
            (first as f64 / BINS as f64, (last + 1) as f64 / BINS as f64)
        };
        let time = |at: usize| {
            let length_ns = (self.span_ns.1 - self.span_ns.0) as f64;
            format_micros(
                self.span_ns.0.saturating_add((length_ns * at as f64 / (BINS - 1) as f64) as u64),
            )
        };

        let mut blind = [false; BINS];
        reading.blind.iter().for_each(|it| blind[column(it.0)..=column(it.1)].fill(true));
        let silences =
            self.silences.iter().filter(|it| (it.part.vantage, it.stream) == (vantage, stream));
        let marks = self.summary.marks.get(&(vantage, stream)).map_or(&[0; BINS], |it| it);
        let has = |bits: u8, verdict: Verdict| bits >> verdict as u8 & 1 == 1;
        let verdicts: Vec<_> =
            Verdict::iter().filter(|it| marks.iter().any(|bits| has(*bits, *it))).collect();
        // Verdicts that meet in a column each get a row, so that none hides another.
        let rows = if marks.iter().any(|it| it.count_ones() > 1) { verdicts.len() } else { 1 };
        let summary = format!(
            "{} received, {} missing",
            counted(instance.datagrams, "datagram"),
            number(instance.missing)
        );
        html! { svg.lane role="img" aria-label=(summary) {
            (grid_lines(self.span_ns))
            @if let Some(it) = reading.traffic.presence(&stream) {
                (bar("heard", place((it.first_ns, it.last_ns)), (0.36, 0.28), &summary))
            }
            @for it in silences { (bar("silent", place(it.span_ns), (0.36, 0.28), "silent")) }
            @for run in runs(blind.into_iter()) { (bar("blind", columns(run), (0.0, 1.0), "blind")) }
            @for (nth, verdict) in verdicts.into_iter().enumerate() {
                @let height = 0.64 / rows as f64;
                @for run in runs(marks.iter().map(|bits| has(*bits, verdict))) {
                    @let title = format!("lost {}, at about {}", culprit(verdict), time(run.0));
                    (bar(&format!("gap {verdict}"), columns(run), (0.18 + (nth % rows) as f64 * height, height), &title))
                }
            }
        } }
    }
}
