//! G6 for the voters: an acknowledged add, removal or change of votes stands until something else is asked.

use std::collections::{BTreeMap, BTreeSet};

use quorum::{Event, Refusal, RefusalKind, Request, RequestId};
use totem::NodeId;

use super::edits::{Key, Value};
use super::{Checker, Past, Rules, Verdict, fail};
use crate::world::{Action, Cluster, Page};

type Entry = (NodeId, Value);

struct UnderWay {
    sets: Vec<Entry>,
    /// A command that is answered has set them; a reload or a force may have.
    is_command: bool,
    /// What else may have taken effect while it was under way.
    overlapping: BTreeSet<Entry>,
}

#[derive(Default)]
pub struct Voters {
    /// For each node that a command has changed, every value that it may have now.
    allowed: BTreeMap<NodeId, BTreeSet<Value>>,
    under_way: BTreeMap<RequestId, UnderWay>,
    /// What may take effect at any later time: a wish to leave, or a request whose outcome is unknown.
    undecided: BTreeSet<Entry>,
}

fn entries(edits: impl IntoIterator<Item = (Key, Value)>) -> impl Iterator<Item = Entry> {
    edits.into_iter().filter_map(|(key, value)| if let Key::Node(id) = key { Some((id, value)) } else { None })
}

impl Voters {
    fn allow(&mut self, entry @ (id, value): Entry) {
        self.allowed.entry(id).and_modify(|values| values.extend([value]));
        self.under_way.values_mut().for_each(|request| request.overlapping.extend([entry]));
    }

    fn allow_agreed_edits(&mut self, cluster: &Cluster, past: &Past, page: &Page) {
        entries(past.edits.agreed(cluster, &page.status.ring)).for_each(|entry| self.allow(entry));
    }

    fn allow_all_agreed_edits(&mut self, cluster: &Cluster, past: &Past) {
        let pages = cluster.hosts.iter().filter_map(|host| host.page.as_ref());
        pages.for_each(|page| self.allow_agreed_edits(cluster, past, page));
    }
}

impl Checker for Voters {
    fn acted(&mut self, cluster: &Cluster, past: &Past, action: &Action) {
        match action {
            Action::Edit(..) => self.allow_all_agreed_edits(cluster, past),
            // What a forced side changed may be on its disks alone.
            Action::Wipe(_) | Action::Reset(_) | Action::Restore(..) if past.force.is_some() => self.allowed.clear(),
            _ => {}
        }
    }

    fn changed(&mut self, cluster: &Cluster, past: &Past, page: &Page, _: Option<&Page>) -> Verdict {
        self.allow_agreed_edits(cluster, past, page);
        Ok(())
    }

    fn asked(
        &mut self,
        cluster: &Cluster,
        past: &Past,
        asked: NodeId,
        number: RequestId,
        request: &Request,
    ) -> Verdict {
        let host = &cluster.hosts[asked];
        if let (Request::Remove { id }, None) = (request, &host.file.listed) {
            // Without a node list, a removed host may come back as a newcomer.
            self.undecided.insert((*id, Some(cluster.hosts[*id].file.votes_of(*id))));
        }
        self.undecided.extend(matches!(request, Request::Leave).then_some((host.node_id(), None)));
        let (sets, is_command) = match *request {
            Request::Add { id, ref spec } => (vec![(id, Some(spec.votes))], true),
            Request::SetVotes { id, votes } => (vec![(id, Some(votes))], true),
            Request::Remove { id } => (vec![(id, None)], true),
            Request::Reload { dry_run: false, .. } => (entries(past.edits.of(host)).collect(), false),
            _ => return Ok(()),
        };
        let overlapping = self.under_way.values().flat_map(|request| &request.sets).copied().collect();
        sets.iter().for_each(|entry| self.allow(*entry));
        self.under_way.insert(number, UnderWay { sets, is_command, overlapping });
        Ok(())
    }

    fn told(&mut self, cluster: &Cluster, past: &Past, id: NodeId, event: &Event) -> Verdict {
        if past.is_force_notice(event) {
            // The forced record stands, whatever the nodes that it leaves out have done since.
            if let Some(rules) = Rules::of(&cluster.hosts[id], cluster.now) {
                cluster.hosts.ids().for_each(|id| self.allow((id, rules.listed.get(&id).copied())));
            }
        }
        let Event::Answer { request, answer } = event else { return Ok(()) };
        match (self.under_way.remove(request), answer) {
            (Some(UnderWay { sets, is_command: true, overlapping }), Ok(_)) if past.covers(id) => {
                for (id, value) in sets {
                    let others = overlapping.iter().filter(|(other, _)| *other == id).map(|(_, value)| *value);
                    self.allowed.insert(id, others.chain([value]).collect());
                }
                self.allow_all_agreed_edits(cluster, past);
            }
            (Some(request), Err(Refusal { kind: RefusalKind::Unknown, .. })) => self.undecided.extend(request.sets),
            _ => {}
        }
        Ok(())
    }

    fn inspect(&mut self, _: &Cluster, past: &Past) -> Verdict {
        let Some(quiet) = past.quiet.as_ref() else { return Ok(()) };
        if quiet.members.iter().all(|&id| past.is_left_out(id)) {
            return Ok(());
        }
        for (id, values) in &self.allowed {
            let found = quiet.rules.listed.get(id).copied();
            if !values.contains(&found) && !self.undecided.contains(&(*id, found)) {
                let text = format!("node {id} was given {values:?} votes, and has {found:?} in ring {}", quiet.ring.0);
                return fail("G6 a change of voters is lost", text);
            }
        }
        Ok(())
    }
}
