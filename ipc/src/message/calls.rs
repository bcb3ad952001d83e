//! What the compatibility library for corosync's clients asks of the daemon. It may change with any release.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub const MAX_KEY: usize = 255;
const MIN_KEY: usize = 3;
pub const MAX_VALUE: usize = 16 << 10;
pub const MAX_REASON: usize = 255;

/// Only those who may change the cluster may ask any of this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Gives up the connection: the answer comes with the daemon's end of it.
    OtherEnd,
    /// Answered with a listener's number. From then on the connection only carries that listener's [`Notice`]s.
    Listen,
    /// A handle's first call, answered with this node's id. The stats map lists it until the connection ends.
    Introduce {
        service: Service,
        pid: u32,
        process_name: String,
    },
    Ask(Ask),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    /// Gives this node's id.
    Hello,
    /// Gives the map's revision: changes up to it are past.
    Subscribe {
        listener: u64,
        topic: Option<Topic>,
    },
    /// Gives an optional [`Value`].
    Get {
        map: Map,
        key: String,
    },
    Set {
        key: String,
        value: Value,
    },
    /// This and `Step` tell whether the key was there.
    Delete {
        key: String,
    },
    Step {
        key: String,
        by: i8,
    },
    /// Gives sorted [`Entry`]s.
    Keys {
        map: Map,
        prefix: String,
    },
    /// Gives optional [`NodeFacts`].
    Node {
        id: u32,
    },
    /// Gives the ids of all that have been members since the daemon started, but for witnesses.
    Seen,
    /// Answered once group members have been told of the present ring, or soon regardless.
    AwaitGroups,
    ExpectedVotes {
        votes: u32,
    },
    /// Tells whether the daemon stops. The asker's own listener has no say.
    Shutdown {
        urgency: Urgency,
        listener: Option<u64>,
    },
    Vote {
        listener: u64,
        agrees: bool,
    },
    /// Tells whether that node is a member.
    Kill {
        id: u32,
        reason: String,
    },
    Reload,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer<T> {
    pub ok: T,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Keys(Map),
    Shutdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Map {
    Main,
    Stats,
}

/// Numbered as in corosync's stats map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Cmap = 0,
    Cfg = 1,
    Cpg = 2,
    Quorum = 3,
    Votequorum = 5,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Key(KeyChange),
    Shutdown(Urgency),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyChange {
    pub revision: u64,
    pub key: String,
    pub old: Option<Value>,
    pub new: Option<Value>,
}

/// Numbered as `corosync_cfg_shutdown_flags_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Urgency {
    Request,
    Regardless,
    Immediate,
}

/// Numbered as `cmap_value_types_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    I8 = 1,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
    Text,
    Binary,
}

impl Kind {
    pub fn from_number(number: u32) -> Option<Self> {
        use Kind::*;
        [I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, Text, Binary].into_iter().find(|kind| *kind as u32 == number)
    }

    pub fn is_integer(self) -> bool {
        self as u32 <= Self::U64 as u32
    }

    fn size(self) -> Option<usize> {
        match self {
            Self::I8 | Self::U8 => Some(1),
            Self::I16 | Self::U16 => Some(2),
            Self::I32 | Self::U32 | Self::F32 => Some(4),
            Self::I64 | Self::U64 | Self::F64 => Some(8),
            Self::Text | Self::Binary => None,
        }
    }
}

/// A cmap value as C holds it: numbers in the host's byte order, and text with its NUL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Value {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

impl Value {
    /// Ends at the first NUL, if there is one.
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        let bytes = text.as_ref().iter().copied().take_while(|&byte| byte != 0).chain([0]).collect();
        Self { kind: Kind::Text, bytes }
    }

    pub fn is_well_formed(&self) -> bool {
        self.bytes.len() <= MAX_VALUE
            && self.kind.size().is_none_or(|size| size == self.bytes.len())
            && (self.kind != Kind::Text || *self == Self::text(&self.bytes))
    }
}

/// A number that cmap can hold.
pub trait Number: Into<Value> {
    /// `None` for a value of any other type.
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty: $kind:ident),*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self { kind: Kind::$kind, bytes: number.to_ne_bytes().into() }
            }
        }

        impl Number for $type {
            fn from_value(value: &Value) -> Option<Self> {
                value.bytes[..].try_into().ok().filter(|_| value.kind == Kind::$kind).map(Self::from_ne_bytes)
            }
        }
    )*};
}

numbers!(i8: I8, u8: U8, i16: I16, u16: U16, i32: I32, u32: U32, i64: I64, u64: U64, f32: F32, f64: F64);

pub fn is_key(key: &str) -> bool {
    (MIN_KEY..=MAX_KEY).contains(&key.len()) && key.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:".contains(c))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    pub kind: Kind,
    pub len: usize,
}

/// One node, and the cluster's figures at that moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeFacts {
    pub member: bool,
    pub votes: u32,
    pub links: Vec<LinkFacts>,
    pub expected_votes: u32,
    pub total_votes: u32,
    pub quorum: u32,
    pub two_node: bool,
    pub wait_for_all: bool,
    pub last_man_standing: bool,
    pub auto_tie_breaker: bool,
    pub allow_downscale: bool,
    #[serde(default)]
    pub device: Option<DeviceFacts>,
}

/// The witnesses, as one quorum device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DeviceFacts {
    pub present: bool,
    /// Of those that are present, if any is.
    pub votes: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkFacts {
    /// As corosync.conf has it.
    pub number: u8,
    /// The local node's address on this link.
    pub from: Option<IpAddr>,
    pub to: Option<IpAddr>,
    pub up: bool,
    pub packet_size: u32,
}
