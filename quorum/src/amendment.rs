//! Rules as they travel: only how they differ from some that the receiver holds. Sending each of n members a list of
//! n voters would make a founding, and every change, cost n² packets.

use std::sync::Arc;

use minicbor::{Decode, Encode};
use totem::NodeId;

use crate::disk::DiskId;
use crate::rules::{Rules, RulesData};
use crate::voter_set::VoterSet;

/// Each `base` is the fingerprint of the rules that are amended.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Amendment {
    #[n(0)]
    Whole(#[n(0)] Rules),
    #[n(1)]
    Unchanged {
        #[n(0)]
        base: u64,
    },
    #[n(2)]
    Changed {
        #[n(0)]
        base: u64,
        /// Its voter sets list only the voters and disks that the base's voter set lacks, or has otherwise.
        /// `DiskId::NONE` undoes a binding.
        #[n(1)]
        differences: Box<RulesData>,
        /// For each of its voter sets, the voters of the base's voter set that it lacks.
        #[n(2)]
        dropped: Vec<Vec<NodeId>>,
    },
}

impl Amendment {
    pub fn new(base: Option<&Rules>, rules: &Rules) -> Self {
        let Some(base) = base else { return Self::Whole(rules.clone()) };
        if base.fingerprint == rules.fingerprint {
            return Self::Unchanged { base: base.fingerprint };
        }
        let known = &base.voter_set.voters;
        let dropped =
            |voter_set: &VoterSet| known.keys().copied().filter(|id| !voter_set.voters.contains_key(id)).collect();
        let mut differences = Box::new(RulesData::clone(rules));
        for voter_set in differences.voter_sets_mut() {
            voter_set.voters.retain(|id, voter| known.get(id) != Some(voter));
            let undone: Vec<_> = base.voter_set.disks.keys().filter(|id| !voter_set.disks.contains_key(id)).collect();
            voter_set.disks.retain(|id, disk| !base.voter_set.binds(*id, *disk));
            voter_set.disks.extend(undone.into_iter().map(|id| (*id, DiskId::NONE)));
        }
        Self::Changed { base: base.fingerprint, differences, dropped: rules.voter_sets().map(dropped).collect() }
    }

    /// `None` if its base is not among those held.
    pub fn apply<'a>(self, held: impl IntoIterator<Item = &'a Rules>) -> Option<Rules> {
        let find = |base: u64| held.into_iter().find(|rules| rules.fingerprint == base);
        match self {
            Self::Whole(rules) => Some(rules),
            Self::Unchanged { base } => find(base).cloned(),
            Self::Changed { base, mut differences, dropped } => {
                let known = &find(base)?.voter_set;
                for (voter_set, dropped) in differences.voter_sets_mut().zip(dropped) {
                    let changed = std::mem::replace(&mut voter_set.voters, known.voters.clone());
                    dropped.iter().for_each(|id| drop(voter_set.voters.remove(id)));
                    voter_set.voters.extend(changed);
                    let changed = std::mem::replace(&mut voter_set.disks, known.disks.clone());
                    voter_set.disks.extend(changed);
                    voter_set.disks.retain(|_, disk| *disk != DiskId::NONE);
                }
                Some(Arc::<RulesData>::from(differences).into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::voter_set::Voter;
    use crate::{NodeSpec, Options};

    fn voter_set(votes: impl IntoIterator<Item = (u32, u32)>) -> VoterSet {
        let voter = |(id, votes)| {
            (NodeId::new(id).unwrap(), Voter { spec: NodeSpec { votes, ..NodeSpec::default() }, suspended: false })
        };
        let voters: std::collections::BTreeMap<_, _> = votes.into_iter().map(voter).collect();
        let disk = |votes: u32| DiskId::draw(&mut fastrand::Rng::with_seed(votes.into()));
        let disks = voters.iter().filter(|(_, it)| it.votes() > 0).map(|(id, it)| (*id, disk(it.votes()))).collect();
        VoterSet { options: Options::default(), listed: true, voters, empty_seats: 0, tie_breaker: None, disks }
    }

    #[test]
    fn any_rules_come_back_from_their_base_and_from_no_other() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut any = || {
            let mut voter_set = || voter_set((0..rng.u32(..6)).map(|_| (rng.u32(1..6), rng.u32(..3))));
            let (first, next) = (voter_set(), voter_set());
            Rules::seed(first).edited(|rules| rules.next = rng.bool().then_some(next))
        };
        for _ in 0..2000 {
            let (base, other, rules) = (any(), any(), any());
            let amendment = Amendment::new(Some(&base), &rules);
            assert_eq!(*amendment.clone().apply([&other, &base]).unwrap(), *rules);
            assert_eq!(amendment.apply([&other]).is_some(), *other == *base);
        }
    }

    #[test]
    fn one_more_voter_among_a_thousand_takes_a_few_bytes() {
        let base = Rules::seed(voter_set((1..1000).map(|id| (id, 1))));
        let joint = base.edited(|rules| rules.next = Some(voter_set((1..=1000).map(|id| (id, 1)))));
        assert!(totem::codec::encode(&Amendment::new(Some(&base), &joint)).len() < 100);
    }
}
