//! `dz-recorder replay`.

use std::process::ExitCode;

/// Send a capture
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
