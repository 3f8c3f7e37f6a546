//! Disks that others fill, directories that they delete, and files that go bad.

use dz_wire::Cause;
use nix::sys::signal::Signal;

use crate::rig::*;

fn objects(rig: &Rig) -> Vec<String> {
    rig.names("disk/completed/f0", ".pcapng.zst")
}

/// Of about 250 KB each.
fn publish(recorder: &Process, sent: &mut Numbered, count: usize) {
    for _ in 0..count {
        let published = scraped("segments_published_total");
        let seen = scraped("datagrams_total");
        sent.send_on("pub0", 250);
        wait_until("captured", || scraped("datagrams_total") == seen + 250.0);
        recorder.signal(Signal::SIGUSR1);
        wait_until("published", || scraped("segments_published_total") > published);
    }
}

#[test]
fn a_program_that_takes_all_free_space_costs_few_objects_and_is_logged() {
    let Some(mut rig) = Rig::new() else { return };
    let Some(()) = rig.mount("tmpfs", 64) else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", "")), Numbered::to(0, 1000));
    publish(&recorder, &mut sent, 16);
    let before = objects(&rig);
    rig.sh("timeout 4 sh -c 'while :; do cat /dev/zero >> disk/theirs 2>/dev/null; sleep 0.01; done' || true");
    rig.sh("rm disk/theirs");
    publish(&recorder, &mut sent, 1);
    let log = recorder.stop();

    let kept = objects(&rig);
    let gone = before.iter().filter(|it| !kept.contains(it)).count();
    assert!((1..=4).contains(&gone) && log.contains("is short of space: evicted"), "{gone}: {log}");
}

#[test]
fn a_filesystem_with_no_inodes_left_gives_up_its_oldest_objects_and_records_on() {
    let Some(mut rig) = Rig::new() else { return };
    let Some(()) = rig.mount("tmpfs -o nr_inodes=32", 64) else { return };
    let (recorder, mut sent) =
        (rig.record(&config(&feed(0, "sub0"), "", "")), Numbered::to(0, 1000));
    publish(&recorder, &mut sent, 20);
    let log = recorder.stop();

    let kept = rig.archive(0).sequences(1);
    assert!(kept.len() >= 5 * 250 && kept.iter().copied().eq(kept[0]..5000), "{}", kept.len());
    assert!(
        log.contains("is short of inodes") && log.contains(": 5000 datagrams archived"),
        "{log}"
    );
}

#[test]
fn a_deleted_staging_directory_is_made_again_and_its_loss_declared_and_counted() {
    let Some(rig) = Rig::new() else { return };
    let settings = config(&feed(0, "sub0"), "", "");
    let (recorder, mut sent) = (rig.record(&settings), Numbered::to(0, 200));
    publish(&recorder, &mut sent, 1);
    let traffic = sent.in_background(2);
    wait_until("the next object grows", || rig.staged(0).len() > 50_000);
    recorder.freeze();
    rig.sh("rm -r disk/staging");
    recorder.signal(Signal::SIGCONT);
    recorder.wait_for_log("it was deleted");
    wait_until("recording resumes", || rig.staged(0).len() > 50_000);
    rig.write("other.toml", settings.replace("completed\"", "others\""));
    rig.run("--config other.toml --run-for 1s")
        .refused(&["another recorder is using disk/staging"]);
    let sent = traffic.finish();
    let log = recorder.stop();

    let archive = rig.archive(0);
    let (lost, kept) = (archive.assert_accounts_for(&sent), archive.datagrams.len());
    assert_eq!(archive.sequences(1).last(), Some(&(sent.sent.len() as u64 - 1)));
    assert_eq!(rig.reasons(), ["blind"]);
    assert!(log.contains(&format!(": {kept} datagrams archived")), "{log}");
    assert!(log.contains(&format!("; {lost} more were captured and not published")), "{log}");
}

#[test]
fn a_segment_that_cannot_be_read_is_set_aside_and_later_ones_are_published() {
    // Reading the start of a process's memory gives EIO. A mount cannot be renamed, as the other can.
    let unreadable = format!("mount --bind /proc/{}/mem $part", std::process::id());
    for damage in [&unreadable, "echo > .${part%.0-1.pcapng}.ready"] {
        let Some(mut rig) = Rig::new() else { return };
        let Some(()) = rig.mount("tmpfs", 64) else { return };
        let settings = config(&feed(0, "sub0"), "", "");
        let (recorder, mut sent) = (rig.record(&settings), Numbered::to(0, 200));
        publish(&recorder, &mut sent, 1);
        sent.send_on("pub0", 100);
        wait_until("it is on disk", || rig.staged(0).len() > 25_000);
        drop(recorder);
        rig.sh(&format!("cd disk/staging/f0; part=$(echo *.pcapng); {damage}"));

        let recorder = rig.record(&settings);
        publish(&recorder, &mut sent, 2);
        assert!(recorder.stop().contains("cannot be read, and is set aside"));
        let archive = rig.archive(0);
        assert_eq!(
            (archive.assert_accounts_for(&sent), rig.reasons()),
            (100, vec!["blind".into()])
        );
        assert!(
            !archive.losses(Cause::Blind).is_empty()
                && !rig.names("disk/staging/f0", ".pcapng").is_empty()
        );
    }
}
