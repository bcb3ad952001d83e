//! Group members' connections. The protocol thread serves them itself, as two more threads on each message's way would
//! double its latency; nothing here blocks, and each pass does a bounded amount of work.

mod allowance;
mod intake;
mod outflow;
mod queue;
mod reader;
mod state;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::Bytes;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use quorumd_ipc::group::frame::{self, Notice};
use quorumd_ipc::group::{Listing, Listings, Process};
use quorumd_ipc::{Refusal, RefusalKind};
use totem::{Action, BootTime, ClientId, Order, Reason, Ring};

use allowance::Allowance;
use intake::Wait;
use queue::Queue;
use reader::Reader;
use state::{MemberKey, State};

const MAX_CLIENTS: usize = 8192;
const INPUT: EpollFlags = EpollFlags::EPOLLIN.union(EpollFlags::EPOLLRDHUP).union(EpollFlags::EPOLLET);

/// Names a connection, which may be one member after another.
type Token = u64;

struct Client {
    stream: UnixStream,
    reader: Reader,
    queue: Queue,
    allowance: Allowance,
    state: State,
    /// Whether it is in `Groups::reading`, and whether in `Groups::writing`.
    reading: bool,
    writing: bool,
    /// Its socket is full, and epoll will say when that ends.
    blocked: bool,
    /// It has shut its end, so that no further edge will come.
    hung_up: bool,
}

pub struct Groups {
    epoll: Arc<Epoll>,
    clients: HashMap<Token, Client>,
    members: HashMap<ClientId, Token>,
    by_key: HashMap<MemberKey, Token>,
    /// Those with input, in the order in which they get their turns.
    reading: VecDeque<(Token, Wait)>,
    writing: VecDeque<Token>,
    /// Those so far behind that their groups wait for them.
    full: BTreeSet<Token>,
    check_at: BootTime,
    last_number: u64,
}

impl Groups {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            clients: HashMap::new(),
            members: HashMap::new(),
            by_key: HashMap::new(),
            reading: VecDeque::new(),
            writing: VecDeque::new(),
            full: BTreeSet::new(),
            check_at: BootTime::NEVER,
            last_number: 0,
        })
    }

    pub fn adopt(&mut self, stream: UnixStream) {
        self.last_number += 1;
        let token = self.last_number;
        let watched = self.clients.len() < MAX_CLIENTS
            && frame::widen(&stream).is_ok()
            && self.epoll.add(&stream, EpollEvent::new(INPUT, token)).is_ok();
        if !watched {
            let why = format!("this node has no room for another group connection; it serves up to {MAX_CLIENTS}");
            let notice = frame::json(&Notice::Closed(RefusalKind::Busy.because(why)));
            return drop(frame::send(&stream, &[io::IoSlice::new(&notice)]));
        }
        let client = Client {
            stream,
            reader: Reader::default(),
            queue: Queue::default(),
            allowance: Allowance::new(false),
            state: State::Idle,
            reading: false,
            writing: false,
            blocked: false,
            hung_up: false,
        };
        self.clients.insert(token, client);
    }

    /// Where its members' sockets are watched. The caller waits on it, and passes their events to `note_ready`.
    pub fn epoll(&self) -> Arc<Epoll> {
        self.epoll.clone()
    }

    pub fn note_ready(&mut self, event: &EpollEvent) {
        let (token, flags) = (event.data(), event.events());
        let Some(client) = self.clients.get_mut(&token) else { return };
        let gone = flags.intersects(EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
        client.hung_up |= gone || flags.contains(EpollFlags::EPOLLRDHUP);
        if flags != EpollFlags::EPOLLOUT && !client.state.is_closing() && !std::mem::replace(&mut client.reading, true)
        {
            self.reading.push_back((token, Wait::Nothing));
        }
        if client.blocked && (gone || flags.contains(EpollFlags::EPOLLOUT)) {
            self.schedule_write(token);
        }
    }

    /// Whether another pass would get something done without any new input.
    pub fn has_work(&self, order: &Order) -> bool {
        !self.writing.is_empty() || self.reading.iter().any(|(_, wait)| self.is_over(wait, order))
    }

    pub fn deadline(&self) -> BootTime {
        self.check_at
    }

    fn tell(&mut self, token: Token, notice: &Notice) {
        self.enqueue(token, &[frame::json(notice).into()]);
    }

    /// Ends its membership, if it has one.
    fn leave(&mut self, token: Token, reason: Reason, order: &mut Order) {
        let Some(client) = self.clients.get_mut(&token) else { return };
        if let Some((id, key)) = client.state.leave() {
            order.submit(id, Action::Leave(reason));
            self.by_key.remove(&key);
        }
    }

    /// Stops its deliveries.
    fn detach(&mut self, token: Token) {
        if let Some(id) = self.clients.get_mut(&token).and_then(|client| std::mem::take(&mut client.state).receiver()) {
            self.members.remove(&id);
        }
    }

    /// Disconnects it. The reason follows the frame that it is in the middle of.
    fn expel(&mut self, token: Token, why: Refusal, order: &mut Order) {
        self.leave(token, Reason::ProcessDown, order);
        self.detach(token);
        self.full.remove(&token);
        let Some(client) = self.clients.get_mut(&token) else { return };
        // Its sends now fail, and that makes it look for the reason. If this fails, it has gone already.
        let _ = client.stream.shutdown(std::net::Shutdown::Read);
        client.queue.keep_first();
        (client.state, client.reader) = (State::Closing, Reader::default());
        self.tell(token, &Notice::Closed(why));
    }

    fn remove(&mut self, token: Token, order: &mut Order) {
        self.leave(token, Reason::ProcessDown, order);
        self.detach(token);
        self.full.remove(&token);
        if let Some(client) = self.clients.remove(&token) {
            // Closing is not enough while the server's thread still holds its copy of the descriptor.
            let _ = self.epoll.delete(&client.stream);
        }
    }
}

pub fn list(order: &Order) -> Listings {
    let listing = |(name, members): (Bytes, Vec<_>)| Listing { name: name.into(), members: processes(&members) };
    Listings { groups: order.groups().into_iter().map(listing).collect() }
}

fn process(process: totem::Process) -> Process {
    Process { node: process.node.get(), pid: process.pid }
}

fn processes(list: &[totem::Process]) -> Vec<Process> {
    list.iter().copied().map(process).collect()
}

fn ring_notice(ring: &Ring) -> Notice {
    let members = ring.members.iter().filter(|member| !member.witness).map(|member| member.id.get()).collect();
    Notice::Ring { seq: ring.id.seq.0, representative: ring.id.representative.get(), members }
}
