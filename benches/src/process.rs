//! The programs that record, and the one that sends. The sender has the first CPU, and whatever
//! records has the last to itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, ChildStderr, Stdio};

use anyhow::{Context, ensure};
use dz_runtime::cpus;
use dz_storage::{Found, Input, Manifest};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::measure::{children_ns, sh, shell};
use crate::traffic::group;

/// A socket takes multicast from any source only without the reverse-path filter.
pub const NETWORK: &str = "ip link add pub0 type veth peer name sub0; ip link set pub0 up; ip link set sub0 up
for it in all sub0; do echo 0 > /proc/sys/net/ipv4/conf/$it/rp_filter; done; ip addr add 192.0.2.254/24 dev sub0";
pub const ARCHIVE: &str = "[archive]\nstaging_dir = \"staging\"\ncompleted_dir = \"completed\"\n";

pub const RECORD: &str = "dz-recorder --config recorder.toml --run-for 10m";
/// What it says once it is.
pub const RECORDING: &str = " recording to ";

pub fn first_cpu() -> usize {
    cpus::allowed().map_or(0, |it| it[0])
}

pub fn last_cpu() -> usize {
    cpus::allowed().map_or(0, |it| it[it.len() - 1])
}

/// Sends `traffic` in `dir`. Returns how many datagrams that was, and how many a second.
pub fn replay(dir: &Path, cpu: usize, flags: &str) -> anyhow::Result<(f64, f64)> {
    let out = shell(
        dir,
        &format!("taskset -c {cpu} dz-recorder replay traffic --preload --json {flags}"),
    )?
    .out;
    let summary: serde_json::Value = serde_json::from_str(&out)?;
    summary["datagrams"].as_f64().zip(summary["datagrams_per_second"].as_f64()).context(out)
}

pub fn flood(dir: &Path) -> anyhow::Result<(f64, f64)> {
    replay(dir, first_cpu(), "--interface pub0 --topspeed")
}

pub fn manifests(dir: &Path) -> Vec<Manifest> {
    let files = Found::default().files(&[dir.join("completed")]);
    files.iter().filter_map(|path| Input::of(path).ok()?.manifest).collect()
}

/// `rest` follows the feeds.
pub fn configure(dir: &Path, interface: &str, feeds: u8, rest: &str) -> anyhow::Result<()> {
    let feed = |nth| {
        format!(
            "[[feed]]\nspec = \"f{nth}\"\nmulticast_group = \"{}\"\ninterface = \"{interface}\"\n\
             mktdata_port = 40000\nrefdata_port = 40001\nsnapshot_port = 40002\n",
            group(nth)
        )
    };
    let feeds: String = (0..feeds).map(feed).collect();
    Ok(std::fs::write(
        dir.join("recorder.toml"),
        format!("site = \"a\"\nrecorder = \"b\"\nenv = \"c\"\n{feeds}{rest}"),
    )?)
}

pub struct Running(Child, BufReader<ChildStderr>);

impl Running {
    /// Returns once it has said `ready`. The script ends by starting the program with `exec`.
    pub fn start(dir: &Path, script: &str, ready: &str) -> anyhow::Result<Self> {
        let mut child = sh(dir, &format!("exec >&2; {script}")).stderr(Stdio::piped()).spawn()?;
        let (mut log, mut said) =
            (BufReader::new(child.stderr.take().expect("piped")), String::new());
        while !said.contains(ready) {
            ensure!(log.read_line(&mut said)? > 0, "{script}: {said}");
        }
        Ok(Self(child, log))
    }

    pub fn pinned(dir: &Path, line: &str, ready: &str) -> anyhow::Result<Self> {
        Self::pinned_after(dir, "", line, ready)
    }

    /// `setup` is run first, in the same shell.
    pub fn pinned_after(dir: &Path, setup: &str, line: &str, ready: &str) -> anyhow::Result<Self> {
        Self::start(dir, &format!("{setup} exec taskset -c {} {line}", last_cpu()), ready)
    }

    pub fn recorder(dir: &Path, feeds: u8, (rest, flags): (&str, &str)) -> anyhow::Result<Self> {
        configure(dir, "sub0", feeds, rest)?;
        Self::pinned(dir, &format!("{RECORD} {flags}"), RECORDING)
    }

    /// Bytes that it has had a disk read or write.
    pub fn disk_bytes(&self) -> anyhow::Result<f64> {
        let counters = std::fs::read_to_string(format!("/proc/{}/io", self.0.id()))?;
        let counter = |name| {
            let value = counters
                .lines()
                .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
            value.with_context(|| format!("the kernel counts no {name}"))
        };
        Ok(counter("read_bytes:")? + counter("write_bytes:")?)
    }

    /// Of all its threads so far, those that have ended included.
    pub fn cpu_ns(&self) -> anyhow::Result<f64> {
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.0.id() as i32))?;
        Ok(std::time::Duration::from(clock.now()?).as_nanos() as f64)
    }

    pub fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        Ok(kill(Pid::from_raw(self.0.id() as i32), signal)?)
    }

    pub fn peak_mebibytes(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line = status.lines().find(|it| it.starts_with("VmHWM")).unwrap_or_default();
        Ok(crate::measure::number_before(line, "kB")? / 1024.0)
    }

    /// Returns the CPU nanoseconds of its whole life, and what else it said.
    pub fn stop(&mut self) -> anyhow::Result<(f64, String)> {
        self.signal(Signal::SIGINT)?;
        self.wait()
    }

    pub fn wait(&mut self) -> anyhow::Result<(f64, String)> {
        let (before, mut said) = (children_ns(), String::new());
        self.1.read_to_string(&mut said)?;
        self.0.wait()?;
        Ok((children_ns() - before, said))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The `[clickhouse]` table of a server that acknowledges every insert, since only our side of it
/// is measured.
pub fn discarding_server() -> anyhow::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let table = format!(
        "[clickhouse]\nendpoint = \"http://{}\"\ndatabase = \"d\"\n",
        listener.local_addr()?
    );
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
    Ok(table)
}
