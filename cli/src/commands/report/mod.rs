//! `dz-recorder report`.

mod account;
mod html;
mod json;
mod prose;
mod tables;
mod warnings;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use dz_query::report::Survey;

use super::inputs::{Inputs, Narrowing, exit_code, told_problems};
pub use account::Report;

/// Say what arrived, what did not, and whose fault it was
#[derive(clap::Args)]
#[command(after_help = "Give several sites' archives to tell a path's loss from the publisher's.

Examples:
  dz-recorder report /srv/completed
  dz-recorder report ams/ fra/ --from 2027-01-15T14:01:00Z --to 2027-01-15T14:03:00Z
  dz-recorder report ams/ fra/ --html incident.html
  dz-recorder report --site ams=ams-tap/ --site fra=fra-tap/ --protocol mdp3
  dz-recorder report capture.pcap --json")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    #[command(flatten)]
    narrowing: Narrowing,
    /// Print everything, as JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with plots, conformance and digests
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let problems = told_problems();
        self.html.as_deref().map_or(Ok(()), html::check_path)?;
        let survey = Survey::of(&self.inputs, &self.narrowing.scope()?, &problems)?;
        if survey.recordings.is_empty() && !problems.list().is_empty() {
            return Ok(exit_code(&problems));
        }
        let mut out = crate::text::stdout();
        if self.html.is_some() || !self.json {
            let report = Report::of(&survey, &self.narrowing, &problems)?;
            // The page comes first, so that a closed pipe does not cost it.
            if let Some(path) = &self.html {
                report.write_page(path, &self.inputs)?;
            }
            if !self.json {
                report.write(&mut out)?;
            }
        }
        if self.json {
            json::write(&mut out, &survey, &problems)?;
        }
        out.flush()?;
        Ok(exit_code(&problems))
    }
}
