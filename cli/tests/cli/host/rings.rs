//! Loss between the NIC and a ring.
#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dz_wire::Cause;
use nix::sys::socket::{setsockopt, sockopt};

use super::*;

#[test]
fn what_the_firewall_or_a_filter_drops_under_the_tunnel_is_the_recorders() {
    let Some(mut fleet) = Fleet::on(TUNNEL) else { return };
    fleet.record(Capture::Rings, &feed(1, TUNNEL));
    assert_eq!(fleet.sites[0].status()["underlay"], serde_json::json!(["eth0"]));
    let outer = "udp dport 4789 drop";
    let faults = [
        (firewall("ip", "input", outer), NO_FIREWALL),
        (firewall("ip", "prerouting", outer), NO_FIREWALL),
        (firewall("netdev", "ingress device eth0", outer), NO_FIREWALL),
    ];
    let firsts = faults.map(|(fault, mend)| {
        pause(APART_MILLIS);
        fleet.send_during(&fault, mend)
    });
    let lost = fleet.lose_outside();
    assert_eq!(fleet.sites[0].metric("host_drops_total", "feed=\"f0\""), 60.0);
    assert_eq!(fleet.sites[0].metric("host_drops_total", "feed=\"f1\""), 0.0);
    wait_until("they stay missing", || {
        fleet.sites[0].metric("missing_datagrams_total", "") == 62.0
    });
    let report = fleet.stop();
    for first in firsts {
        report.assert_both(first, 20, "host_loss", "seen at the NIC only: 20");
    }
    report.assert_blames_outside(lost);
}

#[test]
fn a_host_loss_that_explains_part_of_a_gap_withholds_the_rest() {
    let Some(mut fleet) = Fleet::recording(TUNNEL, Capture::Rings) else { return };
    fleet.send(10);
    fleet.sites[0].network.sh(&firewall("ip", "input", "udp dport 4789 drop"));
    let first = fleet.send_to(&[0], 1);
    fleet.send_to(&[], 9);
    fleet.sh(NO_FIREWALL);
    fleet.send(10);
    assert_eq!(
        fleet.stop().from(first),
        [("ams", 10, "host_drops"), ("fra", 10, "site_withholds")]
    );
}

#[test]
fn later_fragments_that_the_firewall_drops_blame_nobody() {
    for is_inner in [true, false] {
        let Some(mut fleet) = Fleet::recording(TUNNEL, Capture::Rings) else { return };
        fleet.send(10);
        let rule = match is_inner {
            true => "udp length > 900 udp length < 1400 drop",
            false => "ip frag-off & 0x1fff != 0 drop",
        };
        fleet.sh(&firewall("netdev", "ingress device eth0", rule));
        let mut payload = fleet.feed.payload();
        payload.resize(if is_inner { 2500 } else { 1400 }, 0);
        let udp = dz_wire::packet::Udp {
            src: fleet.feed.src,
            dst: fleet.feed.dst,
            ttl: 8,
            payload: &payload,
            wire_len: payload.len() as u32,
        };
        for site in &mut fleet.sites {
            if !is_inner {
                sh(&format!("ip link set {} mtu 1000", site.name));
            }
            let datagram =
                udp.received(0, Default::default(), Default::default(), Default::default(), 0);
            site.sender.datagram(&datagram).and_then(|()| site.sender.flush()).unwrap();
        }
        fleet.send(10);
        fleet.stop().assert_both(10, 1, "host_drops", "fragments");
    }
}

#[test]
fn an_mtu_that_is_too_low_names_rx_dropped() {
    for device in ["eth0", TUNNEL] {
        let Some(mut fleet) = Fleet::recording(device, Capture::Rings) else { return };
        let first = fleet.send_during("ip link set eth0 mtu 200", "ip link set eth0 mtu 1500");
        fleet.stop().assert_both(first, 20, "interface_drops", "rx_dropped");
    }
}

