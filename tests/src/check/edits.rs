//! What operators have truly changed in each host's file, as opposed to where a file lags.

use std::collections::BTreeSet;

use quorum::Options;
use totem::{NodeId, Ring};

use super::Rules;
use crate::PerNode;
use crate::setup::File;
use crate::world::{Cluster, Host};

/// A key of the file that bears on the votes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Node(NodeId),
    ExpectedVotes,
    LastManStanding,
    AllowDownscale,
}

/// A number of votes, or 1 for an option that is on; `None` if it is not set, or the node is not listed.
pub type Value = Option<u32>;

pub struct Edits {
    /// The keys that were changed on each host since its file last agreed with the record in them.
    pending: PerNode<BTreeSet<Key>>,
    /// Those that were ever changed there. A restored state has forgotten that they have been applied.
    ever: PerNode<BTreeSet<Key>>,
}

fn in_file(file: &File, own: NodeId, key: Key) -> Value {
    match key {
        Key::Node(id) => {
            file.listed.as_ref().map_or(id == own, |listed| listed.contains(&id)).then(|| file.votes_of(id))
        }
        option => in_options(&file.options, option),
    }
}

fn in_options(options: &Options, key: Key) -> Value {
    match key {
        Key::Node(_) => None,
        Key::ExpectedVotes => options.expected_votes,
        Key::LastManStanding => options.last_man_standing.map(|_| 1),
        Key::AllowDownscale => options.allow_downscale.then_some(1),
    }
}

impl Edits {
    pub(super) fn new(hosts: usize) -> Self {
        let none = PerNode::new(hosts, |_| BTreeSet::new());
        Self { pending: none.clone(), ever: none }
    }

    pub(super) fn about_to_edit(&mut self, cluster: &Cluster, host: &Host, new: &File) {
        let keys =
            cluster.hosts.ids().map(Key::Node).chain([Key::ExpectedVotes, Key::LastManStanding, Key::AllowDownscale]);
        let changed = keys.filter(|&key| in_file(&host.file, host.id, key) != in_file(new, host.id, key));
        self.pending[host.id].extend(changed);
        self.ever[host.id].extend(&self.pending[host.id]);
    }

    pub(super) fn note_restore(&mut self, id: NodeId, from: NodeId) {
        self.pending[id] = &self.ever[id] | &self.ever[from];
    }

    /// This host is a member of a quiet ring with these rules, and has had time to read its file.
    pub(super) fn note_quiet(&mut self, host: &Host, rules: &Rules) {
        let recorded = |key| match key {
            Key::Node(id) => rules.listed.get(&id).copied(),
            option => in_options(&rules.options, option),
        };
        self.pending[host.id].retain(|&key| in_file(&host.file, host.node_id(), key) != recorded(key));
    }

    pub fn exist(&self) -> bool {
        self.pending.iter().any(|keys| !keys.is_empty())
    }

    /// What a reload on that host may set.
    pub fn of<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = (Key, Value)> + 'a {
        self.pending[host.id].iter().map(|&key| (key, in_file(&host.file, host.node_id(), key)))
    }

    /// What that ring may set by itself: some member has the edit, and every member's file says the same.
    pub fn agreed(&self, cluster: &Cluster, ring: &Ring) -> Vec<(Key, Value)> {
        let members = || ring.ids().map(|id| &cluster.hosts[id]);
        let is_shared =
            |&(key, value): &(Key, Value)| members().all(|it| in_file(&it.file, it.node_id(), key) == value);
        members().flat_map(|host| self.of(host)).filter(is_shared).collect()
    }
}
