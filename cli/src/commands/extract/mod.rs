//! `dz-recorder extract`.

use std::process::ExitCode;

/// Cut out, or merge, a capture
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
