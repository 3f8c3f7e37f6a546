//! Corrupt datagrams, joined ones, and a publisher on the recording host: live and from files.
#![allow(unsafe_code)]

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use dz_wire::packet::Udp;
use dz_wire::synth::{Venue, VenuePlan};
use dz_wire::{Datagram, Feed};

use super::*;

/// A conformant top-of-book feed, on the ports that the sites record.
fn quotes(count: usize) -> Vec<Vec<u8>> {
    let mut venue = Venue::new(VenuePlan::new(Feed::TopOfBook, 1));
    let frame = |_| {
        let Datagram { src, dst, ttl, payload, wire_len, .. } = venue.next_datagram();
        let udp = Udp { src, dst, ttl, payload, wire_len };
        with_udp_checksum([&udp.sendable_headers()[..], payload].concat())
    };
    (0..count).map(frame).collect()
}

fn write_pcap(rig: &Rig, name: &str, frames: &[Vec<u8>], snap_len: usize) {
    let mut file = [0xA1B2_C3D4, 4 << 16 | 2, 0, 0, 65_535, 1].map(u32::to_le_bytes).concat();
    for (nth, frame) in frames.iter().enumerate() {
        let kept = frame.len().min(snap_len);
        let fields = [1_800_000_000, nth as u32, kept as u32, frame.len() as u32];
        file.extend(fields.map(u32::to_le_bytes).concat());
        file.extend(&frame[..kept]);
    }
    rig.write(name, file);
}

fn is_mktdata(frame: &[u8]) -> bool {
    frame[36..38] == 40000_u16.to_be_bytes()
}

fn report(rig: &Rig, input: &str) -> Report {
    Report(rig.run(&format!("report {input} --json")).ok().json())
}

#[test]
fn a_flipped_bit_is_kept_and_marked_and_the_datagram_did_not_arrive() {
    let frames = quotes(200);
    let victim = (100..).find(|at| is_mktdata(&frames[*at]) && frames[*at].len() > 120).unwrap();
    let number = dz_wire::Header::new(&frames[victim][42..]).unwrap().sequence();
    // In the source address, the number, the length and a message.
    let with_rings = [("eth0", 29), ("eth0", 49), ("eth0", 64), ("eth0", 90), (TUNNEL, 90)];
    let with_sockets = [("eth0", 49), (TUNNEL, 90)].map(|it| (Capture::Sockets, it));
    for (capture, (device, byte)) in
        with_rings.map(|it| (Capture::Rings, it)).into_iter().chain(with_sockets)
    {
        let Some(mut fleet) = Fleet::recording(device, capture) else { return };
        let mut damaged = frames.clone();
        damaged[victim][byte] ^= 0x10;
        for (site, frames) in fleet.sites.iter_mut().zip([&damaged, &frames]) {
            frames.iter().for_each(|frame| site.send(frame));
        }
        let site = &fleet.sites[0];
        wait_until("it is counted", || site.metric("corrupt_datagrams_total", "") == 1.0);
        assert_eq!(site.metric("capture_drops_total", ""), 0.0);
        let (found, rig) = (fleet.stop(), &fleet.rig);
        assert_eq!(
            (found.from(number), found.gaps().len()),
            (vec![("ams", 1, "corrupt_datagram")], 1)
        );
        assert_eq!(fleet.sites[0].dir.archive(0).declared(), 0);
        if capture == Capture::Sockets {
            continue;
        }
        let [ams, fra] = fleet.sites.each_ref().map(Site::objects);
        let manifest = &fleet.sites[0].dir.archive(0).manifests[0];
        assert_eq!((manifest.datagram_count, manifest.corrupt_datagrams), (200, 1));
        assert_eq!(found.0["corrupt_datagrams"], 1);
        rig.run(&format!("extract {ams} -o kept.pcapng")).ok();
        let kept = std::fs::read(rig.path("kept.pcapng")).unwrap();
        for bytes in [&damaged[victim][..], b"udp_checksum=bad"] {
            assert!(kept.windows(bytes.len()).any(|it| it == bytes));
        }
        rig.run(&format!("conformance {ams}")).ok();
        let merged = rig.run(&format!("extract {ams} {fra} --merge -o merged.pcapng")).ok().out;
        assert!(
            merged.contains("No sequence number is missing") && merged.contains("All copies agree")
        );
    }
}

