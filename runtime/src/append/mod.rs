//! Appends to one file after another through io_uring, without ever blocking the caller.
//!
//! The caller fills an aligned region and queues it. A failed or short write is repeated until
//! it succeeds, so a file holds exactly what was queued, and a bad disk shows up as a lack of
//! free regions.
#![allow(unsafe_code)]

mod arena;

use std::collections::VecDeque;
use std::ffi::CString;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, squeue, types};
use memmap2::{Advice, MmapOptions, MmapRaw};

/// Of every write's offset and length. Suits `O_DIRECT` on any sector size.
pub const ALIGN: usize = 4096;
const WRITES_IN_FLIGHT: usize = 4;
const RETRY_AFTER: Duration = Duration::from_millis(100);
const SYNC_AFTER: Duration = Duration::from_millis(500);
const SYNC_ID: u64 = u64::MAX;

enum Work {
    Create(CString),
    Write {
        region: Range<usize>,
        offset: u64,
        mark: u64,
    },
    /// Syncs first.
    Close,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Queued,
    InFlight,
    Done,
}

/// What has come of the queued work.
#[derive(Debug, Default)]
pub struct Progress {
    /// The mark of the latest write that is durable along with all before it.
    pub synced_mark: u64,
    pub files_closed: u64,
    pub failures: u64,
    /// The error that is holding the queue up, and when it began.
    pub failing: Option<(io::Error, Instant)>,
    /// The filesystem refused `O_DIRECT`.
    pub buffered: bool,
}

pub struct Appender {
    ring: IoUring,
    memory: MmapRaw,
    region_lengths: Range<usize>,
    /// The region being filled, disjoint from every queued one. Empty if there is none.
    filling: Range<usize>,
    queue: VecDeque<(Work, Step)>,
    /// Room to sort the queued regions in.
    busy: Vec<Range<usize>>,
    /// The `user_data` of the queue's front; the rest count on from it.
    front_id: u64,
    in_flight: usize,
    file: Option<RawFd>,
    next_offset: u64,
    written_mark: u64,
    unsynced_since: Option<Instant>,
    /// The mark that the sync in flight will make durable.
    syncing: Option<u64>,
    retry_at: Option<Instant>,
    progress: Progress,
}

