//! The report as JSON, under the tables' column names.

use std::io::Write;
use std::net::Ipv4Addr;

use dz_analysis::cross_site::Piece;
use dz_schemas::{Reason, Time, Verdict};
use dz_wire::{ChannelInstance, Loss, PortRole};
use serde::{Serialize, Serializer};

use super::survey::{Instance, Report};

/// Written as it is produced, since there can be millions of items.
struct List<F>(F);

impl<F: Fn() -> I, I: Iterator<Item: Serialize>> Serialize for List<F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0())
    }
}

#[derive(Serialize)]
struct Document<'a, I, G, L> {
    files: u64,
    packets: u64,
    datagrams: u64,
    untracked_datagrams: u64,
    start_ts: Option<u64>,
    end_ts: Option<u64>,
    instances: I,
    gaps: G,
    losses: L,
    errors: &'a [String],
}

#[derive(Serialize)]
struct At<'a, T> {
    site: &'a str,
    recorder: &'a str,
    feed: Option<&'a str>,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct On<T> {
    group_addr: Ipv4Addr,
    #[serde(flatten)]
    instance: ChannelInstance,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize)]
struct Gap<'a> {
    port_role: PortRole,
    reset_count: u8,
    era_index: u32,
    missing_from: u64,
    missing_to: u64,
    missing_count: u64,
    verdict: Verdict,
    reason: Reason,
    before_ts: Time,
    after_ts: Time,
    clean: bool,
    admitted_recorder: u64,
    unexplained_count: Option<u64>,
    interface_drops: Option<u64>,
    seen_at: Vec<(&'a str, &'a str)>,
    absent_sites: &'a [std::sync::Arc<str>],
    withholding_sites: &'a [std::sync::Arc<str>],
}

pub fn write(out: &mut impl Write, report: &Report<'_>, errors: &[String]) -> anyhow::Result<()> {
    let survey = report.survey;
    let document = Document {
        files: survey.files,
        packets: survey.packets,
        datagrams: survey.datagrams,
        untracked_datagrams: report.untracked,
        start_ts: report.span_ns.map(|(start, _)| start),
        end_ts: report.span_ns.map(|(_, end)| end),
        instances: List(|| {
            report.instances.iter().map(|(&(vantage, feed, instance, group_addr), rest)| {
                at::<On<&Instance>>(report, vantage, Some(feed), On { group_addr, instance, rest })
            })
        }),
        gaps: List(|| report.gaps.iter().map(|piece| gap(report, piece))),
        losses: List(|| {
            survey
                .losses
                .iter()
                .map(|(vantage, feed, loss)| at::<&Loss>(report, *vantage, feed.as_deref(), loss))
        }),
        errors,
    };
    serde_json::to_writer_pretty(&mut *out, &document)?;
    Ok(writeln!(out)?)
}

fn at<'a, T>(report: &Report<'a>, vantage: usize, feed: Option<&'a str>, rest: T) -> At<'a, T> {
    let vantage = &report.survey.vantages[vantage];
    At { site: &vantage.site, recorder: &vantage.recorder, feed, rest }
}

fn gap<'a>(report: &Report<'a>, piece: &'a Piece<'a>) -> At<'a, On<Gap<'a>>> {
    let (gap, vantages) = (piece.gap, &report.survey.vantages);
    let rest = Gap {
        port_role: gap.port_role,
        reset_count: gap.reset_count,
        era_index: gap.era_index,
        missing_from: piece.missing_from,
        missing_to: piece.missing_to,
        missing_count: piece.count(),
        verdict: piece.reason.verdict(),
        reason: piece.reason,
        before_ts: gap.before_ts,
        after_ts: gap.after_ts,
        clean: gap.clean,
        admitted_recorder: gap.admitted_recorder,
        unexplained_count: gap.unexplained_count,
        interface_drops: gap.interface_drops,
        seen_at: piece
            .seen_at
            .iter()
            .map(|it| (&*vantages[*it].site, &*vantages[*it].recorder))
            .collect(),
        absent_sites: &piece.absent,
        withholding_sites: &piece.withholding,
    };
    at(
        report,
        piece.vantage,
        Some(&gap.feed),
        On { group_addr: gap.group_addr, instance: gap.instance(), rest },
    )
}
