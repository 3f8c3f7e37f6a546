//! From one feed's datagrams to batches of rows, for any sink.

use dz_schemas::{DatagramRow, Origin, Row, Rows, Time};
use dz_sequence::Placements;
use dz_wire::{ChannelInstance, Datagram, Ending, Envelope, Identity, Note, Observer};
use serde::{Deserialize, Serialize};

use crate::loss::{Findings, LossFold, Opening};
use crate::market::{Listener, MarketFold, MarketRows, Refusal};

/// Small enough to stay in cache until it is encoded.
pub(crate) const BATCH_ROWS: usize = 8192;
/// Gaps wait for the object's end, which may show that it was filtered. So many cannot.
const GAPS_HELD: usize = 65_536;
/// Arrivals with one stamp that are compared with each other.
const SAME_STAMP_MAX: usize = 64;

/// How to derive a feed's market data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarketData {
    /// Unset takes every feed that a magic names.
    pub magic: Option<u16>,
    /// Each level or order of a snapshot gets an `event` too.
    pub snapshot_levels: bool,
}

/// How many there were of each [`Refusal`].
pub type Refusals = [u64; <Refusal as strum::EnumCount>::COUNT];

/// All that carries from one object to the next. Serialise it in between to carry on later.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Deriver {
    loss: LossFold,
    #[serde(default)]
    market: Option<(MarketData, MarketFold)>,
    copies: Copies,
    /// Of the latest object.
    origin: Origin,
}

/// Numbers the copies of a datagram that arrive with the same stamp, so that none shares a key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Copies {
    recv_ns: u64,
    seen: Vec<(ChannelInstance, u64, u16)>,
}

impl Copies {
    #[inline(always)]
    fn index(&mut self, recv_ns: u64, instance: ChannelInstance, seq: u64) -> u16 {
        if std::mem::replace(&mut self.recv_ns, recv_ns) != recv_ns {
            self.seen.clear();
        } else if let Some((.., index)) =
            self.seen.iter_mut().find(|it| (it.0, it.1) == (instance, seq))
        {
            *index = index.wrapping_add(1);
            return *index;
        } else if self.seen.len() == SAME_STAMP_MAX {
            self.seen.drain(..SAME_STAMP_MAX / 2);
        }
        self.seen.push((instance, seq, 0));
        0
    }
}

/// One object being derived. Each full batch is passed to `emit`.
pub struct Deriving<'a, F> {
    deriver: &'a mut Deriver,
    datagrams: Rows,
    rows: MarketRows<F>,
}

impl Deriver {
    /// From the next object on, also derives market data, or no longer does.
    pub fn set_market_data(&mut self, wanted: Option<MarketData>) {
        let fold =
            self.market.take().filter(|(had, _)| wanted.is_some_and(|it| it.magic == had.magic));
        self.market = wanted.map(|it| (it, fold.map(|(_, fold)| fold).unwrap_or_default()));
    }

    /// Lets the books have the datagrams that the engine has placed.
    #[inline(always)]
    fn place(&mut self, listener: &mut impl Listener) {
        let LossFold { placements, engine, .. } = &mut self.loss;
        if let Some(((_, market), placements)) = self.market.as_mut().zip(placements.as_mut()) {
            market.place(placements, engine.now_ns(), listener);
        }
    }

    /// Call before the engine is given anything.
    fn rows<F: FnMut(&Rows)>(&mut self, emit: F) -> MarketRows<F> {
        self.loss.placements = self.market.as_ref().map(|_| Placements::default());
        let snapshot_levels = self.market.as_ref().is_some_and(|(how, _)| how.snapshot_levels);
        MarketRows::new(self.origin.clone(), snapshot_levels, emit)
    }

    pub fn open<F: FnMut(&Rows)>(
        &mut self,
        opening: &Opening,
        origin: Origin,
        emit: F,
    ) -> Deriving<'_, F> {
        self.origin = origin;
        let (breaks, mut rows) = (self.loss.open(opening), self.rows(emit));
        if let Some((_, market)) = self.market.as_mut().filter(|_| breaks) {
            market.blind(self.loss.engine.slot(), 0, &mut rows);
        }
        Deriving { deriver: self, datagrams: Rows::new::<DatagramRow<'_>>(), rows }
    }

    /// Between objects. Its count goes to the next.
    pub fn note(&mut self, note: &Note) {
        self.loss.note(note);
    }

    /// Between objects: nothing has arrived up to `now_ns`, so gaps may fall due.
    pub fn pass_time(&mut self, now_ns: u64, emit: impl FnMut(&Rows)) {
        let mut rows = self.rows(emit);
        self.loss.pass_time(now_ns);
        self.place(&mut rows);
        rows.flush();
        emit_findings(&mut self.loss.findings, &self.origin, &mut rows.emit);
    }

