//! Rates: how fast `replay` sends, and how fast a recorder keeps up.

use std::path::Path;
use std::thread::sleep;

use dz_wire::synth::GROUP;

use crate::Bench;
use crate::capture::{SETTLE, TCPDUMP};
use crate::measure::Target::{Faster, Within};
use crate::measure::{compare, number_before, shell};
use crate::process::{ARCHIVE, Running, first_cpu, flood, last_cpu, manifests, replay};
use crate::traffic::Kind;

/// Each halves the logarithm of the range that is left.
const PROBES: usize = 5;
/// Segments of 256 MiB that may wait when the traffic ends. More would be a debt, and not a rate.
const BACKLOG_MAX: f64 = 10.0;

pub fn against_tcpreplay(bench: &Bench) -> anyhow::Result<()> {
    for kind in bench.kinds() {
        let runs = bench.repeat(|| {
            let scratch = bench.scratch()?;
            let dir = scratch.path();
            bench.write(kind, &dir.join("traffic"), 1)?;
            shell(dir, "dz-recorder extract traffic -o whole.pcap; rm -r traffic")?;
            // tcpreplay cannot fragment, and both are given the same file.
            shell(dir, "tcpdump -r whole.pcap -w - less 1514 > fits.pcap")?;
            // With the group's own MAC, as ours sends, the kernel does as much for its frames.
            shell(
                dir,
                "tcprewrite --enet-dmac=01:00:5e:7c:00:0a --fixcsum -i fits.pcap -o traffic",
            )?;
            let theirs = shell(
                dir,
                &format!("taskset -c {} tcpreplay -i pub0 -K --topspeed traffic", first_cpu()),
            )?;
            Ok((flood(dir)?.1 / 1e3, number_before(&theirs.out, "pps")? / 1e3))
        })?;
        compare(
            ["`replay --topspeed`", kind.name(), "tcpreplay", "k/s"],
            &runs,
            Faster(kind.pick([1.3, 1.0])),
        );
    }
    Ok(())
}

/// Returns the stored bytes for each datagram, if none was lost.
type Probe = fn(&Path, &dyn Fn() -> anyhow::Result<f64>) -> anyhow::Result<Option<f64>>;

fn ours(dir: &Path, send: &dyn Fn() -> anyhow::Result<f64>) -> anyhow::Result<Option<f64>> {
    let mut recorder = Running::recorder(dir, 1, (ARCHIVE, ""))?;
    let sent = send()?;
    // A file that goes while it is being counted is no failure.
    let waiting = number_before(&shell(dir, "du -sm staging || true")?.out, "staging")? / 256.0;
    sleep(SETTLE);
    recorder.stop()?;
    let (kept, bytes) = manifests(dir)
        .iter()
        .fold((0, 0), |sum, it| (sum.0 + it.datagram_count, sum.1 + it.byte_count));
    shell(dir, "rm -r staging completed")?;
    Ok((kept as f64 == sent && waiting <= BACKLOG_MAX).then_some(bytes as f64 / sent))
}

fn piped(dir: &Path, send: &dyn Fn() -> anyhow::Result<f64>) -> anyhow::Result<Option<f64>> {
    shell(dir, "mkfifo pipe")?;
    let mut zstd = Running::pinned(
        dir,
        "sh -c 'echo ready; exec zstd -q3 --single-thread < pipe > peer.zst'",
        "ready",
    )?;
    let mut tcpdump = Running::pinned(
        dir,
        &format!("{TCPDUMP} -w - udp and dst host {GROUP} > pipe"),
        "listening on",
    )?;
    let sent = send()?;
    sleep(2 * SETTLE);
    let kept = number_before(&tcpdump.stop()?.1, "packets captured")?;
    zstd.wait()?;
    let bytes = dir.join("peer.zst").metadata()?.len();
    shell(dir, "rm pipe peer.zst")?;
    Ok((kept == sent).then_some(bytes as f64 / sent))
}

/// One search for each, since a probe is long.
pub fn lossless_rate(bench: &Bench) -> anyhow::Result<()> {
    anyhow::ensure!(first_cpu() != last_cpu(), "this takes two CPUs");
    let scratch = bench.scratch()?;
    let dir = scratch.path();
    bench.write(Kind::Large, &dir.join("traffic"), 1)?;
    let most = flood(dir)?.1;
    let search = |probe: Probe| {
        let (mut low, mut high, mut best) = (most / 16.0, most, (0.0, 0.0));
        for _ in 0..PROBES {
            let rate = (low * high).sqrt();
            let flags =
                format!("--interface pub0 --pps {rate:.0} --loop 0 --run-for {}s", bench.seconds);
            let achieved = std::cell::Cell::new(0.0);
            let send =
                || replay(dir, first_cpu(), &flags).inspect(|it| achieved.set(it.1)).map(|it| it.0);
            match probe(dir, &send)? {
                Some(bytes) => (low, best) = (rate, (achieved.get() / 1e3, bytes)),
                None => high = rate,
            }
        }
        anyhow::Ok(best)
    };
    let (ours, theirs, work) =
        (search(ours)?, search(piped)?, format!("Lossless for {} s, one core", bench.seconds));
    let names = |work, unit| [work, Kind::Large.name(), "tcpdump into `zstd -3`", unit];
    compare(names(&work, "k/s"), &[(ours.0, theirs.0)], Faster(2.0));
    compare(names("Stored size at that rate", "B"), &[(ours.1, theirs.1)], Within(0.0));
    Ok(())
}
