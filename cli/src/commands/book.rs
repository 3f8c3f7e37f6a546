//! `dz-recorder book`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;

use anyhow::ensure;
use dz_analysis::market::{Book, Books, BooksAt, Channel, Listener, Refusal, Statement};
use dz_query::Problems;
use dz_schemas::Uncertainty;
use dz_storage::{Recording, Window, format_time, parse_time};
use dz_wire::Source;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::inputs::{Inputs, exit_code, told_problems};
use crate::text::{counted, number, plain, series, table};

/// Packets at the start of a foreign capture, among which its lines are found.
const LINES_SOUGHT_WITHIN: u64 = 8192;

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
    /// Show the uncertain books too, and not only how many there are
    #[arg(long)]
    uncertain: bool,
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

struct Found<'a> {
    recording: &'a Recording,
    channel: &'a Channel,
    id: u32,
    book: &'a Book,
    definition: Option<&'a Statement>,
    last_symbol: Option<&'a str>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = told_problems();
        let mut recordings = self.inputs.find_decodable(&problems)?;
        for capture in recordings.iter_mut().filter(|it| it.is_foreign()) {
            self.inputs.join_lines(
                std::slice::from_mut(capture),
                Window::ALL,
                LINES_SOUGHT_WITHIN,
            )?;
        }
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
                    last_symbol: market.last_symbol(channel, id),
                }));
                found[start..].sort_by_key(|it| it.id);
            }
        }
        if let Some(wanted) = self.symbol.as_deref().map(str::trim) {
            let is_named = |it: &Found<'_>| {
                it.last_symbol.is_some_and(|it| it.trim().eq_ignore_ascii_case(wanted))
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
            // A capture that is shorter than a snapshot cycle has hundreds that are uncertain.
            let shows_all = self.uncertain || self.symbol.is_some() || found.len() == 1;
            let (shown, others): (Vec<_>, Vec<_>) =
                found.iter().partition(|it| shows_all || it.book.is_certain());
            shown.iter().try_for_each(|it| it.write(&mut out, self.depth))?;
            count_uncertain(&mut out, &others)?;
        }
        out.flush()?;
        Ok(exit_code(&problems))
    }

    fn read(&self, recording: &Recording, problems: &Problems) -> anyhow::Result<Books<Overflow>> {
        let books = match self.at {
            Some(at_ns) => self.read_until(at_ns, recording, problems)?,
            None => {
                let mut books = Books::default();
                self.inputs.read(recording, problems, |_, opened| {
                    books.open(&opened.opening);
                    Ok(opened.file.drain(&mut books)?)
                })?;
                books.finish();
                books
            }
        };
        if let Overflow(count @ 1..) = books.listener {
            problems.add(format_args!("{}: some books are left out, since {count} messages were of more instruments or channels than can be kept; cut the input by source or channel with `extract`", recording.identity.site));
        }
        Ok(books)
    }

    fn read_until(
        &self,
        at_ns: u64,
        recording: &Recording,
        problems: &Problems,
    ) -> anyhow::Result<Books<Overflow>> {
        let (mut books, wants_more) = (BooksAt::new(at_ns, Overflow(0)), Cell::new(true));
        let files = recording.inputs.iter().take_while(|_| wants_more.get());
        self.inputs.read_these(recording, files, problems, |input, opened| {
            if wants_more.get() {
                books.open(&opened.opening);
                opened.file.drain(&mut books)?;
                books.close(input.stem().map_or(0, |stem| stem.end_ns));
                wants_more.set(books.wants_more());
            }
            Ok(())
        })?;
        Ok(books.finish())
    }
}

fn count_uncertain(out: &mut impl Write, books: &[&Found<'_>]) -> std::io::Result<()> {
    let Some(as_of_ns) = books.iter().map(|it| it.channel.as_of_ns(it.book)).max() else {
        return Ok(());
    };
    let mut counts = BTreeMap::<Uncertainty, u64>::new();
    books.iter().for_each(|it| *counts.entry(it.book.uncertainty).or_default() += 1);
    let reasons = series(counts.iter().map(|(why, count)| format!("{} {why}", number(*count))));
    let (books, as_of) = (counted(books.len() as u64, "uncertain book"), format_time(as_of_ns));
    writeln!(out, "{books} as of {as_of}: {reasons}. --uncertain shows them.")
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
            "group_addr": channel.key.group_addr,
            "channel_id": channel.key.channel_id,
            "instrument_id": self.id,
            "symbol": definition.map(|it| &it.symbol),
            "price_exp": definition.map(|it| it.price_exp),
            "qty_exp": definition.map(|it| it.qty_exp),
            "book_certain": book.is_certain(),
            "uncertain_reason": book.uncertainty,
            "uncertain_since": book.uncertain_since,
            "as_of_ts": channel.as_of_ns(book),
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
            Uncertainty::Unconfirmed => {
                "uncertain: a reset or a new listing may have gone unseen, and no snapshot has followed".into()
            }
            Uncertainty::NotCovered => "uncertain: the input ends before that time".into(),
            Uncertainty::InstrumentReset => {
                format!("uncertain: it was reset at number {since}, and no snapshot has followed")
            }
            Uncertainty::NewEra => {
                "uncertain: the publisher restarted, and no quote or snapshot has followed".into()
            }
            Uncertainty::NoAnchor => "uncertain: no quote or whole snapshot of it has been seen since it was listed".into(),
        };
        let site = &self.recording.identity.site;
        writeln!(
            out,
            "{}",
            plain(&format!(
                "{name} from {} channel {} on {} at {site}: {certainty}",
                key.source_addr, key.channel_id, key.group_addr
            ))
        )?;
        writeln!(out, "As of {}", format_time(self.channel.as_of_ns(self.book)))?;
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
