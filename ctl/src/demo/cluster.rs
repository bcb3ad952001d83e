//! Daemons on loopback, with their files in a temporary folder. Dropping it ends them and removes it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use quorum::{Address, Host, NodeSpec};
use quorumd_config::{Document, key};
use quorumd_ipc::{Client, SOCKET_VARIABLE, Status, Watch};
use tempfile::TempDir;
use totem::NodeId;

use crate::found;

const CONFIG: &str = "quorumd.toml";
const ANSWER_TIME: Duration = Duration::from_millis(500);
const LOG_LINES: usize = 6;

pub struct Cluster {
    program: PathBuf,
    folder: TempDir,
    daemons: BTreeMap<u32, Child>,
}

impl Cluster {
    pub fn create(nodes: &[u32], token_timeout: Duration) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("quorumd-demo-").tempdir()?;
        let mut document =
            Document { key_file: Some("key".into()), token_timeout: Some(token_timeout), ..Document::new("demo") };
        // Held together, so that the kernel picks a different port for each.
        let mut reserved = Vec::new();
        for id in nodes.iter().copied().filter_map(NodeId::new) {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
            let address =
                Address { host: Host::Ip(Ipv4Addr::LOCALHOST.into()), port: Some(socket.local_addr()?.port()) };
            document.nodes.insert(id, NodeSpec { addresses: vec![address], ..NodeSpec::default() });
            reserved.push(socket);
        }
        key::create(&folder.path().join("key"))?;
        fs::write(folder.path().join(CONFIG), document.to_toml())?;
        let cluster = Self { program: std::env::current_exe()?, folder, daemons: BTreeMap::new() };
        // Without permits, they would first listen for an older cluster.
        nodes.iter().try_for_each(|&node| found::leave_permit(&cluster.file(node, "state"), quorum::Permit::AtOnce))?;
        Ok(cluster)
    }

    fn file(&self, node: u32, kind: &str) -> PathBuf {
        self.folder.path().join(format!("{node}.{kind}"))
    }

    fn command(&self, node: u32) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--config").arg(self.folder.path().join(CONFIG)).args(["--node", &node.to_string()]);
        command.arg("--state-dir").arg(self.file(node, "state")).arg("--socket").arg(self.file(node, "sock"));
        command
    }

    pub fn start(&mut self, nodes: &[u32]) -> Result<()> {
        for &node in nodes {
            let log = File::options().create(true).append(true).open(self.file(node, "log"))?;
            let mut command = self.command(node);
            // Ctrl-C goes to the demo alone, and a service manager's variables are not for its children.
            command.process_group(0).env_remove("NOTIFY_SOCKET").env_remove("JOURNAL_STREAM");
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
            end_with_parent(&mut command);
            self.daemons.insert(node, command.spawn().with_context(|| format!("cannot start node {node}"))?);
        }
        Ok(())
    }

    pub fn kill(&mut self, nodes: &[u32]) {
        for mut daemon in nodes.iter().filter_map(|node| self.daemons.remove(node)) {
            // These fail only if it is gone already.
            let _ = daemon.kill().and_then(|()| daemon.wait());
        }
    }

    /// The nodes that have exited by themselves since the last call.
    pub fn reap(&mut self) -> Vec<u32> {
        let mut exited = Vec::new();
        self.daemons.retain(|&node, daemon| {
            let running = matches!(daemon.try_wait(), Ok(None));
            exited.extend((!running).then_some(node));
            running
        });
        exited
    }

    fn connect(&self, node: u32) -> quorumd_ipc::Result<Client> {
        let mut client = Client::connect(self.file(node, "sock"))?;
        client.set_timeout(ANSWER_TIME);
        Ok(client)
    }

    pub fn status(&self, node: u32) -> Option<Status> {
        self.connect(node).ok()?.status().ok()
    }

    pub fn watch(&self, node: u32) -> Result<Watch> {
        Ok(self.connect(node)?.watch()?)
    }

    /// The end of a node's log, each line after a line break.
    pub fn last_words(&self, node: u32) -> String {
        let log = fs::read_to_string(self.file(node, "log")).unwrap_or_default();
        let earlier = log.lines().count().saturating_sub(LOG_LINES);
        log.lines().skip(earlier).map(|line| format!("\n  node {node}: {line}")).collect()
    }

    /// Commands to try, a line each.
    pub fn hints(&self) -> String {
        let (Some((&first, _)), Some((&last, daemon))) =
            (self.daemons.first_key_value(), self.daemons.last_key_value())
        else {
            return String::new();
        };
        let control = self.program.with_file_name("quorumctl");
        let control =
            if control.exists() { format!("{control:?}") } else { "cargo run --release --bin quorumctl --".into() };
        let lines = [
            format!("export {SOCKET_VARIABLE}={:?}", self.file(first, "sock")),
            format!("{control} status"),
            format!("{control} top"),
            format!("kill -STOP {0}; sleep 3; kill -CONT {0}    # freeze node {last}", daemon.id()),
            format!("tail -f {:?}", self.file(first, "log")),
        ];
        lines.map(|line| format!("   {line}")).join("\n")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill(&Vec::from_iter(self.daemons.keys().copied()));
    }
}

/// No daemon outlives the demo, even one that is killed with SIGKILL.
#[allow(unsafe_code)]
fn end_with_parent(command: &mut Command) {
    // SAFETY: between fork and exec, the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}
