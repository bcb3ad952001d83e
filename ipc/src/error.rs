//! What can go wrong for a client.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use crate::{Exit, Refusal};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot reach quorumd at {}: {cause}", path.display())]
    Connect { path: PathBuf, cause: io::Error },
    /// A change that was asked for may or may not have been made.
    #[error("quorumd closed the connection: it stopped, or was killed")]
    Closed,
    /// A change that was asked for may yet be made.
    #[error("quorumd did not answer within {0:?}")]
    Timeout(Duration),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot use the quorum page: {0}")]
    Page(io::Error),
    /// The end of a watch, when the daemon ends in good order.
    #[error("{}", match .0 { Exit::Stopped => "quorumd has stopped", Exit::Removed => "this node has left the cluster" })]
    Exited(Exit),
    #[error("the group takes no more messages just now; receive, and try again")]
    Full,
    #[error("this member has left the group")]
    Left,
    #[error("this process and quorumd read different boot clocks; run both in one time namespace")]
    OtherClock,
    #[error("cannot understand quorumd's answer: {0}")]
    Protocol(serde_json::Error),
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Self {
        io::Error::from(error).into()
    }
}
