//! One channel's reference data.
//!
//! Manifests are not obeyed: real publishers send `Valid = 0` for ever, and a strict subscriber
//! would then know no instrument.

use dz_wire::message::Definition;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::arrival::Arrival;

/// What a definition says that prices depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    pub source_id: u16,
    pub symbol: String,
    pub price_exp: i8,
    pub qty_exp: i8,
    pub contract_value: u64,
    pub manifest_seq: u16,
    pub first: Arrival,
    pub last_seen_ns: u64,
    /// It has been repeated since its latest row.
    pub(super) unlisted: bool,
}

impl Statement {
    fn terms(&self) -> (u16, &str, i8, i8, u64) {
        (self.source_id, &self.symbol, self.price_exp, self.qty_exp, self.contract_value)
    }

    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.terms() == other.terms()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Definitions {
    #[serde(serialize_with = "super::sorted")]
    pub by_id: HashMap<u32, Statement>,
    pub declared_count: Option<u32>,
    /// The channel has reference data of its own, so another's never stands in for it.
    pub is_own: bool,
}

impl Definitions {
    /// Returns the statement that this one replaces.
    pub fn take(&mut self, it: Definition<'_>, arrival: &Arrival) -> Option<Statement> {
        self.is_own = true;
        let symbol = String::from_utf8_lossy(it.symbol());
        let terms =
            (it.source_id(), &*symbol, it.price_exponent(), it.qty_exponent(), it.contract_value());
        if let Some(known) =
            self.by_id.get_mut(&it.instrument_id()).filter(|known| known.terms() == terms)
        {
            (known.last_seen_ns, known.unlisted) = (known.last_seen_ns.max(arrival.recv_ns), true);
            return None;
        }
        let ((source_id, _, price_exp, qty_exp, contract_value), manifest_seq) =
            (terms, it.manifest_seq());
        let (symbol, first, last_seen_ns) = (symbol.into(), *arrival, arrival.recv_ns);
        let new = Statement {
            source_id,
            symbol,
            price_exp,
            qty_exp,
            contract_value,
            manifest_seq,
            first,
            last_seen_ns,
            unlisted: true,
        };
        self.by_id.insert(it.instrument_id(), new)
    }
}
