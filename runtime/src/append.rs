//! Appends to a new file from an actor on a core, without ever blocking it.
//!
//! A failed or short write is repeated until it succeeds, so the file holds exactly what was
//! appended, and a bad disk shows up as bytes that stay unwritten.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::disk::{self, Creation, File, Operation};
pub use crate::disk::{Piece, next_completion};

const RETRY_AFTER: Duration = Duration::from_millis(100);
const SYNC_AFTER: Duration = Duration::from_millis(700);
/// Of writes that fail for another reason than want of space.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);
const STALLED_AFTER: Duration = Duration::from_secs(2);
const PIECES_PER_WRITE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// Through the page cache, one write at a time, so that a kill leaves no hole.
    Buffered,
    /// Past it, where the filesystem and the device allow. Pieces are whole, aligned pages.
    Direct,
}

/// Why a file takes no more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lost {
    #[error("it was deleted")]
    Deleted,
    /// The kernel reports that once, and then calls the pages clean.
    #[error("it could not be synced: {}", io::Error::from_raw_os_error(*.0))]
    Sync(i32),
    #[error("writing keeps failing: {}", io::Error::from_raw_os_error(*.0))]
    Write(i32),
}

/// An error that is holding the file up.
#[derive(Clone, Copy, Debug)]
pub struct Failing {
    pub errno: i32,
    since: Instant,
}

struct Write {
    pieces: Vec<Piece>,
    offset: u64,
    len: usize,
    mark: u64,
    step: Step,
}

enum Step {
    Queued,
    Started(Operation, Caching),
    Done,
}

enum Opening {
    Due,
    Started(Creation),
    Open(Arc<File>),
}

/// Each holds the mark that is being made durable.
enum Syncing {
    No,
    Data(Operation, u64),
    /// A deleted file can still be written and synced.
    Name(Operation, u64),
}

pub struct Appender {
    path: Arc<CStr>,
    caching: Caching,
    opening: Opening,
    writes: VecDeque<Write>,
    len: u64,
    written_mark: u64,
    synced_mark: u64,
    unsynced_since: Option<Instant>,
    syncing: Syncing,
    is_finished: bool,
    failures: u64,
    failing: Option<Failing>,
    retry_at: Option<Instant>,
    /// When something last became durable, or all was.
    moved_at: Instant,
    lost: Option<Lost>,
}

impl Appender {
    /// Nothing happens until [`Self::pump`].
    pub fn create(path: &Path, caching: Caching, now: Instant) -> io::Result<Self> {
        Ok(Self {
            path: CString::new(path.as_os_str().as_bytes())?.into(),
            caching,
            opening: Opening::Due,
            writes: VecDeque::new(),
            len: 0,
            written_mark: 0,
            synced_mark: 0,
            unsynced_since: None,
            syncing: Syncing::No,
            is_finished: false,
            failures: 0,
            failing: None,
            retry_at: None,
            moved_at: now,
            lost: None,
        })
    }

    /// `mark` is the caller's name for the place after `piece`.
    pub fn append(&mut self, piece: Piece, mark: u64) {
        let len = (*piece).as_ref().len();
        match self.writes.back_mut() {
            Some(last @ Write { step: Step::Queued, .. })
                if last.pieces.len() < PIECES_PER_WRITE =>
            {
                last.pieces.push(piece);
                (last.len, last.mark) = (last.len + len, mark);
            }
            _ => {
                let (pieces, offset) = (vec![piece], self.len);
                self.writes.push_back(Write { pieces, offset, len, mark, step: Step::Queued });
            }
        }
        self.len += len as u64;
    }

    /// From here on, what is written is synced at once.
    pub fn finish(&mut self) {
        self.is_finished = true;
    }

    /// Of the latest piece that would survive a kill, along with all before it.
    pub fn written_mark(&self) -> u64 {
        self.written_mark
    }

    /// Likewise for a power cut.
    pub fn synced_mark(&self) -> u64 {
        self.synced_mark
    }

    pub fn unwritten_bytes(&self) -> u64 {
        self.writes.front().map_or(0, |first| self.len - first.offset)
    }

    pub fn is_durable(&self) -> bool {
        self.writes.is_empty()
            && self.unsynced_since.is_none()
            && matches!(self.syncing, Syncing::No)
            && self.lost.is_none()
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        !self.is_durable() && now > self.moved_at + STALLED_AFTER
    }

    pub fn failing(&self) -> Option<Failing> {
        self.failing
    }

