//! Sizes and waits, which have no peer.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use dz_runtime::cpus;
use dz_storage::ObjectHeader;
use dz_wire::Feed;
use dz_wire::synth::{Plan, Publisher, VenuePlan};

use crate::Bench;
use crate::measure::{median, number_before, row, sh, shell};
use crate::offline::{CONFORMANCE, LOAD, configure_loader};
use crate::process::{ARCHIVE, Running, flood, last_cpu};
use crate::traffic::{Kind, Objects, quotes};

const REPORT: &str = "dz-recorder report objects";
const ADMIN: &str = "127.0.0.1:9100";

/// Each is another source's.
fn publishers(count: u64) -> impl Iterator<Item = Plan> {
    let source = |nth| Ipv4Addr::from_bits((10 << 24) + nth as u32);
    (0..count)
        .map(move |nth| Plan { source_addr: source(nth), ..quotes(Kind::Small, u32::MAX.into()) })
}

fn instances(objects: &mut Objects, count: u64) -> anyhow::Result<()> {
    objects.publish(publishers(count), 1000 * count)
}

fn gaps(objects: &mut Objects, count: u64) -> anyhow::Result<()> {
    let mut publisher = Publisher::new(quotes(Kind::Small, 5 * count + 1));
    for nth in 0..=5 * count {
        publisher
            .next_datagram()
            .filter(|_| nth % 5 != 2)
            .map(|it| objects.push(&it))
            .transpose()?;
    }
    objects.rotate()
}

fn orders(objects: &mut Objects, count: u64) -> anyhow::Result<()> {
    let plan = VenuePlan::new(Feed::MarketByOrder, fastrand::u64(..));
    objects.trade(
        VenuePlan { instruments: 1, depth: count as usize, snapshot_every: count, ..plan },
        3000 * count,
    )
}

fn files(objects: &mut Objects, count: u64) -> anyhow::Result<()> {
    let mut publisher = Publisher::new(quotes(Kind::Small, 20 * count));
    while let Some(datagram) = publisher.next_datagram() {
        objects.push(&datagram)?;
        objects.datagrams.is_multiple_of(20).then(|| objects.rotate()).transpose()?;
    }
    Ok(())
}

/// CPU time and peak memory.
fn cost(dir: &Path, script: &str) -> anyhow::Result<String> {
    let seconds = shell(dir, &format!("command time -qf '%M kB' -o peak {script}"))?.cpu_ns / 1e9;
    let peak = number_before(&std::fs::read_to_string(dir.join("peak"))?, "kB")? / 1024.0;
    Ok(format!("{seconds:.2} s, {peak:.0} MiB"))
}

/// Each site has 200,000 gaps: half that all have, and half of its own.
pub fn sites(bench: &Bench) -> anyhow::Result<()> {
    let (dir, started_ns) = (bench.scratch()?, dz_runtime::wall_ns());
    for site in 0..20 {
        let name = format!("s{site:02}");
        let mut objects = Objects::with(&dir.path().join(&name), ObjectHeader::synthetic(&name))?;
        objects.now_ns = started_ns;
        let (mut publisher, mut own) = (Publisher::new(quotes(Kind::Small, 600_000)), 0);
        for nth in 0..600_000 {
            own = if nth % 6 == 0 { fastrand::u64(2..5) } else { own };
            let heard = publisher.next_datagram().filter(|_| nth % 6 != 0 && nth % 6 != own);
            heard.map(|it| objects.push(&it)).transpose()?;
        }
        objects.rotate()?;
    }
    let [few, all] =
        ["s0[0-4]", "s*"].map(|it| cost(dir.path(), &format!("dz-recorder report {it}")));
    row(
        "`report`, with 200,000 gaps at each site | 5 sites | 20 sites",
        format!("CPU and peak memory | {} | {}", few?, all?),
    );
    Ok(())
}

