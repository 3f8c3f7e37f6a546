//! Two archiving sites with their loaders, and one in inline mode, under every fault in turn.
//! `scripts/soak` runs it.

mod audit;
mod program;
mod publisher;

use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dz_actors::Sender;
use dz_runtime::wall_ns;
use nix::sys::signal::Signal;

use crate::rig::store::{LOADER, Store, Trouble, proxy, proxy_on};
use crate::rig::*;
use program::Program;
use publisher::Publisher;

/// The first captures with rings, the second with sockets, and the third is in inline mode.
const SITES: [&str; 3] = ["ams", "fra", "lon"];
const SOCKETS: usize = 1;
const INLINE: usize = 2;
const BURST: usize = 8000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Burst,
    /// A burst, while a recorder is stopped.
    Stall(usize),
    /// Of the recorders and then the loaders.
    Kill(usize),
    Flap(usize),
    /// The tunnel is deleted, and made again.
    Reconnect(usize),
    /// Of the NIC under the tunnel.
    NicFlap(usize),
    /// Every host's firewall drops the tunnel's packets, so that no site has them.
    Firewall,
    /// Likewise for every NIC's MTU.
    LowMtu,
    /// The sockets' host has no route to the publisher, and a strict `rp_filter`.
    ReversePath,
    Corruption(usize),
    FullDisk(usize),
    Outage,
    StoreCrash,
}

struct Fleet {
    sites: [Rig; SITES.len()],
    hosts: Vec<Rc<Network>>,
    /// The way into each host's tunnel, until the publisher takes them.
    tunnels: Vec<Sender>,
    programs: Vec<Program>,
    store: Store,
    proxy: Arc<std::sync::Mutex<store::Script>>,
    publisher: Arc<Publisher>,
}

impl Fleet {
    fn start(rig: &Rig, limit: Duration) -> Option<Self> {
        let (store, publisher) = (Store::with_schema(rig)?, Arc::new(Publisher::default()));
        // Copies, so that a build meanwhile changes nothing.
        rig.sh(&match std::env::var("SOAK_BINARIES") {
            Ok(dir) => {
                format!("cp '{dir}/dz-recorder' recorder; cp '{dir}/dz-recorder-load' loader")
            }
            Err(_) => format!("cp {RECORDER} recorder; cp {LOADER} loader"),
        });
        let [recorder, loader] =
            ["recorder", "loader"].map(|it| rig.path(it).display().to_string());
        let (endpoint, proxy) = proxy(&store);
        let destination =
            |endpoint: &str| store.table(endpoint) + "timeout = 5\ninsert_max_delay = 3\n";
        let (mut hosts, mut tunnels) = (Vec::new(), Vec::new());
        let (mut sites, mut programs) = (SITES.map(|_| Rig::offline()), Vec::new());
        for (nth, (site, name)) in sites.iter_mut().zip(SITES).enumerate() {
            site.mount("tmpfs", 96)?;
            let host = Rc::new(Network::new(name, nth));
            tunnels.push(Sender::open(&host.add_tunnel()).unwrap());
            let local = host.enter(|| TcpListener::bind("127.0.0.1:0").unwrap());
            let [direct, loaded] =
                [&proxy_on(local, &store, &proxy), &endpoint].map(|it| destination(it));
            site.sh("mkdir disk/spool disk/completed");
            let feeds = feed(0, TUNNEL) + &feed(1, TUNNEL) + "snapshot_port = 40002\n";
            let capture = ["buffer = \"2MiB\"", "mode = \"socket\"", "buffer = \"4MiB\""][nth];
            let file = config(&feeds, capture, "rotate_interval = \"2s\"").replace("ams", name);
            let file = if nth == INLINE { file.split("[archive]").next().unwrap() } else { &file };
            let ports = "[metrics]\nlisten_addr = \"127.0.0.1:0\"\n";
            site.write("recorder.toml", format!("{file}{ports}"));
            let inline = "[inline]\nspool_dir = \"disk/spool\"\nledger = \"disk/ledger.jsonl\"";
            site.write("inline.toml", format!("{inline}\nwindow_interval = \"1s\"\n{direct}"));
            let loader = format!(
                "[loader]\nsite = \"{name}\"\nrecorder = \"r1\"\nobjects_dir = \"disk/completed\"\n\
                 ledger = \"disk/ledger.jsonl\"\npoll_interval = 1\n\
                 [[market_data]]\nfeed = \"f1\"\nmagic = 0x4442\n\
                 [[conformance]]\nfeed = \"f1\"\n{ports}{loaded}"
            );
            site.write("loader.toml", loader);
            let mode = if nth == INLINE { "--inline-config inline.toml" } else { "" };
            let line = format!("--config recorder.toml {mode} --run-for {}s", limit.as_secs());
            let command = site.command(&recorder, &line);
            programs.push(Program::start(format!("recorder {name}"), command, Some(host.clone())));
            hosts.push(host);
        }
        for (site, name) in sites.iter().zip(SITES).take(INLINE) {
            let command = site.command(&loader, "--config loader.toml --watch");
            programs.push(Program::start(format!("loader {name}"), command, None));
        }
        Some(Self { sites, hosts, tunnels, programs, store, proxy, publisher })
    }

