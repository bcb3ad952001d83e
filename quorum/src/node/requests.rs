//! Clients' requests: checking each, and answering those that wait on this node alone.

use std::collections::VecDeque;
use std::time::Duration;

use totem::{BootTime, NodeId};

use super::force::Forcing;
use super::{Node, Phase};
use crate::RefusalKind::{Busy, InProgress, Invalid, NoQuorum, Unknown, WouldLoseQuorum};
use crate::message::{Edit, Work};
use crate::roll::Roll;
use crate::{Answer, Event, Refusal, Reply, Request, RequestId, Settings, describe, writes};

const MAX_WAITING_READS: usize = 16_384;

pub struct Read {
    pub id: RequestId,
    /// `None` lists all.
    key: Option<String>,
}

#[derive(Default)]
pub struct Waiting {
    /// For the commit of a step that touches what they read.
    reads: VecDeque<(Read, BootTime)>,
    /// For the disk to hold this wish to leave, or to stay.
    wish: Option<(RequestId, bool, BootTime)>,
    /// For a leader other than this.
    step_down: Option<(RequestId, NodeId, BootTime)>,
    pub force: Option<Forcing>,
}

impl Waiting {
    pub fn is_forcing(&self) -> bool {
        self.force.is_some()
    }

    pub fn deadline(&self) -> BootTime {
        let times = [
            self.reads.front().map(|(_, at)| *at),
            self.wish.map(|(.., at)| at),
            self.step_down.map(|(.., at)| at),
            self.force.as_ref().map(Forcing::deadline),
        ];
        times.into_iter().flatten().min().unwrap_or(BootTime::NEVER)
    }
}

fn no_quorum() -> Refusal {
    NoQuorum.because("this node has no quorum; `quorumctl why` says why")
}

impl Node {
    pub fn handle_request(&mut self, now: BootTime, id: RequestId, request: Request) {
        self.input(now, |node| {
            if let Some(answer) = node.start_request(now, id, request).transpose() {
                node.answer(id, answer);
            }
        });
    }

    pub(super) fn answer(&mut self, request: RequestId, answer: Answer) {
        self.events.push_back(Event::Answer { request, answer });
    }

    /// How long a request may wait: time for a failover or two, and for a slow disk.
    pub(super) fn patience(&self) -> Duration {
        (self.totem.timeout() + self.view.rules.roll.terms().grace()) * 4 + Duration::from_secs(2)
    }

    /// `None` if the answer comes later.
    fn start_request(&mut self, now: BootTime, id: RequestId, request: Request) -> Result<Option<Reply>, Refusal> {
        if self.phase == Phase::Ended {
            return Err(NoQuorum.because("the daemon is stopping"));
        }
        let edit = match request {
            Request::Get { key, stale } => return self.start_read(now, Read { id, key: Some(key) }, stale),
            Request::List { stale } => return self.start_read(now, Read { id, key: None }, stale),
            Request::Write(write) => {
                writes::check_size(&write)?;
                return self.start_work(now, id, Work::Writes(vec![write]));
            }
            Request::RotateKey(key) => return self.start_work(now, id, Work::RotateKey(key)),
            Request::Leave => return self.start_wish(now, id, true),
            Request::CancelLeave => return self.start_wish(now, id, false),
            Request::StepDown => return self.start_step_down(now, id),
            Request::Unblock => {
                let was = std::mem::replace(&mut self.electorate.unblocked, true);
                self.totem.reconsider(now);
                let line =
                    (!was && self.view.rules.roll.waits_for_all()).then(|| "no longer waiting for all".to_owned());
                return Ok(Some(Reply::Done(line.into_iter().collect())));
            }
            Request::Reload { settings, dry_run, by_signal } => {
                return self.start_reload(now, id, settings, dry_run, by_signal);
            }
            Request::SetExpectedVotes { votes, force } if !self.is_quorate(now) || (force && !self.can_commit()) => {
                return self.start_force(now, id, votes, force);
            }
            Request::SetExpectedVotes { votes, .. } => Edit::ExpectedVotes(votes),
            Request::Add { id, spec } => Edit::Add { id, spec },
            Request::SetVotes { id, votes } => Edit::Votes { id, votes },
            Request::Remove { id } => {
                let rules = &self.view.rules;
                if rules.counts_on(id) && rules.next.as_ref().is_some_and(|next| !next.voters.contains_key(&id)) {
                    return Err(InProgress.because(format!("in progress: node {id} is being removed already")));
                }
                Edit::Remove { id }
            }
        };
        self.start_work(now, id, Work::Edit(edit))
    }

