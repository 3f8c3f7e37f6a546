//! `--from`, `--to` and `--feed`.

use anyhow::ensure;
use dz_query::Scope;
use dz_storage::{Window, format_time, parse_time};

#[derive(clap::Args, Default)]
pub struct Narrowing {
    /// Only what was received from this time on: RFC 3339, or Unix nanoseconds
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from: Option<u64>,
    /// Only what was received before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to: Option<u64>,
    /// Only this feed: its name in the recorder's config, or a kind such as top-of-book or mbp
    #[arg(long, value_name = "NAME")]
    feed: Option<String>,
}

impl Narrowing {
    pub fn window(&self) -> Window {
        Window { from_ns: self.from.unwrap_or(0), to_ns: self.to.unwrap_or(u64::MAX) }
    }

    /// The options that were given.
    pub fn words(&self) -> impl Iterator<Item = String> {
        (self.from.iter().map(|it| format!("--from {}", format_time(*it))))
            .chain(self.to.iter().map(|it| format!("--to {}", format_time(*it))))
            .chain(self.feed.iter().map(|it| format!("--feed {it}")))
    }

    pub fn scope(&self) -> anyhow::Result<Scope> {
        let window @ Window { from_ns, to_ns } = self.window();
        let [from, to] = [from_ns, to_ns].map(format_time);
        ensure!(from_ns < to_ns, "--to ({to}) must be later than --from ({from})");
        Ok(Scope { window, feed: self.feed.clone() })
    }
}
