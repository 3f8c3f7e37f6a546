//! Rates: how fast `replay` sends, and how fast a recorder keeps up.

use std::path::Path;

use crate::Bench;
use crate::capture::{Cost, PIPED, Send, piped, record};
use crate::measure::Target::{Faster, Within};
use crate::measure::{compare, median, number_before, row, shell};
use crate::process::{ARCHIVE, configure, first_cpu, flood, last_cpu, replay};
use crate::throttle::{BYTES_PER_SECOND, Throttle};
use crate::traffic::Kind;

/// Each halves the logarithm of the range that is left.
const PROBES: usize = 5;
/// The search starts this far below the sender's top speed.
const RANGE: f64 = 16.0;
/// In staging when the traffic ends. More would be a debt, and not a rate.
const BACKLOG_MEBIBYTES_MAX: f64 = 1024.0;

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

type Recorder = fn(&Path, &str, Send<'_>) -> anyhow::Result<Cost>;

/// Sends the traffic in `dir` in a loop.
fn send_for(dir: &Path, rate: f64, seconds: u64) -> anyhow::Result<(f64, f64)> {
    replay(
        dir,
        first_cpu(),
        &format!("--interface pub0 --pps {rate:.0} --loop 0 --run-for {seconds}s"),
    )
}

/// Large datagrams in a scratch directory, with a configuration to record them.
fn large_traffic(bench: &Bench) -> anyhow::Result<tempfile::TempDir> {
    anyhow::ensure!(first_cpu() != last_cpu(), "this takes two CPUs");
    let scratch = bench.scratch()?;
    bench.write(Kind::Large, &scratch.path().join("traffic"), 1)?;
    configure(scratch.path(), "sub0", 1, ARCHIVE)?;
    Ok(scratch)
}

#[derive(Clone, Copy)]
pub enum Disk {
    AsItIs,
    Throttled,
}

impl Disk {
    fn name(self) -> String {
        match self {
            Self::AsItIs => "the disk as it is".into(),
            Self::Throttled => format!("{} MiB/s", BYTES_PER_SECOND >> 20),
        }
    }

    fn throttle(self, dir: &Path) -> anyhow::Result<Option<Throttle>> {
        matches!(self, Self::Throttled).then(|| Throttle::of_disk_under(dir)).transpose()
    }
}

pub fn lossless_rate(bench: &Bench, disk: Disk) -> anyhow::Result<()> {
    let scratch = large_traffic(bench)?;
    let (dir, throttle) = (scratch.path(), disk.throttle(scratch.path())?);
    let (setup, most) = (throttle.as_ref().map(Throttle::enter).unwrap_or_default(), flood(dir)?.1);
    let search = |recorder: Recorder| {
        let (mut low, mut high, mut best) = (most / RANGE, most, None);
        for _ in 0..PROBES {
            let rate = (low * high).sqrt();
            let cost = recorder(dir, &setup, &|| send_for(dir, rate, bench.seconds))?;
            eprintln!("at {rate:.0} a second, {} were lost", cost.lost);
            match cost.lost == 0.0 && cost.waiting_mebibytes <= BACKLOG_MEBIBYTES_MAX {
                true => (low, best) = (rate, Some(cost)),
                false => high = rate,
            }
        }
        best.ok_or_else(|| anyhow::anyhow!("every rate lost some, down to {high:.0} a second"))
    };
    let runs = bench.repeat(|| Ok((search(record)?, search(piped)?)))?;
    let pairs = |of: fn(&Cost) -> f64| {
        Vec::from_iter(runs.iter().map(|(ours, theirs)| (of(ours), of(theirs))))
    };
    let work = format!("Lossless for {} s on one core, {}", bench.seconds, disk.name());
    let names = |work, unit| [work, Kind::Large.name(), PIPED, unit];
    compare(names(&work, "k/s"), &pairs(|it| it.rate / 1e3), Faster(2.0));
    compare(names("Stored size at that rate", "B"), &pairs(|it| it.bytes), Within(0.0));
    Ok(())
}

/// What the disk is given at a rate that the compressor keeps up with, and in a burst that it does not.
pub fn disk_traffic(bench: &Bench) -> anyhow::Result<()> {
    let scratch = large_traffic(bench)?;
    let dir = scratch.path();
    // Three quarters of the recorder's core, by what a datagram costs on this machine.
    let steady = 0.75e9 / record(dir, "", &|| flood(dir))?.whole_job;
    for (disk, rate, seconds) in
        [(Disk::AsItIs, steady, 10), (Disk::Throttled, steady, 10), (Disk::AsItIs, 1e8, 2)]
    {
        let throttle = disk.throttle(dir)?;
        let setup = throttle.as_ref().map(Throttle::enter).unwrap_or_default();
        let runs = bench.repeat(|| record(dir, &setup, &|| send_for(dir, rate, seconds)))?;
        let [rate, traffic] = [median(&runs, |it| it.rate), median(&runs, |it| it.disk_traffic)];
        let lost: f64 = runs.iter().map(|it| it.lost).sum();
        row(
            "Large datagrams a second | For | On | Read and written for each byte stored | Lost in all runs",
            format!("{rate:.0} | {seconds} s | {} | {traffic:.2} | {lost}", disk.name()),
        );
    }
    Ok(())
}
