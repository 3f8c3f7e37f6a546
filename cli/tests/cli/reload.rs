//! Reading the configuration again, and the hook that feeds share.

use dz_wire::Cause;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::rig::*;

const TOKEN: &str = "[admin]\ntoken_file = \"token\"";

fn feeds(numbers: &[u8]) -> String {
    numbers.iter().map(|nth| feed(*nth, "sub0")).collect()
}

fn reload(rig: &Rig, config: &str) -> (u16, Value) {
    rig.write("recorder.toml", config);
    let (code, body) = http(ADMIN, "POST /reload", "s3cret");
    (code, serde_json::from_str(&body).unwrap())
}

/// How many the kernel runs for each packet on `sub0`.
fn hooks() -> usize {
    sh("cat /proc/thread-self/net/ptype").lines().filter(|it| it.starts_with("ALL  sub0")).count()
}

fn rings(recorder: &Process) -> usize {
    sh(&format!("cat /proc/{}/maps", recorder.id())).matches("socket:[").count()
}

#[test]
fn feeds_come_and_go_on_one_hook_while_another_loses_nothing() {
    let cpus = dz_runtime::cpus::allowed().unwrap();
    for cpus in [&cpus[..1], &cpus[..cpus.len().min(2)]] {
        let Some(rig) = Rig::new() else { return };
        rig.write("token", "s3cret");
        let file = |numbers: &[u8]| config(&feeds(numbers), &format!("cpus = {cpus:?}"), TOKEN);
        let recorder = rig.record(&file(&[1, 2]));
        // Joined last, it is the one that the kernel would move when another goes.
        let added = json!({ "added": ["f0"], "changed": [], "removed": [] });
        assert_eq!(reload(&rig, &file(&[1, 2, 0])), (200, added));
        let (traffic, mut visitor) = (Numbered::to(0, 200).in_background(10), Numbered::to(3, 100));
        for numbers in [&[2, 0][..], &[0, 3], &[0], &[4, 5, 0, 3], &[3, 0]] {
            assert_eq!(reload(&rig, &file(numbers)).0, 200);
            assert_eq!((hooks(), rings(&recorder)), (1, numbers.len() * cpus.len()));
            assert_eq!(status()["feeds"].as_array().unwrap().len(), numbers.len());
            visitor.send_on("pub0", 10);
        }
        assert_eq!(http(METRICS, "GET /healthz", "").0, 200);
        let (sent, config_hash) = (traffic.finish(), status()["identity"]["config_hash"].clone());
        recorder.signal(Signal::SIGUSR1);
        wait_until("a new object", || !rig.names("disk/completed/f0", ".zst").is_empty());
        let log = recorder.stop();

        let steady = rig.archive(0);
        steady.assert_whole(&sent);
        assert!(steady.manifests.iter().all(|it| it.losses.is_empty()), "{:?}", steady.manifests);
        assert_eq!(steady.manifests.last().unwrap().config_hash, config_hash);
        let visitor = rig.archive(3);
        assert_eq!(visitor.sequences(1), Vec::from_iter((10..20).chain(30..50)));
        assert_eq!(rig.reasons(), ["blind"]);
        assert!(log.contains("feed f3: 10 datagrams archived"), "{log}");
    }
}

#[test]
fn a_removed_feed_ends_with_one_object_however_long_that_takes_to_finish() {
    let Some(((), mut rig)) = tools(&["fsfreeze"]).zip(Rig::new()) else { return };
    let Some(()) = rig.mount("ext4", 256) else { return };
    let recorder = rig.record(&config(&feeds(&[0, 1]), "", ""));
    let mut sent = Numbered::to(1, 100);
    sent.send_on("pub0", 20);
    rig.sh("fsfreeze -f disk");
    rig.write("recorder.toml", config(&feeds(&[0]), "", ""));
    recorder.signal(Signal::SIGHUP);
    // The host is read several times meanwhile.
    pause(600);
    rig.sh("fsfreeze -u disk");
    recorder.wait_for_log("reloaded: added=[] changed=[] removed=[f1]");
    recorder.stop();

    let archive = rig.archive(1);
    archive.assert_whole(&sent);
    assert_eq!(archive.manifests.len(), 1);
}

#[test]
fn a_changed_feed_begins_a_new_run_and_is_blind_in_between() {
    for mode in ["afpacket", "socket"] {
        let Some(rig) = Rig::new() else { return };
        let file = |rest: &str| config(&(feed(0, "sub0") + rest), &format!("mode = {mode:?}"), "");
        let recorder = rig.record(&file(""));
        let traffic = Numbered::to(0, 200).in_background(5);
        pause(200);
        rig.write("recorder.toml", file("snapshot_port = 40002\n"));
        recorder.signal(Signal::SIGHUP);
        recorder.wait_for_log("reloaded: added=[] changed=[f0] removed=[]");
        pause(200);
        let sent = traffic.finish();
        recorder.stop();

        let archive = rig.archive(0);
        assert!(archive.assert_accounts_for(&sent) < sent.sent.len() as u64);
        let [first, second] = &archive.manifests[..] else { panic!("{:?}", archive.manifests) };
        assert_eq!((first.roles_joined.len(), second.roles_joined.len()), (2, 3));
        assert_eq!(
            (&second.predecessor, archive.losses(Cause::Blind).len()),
            (&Some(first.id()), 1)
        );
    }
}

