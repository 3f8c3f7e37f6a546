//! Reads and decompresses on another thread.

use std::io::{self, Cursor, Read, Take};
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};

const BUFFER_LEN: usize = 512 << 10;
const BUFFERS: usize = 4;

/// A buffer keeps its whole length, so that it need not be zeroed for each use.
type Filled = Take<Cursor<Vec<u8>>>;

/// Gives the same bytes as its input, and then the same error. Dropping it ends the thread.
pub(super) struct Ahead {
    filled: Receiver<io::Result<Filled>>,
    spares: Sender<Vec<u8>>,
    current: Filled,
}

impl Ahead {
    pub fn new(mut input: impl Read + Send + 'static) -> io::Result<Self> {
        let ((full, filled), (spares, used)) = (sync_channel(BUFFERS), channel::<Vec<u8>>());
        std::thread::Builder::new().name("decompress".into()).spawn(move || {
            loop {
                let mut buffer = used.try_recv().unwrap_or_default();
                buffer.resize(BUFFER_LEN, 0);
                let sent = match input.read(&mut buffer) {
                    Ok(0) => return,
                    Ok(len) => full.send(Ok(Cursor::new(buffer).take(len as u64))),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) => return drop(full.send(Err(error))),
                };
                if sent.is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { filled, spares, current: Cursor::default().take(0) })
    }
}

impl Read for Ahead {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.current.limit() == 0 {
            let Ok(next) = self.filled.recv() else { return Ok(0) };
            let used = std::mem::replace(&mut self.current, next?);
            let _ = self.spares.send(used.into_inner().into_inner());
        }
        self.current.read(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_before_the_damage_is_given_and_then_the_error() {
        let mut bytes = vec![0; 3_000_000];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let packed = zstd::encode_all(&bytes[..], 1).unwrap();
        for len in [packed.len(), 2_000_000] {
            let open = || zstd::Decoder::new(Cursor::new(packed[..len].to_vec())).unwrap();
            let read = |input: &mut dyn Read| {
                let mut out = Vec::new();
                (input.read_to_end(&mut out).map_err(|it| it.kind()), out)
            };
            let (ahead, direct) = (read(&mut Ahead::new(open()).unwrap()), read(&mut open()));
            assert!(ahead == direct && ahead.0.is_ok() == (len == packed.len()), "{len}");
        }
    }
}
