//! Where a force or an unknowable restore costs committed writes, the node that had them says so. No other does.

use std::collections::{BTreeMap, BTreeSet};

use quorum::{Attr, Event};
use totem::NodeId;

use super::{Checker, Past, Verdict, fail};
use crate::world::Cluster;

#[derive(Default)]
pub struct LossIsTold {
    /// What each running daemon has told its watchers.
    committed: BTreeMap<(NodeId, String), Attr>,
    has_told: BTreeSet<NodeId>,
}

impl Checker for LossIsTold {
    fn ended(&mut self, _: &Cluster, _: &Past, id: NodeId) {
        self.committed.retain(|(host, _), _| *host != id);
        self.has_told.remove(&id);
    }

    fn told(&mut self, _: &Cluster, past: &Past, id: NodeId, event: &Event) -> Verdict {
        match event {
            Event::Diverged { .. } if past.forces == 0 && past.deceived.is_none() && !past.split_brain_allowed => {
                return fail("G6 a false alarm", format!("node {id} says that its history diverged"));
            }
            Event::Diverged { .. } => self.has_told.extend([id]),
            Event::Attrs(changes) => {
                for change in changes {
                    let (key, attr, revision) = (&change.key().to_owned(), &change.attr(), change.revision());
                    let old = match attr {
                        Some(attr) => self.committed.insert((id, key.clone()), attr.clone()),
                        None => self.committed.remove(&(id, key.clone())),
                    };
                    let went_back = old.is_some_and(|old| revision <= old.revision && attr.as_ref() != Some(&old));
                    if went_back && !self.has_told.contains(&id) {
                        return fail(
                            "G6 a silent loss",
                            format!("{key} goes back to revision {revision} on node {id}"),
                        );
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
