//! `quorumctl` and the client library on real daemons: reading the state.

pub mod common;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Instant;

use common::{Cluster, PATIENCE, eventually, said};
use nix::sys::signal::Signal;
use quorumd_ipc::{Change, Departure, Error, Left, Watch};
use serde_json::Value;

fn next_where(watch: &mut Watch, holds: impl Fn(&Change) -> bool) -> Change {
    let deadline = Some(Instant::now() + PATIENCE);
    std::iter::repeat_with(|| watch.next_before(deadline).unwrap().expect("no such change came")).find(holds).unwrap()
}

#[test]
fn status_and_ok_to_stop_follow_the_votes() {
    let mut cluster = Cluster::running(3);
    let text = cluster.ctl_ok(1, "status");
    assert!(text.contains("3 of 3, 2 needed; 1 more vote can be lost") && text.contains("n3"), "{text}");
    cluster.ctl_ok(1, "ok-to-stop N3");
    assert_eq!(cluster.ctl(1, "ok-to-stop 2 n3").status.code(), Some(1));
    assert!(said(&cluster.ctl(1, "ok-to-stop 9")).contains("there is no node 9"));

    cluster.stop(3);
    cluster.ctl_ok(1, "wait --quorate --absent n3 --timeout 30s");
    assert_eq!(cluster.ctl(1, "ok-to-stop 2").status.code(), Some(1));
    cluster.stop(2);
    cluster.ctl_ok(1, "wait --inquorate --absent 2 --timeout 30s");
    let output = cluster.ctl(1, "status --json");
    assert_eq!(output.status.code(), Some(3));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["obstacle"]["cause"], "too_few_votes");
    assert_eq!(report["nodes"][2]["absence"]["cause"], "stopped");
    assert!(said(&cluster.ctl(1, "wait --timeout 50ms")).contains("timed out"));
}

#[test]
fn without_a_daemon_commands_say_so_and_wait_waits() {
    let mut cluster = Cluster::new(1);
    let output = cluster.ctl(1, "status");
    assert!(output.status.code() == Some(1) && said(&output).contains("systemctl start"), "{}", said(&output));
    assert_eq!(cluster.ctl(1, "votes 1").status.code(), Some(2));
    let mut waiting =
        cluster.quorumctl(1).args(["wait", "--leader", "--timeout", "30s"]).stdout(Stdio::null()).spawn().unwrap();
    cluster.start(&[1]);
    assert!(waiting.wait().unwrap().success());
}

#[test]
fn a_closed_pipe_is_no_error() {
    let cluster = Cluster::running(1);
    for command in ["status", "watch"] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = cluster.quorumctl(1).arg(command).stdout(closed).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{}", said(&output));
    }
}

#[test]
fn a_watch_gives_the_reason_for_each_departure() {
    let mut cluster = Cluster::running(3);
    let mut watch = cluster.client(1).watch().unwrap();
    cluster.stop(3);
    assert_eq!(next_where(&mut watch, |it| !it.left.is_empty()).left, [Left { id: 3, reason: Departure::Stopped }]);
    cluster.start(&[3]);
    next_where(&mut watch, |it| it.joined == [3]);
    cluster.kill(2);
    assert_eq!(next_where(&mut watch, |it| !it.left.is_empty()).left, [Left { id: 2, reason: Departure::Silent }]);
}

#[test]
fn a_frozen_or_dead_daemon_misleads_nobody() {
    let mut cluster = Cluster::running(3);
    let mut watch = cluster.client(1).watch().unwrap();
    next_where(&mut watch, |it| it.status.quorate);
    cluster.signal(1, Signal::SIGSTOP);
    cluster.await_quorum(&[2, 3]);
    assert!(!watch.page().is_quorate() && !watch.page().is_orphaned());
    assert!(next_where(&mut watch, |it| !it.status.quorate).lapsed);

    cluster.signal(1, Signal::SIGCONT);
    next_where(&mut watch, |it| it.status.quorate);
    assert!(watch.page().is_quorate());
    cluster.kill(1);
    assert!(!watch.page().is_quorate() && watch.page().is_orphaned());
    next_where(&mut watch, |it| !it.status.quorate);
    assert!(matches!(watch.find_map(Result::err), Some(Error::Closed)));
}

