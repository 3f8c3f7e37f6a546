//! Rows as files: `<dir>/<table>/<unit>.<format>`, each appearing whole or not at all.

mod json_lines;
mod parquet;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use dz_schemas::{Rows, TABLES, Table};
use dz_storage::durable;
use fs_err as fs;
use serde::Deserialize;
use strum::{Display, EnumString, VariantNames};

use crate::{Block, RowSink, UnitWriter};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, EnumString, VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FileFormat {
    #[default]
    Parquet,
    Jsonl,
}

pub struct Files {
    pub dir: PathBuf,
    pub format: FileFormat,
}

enum Encoder {
    Parquet(Box<parquet::Writer>),
    Jsonl(fs::File, Vec<u8>),
}

struct Unit<'a> {
    files: &'a Files,
    name: String,
    open: Vec<(&'static Table, Encoder)>,
}

impl Unit<'_> {
    fn path(&self, table: &Table) -> PathBuf {
        self.files.dir.join(table.name).join(format!("{}.{}", self.name, self.files.format))
    }

    /// Readers of a directory skip names that start with a dot.
    fn temporary(&self, table: &Table) -> PathBuf {
        self.files.dir.join(table.name).join(format!(".{}.part", self.name))
    }
}

impl UnitWriter for Unit<'_> {
    fn write(&mut self, rows: &Rows) -> anyhow::Result<Option<Block>> {
        // Replacing the unit's files retracts whatever they held.
        if rows.retracted {
            return Ok(None);
        }
        let known = self.open.iter().position(|(table, _)| table.name == rows.table.name);
        if known.is_none() {
            fs::create_dir_all(self.files.dir.join(rows.table.name))?;
            let file = fs::File::create(self.temporary(rows.table))?;
            self.open.push(match self.files.format {
                FileFormat::Parquet => (
                    rows.table,
                    Encoder::Parquet(Box::new(parquet::Writer::new(file, rows.table)?)),
                ),
                FileFormat::Jsonl => (rows.table, Encoder::Jsonl(file, Vec::new())),
            });
        }
        let index = known.unwrap_or(self.open.len() - 1);
        match &mut self.open[index].1 {
            Encoder::Parquet(writer) => writer.write(rows)?,
            Encoder::Jsonl(file, buffer) => {
                buffer.clear();
                json_lines::encode(rows, buffer);
                file.write_all(buffer)?;
            }
        }
        Ok(None)
    }

    fn finish(mut self: Box<Self>) -> anyhow::Result<u64> {
        let mut bytes = 0;
        for table in TABLES {
            let Some(index) = self.open.iter().position(|(open, _)| open.name == table.name) else {
                if durable::remove(&self.path(table))? {
                    durable::sync_dir(&self.files.dir.join(table.name))?;
                }
                continue;
            };
            let file = match self.open.swap_remove(index).1 {
                Encoder::Parquet(writer) => writer.finish()?,
                Encoder::Jsonl(file, _) => file,
            };
            file.sync_all()?;
            bytes += file.metadata()?.len();
            durable::rename(&self.temporary(table), &self.path(table))?;
        }
        Ok(bytes)
    }
}

impl Drop for Unit<'_> {
    fn drop(&mut self) {
        TABLES.iter().for_each(|table| drop(durable::remove(&self.temporary(table))));
    }
}

impl RowSink for Files {
    fn unit(&self, name: &str) -> Box<dyn UnitWriter + '_> {
        Box::new(Unit { files: self, name: name.into(), open: Vec::new() })
    }

    fn check(&self) -> anyhow::Result<String> {
        ensure!(
            durable::can_write_in(&self.dir),
            "{} is not a directory that this user can write in",
            self.dir.display()
        );
        Ok("destination is writable".into())
    }
}

/// Appends every unit's rows to `<dir>/<table>.jsonl`.
pub struct DryRun(PathBuf);

impl DryRun {
    pub fn new(dir: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(dir)?;
        Ok(Self(dir.into()))
    }
}

struct Lines;

impl UnitWriter for Lines {
    fn write(&mut self, rows: &Rows) -> anyhow::Result<Option<Block>> {
        Ok((!rows.retracted).then(|| {
            let mut text = Vec::new();
            json_lines::encode(rows, &mut text);
            Block::of(rows, text.len(), text.into())
        }))
    }
}

impl RowSink for DryRun {
    fn unit(&self, _name: &str) -> Box<dyn UnitWriter + '_> {
        Box::new(Lines)
    }

    fn post(
        &self,
        blocks: &mut Vec<Block>,
        _pause: &dyn Fn(Duration) -> bool,
    ) -> anyhow::Result<()> {
        while let Some(block) = blocks.first() {
            let path = self.0.join(format!("{}.jsonl", block.table.name));
            fs::OpenOptions::new().create(true).append(true).open(path)?.write_all(&block.bytes)?;
            blocks.remove(0);
        }
        Ok(())
    }

    fn check(&self) -> anyhow::Result<String> {
        Files { dir: self.0.clone(), format: FileFormat::Jsonl }.check()
    }
}

/// Seven bits at a time, least first, as both Parquet and ClickHouse write lengths.
pub(crate) fn varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
