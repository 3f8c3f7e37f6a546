//! Time ranges whose objects are kept from eviction. Each is a file, so a hold needs no
//! running recorder and outlives one.

use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::{Completed, FeedDirs};
use crate::{Stem, durable, is_directory_name};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// Unix nanoseconds, both included.
    pub from_ns: u64,
    pub to_ns: u64,
    /// Unset holds every feed.
    pub feed: Option<String>,
}

impl Hold {
    pub fn id(&self) -> String {
        let feed = self.feed.as_ref().map(|feed| format!("-{feed}")).unwrap_or_default();
        format!("{}-{}{feed}", self.from_ns, self.to_ns)
    }

    pub fn covers(&self, feed: &str, (start_ns, end_ns): (u64, u64)) -> bool {
        self.feed.as_ref().is_none_or(|held| held == feed)
            && start_ns <= self.to_ns
            && self.from_ns <= end_ns
    }
}

/// The holds of one staging directory.
#[derive(Clone, Debug)]
pub struct Holds {
    dir: PathBuf,
}

impl Holds {
    pub fn new(staging_dir: &Path) -> Self {
        // No feed can have this name.
        Self { dir: staging_dir.join("+holds") }
    }

    /// Fails on a hold that cannot be read, rather than let its objects go.
    pub fn list(&self) -> io::Result<Vec<Hold>> {
        let mut holds = Vec::new();
        for entry in durable::if_present(fs::read_dir(&self.dir))?.into_iter().flatten() {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "json") {
                holds.extend(durable::if_present(durable::read_json::<Hold>(&path))?);
            }
        }
        holds.sort_by_key(|hold| hold.from_ns);
        Ok(holds)
    }

    /// Places `hold`, unless all holds would then keep more than half of `budget`. Returns how
    /// many objects and bytes it keeps now.
    pub fn place(
        &self,
        hold: &Hold,
        feeds: &[(String, FeedDirs)],
        budget: u64,
    ) -> io::Result<(u64, u64)> {
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        if hold.from_ns > hold.to_ns {
            return refuse("the hold ends before it starts; swap from and to".into());
        }
        if let Some(feed) =
            hold.feed.as_ref().filter(|it| feeds.iter().all(|(feed, _)| feed != *it))
        {
            return refuse(format!("no feed {feed:?} is configured"));
        }
        let others = self.list()?;
        let (mut objects, mut bytes, mut all_bytes) = (0, 0, 0);
        for (feed, dirs) in feeds {
            let mut completed = Completed::of_kind(dirs.kind);
            durable::if_present(completed.refresh(&dirs.completed))?;
            for (Stem { start_ns, end_ns, .. }, size) in completed.objects {
                let covers = |hold: &Hold| hold.covers(feed, (start_ns, end_ns));
                all_bytes += if covers(hold) || others.iter().any(covers) { size } else { 0 };
                if covers(hold) {
                    (objects, bytes) = (objects + 1, bytes + size);
                }
            }
        }
        if all_bytes > budget / 2 {
            return refuse(format!(
                "holds would keep {all_bytes} bytes, and may use only half of archive.staging_max \
                 ({}); narrow the range, release another hold, or copy the objects elsewhere",
                budget / 2
            ));
        }
        fs::create_dir_all(&self.dir)?;
        let path = |extension| self.dir.join(format!("{}.{extension}", hold.id()));
        durable::write_json(&path("tmp"), &path("json"), hold)?;
        Ok((objects, bytes))
    }

    /// False if there is no such hold.
    pub fn release(&self, id: &str) -> io::Result<bool> {
        Ok(is_directory_name(id) && durable::remove(&self.dir.join(format!("{id}.json")))?)
    }
}
