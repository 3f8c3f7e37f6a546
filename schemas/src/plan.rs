//! The statements that bring a database to this schema, from nothing or from an earlier one.

use crate::ddl::{Target, quoted};
use crate::{TABLES, Table, Version};

/// Holds a table's earlier rows while they are copied into its new form.
const ASIDE: &str = "__upgrading";

/// A table as the server describes it.
#[derive(Clone, Debug, Default)]
pub struct Existing {
    pub name: String,
    /// From `system.tables`.
    pub engine_full: String,
    pub sorting_key: String,
    pub columns: Vec<ExistingColumn>,
}

/// From `system.columns`.
#[derive(Clone, Debug, Default)]
pub struct ExistingColumn {
    pub name: String,
    pub sql_type: String,
    pub default_kind: String,
    pub default_expression: String,
}

impl Existing {
    fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|it| it.name == column)
    }

    /// The columns that cannot hold the nulls of `table`. Version 1 gave exponents of 0 in their place.
    fn never_null(&self, table: &Table) -> Vec<(&'static str, String)> {
        let mut ours = table.definitions();
        ours.retain(|(name, definition)| {
            let is_bare = |it: &ExistingColumn| *definition == format!("Nullable({})", it.sql_type);
            self.columns.iter().any(|it| it.name == *name && is_bare(it))
        });
        ours
    }

    /// The TTL and settings, which are the operator's.
    fn retention(&self) -> &str {
        let start =
            [" TTL ", " SETTINGS "].iter().filter_map(|word| self.engine_full.find(word)).min();
        &self.engine_full[start.unwrap_or(self.engine_full.len())..]
    }

    /// After how long rows are deleted, if the TTL is that simple.
    pub fn ttl_seconds(&self) -> Option<u64> {
        let ttl = self.retention().strip_prefix(" TTL ")?.split(" SETTINGS ").next()?;
        let rule =
            ttl.split(", ").find(|rule| rule.ends_with(')') && rule.contains("toInterval"))?;
        let (unit, count) = rule.rsplit_once("toInterval")?.1.strip_suffix(')')?.split_once('(')?;
        let units = [
            ("Second", 1),
            ("Minute", 60),
            ("Hour", 3600),
            ("Day", 86_400),
            ("Week", 604_800),
            ("Month", 2_678_400),
            ("Year", 31_622_400),
        ];
        count.parse::<u64>().ok()?.checked_mul(units.iter().find(|(name, _)| *name == unit)?.1)
    }

    /// Whether it has this release's key and engine. If not, distinct rows would collapse.
    fn is_keyed_as(&self, table: &Table) -> bool {
        let engine = self.engine_full.split(" PARTITION BY ").next().unwrap_or_default();
        self.sorting_key == table.key.join(", ") && engine.contains(table.engine_arguments())
    }
}

/// What keeps rows from being stored correctly in `tables`. `existing` is every table of the database.
pub fn problems(existing: &[Existing], tables: &[&Table]) -> Vec<String> {
    let of = |table: &&Table| match existing.iter().find(|it| it.name == table.name) {
        None => vec![format!("table {} is missing", table.name)],
        Some(found) => {
            let missing = table.definitions().into_iter().filter(|(name, _)| !found.has(name));
            let mut problems: Vec<_> = missing
                .map(|(name, _)| format!("column {}.{name} is missing", table.name))
                .collect();
            let never_null = found.never_null(table).into_iter();
            problems.extend(
                never_null.map(|(name, _)| format!("column {}.{name} is not Nullable", table.name)),
            );
            if found.engine_full.contains("MergeTree") && !found.is_keyed_as(table) {
                problems.push(format!("table {} has an earlier sort key or engine", table.name));
            }
            problems
        }
    };
    tables.iter().flat_map(of).collect()
}

