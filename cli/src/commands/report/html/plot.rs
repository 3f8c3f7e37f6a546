//! Rate and latency over time, with a line for each recording.

use std::cmp::Reverse;
use std::fmt::Write;

use dz_analysis::incident::{Cell, Timeline};
use dz_query::report::Span;
use dz_query::report::share;
use maud::{Markup, html};

use super::axis::{grid_lines, labels, percent};
use crate::commands::report::account::Report;
use crate::text::{duration, number, plain, series};

/// As many as the style sheet has colours for.
const LINES_MAX: usize = 6;
const POINTS_MAX: u64 = 240;

/// Each point's place in time, from 0 to 1, and its value. The line breaks where there is none.
type Points = Vec<(f64, Option<f64>)>;

struct Line {
    name: String,
    span_ns: Span,
    timeline: Timeline,
}

impl Line {
    /// `value` takes a cell, and how many seconds of it were recorded.
    fn points(&self, span: Span, value: impl Fn(&Cell, f64) -> Option<f64>) -> Points {
        let (width_ns, (first_ns, last_ns)) = (self.timeline.width_ns(), self.span_ns);
        let point = |at: u64| {
            let from_ns = (at * width_ns).max(first_ns);
            let to_ns = (at * width_ns).saturating_add(width_ns).min(last_ns);
            let cell = self.timeline.cells.get(&at).copied().unwrap_or_default();
            // A sliver at either end would show as a spike.
            let is_enough = to_ns - from_ns >= width_ns / 2 || last_ns - first_ns < width_ns;
            let seconds = (to_ns - from_ns).max(width_ns / 2) as f64 / 1e9;
            (share(from_ns.midpoint(to_ns), span), value(&cell, seconds).filter(|_| is_enough))
        };
        (first_ns / width_ns..=last_ns / width_ns).map(point).collect()
    }
}

impl Report<'_> {
    pub(super) fn plots(&self) -> Markup {
        let span = self.span_ns;
        let mut parts: Vec<_> =
            self.survey.parts().filter_map(|it| Some((it, it.reading.span_ns?))).collect();
        parts.sort_by_key(|(it, _)| Reverse(it.reading.traffic.total.datagrams));
        let all = parts.len();
        parts.truncate(LINES_MAX);
        parts.sort_by_key(|(it, _)| it.vantage);
        let Some(widest_ns) =
            parts.iter().map(|(it, _)| it.reading.traffic.timeline.width_ns()).max()
        else {
            return html! {};
        };
        // A cell should hold several datagrams, or the rate is only noise.
        let datagrams = parts.iter().map(|(it, _)| it.reading.traffic.total.datagrams).max();
        let points = (datagrams.unwrap_or(0) / 20).clamp(16, POINTS_MAX);
        let least_ns = widest_ns.max((span.1 - span.0) / points);
        let lines: Vec<_> = (parts.iter())
            .map(|(part, span_ns)| {
                let mut timeline = part.reading.traffic.timeline.clone();
                while timeline.width_ns() < least_ns {
                    timeline.coarsen();
                }
                let name = format!("{}, {}", self.survey.name(part.vantage), series(part.feeds()));
                Line { name, span_ns: *span_ns, timeline }
            })
            .collect();
        let each = |value: &dyn Fn(&Cell, f64) -> Option<f64>| -> Vec<_> {
            lines.iter().map(|it| it.points(span, value)).collect()
        };
        let rates = each(&|cell, seconds| Some(cell.datagrams as f64 / seconds));
        let means = each(&|cell, _| cell.latency_mean_ns().map(|it| it as f64));
        let worst = each(&|cell, _| cell.latency_mean_ns().map(|_| cell.latency_max_ns as f64));
        let width = duration(lines[0].timeline.width_ns());
        let rate = |it: f64| if it.fract() == 0.0 { number(it as u64) } else { format!("{it:.2}") };
        html! { section {
            h2 { "Rate and latency" @if all > lines.len() { ", of the busiest " (lines.len()) " of " (all) " recordings" } }
            p.legend { @for (nth, it) in lines.iter().enumerate() {
                span class={ "line" (nth) } { (plain(&it.name)) }
            } }
            div.lanes {
                span.name { "Datagrams a second, over each " (width) }
                (plot(span, &[("", &rates)], rate))
                @if means.iter().flatten().any(|(_, it)| it.is_some()) {
                    span.name { "Send to receive: the mean, and faintly the worst" }
                    (plot(span, &[("faint", &worst), ("", &means)], |it| duration(it as i64)))
                }
                span {} (labels(span))
            }
        } }
    }
}

/// Each layer has a class, and the points of each line.
fn plot(span: Span, layers: &[(&str, &[Points])], label: impl Fn(f64) -> String) -> Markup {
    let values = layers.iter().flat_map(|(_, lines)| lines.iter().flatten()).filter_map(|it| it.1);
    let (least, greatest) = values.fold((0.0_f64, 0.0_f64), |(a, b), it| (a.min(it), b.max(it)));
    let rough = Some((greatest - least) / 3.0).filter(|it| *it > 0.0).unwrap_or(1.0);
    let unit = 10_f64.powf(rough.log10().floor());
    let step = unit * [1.0, 2.0, 5.0].into_iter().find(|it| it * unit >= rough).unwrap_or(10.0);
    let (lowest, highest) = ((least / step).floor(), (greatest / step).floor());
    // The top label needs room above its line.
    let top = (greatest / step + 0.15).max(highest + 0.55);
    let y = |value: f64| (top - value / step) / (top - lowest);
    let path = |points: &Points| {
        let (mut path, mut is_down) = (String::new(), false);
        for (x, value) in points {
            if let Some(value) = value {
                let (x, y) = (1000.0 * x, 1000.0 * y(*value));
                // With round caps, a line of no length shows a point that stands alone.
                let _ = match is_down {
                    true => write!(path, "L{x:.1} {y:.0}"),
                    false => write!(path, "M{x:.1} {y:.0}h0"),
                };
            }
            is_down = value.is_some();
        }
        path
    };
    html! { svg.plot role="img" aria-label={ "Up to " (label(greatest.round())) } {
        (grid_lines(span))
        @for nth in lowest as i64..=highest as i64 {
            @let at = percent(y(nth as f64 * step));
            line.rule x1="0" x2="100%" y1=(at) y2=(at) {}
        }
        svg viewBox="0 0 1000 1000" preserveAspectRatio="none" {
            @for (class, lines) in layers { @for (nth, points) in lines.iter().enumerate() {
                path class={ "line" (nth) " " (class) } d=(path(points)) {}
            } }
        }
        @for nth in lowest as i64..=highest as i64 {
            text x="4" dy="-4" y=(percent(y(nth as f64 * step))) { (label(nth as f64 * step)) }
        }
    } }
}
