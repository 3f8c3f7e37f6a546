//! Renumbers a capture that is sent again and again, so that it reads as one unbroken feed.

use std::net::Ipv4Addr;
use std::ops::Range;

use dz_sequence::Engine;
use dz_wire::sequence::unwrapped;
use dz_wire::{Datagram, Envelope, HEADER_LEN, HeaderFields};
use foldhash::{HashMap, HashSet};

use super::Stream;

/// A source, a group and a channel id.
type Channel = (Ipv4Addr, Ipv4Addr, u8);

/// Where a counter stands at each end of the capture, as a Reset Count and a number.
#[derive(Clone, Copy, Debug)]
struct Ends {
    first: (u8, u64),
    last: (u8, u64),
    last_send_ns: u64,
}

impl Ends {
    fn take(&mut self, (reset_count, seq): (u8, u64), send_ns: u64) {
        if reset_count == self.first.0 {
            self.first.1 = self.first.1.min(seq);
        }
        if reset_count == self.last.0 {
            self.last.1 = self.last.1.max(seq);
        } else if send_ns >= self.last_send_ns {
            self.last = (reset_count, seq);
        }
        self.last_send_ns = self.last_send_ns.max(send_ns);
    }
}

/// Give it the first pass with [`Self::learn`].
#[derive(Debug, Default)]
pub struct Renumbering {
    /// Says which channels number their ports from one counter.
    engine: Engine,
    shared: HashSet<Channel>,
    channels: HashMap<Channel, Ends>,
    ports: HashMap<Stream, Ends>,
    /// The numbers of each stream that is not DoubleZero's.
    spans: HashMap<Stream, Range<u64>>,
}

fn channel((instance, group): Stream) -> Channel {
    (instance.source_addr, group, instance.channel_id)
}

impl Renumbering {
    pub fn learn(&mut self, datagram: &Datagram<'_>) {
        let Some((instance, header)) = datagram.sequenced() else {
            let Some(envelope) = datagram.envelope() else { return };
            let (first, mask) = (envelope.seq, envelope.protocol.number_mask());
            let span =
                self.spans.entry((envelope.instance(), *datagram.dst.ip())).or_insert(first..first);
            let seq = unwrapped(envelope.seq, mask, span.end);
            *span = span.start.min(seq)..span.end.max(seq.saturating_add(envelope.count.into()));
            return;
        };
        let (stream, at) =
            ((instance, *datagram.dst.ip()), (header.reset_count(), header.sequence()));
        let new = Ends { first: at, last: at, last_send_ns: 0 };
        self.ports.entry(stream).or_insert(new).take(at, header.send_ns());
        self.channels.entry(channel(stream)).or_insert(new).take(at, header.send_ns());
        let taken = self.engine.take(&Envelope::of(datagram, header), &mut ());
        if taken.is_some_and(|it| it.shares_counter) {
            self.shared.insert(channel(stream));
        } else {
            self.shared.remove(&channel(stream));
        }
    }

    /// Rewrites `payload`, which is the datagram's, for the `pass`th sending after the first, which is
    /// `later_ns` after it.
    #[inline]
    pub fn apply(&self, datagram: &Datagram<'_>, payload: &mut [u8], (pass, later_ns): (u64, u64)) {
        if let Some(header) = self.header(datagram, pass, later_ns) {
            payload[..HEADER_LEN].copy_from_slice(&header);
        } else if let Some(envelope) = datagram.envelope()
            && let Some(span) = self.spans.get(&(envelope.instance(), *datagram.dst.ip()))
        {
            datagram.protocol.advance(
                payload,
                (span.end - span.start).wrapping_mul(pass),
                later_ns,
            );
        }
    }

    #[inline]
    fn header(
        &self,
        datagram: &Datagram<'_>,
        pass: u64,
        later_ns: u64,
    ) -> Option<[u8; HEADER_LEN]> {
        let (instance, header) = datagram.sequenced()?;
        let stream = (instance, *datagram.dst.ip());
        let whole = self.channels.get(&channel(stream))?;
        let own =
            if self.shared.contains(&channel(stream)) { whole } else { self.ports.get(&stream)? };
        let resets = whole.last.0.wrapping_sub(whole.first.0);
        // A pass's first era carries on from the last of the pass before.
        let step = own.last.1.wrapping_add(1).wrapping_sub(own.first.1);
        let onward = match resets {
            0 => step.wrapping_mul(pass),
            _ if (header.reset_count(), own.last.0) == (whole.first.0, whole.last.0) => step,
            _ => 0,
        };
        let send_ns = header.send_ns();
        let fields = HeaderFields {
            sequence: header.sequence().wrapping_add(onward),
            send_ns: if send_ns == 0 { 0 } else { send_ns.wrapping_add(later_ns) },
            reset_count: header.reset_count().wrapping_add(resets.wrapping_mul(pass as u8)),
            ..HeaderFields::from(header)
        };
        Some(fields.encode())
    }
}
