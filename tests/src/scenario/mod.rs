//! Plays the lab's scenario files in the simulator, with the lab's defaults and patience, and the checkers on.

mod control;
mod parse;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, io};

use totem::NodeId;

use self::parse::{Setup, ids, meets, number, seconds, unreadable};
use crate::check::{Verdict, fail};
use crate::sweep::{Outcome, conduct};
use crate::timeline::{Detail, describe_status};
use crate::world::{Action, EVERY_LINK, NetworkFault, Noise, Wire, World};
use crate::{MILLISECOND, PerNode, SECOND, Time, nanos};

const PATIENCE: Time = 15 * SECOND;
/// How long an expectation must hold.
const SETTLE: Time = 300 * MILLISECOND;
const POLL: Time = 20 * MILLISECOND;
/// How long a stop or a command may take.
const COMMAND_PATIENCE: Time = 30 * SECOND;

/// This file, or every scenario below this folder.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        found.extend(files(&entry?.path())?);
    }
    found.retain(|path| path.extension().is_some_and(|extension| extension == "scenario"));
    found.sort();
    Ok(found)
}

pub fn play(script: &str, seed: u64, detail: Detail) -> Outcome {
    let lines = script.lines().map(|line| shlex::split(line).unwrap_or_else(|| vec![line.into()]));
    let lines: Vec<Vec<String>> = lines.collect();
    let words = lines.iter().map(|words| words.iter().map(String::as_str).collect::<Vec<_>>());
    let mut steps = (1..).zip(words).filter(|(_, words)| !words.is_empty()).peekable();
    let mut setup = Setup::default();
    while steps.next_if(|(_, words)| setup.change(words) == Ok(true)).is_some() {}
    let mut world = World::new(seed, setup.layout.clone(), Wire::default(), setup.file(), detail);
    if setup.permits {
        world = world.with_permits();
    }
    world.watched = Some(Vec::new());
    conduct(world, |world| {
        let setups = PerNode::new(setup.layout.hosts, |_| setup.clone());
        let mut player = Player { world, setups, marked: 0, rng: fastrand::Rng::with_seed(seed) };
        steps.try_for_each(|(number, words): (usize, _)| {
            player.world.note(Detail::Story, None, || format!("line {number}: {}", words.join(" ")));
            player.step(&words).map_err(|mut failure| {
                failure.text = format!("line {number}: {}: {}", words.join(" "), failure.text);
                failure
            })
        })
    })
}

struct Player<'a> {
    world: &'a mut World,
    setups: PerNode<Setup>,
    marked: Time,
    rng: fastrand::Rng,
}

