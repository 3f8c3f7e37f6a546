//! Finds which built-in protocol a capture's traffic has, where nobody has said.

use super::{BUILT_IN, Protocol};
use crate::packet::Udp;
use crate::sequence::WINDOW;

/// So many datagrams must each carry on from the one before.
const STEPS_NEEDED: u32 = 16;
const CHANNELS_MAX: usize = 16;

/// What one destination's datagrams have shown, for each built-in protocol.
#[derive(Clone, Debug, Default)]
pub struct Candidates(Vec<Candidate>);

/// Of the datagrams since the last that did not fit.
#[derive(Clone, Debug, Default)]
struct Candidate {
    /// Each channel, and the number that it should send next.
    expected: Vec<(u8, u64)>,
    steps: u32,
}

/// Pools the destinations' evidence, since a short capture of many groups has little of each.
#[derive(Clone, Debug, Default)]
pub struct Recogniser {
    /// For each built-in protocol.
    steps: Vec<u32>,
}

impl Candidates {
    /// Whether more datagrams could still show a protocol.
    pub fn are_open(&self) -> bool {
        self.0.iter().any(|it| !it.expected.is_empty())
    }
}

impl Recogniser {
    /// The destination's protocol, once that is known.
    pub fn take(
        &mut self,
        Candidates(candidates): &mut Candidates,
        udp: &Udp<'_>,
    ) -> Option<Protocol> {
        candidates.resize_with(BUILT_IN.len(), Default::default);
        self.steps.resize(BUILT_IN.len(), 0);
        let (payload, wire_len, mut best) = (udp.payload, udp.wire_len as usize, None);
        for ((protocol, own), pooled) in BUILT_IN.iter().zip(candidates).zip(&mut self.steps) {
            if !protocol.0.fits(payload, wire_len) {
                own.expected.clear();
                own.steps = 0;
                continue;
            }
            if let Some(numbers) = protocol.0.numbers(payload, wire_len) {
                let has_room = own.expected.len() < CHANNELS_MAX;
                let end = numbers.seq.wrapping_add(numbers.count.into());
                match own.expected.iter_mut().find(|it| it.0 == numbers.channel_id) {
                    Some((_, expected)) => {
                        let skipped = numbers.seq.wrapping_sub(std::mem::replace(expected, end));
                        let step = u32::from(numbers.count > 0 && skipped < WINDOW);
                        (own.steps, *pooled) = (own.steps + step, pooled.saturating_add(step));
                    }
                    None if has_room => own.expected.push((numbers.channel_id, end)),
                    None => {}
                }
            }
            let may_be_a_feed = udp.dst.ip().is_multicast() || own.steps > 0;
            if *pooled >= STEPS_NEEDED
                && may_be_a_feed
                && best.is_none_or(|(_, most)| own.steps > most)
            {
                best = Some((*protocol, own.steps));
            }
        }
        best.map(|(protocol, _)| protocol)
    }
}
