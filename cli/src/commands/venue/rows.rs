//! `dz-recorder venue rows`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dz_analysis::venue::{Adapter, Derived, Refusals};
use dz_query::venue::Progress;
use dz_query::{Totals, Unit, UnitNames};
use dz_schemas::VENUE_TABLES;
use dz_sinks::{Block, FileFormat, Files, RowSink};
use dz_storage::durable;
use dz_storage::venue::{Header, Object, Recording};
use dz_wire::Identity;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::objects;
use crate::commands::inputs::{exit_code, told_problems};
use crate::config::Document;
use crate::config::destination::{ClickHouseConfig, Destination, FilesConfig, endpoint_problem};
use crate::logging;
use crate::text::{counted, number, table};

/// Derive venue_book_top and venue_object, into files or ClickHouse
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("sink").args(["out", "endpoint", "config"]).required(true))]
#[command(after_help = "Deriving an object again replaces its rows. The password is read from \
the file that DZ_LOADER_CLICKHOUSE_PASSWORD_FILE names.

Examples:
  dz-recorder venue rows /srv/venue/completed --out tables
  dz-recorder venue rows /srv/venue/completed --endpoint http://127.0.0.1:8123
  dz-recorder venue rows /srv/venue/completed --config loader.toml --state /srv/venue/rows.state")]
pub struct Args {
    /// Upstream-message objects, or directories of them
    #[arg(value_name = "INPUT", required = true)]
    paths: Vec<PathBuf>,
    /// Write files, under DIR/<table>/
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Of the files
    #[arg(long, default_value_t, conflicts_with_all = ["endpoint", "config"], value_parser = PossibleValuesParser::new(FileFormat::VARIANTS).try_map(|it| it.parse::<FileFormat>()))]
    format: FileFormat,
    /// Write to the ClickHouse server with this HTTP address
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// On that server
    #[arg(long, value_name = "NAME", default_value = "recorder", conflicts_with_all = ["out", "config"])]
    database: String,
    /// An account that may insert
    #[arg(long, default_value = "default", conflicts_with_all = ["out", "config"])]
    user: String,
    /// Write where this file's [clickhouse] or [files] table says
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// Keep listings and books in this file, and derive only the objects that follow the last run's
    #[arg(long, value_name = "PATH")]
    state: Option<PathBuf>,
    /// Name the feed this way, whatever the objects say
    #[arg(long)]
    feed: Option<String>,
}

#[derive(Deserialize)]
struct AnyFile {
    clickhouse: Option<ClickHouseConfig>,
    files: Option<FilesConfig>,
}

/// Collects several objects' blocks, since a server is slowed by many small inserts.
struct Poster<'a> {
    sink: &'a dyn RowSink,
    blocks: RefCell<Vec<Block>>,
    failure: RefCell<Option<anyhow::Error>>,
}

impl Poster<'_> {
    fn add(&self, more: Vec<Block>, min_rows: u64) {
        let (mut blocks, mut failure) = (self.blocks.borrow_mut(), self.failure.borrow_mut());
        blocks.extend(more);
        if failure.is_none() && blocks.iter().map(|it| it.rows).sum::<u64>() >= min_rows {
            let pause = |wait| {
                std::thread::sleep(wait);
                true
            };
            *failure = self.sink.post(&mut blocks, &pause).err();
            blocks.clear();
        }
    }

    fn check(&self) -> anyhow::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

#[derive(Default)]
struct DerivedTotals {
    totals: Totals,
    objects: u64,
    messages: u64,
    unused: Refusals,
}

impl DerivedTotals {
    fn add(&mut self, object: &Object, Derived { counts, unused }: Derived, totals: &Totals) {
        self.totals.add(totals);
        (self.objects, self.messages) = (self.objects + 1, self.messages + counts.message_count);
        for (reason, (count, first)) in unused.0 {
            self.unused.add(reason, count, || format!("{}, {first}", object.name()));
        }
    }

