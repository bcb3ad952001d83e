//! A step-down, a clean stop and a removal let holders finish under a lease that is still renewed.

use quorum::Claim;
use quorumd_tests::world::EVERY_LINK;
use quorumd_tests::{Time, nanos};

use super::*;

/// Longer than any lease, and than a request may otherwise wait.
const SLOW: Duration = Duration::from_secs(20);
const AMPLE: Duration = Duration::from_secs(90);

/// The leader, and the two other members.
fn leader_and_others(world: &World) -> (NodeId, Vec<NodeId>) {
    let leader = world.cluster.hosts[node(1)].status(world.now()).unwrap().lease.unwrap().leader.unwrap();
    (leader, (1..=3).map(node).filter(|id| *id != leader).collect())
}

fn leads(world: &World, id: NodeId) -> bool {
    world.cluster.hosts[id].quorate(world.now()).is_some_and(|page| page.names_itself_leader())
}

fn has_finished(world: &World, id: NodeId) -> bool {
    world.cluster.hosts[id].holders[0].has_finished(world.now())
}

fn planned_stop(world: &World, id: NodeId) -> Option<String> {
    world.cluster.hosts[id].report(world.now()).unwrap().planned_stop
}

/// Asks for a step-down there, which must succeed, and returns how long it took.
fn step_down(world: &mut World, asker: NodeId) -> Verdict<Time> {
    let began = world.now();
    ask(world, asker.get() as usize, Request::StepDown)?.unwrap();
    Ok(world.now() - began)
}

#[test]
fn a_step_down_on_any_node_lets_the_leaders_holder_finish() {
    for asker in 1..=3 {
        running(3, |world, _| {
            let (leader, _) = leader_and_others(world);
            world.hold(leader, true, SLOW, AMPLE)?;
            assert!((nanos(SLOW)..nanos(SLOW) + SECOND).contains(&step_down(world, node(asker))?));
            assert!(has_finished(world, leader) && !leads(world, leader));
            Ok(())
        });
    }
}

#[test]
fn a_step_down_reaches_a_leader_that_the_asker_cannot() {
    running(3, |world, _| {
        let (leader, others) = leader_and_others(world);
        world.apply(Action::Network(NetworkFault::CutOneWay(vec![leader], vec![others[0]], EVERY_LINK)))?;
        world.apply(Action::Network(NetworkFault::CutOneWay(vec![others[0]], vec![leader], EVERY_LINK)))?;
        world.run_for(8 * SECOND)?;
        assert!(leads(world, leader) && quorate_ring(world, 1).1.len() == 3);
        world.hold(leader, true, SLOW, AMPLE)?;
        step_down(world, others[0])?;
        assert!(has_finished(world, leader));
        Ok(())
    });
}

#[test]
fn a_step_down_waits_no_longer_than_the_stop_timeout_and_the_last_lease() {
    for seconds in [0, 3] {
        running(3, |world, _| {
            let (leader, others) = leader_and_others(world);
            world.hold(leader, true, SLOW, Duration::from_secs(seconds))?;
            assert!((seconds * SECOND..(seconds + 2) * SECOND).contains(&step_down(world, others[0])?));
            assert!(!has_finished(world, leader));
            Ok(())
        });
    }
}

#[test]
fn a_step_down_tells_what_it_awaits_and_admits_no_new_leader_holder() {
    running(3, |world, _| {
        let (leader, others) = leader_and_others(world);
        world.hold(leader, true, SLOW, AMPLE)?;
        world.ask(others[0], Request::StepDown)?;
        world.run_for(5 * SECOND + SECOND / 2)?;
        let lease = world.cluster.hosts[leader].status(world.now()).unwrap().lease.unwrap();
        assert_eq!((lease.leader, lease.giving_up), (Some(leader), Some(Claim::Leadership)));
        assert!(planned_stop(world, leader).unwrap().ends_with("or in 85s"));
        assert!(planned_stop(world, others[0]).unwrap().starts_with(&format!("node {leader} steps down")));

        world.hold(leader, true, SLOW, AMPLE)?;
        world.hold(leader, false, SLOW, AMPLE)?;
        world.run_for(16 * SECOND)?;
        let [_, of_quorum] = &world.cluster.hosts[leader].holders[..] else { panic!("one holder is to be refused") };
        assert!(!of_quorum.of_leadership && of_quorum.asked_at.is_none() && of_quorum.ends > world.now());
        assert!(!leads(world, leader) && planned_stop(world, leader).is_none());
        Ok(())
    });
}

