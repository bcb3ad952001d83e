//! A step-down, a clean stop and a removal let what `run` runs, and other holders, finish.

pub mod common;

use std::fs;
use std::path::PathBuf;
use std::process::Child;
use std::thread;
use std::time::Duration;

use common::{Cluster, eventually};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use quorumd_ipc::{Claim, Error, MAX_STOP_TIMEOUT, RefusalKind};

/// After SIGTERM it saves, once the file `$0.go` is there. `$0` is the file for its notes.
const SAVER: &str = r#"
trap 'echo term >> "$0"; until [ -e "$0.go" ]; do sleep 0.05; done; echo saved >> "$0"; exit' TERM
echo start $QUORUMD_NODE_ID >> "$0"
while :; do sleep 1 & wait; done"#;
/// Longer than a lease, and than the notice that a command gets in a hurry.
const SAVING: Duration = Duration::from_millis(2500);

/// Three nodes with no `stop_grace`, each under `run --leader`.
struct Service {
    runners: Vec<Child>,
    cluster: Cluster,
    notes: PathBuf,
    leader: u32,
    other: u32,
}

impl Service {
    fn new() -> Self {
        let cluster = Cluster::running(3);
        let (leader, notes) = (cluster.await_quorum(&[1, 2, 3]).leader.unwrap(), cluster.path(1, "notes"));
        fs::write(&notes, "").unwrap();
        let run = |id| cluster.quorumctl(id).args(["run", "--leader", "--", "sh", "-c", SAVER]).arg(&notes).spawn();
        let runners = (1..=3).map(|id| run(id).unwrap()).collect();
        let service = Self { runners, cluster, notes, leader, other: leader % 3 + 1 };
        assert_eq!(service.await_notes(1), [format!("start {leader}")]);
        service
    }

    #[track_caller]
    fn await_notes(&self, count: usize) -> Vec<String> {
        eventually(|| {
            let notes: Vec<String> = fs::read_to_string(&self.notes).unwrap().lines().map(str::to_owned).collect();
            if notes.len() >= count { Ok(notes) } else { Err(notes) }
        })
    }

    /// The command has had SIGTERM, and its node leads for as long as it takes to save.
    #[track_caller]
    fn let_it_save(&self, meanwhile: impl FnOnce()) {
        self.await_notes(2);
        thread::sleep(SAVING);
        assert!(self.cluster.status(self.leader).unwrap().is_leader());
        meanwhile();
        fs::write(self.notes.with_extension("go"), "").unwrap();
        assert_eq!(self.await_notes(3)[1..3], ["term", "saved"]);
    }

    #[track_caller]
    fn await_takeover(&self) {
        let start = &self.await_notes(4)[3];
        assert!(start.starts_with("start") && *start != format!("start {}", self.leader), "{start}");
    }

    fn assert_says(&self, id: u32, command: &str, words: &str) {
        let output = self.cluster.ctl(id, command);
        let text = common::said(&output).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(text.contains(words), "{text}");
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
fn a_step_down_on_another_node_lets_the_command_save() {
    let service = Service::new();
    let mut step_down = service.cluster.quorumctl(service.other).arg("step-down").spawn().unwrap();
    service.let_it_save(|| {
        for command in ["status", "why"] {
            service.assert_says(service.leader, command, "this node steps down once its holders");
            service.assert_says(service.other, command, &format!("node {} steps down once", service.leader));
        }
    });
    assert!(step_down.wait().unwrap().success());
    service.await_takeover();
}

#[test]
fn a_clean_stop_lets_the_command_save() {
    let mut service = Service::new();
    service.cluster.signal(service.leader, Signal::SIGTERM);
    service.let_it_save(|| service.assert_says(service.leader, "status", "this node stops once its holders"));
    assert!(service.cluster.await_exit(service.leader).success());
    service.await_takeover();
}

#[test]
fn leaving_lets_the_command_save() {
    let service = Service::new();
    let mut leave = service.cluster.quorumctl(service.leader).arg("leave").spawn().unwrap();
    service.let_it_save(|| {});
    assert!(leave.wait().unwrap().success());
    service.await_takeover();
}

#[test]
fn sigterm_to_run_lets_the_command_save() {
    let mut service = Service::new();
    let index = service.leader as usize - 1;
    kill(Pid::from_raw(service.runners[index].id() as i32), Signal::SIGTERM).unwrap();
    service.let_it_save(|| {});
    assert!(service.runners[index].wait().unwrap().success());
}

#[test]
fn the_command_is_killed_when_the_lease_is_lost_meanwhile() {
    let service = Service::new();
    service.cluster.signal(service.leader, Signal::SIGTERM);
    service.await_notes(2);
    service.cluster.signal(service.leader, Signal::SIGSTOP);
    assert!(service.await_notes(3)[2].starts_with("start"));
    fs::write(service.notes.with_extension("go"), "").unwrap();
    thread::sleep(Duration::from_millis(500));
    assert_eq!(service.await_notes(3).len(), 3);
}

#[test]
fn a_client_is_asked_to_stop_and_no_new_one_may_hold() {
    let cluster = Cluster::running(3);
    let leader = cluster.await_quorum(&[1, 2, 3]).leader.unwrap();
    let (mut holder, mut latecomer) = (cluster.client(leader), cluster.client(leader));
    let refusal = |result| match result {
        Err(Error::Refused(refusal)) => refusal.kind,
        other => panic!("{other:?}"),
    };
    assert_eq!(refusal(holder.hold_with_stop_timeout(Claim::Quorum, MAX_STOP_TIMEOUT * 2)), RefusalKind::Invalid);
    let hold = holder.hold_with_stop_timeout(Claim::Leadership, Duration::from_secs(60)).unwrap();
    let (page, mut watch) = (holder.page().unwrap(), cluster.client(leader).watch().unwrap());
    let mut step_down = cluster.quorumctl(leader).arg("step-down").spawn().unwrap();

    assert!(watch.any(|change| change.unwrap().status.giving_up == Some(Claim::Leadership)));
    assert_eq!(refusal(latecomer.hold(Claim::Leadership)), RefusalKind::Busy);
    let _of_quorum = latecomer.hold(Claim::Quorum).unwrap();
    thread::sleep(SAVING);
    assert!(page.is_leader() && !page.may_hold(Claim::Leadership));

    holder.release(hold).unwrap();
    assert!(step_down.wait().unwrap().success());
    assert!(!page.is_leader() && page.may_hold(Claim::Quorum));
}
