//! Row types, and the SQL for their tables and views.
//!
//! A row type is declared once, with `table!`. Its struct, its columnar form ([`Rows`]) and its
//! DDL all come from that declaration.
#![forbid(unsafe_code)]

mod column;
mod conformance;
pub mod ddl;
mod market;
pub mod plan;
mod table;
mod transport;
mod venue;

pub use column::{Addr, Column, Field, Time, Type};
pub use conformance::{FindingRow, JudgedRow};
pub use market::{BookTopRow, EventRow, InstrumentRow, Uncertainty};
pub use table::{ColumnSpec, Derivation, Origin, Row, Rows, Table, Version};
pub use transport::{
    CoverageRow, DatagramRow, EraRow, GapRow, Listened, ListeningRow, Reason, RunRow, Verdict,
    Waypoint,
};
pub use venue::{VenueBookTopRow, VenueObjectRow};

/// Every table that rows are written to, in the order that they are posted. Coverage, listening,
/// `conformance_judged` and `venue_object` each say that the object's rows before them are there.
pub const TABLES: &[&Table] = &[
    InstrumentRow::TABLE,
    EventRow::TABLE,
    BookTopRow::TABLE,
    DatagramRow::TABLE,
    EraRow::TABLE,
    RunRow::TABLE,
    GapRow::TABLE,
    CoverageRow::TABLE,
    ListeningRow::TABLE,
    FindingRow::TABLE,
    JudgedRow::TABLE,
    VenueBookTopRow::TABLE,
    VenueObjectRow::TABLE,
];

/// Those that loading needs. A database that lacks only the others can still be loaded.
pub const LOADED_TABLES: &[&Table] = TABLES.split_at(9).0;

/// Those that every derivation writes.
pub const TRANSPORT_TABLES: &[&Table] = LOADED_TABLES.split_at(3).1;

pub const CONFORMANCE_TABLES: &[&Table] = &[FindingRow::TABLE, JudgedRow::TABLE];

pub const VENUE_TABLES: &[&Table] = &[VenueBookTopRow::TABLE, VenueObjectRow::TABLE];
