//! Sorts foreign files into recordings: those that follow one another in time are one.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use dz_wire::{Flow, Identity, Protocol, SECOND};
use rayon::prelude::*;

use crate::{CaptureFile, Listed, Packet, PacketObserver, Recording};

/// Stamps from several queues can be out of order by this much where a file ends.
const DISORDER_NS: u64 = SECOND / 100;
/// Files that are further apart than this are of different occasions.
const PAUSE_MAX_NS: u64 = 24 * 3600 * SECOND;

/// A file that does not say who recorded it.
pub(crate) struct Foreign {
    pub listed: Listed,
    /// If the user has said.
    pub site: Option<String>,
    pub protocol: Option<Protocol>,
}

/// Files can follow one another only within one of these.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Site(String),
    Directory(PathBuf),
    /// A pipe, by its path.
    Alone(PathBuf),
}

impl Foreign {
    fn place(&self) -> Place {
        let path = &self.listed.path;
        match &self.site {
            Some(site) => Place::Site(site.clone()),
            None if crate::pipes::is_pipe(path) => Place::Alone(path.clone()),
            None => Place::Directory(directory_of(path)),
        }
    }
}

fn directory_of(path: &Path) -> PathBuf {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    parent.canonicalize().unwrap_or_else(|_| parent.into())
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// The receive times of a file's first and last packet. The clock may have stepped between them.
#[derive(Clone, Copy, Default)]
struct Ends(Option<(u64, u64)>);

impl PacketObserver for Ends {
    #[inline]
    fn packet(&mut self, packet: &Packet<'_>) {
        self.0 = Some((self.0.map_or(packet.recv_ns, |it| it.0), packet.recv_ns));
    }
}

impl Ends {
    /// Nothing but reading all of it says where a capture ends. Damage is told when it is read again.
    fn of(path: &Path) -> Self {
        let mut ends = Self::default();
        if let Ok(mut file) = CaptureFile::open(path) {
            while matches!(file.poll_packets(&mut ends), Ok(Flow::More)) {}
        }
        ends
    }

    fn is_followed_by(self, next: Self) -> bool {
        let Some((own, next)) = self.0.zip(next.0) else { return true };
        let shorter_ns = own.1.saturating_sub(own.0).min(next.1.saturating_sub(next.0));
        own.0 < next.0
            && next.0.saturating_sub(own.1) <= PAUSE_MAX_NS
            && own.1.saturating_sub(next.0) <= DISORDER_NS.min(shorter_ns / 10)
    }
}

/// Files in order, and the ends of the latest that has any packet.
struct Series {
    files: Vec<usize>,
    latest: Ends,
}

/// Each file goes after one that it can follow: of a like name if it can, and then the latest.
fn in_series(all: &[Foreign], members: Vec<usize>) -> Vec<Vec<usize>> {
    if members.len() == 1 {
        return vec![members];
    }
    let path = |at: usize| &all[at].listed.path;
    let mut members: Vec<_> = members.into_par_iter().map(|at| (Ends::of(path(at)), at)).collect();
    members.sort_by_key(|(ends, at)| (ends.0.is_none(), ends.0, path(*at)));
    let mut found = Vec::<Series>::new();
    for (ends, at) in members {
        let name = file_name(path(at));
        let likeness = |it: &&mut Series| {
            let other = file_name(path(it.files[it.files.len() - 1]));
            let in_common = other.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            (in_common, it.latest.0.map(|it| it.1))
        };
        match found.iter_mut().filter(|it| it.latest.is_followed_by(ends)).max_by_key(likeness) {
            Some(series) => {
                series.files.push(at);
                series.latest = Ends(ends.0.or(series.latest.0));
            }
            None => found.push(Series { files: vec![at], latest: ends }),
        }
    }
    found.into_iter().map(|it| it.files).collect()
}

/// In the order given. A recording is named as the user says, or else for its file, or for its
/// directory if it is all of that; and by a whole path if another would have the same name.
pub(crate) fn recordings(all: Vec<Foreign>) -> Vec<Recording> {
    let mut places = BTreeMap::<Place, Vec<usize>>::new();
    all.iter().enumerate().for_each(|(at, it)| places.entry(it.place()).or_default().push(at));
    let mut named = Vec::new();
    for (place, members) in places {
        let found = in_series(&all, members);
        let is_only = found.len() == 1;
        named.extend(found.into_iter().map(|files| {
            let path = match &place {
                Place::Directory(directory) if is_only && files.len() > 1 => directory,
                _ => &all[files[0]].listed.path,
            };
            (files, path.clone())
        }));
    }
    named.sort_by_key(|(files, _)| files.iter().min().copied());
    let short = |files: &[usize], path: &Path| {
        all[files[0]].site.clone().unwrap_or_else(|| file_name(path))
    };
    let mut uses = HashMap::<String, usize>::new();
    named.iter().for_each(|(files, path)| *uses.entry(short(files, path)).or_default() += 1);
    let recording = |(files, path): &(Vec<usize>, PathBuf)| {
        let (first, name) = (&all[files[0]], short(files, path));
        let is_clear = first.site.is_some() || uses[&name] == 1;
        let site = if is_clear { name } else { path.to_string_lossy().into() };
        let mut recording = Recording::new(Identity { site, ..Default::default() }, None);
        recording.inputs = files.iter().map(|at| all[*at].listed.clone()).collect();
        recording.protocols.extend(first.protocol);
        recording
    };
    let mut recordings: Vec<_> = named.iter().map(recording).collect();
    // One site's recordings go together.
    let mut ranks = HashMap::new();
    recordings
        .iter()
        .zip(0..)
        .for_each(|(it, nth)| _ = ranks.entry(it.identity.site.clone()).or_insert(nth));
    recordings.sort_by_key(|it| ranks[&it.identity.site]);
    recordings
}
