//! Pure folds from recorded datagrams to rows. Nothing here does I/O or reads a clock.
//!
//! ```
//! use dz_analysis::loss::{LossFold, Opening};
//! use dz_schemas::Verdict;
//! use dz_wire::synth::{Fault, Plan, Publisher};
//! use dz_wire::Source;
//!
//! let mut fold = LossFold::default();
//! fold.open(&Opening::default());
//! let plan = Plan { faults: vec![Fault::SequenceGap], ..Plan::new(100) };
//! let Ok(()) = Publisher::new(plan).drain(&mut fold);
//! fold.finish();
//! let gap = &fold.findings.gaps[0];
//! assert_eq!((gap.missing_from, gap.missing_to, gap.verdict), (50, 56, Verdict::Unverifiable));
//! ```
#![forbid(unsafe_code)]

pub mod conformance;
pub mod cross_site;
mod deriver;
pub mod edges;
pub mod incident;
pub mod lines;
pub mod loss;
pub mod market;
pub mod overruns;
pub mod venue;

pub use deriver::{Deriver, Deriving, MarketData, Refusals};
