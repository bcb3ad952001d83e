//! Process groups: messages that every member gets in the same order, with joins and leaves among them.
//!
//! ```no_run
//! use quorumd_ipc::group::{Event, Group};
//!
//! let group = Group::join("chat")?;
//! group.send(b"hello")?;
//! loop {
//!     match group.recv()? {
//!         Event::Message { from, data } => println!("{from}: {data:?}"),
//!         Event::Change { members, .. } => println!("now {members:?}"),
//!         Event::Ring { .. } => {}
//!     }
//! }
//! # Ok::<(), quorumd_ipc::Error>(())
//! ```

mod connection;
pub mod frame;
mod inbox;
mod member;
mod outbox;

use std::fmt;
use std::path::{Path, PathBuf};

use bytes::BytesMut;
pub use connection::Connection;
pub use member::{AsyncGroup, Group};
use serde::{Deserialize, Serialize};

use crate::{Client, Refusal, RefusalKind, Request, Result};

/// The largest message, in bytes.
pub const MAX_MESSAGE: usize = 32 << 20;
/// The longest name of a group, in bytes.
pub const MAX_NAME: usize = 128;

/// A member of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Process {
    pub node: u32,
    pub pid: u32,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.pid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Join,
    Leave,
    /// It closed its connection without leaving, or was disconnected.
    ProcessDown,
    /// Its node left the ring, restarted, or was in another ring meanwhile.
    NodeDown,
    /// Its node came from another ring. It has seen other messages than those who were here.
    NodeUp,
}

/// At a ring change come the old ring's last messages, those who left, those who joined, and then the ring.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// `data` shares a buffer with its neighbours; copy a small one that is to be kept for long.
    Message { from: Process, data: BytesMut },
    /// Either `left` or `joined` is empty. All three are sorted.
    Change { members: Vec<Process>, left: Vec<(Process, Reason)>, joined: Vec<(Process, Reason)> },
    /// `members` are its nodes, without witnesses.
    Ring { seq: u64, representative: u32, members: Vec<u32> },
}

/// How to join a group, where [`Group::join`] does not do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub name: Vec<u8>,
    pub pid: u32,
    #[serde(default)]
    pub announce_ring: bool,
    #[serde(default)]
    pub may_lag: bool,
    #[serde(skip)]
    socket: Option<PathBuf>,
}

impl Join {
    pub fn new(name: impl AsRef<[u8]>) -> Self {
        Self { name: name.as_ref().into(), pid: std::process::id(), announce_ring: false, may_lag: false, socket: None }
    }

    /// By default, [`crate::socket_path`].
    pub fn socket(self, socket: impl AsRef<Path>) -> Self {
        Self { socket: Some(socket.as_ref().into()), ..self }
    }

    /// The number by which the others know this member; by default the process id. A node has each number at most
    /// once in a group.
    pub fn pid(self, pid: u32) -> Self {
        Self { pid, ..self }
    }

    /// Whether an [`Event::Ring`] is to follow the member's own join.
    pub fn announce_ring(self, announce_ring: bool) -> Self {
        Self { announce_ring, ..self }
    }

    /// For a member that stops receiving now and then, such as to send a large state: the daemon then keeps up to
    /// 256 MiB for it, while its group goes on.
    pub fn may_lag(self, may_lag: bool) -> Self {
        Self { may_lag, ..self }
    }

    pub fn open(self) -> Result<Group> {
        Connection::open(self.path())?.join(self)
    }

    /// It must be called inside a runtime with I/O and time enabled.
    pub async fn open_async(self) -> Result<AsyncGroup> {
        AsyncGroup::open(self).await
    }

    fn path(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(crate::socket_path)
    }

    pub fn check(&self) -> Result<(), Refusal> {
        match self.name.len() {
            1..=MAX_NAME => Ok(()),
            len => Err(RefusalKind::Invalid.because(format!("a group's name takes 1 to {MAX_NAME} bytes, not {len}"))),
        }
    }
}

/// One group, in the answer to [`Request::Groups`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub name: Vec<u8>,
    pub members: Vec<Process>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listings {
    pub groups: Vec<Listing>,
}

/// Every group in this node's ring with its members, both sorted.
pub fn list(socket: impl AsRef<Path>) -> Result<Vec<Listing>> {
    Ok(Client::connect(socket)?.call::<Listings>(&Request::Groups)?.groups)
}
