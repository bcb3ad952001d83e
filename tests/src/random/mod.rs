//! Random schedules: storms of faults and operations, with calms between them in which the cluster must recover.

mod administration;
mod clients;
mod cluster;
mod faults;
mod messages;
mod operations;
mod theme;

use std::rc::Rc;

use fastrand::Rng;
use totem::{Key, NodeId};

use self::clients::Clients;
use self::theme::{Move, Odds, Theme};
use crate::Time;
use crate::check::{Verdict, listening_time, settling_time};
use crate::setup::File;
use crate::sweep::{Outcome, conduct};
use crate::timeline::Detail;
use crate::world::{Action, Cue, Disk, Host, NetworkFault, Point, Trap, World};

/// The least length of a run, in timeouts.
const LENGTH: Time = 60;
/// No storm begins after this many timeouts.
const LAST_STORM: Time = 44;

pub trait Dice {
    fn percent(&mut self, chance: u32) -> bool;
    fn weighted<T: Clone>(&mut self, choices: &[(u32, T)]) -> T;
}

impl Dice for Rng {
    fn percent(&mut self, chance: u32) -> bool {
        self.u32(..100) < chance
    }

    fn weighted<T: Clone>(&mut self, choices: &[(u32, T)]) -> T {
        let mut left = self.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
        let is_chosen = |(weight, _): &&(u32, T)| left.checked_sub(*weight).map(|rest| left = rest).is_none();
        choices.iter().find(is_chosen).expect("the draw is below the sum").1.clone()
    }
}

struct Director<'a> {
    world: &'a mut World,
    rng: Rng,
    odds: Odds,
    /// The founding file, and the hosts that it covers.
    founding: Rc<File>,
    founders: usize,
    /// The last host, if it is kept for running under the ids of others.
    twin: Option<NodeId>,
    backups: Vec<(NodeId, Disk)>,
    timeout: Time,
    clients: Clients,
    /// The chance that groups are used, whenever clients have a turn.
    messages: u32,
    /// Files that were on some host once.
    old_files: Vec<Rc<File>>,
    /// The key of the last rotation, until it is in every file.
    new_key: Option<Key>,
}

pub fn play(seed: u64, detail: Detail) -> Outcome {
    play_prepared(seed, detail, |_| {})
}

pub fn play_prepared(seed: u64, detail: Detail, prepare: impl FnOnce(&mut World)) -> Outcome {
    // Neighbouring seeds of the generator give related draws.
    let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..));
    let theme = Theme::draw(&mut rng);
    let has_twin = theme.has_twin(&mut rng);
    let spares = theme.spares(&mut rng) + usize::from(has_twin);
    let (layout, wire, file) = cluster::draw(&mut rng, theme, spares);
    let mut world = World::new(rng.u64(..), layout.clone(), wire.clone(), file.clone(), detail);
    world.note(Detail::Story, None, || format!("seed {seed}: {theme:?} {layout:?} {wire:?} {file:?}"));
    let timeout = world.cluster.timeout;
    world.cluster.sync = timeout / rng.weighted(&[(2, 2_000), (2, 200), (1, 25)]);
    prepare(&mut world);
    conduct(world, |world| {
        let (odds, clients) = (theme.odds(&mut rng), Clients::draw(&mut rng));
        let messages = rng.weighted(&[(2, 0), (2, 25), (1, 70)]);
        let (founding, founders) = (Rc::new(file), layout.hosts - spares);
        let (old_files, new_key, backups) = (Vec::new(), None, Vec::new());
        let twin = has_twin.then(|| crate::node(layout.hosts));
        Director { world, rng, odds, founding, founders, twin, backups, timeout, clients, messages, old_files, new_key }
            .direct()
    })
}

