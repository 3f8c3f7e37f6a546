//! Runs dz-recorder and its peers on the same traffic, and prints what each cost.

mod capture;
mod measure;
mod offline;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use dz_wire::synth::{Content, Plan};

/// Quotes in each datagram, and its size.
const SIZES: [(u8, &str); 2] = [(1, "84 B"), (20, "1,224 B")];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    Capture,
    Idle,
    Inline,
    Offline,
    Market,
}

/// Each figure is the median of paired runs. All traffic stays in a private network.
#[derive(Parser)]
struct Bench {
    /// The default is all
    suites: Vec<Suite>,
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// Of traffic in each run
    #[arg(long, default_value_t = 1024)]
    mebibytes: u64,
    /// On the disk to be measured
    #[arg(long, default_value = "target")]
    scratch: PathBuf,
}

impl Bench {
    /// A fresh market each time, so that nothing is tuned to one.
    fn plan(&self, quotes: u8) -> Plan {
        let count = (self.mebibytes << 20) / (100 + 60 * u64::from(quotes));
        Plan {
            seed: Some(fastrand::u64(..)),
            content: Content::Quotes(quotes),
            step_ns: 2_003,
            ..Plan::new(count)
        }
    }

    fn scratch(&self) -> anyhow::Result<tempfile::TempDir> {
        Ok(tempfile::tempdir_in(std::path::absolute(&self.scratch)?)?)
    }
}

fn main() -> anyhow::Result<()> {
    let bench = Bench::parse();
    let wanted = |suite| bench.suites.is_empty() || bench.suites.contains(&suite);
    capture::enter_network()?;
    if wanted(Suite::Capture) {
        capture::against_tcpdump(&bench)?;
    }
    if wanted(Suite::Idle) {
        capture::idle(&bench)?;
    }
    if wanted(Suite::Inline) {
        capture::inline(&bench)?;
    }
    if wanted(Suite::Offline) {
        offline::against_zstd(&bench)?;
    }
    if wanted(Suite::Market) {
        offline::market_data(&bench)?;
    }
    Ok(())
}
