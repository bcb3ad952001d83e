//! Totem's `Policy`: this node's voter state, and its answers about possible rings.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use totem::{Assessment, BootTime, Member, NodeId, Policy, Ring};

use crate::amendment::Amendment;
use crate::disk::DiskId;
use crate::high_water::HighWater;
use crate::listening::Listening;
use crate::message::Message;
use crate::replica::Replica;
use crate::rules::Rules;
use crate::stored::Local;
use crate::version::RecordVersion;
use crate::voter_set::VoterSet;
use crate::voter_state::{self, Ballot, FileState, FileTerms, IdRun, Permit, Ready, Verdict, VoterState};
use crate::{Absence, Config, Obstacle, Settings, founding, governing, judge, timing};

const FOREIGN_RULES_KEPT: usize = 4;

pub struct Electorate {
    me: NodeId,
    pub replica: Replica,
    seed: Rules,
    file: FileTerms,
    own_votes: u32,
    /// The nodes in the file that no founded record here knows.
    unrecorded: Vec<IdRun>,
    disk: DiskId,
    feature_level: u32,
    pub listening: Listening,
    /// Until then this node may be bound by promises of an earlier run.
    pub restart_wait_until: BootTime,
    pub unblocked: bool,
    pub stopping: bool,
    /// Set if a corosync.conf governs this host.
    pub governing: Option<FileState>,
    pub leader: Option<(u64, NodeId)>,
    pub deposes: Option<NodeId>,
    /// When local holders of leadership will have stopped, at the latest.
    pub leader_holders_stop_by: BootTime,
    /// The installed ring, if it passes.
    pub passing_ring: Option<Arc<Ring>>,
    /// Peers' rules, fetched to judge by and never adopted (G5).
    foreign_rules: VecDeque<Rules>,
    /// The marks that came with the last of them.
    foreign_high_water: HighWater,
    /// Rules that a judgement is waiting for, and who holds them.
    pub wanted_rules: Option<(NodeId, u64)>,
    /// Removed nodes that came asking.
    pub removed_callers: Vec<NodeId>,
    pub rng: fastrand::Rng,
}

impl fmt::Debug for Electorate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.voter_state(BootTime::NEVER).fmt(f)
    }
}

/// The nodes that belong in one ring with this one, and the rules that would judge it.
struct EligibleSet<'a, 'b> {
    ballots: Vec<&'a Ballot<'b>>,
    source: &'a Ballot<'b>,
    rules: Rules,
    provisional: bool,
}

