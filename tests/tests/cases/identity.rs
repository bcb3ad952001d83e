//! Hosts that are replaced, restored, cloned and upgraded.

use std::rc::Rc;

use quorum::NodeSpec;
use quorumd_tests::check::Blindness;
use quorumd_tests::world::Disk;

use super::*;

fn snapshot(world: &mut World, id: usize) -> Rc<Disk> {
    world.cluster.has_backups = true;
    Rc::new(world.cluster.hosts[node(id)].disk.snapshot())
}

fn backup(world: &World, id: usize) -> Rc<Disk> {
    Rc::new(world.cluster.hosts[node(id)].disk.copy(&mut fastrand::Rng::with_seed(id as u64)))
}

fn restore(world: &mut World, id: usize, state: Rc<Disk>) -> Verdict {
    world.apply(Action::PowerOff(node(id)))?;
    world.apply(Action::Restore(node(id), state))
}

fn write(world: &mut World, id: usize, value: &'static str) -> Verdict {
    assert!(ask(world, id, set("key", value))?.is_ok());
    world.run_for(SECOND / 50)
}

/// Node 3 of three misses a write, and node 2 is put back to before it while node 1 is down.
fn lose_a_write(world: &mut World, state: Rc<Disk>) -> Verdict {
    act(world, Action::Stop, &[3])?;
    world.run_for(SECOND)?;
    write(world, 1, "new")?;
    act(world, Action::PowerOff, &[1])?;
    restore(world, 2, state)?;
    start(world, &[2, 3])
}

fn assert_waits_for_node_1(world: &mut World) -> Verdict {
    assert_eq!(report(world, 3).obstacle, Some(Obstacle::Restored(vec![node(2)])));
    start(world, &[1])?;
    assert_eq!(get(world, 2, "key")?.unwrap(), "new");
    assert_eq!(world.checks.past.deceived, None);
    act(world, Action::Kill, &[1])?;
    world.run_for(2 * SECOND)?;
    assert_eq!(quorate_ring(world, 2).1, [2, 3]);
    Ok(())
}

#[test]
fn a_copied_state_has_no_vote_until_a_quorate_ring_confirms_it() {
    running(3, |world, _| {
        lose_a_write(world, backup(world, 2))?;
        assert_waits_for_node_1(world)
    });
}

#[test]
fn a_disk_restored_in_place_has_no_vote_if_a_stopped_follower_saw_it_get_further() {
    running(3, |world, _| {
        let state = snapshot(world, 2);
        write(world, 1, "seen")?;
        lose_a_write(world, state)?;
        assert_waits_for_node_1(world)
    });
}

#[test]
fn a_start_counts_as_getting_further() {
    running(3, |world, _| {
        let state = snapshot(world, 2);
        start(world, &[2])?;
        lose_a_write(world, state)?;
        assert_waits_for_node_1(world)
    });
}

#[test]
fn a_restore_that_nobody_saw_past_is_told_when_the_histories_meet() {
    running(3, |world, _| {
        let state = snapshot(world, 2);
        lose_a_write(world, state)?;
        assert_eq!(world.checks.past.deceived, Some(Blindness::UnseenRestore));
        write(world, 2, "forked")?;
        start(world, &[1])?;
        assert_eq!(get(world, 1, "key")?.unwrap(), "forked");
        let saved = world.cluster.hosts[node(1)].disk.diverged.as_ref().unwrap().load().unwrap();
        assert_eq!(saved.attrs().unwrap().get("key").unwrap().value, "new");
        assert!(world.cluster.hosts[node(2)].disk.diverged.is_none());
        Ok(())
    });
}

/// The checkers compare what one run of a daemon tells its watchers, so node 1 stays up.
#[test]
fn a_running_node_says_so_before_its_writes_go_back() {
    running(3, |world, _| {
        let state = snapshot(world, 2);
        act(world, Action::Stop, &[3])?;
        world.run_for(SECOND)?;
        write(world, 1, "new")?;
        split(world, &[1], &[2, 3])?;
        restore(world, 2, state)?;
        start(world, &[2, 3])?;
        write(world, 2, "forked")?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(4 * SECOND)?;
        assert_eq!(get(world, 1, "key")?.unwrap(), "forked");
        Ok(())
    });
}

