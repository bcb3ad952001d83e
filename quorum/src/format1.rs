//! State of format 1, which was positional (postcard). This module is frozen.
//!
//! Its types are private copies of those that format 1 stored. Each reads format 1 and writes format 2 as that first
//! was, so fields that are added later need nothing here.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU32 as NodeId;
use std::time::Duration;

use minicbor::Encode;
use serde::Deserialize;

pub const FORMAT: u32 = 1;

/// The same entry in format 2.
pub fn convert(entry: &[u8]) -> Option<Vec<u8>> {
    let entry: Entry = postcard::from_bytes_exact(entry).ok()?;
    Some(totem::codec::encode(&entry))
}

#[derive(Deserialize, Encode)]
enum Entry {
    #[n(0)]
    Snapshot {
        #[n(0)]
        owner: Option<(NodeId, String)>,
        #[n(1)]
        local: Local,
        #[n(2)]
        base: Option<Settings>,
        #[n(3)]
        record: Option<Box<Record>>,
    },
    #[n(1)]
    Changes {
        #[n(0)]
        local: Local,
        #[n(1)]
        base: Option<Settings>,
        #[n(2)]
        steps: Vec<Step>,
    },
}

#[derive(Deserialize, Encode)]
struct Local {
    #[n(0)]
    reserved: u64,
    #[n(1)]
    horizon: Option<Terms>,
    #[n(2)]
    leaving: bool,
    #[n(3)]
    removed: bool,
    #[n(4)]
    join_only: bool,
}

#[derive(Deserialize, Encode)]
struct Terms {
    #[n(0)]
    timeout_us: u32,
    #[n(1)]
    grace_us: u32,
}

#[derive(Deserialize, Encode)]
struct Settings {
    #[n(0)]
    options: Options,
    #[n(1)]
    listed: bool,
    #[n(2)]
    nodes: BTreeMap<NodeId, NodeSpec>,
}

#[derive(Deserialize, Encode)]
struct Options {
    #[n(0)]
    token_timeout: Duration,
    #[n(1)]
    stop_grace: Duration,
    #[n(2)]
    expected_votes: Option<u32>,
    #[n(3)]
    tie_breaker: Option<TieBreaker>,
    #[n(4)]
    last_man_standing: Option<Duration>,
    #[n(5)]
    wait_for_all: Option<bool>,
    #[n(6)]
    two_node: bool,
    #[n(7)]
    allow_downscale: bool,
}

