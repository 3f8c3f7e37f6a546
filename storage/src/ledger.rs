//! The record of which objects are loaded: a line of JSON for each, and beside it a receipt.
//!
//! The original recorder's lines are read as they are. They have no receipt.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};

use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::durable;

/// Far above one of the original's lines, with every instance that it can list.
const LINE_MAX: u64 = 16 << 20;

/// An object's place among its feed's: see [`crate::Input::order`].
pub type Order = (u64, u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub object_key: String,
    pub object_sha256: String,
    #[serde(default)]
    pub loaded_at_ns: u64,
    #[serde(default)]
    pub feed: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub derived: Option<Derived>,
    /// What else the line held, such as the original's trailer.
    #[serde(flatten)]
    pub rest: serde_json::Map<String, serde_json::Value>,
}

/// How an object was derived, which says whether it needs to be again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Derived {
    pub order: Order,
    /// Digests of the state that it was derived from and of the state that it left.
    pub from_state: String,
    pub state: String,
    /// What was derived besides the transport tables.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub recipe: String,
    /// The name of its receipt.
    pub receipt: String,
}

impl Entry {
    pub fn new(object_key: &str, object_sha256: &str, feed: &str) -> Self {
        let [object_key, object_sha256, feed] = [object_key, object_sha256, feed].map(Into::into);
        Self { object_key, object_sha256, feed, ..Default::default() }
    }

    pub fn id(&self) -> (String, String) {
        (self.object_key.clone(), self.object_sha256.to_ascii_lowercase())
    }
}

/// A ledger's entries in memory. The last to be inserted at a place in a feed's chain holds it.
#[derive(Default)]
pub struct Index {
    entries: HashMap<(String, String), Entry>,
    /// Each feed's derived entries, in order.
    chains: HashMap<String, BTreeMap<Order, (String, String)>>,
}

impl Index {
    pub fn insert(&mut self, entry: Entry) {
        if let Some(derived) = &entry.derived {
            self.chains.entry(entry.feed.clone()).or_default().insert(derived.order, entry.id());
        }
        self.entries.insert(entry.id(), entry);
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn get(&self, object_key: &str, sha256: &str) -> Option<&Entry> {
        self.entries.get(&(object_key.into(), sha256.to_ascii_lowercase()))
    }

    /// The feed's derived entries whose places are in `range`, in order.
    pub fn chain(
        &self,
        feed: &str,
        range: impl std::ops::RangeBounds<Order>,
    ) -> impl DoubleEndedIterator<Item = &Entry> {
        let ids = self.chains.get(feed).map(|chain| chain.range(range));
        ids.into_iter().flatten().filter_map(|(_, id)| self.entries.get(id))
    }
}

pub struct Ledger {
    path: PathBuf,
    /// Unset while the disk has had no room for a new ledger.
    handles: Option<Handles>,
    index: Index,
    /// In the file, superseded and unreadable ones included.
    lines: usize,
    /// The file may end inside a line.
    torn: bool,
}

impl std::ops::Deref for Ledger {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.index
    }
}

struct Handles {
    file: fs::File,
    _lock: std::fs::File,
}

impl Handles {
    fn open(path: &Path) -> io::Result<Self> {
        let receipts = receipts_dir(path);
        fs::create_dir_all(&receipts)?;
        let lock = std::fs::File::from(fs::File::open(&receipts)?);
        lock.try_lock().map_err(|_| {
            io::Error::other(format!("another process is using the ledger {}", path.display()))
        })?;
        let file = fs::OpenOptions::new().create(true).append(true).open(path)?;
        durable::sync_dir(std::path::absolute(path)?.parent().unwrap_or(path))?;
        Ok(Self { file, _lock: lock })
    }
}

impl Ledger {
    /// Creates it if need be. Refuses if another process has it open.
    pub fn open(path: &Path) -> io::Result<Self> {
        let handles = durable::if_room(Handles::open(path))?;
        let index = Index::default();
        let mut ledger = Self { path: path.into(), handles, index, lines: 0, torn: false };
        let Some(file) = durable::if_present(fs::File::open(path))? else { return Ok(ledger) };
        let (mut file, mut line) = (io::BufReader::new(file), Vec::new());
        while file.by_ref().take(LINE_MAX).read_until(b'\n', &mut line)? > 0 {
            (ledger.lines, ledger.torn) = (ledger.lines + 1, !line.ends_with(b"\n"));
            if line.len() as u64 == LINE_MAX {
                let place = format!("{}:{}", path.display(), ledger.lines);
                return Err(io::Error::other(format!("{place}: over 16 MiB; is it a ledger?")));
            }
            let text = String::from_utf8_lossy(&line);
            let entry = serde_json::from_str(text.trim_start_matches('\u{FEFF}'));
            entry.into_iter().for_each(|entry| ledger.index.insert(entry));
            line.clear();
        }
        Ok(ledger)
    }

    fn file(&mut self) -> io::Result<&mut fs::File> {
        let handles = self.handles.take().map_or_else(|| Handles::open(&self.path), Ok)?;
        Ok(&mut self.handles.insert(handles).file)
    }

    /// Returns once the lines are durable. Their receipts must be written first.
    pub fn append(&mut self, entries: &[Entry]) -> io::Result<()> {
        self.file()?;
        durable::sync_dir(&receipts_dir(&self.path))?;
        let lead = if std::mem::replace(&mut self.torn, true) { "\n" } else { "" };
        self.file()?.write_all(&[lead.as_bytes(), &lines(entries)?].concat())?;
        self.file()?.sync_data()?;
        (self.torn, self.lines) = (false, self.lines + entries.len());
        entries.iter().for_each(|entry| self.index.insert(entry.clone()));
        Ok(())
    }

    /// Drops the entries that `keep` does not want.
    pub fn compact(&mut self, keep: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let mut kept: Vec<_> = self.entries().filter(|entry| keep(entry)).collect();
        if kept.len() == self.lines || self.handles.is_none() {
            return Ok(());
        }
        kept.sort_by_key(|entry| (entry.loaded_at_ns, &entry.object_key));
        let kept: Vec<_> = kept.into_iter().cloned().collect();
        durable::write(&self.path.with_added_extension("compacting"), &self.path, &lines(&kept)?)?;
        *self.file()? = fs::OpenOptions::new().append(true).open(&self.path)?;
        (self.index, self.lines, self.torn) = (Index::default(), kept.len(), false);
        kept.into_iter().for_each(|entry| self.index.insert(entry));
        Ok(())
    }

    pub fn receipts(&self) -> Receipts {
        Receipts(receipts_dir(&self.path))
    }
}

fn lines(entries: &[Entry]) -> io::Result<Vec<u8>> {
    entries.iter().try_fold(Vec::new(), |mut out, entry| {
        serde_json::to_writer(&mut out, entry)?;
        out.push(b'\n');
        Ok(out)
    })
}

fn receipts_dir(ledger: &Path) -> PathBuf {
    ledger.with_added_extension("receipts")
}

/// The files that go with a ledger's lines.
#[derive(Clone, Debug)]
pub struct Receipts(PathBuf);

impl Receipts {
    pub fn path(&self, name: &str) -> PathBuf {
        // A name comes from a line that anyone may have edited.
        self.0.join(name.replace('/', "_"))
    }

    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        durable::if_present(fs::read(self.path(name)))
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        durable::write(&self.path(&format!("{name}.tmp")), &self.path(name), bytes)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        durable::if_present(fs::read_dir(&self.0))?
            .into_iter()
            .flatten()
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into()))
            .collect()
    }
}
