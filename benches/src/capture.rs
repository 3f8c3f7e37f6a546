//! Recording, in CPU nanoseconds for each datagram that was kept.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use dz_storage::CaptureFile;
use dz_wire::synth::GROUP;
use dz_wire::{Datagram, Source};
use nix::sys::signal::Signal;

use crate::Bench;
use crate::measure::Target::{Cheaper, Within};
use crate::measure::{compare, median, number_before, row, shell};
use crate::process::{ARCHIVE, Running, discarding_server, flood, manifests};
use crate::traffic::Kind;

/// Longer than any of the programs holds a packet.
pub const SETTLE: Duration = Duration::from_millis(1200);
/// Each has a ring of 64 MiB, as ours does.
pub const TCPDUMP: &str = "tcpdump -i sub0 -p -Z root -B 65536 --time-stamp-precision nano";
const LOSSES: &str = "Traffic | Sent a second | Lost in all runs";

#[derive(Default)]
struct Cost {
    to_disk: f64,
    whole_job: f64,
    /// The same, without start-up and shutdown.
    running: f64,
    /// Stored, for each datagram.
    bytes: f64,
    lost: f64,
    rate: f64,
    peak_mebibytes: f64,
}

/// `dir` holds the traffic.
fn ours(dir: &Path, feeds: u8, capture: &str) -> anyhow::Result<Cost> {
    let mut recorder = Running::recorder(dir, feeds, (&format!("{ARCHIVE}{capture}"), ""))?;
    let (started, (sent, rate)) = (recorder.cpu_ns()?, flood(dir)?);
    sleep(SETTLE);
    let to_disk =
        recorder.cpu_ns()? - recorder.threads_ns(&["compressor", "hasher", "manifest"])?;
    recorder.signal(Signal::SIGUSR1)?;
    shell(dir, "timeout 600 sh -c 'while ls staging/* | grep -q segment; do sleep 0.1; done'")?;
    let (running, peak_mebibytes) = (recorder.cpu_ns()? - started, recorder.peak_mebibytes()?);
    let (whole_job, manifests) = (recorder.stop()?.0, manifests(dir));
    let kept = manifests.iter().map(|it| it.datagram_count).sum::<u64>() as f64;
    let bytes = manifests.iter().map(|it| it.byte_count).sum::<u64>() as f64;
    shell(dir, "rm -r staging completed")?;
    let [to_disk, whole_job, running, bytes] =
        [to_disk, whole_job, running, bytes].map(|it| it / kept);
    Ok(Cost { to_disk, whole_job, running, bytes, lost: sent - kept, rate, peak_mebibytes })
}

/// `line` writes `peer.pcap`. Only with `compresses` is the whole job done.
fn peer(dir: &Path, (line, ready): (&str, &str), compresses: bool) -> anyhow::Result<Cost> {
    let mut peer = Running::pinned(dir, line, ready)?;
    sleep(Duration::from_millis(300));
    let (sent, rate) = flood(dir)?;
    sleep(SETTLE);
    // Ours is on the disk when it is counted, so the peer's must be too.
    let to_disk = peer.stop()?.0 + shell(dir, "sync peer.pcap")?.cpu_ns;
    let mut kept = 0.0;
    CaptureFile::open(&dir.join("peer.pcap"))?.drain(&mut |_: &Datagram<'_>| kept += 1.0)?;
    let mut cost = Cost { to_disk: to_disk / kept, lost: sent - kept, rate, ..Default::default() };
    if compresses {
        // OpenSSL's SHA-256 uses the CPU's instructions for it, which coreutils' may not.
        let rest =
            "zstd -q3 --single-thread peer.pcap; sync peer.pcap.zst; openssl sha256 peer.pcap.zst";
        cost.whole_job = cost.to_disk + shell(dir, rest)?.cpu_ns / kept;
        cost.bytes = dir.join("peer.pcap.zst").metadata()?.len() as f64 / kept;
    }
    shell(dir, "rm peer.pcap*")?;
    Ok(cost)
}

fn pairs(
    runs: &[Vec<Cost>],
    (ours, theirs): (usize, usize),
    of: fn(&Cost) -> f64,
) -> Vec<(f64, f64)> {
    runs.iter().map(|run| (of(&run[ours]), of(&run[theirs]))).collect()
}

fn losses<'a>(kind: Kind, runs: &[Vec<Cost>], names: impl IntoIterator<Item = &'a str>) -> String {
    let lost = |(nth, name): (usize, _)| {
        format!("{name} {}", runs.iter().map(|run| run[nth].lost).sum::<f64>())
    };
    let lost: Vec<_> = names.into_iter().enumerate().map(lost).collect();
    format!("{} | {:.0} | {}", kind.name(), median(runs, |run| run[0].rate), lost.join(", "))
}

