//! `dz-recorder venue`.

use std::process::ExitCode;

/// Record, derive and compare what a venue said
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
