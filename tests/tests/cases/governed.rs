//! Hosts that a corosync.conf governs.

use std::rc::Rc;

use quorum::Options;

use super::*;

fn conf(ids: &[usize]) -> File {
    File { listed: Some(ids.iter().copied().map(node).collect()), governs: true, ..File::new(0) }
}

fn with(mut file: File, change: impl FnOnce(&mut Options)) -> File {
    change(&mut file.options);
    file
}

fn pair(ids: &[usize]) -> File {
    with(conf(ids), |options| options.two_node = true)
}

/// Runs the script once the file's nodes have formed a ring. The checkers know neither what a file demands, nor of
/// forces that nobody asks for, so only the script judges.
fn governed(file: File, script: impl Fn(&mut World) -> Verdict + Sync) {
    let play = |seed, detail| {
        conduct(World::new(seed, Layout::new(5), Wire::default(), file.clone(), detail), |world| {
            world.checks.waive_guarantees();
            world.apply_to(file.listed.iter().flatten().copied(), Action::Start)?;
            world.run_for(4 * SECOND)?;
            script(world)
        })
    };
    Sweep { seeds: 0..8, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes("case", play);
}

fn copy(world: &mut World, ids: &[usize], file: File) -> Verdict {
    let file = Rc::new(file);
    ids.iter().try_for_each(|id| world.edit(node(*id), file.clone()))?;
    world.run_for(SECOND / 10)
}

fn stop(world: &mut World, ids: &[usize]) -> Verdict {
    act(world, Action::Stop, ids)?;
    world.run_for(3 * SECOND)
}

fn kill(world: &mut World, ids: &[usize]) -> Verdict {
    act(world, Action::Kill, ids)?;
    world.run_for(3 * SECOND)
}

fn heal(world: &mut World) -> Verdict {
    world.apply(Action::Network(NetworkFault::Heal))?;
    world.run_for(6 * SECOND)
}

fn reload(world: &mut World, id: usize) -> Verdict<Answer> {
    ask(world, id, world.reload_request(node(id), false, false))
}

fn expect_votes(world: &mut World, id: usize, votes: u32) -> Verdict<Answer> {
    ask(world, id, Request::SetExpectedVotesByTool { votes })
}

#[track_caller]
fn assert_ring(world: &World, ids: &[usize], expected_votes: u32) {
    for id in ids {
        assert_eq!(quorate_ring(world, *id).1, Vec::from_iter(ids.iter().map(|id| *id as u32)));
        assert_eq!(report(world, *id).status.expected_votes, expected_votes);
    }
}

#[track_caller]
fn assert_inquorate(world: &World, ids: &[usize]) {
    ids.iter().for_each(|id| assert!(report(world, *id).obstacle.is_some(), "node {id} has quorum"));
}

/// Node 1 hears the others, and they do not hear it.
fn mute_node_1(world: &mut World) -> Verdict {
    let others = (2..=5).map(node).collect();
    world.apply(Action::Network(NetworkFault::CutOneWay(vec![node(1)], others, quorumd_tests::world::EVERY_LINK)))?;
    world.run_for(3 * SECOND)
}

#[test]
fn an_option_that_was_set_while_all_were_stopped_holds_from_the_start() {
    governed(with(pair(&[1, 2]), |options| options.wait_for_all = Some(false)), |world| {
        stop(world, &[1, 2])?;
        copy(world, &[1, 2], with(conf(&[1, 2]), |options| options.tie_breaker = Some(TieBreaker::Lowest)))?;
        split(world, &[1], &[2])?;
        start(world, &[1, 2])?;
        assert_inquorate(world, &[2]);
        heal(world)?;
        assert_ring(world, &[1, 2], 2);
        assert_eq!(report(world, 2).tie_breaker, Some(node(1)));
        Ok(())
    });
}

#[test]
fn expected_votes_that_a_tool_forced_do_not_outlast_a_restart() {
    governed(conf(&[1, 2, 3]), |world| {
        kill(world, &[2, 3])?;
        assert!(expect_votes(world, 1, 1)?.is_ok());
        assert_ring(world, &[1], 1);
        start(world, &[1])?;
        assert_inquorate(world, &[1]);
        start(world, &[2, 3])?;
        assert_ring(world, &[1, 2, 3], 3);
        Ok(())
    });
}

#[test]
fn a_tool_forces_nothing_where_corosync_would_wait_for_all() {
    governed(with(conf(&[1, 2, 3, 4, 5]), |options| options.wait_for_all = Some(true)), |world| {
        kill(world, &[3, 4, 5])?;
        assert!(expect_votes(world, 1, 3)?.is_err());
        assert!(expect_votes(world, 1, 2)?.is_ok());
        Ok(())
    });
}

#[test]
fn a_file_is_forced_only_when_all_its_nodes_run_with_it() {
    governed(conf(&[1, 2, 3, 4, 5]), |world| {
        stop(world, &[1, 2, 3, 4, 5])?;
        copy(world, &[1], pair(&[1, 2]))?;
        start(world, &[1, 2])?;
        assert_inquorate(world, &[1, 2]);
        copy(world, &[2], pair(&[1, 2]))?;
        start(world, &[2])?;
        assert_ring(world, &[1, 2], 2);
        Ok(())
    });
}

#[test]
fn a_file_is_not_forced_for_a_mere_majority_of_its_nodes() {
    governed(conf(&[1, 2, 3, 4, 5]), |world| {
        stop(world, &[1, 2, 3, 4, 5])?;
        copy(world, &[1, 2, 3], conf(&[1, 2, 3]))?;
        start(world, &[1, 2])?;
        assert!(reload(world, 1)?.is_err());
        assert_inquorate(world, &[1, 2]);
        Ok(())
    });
}

#[test]
fn hosts_that_only_the_edited_file_lists_help_to_apply_it() {
    governed(conf(&[1, 2, 3]), |world| {
        assert!(ask(world, 1, set("key", "kept"))?.is_ok());
        world.run_for(SECOND)?;
        stop(world, &[1, 2, 3])?;
        copy(world, &[3, 4, 5], conf(&[3, 4, 5]))?;
        start(world, &[3, 4, 5])?;
        assert_ring(world, &[3, 4, 5], 3);
        assert_eq!(get(world, 5, "key")?.unwrap(), "kept");
        Ok(())
    });
}

#[test]
fn a_file_that_lags_behind_a_command_is_never_forced() {
    governed(conf(&[1]), |world| {
        copy(world, &[2, 3], conf(&[1, 2, 3]))?;
        for id in [2, 3] {
            let spec = conf(&[id]).spec(node(id), &world.cluster.network.layout);
            assert!(ask(world, 1, Request::Add { id: node(id), spec })?.is_ok());
            start(world, &[id])?;
        }
        split(world, &[1], &[2, 3])?;
        start(world, &[1])?;
        assert_inquorate(world, &[1]);
        Ok(())
    });
}

#[test]
fn a_host_listens_before_it_forces_its_file() {
    governed(conf(&[1, 2, 3]), |world| {
        stop(world, &[1])?;
        copy(world, &[1], conf(&[1]))?;
        split(world, &[1], &[2, 3])?;
        act(world, Action::Start, &[1])?;
        world.run_for(SECOND * 6 / 5)?;
        assert_inquorate(world, &[1]);
        heal(world)?;
        assert_ring(world, &[1, 2, 3], 3);
        Ok(())
    });
}

#[test]
fn nothing_is_forced_beside_a_ring_that_is_heard() {
    governed(conf(&[1, 2, 3]), |world| {
        mute_node_1(world)?;
        assert!(expect_votes(world, 1, 1)?.is_err());
        copy(world, &[1], conf(&[1]))?;
        assert!(reload(world, 1)?.is_err());
        start(world, &[1])?;
        world.run_for(10 * SECOND)?;
        assert_inquorate(world, &[1]);
        Ok(())
    });
}

#[test]
fn a_split_does_not_force_an_edit_that_the_ring_declined() {
    governed(conf(&[1, 2, 3]), |world| {
        copy(world, &[1], conf(&[1]))?;
        start(world, &[1])?;
        split(world, &[1], &[2, 3])?;
        world.run_for(8 * SECOND)?;
        assert_inquorate(world, &[1]);
        heal(world)?;
        stop(world, &[2, 3])?;
        assert_ring(world, &[1], 1);
        Ok(())
    });
}

#[test]
fn the_survivor_of_a_pair_takes_in_a_third_node_before_the_dead_one_is_removed() {
    governed(pair(&[1, 2]), |world| {
        kill(world, &[2])?;
        copy(world, &[1, 3], conf(&[1, 2, 3]))?;
        assert!(reload(world, 1)?.is_ok());
        start(world, &[3])?;
        assert_eq!(quorate_ring(world, 3).1, [1, 3]);
        copy(world, &[1, 3], pair(&[1, 3]))?;
        assert!(reload(world, 1)?.is_ok());
        assert_ring(world, &[1, 3], 2);
        Ok(())
    });
}

#[test]
fn a_file_whose_nodes_are_all_here_needs_only_one_copy_of_the_record() {
    governed(conf(&[1, 2, 3]), |world| {
        stop(world, &[1, 2, 3])?;
        act(world, Action::Wipe, &[1, 2])?;
        start(world, &[1, 2, 3])?;
        assert_ring(world, &[1, 2, 3], 3);
        Ok(())
    });
}

#[test]
fn a_forced_side_yields_to_one_that_kept_its_quorum() {
    for by_file in [false, true] {
        governed(conf(&[1, 2, 3]), |world| {
            split(world, &[1], &[2, 3])?;
            world.run_for(3 * SECOND)?;
            copy(world, &[1], conf(if by_file { &[1] } else { &[1, 2, 3] }))?;
            assert!(if by_file { reload(world, 1) } else { expect_votes(world, 1, 1) }?.is_ok());
            assert!(ask(world, 1, set("key", "forced"))?.is_ok() && ask(world, 2, set("key", "kept"))?.is_ok());
            let term = report(world, 1).status.lease.unwrap().term;
            assert_keeps_quorum(world, node(2), [Action::Network(NetworkFault::Heal)])?;
            assert_ring(world, &[1, 2, 3], 3);
            assert_eq!(get(world, 1, "key")?.unwrap(), "kept");
            assert!(report(world, 1).status.lease.unwrap().term > term);
            let saved = world.cluster.hosts[node(1)].disk.diverged.as_ref().unwrap().load().unwrap();
            assert_eq!(saved.attrs().unwrap().get("key").unwrap().value, "forced");
            Ok(())
        });
    }
}

#[test]
fn a_forced_side_that_has_grown_stays_a_cluster_of_its_own() {
    governed(conf(&[1, 2, 3]), |world| {
        split(world, &[1, 4], &[2, 3])?;
        world.run_for(3 * SECOND)?;
        for file in [conf(&[1]), conf(&[1, 4])] {
            copy(world, &[1, 4], file)?;
            assert!(reload(world, 1)?.is_ok());
        }
        start(world, &[4])?;
        heal(world)?;
        assert_ring(world, &[1, 4], 2);
        assert_ring(world, &[2, 3], 3);
        Ok(())
    });
}

/// Each node of two is forced by itself, and those that are named then write.
fn force_both(world: &mut World, writers: &[usize]) -> Verdict {
    assert!(ask(world, 1, set("old", "shared"))?.is_ok());
    split(world, &[1], &[2])?;
    world.run_for(3 * SECOND)?;
    for id in [1, 2] {
        assert!(expect_votes(world, id, 1)?.is_ok());
        assert!(!writers.contains(&id) || ask(world, id, set("key", format!("by {id}")))?.is_ok());
    }
    Ok(())
}

#[test]
fn two_forced_sides_merge_if_that_loses_no_write() {
    for writers in [&[][..], &[1], &[2]] {
        governed(conf(&[1, 2]), |world| {
            force_both(world, writers)?;
            heal(world)?;
            assert_ring(world, &[1, 2], 2);
            assert_eq!(get(world, 1, "key")?, writers.first().map(|id| format!("by {id}").into()));
            Ok(())
        });
    }
}

#[test]
fn two_forced_sides_that_both_wrote_stay_apart() {
    governed(conf(&[1, 2]), |world| {
        force_both(world, &[1, 2])?;
        heal(world)?;
        assert_ring(world, &[1], 1);
        assert_ring(world, &[2], 1);
        Ok(())
    });
}

#[test]
fn two_forced_sides_merge_after_both_have_restarted() {
    governed(conf(&[1, 2]), |world| {
        force_both(world, &[])?;
        stop(world, &[1, 2])?;
        heal(world)?;
        start(world, &[1, 2])?;
        assert_ring(world, &[1, 2], 2);
        Ok(())
    });
}

#[test]
fn sides_that_each_forced_a_file_of_their_own_merge_under_one() {
    governed(conf(&[1, 2]), |world| {
        split(world, &[1], &[2])?;
        world.run_for(3 * SECOND)?;
        for id in [1, 2] {
            copy(world, &[id], conf(&[id]))?;
            assert!(reload(world, id)?.is_ok());
        }
        heal(world)?;
        stop(world, &[1, 2])?;
        copy(world, &[1, 2], conf(&[1, 2]))?;
        start(world, &[1, 2])?;
        assert_ring(world, &[1, 2], 2);
        Ok(())
    });
}

/// As the daemon does, a removed host sets its state aside.
fn restart(world: &mut World, id: usize) -> Verdict {
    act(world, Action::Kill, &[id])?;
    if world.cluster.hosts[node(id)].disk.load().unwrap().is_removed() {
        act(world, Action::Reset, &[id])?;
    }
    act(world, Action::Start, &[id])
}

#[test]
fn whatever_the_tools_did_hosts_that_restart_with_one_file_end_in_one_ring() {
    let all = [1, 2, 3, 4];
    let play = |seed, detail| {
        conduct(World::new(seed, Layout::new(4), Wire::default(), conf(&all), detail), |world| {
            world.checks.waive_guarantees();
            start(world, &all)?;
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..12 {
                let id = rng.usize(1..=4);
                let (side, rest): (Vec<usize>, Vec<usize>) = all.iter().partition(|it| **it == id || rng.bool());
                match rng.u8(..7) {
                    0 => split(world, &side, &rest)?,
                    1 => world.apply(Action::Network(NetworkFault::Heal))?,
                    2 => act(world, Action::Kill, &[id])?,
                    3 => side.iter().try_for_each(|id| restart(world, *id))?,
                    4 => copy(world, &side, conf(&side))?,
                    5 => drop(world.ask(node(id), Request::SetExpectedVotesByTool { votes: rng.u32(1..=2) })?),
                    _ => drop(world.ask(node(id), world.reload_request(node(id), false, false))?),
                }
                world.run_for(rng.u64(..3 * SECOND))?;
            }
            heal(world)?;
            copy(world, &all, conf(&all))?;
            for _ in 0..2 {
                all.iter().try_for_each(|id| restart(world, *id))?;
                world.run_for(8 * SECOND)?;
            }
            assert_ring(world, &all, 4);
            Ok(())
        })
    };
    Sweep { seeds: 0..16, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes("case", play);
}

#[test]
fn clusters_that_were_founded_apart_become_one_under_one_file() {
    for restarts in [false, true] {
        governed(conf(&[1]), |world| {
            for id in [2, 3] {
                copy(world, &[id], conf(&[id]))?;
                start(world, &[id])?;
            }
            assert!(ask(world, 2, set("key", "kept"))?.is_ok());
            copy(world, &[1, 2, 3], conf(&[1, 2, 3]))?;
            if restarts {
                stop(world, &[1, 2, 3])?;
                start(world, &[1, 2, 3])?;
            } else {
                (1..=3).try_for_each(|id| reload(world, id).map(drop))?;
            }
            world.run_for(6 * SECOND)?;
            assert_ring(world, &[1, 2, 3], 3);
            assert_eq!(get(world, 1, "key")?.unwrap(), "kept");
            Ok(())
        });
    }
}

#[test]
fn a_removed_host_that_starts_too_early_waits_to_be_listed_again() {
    governed(conf(&[1, 2, 3]), |world| {
        copy(world, &[1, 2], conf(&[1, 2]))?;
        assert!(reload(world, 1)?.is_ok());
        world.run_for(2 * SECOND)?;
        act(world, Action::Reset, &[3])?;
        start(world, &[3])?;
        copy(world, &[1, 2], conf(&[1, 2, 3]))?;
        stop(world, &[1, 2])?;
        start(world, &[1, 2])?;
        assert_ring(world, &[1, 2, 3], 3);
        Ok(())
    });
}

#[test]
fn a_reload_puts_the_file_above_a_command() {
    governed(conf(&[1, 2, 3]), |world| {
        for votes in [1, 3] {
            assert!(ask(world, 1, Request::SetVotes { id: node(1), votes: 2 })?.is_ok());
            copy(world, &[1, 2, 3], File { votes: [(node(1), votes)].into(), ..conf(&[1, 2, 3]) })?;
            assert!(reload(world, 2)?.is_ok());
            world.run_for(SECOND)?;
            assert_ring(world, &[1, 2, 3], votes + 2);
        }
        Ok(())
    });
}

#[test]
fn a_reload_of_a_stale_corosync_conf_undoes_nothing() {
    governed(conf(&[1, 2, 3]), |world| {
        copy(world, &[1, 2, 4], conf(&[1, 2, 3, 4]))?;
        assert!(reload(world, 1)?.is_ok());
        start(world, &[4])?;
        assert!(reload(world, 3)?.is_ok());
        world.run_for(2 * SECOND)?;
        assert_ring(world, &[1, 2, 3, 4], 4);
        Ok(())
    });
}

#[test]
fn unblocking_founds_a_pair_whose_other_node_never_ran() {
    governed(conf(&[]), |world| {
        copy(world, &[1, 2], pair(&[1, 2]))?;
        start(world, &[1])?;
        assert!(ask(world, 1, Request::Unblock)?.is_ok());
        world.run_for(2 * SECOND)?;
        assert_ring(world, &[1], 2);
        copy(world, &[1], conf(&[1]))?;
        assert!(reload(world, 1)?.is_ok());
        assert_ring(world, &[1], 1);
        Ok(())
    });
}

#[test]
fn unblocking_forces_a_file_that_only_waits_for_all() {
    governed(conf(&[1, 2]), |world| {
        stop(world, &[1, 2])?;
        copy(world, &[1, 2], pair(&[1, 2]))?;
        start(world, &[1])?;
        assert!(report(world, 1).wait_for_all);
        assert_inquorate(world, &[1]);
        assert!(ask(world, 1, Request::Unblock)?.is_ok());
        world.run_for(SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1]);
        start(world, &[2])?;
        assert_ring(world, &[1, 2], 2);
        Ok(())
    });
}

#[test]
fn an_earlier_authkey_can_come_back() {
    governed(conf(&[1, 2, 3]), |world| {
        for key in [Key::from_material(b"another key"), File::new(0).key] {
            assert!(ask(world, 1, Request::RotateKey(key.clone()))?.is_ok());
            assert_eq!(report(world, 3).key, key.id());
        }
        assert_ring(world, &[1, 2, 3], 3);
        Ok(())
    });
}

#[test]
fn hosts_with_writes_that_a_forced_file_lacks_are_not_removed_by_it() {
    governed(conf(&[1, 2, 3]), |world| {
        stop(world, &[3])?;
        assert!(ask(world, 1, set("key", "kept"))?.is_ok());
        stop(world, &[1, 2])?;
        copy(world, &[3], conf(&[3]))?;
        [3, 1, 2].iter().try_for_each(|id| start(world, &[*id]))?;
        world.run_for(6 * SECOND)?;
        assert_ring(world, &[1, 2, 3], 3);
        assert_eq!(get(world, 3, "key")?.unwrap(), "kept");
        Ok(())
    });
}

#[test]
fn a_blank_host_does_not_force_its_file_on_a_host_with_the_record() {
    governed(conf(&[1, 2, 3]), |world| {
        kill(world, &[2, 3])?;
        act(world, Action::Wipe, &[3])?;
        copy(world, &[3], conf(&[3]))?;
        start(world, &[3])?;
        assert_inquorate(world, &[1, 3]);
        Ok(())
    });
}

#[test]
fn a_cluster_without_writes_does_not_replace_one_that_has_some() {
    governed(conf(&[1, 2, 3]), |world| {
        assert!(ask(world, 1, set("key", "kept"))?.is_ok());
        stop(world, &[1, 2, 3])?;
        act(world, Action::Wipe, &[3])?;
        copy(world, &[3], conf(&[3]))?;
        start(world, &[3])?;
        copy(world, &[3], conf(&[1, 2, 3]))?;
        assert!(reload(world, 3)?.is_ok());
        start(world, &[1, 2])?;
        assert_ring(world, &[1, 2, 3], 3);
        assert_eq!(get(world, 3, "key")?.unwrap(), "kept");
        Ok(())
    });
}

#[test]
fn an_edit_of_an_option_does_not_let_both_nodes_of_a_split_pair_write() {
    governed(pair(&[1, 2]), |world| {
        split(world, &[1], &[2])?;
        world.run_for(3 * SECOND)?;
        copy(world, &[1, 2], with(pair(&[1, 2]), |options| options.token_timeout = Duration::from_millis(1200)))?;
        for id in [1, 2] {
            assert!(reload(world, id)?.is_err() && ask(world, id, set("key", "split"))?.is_err());
        }
        heal(world)?;
        assert_ring(world, &[1, 2], 2);
        assert_eq!(report(world, 1).options.token_timeout, Duration::from_millis(1200));
        Ok(())
    });
}

#[test]
fn a_lone_host_that_reloads_a_larger_file_loses_its_quorum() {
    governed(conf(&[1]), |world| {
        copy(world, &[1, 2, 3], conf(&[1, 2, 3]))?;
        assert!(reload(world, 1)?.is_ok());
        assert_inquorate(world, &[1]);
        assert_eq!(report(world, 1).status.expected_votes, 3);
        start(world, &[2])?;
        assert_ring(world, &[1, 2], 3);
        Ok(())
    });
}

#[test]
fn a_split_pair_that_reloads_without_two_node_has_one_quorate_side() {
    governed(pair(&[1, 2]), |world| {
        split(world, &[1], &[2])?;
        world.run_for(3 * SECOND)?;
        copy(world, &[1, 2], with(conf(&[1, 2]), |options| options.tie_breaker = Some(TieBreaker::Lowest)))?;
        [1, 2].into_iter().try_for_each(|id| reload(world, id).map(drop))?;
        assert_inquorate(world, &[2]);
        quorate_ring(world, 1);
        heal(world)?;
        assert_ring(world, &[1, 2], 2);
        assert_eq!(report(world, 2).tie_breaker, Some(node(1)));
        Ok(())
    });
}

#[test]
fn a_return_after_forced_expected_votes_brings_back_those_of_the_file() {
    governed(conf(&[1, 2, 3]), |world| {
        kill(world, &[2, 3])?;
        assert!(expect_votes(world, 1, 1)?.is_ok());
        start(world, &[2])?;
        assert_ring(world, &[1, 2], 3);
        kill(world, &[1])?;
        start(world, &[3])?;
        assert_ring(world, &[2, 3], 3);
        Ok(())
    });
}
