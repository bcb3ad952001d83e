//! Giving quorum to a ring whose majority is lost for good: by `expected-votes --force`, or as corosync would.

use totem::{BootTime, NodeId, Route};

use crate::RefusalKind::{InProgress, Invalid, NoQuorum, Unknown, WouldLoseQuorum};
use crate::electorate::Electorate;
use crate::message::{Edit, RingMessage};
use crate::node::outbox::Outbox;
use crate::node::situation::Situation;
use crate::node::view::RingView;
use crate::rules::Rules;
use crate::version::RecordVersion;
use crate::{Refusal, Reply, RequestId, Settings, describe, edit, governing, tally, timing};

enum Stage {
    /// Waiting for the ring to settle, and for the newest record in it.
    Fetching { fetch_at: BootTime },
    /// The record is rewritten with these changes, and waits for a ring to commit it.
    Rewritten(Vec<String>),
}

pub enum Aim {
    /// `quorumctl expected-votes --force`.
    Votes(u32),
    /// `corosync-quorumtool -e`.
    VotesByTool(u32),
    /// A corosync.conf that the old record cannot pass.
    File(Box<Settings>),
}

struct Pending {
    /// `None` if nobody asked for it.
    id: Option<RequestId>,
    aim: Aim,
    stage: Stage,
    gives_up_at: BootTime,
}

/// What the node must do for it.
pub enum Action {
    /// Quorum came back by itself, so this is an ordinary change.
    Submit(RequestId, Edit),
    /// Give this node's record these rules and this version, and have the next ring judged by it.
    Rewrite { version: RecordVersion, rules: Rules, changes: Vec<String> },
}

#[derive(Default)]
pub struct Force {
    pending: Option<Pending>,
}

impl Force {
    pub fn start(&mut self, id: RequestId, votes: u32, confirmed: bool, situation: Situation) -> Result<(), Refusal> {
        if !confirmed {
            return Err(NoQuorum.because(format!(
                "this node has no quorum, so the absent nodes may be running with it. Giving this side quorum too would be \
                 a split brain, and whatever they committed since would be lost. Only if they are powered off or fenced, \
                 run `quorumctl expected-votes {votes} --force`"
            )));
        }
        self.begin(Some(id), Aim::Votes(votes), situation)
    }

    pub fn begin(&mut self, id: Option<RequestId>, aim: Aim, situation: Situation) -> Result<(), Refusal> {
        if self.is_pending() {
            return Err(InProgress.because("in progress: force is being applied already"));
        }
        let stage = Stage::Fetching { fetch_at: situation.now };
        self.pending = Some(Pending { id, aim, stage, gives_up_at: situation.request_deadline() });
        Ok(())
    }

    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub fn is_by_file(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| matches!(pending.aim, Aim::File(_)))
    }

    /// `hindrance` holds up every force but the operator's own.
    pub fn tend(
        &mut self,
        situation: Situation,
        view: &RingView,
        was_reset: bool,
        hindrance: Option<String>,
        electorate: &mut Electorate,
        outbox: &mut Outbox,
    ) -> Option<Action> {
        let Pending { id, aim, stage, gives_up_at } = self.pending.as_mut()?;
        let (id, now) = (*id, situation.now);
        let hindrance = hindrance.filter(|_| !matches!(aim, Aim::Votes(_)));
        let (have, verdict) = (electorate.replica.version(), view.verdict());
        let commits =
            situation.quorate && situation.can_commit && situation.adopted && electorate.replica.is_committed();
        let too_late = now >= *gives_up_at || situation.withdrawn;
        let answer = match stage {
            Stage::Fetching { .. } if commits => {
                let Pending { aim: Aim::Votes(votes) | Aim::VotesByTool(votes), .. } = self.pending.take()? else {
                    return None;
                };
                return Some(Action::Submit(id?, Edit::ExpectedVotes(votes)));
            }
            Stage::Fetching { .. } if too_late => Err(NoQuorum.because(match hindrance {
                Some(cause) => format!("nothing was forced, because {cause}"),
                None => "the ring did not settle, so nothing was forced; try again".to_owned(),
            })),
            Stage::Fetching { fetch_at } if hindrance.is_some() => {
                *fetch_at = now + timing::refetch_record(situation.timeout);
                return None;
            }
            Stage::Fetching { .. } if !situation.can_commit && !situation.frozen && have >= verdict.version => {
                match forced_rules(aim, view, was_reset, electorate) {
                    Ok((rules, changes)) => {
                        *stage = Stage::Rewritten(changes.clone());
                        let (epoch, index) = (rules.forced.len() as u32, have.index.saturating_add(1));
                        return Some(Action::Rewrite {
                            version: RecordVersion { epoch, index, by: None, ..have },
                            rules,
                            changes,
                        });
                    }
                    Err(refusal) => Err(refusal),
                }
            }
            Stage::Fetching { fetch_at } => {
                if now >= *fetch_at {
                    *fetch_at = now + timing::refetch_record(situation.timeout);
                    if !view.passes() && have < verdict.version {
                        let fetch = RingMessage::Fetch { have };
                        outbox.send_in_ring(view.ring().id, vec![verdict.source], Route::AllLinks, fetch);
                    }
                }
                return None;
            }
            Stage::Rewritten(changes) if commits => Ok(Reply::Done(std::mem::take(changes))),
            Stage::Rewritten(_) if too_late => {
                Err(Unknown.because("the record was forced, but this node has no quorum yet; see `quorumctl why`"))
            }
            Stage::Rewritten(_) => return None,
        };
        self.pending = None;
        match (id, answer) {
            (Some(id), answer) => outbox.answer(id, answer),
            (None, Err(refusal)) => outbox.warn(format!("the file's edit cannot be forced: {refusal}")),
            (None, Ok(_)) => {}
        }
        None
    }

    pub fn deadline(&self) -> BootTime {
        self.pending.as_ref().map_or(BootTime::NEVER, |pending| match pending.stage {
            Stage::Fetching { fetch_at } => pending.gives_up_at.min(fetch_at),
            Stage::Rewritten(_) => pending.gives_up_at,
        })
    }
}

