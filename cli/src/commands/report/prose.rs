//! The report for a person: the answer first, and one screen however much there is.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use dz_analysis::cross_site::Piece;
use dz_schemas::Reason;
use dz_storage::format_time;
use dz_wire::Cause;

use super::survey::Report;
use crate::text::{counted, number, plain, table};

const INSTANCES_SHOWN: usize = 12;
const GAPS_SHOWN: usize = 10;

impl Report<'_> {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        self.write_answer(out)?;
        self.write_instances(out)?;
        self.write_gaps(out)
    }

    fn write_answer(&self, out: &mut impl Write) -> io::Result<()> {
        let survey = self.survey;
        let (packets, files) = (counted(survey.packets, "packet"), counted(survey.files, "file"));
        let Some((start_ns, end_ns)) = self.span_ns else {
            return writeln!(out, "No feed datagrams, among {packets} in {files}.");
        };
        let (datagrams, vantages) = (
            counted(survey.datagrams, "datagram"),
            counted(survey.vantages.len() as u64, "vantage"),
        );
        writeln!(out, "{datagrams} at {vantages}, among {packets} in {files},")?;
        writeln!(out, "from {} to {}.", format_time(start_ns), format_time(end_ns))?;

        let mut by_reason = BTreeMap::<Reason, (u64, u64)>::new();
        for piece in &self.gaps {
            let (missing, gaps) = by_reason.entry(piece.reason).or_default();
            (*missing, *gaps) = (missing.saturating_add(piece.count()), *gaps + 1);
        }
        match by_reason.values().map(|(missing, _)| *missing).fold(0, u64::saturating_add) {
            0 => writeln!(out, "\nNo sequence number is missing.")?,
            missing => {
                writeln!(
                    out,
                    "\n{} missing, in {}:",
                    counted(missing, "datagram"),
                    counted(self.gaps.len() as u64, "gap")
                )?;
                let row = |(reason, (missing, gaps)): (Reason, _)| {
                    [
                        reason.verdict().to_string(),
                        number(missing),
                        number(gaps),
                        reason.meaning().into(),
                    ]
                };
                writeln!(
                    out,
                    "{}",
                    table(
                        ["verdict", ">missing", ">gaps", "because"],
                        by_reason.into_iter().map(row)
                    )
                )?;
            }
        }
        let losses = || survey.losses.iter().map(|(.., loss)| loss);
        let drops = losses().map(|loss| loss.capture_drops()).fold(0, u64::saturating_add);
        let blind = losses().filter(|loss| loss.cause == Cause::Blind).count() as u64;
        if drops > 0 || blind > 0 {
            writeln!(
                out,
                "The recorders declare {} and {}.",
                counted(drops, "drop"),
                counted(blind, "blind interval")
            )?;
        }
        if self.instances.values().any(|it| it.shared_counter) {
            writeln!(
                out,
                "Ports marked * are numbered from one counter. Their gaps are listed once."
            )?;
        }
        if self.untracked > 0 {
            writeln!(
                out,
                "{} were not judged: there are too many channel instances.",
                counted(self.untracked, "datagram")
            )?;
        }
        Ok(())
    }

    fn write_instances(&self, out: &mut impl Write) -> io::Result<()> {
        let mut shown: Vec<_> = self.instances.iter().collect();
        shown.sort_by_key(|(_, it)| Reverse((it.missing, it.datagrams)));
        shown.truncate(INSTANCES_SHOWN);
        shown.sort_by_key(|(key, _)| *key);
        let rows = shown.iter().map(|&(&(vantage, feed, instance, _), it)| {
            [
                self.survey.name(vantage),
                feed.into(),
                instance.source_addr.to_string(),
                instance.channel_id.to_string(),
                format!("{}{}", instance.dst_port, if it.shared_counter { "*" } else { "" }),
                number(it.datagrams),
                number(it.missing),
                number(it.duplicates),
                number(it.reordered + it.late),
                number(it.eras),
            ]
        });
        let headings = [
            "site",
            "feed",
            "source",
            ">channel",
            "port",
            ">datagrams",
            ">missing",
            ">duplicates",
            ">reordered",
            ">eras",
        ];
        section(
            out,
            "Channel instances",
            (shown.len(), self.instances.len()),
            table(headings, rows),
        )
    }

    fn write_gaps(&self, out: &mut impl Write) -> io::Result<()> {
        let mut shown: Vec<_> = self.gaps.iter().collect();
        shown.sort_by_key(|piece| Reverse(piece.count()));
        shown.truncate(GAPS_SHOWN);
        shown.sort_by_key(|piece| piece.gap.after_ts);
        let rows = shown.iter().map(|piece| {
            let gap = piece.gap;
            [
                format_time(gap.before_ts.0 / 1000 * 1000),
                self.survey.name(piece.vantage),
                format!("{}/{}:{}", gap.source_addr, gap.channel_id, gap.dst_port),
                format!("{}-{}", piece.missing_from, piece.missing_to),
                number(piece.count()),
                piece.reason.verdict().to_string(),
                self.evidence(piece),
            ]
        });
        let headings =
            ["after", "site", "source/channel:port", "numbers", ">missing", "verdict", "evidence"];
        section(out, "Gaps", (shown.len(), self.gaps.len()), table(headings, rows))
    }

    pub fn evidence(&self, piece: &Piece<'_>) -> String {
        let gap = piece.gap;
        let holders: Vec<_> = piece.seen_at.iter().map(|it| self.survey.name(*it)).collect();
        let overruns = gap.interface_drops.unwrap_or(0);
        let facts = [
            (piece.reason == Reason::Blind).then(|| "blind".to_owned()),
            (gap.admitted_recorder > 0)
                .then(|| format!("{} declared", counted(gap.admitted_recorder, "drop"))),
            (overruns > 0).then(|| counted(overruns, "interface drop")),
            (!holders.is_empty()).then(|| format!("held by {}", holders.join(", "))),
            (!piece.absent.is_empty())
                .then(|| format!("also missed at {}", piece.absent.join(", "))),
            (!piece.withholding.is_empty())
                .then(|| format!("{} cannot say", piece.withholding.join(", "))),
        ];
        let facts: Vec<_> = facts.into_iter().flatten().collect();
        if facts.is_empty() {
            <&str>::from(piece.reason).replace('_', " ")
        } else {
            facts.join("; ")
        }
    }
}

fn section(
    out: &mut impl Write,
    title: &str,
    (shown, all): (usize, usize),
    body: impl std::fmt::Display,
) -> io::Result<()> {
    match shown {
        0 => Ok(()),
        _ if shown == all => writeln!(out, "\n{}:\n{body}", plain(title)),
        _ => writeln!(
            out,
            "\n{title}, the worst {shown} of {} (--json lists all):\n{body}",
            number(all as u64)
        ),
    }
}
