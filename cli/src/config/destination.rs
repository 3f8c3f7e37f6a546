//! Where rows go: the `[clickhouse]` or `[files]` table of the loader's and inline mode's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use dz_sinks::clickhouse::{Account, ClickHouse, Limits, Server};
use dz_sinks::{Batching, FileFormat, Files, RowSink};
use serde::Deserialize;

use super::document::{Document, read_secret};

const PASSWORD_FILE: &str = "DZ_LOADER_CLICKHOUSE_PASSWORD_FILE";
const PASSWORD: &str = "DZ_LOADER_CLICKHOUSE_PASSWORD";
pub const SECONDS_MAX: u64 = 365 * 86_400;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ClickHouseConfig {
    pub endpoint: String,
    pub database: String,
    pub user: String,
    insert_max_rows: u64,
    insert_min_rows: Option<u64>,
    insert_max_delay: u64,
    insert_max_bytes: u64,
    attempts: u32,
    timeout: u64,
    insert_concurrency: usize,
}

impl Default for ClickHouseConfig {
    fn default() -> Self {
        Self {
            endpoint: String::new(),
            database: String::new(),
            user: "default".into(),
            insert_max_rows: 1_000_000,
            insert_min_rows: None,
            insert_max_delay: 30,
            insert_max_bytes: 256 << 20,
            attempts: 4,
            timeout: 30,
            insert_concurrency: 1,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilesConfig {
    pub dir: PathBuf,
    #[serde(default)]
    format: FileFormat,
}

pub enum Destination<'a> {
    ClickHouse(&'a ClickHouseConfig),
    Files(&'a FilesConfig),
}

/// Why this cannot be an endpoint, if it cannot. It is not repeated, as it may hold a secret.
pub fn endpoint_problem(endpoint: &str) -> Option<String> {
    let rest = endpoint.strip_prefix("http://").or_else(|| endpoint.strip_prefix("https://"));
    match rest {
        None | Some("") => Some("must start with http:// or https://, and name the server".into()),
        Some(rest) if rest.contains(['@', '?', '#']) => Some(format!(
            "must be only the server's address; the password goes in the file that {PASSWORD_FILE} names"
        )),
        Some(rest) if rest.contains(char::is_whitespace) => {
            Some("holds white space; remove it".into())
        }
        Some(_) => None,
    }
}

pub fn password() -> anyhow::Result<Option<String>> {
    let password = match std::env::var_os(PASSWORD_FILE).filter(|path| !path.is_empty()) {
        Some(path) => read_secret(Path::new(&path))
            .with_context(|| format!("{PASSWORD_FILE} names a file that cannot be read"))?,
        None => std::env::var(PASSWORD).unwrap_or_default(),
    };
    anyhow::ensure!(
        !password.contains(char::is_control),
        "the ClickHouse password must be one line"
    );
    Ok(Some(password).filter(|it| !it.is_empty()))
}

impl<'a> Destination<'a> {
    pub fn choose(
        file: &Document,
        clickhouse: &'a Option<ClickHouseConfig>,
        files: &'a Option<FilesConfig>,
    ) -> anyhow::Result<Self> {
        match (clickhouse, files) {
            (Some(clickhouse), None) => {
                clickhouse.check(file).map(|()| Self::ClickHouse(clickhouse))
            }
            (None, Some(files)) => file
                .require(
                    !files.dir.as_os_str().is_empty(),
                    "files.dir",
                    "is empty; name a directory",
                )
                .map(|()| Self::Files(files)),
            (Some(_), Some(_)) => {
                Err(file.refuse("files", "and [clickhouse] are both given; keep one"))
            }
            (None, None) => {
                Err(file.refuse("clickhouse", "is missing; add a [clickhouse] or a [files] table"))
            }
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::ClickHouse(it) => {
                format!("destination={} database={} user={}", it.endpoint, it.database, it.user)
            }
            Self::Files(it) => format!("destination={} format={}", it.dir.display(), it.format),
        }
    }

    pub fn sink(&self) -> anyhow::Result<Arc<dyn RowSink>> {
        let it = match self {
            Self::Files(it) => {
                return Ok(Arc::new(Files { dir: it.dir.clone(), format: it.format }));
            }
            Self::ClickHouse(it) => it,
        };
        let (endpoint, database, user) =
            (it.endpoint.clone(), it.database.clone(), it.user.clone());
        let server = Server::new(Account {
            endpoint,
            database,
            user,
            password: password()?,
            timeout: Duration::from_secs(it.timeout),
        })?;
        let min_rows = it.insert_min_rows.unwrap_or(it.insert_max_rows.min(50_000));
        let limits = Limits {
            batching: Batching { min_rows, max_delay: Duration::from_secs(it.insert_max_delay) },
            max_rows: it.insert_max_rows,
            max_bytes: it.insert_max_bytes,
            attempts: it.attempts,
            concurrency: it.insert_concurrency,
        };
        Ok(Arc::new(ClickHouse::new(server, limits)))
    }
}

impl ClickHouseConfig {
    /// With the defaults for all that a command line does not set.
    pub fn at(endpoint: String, database: String, user: String) -> Self {
        Self { endpoint, database, user, ..Default::default() }
    }

    fn check(&self, file: &Document) -> anyhow::Result<()> {
        endpoint_problem(&self.endpoint)
            .map_or(Ok(()), |why| Err(file.refuse("clickhouse.endpoint", why)))?;
        for (holds, key, why) in [
            (!self.database.trim().is_empty(), "database", "is blank; name the database"),
            (!self.user.contains(char::is_control), "user", "holds a control character"),
            (self.insert_max_rows > 0, "insert_max_rows", "must be at least 1"),
            (
                self.insert_min_rows <= Some(self.insert_max_rows),
                "insert_min_rows",
                "is above insert_max_rows; lower it",
            ),
            (self.insert_max_bytes > 0, "insert_max_bytes", "must be at least 1"),
            (self.attempts > 0, "attempts", "must be at least 1"),
            (
                (1..=SECONDS_MAX).contains(&self.timeout),
                "timeout",
                "must be from 1 second to a year",
            ),
            (
                (1..=8).contains(&self.insert_concurrency),
                "insert_concurrency",
                "must be from 1 to 8",
            ),
        ] {
            file.require(holds, &format!("clickhouse.{key}"), why)?;
        }
        Ok(())
    }
}
