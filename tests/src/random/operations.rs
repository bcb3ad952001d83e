//! What operators do to a running cluster.

use std::rc::Rc;
use std::time::Duration;

use quorum::{MIN_TOKEN_TIMEOUT, Request};
use totem::{Key, NodeId};

use super::cluster::draw_tie_breaker;
use super::{Dice, Director};
use crate::check::Verdict;
use crate::setup::File;
use crate::world::{Action, Host};

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Leave,
    CancelLeave,
    Add,
    Remove,
    Votes,
    /// Gives one node a majority of its own, or takes it back: the old and the new quorums need not meet.
    Crown,
    ExpectedVotes,
    Reload,
    StaleFile,
    /// Edits files, and restarts some of their hosts, together or in turn.
    EditAndRestart,
    StopIfOk,
    Found,
    StepDown,
    Unblock,
    Force,
    RotateKey,
}

impl Operation {
    pub const WEIGHTS: [(u32, Self); 16] = [
        (6, Self::Leave),
        (2, Self::CancelLeave),
        (8, Self::Add),
        (6, Self::Remove),
        (10, Self::Votes),
        (2, Self::Crown),
        (5, Self::ExpectedVotes),
        (10, Self::Reload),
        (3, Self::StaleFile),
        (6, Self::EditAndRestart),
        (4, Self::StopIfOk),
        (1, Self::Found),
        (5, Self::StepDown),
        (2, Self::Unblock),
        (1, Self::Force),
        (2, Self::RotateKey),
    ];
}