impl EligibleSet<'_, '_> {
    fn refused(&self, all: &[Ballot<'_>]) -> Vec<NodeId> {
        let seated = |id: &NodeId| self.ballots.binary_search_by_key(id, |ballot| ballot.id).is_ok();
        all.iter().map(|ballot| ballot.id).filter(|id| !seated(id)).collect()
    }
}

fn file_terms(voter_set: &VoterSet, join_only: bool, permit: Permit, was_reset: bool) -> FileTerms {
    let all = if voter_set.listed { voter_set.named_votes() } else { voter_set.expected_votes() };
    FileTerms {
        join_only,
        threshold: voter_set.threshold(),
        all,
        waits_for_all: voter_set.waits_for_all(),
        permit,
        was_reset,
        listed: voter_set.listed,
    }
}

/// Whether a voter state's record is an ancestor of these rules, or at least was not forced apart from them.
fn is_of_lineage(rules: &Rules, voter_state: &VoterState) -> bool {
    (voter_state.version.epoch as usize)
        .checked_sub(1)
        .is_none_or(|last| rules.forced.iter().skip(last).any(|mark| *mark == voter_state.fork))
}

impl Electorate {
    pub fn new(
        now: BootTime,
        config: &Config,
        local: &Local,
        replica: Replica,
        restart_wait_until: BootTime,
        seed: u64,
    ) -> Self {
        let voter_set = VoterSet::seed(&config.settings);
        Self {
            me: config.id,
            replica,
            file: file_terms(&voter_set, config.join_only, local.permit, local.was_reset),
            unrecorded: Vec::new(),
            disk: local.disk,
            feature_level: config.feature_level,
            listening: Listening::new(now, timing::listening(voter_set.options.token_timeout)),
            own_votes: voter_set.votes_of(config.id),
            seed: Rules::seed(voter_set),
            restart_wait_until,
            unblocked: false,
            stopping: false,
            governing: None,
            leader: None,
            deposes: None,
            leader_holders_stop_by: BootTime(0),
            passing_ring: None,
            foreign_high_water: HighWater::default(),
            foreign_rules: VecDeque::new(),
            wanted_rules: None,
            removed_callers: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn set_file(&mut self, settings: &Settings) {
        let voter_set = VoterSet::seed(settings);
        let FileTerms { join_only, permit, was_reset, .. } = self.file;
        (self.file, self.own_votes) =
            (file_terms(&voter_set, join_only, permit, was_reset), voter_set.votes_of(self.me));
        self.seed = Rules::seed(voter_set);
    }

    /// To be called when the file or the record's rules have changed.
    pub fn compare_file_with_record(&mut self) {
        let rules = self.rules();
        let known = |id: &NodeId| rules.founded && (rules.counts_on(*id) || rules.removed.contains(id));
        let unknown: Vec<NodeId> = self.seed.voter_set.voters.keys().copied().filter(|id| !known(id)).collect();
        self.unrecorded = IdRun::of(&unknown);
    }

    pub fn file_terms(&self) -> FileTerms {
        self.file
    }

    /// For this run, as an operator has said that the other nodes are down. A host that was reset still only joins.
    pub fn permit_after_listening(&mut self) {
        if self.file.permit == Permit::None && !self.file.was_reset {
            self.file.permit = Permit::AfterListening;
        }
    }

    pub fn grant_permit(&mut self) {
        self.file.permit = Permit::AtOnce;
    }

    pub fn disk(&self) -> DiskId {
        self.disk
    }

    /// A founded record that this node must not go against: any while it is blank, otherwise a newer one.
    pub fn heard(&self) -> Option<(RecordVersion, NodeId)> {
        self.listening.newest_heard().filter(|(version, _)| !self.rules().founded || *version > self.replica.version())
    }

    /// What keeps a ring of this node alone from passing. None is installed until it would pass.
    pub fn obstacle_alone(&self, now: BootTime, me: Member) -> Option<Obstacle> {
        let voter_state = self.voter_state(now);
        let ballot = Ballot {
            id: me.id,
            incarnation: me.incarnation,
            witness: me.witness,
            durable: true,
            voter_state: &voter_state,
        };
        judge::obstacle(self.rules(), &[&ballot], &[])
    }

    /// The record's rules, or before there is one the file's.
    pub fn rules(&self) -> &Rules {
        self.replica.record().map_or(&self.seed, |record| &record.rules)
    }

    pub fn joins_only(&self) -> bool {
        self.file.join_only
    }

    pub fn learn_rules(&mut self, rules: Rules, high_water: HighWater) {
        self.foreign_high_water = high_water;
        self.foreign_rules.retain(|known| known.fingerprint != rules.fingerprint);
        self.foreign_rules.push_front(rules);
        self.foreign_rules.truncate(FOREIGN_RULES_KEPT);
    }

    fn known_rules(&self) -> impl Iterator<Item = &Rules> {
        [self.rules(), &self.seed].into_iter().chain(&self.foreign_rules)
    }

    pub fn rules_of(&self, voter_state: &VoterState) -> Option<&Rules> {
        self.known_rules().find(|rules| rules.fingerprint == voter_state.rules)
    }

    /// Why a node that this one reaches is kept out of its ring, if the rules are the cause.
    pub fn objection_to(&self, id: NodeId, voter_state: &VoterState) -> Option<Absence> {
        let rules = self.rules();
        let newer = self.rules_of(voter_state).filter(|_| voter_state.version > self.replica.version());
        let own = self.voter_state(BootTime::NEVER);
        if rules.founded && voter_state.founded && voter_state.cluster != rules.cluster {
            Some(Absence::FoundedApart)
        } else if voter_state.needed_level > self.feature_level || voter_state.feature_level < rules.feature_level {
            Some(Absence::OtherFeatureLevel)
        } else if newer
            .map_or(voter_state.version.epoch <= own.version.epoch && !is_of_lineage(rules, voter_state), |newer| {
                !is_of_lineage(newer, &own)
            })
        {
            Some(Absence::ForcedApart)
        } else if newer.unwrap_or(rules).admits(id, voter_state.votes) {
            None
        } else {
            Some(if rules.removed.contains(&id) { Absence::Removed } else { Absence::NotListed })
        }
    }

    /// Whether the newest rules heard of shut this node out.
    pub fn is_shut_out(&self) -> bool {
        let own = self.rules();
        let binding = |rules: &&Rules| rules.founded && (!own.founded || rules.cluster == own.cluster);
        self.foreign_rules.front().filter(binding).is_some_and(|rules| !rules.admits(self.me, self.own_votes))
    }

    /// `None` until the newest record's high-water marks are here, if they matter. What a member of this node's ring
    /// last said may be older than its mark, so it is held against it only if the voter states are `fresh`.
    fn obstacle(&mut self, eligible: &EligibleSet<'_, '_>, fresh: bool) -> Option<Option<Obstacle>> {
        let (EligibleSet { ballots, rules, source, .. }, highest) = (eligible, eligible.source.voter_state.high_water);
        let is_member = |ballot: &Ballot<'_>| {
            let member = self.passing_ring.as_ref().and_then(|ring| ring.member(ballot.id));
            ballot.id != self.me && member.is_some_and(|it| it.incarnation == ballot.incarnation)
        };
        let mut behind: Vec<&Ballot<'_>> = ballots
            .iter()
            .copied()
            .filter(|it| it.voter_state.version < highest && (fresh || !is_member(it)))
            .collect();
        let own = self.replica.record().map(|record| &record.high_water);
        let marks = own.into_iter().chain([&self.foreign_high_water]).find(|marks| marks.highest() == highest);
        behind.retain(|it| marks.is_none_or(|marks| it.voter_state.version < marks.of(it.id)));
        let obstacle = judge::obstacle(rules, ballots, &Vec::from_iter(behind.iter().map(|it| it.id)));
        if marks.is_none() && obstacle.is_some() && obstacle != judge::obstacle(rules, ballots, &[]) {
            self.wanted_rules = Some((source.id, source.voter_state.rules));
            return None;
        }
        Some(obstacle)
    }

    fn eligible<'a, 'b>(&mut self, all: &'a [Ballot<'b>]) -> Option<EligibleSet<'a, 'b>> {
        let own = all.iter().find(|ballot| ballot.id == self.me)?;
        let mut ballots: Vec<&Ballot<'b>> = all.iter().collect();
        let mut provisional = false;
        let in_vain = governing::founded_in_vain(own, all);
        let is_founded = |ballot: &Ballot<'_>| ballot.voter_state.founded && !in_vain.contains(&ballot.id);
        // An unfinished founding yields to a finished one, and among files the most demanding seeds the record.
        let age = |ballot: &&'a Ballot<'b>| {
            let file = ballot.voter_state.file.map(|file| (!file.join_only, file.threshold.expected));
            (is_founded(ballot), ballot.voter_state.version, file, ballot.id == own.id)
        };
        loop {
            let source = ballots.iter().copied().max_by_key(age)?;
            if governing::keep_sides_apart(own, source, &mut ballots) {
                continue;
            }
            let (mine, newest) = (own.voter_state, source.voter_state);
            let follows = |rules: &Rules, ballot: &Ballot<'_>| {
                let has_place = || {
                    rules.counts_on(ballot.id) || governing::runs_with(ballot, newest.governing.map(|it| it.settings))
                };
                is_of_lineage(rules, ballot.voter_state)
                    || in_vain.contains(&ballot.id)
                    || (governing::may_follow(ballot.voter_state, newest) && has_place())
            };
            let forked = newest.version.epoch == mine.version.epoch
                && newest.fork != mine.fork
                && !governing::may_follow(mine, newest);
            let apart = (is_founded(own) && (newest.cluster != mine.cluster || forked))
                || (newest.needed_level > mine.feature_level && source.id != own.id);
            let rules = self.rules_of(newest).cloned();
            if !apart && rules.is_none() && !std::mem::replace(&mut provisional, true) {
                self.wanted_rules = Some((source.id, newest.rules));
            }
            let Some(rules) = rules.filter(|rules| !apart && follows(rules, own)) else {
                ballots.retain(|ballot| ballot.id != source.id);
                continue;
            };
            // One node of a pair can commit nothing, so it could never give a newcomer its seat.
            let seats_are_closed = rules.founded
                && rules.voter_set.is_two_node()
                && !rules
                    .voter_set
                    .voters
                    .iter()
                    .all(|(id, voter)| voter.votes() == 0 || voter_state::is_present(&ballots, *id));
            let admits = |id, votes| rules.admits(id, votes) && (!seats_are_closed || rules.named().any(|it| it == id));
            let by_file = governing::admitting_file(&ballots).filter(|_| rules.founded);
            let admits = |ballot: &Ballot<'_>| {
                admits(ballot.id, ballot.voter_state.votes) || governing::runs_with(ballot, by_file)
            };
            if source.id != own.id && !admits(own) {
                ballots.retain(|ballot| ballot.id == own.id);
                continue;
            }
            ballots.retain(|ballot| {
                let voter_state = ballot.voter_state;
                let kin = !is_founded(ballot) || (voter_state.cluster == rules.cluster && follows(&rules, ballot));
                ballot.id == own.id
                    || ballot.id == source.id
                    || (kin && voter_state.feature_level >= rules.feature_level && admits(ballot))
            });
            let unnamed = !rules.founded && ballots.iter().any(|ballot| !rules.counts_on(ballot.id));
            let rules = if unnamed {
                rules.edited(|rules| founding::name_founders(&mut rules.voter_set, &ballots))
            } else {
                rules
            };
            return Some(EligibleSet { ballots, source, rules, provisional });
        }
    }
}