#[test]
fn in_a_foreign_file_a_corrupt_datagram_changes_what_a_missing_one_does() {
    let (rig, mut frames, mut rng) = (Rig::offline(), quotes(300), rng());
    let answers = |name: &str| {
        ["book --json", "conformance --json"]
            .map(|line| rig.run(&format!("{line} {name}/f.pcap")).ok().out)
            // Packets are stamped by their places in the file.
            .map(|it| String::from_iter(it.lines().filter(|line| !line.contains("as_of_ts"))))
    };
    for _ in 0..20 {
        let at = rng.usize(20..280);
        let sound = frames.remove(at);
        write_pcap(&rig, "without/f.pcap", &frames, usize::MAX);
        frames.insert(at, sound.clone());
        frames[at][rng.usize(42..sound.len())] ^= 1 << rng.u8(..8);
        write_pcap(&rig, "with/f.pcap", &frames, usize::MAX);
        frames[at] = sound;
        assert_eq!(answers("with"), answers("without"));
        assert_eq!(report(&rig, "with/f.pcap").0["corrupt_datagrams"], 1);
    }
    assert!(rig.run("book with/f.pcap").err.contains("1 datagram had a bad checksum"));
}

#[test]
fn an_unfinished_checksum_is_sound_and_a_rewritten_file_can_be_believed() {
    let (rig, mut frames) = (Rig::offline(), quotes(50));
    frames.iter_mut().for_each(|frame| frame[29] ^= 1);
    write_pcap(&rig, "rewritten.pcap", &frames, usize::MAX);
    let said = rig.run("report rewritten.pcap").ok().out;
    assert!(
        said.contains("50 datagrams had a bad checksum") && said.contains("--ignore-checksums")
    );
    assert_eq!(report(&rig, "rewritten.pcap --ignore-checksums").0["datagrams"], 50);

    let Some(path) = shared("captures/nonconformant_mbp.pcap") else { return };
    let found = report(&rig, &path.display().to_string()).0;
    assert_eq!((&found["datagrams"], &found["corrupt_datagrams"]), (&2001.into(), &0.into()));
}

/// One frame with the payloads of all, and the first's checksum, as GRO leaves it.
fn join(frames: &[Vec<u8>]) -> Vec<u8> {
    let payloads = frames.iter().flat_map(|frame| &frame[42..]);
    let mut joined: Vec<u8> = frames[0][..42].iter().chain(payloads).copied().collect();
    for (at, before) in [(16, 14), (38, 34)] {
        let len = (joined.len() - before) as u16;
        joined[at..at + 2].copy_from_slice(&len.to_be_bytes());
    }
    joined
}

