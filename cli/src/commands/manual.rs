//! `dz-recorder manual`.

use std::process::ExitCode;

/// Write man pages and shell completions
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
