//! Writes what a world's recorders would, and reads it as `report` does.

use std::io;
use std::path::{Path, PathBuf};

use dz_query::report::{Ruled, Survey};
use dz_query::{Inputs, Problems, Scope};
use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::packet::Udp;
use dz_wire::*;
use fastrand::Rng;

use super::world::*;

pub struct Files {
    dir: tempfile::TempDir,
    pub inputs: Inputs,
}

impl Files {
    /// Its one input is a new directory.
    pub fn empty() -> Self {
        // Every object is synced, which takes far longer on a disk.
        let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        Self { inputs: Inputs::at(vec![dir.path().into()]), dir }
    }

    pub fn survey(&self) -> Survey {
        let problems = Problems::default();
        let survey = Survey::of(&self.inputs, &Scope::ALL, &problems).unwrap();
        assert_eq!(problems.list(), [""; 0]);
        survey
    }
}

fn write_foreign(world: &World, site: &Site, path: &Path) -> io::Result<()> {
    // Little-endian pcap with nanosecond stamps, of Ethernet frames.
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let mut file = words(&[0xA1B2_3C4D, 0x0004_0002, 0, 0, 65_535, 1]);
    for it in site.arrivals.iter().filter(|it| it.fate == Fate::Kept) {
        world.deliver(it, |Datagram { src, dst, ttl, payload, wire_len, .. }| {
            let frame =
                [&Udp { src, dst, ttl, payload, wire_len }.synthesised_headers()[..], payload]
                    .concat();
            let (seconds, ns, len) = (it.recv_ns / SECOND, it.recv_ns % SECOND, frame.len() as u32);
            file.extend(words(&[seconds as u32, ns as u32, len, len]).into_iter().chain(frame));
        });
    }
    std::fs::write(path, file)
}

fn write_archive(world: &World, site: &Site, dir: &Path, rng: &mut Rng) -> io::Result<()> {
    let mut header = ObjectHeader::synthetic(&site.name);
    header.identity.recorder.clone_from(&site.recorder);
    header.roles_joined.iter_mut().for_each(|it| it.group = world.group);
    let (mut archive, every) = (ArchiveWriter::new(dir, header)?, rng.choice([60, 1000]).unwrap());
    let stamps = |it: Option<&Arrival>| it.map(|it| it.recv_ns);
    if let Some(Listened { stamps_ns: (from_ns, to_ns), .. }) = site.listened {
        let until_ns = stamps(site.arrivals.first()).unwrap_or(to_ns);
        archive.silence(from_ns.min(until_ns), until_ns)?;
    }
    for (nth, it) in site.arrivals.iter().enumerate() {
        if rng.u32(..every) == 0 {
            archive.rotate()?;
        }
        let mut written = Ok(());
        match it.note(nth) {
            Some(note) => archive.note(&note)?,
            None if it.fate == Fate::Kept => {
                world.deliver(it, |it| written = archive.datagram(&it))
            }
            None => {
                archive.rotate()?;
                world.deliver(it, |it| written = archive.datagram(&it));
                let evicted = archive.rotate()?.expect("it has a datagram");
                let name = evicted.to_str().unwrap().replace(".pcapng.zst", ".manifest.json");
                [evicted, name.into()].iter().try_for_each(std::fs::remove_file)?;
            }
        }
        written?;
    }
    archive.rotate()?;
    if let Some((listened, last_ns)) = site.listened.zip(stamps(site.arrivals.last())) {
        archive.silence(last_ns, listened.stamps_ns.1.max(last_ns))?;
    }
    Ok(())
}

impl World {
    /// Its objects are cut where `rng` says.
    pub fn write(&self, rng: &mut Rng) -> Files {
        let dir = Files::empty().dir;
        let write = |(nth, site): (usize, &Site)| -> PathBuf {
            let own = dir.path().join(nth.to_string());
            std::fs::create_dir(&own).unwrap();
            if site.foreign {
                let path = own.join(&site.name);
                write_foreign(self, site, &path).unwrap();
                return path;
            }
            write_archive(self, site, &own, rng).unwrap();
            own
        };
        let inputs = Inputs::at(self.sites.iter().enumerate().map(write).collect());
        Files { dir, inputs }
    }

    fn print(&self, gaps: &[Ruled]) {
        for (index, Sent { kind, channel, role, era, reset_count, seq, at_ns, .. }) in
            self.sent.iter().enumerate()
        {
            let fate = |site: &Site| match site.arrivals.iter().position(|it| it.sent == index) {
                Some(at) => format!("{:?}@{at}", site.arrivals[at].fate),
                None => "-".into(),
            };
            let fates = Vec::from_iter(self.sites.iter().map(fate)).join(" ");
            println!(
                "{at_ns} {channel}/{role} era {era} count {reset_count} {seq} {kind:?}: {fates}"
            );
        }
        for (nth, site) in self.sites.iter().enumerate() {
            for it in self.fold(site, &mut Rng::with_seed(0)).runs {
                let (first, last, sent) = (it.first_seq, it.last_seq, it.first_send_ts.0);
                println!(
                    "run at {nth}: {}/{} {first}-{last} from {sent}",
                    it.channel_id, it.dst_port
                );
            }
        }
        for Ruled { vantage, row, at_edge, .. } in gaps {
            let (channel, role, from, to) =
                (row.channel_id, row.port_role, row.missing_from, row.missing_to);
            println!("at {vantage}: {channel}/{role} {from}-{to} {:?} edge={at_edge}", row.reason);
        }
    }

    /// The report's gaps, with vantages named by their indexes among the sites.
    pub fn report(&self, files: &Files) -> Vec<Ruled> {
        let survey = files.survey();
        let site_of = |vantage: usize| {
            let part = survey.parts().find(|it| it.vantage == vantage).unwrap();
            let path = &part.recording.inputs[0].path;
            files.inputs.paths.iter().position(|own| path.starts_with(own)).unwrap()
        };
        let mut gaps = Vec::new();
        let take = |gap: Ruled| {
            let seen_at = gap.seen_at.iter().copied().map(site_of).collect();
            gaps.push(Ruled { vantage: site_of(gap.vantage), seen_at, ..gap });
            Ok(())
        };
        survey.each_gap(take).unwrap();
        if std::env::var_os("SCENARIO").is_some() {
            self.print(&gaps);
        }
        gaps
    }
}
