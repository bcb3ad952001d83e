//! Packets that do not belong change nothing, and are counted and logged, sparingly, by their true cause.

pub mod common;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use common::{Cluster, PATIENCE, eventually};
use socket2::{Domain, Socket, Type};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 77, 0, 9);
const VERSION_AT: usize = 3;

/// Nodes 1 and 2 of three, quorate.
fn two_of_three(edit: impl Fn(String) -> String) -> Cluster {
    let mut cluster = Cluster::with(3, edit);
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    cluster
}

/// Repeats `provoke` until `node` has counted `least` packets under `cause`, and checks all else that must hold.
fn is_ignored(cluster: &Cluster, node: u32, (cause, words): (&str, &str), least: u64, mut provoke: impl FnMut()) {
    let (began, before) = (Instant::now(), cluster.await_quorum(&[1, 2]));
    let lines = || cluster.log(node).lines().filter(|line| line.contains("ignored") && line.contains(words)).count();
    let earlier_lines = lines();
    let counts = eventually(|| {
        provoke();
        let counts = cluster.client(node).report().unwrap().counters.rejected;
        if counts.get(cause).is_some_and(|&count| count >= least) { Ok(counts) } else { Err(counts) }
    });
    assert!(counts.iter().all(|(other, &count)| other == cause || count == 0), "{counts:?}");
    cluster.await_log(node, words);
    assert!((lines() - earlier_lines) as u64 <= began.elapsed().as_secs() + 2);
    assert_eq!(cluster.await_quorum(&[1, 2]).ring_id, before.ring_id);
}

fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = [0; 2048];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (length, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..length].to_vec(), from)
}

fn send_many(socket: &UdpSocket, packet: &[u8], to: SocketAddr) {
    (0..50).for_each(|_| _ = socket.send_to(packet, to).unwrap());
}

#[test]
fn a_wrong_key() {
    let mut cluster = two_of_three(|config| config);
    cluster.keygen("other-key");
    cluster.edit(3, "../key", "../other-key");
    cluster.start(&[3]);
    is_ignored(&cluster, 1, ("wrong_key", "node 3: wrong key"), 5, || {});
}

#[test]
fn another_clusters_name() {
    let mut cluster = two_of_three(|config| config);
    cluster.edit(3, "\"test\"", "\"other\"");
    cluster.start(&[3]);
    is_ignored(&cluster, 1, ("wrong_cluster", "node 3: wrong cluster name"), 5, || {});
}

#[test]
fn a_duplicate_id() {
    let mut cluster = two_of_three(|config| config);
    let (own, clone) = (cluster.address(2).ip(), cluster.address(22).ip());
    cluster.configure(22, &cluster.config(&[1, 2, 3]).replace(&format!("\"{own}\""), &format!("\"{clone}\"")));
    cluster.spawn(22, &mut cluster.quorumd(22, 2));
    is_ignored(&cluster, 1, ("duplicate_id", "node 2: duplicate node id"), 5, || {});
    assert!(!cluster.client(22).status().unwrap().quorate);
}

#[test]
fn another_protocol_version() {
    let cluster = two_of_three(|config| config);
    let absent = UdpSocket::bind(cluster.address(3)).unwrap();
    let (mut packet, _) = receive(&absent);
    packet[VERSION_AT] += 1;
    let provoke = || send_many(&absent, &packet, cluster.address(1));
    is_ignored(&cluster, 1, ("wrong_version", "wrong protocol version"), 1000, provoke);
}

#[test]
fn rubbish() {
    let cluster = two_of_three(|config| config);
    let stranger = UdpSocket::bind(cluster.address(9)).unwrap();
    let provoke = || [0, 1, 60, 1200, 9000].map(|size| send_many(&stranger, &vec![0xa5; size], cluster.address(1)));
    is_ignored(&cluster, 1, ("rubbish", "rubbish"), 1000, || _ = provoke());
}

#[test]
fn a_replayed_packet() {
    let transport = format!("[totem]\ntransport = \"multicast\"\nmulticast_group = \"{GROUP}\"");
    let cluster = two_of_three(|config| config.replace("[totem]", &transport));
    let listener = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    listener.set_reuse_address(true).unwrap();
    listener.bind(&SocketAddr::from((GROUP, cluster.address(1).port())).into()).unwrap();
    listener.join_multicast_v4(&GROUP, &Ipv4Addr::LOCALHOST).unwrap();
    let listener = UdpSocket::from(listener);
    // Other runs of this test may share the group.
    let (packet, other) = eventually(|| match receive(&listener) {
        (packet, from) if from == cluster.address(1) => Ok((packet, 2)),
        (packet, from) if from == cluster.address(2) => Ok((packet, 1)),
        (_, from) => Err(from),
    });
    let stranger = UdpSocket::bind(cluster.address(9)).unwrap();
    is_ignored(&cluster, other, ("replayed", "replayed"), 1000, || {
        send_many(&stranger, &packet, cluster.address(other))
    });
}