impl Policy for Electorate {
    type VoterState = VoterState;
    type Verdict = Verdict;
    type Message = Message;

    fn voter_state(&self, now: BootTime) -> VoterState {
        let rules = self.rules();
        // A founding must pass the files as they are now, whatever an interrupted one had stored.
        let recorded = rules.voter_set.voters.get(&self.me).filter(|_| rules.founded);
        VoterState {
            cluster: rules.cluster,
            founded: rules.founded,
            version: self.replica.version(),
            rules: rules.fingerprint,
            fork: rules.forced.iter().take(self.replica.version().epoch as usize).next_back().copied().unwrap_or(0),
            votes: recorded.map_or(self.own_votes, |voter| voter.spec.votes),
            file: (!rules.founded).then_some(self.file),
            in_restart_wait: now < self.restart_wait_until,
            unblocked: self.unblocked,
            stopping: self.stopping,
            leader: self.leader,
            deposes: self.deposes,
            disk: self.disk,
            high_water: self.replica.record().map(|record| record.high_water.highest()).unwrap_or_default(),
            listening: self.listening.is_unfinished(),
            hears: self.heard(),
            unrecorded: self.unrecorded.clone(),
            feature_level: self.feature_level,
            needed_level: rules.feature_level,
            governing: self.governing,
        }
    }