#[test]
fn a_host_that_was_replaced_has_no_vote_beside_a_stale_peer() {
    for stored_by_stale_peer in [false, true] {
        blank(4, 3, |world| {
            start(world, &[1, 2, 3])?;
            act(world, Action::PowerOff, &[3])?;
            let old = snapshot(world, 3);
            act(world, Action::Wipe, &[3])?;
            if !stored_by_stale_peer {
                world.run_for(2 * SECOND)?;
                world.apply(Action::Disk(node(2), DiskHealth::Hung))?;
            }
            start(world, &[3])?;
            world.edit(node(4), Rc::new(File { alias: Some(node(3)), ..File::new(3) }))?;
            restore(world, 4, old)?;
            split(world, &[1, 3], &[2, 4])?;
            act(world, Action::PowerOff, &[2])?;
            world.apply(Action::Disk(node(2), DiskHealth::Fine))?;
            start(world, &[2, 4])?;
            let quorate = |id| report(world, id).obstacle.is_none();
            assert_eq!((quorate(1), quorate(2)), (stored_by_stale_peer, !stored_by_stale_peer));
            Ok(())
        });
    }
}

#[test]
fn two_daemons_with_one_id_cause_no_storm_of_handshakes() {
    blank(3, 2, |world| {
        world.edit(node(3), Rc::new(File { alias: Some(node(2)), ..File::new(2) }))?;
        act(world, Action::Start, &[2, 3, 1])?;
        world.run_for(3 * SECOND)?;
        assert!(world.counts.packets < 2000, "{} packets", world.counts.packets);
        Ok(())
    });
}

#[test]
fn a_whole_cluster_of_copies_passes_once_every_voter_has_listened() {
    running(3, |world, _| {
        write(world, 1, "kept")?;
        (1..=3).try_for_each(|id| restore(world, id, backup(world, id)))?;
        start(world, &[1, 2])?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::Restored(vec![node(1), node(2)])));
        act(world, Action::Start, &[3])?;
        world.run_for(SECOND)?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::Listening));
        world.run_for(SECOND)?;
        assert_eq!(get(world, 3, "key")?.unwrap(), "kept");
        Ok(())
    });
}

#[test]
fn a_copy_from_when_the_others_were_suspended_waits_for_them() {
    running(2, |world, _| {
        act(world, Action::Kill, &[2])?;
        world.run_for(2 * SECOND)?;
        assert!(ask(world, 1, Request::SetExpectedVotes { votes: 1, force: true })?.is_ok());
        restore(world, 1, backup(world, 1))?;
        start(world, &[1])?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::Restored(vec![node(1)])));
        Ok(())
    });
}

/// Node 1 founds alone, and the cluster grows to three. Then node 1 is put back to a copy from before that.
fn with_copy_from_before_growth(script: impl Fn(&mut World) -> Verdict + Sync) {
    blank(3, 1, |world| {
        start(world, &[1])?;
        let old = backup(world, 1);
        for id in [2, 3] {
            let spec = File::new(3).spec(node(id), &world.cluster.network.layout);
            assert!(ask(world, 1, Request::Add { id: node(id), spec })?.is_ok());
            world.edit(node(id), Rc::new(File::new(3)))?;
            start(world, &[id])?;
        }
        write(world, 2, "new")?;
        restore(world, 1, old)?;
        script(world)
    });
}

#[test]
fn a_copy_from_before_the_cluster_grew_joins_it() {
    with_copy_from_before_growth(|world| {
        start(world, &[1])?;
        assert_eq!((get(world, 1, "key")?.unwrap(), world.checks.past.deceived), ("new".into(), None));
        Ok(())
    });
}

