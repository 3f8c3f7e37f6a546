//! What systemd is told.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use crate::rig::store::LOADER;
use crate::rig::*;

const NOWHERE: &str = "[clickhouse]\nendpoint = \"http://127.0.0.1:1\"\ndatabase = \"d\"\n";

/// A program, and systemd's end of its socket.
struct Service(Process, UnixDatagram);

impl Service {
    fn start(rig: &Rig, program: &str, line: &str) -> Self {
        let path = rig.path(&format!("notify-{}", fastrand::u32(..)));
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let mut command = rig.command("sh", "-c");
        command.arg(format!("WATCHDOG_PID=$$ exec {program} {line}"));
        command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "1000000");
        let service = Self(Process::spawn(&mut command), socket);
        assert_eq!(service.next(), "READY=1");
        service
    }

    fn next(&self) -> String {
        let mut buffer = [0; 4096];
        let len = self.1.recv(&mut buffer).expect("a notification");
        String::from_utf8_lossy(&buffer[..len]).trim_end().into()
    }

    /// Reads up to a message that holds `text`.
    fn says(&self, text: &str) {
        assert!((0..400).any(|_| self.next().contains(text)), "never {text:?}");
    }

    fn joins(&self) {
        let joined = |it: String| it.starts_with("STATUS=") && !it.contains("not joined");
        assert!((0..400).any(|_| joined(self.next())));
    }

    fn stop(self) {
        self.0.signal(nix::sys::signal::Signal::SIGTERM);
        self.says("STOPPING=1");
        self.0.wait();
    }
}

#[test]
fn with_no_tunnel_a_full_disk_and_no_store_all_three_start_stay_alive_and_recover() {
    let Some(mut rig) = Rig::new() else { return };
    let Some(()) = rig.mount("ext4", 32) else { return };
    rig.sh("cd disk; mkdir staging completed spool; cat /dev/zero > full 2>/dev/null || true; sync -f .
        for n in $(seq 500); do mkdir full$n 2>/dev/null || break; done; ! mkdir more 2>/dev/null");
    let (recorder, ports) =
        (config(&feed(0, "tunnel0"), "", ""), "[metrics]\nlisten_addr = \"127.0.0.1:0\"");
    rig.write("recorder.toml", &recorder);
    rig.write("live.toml", recorder.split("[archive]").next().unwrap().to_owned() + ports);
    let inline = "[inline]\nspool_dir = \"disk/spool\"\nledger = \"disk/live\"\nwindow_interval = \"100ms\"\n";
    rig.write("inline.toml", inline.to_owned() + NOWHERE);
    let loader = "[loader]\nsite = \"ams\"\nrecorder = \"r1\"\nobjects_dir = \"disk/completed\"\nledger = \"disk/ledger\"\n";
    rig.write("loader.toml", loader.to_owned() + NOWHERE);
    let services = [
        (RECORDER, "--config recorder.toml --run-for 2m"),
        (RECORDER, "--config live.toml --inline-config inline.toml --run-for 2m"),
        (LOADER, "--config loader.toml --watch"),
    ]
    .map(|(program, line)| Service::start(&rig, program, line));
    services[..2].iter().for_each(|it| it.says("STATUS=feed f0 is not joined"));
    let stay_alive = || (0..3).for_each(|_| services.iter().for_each(|it| it.says("WATCHDOG=1")));
    stay_alive();

    let (Some(mut tunnel), mut sent) = (Tun::create("tunnel0"), Numbered::to(0, 100)) else {
        return;
    };
    services[..2].iter().for_each(Service::joins);
    tunnel.send(&mut sent, 10);
    services[..2].iter().for_each(|it| it.says("STATUS=feed f0 cannot be written"));
    stay_alive();

    rig.sh("rm -r disk/full*; sync -f disk");
    services[..2].iter().for_each(|it| it.says("STATUS=recording"));
    services.into_iter().for_each(Service::stop);
    rig.archive(0).assert_whole(&sent);
    rig.write("inline.toml", inline.to_owned() + "[files]\ndir = \"tables\"\nformat = \"jsonl\"");
    rig.run("--config live.toml --inline-config inline.toml --run-for 1s").ok();
    assert_eq!(crate::loader::rows(&rig, "tables", "datagram").len(), 10);
}

#[test]
fn a_capture_actor_that_does_not_turn_starves_the_watchdog() {
    let Some(rig) = Rig::new() else { return };
    rig.write("recorder.toml", config(&feed(0, "sub0"), "", ""));
    let service = Service::start(&rig, RECORDER, "--config recorder.toml --run-for 2m");
    service.says("WATCHDOG=1");
    // Failing again and again, it comes to wait for longer than the watchdog does.
    while scraped("actor_restarts_total") < 6.0 {
        rig.write("panics/capture-0", "");
        pause(5);
        service.1.set_nonblocking(true).unwrap();
        while service.1.recv(&mut [0]).is_ok() {}
    }
    rig.sh("rm -f panics/capture-0");
    service.1.set_nonblocking(false).unwrap();
    let said: Vec<_> = (0..4).map(|_| service.next()).collect();
    assert!(said[2..].iter().all(|it| it.contains("capture-0 is not running")), "{said:?}");
    service.says("WATCHDOG=1");
    service.stop();
}
