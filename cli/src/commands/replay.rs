//! `dz-recorder replay`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::process::ExitCode;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use dz_actors::replay::{Replayed, Replayer};
use dz_analysis::incident::{Pace, Renumbering, Schedule};
use dz_query::Problems;
use dz_query::interleave::{Batch, Consumer, Outlet, interleave};
use dz_storage::Recording;
use dz_wire::{Datagram, Flow, SECOND, Source};

use super::inputs::{Inputs, Narrowing, exit_code, told_problems};
use crate::config::Interval;
use crate::signals::{Request, Signals};
use crate::text::{bit_rate, counted, duration, number, say};

/// A looped capture up to this size is read only once.
const KEPT_MAX: usize = 256 << 20;
/// A pause this long is announced, lest it pass for a hang.
const PAUSE_ANNOUNCED: Duration = Duration::from_secs(30);

/// Send a capture's datagrams on an interface, with their own addresses
#[derive(clap::Args)]
#[command(after_help = "It needs root, or CAP_NET_RAW. Several inputs are interleaved by receive \
time; to send several sites' copies once, join them with `extract --merge` first.

Examples:
  dz-recorder replay incident.pcapng --interface veth0
  dz-recorder replay /srv/completed --interface lo --speed 10 --group 239.0.0.1 --port 31000=5000
  dz-recorder replay capture.pcap --interface veth0 --pps 500000 --loop 0 --run-for 30s")]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// The device to send on
    #[arg(short, long, value_name = "DEV")]
    interface: String,
    /// This many times as fast as it was received [default: 1]
    #[arg(long, value_name = "X", value_parser = positive, group = "pace")]
    speed: Option<f64>,
    /// Evenly, this many datagrams a second
    #[arg(long, value_name = "N", value_parser = positive, group = "pace")]
    pps: Option<f64>,
    /// As fast as the device takes them
    #[arg(long, group = "pace")]
    topspeed: bool,
    /// Cut longer pauses in the capture to this, as in 1s
    #[arg(long, value_name = "DURATION", conflicts_with_all = ["pps", "topspeed"])]
    max_pause: Option<Interval>,
    /// Send it this many times, or with 0 until stopped. Sequence numbers and send times carry on
    #[arg(long = "loop", value_name = "N", default_value_t = 1)]
    passes: u64,
    /// Stop after this long
    #[arg(long, value_name = "DURATION")]
    run_for: Option<Interval>,
    /// Read all of it into memory before sending any
    #[arg(long)]
    preload: bool,
    /// Send to this group instead. With FROM=, only what went to FROM. May be repeated
    #[arg(long, value_name = "[FROM=]TO")]
    group: Vec<Rewrite<Ipv4Addr>>,
    /// Likewise for a destination port
    #[arg(long, value_name = "[FROM=]TO")]
    port: Vec<Rewrite<u16>>,
    /// 1 crosses no router
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    ttl: u8,
    /// Send on a device that is not loopback, veth or tun, where live subscribers may be listening
    #[arg(long)]
    allow_live: bool,
    #[command(flatten)]
    narrowing: Narrowing,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0).ok_or("not a number above 0")
}

#[derive(Clone, Copy)]
struct Rewrite<T> {
    from: Option<T>,
    to: T,
}

impl<T: FromStr> FromStr for Rewrite<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let (from, to) = text.split_once('=').map_or((None, text), |(from, to)| (Some(from), to));
        Ok(Self { from: from.map(str::parse).transpose()?, to: to.parse()? })
    }
}

/// A rule that names `value` comes before one that names nothing.
#[inline]
fn rewritten<T: Copy + PartialEq>(rules: &[Rewrite<T>], value: T) -> T {
    let rule = |from| rules.iter().find(|rule| rule.from == from);
    rule(Some(value)).or_else(|| rule(None)).map_or(value, |rule| rule.to)
}

