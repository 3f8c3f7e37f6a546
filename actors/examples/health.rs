//! Watches a live feed's health for ten seconds, with no archive.
//!
//! ```text
//! cargo run -p dz-actors --example health -- eth1 233.252.0.10 40000 40001
//! ```
//!
//! It uses socket mode, so it needs no privilege.

use std::time::{Duration, Instant};

use anyhow::Context;
use dz_actors::{CaptureMode, CaptureSettings, FeedSettings, LiveCapture};
use dz_wire::{Datagram, Source};

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [interface, group, ports @ ..] = &arguments[..] else {
        anyhow::bail!("usage: health INTERFACE GROUP MKTDATA_PORT [REFDATA_PORT [SNAPSHOT_PORT]]");
    };
    let ports =
        ports.iter().map(|port| port.parse()).collect::<Result<Vec<u16>, _>>().context("port")?;
    let feed = FeedSettings::new("example", group.parse().context("group")?, interface, &ports);
    let settings = CaptureSettings { mode: CaptureMode::Socket, ..Default::default() };
    let mut capture = LiveCapture::open(&feed, &settings)?;

    let mut bytes = 0;
    let mut count_bytes = |datagram: &Datagram| bytes += datagram.payload.len();
    let until = Instant::now() + Duration::from_secs(10);
    while Instant::now() < until {
        capture.poll(&mut count_bytes)?;
    }
    capture.stop();
    capture.drain(&mut count_bytes)?;

    let health = capture.health();
    let (datagrams, drops) = (health.counters.datagrams(), health.counters.socket_drops());
    println!("{datagrams} datagrams, {bytes} bytes, {drops} dropped here");
    for (instance, role, seen) in health.instances.iter() {
        println!("{instance} ({role}): {} gaps, {} duplicates", seen.gaps, seen.duplicates);
    }
    Ok(())
}
