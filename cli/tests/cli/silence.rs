//! Objects without datagrams, which prove that nothing came.

use dz_runtime::wall_ns;
use dz_storage::{CaptureFile, Manifest};
use dz_wire::{Cause, Datagram, Note, Observer, Source};

use crate::rig::*;

const OFTEN: &str = "rotate_interval = \"300ms\"";

/// How far an object's watches reach.
struct Reach(Option<u64>);

impl Observer for Reach {
    fn datagram(&mut self, _: &Datagram<'_>) {}

    fn note(&mut self, note: &Note) {
        if let Note::Watched { watch, .. } = note {
            self.0 = Some(watch.to_ns);
        }
    }
}

fn watched_until_ns(path: &std::path::Path) -> Option<u64> {
    let mut reach = Reach(None);
    CaptureFile::open(path).unwrap().drain(&mut reach).unwrap();
    reach.0
}

fn await_objects(count: u32) {
    let wanted = scraped("segments_published_total") + f64::from(count);
    wait_until("more objects", || scraped("segments_published_total") >= wanted);
}

/// Returns the report.
fn read_with_every_command(rig: &Rig) -> serde_json::Value {
    rig.run("verify disk/completed").ok();
    rig.run("report disk/completed --html page.html").ok();
    rig.run("book disk/completed").ok();
    rig.run("extract disk/completed --out excerpt.pcapng").ok();
    #[cfg(feature = "rows")]
    {
        rig.run("rows disk/completed --out derived").ok();
        configure_loader(rig);
        let objects = rig.archive(0).paths.len();
        let log = crate::loader::load(rig, "--once").ok().err;
        assert!(log.contains(&format!(": {objects} objects loaded")), "{log}");
    }
    rig.run("report disk/completed --json").ok().json()
}

#[cfg(feature = "rows")]
fn configure_loader(rig: &Rig) {
    rig.write(
        "loader.toml",
        "[loader]\nsite = \"ams\"\nrecorder = \"r1\"\nobjects_dir = \"disk/completed\"\n\
         ledger = \"ledger\"\npoll_interval = 1\n[metrics]\nlisten_addr = \"127.0.0.1:0\"\n\
         [files]\ndir = \"tables\"\nformat = \"jsonl\"",
    );
}

#[test]
fn a_silent_feed_is_covered_by_watched_objects_from_the_start_to_the_stop() {
    let cpus = dz_runtime::cpus::allowed().unwrap();
    for capture in [format!("cpus = {:?}", &cpus[..cpus.len().min(2)]), "mode = \"socket\"".into()]
    {
        let Some(rig) = Rig::new() else { return };
        let spawned_ns = wall_ns();
        // A limit that the preamble alone exceeds must not cut anything.
        let limits = format!("{OFTEN}\nrotate_bytes = \"1B\"");
        let recorder = rig.record(&config(&feed(0, "sub0"), &capture, &limits));
        await_objects(6);
        let stopped_ns = wall_ns();
        recorder.stop();

        let Archive { paths, manifests, .. } = rig.archive(0);
        let (last, earlier) = manifests.split_last().unwrap();
        // In socket mode the host's own IGMP reports count as discards.
        let mut losses = manifests.iter().flat_map(|it| &it.losses);
        assert!(losses.all(|it| it.cause == Cause::IpDiscards), "{manifests:#?}");
        assert!(manifests[0].start_ns > spawned_ns);
        assert!(earlier.iter().all(|it| it.end_ns - it.start_ns >= 250_000_000), "{earlier:#?}");
        assert!(manifests.windows(2).all(|it| it[0].end_ns == it[1].start_ns), "{manifests:#?}");
        assert!((stopped_ns..wall_ns()).contains(&last.end_ns));
        // The host is read on another thread, so a watch may land an object later than its time.
        let reaches = Vec::from_iter(paths.iter().map(|path| watched_until_ns(path)));
        assert!(reaches.is_sorted() && reaches[earlier.len()] >= Some(stopped_ns), "{reaches:?}");
        assert!(reaches.iter().zip(earlier).any(|(ns, it)| *ns > Some(it.start_ns)), "{reaches:?}");
        assert_eq!(read_with_every_command(&rig)["datagrams"], 0);
    }
}

#[test]
fn empty_objects_before_between_and_after_datagrams_keep_a_gap_clean() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", OFTEN)), Numbered::to(0, 100));
    await_objects(1);
    for _ in 0..2 {
        sent.send_on("pub0", 10);
        sent.payload();
        await_objects(4);
    }
    recorder.stop();

