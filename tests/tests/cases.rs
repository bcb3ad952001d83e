//! Small cases that scenario files cannot express: faults in the middle of a step, sick disks, slow paths.

use std::time::Duration;

use bytes::Bytes;
use quorum::{Answer, AttrWrite, Condition, MAX_ATTR_VALUE, Obstacle, RefusalKind, Reply, Request};
use quorumd_tests::check::Verdict;
use quorumd_tests::setup::{File, Layout};
use quorumd_tests::sweep::{Sweep, conduct};
use quorumd_tests::world::{Action, Cue, DiskHealth, NetworkFault, Noise, Point, Trap, Wire, World};
use quorumd_tests::{SECOND, node};
use totem::{Key, RingId};

/// Runs the script under several seeds, with every checker on, once these nodes have formed a ring.
fn case(file: File, wire: Wire, started: usize, script: impl Fn(&mut World, u64) -> Verdict + Sync) {
    let hosts = file.listed.as_ref().unwrap().len();
    Sweep { seeds: 0..8, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes(
        "case",
        |seed, detail| {
            conduct(World::new(seed, Layout::new(hosts), wire.clone(), file.clone(), detail), |world| {
                world.apply_to((1..=started).map(node), Action::Start)?;
                world.run_for(4 * SECOND)?;
                script(world, seed)
            })
        },
    );
}

fn running(nodes: usize, script: impl Fn(&mut World, u64) -> Verdict + Sync) {
    case(File::new(nodes), Wire::default(), nodes, script);
}

fn quorate_ring(world: &World, id: usize) -> (RingId, Vec<u32>) {
    let status = world.cluster.hosts[node(id)].status(world.now()).unwrap();
    assert!(status.lease.is_some(), "node {id} has no quorum");
    (status.ring.id, status.ring.ids().map(|id| id.get()).collect())
}

fn ask(world: &mut World, id: usize, request: Request) -> Verdict<Answer> {
    let number = world.ask(node(id), request)?.unwrap();
    while !world.answers.contains_key(&number) {
        world.run_for(SECOND / 1000)?;
    }
    Ok(world.answers.remove(&number).unwrap())
}

fn set(key: &str, value: impl Into<Bytes>) -> Request {
    Request::Write(AttrWrite { key: key.into(), value: Some(value.into()), only_if: Condition::Always })
}

fn get(world: &mut World, id: usize, key: &str) -> Verdict<Option<Bytes>> {
    let Ok(Reply::Attr(attr)) = ask(world, id, Request::Get { key: key.into(), stale: false })? else { panic!() };
    Ok(attr.map(|attr| attr.value))
}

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
        assert!(world.watched.iter().flatten().all(|(at, page)| page.until > *at));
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
fn a_distant_witness_paces_no_write_and_reads_the_newest() {
    let mut file = File::new(3);
    file.witnesses.insert(node(3));
    case(file, Wire::default(), 3, |world, _| {
        let far = Noise { lost: 0, late: 1000, delay: Duration::from_millis(150) };
        world.apply(Action::Network(NetworkFault::Noise(vec![node(3)], far)))?;
        let ((ring, _), began) = (quorate_ring(world, 1), world.now());
        for round in 0..40 {
            assert!(ask(world, 2, set("key", round.to_string()))?.is_ok());
        }
        assert!(world.now() - began < 40 * 2 * world.cluster.sync);
        assert_eq!(get(world, 3, "key")?.unwrap(), "39");
        world.run_for(10 * SECOND)?;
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
fn a_host_restored_from_a_snapshot_has_no_vote_until_it_is_given_the_record() {
    running(3, |world, _| {
        let representative = quorate_ring(world, 1).0.representative;
        let [restored, other] = (1..=3).map(node).filter(|id| *id != representative).collect::<Vec<_>>()[..] else {
            panic!()
        };
        let snapshot = world.cluster.hosts[restored].disk.snapshot();
        assert!(ask(world, 1, set("key", "value"))?.is_ok());
        world.run_for(SECOND)?;
        world.apply_to([restored, other], Action::PowerOff)?;
        world.cluster.hosts[restored].disk = snapshot;
        world.checks.past.state_lost = true;
        world.apply(Action::Start(restored))?;
        world.run_for(3 * SECOND)?;
        let report = world.cluster.hosts[representative].report(world.now()).unwrap();
        assert_eq!(report.obstacle, Some(Obstacle::NoState(vec![restored])));
        world.apply(Action::Start(other))?;
        world.run_for(3 * SECOND)?;
        assert_eq!(get(world, restored.get() as usize, "key")?.unwrap(), "value");
        Ok(())
    });
}

#[test]
fn a_distant_witness_catches_up_on_a_large_record_while_writes_go_on() {
    let mut file = File::new(3);
    file.witnesses.insert(node(3));
    case(file, Wire::default(), 3, |world, _| {
        let far = Noise { lost: 0, late: 1000, delay: Duration::from_millis(40) };
        world.apply(Action::Network(NetworkFault::Noise(vec![node(3)], far)))?;
        let (ring, _) = quorate_ring(world, 1);
        for key in 0..12 {
            assert!(ask(world, 1, set(&key.to_string(), vec![key; MAX_ATTR_VALUE]))?.is_ok());
        }
        for round in 0..100 {
            assert!(ask(world, 1, set("small", vec![round; 2048]))?.is_ok());
            world.run_for(SECOND / 10)?;
        }
        assert_eq!(get(world, 3, "small")?.unwrap()[0], 99);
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
fn a_refused_reload_leaves_all_as_it_was() {
    case(File::new(3), Wire::default(), 2, |world, _| {
        let mut heavier = File::new(3);
        heavier.votes.insert(node(3), 9);
        world.edit(node(1), heavier.into());
        let reload = world.reload_request(node(1), false, false);
        assert_eq!(ask(world, 1, reload)?.unwrap_err().kind, RefusalKind::WouldLoseQuorum);
        assert!(world.cluster.hosts[node(1)].report(world.now()).unwrap().file_differences.is_empty());
        Ok(())
    });
}
