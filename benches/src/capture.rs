//! Recording: the sender has the first CPU, and whatever records has the last to itself.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dz_actors::Sender;
use dz_runtime::cpus;
use dz_storage::Found;
use dz_wire::packet::Udp;
use dz_wire::synth::{GROUP, OTHER_SOURCE_ADDR, Plan, Publisher};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::measure::{binary, children_ns, median, shell, threads_ns};
use crate::{Bench, SIZES};

pub fn enter_network() -> anyhow::Result<()> {
    dz_runtime::namespace::enter_network().context("the benchmarks need root")?;
    let script =
        "ip link add pub0 type veth peer name sub0; ip link set pub0 up; ip link set sub0 up";
    shell(Path::new("."), script).map(drop)
}

/// Frames made beforehand, so that the sender does nothing but send.
struct Traffic {
    frames: Vec<u8>,
    count: u64,
}

impl Traffic {
    fn of(plan: Plan) -> Self {
        let (count, mut publisher, mut frames) = (plan.count, Publisher::new(plan), Vec::new());
        while let Some(dz_wire::Datagram { src, dst, ttl, payload, wire_len, .. }) =
            publisher.next_datagram()
        {
            // To another host's MAC: rings still see it, and the sender's CPU is spared the IP stack.
            frames.extend([2, 0, 0, 0, 0, 1]);
            frames.extend(&Udp { src, dst, ttl, payload, wire_len }.sendable_headers()[6..]);
            frames.extend(payload);
        }
        Self { frames, count }
    }

    /// As fast as the first CPU can, or the last. Returns datagrams a second.
    fn send(&self, on_last_cpu: bool) -> anyhow::Result<f64> {
        let allowed = cpus::allowed()?;
        cpus::pin(&[allowed[if on_last_cpu { allowed.len() - 1 } else { 0 }]])?;
        let (mut sender, started) = (Sender::open("pub0")?, Instant::now());
        let mut frames = self.frames.chunks(self.frames.len() / self.count as usize);
        frames.try_for_each(|frame| sender.frame(frame, &[]))?;
        sender.flush()?;
        cpus::pin(&allowed)?;
        Ok(self.count as f64 / started.elapsed().as_secs_f64())
    }
}

struct Running(Child, BufReader<ChildStderr>);

impl Running {
    /// Returns once it has said `ready`.
    fn start(dir: &Path, line: &str, ready: &str) -> anyhow::Result<Self> {
        let cpu = cpus::allowed()?.pop().expect("some CPU is allowed").to_string();
        let mut command = Command::new("taskset");
        command.args(["-c", &cpu]).args(line.split(' ')).current_dir(dir);
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        let (mut log, mut said) =
            (BufReader::new(child.stderr.take().expect("piped")), String::new());
        while !said.contains(ready) {
            ensure!(log.read_line(&mut said)? > 0, "{line}: {said}");
        }
        Ok(Self(child, log))
    }

    /// `inline` is the destination's table, for inline mode.
    fn recorder(dir: &Path, feeds: u8, inline: Option<&str>) -> anyhow::Result<Self> {
        let feed = |nth| {
            let group = std::net::Ipv4Addr::from_bits(GROUP.to_bits() + u32::from(nth));
            format!(
                "[[feed]]\nspec = \"f{nth}\"\nmulticast_group = \"{group}\"\ninterface = \"sub0\"\nmktdata_port = 40000\nrefdata_port = 40001\n"
            )
        };
        let feeds: String = (0..feeds).map(feed).collect();
        let (archive, flag) = match inline {
            None => ("[archive]\nstaging_dir = \"staging\"\ncompleted_dir = \"completed\"\n", ""),
            Some(destination) => {
                std::fs::create_dir(dir.join("spool"))?;
                std::fs::write(
                    dir.join("inline.toml"),
                    format!("[inline]\nspool_dir = \"spool\"\nledger = \"ledger\"\n{destination}"),
                )?;
                ("", " --inline-config inline.toml")
            }
        };
        std::fs::write(
            dir.join("recorder.toml"),
            format!("site = \"a\"\nrecorder = \"b\"\nenv = \"c\"\n{feeds}{archive}"),
        )?;
        let line = format!(
            "{} --config recorder.toml --run-for 10m{flag}",
            binary("dz-recorder").display()
        );
        Self::start(dir, &line, " recording to ")
    }

