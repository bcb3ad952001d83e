//! Totem's `Policy`: this node's card, and its answers about possible rings.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use totem::{Assessment, BootTime, Incarnation, NodeId, Policy};

use crate::amendment::Amendment;
use crate::card::{Card, FileTerms, Verdict};
use crate::judge::{self, Ballot};
use crate::message::Message;
use crate::record::Stamp;
use crate::replica::Replica;
use crate::roll::Roll;
use crate::rules::Rules;
use crate::{Absence, Config, Settings};

const FOREIGN_RULES_KEPT: usize = 4;

pub struct Electorate {
    me: NodeId,
    pub replica: Replica,
    seed: Rules,
    file: FileTerms,
    own_votes: u32,
    /// Until then this node may be bound by promises of an earlier run.
    pub forgetful_until: BootTime,
    pub unblocked: bool,
    pub stopping: bool,
    pub leader: Option<(u64, NodeId)>,
    pub deposes: Option<NodeId>,
    /// When local holders of leadership will have stopped, at the latest.
    pub leader_holders_stop_by: BootTime,
    /// The newest record that each node reported as on its disk, and which run of it did.
    pub reported_on_disk: BTreeMap<NodeId, (Incarnation, Stamp)>,
    rolled_back: Vec<(NodeId, Stamp)>,
    /// Peers' rules, fetched to judge by and never adopted (G5).
    foreign_rules: VecDeque<Rules>,
    /// Rules that a judgement is waiting for, and who holds them.
    pub wanted_rules: Option<(NodeId, u64)>,
    /// Removed nodes that came asking.
    pub removed_callers: Vec<NodeId>,
    pub rng: fastrand::Rng,
}

impl fmt::Debug for Electorate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.card(BootTime::NEVER).fmt(f)
    }
}

/// The nodes that belong in one ring with this one, and the rules that would judge it.
struct Bench<'a, 'b> {
    ballots: Vec<&'a Ballot<'b>>,
    source: &'a Ballot<'b>,
    rules: Rules,
    provisional: bool,
}

