//! The report as JSON, under the tables' column names.

use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_analysis::incident::{Distribution, Standing, Stream};
use dz_query::Problems;
use dz_query::report::{Instance, Part, Ruled, Survey};
use dz_schemas::{Reason, Time, Verdict};
use dz_wire::{ChannelInstance, PortRole};
use serde::Serialize;
use serde_json::{Value, json};

use super::account::unit;
use super::warnings::warnings;

/// Something at a vantage, and perhaps of one instance there.
#[derive(Serialize)]
struct At<'a, T> {
    site: &'a str,
    recorder: &'a str,
    feed: Option<&'a str>,
    #[serde(flatten)]
    on: Option<On>,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct On {
    group_addr: Ipv4Addr,
    #[serde(flatten)]
    instance: ChannelInstance,
}

#[derive(Serialize)]
struct Numbered<'a> {
    protocol: &'static str,
    unit: &'static str,
    #[serde(flatten)]
    counts: &'a Instance,
}

#[derive(Serialize)]
struct Gap<'a> {
    port_role: PortRole,
    reset_count: u8,
    era_index: u32,
    missing_from: u64,
    missing_to: u64,
    missing_count: u64,
    /// What those numbers count.
    unit: &'static str,
    verdict: Verdict,
    reason: Reason,
    before_ts: Time,
    after_ts: Time,
    at_edge: bool,
    clean: bool,
    admitted_recorder: u64,
    unexplained_count: Option<u64>,
    interface_drops: Option<u64>,
    host_evidence: &'a str,
    seen_at: Vec<(&'a str, &'a str)>,
    absent_sites: &'a [Arc<str>],
    withholding_sites: &'a [Arc<str>],
}

/// Writes an object as it is produced, with a line for each item, since there can be millions.
struct Document<'a, W> {
    out: &'a mut W,
    /// What comes before the next key, and before the next item.
    separators: (&'static str, &'static str),
}

impl<W: Write> Document<'_, W> {
    fn key(&mut self, key: &str) -> std::io::Result<()> {
        write!(self.out, "{}\n  \"{key}\": ", std::mem::replace(&mut self.separators.0, ","))
    }

    fn value(&mut self, key: &str, value: impl Serialize) -> anyhow::Result<()> {
        self.key(key)?;
        Ok(serde_json::to_writer(&mut *self.out, &value)?)
    }

    fn item(&mut self, item: impl Serialize) -> anyhow::Result<()> {
        write!(self.out, "{}\n    ", std::mem::replace(&mut self.separators.1, ","))?;
        Ok(serde_json::to_writer(&mut *self.out, &item)?)
    }

    fn list_with(
        &mut self,
        key: &str,
        fill: impl FnOnce(&mut Self) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.key(key)?;
        self.separators.1 = "[";
        fill(self)?;
        Ok(write!(self.out, "{}", if self.separators.1 == "[" { "[]" } else { "\n  ]" })?)
    }

    fn list(&mut self, key: &str, items: impl IntoIterator<Item: Serialize>) -> anyhow::Result<()> {
        self.list_with(key, |it| items.into_iter().try_for_each(|item| it.item(item)))
    }
}

fn at<'a, T>(
    survey: &'a Survey,
    (vantage, feed): (usize, Option<&'a str>),
    stream: Option<Stream>,
    rest: T,
) -> At<'a, T> {
    let on = stream.map(|(instance, group_addr)| On { group_addr, instance });
    let vantage = &survey.vantages[vantage];
    At { site: &vantage.site, recorder: &vantage.recorder, feed, on, rest }
}

fn gap_at<'a>(survey: &'a Survey, gap: &'a Ruled) -> At<'a, Gap<'a>> {
    let (row, vantages) = (&gap.row, &survey.vantages);
    let holder = |it: &usize| (&*vantages[*it].site, &*vantages[*it].recorder);
    let rest = Gap {
        port_role: row.port_role,
        reset_count: row.reset_count,
        era_index: row.era_index,
        missing_from: row.missing_from,
        missing_to: row.missing_to,
        missing_count: row.missing_count,
        unit: unit(survey.protocol((row.instance(), row.group_addr))),
        verdict: row.verdict,
        reason: row.reason,
        before_ts: row.before_ts,
        after_ts: row.after_ts,
        at_edge: gap.at_edge,
        clean: row.clean,
        admitted_recorder: row.admitted_recorder,
        unexplained_count: row.unexplained_count,
        interface_drops: row.interface_drops,
        host_evidence: &row.host_evidence,
        seen_at: gap.seen_at.iter().map(holder).collect(),
        absent_sites: &gap.absent,
        withholding_sites: &gap.withholding,
    };
    at(survey, (gap.vantage, Some(&row.feed)), Some((row.instance(), row.group_addr)), rest)
}

fn place<'a>(part: Part<'a>) -> (usize, Option<&'a str>) {
    (part.vantage, part.recording.feed.as_deref())
}

