//! `dz-recorder venue record`.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use dz_actors::ArchiveSettings;
use dz_actors::venue::{Summary, VenueRecorder};
use dz_storage::is_directory_name;
use dz_storage::venue::{Connection, Header};

use crate::config::{Interval, Size};
use crate::logging::{self, LIFECYCLE};
use crate::signals::{Request, Signals};
use crate::text::counted;

/// Archive each line of standard input as a message, stamped on arrival
#[derive(clap::Args)]
#[command(after_help = "Objects appear in DIR/completed/FEED. It stops at the end of the input, \
or on SIGTERM, and SIGUSR1 ends the open segment.

Examples:
  venue-client | dz-recorder venue record --feed tob --out /srv/venue --site ams
  dz-recorder venue record --feed tob --out /tmp/venue < messages.jsonl")]
pub struct Args {
    /// As the publisher's archive names it, or the two do not race
    #[arg(long, value_parser = feed)]
    feed: String,
    /// This recorder's own directory
    #[arg(short, long, value_name = "DIR")]
    out: PathBuf,
    /// Where this host is
    #[arg(long, default_value = "local", value_parser = name)]
    site: String,
    /// This recorder, among those of its site
    #[arg(long, default_value = "venue", value_parser = name)]
    recorder: String,
    /// The deployment
    #[arg(long, default_value = "prod", value_parser = name)]
    env: String,
    /// This point of view, in a race [default: venue/SITE/RECORDER]
    #[arg(long, value_parser = name)]
    observation: Option<String>,
    /// What the messages came over
    #[arg(long, default_value = "stdin", value_parser = name)]
    connection: String,
    /// End a segment at this size, before compression
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    rotate_bytes: Size,
    /// Or at this age
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    rotate_interval: Interval,
    /// Past this, the oldest objects are evicted
    #[arg(long, value_name = "SIZE", default_value = "64GiB")]
    staging_max: Size,
}

fn feed(text: &str) -> Result<String, &'static str> {
    is_directory_name(text).then(|| text.into()).ok_or("use letters, digits, `.`, `_` and `-`")
}

fn name(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty() && text.len() <= 255).then(|| text.into()).ok_or("use 1 to 255 bytes")
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self { feed, out, rotate_bytes, staging_max, .. } = &self;
        ensure!(
            staging_max.0 >= rotate_bytes.0,
            "--staging-max ({staging_max}) is less than --rotate-bytes ({rotate_bytes}); raise it, or lower that"
        );
        let connections = vec![Connection::stamped_by_us(&self.connection)];
        let mut header = Header::new(feed, &self.site, &self.recorder, &self.env, connections);
        header.observation = self.observation.clone().unwrap_or(header.observation);
        let settings = ArchiveSettings {
            staging_dir: out.join("staging"),
            completed_dir: out.join("completed"),
            rotate_bytes: rotate_bytes.0,
            rotate_interval: self.rotate_interval.duration(),
            staging_max: staging_max.0,
            cpus: Vec::new(),
        };
        logging::start("dz-recorder", Default::default())?;
        let (signals, input) = (Signals::listen()?, std::io::stdin().as_fd().try_clone_to_owned()?);
        let recorder = VenueRecorder::start(header, &settings, input.into())?;
        let dir = settings.completed_dir.join(feed);
        tracing::info!(target: LIFECYCLE, "feed {feed} recording to {}", dir.display());
        while !recorder.has_ended() {
            match signals.within(Duration::from_millis(50)) {
                Some(Request::Stop) => break,
                Some(Request::Rotate) => recorder.rotate(),
                Some(Request::Reload) | None => {}
            }
        }
        let Summary { archived, lost, published, evicted, is_finished } = recorder.stop();
        tracing::info!(
            target: LIFECYCLE,
            "feed {feed}: {} archived, {lost} lost, {} published, {evicted} evicted",
            counted(archived, "message"),
            counted(published, "object")
        );
        ensure!(
            is_finished,
            "not all of the input was published; the next run publishes what is in staging"
        );
        Ok(if lost == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
