//! Process groups on real daemons, through the Rust client, the frames and `quorumctl`.

pub mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use common::{Cluster, PATIENCE, eventually, said};
use nix::poll::{PollFd, PollFlags, poll};
use quorumd_ipc::group::frame::{self, Ask, Kind};
use quorumd_ipc::group::{self, Event, Group, Join, MAX_MESSAGE, Process, Reason};
use quorumd_ipc::{Error, RefusalKind};

fn request(cluster: &Cluster, node: u32, name: &str, pid: u32) -> Join {
    Join::new(name).socket(cluster.path(node, "socket")).pid(pid)
}

/// Returns once its own join has been delivered.
fn join(cluster: &Cluster, node: u32, name: &str, pid: u32) -> Group {
    let group = request(cluster, node, name, pid).open().unwrap();
    assert!(matches!(next(&group), Event::Change { joined, .. } if joined == [(Process { node, pid }, Reason::Join)]));
    group
}

fn next(group: &Group) -> Event {
    group.recv_timeout(PATIENCE).unwrap().expect("an event")
}

fn next_message(group: &Group) -> (Process, Vec<u8>) {
    loop {
        if let Event::Message { from, data } = next(group) {
            return (from, data.into());
        }
    }
}

fn told(group: &Group) -> String {
    let list = |list: &[(Process, Reason)]| list.iter().map(|(who, why)| format!(" {who} {why:?}")).collect::<String>();
    match next(group) {
        Event::Message { from, data } => format!("{from}: {}", data.escape_ascii()),
        Event::Change { members, left, joined } => format!("{}{}{}", members.len(), list(&left), list(&joined)),
        Event::Ring { members, .. } => format!("ring {members:?}"),
    }
}

fn kind<T>(result: Result<T, Error>) -> RefusalKind {
    match result.err() {
        Some(Error::Refused(refusal)) => refusal.kind,
        other => panic!("not a refusal: {other:?}"),
    }
}

#[test]
fn all_members_get_all_messages_in_one_order() {
    let cluster = Cluster::running(3);
    let members = [1, 2, 3].map(|node| join(&cluster, node, "g", 1));
    let body = |number: u32| number.to_le_bytes().repeat([0, 30, 20_000, 1][(number % 101).min(3) as usize]);
    let logs = thread::scope(|scope| {
        let run = |group: &Group| {
            (0..3000).for_each(|number| group.send(&body(number)).unwrap());
            (0..9000).map(|_| next_message(group)).collect::<Vec<_>>()
        };
        members.each_ref().map(|group| scope.spawn(move || run(group))).map(|thread| thread.join().unwrap())
    });
    assert!(logs[0] == logs[1] && logs[1] == logs[2]);
    for node in 1..=3 {
        let own = logs[0].iter().filter(|(from, _)| from.node == node).map(|(_, data)| data.clone());
        assert!(own.eq((0..3000).map(body)));
    }
}

#[test]
fn each_change_comes_in_order_with_its_reason() {
    let mut cluster = Cluster::running(3);
    let watcher = request(&cluster, 1, "g", 1).announce_ring(true).open().unwrap();
    assert_eq!([told(&watcher), told(&watcher)], ["1 1/1 Join", "ring [1, 2, 3]"]);

    let leaver = join(&cluster, 2, "g", 2);
    leaver.send(b"last").unwrap();
    leaver.leave().unwrap();
    assert!(matches!(leaver.send(b"late"), Err(Error::Left)));
    assert_eq!([told(&leaver), told(&leaver)], ["2/2: last", "1 2/2 Leave"]);
    assert!(matches!(leaver.recv(), Err(Error::Left)));
    let again = leaver.into_connection().join(Join::new("g").pid(3)).unwrap();
    ["a", "b", "c"].iter().for_each(|text| again.send(text.as_bytes()).unwrap());
    drop(again);
    let expected = ["2 2/2 Join", "2/2: last", "1 2/2 Leave", "2 2/3 Join", "2/3: a", "2/3: b", "2/3: c"];
    assert_eq!(expected.map(|_| told(&watcher)), expected);
    assert_eq!(told(&watcher), "1 2/3 ProcessDown");

    let orphan = join(&cluster, 3, "g", 4);
    cluster.kill(3);
    assert!(matches!(orphan.recv(), Err(Error::Closed)));
    let expected = ["2 3/4 Join", "1 3/4 NodeDown", "ring [1, 2]"];
    assert_eq!(expected.map(|_| told(&watcher)), expected);

    cluster.kill(2);
    cluster.await_status(1, |status| !status.quorate && status.members == [1]);
    watcher.send(b"no quorum").unwrap();
    assert_eq!(next_message(&watcher).1, b"no quorum");
}