impl Appender {
    /// `capacity` and both ends of `region_lengths` are multiples of [`ALIGN`].
    pub fn new(capacity: usize, region_lengths: Range<usize>) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapOptions::new().len(capacity).map_anon()?);
        // Huge pages make a write one segment instead of hundreds. Only speed depends on it.
        let _ = memory.advise(Advice::HugePage);
        let ring = IoUring::new(2 * WRITES_IN_FLIGHT as u32)?;
        // The kernel's workers ignore this thread's affinity unless told, which needs Linux 5.14.
        let _ = ring.submitter().register_iowq_aff(&own_cpus());
        Ok(Self {
            ring,
            memory,
            region_lengths,
            filling: 0..0,
            queue: VecDeque::with_capacity(64),
            busy: Vec::with_capacity(64),
            front_id: 0,
            in_flight: 0,
            file: None,
            next_offset: 0,
            written_mark: 0,
            unsynced_since: None,
            syncing: None,
            retry_at: None,
            progress: Progress::default(),
        })
    }

    /// Makes a region current if none is. False if memory is full of unwritten data.
    pub fn claim(&mut self) -> bool {
        if self.filling.is_empty() {
            self.busy.clear();
            self.busy.extend(self.queue.iter().filter_map(|(work, _)| match work {
                Work::Write { region, .. } => Some(region.clone()),
                _ => None,
            }));
            let next = arena::next_region(self.memory.len(), &mut self.busy, &self.region_lengths);
            self.filling = next.unwrap_or(0..0);
        }
        !self.filling.is_empty()
    }

    /// The current region; empty if there is none.
    #[inline]
    pub fn region(&mut self) -> &mut [u8] {
        let Range { start, end } = self.filling;
        // SAFETY: `filling` lies inside the mapping and overlaps no queued write, so the kernel
        // is not reading it, and `&mut self` makes this the only reference to it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(start), end - start) }
    }

    /// Later writes go to a new file at `path`. The previous file must have been closed.
    pub fn create(&mut self, path: PathBuf) -> io::Result<()> {
        let path = CString::new(path.into_os_string().into_vec())?;
        self.queue.push_back((Work::Create(path), Step::Queued));
        self.next_offset = 0;
        Ok(())
    }

    /// Queues the first `len` bytes of the current region, and gives the region up.
    pub fn write(&mut self, len: usize, mark: u64) {
        assert!(len > 0 && len <= self.filling.len() && len.is_multiple_of(ALIGN));
        let region = self.filling.start..self.filling.start + len;
        self.queue
            .push_back((Work::Write { region, offset: self.next_offset, mark }, Step::Queued));
        self.next_offset += len as u64;
        self.filling = 0..0;
    }

    pub fn close(&mut self) {
        self.queue.push_back((Work::Close, Step::Queued));
    }

    /// Forgets all queued work and leaves the file unfinished. False while the kernel still
    /// has some of it.
    pub fn abandon(&mut self) -> bool {
        if self.in_flight > 0 {
            return false;
        }
        self.front_id += self.queue.len() as u64;
        self.queue.clear();
        self.filling = 0..0;
        (self.unsynced_since, self.progress.failing) = (None, None);
        self.queue.extend(self.file.map(|_| (Work::Close, Step::Queued)));
        true
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Whether a file is open. Errors without one are errors in creating it.
    pub fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn has_queued_work(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Everything queued is durable.
    pub fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.unsynced_since.is_none() && self.in_flight == 0
    }

    /// When [`Self::pump`] is next due, if no completion makes the descriptor readable first.
    pub fn deadline(&self) -> Option<Instant> {
        let sync_at = self.unsynced_since.filter(|_| self.syncing.is_none());
        self.retry_at.into_iter().chain(sync_at.map(|since| since + SYNC_AFTER)).min()
    }

    /// Collects completions and starts what can be started.
    pub fn pump(&mut self, now: Instant) -> io::Result<()> {
        loop {
            let Some(done) = self.ring.completion().next() else { break };
            self.complete(done.user_data(), done.result(), now);
        }
        while let Some((work, Step::Done)) = self.queue.front() {
            if let Work::Write { mark, .. } = *work {
                self.written_mark = mark;
                self.unsynced_since.get_or_insert(now);
            }
            self.queue.pop_front();
            self.front_id += 1;
            self.progress.failing = None;
        }
        self.retry_at.take_if(|at| *at <= now);
        self.start_work(now);
        if !self.ring.submission().is_empty() {
            match self.ring.submit() {
                // The entries stay queued for the next call.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => {
                    self.retry_at = Some(now + RETRY_AFTER);
                }
                outcome => drop(outcome?),
            }
        }
        Ok(())
    }

    fn start_work(&mut self, now: Instant) {
        let closing = matches!(self.queue.front(), Some((Work::Close, _)));
        let sync_due = self.unsynced_since.is_some_and(|at| closing || at + SYNC_AFTER <= now);
        if let (Some(file), true, None) = (self.file, sync_due, self.syncing) {
            (self.syncing, self.unsynced_since) = (Some(self.written_mark), None);
            let sync = opcode::Fsync::new(types::Fd(file)).flags(types::FsyncFlags::DATASYNC);
            self.push(sync.build(), SYNC_ID);
        }
        if self.retry_at.is_some() {
            return;
        }
        let window = if self.progress.failing.is_some() { 1 } else { WRITES_IN_FLIGHT };
        for index in 0..self.queue.len().min(window) {
            let (work, step) = &self.queue[index];
            let is_write = matches!(work, Work::Write { .. });
            let entry = match (work, self.file.map(types::Fd)) {
                _ if *step != Step::Queued && is_write => continue,
                _ if *step != Step::Queued => return,
                (Work::Write { region, offset, .. }, Some(file)) => {
                    let bytes = self.memory.as_ptr().wrapping_add(region.start);
                    opcode::Write::new(file, bytes, region.len() as u32).offset(*offset).build()
                }
                (Work::Create(path), None) if index == 0 => {
                    let direct = if self.progress.buffered { 0 } else { libc::O_DIRECT };
                    let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | direct;
                    let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), path.as_ptr());
                    open.flags(flags).mode(0o644).build()
                }
                (Work::Close, Some(file)) if index == 0 && self.syncing.is_none() => {
                    opcode::Close::new(file).build()
                }
                _ => return,
            };
            self.queue[index].1 = Step::InFlight;
            self.push(entry, self.front_id + index as u64);
            if !is_write {
                return;
            }
        }
    }

    fn push(&mut self, entry: squeue::Entry, id: u64) {
        // Without ASYNC the kernel first tries the call on this thread, where a frozen
        // filesystem or a full device queue can block it.
        let entry = entry.flags(squeue::Flags::ASYNC).user_data(id);
        // SAFETY: an entry points into `memory` or at a path in `queue`. Neither is freed or
        // reused until its completion is seen: `abandon` and `drop` check `in_flight`.
        unsafe { self.ring.submission().push(&entry) }.expect("the ring holds all work in flight");
        self.in_flight += 1;
    }

    fn complete(&mut self, id: u64, result: i32, now: Instant) {
        self.in_flight -= 1;
        if id == SYNC_ID {
            let mark = self.syncing.take().filter(|_| result >= 0);
            self.progress.synced_mark = mark.unwrap_or(self.progress.synced_mark);
            self.progress.failures += u64::from(result < 0);
            return;
        }
        let (work, step) = &mut self.queue[(id - self.front_id) as usize];
        *step = Step::Done;
        let errno = match work {
            Work::Create(_) if result >= 0 => return self.file = Some(result),
            Work::Create(_) if result == -libc::EINVAL && !self.progress.buffered => {
                self.progress.buffered = true;
                return *step = Step::Queued;
            }
            Work::Write { region, .. } if result as usize == region.len() => return,
            Work::Close => {
                // Linux releases the descriptor even when close fails.
                self.file = None;
                return self.progress.files_closed += 1;
            }
            _ if result < 0 => -result,
            _ => libc::ENOSPC,
        };
        *step = Step::Queued;
        let since = self.progress.failing.take().map_or(now, |(_, since)| since);
        self.progress.failing = Some((io::Error::from_raw_os_error(errno), since));
        self.progress.failures += 1;
        self.retry_at = Some(now + RETRY_AFTER);
    }
}

