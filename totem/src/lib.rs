//! Sealed packets, promises, ring membership and ordered delivery. No I/O, and no clock but the argument.

#![forbid(unsafe_code)]

mod id;
mod key;
mod report;
mod time;

pub use id::{Incarnation, MAX_LINKS, MAX_NODES, Member, NodeId, Ring, RingId, RingSeq};
pub use key::{Key, KeyId, fingerprint};
pub use report::{Counters, Cut, Departure, LinkReport, Rejection, Transmit};
pub use time::BootTime;
