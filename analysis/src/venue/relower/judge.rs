//! Decides which differences between the two sides are the publisher's.
//!
//! It works in rounds, on what has yet to be judged. A message that lacks a partner stays for a later
//! round until both sides are well past it.

use std::collections::BTreeMap;

use super::body::{Item, Stream};
use super::bracket::{Bracket, VENUE, WIRE};
use super::doubts::Doubts;
use super::pairing::{Pairing, Sides};
use super::publisher::{Instrument, Publisher, Track};
use super::{Archived, Caveat, Difference, Finding, Outcome, Report, Source};
use crate::market::ChannelKey;

/// How many messages of the wire's are looked at for one whose key was altered.
const SEARCH_MAX: usize = 64;

pub(super) struct Round<'a> {
    pub archived: &'a Archived,
    /// Where the venue's recording may lack something.
    pub venue: &'a Doubts,
    /// Both sides are well past what they had by this time of the venue's.
    pub passed_ns: u64,
    /// If so, a message that lacks a partner is judged only once a later one has its own.
    pub is_patient: bool,
}

/// One stream of one instrument, as one channel carried it.
struct Case<'a> {
    instrument: &'a Instrument,
    channel: ChannelKey,
    sides: Sides<'a>,
    pairing: &'a Pairing,
    /// Another channel carries it too, perhaps at other times.
    is_shared: bool,
}

/// For each message of each side, whether it stays for a later round.
type Staying = [Vec<bool>; 2];

/// Returns how many messages stay.
pub(super) fn judge(publisher: &mut Publisher, round: &Round<'_>, report: &mut Report) -> usize {
    let pair = |Track { stream, sides, .. }: &mut Track| {
        // A venue's quotes and trades may reach two subscribers in different orders.
        if *stream != Stream::Depth {
            sides.iter_mut().for_each(|items| items.sort_by_key(|it| it.body.timestamp));
        }
        Pairing::of(*stream, [&sides[VENUE], &sides[WIRE]])
    };
    let Publisher { instruments, bearings, .. } = publisher;
    let pairings = Vec::from_iter(instruments.iter_mut().flat_map(|it| &mut it.tracks).map(pair));
    let tracks = instruments.iter().flat_map(|it| &it.tracks).zip(&pairings);
    bearings.add(tracks.flat_map(|(Track { sides: [ours, theirs], .. }, pairing)| {
        pairing.pairs.iter().map(|&(a, b)| [&ours[a as usize], &theirs[b as usize]])
    }));

    let evidence = Evidence { publisher, round };
    let tracks =
        publisher.instruments.iter().flat_map(|it| it.tracks.iter().map(move |own| (it, own)));
    let judge = |((instrument, track), pairing): ((&Instrument, &Track), &Pairing)| {
        let Track { stream, channel, ref sides, lowest } = *track;
        if pairing.repeats_a_key {
            report.caveat(Caveat::AmbiguousJoinKey, instrument.name());
        }
        if stream == Stream::Depth && lowest > Some(1) {
            report.caveat(Caveat::WindowMayNotStartAtEraBoundary, instrument.name());
        }
        let is_shared = instrument.tracks.iter().filter(|it| it.stream == stream).count() > 1;
        let sides = [&*sides[VENUE], &sides[WIRE]];
        evidence.judge(&Case { instrument, channel, sides, pairing, is_shared }, report)
    };
    let staying = Vec::from_iter(tracks.zip(&pairings).map(judge));
    let tracks = publisher.instruments.iter_mut().flat_map(|it| &mut it.tracks);
    tracks
        .zip(&pairings)
        .zip(staying)
        .map(|((it, pairing), staying)| trim(it, pairing, staying))
        .sum()
}

/// Leaves what stays, the identical pairs next to that, and the last such pair.
fn trim(Track { sides, .. }: &mut Track, pairing: &Pairing, staying: Staying) -> usize {
    let pairs = pairing.pairs.iter().map(|&(a, b)| [a as usize, b as usize]);
    let is_anchor = |&[a, b]: &[usize; 2]| {
        !staying[VENUE][a] && sides[VENUE][a].is_borne_out_by(&sides[WIRE][b])
    };
    let anchors = Vec::from_iter(pairs.filter(is_anchor));
    let mut kept = staying.clone();
    for side in [VENUE, WIRE] {
        let mut anchors = anchors.clone();
        anchors.sort_unstable_by_key(|it| it[side]);
        let stays = (0..sides[side].len()).filter(|at| staying[side][*at]).chain([usize::MAX]);
        for at in stays {
            let after = anchors.partition_point(|it| it[side] < at);
            for pair in anchors[after.saturating_sub(1)..].iter().take(2) {
                for own in [VENUE, WIRE] {
                    (kept[own][pair[own]], sides[own][pair[own]].is_counted) = (true, true);
                }
            }
        }
    }
    for (items, kept) in sides.iter_mut().zip(kept) {
        let mut kept = kept.into_iter();
        items.retain(|_| kept.next() == Some(true));
        items.shrink_to(2 * items.len());
    }
    sides[VENUE].len() + sides[WIRE].len()
}

