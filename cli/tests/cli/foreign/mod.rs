//! Capture files as people bring them, and other venues' feeds.

mod files;
mod live;
mod venues;

use std::path::Path;

use dz_storage::{CaptureFile, Packet, PacketObserver};
use dz_wire::{Flow, SECOND};
use serde_json::Value;

/// A receive time and an Ethernet frame.
type Frame = (u64, Vec<u8>);

fn frames(path: &Path) -> Vec<Frame> {
    struct All(Vec<Frame>);
    impl PacketObserver for All {
        fn packet(&mut self, packet: &Packet<'_>) {
            self.0.push((packet.recv_ns, packet.frame.into()));
        }
    }
    let (mut file, mut all) = (CaptureFile::open(path).unwrap(), All(Vec::new()));
    while file.poll_packets(&mut all).unwrap() == Flow::More {}
    all.0
}

fn pcap<'a>(frames: impl IntoIterator<Item = &'a Frame>) -> Vec<u8> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let mut file = words(&[0xA1B2_3C4D, 0x0004_0002, 0, 0, 65_535, 1]);
    for (ns, frame) in frames {
        let len = frame.len() as u32;
        file.extend(words(&[(ns / SECOND) as u32, (ns % SECOND) as u32, len, len]));
        file.extend(frame);
    }
    file
}

/// Each of the report's list `key`, as these fields with spaces between. Sorted.
fn listed(report: &Value, key: &str, fields: &str) -> Vec<String> {
    let describe = |item: &Value| {
        Vec::from_iter(fields.split(' ').map(|it| item[it].to_string().replace('"', ""))).join(" ")
    };
    let mut all = Vec::from_iter(report[key].as_array().unwrap().iter().map(describe));
    all.sort();
    all
}
