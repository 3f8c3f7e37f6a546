//! `--from`, `--to` and `--feed`.

use std::collections::BTreeSet;

use anyhow::ensure;
use dz_storage::{Context, Recording, Window, format_time, parse_time};

use super::{Inputs, Problems};
use crate::commands::sizing::parse_feed;
use crate::text::series;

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

    /// The feed's recordings, with only the files that may have packets in the window.
    pub fn overlapping(
        &self,
        inputs: &Inputs,
        problems: &Problems,
    ) -> anyhow::Result<Vec<Recording>> {
        let mut recordings = self.find(inputs, Context::Declared, problems)?;
        recordings.iter_mut().for_each(|it| it.inputs.retain(|it| it.overlaps(self.window())));
        Ok(recordings)
    }

    /// The feed's recordings, with the objects in the window and those that `context` adds.
    pub fn find(
        &self,
        inputs: &Inputs,
        context: Context,
        problems: &Problems,
    ) -> anyhow::Result<Vec<Recording>> {
        let window @ Window { from_ns, to_ns } = self.window();
        let [from, to] = [from_ns, to_ns].map(format_time);
        ensure!(from_ns < to_ns, "--to ({to}) must be later than --from ({from})");
        let mut recordings = inputs.find_around(window, context, problems);
        let Some(wanted) = self.feed.as_deref().map(str::trim) else { return Ok(recordings) };

        let (kind, names) = (parse_feed(wanted).ok(), recordings.iter().flat_map(|it| &it.feed));
        let names: BTreeSet<_> = names.cloned().collect();
        // Sites need not spell one feed alike.
        let is_named =
            |name: &String| name == wanted || (kind.is_some() && parse_feed(name).ok() == kind);
        let any_named = names.iter().any(is_named);
        ensure!(
            any_named || kind.is_some() || recordings.is_empty(),
            "no input is of the feed {wanted:?}; {}",
            match names.is_empty() {
                true =>
                    "give a kind, such as top-of-book, market-by-price or market-by-order".into(),
                false => format!("they are of {}", series(&names)),
            }
        );
        recordings.retain_mut(|recording| match &recording.feed {
            Some(name) if any_named => is_named(name),
            _ => {
                recording.only = kind;
                kind.is_some()
            }
        });
        Ok(recordings)
    }
}
