//! Hosts that allow less: fewer CPUs, no privilege, no io_uring, little locked memory.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::rig::*;

const NOBODY: u32 = 65_534;

/// A copy of the binary, run by a user with no privilege.
fn as_nobody(rig: &Rig, line: &str) -> Command {
    rig.sh(&format!("test -e dz-recorder || cp {RECORDER} dz-recorder; chmod 777 ."));
    let mut command = rig.command(rig.path("dz-recorder").to_str().unwrap(), line);
    command.uid(NOBODY).gid(NOBODY);
    command
}

fn without_io_uring(mut command: Command) -> Command {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_io_uring_setup as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: the closure makes two system calls, on memory that it owns.
    unsafe {
        command.pre_exec(move || {
            let filter = libc::sock_fprog { len: 4, filter: program.as_mut_ptr() };
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter);
            Ok(())
        });
    }
    command
}

fn with_memlock(mut command: Command, bytes: u64) -> Command {
    use nix::sys::resource::{Resource, setrlimit};
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes)?)) };
    command
}

#[test]
fn one_cpu_that_is_not_the_first_is_enough() {
    let Some(rig) = Rig::new() else { return };
    let cpu = dz_runtime::cpus::allowed().unwrap().pop().unwrap();
    rig.write("recorder.toml", config(&feed(0, "sub0"), "", "rotate_bytes = \"1MiB\""));
    let recorder =
        Process::spawn(&mut rig.command(
            "taskset",
            &format!("-c {cpu} {RECORDER} --config recorder.toml --run-for 1m"),
        ));
    recorder.wait_for_log(" recording to ");
    let mut sent = Numbered::to(0, 1000);
    sent.send_on("pub0", 5000);
    let masks = sh(&format!(
        "cat /proc/{}/task/*/status 2>/dev/null | grep Cpus_allowed_list | sort -u",
        recorder.id()
    ));
    assert_eq!(masks, format!("Cpus_allowed_list:\t{cpu}\n"));
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn a_denied_io_uring_is_named_and_the_demo_runs_from_files() {
    let rig = Rig::offline();
    rig.write("recorder.toml", config(&feed(0, "sub0"), "mode = \"socket\"", ""));
    let denied = |line| Ran::of(&mut without_io_uring(rig.command(RECORDER, line)));
    denied("--config recorder.toml --check").refused(&["io_uring", "seccomp", "io_uring_disabled"]);
    let demo = denied("demo").ok();
    assert!(
        demo.err.contains("runs from files instead") && demo.out.contains("held by ams"),
        "{demo:?}"
    );
}

#[test]
fn socket_mode_needs_no_privilege_and_what_is_lacking_is_named() {
    let Some(rig) = Rig::new() else { return };
    let check = || as_nobody(&rig, "--config recorder.toml --check");
    rig.write("recorder.toml", config(&feed(0, "sub0"), "mode = \"afpacket\"", ""));
    Ran::of(&mut check()).refused(&["recorder.toml:13: capture.mode", "CAP_NET_RAW"]);
    rig.write("recorder.toml", config(&feed(0, "sub0"), "mode = \"socket\"", ""));
    Ran::of(&mut with_memlock(check(), 64 << 10))
        .refused(&["RLIMIT_MEMLOCK is 64 KiB", "LimitMEMLOCK"]);
    rig.sh("mkdir disk");
    Ran::of(&mut check())
        .refused(&["recorder.toml:15: archive.staging_dir is not writable", "root"]);

    rig.sh("chmod 777 disk");
    let recorder = Process::spawn(&mut with_memlock(
        as_nobody(&rig, "--config recorder.toml --run-for 1m"),
        8 << 20,
    ));
    recorder.wait_for_log(" recording to ");
    let mut sent = Numbered::to(0, 100);
    sent.send_on("pub0", 50);
    recorder.stop();
    rig.archive(0).assert_whole(&sent);
}

#[test]
fn directories_on_two_filesystems_are_refused() {
    let Some(mut rig) = Rig::new() else { return };
    let Some(()) = rig.mount("tmpfs", 4) else { return };
    let settings = config(&feed(0, "sub0"), "", "").replace("disk/completed", "completed");
    rig.check(&settings).refused(&["archive.completed_dir is not on the same filesystem"]);
}

#[test]
fn the_demo_records_live_with_no_privilege_and_can_be_run_again() {
    let Some(rig) = Rig::new() else { return };
    for _ in 0..2 {
        let demo = Ran::of(&mut as_nobody(&rig, "demo")).ok();
        assert!(demo.err.contains("Publishing for"), "{demo:?}");
        assert!(
            ["  recorder  ", "  path  ", "  publisher  "].iter().all(|it| demo.out.contains(it))
        );
    }
}
