//! Which CPUs this process may use, and placing threads on them.

use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// The calling thread's affinity mask, ascending. Under a cpuset this is not every online CPU.
pub fn allowed() -> io::Result<Vec<usize>> {
    let mask = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu) == Ok(true)).collect())
}

/// Confines the calling thread, and those that it starts, to `cpus`.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut mask = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| mask.set(cpu))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &mask)?)
}

/// A cpuset can shrink under a running process, and an unpinned thread beats none.
pub(crate) fn pin_or_warn(cpus: &[usize], who: &str) {
    if let Err(error) = pin(cpus) {
        tracing::warn!("{who} cannot use CPUs {cpus:?}: {error}");
    }
}

/// Gives the calling thread a tenth of the weight of the threads that it shares a CPU with.
#[allow(unsafe_code)]
pub(crate) fn give_way() {
    // SAFETY: takes no pointers. On Linux it changes only the calling thread.
    unsafe { libc::nice(10) };
}
