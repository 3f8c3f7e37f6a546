//! `dz-recorder report`.

mod json;
mod prose;
mod survey;

use std::io::Write;
use std::process::ExitCode;

use super::inputs::{Inputs, Problems};
pub use survey::{Report, Survey};

/// Say what arrived, what did not, and whose fault it was
#[derive(clap::Args)]
#[command(after_help = "Give several sites' archives to tell a path's loss from the publisher's.

Examples:
  dz-recorder report /srv/completed
  dz-recorder report ams/ fra/ nyc/ --json
  dz-recorder report capture.pcap")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = Problems::default();
        let survey = Survey::of(&self.inputs, &problems)?;
        if survey.files > 0 {
            let (report, mut out) = (survey.report(), super::stdout());
            match self.json {
                true => json::write(&mut out, &report, &problems.list())?,
                false => report.write(&mut out)?,
            }
            out.flush()?;
        }
        Ok(problems.exit_code())
    }
}
