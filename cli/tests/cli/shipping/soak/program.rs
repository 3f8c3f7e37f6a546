//! A recorder or a loader that can be killed and started again, and what it uses meanwhile.

use std::process::Command;
use std::rc::Rc;

use crate::rig::{Network, Process};

/// What the allocator and the queues may come to hold without a leak.
const MEMORY_SLACK_KIB: u64 = 12 << 10;
const DESCRIPTOR_SLACK: u64 = 4;

pub struct Program {
    pub name: String,
    command: Command,
    /// Where it runs, if not in the test's own network.
    host: Option<Rc<Network>>,
    process: Option<Process>,
    /// Anonymous memory in KiB, and descriptors, since it was last started.
    samples: Vec<[u64; 2]>,
}

impl Program {
    pub fn start(name: String, command: Command, host: Option<Rc<Network>>) -> Self {
        let mut program = Self { name, command, host, process: None, samples: Vec::new() };
        program.revive();
        program
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn kill(&mut self) {
        self.assert_no_actor_failed();
        self.process = None;
    }

    pub fn revive(&mut self) {
        let mut spawn = || Process::spawn(&mut self.command);
        let process = if let Some(host) = &self.host { host.enter(spawn) } else { spawn() };
        self.process.insert(process).wait_for_log("metrics on ");
        self.samples.clear();
    }

    fn assert_no_actor_failed(&self) {
        assert!(!self.process().log().contains(" failed and "), "an actor of {} failed", self.name);
    }

    pub fn sample(&mut self) {
        let dir = format!("/proc/{}", self.process().id());
        let status = std::fs::read_to_string(format!("{dir}/status")).unwrap();
        let memory = status.split_once("RssAnon:").and_then(|it| it.1.split_whitespace().next());
        let memory = memory.unwrap_or_else(|| panic!("{} has died", self.name)).parse().unwrap();
        let descriptors = std::fs::read_dir(format!("{dir}/fd")).unwrap().count();
        self.samples.push([memory, descriptors as u64]);
    }

    /// Compares the medians of the middle and the last third of its life. The first is its warm-up.
    pub fn growth(&self) -> Option<String> {
        let third = self.samples.len() / 3;
        let median = |samples: &[[u64; 2]], nth: usize| {
            let mut values: Vec<_> = samples.iter().map(|it| it[nth]).collect();
            *values.select_nth_unstable(samples.len() / 2).1
        };
        let (middle, last) = self.samples[third..].split_at(third);
        let [memory, descriptors] = [0, 1].map(|nth| (median(middle, nth), median(last, nth)));
        let line = format!(
            "{}: {} to {} KiB, {} to {} descriptors",
            self.name, memory.0, memory.1, descriptors.0, descriptors.1
        );
        println!("{line}");
        let flat = memory.1 <= memory.0 + MEMORY_SLACK_KIB
            && descriptors.1 <= descriptors.0 + DESCRIPTOR_SLACK;
        (!flat).then(|| format!("{line}: {:?}", self.samples))
    }

    /// Returns its log.
    pub fn stop(&mut self) -> String {
        self.assert_no_actor_failed();
        self.process().signal(nix::sys::signal::Signal::SIGTERM);
        self.process.take().unwrap().wait().1
    }
}
