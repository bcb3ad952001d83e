//! The client library and socket protocol of quorumd.
//!
//! [`Client`] asks the local daemon, [`Watch`] follows its changes, and [`Page`] checks quorum for the price of
//! reading the clock. [`AsyncClient`] and [`AsyncWatch`] do the same under tokio. Ordered messages are in [`group`].
//!
//! ```no_run
//! use quorumd_ipc::{Client, Condition};
//!
//! let mut client = Client::connect(quorumd_ipc::socket_path())?;
//! let page = client.page()?;
//! if page.is_leader() {
//!     client.set_attr("owner", "alder", Condition::Absent)?;
//! }
//! for change in client.watch()? {
//!     let status = change?.status;
//!     println!("quorate: {}, members: {:?}", status.quorate, status.members);
//! }
//! # Ok::<(), quorumd_ipc::Error>(())
//! ```

mod client;
pub mod clock;
#[doc(hidden)]
pub mod corosync;
mod error;
pub mod group;
mod history;
mod hold;
mod message;
mod page;
mod report;
#[doc(hidden)]
pub mod text;
mod thread;
mod wait;
mod watch;
mod wire;

use std::path::PathBuf;

pub use client::{AsyncClient, Client};
pub use error::{Error, Result};
pub use history::{History, HistoryEntry, HistoryEvent};
pub use hold::{Claim, Hold, MAX_STOP_TIMEOUT};
pub use message::*;
pub use page::{Lease, Page, PageWriter, Snapshot};
pub use report::*;
#[doc(hidden)]
pub use thread::spawn_unseen;
pub use watch::{AsyncAttrWatch, AsyncWatch, AttrWatch, Watch};

pub const DEFAULT_SOCKET: &str = "/run/quorumd/quorumd.sock";
/// The environment variable that names another socket.
pub const SOCKET_VARIABLE: &str = "QUORUMD_SOCKET";

/// Where clients look for the daemon.
pub fn socket_path() -> PathBuf {
    std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty()).map_or(DEFAULT_SOCKET.into(), PathBuf::from)
}