#[test]
fn a_leader_that_loses_its_last_successor_takes_holders_again() {
    case(File { witnesses: [node(3)].into(), ..File::new(3) }, Wire::default(), 3, |world, _| {
        let (leader, others) = leader_and_others(world);
        world.hold(leader, true, SLOW, AMPLE)?;
        let request = world.ask(leader, Request::StepDown)?.unwrap();
        world.run_for(SECOND)?;
        world.apply(Action::Stop(others[0]))?;
        world.run_for(10 * SECOND)?;
        let lease = world.cluster.hosts[leader].status(world.now()).unwrap().lease.unwrap();
        assert_eq!((lease.leader, lease.giving_up), (Some(leader), None));
        assert_eq!(world.answers[&request].as_ref().unwrap_err().kind, RefusalKind::Unknown);
        Ok(())
    });
}

/// The leader's holder finishes while it still leads, and then its daemon exits and another node leads.
fn assert_exit_waits(begin: impl Fn(&mut World, NodeId, NodeId) -> Verdict + Sync) {
    for of_leadership in [false, true] {
        running(3, |world, _| {
            let (leader, others) = leader_and_others(world);
            world.hold(leader, of_leadership, SLOW, AMPLE)?;
            begin(world, leader, others[0])?;
            world.run_for(nanos(SLOW) - SECOND)?;
            assert!(leads(world, leader) && planned_stop(world, leader).unwrap().starts_with("this node stops"));
            world.run_for(SECOND + SECOND / 2)?;
            assert!(has_finished(world, leader) && world.cluster.hosts[leader].daemon.is_none());
            assert!(others.iter().any(|id| leads(world, *id)));
            Ok(())
        });
    }
}

#[test]
fn a_clean_stop_lets_holders_finish() {
    assert_exit_waits(|world, leader, _| world.apply(Action::Stop(leader)));
}

#[test]
fn leaving_lets_holders_finish() {
    assert_exit_waits(|world, leader, _| world.ask(leader, Request::Leave).map(drop));
}

#[test]
fn a_removal_lets_holders_finish() {
    assert_exit_waits(|world, leader, other| world.ask(other, Request::Remove { id: leader }).map(drop));
}

#[test]
fn a_holder_ends_with_a_lease_that_is_lost_during_a_planned_stop() {
    running(3, |world, _| {
        let (leader, others) = leader_and_others(world);
        world.hold(leader, true, SLOW, AMPLE)?;
        world.apply(Action::Stop(leader))?;
        world.run_for(2 * SECOND)?;
        world.apply(Action::Network(NetworkFault::CutOneWay(others.clone(), vec![leader], EVERY_LINK)))?;
        world.run_for(4 * SECOND)?;
        assert!(world.cluster.hosts[leader].daemon.is_none() && others.iter().any(|id| leads(world, *id)));
        assert!(world.cluster.hosts[leader].holders[0].ends < world.now() && !has_finished(world, leader));
        Ok(())
    });
}

#[test]
fn ok_to_stop_counts_on_downscaling_for_one_node_only() {
    let mut file = File { votes: [(node(4), 2)].into(), ..File::new(4) };
    (file.options.allow_downscale, file.options.expected_votes) = (true, Some(3));
    case(file, Wire::default(), 4, |world, _| {
        let host = &world.cluster.hosts[node(2)];
        let outlasts = |ids: &[NodeId]| host.daemon.as_ref().unwrap().node.outlasts(host.clock.read(world.now()), ids);
        assert!(outlasts(&[node(4)]));
        // If node 1 is heard first it loses its vote, and the floor then keeps node 4's.
        assert!(!outlasts(&[node(1), node(4)]));
        Ok(())
    });
}

#[test]
fn a_member_that_has_restarted_is_not_counted_on_for_a_stop() {
    let mut file = File::new(5);
    file.options.stop_grace = Duration::from_secs(5);
    case(file, Wire::default(), 5, |world, _| {
        let representative = quorate_ring(world, 1).0.representative;
        let [restarted, dead, other, _] = Vec::from_iter((1..=5).map(node).filter(|id| *id != representative))[..]
        else {
            panic!()
        };
        world.apply(Action::Start(restarted))?;
        world.run_for(4 * SECOND)?;
        // The ring must now last until the promises to this one have ended too.
        world.apply(Action::Kill(dead))?;
        world.run_for(4 * SECOND)?;
        let host = &world.cluster.hosts[representative];
        assert!(host.status(world.now()).unwrap().ring.contains(restarted));
        assert!(!host.daemon.as_ref().unwrap().node.outlasts(host.clock.read(world.now()), &[other]));
        Ok(())
    });
}
