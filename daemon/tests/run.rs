//! `run` on real daemons: the command's whole tree is dead before another node takes over.

pub mod common;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::thread;
use std::time::Duration;

use common::{Cluster, eventually, said};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorumd_ipc::Claim;

/// It notes SIGTERM and goes on, and has a child that ignores it too and has left its session and its parent. First
/// it notes any process of an earlier start that still lives. `$0` is the file for the notes.
const STUBBORN: &str = r#"
for pid in $(sed -n 's/^pid //p' "$0"); do
    grep -qs '^State:.[RS]' /proc/$pid/status && echo "overlap with $pid" >> "$0"
done
trap 'echo term $QUORUMD_NODE_ID >> "$0"' TERM
(setsid sh -c 'trap "" TERM; echo pid $$ >> "$0"; exec sleep 600' "$0" &)
echo pid $$ >> "$0"; echo guard $PPID >> "$0"; echo start $QUORUMD_NODE_ID $QUORUMD_TERM >> "$0"
while :; do sleep 1 & wait; done"#;

/// Three nodes, each under `run --leader`.
struct Service {
    runners: Vec<Child>,
    cluster: Cluster,
    notes: PathBuf,
    leader: u32,
}

fn three_nodes(stop_grace: &str) -> Cluster {
    let mut cluster =
        Cluster::with(3, |config| config.replace("[quorum]", &format!("[quorum]\nstop_grace = '{stop_grace}'")));
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster
}

impl Service {
    fn new(stop_grace: &str) -> Self {
        let cluster = three_nodes(stop_grace);
        let notes = cluster.path(1, "notes");
        fs::write(&notes, "").unwrap();
        let runner = |id| {
            let log = File::options().append(true).open(cluster.path(id, "log")).unwrap();
            let mut command = cluster.quorumctl(id);
            command
                .args(["run", "--leader", "--stop-timeout", "2s", "--", "sh", "-c", STUBBORN])
                .arg(&notes)
                .stderr(log)
                .spawn()
                .unwrap()
        };
        let mut service = Self { runners: (1..=3).map(runner).collect(), cluster, notes, leader: 0 };
        service.leader = service.await_start(1).0;
        service
    }

    fn noted(&self, kind: &str) -> Vec<String> {
        let notes = fs::read_to_string(&self.notes).unwrap();
        notes.lines().filter_map(|line| line.strip_prefix(kind)).map(|rest| rest.trim().to_owned()).collect()
    }

    /// The node and term of the command's nth start, at which nothing of the earlier ones may have been alive.
    #[track_caller]
    fn await_start(&self, nth: usize) -> (u32, u64) {
        let ready = || self.noted("start").get(nth - 1).cloned().filter(|_| self.noted("pid").len() >= 2 * nth);
        let start = eventually(|| ready().ok_or_else(|| self.noted("")));
        assert_eq!(self.noted("overlap"), [""; 0]);
        let (node, term) = start.split_once(' ').unwrap();
        (node.parse().unwrap(), term.parse().unwrap())
    }

    #[track_caller]
    fn await_takeover(&self, with_notice: bool) {
        let (node, term) = self.await_start(2);
        assert!(node != self.leader && term > self.await_start(1).1);
        assert_eq!(self.noted("term"), Vec::from_iter(with_notice.then(|| self.leader.to_string())));
    }

    fn signal_runner(&self, signal: Signal) {
        kill(Pid::from_raw(self.runners[self.leader as usize - 1].id() as i32), signal).unwrap();
    }

    fn signal_guard(&self, signal: Signal) {
        kill(Pid::from_raw(self.noted("guard")[0].parse().unwrap()), signal).unwrap();
    }

    fn step_down(&self) {
        self.cluster.ctl_ok(self.leader, "step-down");
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        for runner in &mut self.runners {
            let _ = runner.kill();
            let _ = runner.wait();
        }
    }
}

#[test]
fn a_step_down_waits_for_the_tree() {
    for stop_grace in ["0s", "3s"] {
        let service = Service::new(stop_grace);
        service.step_down();
        service.await_takeover(true);
        assert_eq!(service.cluster.status(service.leader).unwrap().members, [1, 2, 3]);
    }
}

#[test]
fn a_clean_stop_waits_for_the_tree() {
    let mut service = Service::new("1s");
    service.cluster.stop(service.leader);
    service.await_takeover(true);
}