    /// Of attempts to create, write or sync, since the last call.
    pub fn take_failures(&mut self) -> u64 {
        std::mem::take(&mut self.failures)
    }

    pub fn lost(&self) -> Option<Lost> {
        self.lost
    }

    pub fn caching(&self) -> Caching {
        self.caching
    }

    /// When [`Self::pump`] is next due, unless [`next_completion`] comes first.
    pub fn deadline(&self) -> Option<Instant> {
        let sync_from = self.unsynced_since.filter(|_| matches!(self.syncing, Syncing::No));
        self.retry_at.into_iter().chain(sync_from.map(|since| since + SYNC_AFTER)).min()
    }

    /// Takes in what has completed, and starts what can be started.
    pub fn pump(&mut self, now: Instant) {
        if self.is_durable() {
            self.moved_at = now;
        } else if self.lost.is_none() {
            self.retry_at.take_if(|at| *at <= now);
            let Some(file) = self.open(now) else { return };
            self.collect_writes(&file, now);
            self.start_writes(&file);
            self.sync(&file, now);
        }
    }

    fn open(&mut self, now: Instant) -> Option<Arc<File>> {
        if let Opening::Started(creation) = &mut self.opening {
            self.opening = match creation.take()? {
                Ok(file) => Opening::Open(Arc::new(file)),
                Err(error) => {
                    self.failed(&error, now);
                    Opening::Due
                }
            };
        }
        match &self.opening {
            Opening::Open(file) => return Some(file.clone()),
            Opening::Due if self.retry_at.is_none() => {
                let flags = if self.caching == Caching::Direct { libc::O_DIRECT } else { 0 };
                self.opening = Opening::Started(File::create(&self.path, flags));
            }
            _ => {}
        }
        None
    }

    fn collect_writes(&mut self, file: &File, now: Instant) {
        for nth in 0..self.writes.len() {
            let write = &mut self.writes[nth];
            let Step::Started(operation, caching) = &write.step else { continue };
            let was_direct = *caching == Caching::Direct;
            let error = match operation.result() {
                None => continue,
                Some(Ok(len)) if len == write.len => {
                    write.step = Step::Done;
                    continue;
                }
                Some(Ok(_)) => io::Error::from_raw_os_error(libc::ENOSPC),
                Some(Err(error)) => error,
            };
            write.step = Step::Queued;
            // Several may be refused, and none of them is a failure.
            if was_direct && errno(&error) == libc::EINVAL {
                file.stop_direct_io();
                self.caching = Caching::Buffered;
                continue;
            }
            self.failed(&error, now);
            let lasts = self.failing.is_some_and(|it| now >= it.since + GIVE_UP_AFTER);
            let lacks_space =
                matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            if lasts && !lacks_space {
                self.lost = Some(Lost::Write(errno(&error)));
            }
        }
        while let Some(write) = self.writes.pop_front_if(|it| matches!(it.step, Step::Done)) {
            self.written_mark = write.mark;
            self.unsynced_since.get_or_insert(now);
            self.failing = None;
        }
    }

    fn failed(&mut self, error: &io::Error, now: Instant) {
        // The filesystem has no direct I/O, or the device's sectors are larger than a page.
        if errno(error) == libc::EINVAL && self.caching == Caching::Direct {
            self.caching = Caching::Buffered;
            return;
        }
        let since = self.failing.map_or(now, |it| it.since);
        self.failing = Some(Failing { errno: errno(error), since });
        self.failures += 1;
        self.retry_at = Some(now + RETRY_AFTER);
    }

    fn start_writes(&mut self, file: &Arc<File>) {
        let at_once = match self.caching {
            _ if self.retry_at.is_some() || self.lost.is_some() => 0,
            Caching::Direct if self.failing.is_none() => 4,
            _ => 1,
        };
        for write in self.writes.iter_mut().take(at_once) {
            if matches!(write.step, Step::Queued) {
                write.step = Step::Started(file.write(&write.pieces, write.offset), self.caching);
            }
        }
    }

