//! `dz-recorder sizing`.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;
use std::str::FromStr;

use dz_analysis::Refusals;
use dz_analysis::market::{
    Books, Channel, ChannelKey, Event, Listed, Listener, Refusal, TopChange,
};
use dz_storage::Recording;
use dz_wire::message::{Message, Messages};
use dz_wire::{Datagram, Ending, Feed, Note, Observer, Source};
use rayon::prelude::*;
use serde::Serialize;
use strum::IntoEnumIterator;

use super::inputs::{Inputs, exit_code, told_problems};
use crate::text::{counted, number, table};

/// Say how many messages, rows and bytes each datagram brings
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  dz-recorder sizing /srv/completed/mbp\n  dz-recorder sizing capture.pcap --feed mbp --json"
)]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Only datagrams of this feed: its name, tob, mbp or mbo, or its magic
    #[arg(long, value_parser = Feed::from_str)]
    feed: Option<Feed>,
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Counts {
    datagrams: u64,
    payload_bytes: u64,
    messages: BTreeMap<&'static str, u64>,
    /// The most messages in one mktdata datagram.
    peak: u64,
    has_depth: bool,
    cycles: u64,
    event_rows: u64,
    snapshot_level_rows: u64,
    book_top_rows: u64,
}

#[derive(Default)]
struct RowCounts {
    channels: BTreeMap<ChannelKey, Counts>,
    refusals: Refusals,
}

impl RowCounts {
    fn of(&mut self, channel: &Channel) -> &mut Counts {
        self.channels.entry(channel.key).or_default()
    }

    fn absorb(&mut self, other: Self) {
        self.refusals.iter_mut().zip(other.refusals).for_each(|(sum, more)| *sum += more);
        for (key, more) in other.channels {
            let sum = self.channels.entry(key).or_default();
            for (name, count) in more.messages {
                *sum.messages.entry(name).or_default() += count;
            }
            (sum.peak, sum.has_depth) = (sum.peak.max(more.peak), sum.has_depth | more.has_depth);
            sum.datagrams += more.datagrams;
            sum.payload_bytes += more.payload_bytes;
            sum.cycles += more.cycles;
            sum.event_rows += more.event_rows;
            sum.snapshot_level_rows += more.snapshot_level_rows;
            sum.book_top_rows += more.book_top_rows;
        }
    }
}

impl Listener for RowCounts {
    const WANTS_TOPS: bool = true;

    fn wants_event(&self, _: Message<'_>) -> bool {
        true
    }

    fn event(&mut self, Event { cause, message, aftermath }: Event<'_>) {
        self.refusals[Refusal::UnresolvedInstrument as usize] +=
            u64::from(cause.definition.is_none());
        let counts = self.of(cause.channel);
        counts.cycles +=
            u64::from(matches!((message, aftermath.snapshot), (Message::SnapshotEnd(_), Some(_))));
        match message {
            Message::SnapshotLevel(_) | Message::SnapshotOrder(_) => {
                counts.snapshot_level_rows += 1
            }
            _ => counts.event_rows += 1,
        }
    }

    fn top_changed(&mut self, change: TopChange<'_>, _: Listed) {
        self.of(change.cause.channel).book_top_rows += 1;
    }

    fn refuse(&mut self, why: Refusal) {
        self.refusals[why as usize] += 1;
    }
}

struct Reader(Option<Feed>, Books<RowCounts>);

