//! Lets a pipe be read as a file can: more than once.
//!
//! Each is copied to a temporary file that has no name, and so goes when the process does.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::{CaptureFile, ReadError};

/// Enough for the first block of any compression.
const HEAD_LEN: u64 = 4 << 20;

/// By the path that was given.
static COPIES: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

pub(crate) fn is_pipe(path: &Path) -> bool {
    path == Path::new("-") || path.metadata().is_ok_and(|it| it.file_type().is_fifo())
}

/// Opening this gives the file an offset of its own.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Where the bytes of `path` are: there, unless it is a pipe that has been copied.
pub fn stored_at(path: &Path) -> PathBuf {
    COPIES.lock().expect("nothing panics").get(path).map_or_else(|| path.into(), path_of)
}

pub(crate) fn open(path: &Path) -> io::Result<fs_err::File> {
    fs_err::File::open(stored_at(path))
}

/// Reads a pipe to its end, unless that has been done.
pub(crate) fn copy(path: &Path) -> io::Result<()> {
    if stored_at(path) != path {
        return Ok(());
    }
    let mut pipe: Box<dyn Read> = if path != Path::new("-") {
        Box::new(fs_err::File::open(path)?)
    } else if io::stdin().is_terminal() {
        return Err(io::Error::other("-: stdin is a terminal; pipe a capture into it"));
    } else {
        Box::new(io::stdin())
    };
    let mut fill = || {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut pipe.by_ref().take(HEAD_LEN), &mut file)?;
        // What is no capture may never end.
        if !matches!(CaptureFile::section(&path_of(&file)), Err(ReadError::NotACapture { .. })) {
            io::copy(&mut pipe, &mut file)?;
        }
        io::Result::Ok(file)
    };
    let file = fill().map_err(|error| {
        let (path, dir) = (path.display(), std::env::temp_dir());
        let dir = dir.display();
        io::Error::other(format!(
            "{path}: cannot be copied to {dir}: {error}; set TMPDIR to another place"
        ))
    })?;
    COPIES.lock().expect("nothing panics").insert(path.into(), file);
    Ok(())
}
