//! File operations whose result survives a crash. Every error names its path.

use std::io::{self, Read, Write};
use std::path::Path;

use fs_err as fs;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// Far above a manifest with every instance and loss that it can list.
const JSON_MAX: u64 = 64 << 20;

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    fs::File::open(dir)?.sync_all()
}

/// Renames a synced file, and syncs the directory that it lands in.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    let dir = to.parent().filter(|dir| !dir.as_os_str().is_empty());
    sync_dir(dir.unwrap_or(Path::new(".")))
}

/// Makes `path` appear whole or not at all, by way of `temporary`.
pub fn write(temporary: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let attempt = || {
        let mut file = fs::File::create(temporary)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        rename(temporary, path)
    };
    attempt().inspect_err(|_| drop(fs::remove_file(temporary)))
}

pub fn write_json(temporary: &Path, path: &Path, value: &impl Serialize) -> io::Result<()> {
    write(temporary, path, &serde_json::to_vec_pretty(value)?)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(JSON_MAX).read_to_end(&mut bytes)?;
    serde_json::from_slice(&bytes).map_err(|error| {
        io::Error::new(io::ErrorKind::InvalidData, format!("{}: {error}", path.display()))
    })
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Turns "the disk is full" into `None`, for what can be done later.
pub fn if_room<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    match result {
        Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded) => Ok(None),
        other => other.map(Some),
    }
}

/// False if it was already gone.
pub fn remove(path: &Path) -> io::Result<bool> {
    Ok(if_present(fs::remove_file(path))?.is_some())
}

/// A file's length and its SHA-256 in hex.
pub fn digest(path: &Path) -> io::Result<(u64, String)> {
    let (mut file, mut buffer) = (fs::File::open(path)?, vec![0; 256 << 10]);
    let (mut len, mut hasher) = (0, Sha256::new());
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
        len += read as u64;
    }
    Ok((len, hex::encode(hasher.finalize())))
}

/// Whether `dir` is a directory that can be written in, or could be made.
pub fn can_write_in(dir: &Path) -> bool {
    use nix::unistd::{AccessFlags, eaccess};
    let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.into());
    let nearest = dir.ancestors().find(|it| it.symlink_metadata().is_ok());
    nearest
        .is_some_and(|it| it.is_dir() && eaccess(it, AccessFlags::W_OK | AccessFlags::X_OK).is_ok())
}

/// What a packed file starts with. The last byte is the format's version.
const PACKED_MAGIC: [u8; 4] = *b"DZP\x01";
/// A longer one is decompressed twice rather than held, so that a bomb takes no memory.
const UNPACKED_HELD: u64 = 32 << 20;
const UNPACKED_MAX: u64 = 1 << 30;

/// A compact, checksummed form that names its fields, so that later releases can add to them.
pub fn pack(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut out = io::BufWriter::new(crate::compressor(PACKED_MAGIC.to_vec(), 1)?);
    rmp_serde::encode::write_named(&mut out, value).map_err(io::Error::other)?;
    out.into_inner().map_err(|error| error.into_error())?.finish()
}

pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let packed = bytes
        .strip_prefix(&PACKED_MAGIC)
        .ok_or_else(|| invalid("not in a format that this release knows".into()))?;
    // All of it first, so that nothing is believed before the checksum has been.
    let (mut decoder, mut plain) = (zstd::Decoder::with_buffer(packed)?, Vec::new());
    decoder.by_ref().take(UNPACKED_HELD).read_to_end(&mut plain)?;
    let value = match io::copy(&mut decoder.take(UNPACKED_MAX), &mut io::sink())? {
        0 => rmp_serde::from_slice(&plain),
        UNPACKED_MAX => return Err(invalid("it unpacks to over 1 GiB".into())),
        _ => rmp_serde::from_read(io::BufReader::new(zstd::Decoder::with_buffer(packed)?)),
    };
    value.map_err(|error| invalid(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_too_long_to_hold_is_still_unpacked_whole() {
        let value = vec!["x".repeat(1 << 20); 1 + (UNPACKED_HELD >> 20) as usize];
        assert!(unpack::<Vec<String>>(&pack(&value).unwrap()).unwrap() == value);
    }
}
