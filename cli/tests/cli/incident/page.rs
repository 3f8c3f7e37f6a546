//! `report --html`.

use super::*;

const HOSTILE: &str = "\"><script>alert(1)</script><img src=x onerror='y'>\u{1b}[2J";

#[test]
fn the_page_stands_alone_and_has_each_verdict_and_digest() {
    let (rig, sent) = (Rig::offline(), publish(2000, MILLISECOND, &[Fault::SequenceGap]));
    record(&rig, ("ams", "ams"), (&sent, 400), |nth| {
        if nth == 100 { Fate::Dropped } else { Fate::Arrives(9) }
    });
    record(&rig, ("fra", "fra"), (&sent, 400), |nth| {
        if nth == 200 { Fate::Lost } else { Fate::Arrives(9) }
    });
    rig.sh("rm fra/*-3.*");
    rig.run("extract fra -o plain.pcap --merge").ok();
    rig.run("report ams fra --html page.html").ok();
    let page = rig.sh("cat page.html");
    for class in ["gap recorder", "gap path", "gap publisher", "blind"] {
        assert!(page.contains(&format!("<rect class=\"{class}\"")), "{class}");
    }
    assert!(["<script", "src=", "href=", "url(", "@import"].iter().all(|it| !page.contains(it)));

    rig.run("report ams plain.pcap --html page.html --json").ok().json();
    let (page, digests) = (rig.sh("cat page.html"), rig.sh("sha256sum ams/*.zst plain.pcap"));
    assert_eq!(digests.lines().filter(|line| page.contains(&line[..64])).count(), 6);
}

#[test]
fn the_page_gives_the_same_conformance_as_the_command() {
    let Some(captures) = shared("captures") else { return };
    let (rig, input) = (Rig::offline(), captures.join("nonconformant_mbp.pcap"));
    rig.run(&format!("report {} --html page.html", input.display())).ok();
    let said = rig.run(&format!("conformance {}", input.display())).out;
    let (page, lines) = (rig.sh("cat page.html"), Vec::from_iter(said.lines()));
    assert!(lines[0].starts_with("The publisher broke"), "{said}");
    let rules =
        lines.iter().filter(|it| it.ends_with(" violations")).filter_map(|it| it.split(' ').next());
    assert!(rules.chain(lines[..2].iter().copied()).all(|it| page.contains(it)), "{said}");
}

#[test]
fn hostile_names_and_symbols_stay_text() {
    let rig = Rig::offline();
    rig.run("synth -o feed.pcapng -n 3000 --feed tob").ok();
    let mut sent = datagrams_in(&rig.path("feed.pcapng"));
    let symbol =
        rig.run("book feed.pcapng --json").ok().json()[0]["symbol"].as_str().unwrap().to_owned();
    let mut renamed = 0;
    for (_, payload) in &mut sent {
        if let Some(at) = payload.windows(symbol.len()).position(|it| it == symbol.as_bytes()) {
            payload[at..at + 10].copy_from_slice(b"<script>\x1b\xff");
            renamed += 1;
        }
    }
    assert!(renamed > 0);
    record(&rig, ("a", HOSTILE), (&sent, 3000), |nth| {
        if nth == 900 { Fate::Lost } else { Fate::Arrives(0) }
    });
    rig.sh("mv feed.pcapng '<img src=x>.pcapng'");
    rig.write("<script>.pcap", "not a capture");

    let ran = rig.run("report . --html page.html");
    let page = rig.sh("cat page.html");
    assert!(
        page.matches("&lt;script&gt;alert(1)").count() >= 5
            && page.contains("&lt;img src=x&gt;.pcapng")
    );
    assert!(["<script", "<img", "\u{1b}"].iter().all(|it| !page.contains(it)));
    let merged = rig.run("extract a --merge -o /dev/null").ok().out;
    assert!([ran.out, merged].iter().all(|it| it.contains("alert(1)") && !it.contains('\u{1b}')));
}
