//! The ClickHouse sink: compressed Native blocks, with deadlines and paced retries.

mod native;
mod server;

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::ensure;
use dz_schemas::plan::{Existing, problems};
use dz_schemas::{LOADED_TABLES, Rows, TABLES, Table, Version};
use futures_util::future::join_all;

use crate::{Batching, Block, RowSink, UnitWriter};
pub use server::{Account, Server};

const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub batching: Batching,
    /// Of one request. A block is never split.
    pub max_rows: u64,
    pub max_bytes: u64,
    /// Of one request, the first included.
    pub attempts: u32,
    /// Requests of one table in flight.
    pub concurrency: usize,
}

pub struct ClickHouse {
    server: Server,
    limits: Limits,
    /// Read when it is first needed.
    ttl_seconds: Mutex<Option<HashMap<String, u64>>>,
}

/// One request.
struct Insert {
    blocks: Vec<Block>,
    /// Kept across retries, so that a server that deduplicates can; new for any other insert, so
    /// that it cannot take a deliberate reload for one.
    token: String,
}

impl ClickHouse {
    pub fn new(server: Server, limits: Limits) -> Self {
        Self { server, limits, ttl_seconds: Mutex::default() }
    }

    /// By table, and within a table in the order given: a retraction must follow what it retracts.
    fn requests(&self, mut blocks: Vec<Block>) -> Vec<Insert> {
        blocks.sort_by_key(|block| TABLES.iter().position(|table| table.name == block.table.name));
        let (mut inserts, mut size) = (Vec::<Insert>::new(), (0, 0));
        for block in blocks {
            size = (size.0 + block.rows, size.1 + block.encoded_len);
            let fits = size.0 <= self.limits.max_rows && size.1 <= self.limits.max_bytes;
            match inserts.last_mut().filter(|it| fits && is_alike(&it.blocks[0], &block)) {
                Some(insert) => insert.blocks.push(block),
                None => {
                    size = (block.rows, block.encoded_len);
                    inserts.push(Insert {
                        blocks: vec![block],
                        token: format!("{:032x}", fastrand::u128(..)),
                    });
                }
            }
        }
        inserts
    }

    /// Leaves in `wave` the requests that failed.
    fn post_wave(
        &self,
        wave: &mut Vec<Insert>,
        pause: &dyn Fn(Duration) -> bool,
    ) -> anyhow::Result<()> {
        let (mut wait, mut attempts) = (FIRST_WAIT, 1..);
        loop {
            let outcomes = self
                .server
                .run(join_all(wave.iter().map(|it| self.server.insert(&it.blocks, &it.token))));
            let mut failed = outcomes.iter().map(Result::is_err);
            wave.retain(|_| failed.next().unwrap_or(true));
            let Some(failure) = outcomes.into_iter().find_map(Result::err) else { return Ok(()) };
            if failure.is_permanent || attempts.next() >= Some(self.limits.attempts) || !pause(wait)
            {
                return Err(failure.error);
            }
            wait = (wait * 2).min(LONGEST_WAIT);
        }
    }

    /// The server takes rows that are past its TTL, and silently drops them.
    fn warn_of_expiry(&self, oldest: HashMap<&str, u64>) {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut known = self.ttl_seconds.lock().unwrap_or_else(|it| it.into_inner());
        for (table, oldest_ns) in oldest {
            let age = now.saturating_sub(oldest_ns / 1_000_000_000);
            if age > 3600 && known.is_none() {
                let ttl = |table: Existing| {
                    table.ttl_seconds().map(|it| (table.name.trim_end_matches("_local").into(), it))
                };
                *known = self
                    .server
                    .describe()
                    .ok()
                    .map(|tables| tables.into_iter().filter_map(ttl).collect());
            }
            if let Some(ttl) = known.as_ref().and_then(|it| it.get(table)).filter(|ttl| age > **ttl)
            {
                tracing::warn!(
                    "rows of {table} are up to {} hours old, and its TTL is {} hours, so the server drops them; \
                     to keep them, raise the TTL and load them again with --reload",
                    age / 3600,
                    ttl / 3600
                );
            }
        }
    }
}

fn is_alike(a: &Block, b: &Block) -> bool {
    (a.table.name, a.retracted) == (b.table.name, b.retracted)
}

impl RowSink for ClickHouse {
    fn unit(&self, _name: &str) -> Box<dyn UnitWriter + '_> {
        Box::new(Encoder(Vec::new()))
    }

    fn post(
        &self,
        blocks: &mut Vec<Block>,
        pause: &dyn Fn(Duration) -> bool,
    ) -> anyhow::Result<()> {
        let mut oldest = HashMap::new();
        for block in blocks.iter().filter(|block| !block.retracted) {
            let least = oldest.entry(block.table.name).or_insert(u64::MAX);
            *least = block.oldest_ns.min(*least);
        }
        let mut inserts = self.requests(std::mem::take(blocks)).into_iter().peekable();
        while let Some(first) = inserts.next() {
            let (like, mut wave) = (first.blocks[0].clone(), vec![first]);
            // Where the last row of a key wins, requests must not overtake each other.
            let width = if like.table.version == Version::Retractable {
                1
            } else {
                self.limits.concurrency
            };
            wave.extend(
                std::iter::from_fn(|| inserts.next_if(|it| is_alike(&it.blocks[0], &like)))
                    .take(width - 1),
            );
            if let Err(error) = self.post_wave(&mut wave, pause) {
                blocks.extend(wave.into_iter().chain(inserts).flat_map(|insert| insert.blocks));
                return Err(error.context(format!("cannot insert into {}", like.table.name)));
            }
        }
        self.warn_of_expiry(oldest);
        Ok(())
    }

    fn batching(&self) -> Batching {
        self.limits.batching
    }

    fn check(&self) -> anyhow::Result<String> {
        let answer = self.server.query("SELECT 1")?;
        self.check_tables(LOADED_TABLES)?;
        Ok(format!("destination answered: {}", answer.trim()))
    }

    fn check_tables(&self, tables: &[&Table]) -> anyhow::Result<()> {
        let problems = problems(&self.server.describe()?, tables);
        ensure!(
            problems.is_empty(),
            "the destination's schema is not this release's:\n  {}\n  fix: run `dz-recorder schema apply`, and grant this user INSERT on every table",
            problems.join("\n  ")
        );
        Ok(())
    }
}

struct Encoder(Vec<u8>);

impl UnitWriter for Encoder {
    fn write(&mut self, rows: &Rows) -> anyhow::Result<Option<Block>> {
        self.0.clear();
        native::encode(rows, &mut self.0);
        // The crate's public form of this cannot be kept for a retry. It is copied to its true
        // size, since it may be held for a long time.
        let packed = bytes::Bytes::copy_from_slice(&clickhouse::_priv::lz4_compress(&self.0)?);
        Ok(Some(Block::of(rows, self.0.len(), packed)))
    }
}