    let manifests = rig.archive(0).manifests;
    let mut are_empty = Vec::from_iter(manifests.iter().map(|it| it.datagram_count == 0));
    are_empty.dedup();
    assert_eq!(are_empty, [true, false, true, false, true]);
    assert!(manifests.windows(2).all(|it| it[0].end_ns <= it[1].start_ns), "{manifests:#?}");
    assert_eq!(read_with_every_command(&rig)["datagrams"], 20);
    assert_eq!(rig.reasons(), ["single_site"]);
    assert_eq!(rig.run("report excerpt.pcapng --json").ok().json()["datagrams"], 20);
    #[cfg(feature = "rows")]
    assert_eq!(crate::loader::rows(&rig, "tables", "sequence_gap").len(), 1);
}

#[test]
fn no_empty_object_vouches_for_an_outage_or_for_the_time_after_a_kill() {
    let Some(rig) = Rig::new() else { return };
    let settings = config(&feed(0, "sub0"), "", OFTEN);
    let mut unheard_ns = Vec::new();
    for is_down in [false, true] {
        let recorder = rig.record(&settings);
        await_objects(2);
        if is_down {
            sh("ip link set sub0 down");
            unheard_ns.push(wall_ns());
            pause(1500);
            unheard_ns.push(wall_ns());
        }
        drop(recorder);
        unheard_ns.push(wall_ns());
    }
    // It never gets to listen, and says so.
    let recorder = rig.record(&settings);
    pause(700);
    unheard_ns.push(wall_ns());
    recorder.stop();

    let archive = rig.archive(0);
    let blind = archive.losses(Cause::Blind);
    for at_ns in unheard_ns {
        assert!(blind.iter().any(|it| (it.from_ns..=it.to_ns).contains(&at_ns)), "{blind:?}");
        let vouches =
            |it: &Manifest| it.losses.is_empty() && (it.start_ns..=it.end_ns).contains(&at_ns);
        assert!(!archive.manifests.iter().any(vouches), "{at_ns}: {:#?}", archive.manifests);
    }
    read_with_every_command(&rig);
}

#[test]
fn a_site_that_heard_nothing_gets_no_all_clear() {
    let Some(rig) = Rig::new() else { return };
    sh("ip link add pub1 type veth peer name sub1; ip link set pub1 up; ip link set sub1 up");
    wait_until("carrier", || sh("ip link show sub1").contains("state UP"));
    let deaf = config(&feed(0, "sub1"), "", "[metrics]\nlisten_addr = \"127.0.0.1:9200\"");
    let deaf = rig.record(&deaf.replace("ams", "fra").replace("disk/", "fra/"));
    let recorder = rig.record(&config(&feed(0, "sub0"), "", ""));
    pause(300);
    Numbered::to(0, 100).send_on("pub0", 10);
    pause(300);
    recorder.stop();
    deaf.stop();
    let report = rig.run("report disk/completed fra/completed").ok().out;
    assert!(
        report.starts_with("10 datagrams missing in 1 gap.\nAll of it was lost on the path."),
        "{report}"
    );
}

#[test]
fn empty_objects_count_in_the_budget_and_are_evicted_oldest_first() {
    let Some(rig) = Rig::new() else { return };
    let limits = "rotate_interval = \"100ms\"\nrotate_bytes = \"1KiB\"\nstaging_max = \"4KiB\"";
    let recorder = rig.record(&config(&feed(0, "sub0"), "", limits));
    wait_until("evictions", || scraped("segments_evicted_total") >= 2.0);
    assert!(scraped("archive_retention_seconds") < 60.0);
    recorder.stop();
    let kept = Vec::from_iter(rig.archive(0).manifests.iter().map(|it| it.segment_seq));
    assert!(kept[0] > 0 && kept.windows(2).all(|it| it[1] == it[0] + 1), "{kept:?}");
}

#[cfg(feature = "rows")]
#[test]
fn the_loader_posts_the_last_gap_of_a_feed_that_fell_silent() {
    let Some(rig) = Rig::new() else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", OFTEN)), Numbered::to(0, 100));
    configure_loader(&rig);
    let (loader, _) = crate::loader::watch(&rig);
    sent.send_on("pub0", 10);
    sent.payload();
    sent.send_on("pub0", 10);
    wait_until("the gap", || crate::loader::rows(&rig, "tables", "sequence_gap").len() == 1);
    loader.stop();
    recorder.stop();
}
