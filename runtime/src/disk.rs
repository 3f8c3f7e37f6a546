//! File operations on a core, through an io_uring that the core's actors share.
//!
//! glommio's own files let the kernel try each call on the calling thread first, where a frozen
//! filesystem or a full device queue blocks the whole core. These go straight to its workers.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::HashMap;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_lite::future;
use io_uring::{IoUring, opcode, squeue, types};

use crate::executor::{self, Readable};

/// So that many files being synced do not hold up a write.
const WORKERS_MAX: u32 = 64;
const SUBMIT_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// Bytes that stay where they are for as long as this does.
pub type Piece = Arc<dyn AsRef<[u8]> + Send + Sync>;

thread_local! {
    static DISK: RefCell<Option<Disk>> = const { RefCell::new(None) };
}

struct Disk {
    ring: IoUring,
    /// By `user_data`.
    in_flight: HashMap<u64, InFlight>,
    next_id: u64,
    completed: u64,
    waiters: Vec<Waker>,
}

struct InFlight {
    result: Arc<Outcome>,
    /// All that the kernel was given pointers to.
    _memory: Box<dyn Any>,
}

#[derive(Default)]
struct Outcome {
    /// The system call's, with a negative `errno` for a failure.
    result: OnceLock<i32>,
    /// The result is a descriptor that nobody has taken, and so is closed with this.
    is_unclaimed_file: AtomicBool,
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let (true, Some(&fd @ 0..)) = (*self.is_unclaimed_file.get_mut(), self.result.get()) {
            drop(File(fd));
        }
    }
}

/// An operation that was started. Dropping it does not cancel it.
pub(crate) struct Operation(Arc<Outcome>);

impl Operation {
    pub fn result(&self) -> Option<io::Result<usize>> {
        let result = *self.0.result.get()?;
        Some(usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)))
    }
}

/// A file that is being created.
pub(crate) struct Creation(Operation);

impl Creation {
    /// Gives the file once.
    pub fn take(&mut self) -> Option<io::Result<File>> {
        let result = self.0.result()?;
        let is_ours = self.0.0.is_unclaimed_file.swap(false, Relaxed);
        is_ours.then(|| result.map(|fd| File(fd as RawFd)))
    }
}

/// Each operation keeps its file open, so a descriptor is never used again under one.
pub(crate) struct File(RawFd);

impl File {
    /// Keeps what the file already holds.
    pub fn create(path: &Arc<CStr>, more_flags: i32) -> Creation {
        let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | more_flags;
        let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), path.as_ptr());
        // SAFETY: the entry points only at the path.
        let operation = unsafe { start(open.flags(flags).mode(0o644).build(), path.clone()) };
        operation.0.is_unclaimed_file.store(true, Relaxed);
        Creation(operation)
    }

    pub fn write(self: &Arc<Self>, pieces: &[Piece], offset: u64) -> Operation {
        let slice = |piece: &Piece| {
            let bytes: &[u8] = (**piece).as_ref();
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() }
        };
        let slices = Vec::from_iter(pieces.iter().map(slice));
        let write = opcode::Writev::new(types::Fd(self.0), slices.as_ptr(), slices.len() as u32);
        // SAFETY: the entry points at `slices`, and those at the pieces, which are only read.
        unsafe { start(write.offset(offset).build(), (slices, pieces.to_vec(), self.clone())) }
    }

    pub fn sync_data(self: &Arc<Self>) -> Operation {
        let sync = opcode::Fsync::new(types::Fd(self.0)).flags(types::FsyncFlags::DATASYNC);
        // SAFETY: the entry points at nothing.
        unsafe { start(sync.build(), self.clone()) }
    }

    pub fn stop_direct_io(&self) {
        // SAFETY: takes no pointers. If it fails, so do the writes, which say why.
        unsafe { libc::fcntl(self.0, libc::F_SETFL, 0) };
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if executor::is_on_core() && DISK.try_with(|_| ()).is_ok() {
            // Closing a deleted file frees its blocks, which waits for the disk.
            // SAFETY: the entry points at nothing.
            unsafe { start(opcode::Close::new(types::Fd(self.0)).build(), ()) };
        } else {
            let _ = nix::unistd::close(self.0);
        }
    }
}