struct Evidence<'a> {
    publisher: &'a Publisher,
    round: &'a Round<'a>,
}

impl Evidence<'_> {
    fn is_due(&self, item: &Item, bracket: &Bracket) -> bool {
        item.reached_ns <= self.round.passed_ns
            && !(self.round.is_patient && bracket.neighbours[1].is_none())
    }

    fn judge(&self, case: &Case<'_>, report: &mut Report) -> Staying {
        let Case { sides: [ours, theirs], pairing, .. } = case;
        let mut staying = case.sides.map(|it| vec![false; it.len()]);
        let [mut expected, mut sent] = [VENUE, WIRE].map(|side| {
            BTreeMap::from_iter(self.publisher.bearings.brackets(case.sides, &pairing.pairs, side))
        });
        let mut identical = Vec::new();
        for (a, b) in pairing.pairs.iter().map(|&(a, b)| (a as usize, b as usize)) {
            let Some((first, second)) = expected.remove(&a).zip(sent.remove(&b)) else {
                identical.push([a, b]);
                continue;
            };
            if !(self.is_due(&ours[a], &first) && self.is_due(&theirs[b], &second)) {
                (staying[VENUE][a], staying[WIRE][b]) = (true, true);
                continue;
            }
            report.count([true; 2]);
            let excuses = |edges| {
                [(VENUE, a, first), (WIRE, b, second)].map(|it| self.excuse(case, it, edges))
            };
            // Each may be a stranger that the other side missed. An edge leaves only one side some.
            match excuses(true) {
                [Some(ours), Some(theirs)] if excuses(false) != [None; 2] => {
                    [ours, theirs].into_iter().for_each(|why| report.excuse(why))
                }
                _ => report.find(self.finding(case, Some(&ours[a]), Some(&theirs[b]))),
            }
        }

        let mut by_point = BTreeMap::from_iter(sent.keys().map(|at| (theirs[*at].point, *at)));
        for side in [VENUE, WIRE] {
            for (at, bracket) in
                std::mem::take(if side == VENUE { &mut expected } else { &mut sent })
            {
                let item = &case.sides[side][at];
                if item.is_counted {
                    continue;
                } else if !self.is_due(item, &bracket) {
                    staying[side][at] = true;
                    continue;
                }
                let mut pair = [VENUE, WIRE].map(|it| (it == side).then_some(item));
                let excuse = self.excuse(case, (side, at, bracket), true);
                // What is on the wire in its place may be the same with another key.
                if side == VENUE && excuse.is_none() && item.body.stream() != Stream::Depth {
                    let is_like = |it: &Item| {
                        it.body.timestamp == item.body.timestamp || item.distance(it) == 0
                    };
                    let near = by_point.range(bracket.span.0..=bracket.span.1).take(SEARCH_MAX);
                    if let Some(other) = near.map(|it| *it.1).find(|at| is_like(&theirs[*at])) {
                        by_point.remove(&theirs[other].point);
                        sent.remove(&other);
                        pair[WIRE] = Some(&theirs[other]);
                    }
                }
                report.count(pair.map(|it| it.is_some()));
                match excuse {
                    Some(why) => report.excuse(why),
                    None => report.find(self.finding(case, pair[VENUE], pair[WIRE])),
                }
            }
        }
        self.count_identical(case, &identical, &mut staying, report);
        staying
    }

    /// Messages with one timestamp may be alike, and pair otherwise once the rest of them have come.
    /// So a pair waits while its timestamp is that of a message that stays, or of the latest.
    fn count_identical(
        &self,
        case: &Case<'_>,
        pairs: &[[usize; 2]],
        staying: &mut Staying,
        report: &mut Report,
    ) {
        let [ours, theirs] = case.sides;
        let unsettled = [VENUE, WIRE].map(|side| {
            let (items, stays) = (case.sides[side], |at: &usize| staying[side][*at]);
            let latest = items
                .len()
                .checked_sub(1)
                .filter(|at| items[*at].reached_ns > self.round.passed_ns);
            let mut near = vec![false; items.len()];
            for at in (0..items.len()).filter(stays).chain(latest) {
                let is_alike =
                    |other: &usize| items[*other].body.timestamp == items[at].body.timestamp;
                let later = (at..items.len()).take(SEARCH_MAX).take_while(is_alike);
                let earlier = (0..at).rev().take(SEARCH_MAX).take_while(is_alike);
                later.chain(earlier).for_each(|other| near[other] = true);
            }
            near
        });
        let mut next = None;
        for &[a, b] in pairs {
            let follows = next.replace([a + 1, b + 1]) == Some([a, b]);
            let is_new = [!ours[a].is_counted, !theirs[b].is_counted];
            if is_new == [true; 2] && (unsettled[VENUE][a] || unsettled[WIRE][b]) {
                (staying[VENUE][a], staying[WIRE][b]) = (true, true);
            } else if is_new != [false; 2] {
                report.count(is_new);
                match follows.then(|| self.unflagged(case, a, b)).flatten() {
                    Some(finding) => report.find(finding),
                    None => report.summary.identical += 1,
                }
            }
        }
    }

    /// A publisher may flag only the sides that changed, but must flag those. The messages before
    /// these two are identical too.
    fn unflagged(&self, case: &Case<'_>, a: usize, b: usize) -> Option<Finding> {
        let [ours, theirs] = case.sides;
        let (before, own) = (&theirs[b - 1], &theirs[b]);
        let is_quote = own.body.stream() == Stream::Quotes;
        let bits = is_quote.then(|| own.unflagged_since(before)).filter(|bits| *bits != 0)?;
        // Any other quote between them would be another neighbour, unless it was missed or resorted.
        let lane = self.round.archived.lane(self.publisher.feed, case.channel)?;
        let is_between = |it: &Item| before.point < it.point && it.point < own.point;
        let mut near = theirs[b.saturating_sub(SEARCH_MAX)..].iter().take(2 * SEARCH_MAX);
        if before.point > own.point
            || before.is_counted
            || near.any(is_between)
            || lane.doubts.touch((before.point, own.point), true)
        {
            return None;
        }
        let (re_lowered, on_wire) = ((own.number | u64::from(bits)).into(), own.number.into());
        let fields = vec![Difference { field: "update_flags", re_lowered, on_wire }];
        Some(Finding { fields, ..self.finding(case, Some(&ours[a]), Some(own)) })
    }

    /// Why the other side's lack of this message proves nothing, if it does not.
    fn excuse(
        &self,
        case: &Case<'_>,
        (side, at, bracket): (usize, usize, Bracket),
        edges: bool,
    ) -> Option<&'static str> {
        let (instrument, item, span) = (case.instrument, &case.sides[side][at], bracket.span);
        if instrument.is_unsound {
            return Some("definition_changed");
        } else if side == VENUE && instrument.listed_at > Some(item.point) {
            return Some("not_yet_listed");
        } else if side == VENUE {
            let lane = self.round.archived.lane(self.publisher.feed, case.channel);
            let is_unseen = lane.is_none_or(|it| it.doubts.touch(span, edges))
                || edges && case.is_shared && bracket.neighbours.contains(&None);
            // Numbers that run on prove that nothing of this instrument's was lost between them.
            let runs_on = matches!(bracket.neighbours, [Some(a), Some(b)]
                if item.body.stream() == Stream::Depth
                    && case.sides[WIRE][a].number + (b - a) as u64 == case.sides[WIRE][b].number);
            let was_reset =
                instrument.resets.get(&case.channel).is_some_and(|it| it.touch(span, edges));
            return (is_unseen && !runs_on)
                .then_some("not_in_archive")
                .or(was_reset.then_some("instrument_reset"));
        }
        match (&instrument.symbol, instrument.is_recorded) {
            (None, _) if !self.publisher.knows_every_instrument => Some("undefined_instrument"),
            (Some(_), false) => Some("symbol_not_recorded"),
            _ => (self.round.venue.touch(span, edges)
                || instrument.venue_doubts.touch(span, edges))
            .then_some("not_in_recording"),
        }
    }

    fn finding(&self, case: &Case<'_>, ours: Option<&Item>, theirs: Option<&Item>) -> Finding {
        let item = theirs.or(ours).expect("one side has it");
        let source = |it: &Item| {
            let (payload_index, event_index) = it.point.indexes();
            Source { payload_index, event_index, recv_ts: it.point.ns }
        };
        Finding {
            outcome: match (ours, theirs) {
                (Some(_), Some(_)) => Outcome::FieldsDiffer,
                (Some(_), None) => Outcome::ReLoweredNotOnWire,
                (None, _) => Outcome::OnWireNotReLowered,
            },
            key: item.key(case.instrument.id),
            symbol: case.instrument.symbol.clone(),
            message_type: item.body.kind.into(),
            source_addr: self.publisher.source_addr,
            upstream: ours.map(source),
            wire: theirs.map(|it| it.datagram.as_ref().expect("it was sent").of_message(it.point)),
            fields: ours.zip(theirs).map(|(a, b)| a.differences(b)).unwrap_or_default(),
        }
    }
}
