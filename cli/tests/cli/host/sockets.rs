//! Loss between the NIC and a socket, and the group membership.

use std::net::SocketAddr;

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::*;

#[test]
fn what_ip_discards_before_a_socket_is_named_with_or_without_privilege() {
    let rp_filter = |mode: u8| format!("echo {mode} > /proc/sys/net/ipv4/conf/all/rp_filter");
    for (device, capture) in [("eth0", Capture::UnprivilegedSockets), (TUNNEL, Capture::Sockets)] {
        let Some(mut fleet) = Fleet::on(device) else { return };
        fleet.sh(&format!("ip addr flush dev {device}; ip addr add 192.0.2.50/24 dev {device}"));
        fleet.record(capture, "");
        let lost = fleet.lose_outside();
        let faults = [
            (firewall("ip", "input", "udp dport 40000 drop"), NO_FIREWALL.into()),
            (firewall("ip", "prerouting", "udp dport 40000 drop"), NO_FIREWALL.into()),
            (
                format!("ip route add 192.0.2.10/32 dev lo; {}", rp_filter(1)),
                format!("ip route del 192.0.2.10/32; {}", rp_filter(2)),
            ),
            (
                format!("ip addr flush dev {device}"),
                format!("ip addr add 192.0.2.50/24 dev {device}"),
            ),
        ];
        let firsts = faults.map(|(fault, mend)| fleet.send_during(&fault, &mend));
        let report = fleet.stop();
        for first in firsts {
            report.assert_both(first, 20, "ip_discards", "Ip InReceives over InDelivers");
        }
        report.assert_blames_outside(lost);
    }
}

#[test]
fn an_ingress_filter_is_counted_with_privilege_and_named_without() {
    let Some(mut fleet) = Fleet::recording("eth0", Capture::Sockets) else { return };
    let hook = firewall("netdev", "ingress device eth0", "udp dport 40000 drop");
    let first = fleet.send_during(&hook, NO_FIREWALL);
    fleet.stop().assert_both(first, 20, "host_loss", "");

    let Some(mut fleet) = Fleet::on("eth0") else { return };
    fleet.sh("tc qdisc add dev eth0 ingress");
    let warnings = fleet.sites[0].check(Capture::UnprivilegedSockets).err;
    assert!(
        warnings.contains("a tc ingress filter") && warnings.contains("netfilter"),
        "{warnings}"
    );
    fleet.record(Capture::UnprivilegedSockets, "");
    let away =
        "tc filter add dev eth0 ingress u32 match u8 0 0 action mirred ingress redirect dev lo";
    let first = fleet.send_during(away, "tc filter del dev eth0 ingress");
    let report = fleet.stop();
    assert!(report.gaps().iter().all(|it| it["verdict"] == "unverifiable"), "{:#}", report.0);
    assert!(report.gaps()[0]["host_evidence"].as_str().unwrap().contains("a tc ingress filter"));
    assert_eq!(report.from(first).len(), 2);
}

#[test]
fn a_socket_takes_nothing_from_a_subscriber_or_a_recorder_on_another_device() {
    let Some(mut fleet) = Fleet::on("eth0") else { return };
    let site = &mut fleet.sites[0];
    site.network.connect("second", "eth1", "10.0.1");
    site.network.connect("third", "eth2", "10.0.2");
    let (group, other_dir) = (fleet.feed.dst, Rig::offline());
    let subscriber = site.network.enter(|| {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None).unwrap();
        socket.set_reuse_port(true).and(socket.set_multicast_all_v4(false)).unwrap();
        socket.bind(&SocketAddr::from(group).into()).unwrap();
        let index = nix::net::if_::if_nametoindex("eth1").unwrap();
        socket.join_multicast_v4_n(group.ip(), &InterfaceIndexOrAddress::Index(index)).unwrap();
        std::net::UdpSocket::from(socket)
    });
    site.record(Capture::UnprivilegedSockets, "");
    let ports = "[metrics]\nlisten_addr = \"127.0.0.1:0\"";
    let other = site
        .network
        .enter(|| other_dir.record(&config(&feed(0, "eth2"), "mode = \"socket\"", ports)));
    // The kernel would choose a socket by a hash of the source port.
    let sent = ["ams", "second", "third"].map(|device| {
        let mut sent = Numbered::to(0, 100);
        for port in 1000..1050 {
            sent.src.set_port(port);
            sent.send_on(device, 1);
        }
        sent
    });
    drop([site.recorder.take().unwrap().stop(), other.stop()]);
    assert_eq!(std::iter::from_fn(|| subscriber.recv(&mut [0; 200]).ok()).count(), 50);
    site.dir.archive(0).assert_whole(&sent[0]);
    other_dir.archive(0).assert_whole(&sent[2]);
}

