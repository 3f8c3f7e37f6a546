//! Tunnels, flaps, tags and fragments.

use std::net::UdpSocket;

use dz_actors::Sender;
use dz_storage::{CaptureFile, Packet, PacketObserver};
use dz_wire::{Cause, Flow, LinkHeaders};

use crate::rig::*;

fn is_ready() -> bool {
    http(METRICS, "GET /readyz", "").0 == 200
}

#[test]
fn a_tunnel_that_is_recreated_thirty_times_is_followed_and_accounted_for() {
    for (mode, times) in [("afpacket", 30), ("socket", 5)] {
        let Some(rig) = Rig::new() else { return };
        let recorder =
            rig.record(&config(&feed(0, "doublezero1"), &format!("mode = \"{mode}\""), ""));
        assert_eq!(
            (http(METRICS, "GET /healthz", "").0, http(METRICS, "GET /readyz", "").0),
            (200, 503)
        );
        let (mut sent, mut certain) = (Numbered::to(0, 200), Vec::new());
        for _ in 0..times {
            let Some(mut tun) = Tun::create("doublezero1") else { return };
            wait_until("joined", || {
                tun.send(&mut sent, 5);
                is_ready()
            });
            certain.extend((sent.sent.len() as u64..).take(20));
            tun.send(&mut sent, 20);
            drop(tun);
            wait_until("gone", || !is_ready());
            // The publisher does not wait for us.
            sent.payload();
            sent.settle();
        }
        recorder.stop();
        let archive = rig.archive(0);
        archive.assert_accounts_for(&sent);
        let found = archive.sequences(1);
        assert!(certain.iter().all(|seq| found.binary_search(seq).is_ok()), "{mode}");
        assert!(
            archive
                .manifests
                .iter()
                .filter(|it| it.datagram_count > 0)
                .all(|it| it.link_headers == LinkHeaders::Synthesised)
        );
        assert_eq!(rig.reasons(), ["blind"]);
    }
}

#[test]
fn feeds_on_a_tunnel_are_spread_over_the_capture_cpus() {
    let cpus = dz_runtime::cpus::allowed().unwrap();
    let Some(rig) = (if cpus.len() < 2 { skip("two CPUs") } else { Rig::new() }) else { return };
    let Some(mut tun) = Tun::create("doublezero1") else { return };
    let feeds: String = (0..3).map(|nth| feed(nth, "doublezero1")).collect();
    let settings = config(&feeds, &format!("cpus = {:?}", &cpus[..2]), "");
    let checked = rig.check(&settings).ok().out;
    for line in [
        format!("of f0: cpus=[{}]", cpus[0]),
        format!("of f1: cpus=[{}]", cpus[1]),
        "ring memory=50331648B".into(),
    ] {
        assert!(checked.contains(&line), "{checked}");
    }
    let recorder = rig.record(&settings);
    let mut sent = [0, 1, 2].map(|nth| Numbered::to(nth, 500));
    (0..100).for_each(|_| sent.iter_mut().for_each(|feed| tun.send(feed, 10)));
    recorder.stop();
    sent.iter().zip(0..).for_each(|(feed, nth)| rig.archive(nth).assert_whole(feed));
}

#[test]
fn a_link_that_goes_down_or_loses_its_carrier_is_blind_and_then_records_again() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", "")), Numbered::to(0, 100));
    for device in ["sub0", "pub0", "sub0"] {
        sent.send_on("pub0", 10);
        sh(&format!("ip link set {device} down"));
        wait_until("down", || !is_ready());
        sent.payload();
        sent.settle();
        sh(&format!("ip link set {device} up"));
        wait_until("up", is_ready);
    }
    sent.send_on("pub0", 10);
    wait_until("blind time", || scraped("blind_seconds_total") > 0.0);
    // An error that was never cleared would keep the capture thread runnable.
    let asleep = format!(
        "(core-{}) S",
        status()["actors"].as_array().unwrap().iter().find(|it| it["name"] == "capture-0").unwrap()
            ["cpus"][0]
    );
    wait_until("capture sleeps", || {
        sh(&format!("cat /proc/{}/task/*/stat || true", recorder.id())).contains(&asleep)
    });
    recorder.stop();
    assert_eq!(rig.archive(0).assert_accounts_for(&sent), 3);
    assert_eq!(rig.reasons(), ["blind"]);
}

#[derive(Default)]
struct Frames(Vec<Vec<u8>>);

impl PacketObserver for Frames {
    fn packet(&mut self, packet: &Packet<'_>) {
        self.0.push(packet.frame.into());
    }
}

fn frames(archive: &Archive) -> Vec<Vec<u8>> {
    let (mut file, mut frames) = (CaptureFile::open(&archive.paths[0]).unwrap(), Frames::default());
    while file.poll_packets(&mut frames).unwrap() == Flow::More {}
    frames.0
}

