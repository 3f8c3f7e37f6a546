//! Kills, full and frozen disks, the budget and holds.

use dz_storage::{ArchiveWriter, Manifest, ObjectHeader};
use dz_wire::Cause;
use dz_wire::synth::{Plan, Publisher};
use nix::sys::signal::Signal;

use crate::rig::*;

fn objects(rig: &Rig, nth: u8) -> Vec<String> {
    rig.names(&format!("disk/completed/f{nth}"), ".pcapng.zst")
}

fn assert_chained(manifests: &[Manifest]) {
    for pair in manifests.windows(2) {
        assert_eq!(pair[1].predecessor, Some(pair[0].id()));
    }
}

#[test]
fn one_datagram_on_a_quiet_feed_survives_a_kill_and_the_downtime_is_blind() {
    let Some(rig) = Rig::new() else { return };
    let (settings, mut sent) = (config(&feed(0, "sub0"), "", ""), Numbered::to(0, 100));
    let recorder = rig.record(&settings);
    sent.send_on("pub0", 1);
    let send_ns = sent.sent[0].0.to_le_bytes();
    wait_until("it is written", || rig.staged(0).windows(8).any(|it| it == send_ns));
    drop(recorder);
    for _ in 0..2 {
        sent.send_on("pub0", 4);
        let recorder = rig.record(&settings);
        sent.send_on("pub0", 1);
        recorder.stop();
    }
    let archive = rig.archive(0);
    assert_eq!((archive.sequences(1), archive.assert_accounts_for(&sent)), (vec![0, 5, 10], 8));
    assert_eq!(
        archive.manifests.iter().map(|it| it.recovered).collect::<Vec<_>>(),
        [true, false, false]
    );
    assert_chained(&archive.manifests);
    assert_eq!(rig.reasons(), ["blind"]);
}

#[test]
fn a_hundred_kills_at_random_moments_lose_nothing_silently() {
    let Some(rig) = Rig::new() else { return };
    let (mut rng, cpus) = (rng(), dz_runtime::cpus::allowed().unwrap());
    let settings = |cpus: &[usize]| {
        config(&feed(0, "sub0"), &format!("cpus = {cpus:?}"), "rotate_bytes = \"100KiB\"")
    };
    let first = rig.record(&settings(&cpus));
    let traffic = Numbered::to(0, 200).in_background(5);
    drop(first);
    for _ in 0..100 {
        rig.write("recorder.toml", settings(&cpus[..rng.usize(1..=cpus.len().min(2))]));
        let recorder =
            Process::spawn(&mut rig.command(RECORDER, "--config recorder.toml --run-for 1m"));
        pause(rng.u64(0..400));
        drop(recorder);
    }
    let last = rig.record(&settings(&cpus));
    pause(100);
    let sent = traffic.finish();
    last.stop();

    let archive = rig.archive(0);
    archive.assert_accounts_for(&sent);
    assert!(archive.manifests.iter().any(|it| it.recovered));
    assert_eq!(rig.reasons(), ["blind"]);
    assert_eq!(
        rig.names("disk/staging/f0", "")
            .iter()
            .filter(|it| !it.contains(".recovered-"))
            .collect::<Vec<_>>(),
        [".chain-end"]
    );
}

#[test]
fn a_filesystem_that_fills_and_is_freed_costs_only_what_is_declared() {
    for kind in ["tmpfs", "ext4"] {
        let Some(mut rig) = Rig::new() else { return };
        let Some(()) = rig.mount(kind, 200) else { return };
        let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
        assert_eq!(status()["disk"]["direct_io"], kind == "ext4");
        let fill = || {
            rig.sh("fallocate -l 150M disk/most 2>/dev/null || true; cat /dev/zero >> disk/rest 2>/dev/null || true")
        };
        // Less than the smallest segment, so that there is no object to evict.
        let mut sent = Numbered::to(0, 1000);
        sent.send_on("pub0", 200);
        pause(200);
        fill();
        let traffic = sent.in_background(10);
        wait_until("drops are declared", || {
            fill();
            scraped("writer_drops_total") > 0.0
        });
        assert!(scraped("write_failures_total") > 0.0 && http(METRICS, "GET /readyz", "").0 == 503);
        rig.sh("rm disk/most disk/rest");
        wait_until("recording resumes", || http(METRICS, "GET /readyz", "").0 == 200);
        pause(300);
        let sent = traffic.finish();
        assert!(recorder.stop().contains("No space left on device"));

        let archive = rig.archive(0);
        assert!(
            archive.assert_accounts_for(&sent) > 0 && !archive.losses(Cause::Writer).is_empty()
        );
        assert_eq!(archive.sequences(1).last(), Some(&(sent.sent.len() as u64 - 1)));
        assert_eq!(rig.reasons(), ["own_loss"], "{kind}");
    }
}