/// The rules of the next epoch, under which this ring has quorum, and what they change.
fn forced_rules(
    aim: &Aim,
    view: &RingView,
    was_reset: bool,
    electorate: &mut Electorate,
) -> Result<(Rules, Vec<String>), Refusal> {
    let (ring, old, stateless) = (view.ring(), electorate.rules().clone(), &view.verdict().stateless);
    if !old.founded && (electorate.joins_only() || was_reset || electorate.heard().is_some()) {
        return Err(Invalid.because(
            "no node here has the cluster's state, so there is nothing to force; use force on a host that has it, or if \
             none is left, `quorumctl found` to begin an empty cluster",
        ));
    }
    // Whoever else lacks the record gets it, and its vote, from the forced ring.
    let holds_record = |id: NodeId| ring.contains(id) && !stateless.contains(&id) && !view.is_newcomer(id);
    let here = |id: NodeId| id == view.me() || (old.founded && holds_record(id));
    let mut voter_set = old.next.clone().unwrap_or_else(|| old.voter_set.clone());
    voter_set.voters.iter_mut().for_each(|(id, voter)| voter.suspended &= !here(*id));
    let votes = match aim {
        Aim::Votes(votes) | Aim::VotesByTool(votes) => {
            edit::set_expected_votes(&mut voter_set, *votes, here)?;
            *votes
        }
        Aim::File(file) => {
            voter_set = edit::with_settings(&voter_set, file, |_| false);
            voter_set.voters.iter_mut().for_each(|(id, voter)| voter.suspended = !here(*id));
            voter_set.fit_seats_to_options();
            voter_set.expected_votes()
        }
    };
    let present = ring.ids().filter_map(|id| voter_set.voters.get(&id)).map(|voter| voter.spec.votes).sum::<u32>();
    if matches!(aim, Aim::VotesByTool(_)) && electorate.file_terms().waits_for_all && present < votes {
        return Err(WouldLoseQuorum
            .because(format!("under wait_for_all, expected votes must be {present}, the votes that are here")));
    }
    voter_set.place_tie_breaker(here);
    view.verdict().unbound.iter().filter(|(id, _)| here(*id)).for_each(|(id, disk)| voter_set.bind(*id, *disk));
    voter_set.bind(view.me(), electorate.disk());
    if !tally::suffice(&voter_set, ring.ids().filter(|id| here(*id))) {
        let have: u32 = ring.ids().filter(|id| here(*id)).map(|id| voter_set.votes_of(id)).sum();
        return Err(WouldLoseQuorum.because(format!(
            "the nodes here that hold the record have {have} votes, too few of {votes}; force expected votes of {}",
            have.max(1)
        )));
    }
    let mut changes = describe::changes(&old.voter_set, &voter_set);
    changes
        .extend((!old.founded).then(|| "a new, empty cluster is founded, since no node here has a record".to_owned()));
    let (mark, cluster) = (electorate.rng.u64(1..), electorate.rng.u64(1..));
    let mark = if matches!(aim, Aim::Votes(_)) { mark } else { governing::yielding_mark(mark) };
    let rules = old.edited(|rules| {
        rules.next = Some(voter_set);
        rules.finish_change(ring);
        rules.forced.push(mark);
        rules.cluster = if rules.cluster == 0 { cluster } else { rules.cluster };
        rules.founded = true;
    });
    Ok((rules, changes))
}
