//! The rules on a strike, which travels directly after its instrument's definition.

use dz_wire::PortRole::Refdata;
use dz_wire::message::{Definition, Message, Messages, StrikeInterval};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::context::RuleContext;
use super::options::INSTRUMENTS_MAX;
use super::rules::Rule;
use super::tally::{At, Tallies, breach};
use crate::market::sorted;

const LOWER: u8 = 1;
const LOWER_INCLUSIVE: u8 = 2;
const UPPER: u8 = 4;
const UPPER_INCLUSIVE: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
enum Strike {
    #[strum(serialize = "no strike")]
    Absent,
    #[strum(serialize = "a pending strike")]
    Pending,
    #[strum(serialize = "a fixed strike")]
    Fixed,
}

/// An instrument's latest definition.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Latest {
    strike: Strike,
    #[serde(with = "serde_bytes")]
    symbol: Vec<u8>,
    manifest_seq: u16,
    seq: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Strikes {
    #[serde(serialize_with = "sorted")]
    latest: HashMap<u32, Latest>,
}

impl Strikes {
    /// Takes a whole datagram of the refdata port.
    pub fn datagram(&mut self, messages: Messages<'_>, at: &At, context: &mut RuleContext<'_>) {
        let mut open = None::<Definition<'_>>;
        for message in messages {
            let strike = match message {
                Message::StrikeInterval(it) => judge_alone(it, open, at, context.tallies),
                // It may have been the strike.
                Message::Malformed => None,
                _ => Some(Strike::Absent),
            };
            open.take().zip(strike).inspect(|(it, strike)| self.compare(*it, *strike, at, context));
            if let Message::InstrumentDefinition(it) = message {
                open = Some(it);
            }
        }
        open.inspect(|it| self.compare(*it, Strike::Absent, at, context));
    }

    fn compare(
        &mut self,
        it: Definition<'_>,
        strike: Strike,
        at: &At,
        context: &mut RuleContext<'_>,
    ) {
        let (id, manifest_seq) = (it.instrument_id(), it.manifest_seq());
        if self.latest.len() >= INSTRUMENTS_MAX && !self.latest.contains_key(&id) {
            return;
        }
        let new = Latest { strike, symbol: it.symbol().into(), manifest_seq, seq: at.seq };
        // One that sat out a manifest was delisted, so this is another listing.
        let is_same = |old: &Latest| {
            old.symbol == it.symbol() && manifest_seq.wrapping_sub(old.manifest_seq) <= 1
        };
        let Some(old) = self.latest.insert(id, new).filter(is_same) else { return };
        let (lost, tallies) = (context.run(Refdata).doubt_since(old.seq), &mut *context.tallies);
        let what = || breach(id, format_args!("{}, as before", old.strike), strike);
        let is_stable = (old.strike == Strike::Absent) == (strike == Strike::Absent);
        if tallies.check_unless(Rule::StrikePresence, at, is_stable, lost, what)
            && old.strike == Strike::Fixed
        {
            tallies.check_unless(Rule::StrikeStaysFixed, at, strike == Strike::Fixed, lost, what);
        }
    }
}

/// `before` is the message before it, if that is a definition. `None` if it breaks a rule.
fn judge_alone(
    it: StrikeInterval<'_>,
    before: Option<Definition<'_>>,
    at: &At,
    tallies: &mut Tallies,
) -> Option<Strike> {
    let (id, flags) = (it.instrument_id(), it.bound_flags());
    let own = before.filter(|definition| definition.instrument_id() == id);
    tallies.check(Rule::StrikeFollows, at, own.is_some(), || {
        let other = before.map(|it| format!("that of instrument {}", it.instrument_id()));
        breach(id, "its definition just before", other.unwrap_or("none".into()))
    });
    let source_id = own?.source_id();

    let (lower, upper, has) = (it.lower_bound(), it.upper_bound(), |bit| flags & bit != 0);
    let is_pending = !has(LOWER | UPPER);
    let faults = [
        (flags > 0x0F || it.reserved() != 0, "no reserved bit or byte"),
        (!has(LOWER) && (has(LOWER_INCLUSIVE) || lower != 0), "nothing of an absent lower bound"),
        (!has(UPPER) && (has(UPPER_INCLUSIVE) || upper != 0), "nothing of an absent upper bound"),
        (is_pending && it.fixing_time() != 0, "no Fixing Time while it is pending"),
        (it.source_id() != source_id, "its definition's source id"),
    ];
    let fault = faults.iter().find(|it| it.0).map(|it| it.1);
    let found =
        || format!("flags {flags:#04x}, bounds {lower} and {upper}, source id {}", it.source_id());
    let what = || breach(id, fault.unwrap_or_default(), found());
    tallies.check(Rule::StrikeFields, at, fault.is_none(), what).then_some(())?;

    if has(LOWER) && has(UPPER) {
        let holds =
            lower < upper || (lower == upper && has(LOWER_INCLUSIVE) && has(UPPER_INCLUSIVE));
        let what = || breach(id, "a value within the bounds", found());
        tallies.check(Rule::StrikeNotEmpty, at, holds, what).then_some(())?;
    }
    Some(if is_pending { Strike::Pending } else { Strike::Fixed })
}
