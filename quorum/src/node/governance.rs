//! What a host does by itself when a corosync.conf governs it: forcing an edit that the old record cannot pass, and
//! overruling a force on the other side of a split.

use totem::{BootTime, NodeId, RingId, Sighting, Totem};

use super::outbox::Outbox;
use super::outsiders::unreadable_caller;
use super::situation::Situation;
use super::view::RingView;
use crate::RefusalKind::{InProgress, NoQuorum};
use crate::electorate::Electorate;
use crate::host_file::{HostFile, Support};
use crate::record::Record;
use crate::voter_set::VoterSet;
use crate::voter_state::{FileState, FileTerms};
use crate::{Obstacle, Refusal, Reply, RequestId, Settings, describe, governing, tally, timing};

/// What it reads.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub situation: Situation,
    pub view: &'a RingView,
    pub file: &'a HostFile,
    pub totem: &'a Totem<Electorate>,
}

/// A reload that waits for its file to be in force.
struct Waiting {
    id: RequestId,
    changes: Vec<String>,
    gives_up_at: BootTime,
}

/// Whether a ring must pass the running file as well as the record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    /// This run has not had quorum yet.
    SinceStart,
    /// A reload has brought a file that this ring does not pass. `has_asked` is for a ring that is judged by it.
    SinceReload {
        has_asked: bool,
    },
    None,
}

pub struct Governance {
    /// The fingerprint of the running file.
    settings: u64,
    /// What that file would found.
    seed: VoterSet,
    /// A working ring that has not taken the file's edits by then has declined them.
    declined_at: BootTime,
    was_declined: bool,
    demand: Demand,
    /// An operator has said that the nodes which the file waits for are down.
    unblocked: bool,
    commits: bool,
    /// The ring in which the file was last forced, so that a refusal is not repeated.
    forced_in: Option<RingId>,
    waiting: Option<Waiting>,
}

fn fingerprint(file: &Settings) -> u64 {
    totem::fingerprint(&totem::codec::encode(file))
}

impl Governance {
    pub fn new(file: &Settings) -> Self {
        Self {
            settings: fingerprint(file),
            seed: VoterSet::seed(file),
            declined_at: BootTime(0),
            was_declined: false,
            demand: Demand::SinceStart,
            unblocked: false,
            commits: false,
            forced_in: None,
            waiting: None,
        }
    }

    pub fn load(&mut self, file: &Settings, situation: Situation, view: &RingView) {
        // A ring that went on without the votes of the old file, as an operator or an option let it, may go on still.
        let passed_file = self.is_passed_by(view);
        (self.settings, self.seed) = (fingerprint(file), VoterSet::seed(file));
        if self.demand == Demand::None && passed_file && self.seed.listed {
            self.demand = Demand::SinceReload { has_asked: false };
        }
        self.declined_at = situation.now + timing::edit_declined(situation.timeout);
        (self.was_declined, self.forced_in) = (false, None);
    }

    /// An operator has set the expected votes, so the file's no longer count in this run.
    pub fn waive_file(&mut self) {
        self.demand = Demand::None;
    }

    pub fn unblock(&mut self) {
        self.unblocked = self.seed.waits_for_all();
    }

    /// What this host tells the others.
    pub fn state(&mut self, inputs: Inputs<'_>, electorate: &Electorate) -> FileState {
        let Inputs { situation, view, file, totem } = inputs;
        let record = electorate.replica.record();
        if view.passes() && (self.demand == Demand::SinceStart || self.is_passed_by(view)) {
            self.demand = Demand::None;
        }
        self.unblocked &= !view.passes();
        self.commits = situation.can_commit && (situation.adopted || self.commits);
        self.was_declined |= self.commits && situation.quorate && situation.now >= self.declined_at;
        let half_founded = record.filter(|record| !record.rules.founded);
        let edited = file.edits().iter().any(|(_, how)| matches!(how, Support::Running | Support::Signalled))
            || half_founded.is_some_and(|record| record.rules.voter_set.settings() != *file.running());
        // Else a split would apply an edit that the others had refused, with nobody there to see it.
        let has_stopped = |id| matches!(totem.sighting(situation.now, id, electorate), Sighting::Stopped { .. });
        let is_unopposed = || electorate.rules().named().all(|id| view.ring().contains(id) || has_stopped(id));
        FileState {
            settings: self.settings,
            votes: self.seed.votes_of(view.me()),
            demands: match self.demand {
                Demand::SinceStart => Some(electorate.file_terms()),
                Demand::SinceReload { .. } => Some(FileTerms { waits_for_all: false, ..electorate.file_terms() }),
                Demand::None => None,
            },
            edited,
            insists: edited && (!self.was_declined || is_unopposed()),
            may_force: !situation.can_commit && hindrance(inputs, electorate).is_none(),
            commits: self.commits,
            last_write: record.map(Record::last_write).unwrap_or_default(),
        }
    }

