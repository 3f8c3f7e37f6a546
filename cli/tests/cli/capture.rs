//! Everything that reaches the device is archived, or declared where it was lost.

use std::collections::BTreeMap;
use std::net::UdpSocket;

use dz_actors::{CaptureSettings, FeedSettings, LiveCapture, Sender};
use dz_storage::CaptureFile;
use dz_wire::synth::{self, Fault, Plan, Publisher};
use dz_wire::{Cause, Datagram, DropScope, LinkHeaders, PortRole, Source, StampKind};
use nix::sys::signal::Signal;
use sha2::{Digest, Sha256};
use strum::IntoEnumIterator;

use crate::rig::*;

const MODES: [&str; 2] = ["mode = \"afpacket\"", "mode = \"socket\""];

#[test]
fn real_captures_come_back_with_their_payload_hashes() {
    let Some((captures, ())) = shared("captures").zip(tools(&["tcpreplay", "tcprewrite"])) else {
        return;
    };
    let mut replayed = 0;
    for path in captures.read_dir().unwrap().map(|it| it.unwrap().path()) {
        if path.extension().is_none_or(|it| it != "pcap") {
            continue;
        }
        let mut destinations = BTreeMap::new();
        let mut note = |it: &Datagram| _ = destinations.insert(it.dst, ());
        CaptureFile::open(&path).unwrap().drain(&mut note).unwrap();
        if !destinations.keys().all(|it| it.ip().is_multicast()) {
            continue;
        }
        let Some(rig) = Rig::new() else { return };
        let feeds = destinations.keys().enumerate().map(|(nth, dst)| {
            let (group, port) = (dst.ip(), dst.port());
            format!("[[feed]]\nspec = \"f{nth}\"\nmulticast_group = \"{group}\"\ninterface = \"sub0\"\nmktdata_port = {port}\nrefdata_port = {}\n", nth + 1)
        });
        let recorder = rig.record(&config(&feeds.collect::<String>(), "", ""));
        // The fixture that was taken on `any` has no Ethernet header to send.
        let bytes = std::fs::read(&path).unwrap();
        let rewrite = "--dlt=enet --enet-dmac=01:00:5e:00:00:01 --enet-smac=02:00:00:00:00:01";
        let rewrite = if bytes[20] == 1 { "" } else { rewrite };
        rig.sh(&format!(
            "tcprewrite {rewrite} -i {} -o in.pcap; tcpreplay -q --pps 50000 -i pub0 in.pcap",
            path.display()
        ));
        recorder.stop();

        let mut archive = Archive::read(&rig.path("disk/completed"));
        archive.datagrams.sort_by_key(|(it, _)| it.recv_ns);
        let payloads: Vec<_> =
            archive.datagrams.into_iter().flat_map(|(_, payload)| payload).collect();
        let expected: serde_json::Value =
            dz_storage::durable::read_json(&path.with_extension("expected.json")).unwrap();
        assert_eq!(hex::encode(Sha256::digest(payloads)), expected["payload_sha256"], "{path:?}");
        replayed += 1;
    }
    assert!(replayed >= 6, "{replayed}");
}

#[test]
fn every_synthetic_fault_survives_recording_in_both_modes() {
    for mode in MODES {
        let Some(rig) = Rig::new() else { return };
        let recorder =
            rig.record(&config(&feed(0, "sub0"), &format!("buffer = \"8MiB\"\n{mode}"), ""));
        let mut publisher =
            Publisher::new(Plan { faults: Fault::iter().collect(), ..Plan::new(400) });
        let (mut sender, mut sent) = (Sender::open("pub0").unwrap(), Vec::new());
        while let Some(datagram) = publisher.next_datagram() {
            sender.datagram(&datagram).unwrap();
            sent.push((datagram.src, datagram.dst, datagram.ttl, datagram.payload.to_vec()));
        }
        sender.flush().unwrap();
        recorder.stop();

        let archive = rig.archive(0);
        assert!(archive.datagrams.iter().all(|(it, _)| it.stamp_kind == StampKind::KernelSoftware));
        let kept: Vec<_> = archive
            .datagrams
            .into_iter()
            .map(|(it, payload)| (it.src, it.dst, it.ttl, payload))
            .collect();
        assert!(kept == sent, "{mode}: {} of {}", kept.len(), sent.len());
        let stated = (archive.manifests[0].link_headers, archive.manifests[0].capture_drop_scope);
        let expected = [
            (LinkHeaders::Captured, DropScope::CaptureHandle),
            (LinkHeaders::Synthesised, DropScope::PortRole),
        ];
        assert_eq!(stated, expected[usize::from(mode == MODES[1])]);
    }
}

