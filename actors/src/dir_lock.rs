//! Keeps a second recorder out of a directory.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::bail;
use fs_err as fs;

/// The lock is on the directory itself, so it leaves no file and dies with the process.
pub(crate) struct DirLock {
    /// Where the configuration names the directory.
    key: &'static str,
    dir: PathBuf,
    handle: File,
}

impl DirLock {
    pub fn take(key: &'static str, dir: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(dir)?;
        let handle: File = fs::File::open(dir)?.into();
        match crate::patiently(|| handle.try_lock()) {
            Ok(()) => Ok(Self { key, dir: dir.into(), handle }),
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", dir.display()),
            Err(TryLockError::WouldBlock) => bail!(
                "another recorder is using {}\n  fix: stop it, or give this one its own {key}",
                dir.display()
            ),
        }
    }

    /// Makes the directory and takes it again, if it has been deleted or replaced.
    pub fn renew(&mut self) -> anyhow::Result<()> {
        let (held, named) = (self.handle.metadata()?, self.dir.metadata());
        if !named.is_ok_and(|it| (it.dev(), it.ino()) == (held.dev(), held.ino())) {
            *self = Self::take(self.key, &self.dir)?;
        }
        Ok(())
    }
}
