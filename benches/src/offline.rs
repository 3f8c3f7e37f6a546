//! Reading objects, against `zstd -t`: the least that any reader must do.

use std::io::{Read, Write};
use std::net::TcpListener;

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Fault, Plan, Publisher, Venue, VenuePlan};
use dz_wire::{Datagram, Feed};

use crate::measure::{binary, median, shell};
use crate::{Bench, SIZES};

pub fn against_zstd(bench: &Bench) -> anyhow::Result<()> {
    println!(
        "\n| Datagram | Command | Ours, ns | `zstd -t`, ns | Times its CPU |\n|---|---|---|---|---|"
    );
    let [recorder, loader] =
        ["dz-recorder", "dz-recorder-load"].map(|it| binary(it).display().to_string());
    let endpoint = discarding_server()?;
    for (quotes, size) in SIZES {
        let (dir, plan) = (
            bench.scratch()?,
            Plan {
                faults: vec![Fault::SequenceGap; 1000],
                start_ns: dz_runtime::wall_ns(),
                ..bench.plan(quotes)
            },
        );
        let (count, mut publisher) = (plan.count as f64, Publisher::new(plan));
        let mut archive =
            ArchiveWriter::new(&dir.path().join("objects"), ObjectHeader::synthetic("ams"))?;
        while let Some(datagram) = publisher.next_datagram() {
            // Real stamps jitter, and so cost more to encode.
            archive.datagram(&Datagram {
                recv_ns: datagram.recv_ns + fastrand::u64(..2000),
                ..datagram
            })?;
        }
        archive.rotate()?;
        let config = "[loader]\nsite = \"ams\"\nrecorder = \"synth\"\nobjects_dir = \"objects\"\nledger = \"ledger\"\n";
        std::fs::write(
            dir.path().join("loader.toml"),
            format!("{config}[clickhouse]\nendpoint = \"{endpoint}\"\ndatabase = \"d\"\n"),
        )?;
        for (name, script) in [
            ("verify", format!("{recorder} verify objects")),
            ("report", format!("{recorder} report objects")),
            ("rows to Parquet", format!("{recorder} rows objects --out tables")),
            (
                "rows to ClickHouse",
                format!("rm -rf ledger*; {loader} --config loader.toml --once 2>&1"),
            ),
        ] {
            let run =
                |_| Ok((shell(dir.path(), &script)?, shell(dir.path(), "zstd -qt objects/*.zst")?));
            let runs: Vec<_> = (0..bench.runs).map(run).collect::<anyhow::Result<_>>()?;
            let [ours, peer] = [median(&runs, |it| it.0 / count), median(&runs, |it| it.1 / count)];
            println!(
                "| {size} | {name} | {ours:.0} | {peer:.0} | {:.2}× |",
                median(&runs, |it| it.0 / it.1)
            );
        }
    }
    Ok(())
}

pub fn market_data(bench: &Bench) -> anyhow::Result<()> {
    println!(
        "\n| Feed | `book`, million messages a CPU second | `rows --market-data` |\n|---|---|---|"
    );
    let recorder = binary("dz-recorder").display().to_string();
    for feed in [Feed::TopOfBook, Feed::MarketByPrice, Feed::MarketByOrder] {
        let (dir, plan) = (
            bench.scratch()?,
            VenuePlan {
                instruments: 200,
                depth: 500,
                snapshot_every: 1000,
                ..VenuePlan::new(feed, fastrand::u64(..))
            },
        );
        let (mut venue, mut messages) = (Venue::new(plan), 0);
        let mut archive =
            ArchiveWriter::new(&dir.path().join("objects"), ObjectHeader::synthetic("ams"))?;
        while messages < bench.mebibytes * 5000 {
            let datagram = venue.next_datagram();
            messages +=
                datagram.sequenced().map_or(0, |(_, header)| u64::from(header.message_count()));
            archive.datagram(&datagram)?;
        }
        archive.rotate()?;
        let rate = |command| {
            let runs: Vec<_> = (0..bench.runs)
                .map(|_| shell(dir.path(), &format!("{recorder} {command}")))
                .collect::<anyhow::Result<_>>()?;
            anyhow::Ok(messages as f64 * 1e3 / median(&runs, |it| *it))
        };
        println!(
            "| {feed} | {:.1} | {:.1} |",
            rate("book objects")?,
            rate("rows objects --market-data --out tables")?
        );
    }
    Ok(())
}

/// Acknowledges every insert, since only our side of it is measured. Returns its endpoint.
pub fn discarding_server() -> anyhow::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let (mut buffer, mut latest) = (vec![0; 1 << 20], Vec::new());
            while !latest.ends_with(b"\r\n0\r\n\r\n")
                && let Ok(read @ 1..) = stream.read(&mut buffer)
            {
                latest = [
                    &latest[latest.len().saturating_sub(8)..],
                    &buffer[read.saturating_sub(8)..read],
                ]
                .concat();
            }
            let _ = stream
                .write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        }
    });
    Ok(endpoint)
}
