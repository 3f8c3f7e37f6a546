//! `dz-recorder venue`.

mod cat;
mod compare;
mod objects;
mod record;
#[cfg(feature = "rows")]
mod rows;

use std::process::ExitCode;

use dz_analysis::venue::{Adapter, JsonLines};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Record, derive and compare what a venue said
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  venue-client | dz-recorder venue record --feed tob --out /srv/venue
  dz-recorder venue rows /srv/venue/completed --out tables
  dz-recorder venue compare --venue /srv/venue/completed/tob /srv/completed/tob")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Record(record::Args),
    #[cfg(feature = "rows")]
    Rows(rows::Args),
    Compare(compare::Args),
    Cat(cat::Args),
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        self.run_with::<JsonLines>()
    }

    pub fn run_with<A>(self) -> anyhow::Result<ExitCode>
    where
        A: Adapter + Default + Serialize + DeserializeOwned,
    {
        match self.action {
            Action::Record(args) => args.run(),
            #[cfg(feature = "rows")]
            Action::Rows(args) => args.run::<A>(),
            Action::Compare(args) => args.run(A::default()),
            Action::Cat(args) => args.run(),
        }
    }
}
