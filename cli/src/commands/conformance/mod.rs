//! `dz-recorder conformance`.

use std::process::ExitCode;

/// Judge the publisher against the spec
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("not built yet")
    }
}
