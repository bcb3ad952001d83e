//! The largest datagram that reaches one peer: raised by probes while there is bulk to send, and dropped when large
//! packets begin to vanish.

use std::time::Duration;

use super::wire::OVERHEAD;
use crate::BootTime;
use crate::transport::SAFE_PACKET;

/// The UDP payloads of a WireGuard tunnel, of Ethernet under IPv6 and IPv4, and of jumbo frames.
const STEPS: [usize; 4] = [1372, 1452, 1472, 8952];
/// This many large trains in a row, all lost whole, are taken for a black hole. A mistake costs one round of probes.
const VANISHED: u32 = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct PacketSize {
    size: usize,
    bulk: bool,
    probe_at: BootTime,
    unanswered: u32,
    vanished: u32,
}

impl Default for PacketSize {
    fn default() -> Self {
        Self { size: SAFE_PACKET, bulk: false, probe_at: BootTime::default(), unanswered: 0, vanished: 0 }
    }
}

impl PacketSize {
    pub fn get(&self) -> usize {
        self.size
    }

    pub fn sent(&mut self, bytes: u64) {
        self.bulk |= bytes as usize + OVERHEAD >= SAFE_PACKET;
    }

    /// The size to try now, if any.
    pub fn take_probe(&mut self, now: BootTime, patience: Duration) -> Option<usize> {
        if now < self.probe_at || !std::mem::take(&mut self.bulk) {
            return None;
        }
        self.probe_at = now + patience.saturating_mul(2 << self.unanswered.min(16)).min(LONGEST_WAIT);
        self.unanswered = self.unanswered.saturating_add(1);
        STEPS.into_iter().find(|step| *step > self.size)
    }

    pub fn passed(&mut self, size: usize) {
        if size > self.size && STEPS.contains(&size) {
            *self = Self { size, ..Self::default() };
        }
    }

    /// So many bytes arrived of a train whose datagrams, but for a shorter last one, had this size.
    pub fn settled(&mut self, size: usize, arrived: u64) {
        if size <= SAFE_PACKET || size > self.size {
            return;
        }
        if (arrived as usize) < size - OVERHEAD {
            self.vanished += 1;
        } else if size == self.size {
            self.vanished = 0;
        }
        if self.vanished >= VANISHED {
            *self = Self::default();
        }
    }
}
