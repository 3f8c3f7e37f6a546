//! `dz-recorder --config`: checks the file and the host, then records until told to stop.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use dz_actors::{CaptureMode, Placement, Recorder, Reloaded, Settings, preflight, ring_bytes};
use dz_storage::pcapng::SNAP_LEN;

use crate::config::recorder::RecorderConfig;
use crate::config::{Document, Interval, read_text};
use crate::logging::{self, LIFECYCLE};
use crate::notify::Manager;
use crate::signals::{Request, Signals};
use crate::text::plain;

#[derive(clap::Args)]
pub struct Args {
    /// The recorder's TOML file
    #[arg(long, value_name = "PATH", required = true)]
    config: Option<PathBuf>,
    /// Derive and load rows in this process, and keep no datagrams
    #[arg(long, value_name = "PATH")]
    inline_config: Option<PathBuf>,
    /// Validate the file and the host, print what would run, and exit
    #[arg(long, conflicts_with = "run_for")]
    check: bool,
    /// Stop cleanly after this long, as in 90s or 5m
    #[arg(long, value_name = "DURATION")]
    run_for: Option<Interval>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // Before the file is read, so that a reload that comes early does not end the process.
        let signals =
            (!self.check).then(|| Signals::with_hangup_as(Request::Reload)).transpose()?;
        let loaded @ Loaded { config, settings, mode, .. } = &self.load()?;
        let summary = summary(config, settings, mode)?;
        logging::start("dz-recorder", config.log.unwrap_or_default())?;
        preflight::warnings(settings)
            .iter()
            .for_each(|it| tracing::warn!(target: LIFECYCLE, "{it}"));
        let Some(signals) = signals else {
            let (answer, mut out) = (mode.check()?, crate::text::stdout());
            summary.iter().chain(&answer).try_for_each(|line| writeln!(out, "{}", plain(line)))?;
            writeln!(out, "configuration is valid")?;
            out.flush()?;
            return Ok(ExitCode::SUCCESS);
        };

        tracing::info!(target: LIFECYCLE, "dz-recorder {} ({})", crate::VERSION, crate::COMMIT);
        summary.iter().for_each(|line| tracing::info!(target: LIFECYCLE, "{line}"));
        let mut recorder = mode.start(settings)?;
        let askers = serve_reloads(&recorder, &signals);
        tracing::info!(target: LIFECYCLE, "metrics on http://{}/metrics", recorder.metrics_addr());
        for feed in &settings.feeds {
            let staging = mode.dir(settings).join(&feed.spec);
            tracing::info!(target: LIFECYCLE, "feed {} recording to {}", feed.spec, staging.display());
        }
        let (manager, started) = (Manager::ready(), Instant::now());
        let run_for = self.run_for.map_or(Duration::MAX, Interval::duration);
        while let Some(left) = run_for.checked_sub(started.elapsed()) {
            manager.report(&recorder.problems());
            match signals.within(left.min(manager.period)) {
                Some(Request::Stop) => break,
                Some(Request::Rotate) => recorder.rotate(),
                Some(Request::Reload) => {
                    // First, so that each is answered from a file read after it asked.
                    let askers = Vec::from_iter(askers.try_iter());
                    let outcome =
                        self.reload(loaded, &mut recorder).map_err(|it| format!("{it:#}"));
                    recorder.report_reload(outcome.is_ok());
                    log_reload(&outcome);
                    askers.iter().for_each(|asker| drop(asker.send(outcome.clone())));
                }
                None => {}
            }
            if recorder.has_turned() {
                manager.alive();
            }
        }
        manager.stopping();
        drop(askers);
        recorder.stop().iter().for_each(|feed| tracing::info!(target: LIFECYCLE, "{feed}"));
        Ok(ExitCode::SUCCESS)
    }

    /// Reads the files, and checks them and the host.
    fn load(&self) -> anyhow::Result<Loaded> {
        let (file, config) = RecorderConfig::read(self.config.as_deref().expect("required"))?;
        let mut settings = config.settings()?;
        let mode = self.mode(&file, &config, &settings)?;
        settings.admin.token = config.token(&file)?;
        preflight::check(&settings).map_err(|problem| match problem.key.as_str() {
            "" => anyhow!(problem.message),
            key => file.refuse(key, problem.message),
        })?;
        let inline_text = self.inline_config.as_deref().map(read_text).transpose()?;
        Ok(Loaded { file, config, settings, mode, inline_text })
    }

    /// A file that is refused changes nothing.
    fn reload(&self, first: &Loaded, recorder: &mut Recorder) -> anyhow::Result<Reloaded> {
        let accept = || {
            let new = self.load()?;
            let logs_alike =
                new.config.log.unwrap_or_default() == first.config.log.unwrap_or_default();
            if let Some(key) =
                recorder.needs_restart(&new.settings).or((!logs_alike).then_some("log"))
            {
                return Err(new.file.refuse(
                    key,
                    "has changed, which takes a restart; change it back, or restart",
                ));
            }
            if let Some(path) =
                self.inline_config.as_ref().filter(|_| new.inline_text != first.inline_text)
            {
                bail!("{} has changed, which takes a restart", path.display());
            }
            Ok(new.settings)
        };
        let settings =
            accept().context("the reload is refused, and the old configuration stays")?;
        preflight::warnings(&settings)
            .iter()
            .for_each(|it| tracing::warn!(target: LIFECYCLE, "{it}"));
        recorder.reload(&settings).context("the reload is incomplete")
    }

    /// The two files alone choose the mode: no flag and no default does.
    fn mode(
        &self,
        file: &Document,
        config: &RecorderConfig,
        settings: &Settings,
    ) -> anyhow::Result<Mode> {
        let dirs = [
            ("archive.staging_dir", &config.archive.staging_dir),
            ("archive.completed_dir", &config.archive.completed_dir),
        ];
        let archive_key = dirs.into_iter().find(|(_, dir)| !dir.as_os_str().is_empty());
        match (archive_key, &self.inline_config) {
            (Some(_), None) => config.check_archive(file).map(|()| Mode::Archive),
            (Some((key, _)), Some(inline)) => Err(file.refuse(
                key,
                format!("selects archive mode, and --inline-config {} selects inline mode; remove one of them", inline.display()),
            )),
            (None, None) => Err(file.refuse(
                "archive.staging_dir",
                "and archive.completed_dir are not set, and there is no --inline-config; set both to keep the datagrams, or pass that flag to keep only rows",
            )),
            (None, Some(path)) => Mode::inline(path, settings),
        }
    }
}

