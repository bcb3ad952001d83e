//! Small cases that scenario files cannot express: faults in the middle of a step, sick disks, slow paths.

mod founding;
mod governed;
mod identity;
mod newer_version;
mod planned_stop;
mod record;
mod rings;
mod slow_members;
mod stopped_clock;

use std::time::Duration;

use bytes::Bytes;
use quorum::{Answer, AttrWrite, Condition, MAX_ATTR_VALUE, Obstacle, RefusalKind, Reply, Request, TieBreaker};
use quorumd_tests::check::Verdict;
use quorumd_tests::setup::{File, Layout};
use quorumd_tests::sweep::{Sweep, conduct};
use quorumd_tests::world::{Action, Cue, DiskHealth, NetworkFault, Noise, Point, Trap, Wire, World};
use quorumd_tests::{SECOND, node};
use totem::{Key, NodeId, RingId};

/// Runs the script under several seeds, with every checker on, once these nodes have formed a ring.
fn case(file: File, wire: Wire, started: usize, script: impl Fn(&mut World, u64) -> Verdict + Sync) {
    let hosts = file.listed.as_ref().unwrap().len();
    Sweep { seeds: 0..8, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes(
        "case",
        |seed, detail| {
            conduct(World::new(seed, Layout::new(hosts), wire.clone(), file.clone(), detail).with_permits(), |world| {
                world.apply_to((1..=started).map(node), Action::Start)?;
                world.run_for(4 * SECOND)?;
                script(world, seed)
            })
        },
    );
}

/// Hosts with no state and no permit, of which the file lists the first `listed`.
fn blank(hosts: usize, listed: usize, script: impl Fn(&mut World) -> Verdict + Sync) {
    let play = |seed, detail| {
        conduct(World::new(seed, Layout::new(hosts), Wire::default(), File::new(listed), detail), &script)
    };
    Sweep { seeds: 0..4, jobs: 1, time_limit: None, until: vec![String::new()] }.assert_passes("case", play);
}

fn act(world: &mut World, action: fn(NodeId) -> Action, ids: &[usize]) -> Verdict {
    world.apply_to(ids.iter().copied().map(node), action)
}

/// Starts these, and waits out their listening.
fn start(world: &mut World, ids: &[usize]) -> Verdict {
    act(world, Action::Start, ids)?;
    world.run_for(4 * SECOND)
}

fn split(world: &mut World, one: &[usize], other: &[usize]) -> Verdict {
    let sides = [one, other].map(|side| side.iter().copied().map(node).collect());
    world.apply(Action::Network(NetworkFault::Resplit(sides.into())))
}

fn report(world: &World, id: usize) -> quorum::Report {
    world.cluster.hosts[node(id)].report(world.now()).unwrap()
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

/// The value on that host's disk.
fn stored(world: &World, id: usize, key: &str) -> Option<Bytes> {
    world.cluster.hosts[node(id)].disk.load().unwrap().attrs()?.get(key).map(|attr| attr.value)
}

/// The representative, and two other members.
fn roles(world: &World) -> (NodeId, [NodeId; 2]) {
    let (ring, ids) = quorate_ring(world, 1);
    let others: Vec<NodeId> = ids.iter().map(|&id| node(id as usize)).filter(|id| *id != ring.representative).collect();
    (ring.representative, [others[0], others[1]])
}

/// Through these actions, and the four seconds after them.
fn assert_keeps_quorum(world: &mut World, id: NodeId, actions: impl IntoIterator<Item = Action>) -> Verdict {
    world.watched = Some(Vec::new());
    actions.into_iter().try_for_each(|action| world.apply(action))?;
    world.run_for(4 * SECOND)?;
    assert_no_gap(world, id);
    Ok(())
}

/// In the pages that the world has watched. A node that published none has not shown that it kept its quorum.
fn assert_no_gap(world: &World, id: NodeId) {
    let pages: Vec<_> = world.watched.iter().flatten().filter(|(_, page)| page.status.node_id == id).collect();
    assert!(pages.last().is_some_and(|(_, page)| page.until > world.now()), "node {id} has published no running lease");
    assert!(pages.iter().all(|(at, page)| page.until > *at), "node {id} had a gap");
}