#[test]
fn joined_datagrams_in_a_file_are_read_as_they_were_or_blame_nobody() {
    let (rig, frames) = (Rig::offline(), quotes(300));
    let runs = frames.chunk_by(|a, b| a[36..38] == b[36..38]);
    let joined: Vec<_> = runs.flat_map(|run| run.chunks(10)).map(join).collect();
    write_pcap(&rig, "plain/f.pcap", &frames, usize::MAX);
    write_pcap(&rig, "joined/f.pcap", &joined, usize::MAX);
    rig.run("extract joined/f.pcap --merge -o merged.pcapng").ok();
    rig.run("extract joined/f.pcap -o copied.pcapng").ok();
    for input in ["joined/f.pcap", "merged.pcapng", "copied.pcapng"] {
        let found = report(&rig, input);
        assert_eq!((&found.0["datagrams"], found.gaps().len()), (&300.into(), 0), "{input}");
        rig.run(&format!("conformance {input}")).ok();
    }
    let violations =
        |input| rig.run(&format!("conformance {input} --json")).ok().json()["rules"].take();
    assert_eq!(violations("joined/f.pcap"), violations("plain/f.pcap"));

    write_pcap(&rig, "cut.pcap", &joined, 400);
    let found = report(&rig, "cut.pcap");
    assert!(!found.gaps().is_empty() && found.gaps().iter().all(|it| it["reason"] == "offload"));
    assert!(rig.run("conformance cut.pcap").ok().err.contains("offload"));

    let Some(path) = shared("faults/files/offload.pcap") else { return };
    let found = report(&rig, &path.display().to_string());
    assert_eq!((&found.0["datagrams"], found.gaps().len()), (&197.into(), 1));
    rig.run(&format!("conformance {}", path.display())).ok();
}

fn segmenting_socket(address: &str, segment: i32) -> UdpSocket {
    let socket = UdpSocket::bind((address, 0)).unwrap();
    let (fd, value) = (socket.as_raw_fd(), (&raw const segment).cast());
    // SAFETY: the kernel reads four bytes at the pointer during the call.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, value, 4) }, 0);
    socket
}

#[test]
fn datagrams_that_arrive_joined_are_recorded_as_they_were_or_blame_nobody() {
    for (device, entry) in [("eth0", "ams"), (TUNNEL, "ams-tunnel")] {
        let Some(mut fleet) = Fleet::recording(device, Capture::Rings) else { return };
        sh(&format!(
            "ip addr add 192.0.2.10/24 dev {entry}; ip route add 233.252.0.0/24 dev {entry}"
        ));
        let socket = segmenting_socket("192.0.2.10", 300);
        // The third packet's datagrams do not state their lengths.
        for (count, is_readable) in [(1, true), (10, true), (3, false), (4, true)] {
            let mut payloads: Vec<_> = (0..count).map(|_| fleet.feed.payload()).collect();
            payloads.iter_mut().filter(|_| !is_readable).for_each(|it| it[22..24].fill(0));
            socket.send_to(&payloads.concat(), fleet.feed.dst).unwrap();
        }
        fleet.sites[0].recorder.as_ref().unwrap().wait_for_log("offload joins datagrams");
        wait_until("all are counted", || fleet.sites[0].metric("datagrams_total", "") == 15.0);
        assert_eq!(fleet.sites[0].metric("over_mtu_packets_total", ""), 1.0);
        fleet.send_to(&[1], 1);
        let found = fleet.stop();
        // Each site lacks what only the other was sent, if it listened for long enough after that.
        let within = found.gaps().iter().filter(|it| it["at_edge"] == false).count();
        assert_eq!((found.from(11), within), (vec![("ams", 3, "offload")], 1));
        assert_eq!(fleet.sites[0].dir.archive(0).manifests[0].instances[0].count, 15);
    }
}

#[test]
fn a_publisher_on_the_recording_host_and_device_is_recorded_once() {
    for (device, capture) in
        [("eth0", Capture::Rings), (TUNNEL, Capture::Rings), ("eth0", Capture::Sockets)]
    {
        let Some(mut fleet) = Fleet::on(device) else { return };
        let site = &mut fleet.sites[0];
        site.network.sh(&format!(
            "ip addr add 192.0.2.10/24 dev {device}; ip route add 224.0.0.0/4 dev {device}"
        ));
        site.record(capture, "");
        let socket = site.network.enter(|| UdpSocket::bind("192.0.2.10:0").unwrap());
        (0..300).for_each(|_| _ = socket.send_to(&fleet.feed.payload(), fleet.feed.dst).unwrap());
        site.recorder.take().unwrap().stop();
        site.dir.archive(0).assert_whole(&fleet.feed);
        assert_eq!(site.dir.archive(0).manifests[0].losses, []);
    }
}
