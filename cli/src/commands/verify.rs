//! `dz-recorder verify`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use dz_storage::{Found, Verified, verify};
use rayon::prelude::*;

use super::inputs::Problems;
use crate::text::{counted, plain};

/// Check digests, framing and manifests
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  dz-recorder verify /srv/completed\n  dz-recorder verify capture.pcapng.gz"
)]
pub struct Args {
    /// Objects, directories of them, or any pcap or pcapng files
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (mut found, problems) = (Found::default(), Problems::default());
        let files = found.files(&self.paths);
        found.errors.iter().for_each(|error| problems.add(error));
        for manifest in &found.unpaired {
            problems.add(format_args!("{}: its object is missing", manifest.display()));
        }
        let outcomes: Vec<_> = files.par_iter().map(|path| verify(path).map(describe)).collect();
        let mut out = super::stdout();
        for (path, outcome) in files.iter().zip(outcomes) {
            match outcome {
                Ok(what) => writeln!(out, "ok {}: {what}", plain(&path.to_string_lossy()))?,
                Err(error) => problems.add(error),
            }
        }
        let failed = counted(problems.list().len() as u64, "problem");
        writeln!(out, "{} checked, {failed}", counted(files.len() as u64, "file"))?;
        out.flush()?;
        Ok(problems.exit_code())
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