#[test]
#[ignore = "every namespace shares a CPU's backlog, so scripts/test runs it alone"]
fn a_backlog_that_overflows_blames_nobody() {
    let cpus = dz_runtime::cpus::allowed().unwrap();
    let Some(()) = (if cpus.len() < 2 { skip("two CPUs") } else { Some(()) }) else { return };
    // Only the first namespace has the setting.
    let backlog = std::fs::read_to_string("/proc/sys/net/core/netdev_max_backlog");
    let backlog: usize = backlog.map_or(16_384, |it| it.trim().parse().unwrap());
    for device in ["eth0", TUNNEL] {
        let Some(mut fleet) = Fleet::recording(device, Capture::Rings) else { return };
        // RPS hands each packet to another CPU, which a long chain of rules keeps busy.
        let rules = "ip id 1 ip ttl 1 counter\n".repeat(8000);
        let chain =
            format!("type filter hook prerouting priority 0\niif != {device} accept\n{rules}");
        fleet.rig.write("slow.nft", format!("table ip t {{\nchain c {{\n{chain}}}\n}}\n"));
        fleet.sh(&format!(
            "nft -f {}
            unshare -m sh -c 'mount -t sysfs none /sys
                echo {:x} > /sys/class/net/{device}/queues/rx-0/rps_cpus'",
            fleet.rig.path("slow.nft").display(),
            1 << cpus[1]
        ));
        // What waits in the backlog is charged to its sender, which would wait too.
        sh("ip addr add 192.0.2.10/32 dev lo");
        let sockets = SITES.map(|name| {
            let socket = UdpSocket::bind("192.0.2.10:0").unwrap();
            let entry = if device == TUNNEL { format!("{name}-tunnel") } else { name.into() };
            setsockopt(&socket, sockopt::BindToDevice, &entry.into()).unwrap();
            setsockopt(&socket, sockopt::SndBufForce, &(1 << 28)).unwrap();
            socket
        });
        dz_runtime::cpus::pin(&cpus[..1]).unwrap();
        for _ in 0..2 * backlog {
            let payload = fleet.feed.payload();
            sockets.iter().for_each(|it| _ = it.send_to(&payload, fleet.feed.dst));
        }
        dz_runtime::cpus::pin(&cpus).unwrap();
        fleet.sh(NO_FIREWALL);
        pause(500);
        fleet.send(10);
        pause(100);
        let report = fleet.stop();
        assert!(!report.gaps().is_empty(), "nothing overflowed on {device}");
        for gap in report.gaps() {
            assert!(
                ["recorder", "unverifiable"].contains(&gap["verdict"].as_str().unwrap()),
                "{gap}"
            );
            assert_ne!(gap["host_evidence"], "", "{gap}");
        }
    }
}

#[test]
fn an_outage_of_the_nic_under_the_tunnel_is_blind_whatever_the_routes_do() {
    for underlay in ["", "underlay = \"eth0\"\n"] {
        let Some(mut fleet) = Fleet::on(TUNNEL) else { return };
        for (nth, site) in fleet.sites.iter().enumerate() {
            site.network.connect(&format!("office{nth}"), "eth1", &format!("10.{nth}.1"));
        }
        // Only the first has somewhere else for the route to go.
        fleet.sites[0].network.sh("ip route add default via 10.0.1.1");
        fleet.record(Capture::Rings, underlay);
        let mut firsts = Vec::new();
        for is_carrier in [false, true] {
            let set = |fleet: &Fleet, state: &str| match is_carrier {
                true => SITES.iter().for_each(|it| drop(sh(&format!("ip link set {it} {state}")))),
                false => fleet.sh(&format!("ip link set eth0 {state}")),
            };
            fleet.send(10);
            fleet.feed.settle();
            set(&fleet, "down");
            wait_until("it is noticed", || fleet.sites.iter().all(|site| !site.is_ready()));
            pause(300);
            firsts.push(fleet.send(20));
            fleet.feed.settle();
            assert_eq!(fleet.sites[0].status()["joined"], false);
            set(&fleet, "up");
            wait_until("it is back", || fleet.sites.iter().all(Site::is_ready));
            for (nth, name) in SITES.iter().enumerate() {
                sh(&format!("ip neigh replace 10.{nth}.0.2 lladdr 02:00:00:00:00:02 dev {name}"));
            }
        }
        let lost = fleet.lose_outside();
        let report = fleet.stop();
        firsts.iter().for_each(|first| report.assert_both(*first, 20, "blind", ""));
        report.assert_blames_outside(lost);
        for site in &fleet.sites {
            let blind = site.dir.archive(0).losses(Cause::Blind);
            for (from_ns, to_ns) in firsts.iter().map(|first| fleet.feed.sent[*first as usize]) {
                assert!(
                    blind.iter().any(|it| it.from_ns <= from_ns && to_ns <= it.to_ns),
                    "{blind:?}"
                );
            }
        }
    }
}