impl Director<'_> {
    /// A host that is to be added has a file that lists every host, and never founds.
    pub(super) fn prepare_spares(&mut self) -> Verdict {
        let ids = self.own_hosts();
        let listed = self.founding.listed.as_ref().map(|_| ids.clone().collect());
        let file = Rc::new(File { listed, join_only: true, ..(*self.founding).clone() });
        ids.skip(self.founders).try_for_each(|id| self.world.edit(id, file.clone()))
    }

    pub(super) fn operate(&mut self, operation: Operation) -> Verdict {
        let now = self.world.now();
        let is_open = |host: &Host| host.is_up() && !host.is_twin();
        let quorate = self.pick(|host| is_open(host) && host.quorate(now).is_some()).filter(|_| self.rng.percent(85));
        let Some(mut asked) = quorate.or_else(|| self.pick(is_open)) else { return Ok(()) };
        let other = self.any_host();
        let request = match operation {
            Operation::Leave => Request::Leave,
            Operation::CancelLeave => {
                let is_leaving = |host: &Host| host.report(now).is_some_and(|report| report.leaving.is_some());
                asked = self.pick(is_leaving).unwrap_or(asked);
                Request::CancelLeave
            }
            Operation::Add => return self.add(asked),
            Operation::Remove => Request::Remove { id: other },
            Operation::Votes => {
                Request::SetVotes { id: other, votes: self.rng.weighted(&[(3, 0), (3, 1), (2, 2), (1, 4), (2, 9)]) }
            }
            Operation::Crown => self.crown(asked, other),
            Operation::ExpectedVotes => {
                let expected = self.world.cluster.hosts[asked].status(now).map_or(1, |status| status.expected_votes);
                Request::SetExpectedVotes { votes: self.rng.u32(1..=expected + 2), force: false }
            }
            Operation::Reload | Operation::StaleFile => {
                let file = match operation {
                    Operation::Reload => Some(self.revise(asked)),
                    _ => self.rng.choice(&self.old_files).cloned(),
                };
                file.into_iter().try_for_each(|file| self.distribute(asked, &file))?;
                self.world.reload_request(asked, self.rng.percent(10), self.rng.bool())
            }
            Operation::StepDown => {
                let leads = |host: &Host| host.quorate(now).is_some_and(|page| page.names_itself_leader());
                asked = self.pick(leads).unwrap_or(asked);
                Request::StepDown
            }
            Operation::EditAndRestart => return self.edit_and_restart(asked),
            Operation::StopIfOk => return self.stop_if_ok(asked),
            Operation::Found => Request::Found,
            Operation::Unblock => Request::Unblock,
            Operation::Force => return self.force(),
            Operation::RotateKey => {
                Request::RotateKey(self.new_key.insert(Key::from_material(&self.rng.u64(..).to_le_bytes())).clone())
            }
        };
        self.world.ask(asked, request).map(drop)
    }

    /// Hosts that missed a rotation need the new key in their file, and a restart.
    pub(super) fn hand_out_key(&mut self) -> Verdict {
        let Some(key) = self.new_key.take() else { return Ok(()) };
        for id in self.own_hosts() {
            let host = &self.world.cluster.hosts[id];
            let missed_it = host.report(self.world.now()).is_some_and(|report| report.key != key.id());
            self.world.edit(id, Rc::new(File { key: key.clone(), ..(*host.file).clone() }))?;
            if missed_it {
                self.world.apply(Action::Start(id))?;
            }
        }
        Ok(())
    }

    fn crown(&mut self, asked: NodeId, other: NodeId) -> Request {
        let Some(report) = self.world.cluster.hosts[asked].report(self.world.now()) else { return Request::Unblock };
        match report.nodes.iter().find(|node| node.spec.votes >= report.status.quorum) {
            Some(crowned) => Request::SetVotes { id: crowned.id, votes: 1 },
            None => {
                let id = if self.rng.bool() { report.status.ring.id.representative } else { other };
                Request::SetVotes { id, votes: report.status.expected_votes }
            }
        }
    }

    /// Adds a spare host, or one that was removed, after a reset.
    fn add(&mut self, asked: NodeId) -> Verdict {
        let Some(report) = self.world.cluster.hosts[asked].report(self.world.now()) else { return Ok(()) };
        let twin = self.twin;
        let is_new =
            |host: &Host| Some(host.id) != twin && !report.nodes.iter().any(|node| node.id == host.id && node.listed);
        let id = self.pick(is_new).unwrap_or(asked);
        let host = &self.world.cluster.hosts[id];
        let spec = host.file.spec(id, &self.world.cluster.network.layout);
        if host.disk.load().is_ok_and(|stored| stored.is_removed()) {
            self.world.apply(Action::Reset(id))?;
        }
        self.world.ask(asked, Request::Add { id, spec })?;
        if self.rng.bool() { self.start(id) } else { Ok(()) }
    }

    /// Forces one side at a time, to the votes that it has.
    fn force(&mut self) -> Verdict {
        let now = self.world.now();
        let stuck =
            self.pick(|host| host.is_up() && !host.is_twin() && host.quorate(now).is_none() && host.disk.is_founded());
        let Some(id) = stuck.filter(|_| self.world.checks.past.force.is_none()) else { return Ok(()) };
        let votes = self.world.cluster.hosts[id].status(now).map_or(1, |status| status.total_votes.max(1));
        self.clients.change_keys();
        self.world.ask(id, Request::SetExpectedVotes { votes, force: true }).map(drop)
    }

    /// This host's file, with an edit or two.
    fn revise(&mut self, own: NodeId) -> Rc<File> {
        let old = self.world.cluster.hosts[own].file.clone();
        let (mut file, timeout) = ((*old).clone(), Duration::from_nanos(self.timeout));
        self.old_files.push(old);
        for _ in 0..self.rng.u32(1..3) {
            let (id, rng, options) = (self.any_host(), &mut self.rng, &mut file.options);
            match rng.u8(..12) {
                0 | 1 => drop(file.votes.insert(id, rng.u32(u32::from(id == own)..4))),
                2 | 3 => {
                    if let Some(listed) = file.listed.as_mut().filter(|_| id != own)
                        && !listed.remove(&id)
                    {
                        listed.insert(id);
                    }
                }
                4 | 5 => options.token_timeout = (timeout * rng.u32(2..7) / 4).max(MIN_TOKEN_TIMEOUT),
                6 => options.stop_grace = timeout * rng.u32(..3) / 2,
                7 => options.tie_breaker = options.tie_breaker.is_none().then(|| draw_tie_breaker(rng, self.founders)),
                8 => options.last_man_standing = options.last_man_standing.is_none().then_some(timeout),
                9 => options.expected_votes = Some(rng.u32(1..=self.founders as u32 + 2)),
                10 => drop(file.priorities.insert(id, rng.u32(..3))),
                _ => match rng.u8(..4) {
                    3 => options.full_mesh ^= true,
                    0 => options.allow_downscale ^= true,
                    1 => options.two_node ^= true,
                    _ => options.wait_for_all = Some(rng.bool()),
                },
            }
        }
        Rc::new(file)
    }

    fn edit_and_restart(&mut self, first: NodeId) -> Verdict {
        let file = self.revise(first);
        self.distribute(first, &file)?;
        let (share, in_turn) = (self.rng.weighted(&[(1, 50), (3, 100)]), self.rng.bool());
        for id in self.own_hosts() {
            if self.rng.percent(share) {
                self.restart(id)?;
                self.pass_timeouts(0, if in_turn { 3 } else { 1 })?;
            }
        }
        Ok(())
    }

    /// Puts a file on one host and some others.
    fn distribute(&mut self, first: NodeId, file: &File) -> Verdict {
        let share = self.rng.weighted(&[(1, 0), (1, 50), (2, 100)]);
        for id in self.own_hosts() {
            let host = &self.world.cluster.hosts[id];
            if (id == first || self.rng.percent(share)) && file.covers(id) {
                let file = File { join_only: host.file.join_only, key: host.file.key.clone(), ..file.clone() };
                self.world.edit(id, Rc::new(file))?;
            }
        }
        Ok(())
    }
}
