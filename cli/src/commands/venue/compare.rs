//! `dz-recorder venue compare`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use dz_analysis::venue::Adapter;
use dz_analysis::venue::relower::{Finding, Key, Outcome, ROUND_LEN, Report, Summary};
use dz_query::venue::Sides;
use dz_storage::{Context, format_time};

use super::objects;
use crate::commands::inputs::{Inputs, Narrowing, told_problems};
use crate::text::{counted, number, plain, say, series, table};

/// The rest are in the JSON.
const FINDINGS_SHOWN: usize = 50;
/// Status 1 blames the publisher.
const NOT_COMPARED: u8 = 2;

/// Check that a publisher sent what the venue said, no more and no less
#[derive(clap::Args)]
#[command(after_help = "INPUT is the publisher's feed, with its definitions. \
Exits with 1 on a finding, and with 2 if nothing could be compared.

Examples:
  dz-recorder venue compare --venue /srv/venue/completed/tob /srv/completed/tob
  dz-recorder venue compare --venue /srv/venue/completed capture.pcap --json")]
pub struct Args {
    /// The venue's upstream-message objects, or a directory of them. May be repeated
    #[arg(long, value_name = "PATH", required = true)]
    venue: Vec<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    narrowing: Narrowing,
    /// Print the whole report as JSON
    #[arg(long)]
    json: bool,
}

fn only<T>(mut all: Vec<T>, what: &str, name: impl Fn(&T) -> String) -> anyhow::Result<T> {
    match all.len() {
        0 => bail!("{what} has nothing of that feed and time"),
        1 => Ok(all.remove(0)),
        count => bail!(
            "{what} has {count} recordings ({}), and one is compared at a time; name the directory or the file of one",
            series(all.iter().map(name))
        ),
    }
}

impl Args {
    pub fn run(self, adapter: impl Adapter) -> anyhow::Result<ExitCode> {
        Ok(ExitCode::from(self.status(adapter).unwrap_or_else(|error| {
            say(&format!("dz-recorder: {error:#}"));
            NOT_COMPARED
        })))
    }

    fn status(&self, mut adapter: impl Adapter) -> anyhow::Result<u8> {
        let problems = told_problems();
        let venues = objects::find(&self.venue, &problems);
        let mut archives =
            self.inputs.find_in(&self.narrowing.scope()?, Context::Sequences, &problems)?;
        self.inputs.keep_decodable(&mut archives, &problems)?;
        ensure!(problems.list().is_empty(), "nothing was compared, since an input cannot be read");
        let venue = only(venues, "--venue", |it| {
            format!("{} by {}", it.header.feed, it.header.observation)
        })?;
        let is_namesake = |it: &dz_storage::Recording| it.feed.as_ref() == Some(&venue.header.feed);
        if archives.iter().any(is_namesake) {
            archives.retain(is_namesake);
        }
        let archive = only(archives, "INPUT", |it| {
            format!("{} at {}", it.feed.as_deref().unwrap_or("a capture"), it.identity.site)
        })?;

        let (inputs, window) = (&*self.inputs, self.narrowing.window());
        let sides = Sides { venue: &venue, inputs, archive: &archive, window };
        let report = sides.compare(&mut adapter, ROUND_LEN, &problems)?;
        match self.print(&report) {
            // A reader that stops early must not turn findings into success.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ if report.clean => Ok(0),
            _ => Ok(if report.findings.is_empty() { NOT_COMPARED } else { 1 }),
        }
    }

    fn print(&self, report: &Report) -> io::Result<()> {
        let mut out = crate::text::stdout();
        if self.json {
            serde_json::to_writer_pretty(&mut out, report)?;
            writeln!(out)?;
        } else {
            write_prose(&mut out, report)?;
        }
        out.flush()
    }
}