pub fn against_peers(bench: &Bench) -> anyhow::Result<()> {
    let filter = format!("'udp and dst host {GROUP}'");
    let peers = [
        ("tcpdump", format!("{TCPDUMP} -w peer.pcap {filter}"), "listening on"),
        (
            "netsniff-ng",
            format!(
                "netsniff-ng -i sub0 -o peer.pcap -s -M -A -Q -S 64MiB -T 0xa1b23c4d -f {filter}"
            ),
            "Running",
        ),
        ("dumpcap", format!("dumpcap -i sub0 -p -q -B 64 -w peer.pcap -f {filter}"), "File:"),
        ("libpcap loop", "dz-peer libpcap".into(), "ready"),
    ];
    let mut notes = Vec::new();
    for kind in bench.kinds() {
        let runs = bench.repeat(|| {
            let dir = bench.scratch()?;
            bench.write(kind, &dir.path().join("traffic"), 1)?;
            let theirs = peers
                .iter()
                .map(|(name, line, ready)| peer(dir.path(), (line, ready), *name == "tcpdump"));
            [ours(dir.path(), 1, "")].into_iter().chain(theirs).collect::<anyhow::Result<Vec<_>>>()
        })?;
        let mut order: Vec<_> = (1..=peers.len()).collect();
        order.sort_by_key(|nth| median(&runs, |run| run[*nth].to_disk) as u64);
        for (rank, nth) in order.into_iter().enumerate() {
            let target = Cheaper(if rank == 0 { kind.pick([2.5, 2.0]) } else { 0.0 });
            compare(
                ["Capture to disk", kind.name(), peers[nth - 1].0, "ns"],
                &pairs(&runs, (0, nth), |it| it.to_disk),
                target,
            );
        }
        let names = |work, unit| [work, kind.name(), "tcpdump, `zstd -3`, SHA-256", unit];
        compare(
            names("Whole job", "ns"),
            &pairs(&runs, (0, 1), |it| it.whole_job),
            Cheaper(kind.pick([2.0; 2])),
        );
        compare(
            names("Stored size", "B"),
            &pairs(&runs, (0, 1), |it| it.bytes),
            Within(kind.pick([1.15; 2])),
        );
        notes.push(losses(kind, &runs, ["ours"].into_iter().chain(peers.iter().map(|it| it.0))));
    }
    notes.into_iter().for_each(|it| row(LOSSES, it));
    Ok(())
}

pub fn many_feeds(bench: &Bench) -> anyhow::Result<()> {
    for kind in [Kind::Small, Kind::Large] {
        let run = |feeds| {
            let dir = bench.scratch()?;
            bench.write(kind, &dir.path().join("traffic"), feeds)?;
            ours(dir.path(), feeds, "")
        };
        let runs =
            bench.repeat(|| [15, 1].into_iter().map(run).collect::<anyhow::Result<Vec<_>>>())?;
        compare(
            ["15 feeds, once started", kind.name(), "one feed", "ns"],
            &pairs(&runs, (0, 1), |it| it.running),
            Within(1.3),
        );
        for (nth, feeds, name) in
            [(1, 1.0, "Peak memory, one feed"), (0, 15.0, "Peak memory, 15 feeds")]
        {
            let peaks: Vec<_> = runs
                .iter()
                .map(|run| (run[nth].peak_mebibytes, 64.0 + (64.0 + 8.0) * feeds))
                .collect();
            compare([name, kind.name(), "rings + 64 + 8 a feed", "MiB"], &peaks, Within(1.0));
        }
    }
    Ok(())
}

pub fn socket_mode(bench: &Bench) -> anyhow::Result<()> {
    let mut notes = Vec::new();
    for kind in [Kind::Small, Kind::Large] {
        let runs = bench.repeat(|| {
            let dir = bench.scratch()?;
            bench.write(kind, &dir.path().join("traffic"), 1)?;
            let ours = ours(dir.path(), 1, "[capture]\nmode = \"socket\"")?;
            Ok(vec![ours, peer(dir.path(), ("dz-peer recvmsg", "ready"), false)?])
        })?;
        compare(
            ["Socket mode, to disk", kind.name(), "`recvmsg` loop", "ns"],
            &pairs(&runs, (0, 1), |it| it.to_disk),
            Cheaper(1.5),
        );
        notes.push(losses(kind, &runs, ["socket mode", "`recvmsg` loop"]));
    }
    notes.into_iter().for_each(|it| row(LOSSES, it));
    Ok(())
}

/// Small datagrams, to a ClickHouse that answers and to one that is down.
pub fn inline(bench: &Bench) -> anyhow::Result<()> {
    let down = "[clickhouse]\nendpoint = \"http://127.0.0.1:1\"\ndatabase = \"d\"".to_owned();
    for (name, destination) in [("answers", discarding_server()?), ("is down", down)] {
        let runs = bench.repeat(|| {
            let scratch = bench.scratch()?;
            let dir = scratch.path();
            bench.write(Kind::Small, &dir.join("traffic"), 1)?;
            std::fs::create_dir(dir.join("spool"))?;
            std::fs::write(
                dir.join("inline.toml"),
                format!("[inline]\nspool_dir = \"spool\"\nledger = \"ledger\"\n{destination}"),
            )?;
            let mut recorder = Running::recorder(dir, 1, ("", "--inline-config inline.toml"))?;
            let ((sent, rate), (cpu_ns, said)) = (flood(dir)?, recorder.stop()?);
            let derived = number_before(&said, "datagrams derived")?;
            let spooled = number_before(&shell(dir, "du -sb spool")?.out, "spool")?;
            Ok([rate, cpu_ns / derived, sent - derived, spooled / derived])
        })?;
        let [rate, cost, lost, spooled] = [0, 1, 2, 3].map(|nth| median(&runs, |it| it[nth]));
        row(
            "Inline mode, when the server | Sent a second | ns a datagram | Lost | Spool bytes a datagram",
            format!("{name} | {rate:.0} | {cost:.0} | {lost} | {spooled:.1}"),
        );
    }
    Ok(())
}
