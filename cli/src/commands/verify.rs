//! `dz-recorder verify`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use dz_storage::{Found, Verified};
use rayon::prelude::*;

use super::inputs::{exit_code, told_problems};
use crate::text::{Progress, counted, plain};

const LISTED_AT_ONCE: usize = 1024;

/// Check digests, framing and manifests
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  dz-recorder verify /srv/completed\n  dz-recorder verify capture.pcapng.gz"
)]
pub struct Args {
    /// Objects, any pcap or pcapng files, directories of either, pipes, or - for stdin
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (mut found, problems) = (Found::default(), told_problems());
        let files = found.files(&self.paths);
        problems.skipped(std::mem::take(&mut found.skipped));
        found.errors.iter().for_each(|error| problems.add(error));
        for manifest in &found.unpaired {
            problems.add(format_args!("{}: its object is missing", manifest.display()));
        }
        let size = |path: &PathBuf| path.metadata().map_or(0, |it| it.len());
        Progress::expect(files.par_iter().map(size).sum());
        let mut out = crate::text::stdout();
        for files in files.chunks(LISTED_AT_ONCE) {
            let progress = Progress::shown();
            let check = |path| Verified::of(path, progress.counter()).map(describe);
            let outcomes: Vec<_> = files.par_iter().with_max_len(1).map(|it| check(it)).collect();
            drop(progress);
            for (path, outcome) in files.iter().zip(outcomes) {
                match outcome {
                    Ok(what) => writeln!(out, "ok {}: {what}", plain(&path.to_string_lossy()))?,
                    Err(error) => problems.add(error),
                }
            }
            out.flush()?;
        }
        let failed = counted(problems.list().len() as u64, "problem");
        writeln!(out, "{} checked, {failed}", counted(files.len() as u64, "file"))?;
        out.flush()?;
        Ok(exit_code(&problems))
    }
}

fn describe(Verified { packets, section, manifest }: Verified) -> String {
    let checked = match (manifest, section.identity) {
        (Some(manifest), _) if manifest.recovered => "digest and manifest agree; recovered",
        (Some(_), _) => "digest and manifest agree",
        (None, Some(_)) => "framing only, since its manifest is not beside it",
        (None, None) => "framing only",
    };
    format!("{packets} packets, {checked}")
}