impl Observer for Reader {
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let Some(header) = datagram.header() else { return };
        if self.0.is_some_and(|feed| feed.magic() != header.magic()) {
            return self.1.listener.refuse(Refusal::ForeignMagic);
        }
        let Some(channel) = self.1.take(datagram) else { return };
        let counts = self.1.listener.channels.entry(channel).or_default();
        let messages = Messages::new(datagram.payload).into_iter().flatten();
        let held = messages
            .map(|message| *counts.messages.entry(message.into()).or_default() += 1)
            .count() as u64;
        counts.peak =
            counts.peak.max(if datagram.role == dz_wire::PortRole::Mktdata { held } else { 0 });
        counts.has_depth |= matches!(
            Feed::from_magic(header.magic()),
            Some(Feed::MarketByPrice | Feed::MarketByOrder)
        );
        (counts.datagrams, counts.payload_bytes) =
            (counts.datagrams + 1, counts.payload_bytes + u64::from(datagram.wire_len));
    }

    fn note(&mut self, note: &Note) {
        self.1.note(note);
    }

    fn end(&mut self, ending: Ending) {
        self.1.end(ending);
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (problems, mut total) = (told_problems(), RowCounts::default());
        let read = |recording: &Recording| {
            let mut reader = Reader(self.feed, Books::default());
            self.inputs.read(recording, &problems, |_, opened| {
                reader.1.open(&opened.opening);
                Ok(opened.file.drain(&mut reader)?)
            })?;
            reader.1.finish();
            Ok(reader.1.listener)
        };
        let tallies: anyhow::Result<Vec<_>> =
            self.inputs.find_decodable(&problems)?.par_iter().map(read).collect();
        tallies?.into_iter().for_each(|tally| total.absorb(tally));
        anyhow::ensure!(!total.channels.is_empty(), "the input holds no datagram of that feed");
        let mut out = crate::text::stdout();
        if self.json {
            let entry = |(key, counts): (&ChannelKey, &Counts)| {
                let mut it = serde_json::json!(counts);
                (it["source_addr"], it["channel_id"]) =
                    (key.source_addr.to_string().into(), key.channel_id.into());
                it
            };
            let refused =
                Refusal::iter().zip(total.refusals).map(|(why, count)| (<&str>::from(why), count));
            let (channels, refused): (Vec<_>, BTreeMap<_, _>) =
                (total.channels.iter().map(entry).collect(), refused.collect());
            writeln!(out, "{:#}", serde_json::json!({ "channels": channels, "refused": refused }))?;
        } else {
            write(&mut out, &total)?;
        }
        out.flush()?;
        Ok(exit_code(&problems))
    }
}

fn write(out: &mut impl Write, total: &RowCounts) -> std::io::Result<()> {
    let name = |key: &ChannelKey| format!("{}/{}", key.source_addr, key.channel_id);
    let row = |(key, it): (&ChannelKey, &Counts)| {
        let (messages, each) = (it.messages.values().sum(), |count| {
            format!("{:.2}", count as f64 / it.datagrams.max(1) as f64)
        });
        let [datagrams, all, peak, cycles] =
            [it.datagrams, messages, it.peak, it.cycles].map(number);
        let [per_datagram, events, levels, tops, bytes] =
            [messages, it.event_rows, it.snapshot_level_rows, it.book_top_rows, it.payload_bytes]
                .map(each);
        [name(key), datagrams, all, per_datagram, peak, cycles, events, levels, tops, bytes]
    };
    let headings = [
        "channel",
        ">datagrams",
        ">messages",
        ">per datagram",
        ">peak",
        ">cycles",
        ">event",
        ">+levels",
        ">book_top",
        ">bytes",
    ];
    writeln!(out, "{}", table(headings, total.channels.iter().map(row)))?;
    writeln!(
        out,
        "The last four are for each datagram: rows of event, more with persist_snapshot_levels, rows of book_top, and payload."
    )?;
    for (key, it) in total.channels.iter().filter(|(_, it)| it.peak > 0 || it.event_rows > 0) {
        if it.peak <= 1 {
            writeln!(
                out,
                "{}: not yet decidable: the window held no burst, so the peak may be far higher.",
                name(key)
            )?;
        }
        if it.has_depth && it.cycles == 0 {
            writeln!(
                out,
                "{}: not yet decidable: the window held no whole snapshot cycle.",
                name(key)
            )?;
        }
    }
    write_refusals(out, &total.refusals)
}

pub fn write_refusals(out: &mut impl Write, refusals: &Refusals) -> std::io::Result<()> {
    let mut counts = Refusal::iter().zip(*refusals).filter(|(_, count)| *count > 0);
    counts.try_for_each(|(why, count)| {
        writeln!(out, "Not used as it stood, {}: {}", counted(count, "time"), <&str>::from(why))
    })
}