#[test]
fn the_largest_message_passes_and_a_larger_is_refused() {
    let cluster = Cluster::running(2);
    let [first, second] = [1, 2].map(|node| join(&cluster, node, "g", 1));
    let message = Vec::from_iter(0..=250).repeat(MAX_MESSAGE / 251 + 1);
    assert_eq!(kind(second.send(&message)), RefusalKind::TooLarge);
    second.send(&message[..MAX_MESSAGE]).unwrap();
    thread::scope(|scope| {
        for group in [&first, &second] {
            scope.spawn(|| assert!(next_message(group).1 == message[..MAX_MESSAGE]));
        }
    });
}

#[test]
fn a_member_that_stops_reading_is_told_why_while_other_groups_go_on() {
    let cluster = Cluster::running(2);
    let (deaf, sender, other) = (join(&cluster, 1, "g", 1), join(&cluster, 2, "g", 2), join(&cluster, 2, "other", 3));
    let (block, mut pushed_back) = (vec![7; 100_000], false);
    'flood: loop {
        match sender.try_send(&[&block]) {
            Err(Error::Full) => pushed_back = true,
            sent => sent.unwrap(),
        }
        other.send(b"meanwhile").unwrap();
        next_message(&other);
        while let Some(event) = sender.try_recv().unwrap() {
            if matches!(event, Event::Change { left, .. } if left == [(deaf.me(), Reason::ProcessDown)]) {
                break 'flood;
            }
        }
    }
    assert!(pushed_back);
    assert_eq!(kind(deaf.send(b"late")), RefusalKind::TooSlow);
    assert_eq!(kind((0..).try_for_each(|_| deaf.recv().map(drop))), RefusalKind::TooSlow);
    cluster.await_log(1, "disconnecting process 1");
}

#[test]
fn a_slow_reader_paces_its_group_and_stays() {
    let cluster = Cluster::running(1);
    let (slow, sender) = (join(&cluster, 1, "g", 1), join(&cluster, 1, "g", 2));
    thread::scope(|scope| {
        scope.spawn(|| (0..400).for_each(|_| sender.send(&[0; 64 << 10]).unwrap()));
        scope.spawn(|| (0..400).for_each(|_| drop(next_message(&sender))));
        for count in 0..400 {
            next_message(&slow);
            thread::sleep(Duration::from_millis(if count < 60 { 25 } else { 0 }));
        }
    });
}

#[test]
fn the_descriptor_is_readable_exactly_while_an_event_waits() {
    let cluster = Cluster::running(1);
    let (reader, sender) = (join(&cluster, 1, "g", 1), join(&cluster, 1, "g", 2));
    let readable = |wait: u16| poll(&mut [PollFd::new(reader.as_fd(), PollFlags::POLLIN)], wait) == Ok(1);
    // Neither flushing nor receiving: the burst must go out by itself.
    (0..50).for_each(|len| sender.try_send(&[&[1; 50][..len % 5], b""]).unwrap());
    for _ in 0..51 {
        assert!(readable(30_000));
        next(&reader);
    }
    assert!(!readable(50));
}

