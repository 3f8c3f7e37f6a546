//! One unit's rows on their way into a sink.

use std::collections::BTreeMap;

use dz_analysis::{Deriver, Refusals};
use dz_schemas::{Rows, Version};
use dz_sinks::{Block, RowSink, UnitWriter};
use dz_storage::{Input, ReadError};
use dz_wire::{Identity, Source};
use sha2::{Digest, Sha256};

use crate::Opened;

/// An object's blocks wait until it has been read to a clean end, unless they outgrow this.
const HELD_MAX: usize = 64 << 20;

/// It names its recorder, but has no object's name or manifest.
fn is_excerpt(input: &Input) -> bool {
    input.stem().is_none() && input.section.identity.is_some()
}

/// Names the units of one recording, apart from any other's.
pub struct UnitNames(String);

impl UnitNames {
    pub fn of(Identity { site, recorder, env, .. }: &Identity, feed: Option<&str>) -> Self {
        let digest = Sha256::digest(format!("{site:?}{recorder:?}{env:?}{feed:?}"));
        let words = [feed.unwrap_or_default(), site].into_iter().filter(|it| !it.is_empty());
        let readable = |word: &str| -> String {
            word.chars()
                .take(48)
                .map(|it| if it.is_ascii_alphanumeric() { it } else { '-' })
                .collect()
        };
        Self(words.map(readable).chain([hex::encode(&digest[..4])]).collect::<Vec<_>>().join("-"))
    }

    pub fn object(&self, input: &Input) -> String {
        if is_excerpt(input) {
            // Nothing in two excerpts of one recording need tell them apart.
            let path = input.path.canonicalize().unwrap_or_else(|_| input.path.clone());
            let digest = Sha256::digest(path.as_os_str().as_encoded_bytes());
            return self.part(hex::encode(&digest[..8]));
        }
        match input.stem() {
            Some(stem) => self.part(stem),
            None => self.part(format_args!("{}-{}", input.order().0, input.order().1)),
        }
    }

    /// An object's successor makes its tail obsolete. Another excerpt does not, so each has its own.
    pub fn tail_after(&self, input: &Input) -> String {
        if is_excerpt(input) { format!("{}-tail", self.object(input)) } else { self.tail() }
    }

    /// Of the rows that would come if nothing followed the latest object.
    pub fn tail(&self) -> String {
        self.part("tail")
    }

    pub fn part(&self, suffix: impl std::fmt::Display) -> String {
        format!("{}-{suffix}", self.0)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// By table.
    pub rows: BTreeMap<&'static str, u64>,
    pub bytes: u64,
    pub refusals: Refusals,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        other.rows.iter().for_each(|(table, rows)| *self.rows.entry(table).or_default() += rows);
        self.bytes += other.bytes;
        self.refusals.iter_mut().zip(other.refusals).for_each(|(total, more)| *total += more);
    }
}

/// Dropping this abandons what has not been posted.
pub struct Unit<'a> {
    writer: Box<dyn UnitWriter + 'a>,
    post: &'a dyn Fn(Vec<Block>),
    held: Vec<Block>,
    held_bytes: usize,
    failure: Option<anyhow::Error>,
    totals: Totals,
    /// What would retract the unit's rows.
    pub keys: Vec<Rows>,
}

impl<'a> Unit<'a> {
    /// `post` is given whatever the sink leaves to be posted.
    pub fn new(sink: &'a dyn RowSink, name: &str, post: &'a dyn Fn(Vec<Block>)) -> Self {
        let (held, failure, totals, keys) = Default::default();
        Self { writer: sink.unit(name), post, held, held_bytes: 0, failure, totals, keys }
    }

    /// A failure is kept for [`Self::finish`].
    pub fn write(&mut self, rows: &Rows) {
        if rows.len == 0 || self.failure.is_some() {
            return;
        }
        if !rows.retracted {
            *self.totals.rows.entry(rows.table.name).or_default() += rows.len as u64;
            if rows.table.version == Version::Retractable {
                self.keys.push(rows.retraction(|_| true));
            }
        }
        let written = self.writer.write(rows).map_err(|error| self.failure = Some(error));
        let Ok(Some(block)) = written else { return };
        self.totals.bytes += block.encoded_len;
        self.held_bytes += block.bytes.len();
        self.held.push(block);
        if self.held_bytes > HELD_MAX {
            self.held_bytes = 0;
            (self.post)(std::mem::take(&mut self.held));
        }
    }

    /// Derives a whole input. After an error, the rows are those of the packets before it.
    pub fn derive(&mut self, deriver: &mut Deriver, opened: &mut Opened) -> Result<(), ReadError> {
        let mut deriving =
            deriver.open(&opened.opening, opened.origin.clone(), |rows| self.write(rows));
        let outcome = opened.file.drain(&mut deriving);
        self.totals.refusals = deriving.close();
        outcome
    }

    /// Derives what the end of the input brings.
    pub fn derive_tail(&mut self, deriver: &mut Deriver) {
        self.totals.refusals = deriver.finish(|rows| self.write(rows));
    }

    pub fn finish(mut self) -> anyhow::Result<Totals> {
        self.failure.map_or(Ok(()), Err)?;
        self.totals.bytes += self.writer.finish()?;
        (self.post)(self.held);
        Ok(self.totals)
    }
}
