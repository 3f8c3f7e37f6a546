//! The time axis that the timeline and the plots share.

use dz_query::report::Span;
use dz_query::report::share;
use dz_storage::format_micros;
use dz_wire::SECOND;
use maud::{Markup, html};

const TICKS_MAX: u64 = 6;

/// An SVG length. With these rather than a view box, text keeps its size at any width.
pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// Round times within `span`, each with its place and its label.
fn ticks(span @ (from_ns, to_ns): Span) -> impl Iterator<Item = (f64, String)> {
    let fractions = (3..9).flat_map(|power| [1, 2, 5].map(|it| it * 10_u64.pow(power)));
    let seconds =
        [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];
    let days = (0..16).map(|power| 86_400 << power);
    let mut steps = fractions.chain(seconds.into_iter().chain(days).map(|it| it * SECOND));
    let step_ns = steps.find(|it| (to_ns - from_ns) / it < TICKS_MAX).unwrap_or(u64::MAX);
    // Of 2027-01-15T14:02:00.123456Z.
    let shown = match step_ns {
        ..1_000_000 => 17..26,
        1_000_000..SECOND => 11..23,
        _ if step_ns < 60 * SECOND => 11..19,
        _ if step_ns < 86_400 * SECOND => 11..16,
        _ => 0..10,
    };
    (from_ns.div_ceil(step_ns)..=to_ns / step_ns).map(move |nth| {
        (share(nth * step_ns, span), format_micros(nth * step_ns)[shown.clone()].to_owned())
    })
}

/// Goes inside an `svg`.
pub fn grid_lines(span: Span) -> Markup {
    html! { @for (x, _) in ticks(span) {
        line.rule x1=(percent(x)) x2=(percent(x)) y1="0" y2="100%" {}
    } }
}

pub fn labels(span: Span) -> Markup {
    let anchor = |x| {
        if x < 0.08 {
            "start"
        } else if x > 0.92 {
            "end"
        } else {
            "middle"
        }
    };
    html! { svg.axis aria-hidden="true" { @for (x, label) in ticks(span) {
        text x=(percent(x)) y="15" text-anchor=(anchor(x)) { (label) }
    } } }
}
