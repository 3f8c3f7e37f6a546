//! What watching the way in costs the core that receives, with a tunnel between the NIC and the ring.

use std::thread::sleep;
use std::time::Duration;

use crate::Bench;
use crate::capture::TCPDUMP;
use crate::measure::{median, row, shell};
use crate::process::{ARCHIVE, RECORD, RECORDING, Running, configure, first_cpu, replay};
use crate::traffic::Kind;

/// The far end lives in a network of its own, which a sleeping process holds. Its tunnel device is
/// then moved here, so that `replay` can send into it.
const FAR_END: &str = "exec unshare -n sh -ec '
    ip link add far0 type veth peer name nic0 netns $PPID
    ip addr add 10.0.0.1/24 dev far0; ip link set far0 up
    ip link add tunnel-in type vxlan id 1 dstport 4789 local 10.0.0.1 remote 10.0.0.2
    ip link set tunnel-in netns $PPID; echo ready; exec sleep 3600'";
const NEAR_END: &str = "ip addr add 10.0.0.2/24 dev nic0; ip link set nic0 up
    ip link add tunnel0 type vxlan id 1 dstport 4789 local 10.0.0.2 remote 10.0.0.1
    ip link set tunnel0 up; ip link set tunnel-in up; sleep 1";

pub fn receiving_core(bench: &Bench) -> anyhow::Result<()> {
    let scratch = bench.scratch()?;
    let dir = scratch.path();
    bench.write(Kind::Small, &dir.join("traffic"), 1)?;
    let _far_end = Running::start(dir, FAR_END, "ready")?;
    shell(dir, NEAR_END)?;
    // Over veth the kernel receives on the sender's core, so that work shows in the sender's rate.
    let core_ns = |line: &str, ready: &str| {
        let mut receiver = Running::pinned(dir, line, ready)?;
        sleep(Duration::from_millis(300));
        let (_, rate) = replay(dir, first_cpu(), "--interface tunnel-in --topspeed --allow-live")?;
        receiver.stop()?;
        shell(dir, "rm -rf staging completed")?;
        anyhow::Ok(1e9 / rate)
    };
    // It has one ring and its join opens the stack, as ours does, and it watches nothing.
    let tcpdump = format!("{} -w /dev/null udp", TCPDUMP.replace("sub0", "tunnel0"));
    let runs = bench.repeat(|| {
        configure(dir, "tunnel0", 1, ARCHIVE)?;
        let ours = core_ns(RECORD, RECORDING)?;
        let group = dz_wire::synth::GROUP;
        shell(dir, &format!("ip addr add {group}/32 dev tunnel0 autojoin"))?;
        let theirs = core_ns(&tcpdump, "listening on")?;
        shell(dir, &format!("ip addr del {group}/32 dev tunnel0"))?;
        Ok([ours, theirs, ours - theirs])
    })?;
    let [ours, theirs, added] = [0, 1, 2].map(|nth| median(&runs, |run| run[nth]));
    row(
        "The receiving core, through a tunnel | With the recorder | With tcpdump | Added",
        format!("84 B | {ours:.0} ns | {theirs:.0} ns | {added:.0} ns"),
    );
    Ok(())
}