    fn print(self) -> std::io::Result<()> {
        let mut out = crate::text::stdout();
        writeln!(
            out,
            "Read {} in {}.",
            counted(self.messages, "message"),
            counted(self.objects, "object")
        )?;
        let rows = VENUE_TABLES.iter().map(|it| {
            [it.name.into(), number(self.totals.rows.get(it.name).copied().unwrap_or(0))]
        });
        writeln!(out, "{}", table(["table", ">rows"], rows))?;
        if !self.unused.0.is_empty() {
            writeln!(out, "Not used:\n{}", objects::refusal_table(&self.unused))?;
        }
        out.flush()
    }
}

impl Args {
    pub fn run<A>(self) -> anyhow::Result<ExitCode>
    where
        A: Adapter + Default + Serialize + DeserializeOwned,
    {
        logging::start("dz-recorder", Default::default())?;
        let (problems, sink, mut tally) = (told_problems(), self.sink()?, DerivedTotals::default());
        let poster =
            Poster { sink: &*sink, blocks: RefCell::default(), failure: RefCell::default() };
        let post = |blocks| poster.add(blocks, sink.batching().min_rows);
        let mut state: BTreeMap<String, Progress<A>> = self.read_state()?;
        for Recording { header, objects } in objects::find(&self.paths, &problems) {
            // Two observations can have one recorder.
            let recorder = format!("{:?}{:?}", header.recorder, header.observation);
            let names =
                UnitNames::of(&Identity { recorder, ..header.identity() }, Some(&header.feed));
            let header = Header { feed: self.feed.clone().unwrap_or(header.feed), ..header };
            let progress = state.entry(names.part("venue")).or_default();
            let reached = progress.reached;
            let is_new =
                |it: &(usize, &Object)| it.1.stem().is_none() || Some(it.1.order()) > reached;
            for (nth, object) in objects.iter().enumerate().filter(is_new) {
                let name = object.stem().map_or(nth.to_string(), |stem| stem.to_string());
                let mut unit = Unit::new(&*sink, &names.part(name), &post);
                match progress
                    .derive((&header, object), dz_runtime::wall_ns(), |rows| unit.write(rows))
                {
                    Ok(derived) => tally.add(object, derived, &unit.finish()?),
                    Err(error) => problems.add(error),
                }
                poster.check()?;
            }
        }
        poster.add(Vec::new(), 1);
        poster.check()?;
        if let Some(path) = &self.state {
            durable::write(&path.with_added_extension("tmp"), path, &durable::pack(&state)?)?;
        }
        tally.print()?;
        Ok(exit_code(&problems))
    }

    fn read_state<T: Default + DeserializeOwned>(&self) -> anyhow::Result<T> {
        let Some(path) = &self.state else { return Ok(T::default()) };
        let dir = std::path::absolute(path)?.with_file_name("");
        ensure!(
            dir.is_dir() && durable::can_write_in(&dir),
            "--state {} is not in a directory that this user can write in",
            path.display()
        );
        let bytes = durable::if_present(fs_err::read(path))?;
        bytes.map_or(Ok(T::default()), |it| durable::unpack(&it)).with_context(|| {
            format!(
                "{} is not this adapter's state; name a new file to start afresh",
                path.display()
            )
        })
    }

    fn sink(&self) -> anyhow::Result<Arc<dyn RowSink>> {
        let (sink, is_files): (Arc<dyn RowSink>, _) = match (&self.out, &self.config) {
            (Some(dir), _) => (Arc::new(Files { dir: dir.clone(), format: self.format }), true),
            (_, Some(path)) => {
                let (file, AnyFile { clickhouse, files }) = Document::read(path)?;
                (Destination::choose(&file, &clickhouse, &files)?.sink()?, files.is_some())
            }
            (None, None) => {
                let endpoint = self.endpoint.clone().unwrap_or_default();
                if let Some(why) = endpoint_problem(&endpoint) {
                    bail!("the endpoint {why}");
                }
                let config =
                    ClickHouseConfig::at(endpoint, self.database.clone(), self.user.clone());
                (Destination::ClickHouse(&config).sink()?, false)
            }
        };
        if is_files {
            sink.check().map(drop)?
        } else {
            sink.check_tables(VENUE_TABLES)?
        }
        Ok(sink)
    }
}