    fn hear(&mut self, now: BootTime, from: NodeId, voter_state: &VoterState) {
        // A ring of restored nodes holds every node that their record names, so only others need to be heard.
        let rules = self.rules();
        let matters = !rules.founded || (voter_state.cluster == rules.cluster && !rules.counts_on(from));
        self.listening.hear(now, from, (voter_state.founded && matters).then_some(voter_state.version));
    }

    fn needs_full_mesh(&self) -> bool {
        self.rules().voter_set.options.full_mesh
    }

    fn weight(voter_state: &VoterState) -> u32 {
        voter_state.votes
    }

    fn assess(&mut self, _: BootTime, all: &[Ballot<'_>]) -> Assessment {
        let Some(eligible) = self.eligible(all) else {
            return Assessment { provisional: true, ..Assessment::default() };
        };
        let refused = eligible.refused(all);
        if !refused.is_empty() {
            // Each of two sides that forced their files may have removed the other.
            let is_rival = |it: &Ballot<'_>| {
                (governing::yields(it.voter_state.fork) && !is_of_lineage(self.rules(), it.voter_state))
                    || self.replica.record().is_some_and(|own| governing::has_other_writes(it.voter_state, own))
            };
            let callers = all.iter().filter(|it| refused.contains(&it.id) && !is_rival(it)).map(|it| it.id);
            self.removed_callers = callers.filter(|id| self.rules().removed.contains(id)).collect();
        }
        let obstacle = self.obstacle(&eligible, false);
        Assessment {
            refused,
            passes: obstacle == Some(None),
            keeps_leader: judge::sitting_leader(&eligible.ballots).is_some(),
            provisional: eligible.provisional || obstacle.is_none(),
        }
    }

