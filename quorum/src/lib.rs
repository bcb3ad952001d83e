//! Vote rules, the replicated record, lease and leader. No I/O, and no clock but the argument.

#![forbid(unsafe_code)]

mod config;
pub mod journal;
mod node;
mod request;
mod status;
mod stored;

pub use config::*;
pub use node::{Node, Seed};
pub use request::*;
pub use status::*;
pub use stored::{Stored, StoredError, Write, WriteKind};