#[derive(Deserialize, Encode)]
enum TieBreaker {
    #[n(0)]
    Lowest,
    #[n(1)]
    Highest,
    #[n(2)]
    List(#[n(0)] Vec<NodeId>),
}

#[derive(Deserialize, Encode)]
struct NodeSpec {
    #[n(0)]
    name: Option<String>,
    #[n(1)]
    addresses: Vec<Address>,
    #[n(2)]
    votes: u32,
    #[n(3)]
    witness: bool,
    #[n(4)]
    priority: u32,
}

#[derive(Deserialize, Encode)]
struct Address {
    #[n(0)]
    host: Host,
    #[n(1)]
    port: Option<u16>,
}

#[derive(Deserialize, Encode)]
enum Host {
    #[n(0)]
    Ip(#[n(0)] IpAddr),
    #[n(1)]
    Name(#[n(0)] String),
}

#[derive(Deserialize, Encode)]
struct Record {
    #[n(0)]
    stamp: Stamp,
    #[n(1)]
    rules: Rules,
    #[n(2)]
    keys: Keys,
    #[n(3)]
    attrs: BTreeMap<String, Attr>,
    #[n(4)]
    attr_bytes: u64,
    #[n(5)]
    revision: u64,
    #[n(6)]
    receipts: BTreeMap<NodeId, Receipt>,
}

#[derive(Deserialize, Encode)]
struct Step {
    #[n(0)]
    base: Stamp,
    #[n(1)]
    stamp: Stamp,
    #[n(2)]
    rules: Option<Rules>,
    #[n(3)]
    keys: Option<Keys>,
    #[n(4)]
    writes: Vec<(String, Option<Value>)>,
    #[n(5)]
    receipts: Vec<(NodeId, Receipt)>,
}

#[derive(Deserialize, Encode)]
struct Stamp {
    #[n(0)]
    epoch: u32,
    #[n(1)]
    ring: u64,
    #[n(2)]
    version: u64,
    #[n(3)]
    by: Option<NodeId>,
}

#[derive(Deserialize, Encode)]
struct Rules {
    #[n(0)]
    cluster: u64,
    #[n(1)]
    founded: bool,
    #[n(2)]
    roll: Roll,
    #[n(3)]
    next: Option<Roll>,
    #[n(4)]
    departing: Vec<NodeId>,
    #[n(5)]
    removed: Vec<NodeId>,
    #[n(6)]
    forced: Vec<u64>,
}

#[derive(Deserialize, Encode)]
struct Roll {
    #[n(0)]
    options: Options,
    #[n(1)]
    listed: bool,
    #[n(2)]
    voters: BTreeMap<NodeId, Voter>,
    #[n(3)]
    empty_seats: u32,
    #[n(4)]
    tie_breaker: Option<NodeId>,
}

#[derive(Deserialize, Encode)]
struct Voter {
    #[n(0)]
    spec: NodeSpec,
    #[n(1)]
    suspended: bool,
}

#[derive(Deserialize, Encode)]
struct Keys {
    #[n(0)]
    stage: Stage,
    #[n(1)]
    retired: Vec<u32>,
}

#[derive(Deserialize, Encode)]
enum Stage {
    #[n(0)]
    FromFiles,
    #[n(1)]
    Offered {
        #[n(0)]
        old: Key,
        #[n(1)]
        new: Key,
    },
    #[n(2)]
    Switched {
        #[n(0)]
        old: Key,
        #[n(1)]
        new: Key,
    },
    #[n(3)]
    Settled(#[n(0)] Key),
}

#[derive(Deserialize, Encode)]
struct Attr {
    #[n(0)]
    value: Value,
    #[n(1)]
    revision: u64,
}

#[derive(Deserialize, Encode)]
struct Receipt {
    #[n(0)]
    incarnation: Incarnation,
    #[n(1)]
    batch: u64,
    #[n(2)]
    outcomes: Vec<Outcome>,
}

#[derive(Deserialize, Encode)]
enum Outcome {
    #[n(0)]
    Written {
        #[n(0)]
        revision: u64,
    },
    #[n(1)]
    Done(#[n(0)] Vec<String>),
    #[n(2)]
    Refused(#[n(0)] Refusal),
}

#[derive(Deserialize, Encode)]
struct Refusal {
    #[n(0)]
    kind: RefusalKind,
    #[n(1)]
    message: String,
}

#[derive(Deserialize, Encode)]
#[cbor(index_only)]
enum RefusalKind {
    #[n(0)]
    NoQuorum,
    #[n(1)]
    Unknown,
    #[n(2)]
    Conflict,
    #[n(3)]
    InProgress,
    #[n(4)]
    WouldLoseQuorum,
    #[n(5)]
    TooLarge,
    #[n(6)]
    Busy,
    #[n(7)]
    Invalid,
}

#[derive(Deserialize, Encode)]
#[cbor(transparent)]
struct Key(#[cbor(n(0), with = "minicbor::bytes")] [u8; 32]);

#[derive(Deserialize, Encode)]
#[cbor(transparent)]
struct Value(#[cbor(n(0), with = "minicbor::bytes")] Vec<u8>);

#[derive(Deserialize, Encode)]
#[cbor(transparent)]
struct Incarnation(
    #[n(0)]
    #[serde(with = "postcard::fixint::le")]
    u64,
);

#[cfg(test)]
mod tests {
    use std::fs;

    use totem::codec;

    use crate::{Stored, journal, stored};

    /// What the current types skipped as unknown would be missing when they write the entry again.
    #[test]
    fn no_field_is_lost_in_any_folder_that_format_1_wrote() {
        for (cluster, hosts) in [("rotated", 4), ("forced", 3), ("rotating", 3)] {
            for host in 1..=hosts {
                let path = format!("../daemon/tests/format1/{cluster}/{host}/state/state");
                let file = fs::read(&path).unwrap();
                let contents = journal::read(&file).unwrap();
                assert!(contents.format == super::FORMAT && Stored::from_journal(&contents, 0).is_ok(), "{path}");
                for entry in contents.entries {
                    let converted = super::convert(entry).unwrap();
                    let current: stored::JournalEntry<'_> = codec::decode(&converted).unwrap();
                    assert!(current.encode() == converted, "{path}");
                }
            }
        }
    }
}