    fn sync(&mut self, file: &Arc<File>, now: Instant) {
        match &self.syncing {
            Syncing::No => {}
            Syncing::Data(operation, mark) => match operation.result() {
                None => return,
                Some(Ok(_)) => {
                    return self.syncing = Syncing::Name(disk::look_up(&self.path), *mark);
                }
                Some(Err(error)) => return self.lose(Lost::Sync(errno(&error))),
            },
            Syncing::Name(operation, mark) => match operation.result() {
                None => return,
                Some(Err(error)) if errno(&error) == libc::ENOENT => {
                    return self.lose(Lost::Deleted);
                }
                Some(_) => {
                    (self.synced_mark, self.moved_at, self.syncing) = (*mark, now, Syncing::No);
                }
            },
        }
        let is_last = self.is_finished && self.writes.is_empty();
        if self.unsynced_since.take_if(|since| is_last || *since + SYNC_AFTER <= now).is_some() {
            self.syncing = Syncing::Data(file.sync_data(), self.written_mark);
        }
    }

    fn lose(&mut self, why: Lost) {
        self.failures += 1;
        self.lost = Some(why);
    }
}

fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EIO)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::supervisor::tests::on_a_core;
    use crate::{Buffer, executor};

    const PAGE: usize = 4096;

    struct Pages(Buffer);

    impl AsRef<[u8]> for Pages {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    fn pages(byte: u8, len: usize) -> Piece {
        let mut buffer = Buffer::many(1, len).unwrap().remove(0);
        buffer.fill(byte);
        Arc::new(Pages(buffer))
    }

    async fn pump_until(file: &mut Appender, done: impl Fn(&Appender) -> bool) {
        // A clock that leaps, so that retries and syncs are due at once.
        let mut now = file.deadline().unwrap_or_else(Instant::now);
        while !done(file) {
            now += Duration::from_secs(1);
            file.pump(now);
            executor::within(Duration::from_millis(1), next_completion()).await;
        }
    }

    fn create(path: &Path, caching: Caching) -> Appender {
        Appender::create(path, caching, Instant::now()).unwrap()
    }

    #[test]
    fn a_file_holds_what_was_appended_whether_or_not_it_can_be_written_directly() {
        on_a_core(async || {
            let dir = tempfile::tempdir().unwrap();
            // No device takes the second's lengths past the page cache.
            let cases = [(Caching::Direct, PAGE), (Caching::Direct, 7), (Caching::Buffered, 7)];
            for (nth, (caching, unit)) in cases.into_iter().enumerate() {
                let path = dir.path().join(nth.to_string());
                let (mut file, len) =
                    (create(&path, caching), |byte: u8| (1 + usize::from(byte) % 3) * unit);
                (0..80).for_each(|byte| file.append(pages(byte, len(byte)), byte.into()));
                pump_until(&mut file, Appender::is_durable).await;
                let expected = Vec::from_iter((0..80).flat_map(|byte| vec![byte; len(byte)]));
                assert!(std::fs::read(path).unwrap() == expected, "{nth}");
                assert_eq!((file.synced_mark(), file.unwritten_bytes()), (79, 0));
                assert_eq!(file.take_failures(), 0);
            }
        });
    }

    #[test]
    fn a_file_that_cannot_be_created_is_tried_until_it_can() {
        on_a_core(async || {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("later/a");
            let mut file = create(&path, Caching::Direct);
            file.append(pages(7, PAGE), 1);
            pump_until(&mut file, |file| file.failures >= 5).await;
            assert_eq!((file.failing().unwrap().errno, file.lost()), (libc::ENOENT, None));

            std::fs::create_dir(path.parent().unwrap()).unwrap();
            pump_until(&mut file, Appender::is_durable).await;
            assert_eq!(std::fs::read(path).unwrap(), [7; PAGE]);
            assert!(file.failing().is_none());
        });
    }

    #[test]
    fn nothing_is_durable_in_a_file_that_was_deleted_or_failed_to_sync() {
        on_a_core(async || {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("a");
            let mut file = create(&path, Caching::Buffered);
            file.append(pages(1, PAGE), 1);
            pump_until(&mut file, Appender::is_durable).await;
            std::fs::remove_file(path).unwrap();
            file.append(pages(2, PAGE), 2);
            pump_until(&mut file, |file| file.lost().is_some()).await;
            assert_eq!((file.lost(), file.synced_mark()), (Some(Lost::Deleted), 1));

            // This device takes writes, and refuses to be synced.
            let mut file = create("/dev/null".as_ref(), Caching::Buffered);
            file.append(pages(1, PAGE), 1);
            pump_until(&mut file, |file| file.lost().is_some()).await;
            assert_eq!((file.written_mark(), file.synced_mark(), file.is_durable()), (1, 0, false));
            assert_eq!(file.lost(), Some(Lost::Sync(libc::EINVAL)));
        });
    }
}