#[test]
fn a_bad_file_is_refused_by_its_line_and_the_old_one_stays() {
    let Some(rig) = Rig::new() else { return };
    rig.write("token", "s3cret");
    let good = config(&feeds(&[0]), "", TOKEN);
    let recorder = rig.record(&good);
    let (traffic, before) = (Numbered::to(0, 200).in_background(5), status()["identity"].clone());
    let with_another = config(&feeds(&[0, 1]), "", TOKEN);
    for (bad, words) in [
        (with_another.replace("refdata_port", "refdata"), "recorder.toml:9: feed.refdata"),
        (
            with_another.replace("16MiB", "8MiB"),
            "capture.buffer has changed, which takes a restart",
        ),
        (with_another.replace("ams", "fra"), "recorder.toml:1: site has changed"),
        (with_another.replace("\"token\"", "\"absent\""), "admin.token_file cannot be read"),
        (String::new(), "recorder.toml"),
    ] {
        let (code, answer) = reload(&rig, &bad);
        assert!(code == 400 && answer["error"].as_str().unwrap().contains(words), "{answer}");
        assert_eq!(scraped("config_last_reload_successful"), 0.0);
    }
    assert_eq!((&status()["identity"], status()["feeds"].as_array().unwrap().len()), (&before, 1));
    assert_eq!(http(ADMIN, "POST /reload", "wrong").0, 401);

    rig.write("token", "another");
    assert_eq!(
        reload(&rig, &good.replace("[admin]", "rotate_interval = \"100ms\"\n[admin]")).0,
        200
    );
    assert_eq!((scraped("config_last_reload_successful"), reload(&rig, &good).0), (1.0, 401));
    wait_until("the new interval", || scraped("segments_published_total") >= 3.0);
    let sent = traffic.finish();
    assert!(recorder.stop().contains("the reload is refused, and the old configuration stays"));
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn feeds_that_share_a_group_each_keep_their_own_ports() {
    let Some(rig) = Rig::new() else { return };
    let twin = feed(0, "sub0").replace("f0", "f9").replace("4000", "5000");
    let (recorder, mut sent) =
        (rig.record(&config(&(twin + &feeds(&[0, 1])), "", "")), Numbered::to(0, 100));
    assert_eq!(hooks(), 2);
    sent.send_on("pub0", 20);
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
    assert!(rig.archive(9).datagrams.is_empty() && rig.archive(1).datagrams.is_empty());
}

#[test]
fn every_feed_on_a_hook_records_again_after_a_flap_that_nobody_saw() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feeds(&[0, 1, 2, 3]), "", ""));
    recorder.freeze();
    sh("ip link set sub0 down; ip link set sub0 up");
    recorder.signal(Signal::SIGCONT);
    wait_until("all have joined again", || scraped("capture_rejoins_total") == 4.0);
    wait_until("the old rings are closed", || (hooks(), rings(&recorder)) == (1, 4));
    let mut sent = [0, 1, 2, 3].map(|nth| Numbered::to(nth, 100));
    sent.iter_mut().for_each(|it| it.send_on("pub0", 20));
    recorder.stop();
    (0..).zip(&sent).for_each(|(nth, sent)| rig.archive(nth).assert_whole(sent));
}

#[cfg(feature = "rows")]
#[test]
fn inline_mode_changes_its_feeds_too() {
    let Some(rig) = Rig::new() else { return };
    let file =
        |feeds: &str| config(feeds, "", "").split("[archive]").next().unwrap().to_owned() + TOKEN;
    let inline = "[inline]\nspool_dir = \"spool\"\nledger = \"ledger\"\n[files]\ndir = \"tables\"\nformat = \"jsonl\"";
    rig.sh("mkdir spool; echo s3cret > token");
    rig.write("inline.toml", inline);
    rig.write("recorder.toml", file(&feeds(&[0, 1])));
    let line = "--config recorder.toml --inline-config inline.toml --run-for 2m";
    let recorder = Process::spawn(&mut rig.command(RECORDER, line));
    recorder.wait_for_log(" recording to ");
    let mut sent = [0, 1, 2].map(|nth| Numbered::to(nth, 100));
    sent.iter_mut().for_each(|it| it.send_on("pub0", 10));
    let changed = feeds(&[2, 0]) + "snapshot_port = 40002\n";
    let done = json!({ "added": ["f2"], "changed": ["f0"], "removed": ["f1"] });
    assert_eq!(reload(&rig, &file(&changed)), (200, done));
    sent.iter_mut().for_each(|it| it.send_on("pub0", 5));
    rig.write("inline.toml", inline.replace("tables", "others"));
    assert!(
        reload(&rig, &file(&changed)).1["error"]
            .as_str()
            .unwrap()
            .contains("inline.toml has changed")
    );
    recorder.stop();

    let rows = crate::loader::rows(&rig, "tables", "datagram");
    let count = |nth| {
        rows.iter()
            .filter(|it| it["object_key"].as_str().unwrap().contains(&format!("feed=f{nth}")))
            .count()
    };
    assert_eq!([0, 1, 2].map(count), [15, 10, 5]);
}
