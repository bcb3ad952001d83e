//! Ring changes, more and closer together than membership would ever make them.

use std::time::Duration;

use totem::{Action, Reason};

use crate::rig::{LAN, MS, Rig, Wire};

const TIMEOUT: Duration = Duration::from_secs(1);

fn use_groups(rig: &mut Rig) {
    let members: Vec<_> = rig.ledger.members().collect();
    let chosen = rig.rng.choice(members).map(|(client, node)| (client, node.get() as usize - 1));
    match (rig.rng.u8(..20), chosen) {
        (0 | 1, _) | (_, None) => {
            let (index, group) = (rig.rng.usize(..rig.hosts.len()), rig.rng.u8(..2));
            rig.join(index, group);
        }
        (2, Some((client, index))) => rig.hosts[index].order.submit(client, rig.ledger.leave(client, Reason::Leave)),
        (3, Some((client, index))) => rig.hosts[index].order.submit(client, Action::Full(rig.rng.u8(..4) == 0)),
        (_, Some((client, index))) => {
            let len = rig.rng.usize(..[50, 50, 2000, 30_000][rig.rng.clone().usize(..4)]);
            rig.send(index, client, len);
        }
    }
}

/// Some members install the ring late, and some never.
fn change_ring(rig: &mut Rig) {
    let mut nodes: Vec<usize> = (0..rig.hosts.len()).filter(|_| rig.rng.u8(..5) > 0).collect();
    rig.rng.shuffle(&mut nodes);
    if nodes.is_empty() {
        return;
    }
    let ring = rig.ring(&nodes);
    rig.rng.shuffle(&mut nodes);
    for index in nodes {
        if rig.rng.u8(..20) > 0 {
            rig.hosts[index].order.install(rig.now, ring.clone());
        }
        let pause = rig.rng.u64(..100);
        rig.run(Duration::from_micros(pause));
    }
}

fn turmoil(rig: &mut Rig) {
    for _ in 0..150 {
        match rig.rng.u8(..40) {
            0 => {
                let index = rig.rng.usize(..rig.hosts.len());
                rig.restart(index);
            }
            1..6 => change_ring(rig),
            _ => use_groups(rig),
        }
        let longest = [100, 1000, 10_000][rig.rng.usize(..3)];
        let pause = rig.rng.u64(..longest);
        rig.run(Duration::from_micros(pause));
    }
}

/// `ORDER_SEEDS` asks for a longer run.
#[test]
fn any_run_of_rings_keeps_the_agreed_order() {
    let mut delivered = 0;
    for seed in 0..std::env::var("ORDER_SEEDS").map_or(100, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let (nodes, loss) = (2 + seed as usize % 4, [0.0, 0.05, 0.3][seed as usize % 3]);
        let mut rig = Rig::new(seed, nodes, TIMEOUT, Wire { loss, jitter: MS / 5 * (seed % 5) as u32, ..LAN });
        turmoil(&mut rig);
        let ring = rig.form(&Vec::from_iter(0..nodes));
        rig.settle(&ring);
        delivered += rig.ledger.messages_delivered;
    }
    assert!(delivered > 3000, "only {delivered} deliveries");
}

#[test]
fn a_ring_that_cuts_into_recovery_reports_nobody_as_left() {
    for micros in (0..600).step_by(10) {
        let mut rig = Rig::new(micros, 3, TIMEOUT, LAN);
        rig.form(&[0, 1, 2]);
        let clients = [0, 1, 2].map(|index| rig.join(index, 0));
        rig.run(MS * 50);
        let down = rig.ledger.node_downs;
        assert!((0..3).all(|index| rig.send(index, clients[index], 500)));
        rig.form(&[1, 0, 2]);
        rig.run(Duration::from_micros(micros));
        let ring = rig.form(&[2, 1, 0]);
        rig.settle(&ring);
        assert_eq!((rig.ledger.node_downs - down, rig.ledger.messages_delivered), (0, 9), "after {micros} us");
    }
}

#[test]
fn a_ring_without_groups_costs_a_few_small_packets_a_member() {
    let mut rig = Rig::new(0, 200, TIMEOUT, LAN);
    let ring = rig.form(&Vec::from_iter(0..200));
    rig.settle(&ring);
    assert!(rig.packets <= 4 * 200 && rig.bytes <= 120 * rig.packets, "{} packets, {} bytes", rig.packets, rig.bytes);
}

#[test]
fn a_witness_paces_nothing() {
    let mut rig = Rig::new(0, 3, TIMEOUT, LAN);
    (rig.hosts[2].member.witness, rig.hosts[2].cut_off) = (true, true);
    let (ring, client) = (rig.form(&[0, 1, 2]), rig.join(1, 0));
    rig.run(MS);
    assert!(rig.send(1, client, 9 << 20));
    rig.settle(&ring);
    assert_eq!((rig.ledger.messages_delivered, rig.stuck.len()), (1, 0));
}

#[test]
fn damaged_packets_cause_no_panic() {
    for seed in 0..50 {
        let mut rig = Rig::new(seed, 3, TIMEOUT, LAN);
        rig.checked = false;
        rig.tamper = |rng, packet| match rng.u8(..16) {
            0 => packet.truncate(rng.usize(..packet.len())),
            1 | 2 => {
                let at = rng.usize(..packet.len().min(80));
                packet[at] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
            }
            _ => {}
        };
        turmoil(&mut rig);
    }
}