impl Player<'_> {
    fn step(&mut self, words: &[&str]) -> Verdict {
        let sides =
            |sides: &[&str]| sides.iter().filter(|&&side| side != "|").map(|side| ids(side)).collect::<Verdict<_>>();
        let fault = match *words {
            ["split", ref words @ ..] => NetworkFault::Split(sides(words)?),
            ["resplit", ref words @ ..] => NetworkFault::Resplit(sides(words)?),
            ["cut", from, ">", to] => NetworkFault::CutOneWay(ids(from)?, ids(to)?, EVERY_LINK),
            ["cut", a, b] => NetworkFault::Split(sides(&[a, b])?),
            ["lose", percent, nodes] => {
                let lost = (number::<f64>(percent.trim_end_matches('%'))? * 10.0).round() as u32;
                NetworkFault::Noise(ids(nodes)?, Noise { lost, ..Noise::default() })
            }
            ["unplug", nodes, "link", link] => NetworkFault::Unplug(ids(nodes)?, number(link)?),
            ["ifdown", nodes, "link", link] => NetworkFault::InterfaceDown(ids(nodes)?, number(link)?),
            ["ifup", nodes, "link", link] => NetworkFault::InterfaceUp(ids(nodes)?, number(link)?),
            ["renumber"] => NetworkFault::Renumber,
            ["drop-multicast"] => NetworkFault::DropMulticast,
            ["mtu", size] => NetworkFault::Mtu(number(size)?),
            ["heal"] => NetworkFault::Heal,
            _ => return self.host_step(words),
        };
        self.world.apply(Action::Network(fault))?;
        self.world.run_for(self.rng.u64(..POLL))
    }

    fn host_step(&mut self, words: &[&str]) -> Verdict {
        match *words {
            ["start", nodes] => ids(nodes)?.into_iter().try_for_each(|id| {
                self.world.apply(Action::Start(id))?;
                self.world.run_for(self.rng.u64(..5 * MILLISECOND))
            }),
            ["stop", nodes] => {
                self.world.apply_to(ids(nodes)?, Action::Stop)?;
                ids(nodes)?.into_iter().try_for_each(|id| self.await_exit(id))
            }
            ["kill", nodes] => self.world.apply_to(ids(nodes)?, Action::Kill),
            ["pause", nodes] => self.world.apply_to(ids(nodes)?, Action::Pause),
            ["resume", nodes] => {
                self.world.run_for(50 * MILLISECOND)?;
                self.world.apply_to(ids(nodes)?, Action::Resume)
            }
            ["wipe", nodes] => self.world.apply_to(ids(nodes)?, Action::Wipe),
            ["edit", nodes, ref line @ ..] => ids(nodes)?.into_iter().try_for_each(|id| {
                if !self.setups[id].change(line)? {
                    return unreadable(&line.join(" "));
                }
                self.world.edit(id, Rc::new(self.setups[id].file()))
            }),
            ["reload", nodes] => ids(nodes)?
                .into_iter()
                .try_for_each(|id| self.world.ask(id, self.world.reload_request(id, false, true)).map(drop)),
            ["sleep", span] => self.world.run_for(nanos(seconds(span)?)),
            ["expect", nodes, ref conditions @ ..] => self.expect(&ids(nodes)?, conditions),
            ["keep", span, nodes, ref conditions @ ..] => self.keep(nanos(seconds(span)?), &ids(nodes)?, conditions),
            ["mark"] => {
                self.marked = self.world.now();
                Ok(())
            }
            ["rings", nodes, "at-most", most] => {
                ids(nodes)?.into_iter().try_for_each(|id| self.count_rings(id, number(most)?))
            }
            ["never-inquorate", nodes] => ids(nodes)?.into_iter().try_for_each(|id| self.never_inquorate(id)),
            ["allow-split-brain"] => {
                self.world.checks.past.split_brain_allowed = true;
                Ok(())
            }
            [verb @ ("ctl" | "ctl-fails"), id, ref arguments @ ..] => {
                self.control(number(id)?, arguments, verb == "ctl")
            }
            ["show"] => {
                for id in self.world.cluster.hosts.ids() {
                    let line = self.describe(id);
                    self.world.note(Detail::Story, None, || line);
                }
                Ok(())
            }
            _ => unreadable(&words.join(" ")),
        }
    }

    /// Runs until `found` gives something, for as long as the lab waits for a command.
    fn await_some<T>(&mut self, mut found: impl FnMut(&mut World) -> Option<T>) -> Verdict<T> {
        for _ in 0..COMMAND_PATIENCE / MILLISECOND {
            match found(self.world) {
                Some(found) => return Ok(found),
                None => self.world.run_for(MILLISECOND)?,
            }
        }
        fail("scenario", "not done in 30 s".into())
    }

    fn await_exit(&mut self, id: NodeId) -> Verdict {
        self.await_some(|world| world.cluster.hosts[id].daemon.is_none().then_some(()))
    }

    fn describe(&self, id: NodeId) -> String {
        let (now, host) = (self.world.now(), &self.world.cluster.hosts[id]);
        let Some(status) = host.status(now) else { return format!("{id}: no answer") };
        let obstacle = host.report(now).and_then(|report| report.obstacle);
        format!("{id}: {}{}", describe_status(&status), obstacle.map_or(String::new(), |why| format!(": {why:?}")))
    }

    fn mismatch(&self, nodes: &[NodeId], conditions: &[&str]) -> Verdict<Option<String>> {
        let mut leaders = BTreeSet::new();
        for &id in nodes {
            let status = self.world.cluster.hosts[id].status(self.world.now());
            for condition in conditions {
                if !meets(status.as_ref(), condition)? {
                    return Ok(Some(self.describe(id)));
                }
            }
            leaders.extend(status.and_then(|status| status.lease?.leader));
        }
        Ok((conditions.contains(&"leader=any") && leaders.len() > 1).then(|| "different leaders".into()))
    }

    fn expect(&mut self, nodes: &[NodeId], conditions: &[&str]) -> Verdict {
        let (deadline, mut held, mut last) = (self.world.now() + PATIENCE, 0, String::new());
        while held <= SETTLE {
            match self.mismatch(nodes, conditions)? {
                Some(wrong) => (held, last) = (0, wrong),
                None => held += POLL,
            }
            if self.world.now() > deadline {
                return fail("scenario", format!("after 15 s, found {last}"));
            }
            self.world.run_for(POLL)?;
        }
        Ok(())
    }

    fn keep(&mut self, span: Time, nodes: &[NodeId], conditions: &[&str]) -> Verdict {
        (0..span.div_ceil(POLL)).try_for_each(|_| match self.mismatch(nodes, conditions)? {
            Some(wrong) => fail("scenario", format!("found {wrong}")),
            None => self.world.run_for(POLL),
        })
    }

    fn pages(&self, id: NodeId) -> impl Iterator<Item = &(Time, crate::world::Page)> {
        self.world.watched.iter().flatten().filter(move |(_, page)| page.status.node_id == id)
    }

    fn count_rings(&self, id: NodeId, most: usize) -> Verdict {
        let rings = |marked| -> BTreeSet<_> {
            let pages = self.pages(id).filter(|(at, _)| (*at >= self.marked) == marked);
            pages.map(|(_, page)| page.status.ring.id).collect()
        };
        match rings(true).difference(&rings(false)).count() {
            count if count > most => fail("scenario", format!("node {id} went through {count} new rings")),
            _ => Ok(()),
        }
    }

    fn never_inquorate(&self, id: NodeId) -> Verdict {
        match self.pages(id).any(|(at, page)| *at >= self.marked && page.status.lease.is_none()) {
            true => fail("scenario", format!("node {id} reported a loss of quorum")),
            false => Ok(()),
        }
    }
}