#[test]
fn attributes_are_shared_compared_and_watched() {
    let mut cluster = Cluster::running(3);
    cluster.ctl_ok(1, "attr set owner alder --if-absent");
    assert_eq!(cluster.ctl_ok(2, "attr get owner"), "alder\n");
    let mut watching = cluster.quorumctl(2).args(["attr", "watch", "own"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watching.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "set\towner\talder");

    for refused in ["set owner x --if-absent", "set owner x --if-value birch", "del owner --if-revision 999"] {
        let output = cluster.ctl(3, &format!("--json attr {refused}"));
        assert!(output.status.code() == Some(1) && said(&output).contains(r#""kind":"conflict""#), "{refused}");
    }
    cluster.ctl_ok(3, "attr set owner birch --if-value alder");
    cluster.ctl_ok(3, "attr set note a\nb\x1b");
    assert_eq!(cluster.ctl_ok(1, "attr list"), "note\ta\\nb\\u{1b}\nowner\tbirch\n");
    cluster.ctl_ok(1, "attr del owner");
    assert_eq!(cluster.ctl(3, "attr get owner").status.code(), Some(1));
    assert_eq!(lines.by_ref().take(2).collect::<Vec<_>>(), ["set\towner\tbirch", "del\towner"]);

    let large = "é".repeat(quorum::MAX_ATTR_VALUE / 2);
    let mut setting =
        cluster.quorumctl(1).args(["attr", "set", "large", "--stdin"]).stdin(Stdio::piped()).spawn().unwrap();
    setting.stdin.take().unwrap().write_all(large.as_bytes()).unwrap();
    assert!(setting.wait().unwrap().success());
    assert!(cluster.ctl_ok(3, "attr get large") == large + "\n");

    cluster.stop(2);
    cluster.stop(3);
    watching.wait().unwrap();
    cluster.await_status(1, |status| !status.quorate);
    assert!(said(&cluster.ctl(1, "--json attr get note")).contains(r#""kind":"no_quorum""#));
    assert_eq!(cluster.ctl_ok(1, "attr get note --stale"), "a\nb\x1b\n");
    assert_eq!(cluster.client(1).watch_attrs("note").unwrap().0.len(), 1, "a watch needs no quorum");
}

#[test]
fn access_has_three_levels() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("skipped: only root can act as another user");
    }
    let cluster = Cluster::running(1);
    // The build folder and the test's own may be closed to other users.
    let program = cluster.path(1, "quorumctl");
    let copied = Command::new("cp").arg(env!("CARGO_BIN_EXE_quorumctl")).arg(&program).status();
    assert!(copied.unwrap().success());
    for path in program.ancestors().take(3) {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let command = |gid, arguments: &str| {
        let mut command = Command::new(&program);
        command.env("QUORUMD_SOCKET", cluster.path(1, "socket")).args(arguments.split(' '));
        command.uid(54_321).gid(gid).stdin(Stdio::null());
        command
    };
    let as_user = |gid, arguments: &str| command(gid, arguments).output().unwrap();
    let (guest, user_of_programs, admin) = (54_321, 54_322, 54_323);
    cluster.edit(1, "[quorum]", "[access]\nprogram_groups = [54322]\ngroups = [\"54323\"]\n[quorum]");
    cluster.ctl_ok(1, "reload");
    cluster.ctl_ok(1, "attr set k private");

    for seeing in ["status", "why", "wait", "history", "group list"] {
        let output = as_user(guest, &format!("--json {seeing}"));
        assert!(output.status.success() && !said(&output).contains("private"), "{seeing}");
    }
    let uses = ["attr get k", "attr get k --stale", "attr list", "attr set j v", "attr del j", "run -- true"];
    for using in uses.into_iter().chain(["group send chat"]) {
        assert!(said(&as_user(guest, using)).contains("may only see the state"), "{using}");
        assert!(as_user(user_of_programs, using).status.success(), "{using}");
    }
    assert!(said(&as_user(guest, "attr watch")).contains("may only see the state"));
    let changes = ["add 127.0.0.9", "remove 1", "votes 1 2", "expected-votes 2", "reload", "leave", "leave --cancel"];
    for change in changes.into_iter().chain(["step-down", "unblock"]) {
        for gid in [guest, user_of_programs] {
            assert!(said(&as_user(gid, change)).contains("may not change the cluster"), "{change}");
        }
    }
    assert!(as_user(admin, "votes 1 2").status.success() && as_user(admin, "attr get k").status.success());

    let mut watching = command(user_of_programs, "attr watch").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watching.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("private"));
    cluster.edit(1, "program_groups = [54322]", "");
    cluster.ctl_ok(1, "reload");
    cluster.ctl_ok(1, "attr set k later");
    assert!(lines.next().is_none(), "a watch outlived its user's rights");
    assert!(!watching.wait().unwrap().success());
}

#[test]
fn a_witness_serves_no_attributes_and_changes_only_itself() {
    let mut cluster = Cluster::with(3, |config| config + "witness = true\n");
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster.ctl_ok(1, "attr set k v");
    for reading in ["attr get k", "attr get k --stale", "attr list", "attr list --stale", "attr watch"] {
        let output = cluster.ctl(3, reading);
        assert!(!output.status.success() && said(&output).contains("is a witness"), "{reading}");
    }
    for change in ["attr set k w", "remove 2", "votes 3 2", "expected-votes 1 --force", "add 127.0.0.9", "key rotate"] {
        let output = cluster.ctl(3, change);
        assert!(!output.status.success() && said(&output).contains("witness"), "{change}: {}", said(&output));
    }
    cluster.edit(3, "id = 1\n", "id = 1\nvotes = 2\n");
    assert!(said(&cluster.ctl(3, "reload")).contains("witness"));
    cluster.edit(3, "votes = 2\n", "");
    cluster.ctl_ok(3, "reload --as-signal");

    let [old, new] = [3, 33].map(|id| cluster.address(id).ip().to_string());
    cluster.edit(3, &format!("\"{old}\""), &format!("\"{new}\""));
    cluster.ctl_ok(3, "reload");
    eventually(|| {
        let report = cluster.client(1).report().unwrap();
        let witness = report.node(3).unwrap();
        let moved = witness.links.iter().any(|link| link.address == Some(cluster.address(33).to_string()));
        (moved && witness.absence.is_none()).then_some(()).ok_or(format!("{witness:?}"))
    });
    cluster.stop(3);
    cluster.start(&[3]);
    cluster.await_quorum(&[1, 2, 3]);
    cluster.ctl_ok(3, "leave");
    assert!(cluster.await_exit(3).success());
}