#[test]
fn vlan_tags_are_archived_as_they_were_sent() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", "")), Numbered::to(0, 100));
    let tags: [&[u8]; 4] =
        [&[0x81, 0, 0x20, 7], &[], &[0x88, 0xA8, 0, 0], &[0x88, 0xA8, 0, 5, 0x81, 0, 0, 9]];
    let tagged = tags.map(|tag| {
        let frame = sent.frame();
        [&frame[..12], tag, &frame[12..]].concat()
    });
    let mut sender = Sender::open("pub0").unwrap();
    tagged.iter().for_each(|frame| sender.frame(frame, &[]).unwrap());
    sender.flush().unwrap();
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
    assert_eq!(frames(&rig.archive(0)), tagged);
}

#[test]
fn fragments_are_archived_as_seen_and_only_whole_sets_are_datagrams() {
    let Some(rig) = Rig::new() else { return };
    let Some(mut tun) = Tun::create("doublezero1") else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "doublezero1"), "", "")), Numbered::to(0, 4000));
    let mut payloads = Vec::new();
    for (id, order) in [&[0, 1, 2][..], &[0, 2], &[2, 0, 1]].into_iter().enumerate() {
        let frame = sent.frame();
        let pieces: Vec<_> = frame[34..].chunks(1456).collect();
        for &nth in order {
            let mut head = frame[..34].to_vec();
            let place = (nth * 1456 / 8) as u16 | if nth < 2 { 0x2000 } else { 0 };
            head[16..22].copy_from_slice(
                [20 + pieces[nth].len() as u16, id as u16, place]
                    .map(u16::to_be_bytes)
                    .as_flattened(),
            );
            tun.deliver(&[&head, pieces[nth]].concat());
        }
        payloads.push(frame[42..].to_vec());
    }
    recorder.stop();
    let archive = rig.archive(0);
    assert_eq!(frames(&archive).len(), 8);
    assert!(archive.datagrams.iter().map(|(_, payload)| payload).eq([&payloads[0], &payloads[2]]));
}

#[test]
fn drops_of_unwanted_frames_are_archived_apart_and_withhold_the_verdict() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", "")), Numbered::to(0, 100));
    sent.send_on("pub0", 5);
    let (mut sender, mut unknown) = (Sender::open("pub0").unwrap(), sent.frame());
    unknown[12..14].copy_from_slice(&[0x88, 0xB5]);
    sender.frame(&unknown, &[]).unwrap();
    // Not every kernel counts that one as dropped while it is being captured. All count these.
    sh(
        "ip addr add 198.51.100.1/24 dev pub0; ip link set pub0 mtu 9000; ip route add 233.252.0.0/24 dev pub0",
    );
    let socket = UdpSocket::bind("198.51.100.1:0").unwrap();
    (0..9).for_each(|_| _ = socket.send_to(&[0; 3000], "233.252.0.99:9"));
    sent.send(&mut sender, 5);
    wait_until("the device is read", || scraped("interface_drops_total") >= 9.0);
    recorder.stop();
    let archive = rig.archive(0);
    assert!(matches!((archive.manifests[0].interface_drop_total, archive.declared()), (9 | 10, 0)));
    assert_eq!(archive.losses(Cause::Interface)[0].overruns, Some(0));
    assert_eq!(rig.reasons(), ["interface_drops"]);
}

#[test]
fn a_strict_rp_filter_and_a_capped_buffer_are_warned_of() {
    let Some(rig) = Rig::new() else { return };
    let settings = config(&feed(0, "sub0"), "mode = \"socket\"\nbuffer = \"1000MiB\"", "");
    let warnings = rig.check(&settings).ok().err;
    assert!(
        warnings.contains("net.core.rmem_max") && !warnings.contains("rp_filter"),
        "{warnings}"
    );
    sh("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter");
    assert!(rig.check(&settings).ok().err.contains("rp_filter is strict on sub0"));
}

#[test]
fn a_flap_that_is_over_before_it_is_noticed_is_blind_and_doubles_nothing() {
    for (mode, device) in [("afpacket", "sub0"), ("afpacket", "pub0"), ("socket", "sub0")] {
        let Some(rig) = Rig::new() else { return };
        let (recorder, mut sent) = (
            rig.record(&config(&feed(0, "sub0"), &format!("mode = \"{mode}\""), "")),
            Numbered::to(0, 100),
        );
        sent.send_on("pub0", 10);
        recorder.freeze();
        sh(&format!("ip link set {device} down"));
        sent.payload();
        sent.settle();
        sh(&format!("ip link set {device} up"));
        sent.send_on("pub0", 10);
        pause(100);
        let traffic = sent.in_background(1);
        recorder.signal(nix::sys::signal::Signal::SIGCONT);
        wait_until("it is noticed", || scraped("blind_seconds_total") > 0.0 && is_ready());
        pause(200);
        let sent = traffic.finish();
        recorder.stop();
        rig.archive(0).assert_accounts_for(&sent);
        assert_eq!(rig.reasons(), ["blind"], "{mode} {device}");
    }
}