#[test]
fn a_tunnel_whose_local_address_is_removed_is_blind() {
    let Some(mut fleet) = Fleet::recording(TUNNEL, Capture::Rings) else { return };
    let set = |fleet: &Fleet, verb: &str, is_ready: bool| {
        for (nth, site) in fleet.sites.iter().enumerate() {
            site.network.sh(&format!("ip addr {verb} 10.{nth}.0.2/24 dev eth0"));
            wait_until("it is noticed", || site.is_ready() == is_ready);
        }
    };
    fleet.send(10);
    set(&fleet, "del", false);
    // Once its neighbour entry has expired, the router has nowhere to send them.
    let first = fleet.send_to(&[], 20);
    set(&fleet, "add", true);
    fleet.send(10);
    fleet.stop().assert_both(first, 20, "blind", "");
}

#[test]
fn the_nic_is_followed_as_routes_change_and_one_that_no_route_names_proves_nothing() {
    let Some(mut fleet) = Fleet::on(TUNNEL) else { return };
    for (nth, site) in fleet.sites.iter().enumerate() {
        site.network.connect(&format!("second{nth}"), "eth1", &format!("10.{nth}.1"));
    }
    fleet.record(Capture::Rings, "");
    let dropping = firewall("ip", "input", "udp dport 4789 drop");
    for nth in 0..2 {
        sh(&format!("ip route add 10.{nth}.0.2/32 via 10.{nth}.1.2"));
    }
    wait_until("the counts do not fit", || {
        fleet.send(1);
        fleet.sites.iter().all(|site| site.status()["unwatched"] == serde_json::json!(["route"]))
    });
    pause(200);
    let unseen = fleet.send_during(&dropping, NO_FIREWALL);
    pause(300);

    for (nth, site) in fleet.sites.iter().enumerate() {
        site.network.sh(&format!("ip route add 10.{nth}.0.1/32 via 10.{nth}.1.1"));
        wait_until("it is followed", || site.status()["underlay"] == serde_json::json!(["eth1"]));
    }
    let seen = fleet.send_during(&dropping, NO_FIREWALL);
    let lost = fleet.lose_outside();
    let report = fleet.stop();
    report.assert_both(unseen, 20, "host_unwatched", "a NIC that the route does not name");
    report.assert_both(seen, 20, "host_loss", "");
    report.assert_blames_outside(lost);
}

#[test]
fn a_bridge_or_a_macvlan_is_watched_down_to_its_nic() {
    for (create, hook) in [
        ("ip link add top type bridge mcast_snooping 0; ip link set eth0 master top", "bridge"),
        ("ip link add top link eth0 type macvlan", "netdev"),
    ] {
        let Some(mut fleet) = Fleet::on("top") else { return };
        fleet.sh(&format!("{create}; ip link set top up"));
        for site in &fleet.sites {
            wait_until("up", || site.network.sh("ip link show top").contains("state UP"));
        }
        fleet.record(Capture::Rings, "");
        let place = if hook == "bridge" { "input" } else { "ingress device eth0" };
        let lost = fleet.lose_outside();
        let first = fleet.send_during(&firewall(hook, place, "udp dport 40000 drop"), NO_FIREWALL);
        pause(100);
        let report = fleet.stop();
        report.assert_both(first, 20, "host_loss", "");
        report.assert_blames_outside(lost);
    }
}

#[test]
fn unrelated_drops_and_lldp_do_not_withhold_a_verdict() {
    let Some(mut fleet) = Fleet::on(TUNNEL) else { return };
    // With an ingress hook, the kernel counts LLDP as dropped even while it is being captured.
    fleet.sh(&firewall("ip", "input", "udp dport 9 counter drop"));
    fleet.sh(&firewall("netdev", "ingress device eth0", "udp dport 7 drop"));
    fleet.record(Capture::Rings, "");
    let (stop, deadline) = (AtomicBool::new(false), Instant::now() + Duration::from_secs(60));
    let mut nics = SITES.map(|name| Sender::open(name).unwrap());
    let mut tunnels = SITES.map(|name| Sender::open(&format!("{name}-tunnel")).unwrap());
    let (socket, mut other_group) = (UdpSocket::bind("0.0.0.0:0").unwrap(), Numbered::to(9, 100));
    let lldp = [&[1, 0x80, 0xC2, 0, 0, 0x0E, 2, 0, 0, 0, 0, 1, 0x88, 0xCC][..], &[0; 50]].concat();
    let lost = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) && Instant::now() < deadline {
                for nth in 0..2 {
                    (0..20).for_each(|_| _ = socket.send_to(b"noise", format!("10.{nth}.0.2:9")));
                    nics[nth].frame(&lldp, &[]).and_then(|()| nics[nth].flush()).unwrap();
                    tunnels[nth].frame(&lldp, &[]).unwrap();
                    other_group.send(&mut tunnels[nth], 1);
                }
                pause(10);
            }
        });
        let lost = fleet.lose_outside();
        stop.store(true, Relaxed);
        lost
    });
    let counted = fleet.sites[0].network.sh("nft list table ip t");
    let dropped = counted.split("packets ").nth(1).unwrap().split(' ').next().unwrap();
    assert!(dropped.parse::<u32>().unwrap() > 500, "{counted}");
    let report = fleet.stop();
    report.assert_blames_outside(lost);
    assert_eq!(report.gaps().len(), 3);
}

