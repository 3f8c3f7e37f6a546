//! Inline mode's spool: one feed's windows of rows, kept until the sink has them.
//!
//! A window is one file: sections, each after its length, and then the SHA-256 of all that. The
//! first section is its [`Head`], and the rest are the caller's.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use fs_err as fs;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::durable;

const SUFFIX: &str = ".dzw";
const STATE: &str = "state.dzs";
const TEMPORARY: &str = ".writing";
/// What a filesystem spends on a file is a multiple of this.
const BLOCK: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub object_key: String,
    pub start_ns: u64,
    /// Rises with each window, across runs and whatever the clock does.
    pub ordinal: u64,
}

impl Head {
    fn file_name(&self) -> String {
        format!("window-{:020}-{:016x}{SUFFIX}", self.start_ns, self.ordinal)
    }
}

/// A window that is on disk.
#[derive(Clone, Debug)]
pub struct Window {
    pub path: PathBuf,
    pub ordinal: u64,
    pub start_ns: u64,
    pub bytes: u64,
}

impl Window {
    /// Fails with `InvalidData` if it is damaged.
    pub fn read(&self) -> io::Result<(Head, Vec<Vec<u8>>)> {
        read(&self.path)
    }
}

pub struct Spool {
    dir: PathBuf,
    pub budget: u64,
    /// By ordinal.
    windows: BTreeMap<u64, Window>,
    state_bytes: u64,
    next_ordinal: u64,
    pub evicted: u64,
}

/// The start time and the number in a window's name.
fn parse_name(name: &str) -> Option<(u64, u64)> {
    let (start, number) = name.strip_prefix("window-")?.split_once('-')?;
    (start.len() == 20 && number.len() == 16).then_some(())?;
    Some((start.parse().ok()?, u64::from_str_radix(number, 16).ok()?))
}

impl Spool {
    /// A window of the original recorder's in `dir`, if there is one. Those are directories.
    pub fn foreign_window(dir: &Path) -> io::Result<Option<PathBuf>> {
        let entries = durable::if_present(fs::read_dir(dir))?.into_iter().flatten().flatten();
        let mut windows =
            entries.filter(|it| it.file_name().to_str().and_then(parse_name).is_some());
        Ok(windows.next().map(|entry| entry.path()))
    }

    /// Adopts what an earlier run left. Also returns the state that its last window was stored with.
    pub fn open(dir: &Path, budget: u64) -> io::Result<(Self, Option<Vec<u8>>)> {
        let made = durable::if_room(fs::create_dir_all(dir))?;
        durable::remove(&dir.join(TEMPORARY))?;
        let mut windows = BTreeMap::new();
        for entry in made.map(|()| fs::read_dir(dir)).transpose()?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let Some((start_ns, ordinal)) = name.strip_suffix(SUFFIX).and_then(parse_name) else {
                continue;
            };
            let bytes = entry.metadata()?.len().next_multiple_of(BLOCK);
            windows.insert(ordinal, Window { path: entry.path(), ordinal, start_ns, bytes });
        }
        // A crash can come between a window and the copy of its state that outlives it.
        let copies = windows
            .values()
            .next_back()
            .map(|it| it.path.clone())
            .into_iter()
            .chain([dir.join(STATE)]);
        let latest =
            copies.filter_map(|path| read(&path).ok()).max_by_key(|(head, _)| head.ordinal);
        let ordinals = windows.keys().copied().chain(latest.as_ref().map(|(head, _)| head.ordinal));
        let next_ordinal = ordinals.max().map_or(0, |last| last.saturating_add(1));
        let state_bytes =
            fs::metadata(dir.join(STATE)).map_or(0, |it| it.len().next_multiple_of(BLOCK));
        let spool =
            Self { dir: dir.into(), budget, windows, state_bytes, next_ordinal, evicted: 0 };
        Ok((spool, latest.and_then(|(_, sections)| sections.into_iter().next())))
    }

    /// Oldest first.
    pub fn windows(&self) -> impl ExactSizeIterator<Item = &Window> {
        self.windows.values()
    }

    /// Of everything that it has on disk.
    pub fn bytes(&self) -> u64 {
        self.state_bytes + self.windows().map(|window| window.bytes).sum::<u64>()
    }

    /// Stores a window whose first section is the state that it leaves. To make room it evicts the
    /// oldest, and those that `goes_last` picks only when no other is left.
    pub fn store(
        &mut self,
        object_key: &str,
        start_ns: u64,
        sections: &[Vec<u8>],
        goes_last: impl Fn(&Window) -> bool,
    ) -> io::Result<()> {
        let head = Head { object_key: object_key.into(), start_ns, ordinal: self.next_ordinal };
        self.next_ordinal = self.next_ordinal.saturating_add(1);
        fs::create_dir_all(&self.dir)?;
        let (file, state) =
            (encode(&head, sections)?, encode(&head, &sections[..sections.len().min(1)])?);
        let [bytes, state_bytes] =
            [&file, &state].map(|it| (it.len() as u64).next_multiple_of(BLOCK));
        // The new state is written before the old one goes.
        let fits = bytes + state_bytes + self.state_bytes <= self.budget;
        let mut victims: Vec<_> = self.windows().map(|it| (goes_last(it), it.ordinal)).collect();
        victims.sort_unstable();
        let (mut used, mut stuck) = (self.bytes(), Ok(()));
        for (_, ordinal) in victims {
            if !fits || used + bytes + state_bytes <= self.budget {
                break;
            }
            // One that cannot be deleted still counts, and must not shield the next.
            match self.remove(ordinal) {
                Ok(freed) => (used, self.evicted) = (used - freed, self.evicted + 1),
                Err(error) => stuck = Err(error),
            }
        }

        let (temporary, path) = (self.dir.join(TEMPORARY), self.dir.join(head.file_name()));
        if used + bytes + state_bytes <= self.budget {
            let written = durable::write(&temporary, &path, &file);
            // It may be there although its directory could not be synced.
            if path.exists() {
                self.windows
                    .insert(head.ordinal, Window { path, ordinal: head.ordinal, start_ns, bytes });
            }
            written?;
        } else {
            self.evicted += 1;
        }
        if self.bytes() + state_bytes <= self.budget {
            durable::write(&temporary, &self.dir.join(STATE), &state)?;
            self.state_bytes = state_bytes;
        }
        stuck
    }

    /// Whether the window last given to [`Self::store`] is on disk, whatever that returned.
    pub fn holds_latest(&self) -> bool {
        self.windows.contains_key(&self.next_ordinal.wrapping_sub(1))
    }

    /// Returns the bytes that this frees.
    pub fn remove(&mut self, ordinal: u64) -> io::Result<u64> {
        self.windows.get(&ordinal).map(|window| durable::remove(&window.path)).transpose()?;
        Ok(self.windows.remove(&ordinal).map_or(0, |window| window.bytes))
    }
}

