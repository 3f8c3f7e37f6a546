//! What a survey shows beside its gaps: silences, clocks, and time that no input covers.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::incident::Stream;
use dz_analysis::loss::GAP_OPEN_NS;
use dz_storage::format_micros;
use dz_wire::SECOND;

use super::reading::{Span, hull};
use super::survey::{Part, Survey};
use crate::commands::inputs::describe;
use crate::text::{counted, duration, series};

/// No two paths on Earth differ by this much.
const PATHS_DIFFER_NS: u64 = SECOND / 4;
/// A live channel sends a heartbeat well within this.
const UNHEARD_NS: u64 = 30 * SECOND;

/// A time in which one vantage heard nothing from an instance, and missed no number.
pub struct Silence<'a> {
    pub part: Part<'a>,
    pub stream: Stream,
    pub span_ns: Span,
    /// Another vantage that did hear it then.
    pub heard_at: Option<usize>,
}

fn overlap_ns(a: Span, b: Span) -> u64 {
    a.1.min(b.1).saturating_sub(a.0.max(b.0))
}

impl Survey {
    /// Longest first.
    pub fn silences(&self) -> Vec<Silence<'_>> {
        let mut heard = BTreeMap::<Stream, Vec<(usize, Span)>>::new();
        for Part { vantage, reading, .. } in self.parts() {
            for it in &reading.traffic.instances {
                heard.entry(it.stream).or_default().push((vantage, (it.first_ns, it.last_ns)));
            }
        }
        let mut all = Vec::new();
        for part @ Part { vantage, reading, .. } in self.parts() {
            let (Some(span), traffic) = (reading.span_ns, &reading.traffic) else { continue };
            let mut add = |stream, span_ns: Span, heard_at| {
                let blind = reading.blind.iter().map(|it| overlap_ns(*it, span_ns));
                if blind.sum::<u64>() <= (span_ns.1 - span_ns.0) / 2 {
                    all.push(Silence { part, stream, span_ns, heard_at });
                }
            };
            let other = |stream: &Stream, during: &dyn Fn(Span) -> bool| {
                let mut others = heard.get(stream)?.iter().filter(|(other, _)| *other != vantage);
                others.find(|(_, span)| during(*span)).map(|(other, _)| *other)
            };
            for it in &traffic.instances {
                for silent in it.silences(span.1) {
                    // After the last arrival no gap can show, however much was sent.
                    let went_on = |other: Span| {
                        silent.0 == it.last_ns && overlap_ns(other, silent) > PATHS_DIFFER_NS
                    };
                    add(it.stream, silent, other(&it.stream, &went_on));
                }
            }
            let own = || traffic.instances.iter().map(|it| it.stream);
            let ports: BTreeSet<_> = own().map(|(it, group)| (group, it.dst_port)).collect();
            let unheard = heard.iter().filter(|((it, group), hearers)| {
                ports.contains(&(*group, it.dst_port)) && hearers.iter().all(|it| it.0 != vantage)
            });
            for (stream, _) in unheard {
                let is_within = |other| overlap_ns(other, span) > 0;
                other(stream, &is_within).inspect(|other| add(*stream, span, Some(*other)));
            }
            // Heard on either side of a long window, and nowhere within it.
            let channels: BTreeSet<_> =
                own().map(|(it, _)| (it.source_addr, it.channel_id)).collect();
            for ((_, stream), it) in &reading.instances {
                let is_known = channels.contains(&(stream.0.source_addr, stream.0.channel_id));
                let is_heard = is_known || it.is_present() || heard.contains_key(stream);
                if !is_heard && span.1 - span.0 >= UNHEARD_NS {
                    add(*stream, span, None);
                }
            }
        }
        all.sort_by_key(|it| std::cmp::Reverse(it.span_ns.1 - it.span_ns.0));
        all
    }

    /// What limits the answer, in sentences. `unread` is how many inputs were damaged or missing.
    pub fn warnings(&self, unread: usize) -> Vec<String> {
        let mut warnings = Vec::new();
        if unread > 0 {
            let count = counted(unread as u64, "input");
            warnings
                .push(format!("{count} could not be read whole; what is not read is not known."));
        }
        if let untracked @ 1.. = self.total(|it| it.untracked) {
            let count = counted(untracked, "datagram");
            warnings.push(format!("{count} went unjudged: there are too many channel instances."));
        }
        warnings.extend(describe(self.parts().map(|it| it.reading.flaws).sum()));
        warnings.extend(self.uncovered().into_iter().chain(self.clocks()));
        warnings
    }

    /// A gap needs an arrival on each side, so nothing is known beyond a vantage's ends.
    fn uncovered(&self) -> Option<String> {
        let mut spans = vec![None; self.vantages.len()];
        for Part { vantage, recording, reading } in self.parts() {
            let objects = recording.inputs.iter().filter(|it| it.stem().is_some());
            let known = objects.map(|it| it.span_ns).chain(reading.whole_span_ns);
            spans[vantage] = hull(known.chain(spans[vantage]));
        }
        let (first_ns, last_ns) = self.span_ns()?;
        let (from_ns, to_ns) = (self.window.from_ns, self.window.to_ns);
        let from_ns = if from_ns > 0 { from_ns } else { first_ns.saturating_add(GAP_OPEN_NS) };
        let to_ns = if to_ns < u64::MAX { to_ns } else { last_ns.saturating_sub(GAP_OPEN_NS) };
        let ends = spans.iter().enumerate().filter_map(|(vantage, span)| {
            let ((start_ns, end_ns), name) = ((*span)?, self.name(vantage));
            let before =
                (start_ns > from_ns).then(|| format!("before {}", format_micros(start_ns)));
            let after = (end_ns < to_ns).then(|| format!("after {}", format_micros(end_ns)));
            let ends: Vec<_> = before.into_iter().chain(after).collect();
            (!ends.is_empty()).then(|| format!("at {name} {}", ends.join(" or ")))
        });
        let ends: Vec<_> = ends.collect();
        let more = match ends.len() {
            ..=1 => String::new(),
            count => {
                format!(", and fall short at {} too", counted(count as u64 - 1, "other vantage"))
            }
        };
        ends.first().map(|first| format!("The inputs cover nothing {first}{more}."))
    }

    /// The worst disagreement between two vantages, and the worst with a publisher.
    fn clocks(&self) -> Vec<String> {
        let mut medians = BTreeMap::<_, Vec<_>>::new();
        for Part { vantage, reading, .. } in self.parts() {
            for (source, latency) in &reading.traffic.latency {
                let median = latency.quantile(0.5).map(|ns| (ns, vantage));
                medians.entry(*source).or_default().extend(median);
            }
        }
        let apart = medians.values().filter_map(|all| {
            let (behind, ahead) = (all.iter().min()?, all.iter().max()?);
            let is_pair = behind.1 != ahead.1;
            is_pair.then(|| (ahead.0.abs_diff(behind.0), ahead.1, behind.1))
        });
        let apart = apart.max().filter(|(ns, ..)| *ns > PATHS_DIFFER_NS).map(|(ns, ahead, behind)| {
            format!(
                "The clocks disagree: {} stamps about {} later than {}, so who was first cannot be told.",
                self.name(ahead),
                duration(ns),
                self.name(behind)
            )
        });
        let early: Vec<_> = medians.values().flatten().filter(|it| it.0 < 0).collect();
        let early = early.iter().min().map(|(ns, ..)| {
            let names: BTreeSet<_> = early.iter().map(|it| self.name(it.1)).collect();
            format!(
                "The clocks disagree: datagrams reach {} up to {} before they are sent, so latency is offset.",
                series(names),
                duration(ns.unsigned_abs())
            )
        });
        apart.into_iter().chain(early).collect()
    }
}
