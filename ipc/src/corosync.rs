//! How the compatibility library for corosync's clients asks the daemon. It is private to the two.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;

pub use crate::message::calls::*;
use crate::wire::Wire;
use crate::{Client, Request, Result};

pub fn ask<T: DeserializeOwned>(client: &mut Client, ask: Ask) -> Result<T> {
    call(client, Call::Ask(ask))
}

/// Gives this node's id.
pub fn introduce(client: &mut Client, service: Service) -> Result<u32> {
    let process_name = std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().to_owned();
    call(client, Call::Introduce { service, pid: std::process::id(), process_name })
}

fn call<T: DeserializeOwned>(client: &mut Client, call: Call) -> Result<T> {
    Ok(client.call::<Answer<T>>(&Request::Corosync { call })?.ok)
}

/// Both ends of this connection. Unlike a socket pair's, the first has the daemon's listener as its `SO_PEERCRED`.
pub fn both_ends(mut client: Client) -> Result<(UnixStream, UnixStream)> {
    call::<()>(&mut client, Call::OtherEnd)?;
    let other = client.wire.take_descriptor()?;
    Ok((client.into_stream(), other.into()))
}

#[derive(Debug)]
pub struct Listener {
    pub number: u64,
    wire: Wire,
}

impl Listener {
    pub fn new(mut client: Client) -> Result<Self> {
        Ok(Self { number: call(&mut client, Call::Listen)?, wire: client.wire })
    }

    /// Call it until it gives `None` before each poll of the descriptor.
    pub fn try_next(&mut self) -> Result<Option<Notice>> {
        self.wire.try_line()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.as_fd()
    }
}
