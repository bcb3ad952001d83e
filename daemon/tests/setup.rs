//! A new user's first commands, on the real programs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

fn quorumctl(folder: &Path, line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_quorumctl")).current_dir(folder).args(line.split(' ')).output().unwrap()
}

fn answer(folder: &Path, line: &str) -> Value {
    let output = quorumctl(folder, &format!("--json {line}"));
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn init_writes_what_check_accepts_and_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let key = answer(folder, "keygen key");
    answer(folder, "init --config q.toml --name web a=127.0.0.1:1 127.0.0.1:2 --witness 127.0.0.1:3");
    let in_force = answer(folder, "check q.toml --node 2");
    assert_eq!(in_force["key_id"], key["key_id"]);
    assert_eq!([&in_force["name"], &in_force["quorum"], &in_force["this_node"]], [&json!("web"), &json!(2), &json!(2)]);
    assert_eq!(in_force["nodes"][2]["witness"], true);
    for line in ["init --config q.toml 127.0.0.1", "keygen key", "check q.toml --node 9"] {
        assert_eq!(quorumctl(folder, line).status.code(), Some(1), "{line}");
    }
    assert_eq!(answer(folder, "check q.toml --node 2"), in_force);
}

#[test]
fn a_refused_init_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(quorumctl(folder.path(), "init --config q.toml 127.0.0.1 127.0.0.1").status.code(), Some(1));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn import_prints_toml_alone_and_check_accepts_it() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let conf = "totem {\ntoken: 500\njoin: 60\n}\nnodelist {\nnode {\nring0_addr: 127.0.0.1\n}\n}\n";
    fs::write(folder.join("old.conf"), conf).unwrap();
    let output = quorumctl(folder, "import old.conf");
    assert!(String::from_utf8_lossy(&output.stderr).contains("totem.join"));
    fs::write(folder.join("new.toml"), output.stdout).unwrap();
    assert_eq!(answer(folder, "check new.toml")["token_timeout_ms"], 1100);
}

fn demo(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_quorumd"));
    command.arg("demo").env("TMPDIR", folder);
    command
}

fn assert_nothing_is_left(folder: &Path) {
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    for process in fs::read_dir("/proc").unwrap().flatten() {
        let arguments = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        assert!(!arguments.contains(folder.to_str().unwrap()), "{arguments}");
    }
}

#[test]
fn the_demo_plays_every_step_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let output = demo(folder.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches(" leads, in term ").count(), 3);
    assert_nothing_is_left(folder.path());
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = demo(folder.path()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(demo.stdout.take().unwrap()).lines().find(|line| line.as_ref().unwrap().starts_with("2. "));
    kill(Pid::from_raw(demo.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(demo.wait().unwrap().code(), Some(130));
    assert_nothing_is_left(folder.path());
}