/// Attaches an XDP program that gives every packet `action`, until the result is dropped.
fn attach_xdp(device: &str, action: u32) -> Option<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;
    const TYPE_XDP: u64 = 6;
    const ATTACH_XDP: u64 = 37;
    const GENERIC_MODE: u64 = 2;
    let bpf = |command: i32, attributes: [u64; 4]| {
        // SAFETY: the kernel reads the attributes, and what they point to, during the call. A
        // result that is not negative is a new descriptor.
        unsafe {
            let fd = libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), 32);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as i32))
        }
    };
    // r0 = action; exit
    let code = [0xB7 | u64::from(action) << 32, 0x95];
    let load = [TYPE_XDP | 2 << 32, code.as_ptr() as u64, c"GPL".as_ptr() as u64, 0];
    let program = bpf(PROG_LOAD, load)?;
    let index = u64::from(nix::net::if_::if_nametoindex(device).unwrap());
    let program_fd = std::os::fd::AsRawFd::as_raw_fd(&program) as u64;
    bpf(LINK_CREATE, [program_fd | index << 32, ATTACH_XDP | GENERIC_MODE << 32, 0, 0])
}

#[test]
fn an_xdp_program_is_named_and_nobody_is_blamed_while_it_is_attached() {
    const DROP: u32 = 1;
    const PASS: u32 = 2;
    let Some(mut fleet) = Fleet::on(TUNNEL) else { return };
    let attach = |fleet: &Fleet, action| {
        let links =
            fleet.sites.iter().map(|site| site.network.enter(|| attach_xdp("eth0", action)));
        links.collect::<Option<Vec<_>>>().or_else(|| skip("to load BPF programs"))
    };
    let Some(passing) = attach(&fleet, PASS) else { return };
    let checked = fleet.sites[0].check(Capture::Rings);
    assert!(
        checked.err.contains("an XDP program") && checked.err.contains("from eth0"),
        "{checked:?}"
    );
    assert!(checked.out.contains("watch of f0: devices=[doublezero1, eth0]"), "{checked:?}");
    fleet.record(Capture::Rings, "");
    fleet.send(10);
    drop(passing);
    let dropping = attach(&fleet, DROP);
    let first = fleet.send(20);
    pause(300);
    drop(dropping);
    wait_until("it is gone", || fleet.sites.iter().all(|site| site.metric("unwatched", "") == 0.0));
    let lost = fleet.lose_outside();
    let report = fleet.stop();
    report.assert_both(first, 20, "host_unwatched", "not watched: an XDP program");
    report.assert_blames_outside(lost);
}

#[test]
fn a_gap_that_a_kill_leaves_without_its_readings_is_not_clean() {
    let Some(mut fleet) = Fleet::recording(TUNNEL, Capture::Rings) else { return };
    fleet.send(10);
    pause(100);
    let first = fleet.send_during(&firewall("ip", "input", "udp dport 4789 drop"), NO_FIREWALL);
    // Long enough for the packets to be on disk, and too short to confirm the loss.
    pause(300);
    fleet.sites.iter_mut().for_each(|site| site.recorder = None);
    fleet.record(Capture::Rings, "");
    fleet.send(10);
    let report = fleet.stop();
    let reasons = report.from(first);
    assert!(
        reasons.iter().all(|it| ["host_unwatched", "host_loss", "blind"].contains(&it.2)),
        "{reasons:?}"
    );
    let held: u64 = report.0["datagrams"].as_u64().unwrap();
    assert!(reasons.len() == 2 || held < 80, "{reasons:?}");
}
