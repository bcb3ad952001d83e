//! Vote rules, the replicated record, lease and leader. No I/O, and no clock but the argument.

#![forbid(unsafe_code)]

mod amendment;
mod attrs;
mod config;
mod describe;
mod disk;
pub mod driver;
mod edit;
mod electorate;
mod format1;
mod founding;
mod governing;
mod high_water;
mod host_file;
pub mod journal;
mod judge;
mod keys;
mod lineage;
mod listening;
mod merge;
mod message;
mod node;
mod record;
mod replica;
mod request;
mod rules;
mod saver;
mod status;
mod stored;
mod tally;
mod threshold;
mod timing;
mod upkeep;
mod version;
mod voter_set;
mod voter_state;
mod writes;

pub use attrs::{Attr, AttrChange, Attrs};
pub use config::*;
pub use disk::DiskId;
pub use node::{Node, Seed};
pub use request::*;
pub use status::*;
pub use stored::{Stored, StoredError, Write, WriteKind};
pub use voter_state::Permit;
