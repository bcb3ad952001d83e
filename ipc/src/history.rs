//! What a node remembers of its past.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Exit, Left, Reason, RingId};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    pub entries: Vec<HistoryEntry>,
    /// How many older entries the request left out.
    pub older: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryEntry {
    /// Milliseconds since 1970, by the node's wall clock.
    pub time_ms: u64,
    #[serde(flatten)]
    pub event: HistoryEvent,
}

impl HistoryEntry {
    pub fn time(&self) -> SystemTime {
        // The end of the year 9999, past which no date can be printed.
        const LATEST_MS: u64 = 253_402_300_799_999;
        SystemTime::UNIX_EPOCH + Duration::from_millis(self.time_ms.min(LATEST_MS))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum HistoryEvent {
    Started {
        node_id: u32,
        version: String,
        /// The run before it has no `Stopped`: it crashed or was killed, or its host went down.
        after_crash: bool,
        /// The host has booted since the run before it.
        after_boot: bool,
        /// How long the host had been up.
        uptime_ms: u64,
    },
    Stopped {
        exit: Exit,
    },
    /// A node that restarted is in both lists.
    Ring {
        ring_id: RingId,
        members: Vec<u32>,
        joined: Vec<u32>,
        left: Vec<Left>,
    },
    /// Quorum was gained, or has a new leader.
    Quorate {
        total_votes: u32,
        expected_votes: u32,
        leader: Option<u32>,
        term: u64,
    },
    QuorumLost {
        reason: Reason,
        /// Members that no longer answered this node.
        unanswered: Vec<u32>,
    },
    /// There is still no quorum, for a new reason.
    NoQuorum {
        reason: Reason,
    },
    /// The daemon did not run for that long, up to the entry's time.
    Stalled {
        length_ms: u64,
    },
    /// The host's clocks stood still for about that long, as in a paused virtual machine, so the lease was dropped.
    ClockStopped {
        length_ms: u64,
    },
    /// The nodes, votes or options changed.
    Changed {
        text: String,
    },
    /// The cluster's record replaced this node's, which had acknowledged other changes since that revision.
    Diverged {
        lost_attrs: usize,
        revision: u64,
    },
    /// Where the state that had diverged is kept.
    StateSaved {
        file: String,
    },
    /// Entries were lost here, because they came faster than they could be kept.
    Missed {
        count: u64,
    },
    /// An event that is newer than this library.
    #[serde(other)]
    Other,
}
