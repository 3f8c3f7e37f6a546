//! What is on disk: objects, manifests, the staging directory and its budget, and any capture
//! file. Usable alone, with ordinary blocking I/O.
//!
//! ```
//! use dz_storage::{ArchiveWriter, CaptureFile, ObjectHeader};
//! use dz_wire::synth::{Plan, Publisher};
//! use dz_wire::{Datagram, Source};
//!
//! let dir = tempfile::tempdir()?;
//! let mut archive = ArchiveWriter::new(dir.path(), ObjectHeader::synthetic("ams"))?;
//! let mut publisher = Publisher::new(Plan::new(1000));
//! while let Some(datagram) = publisher.next_datagram() {
//!     archive.datagram(&datagram)?;
//! }
//! let object = archive.rotate()?.expect("something was written");
//!
//! let mut count = 0;
//! CaptureFile::open(&object)?.drain(&mut |_: &Datagram| count += 1)?;
//! assert_eq!(count, 1000);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod archive;
mod comment;
mod contents;
pub mod durable;
pub mod excerpt;
mod files;
mod grouping;
mod header;
mod inputs;
pub mod ledger;
mod manifest;
mod names;
mod object;
pub mod pcapng;
pub mod pipes;
mod read;
pub mod spool;
pub mod staging;
mod time;
pub mod venue;
mod verify;

pub use archive::ArchiveWriter;
pub use files::{object_of, walk};
pub use header::{Framing, ObjectHeader, RoleJoined};
pub use inputs::*;
pub use manifest::{FORMAT_VERSION, InstanceCoverage, Manifest};
pub use names::{
    Kind, MANIFEST_SUFFIX, Stem, is_directory_name, is_feed_directory, key_prefix, manifest_path,
};
pub use object::{DEFAULT_LEVEL, ObjectWriter, compressor};
pub use read::{Aliases, CaptureFile, Census, Decoder, Flaws, Packet, PacketObserver, ReadError};
pub use time::*;
pub use verify::{Verified, VerifyError, check_digest, verify};
