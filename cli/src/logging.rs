//! Log lines are formatted where they arise, and written by a thread of their own, so a stuck
//! stderr stalls nobody.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use dz_runtime::{Inbox, Mailbox, mailbox};
use serde::{Deserialize, Serialize};
use tracing::callsite::Identifier;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// Lines with this target say what a run is and how it ended. None is left out.
pub const LIFECYCLE: &str = "lifecycle";
/// Of lines from one place in the code, this many are written in each window.
const BURST: u32 = 30;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct LogConfig {
    format: Format,
    level: Threshold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Threshold {
    Error,
    Warn,
    #[default]
    Info,
}

enum Message {
    /// With its place in the code, unless it is exempt from the limit.
    Line(Option<Identifier>, Vec<u8>),
    Flush(mpsc::Sender<()>),
}

static QUEUE: OnceLock<Mailbox<Message>> = OnceLock::new();

/// Text lines start with `program`.
pub fn start(program: &'static str, config: LogConfig) -> io::Result<()> {
    let (sender, inbox) = mailbox(4096);
    QUEUE.get_or_init(|| sender);
    std::thread::Builder::new().name("log".into()).spawn(move || write_lines(&inbox))?;
    let builder = fmt::fmt().with_writer(Queue).with_max_level(match config.level {
        Threshold::Error => Level::ERROR,
        Threshold::Warn => Level::WARN,
        Threshold::Info => Level::INFO,
    });
    let installed = match config.format {
        Format::Text => builder.event_format(Prefixed(program)).try_init(),
        Format::Json => builder.json().flatten_event(true).with_target(false).try_init(),
    };
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    installed.map_err(io::Error::other)
}

/// Waits a moment for the lines queued so far to be written.
pub fn flush() {
    let (done, written) = mpsc::channel();
    QUEUE.get().inspect(|queue| queue.hint(Message::Flush(done.clone())));
    drop(done);
    let _ = written.recv_timeout(Duration::from_millis(500));
}

fn write_lines(inbox: &Inbox<Message>) {
    let (mut since, mut counts, mut reported_drops) = (Instant::now(), HashMap::new(), 0);
    while let Some(message) = inbox.next_blocking() {
        if since.elapsed() >= WINDOW {
            let over: u64 = counts
                .drain()
                .map(|(_, count): (_, u32)| u64::from(count.saturating_sub(BURST)))
                .sum();
            let drops = QUEUE.get().map_or(0, Mailbox::drops);
            if let left_out @ 1.. = over + drops - reported_drops {
                tracing::warn!(target: LIFECYCLE, "{left_out} log lines were left out");
            }
            (since, reported_drops) = (Instant::now(), drops);
        }
        match message {
            Message::Line(place, line) => {
                let count = place
                    .map_or(0, |place| *counts.entry(place).and_modify(|it| *it += 1).or_insert(1));
                if count <= BURST {
                    let _ = io::stderr().write_all(&line);
                }
            }
            Message::Flush(done) => drop(done),
        }
    }
}

struct Queue;

/// Takes one whole line in each write, which is how the formatter gives them.
struct LineWriter(Option<Identifier>);

impl MakeWriter<'_> for Queue {
    type Writer = LineWriter;

    fn make_writer(&self) -> LineWriter {
        LineWriter(None)
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> LineWriter {
        LineWriter((metadata.target() != LIFECYCLE).then(|| metadata.callsite()))
    }
}

impl Write for LineWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        QUEUE.get().inspect(|queue| queue.hint(Message::Line(self.0.clone(), line.into())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Prefixed(&'static str);

impl<S, N> FormatEvent<S, N> for Prefixed
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: fmt::format::Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let mut text = String::new();
        context.format_fields(fmt::format::Writer::new(&mut text), event)?;
        let level = if *event.metadata().level() == Level::WARN { "warning: " } else { "" };
        writeln!(out, "{}: {level}{}", self.0, crate::text::plain(&text.replace("\n ", ";")))
    }
}
