//! `replay` and `init`, in a private network.

use serde_json::json;

use super::*;

#[test]
fn a_looped_replay_arrives_as_one_unbroken_feed_where_it_was_sent() {
    let Some(rig) = Rig::new() else { return };
    // Thirty quotes do not fit the device's MTU.
    rig.run("synth -o big.pcapng -n 200 --quotes 30 --step 500us").ok();
    let recorder = rig.record(&config(&feed(3, "sub0"), "", ""));
    let rewrite = "--group 233.252.0.10=233.252.0.13 --group 239.9.9.9 --port 40000=40001";
    let sent = rig.run(&format!("replay big.pcapng -i pub0 --loop 3 {rewrite} --json")).ok().json();
    recorder.stop();
    assert!(
        sent["datagrams"] == 600 && sent["elapsed_ns"].as_u64() >= Some(599 * 500_000),
        "{sent}"
    );

    let (archive, original) = (rig.archive(3), datagrams_in(&rig.path("big.pcapng")));
    assert!(archive.sequences(1).into_iter().eq(0..600));
    for ((found, payload), (sent, bytes)) in archive.datagrams.iter().zip(original.iter().cycle()) {
        assert_eq!((found.src, found.dst.port(), found.ttl), (sent.src, 40001, 1));
        assert_eq!(payload[20..], bytes[20..]);
    }
}

#[test]
fn an_ordinary_subscriber_receives_what_is_replayed_in_fragments() {
    let Some(rig) = Rig::new() else { return };
    rig.run("synth -o big.pcapng -n 5 --quotes 70").ok();
    let socket = std::net::UdpSocket::bind("233.252.0.10:40000").unwrap();
    socket.join_multicast_v4(&dz_wire::synth::GROUP, &[192, 0, 2, 50].into()).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    rig.run("replay big.pcapng -i pub0 --topspeed --preload").ok();
    for (_, payload) in datagrams_in(&rig.path("big.pcapng")) {
        let mut buffer = [0; 9000];
        let len = socket.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..len], payload);
    }
}

#[test]
fn resets_and_shared_counters_carry_on_across_loops() {
    let Some((rig, captures)) = Rig::new().zip(shared("captures")) else { return };
    rig.run("synth -o reset.pcapng -n 300 --fault reset").ok();
    let real = captures.join("tob_btc_pub_a.pcap").display().to_string();
    for (input, ports) in [("reset.pcapng", ""), (&real, "--port 9201=40000 --port 9202=40001")] {
        rig.sh("rm -rf disk");
        let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
        rig.run(&format!(
            "replay {input} -i pub0 --loop 3 --pps 40000 --group 233.252.0.10 {ports}"
        ))
        .ok();
        recorder.stop();
        let [once, looped] =
            [input, "disk/completed"].map(|it| rig.run(&format!("report {it} --json")).ok().json());
        let thrice = once["instances"].as_array().unwrap().iter().map(|it| {
            let [datagrams, missing, eras] =
                ["datagrams", "missing", "eras"].map(|key| it[key].as_u64().unwrap());
            json!([3 * datagrams, 3 * missing, 0, 3 * eras - 2])
        });
        let found = columns(&looped["instances"], &["datagrams", "missing", "duplicates", "eras"]);
        assert_eq!(found, thrice.collect::<Value>(), "{input}");
    }
}

#[test]
fn a_replay_keeps_to_its_pace_and_stops_when_told() {
    let Some(rig) = Rig::new() else { return };
    rig.run("synth -o slow.pcapng -n 11 --step 1h").ok();
    let replay =
        |options| rig.run(&format!("replay slow.pcapng -i pub0 --json {options}")).ok().json();
    for options in ["--speed 360000", "--pps 100", "--max-pause 10ms"] {
        let sent = replay(options);
        assert!(
            sent["datagrams"] == 11 && sent["elapsed_ns"].as_u64() >= Some(SECOND / 10),
            "{sent}"
        );
        assert!(sent["late_max_ns"].is_u64());
    }
    assert_eq!(replay("--loop 0 --run-for 10s")["datagrams"], 1);
    let waiting =
        Process::spawn(&mut rig.command(RECORDER, "replay slow.pcapng -i pub0 --run-for 2h"));
    waiting.wait_for_log("due in 60.0 min");
    waiting.stop();
}

#[test]
fn a_device_that_may_be_live_gets_nothing_until_that_is_allowed() {
    let Some(rig) = Rig::new() else { return };
    rig.sh("ip link add br0 type bridge; ip link set pub0 master br0; ip link set br0 up");
    wait_until("carrier", || sh("ip link show br0").contains("LOWER_UP"));
    rig.run("synth -o in.pcapng -n 50").ok();
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    rig.run("replay in.pcapng -i br0").refused(&["br0", "--allow-live"]);
    rig.run("replay in.pcapng -i nonesuch").refused(&["no device", "nonesuch"]);
    assert_eq!(rig.run("replay in.pcapng").code, 2);
    rig.run("replay in.pcapng -i br0 --allow-live --ttl 7").ok();
    recorder.stop();
    assert!(rig.archive(0).datagrams.iter().map(|(it, _)| it.ttl).eq([7; 50]));
}

#[test]
fn init_hears_a_feed_and_its_config_records_it() {
    let Some(rig) = Rig::new() else { return };
    rig.run("synth -o mbp.pcapng -n 2000 --feed mbp").ok();
    let line = "replay mbp.pcapng -i pub0 --pps 10000 --loop 0 --run-for 60s";
    let replay = Process::spawn(&mut rig.command(RECORDER, line));
    let init = rig.run("init -i sub0 --group 233.252.0.10,233.252.0.99 --run-for 2s --site ams");
    replay.stop();
    init.refused(&["no feed was seen on 233.252.0.99"]);
    for line in
        ["spec = \"market-by-price\"", "snapshot_port = 40002", "sources = [\"192.0.2.10\"]"]
    {
        assert!(init.out.contains(line), "{init:#?}");
    }
    let recorder = rig.record(&init.out.replace("/var/lib/dz-recorder", "disk"));
    rig.run("replay mbp.pcapng -i pub0 --pps 20000").ok();
    recorder.stop();
    assert_eq!(rig.run("report disk/completed --json").ok().json()["datagrams"], 2000);
}

#[test]
fn init_gives_a_valid_config_with_the_ports_of_each_real_capture() {
    let Some((rig, captures)) = Rig::new().zip(shared("captures")) else { return };
    let init = |name| rig.run(&format!("init -i sub0 {}/{name}.pcap", captures.display()));
    for (name, ports) in [
        ("tob_btc_dual", "mktdata_port = 9601\nrefdata_port = 9602\n"),
        ("mbo_btc", "mktdata_port = 10601\nrefdata_port = 10602\nsnapshot_port = 10603\n"),
        ("mbp_sharded", "mktdata_port = 33063\nrefdata_port = 43063\nsnapshot_port = 53063\n"),
        ("tob_v3_refdata", "no mktdata was seen.\nrefdata_port = 41000\n"),
    ] {
        let config = init(name).ok().out;
        assert!(config.contains(ports), "{config}");
        rig.check(&config.replace("/var/lib/dz-recorder", "disk")).ok();
    }
    init("conformant_tob").refused(&["not multicast"]);
}
