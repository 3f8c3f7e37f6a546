//! The statements that create the tables, the views and the accounts.

use std::fmt::Write;

use crate::plan::Existing;
use crate::{ColumnSpec, TABLES, Table, Type, Version};

/// The column that marks a retraction. Reading with `FINAL` leaves such rows out.
pub const RETRACTED: &str = "retracted";
const VIEWS: [&str; 6] = [
    include_str!("../sql/conformance.sql"),
    include_str!("../sql/eras.sql"),
    include_str!("../sql/edges.sql"),
    include_str!("../sql/cross_site.sql"),
    include_str!("../sql/races.sql"),
    include_str!("../sql/venue.sql"),
];

/// Where the schema goes.
#[derive(Clone, Debug)]
pub struct Target {
    pub database: String,
    /// Makes each table a distributed one over a replicated `<table>_local`.
    pub cluster: Option<String>,
}

/// A name as SQL, whatever it holds.
pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
}

/// A string as SQL.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

impl Type {
    pub fn sql(self) -> String {
        match self {
            Self::Time => "DateTime64(9)".into(),
            Self::Unsigned(bytes) => format!("UInt{}", 8 * bytes),
            Self::Signed(bytes) => format!("Int{}", 8 * bytes),
            Self::Addr => "IPv4".into(),
            Self::Text => "String".into(),
            Self::Label => "LowCardinality(String)".into(),
            Self::List([(_, only)]) => format!("Array({})", only.sql()),
            Self::List(fields) => {
                let fields: Vec<_> = fields.iter().map(|(_, field)| field.sql()).collect();
                format!("Array(Tuple({}))", fields.join(", "))
            }
        }
    }
}

impl ColumnSpec {
    pub fn sql_type(&self) -> String {
        if self.nullable { format!("Nullable({})", self.kind.sql()) } else { self.kind.sql() }
    }
}

impl Table {
    /// Each column of the stored table, with its definition. The server fills some by itself.
    pub fn definitions(&self) -> Vec<(&'static str, String)> {
        let mut all = Vec::new();
        for spec in self.columns {
            let extra = match (spec.name, spec.kind) {
                ("derivation", _) => " DEFAULT 'archive'",
                ("severity", _) => " DEFAULT ''",
                ("recv_ts" | "send_ts" | "sequence_number", _) => " CODEC(Delta, ZSTD)",
                _ => "",
            };
            all.push((spec.name, spec.sql_type() + extra));
            if matches!(self.name, "datagram" | "event") && all.len() == self.latency_at() {
                let nanoseconds = "toUnixTimestamp64Nano(recv_ts) - toUnixTimestamp64Nano(send_ts)";
                all.push(("send_recv_ms", format!("Float64 MATERIALIZED ({nanoseconds}) / 1e6")));
            }
        }
        if self.version == Version::Retractable {
            all.push(("loaded_ts", "DateTime64(9) DEFAULT now64(9)".into()));
            all.push((RETRACTED, "UInt8 DEFAULT 0".into()));
        }
        all
    }

    /// The latency follows the times that the table starts with.
    fn latency_at(&self) -> usize {
        self.columns.iter().take_while(|spec| spec.kind == Type::Time).count()
    }

    pub(crate) fn engine_arguments(&self) -> &'static str {
        match self.version {
            Version::Same => "",
            Version::LastSeen => "last_seen_ts",
            Version::LatestRun => "run_ts",
            Version::Retractable => "loaded_ts, retracted",
        }
    }

    pub(crate) fn default_retention(&self) -> String {
        let ttl = |days| format!("\nTTL toDateTime({}) + toIntervalDay({days})", self.partition);
        self.ttl_days.map(ttl).unwrap_or_default()
    }
}

impl Target {
    pub(crate) fn name(&self, name: &str) -> String {
        format!("{}.{name}", quoted(&self.database))
    }

    pub(crate) fn on_cluster(&self) -> String {
        self.cluster.as_ref().map(|it| format!(" ON CLUSTER {}", quoted(it))).unwrap_or_default()
    }

    /// The table that holds the rows.
    pub(crate) fn stored_name(&self, table: &Table) -> String {
        format!("{}{}", table.name, if self.cluster.is_some() { "_local" } else { "" })
    }

    pub(crate) fn create_database(&self) -> String {
        format!("CREATE DATABASE IF NOT EXISTS {}{}", quoted(&self.database), self.on_cluster())
    }

