//! Seeded worlds, whose reports are held against oracles that share no code with the report.
//!
//! `SCENARIOS` sets how many there are, and `SCENARIO` runs the one that a failure names.

mod evidence;
mod files;
mod protocols;
mod troubled;
mod truth;
mod venue;
mod world;

/// Some `count` in a row from `first`, unless the environment says which.
fn seeds(first: u64, count: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    if let Some(only) = number("SCENARIO") {
        return only..only + 1;
    }
    let first = number("SEED").unwrap_or(first);
    println!("SEED={first}");
    first..first + number("SCENARIOS").unwrap_or(count)
}
