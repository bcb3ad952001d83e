//! The simulator: the shipping `quorum::Node` in a seeded world, under checkers for each guarantee.

pub mod check;
pub mod fuzz;
pub mod loss;
mod nodes;
pub mod random;
pub mod scale;
pub mod scenario;
pub mod setup;
pub mod sweep;
pub mod timeline;
pub mod world;

pub use nodes::{PerNode, node, spans};

/// Nanoseconds of true time, which no node can read.
pub type Time = u64;

pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1_000 * MILLISECOND;

pub fn nanos(duration: std::time::Duration) -> Time {
    duration.as_nanos() as Time
}
