//! One large cluster: how long each kind of ring change takes, and how many packets.

use std::fmt;

use quorum::{Request, Status};
use totem::NodeId;

use crate::check::{Verdict, fail};
use crate::setup::{File, Layout};
use crate::sweep::{Outcome, conduct};
use crate::timeline::{Detail, Seconds};
use crate::world::{Action, Wire, World};
use crate::{MILLISECOND, SECOND, Time, node};

/// One thing that was measured.
pub struct Figure {
    pub what: &'static str,
    pub nodes: usize,
    pub took: Time,
    /// All that were sent meanwhile.
    pub packets: u64,
    pub bytes: u64,
    pub rings: u64,
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { what, nodes, took, packets, bytes, rings } = *self;
        let (each, kib) = (packets as f64 / nodes as f64, bytes / 1024);
        let took = Seconds(took);
        write!(
            f,
            "{nodes:>5} nodes  {what:<22} {took} s {rings:>4} rings {packets:>9} packets {each:>8.1} a node {kib:>8} KiB"
        )
    }
}

struct Bench<'a> {
    world: &'a mut World,
    tell: &'a mut dyn FnMut(Figure),
}

/// The bounds are those for real daemons, with the timeout at one second.
pub fn measure(nodes: usize, multicast: bool, seed: u64, detail: Detail, mut tell: impl FnMut(Figure)) -> Outcome {
    let layout = Layout { multicast, ..Layout::new(nodes) };
    conduct(World::new(seed, layout, Wire::default(), File::new(nodes), detail).with_permits(), |world| {
        let (forming, failover) = (3 * SECOND, 1_300 * MILLISECOND);
        let mut bench = Bench { world, tell: &mut tell };
        let (last, minority) = (node(nodes), (1..=nodes * 2 / 5).map(node));
        bench.time("cold start", forming, (1..=nodes).map(node), Action::Start)?;
        bench.idle()?;
        bench.time("a member crashes", failover, [last], Action::Kill)?;
        bench.time("it rejoins", forming, [last], Action::Start)?;
        let representative =
            bench.world.cluster.hosts[last].page.as_ref().map(|page| page.status.ring.id.representative);
        bench.time("the representative dies", failover, representative, Action::Kill)?;
        bench.time("it rejoins", forming, representative, Action::Start)?;
        bench.time("a member stops", failover, [last], Action::Stop)?;
        bench.time("it rejoins", forming, [last], Action::Start)?;
        bench.change_votes(last, forming)?;
        bench.time("two fifths crash", failover, minority, Action::Kill)
    })
}

impl Bench<'_> {
    fn record(&mut self, what: &'static str, run: impl FnOnce(&mut World) -> Verdict) -> Verdict {
        let (began, before) = (self.world.now(), self.world.counts);
        run(self.world)?;
        let (after, nodes) = (self.world.counts, self.world.cluster.network.layout.hosts);
        let (packets, bytes) = (after.packets - before.packets, after.bytes - before.bytes);
        let (took, rings) = (self.world.now() - began, after.rings - before.rings);
        (self.tell)(Figure { what, nodes, took, packets, bytes, rings });
        Ok(())
    }

    fn idle(&mut self) -> Verdict {
        self.record("ten idle rounds", |world| world.run_for(SECOND))
    }

    /// Acts, and waits for one quorate ring of all that run.
    fn time(
        &mut self,
        what: &'static str,
        bound: Time,
        ids: impl IntoIterator<Item = NodeId>,
        action: fn(NodeId) -> Action,
    ) -> Verdict {
        self.record(what, |world| {
            world.apply_to(ids, action)?;
            let running = world.cluster.hosts.iter().filter(|host| host.daemon.is_some()).count();
            await_all(world, what, bound, |status| status.ring.members.len() == running)
        })?;
        self.world.run_for(2 * SECOND)
    }

    fn change_votes(&mut self, id: NodeId, bound: Time) -> Verdict {
        let what = "a node gains a vote";
        self.record(what, |world| {
            world.ask(id, Request::SetVotes { id, votes: 2 })?;
            await_all(world, what, bound, |status| status.expected_votes as usize > status.ring.members.len())
        })?;
        self.world.run_for(2 * SECOND)
    }
}

/// Until every node that runs is quorate, with such a status.
fn await_all(world: &mut World, what: &str, bound: Time, holds: impl Fn(&Status) -> bool) -> Verdict {
    for _ in 0..bound / MILLISECOND {
        world.run_for(MILLISECOND)?;
        let mut running = world.cluster.hosts.iter().filter(|host| host.daemon.is_some());
        if running.all(|host| host.quorate(world.now()).is_some_and(|page| holds(&page.status))) {
            return Ok(());
        }
    }
    fail("too slow", format!("{what}: not settled in {} s", Seconds(bound)))
}
