//! Runs dz-recorder and its peers on the same traffic, and prints what each cost.

mod capture;
mod hosts;
mod measure;
mod offline;
mod process;
mod receiving;
mod scale;
mod sending;
mod throttle;
mod traffic;
mod tunnel;
mod venues;

use std::path::PathBuf;

use anyhow::Context;
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Against tcpdump, netsniff-ng, dumpcap and a libpcap loop
    Capture,
    /// 15 feeds against one, and their memory
    Feeds,
    /// Socket mode against recvmsg
    Socket,
    /// What watching a tunnel's NIC costs the core that receives
    Tunnel,
    /// The highest rate that loses nothing
    Lossless,
    /// The same on a disk of 125 MiB/s
    Throttled,
    /// Bytes read and written for each byte stored, and a burst
    Disk,
    /// The kernel's work on the core that receives, by the number of feeds
    Receiving,
    /// Against tcpreplay
    Replay,
    /// The commands that read objects, against zstd -t
    Offline,
    /// report on other venues' captures, against zstd -t
    Venues,
    /// Two cores against one
    Cores,
    /// Books and their rows
    Market,
    /// Inline mode
    Inline,
    /// Start-up, shutdown, idling and a scrape
    Service,
    /// Ten times the input
    Scale,
    /// 20 sites against 5
    Sites,
    /// Each ClickHouse view
    Views,
    /// On one of two hosts: send each of --rates
    Send,
    /// On the other, started first: record them, and print what each lost
    Record,
}

/// Each figure is the median of paired runs. But for `send` and `record`, all traffic stays in a
/// private network.
#[derive(Parser)]
struct Bench {
    /// The default is all but send and record
    suites: Vec<Suite>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Of traffic in each run
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u64).range(16..))]
    mebibytes: u64,
    /// For which a rate must lose nothing
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    /// A directory of real captures, to use beside the synthetic traffic
    #[arg(long, value_name = "DIR")]
    captures: Option<PathBuf>,
    /// A directory of other venues' captures, for the venues suite
    #[arg(long, value_name = "DIR")]
    venues: Option<PathBuf>,
    /// On the disk to be measured
    #[arg(long, default_value = "target")]
    scratch: PathBuf,
    #[command(flatten)]
    hosts: hosts::Args,
}

impl Bench {
    fn scratch(&self) -> anyhow::Result<tempfile::TempDir> {
        Ok(tempfile::tempdir_in(std::path::absolute(&self.scratch)?)?)
    }

    fn repeat<T>(&self, mut run: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
        (0..self.runs).map(|_| run()).collect()
    }
}

fn main() -> anyhow::Result<()> {
    let bench = Bench::parse();
    match bench.suites[..] {
        [Suite::Send] => return hosts::send(&bench),
        [Suite::Record] => return hosts::record(&bench),
        _ => dz_runtime::namespace::enter_network().context("the benchmarks need root")?,
    }
    measure::shell(".".as_ref(), process::NETWORK)?;
    let all =
        Suite::value_variants().iter().filter(|it| ![Suite::Send, Suite::Record].contains(it));
    let suites =
        if bench.suites.is_empty() { all.copied().collect() } else { bench.suites.clone() };
    suites.into_iter().try_for_each(|suite| match suite {
        Suite::Capture => capture::against_peers(&bench),
        Suite::Feeds => capture::many_feeds(&bench),
        Suite::Socket => capture::socket_mode(&bench),
        Suite::Tunnel => tunnel::receiving_core(&bench),
        Suite::Inline => capture::inline(&bench),
        Suite::Lossless => sending::lossless_rate(&bench, sending::Disk::AsItIs),
        Suite::Throttled => sending::lossless_rate(&bench, sending::Disk::Throttled),
        Suite::Disk => sending::disk_traffic(&bench),
        Suite::Receiving => receiving::by_feeds(&bench),
        Suite::Replay => sending::against_tcpreplay(&bench),
        Suite::Offline => offline::against_zstd(&bench),
        Suite::Venues => venues::against_zstd(&bench),
        Suite::Cores => offline::two_cores(&bench),
        Suite::Market => offline::market_data(&bench),
        Suite::Service => scale::service(&bench),
        Suite::Scale => scale::tenfold(&bench),
        Suite::Sites => scale::sites(&bench),
        Suite::Views => scale::views(&bench),
        Suite::Send | Suite::Record => anyhow::bail!("send and record each run alone"),
    })
}