    /// Returns what else it said.
    fn stop(&mut self) -> anyhow::Result<String> {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGTERM)?;
        let mut said = String::new();
        self.1.read_to_string(&mut said)?;
        self.0.wait()?;
        Ok(said)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// CPU is in nanoseconds for each datagram kept.
struct Cost {
    to_disk: f64,
    whole_job: f64,
    lost: f64,
    rate: f64,
}

/// Also returns the objects' size over that of `zstd -3` on their content.
fn ours(dir: &Path, traffic: &Traffic) -> anyhow::Result<(Cost, f64)> {
    let (before, mut recorder) = (children_ns(), Running::recorder(dir, 1, None)?);
    let rate = traffic.send(false)?;
    sleep(Duration::from_millis(1200));
    let afterwards = threads_ns(recorder.0.id(), &["compressor", "hasher", "manifest"])?;
    let to_disk = threads_ns(recorder.0.id(), &[""])? - afterwards;
    recorder.stop()?;
    let whole_job = children_ns() - before;
    let inputs =
        Found::at(&[dir.join("completed")]).recordings.into_iter().flat_map(|it| it.inputs);
    let manifests: Vec<_> =
        inputs.filter_map(|it| dz_storage::Input::of(&it.path).ok()?.manifest).collect();
    let kept = manifests.iter().map(|it| it.datagram_count).sum::<u64>() as f64;
    shell(dir, "zstd -qdc completed/*/*.zst | zstd -q3 -o level3.zst")?;
    let size = manifests.iter().map(|it| it.byte_count).sum::<u64>() as f64
        / dir.join("level3.zst").metadata()?.len() as f64;
    Ok((
        Cost {
            to_disk: to_disk / kept,
            whole_job: whole_job / kept,
            lost: traffic.count as f64 - kept,
            rate,
        },
        size,
    ))
}

fn tcpdump(dir: &Path, traffic: &Traffic) -> anyhow::Result<Cost> {
    let line = format!(
        "tcpdump -i sub0 -p -Z root -B 65536 --time-stamp-precision nano -w peer.pcap udp and dst host {GROUP}"
    );
    let (before, mut peer) = (children_ns(), Running::start(dir, &line, "listening on")?);
    let rate = traffic.send(false)?;
    sleep(Duration::from_millis(1200));
    let said = peer.stop()?;
    let captured =
        said.lines().find_map(|line| line.strip_suffix(" packets captured")?.parse::<f64>().ok());
    let kept = captured.with_context(|| format!("tcpdump said: {said}"))?;
    // Ours is on the disk when it is counted, so the peer's must be too.
    shell(dir, "sync peer.pcap")?;
    let to_disk = children_ns() - before;
    // OpenSSL's SHA-256 uses the CPU's instructions for it, which coreutils' may not.
    let rest = shell(
        dir,
        "zstd -q3 --single-thread peer.pcap; sync peer.pcap.zst; openssl sha256 peer.pcap.zst",
    )?;
    Ok(Cost {
        to_disk: to_disk / kept,
        whole_job: (to_disk + rest) / kept,
        lost: traffic.count as f64 - kept,
        rate,
    })
}

pub fn against_tcpdump(bench: &Bench) -> anyhow::Result<()> {
    println!("\n| Datagram | Work | Ours, ns | tcpdump, ns | Cheaper by |\n|---|---|---|---|---|");
    let mut notes = String::new();
    for (quotes, size) in SIZES {
        let run = |_| {
            let traffic = Traffic::of(bench.plan(quotes));
            let (ours, bytes) = ours(bench.scratch()?.path(), &traffic)?;
            Ok((ours, tcpdump(bench.scratch()?.path(), &traffic)?, bytes))
        };
        let runs: Vec<_> = (0..bench.runs).map(run).collect::<anyhow::Result<_>>()?;
        let row = |work, of: fn(&Cost) -> f64| {
            let [ours, peer, ratio] = [
                median(&runs, |it| of(&it.0)),
                median(&runs, |it| of(&it.1)),
                median(&runs, |it| of(&it.1) / of(&it.0)),
            ];
            println!("| {size} | {work} | {ours:.0} | {peer:.0} | {ratio:.2}× |");
        };
        row("capture to disk", |it| it.to_disk);
        row("capture, compress, hash", |it| it.whole_job);
        notes += &format!(
            "{size}: {:.0} datagrams a second; lost in all runs: ours {}, tcpdump {}; objects {:+.1}% against zstd -3\n",
            median(&runs, |it| it.0.rate),
            runs.iter().map(|it| it.0.lost).sum::<f64>(),
            runs.iter().map(|it| it.1.lost).sum::<f64>(),
            100.0 * (median(&runs, |it| it.2) - 1.0),
        );
    }
    println!("\n{notes}");
    Ok(())
}

/// Small datagrams, to a ClickHouse that answers and to one that is down.
pub fn inline(bench: &Bench) -> anyhow::Result<()> {
    let run = |endpoint: &str| {
        let (traffic, dir) = (Traffic::of(bench.plan(1)), bench.scratch()?);
        let more = Traffic::of(Plan {
            source_addr: OTHER_SOURCE_ADDR,
            count: traffic.count / 3,
            ..bench.plan(1)
        });
        let destination = format!("[clickhouse]\nendpoint = \"{endpoint}\"\ndatabase = \"d\"\n");
        let (before, mut recorder) =
            (children_ns(), Running::recorder(dir.path(), 1, Some(&destination))?);
        // One CPU cannot offer enough, so a second publisher shares the recorder's.
        let (started, sent) = (Instant::now(), (traffic.count + more.count) as f64);
        std::thread::scope(|scope| {
            let second = scope.spawn(|| more.send(true));
            traffic.send(false).and(second.join().expect("sending does not panic"))
        })?;
        let (rate, said) = (sent / started.elapsed().as_secs_f64(), recorder.stop()?);
        let derived = said
            .split(" datagrams derived")
            .next()
            .and_then(|it| it.rsplit(' ').next()?.parse::<f64>().ok());
        let derived = derived.with_context(|| format!("the recorder said: {said}"))?;
        let files = std::fs::read_dir(dir.path().join("spool/f0"))?
            .filter_map(|it| it.ok()?.metadata().ok());
        let spooled = files.map(|it| it.len()).sum::<u64>() as f64;
        anyhow::Ok([rate, (children_ns() - before) / derived, sent - derived, spooled / derived])
    };
    let endpoint = crate::offline::discarding_server()?;
    let runs: Vec<_> = (0..bench.runs).map(|_| run(&endpoint)).collect::<anyhow::Result<_>>()?;
    let (rate, cost, lost) = (
        median(&runs, |it| it[0]),
        median(&runs, |it| it[1]),
        runs.iter().map(|it| it[2]).sum::<f64>(),
    );
    println!("Inline mode: {cost:.0} ns a datagram at {rate:.0} a second, {lost} lost in all runs");
    println!("Its spool: {:.1} bytes a datagram", run("http://127.0.0.1:1")?[3]);
    Ok(())
}

/// Interrupts are charged to no process, so this counts what a busy loop on the same CPU loses.
pub fn idle(bench: &Bench) -> anyhow::Result<()> {
    let stolen = || {
        let (started, mut latest, mut stolen) = (Instant::now(), Instant::now(), Duration::ZERO);
        while latest - started < Duration::from_secs(5) {
            let step = std::mem::replace(&mut latest, Instant::now());
            stolen +=
                Some(latest - step).filter(|it| *it > Duration::from_micros(1)).unwrap_or_default();
        }
        100.0 * stolen.as_secs_f64() / 5.0
    };
    let allowed = cpus::allowed()?;
    cpus::pin(&allowed[allowed.len() - 1..])?;
    let run = |_| {
        let (alone, dir) = (stolen(), bench.scratch()?);
        let mut recorder = Running::recorder(dir.path(), 15, None)?;
        sleep(Duration::from_secs(1));
        let before = threads_ns(recorder.0.id(), &[""])?;
        let beside = stolen();
        let own = (threads_ns(recorder.0.id(), &[""])? - before) / 5e7;
        recorder.stop().map(|_| (beside - alone, own))
    };
    let runs: Vec<_> = (0..bench.runs).map(run).collect::<anyhow::Result<_>>()?;
    let (all, own) = (median(&runs, |it| it.0), median(&runs, |it| it.1));
    println!("15 idle feeds: {all:.2}% of a core with interrupts, {own:.2}% in the process");
    Ok(cpus::pin(&allowed)?)
}
