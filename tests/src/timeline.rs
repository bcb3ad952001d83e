//! What happened in a run, for people. A sweep keeps none, and replays the seeds that fail.

use std::cell::RefCell;
use std::fmt::{self, Write};
use std::io;

use quorum::{Reply, Request, Status};
use totem::NodeId;

use crate::{SECOND, Time, spans};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Nothing,
    /// Faults, requests, answers, and each change of ring or quorum.
    Story,
    /// Also obstacles, events and disk writes.
    Reasons,
    /// Also every packet and every renewal of a lease.
    Packets,
}

thread_local! {
    static TRACES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct Traces;

impl io::Write for Traces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TRACES.with_borrow_mut(|traces| io::Write::write(traces, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Timeline {
    detail: Detail,
    pub text: String,
}

impl Timeline {
    pub fn new(detail: Detail) -> Self {
        if detail == Detail::Packets {
            let subscriber = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
            // It fails only if an earlier timeline has set it.
            drop(subscriber.with_max_level(tracing::Level::TRACE).with_writer(|| Traces).try_init());
        }
        Self { detail, text: String::new() }
    }

    /// Notes the messages that the node which just ran has sent, as it traced them.
    pub fn note_traces(&mut self, at: Time, node: NodeId) {
        if self.shows(Detail::Packets) {
            for line in String::from_utf8_lossy(&TRACES.take()).lines() {
                self.note(Detail::Packets, at, Some(node), || line.to_owned());
            }
        }
    }

    pub fn shows(&self, detail: Detail) -> bool {
        detail <= self.detail
    }

    #[inline]
    pub fn note(&mut self, detail: Detail, at: Time, node: Option<NodeId>, line: impl FnOnce() -> String) {
        if self.shows(detail) {
            let who = node.map_or("--".into(), |id| format!("n{id}"));
            writeln!(self.text, "{:>12} {who:>4}  {}", Seconds(at).to_string(), line()).expect("a string grows");
        }
    }
}

pub struct Seconds(pub Time);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:06}", self.0 / SECOND, self.0 % SECOND / 1000)
    }
}

pub fn describe_status(status: &Status) -> String {
    let Status { ring, total_votes, expected_votes, quorum, .. } = status;
    let state = match status.lease {
        Some(lease) => format!("QUORATE leader={}", lease.leader.map_or("none".into(), |id| id.to_string())),
        None => "inquorate".into(),
    };
    let (seq, representative, members) = (ring.id.seq.0, ring.id.representative, spans(ring.ids()));
    format!("ring {seq}/{representative} [{members}] votes {total_votes}/{expected_votes} need {quorum} {state}")
}

/// Values are told apart by their first bytes.
pub fn describe_value(value: Option<&[u8]>) -> String {
    value.map_or("nothing".into(), |bytes| String::from_utf8_lossy(&bytes[..bytes.len().min(24)]).trim().into())
}

pub fn describe_request(request: &Request) -> String {
    match request {
        Request::Write(write) => {
            format!("write {}={} if {:.60}", write.key, describe_value(write.value.as_deref()), debug(&write.only_if))
        }
        Request::Add { id, spec } => format!("add {id} with {} votes", spec.votes),
        Request::Reload { dry_run, by_signal, .. } => format!("reload, dry run {dry_run}, by signal {by_signal}"),
        other => debug(other),
    }
}

pub fn describe_reply(reply: &Reply) -> String {
    let pair = |attr: &quorum::AttrChange| format!("{}={}", attr.key(), describe_value(attr.value()));
    match reply {
        Reply::Attr(attr) => describe_value(attr.as_ref().map(|attr| &*attr.value)),
        Reply::Attrs(attrs) => attrs.iter().map(pair).collect::<Vec<_>>().join(" "),
        Reply::Written { revision } => format!("written as revision {revision}"),
        Reply::Done(lines) => format!("done: {}", lines.join("; ")),
    }
}

pub(crate) fn debug(value: &impl fmt::Debug) -> String {
    format!("{value:?}")
}
