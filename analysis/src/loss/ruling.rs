//! A gap that is put to the evidence, and what comes of it.

use std::fmt::{Display, Write};

use dz_schemas::Reason;

use super::cover::Claim;

/// A gap to be judged.
pub(super) struct Case {
    /// Over slots.
    pub claim: Claim,
    pub times_ns: (u64, u64),
}

#[derive(Clone, Debug)]
pub(super) struct Ruling {
    pub reason: Reason,
    pub admitted: u64,
    pub interface_drops: u64,
    pub spare_overruns: Option<u64>,
    pub host_evidence: String,
}

impl Ruling {
    /// A `count` of 0 is left out.
    pub fn add_evidence(&mut self, what: impl Display, count: u64) {
        let separator = if self.host_evidence.is_empty() { "" } else { "; " };
        let _ = match count {
            0 => write!(self.host_evidence, "{separator}{what}"),
            _ => write!(self.host_evidence, "{separator}{what}: {count}"),
        };
    }
}