#[test]
fn a_frozen_recorder_declares_exactly_what_it_dropped_and_only_on_that_feed() {
    for (mode, cause) in MODES.into_iter().zip([Cause::Ring, Cause::Socket]) {
        let Some(rig) = Rig::new() else { return };
        let feeds = feed(0, "sub0") + &feed(1, "sub0");
        let recorder = rig.record(&config(
            &feeds,
            &format!("buffer = \"1MiB\"\n{mode}"),
            "rotate_bytes = \"700KiB\"",
        ));
        let (mut busy, mut quiet) = (Numbered::to(0, 600), Numbered::to(1, 600));
        for _ in 0..3 {
            recorder.freeze();
            busy.send_on("pub0", 8000);
            quiet.send_on("pub0", 10);
            recorder.signal(Signal::SIGCONT);
            // Scraping must not steal the kernel's counts.
            for _ in 0..20 {
                scraped("datagrams_total");
                busy.send_on("pub0", 5);
            }
        }
        wait_until("all is counted", || {
            let counts = ["datagrams_total", "capture_drops_total", "capture_drops_handle_total"]
                .map(scraped);
            counts.iter().sum::<f64>() == (busy.sent.len() + quiet.sent.len()) as f64
        });
        recorder.stop();

        let archive = rig.archive(0);
        assert!(
            archive.assert_accounts_for(&busy) > 10_000 && archive.losses(Cause::Blind).is_empty()
        );
        assert!(archive.losses(cause).len() >= 3 && archive.manifests.len() > 1);
        assert_eq!(rig.reasons(), ["own_loss"], "{mode}");
        rig.archive(1).assert_whole(&quiet);
        assert_eq!(rig.archive(1).declared(), 0);
    }
}

#[test]
fn drops_that_no_datagram_follows_are_declared_even_if_the_recorder_is_then_killed() {
    for mode in MODES {
        let Some(rig) = Rig::new() else { return };
        let settings = config(&feed(0, "sub0"), &format!("buffer = \"512KiB\"\n{mode}"), "");
        let (recorder, mut sent) = (rig.record(&settings), Numbered::to(0, 1000));
        recorder.freeze();
        sent.send_on("pub0", 5000);
        recorder.signal(Signal::SIGCONT);
        wait_until("the loss is on disk", || rig.staged(0).windows(9).any(|it| it == b"note=loss"));
        drop(recorder);
        rig.record(&settings).stop();
        let archive = rig.archive(0);
        assert_eq!(archive.datagrams.len() as u64 + archive.declared(), 5000, "{mode}");
    }
}

#[test]
fn a_slow_feed_outlasts_a_pause_of_the_reader() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "buffer = \"64MiB\"", ""));
    let traffic = Numbered::to(0, 100).in_background(1);
    recorder.freeze();
    pause(3000);
    recorder.signal(Signal::SIGCONT);
    let sent = traffic.finish();
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn each_signal_to_stop_drains_what_just_arrived() {
    for (mode, signal) in [(MODES[0], Signal::SIGTERM), (MODES[1], Signal::SIGINT)] {
        let Some(rig) = Rig::new() else { return };
        let (recorder, mut sent) =
            (rig.record(&config(&feed(0, "sub0"), mode, "")), Numbered::to(0, 40));
        sent.send_on("pub0", 3);
        recorder.signal(signal);
        let (code, log) = recorder.wait();
        let summary = "dz-recorder: feed f0: 3 datagrams archived, 1 published segments, 0 evicted, 0 capture drops";
        assert!(code == Some(0) && log.contains(summary), "{log}");
        rig.archive(0).assert_whole(&sent);
        assert!(rig.names("disk/staging/f0", ".pcapng").is_empty());
    }
}

#[test]
fn wireshark_opens_an_object_and_shows_nanoseconds_and_drops() {
    let Some(((), rig)) = tools(&["tshark", "capinfos"]).zip(Rig::new()) else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "buffer = \"512KiB\"", ""));
    let mut sent = Numbered::to(0, 1464);
    recorder.freeze();
    sent.send_on("pub0", 1000);
    recorder.signal(Signal::SIGCONT);
    wait_until("the ring is read", || scraped("capture_drops_handle_total") > 0.0);
    sent.send_on("pub0", 1);
    recorder.stop();

    let archive = rig.archive(0);
    let (path, (last, _)) = (archive.paths[0].display(), archive.datagrams.last().unwrap());
    assert!(sh(&format!("sha256sum {path}")).starts_with(&archive.manifests[0].sha256));
    let facts = sh(&format!("capinfos {path}"));
    assert!(
        facts.contains("nanoseconds (9)") && facts.contains("site=ams; recorder=r1"),
        "{facts}"
    );
    let fields = sh(&format!(
        "tshark -r {path} -T fields -e frame.time_epoch -e frame.drop_count -e udp.length"
    ));
    let (seconds, nanos) = (last.recv_ns / dz_wire::SECOND, last.recv_ns % dz_wire::SECOND);
    assert_eq!(
        fields.lines().last().unwrap(),
        format!("{seconds}.{nanos:09}\t{}\t1472", archive.declared())
    );
    assert_eq!(fields.lines().count() as u64 + archive.declared(), 1001);
}

