//! A child that runs in the background, and dies with the test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub struct Process {
    child: Child,
    log: Arc<Mutex<String>>,
    reader: Option<JoinHandle<()>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (stderr, log) =
            (BufReader::new(child.stderr.take().unwrap()), Arc::<Mutex<String>>::default());
        let shared = log.clone();
        let reader = std::thread::spawn(move || {
            stderr
                .lines()
                .map_while(Result::ok)
                .for_each(|line| *shared.lock().unwrap() += &(line + "\n"));
        });
        Self { child, log, reader: Some(reader) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        super::wait_until(text, || {
            self.log().contains(text) || self.reader.as_ref().unwrap().is_finished()
        });
        assert!(self.log().contains(text), "it ended without {text:?}");
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    /// Returns once it is stopped.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let stat = format!("/proc/{}/stat", self.id());
        super::wait_until("stopped", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    }

    /// Its exit status and its log.
    pub fn wait(mut self) -> (Option<i32>, String) {
        let status = self.child.wait().unwrap();
        self.reader.take().unwrap().join().unwrap();
        (status.code(), self.log())
    }

    #[track_caller]
    pub fn stop(self) -> String {
        self.signal(Signal::SIGTERM);
        let (code, log) = self.wait();
        assert_eq!(code, Some(0), "{log}");
        println!("{log}");
        log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            println!("{}", self.log());
        }
    }
}

/// `request` is a method and a path. Returns the status, or 0 if nothing answered, and the body.
pub fn http(addr: &str, request: &str, token: &str) -> (u16, String) {
    let attempt = || {
        let mut stream = TcpStream::connect(addr).ok()?;
        let authorization = if token.is_empty() {
            String::new()
        } else {
            format!("Authorization: Bearer {token}\r\n")
        };
        stream
            .write_all(
                format!("{request} HTTP/1.1\r\nHost: test\r\n{authorization}\r\n").as_bytes(),
            )
            .ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).ok()?;
        Some((answer.get(9..12)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.into()))
    };
    attempt().unwrap_or_default()
}