#[test]
fn joins_that_make_no_sense_are_refused() {
    let mut cluster = Cluster::with(2, |config| config.replace("name = \"n2\"", "name = \"n2\"\nwitness = true"));
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    assert_eq!(kind(request(&cluster, 2, "g", 1).open()), RefusalKind::Invalid);
    assert_eq!(kind(request(&cluster, 1, "", 1).open()), RefusalKind::Invalid);
    assert_eq!(kind(request(&cluster, 1, &"n".repeat(129), 1).open()), RefusalKind::Invalid);
    for _ in 0..20 {
        // The connection before has closed, whether or not the daemon has noticed yet.
        let member = request(&cluster, 1, "g", 1).open().unwrap();
        assert_eq!(kind(request(&cluster, 1, "g", 1).open()), RefusalKind::Conflict);
        member.send(&[0; 500_000]).unwrap();
    }
}

#[test]
fn bad_frames_get_a_reason_and_harm_nobody() {
    let cluster = Cluster::running(1);
    let joining = frame::json(&Ask::Join(Join::new("g")));
    for (frames, reason) in [
        (frame::word(Kind::Message, 0).to_vec(), "join a group before"),
        ([&joining[..], &frame::word(Kind::Message, MAX_MESSAGE + 1)].concat(), "over the limit of 32 MiB"),
        (frame::json(&"dance"), "unknown variant"),
        (b"{\"op\":\"status\"}\n".to_vec(), "bad group frame"),
        (vec![0xff; 4], "bad group frame"),
    ] {
        let mut stream = UnixStream::connect(cluster.path(1, "socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"{\"op\":\"group\"}\n").unwrap();
        BufReader::new(&stream).read_line(&mut String::new()).unwrap();
        stream.write_all(&frames).unwrap();
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains(reason), "{}", answer.escape_ascii());
    }
    eventually(|| group::list(cluster.path(1, "socket")).ok().filter(Vec::is_empty).ok_or("a member is left"));
}

#[tokio::test]
async fn the_async_client_sends_and_receives_at_once() {
    let cluster = Cluster::running(1);
    let group = request(&cluster, 1, "g", 1).open_async().await.unwrap();
    let send = async {
        for number in 0..2000_u32 {
            group.send(&number.to_le_bytes().repeat(2000)).await.unwrap();
        }
        group.flush().await.and_then(|()| group.leave()).unwrap();
    };
    let receive = async {
        let mut count = 0_u32;
        while let Ok(event) = group.recv().await {
            if let Event::Message { data, .. } = event {
                assert!(data == count.to_le_bytes().repeat(2000));
                count += 1;
            }
        }
        count
    };
    assert_eq!(tokio::time::timeout(PATIENCE, async { tokio::join!(send, receive).1 }).await, Ok(2000));
}

#[test]
fn quorumctl_sends_listens_lists_and_measures() {
    let cluster = Cluster::running(2);
    let start = |node, words: &str| {
        let mut command = cluster.quorumctl(node);
        command.args(words.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    assert_eq!(cluster.ctl_ok(2, "group list").trim(), "no groups");
    let listeners = [start(1, "group listen chat --count 6"), start(1, "--json group listen chat --count 6")];
    eventually(|| Some(cluster.ctl_ok(2, "group list")).filter(|list| list.matches(" 1/").count() == 2).ok_or(()));
    for (words, input) in [("", &b"one\r\n\ntwo"[..]), (" --whole", b"\xff\n"), (" three four", b"")] {
        let mut sender = start(2, &format!("group send chat{words}"));
        sender.stdin.take().unwrap().write_all(input).unwrap();
        let output = sender.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", said(&output));
    }
    let [plain, json] = listeners.map(|listener| listener.wait_with_output().unwrap());
    assert_eq!(plain.stdout, b"one\n\ntwo\n\xff\n\nthree\nfour\n");
    assert!(said(&plain).contains("joined; members: 1/"), "{}", said(&plain));
    assert!(said(&json).contains(r#"{"data":[255,10],"event":"message","from":{"node":2,"#), "{}", said(&json));
    assert!(cluster.ctl_ok(2, "bench latency 100 5 0").starts_with(r#"{"p50_us":"#));
    assert!(cluster.ctl_ok(2, "bench flood 1000 0.05").starts_with(r#"{"sent":"#));
}