    fn suffer(&mut self, fault: Fault, millis: u64, rng: &mut fastrand::Rng) {
        match fault {
            Fault::Burst => self.publisher.burst.store(BURST, Relaxed),
            Fault::Stall(site) => {
                self.programs[site].process().freeze();
                self.publisher.burst.store(BURST, Relaxed);
                pause(millis);
                self.programs[site].process().signal(Signal::SIGCONT);
            }
            Fault::Kill(nth) => {
                self.programs[nth].kill();
                pause(millis / 4);
                self.programs[nth].revive();
            }
            Fault::Flap(site) | Fault::NicFlap(site) => {
                let device = if matches!(fault, Fault::Flap(_)) { TUNNEL } else { "eth0" };
                let set = |state| format!("ip link set {device} {state}");
                impose(&self.hosts[site..=site], &set("down"), millis / 4, &set("up"));
            }
            Fault::Reconnect(site) => {
                self.hosts[site].sh(&format!("ip link del {TUNNEL}"));
                pause(millis / 4);
                self.hosts[site].add_own_tunnel_end();
            }
            Fault::Firewall => {
                let rule = firewall("ip", "input", "udp dport 4789 drop");
                impose(&self.hosts, &rule, millis / 2, NO_FIREWALL);
            }
            Fault::LowMtu => {
                let set = |mtu| format!("ip link set eth0 mtu {mtu}");
                impose(&self.hosts, &set(200), millis / 2, &set(1500));
            }
            Fault::ReversePath => {
                let set = |mode| format!("echo {mode} > /proc/sys/net/ipv4/conf/all/rp_filter");
                impose(&self.hosts[SOCKETS..=SOCKETS], &set(1), millis / 2, &set(0));
            }
            Fault::Corruption(site) => self.publisher.corrupt[site].store(rng.usize(1..5), Relaxed),
            Fault::FullDisk(site) => {
                // Again and again, since the recorder makes room.
                let until = Instant::now() + Duration::from_millis(1200 + millis);
                while Instant::now() < until {
                    self.sites[site].sh("cat /dev/zero >> disk/filler 2>/dev/null || true");
                    pause(100);
                }
                self.sites[site].sh("rm disk/filler");
            }
            Fault::Outage => {
                let unavailable = Trouble::Answer("503 Unavailable\r\n\r\n".into());
                self.proxy.lock().unwrap().always =
                    rng.choice([Trouble::Hang, Trouble::DropReply, unavailable]);
                pause(3000 + millis * 2);
                self.proxy.lock().unwrap().always = None;
            }
            Fault::StoreCrash => self.store.crash(),
        }
    }

    /// Waits a while, and notes what each program uses.
    fn rest(&mut self, millis: u64) {
        for _ in 0..4 {
            pause(millis / 4);
            self.programs.iter_mut().for_each(Program::sample);
        }
    }

