//! What the offline commands share: finding inputs, and carrying on past a damaged one.

mod narrowing;
pub mod weave;

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::ScopedJoinHandle;

use anyhow::Context as _;
use dz_actors::derive::{self, Opened};
use dz_analysis::loss::Opening;
use dz_storage::{Context, Decoder, Flaws, Found, Input, Listed, Recording, Window};
use dz_wire::{Loss, PortRole};

use crate::text::{Progress, counted, plain};
pub use narrowing::Narrowing;

/// A file of fewer stored bytes is not worth another thread.
const HELPED_FROM: u64 = 256 << 10;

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
    /// Believe datagrams whose UDP checksums are wrong, as in a file whose addresses were rewritten
    #[arg(long)]
    ignore_checksums: bool,
    /// Each recording that is being read holds a clone.
    #[arg(skip)]
    readers: Arc<()>,
}

/// What went wrong with some of the inputs. Each is said at once, and only once.
#[derive(Default)]
pub struct Problems(Mutex<Said>);

#[derive(Default)]
struct Said {
    in_order: Vec<String>,
    known: HashSet<String>,
    damaged: HashSet<PathBuf>,
    /// The first file of each recording whose flaws have been mentioned.
    flawed: HashSet<PathBuf>,
}

impl Problems {
    fn said(&self) -> MutexGuard<'_, Said> {
        self.0.lock().expect("nothing panics")
    }

    pub fn add(&self, problem: impl Display) {
        let (problem, mut said) = (problem.to_string(), self.said());
        if said.known.insert(problem.clone()) {
            crate::text::say(&format!("dz-recorder: {problem}"));
            said.in_order.push(problem);
        }
    }

    fn add_for(&self, file: &Listed, problem: impl Display) {
        self.said().damaged.insert(file.path.clone());
        self.add(problem);
    }

    /// Says what was left out of a recording. That is no failure of the command's.
    pub fn mention(&self, recording: &Recording, flaws: Flaws) {
        let Some(first) = recording.inputs.first().filter(|_| flaws != Flaws::default()) else {
            return;
        };
        if self.said().flawed.insert(first.path.clone()) {
            let site = plain(&recording.identity.site);
            describe(flaws).for_each(|it| crate::text::say(&format!("dz-recorder: {site}: {it}")));
        }
    }

    /// Whether reading it failed, at its start or later.
    pub fn is_damaged(&self, file: &Listed) -> bool {
        self.said().damaged.contains(&file.path)
    }

    pub fn list(&self) -> Vec<String> {
        self.said().in_order.clone()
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
        let recordings = self.find_around(Window::ALL, Context::Declared, problems);
        expect(&recordings);
        recordings
    }

    fn find_around(&self, window: Window, context: Context, problems: &Problems) -> Vec<Recording> {
        let Found { recordings, errors, .. } = Found::around(&self.paths, window, context);
        errors.into_iter().for_each(|error| problems.add(error));
        recordings
    }

    /// The roles that the command line gives to ports.
    pub fn stated_ports(&self) -> Vec<(u16, PortRole)> {
        let ports = [&self.mktdata_port, &self.refdata_port, &self.snapshot_port];
        let by_role = PortRole::ALL.into_iter().zip(ports);
        by_role.flat_map(|(role, ports)| ports.iter().map(move |port| (*port, role))).collect()
    }

    pub fn decoder(&self, recording: &Recording) -> Decoder {
        let decoder = Decoder::with_ports(self.stated_ports()).keeping(recording.only);
        decoder.ignoring_checksums(self.ignore_checksums)
    }

    /// Calls `read` with each of the recording's files that can be believed. Returns how many
    /// packets they held.
    pub fn read(
        &self,
        recording: &Recording,
        problems: &Problems,
        read: impl FnMut(&Input, &mut Opened) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        self.read_these(recording, &recording.inputs, problems, read)
    }

    /// Likewise for some of its files.
    pub fn read_these<'a>(
        &self,
        recording: &Recording,
        files: impl IntoIterator<Item = &'a Listed>,
        problems: &Problems,
        mut read: impl FnMut(&Input, &mut Opened) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let mut decoder = self.decoder(recording);
        let (progress, mut packets) = (Progress::shown(), 0);
        // The latest object that was read whole, and where what was read ends.
        let (mut last_segment, mut end_ns) = (None, None);
        let open = |listed: &Listed| {
            let (input, feed) = (listed.input()?, recording.feed.as_deref());
            let opened = derive::open(&input, &recording.identity, feed, true)?;
            anyhow::Ok((input, opened))
        };
        let (mut files, reading) = (files.into_iter().peekable(), self.readers.clone());
        // With a core to spare, it decompresses this file and checks the next one's digest.
        let is_helped = |listed: &Listed| {
            listed.bytes >= HELPED_FROM
                && Arc::strong_count(&reading) <= rayon::current_num_threads()
        };
        std::thread::scope(|scope| {
            let mut next = None::<ScopedJoinHandle<'_, _>>;
            while let Some(listed) = files.next() {
                let opened = match next.take() {
                    Some(helper) => {
                        helper.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
                    }
                    None => open(listed),
                };
                next = files
                    .peek()
                    .filter(|it| is_helped(it))
                    .map(|&it| scope.spawn(move || open(it)));
                let Ok((input, mut opened)) = opened.map_err(|it| problems.add_for(listed, it))
                else {
                    continue;
                };
                let breaks = !opened.opening.follows(last_segment.as_ref());
                let hiatus = end_ns.zip(listed.stem()).map(|(end_ns, it)| (end_ns, it.start_ns));
                opened.unrecorded =
                    hiatus.filter(|_| breaks).map(|(from, to)| Loss::blind(from, to));
                opened.file.decoder = decoder;
                opened.file.select(listed.member);
                opened.file.watch(progress.counter());
                if is_helped(listed) {
                    opened.file.read_ahead()?;
                }
                last_segment = input.chain().map(|chain| chain.id);
                end_ns = listed.stem().map(|stem| stem.end_ns);
                if let Err(error) = read(&input, &mut opened) {
                    problems.add_for(listed, error.downcast::<dz_storage::ReadError>()?);
                    let reached_ns = opened.file.latest_ns();
                    end_ns = listed.stem().map(|stem| stem.start_ns.max(reached_ns));
                    last_segment = None;
                }
                packets += opened.file.packets();
                decoder = opened.file.decoder;
            }
            problems.mention(recording, decoder.flaws);
            Ok(packets)
        })
    }
}

