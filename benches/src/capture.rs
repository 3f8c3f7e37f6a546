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
use crate::process::{
    ARCHIVE, RECORD, RECORDING, Running, configure, discarding_server, flood, manifests,
};
use crate::traffic::Kind;

/// Longer than any of the programs holds a packet.
pub const SETTLE: Duration = Duration::from_millis(1200);
/// Each has a ring of 64 MiB, as ours does.
pub const TCPDUMP: &str = "tcpdump -i sub0 -p -Z root -B 65536 --time-stamp-precision nano";
pub const PIPED: &str = "tcpdump into `zstd -3` and SHA-256";
const LOSSES: &str = "Traffic | Sent a second | Lost in all runs";

#[derive(Default)]
pub struct Cost {
    pub whole_job: f64,
    /// The same, without start-up and shutdown.
    running: f64,
    /// Stored, for each datagram.
    pub bytes: f64,
    /// Read and written, for each byte stored.
    pub disk_traffic: f64,
    pub lost: f64,
    pub rate: f64,
    peak_mebibytes: f64,
    /// Of staging, when the traffic ended.
    pub waiting_mebibytes: f64,
}

/// Sends the traffic, and returns how many datagrams that was and how many a second.
pub type Send<'a> = &'a dyn Fn() -> anyhow::Result<(f64, f64)>;

/// `dir` holds the traffic.
fn ours(dir: &Path, feeds: u8, capture: &str) -> anyhow::Result<Cost> {
    configure(dir, "sub0", feeds, &format!("{ARCHIVE}{capture}"))?;
    record(dir, "", &|| flood(dir))
}

/// With the configuration in `dir`, and `setup` as in [`Running::pinned_after`].
pub fn record(dir: &Path, setup: &str, send: Send<'_>) -> anyhow::Result<Cost> {
    let mut recorder = Running::pinned_after(dir, setup, RECORD, RECORDING)?;
    let (started, (sent, rate)) = (recorder.cpu_ns()?, send()?);
    // A file that goes while it is being counted is no failure.
    let waiting_mebibytes = number_before(&shell(dir, "du -sm staging || true")?.out, "staging")?;
    sleep(SETTLE);
    let staged = shell(dir, "find staging -name 'segment-*' -printf '%p '")?.out;
    recorder.signal(Signal::SIGUSR1)?;
    shell(
        dir,
        &format!(
            "timeout 600 sh -c 'for it in {staged}; do while [ -e $it ]; do sleep 0.1; done; done'"
        ),
    )?;
    let (running, peak_mebibytes) = (recorder.cpu_ns()? - started, recorder.peak_mebibytes()?);
    let (disk_bytes, whole_job, manifests) =
        (recorder.disk_bytes()?, recorder.stop()?.0, manifests(dir));
    let kept = manifests.iter().map(|it| it.datagram_count).sum::<u64>() as f64;
    let stored = manifests.iter().map(|it| it.byte_count).sum::<u64>() as f64;
    shell(dir, "rm -r staging completed")?;
    let [whole_job, running, bytes] = [whole_job, running, stored].map(|it| it / kept);
    let (disk_traffic, lost) = (disk_bytes / stored, sent - kept);
    Ok(Cost {
        whole_job,
        running,
        bytes,
        disk_traffic,
        lost,
        rate,
        peak_mebibytes,
        waiting_mebibytes,
    })
}

/// tcpdump into `zstd -3`, and from there to the disk and to SHA-256. OpenSSL's uses the CPU's
/// instructions for it, which coreutils' may not.
pub fn piped(dir: &Path, setup: &str, send: Send<'_>) -> anyhow::Result<Cost> {
    shell(dir, "mkfifo pipe")?;
    let rest = "sh -c 'echo ready; zstd -q3 --single-thread < pipe | tee peer.zst | openssl sha256; sync peer.zst'";
    let mut rest = Running::pinned_after(dir, setup, rest, "ready")?;
    let mut tcpdump = Running::pinned(
        dir,
        &format!("{TCPDUMP} -w - udp and dst host {GROUP} > pipe"),
        "listening on",
    )?;
    let (sent, rate) = send()?;
    sleep(2 * SETTLE);
    let (capture_ns, said) = tcpdump.stop()?;
    let (kept, cpu_ns) = (number_before(&said, "packets captured")?, capture_ns + rest.wait()?.0);
    let bytes = dir.join("peer.zst").metadata()?.len() as f64 / kept;
    shell(dir, "rm pipe peer.zst")?;
    Ok(Cost { whole_job: cpu_ns / kept, bytes, lost: sent - kept, rate, ..Default::default() })
}

/// `line` writes `peer.pcap`, which is compressed and hashed afterwards.
fn peer(dir: &Path, line: &str, ready: &str) -> anyhow::Result<Cost> {
    let mut peer = Running::pinned(dir, line, ready)?;
    sleep(Duration::from_millis(300));
    let (sent, rate) = flood(dir)?;
    sleep(SETTLE);
    let (capture_ns, mut kept) = (peer.stop()?.0, 0.0);
    CaptureFile::open(&dir.join("peer.pcap"))?.drain(&mut |_: &Datagram<'_>| kept += 1.0)?;
    // Ours is on the disk when it is counted, so the peer's must be too.
    let rest =
        "zstd -q3 --single-thread peer.pcap; sync peer.pcap.zst; openssl sha256 peer.pcap.zst";
    let whole_job = (capture_ns + shell(dir, rest)?.cpu_ns) / kept;
    shell(dir, "rm peer.pcap*")?;
    Ok(Cost { whole_job, lost: sent - kept, rate, ..Default::default() })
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
            let dir = dir.path();
            let first = [ours(dir, 1, ""), piped(dir, "", &|| flood(dir))];
            let others = peers.iter().map(|(_, line, ready)| peer(dir, line, ready));
            first.into_iter().chain(others).collect::<anyhow::Result<Vec<_>>>()
        })?;
        let names = |work, unit| [work, kind.name(), PIPED, unit];
        compare(
            names("Whole job", "ns"),
            &pairs(&runs, (0, 1), |it| it.whole_job),
            Cheaper(kind.pick([2.5; 2])),
        );
        let best =
            (0..peers.len()).min_by_key(|nth| median(&runs, |run| run[2 + nth].whole_job) as u64);
        let best = best.expect("there are peers");
        let name = format!("{} to a file, then the same", peers[best].0);
        compare(
            ["Whole job", kind.name(), &name, "ns"],
            &pairs(&runs, (0, 2 + best), |it| it.whole_job),
            Cheaper(2.0),
        );
        compare(
            names("Stored size", "B"),
            &pairs(&runs, (0, 1), |it| it.bytes),
            Within(kind.pick([1.15; 2])),
        );
        notes.push(losses(
            kind,
            &runs,
            ["ours", PIPED].into_iter().chain(peers.iter().map(|it| it.0)),
        ));
    }
    notes.into_iter().for_each(|it| row(LOSSES, it));
    Ok(())
}

pub fn many_feeds(bench: &Bench) -> anyhow::Result<()> {
    for kind in bench.kinds() {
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
            Ok(vec![ours, peer(dir.path(), "dz-peer recvmsg", "ready")?])
        })?;
        compare(
            ["Socket mode, whole job", kind.name(), "`recvmsg` loop, then the same", "ns"],
            &pairs(&runs, (0, 1), |it| it.whole_job),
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