/// A datagram, and where its payload is in its batch.
type Item = (Datagram<'static>, Range<usize>);

/// Ends the reading early, and is no failure.
#[derive(Debug, strum::Display)]
enum Stopped {
    Stopped,
}

/// Sends the datagrams of each pass.
struct Player<'a, W> {
    args: &'a Args,
    replayer: Replayer<W>,
    /// The pass, from 0, and how much later than the first it is.
    pass: (u64, u64),
    renumbering: Renumbering,
    /// Of the first pass: its least and greatest receive time, and its datagrams.
    first: (u64, u64, u64),
    /// The first pass, while it fits.
    kept: Option<Batch<Item>>,
    payload: Vec<u8>,
}

impl<W: FnMut(Duration) -> bool> Player<'_, W> {
    #[inline]
    fn send(&mut self, datagram: &Datagram<'_>) -> anyhow::Result<()> {
        let (Args { group, port, ttl, interface, .. }, dst) = (self.args, datagram.dst);
        let mut sent = Datagram {
            recv_ns: datagram.recv_ns.wrapping_add(self.pass.1),
            dst: SocketAddrV4::new(rewritten(group, *dst.ip()), rewritten(port, dst.port())),
            ttl: *ttl,
            ..*datagram
        };
        if self.pass.0 > 0 {
            self.payload.clear();
            self.payload.extend_from_slice(datagram.payload);
            self.renumbering.apply(datagram, &mut self.payload, self.pass);
            sent.payload = &self.payload;
        }
        let flow = self.replayer.send(&sent).with_context(|| format!("sending on {interface}"))?;
        ensure!(flow.is_continue(), Stopped::Stopped);
        Ok(())
    }

    fn send_kept(&mut self) -> anyhow::Result<()> {
        let kept = self.kept.take().unwrap_or_default();
        for (_, (datagram, at)) in &kept.items {
            self.send(&Datagram { payload: &kept.bytes[at.clone()], ..*datagram })?;
        }
        self.kept = Some(kept);
        Ok(())
    }

    fn learn(&mut self, datagram: &Datagram<'_>) {
        let ((least_ns, greatest_ns, count), at_ns) = (self.first, datagram.recv_ns);
        self.first = (least_ns.min(at_ns), greatest_ns.max(at_ns), count + 1);
        if self.args.passes != 1 {
            self.renumbering.learn(datagram);
        }
        self.kept.take_if(|it| it.weight() > KEPT_MAX && !self.args.preload);
        self.kept.iter_mut().for_each(|it| push(it, datagram));
    }

    fn play(&mut self, recordings: &[Recording], problems: &Problems) -> anyhow::Result<()> {
        let args = self.args;
        let read = |player: &mut Self| {
            problems.expect(recordings.iter().flat_map(|it| &it.inputs));
            interleave(recordings, |lane, out| args.read(&recordings[lane], problems, out), player)
        };
        let cut_short = read(self)?.into_iter().sum();
        if cut_short > 0 {
            let count = counted(cut_short, "datagram");
            problems.add(format_args!("left out {count} that the capture had cut short"));
        }
        let (least_ns, greatest_ns, count) = self.first;
        ensure!(count > 0, "there are no feed datagrams to send");
        if args.preload {
            self.send_kept()?;
        }
        // Passes are one mean interval apart.
        let length_ns = greatest_ns - least_ns;
        let period_ns = length_ns.saturating_add((length_ns / (count - 1).max(1)).max(1));
        let period_ns = if count == 1 { SECOND } else { period_ns };
        for pass in 1..if args.passes == 0 { u64::MAX } else { args.passes } {
            self.pass = (pass, period_ns.wrapping_mul(pass));
            if self.kept.is_some() { self.send_kept()? } else { drop(read(self)?) }
        }
        Ok(())
    }
}

impl<W: FnMut(Duration) -> bool> Consumer<Item> for Player<'_, W> {
    #[inline]
    fn take(&mut self, _: usize, _: u64, batch: &Rc<Batch<Item>>, at: usize) -> anyhow::Result<()> {
        let (_, (datagram, at)) = &batch.items[at];
        let datagram = Datagram { payload: &batch.bytes[at.clone()], ..*datagram };
        if self.pass.0 == 0 {
            self.learn(&datagram);
        }
        if self.args.preload { Ok(()) } else { self.send(&datagram) }
    }
}

