//! Row types, and the SQL for their tables and views.
//!
//! A row type is declared once, with `table!`. Its struct, its columnar form ([`Rows`]) and its
//! DDL all come from that declaration.
#![forbid(unsafe_code)]

mod column;
pub mod ddl;
mod market;
pub mod plan;
mod table;
mod transport;

pub use column::{Addr, Column, Field, Time, Type};
pub use market::{BookTopRow, EventRow, InstrumentRow, Uncertainty};
pub use table::{ColumnSpec, Derivation, Origin, Row, Rows, Table, Version};
pub use transport::{CoverageRow, DatagramRow, EraRow, GapRow, Reason, RunRow, Verdict};

/// Every table that rows are written to, in the order that they are posted. Coverage is last: it
/// says that the object's other rows are there.
pub const TABLES: &[&Table] = &[
    InstrumentRow::TABLE,
    EventRow::TABLE,
    BookTopRow::TABLE,
    DatagramRow::TABLE,
    EraRow::TABLE,
    RunRow::TABLE,
    GapRow::TABLE,
    CoverageRow::TABLE,
];

/// Those that every derivation writes.
pub const TRANSPORT_TABLES: &[&Table] = TABLES.split_at(3).1;
