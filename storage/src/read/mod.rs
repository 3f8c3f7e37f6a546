//! Reads objects and any other pcap or pcapng file, compressed or not.

mod ahead;
mod census;
mod container;
mod copies;
mod decoder;
mod destinations;
mod formats;

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dz_wire::packet::{Inspection, Link};
use dz_wire::{Ending, Flow, Note, Observer, PortRole, Protocol, Section, Source, StampKind};

pub use census::{Census, Flaws};
pub(crate) use container::note_in;
use container::{Container, Fault};
pub use decoder::{Aliases, Decoder};

/// Small enough to stay in cache between decompression and parsing.
const BUFFER_LEN: usize = 256 << 10;

/// A packet as the file holds it.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub recv_ns: u64,
    pub stamp_kind: StampKind,
    /// `None` for a link type that cannot be decoded.
    pub link: Option<Link>,
    /// As the file numbers it.
    pub link_type: u16,
    pub frame: &'a [u8],
    pub wire_len: u32,
    /// From the interface's name, in an object.
    pub role: Option<PortRole>,
    /// If the file says.
    pub protocol: Option<Protocol>,
    pub drops_before: u64,
    pub inspection: Inspection,
}

/// An [`Observer`] of packets rather than datagrams.
pub trait PacketObserver {
    fn begin(&mut self, _section: &Section) {}
    fn packet(&mut self, packet: &Packet<'_>);
    fn note(&mut self, _note: &Note) {}
    fn end(&mut self, _ending: Ending) {}
}

/// Offsets count decompressed bytes. Every whole packet before one was delivered.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{path}: not a pcap or pcapng file{what}")]
    NotACapture {
        path: PathBuf,
        /// What it is, as the rest of that sentence.
        what: &'static str,
    },
    #[error("{path}: torn at offset {offset}, after {packets} whole packets; the rest is missing")]
    Torn { path: PathBuf, offset: u64, packets: u64 },
    #[error("{path}: corrupt at offset {offset}, after {packets} packets: {what}")]
    Corrupt { path: PathBuf, offset: u64, packets: u64, what: String },
    #[error(
        "{path}: written in format {version}, which this release predates; upgrade dz-recorder"
    )]
    Newer { path: PathBuf, version: u32 },
}

pub struct CaptureFile {
    path: PathBuf,
    input: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    /// Bytes at the front of `buffer` that are not parsed yet.
    held: usize,
    /// Where `buffer` starts in the file.
    offset: u64,
    ended: bool,
    /// Stored bytes that `progress` has not been told of.
    taken: Arc<AtomicU64>,
    progress: Option<Box<dyn Fn(u64) + Send>>,
    container: Container,
    /// Move it to the next object of a chain, and fragments are joined across the boundary.
    pub decoder: Decoder,
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|read| _ = self.1.fetch_add(*read as u64, Relaxed))
    }
}