/// It waits out the recorder's 30 s of silence, once for every case.
#[test]
fn renewing_a_membership_never_leaves_the_group_and_restores_one_that_was_forgotten() {
    let Some(mut fleet) = Fleet::on("eth0") else { return };
    let forgetful = Network::new("lon", 2);
    sh("ip link add switch type bridge mcast_query_response_interval 100
        ip link add source type veth peer name uplink
        for port in ams fra lon uplink; do
            ip link set $port master switch up
            bridge link set dev $port fastleave on mcast_flood off
        done
        ip link set switch up; ip link set source up
        ip link set switch type bridge mcast_startup_query_count 1 mcast_querier 1");
    fleet.sites[0].record(Capture::Rings, "");
    fleet.sites[1].record(Capture::UnprivilegedSockets, "");
    let dir = Rig::offline();
    let third =
        forgetful.enter(|| dir.record(&config(&feed(0, "eth0"), "", "").replace("ams", "lon")));
    let members = || sh("bridge mdb show").matches("233.252.0.10").count();
    wait_until("the switch knows", || members() == 3);
    pause(2500);
    fleet.feed.send_on("source", 10);
    sh("bridge mdb del dev switch port lon grp 233.252.0.10");
    let monitor =
        Process::spawn(fleet.rig.command("sh", "").args(["-c", "exec bridge monitor mdb >&2"]));

    // The third site cannot tell whether this was sent while the switch had forgotten it.
    fleet.feed.payload();
    pause(28_000);
    wait_until("all have renewed", || {
        let renewed = |network: &Network| network.enter(|| scraped("capture_rejoins_total")) == 1.0;
        renewed(&forgetful) && fleet.sites.iter().all(|site| renewed(&site.network))
    });
    assert_eq!(members(), 3);
    let why_not = forgetful.enter(|| http(METRICS, "GET /readyz", "").1);
    assert!(why_not.contains("refdata port"), "a port that was never heard has had its time");
    fleet.feed.send_on("source", 10);
    assert!(fleet.sites.iter().all(|site| site.status()["joined"] == true));
    let changes = monitor.log();
    assert!(
        !changes.lines().any(|it| it.contains("Deleted") && it.contains("233.252")),
        "{changes}"
    );
    third.stop();
    assert_eq!(dir.archive(0).sequences(1), Vec::from_iter((0..10).chain(11..21)));
    assert_eq!(dir.reasons(), ["membership_lapsed"]);
    assert_eq!(fleet.stop().0["datagrams"], 40);
}

#[test]
fn a_join_that_fails_is_not_joined() {
    let Some(mut fleet) = Fleet::recording("eth0", Capture::Rings) else { return };
    let site = &fleet.sites[0];
    let limit = |count: u8| format!("echo {count} > /proc/sys/net/ipv4/igmp_max_memberships");
    site.network.sh(&format!("{}; ip link set eth0 down; ip link set eth0 up", limit(0)));
    site.recorder.as_ref().unwrap().wait_for_log("igmp_max_memberships");
    assert_eq!((site.status()["joined"].take(), site.is_ready()), (false.into(), false));
    site.network.sh(&limit(20));
    wait_until("it joins", || site.status()["joined"] == true);
    fleet.send(1);
    assert_eq!(fleet.stop().0["datagrams"], 2);
}