impl Director<'_> {
    fn direct(&mut self) -> Verdict {
        self.begin()?;
        while self.world.now() < LAST_STORM * self.timeout {
            for _ in 0..self.rng.weighted(&[(3, 1), (3, 2), (3, 4), (2, 8), (1, 16)]) {
                self.make_move()?;
            }
            if self.rng.percent(45) {
                self.repair_all()?;
            }
            match self.rng.percent(12) {
                true => self.settle()?,
                false => self.pass_timeouts(1, 4)?,
            }
        }
        self.repair_all()?;
        self.settle()?;
        self.read_back()?;
        self.world.run_for((LENGTH * self.timeout).saturating_sub(self.world.now()).max(self.timeout))?;
        self.world.conclude_groups()
    }

    fn begin(&mut self) -> Verdict {
        self.prepare_spares()?;
        let calmly = self.rng.percent(60);
        let mut founders: Vec<NodeId> = self.world.cluster.hosts.ids().take(self.founders).collect();
        self.rng.shuffle(&mut founders);
        let permits = self.rng.weighted(&[(5, 1), (2, founders.len()), (2, 0)]);
        self.world.apply_to(founders.iter().copied().take(permits), Action::Permit)?;
        self.rng.shuffle(&mut founders);
        for id in founders {
            if calmly {
                self.world.apply(Action::Start(id))?;
                self.world.run_for(self.rng.u64(..self.timeout / 100))?;
            } else if self.rng.percent(85) {
                self.with_trap(|director| director.world.apply(Action::Start(id)))?;
            }
        }
        if calmly {
            self.world.run_for(if permits == 0 { listening_time(&self.world.cluster) } else { 0 })?;
            self.pass_timeouts(2, 4)?;
        }
        Ok(())
    }

    fn make_move(&mut self) -> Verdict {
        self.use_groups()?;
        match self.rng.weighted(&self.odds.moves) {
            Move::Fault(fault) => self.with_trap(|director| director.inflict(fault)),
            Move::Operation(operation) => self.with_trap(|director| director.operate(operation)),
        }
    }

    /// Acts, then either waits a little, or strikes in the middle of what follows.
    fn with_trap(&mut self, act: impl FnOnce(&mut Self) -> Verdict) -> Verdict {
        if !self.rng.percent(self.odds.traps) {
            act(self)?;
            return self.pass_a_moment();
        }
        let cue = self.rng.weighted(self.odds.cues);
        let most_skipped = match cue {
            Cue::AnyStep => 10 * self.founders as u32,
            Cue::InstallsRing | Cue::GainsQuorum => 2,
            Cue::StartsWrite | Cue::FinishesWrite | Cue::ChangesSeats => 2 * self.founders as u32,
        };
        let skip = [0, self.rng.u32(..=most_skipped)][self.rng.usize(..2)];
        let sent = self.rng.usize(..=self.founders);
        let point = self.rng.weighted(&[
            (1, Point::BeforePublishing),
            (1, Point::AfterSending(0)),
            (2, Point::AfterSending(sent)),
        ]);
        self.world.set_trap(Trap { cue, skip, point });
        act(self)?;
        self.serve_clients()?;
        self.world.run_for(self.timeout * 3 / 2 + self.world.cluster.grace)?;
        match self.world.clear_trap() {
            Some(id) => {
                let strike = self.rng.weighted(self.odds.strikes);
                self.strike(id, strike)
            }
            None => Ok(()),
        }
    }

    /// No time, a few packets' time, part of a timeout, or just about when promises run out.
    fn pass_a_moment(&mut self) -> Verdict {
        let cluster = &self.world.cluster;
        let (timeout, exchange) = (self.timeout, 4 * (cluster.network.round_trip() + cluster.sync));
        let expiry = timeout * 8 / 10 + cluster.grace;
        let (least, spread) =
            self.rng.weighted(&[(1, (0, 0)), (3, (0, exchange)), (3, (0, timeout)), (2, (expiry, timeout * 3 / 10))]);
        let span = least + self.rng.u64(..=spread);
        self.pass(span)
    }

    fn pass_timeouts(&mut self, least: Time, most: Time) -> Verdict {
        let span = self.rng.u64(least * self.timeout..most * self.timeout);
        self.pass(span)
    }

    /// Lets time pass, with clients at work.
    fn pass(&mut self, span: Time) -> Verdict {
        let until = self.world.now() + span;
        while self.world.now() < until && !self.world.is_trapped() {
            self.serve_clients()?;
            self.world.run_for(self.rng.u64(1..2 * self.timeout).min(until.saturating_sub(self.world.now())))?;
        }
        Ok(())
    }

    /// Keeps the faults as they are, until the cluster must have settled and has had time to show that it has not.
    fn settle(&mut self) -> Verdict {
        loop {
            let (cluster, past) = (&self.world.cluster, &self.world.checks.past);
            let until = past.disturbed + settling_time(cluster, past) + 2 * cluster.timeout;
            match until.saturating_sub(cluster.now) {
                0 => return Ok(()),
                left => self.pass(left)?,
            }
        }
    }

    fn network(&mut self, fault: NetworkFault) -> Verdict {
        self.world.apply(Action::Network(fault))
    }

    fn pick(&mut self, wanted: impl Fn(&Host) -> bool) -> Option<NodeId> {
        let hosts = self.world.cluster.hosts.iter().filter(|host| wanted(host)).map(|host| host.id);
        self.rng.choice(hosts.collect::<Vec<_>>())
    }

    fn any_host(&mut self) -> NodeId {
        crate::node(self.rng.usize(1..=self.own_hosts().count()))
    }

    /// The hosts that have ids of their own.
    fn own_hosts(&self) -> impl Iterator<Item = NodeId> + Clone + use<> {
        let twin = self.twin;
        self.world.cluster.hosts.ids().filter(move |id| Some(*id) != twin)
    }
}
