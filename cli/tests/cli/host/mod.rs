//! What a site's own host drops is never blamed on the path or the publisher.
//!
//! Each site is a network namespace, and the test's own is the network that feeds them.

mod counters;
mod ports;
mod rings;
mod sockets;
mod traffic;

use dz_actors::Sender;
use serde_json::Value;

use crate::rig::*;

const SITES: [&str; 2] = ["ams", "fra"];
/// Longer than the recorder places its host's drops to, on either side.
const APART_MILLIS: u64 = 700;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Capture {
    Rings,
    Sockets,
    UnprivilegedSockets,
}

struct Site {
    name: &'static str,
    network: Network,
    dir: Rig,
    /// Puts a frame on the way to the device that is recorded.
    sender: Sender,
    device: &'static str,
    recorder: Option<Process>,
}

impl Site {
    fn new(nth: usize, device: &'static str) -> Self {
        let (name, network) = (SITES[nth], Network::new(SITES[nth], nth));
        let entry = if device == TUNNEL { network.add_tunnel() } else { name.into() };
        let sender = Sender::open(&entry).unwrap();
        Self { name, network, dir: Rig::offline(), sender, device, recorder: None }
    }

    /// `more` is further keys of the first feed, or further feeds.
    fn command(&self, capture: Capture, more: &str, arguments: &str) -> std::process::Command {
        let mode = if capture == Capture::Rings { "" } else { "mode = \"socket\"" };
        let file = config(&(feed(0, self.device) + more), mode, "").replace("ams", self.name);
        self.dir.write("recorder.toml", file);
        let line = format!("--config recorder.toml {arguments}");
        match capture {
            Capture::UnprivilegedSockets => {
                self.dir.command("setpriv", &format!("--bounding-set=-all {RECORDER} {line}"))
            }
            _ => self.dir.command(RECORDER, &line),
        }
    }

    fn record(&mut self, capture: Capture, more: &str) {
        let mut command = self.command(capture, more, "--run-for 5m");
        let recorder = self.network.enter(|| Process::spawn(&mut command));
        self.recorder.insert(recorder).wait_for_log(" recording to ");
    }

    fn check(&self, capture: Capture) -> Ran {
        self.network.enter(|| Ran::of(&mut self.command(capture, "", "--check"))).ok()
    }

    fn send(&mut self, frame: &[u8]) {
        // A device that is down, or whose peer is, may refuse it.
        let _ = self.sender.frame(frame, &[]).and_then(|()| self.sender.flush());
    }

    fn status(&self) -> Value {
        self.network.enter(status)["feeds"][0].take()
    }

    fn metric(&self, name: &str, labels: &str) -> f64 {
        let text = self.network.enter(|| http(METRICS, "GET /metrics", "").1);
        metric(&text, &format!("dz_recorder_{name}"), labels)
    }

    fn is_ready(&self) -> bool {
        self.network.enter(|| http(METRICS, "GET /readyz", "").0 == 200)
    }

    fn objects(&self) -> String {
        self.dir.path("disk/completed").display().to_string()
    }
}

struct Fleet {
    rig: Rig,
    sites: [Site; 2],
    feed: Numbered,
}

impl Fleet {
    fn on(device: &'static str) -> Option<Self> {
        tools(&["nft", "setpriv"])?;
        let rig = Rig::new()?;
        Some(Self {
            rig,
            sites: [0, 1].map(|nth| Site::new(nth, device)),
            feed: Numbered::to(0, 300),
        })
    }

    fn recording(device: &'static str, capture: Capture) -> Option<Self> {
        let mut fleet = Self::on(device)?;
        fleet.record(capture, "");
        Some(fleet)
    }

    fn record(&mut self, capture: Capture, more: &str) {
        self.sites.iter_mut().for_each(|site| site.record(capture, more));
    }

    /// Runs `script` on both hosts.
    fn sh(&self, script: &str) {
        self.sites.iter().for_each(|site| drop(site.network.sh(script)));
    }

    /// Sends to both sites, and returns the first number.
    fn send(&mut self, count: usize) -> u64 {
        self.send_to(&[0, 1], count)
    }

    fn send_to(&mut self, sites: &[usize], count: usize) -> u64 {
        let first = self.feed.sent.len() as u64;
        for _ in 0..count {
            let frame = self.feed.checksummed_frame();
            sites.iter().for_each(|nth| self.sites[*nth].send(&frame));
        }
        first
    }

    /// Sends 20 while both hosts have a fault, and some before and after. Returns the first.
    fn send_during(&mut self, fault: &str, mend: &str) -> u64 {
        self.send(10);
        self.sh(fault);
        let first = self.send(20);
        self.sh(mend);
        self.send(10);
        first
    }

    /// Loses one datagram on the way to the first site, and never sends another. Returns the
    /// first's number.
    fn lose_outside(&mut self) -> u64 {
        self.send(10);
        pause(APART_MILLIS);
        self.send(10);
        let lost = self.send_to(&[1], 1);
        self.send(10);
        self.send_to(&[], 1);
        self.send(10);
        pause(APART_MILLIS);
        self.send(10);
        lost
    }

    fn stop(&mut self) -> Report {
        self.sites
            .iter_mut()
            .filter_map(|site| site.recorder.take())
            .for_each(|it| drop(it.stop()));
        let objects = self.sites.each_ref().map(Site::objects).join(" ");
        self.rig.run(&format!("verify {objects}")).ok();
        Report(self.rig.run(&format!("report {objects} --json")).ok().json())
    }
}

struct Report(Value);

impl Report {
    fn gaps(&self) -> &[Value] {
        self.0["gaps"].as_array().unwrap()
    }

    /// Of the gaps that start at `first`: each one's site, count and reason.
    fn from(&self, first: u64) -> Vec<(&str, u64, &str)> {
        let gaps = self.gaps().iter().filter(|it| it["missing_from"] == first);
        let mut all = Vec::from_iter(gaps.map(|it| {
            let count = it["missing_count"].as_u64().unwrap();
            (it["site"].as_str().unwrap(), count, it["reason"].as_str().unwrap())
        }));
        all.sort_unstable();
        all
    }

    /// Both sites lack `count` from `first`, for this reason and with these words in the evidence.
    #[track_caller]
    fn assert_both(&self, first: u64, count: u64, reason: &str, evidence: &str) {
        assert_eq!(
            self.from(first),
            SITES.map(|site| (site, count, reason)),
            "{:#}",
            self.0["gaps"]
        );
        for gap in self.gaps().iter().filter(|it| it["missing_from"] == first) {
            assert!(gap["host_evidence"].as_str().unwrap().contains(evidence), "{gap:#}");
        }
    }

    /// What [`Fleet::lose_outside`] lost is still blamed on those who lost it.
    #[track_caller]
    fn assert_blames_outside(&self, lost: u64) {
        assert_eq!(self.from(lost), [("ams", 1, "held_elsewhere")], "{:#}", self.0["gaps"]);
        self.assert_both(lost + 11, 1, "missed_everywhere", "");
    }
}
