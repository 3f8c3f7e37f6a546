//! Losses that are known but not yet written down. Nothing leaves here until a sink takes it.

use dz_wire::{Cause, Loss, Note, PortRole, SpanKey};

use super::sink::{Full, LINGER, Now, Sink};

struct Undeclared {
    key: SpanKey,
    from_ns: u64,
    /// The sink has the note that opens it.
    announced: bool,
    /// `None` while it may still grow.
    settled: Option<Settled>,
}

struct Settled {
    count: Option<u64>,
    /// It cannot end before this time. `None` if it has opened again.
    not_before_ns: Option<u64>,
    at: Now,
}

/// What is about to follow the losses.
#[derive(Clone, Copy)]
pub(super) enum Next {
    Packet {
        role: PortRole,
        recv_ns: u64,
    },
    /// Nothing is queued. A loss that no packet follows is written after a while.
    Quiet(Now),
    /// Nothing more will come.
    End(Now),
    Unknown,
}

/// At most one for each cause and role, so a stuck sink costs precision but no memory.
pub(super) struct UndeclaredLosses {
    ring: u16,
    open: Vec<Undeclared>,
    doubt_ns: Option<u64>,
    /// A packet must not be written before [`Self::declare`] has run.
    pub pending: bool,
}

impl UndeclaredLosses {
    pub fn new(ring: u16) -> Self {
        Self { ring, open: Vec::with_capacity(8), doubt_ns: None, pending: false }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.doubt_ns.is_none()
    }

    fn entry(&mut self, cause: Cause, role: Option<PortRole>, from_ns: u64) -> &mut Undeclared {
        self.pending = true;
        let key = SpanKey { ring: self.ring, cause, role };
        let index = self.open.iter().position(|entry| entry.key == key).unwrap_or_else(|| {
            self.open.push(Undeclared { key, from_ns, announced: false, settled: None });
            self.open.len() - 1
        });
        let entry = &mut self.open[index];
        entry.from_ns = entry.from_ns.min(from_ns);
        entry
    }

    /// From here on packets may be lost, until [`Self::settle`].
    pub fn open(&mut self, cause: Cause, from_ns: u64) {
        if let Some(settled) = &mut self.entry(cause, None, from_ns).settled {
            settled.not_before_ns = None;
        }
    }

    /// `count` packets were lost, here or since [`Self::open`].
    pub fn settle(
        &mut self,
        cause: Cause,
        role: Option<PortRole>,
        from_ns: u64,
        count: u64,
        at: Now,
    ) {
        let entry = self.entry(cause, role, from_ns);
        let earlier = entry.settled.as_ref().and_then(|settled| settled.count).unwrap_or(0);
        entry.settled = Some(Settled { count: Some(earlier + count), not_before_ns: Some(0), at });
    }

    /// Sight returned at `to_ns`, which may be after packets that are still queued.
    pub fn end_blindness(&mut self, to_ns: u64, at: Now) {
        let blind = self.open.iter_mut().find(|entry| entry.key.cause == Cause::Blind);
        if let Some(entry) = blind {
            entry.settled = Some(Settled { count: None, not_before_ns: Some(to_ns), at });
        }
    }

    pub fn doubt(&mut self, at_ns: u64) {
        self.doubt_ns.get_or_insert(at_ns);
        self.pending = true;
    }

    /// Gives `sink` the notes that belong before `next`.
    pub fn declare(&mut self, next: Next, sink: &mut impl Sink) -> Result<(), Full> {
        let ring = self.ring;
        // A run's first object must hold the end of its first blindness, which takes in the downtime.
        let worth_a_file = sink.is_open() || matches!(next, Next::Packet { .. } | Next::End(_));
        if let Some(at_ns) = self.doubt_ns {
            sink.note(&Note::Doubt { at_ns })?;
            self.doubt_ns = None;
        }
        let mut index = 0;
        while let Some(entry) = self.open.get_mut(index) {
            let loss = entry.ending(next);
            if !entry.announced && (worth_a_file || loss.is_some()) {
                sink.note(&Note::Opens { key: entry.key, at_ns: entry.from_ns })?;
                entry.announced = true;
            }
            let Some(loss) = loss else {
                index += 1;
                continue;
            };
            sink.note(&Note::Loss { ring, loss })?;
            self.open.remove(index);
        }
        self.pending = !self.is_empty();
        Ok(())
    }
}

impl Undeclared {
    /// The loss, if it ends before `next`.
    fn ending(&self, next: Next) -> Option<Loss> {
        let SpanKey { cause, role, .. } = self.key;
        let count = self.settled.as_ref().and_then(|settled| settled.count);
        let ends_ns = self.settled.as_ref().and_then(|settled| settled.not_before_ns);
        let to_ns = match (next, self.settled.as_ref().zip(ends_ns)) {
            (Next::End(now), _) => now.wall_ns,
            (_, None) | (Next::Unknown, _) => return None,
            (Next::Packet { role: lost_on, recv_ns }, Some((_, ends_ns))) => (recv_ns >= ends_ns
                && role.is_none_or(|role| role == lost_on))
            .then_some(recv_ns)?,
            (Next::Quiet(now), Some((settled, _))) => {
                (now.instant >= settled.at.instant + LINGER).then_some(now.wall_ns)?
            }
        };
        let to_ns = ends_ns.filter(|_| cause == Cause::Blind).unwrap_or(to_ns);
        let count = (cause != Cause::Blind).then_some(count.unwrap_or(0));
        Some(Loss { cause, role, count, ..Loss::blind(self.from_ns, to_ns) })
    }
}
