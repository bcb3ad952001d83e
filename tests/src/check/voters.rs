//! G6 for the voters: an acknowledged add, removal or change of votes stands until something else is asked.

use std::collections::{BTreeMap, BTreeSet};

use quorum::{Event, Refusal, RefusalKind, Request, RequestId};
use totem::NodeId;

use super::{Checker, Past, Verdict, fail};
use crate::world::Cluster;

/// A node's votes; `None` if it is not listed.
type Entry = Option<u32>;

#[derive(Default)]
pub struct Voters {
    acknowledged: BTreeMap<NodeId, Entry>,
    under_way: BTreeMap<RequestId, (NodeId, Entry)>,
    /// Nodes for which a request may take effect at any time.
    uncertain: BTreeSet<NodeId>,
}

impl Checker for Voters {
    fn asked(&mut self, cluster: &Cluster, _: &Past, asked: NodeId, number: RequestId, request: &Request) -> Verdict {
        let change = match *request {
            Request::Add { id, ref spec } => Some((id, Some(spec.votes))),
            Request::SetVotes { id, votes } => Some((id, Some(votes))),
            // Without a node list, a removed host may come back as a newcomer.
            Request::Remove { id } if cluster.hosts[id].file.listed.is_some() => Some((id, None)),
            _ => None,
        };
        match (request, change) {
            (_, Some((id, entry))) => {
                if self.under_way.values().any(|&(other, _)| other == id) {
                    self.uncertain.insert(id);
                }
                self.under_way.insert(number, (id, entry));
            }
            (Request::Remove { id }, _) => self.uncertain.extend([id]),
            (Request::Leave, _) => self.uncertain.extend([asked]),
            (Request::Reload { dry_run: false, .. } | Request::SetExpectedVotes { force: true, .. }, _) => {
                self.uncertain.extend(cluster.hosts.ids());
            }
            _ => {}
        }
        Ok(())
    }

    fn told(&mut self, _: &Cluster, _: &Past, _: NodeId, event: &Event) -> Verdict {
        let Event::Answer { request, answer } = event else { return Ok(()) };
        match (self.under_way.remove(request), answer) {
            (Some((id, entry)), Ok(_)) => self.acknowledged.extend([(id, entry)]),
            (Some((id, _)), Err(Refusal { kind: RefusalKind::Unknown, .. })) => self.uncertain.extend([id]),
            _ => {}
        }
        Ok(())
    }

    fn inspect(&mut self, _: &Cluster, past: &Past) -> Verdict {
        let Some(quiet) = &past.quiet else { return Ok(()) };
        for (id, entry) in &self.acknowledged {
            let found = quiet.rules.listed.get(id).copied();
            let is_open = self.uncertain.contains(id) || self.under_way.values().any(|(other, _)| other == id);
            if found != *entry && !is_open {
                let text = format!("node {id} was given {entry:?} votes, and has {found:?} in ring {}", quiet.ring.0);
                return fail("G6 a change of voters is lost", text);
            }
        }
        Ok(())
    }
}
