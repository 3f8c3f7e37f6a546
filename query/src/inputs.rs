//! Finds recordings, and walks along each one's files, carrying on past a damaged one.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::ScopedJoinHandle;

use anyhow::bail;
use dz_storage::{Context, Decoder, Found, Input, Listed, Recording, Site, Window};
use dz_wire::{Feed, LINE_SEPARATOR, Loss, PortRole, Protocol};

use crate::{Link, Opened, Problems, open};

/// A file of fewer stored bytes is not worth another thread.
const HELPED_FROM: u64 = 256 << 10;

/// Which files to read, and how.
#[derive(Default)]
pub struct Inputs {
    /// Objects, directories of them, or any pcap or pcapng files.
    pub paths: Vec<PathBuf>,
    /// More of them, each with the site that captured its foreign files.
    pub sites: Vec<Site>,
    /// How to read every feed, whatever the files say.
    pub protocol: Option<Protocol>,
    /// The roles of ports in foreign files, whatever those carry.
    pub stated_ports: Vec<(u16, PortRole)>,
    pub ignore_checksums: bool,
    /// Each recording that is being read holds a clone.
    readers: Arc<()>,
}

/// The part of the inputs that a question is about.
#[derive(Clone, Debug)]
pub struct Scope {
    pub window: Window,
    /// A feed's name in the recorder's config, or a kind such as `top-of-book`.
    pub feed: Option<String>,
}

impl Scope {
    pub const ALL: Self = Self { window: Window::ALL, feed: None };

    /// Leaves the recordings of the feed, or has each give only its datagrams.
    fn pick_feed(&self, recordings: &mut Vec<Recording>) -> anyhow::Result<()> {
        let Some(wanted) = self.feed.as_deref().map(str::trim) else { return Ok(()) };
        let kind = wanted.parse::<Feed>().ok();
        let names: BTreeSet<_> = recordings.iter().flat_map(|it| it.feed.clone()).collect();
        // Sites need not spell one feed alike.
        let is_named = |name: &String| {
            let feed = name.split(LINE_SEPARATOR).next().unwrap_or_default();
            name == wanted || feed == wanted || (kind.is_some() && feed.parse().ok() == kind)
        };
        let any_named = names.iter().any(is_named);
        if !any_named && kind.is_none() && !recordings.is_empty() {
            let hint = if names.is_empty() {
                "give a kind, such as top-of-book, market-by-price or market-by-order".into()
            } else {
                format!("they are of {}", Vec::from_iter(names).join(", "))
            };
            bail!("no input is of the feed {wanted:?}; {hint}");
        }
        recordings.retain_mut(|recording| match &recording.feed {
            Some(name) if any_named => is_named(name),
            _ => {
                recording.only = kind;
                kind.is_some()
            }
        });
        Ok(())
    }
}