#[test]
fn a_copy_waits_for_the_nodes_that_only_its_file_lists() {
    with_copy_from_before_growth(|world| {
        world.edit(node(1), Rc::new(File::new(3)))?;
        split(world, &[1], &[2, 3])?;
        start(world, &[1])?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::Restored(vec![node(1)])));
        Ok(())
    });
}

#[test]
fn a_copy_does_not_pass_while_it_hears_a_newer_record() {
    with_copy_from_before_growth(|world| {
        act(world, Action::Kill, &[3])?;
        start(world, &[1])?;
        world.apply(Action::Network(NetworkFault::CutOneWay(vec![node(1)], vec![node(2)], u8::MAX)))?;
        world.run_for(8 * SECOND)?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::ClusterExists(node(2))));
        Ok(())
    });
}

fn expected_votes(world: &World) -> u32 {
    report(world, 1).status.expected_votes
}

#[test]
fn an_edit_applies_once_every_member_runs_with_it() {
    running(3, |world, _| {
        let heavier = Rc::new(File { votes: [(node(1), 2)].into(), ..File::new(3) });
        for id in [1, 2] {
            world.edit(node(id), heavier.clone())?;
            start(world, &[id])?;
        }
        assert_eq!(expected_votes(world), 3);
        world.edit(node(3), heavier)?;
        world.run_for(4 * SECOND)?;
        assert_eq!(expected_votes(world), 3);
        start(world, &[3])?;
        assert_eq!(expected_votes(world), 4);
        Ok(())
    });
}

#[test]
fn files_that_lag_behind_a_command_undo_nothing() {
    running(3, |world, _| {
        assert!(ask(world, 1, Request::SetVotes { id: node(1), votes: 2 })?.is_ok());
        start(world, &[1, 2, 3])?;
        assert_eq!(expected_votes(world), 4);
        Ok(())
    });
}

#[test]
fn a_signal_removes_a_node_only_once_every_file_has_that_edit() {
    running(3, |world, _| {
        act(world, Action::Kill, &[3])?;
        world.run_for(2 * SECOND)?;
        world.edit(node(1), Rc::new(File::new(2)))?;
        let signal = world.reload_request(node(1), false, true);
        assert!(ask(world, 1, signal)?.is_ok());
        world.run_for(2 * SECOND)?;
        assert_eq!(expected_votes(world), 3);
        world.edit(node(2), Rc::new(File::new(2)))?;
        world.run_for(4 * SECOND)?;
        assert_eq!(expected_votes(world), 2);
        Ok(())
    });
}

#[test]
fn the_term_rises_through_a_force() {
    running(3, |world, _| {
        split(world, &[1], &[2, 3])?;
        world.run_for(2 * SECOND)?;
        start(world, &[3])?;
        let term = |world: &World, id| report(world, id).status.lease.unwrap().term;
        let before = term(world, 2);
        act(world, Action::Kill, &[2, 3])?;
        assert!(ask(world, 1, Request::SetExpectedVotes { votes: 1, force: true })?.is_ok());
        assert!((before + 1..1 << 53).contains(&term(world, 1)));
        Ok(())
    });
}

#[test]
fn no_used_id_is_offered_for_a_new_node() {
    running(3, |world, _| {
        act(world, Action::Kill, &[3])?;
        assert!(ask(world, 1, Request::Remove { id: node(3) })?.is_ok());
        world.edit(node(1), Rc::new(File::new(2)))?;
        start(world, &[1])?;
        assert_eq!(report(world, 1).unused_id, node(4));
        assert!(ask(world, 1, Request::Add { id: node(u32::MAX as usize), spec: NodeSpec::default() })?.is_ok());
        assert_eq!(report(world, 1).unused_id, node(4));
        Ok(())
    });
}

