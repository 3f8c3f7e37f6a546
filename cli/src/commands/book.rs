//! `dz-recorder book`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::ensure;
use dz_analysis::market::{Book, Books, Channel, Listener, Refusal, Statement};
use dz_query::Problems;
use dz_schemas::Uncertainty;
use dz_storage::{Recording, parse_time};
use dz_wire::{Datagram, Ending, Note, Observer, Source};
use rayon::prelude::*;
use serde_json::{Value, json};

use super::inputs::{Inputs, exit_code, told_problems};
use crate::text::{plain, table};

/// Print the books at an instant, and whether to believe them
#[derive(clap::Args)]
#[command(
    after_help = "A book needs a snapshot or a quote from before the instant, so give enough of the archive.

Examples:
  dz-recorder book /srv/completed/mbp --symbol BTC --at 2027-01-15T14:02:00Z
  dz-recorder book capture.pcap --depth 1 --json"
)]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Only this symbol, or this instrument id
    #[arg(long)]
    symbol: Option<String>,
    /// RFC 3339, or Unix nanoseconds [default: the end of the input]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    at: Option<u64>,
    /// Levels on each side
    #[arg(long, value_name = "N", default_value_t = 5)]
    depth: usize,
    #[arg(long)]
    json: bool,
}

/// Counts what had no room for a book.
#[derive(Default)]
struct Overflow(u64);

impl Listener for Overflow {
    fn refuse(&mut self, why: Refusal) {
        self.0 += u64::from(matches!(why, Refusal::TooManyInstruments | Refusal::TooManyChannels));
    }
}

/// Passes on only what had happened by an instant.
struct Until(u64, Books<Overflow>);

impl Observer for Until {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        if datagram.recv_ns <= self.0 {
            self.1.datagram(datagram);
        }
    }

    fn note(&mut self, note: &Note) {
        if note.blind_from_ns().is_some_and(|from_ns| from_ns < self.0) {
            self.1.note(note);
        }
    }

    fn end(&mut self, ending: Ending) {
        self.1.end(ending);
    }
}

struct Found<'a> {
    recording: &'a Recording,
    channel: &'a Channel,
    id: u32,
    book: &'a Book,
    definition: Option<&'a Statement>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = told_problems();
        let recordings = self.inputs.find(&problems);
        let books: Vec<_> = recordings
            .par_iter()
            .map(|it| self.read(it, &problems))
            .collect::<anyhow::Result<_>>()?;
        let mut found = Vec::new();
        for (recording, Books { market, .. }) in recordings.iter().zip(&books) {
            for channel in market.channels() {
                let start = found.len();
                found.extend(channel.books().map(|(id, book)| Found {
                    recording,
                    channel,
                    id,
                    book,
                    definition: market.definition(channel, id),
                }));
                found[start..].sort_by_key(|it| it.id);
            }
        }
        if let Some(wanted) = self.symbol.as_deref().map(str::trim) {
            let is_named = |it: &Found<'_>| {
                it.definition.is_some_and(|it| it.symbol.trim().eq_ignore_ascii_case(wanted))
            };
            let by_name = found.iter().any(is_named);
            found.retain(|it| if by_name { is_named(it) } else { it.id.to_string() == wanted });
            ensure!(
                !found.is_empty(),
                "no book has the symbol or id {wanted:?} at that time; leave --symbol out to list them"
            );
        }
        let mut out = crate::text::stdout();
        if self.json {
            writeln!(out, "{:#}", found.iter().map(|it| it.json(self.depth)).collect::<Value>())?;
        } else if found.is_empty() {
            writeln!(out, "No quotes, deltas or snapshots up to that time.")?;
        } else {
            // A capture that is shorter than a snapshot cycle has hundreds of these.
            let is_blank =
                |it: &&Found<'_>| found.len() > 1 && it.book.uncertainty == Uncertainty::NoAnchor;
            let (blank, shown): (Vec<_>, Vec<_>) = found.iter().partition(is_blank);
            shown.iter().try_for_each(|it| it.write(&mut out, self.depth))?;
            if !blank.is_empty() {
                let names = blank
                    .iter()
                    .map(|it| it.definition.map_or(it.id.to_string(), |it| plain(&it.symbol)));
                writeln!(
                    out,
                    "Uncertain, with no whole snapshot seen: {}",
                    names.collect::<Vec<_>>().join(", ")
                )?;
            }
        }
        out.flush()?;
        Ok(exit_code(&problems))
    }

    fn read(&self, recording: &Recording, problems: &Problems) -> anyhow::Result<Books<Overflow>> {
        let (mut until, mut recording) =
            (Until(self.at.unwrap_or(u64::MAX), Books::default()), recording.clone());
        // The first object after the instant says whether the instant was watched.
        let later = recording
            .inputs
            .iter()
            .position(|input| input.stem().is_some_and(|stem| stem.start_ns > until.0));
        recording.inputs.truncate(later.map_or(usize::MAX, |first| first + 1));
        let mut latest_ns = 0;
        self.inputs.read(&recording, problems, |input, opened| {
            if latest_ns < until.0 {
                until.1.open(&opened.opening);
                latest_ns = input.stem().map_or(0, |stem| stem.end_ns);
                opened.file.drain(&mut until)?;
            }
            Ok(())
        })?;
        until.1.finish();
        if let Overflow(count @ 1..) = until.1.listener {
            problems.add(format_args!("{}: some books are left out, since {count} messages were of more instruments or channels than can be kept; cut the input by source or channel with `extract`", recording.identity.site));
        }
        Ok(until.1)
    }
}

