//! G5: a stale or inquorate node never changes a quorate ring's figures.
//!
//! While no operator asks for anything, expected votes rise only by the votes of nodes that have been in a quorate
//! ring, and fall only under the options that lower them.

use std::collections::BTreeSet;

use quorum::{Event, RefusalKind, Request, RequestId};
use totem::{NodeId, RingSeq};

use super::past::is_operation;
use super::{Checker, Past, Rules, Verdict, fail};
use crate::Time;
use crate::timeline::describe_status;
use crate::world::{Action, Cluster, Page};

struct Baseline {
    taken_from: Time,
    ring: RingSeq,
    rules: Rules,
    /// The expected votes, with those of each node that has returned since.
    most: u32,
    returned: Vec<NodeId>,
}

impl Baseline {
    /// Allows for the votes of these members of a quorate ring.
    fn welcome(&mut self, cluster: &Cluster, members: impl Iterator<Item = NodeId>) {
        for id in members.map(|id| cluster.hosts[id].node_id()).filter(|id| !self.rules.sides[0].votes.contains_key(id))
        {
            if !self.returned.contains(&id) {
                let file = &cluster.hosts[id].file;
                let unlisted = if file.listed.is_none() { file.votes_of(id) } else { 0 };
                self.most += self.rules.listed.get(&id).copied().unwrap_or(unlisted);
                self.returned.push(id);
            }
        }
    }
}

#[derive(Default)]
pub struct Figures {
    baseline: Option<Baseline>,
    /// A wish to leave acts long after it was made.
    anyone_leaves: bool,
    /// Operations that may yet take effect.
    undecided: BTreeSet<RequestId>,
}

/// Whether some ring's members all have an edit, which that ring may apply by itself.
fn is_edit_agreed(cluster: &Cluster, past: &Past) -> bool {
    let mut pages = cluster.hosts.iter().filter_map(|host| host.page.as_ref());
    past.edits.exist() && pages.any(|page| !past.edits.agreed(cluster, &page.status.ring).is_empty())
}

impl Checker for Figures {
    fn acted(&mut self, cluster: &Cluster, past: &Past, action: &Action) {
        if matches!(action, Action::Edit(..)) && is_edit_agreed(cluster, past) {
            self.baseline = None;
        }
    }

    fn asked(&mut self, _: &Cluster, _: &Past, _: NodeId, number: RequestId, request: &Request) -> Verdict {
        self.anyone_leaves |= matches!(request, Request::Leave);
        if is_operation(request) {
            self.baseline = None;
            self.undecided.insert(number);
        }
        Ok(())
    }

    fn told(&mut self, _: &Cluster, _: &Past, _: NodeId, event: &Event) -> Verdict {
        if let Event::Answer { request, answer } = event
            && !answer.as_ref().is_err_and(|refusal| refusal.kind == RefusalKind::Unknown)
        {
            self.undecided.remove(request);
        }
        Ok(())
    }

    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, _: Option<&Page>) -> Verdict {
        let status = &page.status;
        if is_edit_agreed(cluster, past) {
            self.baseline = None;
        }
        if status.lease.is_none() || past.force.is_some() {
            return Ok(());
        }
        let claim = || format!("node {} reports {}", status.node_id, describe_status(status));
        if !past.waives(status) && status.quorum != status.expected_votes / 2 + 1 {
            return fail("G5 wrong quorum", claim());
        }
        let Some(base) = self.baseline.as_mut().filter(|base| status.ring.id.seq >= base.ring) else { return Ok(()) };
        base.welcome(cluster, status.ring.ids());
        let (was, options) = (base.rules.expected(), &base.rules.options);
        let may_fall = options.last_man_standing.is_some() || options.allow_downscale || self.anyone_leaves;
        if status.expected_votes > base.most || (status.expected_votes < was && !may_fall) {
            return fail("G5 figures changed", format!("{}; ring {} expected {was}", claim(), base.ring.0));
        }
        Ok(())
    }

    fn inspect(&mut self, cluster: &Cluster, past: &Past) -> Verdict {
        let Some(quiet) = past.quiet.as_ref().filter(|_| self.undecided.is_empty() && !is_edit_agreed(cluster, past))
        else {
            return Ok(());
        };
        if self.baseline.as_ref().is_none_or(|base| base.taken_from != quiet.since) {
            let (ring, rules) = (quiet.ring, quiet.rules.clone());
            let mut base = Baseline { taken_from: quiet.since, ring, most: rules.expected(), rules, returned: vec![] };
            // A member with a slow disk may still be waiting for its vote.
            base.welcome(cluster, quiet.members.iter().copied());
            self.baseline = Some(base);
        }
        Ok(())
    }
}
