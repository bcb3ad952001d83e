//! What is due when, and the packets in flight.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::net::SocketAddr;

use totem::NodeId;

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    Packet(NodeId, Slot),
    Timer(NodeId),
    Disk(NodeId),
    Names(NodeId),
    Holders(NodeId),
    /// The daemon reads its file again.
    File(NodeId),
    Inspection,
}

/// Where a packet in flight is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(u32);

#[derive(Default)]
pub struct Agenda {
    /// The key is the time, then the order of adding.
    heap: BinaryHeap<Reverse<(u128, Due)>>,
    added: u64,
    packets: Vec<(SocketAddr, Vec<u8>)>,
    free: Vec<Slot>,
}

impl Agenda {
    pub fn add(&mut self, at: Time, due: Due) {
        self.added += 1;
        self.heap.push(Reverse((u128::from(at) << 64 | u128::from(self.added), due)));
    }

    pub fn next(&mut self, until: Time) -> Option<(Time, Due)> {
        let Reverse((key, due)) = *self.heap.peek()?;
        let at = (key >> 64) as Time;
        (at <= until).then(|| {
            self.heap.pop();
            (at, due)
        })
    }

    pub fn post(&mut self, at: Time, from: SocketAddr, to: NodeId, bytes: &[u8]) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.packets.push((from, Vec::new()));
            Slot(self.packets.len() as u32 - 1)
        });
        let packet = &mut self.packets[slot.0 as usize];
        packet.0 = from;
        packet.1.clear();
        packet.1.extend_from_slice(bytes);
        self.add(at, Due::Packet(to, slot));
    }

    /// Frees the slot; its bytes last until the next `post`.
    pub fn take(&mut self, slot: Slot) -> (SocketAddr, &mut [u8]) {
        self.free.push(slot);
        let (from, bytes) = &mut self.packets[slot.0 as usize];
        (*from, bytes)
    }
}
