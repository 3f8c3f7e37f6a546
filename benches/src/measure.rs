//! CPU time and memory of child processes, every thread included.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

pub fn binary(name: &str) -> PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name(name)
}

/// Of all children that have been waited for.
pub fn children_ns() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("a valid argument");
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 * 1e3
}

/// Of a running process's threads whose names start with one of `names`.
pub fn threads_ns(pid: u32, names: &[&str]) -> anyhow::Result<f64> {
    let mut total = 0.0;
    for task in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        let task = task?.path();
        let read = |file| std::fs::read_to_string(task.join(file)).unwrap_or_default();
        if names.iter().any(|name| read("comm").starts_with(name)) {
            total +=
                read("schedstat").split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0.0);
        }
    }
    Ok(total)
}

/// Runs a shell command to its end, and returns its CPU nanoseconds.
pub fn shell(dir: &Path, script: &str) -> anyhow::Result<f64> {
    let before = children_ns();
    let status =
        Command::new("sh").args(["-ec", script]).current_dir(dir).stdout(Stdio::null()).status();
    ensure!(status.context("no shell")?.success(), "`{script}` failed");
    Ok(children_ns() - before)
}

pub fn median<T>(runs: &[T], of: impl Fn(&T) -> f64) -> f64 {
    let mut values: Vec<_> = runs.iter().map(of).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
