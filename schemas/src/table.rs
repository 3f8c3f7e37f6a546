//! What a table is, and a batch of its rows.

use std::hash::BuildHasher;
use std::net::Ipv4Addr;
use std::sync::Arc;

use dz_wire::{DropScope, Identity, PortRole};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{Column, Field, Type};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Derivation {
    #[default]
    Archive,
    Live,
}

/// The columns that every row of one object shares.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub site: Arc<str>,
    pub recorder: Arc<str>,
    pub env: Arc<str>,
    /// `<site>/<recorder>`.
    pub observation: Arc<str>,
    pub segment_seq: u64,
    pub drop_scope: Option<DropScope>,
    pub roles_joined: Vec<(PortRole, Ipv4Addr, u16)>,
    pub object_key: String,
    pub object_sha256: String,
    pub derivation: Derivation,
    pub build_version: String,
    pub build_commit: String,
    pub config_hash: String,
}

impl Origin {
    /// With nothing said of the object yet.
    pub fn of(identity: &Identity, derivation: Derivation) -> Self {
        let Identity { site, recorder, env, build_version, build_commit, config_hash } =
            identity.clone();
        let observation = format!("{site}/{recorder}").into();
        let (site, recorder, env) = (site.into(), recorder.into(), env.into());
        Self {
            site,
            recorder,
            env,
            observation,
            derivation,
            build_version,
            build_commit,
            config_hash,
            ..Default::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ColumnSpec {
    pub name: &'static str,
    pub kind: Type,
    pub nullable: bool,
}

impl ColumnSpec {
    pub const fn of<T: Field>(name: &'static str) -> Self {
        Self { name, kind: T::TYPE, nullable: T::NULLABLE }
    }

    pub(crate) const fn shared<T: Field>(name: &'static str, _: fn(&Origin) -> &T) -> Self {
        Self::of::<T>(name)
    }
}

/// Which of the rows that share a key stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Any: they are copies.
    Same,
    /// The one loaded last, which may be a retraction.
    Retractable,
    /// The one with the greatest `last_seen_ts`.
    LastSeen,
    /// The one with the greatest `run_ts`.
    LatestRun,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Table {
    pub name: &'static str,
    pub columns: &'static [ColumnSpec],
    /// What identifies a row.
    pub key: &'static [&'static str],
    /// The time whose day is the partition.
    pub partition: &'static str,
    pub version: Version,
    pub ttl_days: Option<u32>,
}

impl Table {
    pub fn named(name: &str) -> Option<&'static Self> {
        crate::TABLES.iter().copied().find(|table| table.name == name)
    }
}

pub trait Row {
    const TABLE: &'static Table;

    #[doc(hidden)]
    fn push(&self, columns: &mut [Column], at: usize);