#[test]
fn a_removed_host_that_is_slow_to_stop_does_not_get_the_next_key() {
    let mut file = File::new(3);
    file.options.stop_grace = Duration::from_secs(2);
    case(file, Wire::default(), 3, |world, _| {
        world.hold(node(3), false, Duration::from_secs(2), Duration::from_secs(90))?;
        assert!(ask(world, 1, Request::Remove { id: node(3) })?.is_ok());
        assert!(ask(world, 1, Request::RotateKey(Key::from_material(b"the next key")))?.is_ok());
        let secret = totem::codec::encode(&Key::from_material(b"the next key"));
        let holds =
            |id| world.cluster.hosts[node(id)].disk.bytes().unwrap().windows(secret.len()).any(|it| it == secret);
        assert!(holds(1) && !holds(3));
        Ok(())
    });
}

#[test]
fn every_member_knows_of_a_sick_disk_when_asked_what_may_stop() {
    running(3, |world, _| {
        let (representative, [sick, asked]) = roles(world);
        world.apply(Action::Disk(sick, DiskHealth::Failing))?;
        write(world, 1, "any")?;
        world.run_for(SECOND)?;
        let (host, report) = (&world.cluster.hosts[asked], report(world, asked.get() as usize));
        let may_stop = |id| host.daemon.as_ref().unwrap().node.outlasts(host.clock.read(world.now()), &[id]);
        assert_eq!((may_stop(sick), may_stop(representative), report.spare_votes), (true, false, 0));
        assert!(report.nodes.iter().all(|node| node.disk_sick == (node.id == sick)));
        Ok(())
    });
}

#[test]
fn the_feature_level_rises_only_when_every_voter_has_it() {
    let release = |feature_level| Rc::new(File { feature_level, ..File::new(3) });
    running(3, |world, _| {
        act(world, Action::Kill, &[3])?;
        for id in [1, 2] {
            world.edit(node(id), release(2))?;
            start(world, &[id])?;
        }
        assert_eq!(report(world, 1).feature_level, 1);
        start(world, &[3])?;
        assert_eq!((report(world, 1).feature_level, quorate_ring(world, 3).1.len()), (1, 3));
        world.edit(node(3), release(2))?;
        start(world, &[3])?;
        assert_eq!(report(world, 1).feature_level, 2);

        let downgraded = world.cluster.hosts[node(3)].disk.load().unwrap().within_feature_level(1);
        assert!(downgraded.unwrap_err().to_string().contains("feature level 2"));
        act(world, Action::Kill, &[3])?;
        act(world, Action::Wipe, &[3])?;
        world.edit(node(3), release(1))?;
        start(world, &[3])?;
        assert_eq!(report(world, 1).nodes[2].absence, Some(quorum::Absence::OtherFeatureLevel));
        Ok(())
    });
}

#[test]
fn members_that_know_different_daemons_under_one_id_keep_their_ring() {
    blank(4, 3, |world| {
        start(world, &[1, 2, 3])?;
        world.edit(node(4), Rc::new(File { alias: Some(node(1)), ..File::new(3) }))?;
        world.apply(Action::Restore(node(4), backup(world, 1)))?;
        world.apply(Action::Network(NetworkFault::Resplit(vec![
            vec![node(1)],
            vec![node(3)],
            vec![node(2), node(4)],
        ])))?;
        start(world, &[4])?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(SECOND)?;
        [2, 3].into_iter().try_for_each(|id| assert_keeps_quorum(world, node(id), []))
    });
}

#[test]
fn a_blank_host_does_not_stand_in_for_the_promises_of_the_host_whose_id_it_has() {
    blank(4, 3, |world| {
        start(world, &[1, 2, 3])?;
        act(world, Action::Kill, &[2])?;
        world.edit(node(4), Rc::new(File { alias: Some(node(3)), ..File::new(3) }))?;
        split(world, &[1, 3], &[2, 4])?;
        start(world, &[2, 4])?;
        act(world, Action::Kill, &[1])?;
        split(world, &[3], &[1, 2, 4])?;
        start(world, &[1])?;
        assert_eq!(quorate_ring(world, 2).1, [1, 2, 4]);
        Ok(())
    });
}

