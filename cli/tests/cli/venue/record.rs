//! `venue record`, through pipes, kills and full disks.

use std::io::{PipeWriter, Write};

use dz_storage::venue::{Found, MESSAGE_MAX, Manifest};
use dz_wire::{Cause, Loss};
use nix::sys::signal::Signal;

use crate::rig::*;

const RECORD: &str = "venue record --feed tob --out disk";

fn start(rig: &Rig, options: &str) -> (Process, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    let process =
        Process::spawn(rig.command(RECORDER, &format!("{RECORD} {options}")).stdin(reader));
    process.wait_for_log(" recording to ");
    (process, writer)
}

fn manifests(rig: &Rig) -> Vec<Manifest> {
    let objects =
        Found::at(&[rig.path("disk/completed")]).recordings.into_iter().flat_map(|it| it.objects);
    objects.map(|it| it.manifest.unwrap()).collect()
}

fn is_staged(rig: &Rig, text: &str) -> bool {
    rig.sh(&format!("grep -ls {text} disk/staging/tob/* || true")).contains("segment")
}

#[test]
fn each_line_is_kept_as_it_came_with_the_time_that_it_came() {
    let rig = Rig::offline();
    let (recorder, mut pipe) = start(&rig, "--rotate-interval 200ms --connection ws --site ams");
    rig.run(RECORD).refused(&["another recorder is using"]);
    let before = dz_runtime::wall_ns();
    pipe.write_all(b"one\r\n\n\xFFtw").unwrap();
    wait_until("a quiet input rotates", || rig.names("disk/completed/tob", ".zst").len() == 1);
    let between = dz_runtime::wall_ns();
    pipe.write_all(&[b"o\n", &vec![b'x'; MESSAGE_MAX + 1][..], b"\n"].concat()).unwrap();
    pipe.write_all(&[&vec![b'y'; MESSAGE_MAX][..], b"\r\nlast"].concat()).unwrap();
    drop(pipe);
    let (code, log) = recorder.wait();
    assert!(code == Some(1) && log.contains("5 messages archived, 1 lost"), "{log}");

    let printed = rig.run("venue cat disk/completed --stamps").ok().out;
    let lines: Vec<_> = printed.lines().map(|it| it.split_once("\tws\t").unwrap()).collect();
    assert!(lines.iter().map(|it| it.1).eq([
        "one",
        "",
        "\u{FFFD}two",
        &"y".repeat(MESSAGE_MAX),
        "last"
    ]));
    let stamp = |nth: usize| lines[nth].0.parse::<u64>().unwrap();
    assert!([before, stamp(0), stamp(1), between, stamp(2)].is_sorted());
    let all = manifests(&rig);
    assert_eq!(
        all.iter().map(|it| it.losses.iter().map(Loss::capture_drops).sum()).collect::<Vec<u64>>()
            [..3],
        [0, 0, 1]
    );
    assert!(all[0].object_key.starts_with("feed=tob/env=prod/site=ams/recorder=venue/date="));
    assert_eq!(all[0].header.observation, "venue/ams/venue");
}

#[test]
fn a_killed_run_is_recovered_by_the_next_which_declares_the_time_between() {
    let rig = Rig::offline();
    let (recorder, mut pipe) = start(&rig, "");
    pipe.write_all(b"first\n").unwrap();
    wait_until("written", || is_staged(&rig, "first"));
    recorder.signal(Signal::SIGUSR1);
    wait_until("rotated", || rig.names("disk/completed/tob", ".zst").len() == 1);
    pipe.write_all(b"second\n").unwrap();
    wait_until("written", || is_staged(&rig, "second"));
    drop(recorder);

    let (recorder, mut pipe) = start(&rig, "");
    pipe.write_all(b"third\n").unwrap();
    assert!(recorder.stop().contains("recovered 1 messages"));
    assert_eq!(rig.run("venue cat disk/completed").ok().out, "first\nsecond\nthird\n");
    let [first, second, third] = &manifests(&rig)[..] else { panic!() };
    assert_eq!([first.recovered, second.recovered, third.recovered], [false, true, false]);
    assert_eq!(third.losses, [Loss::blind(second.end_ns, third.start_ns)]);
}

fn noise(rng: &mut fastrand::Rng, numbers: std::ops::Range<u32>) -> String {
    let line =
        |nth| format!("{nth} {}\n", String::from_iter((0..1000).map(|_| rng.alphanumeric())));
    numbers.map(line).collect()
}

#[test]
fn the_budget_evicts_the_oldest_objects() {
    let (rig, mut rng) = (Rig::offline(), rng());
    let (recorder, mut pipe) = start(&rig, "--rotate-bytes 100KiB --staging-max 1MiB");
    pipe.write_all(noise(&mut rng, 0..3000).as_bytes()).unwrap();
    drop(pipe);
    assert_eq!(recorder.wait().0, Some(0));
    let kept = manifests(&rig);
    assert!((500_000..=1 << 20).contains(&kept.iter().map(|it| it.byte_count).sum::<u64>()));
    assert!(kept[0].segment_seq > 0);
    assert!(
        rig.run("venue cat disk/completed").ok().out.lines().last().unwrap().starts_with("2999 ")
    );
}

#[test]
fn a_full_disk_costs_only_what_is_declared() {
    let Some(mut rig) = Rig::new() else { return };
    let (Some(()), mut rng) = (rig.mount("tmpfs", 32), rng()) else { return };
    let (recorder, mut pipe) = start(&rig, "");
    pipe.write_all(b"begin\n").unwrap();
    wait_until("written", || is_staged(&rig, "begin"));
    rig.sh("cat /dev/zero > disk/filler || true");
    pipe.write_all(noise(&mut rng, 0..100).as_bytes()).unwrap();
    recorder.wait_for_log("messages are dropped");
    rig.sh("rm disk/filler");
    pause(300);
    pipe.write_all(b"end\n").unwrap();
    drop(pipe);
    assert_eq!(recorder.wait().0, Some(1));
    let all = manifests(&rig);
    let losses: Vec<_> = all.iter().flat_map(|it| &it.losses).collect();
    assert!(!losses.is_empty() && losses.iter().all(|it| it.cause == Cause::Writer), "{all:?}");
    let declared: u64 = losses.iter().map(|it| it.capture_drops()).sum();
    assert_eq!(all.iter().map(|it| it.message_count).sum::<u64>() + declared, 102);
}