#[test]
fn a_disk_that_hangs_stalls_neither_capture_nor_metrics_and_a_second_signal_exits() {
    let Some(((), mut rig)) = tools(&["fsfreeze"]).zip(Rig::new()) else { return };
    let Some(()) = rig.mount("ext4", 300) else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", "rotate_bytes = \"4MiB\""));
    let traffic = Numbered::to(0, 1000).in_background(10);
    pause(200);
    rig.sh("fsfreeze -f disk");
    // Thawed whatever happens, since a process that is stuck on it cannot be killed.
    let stalled =
        std::panic::catch_unwind(|| wait_until("drops", || scraped("writer_drops_total") > 1000.0));
    rig.sh("fsfreeze -u disk");
    stalled.unwrap();
    pause(500);
    let sent = traffic.finish();
    recorder.stop();
    assert!(rig.archive(0).assert_accounts_for(&sent) > 1000);
    assert_eq!(rig.reasons(), ["own_loss"]);

    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    recorder.freeze();
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGCONT]
        .into_iter()
        .for_each(|it| recorder.signal(it));
    assert_eq!(recorder.wait().0, Some(130));
}

#[test]
fn a_publication_that_fails_is_counted_and_retried() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) = (
        rig.record(&config(&feed(0, "sub0"), "", "rotate_interval = \"100ms\"")),
        Numbered::to(0, 100),
    );
    recorder.freeze();
    rig.sh("rmdir disk/completed/f0; touch disk/completed/f0");
    recorder.signal(Signal::SIGCONT);
    sent.send_on("pub0", 10);
    wait_until("a failure", || scraped("publication_failures_total") > 0.0);
    assert_eq!(status()["last_errors"][0]["feed"], "f0");
    rig.sh("rm disk/completed/f0");
    wait_until("the retry", || !objects(&rig, 0).is_empty());
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn a_panic_in_each_actor_loses_nothing_silently() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", "rotate_interval = \"200ms\""));
    let traffic = Numbered::to(0, 200).in_background(5);
    let actors = status()["actors"].as_array().unwrap().clone();
    assert!(actors.len() >= 8);
    for (nth, actor) in actors.iter().enumerate() {
        rig.write(&format!("panics/{}", actor["name"].as_str().unwrap()), "");
        wait_until("a restart", || {
            http(METRICS, "GET /healthz", "").0 > 0 && status()["actors"][nth]["restarts"] == 1
        });
    }
    pause(300);
    assert_eq!(scraped("actor_restarts_total"), actors.len() as f64);
    let sent = traffic.finish();
    recorder.stop();
    let archive = rig.archive(0);
    assert!(archive.assert_accounts_for(&sent) < sent.sent.len() as u64 / 2);
    assert!(rig.reasons().iter().all(|it| it == "blind"));
}