#[test]
fn senders_on_different_cpus_fill_different_rings_and_one_object() {
    let cpus = dz_runtime::cpus::allowed().unwrap();
    let Some(rig) = (if cpus.len() < 2 { skip("two CPUs") } else { Rig::new() }) else { return };
    let recorder = rig.record(&config(
        &feed(0, "sub0"),
        &format!("buffer = \"1MiB\"\ncpus = {:?}", &cpus[..2]),
        "",
    ));
    let mut channels = [Numbered::to(0, 300), Numbered::to(0, 300)];
    channels[1].channel_id = 2;
    let mut send = |count| {
        for (cpu, channel) in cpus.iter().zip(&mut channels) {
            dz_runtime::cpus::pin(&[*cpu]).unwrap();
            channel.send_on("pub0", count);
        }
    };
    (0..10).for_each(|_| send(50));
    wait_until("both rings", || {
        status()["feeds"][0]["datagrams_by_ring"] == serde_json::json!([500, 500])
    });
    recorder.freeze();
    send(10_000);
    recorder.signal(Signal::SIGCONT);
    wait_until("all is counted", || {
        scraped("datagrams_total") + scraped("capture_drops_handle_total") == 21_000.0
    });
    send(50);
    recorder.stop();
    dz_runtime::cpus::pin(&cpus).unwrap();

    let archive = rig.archive(0);
    assert!(
        archive.datagrams.is_sorted_by_key(|(it, _)| it.recv_ns)
            && archive.sequences(2).is_sorted()
    );
    assert_eq!(
        (archive.manifests.len(), archive.datagrams.len() as u64 + archive.declared()),
        (1, 21_100)
    );
    assert_eq!(rig.reasons(), ["own_loss"]);
}

#[test]
fn two_recorders_that_start_in_mid_traffic_each_get_every_datagram_once() {
    let Some(rig) = Rig::new() else { return };
    let (other, cpus) = (Rig::offline(), dz_runtime::cpus::allowed().unwrap());
    let settings = config(
        &feed(0, "sub0"),
        &format!("cpus = {cpus:?}"),
        "[metrics]\nlisten_addr = \"127.0.0.1:0\"",
    );
    let traffic = Numbered::to(0, 100).in_background(10);
    let recorders = [rig.record(&settings), other.record(&settings)];
    recorders[1].wait_for_log("no admin endpoint: 127.0.0.1:9102 is taken");
    pause(300);
    let sent = traffic.finish();
    drop(recorders.map(Process::stop));
    for rig in [rig, other] {
        let found = rig.archive(0).sequences(1);
        assert!(found.len() > 100 && found.iter().copied().eq(found[0]..sent.sent.len() as u64));
    }
}

#[test]
fn many_groups_on_one_port_keep_their_own_traffic() {
    for mode in MODES {
        let Some(rig) = Rig::new() else { return };
        let feeds: String = (0..25)
            .map(|nth| {
                feed(nth, if mode == MODES[1] && nth % 2 == 0 { "192.0.2.50" } else { "sub0" })
            })
            .collect();
        let recorder = rig.record(&config(&feeds, &format!("buffer = \"1MiB\"\n{mode}"), ""));
        assert_eq!(sh("ip maddr show dev sub0").matches("233.252.0.").count(), 25);
        let mut sender = Sender::open("pub0").unwrap();
        let mut sent: Vec<_> = (0..25).map(|nth| Numbered::to(nth, 64)).collect();
        sent.iter_mut().zip(1..).for_each(|(feed, count)| feed.send(&mut sender, count));
        recorder.stop();
        sent.iter().zip(0..).for_each(|(feed, nth)| rig.archive(nth).assert_whole(feed));
    }
}

#[test]
fn loopback_shows_each_datagram_once_whatever_its_length() {
    let Some(rig) = Rig::new() else { return };
    let cpus = dz_runtime::cpus::allowed().unwrap();
    let recorder = rig.record(&config(&feed(0, "lo"), &format!("cpus = {cpus:?}"), ""));
    sh("ip route add 233.252.0.0/24 dev lo");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let lengths = [0, 1, 23, 24, 1464, 65_507];
    lengths
        .iter()
        .for_each(|len| _ = socket.send_to(&vec![7; *len], (synth::GROUP, 40001)).unwrap());
    socket.send_to(b"another port", (synth::GROUP, 40009)).unwrap();
    recorder.stop();
    let archive = rig.archive(0);
    let kept: Vec<_> =
        archive.datagrams.iter().map(|(it, payload)| (it.role, payload.len())).collect();
    assert_eq!(kept, lengths.map(|len| (PortRole::Refdata, len)));
    assert_eq!(archive.manifests[0].short_datagrams, 3);
}

#[test]
fn capture_and_health_work_as_a_library() {
    let Some(_rig) = Rig::new() else { return };
    let feed = FeedSettings::new("f0", synth::GROUP, "sub0", &synth::PORTS);
    let mut capture =
        LiveCapture::open(&feed, &CaptureSettings { buffer: 1 << 20, ..Default::default() })
            .unwrap();
    let mut sent = Numbered::to(0, 100);
    sent.send_on("pub0", 5);
    sent.payload();
    sent.send_on("pub0", 5);
    let mut count = 0;
    wait_until("ten datagrams", || {
        capture.poll(&mut |_: &Datagram| count += 1).is_ok() && count == 10
    });
    let (.., health) = capture.health().instances.iter().next().unwrap();
    assert_eq!((health.gaps, health.missing), (1, 1));
}