    /// Stops everything, once all of its rows are in the store.
    fn drain(&mut self, rig: &Rig) {
        self.programs.iter_mut().for_each(|it| drop(it.stop()));
        for site in &self.sites[..INLINE] {
            let programs = rig.path("").display().to_string();
            site.sh(&format!("{programs}loader --config loader.toml --once"));
            site.sh(&format!("{programs}recorder verify disk/completed"));
        }
        self.programs[INLINE].revive();
        let spooled = |feed| self.sites[INLINE].names(feed, ".dzw").len();
        wait_until("the spool drains", || spooled("disk/spool/f0") + spooled("disk/spool/f1") == 0);
        self.programs[INLINE].stop();
    }
}

/// Runs `fault` on each host, and `mend` after a while.
fn impose(hosts: &[Rc<Network>], fault: &str, millis: u64, mend: &str) {
    hosts.iter().for_each(|host| drop(host.sh(fault)));
    pause(millis);
    hosts.iter().for_each(|host| drop(host.sh(mend)));
}

/// Kills come first, so that every program then has a long life in which to leak.
fn round(rng: &mut fastrand::Rng, with_kills: bool) -> Vec<Fault> {
    use Fault::*;
    let mut site = || rng.usize(..SITES.len());
    let mut faults = vec![Burst, Stall(site()), Flap(site()), Reconnect(site()), Outage];
    faults.extend([NicFlap(site()), Firewall, LowMtu, ReversePath, Corruption(site())]);
    faults.extend([FullDisk(rng.usize(..INLINE)), FullDisk(INLINE)]);
    rng.shuffle(&mut faults);
    let mut kills: Vec<_> = (0..SITES.len() + INLINE).map(Kill).chain([StoreCrash]).collect();
    rng.shuffle(&mut kills);
    if with_kills { [kills, faults].concat() } else { faults }
}

#[test]
#[ignore = "it takes minutes: run scripts/soak"]
fn under_every_fault_all_is_accounted_for_no_verdict_is_wrong_and_nothing_leaks() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(60, |it| it.parse().unwrap());
    let (length, mut rng) = (Duration::from_secs(seconds), rng());
    let limit = length + Duration::from_secs(300);
    let Some(((), rig)) = tools(&["nft"]).zip(Rig::new()) else { return };
    let Some(mut fleet) = Fleet::start(&rig, limit) else { return };
    let (publisher, seeded, started) = (fleet.publisher.clone(), rng.fork(), Instant::now());
    let tunnels = std::mem::take(&mut fleet.tunnels);
    let sending = std::thread::spawn(move || publisher.run(tunnels, seeded, started + limit));
    // A gap takes an earlier arrival.
    wait_until("every site has every port", || {
        pause(300);
        fleet.store.query("SELECT uniqExact(site, feed, dst_port) FROM db.datagram") == "12"
    });
    fleet.publisher.loses.store(true, Relaxed);
    fleet.rest(3000);

    // A longer soak has longer faults.
    let scale = (seconds / 60).clamp(1, 5);
    let mut first = true;
    while first || started.elapsed() < length {
        for fault in round(&mut rng, first || started.elapsed() < length / 3) {
            if first || started.elapsed() < length {
                let millis = rng.u64(100..1500 * scale);
                println!("{} {fault:?} {millis} ms", dz_storage::format_time(wall_ns()));
                fleet.suffer(fault, millis, &mut rng);
                fleet.rest(rng.u64(500..2000 * scale));
            }
        }
        first = false;
    }
    fleet.publisher.loses.store(false, Relaxed);
    let until_ns = wall_ns();
    fleet.rest(3000);
    fleet.publisher.stop.store(true, Relaxed);
    let record = sending.join().unwrap();

    let mut wrong: Vec<_> = fleet.programs.iter().filter_map(Program::growth).collect();
    fleet.drain(&rig);
    wrong.extend(audit::audit(&fleet.store, &record, until_ns));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
