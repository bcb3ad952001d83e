//! The witness that takes the place of a corosync.conf's quorum device: its id, its file, and whether it runs.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::thread;
use std::time::Duration;

use quorum::{Address, Host};
use ring::rand::SystemRandom;
use totem::{Key, NodeId, Probe};

use crate::ConfigFile;
use crate::diagnostic::{Error, Problem, Source};

/// Corosync's tools count ids up from 1, or derive them from a host's IPv4 address, and this is the broadcast address.
pub const DEVICE_ID: u32 = u32::MAX;
pub const QNETD_PORT: u16 = 5403;
/// As an address, this is a reserved one.
const ASKER_ID: u32 = DEVICE_ID - 1;
const QUESTIONS: usize = 30;
const BETWEEN_QUESTIONS: Duration = Duration::from_millis(100);
/// How many datagrams are read after each question.
const READS: usize = 16;

pub struct Device<'a> {
    file: &'a ConfigFile,
    pub id: NodeId,
    pub address: &'a Address,
}

impl<'a> Device<'a> {
    pub fn of(file: &'a ConfigFile) -> Option<Self> {
        let id = NodeId::new(DEVICE_ID).filter(|_| !file.corosync_keys.is_empty())?;
        let address = file.document.nodes.get(&id).filter(|spec| spec.witness)?.addresses.first()?;
        Some(Self { file, id, address })
    }

    pub fn port(&self) -> u16 {
        self.address.port.unwrap_or(self.file.document.port())
    }

    pub fn resolve(&self, port: u16) -> io::Result<Vec<SocketAddr>> {
        match &self.address.host {
            Host::Ip(ip) => Ok(vec![SocketAddr::new(*ip, port)]),
            Host::Name(name) => Ok((name.as_str(), port).to_socket_addrs()?.collect()),
        }
    }

    /// The file for the witness's host, where the key is the `authkey` beside it.
    pub fn file_for_witness(&self) -> Result<String, Error> {
        let source = Source::read(&self.file.path)?;
        let names_a_key = |line: &&str| {
            line.split_once(':').is_some_and(|(key, _)| ["key", "keyfile"].contains(&&*key.trim().to_lowercase()))
        };
        Ok(source.text.split_inclusive(['\n', '\r']).filter(|line| !names_a_key(line)).collect())
    }

    /// Fails unless a daemon with this cluster's name and key, and the witness's id, answers within a few seconds.
    pub fn check(&self) -> Result<(), Error> {
        let (key, _) = self.file.read_key()?;
        let cause = match self.answers(&key) {
            Ok(true) => return Ok(()),
            Ok(false) => String::new(),
            Err(error) => format!(" ({error})"),
        };
        let (host, port) = (Address { port: None, ..self.address.clone() }, self.port());
        let message = format!(
            "quorumd needs a witness in place of the quorum device, and none answers at {host} on UDP port {port}{cause}"
        );
        let unusual = self.file.path != Path::new(crate::COROSYNC_PATH);
        let file = if unusual { format!(" {}", self.file.path.display()) } else { String::new() };
        let help = format!(
            "install the package quorumd there, open that port, and run on this host: \
             `quorumctl witness setup{file} | ssh root@{host} sh`"
        );
        Err(Problem::new(message, help).error_in(&self.file.path))
    }

    fn answers(&self, key: &Key) -> io::Result<bool> {
        let random = ring::rand::generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?;
        let asker = NodeId::new(ASKER_ID).expect("it is not 0");
        let name = &self.file.document.cluster_name;
        let mut probe = Probe::new(name, key, asker, self.id, u64::from_ne_bytes(random.expose()));
        let sockets: Vec<_> =
            self.resolve(self.port())?.into_iter().filter_map(|to| Some((open(to).ok()?, to))).collect();
        let mut packet = [0; totem::seal::SAFE_PACKET];
        for _ in 0..QUESTIONS {
            for (socket, to) in &sockets {
                let _ = probe.question(*to).map(|question| socket.send_to(&question, to));
            }
            thread::sleep(BETWEEN_QUESTIONS);
            for (socket, _) in &sockets {
                for _ in 0..READS {
                    if socket.recv(&mut packet).is_ok_and(|length| probe.is_answer(&mut packet[..length])) {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }
}

fn open(to: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}
