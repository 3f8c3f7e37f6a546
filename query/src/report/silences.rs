//! Times in which a vantage heard nothing from an instance.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::incident::Stream;
use dz_wire::SECOND;

use super::{Part, Span, Survey};

/// No two paths on Earth differ by this much.
pub const PATHS_DIFFER_NS: u64 = SECOND / 4;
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
