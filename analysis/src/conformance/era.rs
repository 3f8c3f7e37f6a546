//! What a channel has said since its last reset. Walks each datagram, judges its framing, and
//! passes its messages to the rules that need them.

use dz_wire::message::{Message, Messages};
use dz_wire::{DATAGRAM_CAP, Feed, HEADER_LEN, Header, PortRole};
use serde::{Deserialize, Serialize};

use super::context::RuleContext;
use super::depth::Depth;
use super::fields;
use super::options::Options;
use super::port::Run;
use super::refdata::Refdata;
use super::rules::Rule;
use super::strikes::Strikes;
use super::tally::{At, Doubt, Tallies, breach};

const CURRENT_SCHEMA: u8 = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Era {
    /// By role.
    pub runs: [Run; 3],
    /// The send time of the first mktdata datagram.
    pub first_ns: u64,
    pub has_ended_session: bool,
    /// The numbers began again with no new Reset Count, so what else did is unknown.
    pub is_restart: bool,
    refdata: Refdata,
    strikes: Strikes,
    depth: Depth,
}

impl Era {
    /// Unless it is `IN_ORDER`, only the rules that need no other datagram run.
    #[inline(never)]
    pub fn judge<const IN_ORDER: bool>(
        &mut self,
        at: &At,
        (payload, wire_len): (&[u8], u32),
        feed: Feed,
        options: &Options,
        tallies: &mut Tallies,
    ) {
        let Some(header) = Header::new(payload) else { return };
        let (schema, declared) = (header.schema_version(), header.declared_len());
        let decoder = Messages::new(payload).ok().filter(|_| (feed, schema) != (Feed::Midpoint, 2));
        tallies.check(Rule::Schema, at, decoder.is_some(), || {
            breach(None, if feed == Feed::Midpoint { "1 or 3" } else { "1, 2 or 3" }, schema)
        });

        if schema < CURRENT_SCHEMA && decoder.is_some() {
            tallies.pass(Rule::SchemaSuperseded, at);
        }

        let mut rest = &payload[HEADER_LEN..declared.clamp(HEADER_LEN, payload.len())];
        let (mut count, mut is_read) = (0_usize, decoder.is_some());
        while let Some((bytes, after)) = rest
            .get(1)
            .filter(|len| **len >= 4)
            .and_then(|len| rest.split_at_checked((*len).into()))
        {
            (rest, count) = (after, count + 1);
            let Some(decoder) = &decoder else {
                tallies.na(Rule::MessageLength, at);
                continue;
            };
            let rest = (header, payload, at, options);
            // The arms are the same. In each, the compiler drops what its type does not need.
            is_read &= match (decoder.feed, bytes[0]) {
                (Feed::TopOfBook, 0x03) => self.message::<IN_ORDER>(bytes, decoder, rest, tallies),
                (Feed::MarketByPrice, 0x40) => {
                    self.message::<IN_ORDER>(bytes, decoder, rest, tallies)
                }
                (Feed::MarketByOrder, 0x10) => {
                    self.message::<IN_ORDER>(bytes, decoder, rest, tallies)
                }
                (Feed::MarketByOrder, 0x11) => {
                    self.message::<IN_ORDER>(bytes, decoder, rest, tallies)
                }
                _ => self.message::<IN_ORDER>(bytes, decoder, rest, tallies),
            };
        }

        let is_whole = rest.is_empty() && declared == payload.len();
        if is_whole
            && declared <= DATAGRAM_CAP
            && count == usize::from(header.message_count())
            && count > 0
            && declared == wire_len as usize
        {
            tallies.pass(Rule::DatagramLength, at);
            tallies.pass(Rule::MessageCount, at);
        } else {
            misframed(at, header, (payload.len(), wire_len as usize), (rest, count), tallies);
        }
        if IN_ORDER {
            // A header that counts more than was found may be the one that is right.
            if !(is_read && is_whole && count >= header.message_count().into()) {
                self.runs[at.role as usize].break_after(at);
            }
            if at.role == PortRole::Refdata
                && schema == CURRENT_SCHEMA
                && Rule::StrikeFollows.spec().applies_to(feed)
                && let Some(messages) = decoder
            {
                let Self { runs, is_restart, strikes, .. } = self;
                let context =
                    &mut RuleContext { feed, options, runs, is_restart: *is_restart, tallies };
                strikes.datagram(messages, at, context);
            }
            if self.depth.has_pending() {
                let Self { runs, is_restart, depth, .. } = self;
                depth.settle(
                    None,
                    &mut RuleContext { feed, options, runs, is_restart: *is_restart, tallies },
                );
            }
        }
    }

