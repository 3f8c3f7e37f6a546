//! `dz-recorder synth`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dz_storage::staging::RunId;
use dz_storage::{
    ArchiveWriter, DEFAULT_LEVEL, ObjectHeader, ObjectWriter, compressor, parse_time,
};
use dz_wire::synth::{Content, Fault, Plan, Publisher, ROOM_PER_FAULT, Venue, VenuePlan};
use dz_wire::{Chain, Feed, SegmentId};
use strum::{IntoEnumIterator, VariantNames};

use crate::config::{Interval, Size};

/// Write a synthetic feed with chosen faults, and print what was injected as JSON
#[derive(clap::Args)]
#[command(after_help = "Examples:
  dz-recorder synth -o feed.pcapng --count 1000 --fault sequence-gap --fault reset
  dz-recorder synth -o archive/ --count 1000000 --quotes 20 --seed 7 --fault all")]
pub struct Args {
    /// A .pcapng or .pcapng.zst file, or else a directory for objects and manifests
    #[arg(short, long, value_name = "PATH")]
    out: PathBuf,
    /// Datagrams
    #[arg(short = 'n', long, default_value_t = 1000)]
    count: u64,
    /// May be repeated
    #[arg(long = "fault", value_name = "FAULT", value_delimiter = ',', value_parser = fault_parser())]
    faults: Vec<Vec<Fault>>,
    /// Moves the faults and drives the market. Without one, faults are evenly spaced
    #[arg(long)]
    seed: Option<u64>,
    /// Top-of-book quotes in each datagram, instead of one heartbeat
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    quotes: Option<u8>,
    /// A whole feed instead, with definitions, bursts and snapshot cycles
    #[arg(long, value_parser = Feed::from_str, conflicts_with_all = ["faults", "quotes"])]
    feed: Option<Feed>,
    /// That feed's schema version
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=3), requires = "feed")]
    schema: u8,
    /// The first datagram's time: RFC 3339, or Unix nanoseconds
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    start: Option<u64>,
    /// From one datagram to the next, as in 10us
    #[arg(long, value_name = "DURATION")]
    step: Option<Interval>,
    /// The site that the output claims to be recorded at
    #[arg(long, default_value = "synth")]
    site: String,
    /// In a directory, the size of each object before compression
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    rotate_bytes: Size,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

fn fault_parser() -> impl TypedValueParser<Value = Vec<Fault>> {
    let names = PossibleValuesParser::new(Fault::VARIANTS.iter().chain(&["all"]));
    names.map(|name| name.parse().map_or_else(|_| Fault::iter().collect(), |one| vec![one]))
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let defaults = Plan::new(self.count);
        let plan = Plan {
            faults: self.faults.concat(),
            seed: self.seed,
            content: self.quotes.map_or(Content::Heartbeat, Content::Quotes),
            start_ns: self.start.unwrap_or(defaults.start_ns),
            step_ns: self.step.map_or(defaults.step_ns, |step| step.0),
            ..defaults
        };
        let needed = (plan.faults.len() as u64 * ROOM_PER_FAULT).max(1);
        ensure!(
            plan.count >= needed,
            "--count must be at least {needed}, to keep these faults apart"
        );
        let end_ns = plan
            .step_ns
            .saturating_add(plan.step_ns)
            .checked_mul(plan.count)
            .and_then(|it| it.checked_add(plan.start_ns));
        ensure!(
            end_ns.is_some_and(|it| it < i64::MAX as u64),
            "--count and --step run past the year 2262"
        );
        ensure!(self.site.len() <= 255, "--site is over 255 bytes");

        let (header, run) = (ObjectHeader::synthetic(&self.site), RunId(plan.start_ns));
        let makes = [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder];
        ensure!(
            self.feed.is_none_or(|it| makes.contains(&it)),
            "--feed can be top-of-book, market-by-price or market-by-order"
        );
        let (start_ns, step_ns, seed) = (plan.start_ns, plan.step_ns, self.seed.unwrap_or(0));
        let mut venue = self.feed.map(|it| {
            Venue::new(VenuePlan {
                schema_version: self.schema,
                start_ns,
                step_ns,
                ..VenuePlan::new(it, seed)
            })
        });
        let (mut publisher, mut datagrams) = (Publisher::new(plan), 0_u64);
        let mut pump = |write: &mut dyn FnMut(&dz_wire::Datagram<'_>) -> std::io::Result<()>| {
            while let Some(datagram) = match &mut venue {
                Some(venue) => (datagrams < self.count).then(|| venue.next_datagram()),
                None => publisher.next_datagram(),
            } {
                write(&datagram)?;
                datagrams += 1;
            }
            std::io::Result::Ok(())
        };
        let extension = self.out.extension().and_then(|it| it.to_str()).unwrap_or_default();
        ensure!(
            !matches!(extension, "pcap" | "gz"),
            "synth writes .pcapng or .pcapng.zst, or a directory"
        );
        if matches!(extension, "pcapng" | "zst") {
            let file = create(&self.out, self.force)?;
            let id = SegmentId { run_id: run.to_string(), segment_seq: 0 };
            let chain = Chain { id, predecessor: None, recovered: false };
            let mut fill = |out: &mut dyn Write| {
                let mut object = ObjectWriter::new(
                    std::io::BufWriter::with_capacity(128 << 10, out),
                    header.clone(),
                    chain.clone(),
                )?;
                pump(&mut |datagram| object.datagram(datagram))?;
                object.finish()?.0.flush()
            };
            if extension == "zst" {
                let mut encoder = compressor(file, DEFAULT_LEVEL)?;
                fill(&mut encoder)?;
                encoder.finish()?;
            } else {
                fill(&mut { file })?;
            }
        } else {
            let mut archive =
                ArchiveWriter::new(&self.out, header)?.rotating_at(self.rotate_bytes.0).in_run(run);
            pump(&mut |datagram| archive.datagram(datagram))?;
            archive.rotate()?;
        }
        let mut out = crate::text::stdout();
        writeln!(
            out,
            "{:#}",
            serde_json::json!({ "datagrams": datagrams, "injected": publisher.injected() })
        )?;
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Opens an output file, which must not exist unless `force`.
pub fn create(path: &Path, force: bool) -> anyhow::Result<fs_err::File> {
    ensure!(force || !path.is_file(), "{} exists; pass --force to replace it", path.display());
    Ok(fs_err::File::create(path)?)
}
