//! Requests and their answers, blocking and async.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tokio::io::Interest;

use crate::wait::{self, Readiness};
use crate::wire::Wire;
use crate::{
    Added, AsyncAttrWatch, AsyncWatch, Attr, AttrWatch, Change, Claim, Condition, Done, Error, Found, History, Hold,
    Listing, NodeRef, NodeSpec, Page, Report, Request, Result, Secret, Status, Verdict, Watch, Written, clock,
};

/// How long to wait for what the daemon answers by itself, and for what needs the cluster.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(5);
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(60);

fn default_timeout(request: &Request) -> Duration {
    match request {
        Request::Status | Request::Watch | Request::Page | Request::Report | Request::OkToStop { .. } => LOCAL_TIMEOUT,
        Request::Group | Request::Groups => LOCAL_TIMEOUT,
        Request::History { .. } | Request::Hold { .. } | Request::Release => LOCAL_TIMEOUT,
        _ => CLUSTER_TIMEOUT,
    }
}

/// Takes off the time that an answer spent on its way, such as while this process was paused.
fn age(status: &mut Status, asked_ns: u64) {
    let now_ns = clock::now_ns();
    // Only a daemon in another time namespace names a moment outside this span.
    status.clock_ns = status.clock_ns.max(asked_ns).min(now_ns);
    if status.deadline_ns().is_some_and(|deadline| deadline <= now_ns) {
        status.lose_quorum(now_ns);
    }
}

/// A blocking connection to the local daemon.
#[derive(Debug)]
pub struct Client {
    pub(crate) wire: Wire,
    timeout: Option<Duration>,
    page: Option<Page>,
}

impl Client {
    pub fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { wire: Wire::connect(socket.as_ref())?, timeout: None, page: None })
    }

    fn wait(&self, deadline: Option<Instant>) -> Result<bool> {
        wait::block(self.wire.as_fd(), self.wire.has_unsent(), deadline)
    }
}

/// [`Client`] for tokio. A request whose future is dropped may still take effect; the connection stays usable.
#[derive(Debug)]
pub struct AsyncClient {
    wire: Wire,
    timeout: Option<Duration>,
    page: Option<Page>,
    readiness: Readiness,
}

impl AsyncClient {
    /// Does not block. It must be called inside a runtime with I/O and time enabled.
    pub fn connect(socket: impl AsRef<Path>) -> Result<Self> {
        let wire = Wire::connect(socket.as_ref())?;
        let readiness = Readiness::new(&wire, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { wire, timeout: None, page: None, readiness })
    }

    async fn wait(&self, deadline: Option<Instant>) -> Result<bool> {
        self.readiness.wait(self.wire.has_unsent(), deadline).await
    }
}

