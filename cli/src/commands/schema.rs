//! `dz-recorder schema`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use dz_schemas::ddl::Target;
use dz_schemas::plan::plan;
use dz_sinks::clickhouse::{Account, Server};
use serde::Deserialize;

use crate::config::Document;
use crate::config::destination::{ClickHouseConfig, endpoint_problem, password};

/// Copying a table takes as long as it is large.
const STATEMENT_LIMIT: Duration = Duration::from_secs(86_400);

/// Print the ClickHouse schema, or create or upgrade it on a server
#[derive(clap::Args)]
#[command(
    after_help = "The password is read from the file that DZ_LOADER_CLICKHOUSE_PASSWORD_FILE names.

Examples:
  dz-recorder schema print
  dz-recorder schema print --accounts
  dz-recorder schema apply --endpoint http://127.0.0.1:8123 --dry-run
  dz-recorder schema apply --config loader.toml --user admin"
)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// [default: recorder]
    #[arg(long, global = true, value_name = "NAME")]
    database: Option<String>,
    /// Replicated and distributed tables, on this cluster
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the SQL that creates the tables and views
    Print {
        /// Print the SQL for the loader's and the reader's accounts instead
        #[arg(long)]
        accounts: bool,
    },
    /// Print what the database lacks, then bring it up to date, keeping every row and TTL
    Apply {
        /// The server's HTTP address
        #[arg(long, value_name = "URL", required_unless_present = "config")]
        endpoint: Option<String>,
        /// Take the endpoint, database and user from this file's [clickhouse] table
        #[arg(long, value_name = "PATH")]
        config: Option<PathBuf>,
        /// An account that may create and alter tables [default: default]
        #[arg(long)]
        user: Option<String>,
        /// Only print the plan
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Deserialize)]
struct AnyFile {
    clickhouse: ClickHouseConfig,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let file = match &self.action {
            Action::Apply { config: Some(path), .. } => {
                Document::read::<AnyFile>(path)?.1.clickhouse
            }
            _ => ClickHouseConfig::default(),
        };
        let database = self
            .database
            .or(Some(file.database))
            .filter(|it| !it.is_empty())
            .unwrap_or("recorder".into());
        let target = Target { database: database.clone(), cluster: self.cluster };
        let (endpoint, user, dry_run) = match self.action {
            Action::Print { accounts: true } => return print(&target.accounts()),
            Action::Print { .. } => return print(&plan(&target, &[]).map_err(|why| anyhow!(why))?),
            Action::Apply { endpoint, user, dry_run, .. } => {
                (endpoint.unwrap_or(file.endpoint), user.unwrap_or(file.user), dry_run)
            }
        };
        if let Some(why) = endpoint_problem(&endpoint) {
            bail!("the endpoint {why}");
        }
        let account = Account {
            endpoint,
            database,
            user,
            password: password()?,
            timeout: Duration::from_secs(30),
        };
        let existing = Server::new(account.clone())?.describe()?;
        let statements = plan(&target, &existing).map_err(|why| anyhow!(why))?;
        // A reader that went away must not pass for a schema that was applied.
        print(&statements).map_err(|error| anyhow!("nothing was applied: {error}"))?;
        if !dry_run {
            let server = Server::new(Account { timeout: STATEMENT_LIMIT, ..account })?;
            for sql in &statements {
                let first = sql.lines().find(|line| !line.starts_with("--")).unwrap_or_default();
                server.execute(sql).with_context(|| {
                    format!("stopped at `{first}`; run this again to go on from there")
                })?;
            }
            crate::text::say(&format!("dz-recorder: applied {} statements", statements.len()));
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn print(statements: &[String]) -> anyhow::Result<ExitCode> {
    let mut out = crate::text::stdout();
    writeln!(out, "{};", statements.join(";\n\n"))?;
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
