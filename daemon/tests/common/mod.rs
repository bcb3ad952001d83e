//! Real daemons on loopback, in a temporary folder. Dropping the cluster kills them; a failed test prints their logs.
//! Declare it as `pub mod common;`, so that the parts which a test program leaves unused raise no warning.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs::{self, OpenOptions};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorumd_ipc::{Client, Status};
use tempfile::TempDir;

/// Far more than anything takes, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `check` gives `Ok`, and fails the test with its last `Err` if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(mut check: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match check() {
            Ok(value) => return value,
            Err(found) => assert!(Instant::now() < deadline, "after {PATIENCE:?}, still: {found:?}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Both of a command's outputs.
pub fn said(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

pub struct Cluster {
    folder: TempDir,
    /// Clusters that run at the same time differ in their 127.x.y.z addresses, or else their port.
    network: [u8; 2],
    port: u16,
    daemons: BTreeMap<u32, Child>,
}

impl Cluster {
    /// Writes the key, and a file and a permit to found for each of nodes 1 to `nodes`. It starts none.
    pub fn new(nodes: u32) -> Self {
        Self::with(nodes, |config| config)
    }

    /// As `new`, with each file passed through `edit`.
    pub fn with(nodes: u32, edit: impl Fn(String) -> String) -> Self {
        let cluster = Self::without_permits(nodes, edit);
        (1..=nodes).for_each(|id| assert!(cluster.ctl_offline(id, "found").status.success()));
        cluster
    }

    /// As `with`, but as an operator gets them: the hosts have no state folders.
    pub fn without_permits(nodes: u32, edit: impl Fn(String) -> String) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let [.., high, low] = std::process::id().to_be_bytes();
        let port = 20_000 + MADE.fetch_add(1, Ordering::Relaxed) as u16;
        let folder = TempDir::new().unwrap();
        let cluster = Self { folder, network: [high | 0x80, low], port, daemons: BTreeMap::new() };
        cluster.keygen("key");
        let ids = Vec::from_iter(1..=nodes);
        ids.iter().for_each(|&id| cluster.configure(id, &edit(cluster.config(&ids))));
        cluster
    }

    /// A cluster whose nodes all run, and are quorate together.
    pub fn running(nodes: u32) -> Self {
        let (mut cluster, ids) = (Self::new(nodes), Vec::from_iter(1..=nodes));
        cluster.start(&ids);
        cluster.await_quorum(&ids);
        cluster
    }

    pub fn keygen(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        let output = self.quorumctl(0).arg("keygen").arg(&path).output().unwrap();
        assert!(output.status.success(), "{}", said(&output));
        path
    }

    /// A file that lists these nodes, named n1, n2 and so on. Its `[quorum]` table is empty.
    pub fn config(&self, ids: &[u32]) -> String {
        let node =
            |&id: &u32| format!("[[node]]\nid = {id}\nname = \"n{id}\"\naddresses = [\"{}\"]\n", self.address(id).ip());
        format!(
            "[cluster]\nname = \"test\"\nkey_file = \"../key\"\n[totem]\nport = {}\ntoken_timeout = \"1s\"\n[quorum]\n{}",
            self.port,
            ids.iter().map(node).collect::<String>()
        )
    }

    pub fn configure(&self, id: u32, config: &str) {
        fs::create_dir_all(self.path(id, "")).unwrap();
        fs::write(self.path(id, "config"), config).unwrap();
    }

    pub fn edit(&self, id: u32, from: &str, to: &str) {
        let config = fs::read_to_string(self.path(id, "config")).unwrap();
        assert!(config.contains(from), "{from:?} is not in {config}");
        self.configure(id, &config.replace(from, to));
    }

    pub fn address(&self, id: u32) -> SocketAddr {
        (Ipv4Addr::new(127, self.network[0], self.network[1], id.try_into().unwrap()), self.port).into()
    }

    /// A file in a node's own folder, such as its `config`, `state`, `socket` or `log`.
    pub fn path(&self, id: u32, name: &str) -> PathBuf {
        self.folder.path().join(id.to_string()).join(name)
    }

    /// The daemon's command line, for the files of host `host` and the id `id`. Its output goes to the host's log.
    pub fn quorumd(&self, host: u32, id: u32) -> Command {
        let log = OpenOptions::new().create(true).append(true).open(self.path(host, "log")).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_quorumd"));
        command.args(["--node", &id.to_string()]).stdin(Stdio::null()).stderr(log).env_remove("NOTIFY_SOCKET");
        for (flag, name) in [("--config", "config"), ("--state-dir", "state"), ("--socket", "socket")] {
            command.arg(flag).arg(self.path(host, name));
        }
        command
    }

    pub fn quorumctl(&self, id: u32) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_quorumctl"));
        command.arg("--socket").arg(self.path(id, "socket")).stdin(Stdio::null());
        command
    }

    /// Runs `quorumctl` on a node, with arguments split at spaces.
    pub fn ctl(&self, id: u32, arguments: &str) -> Output {
        self.quorumctl(id).args(arguments.split(' ')).output().unwrap()
    }

    /// As `ctl`; it must succeed. Returns its standard output.
    #[track_caller]
    pub fn ctl_ok(&self, id: u32, arguments: &str) -> String {
        let output = self.ctl(id, arguments);
        assert!(output.status.success(), "quorumctl {arguments}: {}", said(&output));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a command on a node's state folder.
    pub fn ctl_offline(&self, id: u32, command: &str) -> Output {
        self.quorumctl(id).args([command, "--state-dir"]).arg(self.path(id, "state")).output().unwrap()
    }

    /// Waits until `why` on that node has all these words, and returns what it printed.
    #[track_caller]
    pub fn await_why(&self, id: u32, words: &[&str]) -> String {
        eventually(|| {
            let text = said(&self.ctl(id, "why"));
            let flowing = Vec::from_iter(text.split_whitespace()).join(" ");
            if words.iter().all(|word| flowing.contains(word)) { Ok(text) } else { Err(text) }
        })
    }

    pub fn start(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.spawn(id, &mut self.quorumd(id, id)));
    }

    /// Starts a daemon from a command line that a test has changed.
    pub fn spawn(&mut self, host: u32, command: &mut Command) {
        assert!(!self.daemons.contains_key(&host), "host {host} is running");
        self.daemons.insert(host, command.spawn().unwrap());
    }

    pub fn pid(&self, id: u32) -> Pid {
        Pid::from_raw(self.daemons[&id].id() as i32)
    }

    pub fn signal(&self, id: u32, signal: Signal) {
        kill(self.pid(id), signal).unwrap();
    }

    pub fn kill(&mut self, id: u32) {
        self.signal(id, Signal::SIGKILL);
        self.await_exit(id);
    }

    /// Stops a daemon cleanly, which must give exit status 0.
    #[track_caller]
    pub fn stop(&mut self, id: u32) {
        self.signal(id, Signal::SIGTERM);
        assert_eq!(self.await_exit(id).code(), Some(0));
    }

    #[track_caller]
    pub fn await_exit(&mut self, id: u32) -> ExitStatus {
        let daemon = self.daemons.get_mut(&id).unwrap();
        let status = eventually(|| daemon.try_wait().unwrap().ok_or(format!("node {id} runs")));
        self.daemons.remove(&id);
        status
    }

    /// Waits for the node's socket.
    #[track_caller]
    pub fn client(&self, id: u32) -> Client {
        let mut client = eventually(|| Client::connect(self.path(id, "socket")));
        client.set_timeout(PATIENCE);
        client
    }

    pub fn status(&self, id: u32) -> Result<Status, quorumd_ipc::Error> {
        Client::connect(self.path(id, "socket"))?.status()
    }

    #[track_caller]
    pub fn await_status(&self, id: u32, holds: impl Fn(&Status) -> bool) -> Status {
        eventually(|| match self.status(id) {
            Ok(status) if holds(&status) => Ok(status),
            other => Err(format!("{other:?}")),
        })
    }

    /// Waits until exactly these nodes are in one quorate ring with a leader. Returns the first one's status.
    #[track_caller]
    pub fn await_quorum(&self, ids: &[u32]) -> Status {
        eventually(|| {
            let all: Vec<_> = ids.iter().map(|&id| self.status(id).ok()).collect();
            let first = all[0].clone().filter(|first| first.members == ids && first.leader.is_some());
            let agrees = |first: &Status, other: &Status| other.quorate && other.ring_id == first.ring_id;
            first.filter(|first| all.iter().all(|one| one.as_ref().is_some_and(|one| agrees(first, one)))).ok_or(all)
        })
    }

    pub fn log(&self, id: u32) -> String {
        fs::read_to_string(self.path(id, "log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_log(&self, id: u32, text: &str) {
        eventually(|| self.log(id).contains(text).then_some(()).ok_or(format!("no {text:?} in node {id}'s log")));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for daemon in self.daemons.values_mut() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
        if thread::panicking() {
            for id in (1..=u8::MAX.into()).filter(|&id| self.path(id, "log").exists()) {
                eprintln!("--- log of node {id}\n{}", self.log(id));
            }
        }
    }
}
