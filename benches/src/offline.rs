//! Reading objects, against `zstd -t`: the least that any reader must do.

use std::net::SocketAddrV4;
use std::path::Path;

use dz_wire::Feed;
use dz_wire::synth::{PORTS, Plan};

use crate::Bench;
use crate::measure::Target::{Cheaper, Faster, Within};
use crate::measure::{compare, median, row, shell};
use crate::process::{discarding_server, first_cpu, last_cpu};
use crate::traffic::{Kind, Objects, group, quotes};

/// Each with the most CPU that it may take on small and large datagrams, in `zstd -t`s.
const COMMANDS: [(&str, &str, [f64; 2]); 6] = [
    ("`verify`", "dz-recorder verify objects", [1.3; 2]),
    ("`report`", "dz-recorder report objects", [1.6; 2]),
    ("`extract`", "dz-recorder extract objects -o - > /dev/null", [2.0; 2]),
    ("Rows to Parquet", "dz-recorder rows objects --out tables", [4.0; 2]),
    ("Rows to ClickHouse", LOAD, [4.0; 2]),
    ("`conformance`", CONFORMANCE, [2.5, 1.5]),
];
pub const LOAD: &str = "dz-recorder-load --config loader.toml --once; rm -r ledger*";
/// Status 1 is a verdict.
pub const CONFORMANCE: &str = "dz-recorder conformance objects || [ $? = 1 ]";
const DEPTH: [Kind; 2] = [Kind::Depth(Feed::MarketByPrice), Kind::Depth(Feed::MarketByOrder)];

pub fn configure_loader(dir: &Path) -> anyhow::Result<()> {
    let loader = "[loader]\nsite = \"ams\"\nrecorder = \"synth\"\nobjects_dir = \"objects\"\nledger = \"ledger\"\n";
    Ok(std::fs::write(dir.join("loader.toml"), loader.to_owned() + &discarding_server()?)?)
}

pub fn against_zstd(bench: &Bench) -> anyhow::Result<()> {
    for kind in bench.kinds().chain(DEPTH) {
        let scratch = bench.scratch()?;
        let dir = scratch.path();
        let count = bench.write(kind, &dir.join("objects"), 0)?.datagrams as f64;
        let cost = |script: &str| shell(dir, script).map(|it| it.cpu_ns / count);
        configure_loader(dir)?;
        // Only conformance looks inside the datagrams.
        for (name, script, most) in
            COMMANDS.into_iter().filter(|it| it.1 == CONFORMANCE || !DEPTH.contains(&kind))
        {
            let runs = bench.repeat(|| Ok((cost(script)?, cost("zstd -qt objects/*.zst")?)))?;
            compare([name, kind.name(), "`zstd -t`", "ns"], &runs, Within(kind.pick(most)));
        }
        if kind == Kind::Small {
            let fields = "-T fields -e frame.time_epoch -e ip.src -e udp.dstport -e udp.length";
            let tshark = format!(
                "tshark -n -c 100000 {fields} -r $(ls objects/*.zst | head -n 1) > /dev/null"
            );
            let runs =
                bench.repeat(|| Ok((cost(COMMANDS[1].1)?, shell(dir, &tshark)?.cpu_ns / 1e5)))?;
            compare(["`report`", kind.name(), "tshark, four fields", "ns"], &runs, Cheaper(0.0));
        }
    }
    Ok(())
}

/// By the wall clock, over four feeds.
pub fn two_cores(bench: &Bench) -> anyhow::Result<()> {
    let scratch = bench.scratch()?;
    let (dir, count) = (scratch.path(), bench.count(Kind::Small));
    for nth in 0..4 {
        let plan =
            Plan { dst: SocketAddrV4::new(group(nth), PORTS[0]), ..quotes(Kind::Small, count) };
        Objects::of_feed(&dir.join(format!("objects/f{nth}")), nth)?.publish([plan], count)?;
    }
    configure_loader(dir)?;
    for (name, script, _) in COMMANDS {
        let rate = |cpus| {
            shell(dir, &format!("taskset -c {cpus} {script}"))
                .map(|it| 4e6 * count as f64 / it.wall_ns)
        };
        let runs = bench.repeat(|| {
            Ok((rate(format!("{},{}", first_cpu(), last_cpu()))?, rate(last_cpu().to_string())?))
        })?;
        compare(
            [&format!("{name}, two cores"), "84 B, 4 feeds", "one core", "k/s"],
            &runs,
            Faster(1.8),
        );
    }
    Ok(())
}

pub fn market_data(bench: &Bench) -> anyhow::Result<()> {
    for kind in [Kind::Depth(Feed::TopOfBook)].into_iter().chain(DEPTH) {
        let dir = bench.scratch()?;
        let messages = bench.write(kind, &dir.path().join("objects"), 0)?.messages as f64;
        let rate = |script| {
            let runs = bench.repeat(|| shell(dir.path(), script))?;
            anyhow::Ok(messages * 1e3 / median(&runs, |it| it.cpu_ns))
        };
        let (book, rows) = (
            rate("dz-recorder book objects")?,
            rate("dz-recorder rows objects --market-data --out tables")?,
        );
        row(
            "Million messages a CPU second | `book` | `rows --market-data`",
            format!("{} | {book:.1} | {rows:.1}", kind.name()),
        );
    }
    Ok(())
}