#[test]
fn a_busy_feed_borrows_the_budget_and_evicts_its_oldest_but_not_what_is_held() {
    let Some(rig) = Rig::new() else { return };
    rig.write("disk/completed/f0/notes.txt", "mine");
    rig.write("disk/staging/f0/notes.txt", "mine");
    let limits = "rotate_bytes = \"256KiB\"\nstaging_max = \"4MiB\"";
    let recorder = rig.record(&config(&(feed(0, "sub0") + &feed(1, "sub0")), "", limits));
    let (mut busy, mut quiet) = (Numbered::to(0, 1000), Numbered::to(1, 1000));
    let send = |feed: &mut Numbered, objects: usize| {
        for _ in 0..objects {
            let published = scraped("segments_published_total");
            feed.send_on("pub0", 260);
            wait_until("published", || scraped("segments_published_total") > published);
        }
    };
    send(&mut quiet, 1);
    send(&mut busy, 3);
    let early = objects(&rig, 0);
    let hold = |from, to| rig.run(&format!("hold --config recorder.toml --from {from} --to {to}"));
    let placed = hold(0, dz_storage::Stem::of_object(&early[0]).unwrap().start_ns).ok().out;
    let reader = std::fs::File::open(rig.path("disk/completed/f0").join(&early[1])).unwrap();
    send(&mut busy, 18);
    wait_until("within the budget", || scraped("archive_disk_bytes") <= 4.3e6);

    let kept = objects(&rig, 0);
    assert!(kept[0] == early[0] && !kept.contains(&early[1]) && kept.len() >= 12, "{kept:?}");
    assert_eq!(objects(&rig, 1).len(), 1);
    let (before_ns, text) = (dz_runtime::wall_ns(), http(METRICS, "GET /metrics", "").1);
    let retention = metric(&text, "dz_recorder_archive_retention_seconds", "f0");
    let held_ns = dz_storage::Stem::of_object(&early[0]).unwrap().start_ns;
    assert!(retention > 0.0 && retention < (before_ns - held_ns) as f64 / 1e9);
    hold(0, dz_runtime::wall_ns()).refused(&["half of archive.staging_max"]);
    let mut evicted = dz_storage::CaptureFile::from_reader("evicted".as_ref(), reader).unwrap();
    dz_wire::Source::drain(&mut evicted, &mut |_: &dz_wire::Datagram| ()).unwrap();
    assert_eq!(rig.reasons(), ["blind"]);

    let id = placed.split(' ').nth(1).unwrap();
    assert!(rig.run("hold --config recorder.toml").ok().out.contains(id));
    rig.run(&format!("hold --config recorder.toml --release {id}")).ok();
    send(&mut busy, 2);
    wait_until("released", || !objects(&rig, 0).contains(&early[0]));
    assert!(scraped("segments_evicted_total") >= 5.0);
    recorder.stop();
    assert_eq!(rig.sh("cat disk/*/f0/notes.txt"), "minemine");
}

#[test]
fn low_free_space_evicts_what_earlier_recorders_left_and_nothing_else() {
    let Some(mut rig) = Rig::new() else { return };
    let Some(()) = rig.mount("tmpfs", 32) else { return };
    let mut old =
        ArchiveWriter::new(&rig.path("disk/completed/f0"), ObjectHeader::synthetic("ams")).unwrap();
    old.datagram(&Publisher::new(Plan::new(1)).next_datagram().unwrap()).unwrap();
    let old = old.rotate().unwrap().unwrap();
    rig.write("disk/staging/f0/segment-3.recovered-17.pcapng", vec![1; 10 << 20]);
    rig.write("disk/staging/f0/other.bin", vec![1; 21 << 20]);
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    wait_until("evicted", || scraped("segments_evicted_total") == 2.0);
    recorder.stop();
    assert!(!old.exists() && rig.names("disk/staging/f0", "-17.pcapng").is_empty());
    assert!(rig.path("disk/staging/f0/other.bin").exists());
}

#[test]
fn a_second_recorder_is_refused_and_check_is_not() {
    let Some(rig) = Rig::new() else { return };
    let settings = config(&feed(0, "sub0"), "", "");
    let recorder = rig.record(&settings);
    rig.check(&settings).ok();
    rig.run("--config recorder.toml --run-for 1s")
        .refused(&["another recorder is using disk/staging"]);
    recorder.stop();
}

#[test]
fn an_identity_cannot_corrupt_a_key_a_comment_a_label_or_a_log_line() {
    let Some(rig) = Rig::new() else { return };
    let site = "../a; env=x\"\\\n\u{1b}[2J ";
    let settings =
        config(&feed(0, "sub0"), "", "").replace("\"ams\"", &serde_json::to_string(site).unwrap());
    let recorder = rig.record(&settings);
    Numbered::to(0, 100).send_on("pub0", 1);
    assert!(http(METRICS, "GET /metrics", "").1.contains(r#"site="../a; env=x\"\\\n"#));
    let log = recorder.stop();
    assert!(log.lines().all(|line| line.starts_with("dz-recorder: ")) && !log.contains('\u{1b}'));
    let manifest = &rig.archive(0).manifests[0];
    assert_eq!((&*manifest.site, manifest.object_key.matches('/').count()), (site, 6));
    assert!(!rig.run("report disk/completed").ok().out.contains('\u{1b}'));
}
