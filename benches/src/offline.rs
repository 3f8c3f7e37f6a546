//! Reading objects, against `zstd -t`: the least that any reader must do.

use dz_storage::{ArchiveWriter, ObjectHeader};
use dz_wire::synth::{Fault, Plan, Publisher};

use crate::measure::{binary, median, shell};
use crate::{Bench, SIZES};

pub fn against_zstd(bench: &Bench) -> anyhow::Result<()> {
    println!(
        "\n| Datagram | Command | Ours, ns | `zstd -t`, ns | Times its CPU |\n|---|---|---|---|---|"
    );
    let recorder = binary("dz-recorder").display().to_string();
    for (quotes, size) in SIZES {
        let (dir, plan) = (
            bench.scratch()?,
            Plan { faults: vec![Fault::SequenceGap; 1000], ..bench.plan(quotes) },
        );
        let (count, mut publisher) = (plan.count as f64, Publisher::new(plan));
        let mut archive =
            ArchiveWriter::new(&dir.path().join("objects"), ObjectHeader::synthetic("ams"))?;
        while let Some(datagram) = publisher.next_datagram() {
            archive.datagram(&datagram)?;
        }
        archive.rotate()?;
        for (name, script) in [
            ("verify", format!("{recorder} verify objects")),
            ("report", format!("{recorder} report objects")),
        ] {
            let run =
                |_| Ok((shell(dir.path(), &script)?, shell(dir.path(), "zstd -qt objects/*.zst")?));
            let runs: Vec<_> = (0..bench.runs).map(run).collect::<anyhow::Result<_>>()?;
            let [ours, peer] = [median(&runs, |it| it.0 / count), median(&runs, |it| it.1 / count)];
            println!(
                "| {size} | {name} | {ours:.0} | {peer:.0} | {:.2}× |",
                median(&runs, |it| it.0 / it.1)
            );
        }
    }
    Ok(())
}
