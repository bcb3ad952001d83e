//! Sealing and addressing ordered delivery's trains of datagrams.

use super::{Channel, Transport};
use crate::{BootTime, NodeId, Train, Transmit};

impl Transport {
    /// Seals `train` once for all its receivers that are on the first one's link, and takes those off its list. False
    /// if none of them has an address.
    pub fn seal_train(
        &mut self,
        now: BootTime,
        train: &mut Train,
        by_multicast: impl Fn(NodeId) -> bool,
        transmit: &mut Transmit,
    ) -> bool {
        let Some(&first) = train.to.first() else { return false };
        let (link, addressee) = (self.link_to(now, first), (train.to.len() == 1).then_some(first));
        let group = self.multicast.filter(|_| link == 0 && addressee.is_none());
        transmit.to.clear();
        train.to.retain(|&node| {
            if self.link_to(now, node) != link {
                return true;
            }
            match group.filter(|_| by_multicast(node)) {
                Some(group) if transmit.to.contains(&group) => {}
                Some(group) => transmit.to.push(group),
                None => transmit
                    .to
                    .extend(self.contacts.get(&node).and_then(|it| it.paths.get(usize::from(link))?.address())),
            }
            false
        });
        if train.to.is_empty() {
            std::mem::swap(&mut transmit.bytes, &mut train.bytes);
        } else {
            transmit.bytes.clone_from(&train.bytes);
        }
        let datagrams = self.seal(Channel::Order, link, addressee, &mut transmit.bytes, train.segment);
        self.counters.packets_sent += datagrams * transmit.to.len() as u64;
        transmit.link = link;
        transmit.segment_size = (transmit.bytes.len() > train.segment).then_some(train.segment);
        !transmit.to.is_empty()
    }

    /// The first link that answers. While none does, each is tried in turn.
    fn link_to(&self, now: BootTime, node: NodeId) -> u8 {
        let working = || self.contacts.get(&node)?.working_link(now, self.timeout).filter(|link| *link < self.links);
        if self.links == 1 { 0 } else { working().unwrap_or((self.counter % u64::from(self.links)) as u8) }
    }
}
