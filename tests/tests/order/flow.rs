//! Flow control, packet sizes and stuck members.

use std::time::Duration;

use totem::Action;

use crate::rig::{LAN, MS, Rig, Wire, id};

const TIMEOUT: Duration = Duration::from_millis(200);
const TEN_MEGABIT: f64 = 1.25e6;

/// Every node is in the group, and node 0 represents.
fn flooding(nodes: usize, senders: &[usize], wire: Wire) -> Rig {
    let mut rig = Rig::new(1, nodes, TIMEOUT, wire);
    rig.checked = false;
    rig.form(&Vec::from_iter(0..nodes));
    let clients: Vec<_> = (0..nodes).map(|index| rig.join(index, 0)).collect();
    rig.floods = senders.iter().map(|&index| (index, clients[index], 10_000)).collect();
    rig
}

/// How much of the representative's link carries messages that get delivered, after a while to adapt.
fn use_of_link(rig: &mut Rig, time: Duration) -> f64 {
    rig.run(time / 2);
    rig.hosts.iter_mut().for_each(|host| host.received.clear());
    rig.run(time);
    let bytes: usize = rig.hosts[1..].iter().flat_map(|host| host.received.values()).sum();
    let share = bytes as f64 / time.as_secs_f64() / rig.wire.bytes_per_second;
    println!("{share:.3} of the link, longest wait {:?}", rig.longest_wait);
    assert_eq!(rig.stuck, []);
    share
}

#[test]
fn a_slow_link_is_kept_busy_and_its_queue_short() {
    for nodes in [3, 16] {
        let mut rig = flooding(nodes, &[nodes - 1], Wire { bytes_per_second: TEN_MEGABIT, ..LAN });
        assert!(use_of_link(&mut rig, MS * 6000) > 0.85);
        assert!(rig.longest_wait < TIMEOUT * 2 / 5);
    }
}

#[test]
fn a_link_that_drops_instead_of_queueing_is_kept_busy_without_much_waste() {
    for (polices, queue) in [(true, MS * 1000), (true, MS * 10), (false, MS * 3)] {
        let mut rig = flooding(3, &[2], Wire { bytes_per_second: TEN_MEGABIT, polices, queue, ..LAN });
        rig.run(MS * 1000);
        rig.bytes = 0;
        assert!(use_of_link(&mut rig, MS * 4000) > 0.8);
        // The sender's own link carries half as much as the representative's.
        assert!(rig.bytes as f64 / 6.0 < TEN_MEGABIT * 1.5 * 1.25, "{} bytes sent", rig.bytes);
    }
}

#[test]
fn light_loss_and_long_paths_cost_little() {
    let wire = Wire { bytes_per_second: 25e6, ..LAN };
    assert!(use_of_link(&mut flooding(3, &[2], Wire { loss: 0.01, ..wire }), MS * 300) > 0.6);
    assert!(use_of_link(&mut flooding(3, &[2], Wire { loss: 0.1, ..wire }), MS * 500) > 0.2);
    assert!(use_of_link(&mut flooding(3, &[2], Wire { delay: MS * 10, ..wire }), MS * 1000) > 0.8);
}

#[test]
fn senders_get_equal_shares() {
    let mut rig = flooding(4, &[0, 1, 2, 3], Wire { bytes_per_second: 25e6, ..LAN });
    use_of_link(&mut rig, MS * 500);
    let shares: Vec<usize> = rig.hosts[1].received.values().copied().collect();
    assert!(
        shares.len() == 4 && shares.iter().all(|share| share * 10 > shares.iter().max().unwrap() * 9),
        "{shares:?}"
    );
}

#[test]
fn packets_grow_to_the_path_and_shrink_when_large_ones_vanish() {
    let mut rig = flooding(3, &[2], Wire { bytes_per_second: 12e6, ..LAN });
    for (largest, expected) in [(1472, 1472), (1400, 1372), (1200, 1200)] {
        rig.wire.largest = largest;
        assert!(use_of_link(&mut rig, MS * 600) > 0.7);
        assert_eq!([(0, 1), (2, 0)].map(|(from, to)| rig.hosts[from].order.packet_size(id(to))), [Some(expected); 2]);
    }
}

#[test]
fn messages_pass_a_path_that_drops_every_batch() {
    for largest in [1300, 1472] {
        let mut rig = flooding(3, &[], Wire { largest, keeps_batches_whole: true, ..LAN });
        let client = rig.join(2, 0);
        rig.run(MS * 5);
        for count in 1..=10 {
            assert!(rig.send(2, client, 20_000));
            rig.run(MS * 100);
            assert_eq!(rig.hosts[1].received.get(&id(2)), Some(&(count * 20_000)));
        }
        assert_eq!(rig.stuck, []);
    }
}

#[test]
fn a_dead_member_delays_nothing_and_is_named_after_a_timeout() {
    let mut rig = flooding(3, &[], LAN);
    let client = rig.join(1, 1);
    rig.run(MS * 10);
    rig.hosts[2].cut_off = true;
    let died = rig.now;
    for count in 1..=300 {
        assert!(rig.send(1, client, 500));
        rig.run(MS);
        assert_eq!(rig.hosts[1].received[&id(1)], count * 500);
    }
    assert!(matches!(rig.stuck[..], [(at, node)] if node == id(2) && at - died < TIMEOUT * 11 / 10), "{:?}", rig.stuck);
}

#[test]
fn a_member_that_answers_but_gets_nothing_holds_the_rest_up_only_briefly() {
    let mut rig = flooding(3, &[], LAN);
    let client = rig.join(1, 0);
    rig.run(MS * 10);
    rig.hosts[2].largest = 600;
    for count in 1..=6 {
        assert!(rig.send(1, client, 400_000));
        rig.run(TIMEOUT * 2 / 5);
        assert_eq!(rig.hosts[1].received.get(&id(1)), Some(&(count * 400_000)));
    }
    assert!(!rig.stuck.is_empty() && rig.stuck.iter().all(|(_, node)| *node == id(2)), "{:?}", rig.stuck);
}

#[test]
fn a_flood_past_a_dead_member_is_pushed_back() {
    let mut rig = flooding(3, &[1], LAN);
    rig.run(MS);
    rig.hosts[2].cut_off = true;
    rig.run(MS * 1000);
    assert!((4 << 20..9 << 20).contains(&rig.hosts[1].received[&id(1)]));
}

#[test]
fn a_representative_that_was_stalled_accuses_nobody() {
    let mut rig = flooding(3, &[1], LAN);
    rig.run(MS * 5);
    rig.now = rig.now + TIMEOUT * 2;
    rig.run(MS * 5);
    assert_eq!(rig.stuck, []);
}

#[test]
fn a_full_member_holds_only_its_own_group() {
    let mut rig = flooding(3, &[], LAN);
    let (slow, sender, other) = (rig.join(2, 1), rig.join(1, 1), rig.join(1, 2));
    for full in [true, false] {
        rig.hosts[2].order.submit(slow, Action::Full(full));
        rig.run(MS * 5);
        assert_eq!([sender, other].map(|client| rig.hosts[1].order.may_send(client)), [!full, true]);
        rig.form(&[1, 0, 2]);
        rig.run(MS * 5);
        assert_eq!(rig.hosts[1].order.may_send(sender), !full);
    }
}
