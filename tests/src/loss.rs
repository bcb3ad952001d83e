//! Directed runs in which a node that loses packets competes with sound ones, who must keep their quorum (G2).
//!
//! Loss is told from bad luck by statistics, so these have a rate of gaps. `sim --loss` measures it.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::check::{Verdict, fail};
use crate::setup::{File, Layout};
use crate::sweep::{Outcome, conduct};
use crate::timeline::Detail;
use crate::world::{Action, NetworkFault, Noise, Wire, World};
use crate::{SECOND, node};

/// Nodes are named by role: 0 is the representative, witnesses come last, and the seed shuffles the rest.
pub struct Run {
    pub name: &'static str,
    nodes: usize,
    witnesses: usize,
    lossy: &'static [usize],
    /// The seed picks one.
    percent_lost: RangeInclusive<u32>,
    cuts: &'static [(usize, usize)],
    killed: &'static [usize],
    keep_quorum: &'static [usize],
    latency: Duration,
}

const FIVE: Run = Run {
    name: "",
    nodes: 5,
    witnesses: 0,
    lossy: &[0],
    percent_lost: 20..=50,
    cuts: &[],
    killed: &[],
    keep_quorum: &[1, 2, 3, 4],
    latency: Duration::from_micros(50),
};
/// Node 1 is reached by the representative alone, which so has as many votes as any of the three sound nodes.
const TIE: Run = Run { cuts: &[(1, 2), (1, 3), (1, 4), (0, 4)], keep_quorum: &[2, 3, 4], ..FIVE };

pub const RUNS: [Run; 8] = [
    Run { name: "representative-cut-from-one", cuts: &[(0, 4)], ..FIVE },
    Run { name: "representative-in-a-tie", ..TIE },
    Run { name: "representative-in-a-tie-on-slow-paths", latency: Duration::from_millis(30), ..TIE },
    Run { name: "representative-and-a-crash", percent_lost: 50..=80, killed: &[4], keep_quorum: &[1, 2, 3], ..FIVE },
    Run { name: "representative-and-a-witness", nodes: 3, witnesses: 1, cuts: &[(0, 1)], keep_quorum: &[1], ..FIVE },
    Run { name: "member", lossy: &[4], percent_lost: 20..=80, keep_quorum: &[0, 1, 2, 3], ..FIVE },
    Run {
        name: "member-in-a-tie",
        lossy: &[4],
        cuts: &[(1, 0), (1, 2), (1, 3), (4, 2)],
        keep_quorum: &[0, 2, 3],
        ..FIVE
    },
    Run {
        name: "every-path",
        lossy: &[0, 1, 2, 3, 4],
        percent_lost: 5..=10,
        cuts: &[(0, 1), (3, 2), (3, 4)],
        keep_quorum: &[2, 4],
        ..FIVE
    },
];

impl Run {
    pub fn play(&self, seed: u64, detail: Detail) -> Outcome {
        let mut file = File::new(self.nodes);
        file.witnesses.extend((self.nodes - self.witnesses + 1..=self.nodes).map(node));
        let wire = Wire { latency: self.latency, ..Wire::default() };
        conduct(World::new(seed, Layout::new(self.nodes), wire, file, detail).with_permits(), |world| {
            self.script(world, seed)
        })
    }

    fn script(&self, world: &mut World, seed: u64) -> Verdict {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut roles: Vec<_> = (1..=self.nodes).map(node).collect();
        world.apply_to(roles.clone(), Action::Start)?;
        world.run_for(3 * SECOND + rng.u64(..SECOND / 10))?;
        let status = world.cluster.hosts[node(1)].status(world.now()).filter(|status| status.lease.is_some());
        let Some(status) = status else { return fail("loss", "no quorate ring formed".into()) };
        rng.shuffle(&mut roles[..self.nodes - self.witnesses]);
        roles[..self.nodes - self.witnesses].sort_by_key(|id| *id != status.ring.id.representative);
        let ids = |some: &[usize]| some.iter().map(|&role| roles[role]).collect::<Vec<_>>();

        world.watched = Some(Vec::new());
        let noise = Noise { lost: 10 * rng.u32(self.percent_lost.clone()), ..Noise::default() };
        world.apply(Action::Network(NetworkFault::Noise(ids(self.lossy), noise)))?;
        world.run_for(if rng.bool() { SECOND } else { 0 })?;
        for &(a, b) in self.cuts {
            world.apply(Action::Network(NetworkFault::Split(vec![ids(&[a]), ids(&[b])])))?;
        }
        world.apply_to(ids(self.killed), Action::Kill)?;
        world.run_for(5 * SECOND)?;
        let sound = ids(self.keep_quorum);
        let mut pages = world.watched.iter().flatten().filter(|(_, page)| sound.contains(&page.status.node_id));
        match pages.clone().find(|(at, page)| page.until <= *at) {
            Some((_, page)) => fail("G2 gap", format!("node {} is sound, and lost quorum", page.status.node_id)),
            None if pages.next().is_none() => fail("loss", "no sound node renewed its lease".into()),
            None => Ok(()),
        }
    }
}
