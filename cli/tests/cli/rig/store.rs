//! A real ClickHouse engine, and a proxy in front of it that misbehaves on request.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dz_sinks::clickhouse::{Account, Server};

use super::{Rig, skip};

pub const LOADER: &str = env!("CARGO_BIN_EXE_dz-recorder-load");

/// The interpreter that `scripts/test` set up.
pub fn python() -> Option<String> {
    std::env::var("DZ_TEST_PYTHON").ok().or_else(|| skip("DZ_TEST_PYTHON, which scripts/test sets"))
}

/// A database of its own: on the server that `DZ_TEST_CLICKHOUSE` names, or else on an embedded one.
pub struct Store {
    pub endpoint: String,
    pub database: String,
    front: Option<(Child, tempfile::TempDir)>,
}

impl Store {
    pub fn empty() -> Option<Self> {
        let database = format!("dz_test_{:x}", fastrand::u64(..));
        // From a private network, no other server can be reached.
        let network = |of: &str| std::fs::read_link(format!("/proc/{of}/ns/net")).ok();
        if let Ok(endpoint) = std::env::var("DZ_TEST_CLICKHOUSE")
            && network("thread-self") == network("self")
        {
            return Some(Self { endpoint, database, front: None });
        }
        let dir = tempfile::tempdir().unwrap();
        let (front, port) = start_front(dir.path(), "0")?;
        Some(Self {
            endpoint: format!("http://127.0.0.1:{port}"),
            database,
            front: Some((front, dir)),
        })
    }

    pub fn with_schema(rig: &Rig) -> Option<Self> {
        let store = Self::empty()?;
        store.apply(rig);
        Some(store)
    }

    pub fn apply(&self, rig: &Rig) -> String {
        rig.run(&format!("schema apply --endpoint {} --database {}", self.endpoint, self.database))
            .ok()
            .out
    }

    /// Kills the embedded engine, and starts it again on the same data.
    pub fn crash(&mut self) {
        if let Some((front, dir)) = &mut self.front {
            front.kill().and_then(|()| front.wait()).unwrap();
            *front = start_front(dir.path(), self.endpoint.rsplit(':').next().unwrap()).unwrap().0;
        }
    }

    pub fn server(&self) -> Server {
        let (endpoint, database, user) =
            (self.endpoint.clone(), self.database.clone(), "default".into());
        Server::new(Account {
            endpoint,
            database,
            user,
            password: None,
            timeout: Duration::from_secs(120),
        })
        .unwrap()
    }

    /// `db.` stands for the database.
    #[track_caller]
    pub fn query(&self, sql: &str) -> String {
        self.server()
            .query(&sql.replace("db.", &format!("{}.", self.database)))
            .unwrap()
            .trim_end()
            .into()
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.server().execute(&sql.replace("db.", &format!("{}.", self.database))).unwrap();
    }

    /// Every table's standing rows, as a count and a digest, and the gaps in full.
    pub fn contents(&self) -> String {
        let digest = |table: &&dz_schemas::Table| {
            let row = "cityHash64(toString(tuple(* EXCEPT loaded_ts)))";
            format!(
                "{} {}\n",
                table.name,
                self.query(&format!("SELECT count(), sum({row}) FROM db.{} FINAL", table.name))
            )
        };
        dz_schemas::TABLES.iter().map(digest).collect::<String>() + &self.gaps()
    }

    pub fn gaps(&self) -> String {
        self.query("SELECT site, missing_from, missing_to, verdict FROM db.sequence_gap_cross_site ORDER BY site, before_ts, missing_from")
    }

    pub fn table(&self, endpoint: &str) -> String {
        format!("[clickhouse]\nendpoint = \"{endpoint}\"\ndatabase = \"{}\"\n", self.database)
    }
}

fn start_front(dir: &std::path::Path, port: &str) -> Option<(Child, String)> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/clickhouse_front.py");
    let mut command = Command::new(python()?);
    let mut front = command
        .arg(script)
        .arg(dir)
        .arg(port)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let port = BufReader::new(front.stdout.take().unwrap())
        .lines()
        .next()
        .expect("the engine starts")
        .unwrap();
    Some((front, port))
}

impl Drop for Store {
    fn drop(&mut self) {
        match &mut self.front {
            Some((front, _)) => drop(front.kill().and_then(|()| front.wait())),
            None => {
                drop(self.server().execute(&format!("DROP DATABASE IF EXISTS {}", self.database)))
            }
        }
    }
}

/// What the proxy does with an insert.
#[derive(Clone)]
pub enum Trouble {
    Hang,
    /// Answers this itself: a status, and whatever follows it.
    Answer(String),
    /// Lets the server store it, and loses the answer.
    DropReply,
}

#[derive(Default)]
pub struct Script {
    pub next: VecDeque<Trouble>,
    /// Once `next` is used up.
    pub always: Option<Trouble>,
    /// The head of each insert.
    pub seen: Vec<String>,
}

/// Returns its endpoint.
pub fn proxy(store: &Store) -> (String, Arc<Mutex<Script>>) {
    let script = Arc::default();
    (proxy_on(TcpListener::bind("127.0.0.1:0").unwrap(), store, &script), script)
}

/// `listener` may be in another network than the store.
pub fn proxy_on(listener: TcpListener, store: &Store, script: &Arc<Mutex<Script>>) -> String {
    let (endpoint, shared) = (format!("http://{}", listener.local_addr().unwrap()), script.clone());
    let upstream = store.endpoint.trim_start_matches("http://").trim_end_matches('/').to_owned();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (upstream, script) = (upstream.clone(), shared.clone());
            std::thread::spawn(move || relay(client, &upstream, &script));
        }
    });
    endpoint
}

fn relay(mut client: TcpStream, upstream: &str, script: &Mutex<Script>) -> Option<()> {
    let (mut reader, mut head, mut body) =
        (BufReader::new(client.try_clone().ok()?), String::new(), Vec::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|read| *read > 0)?;
    }
    if let Some(len) = head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
        reader.by_ref().take(len.parse().ok()?).read_to_end(&mut body).ok()?;
    } else {
        while !body.ends_with(b"\r\n0\r\n\r\n") {
            reader.read_until(b'\n', &mut body).ok().filter(|read| *read > 0)?;
        }
    }
    let trouble = head.contains("INSERT").then(|| {
        let mut script = script.lock().unwrap();
        script.seen.push(head.clone());
        script.next.pop_front().or(script.always.clone())
    });
    match trouble.clone().flatten() {
        Some(Trouble::Hang) => return reader.read(&mut [0]).ok().map(drop),
        Some(Trouble::Answer(text)) => {
            return client.write_all(format!("HTTP/1.0 {text}").as_bytes()).ok();
        }
        _ => {}
    }
    let (mut server, mut answer) = (TcpStream::connect(upstream).ok()?, Vec::new());
    server
        .write_all(
            &[head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes(), &body].concat(),
        )
        .ok()?;
    server.read_to_end(&mut answer).ok()?;
    *answer.get_mut(7)? = b'0';
    trouble.flatten().is_none().then(|| client.write_all(&answer).ok())?
}
