//! CPU time and memory of child processes, every thread included, and the table that states them.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::ensure;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

/// Of all children that have been waited for.
pub fn children_ns() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).expect("a valid argument");
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 * 1e3
}

/// A shell that finds the binaries that were built beside this one first.
pub fn sh(dir: &Path, script: &str) -> Command {
    let own = std::env::current_exe().unwrap_or_default().with_file_name("");
    let path =
        format!("{}:{}:/usr/sbin:/sbin", own.display(), std::env::var("PATH").unwrap_or_default());
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(dir).env("PATH", path).stdin(Stdio::null());
    command
}

pub struct Ran {
    pub cpu_ns: f64,
    pub wall_ns: f64,
    pub out: String,
}

/// Runs a script to its end.
pub fn shell(dir: &Path, script: &str) -> anyhow::Result<Ran> {
    let (before, started) = (children_ns(), Instant::now());
    let output = sh(dir, script).output()?;
    ensure!(
        output.status.success(),
        "`{script}` failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let (cpu_ns, wall_ns) = (children_ns() - before, started.elapsed().as_nanos() as f64);
    Ok(Ran { cpu_ns, wall_ns, out: String::from_utf8_lossy(&output.stdout).into() })
}

/// The number just before the last `word` in `text`.
pub fn number_before(text: &str, word: &str) -> anyhow::Result<f64> {
    let number =
        text.rsplit_once(word).and_then(|(head, _)| head.split_whitespace().last()?.parse().ok());
    number.ok_or_else(|| anyhow::anyhow!("no number before {word:?} in: {text}"))
}

pub fn median<T>(runs: &[T], of: impl Fn(&T) -> f64) -> f64 {
    let mut values: Vec<_> = runs.iter().map(of).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints a Markdown row, under `headings` unless the last was too.
pub fn row(headings: &'static str, cells: impl std::fmt::Display) {
    static LAST: Mutex<&str> = Mutex::new("");
    if std::mem::replace(&mut *LAST.lock().expect("nothing panics"), headings) != headings {
        println!("\n| {headings} |\n{}|", "|---".repeat(headings.split('|').count()));
    }
    println!("| {cells} |");
}

#[derive(Clone, Copy)]
pub enum Target {
    /// The peer's figure over ours, at least.
    Cheaper(f64),
    /// Ours over the peer's, at least.
    Faster(f64),
    /// Ours over the peer's, at most.
    Within(f64),
}

/// `pairs` are ours and the peer's, of each run. A target of 0 is none.
pub fn compare([work, traffic, peer, unit]: [&str; 4], pairs: &[(f64, f64)], target: Target) {
    let (Target::Cheaper(bound) | Target::Faster(bound) | Target::Within(bound)) = target;
    let times = median(pairs, |(ours, peer)| ours / peer);
    let (ratio, word, is_met) = match target {
        Target::Cheaper(_) => (1.0 / times, " cheaper", 1.0 / times >= bound),
        Target::Faster(_) => (times, " faster", times >= bound),
        Target::Within(_) => (times, "", times <= bound),
    };
    let target = match target {
        _ if bound == 0.0 => String::new(),
        Target::Within(_) => format!("at most {bound}×"),
        _ => format!("{bound}×"),
    };
    let [ours, theirs] = [median(pairs, |it| it.0), median(pairs, |it| it.1)];
    let missed = if is_met || bound == 0.0 { "" } else { ", **missed**" };
    row(
        "Work | Traffic | Ours | Against | Its figure | Ratio | Target",
        format!(
            "{work} | {traffic} | {ours:.0} {unit} | {peer} | {theirs:.0} {unit} | {ratio:.2}×{word} | {target}{missed}"
        ),
    );
}
