//! What a recorder published, verified and held against what was sent.

use std::path::{Path, PathBuf};

use dz_storage::{CaptureFile, Decoder, Found, Manifest};
use dz_wire::{Cause, Datagram, Loss, Source};

use super::Numbered;

#[derive(Default)]
pub struct Archive {
    pub paths: Vec<PathBuf>,
    pub manifests: Vec<Manifest>,
    /// Each with its payload beside it.
    pub datagrams: Vec<(Datagram<'static>, Vec<u8>)>,
}

impl Archive {
    #[track_caller]
    pub fn read(dir: &Path) -> Self {
        // The shared pool's threads are outside this test's mount namespace.
        let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
        let found = pool.install(|| Found::at(&[dir.into()]));
        let (mut archive, mut decoder) = (Self::default(), Decoder::default());
        assert!(found.errors.is_empty() && found.unpaired.is_empty(), "{found:?}");
        for input in found.recordings.into_iter().flat_map(|it| it.inputs) {
            archive.manifests.extend(dz_storage::verify(&input.path).unwrap().manifest);
            let mut file = CaptureFile::open(&input.path).unwrap();
            file.decoder = decoder;
            let mut keep = |it: &Datagram| {
                archive.datagrams.push((Datagram { payload: &[], ..*it }, it.payload.into()))
            };
            file.drain(&mut keep).unwrap();
            decoder = file.decoder;
            archive.paths.push(input.path);
        }
        archive
    }

    pub fn losses(&self, cause: Cause) -> Vec<Loss> {
        self.manifests
            .iter()
            .flat_map(|it| &it.losses)
            .filter(|it| it.cause == cause)
            .copied()
            .collect()
    }

    pub fn declared(&self) -> u64 {
        self.manifests.iter().map(|it| it.capture_drop_total).sum()
    }

    /// In the order archived.
    pub fn sequences(&self, channel_id: u8) -> Vec<u64> {
        let headers =
            self.datagrams.iter().filter_map(|(_, payload)| dz_wire::Header::new(payload));
        headers.filter(|it| it.channel_id() == channel_id).map(|it| it.sequence()).collect()
    }

    #[track_caller]
    pub fn assert_whole(&self, feed: &Numbered) {
        let found = self.sequences(feed.channel_id);
        assert!(
            found.iter().copied().eq(0..feed.sent.len() as u64),
            "{} of {}",
            found.len(),
            feed.sent.len()
        );
    }

    /// Everything sent is archived once, or counted, or inside a blind interval. Returns how many
    /// are not archived.
    #[track_caller]
    pub fn assert_accounts_for(&self, feed: &Numbered) -> u64 {
        let mut held = vec![false; feed.sent.len()];
        for seq in self.sequences(feed.channel_id) {
            assert!(!std::mem::replace(&mut held[seq as usize], true), "{seq} is archived twice");
        }
        let blind = self.losses(Cause::Blind);
        let missing: Vec<_> = feed.sent.iter().enumerate().filter(|(seq, _)| !held[*seq]).collect();
        let watched = |(_, (from, to)): &&(usize, &(u64, u64))| {
            !blind.iter().any(|it| it.from_ns <= *to && *from <= it.to_ns)
        };
        let unseen: Vec<_> = missing.iter().filter(watched).collect();
        assert!(
            (unseen.len() as u64..=missing.len() as u64).contains(&self.declared()),
            "{} declared, {} missing, {} of them outside {blind:?}: {:?} to {:?}",
            self.declared(),
            missing.len(),
            unseen.len(),
            unseen.first(),
            unseen.last(),
        );
        missing.len() as u64
    }
}