struct Loaded {
    file: Document,
    config: RecorderConfig,
    settings: Settings,
    mode: Mode,
    inline_text: Option<String>,
}

type ReloadOutcome = Result<Reloaded, String>;

/// Makes `POST /reload` act as SIGHUP does. Returns where each request waits for its answer.
fn serve_reloads(recorder: &Recorder, signals: &Signals) -> Receiver<Sender<ReloadOutcome>> {
    let ((ask, askers), wake) = (mpsc::channel(), signals.sender());
    recorder.serve_reloads(move || {
        let (asker, answer) = mpsc::channel();
        let _ = (ask.send(asker).is_ok(), wake.send(Request::Reload));
        answer.recv().unwrap_or_else(|_| Err("the recorder is stopping".into()))
    });
    askers
}

fn log_reload(outcome: &ReloadOutcome) {
    match outcome {
        Ok(done) => {
            done.summaries.iter().for_each(|feed| tracing::info!(target: LIFECYCLE, "{feed}"));
            tracing::info!(target: LIFECYCLE, "reloaded: {done}");
        }
        Err(why) => tracing::error!(target: LIFECYCLE, "{why}"),
    }
}

enum Mode {
    Archive,
    #[cfg(feature = "rows")]
    Inline {
        settings: dz_actors::inline::InlineSettings,
        sink: std::sync::Arc<dyn dz_sinks::RowSink>,
        destination: String,
    },
}

impl Mode {
    #[cfg(not(feature = "rows"))]
    fn inline(_: &Path, _: &Settings) -> anyhow::Result<Self> {
        Err(anyhow!(
            "inline mode needs the feature `rows`, which this build lacks; install the default build, or set archive.staging_dir and archive.completed_dir"
        ))
    }

    #[cfg(feature = "rows")]
    fn inline(path: &Path, recorder: &Settings) -> anyhow::Result<Self> {
        let (file, config) = crate::config::inline::InlineConfig::read(path)?;
        let (settings, destination) = (config.settings(&file)?, config.destination(&file)?);
        settings.check_spools(&recorder.feeds)?;
        Ok(Self::Inline { settings, sink: destination.sink()?, destination: destination.summary() })
    }

    /// Asks the destination, if there is one. A run starts without doing so.
    fn check(&self) -> anyhow::Result<Option<String>> {
        match self {
            Self::Archive => Ok(None),
            #[cfg(feature = "rows")]
            Self::Inline { sink, .. } => sink.check().map(Some),
        }
    }

    fn start(&self, recorder: &Settings) -> anyhow::Result<Recorder> {
        match self {
            Self::Archive => Recorder::start(recorder),
            #[cfg(feature = "rows")]
            Self::Inline { settings, sink, .. } => {
                Recorder::start_inline(recorder, settings, sink.clone())
            }
        }
    }

