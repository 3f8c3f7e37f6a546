//! `dz-recorder rows`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use dz_analysis::{Deriver, MarketData};
use dz_query::{Problems, Totals, Unit, UnitNames};
use dz_sinks::{FileFormat, Files, RowSink};
use dz_storage::Recording;
use rayon::prelude::*;
use strum::VariantNames;

use super::inputs::{Inputs, exit_code, told_problems};
use crate::text::{number, table};

/// Write the tables as Parquet or JSON Lines files, with no config
#[derive(clap::Args)]
#[command(after_help = "Each table is a directory, DIR/<table>/, with a file for each input. \
Running it again replaces them.

Examples:
  dz-recorder rows /srv/completed --out tables
  dz-recorder rows capture.pcap --out tables --format jsonl")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Where the tables go
    #[arg(short, long, value_name = "DIR")]
    out: PathBuf,
    #[arg(long, default_value_t, value_parser = PossibleValuesParser::new(FileFormat::VARIANTS).try_map(|it| it.parse::<FileFormat>()))]
    format: FileFormat,
    /// Also write event, instrument and book_top
    #[arg(long)]
    market_data: bool,
    /// Give each level or order of a snapshot an event too
    #[arg(long, requires = "market_data")]
    persist_snapshot_levels: bool,
}

impl Args {
    /// Every table, as Parquet.
    pub fn all(inputs: Inputs, out: PathBuf) -> Self {
        let format = FileFormat::default();
        Self { inputs, out, format, market_data: true, persist_snapshot_levels: false }
    }

    pub fn write_tables(&self, problems: &Problems) -> anyhow::Result<Totals> {
        let files = Files { dir: self.out.clone(), format: self.format };
        files.check()?;
        let (recordings, mut totals) = (self.inputs.find(problems), Totals::default());
        let written: Vec<_> = recordings
            .par_iter()
            .map(|it| self.write(it, &files, problems))
            .collect::<anyhow::Result<_>>()?;
        written.iter().for_each(|it| totals.add(it));
        Ok(totals)
    }

    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = told_problems();
        let (totals, mut out) = (self.write_tables(&problems)?, crate::text::stdout());
        let row =
            |(name, rows): (&str, u64)| [self.out.join(name).display().to_string(), number(rows)];
        match totals.rows {
            none if none.is_empty() => writeln!(out, "No feed datagrams, so no rows.")?,
            rows => writeln!(out, "{}", table(["table", ">rows"], rows.into_iter().map(row)))?,
        }
        super::sizing::write_refusals(&mut out, &totals.refusals)?;
        out.flush()?;
        Ok(exit_code(&problems))
    }

    fn write(
        &self,
        recording: &Recording,
        files: &Files,
        problems: &Problems,
    ) -> anyhow::Result<Totals> {
        let names = UnitNames::of(&recording.identity, recording.feed.as_deref());
        let (mut deriver, mut totals) = (Deriver::default(), Totals::default());
        let snapshot_levels = self.persist_snapshot_levels;
        deriver.set_market_data(
            self.market_data.then_some(MarketData { magic: None, snapshot_levels }),
        );
        let (mut tail, mut files_read) = (names.tail(), 0);
        self.inputs.read(recording, problems, |input, opened| {
            tail = names.tail_after(input);
            // Nothing but their order tells a rotated capture's files apart.
            let name = match files_read {
                1.. if input.section.identity.is_none() => names.part(files_read),
                _ => names.object(input),
            };
            files_read += 1;
            let mut unit = Unit::new(files, &name, &drop);
            let read = unit.derive(&mut deriver, opened);
            totals.add(&unit.finish()?);
            Ok(read?)
        })?;
        let mut unit = Unit::new(files, &tail, &drop);
        unit.derive_tail(&mut deriver);
        totals.add(&unit.finish()?);
        Ok(totals)
    }
}
