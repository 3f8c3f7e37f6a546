//! Another host: a network namespace beside the test's own.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::sched::{CloneFlags, setns};

use super::sh;

pub const TUNNEL: &str = "doublezero1";

pub struct Network {
    namespace: File,
    uplink: String,
    nth: usize,
}

fn current() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

impl Network {
    /// Joined to the test's network by a veth: `uplink` here, at 10.`nth`.0.1, and `eth0` there, at
    /// 10.`nth`.0.2. The test must have a [`super::Rig`] with a network.
    pub fn new(uplink: &str, nth: usize) -> Self {
        let create = || dz_runtime::namespace::enter_network().map(|()| current());
        let namespace = std::thread::spawn(create).join().unwrap().unwrap();
        let network = Self { namespace, uplink: uplink.into(), nth };
        network
            .sh("for it in all default; do echo 0 > /proc/sys/net/ipv4/conf/$it/rp_filter; done");
        network.connect(uplink, "eth0", &format!("10.{nth}.0"));
        network
    }

    /// Adds a veth, with addresses .1 here and .2 there in the /24 that starts with `prefix`.
    pub fn connect(&self, here: &str, there: &str, prefix: &str) {
        let path = format!("/proc/{}/fd/{}", std::process::id(), self.namespace.as_raw_fd());
        // The neighbour is fixed, so that nothing waits for ARP.
        let mac = "02:00:00:00:00:02";
        sh(&format!(
            "ip link add {here} type veth peer name {there} address {mac} netns {path}
            ip addr add {prefix}.1/24 dev {here}; ip link set {here} up
            ip neigh add {prefix}.2 lladdr {mac} dev {here}"
        ));
        self.sh(&format!("ip addr add {prefix}.2/24 dev {there}; ip link set {there} up"));
        super::wait_until("carrier", || sh(&format!("ip link show {here}")).contains("state UP"));
    }

    /// Adds both ends of a tunnel over `eth0`, and returns the name of the one here. VXLAN with no
    /// `dev` stands in for DoubleZero's GRE tunnel, which also names no lower device.
    pub fn add_tunnel(&self) -> String {
        let entry = format!("{}-tunnel", self.uplink);
        sh(&self.tunnel_end(&entry, 1, 2));
        self.add_own_tunnel_end();
        entry
    }

    pub fn add_own_tunnel_end(&self) {
        self.sh(&self.tunnel_end(TUNNEL, 2, 1));
    }

    fn tunnel_end(&self, name: &str, local: u8, remote: u8) -> String {
        let nth = self.nth;
        format!(
            "ip link add {name} type vxlan id 7{nth} dstport 4789 \
             local 10.{nth}.0.{local} remote 10.{nth}.0.{remote}; ip link set {name} up"
        )
    }

    /// Runs `work` there. What it opens or starts stays there.
    #[track_caller]
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let home = current();
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
        let outcome = work();
        setns(home, CloneFlags::CLONE_NEWNET).unwrap();
        outcome
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.enter(|| sh(script))
    }
}

/// An nftables chain with one rule, in a table that [`NO_FIREWALL`] deletes.
pub fn firewall(family: &str, hook: &str, rule: &str) -> String {
    let chain = format!("chain c {{ type filter hook {hook} priority 0; {rule}; }}");
    format!("nft 'table {family} t {{ {chain}; }}'")
}

pub const NO_FIREWALL: &str = "nft flush ruleset";
