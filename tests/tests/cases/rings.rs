//! Who stays in the ring, and who leads.

use quorumd_tests::world::EVERY_LINK;

use super::*;

#[test]
fn a_join_over_slow_paths_takes_one_ring() {
    let wire = Wire { latency: Duration::from_millis(15), jitter: Duration::from_millis(10), ..Wire::default() };
    case(File::new(4), wire, 3, |world, _| {
        let before = world.counts.rings;
        world.apply(Action::Start(node(4)))?;
        world.run_for(3 * SECOND)?;
        assert_eq!(quorate_ring(world, 4).1, [1, 2, 3, 4]);
        assert_eq!(world.counts.rings, before + 1);
        Ok(())
    });
}

#[test]
fn a_representative_that_dies_part_way_through_an_install_costs_nobody_quorum() {
    running(7, |world, seed| {
        let representative = quorate_ring(world, 1).0.representative;
        let stopped = if representative == node(7) { node(6) } else { node(7) };
        world.set_trap(Trap { cue: Cue::InstallsRing, skip: 0, point: Point::AfterSending(1 + seed as usize % 4) });
        world.apply(Action::Stop(stopped))?;
        world.run_for(SECOND)?;
        assert_eq!(world.clear_trap(), Some(representative));
        world.apply(Action::Kill(representative))?;
        world.watched = Some(Vec::new());
        world.run_for(3 * SECOND)?;
        (1..=7).map(node).filter(|id| ![stopped, representative].contains(id)).for_each(|id| assert_no_gap(world, id));
        let survivor = (1..).find(|id| node(*id) != representative).unwrap();
        assert_eq!(quorate_ring(world, survivor).1.len(), 5);
        Ok(())
    });
}

#[test]
fn a_representative_that_stalls_with_a_step_under_way_blames_nobody() {
    running(3, |world, _| {
        let (ring, _) = quorate_ring(world, 1);
        world.apply(Action::Network(NetworkFault::Noise(
            vec![ring.representative],
            Noise { lost: 1000, ..Noise::default() },
        )))?;
        world.ask(ring.representative, set("key", "value"))?;
        world.apply_to((1..=3).map(node), Action::Pause)?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(3 * SECOND)?;
        world.apply_to((1..=3).map(node), Action::Resume)?;
        world.run_for(3 * SECOND)?;
        assert_eq!(quorate_ring(world, 1).0, ring);
        Ok(())
    });
}

