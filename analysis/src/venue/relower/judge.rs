//! Decides which differences between the two sides are the publisher's.

use super::body::{Item, Stream};
use super::bracket::{Bearings, Bracket, VENUE, WIRE};
use super::doubts::Doubts;
use super::pairing::{Pairing, Sides};
use super::publisher::{Instrument, Publisher};
use super::{Archived, Caveat, Finding, Outcome, Report, Source};
use crate::market::ChannelKey;

/// One stream of one instrument, as one channel carried it.
struct Case<'a> {
    instrument: &'a Instrument,
    channel: ChannelKey,
    sides: Sides<'a>,
    pairing: Pairing,
    /// Another channel carries it too, perhaps at other times.
    is_shared: bool,
}

pub(super) fn judge(
    publisher: &mut Publisher,
    archived: &Archived,
    venue: &Doubts,
    report: &mut Report,
) {
    // A venue's quotes and trades may reach two subscribers in different orders.
    for it in &mut publisher.instruments {
        let sent = it.sent.iter_mut().map(|((stream, _), items)| (*stream, items));
        let all = Stream::ALL.into_iter().zip(&mut it.expected).chain(sent);
        all.filter(|(stream, _)| *stream != Stream::Depth)
            .for_each(|(_, items)| items.sort_by_key(|it| it.body.timestamp));
    }
    let cases: Vec<_> = publisher.instruments.iter().flat_map(Case::all_of).collect();
    let pairs = cases.iter().flat_map(|Case { sides: [ours, theirs], pairing, .. }| {
        pairing.pairs.iter().map(|&(a, b)| [&ours[a as usize], &theirs[b as usize]])
    });
    let evidence = Evidence { publisher, archived, venue, bearings: Bearings::of(pairs) };
    cases.iter().for_each(|case| evidence.judge(case, report));
}

impl<'a> Case<'a> {
    fn all_of(instrument: &'a Instrument) -> Vec<Self> {
        let mut cases = Vec::new();
        for (stream, expected) in Stream::ALL.into_iter().zip(&instrument.expected) {
            let sent = instrument.sent.iter().filter(|((of, _), _)| *of == stream);
            let mut carriers: Vec<_> =
                sent.map(|((_, channel), items)| (*channel, &items[..])).collect();
            if carriers.is_empty() && !expected.is_empty() {
                let likeliest = instrument.sent.keys().next().map_or(instrument.home, |it| it.1);
                carriers.push((likeliest, &[]));
            }
            let is_shared = carriers.len() > 1;
            cases.extend(carriers.into_iter().map(|(channel, sent)| {
                let sides = [&expected[..], sent];
                Self { instrument, channel, sides, pairing: Pairing::of(stream, sides), is_shared }
            }));
        }
        cases
    }
}

struct Evidence<'a> {
    publisher: &'a Publisher,
    archived: &'a Archived,
    venue: &'a Doubts,
    bearings: Bearings,
}

impl Evidence<'_> {
    fn judge(&self, case: &Case<'_>, report: &mut Report) {
        let (Case { instrument, sides: [ours, theirs], pairing, .. }, summary) =
            (case, &mut report.summary);
        summary.re_lowered += ours.len() as u64;
        summary.on_wire += theirs.len() as u64;
        summary.keys += pairing.keys;
        if pairing.repeats_a_key {
            report.caveat(Caveat::AmbiguousJoinKey, instrument.name());
        }
        let numbers =
            theirs.iter().filter(|it| it.body.stream() == Stream::Depth).map(|it| it.number);
        if numbers.min() > Some(1) {
            report.caveat(Caveat::WindowMayNotStartAtEraBoundary, instrument.name());
        }
        let [mut expected, mut sent] =
            [VENUE, WIRE].map(|side| self.bearings.brackets(case.sides, &pairing.pairs, side));
        for (a, b) in pairing.pairs.iter().map(|&(a, b)| (a as usize, b as usize)) {
            let Some((first, second)) = expected.remove(&a).zip(sent.remove(&b)) else {
                report.summary.identical += 1;
                continue;
            };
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
        for (side, alone) in [(VENUE, expected), (WIRE, sent)] {
            for (at, bracket) in alone {
                let [ours, theirs] =
                    [VENUE, WIRE].map(|it| (it == side).then(|| &case.sides[side][at]));
                match self.excuse(case, (side, at, bracket), true) {
                    Some(why) => report.excuse(why),
                    None => report.find(self.finding(case, ours, theirs)),
                }
            }
        }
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
            let lane = self.archived.lane(self.publisher.feed, case.channel);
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
            _ => (self.venue.touch(span, edges) || instrument.venue_doubts.touch(span, edges))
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
            wire: theirs.map(|it| self.archived.position(self.publisher.feed, it.point)),
            fields: ours.zip(theirs).map(|(a, b)| a.body.differences(&b.body)).unwrap_or_default(),
        }
    }
}
