//! `report` on other venues' captures, each looped into one long file.

use std::io::Write;
use std::path::Path;

use dz_analysis::incident::Renumbering;
use dz_storage::excerpt::{ExcerptWriter, Format};
use dz_storage::{CaptureFile, Decoder, Found, Packet};
use dz_wire::packet::{HEADERS_LEN, Link, Udp};
use dz_wire::{Datagram, Source};

use crate::Bench;
use crate::measure::Target::Within;
use crate::measure::{compare, shell};

/// A shorter capture is no sample of a feed.
const DATAGRAMS_MIN: usize = 1000;
/// Under any capture's length, so that zstd finds nothing of the pass before, as in real traffic.
const WINDOW_LOG: u32 = 17;

pub fn against_zstd(bench: &Bench) -> anyhow::Result<()> {
    for path in Found::default().files(bench.venues.as_slice()) {
        let (mut file, mut pass) = (CaptureFile::open(&path)?, Vec::new());
        file.decoder = Decoder::default().previewing([(&*path, None)].into_iter(), false);
        file.drain(&mut |it: &Datagram<'_>| {
            pass.push((Datagram { payload: &[], ..*it }, it.payload.to_vec()))
        })?;
        if pass.len() < DATAGRAMS_MIN {
            continue;
        }
        let dir = bench.scratch()?;
        let count =
            write_looped(&pass, &dir.path().join("looped.zst"), bench.mebibytes << 20)? as f64;
        let cost = |script| shell(dir.path(), script).map(|it| it.cpu_ns / count);
        let runs = bench.repeat(|| {
            Ok((cost("dz-recorder report looped.zst")?, cost("zstd -qt looped.zst")?))
        })?;
        compare(["`report`", pass[0].0.protocol.name(), "`zstd -t`", "ns"], &runs, Within(2.0));
    }
    Ok(())
}

/// Returns how many datagrams it wrote.
fn write_looped(
    pass: &[(Datagram<'_>, Vec<u8>)],
    path: &Path,
    bytes: u64,
) -> anyhow::Result<usize> {
    let datagrams = || pass.iter().map(|(it, payload)| Datagram { payload, ..*it });
    let mut renumbering = Renumbering::default();
    datagrams().for_each(|it| renumbering.learn(&it));
    let period_ns =
        (pass[pass.len() - 1].0.recv_ns - pass[0].0.recv_ns).next_multiple_of(dz_wire::SECOND);
    let passes =
        bytes.div_ceil(datagrams().map(|it| (HEADERS_LEN + it.payload.len()) as u64).sum());
    let mut encoder =
        dz_storage::compressor(std::fs::File::create(path)?, dz_storage::DEFAULT_LEVEL)?;
    encoder.window_log(WINDOW_LOG)?;
    let mut writer = ExcerptWriter::new(encoder, Format::Pcap, &[], "");
    for (nth, datagram) in (0..passes).flat_map(|nth| datagrams().map(move |it| (nth, it))) {
        let Datagram { src, dst, ttl, payload, wire_len, recv_ns, .. } = datagram;
        let mut frame =
            [&Udp { src, dst, ttl, payload, wire_len }.sendable_headers()[..], payload].concat();
        renumbering.apply(&datagram, &mut frame[HEADERS_LEN..], (nth, nth * period_ns));
        writer.packet(
            0,
            &Packet {
                recv_ns: recv_ns + nth * period_ns,
                stamp_kind: Default::default(),
                link: Some(Link::Ethernet),
                link_type: 1,
                frame: &frame,
                wire_len: frame.len() as u32,
                role: None,
                protocol: None,
                drops_before: 0,
                inspection: Default::default(),
            },
        )?;
    }
    writer.finish()?.finish()?.flush()?;
    Ok(passes as usize * pass.len())
}