/// `raw` × 10^`exponent`, exactly.
fn decimal(raw: i128, exponent: i8) -> String {
    let (sign, places) = (if raw < 0 { "-" } else { "" }, usize::from(exponent.unsigned_abs()));
    if exponent >= 0 {
        return format!("{raw}{}", "0".repeat(if raw == 0 { 0 } else { places }));
    }
    let digits = format!("{:0>width$}", raw.unsigned_abs(), width = places + 1);
    let (whole, fraction) = digits.split_at(digits.len() - places);
    format!("{sign}{whole}.{fraction}")
}

impl Found<'_> {
    /// Bids, then asks, best first.
    fn sides(&self, depth: usize) -> [Vec<(i64, u64)>; 2] {
        [0, 1].map(|side| match self.book.ladder.level_count() {
            0 => {
                self.book.top()[side].iter().take(depth).map(|it| (it.price, it.quantity)).collect()
            }
            _ => self.book.ladder.side(side).take(depth).collect(),
        })
    }

    fn json(&self, depth: usize) -> Value {
        let (Self { recording, channel, book, definition, .. }, [bid, ask], [bids, asks]) =
            (self, self.book.top(), self.sides(depth));
        let [bid_levels, ask_levels] = self.sides(usize::MAX).map(|it| it.len());
        json!({
            "site": recording.identity.site,
            "recorder": recording.identity.recorder,
            "feed": channel.feed,
            "source_addr": channel.key.source_addr,
            "channel_id": channel.key.channel_id,
            "instrument_id": self.id,
            "symbol": definition.map(|it| &it.symbol),
            "price_exp": definition.map(|it| it.price_exp),
            "qty_exp": definition.map(|it| it.qty_exp),
            "book_certain": book.is_certain(),
            "uncertain_reason": book.uncertainty,
            "uncertain_since": book.uncertain_since,
            "per_instrument_seq": book.instrument_seq,
            "bid_px_raw": bid.map(|it| it.price),
            "bid_qty_raw": bid.map(|it| it.quantity),
            "ask_px_raw": ask.map(|it| it.price),
            "ask_qty_raw": ask.map(|it| it.quantity),
            "bid_levels": bid_levels,
            "ask_levels": ask_levels,
            "bids": bids,
            "asks": asks,
        })
    }

    fn write(&self, out: &mut impl Write, depth: usize) -> std::io::Result<()> {
        let (key, since) = (self.channel.key, self.book.uncertain_since.unwrap_or(0));
        let name = self
            .definition
            .map_or(format!("instrument {} (no definition, so raw units)", self.id), |it| {
                format!("{} (instrument {})", it.symbol, self.id)
            });
        let certainty = match self.book.uncertainty {
            Uncertainty::None => "certain".into(),
            Uncertainty::Gap => format!("uncertain: a gap at number {since} may have changed it"),
            Uncertainty::Blind => "uncertain: the recorder was blind after its last proof".into(),
            Uncertainty::InstrumentReset => {
                format!("uncertain: it was reset at number {since}, and no snapshot has followed")
            }
            Uncertainty::NewEra => {
                "uncertain: the publisher restarted, and no quote or snapshot has followed".into()
            }
            Uncertainty::NoAnchor => "uncertain: no whole snapshot of it has been seen".into(),
        };
        let site = &self.recording.identity.site;
        writeln!(
            out,
            "{}",
            plain(&format!(
                "{name} from {} channel {} at {site}: {certainty}",
                key.source_addr, key.channel_id
            ))
        )?;
        let ([bids, asks], (price_exp, qty_exp)) =
            (self.sides(depth), self.definition.map_or((0, 0), |it| (it.price_exp, it.qty_exp)));
        let cells = |level: Option<&(i64, u64)>| {
            level
                .map(|it| [decimal(it.0.into(), price_exp), decimal(it.1.into(), qty_exp)])
                .unwrap_or_default()
        };
        let rows: Vec<_> = (0..bids.len().max(asks.len()))
            .map(|nth| (cells(bids.get(nth)), cells(asks.get(nth))))
            .collect();
        if !rows.is_empty() {
            let rows = rows
                .into_iter()
                .map(|([bid, bid_size], [ask, ask_size])| [bid_size, bid, ask, ask_size]);
            writeln!(out, "{}", table([">size", ">bid", ">ask", ">size"], rows))?;
        }
        writeln!(out)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_real_value_is_exact() {
        let shown = [(-5, -3), (123_450, -2), (7, 2), (0, 2), (u64::MAX.into(), -1)]
            .map(|(raw, exponent)| super::decimal(raw, exponent));
        assert_eq!(shown, ["-0.005", "1234.50", "700", "0", "1844674407370955161.5"]);
    }
}