    /// Refuses what cannot be committed just now.
    pub(super) fn check_changeable(&self, now: BootTime) -> Result<(), Refusal> {
        if !self.is_quorate(now) {
            return Err(no_quorum());
        }
        if !self.can_commit() {
            return Err(
                NoQuorum.because("under two_node this needs both nodes, since the other may be running on its own; if it is gone for good, \
                 run `quorumctl expected-votes 1 --force`")
            );
        }
        Ok(())
    }

    pub(super) fn start_work(&mut self, now: BootTime, id: RequestId, work: Work) -> Result<Option<Reply>, Refusal> {
        self.check_changeable(now)?;
        self.submit(id, work);
        Ok(None)
    }

    fn start_read(&mut self, now: BootTime, read: Read, stale: bool) -> Result<Option<Reply>, Refusal> {
        if !stale && !self.is_quorate(now) {
            return Err(NoQuorum
                .because("this node has no quorum, so its copy may be old; ask for a stale read to see it anyway"));
        }
        let witness = self.totem.me().witness;
        // No step commits before every full member has applied it, so a copy with nothing in doubt is the newest.
        if stale || (!witness && self.has_adopted() && !self.electorate.replica.is_in_doubt(read.key.as_deref())) {
            return Ok(Some(self.read(read.key.as_deref())));
        }
        self.check_changeable(now)?;
        if witness {
            self.read_after_barrier(read);
        } else if self.waiting.reads.len() < MAX_WAITING_READS {
            self.waiting.reads.push_back((read, now + self.patience()));
        } else {
            return Err(Busy.because("too many reads are waiting; try again"));
        }
        Ok(None)
    }

    fn read(&self, key: Option<&str>) -> Reply {
        let attrs = self.electorate.replica.record().map(|record| &record.attrs);
        match key {
            Some(key) => Reply::Attr(attrs.and_then(|attrs| attrs.get(key)).cloned()),
            None => Reply::Attrs(attrs.cloned().unwrap_or_default()),
        }
    }

    pub(super) fn answer_read(&mut self, read: Read) {
        self.answer(read.id, Ok(self.read(read.key.as_deref())));
    }

    /// To be called while the record is committed.
    pub(super) fn answer_reads(&mut self) {
        while let Some((read, _)) = self.waiting.reads.pop_front() {
            self.answer_read(read);
        }
    }

    fn start_reload(
        &mut self,
        now: BootTime,
        id: RequestId,
        file: Settings,
        dry_run: bool,
        by_signal: bool,
    ) -> Result<Option<Reply>, Refusal> {
        let (has_record, quorate) = (self.electorate.replica.record().is_some(), self.is_quorate(now));
        let edit = Edit::Reload { base: Box::new(self.saver.base().clone()), file: Box::new(file.clone()), by_signal };
        let roll = if has_record { self.edited_roll(&edit) } else { Ok(Roll::seed(&file)) };
        // A refused file leaves all as it was. Without quorum its addresses may be the way to get it back.
        let changes = match roll {
            Ok(roll) => describe::changes(&self.view.rules.roll, &roll),
            Err(refusal) if refusal.kind == WouldLoseQuorum && !quorate => Vec::new(),
            Err(refusal) => return Err(refusal),
        };
        if has_record && quorate && !changes.is_empty() {
            self.check_changeable(now)?;
        }
        if !dry_run {
            self.electorate.set_file(&file);
            self.config.settings = file;
            self.rules_changed(now);
            if !has_record || self.electorate.replica.is_committed() {
                self.follow_record_with_base();
            }
            self.totem.reconsider(now);
        }
        if has_record && !quorate {
            return Err(NoQuorum.because(
                "this node has no quorum, so the file was not applied to the cluster; only the addresses in it are in use",
            ));
        }
        if dry_run || !has_record || changes.is_empty() {
            return Ok(Some(Reply::Done(changes)));
        }
        self.start_work(now, id, Work::Edit(edit))
    }

