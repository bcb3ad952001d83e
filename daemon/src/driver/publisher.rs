//! Shows the node's status to local clients: on the page, to the server, and as changes for watchers.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use quorum::{Lease, Status};
use quorumd_ipc::PageWriter;
use totem::{BootTime, Departure, NodeId};

use crate::handle::{Change, Port};
use crate::view;

pub struct Publisher {
    pub port: Port,
    page: PageWriter,
    shown: Arc<Status>,
    /// Since the status that watchers last got.
    joined: BTreeSet<NodeId>,
    left: BTreeMap<NodeId, Departure>,
}

impl Publisher {
    pub fn new(port: Port, mut page: PageWriter, status: Status) -> Self {
        page.publish(view::snapshot(&status));
        Self { port, page, shown: Arc::new(status), joined: BTreeSet::new(), left: BTreeMap::new() }
    }

    /// Several rings may pass between two statuses; watchers get their net effect.
    pub fn ring_changed(&mut self, joined: Vec<NodeId>, left: Vec<(NodeId, Departure)>) {
        for (id, why) in left {
            if !self.joined.remove(&id) {
                self.left.insert(id, why);
            }
        }
        self.joined
            .extend(joined.into_iter().filter(|id| self.left.contains_key(id) || !self.shown.ring.contains(*id)));
    }

    /// Returns whether it is more than a renewal of the lease.
    pub fn publish(&mut self, status: Status, clock: impl Fn() -> BootTime) -> bool {
        if status == *self.shown {
            return false;
        }
        let status = Arc::new(status);
        self.page.publish(view::snapshot(&status));
        self.port.publish(status.clone());
        let before = mem::replace(&mut self.shown, status.clone());
        // Clients saw the lease run out, even if it was renewed before this thread noticed. The clock is read only
        // now, since they saw the old lease up to this point.
        let gap = status.lease.is_some() && before.lease.is_some_and(|lease| lease.until <= clock());
        if gap {
            let status = Arc::new(Status { lease: None, ..Status::clone(&before) });
            self.tell(Change::Status { status, joined: Vec::new(), left: Vec::new() });
        }
        let changed = gap || timeless(&before) != timeless(&status);
        if changed {
            let (joined, left) = (mem::take(&mut self.joined), mem::take(&mut self.left));
            self.tell(Change::Status { status, joined: Vec::from_iter(joined), left: Vec::from_iter(left) });
        }
        changed
    }

    pub fn tell(&mut self, change: Change) {
        self.port.tell(change);
    }
}

fn timeless(status: &Status) -> Status {
    Status { lease: status.lease.map(|lease| Lease { until: BootTime::NEVER, ..lease }), ..status.clone() }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::mpsc::Receiver;
    use totem::{Incarnation, Member, Ring, RingId, RingSeq};

    use super::*;
    use crate::handle;

    fn id(number: u32) -> NodeId {
        NodeId::new(number).unwrap()
    }

    fn status(seq: u64, members: &[u32], until: u64) -> Status {
        let members = members.iter().map(|&n| Member { id: id(n), incarnation: Incarnation(0), witness: false });
        let ring_id = RingId { seq: RingSeq(seq), representative: id(1) };
        let ring = Arc::new(Ring { id: ring_id, members: members.collect(), leader: Some(id(1)) });
        let lease =
            Lease { until: BootTime(until), grace: Duration::ZERO, leader: Some(id(1)), term: seq, giving_up: None };
        Status { node_id: id(1), ring, expected_votes: 3, total_votes: 2, quorum: 2, lease: Some(lease) }
    }

    fn publisher() -> (Publisher, Receiver<Change>) {
        let first = status(1, &[1, 2], 100);
        let ends = handle::open(first.clone()).unwrap();
        (Publisher::new(ends.port, PageWriter::create().unwrap().0, first), ends.changes)
    }

    fn told(changes: &mut Receiver<Change>) -> Vec<String> {
        let describe = |change| match change {
            Change::Status { status, joined, left } => format!("{} +{joined:?} -{left:?}", status.lease.is_some()),
            other => format!("{other:?}"),
        };
        std::iter::from_fn(|| changes.try_recv().ok()).map(describe).collect()
    }

    #[test]
    fn a_renewal_is_no_change_unless_it_comes_late() {
        let (mut publisher, mut changes) = publisher();
        assert!(!publisher.publish(status(1, &[1, 2], 200), || BootTime(99)));
        assert!(told(&mut changes).is_empty());
        assert!(publisher.publish(status(1, &[1, 2], 300), || BootTime(200)));
        assert_eq!(told(&mut changes), ["false +[] -[]", "true +[] -[]"]);
    }

    #[test]
    fn rings_within_one_pass_give_their_net_effect() {
        let (mut publisher, mut changes) = publisher();
        publisher.ring_changed(vec![id(3)], vec![(id(2), Departure::Stopped)]);
        publisher.ring_changed(vec![id(2)], vec![(id(3), Departure::Silent)]);
        publisher.publish(status(3, &[1, 2], 200), || BootTime(0));
        assert_eq!(told(&mut changes), ["true +[2] -[(2, Stopped)]"]);
    }

    #[test]
    fn an_overflow_is_told_in_its_place() {
        let (mut publisher, mut changes) = publisher();
        (0..10_000).for_each(|_| publisher.tell(Change::Attrs(Vec::new())));
        let all = told(&mut changes);
        assert_eq!(all.iter().position(|change| change == "Missed"), Some(all.len() - 1));
        publisher.tell(Change::Attrs(Vec::new()));
        assert_eq!(told(&mut changes), ["Attrs([])"]);
    }
}
