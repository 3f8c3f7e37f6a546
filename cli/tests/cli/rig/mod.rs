//! A private network, a scratch directory, and the binary.

mod archive;
mod network;
mod process;
#[cfg(feature = "rows")]
pub mod store;
mod traffic;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;

pub use archive::Archive;
pub use network::{NO_FIREWALL, Network, TUNNEL, firewall};
pub use process::{Process, http};
pub use traffic::{Numbered, Tun, with_udp_checksum};

pub const RECORDER: &str = env!("CARGO_BIN_EXE_dz-recorder");
pub const METRICS: &str = "127.0.0.1:9100";
pub const ADMIN: &str = "127.0.0.1:9102";

/// Says that the test was skipped, or in CI fails it.
pub fn skip<T>(why: &str) -> Option<T> {
    assert!(std::env::var_os("CI").is_none(), "CI must provide {why}");
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    // Past the harness's capture, which hides the output of a test that passes.
    std::io::stderr().write_all(format!("skipped {name}: it needs {why}\n").as_bytes()).unwrap();
    None
}

pub fn shared(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared").join(name);
    if path.exists() { Some(path) } else { skip("../shared") }
}

pub fn tools(names: &[&str]) -> Option<()> {
    let missing =
        names.iter().find(|name| !sh_status(&format!("command -v {name}")).status.success());
    missing.map_or(Some(()), |name| skip(name))
}

fn sh_status(script: &str) -> Output {
    Command::new("sh").args(["-ec", script]).output().unwrap()
}

#[track_caller]
pub fn sh(script: &str) -> String {
    let output = sh_status(script);
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A finished command.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let [out, err] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Self { code: status.code().unwrap_or(-1), out, err }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn refused(&self, words: &[&str]) {
        assert!(
            self.code == 1 && words.iter().all(|it| self.err.contains(it)),
            "{words:?} {self:#?}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

/// Printed, so that a failure can be repeated with `SEED`.
pub fn rng() -> fastrand::Rng {
    let seed = std::env::var("SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().unwrap());
    println!("SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// The `nth` feed, on `interface`. Its traffic comes from `Numbered::to(nth, ..)`.
pub fn feed(nth: u8, interface: &str) -> String {
    format!(
        "[[feed]]\nspec = \"f{nth}\"\nmulticast_group = \"233.252.0.{}\"\ninterface = \"{interface}\"\n\
         mktdata_port = 40000\nrefdata_port = 40001\n",
        10 + nth
    )
}

/// A whole file. `archive` is more keys of that table, and may go on to other tables.
pub fn config(feeds: &str, capture: &str, archive: &str) -> String {
    let buffer = if capture.contains("buffer") { "" } else { "buffer = \"16MiB\"\n" };
    format!(
        "site = \"ams\"\nrecorder = \"r1\"\nenv = \"test\"\n{feeds}\n[capture]\n{buffer}{capture}\n\
         [archive]\nstaging_dir = \"disk/staging\"\ncompleted_dir = \"disk/completed\"\n{archive}\n"
    )
}

pub struct Rig {
    dir: tempfile::TempDir,
    mounted: bool,
}

impl Rig {
    /// With no network of its own, so nothing may be sent.
    pub fn offline() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), mounted: false }
    }

    /// This thread gets its own network, where what is sent on `pub0` arrives on `sub0`.
    pub fn new() -> Option<Self> {
        tools(&["ip"])?;
        if dz_runtime::namespace::enter_network().is_err() {
            return skip("root, for network namespaces");
        }
        sh("for it in all default; do echo 0 > /proc/sys/net/ipv4/conf/$it/rp_filter; done
            ip link add pub0 type veth peer name sub0
            ip addr add 192.0.2.50/24 dev sub0
            ip link set pub0 up; ip link set sub0 up");
        wait_until("carrier", || sh("ip link show sub0").contains("state UP"));
        Some(Self::offline())
    }

    /// Puts a small filesystem under the archive: `tmpfs` with any options after it, or ext4 with 4096-byte sectors.
    pub fn mount(&mut self, kind: &str, mebibytes: u32) -> Option<()> {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        let mount = match kind {
            _ if kind.starts_with("tmpfs") => {
                format!("mount -t {kind} -o size={mebibytes}m none disk")
            }
            _ => format!(
                "truncate -s {mebibytes}M image; mkfs.ext4 -q -b 4096 -m 0 image
                 device=$(losetup --find --show --sector-size 4096 image)
                 mount $device disk; losetup -d $device"
            ),
        };
        let script = format!(
            "cd {}; mount --make-rprivate /; mkdir disk; {mount}",
            self.dir.path().display()
        );
        self.mounted = sh_status(&script).status.success();
        if self.mounted { Some(()) } else { skip("to mount filesystems") }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&format!("cd {}; {script}", self.dir.path().display()))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    /// `line` is split at spaces, and run in the scratch directory.
    pub fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(line.split_whitespace()).current_dir(self.dir.path());
        command.env("DZ_RECORDER_PANIC_DIR", self.path("panics"));
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(RECORDER, line))
    }

    pub fn check(&self, config: &str) -> Ran {
        self.write("check.toml", config);
        self.run("--config check.toml --check")
    }

    /// Returns once it is recording.
    #[track_caller]
    pub fn record(&self, config: &str) -> Process {
        self.write("recorder.toml", config);
        let recorder =
            Process::spawn(&mut self.command(RECORDER, "--config recorder.toml --run-for 5m"));
        recorder.wait_for_log(" recording to ");
        recorder
    }

    #[track_caller]
    pub fn archive(&self, nth: u8) -> Archive {
        Archive::read(&self.path(&format!("disk/completed/f{nth}")))
    }

    /// The reasons of the archive's gaps, each once.
    pub fn reasons(&self) -> Vec<String> {
        let report = self.run("report disk/completed --json").ok().json();
        let gaps = report["gaps"].as_array().unwrap().iter();
        let reasons = gaps.map(|gap| gap["reason"].as_str().unwrap().to_owned());
        reasons.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// All that a feed's unfinished segments have on disk, compressed or spilled.
    pub fn staged(&self, nth: u8) -> Vec<u8> {
        let script = format!("cd disk/staging/f{nth}; zstd -dcq .*.frame; cat *.pcapng");
        self.command("sh", "-c").arg(script).output().unwrap().stdout
    }

    /// The files in a directory whose names end this way.
    pub fn names(&self, dir: &str, suffix: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(dir)).into_iter().flatten();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.ends_with(suffix)).collect();
        names.sort();
        names
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.mounted {
            sh_status(&format!(
                "fsfreeze -u {0} || true; umount -l {0}",
                self.path("disk").display()
            ));
        }
    }
}

/// The sum of the series of a family that hold all of `labels`.
pub fn metric(text: &str, name: &str, labels: &str) -> f64 {
    let series =
        text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(labels));
    let values = series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {name} with {labels} in\n{text}"))
}

/// One of the running recorder's, without its prefix.
pub fn scraped(name: &str) -> f64 {
    metric(&http(METRICS, "GET /metrics", "").1, &format!("dz_recorder_{name}"), "")
}

pub fn status() -> Value {
    let mut answer = (0, String::new());
    // The actor may be restarting.
    wait_until("an answer", || {
        answer = http(ADMIN, "GET /status", "");
        answer.0 == 200
    });
    serde_json::from_str(&answer.1).unwrap()
}
