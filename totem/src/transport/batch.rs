//! Sealing and addressing ordered delivery's batches of datagrams.

use super::{Channel, Transport};
use crate::{BootTime, DatagramBatch, NodeId, Transmit};

impl Transport {
    /// Seals `batch` once for all its receivers that are on the first one's link, and takes those off its list. False
    /// if none of them has an address.
    pub fn seal_batch(
        &mut self,
        now: BootTime,
        batch: &mut DatagramBatch,
        by_multicast: impl Fn(NodeId) -> bool,
        transmit: &mut Transmit,
    ) -> bool {
        let Some(&first) = batch.to.first() else { return false };
        let (link, addressee) = (self.link_to(now, first), (batch.to.len() == 1).then_some(first));
        let group = self.multicast.filter(|_| link == 0 && addressee.is_none());
        transmit.to.clear();
        batch.to.retain(|&node| {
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
        if batch.to.is_empty() {
            std::mem::swap(&mut transmit.bytes, &mut batch.bytes);
        } else {
            transmit.bytes.clone_from(&batch.bytes);
        }
        let datagrams = self.seal(Channel::Order, link, addressee, &mut transmit.bytes, batch.segment);
        self.counters.packets_sent += datagrams * transmit.to.len() as u64;
        transmit.link = link;
        transmit.segment_size = (transmit.bytes.len() > batch.segment).then_some(batch.segment);
        !transmit.to.is_empty()
    }

    /// The preferred link of those that answer. While none does, each is tried in turn.
    fn link_to(&self, now: BootTime, node: NodeId) -> u8 {
        let working = || self.working_link(now, self.contacts.get(&node)?);
        if self.links == 1 { 0 } else { working().unwrap_or((self.counter % u64::from(self.links)) as u8) }
    }
}
