//! The recorder's file and command line.

use crate::rig::*;

const EXAMPLE: &str = r#"site = "ams"
recorder = "r1"
env = "prod"

[[feed]]
spec = "tob"
multicast_group = "233.252.0.5"
interface = "eth1"
mktdata_port = 5000
refdata_port = 5001
expected_sources = ["192.0.2.8", "192.0.2.9"]
expected_channel_ids = [0, 1]

[archive]
staging_dir = "/s"
completed_dir = "/c"
"#;

#[test]
fn the_hash_is_of_the_settings_and_not_of_how_they_were_written() {
    let Some(rig) = Rig::new() else { return };
    let hash = "config hash=2d39b87ce6d6c92837f77ab2963b0a7b924e15a626a89fb89d7b41884eca1477\n";
    let spelled_out = format!(
        "\u{FEFF}# mine\n{EXAMPLE}rotate_interval = \" 1m \"\nrotate_bytes = \"262144KiB\"\n"
    );
    for text in [EXAMPLE, &spelled_out.replace('\n', "\r\n")] {
        let out = rig.check(text).ok().out;
        assert!(
            out.starts_with("mode=archive: ")
                && out.ends_with("\nconfiguration is valid\n")
                && out.contains(hash),
            "{out}"
        );
        assert!(out.contains("\nfeed tob group=233.252.0.5 mktdata=5000 refdata=5001 interface=eth1 staging=/s/tob completed=/c/tob\n"));
    }
    assert!(
        !rig.check(&format!("{EXAMPLE}[admin]\nlisten_addr = \"127.0.0.1:1\""))
            .ok()
            .out
            .contains(hash)
    );
    assert!(!std::path::Path::new("/s").exists());
}

#[test]
fn a_refusal_names_the_file_the_line_and_the_key() {
    let rig = Rig::offline();
    let second = "[[feed]]\nspec = \"mbp\"\nmulticast_group = \"233.252.0.5\"\ninterface = \"eth1\"\nmktdata_port = 1\nrefdata_port = 5000\n[archive]";
    for (old, new, expected) in [
        ("\"ams\"", "\" \"", ":1: site is blank"),
        ("env = \"prod\"", "", "missing field `env`"),
        ("env =", "colour = 1\nenv =", ":3: colour: unknown field"),
        ("\"tob\"", "\"../x\"", ":6: feed.spec \"../x\""),
        ("\"233.252.0.5\"", "\"10.0.0.1\"", ":7: feed.multicast_group 10.0.0.1"),
        ("\"233.252.0.5\"", "\"233.252.0\"", ":7: feed.multicast_group: invalid IPv4"),
        ("\"eth1\"", "\"192.0.2.1\"", ":8: feed.interface"),
        ("interface = \"eth1\"", "", ":5: feed.interface"),
        ("= 5000", "= 0", ":9: feed.mktdata_port"),
        ("= 5000", "= 70000", ":9: feed.mktdata_port: "),
        ("= 5001", "= 5000", ":10: feed.refdata_port 5000"),
        ("mktdata_port = 5000", "", ":5: feed.mktdata_port of feed tob is missing"),
        ("[0, 1]", "[0, 256]", ":12: feed.expected_channel_ids: "),
        (
            "[archive]",
            second,
            ":19: feed.refdata_port 5000 of feed mbp is already the mktdata_port of feed tob",
        ),
        ("[archive]", &second.replace("mbp", "tob"), ":15: feed.spec \"tob\" names two"),
        ("\"/c\"", "\"/s\"", ":16: archive.completed_dir is the same"),
        ("completed_dir = \"/c\"", "", ":14: archive.completed_dir is not set"),
        ("[archive]", "[archive]\ncompression = \"gzip\"", ":15: archive.compression"),
        (
            "[archive]",
            "[archive]\nrotate_bytes = 5",
            ":15: archive.rotate_bytes: needs quotes and a unit",
        ),
        (
            "[archive]",
            "[archive]\nrotate_bytes = \"1.5GiB\"",
            ":15: archive.rotate_bytes: \"1.5GiB\"",
        ),
        ("[archive]", "[archive]\nrotate_bytes = \"16777216TiB\"", "is too large"),
        (
            "[archive]",
            "[archive]\nstaging_max = \"1MiB\"",
            ":15: archive.staging_max gives each feed",
        ),
        ("[archive]", "[capture]\ncpus = [1023]\n[archive]", ":15: capture.cpus names CPU 1023"),
        (
            "[archive]",
            "[capture]\nmode = \"dpdk\"\n[archive]",
            ":15: capture.mode: unknown variant",
        ),
        (
            "[archive]",
            "[admin]\ntoken_file = \"none\"\n[archive]",
            ":15: admin.token_file cannot be read",
        ),
        ("[archive]", "[archive", ":14: "),
        (
            "staging_dir = \"/s\"\ncompleted_dir = \"/c\"",
            "",
            "archive.completed_dir are not set, and there is no --inline-config",
        ),
    ] {
        let refusal = rig.check(&EXAMPLE.replace(old, new));
        refusal.refused(&["dz-recorder: check.toml", expected]);
        assert_eq!(refusal.out, "");
    }
    rig.write("both.toml", EXAMPLE);
    rig.run("--config both.toml --inline-config inline.toml")
        .refused(&["archive.staging_dir", "inline.toml"]);
    rig.run("--config absent.toml").refused(&["absent.toml"]);
}

#[test]
fn bad_usage_exits_with_two() {
    let rig = Rig::offline();
    for line in [
        "",
        "--check",
        "--config",
        "--config a --check --run-for 1s",
        "--config a --run-for 5",
        "--nope",
        "stray",
        "report",
    ] {
        let ran = rig.run(line);
        assert!(
            ran.code == 2 && ran.err.starts_with("dz-recorder: ") && ran.err.contains("Usage:"),
            "{ran:?}"
        );
    }
    assert!(rig.run("--version").ok().out.starts_with(concat!(
        "dz-recorder ",
        env!("CARGO_PKG_VERSION"),
        " ("
    )));
    rig.run("--config first --config last").refused(&["last"]);
}

#[test]
fn run_for_stops_by_itself_and_a_taken_metrics_port_is_fatal() {
    let Some(rig) = Rig::new() else { return };
    rig.write("recorder.toml", config(&feed(0, "sub0"), "", ""));
    let log = rig.run("--config recorder.toml --run-for 100ms").ok().err;
    assert!(log.contains("dz-recorder: metrics on http://127.0.0.1:9100/metrics\n"), "{log}");
    assert!(log.contains("feed f0: 0 datagrams archived, 1 published segments"), "{log}");
    let _taken = std::net::TcpListener::bind(METRICS).unwrap();
    rig.run("--config recorder.toml --run-for 100ms").refused(&["metrics.listen_addr"]);
}

#[cfg(not(feature = "rows"))]
#[test]
fn the_record_only_build_refuses_inline_mode_by_the_features_name() {
    let rig = Rig::offline();
    rig.write("recorder.toml", EXAMPLE.split("[archive]").next().unwrap());
    rig.run("--config recorder.toml --inline-config inline.toml --check")
        .refused(&["feature `rows`"]);
}
