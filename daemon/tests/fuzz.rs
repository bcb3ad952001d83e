//! Mutated requests and group frames on a real daemon's socket. `FUZZ_SECONDS=600` makes each test run that long.

pub mod common;

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use common::{Cluster, PATIENCE};
use fastrand::Rng;
use quorumd::clients::json::parse_request;
use quorumd_config::parse_address;
use quorumd_ipc::Request;
use quorumd_ipc::group::Join;
use quorumd_ipc::group::frame::{self, Ask, Kind};
use quorumd_tests::fuzz::{self, mutate};
use quorumd_tests::sweep::Outcome;

const REQUESTS: &str = r#"{"op":"status"}
{"op":"watch"}
{"op":"report"}
{"op":"groups"}
{"op":"ok_to_stop","nodes":[1,"n2"]}
{"op":"attr_get","key":"k","stale":true}
{"op":"attr_list","prefix":"k"}
{"op":"attr_watch","prefix":"\u00e9"}
{"op":"attr_set","key":"k","value":"v","only_if":{"revision":1}}
{"op":"attr_set","key":"k2","value":"v","only_if":"absent"}
{"op":"attr_del","key":"k2","only_if":{"value":"v"}}
{"op":"add","node":{"id":2,"name":"n2","addresses":["ADDRESS"],"votes":1,"witness":false,"priority":1}}
{"op":"remove","node":"n2"}
{"op":"votes","node":1,"votes":3}
{"op":"expected_votes","votes":1,"force":true}
{"op":"reload","dry_run":true}
{"op":"leave"}
{"op":"step_down"}
{"op":"rotate_key","key":[1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,32]}"#;

const WORDS: [&[u8]; 12] = [
    b"0",
    b"-1",
    b"65536",
    b"4294967295",
    b"18446744073709551615",
    b"1e999",
    b"null",
    b"[",
    b"\"",
    b"\\u0000",
    b"\\ud800",
    "\u{202e}é".as_bytes(),
];

/// Gives each seed a fresh cluster of one, which must outlast it and stop cleanly.
fn run(what: &str, abuse: impl Fn(&Cluster, &mut Rng) + Sync) {
    let summary = fuzz::sweep(1).run(|seed| {
        println!("{what}: seed {seed}");
        let mut cluster = Cluster::running(1);
        abuse(&cluster, &mut Rng::with_seed(seed));
        cluster.await_quorum(&[1]);
        cluster.stop(1);
        Outcome::default()
    });
    println!("{what}: {} seeds", summary.seeds);
}

/// Sends one line on a new connection, which must get a JSON object back.
fn ask(cluster: &Cluster, line: &[u8]) -> BufReader<UnixStream> {
    let mut stream = UnixStream::connect(cluster.path(1, "socket")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&[line, b"\n"].concat()).unwrap();
    let (mut reader, mut answer) = (BufReader::new(stream), String::new());
    reader.read_line(&mut answer).unwrap();
    let is_object = serde_json::from_str::<serde_json::Value>(&answer).is_ok_and(|value| value.is_object());
    assert!(is_object, "{} got {answer:?}", line.escape_ascii());
    reader
}

#[test]
fn every_line_gets_an_answer() {
    run("requests", |cluster, rng| {
        let spare = cluster.address(2).to_string();
        let requests = REQUESTS.replace("ADDRESS", &spare);
        let requests: Vec<&str> = requests.lines().collect();
        for _ in 0..1000 {
            let mut line = requests[rng.usize(..requests.len())].as_bytes().to_vec();
            mutate(rng, &mut line, &WORDS);
            line.retain(|&byte| byte != b'\n');
            match parse_request(&line) {
                // The daemon would dial them, so made-up addresses go to their parser only.
                Ok(Request::Add { node }) if node.addresses.iter().any(|address| *address != spare) => {
                    node.addresses.iter().for_each(|address| drop(parse_address(address)));
                }
                _ => drop(ask(cluster, &line)),
            }
        }
    });
}

#[test]
fn a_group_connection_ends_whatever_its_frames() {
    let message = [&frame::word(Kind::Message, 5)[..], b"hello"].concat();
    let join = frame::json(&Ask::Join(Join::new("fuzz")));
    let frames = [&join[..], &message, &message, &frame::json(&Ask::Leave), &join, &message].concat();
    run("frames", |cluster, rng| {
        for _ in 0..300 {
            let (mut reader, mut frames) = (ask(cluster, br#"{"op":"group"}"#), frames.clone());
            mutate(rng, &mut frames, &WORDS);
            // The daemon may hang up at any point, but must do so in the end.
            drop(reader.get_mut().write_all(&frames).and_then(|()| reader.get_ref().shutdown(Shutdown::Write)));
            let ending = io::copy(&mut reader, &mut io::sink()).map_err(|error| error.kind());
            assert_ne!(ending, Err(io::ErrorKind::WouldBlock), "{}", frames.escape_ascii());
        }
    });
}
