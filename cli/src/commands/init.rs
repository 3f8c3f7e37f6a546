//! `dz-recorder init`.

use std::process::ExitCode;

/// Print a config for the traffic seen
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
