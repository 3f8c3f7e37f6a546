//! The two ways to the disk: compressed from memory, and spilled when the compressor cannot.
#![allow(unsafe_code)]

use dz_runtime::wall_ns;
use dz_wire::Cause;

use crate::rig::*;

/// One thread of the recorder, stopped as a debugger would stop it.
struct Held(libc::pid_t);

impl Held {
    fn core(recorder: &Process, cpu: usize) -> Self {
        // Kernel workers and glommio's helper can bear the name too, and come later.
        let script = format!(
            "cd /proc/{}/task; grep -lx core-{cpu} */comm | sort -n | head -1",
            recorder.id()
        );
        let thread: libc::pid_t = sh(&script).split('/').next().unwrap().parse().unwrap();
        // SAFETY: these take no pointers but null ones.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, thread, 0_usize, 0_usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0_usize, 0_usize), 0);
            assert_eq!(libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL), thread);
        }
        Self(thread)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe {
            // A thread that was killed is its tracer's to reap.
            if libc::ptrace(libc::PTRACE_DETACH, self.0, 0_usize, 0_usize) != 0 {
                libc::waitpid(self.0, std::ptr::null_mut(), libc::__WALL);
            }
        }
    }
}

/// A configuration whose compressor has a core to itself, and that core.
fn with_own_core() -> Option<(String, usize)> {
    let [compressor, capture, ..] = dz_runtime::cpus::allowed().unwrap()[..] else {
        return skip("two CPUs");
    };
    let (capture, archive) =
        (format!("cpus = [{capture}]\nbuffer = \"64MiB\""), format!("cpus = [{compressor}]"));
    Some((config(&feed(0, "sub0"), &capture, &archive), compressor))
}

fn spilled_bytes(rig: &Rig) -> u64 {
    let size =
        |name: &String| rig.path("disk/staging/f0").join(name).metadata().map_or(0, |it| it.len());
    rig.names("disk/staging/f0", ".pcapng").iter().map(size).sum()
}

#[test]
fn a_compressor_that_stalls_costs_nothing_and_streaming_resumes() {
    let Some((rig, (settings, cpu))) = Rig::new().zip(with_own_core()) else { return };
    let recorder = rig.record(&settings);
    let traffic = Numbered::to(0, 1200).in_background(30);
    wait_until("the object grows", || rig.staged(0).len() > 1 << 20);
    let held = Held::core(&recorder, cpu);
    // More than all the memory that there is for chunks.
    wait_until("a spill", || spilled_bytes(&rig) > 60 << 20);
    drop(held);
    wait_until("a later frame", || {
        scraped("segments_published_total") >= 2.0
            && !rig.names("disk/staging/f0", ".frame").is_empty()
    });
    let sent = traffic.finish();
    recorder.stop();

    let archive = rig.archive(0);
    archive.assert_whole(&sent);
    assert!(archive.manifests.iter().all(|it| !it.recovered && it.losses.is_empty()));
    assert_eq!(rig.names("disk/staging/f0", ""), [".chain-end"]);
}

#[test]
fn a_kill_during_a_spill_keeps_all_that_was_on_disk_and_each_datagram_once() {
    // Late chunks beside a torn frame, and then a segment that is spilled whole after it.
    for (burst, spilled) in [(1, 200 << 10), (30, 45 << 20)] {
        let Some((rig, (settings, cpu))) = Rig::new().zip(with_own_core()) else { return };
        let recorder = rig.record(&settings);
        let traffic = Numbered::to(0, 1200).in_background(burst);
        wait_until("the object grows", || rig.staged(0).len() > 100 << 10);
        let held = Held::core(&recorder, cpu);
        let held_ns = wall_ns();
        wait_until("a spill", || spilled_bytes(&rig) > spilled);
        recorder.signal(nix::sys::signal::Signal::SIGKILL);
        drop((held, recorder));
        let recorder = rig.record(&settings);
        let sent = traffic.finish();
        recorder.stop();

        let archive = rig.archive(0);
        archive.assert_accounts_for(&sent);
        let kept = archive.sequences(1);
        let unbroken = kept.iter().zip(0..).take_while(|(seq, nth)| *seq == nth).count();
        assert!(
            unbroken as u64 > spilled / 1400 && sent.sent[unbroken - 1].0 > held_ns,
            "{unbroken}"
        );
        assert!(archive.manifests[0].recovered);
    }
}

#[test]
fn a_compressor_or_a_manifest_actor_that_panics_loses_no_datagram() {
    let Some(rig) = Rig::new() else { return };
    let recorder = rig.record(&config(&feed(0, "sub0"), "", "rotate_interval = \"300ms\""));
    let traffic = Numbered::to(0, 500).in_background(5);
    for (nth, actor) in ["compressor-0", "manifest"].repeat(3).into_iter().enumerate() {
        pause(130);
        rig.write(&format!("panics/{actor}"), "");
        wait_until("a restart", || scraped("actor_restarts_total") > nth as f64);
    }
    let sent = traffic.finish();
    recorder.stop();
    let archive = rig.archive(0);
    archive.assert_whole(&sent);
    assert!(
        archive.manifests.iter().any(|it| it.recovered) && archive.losses(Cause::Writer).is_empty()
    );
}