impl Inputs {
    pub fn at(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Default::default() }
    }

    /// Every recording, about to be read whole.
    pub fn find(&self, problems: &Problems) -> Vec<Recording> {
        let recordings = self.around(Window::ALL, Context::Declared, problems);
        problems.expect(recordings.iter().flat_map(|it| &it.inputs));
        recordings
    }

    /// Likewise, but only those whose messages can be decoded. It fails if that leaves none.
    pub fn find_decodable(&self, problems: &Problems) -> anyhow::Result<Vec<Recording>> {
        let mut recordings = self.around(Window::ALL, Context::Declared, problems);
        self.keep_decodable(&mut recordings, problems)?;
        problems.expect(recordings.iter().flat_map(|it| &it.inputs));
        Ok(recordings)
    }

    /// Leaves the recordings that may have DoubleZero's messages, and fails if there are only others.
    pub fn keep_decodable(
        &self,
        recordings: &mut Vec<Recording>,
        problems: &Problems,
    ) -> anyhow::Result<()> {
        let mut refusals = Vec::new();
        recordings.retain(|recording| {
            let (ours, others): (Vec<_>, Vec<_>) =
                self.protocols(recording).into_iter().partition(Protocol::is_doublezero);
            let site = &recording.identity.site;
            let name = recording.feed.as_ref().map_or(site.clone(), |feed| format!("{feed} at {site}"));
            refusals.extend(others.iter().map(|protocol| {
                format!("{name} has the protocol {protocol}, whose messages are not decoded; `report` finds its gaps")
            }));
            others.is_empty() || !ours.is_empty()
        });
        if let Some(refusal) = refusals.first().filter(|_| recordings.is_empty()) {
            bail!("{refusal}");
        }
        refusals.into_iter().for_each(|it| problems.remark(it + "."));
        Ok(())
    }

    /// As stated, as its files name them, or else as its first packets show.
    pub fn protocols(&self, recording: &Recording) -> Vec<Protocol> {
        match self.protocol {
            Some(stated) => vec![stated],
            None if recording.protocols.is_empty() => self.decoder(recording).protocols(),
            None => recording.protocols.clone(),
        }
    }

    /// The scope's recordings, with the objects in its window and those that `context` adds.
    pub fn find_in(
        &self,
        scope: &Scope,
        context: Context,
        problems: &Problems,
    ) -> anyhow::Result<Vec<Recording>> {
        let mut recordings = self.around(scope.window, context, problems);
        scope.pick_feed(&mut recordings)?;
        Ok(recordings)
    }

    /// The scope's recordings, with only the files that may have packets in its window.
    pub fn overlapping(
        &self,
        scope: &Scope,
        problems: &Problems,
    ) -> anyhow::Result<Vec<Recording>> {
        let mut recordings = self.find_in(scope, Context::Declared, problems)?;
        recordings.iter_mut().for_each(|it| it.inputs.retain(|it| it.overlaps(scope.window)));
        Ok(recordings)
    }

    fn around(&self, window: Window, context: Context, problems: &Problems) -> Vec<Recording> {
        let Found { recordings, errors, skipped, .. } =
            Found::with_sites(&self.paths, &self.sites, window, context);
        problems.skipped(skipped);
        errors.into_iter().for_each(|error| problems.add(error));
        recordings
    }

    pub fn decoder(&self, recording: &Recording) -> Decoder {
        let mut decoder = Decoder::with_ports(self.stated_ports.clone())
            .reading_as(self.protocol)
            .ignoring_checksums(self.ignore_checksums);
        if recording.is_foreign() || recording.protocols.is_empty() {
            let files = recording.inputs.iter().map(|it| (&*it.path, it.member));
            decoder = decoder.previewing(files, recording.is_foreign());
        }
        decoder.keeping(recording.only).readdressing(recording.aliases.clone())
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
        let (progress, mut packets) = (problems.monitor.progress(), 0);
        // The latest object that was read whole, and where what was read ends.
        let (mut last_segment, mut end_ns) = (None, None);
        let check = |listed: &Listed| {
            let (input, feed) = (listed.input()?, recording.feed.as_deref());
            let opened = open(&input, &recording.identity, feed, true)?;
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
                    None => check(listed),
                };
                next = files
                    .peek()
                    .filter(|it| is_helped(it))
                    .map(|&it| scope.spawn(move || check(it)));
                let Ok((input, mut opened)) = opened.map_err(|it| problems.add_for(listed, it))
                else {
                    continue;
                };
                let link = Link::between(last_segment.as_ref(), opened.opening.chain.as_ref());
                let hiatus = end_ns.zip(listed.stem());
                opened.unrecorded = hiatus.and_then(|(from, to)| link.blind(from, to.start_ns));
                opened.file.decoder = decoder;
                opened.file.select(listed.member);
                let progress = progress.clone();
                opened.file.watch(move |bytes| progress(bytes));
                if is_helped(listed) {
                    opened.file.read_ahead()?;
                }
                last_segment = input.chain().map(|chain| chain.id);
                end_ns = listed.stem().map(|stem| stem.end_ns);
                let damage = match read(&input, &mut opened) {
                    Err(error) => Some(error.downcast::<dz_storage::ReadError>()?.to_string()),
                    Ok(()) => opened.shortfall.take().map(|it| it.to_string()),
                };
                if let Some(damage) = damage {
                    problems.add_for(listed, damage);
                    let reached_ns = opened.file.latest_ns();
                    end_ns = listed.stem().map(|stem| stem.start_ns.max(reached_ns));
                    last_segment = None;
                }
                packets += opened.file.packets();
                decoder = opened.file.decoder;
            }
            problems.left_out(recording, decoder);
            Ok(packets)
        })
    }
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
            let last = chain(earlier).map(|it| it.id);
            let link = Link::between(last.as_ref(), chain(listed).as_ref());
            losses.extend(link.blind(from.end_ns, to.start_ns));
        }
    }
    losses.retain(|it| window.touches((it.from_ns, it.to_ns)));
    losses
}
