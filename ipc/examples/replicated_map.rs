//! A replicated map. Run it on several nodes, or several times on one, and type lines such as `colour blue`:
//!
//!     cargo run -p quorumd-ipc --example replicated_map
//!
//! Every copy applies the same writes in the same order, so the copies stay equal. After each change of members they
//! compare notes, and all take the state that has seen the most writes: that gives a joiner the map, and reconciles two
//! sides of a split. A service that must not lose the smaller side's writes also checks quorum before it writes.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::thread;

use quorumd_ipc::group::{Event, Group, Process};
use serde::{Deserialize, Serialize};

/// Who began a transfer, and how many it had begun before.
type Round = (Process, u64);

#[derive(Serialize, Deserialize)]
enum Message {
    Write(String, String),
    /// Its place in the order is the moment at which every member takes its snapshot.
    Transfer(u64),
    Snapshot(Round, State),
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct State {
    writes: u64,
    map: BTreeMap<String, String>,
}

struct Transfer {
    round: Round,
    awaited: BTreeSet<Process>,
    best: Option<State>,
    /// Writes that came after the snapshots, and so go on top of the best.
    later: Vec<(String, String)>,
}

#[derive(Default)]
struct Replica {
    state: State,
    members: Vec<Process>,
    /// Whether a transfer has finished since the last change of members.
    current: bool,
    transfer: Option<Transfer>,
    transfers_begun: u64,
}

impl Replica {
    /// Returns what is to be sent in answer.
    fn handle(&mut self, me: Process, event: Event) -> Option<Message> {
        match event {
            Event::Change { members, .. } => {
                self.end_transfer();
                (self.members, self.current) = (members, false);
                self.transfers_begun += 1;
                (self.members.first() == Some(&me)).then_some(Message::Transfer(self.transfers_begun))
            }
            Event::Message { from, data } => self.handle_message(from, serde_json::from_slice(&data).ok()?),
            Event::Ring { .. } => None,
        }
    }

    fn handle_message(&mut self, from: Process, message: Message) -> Option<Message> {
        match (message, &mut self.transfer) {
            (Message::Write(key, value), Some(transfer)) => transfer.later.push((key, value)),
            (Message::Write(key, value), None) => self.write(key, value),
            (Message::Transfer(number), _) => {
                self.end_transfer();
                let (round, awaited) = ((from, number), self.members.iter().copied().collect());
                self.transfer = Some(Transfer { round, awaited, best: None, later: Vec::new() });
                return Some(Message::Snapshot(round, self.state.clone()));
            }
            (Message::Snapshot(round, state), Some(transfer)) if round == transfer.round => {
                transfer.awaited.remove(&from);
                if transfer.best.as_ref().is_none_or(|best| state.writes > best.writes) {
                    transfer.best = Some(state);
                }
                if transfer.awaited.is_empty() {
                    (self.state, self.current) = (transfer.best.take()?, true);
                    self.end_transfer();
                }
            }
            (Message::Snapshot(..), _) => {}
        }
        None
    }

    fn end_transfer(&mut self) {
        for (key, value) in self.transfer.take().into_iter().flat_map(|transfer| transfer.later) {
            self.write(key, value);
        }
    }

    fn write(&mut self, key: String, value: String) {
        self.state.writes += 1;
        self.state.map.insert(key, value);
    }
}

fn send(group: &Group, message: &Message) -> Result<(), Box<dyn Error + Send + Sync>> {
    Ok(group.send(&serde_json::to_vec(message)?)?)
}

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let group = Arc::new(Group::join("replicated-map")?);
    let writer = group.clone();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            let sent = match line.trim().split_once(' ') {
                Some((key, value)) => send(&writer, &Message::Write(key.into(), value.into())),
                None => Err("type a key, a space and a value".into()),
            };
            sent.unwrap_or_else(|error| eprintln!("{error}"));
        }
    });
    let (mut replica, mut shown) = (Replica::default(), None);
    loop {
        if let Some(answer) = replica.handle(group.me(), group.recv()?) {
            send(&group, &answer)?;
        }
        let now = replica.current.then_some(replica.state.writes);
        if std::mem::replace(&mut shown, now) != now && now.is_some() {
            println!("{} members, {} writes: {:?}", replica.members.len(), replica.state.writes, replica.state.map);
        }
    }
}