#[test]
fn the_tree_ends_in_time_when_the_daemon_freezes() {
    for (stop_grace, with_notice) in [("0s", false), ("1s", true)] {
        let service = Service::new(stop_grace);
        service.cluster.signal(service.leader, Signal::SIGSTOP);
        service.await_takeover(with_notice);
    }
}

#[test]
fn the_tree_ends_in_time_when_the_daemon_dies() {
    let mut service = Service::new("1s");
    service.cluster.kill(service.leader);
    service.await_takeover(true);
}

#[test]
fn a_restart_of_every_daemon_waits_for_the_tree() {
    let mut service = Service::new("2s");
    (1..=3).for_each(|id| service.cluster.kill(id));
    service.cluster.start(&[1, 2, 3]);
    service.cluster.await_quorum(&[1, 2, 3]);
    let state = fs::read_to_string(format!("/proc/{}/status", service.noted("pid")[0])).unwrap_or_default();
    assert!(!state.contains("State:\tS"), "a ring of all formed while the old command ran");
    service.await_start(2);
}

#[test]
fn the_tree_gets_its_grace_when_quorumctl_is_killed() {
    let service = Service::new("1s");
    service.signal_runner(Signal::SIGKILL);
    service.step_down();
    service.await_takeover(true);
}

#[test]
fn the_kernel_ends_the_tree_when_quorumctl_and_its_guard_are_killed_or_stopped() {
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let service = Service::new("500ms");
        [Signal::SIGSTOP, signal].into_iter().for_each(|signal| {
            service.signal_runner(signal);
            service.signal_guard(signal);
        });
        service.step_down();
        service.await_takeover(false);
    }
}

#[test]
fn a_killed_guard_is_replaced() {
    let service = Service::new("0s");
    service.signal_guard(Signal::SIGKILL);
    assert_eq!(service.await_start(2).0, service.leader);
}

#[test]
fn neither_new_rings_nor_a_shorter_timeout_restart_the_command() {
    let mut service = Service::new("0s");
    let other = if service.leader == 3 { 2 } else { 3 };
    service.cluster.stop(other);
    service.cluster.start(&[other]);
    let status = service.cluster.await_quorum(&[1, 2, 3]);
    service.cluster.edit(1, "\"1s\"", "\"800ms\"");
    service.cluster.ctl_ok(1, "reload");
    thread::sleep(Duration::from_secs(2));
    assert!(status.term > Some(service.await_start(1).1));
    assert_eq!(service.noted("start").len(), 1);

    service.signal_runner(Signal::SIGTERM);
    assert_eq!(service.runners[service.leader as usize - 1].wait().unwrap().code(), Some(0));
    assert_eq!(service.noted("term").len(), 1);
    assert!(service.noted("pid").iter().all(|pid| !Path::new("/proc").join(pid).exists()));
}

#[test]
fn the_commands_own_end_is_passed_on_and_leaves_nothing() {
    let cluster = Cluster::running(1);
    let run = |line: &str| cluster.quorumctl(1).args(["run", "sh", "-c", line]).output().unwrap();
    let output = run("setsid sleep 600 & echo $!; exit 7");
    assert_eq!(output.status.code(), Some(7), "{}", said(&output));
    let state = fs::read_to_string(format!("/proc/{}/status", String::from_utf8_lossy(&output.stdout).trim()));
    assert!(!state.is_ok_and(|state| !state.contains("State:\tZ")));
    assert_eq!(run("kill -40 $$").status.code(), Some(128 + 40));
    assert_eq!(run("(sleep 0.3; echo first; kill -CONT $$) & kill -STOP $$; echo second").stdout, b"first\nsecond\n");
    assert!(said(&cluster.ctl(1, "run -- no-such-program")).contains("no executable file \"no-such-program\""));
}

#[test]
fn only_a_release_confirms_a_holders_stop() {
    let cluster = three_nodes("1s");
    let leader = cluster.status(1).unwrap().leader.unwrap();
    let mut client = cluster.client(leader);
    let hold = client.hold(Claim::Leadership).unwrap();
    let lease = client.page().unwrap().read().lease.unwrap();
    drop((client, hold));
    cluster.ctl_ok(leader, "step-down");
    assert!(quorumd_ipc::clock::now_ns() >= lease.until_ns + lease.grace.as_nanos() as u64);
}