impl Bench<'_, '_> {
    fn refused(&self, all: &[Ballot<'_>]) -> Vec<NodeId> {
        let seated = |id: &NodeId| self.ballots.binary_search_by_key(id, |ballot| ballot.id).is_ok();
        all.iter().map(|ballot| ballot.id).filter(|id| !seated(id)).collect()
    }
}

fn file_terms(roll: &Roll, join_only: bool) -> FileTerms {
    let all = if roll.listed { roll.named_votes() } else { roll.expected_votes() };
    FileTerms { join_only, bar: roll.bar(), all: roll.waits_for_all().then_some(all) }
}

/// Whether a card's record is an ancestor of these rules, or at least was not forced apart from them.
fn is_of_lineage(rules: &Rules, card: &Card) -> bool {
    (card.stamp.epoch as usize).checked_sub(1).is_none_or(|last| rules.forced.get(last) == Some(&card.fork))
}

impl Electorate {
    pub fn new(config: &Config, join_only: bool, replica: Replica, forgetful_until: BootTime, seed: u64) -> Self {
        let roll = Roll::seed(&config.settings);
        Self {
            me: config.id,
            replica,
            file: file_terms(&roll, join_only),
            own_votes: roll.votes_of(config.id),
            seed: Rules::seed(roll),
            forgetful_until,
            unblocked: false,
            stopping: false,
            leader: None,
            deposes: None,
            leader_holders_stop_by: BootTime(0),
            reported_on_disk: BTreeMap::new(),
            rolled_back: Vec::new(),
            foreign_rules: VecDeque::new(),
            wanted_rules: None,
            removed_callers: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn set_file(&mut self, settings: &Settings) {
        let roll = Roll::seed(settings);
        (self.file, self.own_votes) = (file_terms(&roll, self.file.join_only), roll.votes_of(self.me));
        self.seed = Rules::seed(roll);
    }

    /// The record's rules, or before there is one the file's.
    pub fn rules(&self) -> &Rules {
        self.replica.record().map_or(&self.seed, |record| &record.rules)
    }

    pub fn joins_only(&self) -> bool {
        self.file.join_only
    }

    pub fn learn_rules(&mut self, rules: Rules) {
        self.foreign_rules.retain(|known| known.fingerprint != rules.fingerprint);
        self.foreign_rules.push_front(rules);
        self.foreign_rules.truncate(FOREIGN_RULES_KEPT);
    }

    fn known_rules(&self) -> impl Iterator<Item = &Rules> {
        [self.rules(), &self.seed].into_iter().chain(&self.foreign_rules)
    }

    fn rules_of(&self, card: &Card) -> Option<&Rules> {
        self.known_rules().find(|rules| rules.fingerprint == card.rules)
    }

    /// Why a node that this one reaches is kept out of its ring, if the rules are the cause.
    pub fn objection_to(&self, id: NodeId, card: &Card) -> Option<Absence> {
        let rules = self.rules();
        let newer = self.rules_of(card).filter(|_| card.stamp > self.replica.stamp());
        let own = self.card(BootTime::NEVER);
        if rules.founded && card.founded && card.cluster != rules.cluster {
            Some(Absence::FoundedApart)
        } else if newer.map_or(card.stamp.epoch <= own.stamp.epoch && !is_of_lineage(rules, card), |newer| {
            !is_of_lineage(newer, &own)
        }) {
            Some(Absence::ForcedApart)
        } else if newer.unwrap_or(rules).admits(id, card.votes) {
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

    fn note_rollbacks(&mut self, ballots: &[Ballot<'_>]) {
        for ballot in ballots.iter().filter(|ballot| ballot.card.founded) {
            let Some(&(reporter, had)) = self.reported_on_disk.get(&ballot.id) else { continue };
            self.rolled_back.retain(|(id, _)| *id != ballot.id);
            if reporter != ballot.incarnation && ballot.card.stamp < had {
                self.rolled_back.push((ballot.id, had));
            }
        }
    }

    fn bench<'a, 'b>(&mut self, all: &'a [Ballot<'b>]) -> Option<Bench<'a, 'b>> {
        let own = all.iter().find(|ballot| ballot.id == self.me)?;
        let mut ballots: Vec<&Ballot<'b>> = all.iter().collect();
        let mut provisional = false;
        // An unfinished founding yields to a finished one, and among files the most demanding seeds the record.
        let age = |ballot: &&'a Ballot<'b>| {
            let file = ballot.card.file.map(|file| (!file.join_only, file.bar.expected));
            (ballot.card.founded, ballot.card.stamp, file, ballot.id == own.id)
        };
        loop {
            let source = ballots.iter().copied().max_by_key(age)?;
            let (mine, newest) = (own.card, source.card);
            let apart = mine.founded
                && (newest.cluster != mine.cluster
                    || (newest.stamp.epoch == mine.stamp.epoch && newest.fork != mine.fork));
            let rules = self.rules_of(newest).cloned();
            if !apart && rules.is_none() && !std::mem::replace(&mut provisional, true) {
                self.wanted_rules = Some((source.id, newest.rules));
            }
            let Some(rules) = rules.filter(|rules| !apart && is_of_lineage(rules, mine)) else {
                ballots.retain(|ballot| ballot.id != source.id);
                continue;
            };
            if source.id != own.id && !rules.admits(own.id, mine.votes) {
                ballots.retain(|ballot| ballot.id == own.id);
                continue;
            }
            ballots.retain(|ballot| {
                let card = ballot.card;
                let kin = !card.founded || (card.cluster == rules.cluster && is_of_lineage(&rules, card));
                ballot.id == own.id || ballot.id == source.id || (kin && rules.admits(ballot.id, card.votes))
            });
            let unnamed = !rules.founded && ballots.iter().any(|ballot| !rules.counts_on(ballot.id));
            let rules =
                if unnamed { rules.edited(|rules| judge::name_founders(&mut rules.roll, &ballots)) } else { rules };
            return Some(Bench { ballots, source, rules, provisional });
        }
    }
}

impl Policy for Electorate {
    type Card = Card;
    type Verdict = Verdict;
    type Message = Message;

    fn card(&self, now: BootTime) -> Card {
        let rules = self.rules();
        Card {
            cluster: rules.cluster,
            founded: rules.founded,
            stamp: self.replica.stamp(),
            rules: rules.fingerprint,
            fork: rules.forced.last().copied().unwrap_or(0),
            votes: rules.roll.voters.get(&self.me).map_or(self.own_votes, |voter| voter.spec.votes),
            file: (!rules.founded).then_some(self.file),
            forgetful: now < self.forgetful_until,
            unblocked: self.unblocked,
            stopping: self.stopping,
            leader: self.leader,
            deposes: self.deposes,
            rolled_back: self.rolled_back.clone(),
        }
    }

    fn hear(&mut self, _: BootTime, _: NodeId, _: &Card) {}

    fn weight(card: &Card) -> u32 {
        card.votes
    }

    fn assess(&mut self, _: BootTime, all: &[Ballot<'_>]) -> Assessment {
        self.note_rollbacks(all);
        let Some(bench) = self.bench(all) else { return Assessment { provisional: true, ..Assessment::default() } };
        let refused = bench.refused(all);
        if !refused.is_empty() {
            self.removed_callers = refused.iter().copied().filter(|id| self.rules().removed.contains(id)).collect();
        }
        Assessment {
            refused,
            passes: judge::obstacle(&bench.rules, &bench.ballots).is_none(),
            keeps_leader: judge::sitting_leader(&bench.ballots).is_some(),
            provisional: bench.provisional,
        }
    }

    fn choose_leader(&mut self, all: &[Ballot<'_>]) -> Option<NodeId> {
        self.bench(all).and_then(|bench| judge::choose_leader(&bench.rules, &bench.ballots))
    }

    fn judge(&mut self, _: BootTime, all: &[Ballot<'_>]) -> Option<Verdict> {
        let bench = self.bench(all).filter(|bench| !bench.provisional)?;
        let refused = bench.refused(all);
        let Bench { ballots, source, mut rules, .. } = bench;
        let obstacle = judge::obstacle(&rules, &ballots);
        if rules.cluster == 0 {
            let cluster = self.rng.u64(1..);
            rules = rules.edited(|rules| rules.cluster = cluster);
        }
        let lacking = ballots.iter().zip(judge::stateless(&rules, &ballots)).filter(|(_, lacks)| *lacks);
        Some(Verdict {
            stateless: lacking.map(|(ballot, _)| ballot.id).filter(|_| obstacle.is_some()).collect(),
            rules: obstacle.is_none().then_some(Amendment::Whole(rules)),
            obstacle,
            refused,
            source: source.id,
            stamp: source.card.stamp,
            claimed_votes: judge::claimed_votes(&ballots),
        })
    }

    fn abridge(&self, verdict: &Verdict, card: &Card) -> Verdict {
        let Some(Amendment::Whole(rules)) = &verdict.rules else { return verdict.clone() };
        let base = if rules.fingerprint == card.rules { Some(rules) } else { self.rules_of(card) };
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