fn write_prose(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Report { summary, findings, .. } = report;
    let Summary { on_wire, re_lowered, identical, .. } = *summary;
    match (report.clean, summary.findings()) {
        (true, _) => {
            writeln!(out, "Clean: {} identical, and no finding.", counted(identical, "message"))?
        }
        (false, 0) => writeln!(
            out,
            "Not clean: nothing was compared. {}",
            match (on_wire, re_lowered) {
                (0, _) => "The archive has no quote, trade, level or clear.",
                (_, 0) => "The venue has no event of an instrument that the archive defines.",
                _ =>
                    "The two share no message; check their times, and that `ts` is in nanoseconds.",
            }
        )?,
        (false, count) => writeln!(out, "Not clean: {}.", counted(count, "finding"))?,
    }
    let counts = [
        ("on_wire", on_wire),
        ("re_lowered", re_lowered),
        ("identical", identical),
        ("fields_differ", summary.fields_differ),
        ("re_lowered_not_on_wire", summary.re_lowered_not_on_wire),
        ("on_wire_not_re_lowered", summary.on_wire_not_re_lowered),
        ("unverifiable", summary.unverifiable),
    ];
    writeln!(
        out,
        "{}",
        table(["messages", ">count"], counts.map(|(name, it)| [name.into(), number(it)]))
    )?;
    for finding in findings.iter().take(FINDINGS_SHOWN) {
        write_finding(out, finding)?;
    }
    if findings.len() > FINDINGS_SHOWN {
        writeln!(
            out,
            "\n{} more; --json lists up to a million.",
            summary.findings() - FINDINGS_SHOWN as u64
        )?;
    }

    let skipped = serde_json::to_value(report.skipped)?;
    let skipped = skipped
        .as_object()
        .into_iter()
        .flatten()
        .map(|(why, it)| (why.clone(), it.as_u64().unwrap_or(0)));
    let refused = report.lowering_refusals.iter().flat_map(|(why, fields)| {
        fields.iter().map(move |(field, count)| (format!("{why} {field}"), *count))
    });
    let sections: [(_, Vec<_>); 5] = [
        (
            "Unverifiable",
            report.unverifiable.iter().map(|(why, it)| (why.to_string(), *it)).collect(),
        ),
        ("Events not lowered", refused.collect()),
        (
            "Symbols that the archive does not define",
            report.undefined_symbols.clone().into_iter().collect(),
        ),
        ("Keys that were ignored", report.ignored_keys.clone().into_iter().collect()),
        ("Skipped in the archive", skipped.filter(|it| it.1 > 0).collect()),
    ];
    writeln!(out)?;
    for (title, counts) in sections.iter().filter(|it| !it.1.is_empty()) {
        let counts = counts.iter().map(|(name, count)| format!("{name} ({})", number(*count)));
        writeln!(out, "{title}: {}", plain(&series(counts)))?;
    }
    for (caveat, subjects) in &report.caveats {
        writeln!(out, "Caveat {caveat}: {}", plain(&series(subjects)))?;
    }
    if !report.adapter_refusals.0.is_empty() {
        writeln!(
            out,
            "Refused by the adapter:\n{}",
            objects::refusal_table(&report.adapter_refusals)
        )?;
    }
    Ok(())
}

fn write_finding(out: &mut impl Write, it: &Finding) -> io::Result<()> {
    let verb = match it.outcome {
        Outcome::ReLoweredNotOnWire => "dropped",
        Outcome::OnWireNotReLowered => "invented",
        Outcome::FieldsDiffer => "altered",
    };
    let (id, key) = match it.key {
        Key::Depth { instrument_id, per_instrument_seq } => {
            (instrument_id, format!("number {per_instrument_seq}"))
        }
        Key::Quote { instrument_id, timestamp_ns, .. } => {
            (instrument_id, format!("of {}", format_time(timestamp_ns)))
        }
        Key::Trade { instrument_id, timestamp_ns, trade_id } => {
            (instrument_id, format!("{trade_id} of {}", format_time(timestamp_ns)))
        }
    };
    let symbol = it.symbol.as_deref().map_or(format!("instrument {id}"), plain);
    writeln!(
        out,
        "\n{}: {} {verb} {symbol} {} {key}",
        it.outcome, it.source_addr, it.message_type
    )?;
    if let Some(at) = it.upstream {
        let time = format_time(at.recv_ts);
        writeln!(
            out,
            "  venue: message {}, event {}, received {time}",
            at.payload_index, at.event_index
        )?;
    }
    if let Some(at) = it.wire {
        writeln!(
            out,
            "  wire:  channel {} port {}, sequence {}, message {}, received {}",
            at.channel.channel_id,
            at.dst_port,
            at.sequence_number,
            at.message_index,
            format_time(at.recv_ts)
        )?;
    }
    it.fields.iter().try_for_each(|it| {
        writeln!(
            out,
            "  {}: the venue said {}, and the wire has {}",
            it.field, it.re_lowered, it.on_wire
        )
    })
}
