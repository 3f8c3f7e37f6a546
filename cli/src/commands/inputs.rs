//! What the offline commands share: finding inputs, and carrying on past a damaged one.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use dz_actors::derive::{self, Opened};
use dz_storage::{Decoder, Found, Input, Recording};
use dz_wire::PortRole;

#[derive(clap::Args, Default)]
pub struct Inputs {
    /// Objects, directories of them, or any pcap or pcapng files
    #[arg(value_name = "INPUT", required = true)]
    pub paths: Vec<PathBuf>,
    /// In a foreign file, this port is mktdata whatever it carries
    #[arg(long, value_name = "PORT")]
    mktdata_port: Vec<u16>,
    /// Likewise refdata
    #[arg(long, value_name = "PORT")]
    refdata_port: Vec<u16>,
    /// Likewise snapshot
    #[arg(long, value_name = "PORT")]
    snapshot_port: Vec<u16>,
}

/// What went wrong with some of the inputs. Each is said at once.
#[derive(Default)]
pub struct Problems(Mutex<Vec<String>>);

impl Problems {
    pub fn add(&self, problem: impl Display) {
        crate::text::say(&format!("dz-recorder: {problem}"));
        self.0.lock().expect("nothing panics").push(problem.to_string());
    }

    pub fn list(&self) -> Vec<String> {
        self.0.lock().expect("nothing panics").clone()
    }

    pub fn exit_code(&self) -> ExitCode {
        if self.list().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

impl Inputs {
    pub fn at(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Default::default() }
    }

    pub fn find(&self, problems: &Problems) -> Vec<Recording> {
        let Found { recordings, errors, .. } = Found::at(&self.paths);
        errors.into_iter().for_each(|error| problems.add(error));
        recordings
    }

    /// Calls `read` with each of the recording's files that can be believed. Returns how many
    /// packets they held.
    pub fn read(
        &self,
        recording: &Recording,
        problems: &Problems,
        mut read: impl FnMut(&Input, &mut Opened) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let stated = PortRole::ALL.into_iter().zip([
            &self.mktdata_port,
            &self.refdata_port,
            &self.snapshot_port,
        ]);
        let stated = stated.flat_map(|(role, ports)| ports.iter().map(move |port| (*port, role)));
        let (mut decoder, mut packets) = (Decoder::with_ports(stated.collect()), 0);
        for input in &recording.inputs {
            let opened = derive::open(input, &recording.identity, recording.feed.as_deref(), true);
            let Ok(mut opened) = opened.map_err(|error| problems.add(error)) else { continue };
            opened.file.decoder = decoder;
            match read(input, &mut opened)
                .map_err(|error| error.downcast::<dz_storage::ReadError>())
            {
                Ok(()) => {}
                Err(Ok(damage)) => problems.add(damage),
                Err(Err(other)) => return Err(other),
            }
            packets += opened.file.packets();
            decoder = opened.file.decoder;
        }
        Ok(packets)
    }
}
