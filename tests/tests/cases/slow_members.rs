//! A member that is slow, far or dead costs the others nothing, and serves nothing stale.

use super::*;

fn put_far(world: &mut World, id: NodeId, millis: u64) -> Verdict {
    let noise = Noise { distance: Duration::from_millis(millis), ..Noise::default() };
    world.apply(Action::Network(NetworkFault::Noise(vec![id], noise)))
}

/// Writes take a sync of the disks, and at times one more for a checkpoint.
fn assert_writes_are_quick(world: &mut World, id: NodeId) -> Verdict {
    for round in 0..20 {
        let began = world.now();
        assert!(ask(world, id.get() as usize, set("key", round.to_string()))?.is_ok());
        assert!(world.now() - began < 8 * world.cluster.sync, "write {round} took {} ns", world.now() - began);
    }
    Ok(())
}

#[test]
fn writes_go_on_while_a_dead_member_is_still_in_the_ring() {
    running(3, |world, _| {
        let (_, [dead, writer]) = roles(world);
        world.apply(Action::PowerOff(dead))?;
        assert_writes_are_quick(world, writer)
    });
}

#[test]
fn a_member_that_lags_reads_what_was_acknowledged_elsewhere() {
    running(3, |world, _| {
        let (_, [far, writer]) = roles(world);
        put_far(world, far, 50)?;
        assert_writes_are_quick(world, writer)?;
        assert_ne!(stored(world, far.get() as usize, "key"), Some("19".into()));
        assert_eq!(get(world, far.get() as usize, "key")?, Some("19".into()));
        Ok(())
    });
}

#[test]
fn a_change_that_waits_for_a_member_holds_up_no_write() {
    running(5, |world, _| {
        let (_, [paused, writer]) = roles(world);
        world.apply(Action::Pause(paused))?;
        let change = world.ask(writer, Request::SetVotes { id: writer, votes: 2 })?.unwrap();
        assert_writes_are_quick(world, writer)?;
        assert!(!world.answers.contains_key(&change));
        world.apply(Action::Resume(paused))?;
        world.run_for(SECOND)?;
        assert!(world.answers[&change].is_ok());
        Ok(())
    });
}

#[test]
fn a_far_representative_gives_way_once_and_with_no_gap() {
    case(File::new(5), Wire::default(), 0, |world, _| {
        put_far(world, node(1), 25)?;
        // It represents a quorum before the others come.
        world.apply(Action::Network(NetworkFault::Split(vec![vec![node(2)], vec![node(3)]])))?;
        start(world, &[1, 2, 3])?;
        assert_eq!(quorate_ring(world, 1).0.representative, node(1));
        world.watched = Some(Vec::new());
        world.apply(Action::Network(NetworkFault::Resplit(Vec::new())))?;
        act(world, Action::Start, &[4, 5])?;
        world.run_for(3 * SECOND)?;
        let (ring, members) = quorate_ring(world, 1);
        assert!(ring.representative != node(1) && members.len() == 5);
        world.run_for(70 * SECOND)?;
        (1..=3).for_each(|id| assert_no_gap(world, node(id)));
        assert_eq!(quorate_ring(world, 1).0, ring);
        assert_writes_are_quick(world, node(5))
    });
}

#[test]
fn a_member_that_catches_up_shows_how_far_it_has_come() {
    case(File::new(3), Wire::default(), 2, |world, _| {
        for key in 0..20 {
            assert!(ask(world, 1, set(&key.to_string(), vec![key; MAX_ATTR_VALUE]))?.is_ok());
        }
        put_far(world, node(3), 50)?;
        act(world, Action::Start, &[3])?;
        let mut shown = [Vec::new(), Vec::new()];
        for _ in 0..60 {
            world.run_for(SECOND / 10)?;
            for (shown, id) in shown.iter_mut().zip([3, quorate_ring(world, 1).0.representative.get() as usize]) {
                shown.extend(report(world, id).nodes[2].catching_up.map(|it| 100 * it.done / it.total));
            }
        }
        assert!(shown.iter().all(|percents| percents.is_sorted() && percents.first() < percents.last()), "{shown:?}");
        assert!(report(world, 3).nodes[2].catching_up.is_none() && stored(world, 3, "19").is_some());
        Ok(())
    });
}

#[test]
fn a_stop_hands_the_tie_breaker_to_a_member_that_must_first_catch_up() {
    let mut file = File::new(2);
    file.options.tie_breaker = Some(TieBreaker::Lowest);
    case(file, Wire::default(), 2, |world, _| {
        act(world, Action::Stop, &[2])?;
        for key in 0..60 {
            assert!(ask(world, 1, set(&key.to_string(), vec![key; MAX_ATTR_VALUE]))?.is_ok());
        }
        put_far(world, node(2), 40)?;
        act(world, Action::Start, &[2])?;
        while report(world, 1).nodes[1].catching_up.is_none() {
            world.run_for(SECOND / 10)?;
        }
        act(world, Action::Stop, &[1])?;
        world.run_for(15 * SECOND)?;
        assert_eq!(quorate_ring(world, 2).1, [2]);
        Ok(())
    });
}