/// A sentence for each kind of packet that gave no datagram.
pub fn describe(Flaws { corrupt, offload }: Flaws) -> impl Iterator<Item = String> {
    let corrupt = (corrupt > 0).then(|| {
        format!(
            "{} had a bad checksum, and did not count as arriving. If the capture was rewritten, \
             pass --ignore-checksums.",
            counted(corrupt, "datagram")
        )
    });
    let offload = (offload > 0).then(|| {
        let packets = counted(offload, "packet");
        format!("In {packets}, offload joined datagrams that cannot be told apart.")
    });
    corrupt.into_iter().chain(offload)
}

/// Tells the progress bar that these are about to be read.
pub fn expect(recordings: &[Recording]) {
    expect_files(recordings.iter().flat_map(|it| &it.inputs));
}

pub fn expect_files<'a>(files: impl Iterator<Item = &'a Listed>) {
    Progress::expect(files.map(|it| it.bytes).sum());
}

/// What the files that are not read say of `window`: the losses in their manifests, and the time
/// beside them in which the chain of objects is broken.
pub fn declared_around(
    recording: &Recording,
    window: Window,
    is_read: impl Fn(usize) -> bool,
) -> Vec<Loss> {
    let (files, mut losses) = (&recording.inputs, Vec::new());
    let chain = |listed: &Listed| listed.input().ok()?.chain();
    for (at, listed) in files.iter().enumerate() {
        if !is_read(at) && window.touches(listed.span_ns) {
            let manifest = listed.input().ok().and_then(|it| it.manifest);
            losses.extend(manifest.into_iter().flat_map(|it| it.losses));
        }
        let earlier = at.checked_sub(1).filter(|it| !is_read(*it) || !is_read(at));
        let Some(earlier) = earlier.map(|it| &files[it]) else { continue };
        let Some((from, to)) = earlier.stem().zip(listed.stem()) else { continue };
        if window.touches((from.end_ns, to.start_ns)) {
            let opening = Opening { chain: chain(listed), ..Default::default() };
            let breaks = !opening.follows(chain(earlier).map(|it| it.id).as_ref());
            losses.extend(breaks.then(|| Loss::blind(from.end_ns, to.start_ns)));
        }
    }
    losses.retain(|it| window.touches((it.from_ns, it.to_ns)));
    losses
}

/// Writes a file that appears whole or not at all. A device or a pipe is written directly.
pub fn replace_file(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let write = || {
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return fill(&mut File::options().write(true).open(path)?);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let mut part = tempfile::Builder::new()
            .prefix(".dz-recorder-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(&path))?;
        fill(part.as_file_mut())?;
        Ok(part.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}