    /// Where each feed's directory is.
    fn dir<'a>(&'a self, recorder: &'a Settings) -> &'a Path {
        match self {
            Self::Archive => &recorder.archive.staging_dir,
            #[cfg(feature = "rows")]
            Self::Inline { settings, .. } => &settings.spool_dir,
        }
    }

    /// The summary's first line, its lines on storage, and the placement.
    fn describe(
        &self,
        recorder: &Settings,
    ) -> std::io::Result<(&'static str, Vec<String>, Placement)> {
        let (archive, feeds) = (&recorder.archive, recorder.feeds.len() as u64);
        Ok(match self {
            Self::Archive => (
                "mode=archive: every datagram is kept, in objects that are loaded afterwards",
                vec![format!(
                    "archive rotate={}B or {:?} compression=zstd staging budget={}B per feed",
                    archive.rotate_bytes,
                    archive.rotate_interval,
                    archive.staging_max / feeds
                )],
                Placement::of(recorder)?,
            ),
            #[cfg(feature = "rows")]
            Self::Inline { settings: it, destination, .. } => (
                "mode=inline: rows are derived and loaded here, and no datagram is kept",
                vec![
                    format!(
                        "inline window={}B or {:?} ring={} datagrams market_data=none",
                        it.window_bytes, it.window_interval, it.ring_datagrams
                    ),
                    format!(
                        "spool={} budget={}B per feed ledger={}",
                        it.spool_dir.display(),
                        it.spool_max / feeds,
                        it.ledger.display()
                    ),
                    destination.clone(),
                ],
                Placement::with_whole_feeds(recorder)?,
            ),
        })
    }
}

fn summary(
    config: &RecorderConfig,
    settings: &Settings,
    mode: &Mode,
) -> anyhow::Result<Vec<String>> {
    let Settings { identity, feeds, capture, archive, metrics_addr, admin } = settings;
    let (framing, (first, storage, placement)) = (capture.mode.framing(), mode.describe(settings)?);
    let mut lines = vec![
        first.into(),
        format!("site={} recorder={} env={}", identity.site, identity.recorder, identity.env),
        format!("build version={} commit={}", identity.build_version, identity.build_commit),
        format!("config hash={}", identity.config_hash),
        format!(
            "capture mode={} buffer={}B snaplen={SNAP_LEN}B link headers={} drop scope={}",
            capture.mode,
            capture.buffer,
            framing.link_headers(),
            framing.drop_scope()
        ),
    ];
    lines.extend(storage);
    lines.push(format!("metrics listen_addr={metrics_addr}"));
    lines.push(format!("health walk_messages={}", config.health.walk_messages));
    for feed in feeds {
        let ports: String =
            feed.ports.iter().map(|(role, port)| format!(" {role}={port}")).collect();
        let (interface, dirs) =
            (feed.interface.as_deref().unwrap_or("0.0.0.0"), archive.dirs(feed));
        let dirs =
            format!(" staging={} completed={}", dirs.staging.display(), dirs.completed.display());
        let dirs = if matches!(mode, Mode::Archive) { &dirs } else { "" };
        let other = Some(feed.protocol).filter(|it| !it.is_doublezero());
        let protocol = other.map(|it| format!(" protocol={it}")).unwrap_or_default();
        lines.push(format!(
            "feed {}{protocol} group={}{ports} interface={interface}{dirs}",
            feed.spec, feed.group
        ));
    }
    let changes = if admin.token.is_some() { "with the token" } else { "off" };
    lines.push(format!("admin listen_addr={} changes={changes}", admin.addr()));
    let Placement { capture_cpus, archive_cpus, .. } = &placement;
    lines.push(format!(
        "placement capture cpus={capture_cpus:?} archive cpus={archive_cpus:?} compressors={}",
        placement.compressor_cpus().len()
    ));
    for (index, feed) in feeds.iter().enumerate() {
        let watched = preflight::watched_devices(feed, capture.mode);
        lines.push(format!("watch of {}: devices=[{}]", feed.spec, watched.join(", ")));
        lines.push(format!("placement of {}: cpus={:?}", feed.spec, placement.ring_cpus(index)));
    }
    let rings = match capture.mode {
        CaptureMode::Afpacket => placement.feeds.iter().map(Vec::len).sum::<usize>() as u64,
        CaptureMode::Socket => 0,
    };
    lines.push(format!("ring memory={}B in {rings} rings", rings * ring_bytes(capture.buffer)));
    Ok(lines)
}