#[inline]
fn push(batch: &mut Batch<Item>, datagram: &Datagram<'_>) {
    let at = batch.store(datagram.payload);
    batch.items.push((datagram.recv_ns, (Datagram { payload: &[], ..*datagram }, at)));
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let pace = match (self.topspeed, self.pps) {
            (true, _) => Pace::Top,
            (_, Some(rate)) => Pace::Rate(rate),
            _ => Pace::Speed(self.speed.unwrap_or(1.0)),
        };
        let [pause_max_ns, limit_ns] =
            [self.max_pause, self.run_for].map(|it| it.map_or(u64::MAX, |it| it.0));
        let (signals, problems) = (Signals::listen()?, told_problems());
        let wait = |pause: Duration| {
            if pause > PAUSE_ANNOUNCED {
                let pause = duration(pause.as_nanos() as u64);
                say(&format!("The next datagram is due in {pause}; --max-pause shortens pauses."));
            }
            signals.within(pause) == Some(Request::Stop)
        };
        let timing = (Schedule::new(pace, pause_max_ns), limit_ns);
        let mut player = Player {
            args: &self,
            replayer: Replayer::open(&self.interface, self.allow_live, timing, wait)?,
            pass: (0, 0),
            renumbering: Renumbering::default(),
            first: (u64::MAX, 0, 0),
            kept: (self.preload || self.passes != 1).then(Batch::default),
            payload: Vec::new(),
        };
        let recordings = self.inputs.overlapping(&self.narrowing.scope()?, &problems)?;
        let played = player.play(&recordings, &problems);
        played.or_else(|error| error.downcast::<Stopped>().map(drop))?;
        self.summarise(&player.replayer.finish()?)?;
        Ok(exit_code(&problems))
    }

    /// Returns how many datagrams were not whole.
    fn read(
        &self,
        recording: &Recording,
        problems: &Problems,
        outlet: &mut Outlet<'_, Item>,
    ) -> anyhow::Result<u64> {
        let (window, mut cut_short) = (self.narrowing.window(), 0);
        self.inputs.read(recording, problems, |_, opened| {
            while opened.file.poll(&mut |it: &Datagram<'_>| match window.contains(it.recv_ns) {
                true if it.payload.len() < it.wire_len as usize => cut_short += 1,
                true => push(&mut outlet.batch, it),
                false => {}
            })? == Flow::More
            {
                outlet.pass()?;
            }
            Ok(())
        })?;
        Ok(cut_short)
    }

    fn summarise(&self, sent: &Replayed) -> anyhow::Result<()> {
        let Replayed { datagrams, bytes, elapsed_ns, lateness } = sent;
        let per_second = |count: u64| count as f64 * 1e9 / (*elapsed_ns).max(1) as f64;
        let late = [0.5, 0.99, 1.0].map(|share| lateness.quantile(share));
        let mut out = crate::text::stdout();
        if self.json {
            let summary = serde_json::json!({
                "datagrams": datagrams,
                "payload_bytes": bytes,
                "elapsed_ns": elapsed_ns,
                "datagrams_per_second": per_second(*datagrams),
                "late_p50_ns": late[0],
                "late_p99_ns": late[1],
                "late_max_ns": late[2],
            });
            writeln!(out, "{summary:#}")?;
            return Ok(out.flush()?);
        }
        writeln!(
            out,
            "Sent {} on {} in {}: {} a second, {} of payload.",
            counted(*datagrams, "datagram"),
            self.interface,
            duration(*elapsed_ns),
            number(per_second(*datagrams).round() as u64),
            bit_rate(per_second(*bytes)),
        )?;
        match late.map(|it| it.map(duration)) {
            [Some(median), Some(most), Some(worst)] => writeln!(
                out,
                "Timing error: {median} late at the median, {most} at the 99th percentile, {worst} at worst."
            )?,
            _ => writeln!(out, "Timing error: none to measure, since nothing had a set time.")?,
        }
        Ok(out.flush()?)
    }
}
