//! Reads the inputs, and works out everything that a report states.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dz_analysis::cross_site::{Piece, Vantage, compare};
use dz_analysis::loss::{Findings, LossFold};
use dz_storage::Recording;
use dz_wire::{ChannelInstance, Datagram, Ending, Loss, Note, Observer, Source};
use rayon::prelude::*;
use serde::Serialize;

use crate::commands::inputs::{Inputs, Problems};

/// Declared losses that are listed for each recording. Beyond this, the last of a cause widens.
const LOSSES_MAX: usize = 10_000;

/// What was read.
#[derive(Default)]
pub struct Survey {
    pub files: u64,
    pub packets: u64,
    pub datagrams: u64,
    pub vantages: Vec<Vantage>,
    /// Each with its vantage's index and its feed.
    pub losses: Vec<(usize, Option<String>, Loss)>,
}

/// One channel instance at one vantage.
#[derive(Default, Serialize)]
pub struct Instance {
    pub datagrams: u64,
    pub missing: u64,
    pub gaps: u64,
    pub duplicates: u64,
    pub reordered: u64,
    pub late: u64,
    pub eras: u64,
    pub shared_counter: bool,
}

pub type InstanceKey<'a> = (usize, &'a str, ChannelInstance, Ipv4Addr);

pub struct Report<'a> {
    pub survey: &'a Survey,
    pub instances: BTreeMap<InstanceKey<'a>, Instance>,
    /// In order of time.
    pub gaps: Vec<Piece<'a>>,
    /// The least and greatest receive time.
    pub span_ns: Option<(u64, u64)>,
    /// Datagrams of instances beyond the cap.
    pub untracked: u64,
}

#[derive(Default)]
struct Reader {
    fold: LossFold,
    datagrams: u64,
    losses: Vec<Loss>,
}

impl Observer for Reader {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        self.datagrams += 1;
        self.fold.datagram(datagram);
    }

    fn note(&mut self, note: &Note) {
        self.fold.note(note);
        let Note::Loss { loss, .. } = note else { return };
        let full = self.losses.len() >= LOSSES_MAX;
        match self.losses.iter_mut().rev().take_while(|_| full).find(|it| it.cause == loss.cause) {
            Some(latest) => latest.absorb(loss),
            None => self.losses.push(*loss),
        }
    }

    fn end(&mut self, ending: Ending) {
        self.fold.end(ending);
    }
}

impl Survey {
    pub fn of(inputs: &Inputs, problems: &Problems) -> anyhow::Result<Self> {
        let recordings = inputs.find(problems);
        let read = |recording: &Recording| {
            let mut reader = Reader::default();
            let packets = inputs.read(recording, problems, |_, opened| {
                reader.fold.open(&opened.opening);
                let outcome = opened.file.drain(&mut reader);
                reader.fold.close();
                Ok(outcome?)
            })?;
            reader.fold.finish();
            Ok((packets, reader))
        };
        let readers: Vec<_> = recordings.par_iter().map(read).collect::<anyhow::Result<_>>()?;
        let mut survey = Self::default();
        for (recording, (packets, reader)) in recordings.iter().zip(readers) {
            let (site, recorder) = (&*recording.identity.site, &*recording.identity.recorder);
            // One vantage's recordings are found next to each other.
            if survey
                .vantages
                .last()
                .is_none_or(|it| (&*it.site, &*it.recorder) != (site, recorder))
            {
                let (site, recorder) = (site.into(), recorder.into());
                survey.vantages.push(Vantage { site, recorder, findings: Findings::default() });
            }
            let index = survey.vantages.len() - 1;
            survey.vantages[index].findings.append(reader.fold.findings);
            survey
                .losses
                .extend(reader.losses.into_iter().map(|it| (index, recording.feed.clone(), it)));
            survey.files += recording.inputs.len() as u64;
            survey.packets += packets;
            survey.datagrams += reader.datagrams;
        }
        Ok(survey)
    }

    pub fn report(&self) -> Report<'_> {
        let mut gaps = compare(&self.vantages);
        gaps.sort_by_key(|piece| (piece.gap.after_ts, piece.vantage));
        let mut report =
            Report { survey: self, instances: BTreeMap::new(), gaps, span_ns: None, untracked: 0 };
        for (index, Vantage { findings, .. }) in self.vantages.iter().enumerate() {
            for row in &findings.coverage {
                let it = report
                    .instances
                    .entry((index, &row.feed, row.instance(), row.group_addr))
                    .or_default();
                it.datagrams += row.datagram_count;
                it.duplicates += row.duplicate_count;
                it.reordered += row.reordered_count;
                it.late += row.late_count;
                it.shared_counter |= row.shared_counter;
                let (start, end) = report.span_ns.unwrap_or((u64::MAX, 0));
                report.span_ns = Some((start.min(row.start_ts.0), end.max(row.end_ts.0)));
            }
            let objects =
                findings.coverage.chunk_by(|a, b| (a.start_ts, a.end_ts) == (b.start_ts, b.end_ts));
            report.untracked +=
                objects.filter_map(|rows| rows.last()).map(|it| it.untracked_count).sum::<u64>();
            for row in findings.eras.iter().filter(|row| !row.continuation) {
                report
                    .instances
                    .entry((index, &row.feed, row.instance(), row.group_addr))
                    .or_default()
                    .eras += 1;
            }
            for row in &findings.gaps {
                let it = report
                    .instances
                    .entry((index, &row.feed, row.instance(), row.group_addr))
                    .or_default();
                (it.missing, it.gaps) = (it.missing.saturating_add(row.missing_count), it.gaps + 1);
            }
        }
        report
    }

    /// A vantage as people call it: by its site, unless that has several.
    pub fn name(&self, vantage: usize) -> String {
        let Vantage { site, recorder, .. } = &self.vantages[vantage];
        let alone = self.vantages.iter().filter(|it| it.site == *site).count() == 1;
        if alone { site.to_string() } else { format!("{site}/{recorder}") }
    }
}