    fn choose_leader(&mut self, all: &[Ballot<'_>]) -> Option<NodeId> {
        self.eligible(all).and_then(|eligible| judge::choose_leader(&eligible.rules, &eligible.ballots))
    }

    fn judge(&mut self, _: BootTime, all: &[Ballot<'_>]) -> Option<Verdict> {
        let eligible = self.eligible(all).filter(|eligible| !eligible.provisional)?;
        let refused = eligible.refused(all);
        let obstacle = self.obstacle(&eligible, true)?;
        let EligibleSet { ballots, source, mut rules, .. } = eligible;
        if !rules.founded && obstacle.is_none() {
            rules = rules.edited(|rules| {
                rules.cluster = if rules.cluster == 0 { self.rng.u64(1..) } else { rules.cluster };
                founding::bind_founders(&mut rules.voter_set, &ballots);
            });
        }
        let stateless = ballots.iter().filter(|ballot| obstacle.is_some() && judge::lacks_record(&rules, ballot));
        let is_newcomer = |it: &&&Ballot<'_>| {
            it.voter_state.governing.is_some() && rules.founded && !rules.admits(it.id, it.voter_state.votes)
        };
        Some(Verdict {
            newcomers: ballots.iter().filter(is_newcomer).map(|ballot| ballot.id).collect(),
            ready: ballots.iter().filter_map(|ballot| Ready::of(ballot)).collect(),
            stateless: stateless.map(|ballot| ballot.id).collect(),
            unbound: judge::unbound(&rules, &ballots),
            rules: obstacle.is_none().then_some(Amendment::Whole(rules)),
            obstacle,
            refused,
            source: source.id,
            version: source.voter_state.version,
            claimed_votes: voter_state::claimed_votes(&ballots),
        })
    }

    fn abridge(&self, verdict: &Verdict, voter_state: &VoterState) -> Verdict {
        let Some(Amendment::Whole(rules)) = &verdict.rules else { return verdict.clone() };
        let base = if rules.fingerprint == voter_state.rules { Some(rules) } else { self.rules_of(voter_state) };
        Verdict { rules: Some(Amendment::new(base, rules)), ..verdict.clone() }
    }

    fn complete(&self, mut verdict: Verdict) -> Option<Verdict> {
        if verdict.obstacle.is_none() {
            verdict.rules = Some(Amendment::Whole(verdict.rules?.apply(self.known_rules())?));
        }
        Some(verdict)
    }

    fn passes(verdict: &Verdict) -> bool {
        verdict.obstacle.is_none()
    }

    fn resigned_by(&self, _: BootTime) -> BootTime {
        self.leader_holders_stop_by
    }
}