pub fn tenfold(bench: &Bench) -> anyhow::Result<()> {
    type Make = fn(&mut Objects, u64) -> anyhow::Result<()>;
    let [report, judge, load] =
        [("`report`", REPORT), ("`conformance`", CONFORMANCE), ("The loader", LOAD)];
    let cases: [(_, _, Make, &[_]); 4] = [
        (4096, "instances", instances, &[report, judge, load]),
        (1_000_000, "gaps", gaps, &[report, judge, load]),
        (100_000, "orders in a book", orders, &[("`book`", "dz-recorder book objects"), judge]),
        (50_000, "objects", files, &[report, judge, load]),
    ];
    for (count, what, make, commands) in cases {
        let prepare = |count| {
            // Syncing so many files to a disk would take minutes.
            let dir = if what == "objects" {
                tempfile::tempdir_in("/dev/shm")?
            } else {
                bench.scratch()?
            };
            make(&mut Objects::at(&dir.path().join("objects"))?, count)?;
            configure_loader(dir.path()).map(|()| dir)
        };
        let dirs = [prepare(count / 10)?, prepare(count)?];
        for (name, script) in commands {
            let (tenth, whole) = (cost(dirs[0].path(), script)?, cost(dirs[1].path(), script)?);
            row(
                "Input | Command | CPU and peak memory | With a tenth of it",
                format!("{count} {what} | {name} | {whole} | {tenth}"),
            );
        }
    }
    Ok(())
}

/// The share of the CPU that a busy loop on it loses, since interrupts are charged to no process.
fn stolen_percent() -> f64 {
    let (started, mut latest, mut stolen) = (Instant::now(), Instant::now(), Duration::ZERO);
    while latest - started < Duration::from_secs(5) {
        let step = std::mem::replace(&mut latest, Instant::now());
        stolen +=
            Some(latest - step).filter(|it| *it > Duration::from_micros(1)).unwrap_or_default();
    }
    100.0 * stolen.as_secs_f64() / 5.0
}

fn millis<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<(f64, T)> {
    let started = Instant::now();
    work().map(|it| (started.elapsed().as_secs_f64() * 1e3, it))
}

fn scrape() -> anyhow::Result<()> {
    let (mut stream, mut answer) = (TcpStream::connect(ADMIN)?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    anyhow::ensure!(answer.contains("dz_recorder_"), "not metrics: {answer}");
    Ok(())
}

pub fn service(bench: &Bench) -> anyhow::Result<()> {
    const HEADINGS: &str = "The recorder | Figure";
    let tables = format!("{ARCHIVE}[metrics]\nlisten_addr = \"{ADMIN}\"");
    let on_last_cpu = || {
        let watch = || cpus::pin(&[last_cpu()]).map(|()| stolen_percent());
        std::thread::spawn(watch).join().expect("it does not panic")
    };
    let runs = bench.repeat(|| {
        let (alone, dir) = (on_last_cpu()?, bench.scratch()?);
        let (start_ms, mut recorder) = millis(|| Running::recorder(dir.path(), 15, (&tables, "")))?;
        sleep(Duration::from_secs(1));
        Ok([start_ms, on_last_cpu()? - alone, millis(|| recorder.stop())?.0])
    })?;
    let [start, idle, stop] = [0, 1, 2].map(|nth| median(&runs, |it| it[nth]));
    row(HEADINGS, format!("Start-up and shutdown, 15 feeds | {start:.0} ms and {stop:.0} ms"));
    row(HEADINGS, format!("15 idle feeds, with interrupts | {idle:.2}% of a core"));
    for count in [4, 409, 4096] {
        let dir = bench.scratch()?;
        Objects::at(&dir.path().join("traffic"))?.publish(publishers(count), 3_000_000)?;
        let mut recorder = Running::recorder(dir.path(), 1, (&tables, ""))?;
        let (sent, scrapes) = std::thread::scope(|scope| {
            let (sender, mut scrapes) = (scope.spawn(|| flood(dir.path())), Vec::new());
            while !sender.is_finished() {
                sleep(Duration::from_millis(500));
                scrapes.push(millis(scrape)?.0);
            }
            anyhow::Ok((sender.join().expect("it does not panic")?.0, scrapes))
        })?;
        let lost = sent - number_before(&recorder.stop()?.1, "datagrams archived")?;
        let slowest = scrapes.into_iter().fold(0.0, f64::max);
        row(
            HEADINGS,
            format!(
                "The slowest scrape at full rate, {count} instances | {slowest:.0} ms; {lost} datagrams lost"
            ),
        );
    }
    Ok(())
}

pub fn views(bench: &Bench) -> anyhow::Result<()> {
    println!();
    let script = format!(
        "\"$DZ_BENCH_PYTHON\" benches/views.py \"$(command -v dz-recorder)\" --dir '{}'",
        bench.scratch.display()
    );
    anyhow::ensure!(sh(".".as_ref(), &script).status()?.success(), "`{script}` failed");
    Ok(())
}
