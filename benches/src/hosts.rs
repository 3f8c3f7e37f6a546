//! The two halves that run on hosts of their own, with the same flags.
//!
//! Each rate has a source address of its own, so the halves need not talk to each other.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, ensure};
use dz_wire::synth::Plan;

use crate::Bench;
use crate::measure::{row, shell};
use crate::process::{ARCHIVE, Running, configure, first_cpu, replay};
use crate::traffic::{Kind, Objects, quotes};

/// Between rates, for the recorder to catch up.
const PAUSE_SECONDS: u64 = 10;
/// Datagrams in each pass: enough not to repeat within zstd's window.
const PASS: u64 = 100_000;

#[derive(clap::Args)]
#[group(id = "hosts")]
pub struct Args {
    /// For send and record: the device
    #[arg(long, value_name = "DEV")]
    interface: Option<String>,
    /// Datagrams a second
    #[arg(long, value_delimiter = ',', default_value = "100000,200000,400000,800000", value_parser = clap::value_parser!(u64).range(1..))]
    rates: Vec<u64>,
    /// Of 84 bytes, and not 1,224
    #[arg(long)]
    small: bool,
    /// Send on a device that may lead to live subscribers
    #[arg(long)]
    allow_live: bool,
    /// More tables for the recorder's file, such as [capture] with its cpus
    #[arg(long, value_name = "TOML", default_value = "")]
    tables: String,
}

/// Each rate, with its source and how many passes it takes.
fn steps(bench: &Bench) -> anyhow::Result<(&str, impl Iterator<Item = (u64, Ipv4Addr, u64)>)> {
    let Args { interface, rates, .. } = &bench.hosts;
    ensure!(rates.len() < 200, "give fewer than 200 rates");
    let step = |(nth, rate): (u8, &u64)| {
        (*rate, Ipv4Addr::new(192, 0, 2, nth), (rate * bench.seconds).div_ceil(PASS))
    };
    Ok((
        interface.as_deref().context("name the device with --interface")?,
        (10..).zip(rates).map(step),
    ))
}

pub fn send(bench: &Bench) -> anyhow::Result<()> {
    let ((interface, steps), Args { small, allow_live, .. }) = (steps(bench)?, &bench.hosts);
    for (nth, (rate, source_addr, passes)) in steps.enumerate() {
        std::thread::sleep(Duration::from_secs(if nth == 0 { 0 } else { PAUSE_SECONDS }));
        let (dir, plan) =
            (bench.scratch()?, quotes(if *small { Kind::Small } else { Kind::Large }, PASS));
        Objects::at(&dir.path().join("traffic"))?.publish([Plan { source_addr, ..plan }], PASS)?;
        let live = if *allow_live { "--allow-live" } else { "" };
        let (sent, achieved) = replay(
            dir.path(),
            first_cpu(),
            &format!("--interface {interface} --pps {rate} --loop {passes} {live}"),
        )?;
        row("Rate | Sent | Achieved", format!("{rate} | {sent} | {achieved:.0}"));
    }
    Ok(())
}

pub fn record(bench: &Bench) -> anyhow::Result<()> {
    let ((interface, steps), scratch) = (steps(bench)?, bench.scratch()?);
    let (dir, steps) = (scratch.path(), steps.collect::<Vec<_>>());
    configure(dir, interface, 1, &format!("{ARCHIVE}{}", bench.hosts.tables))?;
    let seconds = 30
        + steps
            .iter()
            .map(|(rate, _, passes)| passes * PASS / rate + PAUSE_SECONDS + 2)
            .sum::<u64>();
    let script = format!("exec dz-recorder --config recorder.toml --run-for {seconds}s");
    let mut recorder = Running::start(dir, &script, " recording to ")?;
    eprintln!("Recording for {seconds} s. Start `send` on the other host within 30 s.");
    eprint!("{}", recorder.wait()?.1);
    let report: serde_json::Value =
        serde_json::from_str(&shell(dir, "dz-recorder report completed --json")?.out)?;
    for (rate, source_addr, passes) in steps {
        let own = report["instances"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["source_addr"] == source_addr.to_string());
        let (sent, kept) =
            (passes * PASS, own.filter_map(|it| it["datagrams"].as_u64()).sum::<u64>());
        row(
            "Rate | Sent | Kept | Lost or evicted",
            format!("{rate} | {sent} | {kept} | {}", sent.saturating_sub(kept)),
        );
    }
    Ok(())
}
