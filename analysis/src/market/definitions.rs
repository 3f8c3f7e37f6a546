//! One channel's reference data: which definition is in force, and which instruments may have been
//! listed afresh.
//!
//! A definition counts whatever the summaries say, since real publishers send `Valid = 0` for ever.

use dz_wire::message::{Definition, ManifestSummary, is_later_manifest};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::arrival::Arrival;

const RECOMMENDED_CADENCE_NS: u64 = dz_wire::SECOND;

/// What a definition says that prices depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    pub source_id: u16,
    pub symbol: String,
    pub price_exp: i8,
    pub qty_exp: i8,
    pub contract_value: u64,
    /// The one that it was first made under.
    pub manifest_seq: u16,
    pub first: Arrival,
    pub last_seen_ns: u64,
    /// It has been repeated since its latest row.
    pub(super) unlisted: bool,
    #[serde(default)]
    standing: Standing,
}

/// A statement's place among the channel's manifests.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Standing {
    /// The Manifest Seq, and the channel's count of refdata gaps, when it was last made.
    manifest_seq: u16,
    gaps: u64,
    /// The send time of the manifest that left it out.
    delisted_ns: Option<u64>,
    /// The latest send time at which it may have been left out.
    omitted_ns: u64,
    /// What was sent before this time is under `replaced`, if that is known.
    from_ns: u64,
    replaced: Option<Box<Statement>>,
}

impl Statement {
    fn terms(&self) -> (u16, &str, i8, i8, u64) {
        (self.source_id, &self.symbol, self.price_exp, self.qty_exp, self.contract_value)
    }

    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.terms() == other.terms()
    }

    /// Whether a book that was kept under one means the same under the other.
    fn has_same_book(&self, other: &Self) -> bool {
        (&self.symbol, self.price_exp, self.qty_exp)
            == (&other.symbol, other.price_exp, other.qty_exp)
    }
}

/// What is known of a message's definition.
#[derive(Clone, Copy, Default)]
pub(super) struct Lookup<'a> {
    /// The one to believe, unless a better one comes.
    pub statement: Option<&'a Statement>,
    /// No better one can come.
    pub is_final: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Manifest {
    seq: u16,
    /// The send time of the first message that had this number.
    first_ns: u64,
    count: Option<u32>,
    /// That of the manifest just before.
    previous_count: Option<u32>,
    previous_was_complete: bool,
    /// Instruments that have been defined under it.
    defined: u32,
    is_complete: bool,
}

impl Manifest {
    fn omitted(&self) -> Omitted {
        Omitted { manifest_seq: self.seq, sent_ns: self.first_ns, relisted_ns: self.first_ns }
    }
}

/// The books that were built by `sent_ns` and are not of the instruments that the manifest
/// `manifest_seq` or a later one is known to list.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Omitted {
    pub manifest_seq: u16,
    pub sent_ns: u64,
    /// From this send time, one may have been listed again.
    pub relisted_ns: u64,
}

/// What a definition means for its instrument.
pub(super) struct Defined {
    /// The statement that it replaces, if that has no row for its latest repeat.
    pub unlisted: Option<Statement>,
    /// A book that was built by this send time is another listing's.
    pub book_ends_ns: Option<u64>,
    /// It holds for what came under the manifest before its own, which did not list it.
    is_new_listing: bool,
    /// It holds for all that came since the last, since it repeats that and nothing was missed.
    is_unbroken: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Definitions {
    #[serde(serialize_with = "super::sorted")]
    pub by_id: HashMap<u32, Statement>,
    pub declared_count: Option<u32>,
    /// The channel has reference data of its own, so another's never stands in for it.
    pub is_own: bool,
    #[serde(default)]
    manifest: Option<Manifest>,
    /// The first Manifest Seq that was seen in this era.
    #[serde(default)]
    first_seq: Option<u16>,
    /// In the refdata port's numbers.
    #[serde(default)]
    gaps: u64,
    /// An earlier manifest may have delisted these, and they could be listed again unnoticed.
    #[serde(default)]
    unaccounted: Option<Omitted>,
    #[serde(default)]
    summaries: Option<Summaries>,
    #[serde(default)]
    overdue_ns: Option<u64>,
    /// As a statement's, for the instruments that have none.
    #[serde(default)]
    omitted_ns: u64,
}

/// When the publisher sends its summaries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Summaries {
    latest_ns: u64,
    /// The channel's count of refdata gaps then.
    gaps: u64,
    /// The longest time between two with none missed, or 0.
    cadence_ns: u64,
}

impl Definitions {
    pub fn next_era(&self) -> Self {
        // The cadence carries on, but no interval is measured across the change.
        let summaries = self.summaries.map(|it| Summaries { gaps: u64::MAX, ..it });
        Self { is_own: self.is_own, summaries, overdue_ns: self.overdue_ns, ..Default::default() }
    }

    pub fn lose(&mut self) {
        self.gaps += 1;
    }

