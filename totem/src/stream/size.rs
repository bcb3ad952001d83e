//! The largest datagram that reaches one peer: raised by probes while there is bulk to send, and dropped when large
//! packets begin to vanish. Batches are then given up for a while too: a path with a faulty segmentation offload, or a
//! filter that sees a batch as one packet, drops them whatever their datagrams' size.

use std::time::Duration;

use super::wire::OVERHEAD;
use crate::BootTime;
use crate::seal::SAFE_PACKET;
use crate::timing::{FIRST_BATCH_PAUSE, LONGEST_SIZE_WAIT};

/// The UDP payloads of a WireGuard tunnel, of Ethernet under IPv6 and IPv4, and of jumbo frames.
const STEPS: [usize; 4] = [1372, 1452, 1472, 8952];
/// This many large batches in a row, all lost whole, are taken for a black hole. A mistake costs one round of probes.
const VANISHED: u32 = 4;

pub struct PacketSize {
    size: usize,
    bulk: bool,
    probe_at: BootTime,
    unanswered: u32,
    vanished: u32,
    batches_at: BootTime,
    pause: Duration,
}

impl Default for PacketSize {
    fn default() -> Self {
        let (probe_at, batches_at) = Default::default();
        Self {
            size: SAFE_PACKET,
            bulk: false,
            probe_at,
            unanswered: 0,
            vanished: 0,
            batches_at,
            pause: FIRST_BATCH_PAUSE,
        }
    }
}

impl PacketSize {
    pub fn get(&self) -> usize {
        self.size
    }

    pub fn takes_batches(&self, now: BootTime) -> bool {
        now >= self.batches_at
    }

    pub fn sent(&mut self, bytes: u64) {
        self.bulk |= bytes as usize + OVERHEAD >= SAFE_PACKET;
    }

    /// The size to try now, if any.
    pub fn take_probe(&mut self, now: BootTime, patience: Duration) -> Option<usize> {
        if now < self.probe_at || !std::mem::take(&mut self.bulk) {
            return None;
        }
        self.probe_at = now + patience.saturating_mul(2 << self.unanswered.min(16)).min(LONGEST_SIZE_WAIT);
        self.unanswered = self.unanswered.saturating_add(1);
        STEPS.into_iter().find(|step| *step > self.size)
    }

    pub fn passed(&mut self, size: usize) {
        if size > self.size && STEPS.contains(&size) {
            *self = Self { size, batches_at: self.batches_at, pause: self.pause, ..Self::default() };
        }
    }

    /// Of `len` bytes in datagrams of `size`, of which the last may be shorter, so many `arrived`.
    pub fn settled(&mut self, now: BootTime, size: usize, len: u64, arrived: u64) {
        let payload = (size - OVERHEAD) as u64;
        let given_up = size > self.size || len > payload && !self.takes_batches(now);
        if given_up || size <= SAFE_PACKET && len <= payload {
            return;
        }
        if arrived < payload {
            self.vanished += 1;
        } else if size == self.size {
            self.vanished = 0;
        }
        if arrived > payload {
            self.pause = FIRST_BATCH_PAUSE;
        }
        if self.vanished >= VANISHED {
            *self = Self {
                batches_at: now + self.pause,
                pause: (self.pause * 2).min(LONGEST_SIZE_WAIT),
                ..Self::default()
            };
        }
    }
}