/// Fails with `NotFound` if nothing has that name.
pub(crate) fn look_up(path: &Arc<CStr>) -> Operation {
    // As large as a `statx`, and as aligned.
    let answer = std::rc::Rc::new(UnsafeCell::new([0_u64; 32]));
    let statx = opcode::Statx::new(types::Fd(libc::AT_FDCWD), path.as_ptr(), answer.get().cast());
    // SAFETY: the entry points at the path and at the answer, which nothing else reads.
    unsafe { start(statx.build(), (path.clone(), answer)) }
}

/// # Safety
///
/// All that `entry` points at stays valid for as long as `memory` does, however that is moved.
unsafe fn start(entry: squeue::Entry, memory: impl Any) -> Operation {
    let result = Arc::<Outcome>::default();
    let in_flight = InFlight { result: result.clone(), _memory: Box::new(memory) };
    let refused = with_disk(|disk| {
        disk.next_id += 1;
        let entry = entry.flags(squeue::Flags::ASYNC).user_data(disk.next_id);
        // SAFETY: `memory` is kept until the completion is seen, and for ever if it never is.
        if unsafe { disk.ring.submission().push(&entry) }.is_err() {
            return Some(in_flight);
        }
        disk.in_flight.insert(disk.next_id, in_flight);
        // What the kernel does not take now stays queued for the next call.
        let _ = disk.ring.submit();
        None
    });
    if refused.is_some() {
        result.result.get_or_init(|| -libc::EAGAIN);
    }
    Operation(result)
}

fn with_disk<T>(work: impl FnOnce(&mut Disk) -> T) -> T {
    DISK.with_borrow_mut(|disk| work(disk.as_mut().expect("files are used on a core")))
}

/// Waits until an operation of any of this core's actors completes.
pub async fn next_completion() {
    let seen = Cell::new(None);
    future::poll_fn(|context| {
        with_disk(|disk| {
            if seen.replace(Some(disk.completed)).is_some_and(|seen| seen != disk.completed) {
                return Poll::Ready(());
            }
            if !disk.waiters.iter().any(|it| it.will_wake(context.waker())) {
                disk.waiters.push(context.waker().clone());
            }
            Poll::Pending
        })
    })
    .await;
}

/// Gives the calling core its ring. Returns the task that collects completions.
pub(crate) fn open() -> io::Result<impl Future<Output = ()>> {
    let ring: IoUring = IoUring::builder().setup_cqsize(1024).build(64)?;
    // The kernel's workers ignore this thread's affinity unless told. Both need Linux 5.15.
    let _ = ring.submitter().register_iowq_aff(&own_cpus());
    let _ = ring.submitter().register_iowq_max_workers(&mut [WORKERS_MAX, 0]);
    let mut completions = Readable::new(ring.as_raw_fd())?;
    let (in_flight, waiters) = Default::default();
    DISK.set(Some(Disk { ring, in_flight, next_id: 0, completed: 0, waiters }));
    Ok(async move {
        loop {
            executor::within(SUBMIT_AGAIN_AFTER, completions.wait()).await;
            // Dropped out here, since the last use of a file starts its close.
            let (_finished, waiters) = with_disk(Disk::collect);
            waiters.into_iter().for_each(Waker::wake);
        }
    })
}

impl Disk {
    fn collect(&mut self) -> (Vec<InFlight>, Vec<Waker>) {
        let queue = self.ring.submission();
        let is_behind = !queue.is_empty() || queue.cq_overflow();
        drop(queue);
        let mut finished = Vec::new();
        for completion in self.ring.completion() {
            let operation = self.in_flight.remove(&completion.user_data()).expect("started here");
            operation.result.result.get_or_init(|| completion.result());
            finished.push(operation);
        }
        if is_behind {
            let _ = self.ring.submit();
        }
        self.completed += finished.len() as u64;
        let waiters = if finished.is_empty() { Vec::new() } else { self.waiters.split_off(0) };
        (finished, waiters)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // The kernel may still be using it, and its executor is gone.
        std::mem::forget((std::mem::take(&mut self.in_flight), self.waiters.split_off(0)));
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