    /// Whether these nodes are enough for the file to be forced: all that it lists. One node of a `two_node` pair has
    /// quorum already, so to change the list of nodes it is enough that they have it by the file too. So it is after an
    /// `unblock`.
    fn suffice(&self, view: &RingView, has: impl Fn(NodeId) -> bool) -> bool {
        let is_unblocked = self.unblocked && !view.tally().passes(|_| true);
        let replaces_nodes = view.passes() && self.seed.voters.keys().ne(view.rules().voter_set.voters.keys());
        self.seed.listed
            && (self.seed.voters.keys().all(|id| has(*id)) || is_unblocked || replaces_nodes)
            && self.would_have_quorum(has)
    }

    fn is_passed_by(&self, view: &RingView) -> bool {
        self.would_have_quorum(|id| view.ring().contains(id))
    }

    /// As on corosync, a side loses its quorum once all its members have reloaded a file that gives it none.
    pub fn have_ring_judged_by_file(&mut self, view: &RingView, outbox: &mut Outbox) {
        if self.demand == (Demand::SinceReload { has_asked: false }) && view.passes() {
            self.demand = Demand::SinceReload { has_asked: true };
            outbox.ask_for_new_ring();
        }
    }

    fn would_have_quorum(&self, has: impl Fn(NodeId) -> bool) -> bool {
        tally::Tally::by_id([&self.seed], self.seed.voters.keys().copied().filter(|id| has(*id))).passes(|_| true)
    }

    /// True if this node is to force the file now. The ring's verdict says who is ready, so all decide alike.
    pub fn is_due_to_force(&mut self, inputs: Inputs<'_>, electorate: &Electorate, outbox: &mut Outbox) -> bool {
        let Inputs { situation, view, .. } = inputs;
        let (ring, verdict, me) = (view.ring(), view.verdict(), view.me());
        let Some(own) = electorate.governing.as_ref().filter(|own| own.may_force) else { return false };
        let has_record = electorate.replica.record().is_some() || verdict.version.index > 0;
        if situation.frozen || !has_record || !self.suffice(view, |id| ring.contains(id)) {
            return false;
        }
        // With every voter here, a record that too few of them hold is the only one there is.
        let lacks_copies = matches!(verdict.obstacle, Some(Obstacle::NoState(_) | Obstacle::Restored(_)))
            && electorate.rules().named().all(|id| ring.contains(id));
        let ready = || verdict.ready.iter().filter(|it| it.settings == self.settings);
        if !ready().any(|it| it.id == me && it.insists == own.insists) {
            let insists = |id| inputs.totem.voter_state_of(id).and_then(|it| it.governing).is_some_and(|it| it.insists);
            if lacks_copies || own.insists || ready().any(|it| it.insists) || ring.ids().any(insists) {
                outbox.ask_for_new_ring();
            }
            return false;
        }
        let is_ready = |id| ready().any(|it| it.id == id) || ring.member(id).is_some_and(|it| it.witness);
        let is_source = ready().find(|it| it.id == verdict.source && !self.is_witness(it.id));
        let forcer = is_source.or_else(|| ready().find(|it| !self.is_witness(it.id)));
        // Only the holder of the record knows who its voters are.
        ((lacks_copies && verdict.source == me) || ready().any(|it| it.insists))
            && !matches!(verdict.obstacle, Some(Obstacle::SickDisks(_)))
            && self.suffice(view, is_ready)
            && (self.unblocked || forcer.is_some_and(|it| it.id == me))
            && self.forced_in.replace(ring.id) != Some(ring.id)
    }

    fn is_witness(&self, id: NodeId) -> bool {
        self.seed.voters.get(&id).is_some_and(|voter| voter.spec.witness)
    }

