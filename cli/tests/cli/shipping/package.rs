//! The Debian package, its example files and units, and the rclone recipe.

use std::path::Path;

use dz_storage::{ArchiveWriter, Manifest, ObjectHeader};
use dz_wire::synth::{Plan, Publisher};

use super::{ROOT, read};
use crate::rig::store::{LOADER, Store};
use crate::rig::*;

#[test]
fn the_package_has_both_programs_their_pages_and_units_that_verify() {
    let Some(()) = tools(&["dpkg-shlibdeps", "systemd-analyze", "man"]) else { return };
    let (rig, bin) = (Rig::offline(), Path::new(RECORDER).parent().unwrap().display());
    rig.sh(&format!(
        "dpkg-deb -x $(DEB_GZIP_LEVEL=1 {ROOT}/scripts/deb {bin} .) root; mkdir empty"
    ));
    assert!(rig.sh("dpkg-deb -f *.deb Depends").starts_with("libc6 (>= "));
    assert!(rig.sh("cd empty; ../root/usr/bin/dz-recorder demo").contains("publisher"));
    rig.sh("root/usr/bin/dz-recorder-load --version");

    let man = "export MANPATH=$PWD/root/usr/share/man LC_ALL=C.UTF-8; man --warnings";
    let help = rig.run("--help").ok().out;
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|it| !it.is_empty());
    let commands = listed.filter_map(|it| it.strip_prefix("  ")?.split(' ').next());
    let pages =
        commands.filter(|it| !["", "help"].contains(it)).map(|it| format!("dz-recorder-{it}"));
    for page in pages.chain(["dz-recorder".into(), "dz-recorder-load".into()]) {
        let text = rig.sh(&format!("{man} {page} 2>&1"));
        assert!(text.contains("SYNOPSIS") && !text.contains("troff:"), "{text}");
    }
    let complete = "source root/usr/share/bash-completion/completions/dz-recorder.bash
        COMP_WORDS=(dz-recorder report --js) COMP_CWORD=2
        $(complete -p dz-recorder | grep -o \"_dz[^ ]*\") dz-recorder --js report; echo $COMPREPLY";
    assert_eq!(rig.sh(&format!("bash -c '{complete}'")), "--json\n");
    rig.sh("cd root/usr/share; ls zsh/*/_dz-recorder-load fish/*/dz-recorder-load.fish");

    // It exits with 0 after a key that it does not know, so it must also say nothing.
    let said = rig.sh("cd root/usr/lib/systemd/system; mkdir dz-recorder.service.d
        cp ../../../share/dz-recorder/config/cpuset.conf dz-recorder.service.d
        usr=$(realpath ../../..); sed -i \"/^Exec/s|=/usr|=$usr|\" *.service
        MANPATH=$usr/share/man systemd-analyze verify ./*.service ./*.timer 2>&1 || echo failed");
    assert_eq!(said, "");
}

#[test]
fn the_example_files_pass_check_as_they_are_and_with_every_key_uncommented() {
    let Some(rig) = Rig::new() else { return };
    let Some(store) = Store::with_schema(&rig) else { return };
    let directories = read("deploy/systemd/tmpfiles.conf");
    for dir in directories.lines().filter_map(|it| it.split(' ').nth(1)) {
        rig.sh(&format!("mkdir -p .{dir}"));
    }
    let cpu = dz_runtime::cpus::allowed().unwrap()[0];
    let uncomment = format!(
        "-e '/^.files/,/^$/d' -e 's/^#\\([^ ]\\)/\\1/' -e 's|http://127.0.0.1:8123|{}|' \
         -e 's/^database = .*/database = \"{}\"/' -e 's/^cpus = .*/cpus = [{cpu}]/'",
        store.endpoint, store.database
    );
    for (edits, destination) in [("", "format=parquet"), (&uncomment, "destination answered")] {
        rig.sh(&format!("cp {ROOT}/deploy/config/* .; sed -i -e 's|\"/var|\"var|' {edits} *.toml"));
        for unit in ["", "-inline", "-load"] {
            let text = read(&format!("deploy/systemd/dz-recorder{unit}.service"));
            let start = text.lines().find_map(|it| it.strip_prefix("ExecStart=")).unwrap();
            let line = start.split_once(' ').unwrap().1.replace("/etc/dz-recorder/", "");
            let program = if unit == "-load" { LOADER } else { RECORDER };
            let mut command = rig.command(program, &(line.replace("--watch", "") + " --check"));
            let out = Ran::of(&mut command).ok().out;
            assert!(unit.is_empty() || out.contains(destination), "{out}");
        }
    }
}

#[test]
fn objects_are_shipped_under_their_keys_and_a_copy_that_was_cut_short_is_repeated() {
    let Some(()) = tools(&["rclone", "python3"]) else { return };
    let rig = Rig::offline();
    let header = ObjectHeader::synthetic("São Paulo/../1");
    let mut writer = ArchiveWriter::new(&rig.path("completed/synthetic"), header).unwrap();
    // Twenty minutes apart, so in several hours' directories.
    let mut publisher = Publisher::new(Plan { step_ns: 1200 * dz_wire::SECOND, ..Plan::new(6) });
    let mut manifests = Vec::new();
    while let Some(datagram) = publisher.next_datagram() {
        writer.datagram(&datagram).unwrap();
        manifests.push(dz_storage::manifest_path(&writer.rotate().unwrap().unwrap()).unwrap());
    }
    let key = |nth: usize| Manifest::read(&manifests[nth]).unwrap().object_key;
    let ship = || {
        let mut command =
            rig.command(&format!("{ROOT}/deploy/ship_objects.py"), "completed remote");
        Ran::of(command.env("RCLONE_CONFIG", "/dev/null"))
    };
    // The last is not published yet.
    rig.sh("rm completed/*/*-5.pcapng.zst");
    ship().ok();
    rig.write(&format!("remote/{}", key(2)), "cut short");
    ship().ok();
    for nth in 0..5 {
        let shipped = dz_storage::verify(&rig.path("remote").join(key(nth))).unwrap();
        assert_eq!(shipped.manifest.unwrap().object_key, key(nth));
    }
    assert_eq!(rig.sh("find remote -type f | wc -l; find completed -type f | wc -l"), "10\n11\n");

    std::fs::write(&manifests[0], "{\"object_key\": \"../outside\"}").unwrap();
    ship().refused(&["-0.manifest.json is left out", "leaves the destination"]);
}
