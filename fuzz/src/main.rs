//! Fuzz targets for the parsers. `scripts/fuzz` runs them under libFuzzer.
//!
//! Built without it, this writes each target's seeds to `DIR/<target>/`, and its test runs the
//! seeds and a few mutations of them.
#![allow(unexpected_cfgs, reason = "scripts/fuzz sets `fuzzing`")]
#![cfg_attr(fuzzing, no_main)]

mod files;
mod protocols;
mod traffic;

/// Panics if the input shows a fault. Returns how many items it yielded, which a seed must.
type Run = fn(&[u8]) -> usize;
type Seeds = fn() -> Vec<Vec<u8>>;

const TARGETS: [(&str, Run, Seeds); 9] = [
    ("packet", traffic::packet, traffic::packet_seeds),
    ("protocol", protocols::protocol, protocols::protocol_seeds),
    ("message", traffic::message, traffic::message_seeds),
    ("conformance", traffic::conformance, traffic::message_seeds),
    ("object", files::object, files::object_seeds),
    ("manifest", files::manifest, files::manifest_seeds),
    ("venue", files::venue, files::venue_seeds),
    ("spool", files::spool, files::spool_seeds),
    ("ledger", files::ledger, files::ledger_seeds),
];

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    static RUN: std::sync::LazyLock<Run> = std::sync::LazyLock::new(|| {
        let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
        TARGETS.iter().find(|it| it.0 == name).expect("FUZZ_TARGET names a target").1
    });
    RUN(input);
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let corpus = std::env::args_os().nth(1).ok_or(std::io::Error::other("usage: dz-fuzz DIR"))?;
    for (name, _, seeds) in TARGETS {
        let dir = std::path::Path::new(&corpus).join(name);
        std::fs::create_dir_all(&dir)?;
        for (nth, seed) in seeds().iter().enumerate() {
            std::fs::write(dir.join(format!("seed-{nth}")), seed)?;
        }
    }
    Ok(())
}

/// An input's parts: a byte that the target gives a meaning, a 16-bit length, and so many bytes.
fn split(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[tag, low, high], rest) = input.split_first_chunk()?;
        let part;
        (part, input) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        Some((tag, part))
    })
}

fn part(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag][..], &u16::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat()
}

#[test]
fn every_seed_is_understood_and_its_mutations_are_survived() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, run, seeds) in TARGETS {
        assert!(!seeds().is_empty(), "{name}");
        for mut input in seeds() {
            assert!(run(&input) > 0, "{name}");
            for _ in 0..20 {
                let at = rng.usize(..input.len());
                input[at] = rng.u8(..);
                run(&input[..rng.usize(at..2 * input.len()).min(input.len())]);
            }
        }
    }
}
