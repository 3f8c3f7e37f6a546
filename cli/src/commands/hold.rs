//! `dz-recorder hold`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use dz_storage::staging::{Hold, Holds};
use dz_storage::{format_time, parse_time};

use crate::config::recorder::RecorderConfig;
use crate::text::{counted, table};

/// Keep an incident's objects from eviction, release them, or list what is held
#[derive(clap::Args)]
#[command(
    after_help = "Holds are files in the staging directory, so the recorder need not be running. \
With no range, the holds are listed.

Examples:
  dz-recorder hold --config recorder.toml --from 2027-01-15T14:00:00Z --to 2027-01-15T14:05:00Z
  dz-recorder hold --config recorder.toml --release ID"
)]
pub struct Args {
    /// The recorder's TOML file
    #[arg(long, value_name = "PATH")]
    config: PathBuf,
    /// RFC 3339, or Unix nanoseconds
    #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "to")]
    from: Option<u64>,
    #[arg(long, value_name = "TIME", value_parser = parse_time, requires = "from")]
    to: Option<u64>,
    /// Only this feed's objects
    #[arg(long, requires = "from")]
    feed: Option<String>,
    /// Release the hold with this id, or with no id the one that --from and --to name
    #[arg(long, value_name = "ID", num_args = 0..=1, default_missing_value = "")]
    release: Option<String>,
    /// List the holds
    #[arg(long, conflicts_with_all = ["from", "release"])]
    list: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (file, config) = RecorderConfig::read(&self.config)?;
        config.check_archive(&file)?;
        let settings = config.settings()?;
        let (archive, mut out) = (&settings.archive, crate::text::stdout());
        let holds = Holds::new(&archive.staging_dir);
        let hold =
            self.from.zip(self.to).map(|(from_ns, to_ns)| Hold { from_ns, to_ns, feed: self.feed });
        match (self.release, hold) {
            (Some(id), hold) => {
                let id = hold.filter(|_| id.is_empty()).map_or(id, |hold| hold.id());
                ensure!(holds.release(&id)?, "there is no hold {id:?}; list them with --list");
                writeln!(out, "released {id}")?;
            }
            (None, Some(hold)) => {
                let feeds: Vec<_> =
                    settings.feeds.iter().map(|it| (it.spec.clone(), archive.dirs(it))).collect();
                let (objects, bytes) = holds.place(&hold, &feeds, archive.staging_max)?;
                writeln!(
                    out,
                    "hold {} keeps {} ({})",
                    hold.id(),
                    counted(objects, "object"),
                    counted(bytes, "byte")
                )?;
            }
            (None, None) => {
                let row = |hold: Hold| {
                    [
                        hold.id(),
                        format_time(hold.from_ns),
                        format_time(hold.to_ns),
                        hold.feed.unwrap_or("all".into()),
                    ]
                };
                match holds.list()? {
                    none if none.is_empty() => writeln!(out, "no holds")?,
                    all => writeln!(
                        out,
                        "{}",
                        table(["id", "from", "to", "feed"], all.into_iter().map(row))
                    )?,
                }
            }
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}