fn percentiles(distribution: &Distribution) -> Value {
    let shares = [("min", 0.0), ("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];
    shares.into_iter().map(|(name, share)| (name, distribution.quantile(share))).collect()
}

fn write_lines(doc: &mut Document<'_, impl Write>, survey: &Survey) -> anyhow::Result<()> {
    let (sets, none) = (survey.line_sets()?, &Standing::default());
    let lines = sets.iter().enumerate().flat_map(|(nth, set)| {
        set.lines.iter().map(move |line| {
            let Standing { lead, ties } = line.standing.unwrap_or(none);
            let rest = json!({
                "set": nth,
                "datagrams": line.instance.datagrams,
                "missing": line.instance.missing,
                "missing_after_arbitration": set.missing_after_arbitration,
                "first": lead.count(),
                "tied": ties,
                "lead_ns": percentiles(lead),
            });
            at(survey, (set.vantage, Some(line.feed)), Some(line.stream), rest)
        })
    });
    doc.list("lines", lines)?;
    doc.value("missing_after_arbitration", survey.missing_after_arbitration(&sets))
}

pub fn write(out: &mut impl Write, survey: &Survey, problems: &Problems) -> anyhow::Result<()> {
    let (mut doc, parts) = (Document { out, separators: ("{", "") }, survey.parts());
    doc.value("files", survey.total(|it| it.files.len() as u64))?;
    doc.value("packets", survey.total(|it| it.packets))?;
    doc.value("datagrams", survey.total(|it| it.traffic.total.datagrams))?;
    doc.value("untracked_datagrams", survey.total(|it| it.untracked))?;
    doc.value("unjudged_datagrams", survey.total(|it| it.unjudged))?;
    doc.value("corrupt_datagrams", survey.total(|it| it.flaws.corrupt))?;
    doc.value("start_ts", survey.span_ns().map(|(start, _)| start))?;
    doc.value("end_ts", survey.span_ns().map(|(_, end)| end))?;
    let recordings = parts.clone().map(|part| {
        let unnamed = part.recording.inputs.iter().filter(|it| it.stem().is_none());
        let paths: Value = unnamed.map(|it| it.path.to_string_lossy()).collect();
        at(survey, place(part), None, json!({ "files": part.reading.files.len(), "paths": paths }))
    });
    doc.list("recordings", recordings)?;
    let instances = parts.clone().flat_map(|part| {
        let present = part.reading.instances.iter().filter(|(_, it)| it.is_present());
        present.map(move |((feed, stream), counts)| {
            let protocol = survey.protocol(*stream);
            let rest = Numbered { protocol: protocol.name(), unit: unit(protocol), counts };
            at(survey, (part.vantage, Some(feed)), Some(*stream), rest)
        })
    });
    doc.list("instances", instances)?;
    write_lines(&mut doc, survey)?;
    doc.list_with("gaps", |doc| survey.each_gap(|gap| doc.item(gap_at(survey, &gap))))?;
    let losses = parts.clone().flat_map(|part| {
        part.reading.losses.iter().map(move |loss| at(survey, place(part), None, loss))
    });
    doc.list("losses", losses)?;
    let blind = parts.clone().flat_map(|part| {
        let span = |(from_ns, to_ns): &(u64, u64)| json!({ "from_ns": from_ns, "to_ns": to_ns });
        part.reading.blind.iter().map(move |it| at(survey, place(part), None, span(it)))
    });
    doc.list("blind", blind)?;
    let silences = survey.silences().into_iter().map(|it| {
        let heard_at = it.heard_at.map(|it| survey.name(it));
        let rest = json!({ "from_ns": it.span_ns.0, "to_ns": it.span_ns.1, "heard_at": heard_at });
        at(survey, place(it.part), Some(it.stream), rest)
    });
    doc.list("silences", silences)?;
    let eras = parts.clone().flat_map(|part| {
        part.reading.restarts.iter().map(move |era| {
            let rest = json!({
                "anchor_ts": era.anchor_ts,
                "anchor_seq": era.anchor_seq,
                "reset_count": era.reset_count,
            });
            at(
                survey,
                (part.vantage, Some(&era.feed)),
                Some((era.instance(), era.group_addr)),
                rest,
            )
        })
    });
    doc.list("new_eras", eras)?;
    let rates = parts.clone().map(|part| {
        let traffic = &part.reading.traffic;
        let rest = json!({
            "datagrams": traffic.total.datagrams,
            "payload_bytes": traffic.total.bytes,
            "peak_millisecond": traffic.peak_millisecond,
            "peak_second": traffic.peak_second,
        });
        at(survey, place(part), None, rest)
    });
    doc.list("rates", rates)?;
    let latency = parts.flat_map(|part| {
        part.reading.traffic.latency.iter().map(move |(source, it)| {
            let rest =
                json!({ "source_addr": source, "datagrams": it.count(), "ns": percentiles(it) });
            at(survey, place(part), None, rest)
        })
    });
    doc.list("latency", latency)?;
    let standings = survey.race.standings.iter().enumerate().filter(|_| survey.race.compared > 0);
    let standings = standings.map(|(vantage, Standing { lead, ties })| {
        let rest = json!({ "first": lead.count(), "tied": ties, "lead_ns": percentiles(lead) });
        at(survey, (vantage, None), None, rest)
    });
    doc.list("first_arrivals", standings)?;
    doc.list("warnings", warnings(survey, problems))?;
    doc.list("errors", problems.list())?;
    Ok(writeln!(doc.out, "\n}}")?)
}