#[test]
fn a_sick_disk_changes_no_ring_and_delays_no_failover() {
    running(5, |world, seed| {
        let (ring, _) = quorate_ring(world, 1);
        world.apply(Action::Disk(node(1), if seed % 2 == 0 { DiskHealth::Hung } else { DiskHealth::Failing }))?;
        assert!(ask(world, 1, set("key", "value"))?.is_ok());
        world.run_for(10 * SECOND)?;
        assert_eq!(quorate_ring(world, 1).0, ring);
        assert!(world.cluster.hosts[node(1)].report(world.now()).unwrap().disk_sick);
        world.apply_to([node(4), node(5)], Action::Kill)?;
        world.run_for(SECOND * 115 / 100)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn priority_decides_an_election_and_never_unseats() {
    let mut file = File::new(4);
    file.priorities.extend([(node(3), 1), (node(4), 2)]);
    case(file, Wire::default(), 3, |world, _| {
        let leader = |world: &World| world.cluster.hosts[node(1)].status(world.now()).unwrap().lease.unwrap().leader;
        world.apply(Action::Start(node(4)))?;
        world.run_for(2 * SECOND)?;
        assert_eq!(leader(world), Some(node(3)));
        assert!(ask(world, 1, Request::StepDown)?.is_ok());
        assert_eq!(leader(world), Some(node(4)));
        Ok(())
    });
}

#[test]
fn a_member_that_was_stuck_while_quorum_needed_it_stays_when_another_returns() {
    running(3, |world, _| {
        let (representative, [member, absent]) = roles(world);
        world.apply(Action::Pause(absent))?;
        world.run_for(2 * SECOND)?;
        world.apply(Action::Network(NetworkFault::Mtu(600)))?;
        world.ask(representative, set("key", vec![0; 800]))?;
        world.run_for(2 * SECOND)?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(SECOND / 2)?;
        assert_keeps_quorum(world, member, [Action::Resume(absent)])
    });
}

#[test]
fn a_stall_of_four_fifths_of_a_timeout_drops_nobody() {
    for nodes in [3, 20] {
        running(nodes, |world, seed| {
            let (ring, (representative, [member, _])) = (quorate_ring(world, 1).0, roles(world));
            for stalled in [representative, member] {
                world.run_for(seed * SECOND / 80)?;
                world.apply(Action::Pause(stalled))?;
                world.run_for(SECOND * 8 / 10)?;
                world.apply(Action::Resume(stalled))?;
                world.run_for(2 * SECOND)?;
                assert_eq!(quorate_ring(world, 1).0, ring);
            }
            Ok(())
        });
    }
}

#[test]
fn a_joiner_that_would_outrun_a_sick_disk_waits() {
    running(5, |world, _| {
        let (stalled, [restarted, _]) = roles(world);
        world.apply(Action::Pause(stalled))?;
        world.apply(Action::Kill(restarted))?;
        world.run_for(3 * SECOND)?;
        let survivor = (1..).find(|id| ![stalled, restarted].contains(&node(*id))).unwrap();
        let representative = quorate_ring(world, survivor).0.representative;
        world.apply(Action::Disk(representative, DiskHealth::Failing))?;
        assert!(world.ask(representative, set("key", "value"))?.is_some());
        world.run_for(SECOND)?;
        assert_keeps_quorum(world, representative, [Action::Resume(stalled), Action::Start(restarted)])
    });
}

#[test]
fn replies_that_overtake_each_other_do_not_hold_up_a_ring() {
    case(File::new(9), Wire { jitter: Duration::from_millis(1), ..Wire::default() }, 9, |world, _| {
        let (_, [restarted, _]) = roles(world);
        world.apply(Action::Stop(restarted))?;
        world.run_for(SECOND)?;
        // Its sequence has each member say that it waits for its disk, and at once that it is ready.
        world.apply(Action::Start(restarted))?;
        world.run_for(SECOND / 22)?;
        assert_eq!(quorate_ring(world, restarted.get() as usize).1.len(), 9);
        Ok(())
    });
}

#[test]
fn a_ring_without_quorum_keeps_nobody_from_joining_a_better_one() {
    running(5, |world, _| {
        let sides = vec![(1..=3).map(node).collect(), vec![node(4), node(5)]];
        world.apply(Action::Network(NetworkFault::Split(sides)))?;
        world.run_for(4 * SECOND)?;
        world.apply(Action::Kill(node(5)))?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(SECOND / 2)?;
        assert_eq!(quorate_ring(world, 4).1, [1, 2, 3, 4]);
        Ok(())
    });
}

#[test]
fn a_representative_that_loses_tokens_to_most_drops_no_sound_node() {
    let mut file = File::new(4);
    file.options.tie_breaker = Some(TieBreaker::Highest);
    case(file, Wire::default(), 3, |world, _| {
        let (lossy, [apart, doubter]) = roles(world);
        world.apply(Action::Start(node(4)))?;
        world.run_for(4 * SECOND)?;
        world.apply(Action::Network(NetworkFault::Noise(vec![lossy], Noise { lost: 500, ..Noise::default() })))?;
        world.run_for(SECOND)?;
        let cuts = [[vec![apart], vec![doubter, node(4)]], [vec![lossy], vec![node(4)]]];
        assert_keeps_quorum(world, node(4), cuts.map(|sides| Action::Network(NetworkFault::Split(sides.into()))))?;
        world.run_for(2 * SECOND)
    });
}

#[test]
fn promises_from_before_a_ring_that_failed_give_no_lease_that_ends_at_once() {
    running(4, |world, _| {
        world.apply_to([node(3), node(4)], Action::Stop)?;
        world.run_for(SECOND * 7 / 10)?;
        world.watched = Some(Vec::new());
        assert!(ask(world, 1, Request::SetExpectedVotes { votes: 2, force: true })?.is_ok());
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2]);
        let mut leases = world.watched.iter().flatten().filter(|(at, page)| page.until > *at).peekable();
        assert!(leases.peek().is_some());
        assert!(leases.all(|(at, page)| page.until > at + SECOND / 2));
        Ok(())
    });
}

#[test]
fn a_lossy_member_does_not_take_the_ring_from_a_sound_node() {
    running(5, |world, _| {
        let (representative, [leader, sound]) = roles(world);
        let [other, lossy] = [node(4), node(5)];
        world.apply(Action::Network(NetworkFault::Noise(vec![lossy], Noise { lost: 400, ..Noise::default() })))?;
        world.run_for(SECOND)?;
        let cuts = [[vec![leader], vec![representative, sound, other]], [vec![lossy], vec![sound]]];
        assert_keeps_quorum(world, sound, cuts.map(|sides| Action::Network(NetworkFault::Split(sides.into()))))
    });
}

#[test]
fn slow_paths_do_not_make_a_sound_representative_pass_for_lossy() {
    case(File::new(5), Wire { latency: Duration::from_millis(20), ..Wire::default() }, 5, |world, _| {
        let (representative, others) = roles(world);
        // Either 4 or 5 must go, and a tie falls to the representative.
        let cuts = [[vec![node(5)], vec![representative, node(4)]], [vec![node(4)], others.into()]];
        assert_keeps_quorum(world, node(4), cuts.map(|sides| Action::Network(NetworkFault::Split(sides.into()))))
    });
}

#[test]
fn a_lossy_representative_gives_way_in_a_tie() {
    for wire in [Wire::default(), Wire { latency: Duration::from_millis(30), ..Wire::default() }] {
        case(File::new(5), wire, 5, |world, _| {
            let (lossy, [apart, other]) = roles(world);
            world.apply(Action::Network(NetworkFault::Noise(vec![lossy], Noise { lost: 200, ..Noise::default() })))?;
            world.run_for(SECOND)?;
            let cuts = [[vec![apart], vec![other, node(4), node(5)]], [vec![lossy], vec![node(5)]]];
            assert_keeps_quorum(world, node(5), cuts.map(|sides| Action::Network(NetworkFault::Split(sides.into()))))
        });
    }
}

#[test]
fn lost_packets_do_not_keep_a_member_that_reaches_all_from_taking_over() {
    running(3, |world, _| {
        let (representative, [apart, hub]) = roles(world);
        let loss = |lost| Action::Network(NetworkFault::Noise(vec![hub], Noise { lost, ..Noise::default() }));
        world.apply(Action::Network(NetworkFault::Split(vec![vec![representative], vec![apart]])))?;
        world.run_for(SECOND * 45 / 100)?;
        world.apply(loss(1000))?;
        world.run_for(SECOND * 15 / 100)?;
        world.apply(loss(0))?;
        world.run_for(SECOND * 6 / 10)?;
        let (ring, members) = quorate_ring(world, apart.get() as usize);
        assert_eq!((ring.representative, members.len()), (hub, 3));
        Ok(())
    });
}

#[test]
fn a_joiner_that_awaits_its_first_lease_says_that_the_ring_is_forming() {
    case(File::new(3), Wire { latency: Duration::from_millis(2), ..Wire::default() }, 2, |world, _| {
        world.apply(Action::Start(node(3)))?;
        let mut in_ring = Vec::new();
        for _ in 0..500 {
            world.run_for(SECOND / 1000)?;
            let report = world.cluster.hosts[node(3)].report(world.now());
            in_ring.extend(report.filter(|it| it.status.ring.members.len() == 3).map(|it| it.obstacle));
        }
        in_ring.dedup();
        assert_eq!(in_ring, [Some(Obstacle::Forming), None]);
        Ok(())
    });
}

#[test]
fn a_representative_whose_packets_are_seldom_late_gives_way_to_a_member_that_it_cannot_hear() {
    let mut file = File::new(3);
    file.witnesses.insert(node(3));
    case(file, Wire::default(), 3, |world, _| {
        let (representative, [member, _]) = roles(world);
        let late = |late| {
            let noise = Noise { late, delay: Duration::from_millis(125), ..Noise::default() };
            Action::Network(NetworkFault::Noise(vec![representative], noise))
        };
        // The only sign of its fault may be over well before the cut. Either would keep the witness.
        world.apply(late(1000))?;
        world.run_for(SECOND / 5)?;
        world.apply(late(1))?;
        world.run_for(SECOND / 2)?;
        let cut = NetworkFault::CutOneWay(vec![member], vec![representative], EVERY_LINK);
        assert_keeps_quorum(world, member, [Action::Network(cut)])
    });
}

#[test]
fn every_member_knows_of_a_sick_disk() {
    running(3, |world, seed| {
        let sick = node(1 + seed as usize % 3);
        world.apply(Action::Disk(sick, DiskHealth::Failing))?;
        assert!(ask(world, 1, set("key", "value"))?.is_ok());
        world.run_for(2 * SECOND)?;
        for id in (1..=3).map(node) {
            let nodes = world.cluster.hosts[id].report(world.now()).unwrap().nodes;
            assert!(nodes.iter().filter(|it| it.disk_sick).map(|it| it.id).eq([sick]), "on node {id}");
        }
        Ok(())
    });
}