impl CaptureFile {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        Self::from_reader(path, crate::pipes::open(path)?)
    }

    /// `path` only names the input in errors.
    pub fn from_reader(path: &Path, input: impl Read + Send + 'static) -> Result<Self, ReadError> {
        let taken = Arc::<AtomicU64>::default();
        let mut input = BufReader::with_capacity(128 << 10, Counted(input, taken.clone()));
        let input: Box<dyn Read + Send> = match input.fill_buf()? {
            // The second form is a skippable frame, with which pzstd begins.
            [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
                Box::new(zstd::Decoder::with_buffer(input)?)
            }
            // Each must read on past the end of a stream, as `cat` and parallel compressors join
            // several. The crates that pick a decoder by themselves stop there without a word.
            [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            [0xFD, b'7', b'z', b'X', ..] => {
                Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(input))
            }
            [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            _ => Box::new(input),
        };
        let (held, offset, ended, progress, container, decoder) = Default::default();
        let (path, buffer) = (path.into(), vec![0; BUFFER_LEN]);
        Ok(Self { path, input, buffer, held, offset, ended, taken, progress, container, decoder })
    }

    /// What the file's first section says about itself, read without the rest.
    pub fn section(path: &Path) -> Result<Section, ReadError> {
        Ok(Self::head(path)?.0.swap_remove(0))
    }

    /// Likewise, but for each of an excerpt's recordings, and with the first packet's time.
    pub(crate) fn head(path: &Path) -> Result<(Vec<Section>, u64), ReadError> {
        #[derive(Default)]
        struct First(Option<Section>, Option<u64>);
        impl PacketObserver for First {
            fn begin(&mut self, section: &Section) {
                self.0.get_or_insert_with(|| section.clone());
            }
            fn packet(&mut self, packet: &Packet<'_>) {
                self.1.get_or_insert(packet.recv_ns);
            }
        }
        let (mut file, mut first) = (Self::open(path)?, First::default());
        file.buffer.truncate(4096);
        while first.1.is_none() {
            match file.poll_packets(&mut first) {
                Ok(Flow::More) => {}
                Err(error) if first.0.is_none() => return Err(error),
                _ => break,
            }
        }
        let mut sections = file.container.members;
        if sections.is_empty() {
            sections.push(first.0.unwrap_or_default());
        }
        Ok((sections, first.1.unwrap_or(0)))
    }

    /// Reads only this one of an excerpt's recordings.
    pub fn select(&mut self, member: Option<u32>) {
        self.container.selected = member;
    }

    /// From here on, decompresses on a thread of its own. Worth it only with a core to spare.
    pub fn read_ahead(&mut self) -> io::Result<()> {
        let input = std::mem::replace(&mut self.input, Box::new(io::empty()));
        self.input = Box::new(ahead::Ahead::new(input)?);
        Ok(())
    }

    /// Calls `progress` with the number of stored bytes that each poll took.
    pub fn watch(&mut self, progress: impl Fn(u64) + Send + 'static) {
        self.progress = Some(Box::new(progress));
    }

    /// The receive time of the latest packet read, or 0.
    pub fn latest_ns(&self) -> u64 {
        self.container.latest_ns
    }

    /// Packets read so far, whatever they held.
    pub fn packets(&self) -> u64 {
        self.container.packets
    }

    /// Hands `observer` the next batch of packets.
    pub fn poll_packets(&mut self, observer: &mut impl PacketObserver) -> Result<Flow, ReadError> {
        if self.ended {
            return Ok(Flow::End);
        }
        let outcome = self.advance(observer);
        if let Some(progress) = &self.progress {
            progress(self.taken.swap(0, Relaxed));
        }
        let ending = match &outcome {
            Ok(Flow::More) => return Ok(Flow::More),
            Ok(Flow::End) => Ending::Whole,
            Err(Fault::Torn) => Ending::Incomplete,
            Err(_) => Ending::Corrupt,
        };
        self.ended = true;
        self.container.end_section(ending, observer);
        let (path, offset, packets) = (self.path.clone(), self.offset, self.packets());
        outcome.map_err(|fault| match fault {
            Fault::NotACapture => {
                ReadError::NotACapture { path, what: formats::named(&self.buffer[..self.held]) }
            }
            Fault::Torn => ReadError::Torn { path, offset, packets },
            Fault::Corrupt(what) => ReadError::Corrupt { path, offset, packets, what },
            Fault::Newer(version) => ReadError::Newer { path, version },
        })
    }

    fn advance(&mut self, observer: &mut impl PacketObserver) -> Result<Flow, Fault> {
        if self.held == self.buffer.len() {
            // The container refuses lengths that would let this run away.
            self.buffer.resize(2 * self.held, 0);
        }
        match self.input.read(&mut self.buffer[self.held..]) {
            Ok(0) if self.offset == 0 && self.held < 4 => return Err(Fault::NotACapture),
            Ok(0) if self.held == 0 => return Ok(Flow::End),
            Ok(0) => return Err(Fault::Torn),
            Ok(read) => self.held += read,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Err(Fault::Torn),
            Err(error) => return Err(Fault::Corrupt(error.to_string())),
        }
        let mut rest = &self.buffer[..self.held];
        let outcome = self.container.parse(&mut rest, observer);
        let parsed = self.held - rest.len();
        self.buffer.copy_within(parsed..self.held, 0);
        self.held -= parsed;
        self.offset += parsed as u64;
        outcome.map(|()| Flow::More)
    }
}

impl Source for CaptureFile {
    type Error = ReadError;

    fn poll(&mut self, observer: &mut impl Observer) -> Result<Flow, ReadError> {
        let mut decoder = std::mem::take(&mut self.decoder);
        let outcome = self.poll_packets(&mut decoder.feeding(observer));
        self.decoder = decoder;
        outcome
    }
}
