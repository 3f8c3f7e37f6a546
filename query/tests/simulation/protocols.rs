//! Holds the report on other venues' feeds against what their publishers did.

use std::collections::{BTreeMap, BTreeSet};

use dz_schemas::Verdict;

use super::files::Files;
use super::venue::{Fate, Route, Venue};

/// What became of each number, up to the last that the route's arrivals show was due.
fn fates(route: &Route) -> BTreeMap<u64, Fate> {
    let end = route.packets.iter().rfind(|it| it.fate == Fate::Kept).unwrap().numbers.end;
    let each =
        route.packets.iter().flat_map(|it| it.numbers.clone().map(|number| (number, it.fate)));
    each.filter(|(number, _)| *number < end).collect()
}

#[test]
fn gaps_are_exact_and_no_verdict_is_wrong_with_lines_messages_wraps_and_no_send_time() {
    let (mut verdicts, mut at_edges) = (BTreeSet::new(), 0);
    for seed in super::seeds(0, 300) {
        let venue = Venue::new(seed, dz_wire::synth::GROUP);
        let files = Files::empty();
        venue.write(&files.inputs.paths[0], &mut fastrand::Rng::with_seed(seed)).unwrap();
        let survey = files.survey();
        let (wire, mask) = (venue.wire, venue.wire.protocol().number_mask());
        let first = venue.routes[0].packets[0].numbers.start;
        let all = Vec::from_iter(venue.routes.iter().map(fates));
        let is_held_by = |number, by: &dyn Fn(&Route) -> bool| {
            venue
                .routes
                .iter()
                .zip(&all)
                .any(|(route, own)| by(route) && own.get(&number) == Some(&Fate::Kept))
        };

        let mut found = vec![BTreeMap::new(); all.len()];
        let take = |gap: dz_query::report::Ruled| {
            let is_its = |it: &Route| {
                it.site == gap.vantage && venue.destination(it.line).port() == gap.row.dst_port
            };
            let at = venue.routes.iter().position(is_its).unwrap();
            for on_wire in gap.row.missing_from..=gap.row.missing_to {
                let number = first + (on_wire.wrapping_sub(first) & mask);
                if gap.at_edge {
                    assert!(
                        !all[at].contains_key(&number) && is_held_by(number, &|_| true),
                        "scenario {seed}: {gap:?}"
                    );
                    at_edges += 1;
                } else {
                    assert_eq!(found[at].insert(number, gap.row.reason), None, "scenario {seed}");
                }
            }
            Ok(())
        };
        survey.each_gap(take).unwrap();

        let mut on_no_line = BTreeSet::new();
        for ((route, own), found) in venue.routes.iter().zip(&all).zip(&found) {
            let lacks = own.iter().filter(|it| *it.1 != Fate::Kept);
            assert!(
                lacks.clone().map(|it| it.0).eq(found.keys()),
                "scenario {seed}, {wire:?}: {found:?}"
            );
            for ((&number, fate), reason) in lacks.zip(found.values()) {
                let is_held = is_held_by(number, &|_| true);
                let others = if is_held { Verdict::Path } else { Verdict::Publisher };
                let allowed: &[_] = match fate {
                    Fate::Blind => &[Verdict::Recorder],
                    Fate::Dropped => &[Verdict::Recorder, Verdict::Unverifiable],
                    _ if venue.has_own_loss => &[others, Verdict::Recorder, Verdict::Unverifiable],
                    _ => &[others],
                };
                let place = (route.site, route.line, number & mask);
                assert!(
                    allowed.contains(&reason.verdict()),
                    "scenario {seed}, {wire:?}, {place:?}: {fate:?} is {reason:?}"
                );
                verdicts.insert((wire as u8, reason.verdict()));
                if !is_held_by(number, &|it| it.site == route.site) {
                    on_no_line.insert((route.site, number));
                }
            }
        }
        let left = survey.missing_after_arbitration(&survey.line_sets().unwrap());
        assert_eq!(left, on_no_line.len() as u64, "scenario {seed}, {wire:?}");
    }
    assert!(verdicts.len() == 4 * 5 && at_edges > 0, "{verdicts:?}");
}
