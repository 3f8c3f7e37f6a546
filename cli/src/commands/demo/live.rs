//! The demonstration's two sites: real recorders, each on the loopback device of its own network.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dz_actors::Sender;
use dz_runtime::{namespace, wall_ns};
use dz_wire::synth::{GROUP, PORTS, Publisher};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::script::{FEED, FROZEN, PATH_LOSS, SITES, is_among};

/// A private network, and the way into it.
pub struct Network(File, Sender);

struct Site {
    sender: Sender,
    recorder: Child,
    log: BufReader<ChildStderr>,
}

/// One for each site. Must be called before any thread is started.
pub fn networks() -> anyhow::Result<[Network; 2]> {
    dz_runtime::executor::probe()?;
    let denied = "network namespaces are denied";
    namespace::become_root().context(denied)?;
    let network = || {
        namespace::enter_network().context(denied)?;
        anyhow::Ok(Network(
            File::open("/proc/thread-self/ns/net")?,
            Sender::open("lo").context("packet sockets are denied")?,
        ))
    };
    Ok([network()?, network()?])
}

pub fn record(
    [first, second]: [Network; 2],
    publisher: &mut Publisher,
    out: &Path,
) -> anyhow::Result<()> {
    // The first site's ring is the smallest there is, so that a short freeze overflows it.
    let mut first = Site::start(first, SITES[0], "512KiB", out)?;
    let mut second = Site::start(second, SITES[1], "16MiB", out)?;
    let mut frozen = false;
    publisher.start_at(wall_ns());
    while let Some(datagram) = publisher.next_datagram() {
        std::thread::sleep(Duration::from_nanos(datagram.recv_ns.saturating_sub(wall_ns())));
        if std::mem::replace(&mut frozen, is_among(&datagram, &FROZEN)) != frozen {
            first.signal(if frozen { Signal::SIGSTOP } else { Signal::SIGCONT })?;
        }
        for site in [&mut first, &mut second].into_iter().take(if is_among(&datagram, &PATH_LOSS) {
            1
        } else {
            2
        }) {
            site.sender.datagram(&datagram)?;
            site.sender.flush()?;
        }
    }
    first.stop().and(second.stop())
}

impl Site {
    fn start(
        Network(network, sender): Network,
        site: &str,
        buffer: &str,
        out: &Path,
    ) -> anyhow::Result<Self> {
        let (dir, [mktdata, refdata, _]) = (out.join(site), PORTS);
        fs_err::create_dir_all(&dir)?;
        let config = format!(
            "site = \"{site}\"\nrecorder = \"demo\"\nenv = \"demo\"\n\n\
             [[feed]]\nspec = \"{FEED}\"\nmulticast_group = \"{GROUP}\"\ninterface = \"lo\"\n\
             mktdata_port = {mktdata}\nrefdata_port = {refdata}\n\n\
             [capture]\nbuffer = \"{buffer}\"\n\n\
             [archive]\nstaging_dir = \"staging\"\ncompleted_dir = \"completed\"\nrotate_interval = \"1s\"\n"
        );
        fs_err::write(dir.join("recorder.toml"), config)?;
        setns(network, CloneFlags::CLONE_NEWNET)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--config", "recorder.toml", "--run-for", "60s"]).current_dir(dir);
        let mut recorder = command.stderr(Stdio::piped()).spawn()?;
        let log = BufReader::new(recorder.stderr.take().expect("piped"));
        let (mut started, mut said) = (Self { sender, recorder, log }, String::new());
        while !said.contains(" recording to ") {
            if started.log.read_line(&mut said)? == 0 {
                bail!("the recorder at {site} did not start:\n{said}");
            }
        }
        Ok(started)
    }

    fn signal(&self, signal: Signal) -> nix::Result<()> {
        kill(Pid::from_raw(self.recorder.id() as i32), signal)
    }

    fn stop(&mut self) -> anyhow::Result<()> {
        self.signal(Signal::SIGTERM)?;
        let mut said = String::new();
        self.log.read_to_string(&mut said)?;
        ensure!(self.recorder.wait()?.success(), "a recorder failed:\n{said}");
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.recorder.kill().and_then(|()| self.recorder.wait());
    }
}
