//! The record, and changes to it.

use super::*;

/// Node 3 of three is a witness, and its packets are this late.
fn with_distant_witness(delay_ms: u64, script: impl Fn(&mut World) -> Verdict + Sync) {
    let mut file = File::new(3);
    file.witnesses.insert(node(3));
    case(file, Wire::default(), 3, |world, _| {
        let far = Noise { late: 1000, delay: Duration::from_millis(delay_ms), ..Noise::default() };
        world.apply(Action::Network(NetworkFault::Noise(vec![node(3)], far)))?;
        script(world)
    });
}

#[test]
fn a_distant_witness_paces_no_write() {
    with_distant_witness(150, |world| {
        let ((ring, _), began) = (quorate_ring(world, 1), world.now());
        for round in 0..40 {
            assert!(ask(world, 2, set("key", round.to_string()))?.is_ok());
        }
        assert!(world.now() - began < 40 * 2 * world.cluster.sync);
        world.run_for(10 * SECOND)?;
        assert_eq!(stored(world, 3, "key").unwrap(), "39");
        assert_eq!(quorate_ring(world, 1).0, ring);
        Ok(())
    });
}

#[test]
fn a_joiner_gets_a_large_record_through_loss() {
    case(File::new(3), Wire::default(), 2, |world, _| {
        let value = |key: u8| Bytes::from(vec![key; MAX_ATTR_VALUE]);
        for key in 0..5 {
            assert!(ask(world, 1, set(&key.to_string(), value(key)))?.is_ok());
        }
        let too_large = ask(world, 1, set("large", vec![0; MAX_ATTR_VALUE + 1]))?;
        assert_eq!(too_large.unwrap_err().kind, RefusalKind::TooLarge);
        world.apply(Action::Network(NetworkFault::Noise(vec![node(3)], Noise { lost: 20, ..Noise::default() })))?;
        world.apply(Action::Start(node(3)))?;
        world.run_for(4 * SECOND)?;
        assert_eq!(get(world, 3, "4")?, Some(value(4)));
        Ok(())
    });
}

#[test]
fn a_rotation_survives_a_crash_of_everyone_at_any_write() {
    for skip in 0..9 {
        running(3, |world, _| {
            world.set_trap(Trap { cue: Cue::FinishesWrite, skip, point: Point::AfterSending(0) });
            world.ask(node(2), Request::RotateKey(Key::from_material(b"the next key")))?;
            world.run_for(SECOND)?;
            assert!(world.clear_trap().is_some());
            world.apply_to((1..=3).map(node), Action::PowerOff)?;
            world.apply_to((1..=3).map(node), Action::Start)?;
            world.run_for(4 * SECOND)?;
            assert_eq!(quorate_ring(world, 1).1, [1, 2, 3]);
            Ok(())
        });
    }
}

#[test]
fn a_distant_witness_catches_up_on_a_large_record_while_writes_go_on() {
    with_distant_witness(40, |world| {
        let (ring, _) = quorate_ring(world, 1);
        for key in 0..12 {
            assert!(ask(world, 1, set(&key.to_string(), vec![key; MAX_ATTR_VALUE]))?.is_ok());
        }
        for round in 0..100 {
            assert!(ask(world, 1, set("small", vec![round; 2048]))?.is_ok());
            world.run_for(SECOND / 10)?;
        }
        world.run_for(SECOND)?;
        assert_eq!(stored(world, 3, "small").unwrap()[0], 99);
        assert_eq!(quorate_ring(world, 1).0, ring);
        Ok(())
    });
}

#[test]
fn force_is_refused_on_a_host_that_was_reset() {
    running(3, |world, _| {
        world.apply_to((1..=3).map(node), Action::Kill)?;
        world.apply(Action::Reset(node(2)))?;
        world.apply(Action::Start(node(2)))?;
        let answer = ask(world, 2, Request::SetExpectedVotes { votes: 1, force: true })?;
        assert_eq!(answer.unwrap_err().kind, RefusalKind::Invalid);
        Ok(())
    });
}

#[test]
fn a_refused_reload_changes_nothing_and_the_edit_shows() {
    case(File::new(3), Wire::default(), 2, |world, _| {
        let mut heavier = File::new(3);
        heavier.votes.insert(node(3), 9);
        world.edit(node(1), heavier.into())?;
        let reload = world.reload_request(node(1), false, false);
        assert_eq!(ask(world, 1, reload)?.unwrap_err().kind, RefusalKind::WouldLoseQuorum);
        let report = world.cluster.hosts[node(1)].report(world.now()).unwrap();
        assert_eq!((report.status.expected_votes, report.pending_edit), (3, vec!["node 3 votes: 1 -> 9".to_owned()]));
        Ok(())
    });
}

#[test]
fn a_node_counts_no_promise_for_longer_than_its_own_disk_would_wait_after_a_restart() {
    running(3, |world, _| {
        let (representative, [member, _]) = roles(world);
        world.apply(Action::Disk(representative, DiskHealth::Hung))?;
        let mut slower = File::new(3);
        slower.options.token_timeout = Duration::from_secs(5);
        world.edit(member, slower.into())?;
        let reload = world.reload_request(member, false, false);
        assert!(ask(world, member.get() as usize, reload)?.is_ok());
        world.run_for(2 * SECOND)?;
        let until = world.cluster.hosts[representative].quorate(world.now()).unwrap().until;
        assert!(until <= world.now() + SECOND * 102 / 100);
        Ok(())
    });
}

#[test]
fn a_node_that_is_added_again_as_it_leaves_is_not_needed_for_quorum() {
    let mut file = File::new(2);
    file.votes.insert(node(2), 2);
    case(file.clone(), Wire::default(), 2, |world, seed| {
        let spec = file.spec(node(2), &world.cluster.network.layout);
        world.ask(node(2), Request::Leave)?;
        world.run_for(seed * world.cluster.sync / 2)?;
        world.ask(node(1 + seed as usize % 2), Request::Add { id: node(2), spec })?;
        world.run_for(4 * SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1]);
        Ok(())
    });
}

#[test]
fn no_term_comes_again_after_one_disk_hung_and_the_other_was_reset() {
    running(2, |world, _| {
        world.apply(Action::Disk(node(2), DiskHealth::Hung))?;
        world.apply(Action::Start(node(1)))?;
        world.run_for(3 * SECOND)?;
        world.apply_to([node(1), node(2)], Action::PowerOff)?;
        world.apply(Action::Reset(node(1)))?;
        world.apply(Action::Disk(node(2), DiskHealth::Fine))?;
        world.apply_to([node(1), node(2)], Action::Start)?;
        world.run_for(3 * SECOND)?;
        assert_eq!(quorate_ring(world, 1).1, [1, 2]);
        Ok(())
    });
}

#[test]
fn an_absurd_grace_in_the_rules_causes_no_panic() {
    let mut file = File::new(3);
    file.options.stop_grace = Duration::MAX;
    let now = totem::BootTime(SECOND);
    let mut node = quorum::Node::new(file.config(node(1), &Layout::new(3)), Default::default(), quorum::Seed(1), now);
    node.handle_request(now, quorum::RequestId(1), Request::SetExpectedVotes { votes: 1, force: true });
    assert_eq!(node.report(now).options.stop_grace, Duration::MAX);
}