    /// Between objects: the input has ended, so every gap closes.
    pub fn finish(&mut self, emit: impl FnMut(&Rows)) -> Refusals {
        let mut rows = self.rows(emit);
        self.loss.finish();
        self.place(&mut rows);
        self.market.iter_mut().for_each(|(_, market)| market.finish(&mut rows));
        rows.flush();
        emit_findings(&mut self.loss.findings, &self.origin, &mut rows.emit);
        rows.refusals
    }

    /// Who recorded the latest object, if there has been one.
    pub fn identity(&self) -> Option<Identity> {
        let Origin { site, recorder, env, object_key, .. } = &self.origin;
        let [site, recorder, env] = [site, recorder, env].map(|it| it.to_string());
        (!object_key.is_empty()).then(|| Identity { site, recorder, env, ..Default::default() })
    }

    pub fn last_segment(&self) -> Option<&dz_wire::SegmentId> {
        self.loss.last_segment()
    }
}

fn emit_findings(findings: &mut Findings, origin: &Origin, emit: &mut impl FnMut(&Rows)) {
    fn drain<R: Row>(rows: &mut Vec<R>, origin: &Origin, emit: &mut impl FnMut(&Rows)) {
        std::mem::take(rows).chunks(BATCH_ROWS).for_each(|chunk| emit(&Rows::of(chunk, origin)));
    }
    drain(&mut findings.eras, origin, emit);
    drain(&mut findings.runs, origin, emit);
    drain(&mut findings.gaps, origin, emit);
    drain(&mut findings.coverage, origin, emit);
    drain(&mut findings.listening, origin, emit);
}

impl<F: FnMut(&Rows)> Deriving<'_, F> {
    #[inline(always)]
    fn take(&mut self, datagram: &Datagram<'_>, envelope: Option<&Envelope>) {
        let Some(envelope) = envelope else { return };
        let instance @ ChannelInstance { source_addr, channel_id, dst_port } = envelope.instance();
        let taken = self.deriver.loss.take(envelope);
        let magic = datagram.header().map(|it| it.magic());
        match &mut self.deriver.market {
            Some(_) if !datagram.protocol.is_doublezero() => {}
            Some((how, _)) if how.magic.zip(magic).is_some_and(|(wanted, own)| wanted != own) => {
                self.rows.refuse(Refusal::ForeignMagic)
            }
            Some((_, market)) => {
                market.take(datagram, envelope, taken, &self.deriver.loss.engine, &mut self.rows)
            }
            None => {}
        }
        self.deriver.place(&mut self.rows);
        self.datagrams.push(&DatagramRow {
            recv_ts: Time(datagram.recv_ns),
            send_ts: Time(envelope.send_ns.unwrap_or(0)),
            recv_ts_kind: datagram.stamp_kind,
            source_addr,
            channel_id,
            dst_port,
            feed: self.deriver.loss.engine.feed_of(envelope),
            port_role: datagram.role,
            group_addr: *datagram.dst.ip(),
            sequence_number: envelope.seq,
            reset_count: envelope.session as u8,
            payload_len: datagram.payload.len() as u16,
            wire_payload_len: datagram.wire_len,
            drop_delta: datagram.drops_before.try_into().unwrap_or(u32::MAX),
            copy_index: self.deriver.copies.index(datagram.recv_ns, instance, envelope.seq),
        });
        if self.datagrams.len == BATCH_ROWS {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Deriver { loss, origin, .. } = &mut *self.deriver;
        if self.datagrams.len > 0 {
            self.datagrams.seal::<DatagramRow<'_>>(origin);
            (self.rows.emit)(&self.datagrams);
            self.datagrams.clear();
        }
        let findings = &mut loss.findings;
        if findings.gaps.len() + findings.runs.len() + findings.eras.len() > GAPS_HELD {
            emit_findings(findings, origin, &mut self.rows.emit);
        }
    }

    /// Emits the rest of the object's rows.
    pub fn close(mut self) -> Refusals {
        self.flush();
        self.deriver.loss.close();
        self.deriver.place(&mut self.rows);
        let Deriver { loss, market, origin, .. } = self.deriver;
        market.iter_mut().for_each(|(_, market)| market.close(&mut self.rows));
        self.rows.flush();
        emit_findings(&mut loss.findings, origin, &mut self.rows.emit);
        self.rows.refusals
    }
}

impl<F: FnMut(&Rows)> Observer for Deriving<'_, F> {
    #[inline(always)]
    fn datagram(&mut self, datagram: &Datagram<'_>) {
        datagram.with_envelope(
            #[inline(always)]
            |envelope| self.take(datagram, envelope),
        );
    }

    fn note(&mut self, note: &Note) {
        self.deriver.loss.note(note);
        if let Some(((_, market), from_ns)) = self.deriver.market.as_mut().zip(note.blind_from_ns())
        {
            market.blind(self.deriver.loss.engine.slot(), from_ns, &mut self.rows);
        }
    }

    fn end(&mut self, ending: Ending) {
        self.deriver.loss.end(ending);
    }
}