fn encode(head: &Head, sections: &[Vec<u8>]) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    for section in [&durable::pack(head)?].into_iter().chain(sections) {
        out.extend((section.len() as u64).to_le_bytes());
        out.extend(section);
    }
    out.extend(Sha256::digest(&out));
    Ok(out)
}

fn read(path: &Path) -> io::Result<(Head, Vec<Vec<u8>>)> {
    let damaged = || {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("{}: its digest does not match", path.display()),
        )
    };
    let file = fs::read(path)?;
    let sound = file
        .split_last_chunk::<32>()
        .filter(|(body, digest)| Sha256::digest(body)[..] == digest[..]);
    let (mut rest, mut sections) = (sound.ok_or_else(damaged)?.0, Vec::new());
    while let Some((len, tail)) = rest.split_first_chunk() {
        let (section, tail) =
            tail.split_at_checked(u64::from_le_bytes(*len) as usize).ok_or_else(damaged)?;
        sections.push(section.to_vec());
        rest = tail;
    }
    let head = durable::unpack(sections.first().ok_or_else(damaged)?)?;
    Ok((head, sections.split_off(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(spool: &mut Spool, state: u8, goes_last: u64) -> io::Result<()> {
        spool.store("key", 5, &[vec![state], vec![0; 5000]], |it| it.ordinal == goes_last)
    }

    fn ordinals(spool: &Spool) -> Vec<u64> {
        spool.windows().map(|it| it.ordinal).collect()
    }

    #[test]
    fn the_budget_covers_the_disk_and_spares_a_window_that_only_owes_its_entry() {
        let dir = tempfile::tempdir().unwrap();
        let (mut spool, _) = Spool::open(dir.path(), 8 * BLOCK).unwrap();
        for state in 0..6 {
            store(&mut spool, state, 0).unwrap();
            let files =
                fs::read_dir(dir.path()).unwrap().map(|it| it.unwrap().metadata().unwrap().len());
            assert_eq!(files.map(|len| len.next_multiple_of(BLOCK)).sum::<u64>(), spool.bytes());
        }
        assert_eq!((ordinals(&spool), spool.evicted), (vec![0, 4, 5], 3));
        spool.store("huge", 5, &[vec![], vec![0; 1 << 20]], |_| false).unwrap();
        assert_eq!((ordinals(&spool), spool.evicted), (vec![0, 4, 5], 4));
        assert!(!spool.holds_latest());
    }

    #[test]
    fn a_window_that_cannot_be_deleted_or_written_hides_no_bytes() {
        let dir = tempfile::tempdir().unwrap();
        let (mut spool, _) = Spool::open(dir.path(), 8 * BLOCK).unwrap();
        (0..3).for_each(|state| store(&mut spool, state, 9).unwrap());
        let stuck = spool.windows[&0].path.clone();
        fs::remove_file(&stuck).and_then(|()| fs::create_dir(&stuck)).unwrap();
        assert!(store(&mut spool, 3, 9).is_err() && spool.holds_latest());
        assert_eq!(ordinals(&spool), [0, 2, 3]);

        fs::remove_dir(&stuck).unwrap();
        fs::create_dir(
            dir.path()
                .join(Head { object_key: String::new(), start_ns: 5, ordinal: 4 }.file_name()),
        )
        .unwrap();
        assert!(store(&mut spool, 4, 9).is_err() && !dir.path().join(TEMPORARY).exists());
    }

    #[test]
    fn the_latest_state_survives_a_crash_before_its_copy_and_the_removal_of_its_window() {
        let dir = tempfile::tempdir().unwrap();
        let reopen = || Spool::open(dir.path(), 1 << 20).unwrap();
        let mut spool = reopen().0;
        store(&mut spool, 1, 9).unwrap();
        let earlier = fs::read(dir.path().join(STATE)).unwrap();
        store(&mut spool, 2, 9).unwrap();
        fs::write(dir.path().join(STATE), earlier).unwrap();
        let (mut spool, state) = reopen();
        assert_eq!(state, Some(vec![2]));
        store(&mut spool, 3, 9).unwrap();
        (0..3).for_each(|ordinal| _ = spool.remove(ordinal).unwrap());
        assert_eq!((reopen().1, reopen().0.next_ordinal), (Some(vec![3]), 3));
    }
}
