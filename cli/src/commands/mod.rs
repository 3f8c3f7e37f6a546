//! The commands of `dz-recorder`.

mod book;
mod conformance;
mod demo;
mod extract;
mod hold;
mod init;
mod inputs;
mod manual;
mod record;
mod replay;
mod report;
#[cfg(feature = "rows")]
mod rows;
#[cfg(feature = "rows")]
mod schema;
mod sizing;
mod synth;
pub mod venue;
mod verify;

use std::process::ExitCode;

use clap::CommandFactory;

/// Records DoubleZero Edge multicast feeds, and says whose fault a loss was.
#[derive(clap::Parser)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    args_override_self = true
)]
#[command(after_help = "Examples:
  dz-recorder demo
  dz-recorder --config recorder.toml --check
  dz-recorder --config recorder.toml
  dz-recorder report /srv/completed")]
pub struct Cli {
    #[command(flatten)]
    record: record::Args,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    Demo(demo::Args),
    Report(report::Args),
    Conformance(conformance::Args),
    Extract(extract::Args),
    Replay(replay::Args),
    Init(init::Args),
    Venue(venue::Args),
    Verify(verify::Args),
    Book(book::Args),
    Sizing(sizing::Args),
    #[cfg(feature = "rows")]
    Rows(rows::Args),
    #[cfg(feature = "rows")]
    Schema(schema::Args),
    Hold(hold::Args),
    Synth(synth::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

impl Cli {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self.command {
            None => self.record.run(),
            Some(Command::Demo(args)) => args.run(),
            Some(Command::Report(args)) => args.run(),
            Some(Command::Conformance(args)) => args.run(),
            Some(Command::Extract(args)) => args.run(),
            Some(Command::Replay(args)) => args.run(),
            Some(Command::Init(args)) => args.run(),
            Some(Command::Venue(args)) => args.run(),
            Some(Command::Manual(args)) => args.run(Self::command()),
            Some(Command::Verify(args)) => args.run(),
            #[cfg(feature = "rows")]
            Some(Command::Rows(args)) => args.run(),
            #[cfg(feature = "rows")]
            Some(Command::Schema(args)) => args.run(),
            Some(Command::Book(args)) => args.run(),
            Some(Command::Sizing(args)) => args.run(),
            Some(Command::Hold(args)) => args.run(),
            Some(Command::Synth(args)) => args.run(),
        }
    }
}
