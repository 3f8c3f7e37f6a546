//! Where rows go: ClickHouse, Parquet and JSON Lines.
//!
//! Rows come in units, such as the rows of one object. Any thread may encode a unit, and one
//! thread posts what that leaves. Giving a unit again replaces its rows.
#![forbid(unsafe_code)]

pub mod clickhouse;
mod files;

use std::time::Duration;

use bytes::Bytes;
use dz_schemas::{Rows, Table};

pub use files::{DryRun, FileFormat, Files};

/// Encoded rows that have yet to be posted.
#[derive(Clone, Debug)]
pub struct Block {
    pub table: &'static Table,
    pub retracted: bool,
    pub rows: u64,
    /// Before compression.
    pub encoded_len: u64,
    pub oldest_ns: u64,
    pub bytes: Bytes,
}

impl Block {
    fn of(rows: &Rows, encoded_len: usize, bytes: Bytes) -> Self {
        let (table, retracted, oldest_ns) =
            (rows.table, rows.retracted, rows.oldest_ns().unwrap_or(0));
        Self {
            table,
            retracted,
            rows: rows.len as u64,
            encoded_len: encoded_len as u64,
            oldest_ns,
            bytes,
        }
    }
}

/// How long blocks wait for others. The default is not at all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batching {
    pub min_rows: u64,
    pub max_delay: Duration,
}

pub trait RowSink: Send + Sync {
    /// `name` can be part of a file's name.
    fn unit(&self, name: &str) -> Box<dyn UnitWriter + '_>;

    /// Returns once the blocks are stored, leaving in `blocks` those that are not. `pause` is
    /// called between attempts, and returns false to make it give up.
    fn post(
        &self,
        _blocks: &mut Vec<Block>,
        _pause: &dyn Fn(Duration) -> bool,
    ) -> anyhow::Result<()> {
        Ok(())
    }

    fn batching(&self) -> Batching {
        Batching::default()
    }

    /// Finds what would make loading fail, and stores nothing. Returns a line for the operator.
    fn check(&self) -> anyhow::Result<String>;

    /// Finds what would make storing rows in these tables fail.
    fn check_tables(&self, _tables: &[&Table]) -> anyhow::Result<()> {
        Ok(())
    }
}

/// Dropping this abandons the unit.
pub trait UnitWriter {
    /// The rows are stored once [`Self::finish`] has returned and the block, if any, is posted.
    fn write(&mut self, rows: &Rows) -> anyhow::Result<Option<Block>>;

    /// Returns the bytes that it stored by itself.
    fn finish(self: Box<Self>) -> anyhow::Result<u64> {
        Ok(0)
    }
}
