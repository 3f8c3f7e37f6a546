//! Carries datagrams from capture to the deriver, in batches that are used again.

use std::time::{Duration, Instant};

use dz_runtime::{Inbox, Mailbox, mailbox};
use dz_wire::{Datagram, Note, Observer, Protocol};

use crate::capture::{Captured, Drained, Full, LINGER, LiveDecoder, Now, Output, Sink, Turned};

const ITEMS_MAX: usize = 1024;
/// A batch is full at this many bytes for each item that it could hold.
const BYTES_PER_ITEM: usize = 1536;
const SEND_AFTER: Duration = Duration::from_millis(20);
const QUIET_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(super) enum Item {
    /// With where its payload lies in the batch.
    Datagram(Datagram<'static>, usize, usize),
    Note(Note),
    /// All that was received before this time has been handed on.
    Quiet(u64),
}

#[derive(Default)]
pub(crate) struct Batch {
    pub(super) items: Vec<Item>,
    pub(super) bytes: Vec<u8>,
}

impl Observer for Batch {
    #[inline]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(datagram.payload);
        self.items.push(Item::Datagram(
            Datagram { payload: &[], ..*datagram },
            start,
            self.bytes.len(),
        ));
    }

    fn note(&mut self, note: &Note) {
        self.items.push(Item::Note(*note));
    }
}

/// The deriver's end.
pub(crate) struct Batches {
    pub(super) full: Inbox<Batch>,
    pub(super) spent: Mailbox<Batch>,
}

/// Capture's end.
pub(crate) struct BatchWriter {
    full: Mailbox<Batch>,
    spent: Inbox<Batch>,
    batch: Batch,
    items_max: usize,
    decoder: LiveDecoder,
    now: Now,
    sent_at: Instant,
}

/// With room for about `datagrams` in between.
pub(crate) fn batches(datagrams: usize, protocol: Protocol) -> (BatchWriter, Batches) {
    let items_max = (datagrams / 8).clamp(1, ITEMS_MAX);
    let count = datagrams.div_ceil(items_max);
    let ((full, to_derive), (to_reuse, spent)) = (mailbox(count), mailbox(count + 2));
    let (batch, decoder, now) = (Batch::default(), LiveDecoder::new(protocol), Now::read());
    (
        BatchWriter { full, spent, batch, items_max, decoder, now, sent_at: now.instant },
        Batches { full: to_derive, spent: to_reuse },
    )
}

impl BatchWriter {
    /// False if the deriver is behind, and the batch stays here.
    fn send(&mut self) -> bool {
        if self.batch.items.is_empty() {
            return true;
        }
        let outcome = self.full.offer(std::mem::take(&mut self.batch));
        let sent = outcome.is_ok();
        self.batch = outcome.err().or_else(|| self.spent.try_next()).unwrap_or_default();
        self.sent_at = self.now.instant;
        sent
    }

    #[inline]
    fn make_room(&mut self) -> Result<(), Full> {
        let has_room = self.batch.items.len() < self.items_max
            && self.batch.bytes.len() < self.items_max * BYTES_PER_ITEM;
        (has_room || self.send()).then_some(()).ok_or(Full)
    }
}

impl Sink for BatchWriter {
    #[inline]
    fn packet(&mut self, packet: &Captured<'_>) -> Result<(), Full> {
        self.make_room()?;
        self.decoder.feeding(&mut self.batch).packet(packet)
    }

    fn note(&mut self, note: &Note) -> Result<(), Full> {
        self.make_room()?;
        self.decoder.feeding(&mut self.batch).note(note)
    }
}

impl Output for BatchWriter {
    fn restart(&mut self, _: Now) -> Option<u64> {
        None
    }

    fn begin_turn(&mut self, now: Now) {
        self.now = now;
    }

    fn end_turn(&mut self, Turned { drained, .. }: Turned) -> Option<u64> {
        let waited = self.now.instant - self.sent_at;
        if self.batch.items.is_empty() && drained == Drained::Empty && waited >= QUIET_EVERY {
            self.batch.items.push(Item::Quiet(self.now.wall_ns - LINGER.as_nanos() as u64));
        }
        if waited >= SEND_AFTER {
            self.send();
        }
        None
    }

    fn deadline(&self) -> Option<Instant> {
        (!self.batch.items.is_empty()).then(|| self.sent_at + SEND_AFTER)
    }

    fn finish(&mut self) -> bool {
        self.send()
    }
}

#[cfg(test)]
mod tests {
    use dz_wire::Source;
    use dz_wire::synth::{Plan, Publisher};

    use super::*;

    #[test]
    fn a_full_mailbox_keeps_the_batch_and_spent_ones_are_used_again() {
        let (mut writer, batches) = batches(16, Protocol::DOUBLEZERO);
        let (mut publisher, mut buffers) =
            (Publisher::new(Plan::new(1000)), std::collections::HashSet::new());
        let mut fill = |writer: &mut BatchWriter| {
            (0..)
                .take_while(|_| {
                    writer.make_room().is_ok() && publisher.poll(&mut writer.batch).is_ok()
                })
                .count()
        };
        assert_eq!(fill(&mut writer), 18);
        for _ in 0..100 {
            let mut batch = batches.full.try_next().unwrap();
            buffers.insert(batch.bytes.as_ptr());
            batch.items.clear();
            batch.bytes.clear();
            batches.spent.hint(batch);
            assert_eq!(fill(&mut writer), 2);
        }
        assert_eq!(buffers.len(), 9);
    }
}