    fn start_wish(&mut self, now: BootTime, id: RequestId, leaving: bool) -> Result<Option<Reply>, Refusal> {
        let (rules, me) = (self.electorate.rules(), self.config.id);
        let under_way = rules.next.as_ref().map_or(rules.removed.contains(&me), |next| !next.voters.contains_key(&me));
        if self.waiting.wish.is_some() || (leaving && self.saver.local.leaving) || (under_way && rules.counts_on(me)) {
            return Err(InProgress.because(match leaving {
                true => "in progress: this node is leaving already",
                false => "in progress: it is too late to cancel; add this node again once it has left",
            }));
        }
        if leaving && !(rules.founded && rules.counts_on(me)) {
            return Err(Invalid
                .because("this node is not yet a voter of a cluster; stop it, and `quorumctl remove` it elsewhere"));
        }
        if leaving && !rules.roll.has_voter_besides(me) {
            return Err(Invalid.because("the last voter cannot leave; to end the cluster, stop this node"));
        }
        if leaving == self.saver.local.leaving {
            return Ok(Some(Reply::Done(Vec::new())));
        }
        self.saver.local.leaving = leaving;
        self.waiting.wish = Some((id, leaving, now + self.patience()));
        Ok(None)
    }

    fn start_step_down(&mut self, now: BootTime, id: RequestId) -> Result<Option<Reply>, Refusal> {
        let ring = &self.view.ring;
        let leader = ring.leader.filter(|_| self.is_quorate(now)).ok_or_else(no_quorum)?;
        if self.waiting.step_down.is_some() {
            return Err(InProgress.because("in progress: the leader is stepping down already"));
        }
        if !ring
            .members
            .iter()
            .any(|it| it.id != leader && !it.witness && self.view.rules.roll.voters.contains_key(&it.id))
        {
            return Err(Invalid.because(format!("no node but {leader} is here that could lead")));
        }
        self.waiting.step_down = Some((id, leader, now + self.patience()));
        self.electorate.deposes = Some(leader);
        Ok(None)
    }

    pub(super) fn tend_requests(&mut self, now: BootTime) {
        self.tend_submissions(now);
        self.tend_force(now);
        let (quorate, ending) = (self.is_quorate(now), self.is_withdrawn());
        while let Some((read, _)) = self.waiting.reads.pop_front_if(|(_, at)| !quorate || now >= *at) {
            let slow =
                || NoQuorum.because("too few nodes have stored the last change; ask for a stale read to see it anyway");
            self.answer(read.id, Err(if quorate { slow() } else { no_quorum() }));
        }
        if let Some((id, leaving, gives_up_at)) = self.waiting.wish {
            let on_disk = self.saver.on_disk().local;
            let stored = on_disk.leaving == leaving || (leaving && self.saver.local.removed);
            if stored || ending || now >= gives_up_at {
                self.waiting.wish = None;
                let line = if leaving { "this node will leave" } else { "this node stays" };
                let unstored = || Unknown.because("the wish is in force but not on disk, so a restart may lose it");
                self.answer(id, if stored { Ok(Reply::Done(vec![line.to_owned()])) } else { Err(unstored()) });
            }
        }
        if let Some((id, old, gives_up_at)) = self.waiting.step_down {
            let new = self.view.ring.leader.filter(|new| *new != old && quorate);
            if new.is_none() && !ending && now < gives_up_at && self.view.passes() {
                let alone = !self.view.ring.members.iter().any(|it| it.id != old && !it.witness);
                if self.view.ring.leader == Some(old) && !alone {
                    self.totem.ask_for_new_ring(now, &self.electorate);
                }
                return;
            }
            (self.waiting.step_down, self.electorate.deposes) = (None, None);
            let done = new.map(|new| Reply::Done(vec![format!("leader: {old} -> {new}")]));
            self.answer(
                id,
                done.ok_or_else(|| Unknown.because("no other node has taken over yet; see `quorumctl status`")),
            );
        }
    }
}
