//! `dz-recorder demo`: one faulty feed, two sites, and the verdicts.

mod live;
mod script;

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::ensure;
use dz_query::Scope;
use dz_query::report::Survey;
use dz_schemas::Verdict;
use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::Datagram;
use dz_wire::synth::{Content, Fault, Plan, Publisher};

use super::inputs::{Inputs, Narrowing, exit_code, told_problems};
use super::report::Report;
use crate::text::say;
use script::{FEED, FROZEN, PATH_LOSS, SITES, is_among};

const COUNT: u64 = 12_000;
const STEP_NS: u64 = 250_000;
/// Marks a directory as one that a demonstration made, and the next may empty.
const MARKER: &str = ".dz-recorder-demo";
const PAGE: &str = "report.html";
const TABLES: &str = "tables";
const MERGED: &str = "merged.pcapng";

/// Publish a faulty feed, record it at two sites and judge it, with no set-up
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  dz-recorder demo\n  dz-recorder demo --out /tmp/demo")]
pub struct Args {
    /// Where the archives, the page and the rows go
    #[arg(long, value_name = "DIR", default_value = "demo-output")]
    out: PathBuf,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        prepare(&self.out)?;
        let plan = Plan {
            faults: vec![Fault::SequenceGap, Fault::Duplicate, Fault::ReorderedPair, Fault::Reset],
            content: Content::Quotes(3),
            start_ns: dz_runtime::wall_ns(),
            step_ns: STEP_NS,
            ..Plan::new(COUNT)
        };
        let mut publisher = Publisher::new(plan.clone());
        let live = live::networks().and_then(|networks| {
            say("Publishing for 3 s to two recorders, each in a private network...");
            live::record(networks, &mut publisher, &self.out)
        });
        if let Err(why) = live {
            say(&format!(
                "Nothing can be recorded live here, so this runs from files instead: {why:#}"
            ));
            prepare(&self.out)?;
            publisher = Publisher::new(plan);
            write_files(&mut publisher, &self.out)?;
        }

        let (problems, mut out) = (told_problems(), crate::text::stdout());
        let archives = SITES.map(|site| completed(&self.out, site));
        let inputs = Inputs::from(dz_query::Inputs::at(archives.to_vec()));
        let survey = Survey::of(&inputs, &Scope::ALL, &problems)?;
        let (report, page) =
            (Report::of(&survey, &Narrowing::default(), &problems)?, self.out.join(PAGE));
        report.write_page(&page, &inputs)?;
        #[cfg(feature = "rows")]
        let rows =
            super::rows::Args::all(inputs, self.out.join(TABLES)).write_tables(&problems)?.rows;
        let skipped = publisher.injected()[0];
        let skipped = skipped.sequence..skipped.sequence + skipped.missing;
        let [first, second] = SITES;
        writeln!(out, "\nInjected:")?;
        writeln!(out, "  the path to {second} lost {}-{}", PATH_LOSS.start, PATH_LOSS.end - 1)?;
        writeln!(
            out,
            "  the publisher skipped {}-{}, and later sent a duplicate, swapped a pair and reset",
            skipped.start,
            skipped.end - 1
        )?;
        writeln!(
            out,
            "  the recorder at {first} was frozen from {} to {}, so its ring overflowed\n",
            FROZEN.start, FROZEN.end
        )?;
        report.write(&mut out)?;
        writeln!(out, "\nThe page to send back: {}", page.display())?;
        #[cfg(feature = "rows")]
        writeln!(
            out,
            "The rows, as Parquet:  {} ({} in {})",
            self.out.join(TABLES).display(),
            crate::text::counted(rows.values().sum(), "row"),
            crate::text::counted(rows.len() as u64, "table"),
        )?;
        let ([first, second], merged) = (archives.map(word), word(self.out.join(MERGED)));
        writeln!(out, "\nTry:")?;
        writeln!(out, "  dz-recorder report {second}")?;
        writeln!(out, "  dz-recorder extract {first} {second} --merge -o {merged}")?;
        writeln!(out, "  dz-recorder book {first} --depth 1")?;
        out.flush()?;
        ensure!(matches(&report, &skipped), "the verdicts are not what was injected");
        Ok(exit_code(&problems))
    }
}

fn completed(out: &Path, site: &str) -> PathBuf {
    out.join(site).join("completed")
}

/// As a shell takes it.
fn word(path: PathBuf) -> String {
    let text = path.to_string_lossy();
    match text.chars().all(|it| it.is_alphanumeric() || "/._-".contains(it)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn prepare(out: &Path) -> anyhow::Result<()> {
    let made = || SITES.iter().chain(&[TABLES, PAGE]).map(|name| out.join(name));
    for old in made().filter(|it| out.join(MARKER).exists() && it.exists()) {
        if old.is_dir() { fs_err::remove_dir_all(old)? } else { fs_err::remove_file(old)? }
    }
    fs_err::create_dir_all(out)?;
    for taken in made() {
        ensure!(
            !taken.exists(),
            "{} exists, and is not a demonstration's; choose another --out",
            taken.display()
        );
    }
    Ok(fs_err::write(out.join(MARKER), "")?)
}

/// Whether this falls in `range` of the publisher's first era.
fn write_files(publisher: &mut Publisher, out: &Path) -> anyhow::Result<()> {
    let open = |site| {
        ArchiveWriter::new(
            &completed(out, site).join(FEED),
            ObjectHeader { feed: FEED.into(), ..ObjectHeader::synthetic(site) },
        )
    };
    let (mut first, mut second, mut drops) = (open(SITES[0])?, open(SITES[1])?, 0);
    while let Some(datagram) = publisher.next_datagram() {
        let arriving = |latency_ns| Datagram { recv_ns: datagram.recv_ns + latency_ns, ..datagram };
        // The ring holds the first part of what comes while its reader is frozen.
        if is_among(&datagram, &(FROZEN.start + 600..FROZEN.end)) {
            drops += 1;
        } else {
            first.datagram(&Datagram {
                drops_before: std::mem::take(&mut drops),
                ..arriving(40_000)
            })?;
        }
        if !is_among(&datagram, &PATH_LOSS) {
            second.datagram(&arriving(90_000))?;
        }
    }
    first.rotate().and(second.rotate())?;
    Ok(())
}

fn matches(report: &Report<'_>, skipped: &Range<u64>) -> bool {
    let numbers = |verdict| {
        let gaps = report.worst().iter().filter(move |gap| gap.row.verdict == verdict);
        gaps.map(|gap| gap.row.missing_from..gap.row.missing_to + 1).collect::<Vec<_>>()
    };
    numbers(Verdict::Path) == [PATH_LOSS]
        && numbers(Verdict::Publisher) == [skipped.clone(), skipped.clone()]
        && numbers(Verdict::Recorder).iter().any(|it| FROZEN.contains(&it.start))
        && numbers(Verdict::Unverifiable).is_empty()
}
