//! The socket and the client library, against states and timings that a real node gives only by chance.

mod stage;

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quorum::{AttrChange, Exit, Reply, Request};
use quorumd::handle::Change;
use quorumd_ipc::{AsyncClient, Condition, Error, MAX_LINE, Watch};
use serde_json::json;
use stage::{LONG, Stage, ring};
use totem::Departure;

const STATUS: &str = r#"{"op":"status"}"#;
const WATCH: &str = r#"{"op":"watch"}"#;

fn quorate() -> Stage {
    Stage::new(ring(1, &[1, 2, 3], Some(LONG)))
}

fn next(watch: &mut Watch) -> quorumd_ipc::Change {
    watch.next_before(Some(Instant::now() + LONG)).unwrap().unwrap()
}

#[test]
fn status_is_true_at_the_moment_of_the_answer() {
    let mut stage = quorate();
    let mut raw = stage.raw();
    let mut status = raw.ask(STATUS);
    assert!(status["lease_ms"].take().as_u64().unwrap() <= 60_000 && status["clock_ns"].take().is_u64());
    let expected = json!({"node_id": 1, "ring_id": {"seq": 1, "representative": 1}, "members": [1, 2, 3],
        "quorate": true, "expected_votes": 3, "total_votes": 3, "quorum": 2, "leader": 1, "term": 1,
        "lease_ms": null, "clock_ns": null});
    assert_eq!(status, expected);

    stage.renew(ring(1, &[1, 2, 3], Some(Duration::ZERO)));
    let status = raw.ask(STATUS);
    assert_eq!(status["quorate"], false);
    assert!(["leader", "term", "lease_ms"].iter().all(|field| status.get(field).unwrap().is_null()));
}