/// Gives both clients the same methods from one text.
macro_rules! methods {
    ($client:ident, $watch:ident, $attr_watch:ident $(, $async:ident, $await:ident)?) => {
        impl $client {
            /// How long to wait for each answer. By default it is 5 s for the state, and 60 s for all else.
            pub fn set_timeout(&mut self, timeout: Duration) {
                self.timeout = Some(timeout);
            }

            /// Any request that has one answer.
            pub $($async)? fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
                let timeout = self.timeout.unwrap_or_else(|| default_timeout(request));
                self.wire.ask(request)?;
                self.answer(timeout)$(.$await)?
            }

            $($async)? fn answer<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
                let deadline = Instant::now().checked_add(timeout);
                while self.wait(deadline)$(.$await)?? {
                    if let Some(answer) = self.wire.try_answer()? {
                        return Ok(answer);
                    }
                }
                Err(Error::Timeout(timeout))
            }

            pub(crate) fn into_stream(self) -> std::os::unix::net::UnixStream {
                self.wire.into_stream()
            }

            pub $($async)? fn status(&mut self) -> Result<Status> {
                let asked_ns = clock::now_ns();
                let mut status = self.call(&Request::Status)$(.$await)??;
                age(&mut status, asked_ns);
                Ok(status)
            }

            /// The status, with every node, link and reason.
            pub $($async)? fn report(&mut self) -> Result<Report> {
                let asked_ns = clock::now_ns();
                let mut report: Report = self.call(&Request::Report)$(.$await)??;
                age(&mut report.status, asked_ns);
                Ok(report)
            }

            /// Maps the daemon's page, for quorum checks that need no request. It outlives this connection.
            pub $($async)? fn page(&mut self) -> Result<Page> {
                if let Some(page) = &self.page {
                    return Ok(page.clone());
                }
                let asked_ns = clock::now_ns();
                let status: Status = self.call(&Request::Page)$(.$await)??;
                if !(asked_ns..=clock::now_ns()).contains(&status.clock_ns) {
                    return Err(Error::OtherClock);
                }
                let page = Page::from_fd(self.wire.take_descriptor().map_err(Error::Page)?)?;
                Ok(self.page.insert(page).clone())
            }

            /// Follows the state: first as it is now, then every change.
            pub $($async)? fn watch(mut self) -> Result<$watch> {
                let page = self.page()$(.$await)??;
                let first: Change = self.call(&Request::Watch)$(.$await)??;
                $watch::new(self.wire, page, first)
            }

            /// That many of the latest entries of this node's history, or all that are kept.
            pub $($async)? fn history(&mut self, last: Option<usize>) -> Result<History> {
                self.call(&Request::History { last })$(.$await)?
            }

            /// Makes a clean stop, or a change of leader, wait for this client. A connection has one hold at a time.
            pub $($async)? fn hold(&mut self, of: Claim) -> Result<Hold> {
                self.hold_with_stop_timeout(of, Duration::ZERO)$(.$await)?
            }

            /// As `hold`, and a planned stop or hand-over keeps the lease for this long while the client finishes. It
            /// must begin to when [`Page::may_hold`] goes false. While that is under way, a new hold is refused as busy.
            pub $($async)? fn hold_with_stop_timeout(&mut self, of: Claim, stop_timeout: Duration) -> Result<Hold> {
                let stop_timeout_ms = Some(stop_timeout.as_millis().try_into().unwrap_or(u64::MAX)).filter(|ms| *ms > 0);
                self.call::<Status>(&Request::Hold { of, stop_timeout_ms })$(.$await)??;
                Ok(Hold { _lock: self.wire.take_descriptor()? })
            }

            /// Confirms that all which this client did under the hold has stopped.
            pub $($async)? fn release(&mut self, hold: Hold) -> Result<()> {
                drop(hold);
                self.call::<Done>(&Request::Release)$(.$await)?.map(drop)
            }

            /// Whether quorum would outlast the clean stop of these nodes.
            pub $($async)? fn ok_to_stop(&mut self, nodes: Vec<NodeRef>) -> Result<Verdict> {
                self.call(&Request::OkToStop { nodes })$(.$await)?
            }

            /// Sees every write that was acknowledged before, on any node. It needs quorum.
            pub $($async)? fn attr(&mut self, key: &str) -> Result<Option<Attr>> {
                Ok(self.call::<Found>(&Request::AttrGet { key: key.into(), stale: false })$(.$await)??.attr)
            }

            /// What this node holds, with or without quorum.
            pub $($async)? fn stale_attr(&mut self, key: &str) -> Result<Option<Attr>> {
                Ok(self.call::<Found>(&Request::AttrGet { key: key.into(), stale: true })$(.$await)??.attr)
            }

            /// The attributes whose keys begin with `prefix`, sorted. It needs quorum.
            pub $($async)? fn attrs(&mut self, prefix: &str) -> Result<Vec<Attr>> {
                Ok(self.call::<Listing>(&Request::AttrList { prefix: prefix.into(), stale: false })$(.$await)??.attrs)
            }

            /// What this node holds, with or without quorum.
            pub $($async)? fn stale_attrs(&mut self, prefix: &str) -> Result<Vec<Attr>> {
                Ok(self.call::<Listing>(&Request::AttrList { prefix: prefix.into(), stale: true })$(.$await)??.attrs)
            }

            /// Gives the write's revision, once it is durable on a quorum.
            pub $($async)? fn set_attr(&mut self, key: &str, value: &str, only_if: Condition) -> Result<u64> {
                let request = Request::AttrSet { key: key.into(), value: value.into(), only_if };
                Ok(self.call::<Written>(&request)$(.$await)??.revision)
            }

            pub $($async)? fn delete_attr(&mut self, key: &str, only_if: Condition) -> Result<u64> {
                Ok(self.call::<Written>(&Request::AttrDel { key: key.into(), only_if })$(.$await)??.revision)
            }

            /// Gives the attributes under `prefix` that this node holds now, and a watch of every later change.
            pub $($async)? fn watch_attrs(mut self, prefix: &str) -> Result<(Vec<Attr>, $attr_watch)> {
                let now: Listing = self.call(&Request::AttrWatch { prefix: prefix.into() })$(.$await)??;
                Ok((now.attrs, $attr_watch::new(self.wire)?))
            }

            pub $($async)? fn add(&mut self, node: NodeSpec) -> Result<Added> {
                self.call(&Request::Add { node })$(.$await)?
            }

            pub $($async)? fn remove(&mut self, node: NodeRef) -> Result<Done> {
                self.call(&Request::Remove { node })$(.$await)?
            }

            pub $($async)? fn set_votes(&mut self, node: NodeRef, votes: u32) -> Result<Done> {
                self.call(&Request::Votes { node, votes })$(.$await)?
            }

            /// `force` gives quorum to a minority, and so risks a split brain if the rest still run.
            pub $($async)? fn set_expected_votes(&mut self, votes: u32, force: bool) -> Result<Done> {
                self.call(&Request::ExpectedVotes { votes, force })$(.$await)?
            }

            /// Applies this host's file to the cluster.
            pub $($async)? fn reload(&mut self, dry_run: bool) -> Result<Done> {
                self.call(&Request::Reload { dry_run, by_signal: false })$(.$await)?
            }

            /// Returns once the wish is on disk. [`Report::leaving`] shows what it waits for.
            pub $($async)? fn leave(&mut self) -> Result<Done> {
                self.call(&Request::Leave)$(.$await)?
            }

            pub $($async)? fn cancel_leave(&mut self) -> Result<Done> {
                self.call(&Request::CancelLeave)$(.$await)?
            }

            /// Returns once another node leads.
            /// The leader's holders may take long to stop. So unless a timeout was set, this waits for as long as the
            /// daemon keeps its lease, and leaves it to the daemon to give up.
            pub $($async)? fn step_down(&mut self) -> Result<Done> {
                let page = if self.timeout.is_none() { self.page()$(.$await)?.ok() } else { None };
                let mut answer = self.call(&Request::StepDown)$(.$await)?;
                while matches!(answer, Err(Error::Timeout(_))) && page.as_ref().is_some_and(Page::is_quorate) {
                    answer = self.answer(CLUSTER_TIMEOUT)$(.$await)?;
                }
                answer
            }

            /// Stops waiting under `wait_for_all`, this once.
            pub $($async)? fn unblock(&mut self) -> Result<Done> {
                self.call(&Request::Unblock)$(.$await)?
            }

            /// Lets this blank host found its cluster with a majority, where it would wait for every node.
            pub $($async)? fn found(&mut self) -> Result<Done> {
                self.call(&Request::Found)$(.$await)?
            }

            /// `key_file` is the content of the new key file. Save it first: hosts that are down will need it.
            pub $($async)? fn rotate_key(&mut self, key_file: &[u8]) -> Result<Done> {
                self.call(&Request::RotateKey { key: Secret(key_file.into()) })$(.$await)?
            }
        }
    };
}

methods!(Client, Watch, AttrWatch);
methods!(AsyncClient, AsyncWatch, AsyncAttrWatch, async, await);
