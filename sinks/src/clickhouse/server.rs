//! Requests to a ClickHouse server, each with a deadline. tokio goes no further than this.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use clickhouse::{Client, Compression};
use dz_schemas::ddl::{RETRACTED, literal, quoted};
use dz_schemas::plan::{Existing, ExistingColumn};
use tokio::runtime::Runtime;

use crate::Block;

/// Refusals that the same request would meet again: of the account, the schema or the data.
const PERMANENT_CODES: [u32; 13] = [8, 16, 27, 47, 53, 60, 62, 81, 117, 164, 194, 497, 516];

#[derive(Clone)]
pub struct Account {
    pub endpoint: String,
    pub database: String,
    pub user: String,
    pub password: Option<String>,
    /// Of one whole request.
    pub timeout: Duration,
}

pub struct Server {
    account: Account,
    client: Client,
    runtime: Mutex<Arc<Runtime>>,
    timed_out: AtomicBool,
}

fn runtime() -> std::io::Result<Arc<Runtime>> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map(Arc::new)
}

pub(super) struct Failure {
    pub error: anyhow::Error,
    pub is_permanent: bool,
}

impl Server {
    /// Contacts nobody yet.
    pub fn new(account: Account) -> anyhow::Result<Self> {
        // The client would panic for want of them, whatever the scheme.
        ensure!(
            !rustls_native_certs::load_native_certs().certs.is_empty(),
            "this host has no CA certificates; install ca-certificates, or set SSL_CERT_FILE"
        );
        let mut client = Client::default().with_url(&account.endpoint).with_user(&account.user);
        if let Some(password) = &account.password {
            client = client.with_password(password);
        }
        let (runtime, timed_out) = (Mutex::new(runtime()?), AtomicBool::new(false));
        Ok(Self { account, client: client.with_compression(Compression::None), runtime, timed_out })
    }

    pub(super) fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let current = || self.runtime.lock().unwrap_or_else(PoisonError::into_inner);
        let used = current().clone();
        let outcome = used.block_on(work);
        // An insert that is given up leaves a task behind, which holds its socket for as long as
        // the server says nothing. Only the end of its runtime ends it.
        if self.timed_out.swap(false, Relaxed)
            && let Ok(fresh) = runtime()
        {
            *current() = fresh;
        }
        outcome
    }

    async fn in_time<T>(
        &self,
        request: impl Future<Output = clickhouse::error::Result<T>>,
    ) -> Result<T, Failure> {
        let Account { endpoint, password, timeout, .. } = &self.account;
        let (text, is_permanent) = match tokio::time::timeout(*timeout, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(clickhouse::error::Error::BadResponse(text))) => {
                (text.clone(), is_permanent(&text))
            }
            Ok(Err(error)) => (anyhow::Error::new(error).root_cause().to_string(), false),
            Err(_) => {
                self.timed_out.store(true, Relaxed);
                (format!("no answer in {timeout:?}"), false)
            }
        };
        // A proxy's error page may repeat the request's headers.
        let text =
            password.as_ref().map_or(text.clone(), |password| text.replace(password, "[password]"));
        Err(Failure {
            error: anyhow!("{endpoint}: {}", text.chars().take(600).collect::<String>()),
            is_permanent,
        })
    }

    /// `blocks` are alike.
    pub(super) async fn insert(&self, blocks: &[Block], token: &str) -> Result<(), Failure> {
        let Block { table, retracted, .. } = blocks[0];
        let names = table
            .columns
            .iter()
            .map(|it| it.name)
            .filter(|name| !retracted || table.key.contains(name));
        let names: Vec<_> = names.chain(retracted.then_some(RETRACTED)).collect();
        let sql = format!(
            "INSERT INTO {}.{} ({}) FORMAT Native",
            quoted(&self.account.database),
            table.name,
            names.join(", ")
        );
        let client = self.client.clone().with_database(&self.account.database);
        let mut insert = client.insert_formatted_with(sql);
        for (name, value) in [
            ("decompress", "1"),
            ("insert_deduplication_token", token),
            ("max_partitions_per_insert_block", "0"),
            // Each of these would otherwise let the server acknowledge rows that it has not stored.
            ("async_insert", "0"),
            ("distributed_foreground_insert", "1"),
            ("input_format_skip_unknown_fields", "0"),
        ] {
            insert = insert.with_setting(name, value);
        }
        self.in_time(async {
            for block in blocks {
                insert.send(block.bytes.clone()).await?;
            }
            insert.end().await
        })
        .await
    }

    /// The answer as tab-separated text.
    pub fn query(&self, sql: &str) -> anyhow::Result<String> {
        self.fetch(sql, "TabSeparated")
    }

    fn fetch(&self, sql: &str, format: &str) -> anyhow::Result<String> {
        let answer =
            self.run(self.in_time(async {
                self.client.query_raw(sql).fetch_bytes(format)?.collect().await
            }));
        Ok(String::from_utf8_lossy(&answer.map_err(|failure| failure.error)?).into())
    }

    pub fn execute(&self, sql: &str) -> anyhow::Result<()> {
        self.run(self.in_time(self.client.query_raw(sql).execute()))
            .map_err(|failure| failure.error)
    }

    /// The database's tables, as far as this account may see them.
    pub fn describe(&self) -> anyhow::Result<Vec<Existing>> {
        let sql = format!(
            "SELECT t.name, t.engine_full, t.sorting_key, c.name, c.type, c.default_kind, c.default_expression \
             FROM (SELECT name, engine_full, sorting_key FROM system.tables WHERE database = {0}) AS t \
             INNER JOIN (SELECT table, name, type, default_kind, default_expression, position \
             FROM system.columns WHERE database = {0}) AS c ON c.table = t.name ORDER BY t.name, c.position",
            literal(&self.account.database)
        );
        let mut tables = Vec::<Existing>::new();
        for line in self.fetch(&sql, "JSONCompactEachRow")?.lines() {
            let [table, engine_full, sorting_key, name, sql_type, default_kind, default_expression]: [String; 7] =
                serde_json::from_str(line).map_err(|_| anyhow!("{} does not answer as ClickHouse does", self.account.endpoint))?;
            if tables.last().is_none_or(|it| it.name != table) {
                tables.push(Existing {
                    name: table,
                    engine_full,
                    sorting_key,
                    columns: Vec::new(),
                });
            }
            let columns = &mut tables.last_mut().expect("just pushed").columns;
            columns.push(ExistingColumn { name, sql_type, default_kind, default_expression });
        }
        Ok(tables)
    }
}

/// `text` is the server's exception, or else the HTTP status.
fn is_permanent(text: &str) -> bool {
    let number =
        |text: &str| text.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u32>().ok();
    match text.strip_prefix("Code: ") {
        Some(rest) => number(rest).is_some_and(|code| PERMANENT_CODES.contains(&code)),
        None => number(text)
            .is_some_and(|status| (300..500).contains(&status) && !matches!(status, 408 | 429)),
    }
}