fn own_cpus() -> libc::cpu_set_t {
    // SAFETY: all zeros is an empty set, and the call writes no more than the size it is given.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set);
        set
    }
}

/// Readable when completions wait for [`Appender::pump`].
impl AsRawFd for Appender {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

impl Drop for Appender {
    fn drop(&mut self) {
        while self.in_flight > 0 {
            let _ = self.ring.submit_and_wait(1);
            let done = self.ring.completion().next();
            done.inspect(|done| self.complete(done.user_data(), done.result(), Instant::now()));
        }
        self.file.map(nix::unistd::close);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pump_until(appender: &mut Appender, done: impl Fn(&mut Appender) -> bool) {
        // A clock that leaps, so that retries and syncs are due at once.
        let mut now = Instant::now();
        while !done(appender) {
            now += Duration::from_secs(1);
            appender.pump(now).unwrap();
            std::thread::yield_now();
        }
    }

    fn append(appender: &mut Appender, byte: u8, len: usize) {
        pump_until(appender, Appender::claim);
        appender.region()[..len].fill(byte);
        appender.write(len, byte.into());
    }

    #[test]
    fn files_hold_what_was_queued_though_memory_is_reused() {
        let dir = tempfile::tempdir().unwrap();
        let mut appender = Appender::new(8 * ALIGN, 3 * ALIGN..4 * ALIGN).unwrap();
        let len = |byte: u8| (1 + usize::from(byte) % 3) * ALIGN;
        let files = [("a", 0..40_u8), ("b", 40..80)];
        for (name, bytes) in files.clone() {
            appender.create(dir.path().join(name)).unwrap();
            bytes.for_each(|byte| append(&mut appender, byte, len(byte)));
            appender.close();
        }
        pump_until(&mut appender, |appender| appender.is_settled());
        for (name, bytes) in files {
            let expected: Vec<u8> = bytes.flat_map(|byte| vec![byte; len(byte)]).collect();
            assert!(std::fs::read(dir.path().join(name)).unwrap() == expected, "{name}");
        }
        assert_eq!((appender.progress().files_closed, appender.progress().synced_mark), (2, 79));
    }

    #[test]
    fn a_file_that_cannot_be_created_is_tried_until_it_can() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("later/a");
        let mut appender = Appender::new(ALIGN, ALIGN..ALIGN).unwrap();
        appender.create(path.clone()).unwrap();
        append(&mut appender, 7, ALIGN);
        pump_until(&mut appender, |appender| appender.progress().failures >= 2);
        assert_eq!(appender.progress().failing.as_ref().unwrap().0.kind(), io::ErrorKind::NotFound);
        assert!(!appender.claim());

        std::fs::create_dir(path.parent().unwrap()).unwrap();
        pump_until(&mut appender, |appender| appender.is_settled());
        assert_eq!(std::fs::read(path).unwrap(), [7; ALIGN]);
        assert!(appender.progress().failing.is_none() && appender.claim());
    }
}