    /// Answers a reload that this ring cannot commit, or with `None` has it wait for the force.
    pub fn start_reload(
        &mut self,
        id: RequestId,
        changes: Vec<String>,
        inputs: Inputs<'_>,
    ) -> Result<Option<Reply>, Refusal> {
        let here = |id| inputs.view.ring().contains(id);
        if !self.would_have_quorum(here) {
            let note = "the file is loaded, and applies when enough of its nodes are here to have quorum";
            return Ok(Some(Reply::Done(vec![note.to_owned()])));
        }
        if !self.suffice(inputs.view, here) {
            return Err(NoQuorum.because(format!(
                "this side cannot commit a change, so the file applies only when all its nodes run with it, and node \
                 {} is absent; if that one is down, `corosync-quorumtool -e` lets this side go on without it",
                describe::list(self.seed.voters.keys().filter(|id| !here(**id)))
            )));
        }
        if self.waiting.is_some() {
            return Err(InProgress.because("in progress: a reload is being applied already"));
        }
        self.waiting = Some(Waiting { id, changes, gives_up_at: inputs.situation.request_deadline() });
        Ok(None)
    }

    pub fn answer_reload(&mut self, inputs: Inputs<'_>, electorate: &Electorate, outbox: &mut Outbox) {
        let (Some(waiting), situation) = (&mut self.waiting, inputs.situation) else { return };
        let is_in_force = electorate.replica.is_committed()
            && electorate.rules().next.is_none()
            && electorate.rules().voter_set.settings() == *inputs.file.running();
        let answer = if situation.quorate && is_in_force {
            Ok(Reply::Done(std::mem::take(&mut waiting.changes)))
        } else if situation.now >= waiting.gives_up_at || situation.withdrawn {
            let cause =
                hindrance(inputs, electorate).unwrap_or_else(|| "some of its nodes run with another".to_owned());
            Err(NoQuorum.because(format!("the file is loaded, but not in force, because {cause}")))
        } else {
            return;
        };
        outbox.answer(waiting.id, answer);
        self.waiting = None;
    }

    pub fn deadline(&self) -> BootTime {
        self.waiting.as_ref().map_or(BootTime::NEVER, |waiting| waiting.gives_up_at)
    }
}

/// Why this host may not force itself into quorum just now.
pub fn hindrance(inputs: Inputs<'_>, electorate: &Electorate) -> Option<String> {
    let (now, totem) = (inputs.situation.now, inputs.totem);
    let may_have_quorum = |id: &NodeId| match totem.sighting(now, *id, electorate) {
        _ if totem.is_called_by(now, *id) => true,
        Sighting::Reached { quorate: true, .. }
        | Sighting::CutFrom(_)
        | Sighting::OneWay
        | Sighting::Lossy
        | Sighting::BackingOff { .. } => true,
        // It is about to join, unless the rules keep it out.
        Sighting::Reached { quorate: false, .. } => {
            totem.voter_state_of(*id).is_none_or(|state| electorate.objection_to(*id, state).is_none())
        }
        Sighting::NeverHeard
        | Sighting::NoAddress
        | Sighting::Stopped { .. }
        | Sighting::Silent { .. }
        | Sighting::Rejected(_) => false,
    };
    let heard = totem.contacts().filter(|id| !inputs.view.ring().contains(*id)).find(may_have_quorum);
    if let Some(id) = heard.or_else(|| unreadable_caller(now, electorate.rules(), totem)) {
        return Some(format!("node {id} is running outside this ring, and may have quorum"));
    }
    let listens = electorate.listening.is_unfinished() || now < electorate.restart_wait_until;
    listens.then(|| "this node is still listening for a cluster that runs without it".to_owned())
}

/// For the representative of a working ring: a node whose force its record is to overrule, and the marks that do so.
pub fn overruling_marks(inputs: Inputs<'_>, electorate: &mut Electorate) -> Option<(NodeId, Vec<u64>)> {
    let (rules, totem) = (electorate.rules().clone(), inputs.totem);
    for id in totem.contacts().filter(|id| !inputs.view.ring().contains(*id)) {
        let Some(peer) = totem.voter_state_of(id).filter(|peer| governing::is_forced_apart(peer, &rules)) else {
            continue;
        };
        if !matches!(totem.sighting(inputs.situation.now, id, electorate), Sighting::Reached { .. }) {
            continue;
        }
        match electorate.rules_of(peer) {
            None => electorate.wanted_rules = electorate.wanted_rules.or(Some((id, peer.rules))),
            Some(theirs) if governing::must_yield(peer, theirs, electorate.replica.record()?) => {
                return Some((id, governing::overruling_marks(&rules, peer, &mut electorate.rng)));
            }
            Some(_) => {}
        }
    }
    None
}
