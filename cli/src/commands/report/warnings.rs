//! What limits a report's answer: unread input, clocks, and time that no input covers.

use std::collections::{BTreeMap, BTreeSet};

use dz_analysis::loss::GAP_OPEN_NS;
use dz_query::Problems;
use dz_query::report::{PATHS_DIFFER_NS, Part, Survey, hull};
use dz_storage::format_micros;

use crate::commands::inputs::describe;
use crate::text::{counted, duration, series};

/// What limits the answer, in sentences.
pub fn warnings(survey: &Survey, problems: &Problems) -> Vec<String> {
    let (mut warnings, unread) = (Vec::new(), problems.list().len());
    if unread > 0 {
        let count = counted(unread as u64, "input");
        warnings.push(format!("{count} could not be read whole; what is not read is not known."));
    }
    if let untracked @ 1.. = survey.total(|it| it.untracked) {
        let count = counted(untracked, "datagram");
        warnings.push(format!("{count} went unjudged: there are too many channel instances."));
    }
    warnings.extend(describe(survey.parts().map(|it| it.reading.flaws).sum()));
    warnings.extend(uncovered(survey).into_iter().chain(clocks(survey)));
    let unheard =
        survey.parts().filter(|it| it.recording.line().is_some() && it.reading.span_ns.is_none());
    warnings.extend(unheard.map(|it| {
        format!("{} heard nothing on the line {}.", survey.name(it.vantage), series(it.feeds()))
    }));
    warnings.extend(problems.remarks());
    warnings
}

/// Nothing is known beyond a vantage's ends.
pub fn uncovered(survey: &Survey) -> Option<String> {
    let mut spans = vec![None; survey.vantages.len()];
    for Part { vantage, recording, reading } in survey.parts() {
        let objects = recording.inputs.iter().filter(|it| it.stem().is_some());
        let known =
            objects.map(|it| it.span_ns).chain(reading.whole_span_ns).chain(reading.listened_ns);
        spans[vantage] = hull(known.chain(spans[vantage]));
    }
    let (first_ns, last_ns) = survey.span_ns()?;
    let (from_ns, to_ns) = (survey.window.from_ns, survey.window.to_ns);
    let from_ns = if from_ns > 0 { from_ns } else { first_ns.saturating_add(GAP_OPEN_NS) };
    let to_ns = if to_ns < u64::MAX { to_ns } else { last_ns.saturating_sub(GAP_OPEN_NS) };
    let ends = spans.iter().enumerate().filter_map(|(vantage, span)| {
        let ((start_ns, end_ns), name) = ((*span)?, survey.name(vantage));
        let before = (start_ns > from_ns).then(|| format!("before {}", format_micros(start_ns)));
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
fn clocks(survey: &Survey) -> Vec<String> {
    let mut medians = BTreeMap::<_, Vec<_>>::new();
    for Part { vantage, reading, .. } in survey.parts() {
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
                survey.name(ahead),
                duration(ns),
                survey.name(behind)
            )
        });
    let early: Vec<_> = medians.values().flatten().filter(|it| it.0 < 0).collect();
    let early = early.iter().min().map(|(ns, ..)| {
            let names: BTreeSet<_> = early.iter().map(|it| survey.name(it.1)).collect();
            format!(
                "The clocks disagree: datagrams reach {} up to {} before they are sent, so latency is offset.",
                series(names),
                duration(ns.unsigned_abs())
            )
        });
    apart.into_iter().chain(early).collect()
}
