//! The frames that follow [`crate::Request::Group`], for the daemon and for clients.
//!
//! Each begins with a little-endian 32-bit word: its kind in the top two bits, and the length of its body in the rest.
//! Messages look the same in both directions, so that the daemon passes batches of them on as they are.

use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use bytes::BytesMut;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{MsgFlags, sendmsg, setsockopt, sockopt};
use serde::{Deserialize, Serialize};

use super::{Join, MAX_MESSAGE, Process, Reason};
use crate::{Refusal, RefusalKind};

pub const WORD: usize = 4;
const KIND_SHIFT: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message,
    /// From the daemon: the node and the pid, each in 32 bits, of whoever sent the messages that follow.
    Sender,
    /// An [`Ask`] or a [`Notice`].
    Json,
    Unknown,
}

/// From the client.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Join(Join),
    /// After its own leave has been delivered, the connection may join again.
    Leave,
}

/// From the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// The answer to a join.
    Accepted(Process),
    /// The other answer to a join. The connection may try again.
    Refused(Refusal),
    /// The member's own join, with all who are now in the group.
    Joined(Vec<Process>),
    /// These joined or left, as `reason` says.
    Change {
        reason: Reason,
        changed: Vec<Process>,
    },
    Ring {
        seq: u64,
        representative: u32,
        members: Vec<u32>,
    },
    /// The last frame.
    Closed(Refusal),
}

/// The kind of the first frame and its whole length, which may be more than `bytes` has.
#[inline]
pub fn peek(bytes: &[u8]) -> Option<(Kind, usize)> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    let kind = [Kind::Message, Kind::Sender, Kind::Json, Kind::Unknown][(word >> KIND_SHIFT) as usize];
    Some((kind, WORD + (word & ((1 << KIND_SHIFT) - 1)) as usize))
}

#[inline]
pub fn word(kind: Kind, body: usize) -> [u8; WORD] {
    ((kind as u32) << KIND_SHIFT | body as u32).to_le_bytes()
}

pub fn sender(from: Process) -> [[u8; WORD]; 3] {
    [word(Kind::Sender, 2 * WORD), from.node.to_le_bytes(), from.pid.to_le_bytes()]
}

pub fn json(value: &impl Serialize) -> Vec<u8> {
    // These types hold nothing that JSON cannot express.
    let body = serde_json::to_vec(value).unwrap_or_default();
    [&word(Kind::Json, body.len())[..], &body].concat()
}

pub fn too_large(len: usize) -> Refusal {
    let most = MAX_MESSAGE >> 20;
    RefusalKind::TooLarge.because(format!("a message of {len} bytes is over the limit of {most} MiB; send it in parts"))
}

/// Lets the socket hold what a flood sends between two turns on the processor, as far as the host allows.
pub fn widen(stream: &UnixStream) -> io::Result<()> {
    Ok(setsockopt(stream, sockopt::SndBuf, &(512 << 10))?)
}

/// Writes what the socket takes, which is nothing when it is full. It raises no SIGPIPE.
pub fn send(stream: &UnixStream, parts: &[IoSlice<'_>]) -> io::Result<usize> {
    let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
    match sendmsg::<()>(stream.as_raw_fd(), parts, &[], flags, None) {
        Err(Errno::EAGAIN) => Ok(0),
        sent => Ok(sent?),
    }
}

/// Reads up to `most` bytes into the spare room of `buffer`. `None` if none wait, and zero at the end.
#[allow(unsafe_code)]
pub fn receive(stream: &UnixStream, buffer: &mut BytesMut, most: usize) -> Option<usize> {
    let spare = buffer.spare_capacity_mut();
    let (start, len) = (spare.as_mut_ptr().cast(), spare.len().min(most));
    // SAFETY: the kernel writes at most `len` bytes, which is within the spare room.
    match Errno::result(unsafe { libc::recv(stream.as_raw_fd(), start, len, libc::MSG_DONTWAIT) }) {
        Ok(count) => {
            // SAFETY: the kernel has just written that many bytes after the old end.
            unsafe { buffer.set_len(buffer.len() + count as usize) };
            Some(count as usize)
        }
        Err(Errno::EAGAIN) => None,
        Err(_) => Some(0),
    }
}

/// How many bytes wait to be read.
#[allow(unsafe_code)]
pub(super) fn waiting(stream: &UnixStream) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one `c_int`, which outlives the call, or on failure nothing.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::FIONREAD, &raw mut count) };
    count as usize
}