#[test]
fn a_force_gives_quorum_only_once_it_has_committed() {
    running(3, |world, _| {
        act(world, Action::Kill, &[2, 3])?;
        world.run_for(3 * SECOND)?;
        world.apply(Action::Disk(node(1), DiskHealth::Slow(Duration::from_millis(200))))?;
        world.ask(node(1), Request::SetExpectedVotes { votes: 1, force: true })?;
        world.run_for(SECOND / 10)?;
        assert_eq!(report(world, 1).obstacle, Some(Obstacle::Forming));
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1]);
        Ok(())
    });
}

#[test]
fn a_twin_does_not_take_the_place_of_a_member_that_has_only_just_been_met() {
    blank(4, 3, |world| {
        act(world, Action::Permit, &[1])?;
        start(world, &[1, 2])?;
        world.edit(node(4), Rc::new(File { alias: Some(node(2)), join_only: true, ..File::new(3) }))?;
        split(world, &[3], &[4])?;
        start(world, &[4])?;
        act(world, Action::Start, &[3])?;
        while report(world, 3).status.ring.members.len() < 3 {
            world.run_for(SECOND / 100_000)?;
        }
        // Until a token lists node 2, node 3 has promised it nothing.
        act(world, Action::Pause, &[2])?;
        world.apply(Action::Network(NetworkFault::Heal))?;
        world.run_for(SECOND / 5)?;
        act(world, Action::Resume, &[2])?;
        world.run_for(2 * SECOND)?;
        assert_keeps_quorum(world, node(3), [Action::Kill(node(1))])
    });
}

#[test]
fn the_last_bound_voter_may_leave_before_a_newcomer_has_stored_the_record() {
    let mut file = File::new(2);
    file.options.tie_breaker = Some(TieBreaker::Lowest);
    case(file.clone(), Wire::default(), 2, |world, _| {
        act(world, Action::Kill, &[2])?;
        act(world, Action::Wipe, &[2])?;
        // With a node in its file that is absent, it cannot pass for a whole cluster that was restored.
        world.edit(node(2), Rc::new(File { options: file.options.clone(), ..File::new(3) }))?;
        world.run_for(3 * SECOND)?;
        assert!(ask(world, 1, Request::Leave)?.is_ok());
        act(world, Action::Start, &[2])?;
        while !report(world, 1).status.ring.contains(node(2)) {
            world.run_for(SECOND / 10_000)?;
        }
        world.apply(Action::Disk(node(2), DiskHealth::Hung))?;
        world.run_for(SECOND / 10)?;
        world.apply(Action::Disk(node(2), DiskHealth::Fine))?;
        world.run_for(6 * SECOND)?;
        assert_eq!(quorate_ring(world, 2).1, [2]);
        Ok(())
    });
}

#[test]
fn only_a_snapshot_on_another_machine_passes_for_a_restart_of_the_original() {
    for is_snapshot in [false, true] {
        blank(4, 3, |world| {
            start(world, &[1, 2, 3])?;
            let state = if is_snapshot { snapshot(world, 2) } else { backup(world, 2) };
            world.edit(node(4), Rc::new(File { alias: Some(node(2)), ..File::new(3) }))?;
            restore(world, 4, state)?;
            split(world, &[2], &[1, 3, 4])?;
            start(world, &[4, 1, 3])?;
            assert_eq!(world.checks.past.deceived, is_snapshot.then_some(Blindness::UnseenRestore));
            Ok(())
        });
    }
}

#[test]
fn a_forced_host_that_is_restored_to_before_the_force_counts_as_left_out() {
    running(3, |world, _| {
        let state = backup(world, 3);
        split(world, &[1, 2], &[3])?;
        world.run_for(3 * SECOND)?;
        assert!(ask(world, 3, Request::SetExpectedVotes { votes: 1, force: true })?.is_ok());
        assert!(world.checks.past.covers(node(3)));
        restore(world, 3, state)?;
        assert!(world.checks.past.is_left_out(node(3)));
        Ok(())
    });
}