    /// What is sent after this time has overtaken a summary that is lost or late, and that may have
    /// changed the manifest.
    #[inline]
    pub fn overdue_ns(&self) -> u64 {
        self.overdue_ns.unwrap_or(u64::MAX)
    }

    fn hear(&mut self, sent_ns: u64) {
        let known_ns = self.summaries.map(|it| it.cadence_ns).filter(|ns| *ns > 0);
        let patience_ns = known_ns.unwrap_or(RECOMMENDED_CADENCE_NS).saturating_mul(2);
        self.overdue_ns = Some(sent_ns.saturating_add(patience_ns));
    }

    pub fn manifest_seq(&self) -> Option<u16> {
        self.manifest.map(|it| it.seq)
    }

    /// For a message that was sent at `send_ns`. Ports overtake each other, so that may be before
    /// the latest change.
    #[inline]
    pub fn look_up(&self, id: u32, send_ns: u64) -> Lookup<'_> {
        let Some(it) = self.by_id.get(&id) else { return Lookup::default() };
        let Standing { manifest_seq, gaps, delisted_ns, from_ns, ref replaced, .. } = it.standing;
        if send_ns < from_ns {
            let statement = replaced.as_deref().filter(|it| it.standing.from_ns <= send_ns);
            return Lookup { statement, is_final: true };
        }
        let is_final = self.manifest.as_ref().is_none_or(|now| {
            now.seq == manifest_seq
                || (send_ns < now.first_ns
                    && gaps == self.gaps
                    && now.seq == manifest_seq.wrapping_add(1))
        });
        let is_believed = is_final || (gaps == self.gaps && delisted_ns.is_none());
        Lookup { statement: is_believed.then_some(it), is_final }
    }

    /// The Manifest Seq that what was sent at `send_ns` is under, or one after it.
    pub fn manifest_seq_at(&self, send_ns: u64) -> Option<u16> {
        let is_earlier = |it: &Manifest| send_ns < it.first_ns && self.first_seq != Some(it.seq);
        self.manifest.map(|it| it.seq.wrapping_sub(is_earlier(&it).into()))
    }

    /// Keeps `omitted` for the instruments whose first messages are yet to come.
    pub fn remember(&mut self, omitted: Omitted) {
        self.omitted_ns = self.omitted_ns.max(omitted.sent_ns);
        for Statement { standing, .. } in self.by_id.values_mut() {
            if is_later_manifest(omitted.manifest_seq, standing.manifest_seq) {
                standing.omitted_ns = standing.omitted_ns.max(omitted.sent_ns);
            }
        }
    }

    /// What was sent of this instrument before this time may be another listing's.
    pub fn listed_ns(&self, id: u32) -> u64 {
        let own = self.by_id.get(&id).map(|it| &it.standing);
        own.map_or(self.omitted_ns, |it| {
            it.omitted_ns.max(it.replaced.as_ref().map_or(0, |_| it.from_ns))
        })
    }

    /// Whether `omitted` may be true of this instrument.
    pub fn omits(&self, omitted: Omitted, id: u32) -> bool {
        let stated = self.by_id.get(&id).map(|it| it.standing.manifest_seq);
        stated.is_none_or(|seq| is_later_manifest(omitted.manifest_seq, seq))
    }

    /// Takes the Manifest Seq of a definition or a valid summary. Returns the instruments that may
    /// have been delisted, and may now be listed again.
    pub fn advance(&mut self, seq: u16, count: Option<u32>, sent_ns: u64) -> Option<Omitted> {
        let new = Manifest {
            seq,
            first_ns: sent_ns,
            count,
            previous_count: None,
            previous_was_complete: false,
            defined: 0,
            is_complete: false,
        };
        let Some(old) = self.manifest else {
            // Version 1 of the saved state has statements, and no manifest.
            self.by_id.values_mut().for_each(|it| it.standing.manifest_seq = seq);
            let defined = self.by_id.len() as u32;
            (self.manifest, self.first_seq) = (Some(Manifest { defined, ..new }), Some(seq));
            return None;
        };
        if !is_later_manifest(seq, old.seq) {
            let count = count.filter(|_| seq == old.seq).or(old.count);
            self.manifest = Some(Manifest { count, ..old });
            return None;
        }
        if seq != old.seq.wrapping_add(1) {
            (self.manifest, self.unaccounted) = (Some(new), None);
            return Some(Omitted { manifest_seq: seq, sent_ns, relisted_ns: 0 });
        }
        let (previous_count, previous_was_complete) = (old.count, old.is_complete);
        self.manifest = Some(Manifest { previous_count, previous_was_complete, ..new });
        let only_added = old.previous_count.is_some() && old.count > old.previous_count;
        if !old.is_complete && !only_added {
            self.unaccounted = Some(old.omitted());
        }
        let only_removes = count.is_some() && count < old.count;
        self.unaccounted.take_if(|_| !only_removes)
    }

    pub fn summary(&mut self, it: ManifestSummary<'_>, sent_ns: u64) -> Option<Omitted> {
        self.is_own |= it.instrument_count() > 0;
        let cadence_ns = self.summaries.map_or(0, |it| {
            let apart_ns =
                if it.gaps == self.gaps { sent_ns.saturating_sub(it.latest_ns) } else { 0 };
            it.cadence_ns.max(apart_ns)
        });
        self.summaries = Some(Summaries { latest_ns: sent_ns, gaps: self.gaps, cadence_ns });
        self.hear(sent_ns);
        let count = (it.valid() != 0).then(|| it.instrument_count())?;
        self.declared_count = Some(count);
        self.advance(it.manifest_seq(), Some(count), sent_ns)
    }

    /// Once every instrument of the manifest has been defined: the others, which it delisted.
    pub fn take_delisted(&mut self) -> Option<Omitted> {
        let is_own = self.is_own;
        let is_due = |it: &&mut Manifest| is_own && !it.is_complete && it.count == Some(it.defined);
        let manifest = self.manifest.as_mut().filter(is_due)?;
        manifest.is_complete = true;
        let others = self.by_id.values_mut().filter(|it| it.standing.manifest_seq != manifest.seq);
        others.for_each(|it| _ = it.standing.delisted_ns.get_or_insert(manifest.first_ns));
        Some(manifest.omitted())
    }

    /// Call [`Self::advance`] first.
    pub fn take(&mut self, it: Definition<'_>, arrival: &Arrival) -> Defined {
        self.is_own = true;
        self.hear(arrival.send_ns);
        let (id, gaps) = (it.instrument_id(), self.gaps);
        let manifest = self.manifest.as_mut().expect("it has advanced");
        let known = self.by_id.get_mut(&id);
        let stood = known.as_ref().map(|it| (it.standing.manifest_seq, it.standing.delisted_ns));
        let is_repeat = stood.is_some_and(|it| it.0 == manifest.seq);
        let delisted_ns = stood.and_then(|it| it.1);
        manifest.defined += u32::from(!is_repeat);
        let mut defined = Defined {
            unlisted: None,
            book_ends_ns: None,
            is_new_listing: manifest.previous_was_complete
                && (stood.is_none() || delisted_ns.is_some()),
            is_unbroken: false,
        };

        let symbol = String::from_utf8_lossy(it.symbol());
        let terms =
            (it.source_id(), &*symbol, it.price_exponent(), it.qty_exponent(), it.contract_value());
        if let Some(known) = known.filter(|known| known.terms() == terms) {
            (known.last_seen_ns, known.unlisted) = (known.last_seen_ns.max(arrival.recv_ns), true);
            let standing = &mut known.standing;
            defined.is_unbroken = standing.gaps == gaps && delisted_ns.is_none();
            if standing.gaps != gaps && manifest.seq.wrapping_sub(standing.manifest_seq) > 1 {
                (standing.from_ns, standing.replaced) =
                    (delisted_ns.unwrap_or(manifest.first_ns), None);
            }
            (standing.manifest_seq, standing.gaps, standing.delisted_ns) =
                (manifest.seq, gaps, None);
            return defined;
        }
        let (source_id, _, price_exp, qty_exp, contract_value) = terms;
        let mut new = Statement {
            source_id,
            symbol: symbol.into(),
            price_exp,
            qty_exp,
            contract_value,
            manifest_seq: it.manifest_seq(),
            first: *arrival,
            last_seen_ns: arrival.recv_ns,
            unlisted: true,
            standing: Standing {
                manifest_seq: manifest.seq,
                gaps,
                omitted_ns: self.omitted_ns,
                ..Default::default()
            },
        };
        if self.first_seq != Some(manifest.seq) && !manifest.previous_was_complete {
            new.standing.from_ns = manifest.first_ns;
        }
        if let Some(mut old) = self.by_id.remove(&id) {
            let changed_ns = if is_repeat { arrival.send_ns } else { manifest.first_ns };
            let is_next = manifest.seq.wrapping_sub(old.standing.manifest_seq) <= 1;
            let from_ns = delisted_ns.unwrap_or(changed_ns);
            defined.book_ends_ns = (!new.has_same_book(&old)).then_some(from_ns);
            (old.standing.replaced, new.standing.omitted_ns) = (None, old.standing.omitted_ns);
            defined.unlisted = old.unlisted.then(|| old.clone());
            new.standing.from_ns = from_ns;
            new.standing.replaced = (is_next || delisted_ns.is_some()).then(|| old.into());
        }
        self.by_id.insert(id, new);
        defined
    }

    /// Whether the definition just taken is that of a message which came under `manifest_seq`, or
    /// before any.
    pub fn covers(&self, defined: &Defined, manifest_seq: Option<u16>) -> bool {
        let seqs = self.manifest_seq().zip(manifest_seq.or(self.first_seq));
        let since = seqs.map(|(now, then)| now.wrapping_sub(then));
        defined.is_unbroken || since == Some(0) || (since == Some(1) && defined.is_new_listing)
    }
}