    /// `retention` is the TTL and settings. `extra` is the definitions of further columns.
    pub(crate) fn create_table(
        &self,
        table: &Table,
        name: &str,
        extra: &[String],
        retention: &str,
    ) -> String {
        let ours = table
            .definitions()
            .into_iter()
            .map(|(name, definition)| format!("{name} {definition}"));
        let columns: Vec<_> = ours.chain(extra.iter().cloned()).collect();
        let mut sql =
            format!("CREATE TABLE IF NOT EXISTS {}{} (\n", self.name(name), self.on_cluster());
        // The server's default path has the table's UUID in it, so it survives an exchange.
        let family = if self.cluster.is_some() { "Replicated" } else { "" };
        let _ = write!(
            sql,
            "    {}\n)\nENGINE = {family}ReplacingMergeTree({})\nPARTITION BY toYYYYMMDD({})\nORDER BY ({}){retention}",
            columns.join(",\n    "),
            table.engine_arguments(),
            table.partition,
            table.key.join(", "),
        );
        sql
    }

    /// All of a channel's or a venue's rows go to one shard, where those that share a key can meet.
    pub(crate) fn create_distributed(&self, table: &Table) -> Option<String> {
        let (cluster, stored) = (literal(self.cluster.as_ref()?), self.stored_name(table));
        let has = |name| table.columns.iter().any(|it| it.name == name);
        let shard = if has("source_addr") {
            "source_addr, channel_id"
        } else if has("observation") {
            "observation, feed"
        } else {
            "site, feed"
        };
        Some(format!(
            "CREATE OR REPLACE TABLE {}{} AS {}\nENGINE = Distributed({cluster}, {}, '{stored}', cityHash64({shard}))",
            self.name(table.name),
            self.on_cluster(),
            self.name(&stored),
            literal(&self.database),
        ))
    }

    /// In the order that they depend on each other.
    pub(crate) fn create_views(&self) -> impl Iterator<Item = String> {
        views().map(|(name, comment, query)| {
            let query = query.replace("recorder.", &self.name(""));
            format!(
                "{comment}CREATE OR REPLACE VIEW {}{} AS\n{query}",
                self.name(name),
                self.on_cluster()
            )
        })
    }

    /// The first recorder's race view, which `feed_race` replaces.
    pub(crate) fn drop_retired(&self, existing: &[Existing]) -> Option<String> {
        let view = existing.iter().find(|it| it.name == "venue_book_top_race")?;
        Some(format!("DROP VIEW IF EXISTS {}{}", self.name(&view.name), self.on_cluster()))
    }

    /// An insert-only account and a reader. The passwords are the query parameters
    /// `loader_password` and `reader_password`.
    pub fn accounts(&self) -> Vec<String> {
        let (on, all) = (self.on_cluster(), self.name("*"));
        let user = |name: &str| {
            format!(
                "CREATE USER IF NOT EXISTS dz_{name}{on} IDENTIFIED WITH sha256_password BY {{{name}_password:String}} SETTINGS PROFILE 'dz_{name}'"
            )
        };
        let mut sql = vec![
            format!(
                "CREATE SETTINGS PROFILE IF NOT EXISTS dz_loader{on} SETTINGS max_bytes_to_read = 1073741824 READONLY, max_execution_time = 60 READONLY, max_threads = 1 READONLY, async_insert = 0 READONLY"
            ),
            user("loader"),
            format!("CREATE SETTINGS PROFILE IF NOT EXISTS dz_reader{on} SETTINGS readonly = 2"),
            user("reader"),
            format!("GRANT{on} SELECT ON {all} TO dz_reader"),
        ];
        let names = TABLES.iter().flat_map(|table| {
            [table.name.into()]
                .into_iter()
                .chain(self.cluster.as_ref().map(|_| self.stored_name(table)))
        });
        sql.extend(
            names.map(|name| format!("GRANT{on} INSERT ON {} TO dz_loader", self.name(&name))),
        );
        sql
    }
}

/// Each view's name, comment and query. The files are written for the database `recorder`.
fn views() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    VIEWS.iter().flat_map(|file| file.split(";\n")).filter_map(|statement| {
        let (comment, rest) = statement.trim_start().split_once("CREATE VIEW recorder.")?;
        let (name, query) = rest.split_once(" AS\n")?;
        Some((name, comment, query))
    })
}