#[test]
fn rubbish_gets_one_error_line_and_the_connection_goes_on() {
    let stage = quorate();
    let mut raw = stage.raw();
    let nested = format!(r#"{{"op":"status","x":{}}}"#, "[".repeat(100_000));
    let too_long = vec![b'x'; 3 * MAX_LINE];
    let misspelt = br#"{"op":"attr_set","key":"k","value":"v","onlyif":"absent"}"#;
    let lines: [&[u8]; 10] = [
        b"",
        b"hello",
        b"\xff\0",
        b"{}",
        br#"["leave"]"#,
        br#"{"op":14}"#,
        b"{\"op\":",
        misspelt,
        nested.as_bytes(),
        &too_long,
    ];
    for line in lines {
        let answer = raw.ask(line);
        assert!(answer["error"].as_str().unwrap().len() < 500 && answer.get("members").is_none());
        assert_eq!(raw.ask(format!("\u{feff} {STATUS} \r"))["quorate"], true);
    }
}

#[test]
fn a_client_that_closes_its_sending_half_is_still_served() {
    let mut stage = quorate();
    let mut raw = stage.raw();
    raw.send(format!("{}{WATCH}", format!("{STATUS}\n").repeat(1500)));
    raw.0.get_ref().shutdown(Shutdown::Write).unwrap();
    (0..1500).for_each(|_| assert!(raw.read().get("joined").is_none()));
    assert_eq!(raw.read()["joined"], json!([1, 2, 3]));
    stage.change(ring(2, &[1, 2], Some(LONG)), &[], &[(3, Departure::Silent)]);
    assert_eq!(raw.read()["left"], json!([{"id": 3, "reason": "silent"}]));
}

#[test]
fn every_watcher_gets_every_change_in_order_beside_one_that_does_not_read() {
    let mut stage = quorate();
    let mut watchers: Vec<_> = (0..4).map(|_| stage.raw()).collect();
    watchers.iter_mut().for_each(|raw| drop(raw.ask(WATCH)));
    let mut deaf = watchers.pop().unwrap();
    for seq in 2..2000 {
        stage.change(ring(seq, &[1, 2], Some(LONG)), &[], &[]);
        watchers.iter_mut().for_each(|raw| assert_eq!(raw.read()["ring_id"]["seq"], seq));
    }
    let error = loop {
        if let Err(error) = writeln!(deaf.0.get_mut(), "{STATUS}") {
            break error;
        }
    };
    assert!(matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{error}");
}

#[test]
fn a_change_that_waited_claims_no_quorum_that_is_over() {
    let mut stage = quorate();
    let mut raw = stage.raw();
    raw.ask(WATCH);
    stage.renew(ring(3, &[1], None));
    let status = Arc::new(ring(2, &[1, 2], Some(LONG)));
    stage.port.tell(Change::Status { status, joined: Vec::new(), left: Vec::new() });
    let line = raw.read();
    assert_eq!((&line["ring_id"]["seq"], &line["quorate"]), (&json!(2), &json!(false)));
}

#[test]
fn the_library_reports_a_lapse_by_itself_and_the_return() {
    let mut stage = quorate();
    let mut watch = stage.client().watch().unwrap();
    assert!(next(&mut watch).status.quorate);
    stage.renew(ring(1, &[1, 2, 3], Some(2 * LONG)));
    assert!(watch.try_next().unwrap().is_none(), "a renewal is no change");

    stage.renew(ring(1, &[1, 2, 3], Some(Duration::from_millis(50))));
    let lost = next(&mut watch);
    assert!(lost.lapsed && !lost.status.quorate && lost.status.leader.is_none() && !watch.page().is_quorate());
    stage.change(ring(1, &[1, 2, 3], Some(LONG)), &[], &[]);
    assert!(next(&mut watch).status.is_leader());
}

#[test]
fn a_watch_ends_with_a_loss_and_then_the_reason() {
    let mut stage = quorate();
    let mut watch = stage.client().watch().unwrap();
    next(&mut watch);
    stage.port.tell(Change::Exit(Exit::Removed));
    assert!(!next(&mut watch).status.quorate);
    assert!(matches!(watch.next(), Some(Err(Error::Exited(quorumd_ipc::Exit::Removed)))));
    assert!(watch.next().is_none());
}

#[test]
fn a_late_answer_is_not_taken_for_the_next_one() {
    let mut stage = quorate();
    let mut client = stage.client();
    client.set_timeout(Duration::from_millis(10));
    assert!(matches!(client.set_attr("key", "value", Condition::Always), Err(Error::Timeout(_))));
    stage.next_request().1.send(Ok(Reply::Written { revision: 1 })).unwrap();
    client.set_timeout(LONG);
    assert_eq!(client.status().unwrap().members, [1, 2, 3]);
}

#[test]
fn an_attribute_watch_has_no_gap_and_no_repeat_after_its_listing() {
    let mut stage = quorate();
    let client = stage.client();
    let watching = std::thread::spawn(move || client.watch_attrs("a").unwrap());
    let (Request::List { stale: false }, answer) = stage.next_request() else { panic!("not an up-to-date listing") };
    let set = |key: &str, revision| AttrChange::new(key, Some(b"v"), revision);
    stage.port.tell(Change::Attrs(vec![set("a1", 1), set("b", 2), set("a2", 3)]));
    answer.send(Ok(Reply::Attrs([set("a1", 1), set("b", 2)].into_iter().collect()))).unwrap();
    let (listed, watch) = watching.join().unwrap();
    stage.port.tell(Change::Attrs(vec![AttrChange::new("a1", None, 4)]));
    assert_eq!(listed.iter().map(|attr| attr.revision).collect::<Vec<_>>(), [1]);
    let changes: Vec<_> = watch.take(2).map(|change| change.map(|it| (it.key, it.value)).unwrap()).collect();
    assert_eq!(changes, [("a2".into(), Some("v".into())), ("a1".into(), None)]);
}

#[test]
fn a_long_listing_is_whole_and_a_change_waits_for_its_end() {
    let mut stage = quorate();
    let mut raw = stage.raw();
    raw.ask(WATCH);
    raw.send(format!("{}\n", json!({"op": "attr_list"})));
    let value = "é\"\n€\u{1}😀".repeat(20_000);
    let keys = ["\"a\\", "b", "é"];
    let attrs = keys.iter().map(|key| AttrChange::new(key, Some(value.as_bytes()), 7));
    stage.next_request().1.send(Ok(Reply::Attrs(attrs.collect()))).unwrap();
    std::io::BufRead::fill_buf(&mut raw.0).unwrap();
    stage.change(ring(2, &[1, 2], Some(LONG)), &[], &[]);
    assert!(raw.read()["attrs"] == json!(keys.map(|key| json!({"key": key, "value": value, "revision": 7}))));
    assert_eq!(raw.read()["ring_id"]["seq"], 2);
}

#[test]
fn a_watcher_that_reads_late_gets_every_change_once() {
    let mut stage = quorate();
    let client = stage.client();
    let watching = std::thread::spawn(move || client.watch_attrs("a").unwrap().1);
    stage.next_request().1.send(Ok(Reply::Attrs(Default::default()))).unwrap();
    let watch = watching.join().unwrap();
    let set = |nth: u64| {
        let size = if nth.is_multiple_of(5001) { 250_000 } else { nth as usize % 90 };
        AttrChange::new(["a", "b"][nth as usize % 2], Some(&vec![b'v'; size]), nth)
    };
    (0..400).for_each(|batch| stage.port.tell(Change::Attrs((1..=100).map(|nth| set(batch * 100 + nth)).collect())));
    assert!(watch.take(20_000).map(|change| change.unwrap().revision).eq((2..=40_000).step_by(2)));
}

#[test]
fn the_oldest_unfinished_request_makes_room_and_is_told_the_limit() {
    let stage = quorate();
    let mut clients: Vec<_> = (0..20).map(|_| stage.raw()).collect();
    clients.iter_mut().for_each(|raw| raw.send(vec![b' '; 4_000_000]));
    assert!(clients[0].read()["error"].as_str().unwrap().contains("64 MiB"));
    assert_eq!(clients[19].ask(STATUS)["quorate"], true);
}

#[tokio::test]
async fn the_async_client_sends_large_requests_and_watches() {
    let mut stage = quorate();
    let mut client = AsyncClient::connect(&stage.socket).unwrap();
    assert!(client.page().await.unwrap().is_leader());
    let value = "\u{1}".repeat(quorum::MAX_ATTR_VALUE);
    let node = std::thread::spawn(move || {
        let (Request::Write(write), answer) = stage.next_request() else { panic!("not a write") };
        answer.send(Ok(Reply::Written { revision: write.value.unwrap().len() as u64 })).unwrap();
        stage
    });
    let revision = client.set_attr("key", &value, Condition::Value(value.clone())).await.unwrap();
    assert_eq!(revision, value.len() as u64);

    let mut stage = node.join().unwrap();
    let mut watch = client.watch().await.unwrap();
    assert_eq!(watch.next().await.unwrap().joined, [1, 2, 3]);
    stage.change(ring(2, &[1, 2], Some(Duration::from_millis(100))), &[], &[(3, Departure::Stopped)]);
    let change = watch.next().await.unwrap();
    assert_eq!(change.left[0].id, 3);
    assert!(!change.status.quorate || watch.next().await.unwrap().lapsed);
}
