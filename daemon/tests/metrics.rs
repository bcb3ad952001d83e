//! The metrics and health endpoints of real daemons.

pub mod common;

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use common::{Cluster, PATIENCE, eventually};
use nix::sys::signal::Signal;

/// Each node serves HTTP on the address and port of its UDP.
fn with_metrics(nodes: u32) -> Cluster {
    let cluster = Cluster::new(nodes);
    for id in 1..=nodes {
        cluster.edit(id, "[quorum]", &format!("[metrics]\nlisten = \"{}\"\n[quorum]", cluster.address(id)));
    }
    cluster
}

fn send(address: SocketAddr, request: &str) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    write!(stream, "{request} HTTP/1.0\r\n\r\n").map(|()| stream)
}

fn answer(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    (text[9..12].parse().unwrap(), text.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn ask(cluster: &Cluster, id: u32, request: &str) -> (u16, String) {
    answer(eventually(|| send(cluster.address(id), request)))
}

fn metric(cluster: &Cluster, id: u32, name: &str) -> f64 {
    let text = ask(cluster, id, "GET /metrics").1;
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("quorumd_{name} ")));
    value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
}

#[test]
fn health_and_near_misses_follow_the_node() {
    let mut cluster = with_metrics(3);
    cluster.start(&[1, 2, 3]);
    let leader = cluster.await_quorum(&[1, 2, 3]).leader.unwrap();
    for id in 1..=3 {
        assert_eq!(ask(&cluster, id, "GET /health/quorate").0, 200);
        assert_eq!(ask(&cluster, id, "OPTIONS /health/leader").0, if id == leader { 200 } else { 503 });
    }
    assert!(metric(&cluster, leader, "slowest_sync_seconds") > 0.0);
    assert!(metric(&cluster, leader, "least_lease_seconds") > 0.0);

    // A request that waited through a pause is judged when it is answered.
    cluster.signal(leader, Signal::SIGSTOP);
    let waiting = send(cluster.address(leader), "GET /health/leader").unwrap();
    let others = Vec::from_iter((1..=3).filter(|id| *id != leader));
    cluster.await_quorum(&others);
    assert_eq!(metric(&cluster, others[0], &format!("peer_present{{peer=\"{leader}\",name=\"n{leader}\"}}")), 0.0);
    thread::sleep(Duration::from_millis(200));
    cluster.signal(leader, Signal::SIGCONT);
    assert_eq!(answer(waiting), (503, "not leader\n".to_owned()));
    cluster.await_quorum(&[1, 2, 3]);
    assert!(metric(&cluster, leader, "longest_stall_seconds") > 0.8);
    assert_eq!(metric(&cluster, leader, "least_lease_seconds"), 0.0);
    assert!(metric(&cluster, leader, "quorum_losses_total") >= 1.0);

    let (rules, served) = (include_str!("../../etc/alerts.yml"), ask(&cluster, leader, "GET /metrics").1);
    let words = rules.split(|character: char| character != '_' && !character.is_ascii_alphanumeric());
    for name in words.filter(|word| word.starts_with("quorumd_")) {
        assert!(served.contains(&format!("# TYPE {name} ")), "the alert rules use {name}");
    }
}

#[test]
fn neither_a_taken_port_nor_idle_clients_keep_it_from_working() {
    let mut cluster = with_metrics(2);
    let squatter = TcpListener::bind(cluster.address(1)).unwrap();
    cluster.start(&[1]);
    cluster.await_log(1, "cannot serve metrics");
    drop(squatter);
    cluster.await_log(1, "metrics are at");
    let idle = Vec::from_iter((0..100).map(|_| TcpStream::connect(cluster.address(1)).unwrap()));
    assert_eq!(ask(&cluster, 1, "GET /health"), (503, "not quorate\n".to_owned()));
    assert_eq!(ask(&cluster, 1, "GET /nothing").0, 404);
    assert_eq!(ask(&cluster, 1, "POST /metrics").0, 405);
    for mut stream in idle {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}