    /// Returns whether it could be read.
    #[inline(always)]
    fn message<'a, const IN_ORDER: bool>(
        &mut self,
        bytes: &'a [u8],
        decoder: &Messages<'a>,
        (header, payload, at, options): (Header<'_>, &[u8], &At, &Options),
        tallies: &mut Tallies,
    ) -> bool {
        let (feed, message) =
            (decoder.feed, fields::judge((bytes, decoder), header, at, options, tallies));
        let Some(message) = message.filter(|_| IN_ORDER) else { return true };
        if let Message::Malformed = message {
            self.runs[at.role as usize].break_after(at);
            return false;
        }
        let Self { runs, is_restart, refdata, depth, has_ended_session, .. } = self;
        let context = &mut RuleContext { feed, options, runs, is_restart: *is_restart, tallies };
        match message {
            Message::Quote(it) => refdata.priced(it.instrument_id(), at, context),
            Message::Trade(it) if feed == Feed::TopOfBook => {
                refdata.priced(it.instrument_id(), at, context)
            }
            Message::Midpoint(it, _) => refdata.midpoint(it, at, context),
            Message::ManifestSummary(it) => {
                refdata.summary(it, at, context);
                depth.after_summary(it, at, refdata, context);
            }
            Message::InstrumentDefinition(it) => {
                refdata.definition(it, at, context);
                depth.after_definition(refdata, context);
            }
            Message::EndOfSession(_) => {
                *has_ended_session = true;
                refdata.end_session(context);
            }
            Message::Heartbeat(_) => {}
            _ => depth.message(message, (bytes, payload), refdata, at, context),
        }
        if at.role == PortRole::Mktdata
            && !matches!(message, Message::Heartbeat(_) | Message::EndOfSession(_))
        {
            *has_ended_session = false;
            refdata.serving(at, context);
        }
        true
    }

    /// About once a second.
    pub fn sweep(&mut self, now_ns: u64, feed: Feed, options: &Options, tallies: &mut Tallies) {
        let Self { runs, is_restart, depth, .. } = self;
        depth.sweep(
            now_ns,
            &mut RuleContext { feed, options, runs, is_restart: *is_restart, tallies },
        );
    }

    /// Decides what is still open, and forgets everything. Returns where the ports stood.
    pub fn restart(&mut self, feed: Feed, options: &Options, tallies: &mut Tallies) -> [Run; 3] {
        let Self { mut runs, is_restart, mut refdata, mut depth, .. } = std::mem::take(self);
        let context = &mut RuleContext { feed, options, runs: &runs, is_restart, tallies };
        depth.finish(&refdata, context);
        refdata.finish(context);
        runs.iter_mut().for_each(|run| _ = run.latest.inspect(|latest| run.break_after(latest)));
        runs
    }
}

/// `rest` is what the walk could not read, after `count` messages.
#[cold]
fn misframed(
    at: &At,
    header: Header<'_>,
    (held, sent): (usize, usize),
    (rest, count): (&[u8], usize),
    tallies: &mut Tallies,
) {
    let (declared, stated) = (header.declared_len(), usize::from(header.message_count()));
    let cut = (held < sent).then_some(Doubt::Truncated);
    let is_allowed = (HEADER_LEN..=DATAGRAM_CAP).contains(&declared);
    let stub = rest.get(1).filter(|len| **len < 4 && rest.len() >= 4);
    if let Some(len) = stub {
        tallies.check(Rule::MessageLength, at, false, || breach(None, "4 bytes or more", len));
    }
    if !is_allowed || declared != sent {
        tallies.check(Rule::DatagramLength, at, false, || match is_allowed {
            true => breach(None, format_args!("the datagram's {sent} bytes"), declared),
            false => breach(None, "from 24 to 1232 bytes", declared),
        });
    } else {
        let holds = rest.is_empty() && cut.is_none();
        let doubt = stub.map(|_| Doubt::Superseded).or(cut);
        tallies.check_unless(Rule::DatagramLength, at, holds, doubt, || {
            breach(
                None,
                format_args!("messages up to byte {declared}"),
                format_args!("up to {}", declared - rest.len()),
            )
        });
    }
    let unread = cut.or((!rest.is_empty() || declared != sent).then_some(Doubt::Superseded));
    tallies.check_unless(
        Rule::MessageCount,
        at,
        stated == count && count > 0,
        unread.filter(|_| stated > 0),
        || breach(None, count.max(1), stated),
    );
}
