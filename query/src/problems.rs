//! What went wrong with some inputs, while the others are still read.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use dz_storage::{Decoder, Flaws, Listed, Recording};

/// Takes the stored bytes that were read since it was last called. Dropping it ends the reading.
pub type Progress = Arc<dyn Fn(u64) + Send + Sync>;

/// Hears how a query is going, as it happens. `()` hears nothing.
pub trait Monitor: Send + Sync {
    fn problem(&self, _problem: &str) {}

    /// Something limits the answer, or was left out of it. That is no failure.
    fn remark(&self, _remark: &str) {}

    /// Some of a recording's packets gave no datagram. That is no failure.
    fn left_out(&self, _recording: &Recording, _flaws: Flaws) {}

    /// This many stored bytes are about to be read.
    fn expect(&self, _bytes: u64) {}

    fn progress(&self) -> Progress {
        Arc::new(drop)
    }
}

impl Monitor for () {}

/// Each problem is kept, and told to the monitor, once.
pub struct Problems {
    pub(crate) monitor: Box<dyn Monitor>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    in_order: Vec<String>,
    remarks: Vec<String>,
    /// Of both.
    texts: HashSet<String>,
    shows_host_loss: bool,
    damaged: HashSet<PathBuf>,
    /// The first file of each recording whose flaws have been told.
    flawed: HashSet<PathBuf>,
}

impl Default for Problems {
    fn default() -> Self {
        Self::new(())
    }
}

impl Problems {
    pub fn new(monitor: impl Monitor + 'static) -> Self {
        Self { monitor: Box::new(monitor), known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("nothing panics")
    }

    pub fn add(&self, problem: impl Display) {
        let (problem, mut known) = (problem.to_string(), self.known());
        if known.texts.insert(problem.clone()) {
            self.monitor.problem(&problem);
            known.in_order.push(problem);
        }
    }

    pub(crate) fn add_for(&self, file: &Listed, problem: impl Display) {
        self.known().damaged.insert(file.path.clone());
        self.add(problem);
    }

    pub fn remark(&self, remark: String) {
        let mut known = self.known();
        if known.texts.insert(remark.clone()) {
            self.monitor.remark(&remark);
            known.remarks.push(remark);
        }
    }

    /// Takes files that were not read, each with what it is.
    pub fn skipped(&self, files: Vec<(PathBuf, String)>) {
        files
            .iter()
            .for_each(|(path, what)| self.remark(format!("Skipped {}: {what}.", path.display())));
    }

    /// Tells what `decoder` passed over in reading the recording.
    pub fn left_out(&self, recording: &Recording, decoder: Decoder) {
        let (site, flaws, census) =
            (&recording.identity.site, decoder.flaws, decoder.into_census());
        census.remarks().into_iter().for_each(|it| self.remark(format!("{site}: {it}")));
        census.nothing_usable().into_iter().for_each(|it| self.add(format_args!("{site}: {it}")));
        self.known().shows_host_loss |= census.shows_host_loss();
        if let Some(first) = recording.inputs.first()
            && flaws != Flaws::default()
            && self.known().flawed.insert(first.path.clone())
        {
            self.monitor.left_out(recording, flaws);
        }
    }

    /// Tells the monitor that these are about to be read.
    pub fn expect<'a>(&self, files: impl Iterator<Item = &'a Listed>) {
        self.monitor.expect(files.map(|it| it.bytes).sum());
    }

    /// Whether reading it failed, at its start or later.
    pub fn is_damaged(&self, file: &Listed) -> bool {
        self.known().damaged.contains(&file.path)
    }

    pub fn remarks(&self) -> Vec<String> {
        self.known().remarks.clone()
    }

    /// Whether a capture holds datagrams that its host then dropped.
    pub fn shows_host_loss(&self) -> bool {
        self.known().shows_host_loss
    }

    pub fn list(&self) -> Vec<String> {
        self.known().in_order.clone()
    }
}
