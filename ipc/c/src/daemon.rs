//! A handle's connection for requests.

use std::path::PathBuf;
use std::sync::Mutex;

use quorumd_ipc::Client;
use quorumd_ipc::corosync::{self, Ask, NodeFacts, Service};
use serde::de::DeserializeOwned;

use crate::code::{Code, Result};
use crate::lock::lock;

pub struct Daemon {
    socket: PathBuf,
    pub client: Mutex<Client>,
    pub node_id: u32,
}

impl Daemon {
    /// Fails unless this user is admitted.
    pub fn greet(service: Service) -> Result<Self> {
        let socket = quorumd_ipc::socket_path();
        let mut client = Client::connect(&socket)?;
        let node_id = corosync::introduce(&mut client, service)?;
        Ok(Self { socket, client: client.into(), node_id })
    }

    pub fn ask<T: DeserializeOwned>(&self, ask: Ask) -> Result<T> {
        Ok(corosync::ask(&mut lock(&self.client), ask)?)
    }

    /// Fails if the daemon has gone.
    pub fn ping(&self) -> Result {
        self.ask::<u32>(Ask::Hello).map(drop)
    }

    /// Zero stands for the local node.
    pub fn node(&self, id: u32) -> Result<(u32, NodeFacts)> {
        let id = if id == 0 { self.node_id } else { id };
        Ok((id, self.ask::<Option<_>>(Ask::Node { id })?.ok_or(Code::NotExist)?))
    }

    /// Another connection. Whoever makes some should `ping` afterwards, since they may have reached a later daemon.
    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.socket)?)
    }
}