    #[doc(hidden)]
    fn fill(origin: &Origin, columns: &mut [Column], times: u32);
}

/// Declares a row type. A column with no type is taken from the [`Origin`].
macro_rules! table {
    (
        $(#[$meta:meta])*
        $row:ident $(<$life:lifetime>)? in $table:literal
        by [$($key:ident),*] on $partition:ident, $version:ident, ttl $ttl:expr;
        $($(#[$field_meta:meta])? $name:ident $(: $rust:ty $(= $doc:literal)?)?,)*
    ) => {
        $(#[$meta])*
        pub struct $row $(<$life>)? {
            $($(#[$field_meta])? $($(#[doc = $doc])? pub $name: $rust,)?)*
        }

        impl $(<$life>)? $crate::Row for $row $(<$life>)? {
            const TABLE: &'static $crate::Table = &$crate::Table {
                name: $table,
                columns: &[$($crate::table::table!(@spec $name $($rust)?)),*],
                key: &[$(stringify!($key)),*],
                partition: stringify!($partition),
                version: $crate::Version::$version,
                ttl_days: $ttl,
            };

            #[inline]
            fn push(&self, columns: &mut [$crate::Column], at: usize) {
                let [$($name),*] = columns else { unreachable!("the batch is of another table") };
                $(let _ = &$name; $(<$rust as $crate::Field>::push_at(&self.$name, $name, at);)?)*
            }

            fn fill(origin: &$crate::Origin, columns: &mut [$crate::Column], times: u32) {
                let [$($name),*] = columns else { unreachable!("the batch is of another table") };
                $($crate::table::table!(@fill origin times $name $($rust)?);)*
            }
        }
    };
    (@spec $name:ident) => {
        $crate::ColumnSpec::shared(stringify!($name), |origin| &origin.$name)
    };
    (@spec $name:ident $rust:ty) => { $crate::ColumnSpec::of::<$rust>(stringify!($name)) };
    (@fill $origin:ident $times:ident $name:ident) => {
        $crate::Field::push_times(&$origin.$name, $name, $times)
    };
    (@fill $origin:ident $times:ident $name:ident $rust:ty) => { let _ = $name; };
}
pub(crate) use table;

/// A batch of one table's rows, by column.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "StoredRows")]
pub struct Rows {
    #[serde(serialize_with = "by_name::serialize")]
    pub table: &'static Table,
    pub len: usize,
    pub columns: Vec<Column>,
    /// The rows have only their keys, and withdraw the earlier ones that have them.
    pub retracted: bool,
}

/// As a spool or a receipt holds it. Its table may since have gained columns, always at the end.
#[derive(Deserialize)]
struct StoredRows {
    #[serde(deserialize_with = "by_name::deserialize")]
    table: &'static Table,
    len: usize,
    columns: Vec<Column>,
    retracted: bool,
}

impl From<StoredRows> for Rows {
    fn from(StoredRows { table, len, mut columns, retracted }: StoredRows) -> Self {
        // A damaged length must not decide how much is allocated.
        let longest = columns.iter().map(|it| it.numbers.len()).max().unwrap_or(0);
        let times = len.min(longest) as u32;
        for spec in table.columns.iter().skip(columns.len()) {
            let mut column = Column::default();
            match spec.kind {
                Type::Text | Type::Label => "".push_times(&mut column, times),
                _ if spec.nullable => None::<u64>.push_times(&mut column, times),
                _ => 0_u64.push_times(&mut column, times),
            }
            if let Type::List(fields) = spec.kind {
                column.fields.resize_with(fields.len(), Column::default);
            }
            columns.push(column);
        }
        // Version 1 gave a row with no definition exponents of 0.
        let undefined = table.columns.iter().position(|it| it.name == "undefined");
        let is_defined = undefined.iter().flat_map(|at| &columns[*at].numbers).map(|it| *it == 0);
        let is_defined = Vec::from_iter(is_defined);
        for (spec, column) in table.columns.iter().zip(&mut columns) {
            if spec.nullable && column.present.is_empty() && !column.numbers.is_empty() {
                *column = column.select(&is_defined);
                column.present.clone_from(&is_defined);
            }
        }
        Self { table, len, columns, retracted }
    }
}

impl Rows {
    pub fn new<R: Row>() -> Self {
        let columns = vec![Column::default(); R::TABLE.columns.len()];
        Self { table: R::TABLE, len: 0, columns, retracted: false }
    }

    /// A whole batch.
    pub fn of<'a, R: Row + 'a>(rows: impl IntoIterator<Item = &'a R>, origin: &Origin) -> Self {
        let mut batch = Self::new::<R>();
        rows.into_iter().for_each(|row| batch.push(row));
        batch.seal::<R>(origin);
        batch
    }

    #[inline]
    pub fn push<R: Row>(&mut self, row: &R) {
        row.push(&mut self.columns, self.len);
        self.len += 1;
    }

    /// Fills in the shared columns and the last nulls, after the last row.
    pub fn seal<R: Row>(&mut self, origin: &Origin) {
        R::fill(origin, &mut self.columns, self.len as u32);
        let nullable = self.table.columns.iter().zip(&mut self.columns).filter(|it| it.0.nullable);
        nullable.for_each(|(_, column)| column.pad_with_nulls(self.len));
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.columns.iter_mut().for_each(Column::clear);
        self.len = 0;
    }

    pub fn specs(&self) -> impl Iterator<Item = (&'static ColumnSpec, &Column)> {
        let all = self.table.columns.iter().zip(&self.columns);
        all.filter(|(spec, _)| !self.retracted || self.table.key.contains(&spec.name))
    }

    /// Each row's key, as a number that means something only within this process.
    pub fn key_hashes(&self) -> Vec<u64> {
        let state = foldhash::quality::FixedState::default();
        let mut hashes = vec![state.hash_one(self.table.name); self.len];
        for (_, column) in self.specs().filter(|(spec, _)| self.table.key.contains(&spec.name)) {
            let texts: Vec<_> = column.texts.iter().map(|text| state.hash_one(text)).collect();
            let runs =
                column.expanded().map(|it| texts.get(it as usize).copied().unwrap_or(it.into()));
            let values = column.numbers.iter().copied().chain(runs);
            hashes
                .iter_mut()
                .zip(values)
                .for_each(|(hash, value)| *hash = state.hash_one((*hash, value)));
        }
        hashes
    }

    /// What withdraws the rows whose keys `is_withdrawn` picks.
    pub fn retraction(&self, is_withdrawn: impl Fn(u64) -> bool) -> Self {
        let picked: Vec<_> = self.key_hashes().into_iter().map(is_withdrawn).collect();
        let columns = self.table.columns.iter().zip(&self.columns).map(|(spec, column)| {
            if self.table.key.contains(&spec.name) {
                column.select(&picked)
            } else {
                Column::default()
            }
        });
        let len = picked.iter().filter(|it| **it).count();
        Self { table: self.table, len, columns: columns.collect(), retracted: true }
    }

    /// The least time in the column that the table is partitioned on.
    pub fn oldest_ns(&self) -> Option<u64> {
        let (_, times) = self.specs().find(|(spec, _)| spec.name == self.table.partition)?;
        times.numbers.iter().copied().min()
    }
}

mod by_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::Table;

    pub fn serialize<S: Serializer>(table: &Table, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(table.name)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<&'static Table, D::Error> {
        let name = String::deserialize(from)?;
        Table::named(&name).ok_or_else(|| Error::custom(format!("there is no table {name:?}")))
    }
}
