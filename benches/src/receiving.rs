//! The kernel's work for each datagram, on the core that receives it.

use std::thread::sleep;
use std::time::Duration;

use dz_wire::synth::GROUP;

use crate::Bench;
use crate::capture::TCPDUMP;
use crate::measure::{median, row, shell};
use crate::process::{ARCHIVE, RECORD, RECORDING, Running, configure, flood};
use crate::traffic::{Kind, group};

pub fn by_feeds(bench: &Bench) -> anyhow::Result<()> {
    let groups = Vec::from_iter((0..41).rev().map(|nth| format!("dst host {}", group(nth))));
    let tcpdump = format!("{TCPDUMP} -w /dev/null 'udp and ({})'", groups.join(" or "));
    let netsniff = "netsniff-ng -i sub0 -o /dev/null -s -M -A -Q -S 64MiB -f udp";
    for kind in [Kind::Small, Kind::Large] {
        let scratch = bench.scratch()?;
        let dir = scratch.path();
        bench.write(kind, &dir.join("traffic"), 1)?;
        // Over veth the kernel receives on the sender's core, so that work shows in the sender's rate.
        let core_ns = |line: &str, ready: &str| {
            let mut receiver = Running::pinned(dir, line, ready)?;
            sleep(Duration::from_millis(300));
            let (_, rate) = flood(dir)?;
            receiver.stop()?;
            shell(dir, "rm -rf staging completed")?;
            anyhow::Ok(1e9 / rate)
        };
        let ours = |feeds| {
            configure(dir, "sub0", feeds, ARCHIVE).and_then(|()| core_ns(RECORD, RECORDING))
        };
        // A peer's host must join too, which lets the packet on into the stack, as ours does.
        let joined = |line: &str, ready: &str| {
            shell(dir, &format!("ip addr add {GROUP}/32 dev sub0 autojoin"))?;
            let outcome = core_ns(line, ready);
            shell(dir, &format!("ip addr del {GROUP}/32 dev sub0")).and(outcome)
        };
        let runs = bench.repeat(|| {
            let nothing = joined("sh -c 'echo ready; exec sleep 600'", "ready")?;
            Ok([
                nothing,
                ours(1)?,
                ours(15)?,
                ours(41)?,
                joined(&tcpdump, "listening on")?,
                joined(netsniff, "Running")?,
            ])
        })?;
        let added =
            [1, 2, 3, 4, 5].map(|nth| format!("{:.0}", median(&runs, |run| run[nth] - run[0])));
        let (nothing, ratio) = (median(&runs, |run| run[0]), median(&runs, |run| run[3] / run[1]));
        row(
            "Traffic | With no capture, ns | Added by one feed | 15 feeds | 41 feeds | tcpdump, 41 groups | netsniff-ng | 41 feeds against one",
            format!("{} | {nothing:.0} | {} | {ratio:.2}×", kind.name(), added.join(" | ")),
        );
    }
    Ok(())
}
