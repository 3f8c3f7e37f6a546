//! Times in which a vantage heard nothing from an instance.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::incident::Stream;
use dz_wire::SECOND;

use super::span::{Span, hull};
use super::survey::{Part, Survey};

/// No two paths on Earth differ by this much.
pub const PATHS_DIFFER_NS: u64 = SECOND / 4;
/// A live channel sends a heartbeat well within this.
const UNHEARD_NS: u64 = 30 * SECOND;

/// A silence this long is more than the moments around a recorder's start or stop.
const OUTAGE_NS: u64 = 10 * SECOND;

/// A time in which one vantage heard nothing from an instance, with no gap between arrivals.
pub struct Silence<'a> {
    pub part: Part<'a>,
    pub stream: Stream,
    pub span_ns: Span,
    /// A vantage that did hear it then: another, or this one on another line.
    pub heard_at: Option<usize>,
}

fn overlap_ns(a: Span, b: Span) -> u64 {
    a.1.min(b.1).saturating_sub(a.0.max(b.0))
}

impl Survey {
    /// The part's arrivals in the window, and any long time that it listened before or after them.
    fn listened_ns(&self, Part { reading, .. }: Part<'_>) -> Option<Span> {
        let ends = reading.listened_ns.into_iter().flat_map(|(from_ns, to_ns)| [from_ns, to_ns]);
        let ends = ends.map(|ns| ns.max(self.window.from_ns).min(self.window.to_ns));
        let is_apart = |ns: &u64| {
            reading.span_ns.is_none_or(|(first_ns, last_ns)| {
                first_ns.saturating_sub(*ns).max(ns.saturating_sub(last_ns)) >= OUTAGE_NS
            })
        };
        hull(ends.filter(is_apart).map(|ns| (ns, ns)).chain(reading.span_ns))
    }

    /// The longest time in which no vantage heard an instance, and each that has it was listening.
    pub fn silence_everywhere(&self, silences: &[Silence<'_>]) -> Option<(Stream, Span)> {
        let is_long = |(from_ns, to_ns): &Span| to_ns.saturating_sub(*from_ns) >= OUTAGE_NS;
        let mut by_stream = BTreeMap::<_, Vec<_>>::new();
        let unheard = silences.iter().filter(|it| it.heard_at.is_none() && is_long(&it.span_ns));
        unheard.for_each(|it| by_stream.entry(it.stream).or_default().push(it));
        let common = |silence: &Silence<'_>| {
            let own = &by_stream[&silence.stream];
            let mut parts = self.parts().filter(|it| {
                let heard = it.reading.traffic.presence(&silence.stream);
                heard.is_some()
                    && self.listened_ns(*it).is_some_and(|it| overlap_ns(it, silence.span_ns) > 0)
            });
            let span = parts.try_fold(silence.span_ns, |span, part| {
                let there = own.iter().filter(|it| it.part.vantage == part.vantage);
                there.map(|it| (span.0.max(it.span_ns.0), span.1.min(it.span_ns.1))).find(is_long)
            })?;
            Some((silence.stream, span))
        };
        let all = by_stream.values().flatten().filter_map(|it| common(it));
        all.max_by_key(|(_, (from_ns, to_ns))| to_ns - from_ns)
    }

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
            let (Some(span), traffic) = (self.listened_ns(part), &reading.traffic) else {
                continue;
            };
            let mut add = |stream, span_ns: Span, heard_at| {
                let blind = reading.blind.iter().map(|it| overlap_ns(*it, span_ns));
                if blind.sum::<u64>() <= (span_ns.1 - span_ns.0) / 2 {
                    all.push(Silence { part, stream, span_ns, heard_at });
                }
            };
            let other = |stream: &Stream, during: &dyn Fn(Span) -> bool| {
                let elsewhere = heard.get(stream)?.iter().filter(|(other, _)| *other != vantage);
                let on_other_lines =
                    self.sites.lines.others_of(*stream).filter_map(|it| heard.get(&it));
                elsewhere
                    .chain(on_other_lines.flatten())
                    .find(|(_, span)| during(*span))
                    .map(|(other, _)| *other)
            };
            for it in &traffic.instances {
                for silent in it.silences(traffic.listened_until_ns(span.1)) {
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
}
