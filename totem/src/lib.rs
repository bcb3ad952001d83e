//! Sealed packets, promises, ring membership and ordered delivery. No I/O, and no clock but the argument.

#![forbid(unsafe_code)]

mod bitmap;
mod bulk;
pub mod codec;
mod id;
mod key;
mod membership;
mod order;
mod policy;
mod promise;
mod report;
pub mod seal;
mod stream;
mod time;
mod timing;
mod transport;

pub use id::{Incarnation, MAX_LINKS, MAX_NODES, Member, NodeId, Ring, RingId, RingSeq};
pub use key::{Key, KeyId, fingerprint};
pub use membership::{Event, Setup, Totem};
pub use order::{Action, ClientId, Delivery, GroupEvent, Order, Process, Reason};
pub use policy::{Assessment, Ballot, Policy, Wire};
pub use promise::{Held, Terms};
pub use report::{Counters, Cut, Departure, LinkReport, Rejected, Rejection, Sighting, Transfer, Transmit};
pub use seal::PROTOCOL_VERSION;
pub use stream::DatagramBatch;
pub use time::BootTime;
pub use transport::{Probe, Route};
