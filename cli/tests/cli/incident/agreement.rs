//! `report`, the tables, the books and conformance find the eras and gaps that the sender made.

use dz_analysis::conformance::{Judge, Options, Rule};
use dz_analysis::market::{Arrival, Books, Channel, Listener};
use dz_wire::{HEADER_LEN, Header, HeaderFields, Observer, PortRole};
use serde_json::json;

use super::*;

#[derive(Default)]
struct Truth {
    sent: Vec<Sent>,
    gaps: Vec<[u64; 2]>,
    resets: u64,
    restarts: u64,
    /// Restarts above 0, whose lower numbers the books cannot know were never sent.
    late_starts: u64,
    strays: u64,
    in_sequence: u64,
}

/// Something goes wrong after every few hundred datagrams.
fn misbehave(rng: &mut fastrand::Rng) -> Truth {
    let mut quotes = publish(4000, 20 * MILLISECOND, &[]);
    quotes.retain(|it| it.0.role == PortRole::Mktdata);
    let (mut truth, mut next, mut reset_count) = (Truth::default(), 0, 0);
    let last_fault = quotes.len() - 100;
    for (nth, (datagram, mut payload)) in quotes.into_iter().enumerate() {
        let mut stray = None;
        match (nth % 300 == 299 && nth < last_fault).then(|| rng.u8(..5)) {
            Some(0) => (truth.resets, reset_count, next) = (truth.resets + 1, reset_count + 1, 0),
            Some(1) => {
                next = if rng.bool() { 0 } else { next - 100 };
                truth.restarts += 1;
                truth.late_starts += u64::from(next > 0);
            }
            Some(2) => stray = rng.choice([3, next + 5000, 1 << 50]),
            Some(_) => {
                let lost = rng.u64(1..50);
                truth.gaps.push([next, next + lost - 1]);
                next += lost;
            }
            None => {}
        }
        let header = HeaderFields::from(Header::new(&payload).unwrap());
        let header = HeaderFields { sequence: stray.unwrap_or(next), reset_count, ..header };
        payload[..HEADER_LEN].copy_from_slice(&header.encode());
        truth.sent.push((datagram, payload));
        if stray.is_some() {
            truth.strays += 1;
        } else {
            (next, truth.in_sequence) = (next + 1, truth.in_sequence + 1);
        }
        if nth % 300 == 150 {
            truth.sent.push(truth.sent[truth.sent.len() - 1].clone());
        }
    }
    truth
}

#[derive(Default)]
struct Applied {
    datagrams: u64,
    breaks: u64,
}

impl Listener for Applied {
    fn datagram(&mut self, _: &Channel, _: &Arrival, _: &[u8]) {
        self.datagrams += 1;
    }

    fn unseen(&mut self, _: &Channel) {
        self.breaks += 1;
    }
}

#[test]
fn every_command_finds_the_senders_eras_and_gaps() {
    let mut rng = rng();
    for _ in 0..std::env::var("SCENARIOS").map_or(8, |it| it.parse().unwrap()) {
        let (rig, truth) = (Rig::offline(), misbehave(&mut rng));
        let eras = 1 + truth.resets + truth.restarts;
        let delay = |nth| Fate::Arrives(u64::from(nth % 300 == 100) * 70 * MILLISECOND);
        record(&rig, ("ams", "ams"), (&truth.sent, rng.usize(200..2000)), delay);

        let report = rig.run("report ams --json").ok().json();
        assert_eq!(columns(&report["gaps"], &["missing_from", "missing_to"]), json!(truth.gaps));
        assert_eq!(report["instances"][0]["eras"], eras);

        #[cfg(feature = "rows")]
        {
            rig.run("rows ams --format jsonl --out t").ok();
            let mut gaps = match truth.gaps.is_empty() {
                true => Vec::new(),
                false => crate::loader::rows(&rig, "t", "sequence_gap"),
            };
            gaps.sort_by_key(|it| it["before_ts"].to_string());
            assert_eq!(columns(&json!(gaps), &["missing_from", "missing_to"]), json!(truth.gaps));
            let rows = crate::loader::rows(&rig, "t", "era");
            let is_new = |it: &&Value| it["continuation"] == false || it["continuation"] == 0;
            assert_eq!(rows.iter().filter(is_new).count() as u64, eras);
        }

        rig.sh("cat ams/*.zst > all.pcapng.zst");
        let (mut books, mut judge) =
            (Books::new(Applied::default()), Judge::new(Options::default()));
        for (datagram, payload) in datagrams_in(&rig.path("all.pcapng.zst")) {
            let datagram = Datagram { payload: &payload, ..datagram };
            books.datagram(&datagram);
            judge.datagram(&datagram);
        }
        books.finish();
        let Applied { datagrams, breaks } = books.listener;
        let unseen = truth.gaps.len() as u64 + eras - 1 + truth.late_starts;
        assert_eq!((datagrams, breaks), (truth.in_sequence, unseen));
        let found = &judge.finish().instances[0].findings[&Rule::SequenceRestart];
        assert_eq!(found.counts.violation, truth.restarts + truth.strays);
    }
}
