//! Every request gets exactly one answer, unless its daemon ends first.

use std::collections::BTreeMap;

use quorum::{Event, Request, RequestId};
use totem::NodeId;

use super::{Checker, Past, Verdict, fail};
use crate::world::{Action, Cluster, DiskHealth};
use crate::{SECOND, Time};

/// In timeouts, while the node runs and its disk works. A node also allows two seconds for slow disks.
const PATIENCE: Time = 20;

#[derive(Default)]
pub struct Answers {
    awaited: BTreeMap<RequestId, (NodeId, Time)>,
}

impl Checker for Answers {
    fn acted(&mut self, cluster: &Cluster, _: &Past, action: &Action) {
        if let Action::Resume(id) | Action::Disk(id, _) = action {
            self.awaited.values_mut().filter(|(asked, _)| asked == id).for_each(|(_, since)| *since = cluster.now);
        }
    }

    fn ended(&mut self, _: &Cluster, _: &Past, id: NodeId) {
        self.awaited.retain(|_, (asked, _)| *asked != id);
    }

    fn asked(&mut self, cluster: &Cluster, _: &Past, id: NodeId, number: RequestId, _: &Request) -> Verdict {
        self.awaited.insert(number, (id, cluster.now));
        Ok(())
    }

    fn told(&mut self, _: &Cluster, _: &Past, id: NodeId, event: &Event) -> Verdict {
        match event {
            Event::Answer { request, .. } if self.awaited.remove(request).is_none_or(|(asked, _)| asked != id) => {
                fail("an answer too many", format!("node {id} answers #{}", request.0))
            }
            _ => Ok(()),
        }
    }

    fn inspect(&mut self, cluster: &Cluster, _: &Past) -> Verdict {
        for (request, &(id, since)) in &self.awaited {
            let (host, patience) = (&cluster.hosts[id], PATIENCE * cluster.timeout + 4 * cluster.grace + 2 * SECOND);
            if cluster.now > since + patience && !host.is_paused() && host.disk.health == DiskHealth::Fine {
                return fail("no answer", format!("node {id} never answers #{}", request.0));
            }
        }
        Ok(())
    }
}
