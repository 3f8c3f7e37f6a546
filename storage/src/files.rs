//! Lists the capture files among the paths that a user gave.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::{CaptureFile, Found, MANIFEST_SUFFIX, ReadError, Stem, pipes};

impl Found {
    /// Every file at `paths`, once. A pipe is read to its end.
    pub fn files(&mut self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let (mut files, mut has_links) = (Vec::new(), false);
        let failed_pipes = self.copy_pipes(paths);
        for root in paths.iter().filter(|it| !failed_pipes.contains(it)) {
            if pipes::is_pipe(root) {
                files.push(root.clone());
                continue;
            }
            let (first, errors) = (files.len(), self.errors.len());
            for entry in walk(root, usize::MAX) {
                match entry {
                    Ok(entry) => {
                        has_links |= entry.path_is_symlink();
                        files.extend(self.capture_at(entry));
                    }
                    Err(error) => self.errors.push(io::Error::other(error).into()),
                }
            }
            files[first..].sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
            if (first, errors) == (files.len(), self.errors.len()) {
                let why = format!("{}: no objects or capture files here", root.display());
                self.errors.push(io::Error::other(why).into());
            }
        }
        if paths.len() > 1 || has_links {
            let (mut seen, metadata) =
                (HashSet::new(), |it: &Path| pipes::stored_at(it).metadata());
            files.retain(|it| metadata(it).map_or(true, |it| seen.insert((it.dev(), it.ino()))));
        }
        self.skipped.sort();
        files
    }

    /// All at once, since one program may be writing to several. Returns those that failed.
    fn copy_pipes<'a>(&mut self, paths: &'a [PathBuf]) -> Vec<&'a PathBuf> {
        let all: HashSet<_> = paths.iter().filter(|it| pipes::is_pipe(it)).collect();
        std::thread::scope(|scope| {
            let copies =
                Vec::from_iter(all.into_iter().map(|it| (it, scope.spawn(|| pipes::copy(it)))));
            let failures = copies.into_iter().filter_map(|(path, copy)| {
                let error = copy.join().unwrap_or_else(|it| std::panic::resume_unwind(it)).err()?;
                self.errors.push(error.into());
                Some(path)
            });
            failures.collect()
        })
    }

    /// A file that was named is always taken. One in a directory is known by its content, unless
    /// its name says that it should be a capture, so that damage to it is a failure.
    fn capture_at(&mut self, entry: DirEntry) -> Option<PathBuf> {
        let name = entry.file_name().to_string_lossy();
        let why = if entry.file_type().is_dir() {
            return None;
        } else if Stem::of_manifest(&name).is_some() {
            let object = object_of(entry.path());
            self.unpaired.extend(object.is_none().then(|| entry.path().into()));
            return object.filter(|_| entry.depth() == 0);
        } else if entry.depth() == 0 {
            return Some(entry.into_path());
        } else if is_segment_name(&name) {
            "a segment that is not published yet".into()
        } else if !entry.file_type().is_file() {
            "not a regular file; name it to have it read".into()
        } else if is_capture_name(&name) {
            return Some(entry.into_path());
        } else if let Err(ReadError::NotACapture { what, .. }) = CaptureFile::section(entry.path())
        {
            format!("not a pcap or pcapng file{what}")
        } else {
            return Some(entry.into_path());
        };
        self.skipped.push((entry.into_path(), why));
        None
    }
}

/// `root`, and what is up to `depth` levels below it. Follows links, and leaves out what is hidden.
pub fn walk(root: &Path, depth: usize) -> impl Iterator<Item = walkdir::Result<DirEntry>> + use<> {
    let is_visible =
        |it: &DirEntry| it.depth() == 0 || !it.file_name().as_encoded_bytes().starts_with(b".");
    WalkDir::new(root).max_depth(depth).follow_links(true).into_iter().filter_entry(is_visible)
}

/// The object beside a manifest, compressed or not.
pub fn object_of(manifest: &Path) -> Option<PathBuf> {
    let stem = manifest.file_name()?.to_str()?.strip_suffix(MANIFEST_SUFFIX)?;
    let beside = |suffix| manifest.with_file_name(format!("{stem}{suffix}"));
    [".pcapng.zst", ".pcapng"].map(beside).into_iter().find(|it| it.exists())
}

fn is_segment_name(name: &str) -> bool {
    name.starts_with("segment-")
}

fn is_capture_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let packed = [".zst", ".gz", ".xz", ".bz2", ".lz4"].iter().find_map(|it| name.strip_suffix(it));
    // tcpdump numbers its rotated files after the extension.
    let name = packed.unwrap_or(&name).trim_end_matches(|it: char| it.is_ascii_digit());
    matches!(name.rsplit_once('.'), Some((_, "pcap" | "pcapng" | "cap")))
}
