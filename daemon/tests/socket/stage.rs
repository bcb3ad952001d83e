//! The real server and page, with the test in the place of the protocol thread.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quorum::{Answer, Lease, Request, Status};
use quorumd::clients::json;
use quorumd::config_watcher::ConfigWatcher;
use quorumd::handle::{self, Change, Command, Port};
use quorumd::os::clock;
use quorumd::storage::history::Archive;
use quorumd::view;
use quorumd_config::ConfigFile;
use quorumd_config::Loaded;
use quorumd_ipc::{Client, PageWriter};
use quorumd_state::history::HistoryBuffer;
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::oneshot;
use totem::{Departure, Incarnation, Member, NodeId, Ring, RingId, RingSeq};

pub const LONG: Duration = Duration::from_secs(60);
const CONFIG: &str = "[cluster]\nname = 'test'\n[[node]]\nid = 1\naddresses = ['127.0.0.1']\n";

pub fn id(id: u32) -> NodeId {
    NodeId::new(id).unwrap()
}

/// Node 1 leads this ring, for as long as the lease lasts.
pub fn ring(seq: u64, members: &[u32], lease: Option<Duration>) -> Status {
    let member = |&node| Member { id: id(node), incarnation: Incarnation(0), witness: false };
    let ring_id = RingId { seq: RingSeq(seq), representative: id(1) };
    let leader = Some(id(1));
    Status {
        node_id: id(1),
        ring: Arc::new(Ring { id: ring_id, members: members.iter().map(member).collect(), leader }),
        expected_votes: 3,
        total_votes: members.len() as u32,
        quorum: 2,
        lease: lease.map(|length| Lease {
            until: clock::now() + length,
            grace: Duration::ZERO,
            leader,
            term: seq,
            giving_up: None,
        }),
    }
}

pub struct Stage {
    pub port: Port,
    page: PageWriter,
    pub socket: PathBuf,
    _folder: TempDir,
}

impl Stage {
    pub fn new(status: Status) -> Self {
        let folder = TempDir::new().unwrap();
        let socket = folder.path().join("socket");
        let handle::Ends { handle, port, changes, .. } = handle::open(status.clone()).unwrap();
        let (writer, page) = PageWriter::create().unwrap();
        let file = ConfigFile::parse(&folder.path().join("quorumd.toml"), CONFIG).unwrap();
        let config_watcher = ConfigWatcher::spawn(&file, handle.clone()).unwrap();
        let config = tokio::sync::watch::channel(Arc::new(Loaded { allowed: file.access().0, file })).1;
        let listener = UnixListener::bind(&socket).unwrap();
        let (history, holder_lock) = (Archive::new(HistoryBuffer::default()).0, tempfile::tempfile());
        std::thread::spawn(move || {
            json::run(json::Setup { listener, handle, changes, config, config_watcher, page, history, holder_lock })
                .unwrap()
        });
        let mut stage = Self { port, page: writer, socket, _folder: folder };
        stage.renew(status);
        stage
    }

    pub fn renew(&mut self, status: Status) {
        self.page.publish(view::snapshot(&status));
        self.port.publish(Arc::new(status));
    }

    pub fn change(&mut self, status: Status, joined: &[u32], left: &[(u32, Departure)]) {
        self.renew(status.clone());
        let joined = joined.iter().copied().map(id).collect();
        let left = left.iter().map(|&(node, why)| (id(node), why)).collect();
        self.port.tell(Change::Status { status: Arc::new(status), joined, left });
    }

    pub fn next_request(&mut self) -> (Request, oneshot::Sender<Answer>) {
        let (began, mut batch) = (Instant::now(), Vec::new());
        while batch.is_empty() {
            assert!(began.elapsed() < LONG, "no request came");
            std::thread::sleep(Duration::from_millis(1));
            self.port.take(&mut batch, 1);
            batch.retain(|command| !matches!(command, Command::File(_)));
        }
        let Some(Command::Request(request, answer)) = batch.pop() else { panic!("not a request") };
        (request, answer)
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.socket).unwrap()
    }

    pub fn raw(&self) -> Raw {
        let stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream.set_write_timeout(Some(LONG)).unwrap();
        Raw(BufReader::with_capacity(1024, stream))
    }
}

/// A client that uses no library.
pub struct Raw(pub BufReader<UnixStream>);

impl Raw {
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn read(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn ask(&mut self, request: impl AsRef<[u8]>) -> Value {
        self.send([request.as_ref(), b"\n"].concat());
        self.read()
    }
}