/// Every statement can be repeated, so a plan that was interrupted is finished by the next.
pub fn plan(target: &Target, existing: &[Existing]) -> Result<Vec<String>, String> {
    let find = |name: &str| existing.iter().find(|it| it.name == name);
    let (mut sql, on) = (vec![target.create_database()], target.on_cluster());
    for table in TABLES {
        let (stored, front) = (target.stored_name(table), find(table.name));
        match (front.map(|it| it.engine_full.starts_with("Distributed")), &target.cluster) {
            (Some(true), None) => {
                return Err(format!("table {} is distributed; pass --cluster", table.name));
            }
            (Some(false), Some(_)) => {
                return Err(format!(
                    "table {} holds rows on this server alone; apply --cluster to a new database, and copy them there",
                    table.name
                ));
            }
            _ => {}
        }
        let aside = format!("{stored}{ASIDE}");
        let (current, mut left) = (find(&stored), find(&aside));
        let [name, aside_name] = [&stored, &aside].map(|it| target.name(it));
        match current {
            None => sql.push(target.create_table(table, &stored, &[], &table.default_retention())),
            Some(current) if current.is_keyed_as(table) => {
                let missing =
                    table.definitions().into_iter().filter(|(name, _)| !current.has(name));
                sql.extend(missing.map(|(column, it)| {
                    format!("ALTER TABLE {name}{on} ADD COLUMN IF NOT EXISTS {column} {it}")
                }));
                for (column, definition) in current.never_null(table) {
                    sql.push(format!("ALTER TABLE {name}{on} MODIFY COLUMN {column} {definition}"));
                    sql.push(format!(
                        "ALTER TABLE {name}{on} UPDATE {column} = NULL WHERE undefined = 1"
                    ));
                }
            }
            Some(_) if target.cluster.is_some() => {
                return Err(format!(
                    "table {stored} has another sort key; apply --cluster to a new database, and copy its rows there"
                ));
            }
            Some(current) => {
                // Exchanged first, so that rows which arrive during the copy land in the new table.
                sql.push(target.create_table(
                    table,
                    &aside,
                    &own_columns(table, current),
                    current.retention(),
                ));
                sql.push(format!("EXCHANGE TABLES {name} AND {aside_name}"));
                left = Some(current);
            }
        }
        if let Some(earlier) = left {
            sql.push(copy(table, earlier, &aside_name, &name));
            sql.push(format!("DROP TABLE {aside_name} SETTINGS max_table_size_to_drop = 0"));
        }
        sql.extend(target.create_distributed(table));
    }
    sql.extend(target.create_views());
    sql.extend(target.drop_retired(existing));
    Ok(sql)
}

/// The definitions of columns that the operator added.
fn own_columns(table: &Table, existing: &Existing) -> Vec<String> {
    let ours = table.definitions();
    let theirs =
        existing.columns.iter().filter(|column| ours.iter().all(|(name, _)| *name != column.name));
    let define = |it: &ExistingColumn| {
        format!(
            "{} {} {} {}",
            quoted(&it.name),
            it.sql_type,
            it.default_kind,
            it.default_expression
        )
    };
    theirs.map(|column| define(column).trim_end().into()).collect()
}

fn copy(table: &Table, earlier: &Existing, from: &str, to: &str) -> String {
    let stored = earlier.columns.iter().filter(|it| matches!(&*it.default_kind, "" | "DEFAULT"));
    let mut pairs: Vec<_> = stored.map(|it| (quoted(&it.name), quoted(&it.name))).collect();
    let mut fill = |column: &str, value: &str| {
        pairs.extend((!earlier.has(column)).then(|| (column.into(), value.into())))
    };
    if table.version == Version::Retractable {
        // Older than any load, so that a copied row never replaces a loaded one.
        let certain_wins = if table.name == "era" { "anchor_certain" } else { "0" };
        fill("loaded_ts", &format!("toDateTime64({certain_wins}, 9)"));
    }
    if table.name == "segment_coverage" {
        fill("group_addr", "arrayFirst(joined -> joined.3 = dst_port, roles_joined).2");
    }
    let (columns, values): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    format!(
        "INSERT INTO {to} ({})\nSELECT {} FROM {from}\nSETTINGS max_partitions_per_insert_block = 0, max_execution_time = 0, insert_deduplicate = 0",
        columns.join(", "),
        values.join(", ")
    )
}
