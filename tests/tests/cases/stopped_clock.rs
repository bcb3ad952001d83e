//! What a node does when its hardware clock shows a pause.

use super::*;

const LOST: Duration = Duration::from_secs(20);

fn is_quorate(world: &World, id: usize) -> bool {
    world.cluster.hosts[node(id)].status(world.now()).unwrap().lease.is_some()
}

#[test]
fn a_node_that_is_cut_off_has_no_quorum_from_then_on() {
    for id in 1..=3 {
        running(3, |world, _| {
            let others = (1..=3).filter(|other| *other != id).map(node).collect();
            world.apply(Action::Network(NetworkFault::Split(vec![vec![node(id)], others])))?;
            assert!(is_quorate(world, id));
            world.tell_clock_stopped(node(id), LOST)?;
            for _ in 0..100 {
                assert!(!is_quorate(world, id));
                world.run_for(SECOND / 100)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_node_that_is_still_a_member_soon_has_quorum_again_in_a_new_ring() {
    for id in 1..=3 {
        running(3, |world, _| {
            let ring = quorate_ring(world, id);
            world.apply(Action::Pause(node(id)))?;
            world.tell_clock_stopped(node(id), LOST)?;
            world.apply(Action::Resume(node(id)))?;
            assert!(!is_quorate(world, id));
            world.run_for(SECOND / 4)?;
            let (new, members) = quorate_ring(world, id);
            assert!(new.seq > ring.0.seq && members == ring.1);
            Ok(())
        });
    }
}

#[test]
fn a_node_that_may_have_been_reverted_has_no_quorum_in_its_old_ring() {
    for id in 1..=3 {
        running(3, |world, _| {
            let (old, _) = quorate_ring(world, id);
            world.apply(Action::Pause(node(id)))?;
            world.tell_clock_stopped(node(id), LOST)?;
            world.apply(Action::Resume(node(id)))?;
            for _ in 0..1000 {
                assert!(!is_quorate(world, id) || quorate_ring(world, id).0 != old);
                world.run_for(SECOND / 20_000)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_node_that_needs_no_promise_keeps_its_quorum() {
    running(1, |world, _| {
        world.tell_clock_stopped(node(1), LOST)?;
        assert!(is_quorate(world, 1));
        Ok(())
    });
}
