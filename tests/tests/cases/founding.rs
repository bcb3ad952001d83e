//! An empty state folder is no evidence that no cluster exists.

use std::rc::Rc;

use super::*;

fn obstacle(world: &World, id: usize) -> Option<Obstacle> {
    report(world, id).obstacle
}

/// Node 1 of a running three is installed afresh, with a file that lists only itself.
fn with_rebuilt_first_host(file: File, script: impl Fn(&mut World) -> Verdict + Sync) {
    blank(3, 3, |world| {
        start(world, &[1, 2, 3])?;
        act(world, Action::Kill, &[1])?;
        act(world, Action::Wipe, &[1])?;
        world.edit(node(1), Rc::new(file.clone()))?;
        world.run_for(3 * SECOND)?;
        script(world)
    });
}

#[test]
fn a_blank_majority_founds_only_with_a_permit_which_it_uses_up() {
    blank(3, 3, |world| {
        start(world, &[1, 2])?;
        assert_eq!(obstacle(world, 2), Some(Obstacle::NeedsPermit));
        assert!(ask(world, 2, Request::Found)?.is_ok());
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2]);
        assert!(!world.cluster.hosts[node(2)].disk.load().unwrap().has_permit());
        assert_eq!(ask(world, 2, Request::Found)?.unwrap_err().kind, RefusalKind::Invalid);
        Ok(())
    });
}

#[test]
fn hosts_that_were_reset_found_only_with_a_permit() {
    blank(2, 2, |world| {
        act(world, Action::Permit, &[1])?;
        act(world, Action::Reset, &[1])?;
        start(world, &[1, 2])?;
        assert_eq!(obstacle(world, 1), Some(Obstacle::NeedsPermit));
        assert!(ask(world, 2, Request::Found)?.is_ok());
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_lone_blank_host_listens_and_joins_a_cluster_that_its_file_does_not_list() {
    with_rebuilt_first_host(File::new(1), |world| {
        start(world, &[1])?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn a_host_that_is_rebuilt_with_its_first_init_joins() {
    with_rebuilt_first_host(File::new(1), |world| {
        act(world, Action::Init, &[1])?;
        start(world, &[1])?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn the_permit_of_init_founds_with_a_majority_once_its_host_has_listened() {
    blank(3, 3, |world| {
        act(world, Action::Init, &[2])?;
        act(world, Action::Start, &[1, 2])?;
        world.run_for(SECOND * 5 / 4)?;
        assert_eq!(obstacle(world, 2), Some(Obstacle::Listening));
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2]);
        Ok(())
    });
}

#[test]
fn calls_under_another_key_keep_a_blank_host_from_founding() {
    with_rebuilt_first_host(File { key: Key::from_material(b"from a new init"), ..File::new(1) }, |world| {
        start(world, &[1])?;
        assert!(matches!(obstacle(world, 1), Some(Obstacle::ClusterExists(_))));
        Ok(())
    });
}

#[test]
fn calls_that_begin_after_its_listening_keep_a_blank_host_from_founding() {
    blank(4, 3, |world| {
        start(world, &[1, 2, 3])?;
        act(world, Action::Kill, &[1])?;
        act(world, Action::Wipe, &[1])?;
        let listed = Some([node(1), node(4)].into());
        for id in [1, 4] {
            world.edit(
                node(id),
                Rc::new(File { listed: listed.clone(), key: Key::from_material(b"new"), ..File::new(4) }),
            )?;
        }
        split(world, &[1], &[2, 3])?;
        start(world, &[1])?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        start(world, &[4])?;
        assert!(matches!(obstacle(world, 1), Some(Obstacle::ClusterExists(_))));
        Ok(())
    });
}

#[test]
fn calls_that_it_cannot_answer_keep_a_blank_host_from_founding() {
    with_rebuilt_first_host(File::new(1), |world| {
        world.apply(Action::Network(NetworkFault::CutOneWay(vec![node(1)], vec![node(2), node(3)], u8::MAX)))?;
        start(world, &[1])?;
        assert!(matches!(obstacle(world, 1), Some(Obstacle::ClusterExists(_))));
        Ok(())
    });
}

#[test]
fn a_permit_founds_nothing_beside_a_cluster_that_is_heard() {
    blank(3, 1, |world| {
        start(world, &[1])?;
        for id in [2, 3] {
            world.edit(node(id), Rc::new(File::new(3)))?;
        }
        act(world, Action::Permit, &[2, 3])?;
        start(world, &[2, 3])?;
        assert!(!report(world, 2).founded && !report(world, 3).founded);
        assert!(ask(world, 2, Request::SetExpectedVotes { votes: 1, force: true })?.is_err());
        Ok(())
    });
}

#[test]
fn a_founding_that_is_made_again_is_no_divergence() {
    blank(3, 3, |world| {
        act(world, Action::Permit, &[1, 2, 3])?;
        world.set_trap(Trap { cue: Cue::GainsQuorum, skip: 0, point: Point::AfterSending(0) });
        start(world, &[1, 2, 3])?;
        let first = world.clear_trap().unwrap();
        world.run_for(4 * SECOND)?;
        world.apply(Action::Resume(first))?;
        world.run_for(3 * SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn all_listed_hosts_found_though_their_files_differ_in_votes() {
    blank(3, 3, |world| {
        world.edit(node(2), Rc::new(File { votes: [(node(3), 3)].into(), ..File::new(3) }))?;
        start(world, &[1, 2, 3])?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn an_interrupted_founding_must_pass_the_files_as_they_are_now() {
    blank(3, 3, |world| {
        act(world, Action::Permit, &[1])?;
        act(world, Action::Start, &[1, 3])?;
        while world.cluster.hosts[node(1)].disk.version() == Default::default() {
            world.run_for(SECOND / 100_000)?;
        }
        act(world, Action::PowerOff, &[1, 3])?;
        assert!([1, 3].iter().all(|&id| !world.cluster.hosts[node(id)].disk.is_founded()));
        for id in [1, 3] {
            world.edit(node(id), Rc::new(File { votes: [(node(1), 0)].into(), ..File::new(3) }))?;
        }
        start(world, &[1, 3])?;
        assert!(matches!(obstacle(world, 1), Some(Obstacle::TooFewVotes { .. })));
        Ok(())
    });
}

#[test]
fn blank_hosts_do_not_found_while_another_daemon_calls_under_a_founders_id() {
    blank(4, 3, |world| {
        start(world, &[1, 2, 3])?;
        act(world, Action::Kill, &[1, 3])?;
        act(world, Action::Wipe, &[1, 3])?;
        world.edit(node(4), Rc::new(File { alias: Some(node(2)), ..File::new(3) }))?;
        split(world, &[2], &[1, 3, 4])?;
        world.run_for(3 * SECOND)?;
        act(world, Action::Start, &[1, 3, 4])?;
        // Too late for the original to be told from a restart before the listening ends.
        world.run_for(SECOND * 6 / 5)?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(4 * SECOND)?;
        assert!([1, 3, 4].iter().all(|&id| obstacle(world, id).is_some()));
        Ok(())
    });
}
