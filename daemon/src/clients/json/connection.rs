//! One client: its requests are answered one by one, in order, while its watches go on.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

use quorum::Request as Order;
use quorumd_ipc::{Claim, Done, MAX_LINE, RefusalKind, Request};
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::sync::SemaphorePermit;

use super::access::Peer;
use super::feed::{self, Feed};
use super::holders::Holder;
use super::hub::{Subscription, Topic};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::{Server, attrs, changes, corosync};
use crate::clients::answer::{Refused, line};
use crate::clients::corosync::Client;
use crate::clients::level::Level;
use crate::handle::Command;
use crate::view;

/// The longest line of a guest.
const MAX_GUEST_LINE: usize = 16 << 10;

struct Connection<'a> {
    server: &'a Rc<Server>,
    peer: Rc<Peer>,
    outbox: Rc<Outbox>,
    status_watch: Option<Subscription<'a>>,
    attr_watch: Option<(Subscription<'a>, Feed)>,
    page_sent: bool,
    /// The protocol thread, or the client itself, has taken the socket over.
    handed_over: bool,
    holder: Option<Holder>,
    library_client: Option<Client<'a>>,
}

pub async fn serve(server: Rc<Server>, stream: UnixStream, peer: Peer) {
    let outbox = Rc::new(Outbox::new(stream, server.budget.share(peer.uid)));
    let _admission = match server.accounts.admit(&peer) {
        Ok(admission) => admission,
        Err(refusal) => return outbox.close_because(&refusal),
    };
    let mut connection = Connection {
        server: &server,
        peer: Rc::new(peer),
        outbox: outbox.clone(),
        status_watch: None,
        attr_watch: None,
        page_sent: false,
        handed_over: false,
        holder: None,
        library_client: None,
    };
    tokio::select! {
        biased;
        refusal = outbox.share.revoked() => outbox.close_because(&refusal),
        () = connection.run() => {}
        () = outbox.pump() => {}
    }
}

impl<'a> Connection<'a> {
    async fn run(&mut self) {
        let mut inbox = Inbox::default();
        while !self.handed_over {
            self.outbox.has_room().await;
            let max_line = if self.level() > Level::Guest { MAX_LINE } else { MAX_GUEST_LINE };
            let result = match inbox.next(&self.outbox.stream, &self.outbox.share, max_line).await {
                // Boxed, so that an idle connection does not hold room for it.
                Some(Ok(request)) => Box::pin(self.handle(request)).await,
                Some(Err(refusal)) => Err(refusal.into()),
                None => break,
            };
            if let Err(Refused(refusal)) = result {
                self.answer(&refusal);
            }
        }
        // A client that has only closed its sending half still gets its answers, and its changes.
        if self.status_watch.is_some() || self.attr_watch.is_some() {
            self.outbox.linger();
            std::future::pending::<()>().await;
        }
        self.outbox.is_sent().await;
    }

    fn level(&self) -> Level {
        self.server.level(&self.peer)
    }

    /// Guests take turns, so that they cannot crowd out the ring's work or others' requests.
    async fn admit(&self, request: &Request) -> Result<Option<SemaphorePermit<'a>>, Refused> {
        use Request::*;
        let level = self.level();
        level.check(Level::needed_for(request), self.peer.uid)?;
        match request {
            AttrGet { .. } | AttrList { .. } | AttrWatch { .. } if self.server.handle.is_witness() => {
                Err(Refused::invalid("this node is a witness and serves no attributes; use another node"))
            }
            Report | Groups | History { .. } | OkToStop { .. } if level == Level::Guest => {
                Ok(self.server.guest_reads.acquire().await.ok())
            }
            _ => Ok(None),
        }
    }

    fn answer(&self, value: &impl Serialize) {
        self.outbox.answer(line(value));
    }

    async fn handle(&mut self, request: Request) -> Result<(), Refused> {
        let Server { handle, hub, config, .. } = &**self.server;
        let _turn = self.admit(&request).await?;
        match request {
            Request::Status => {
                let (status, now) = if self.status_watch.is_some() { hub.status() } else { handle.status() };
                self.answer(&view::status(&status, now));
            }
            Request::Watch => {
                hub.catch_up().await;
                let (status, now) = hub.status();
                self.answer(&view::change(&status, now, &status.ring.ids().collect::<Vec<_>>(), &[]));
                self.status_watch = Some(hub.subscribe(&self.outbox, Topic::Status));
            }
            Request::Page => self.send_page().await?,
            Request::Groups => self.answer(&handle.groups().await?),
            Request::Group => self.hand_over().await?,
            Request::Report => {
                self.server.config_watcher.catch_up().await;
                let mut report = handle.report().await?;
                let (current, now) = handle.status();
                // Only the lease can go out of date while the report is on its way.
                if current.ring.id == report.status.ring.id || current.lease.is_none() {
                    report.status.lease = report.status.lease.and(current.lease);
                }
                self.answer(&view::report(report, now, &config.borrow().file, handle.files()));
            }
            Request::History { last } => self.answer(&self.server.history.last(last)),
            Request::Hold { of, stop_timeout_ms } => {
                self.hold(of, Duration::from_millis(stop_timeout_ms.unwrap_or(0))).await?
            }
            Request::Release => {
                self.holder.take().ok_or_else(|| Refused::invalid("this connection holds nothing"))?.release();
                self.answer(&Done { changes: Vec::new() });
            }
            Request::OkToStop { nodes } => self.answer(&changes::ok_to_stop(handle, &nodes).await?),
            Request::AttrGet { key, stale } => self.answer(&attrs::get(handle, attrs::bounded(key), stale).await?),
            Request::AttrList { prefix, stale } => {
                let prefix = attrs::bounded(prefix);
                feed::send_listing(self.server, &self.outbox, &attrs::list(handle, stale).await?, &prefix).await;
            }
            Request::AttrSet { key, value, only_if } => {
                self.answer(&attrs::write(handle, key, Some(value), only_if).await?);
            }
            Request::AttrDel { key, only_if } => {
                self.answer(&attrs::write(handle, key, None, only_if).await?);
            }
            Request::AttrWatch { prefix } => self.watch_attrs(attrs::bounded(prefix)).await?,
            Request::Corosync { call } => {
                let (level, client) = (self.level(), &mut self.library_client);
                self.handed_over = !corosync::serve(self.server, &self.outbox, call, level, client).await?;
            }
            Request::Add { node } => self.answer(&changes::add(self.server, node).await?),
            Request::Remove { node } => {
                self.order(Order::Remove { id: changes::identify(handle, &node).await? }).await?;
            }
            Request::Votes { node, votes } => {
                let id = changes::identify(handle, &node).await?;
                self.order(Order::SetVotes { id, votes }).await?;
            }
            Request::ExpectedVotes { votes, force } => self.order(Order::SetExpectedVotes { votes, force }).await?,
            Request::Reload { dry_run, by_signal } => {
                self.answer(&changes::done(handle.reload(dry_run, by_signal).await)?)
            }
            Request::Leave => self.order(Order::Leave).await?,
            Request::CancelLeave => self.order(Order::CancelLeave).await?,
            Request::StepDown => self.order(Order::StepDown).await?,
            Request::Found => self.order(Order::Found).await?,
            Request::Unblock => self.order(Order::Unblock).await?,
            Request::RotateKey { key } => self.order(Order::RotateKey(changes::key(key)?)).await?,
        }
        Ok(())
    }

    async fn watch_attrs(&mut self, prefix: String) -> Result<(), Refused> {
        let Server { handle, hub, attr_log, .. } = &**self.server;
        self.outbox.is_sent().await;
        self.attr_watch = None;
        hub.catch_up().await;
        let (subscription, mut cursor) = (hub.subscribe(&self.outbox, Topic::Attrs), attr_log.follow(prefix.clone()));
        let (attrs, known_up_to) = attrs::list_for_watch(handle, &prefix).await?;
        hub.catch_up().await;
        cursor.skip_up_to(known_up_to);
        feed::send_listing(self.server, &self.outbox, &attrs, &prefix).await;
        let feed = Feed::start(self.server.clone(), self.peer.clone(), self.outbox.clone(), cursor);
        self.attr_watch = Some((subscription, feed));
        Ok(())
    }

    async fn order(&self, order: Order) -> Result<(), Refused> {
        self.server.config_watcher.catch_up().await;
        self.answer(&changes::done(self.server.handle.request(order).await)?);
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<(), Refused> {
        let handle = &self.server.handle;
        let stream = self.outbox.stream.as_fd().try_clone_to_owned();
        let stream =
            stream.map_err(|error| RefusalKind::Busy.because(format!("cannot serve another member: {error}")))?;
        self.outbox.is_sent().await;
        (self.status_watch, self.attr_watch, self.handed_over) = (None, None, true);
        let (status, now) = handle.status();
        self.answer(&view::status(&status, now));
        self.outbox.is_sent().await;
        Ok(handle.send(Command::Adopt(stream.into())).await?)
    }

    async fn send_page(&mut self) -> Result<(), Refused> {
        // Descriptors that wait unread in a socket count against the daemon's limit.
        if self.page_sent {
            return Err(Refused::invalid("this connection has had the page already"));
        }
        self.page_sent = true;
        self.send_status_with(self.server.page.as_fd()).await
    }

    async fn hold(&mut self, claim: Claim, stop_timeout: Duration) -> Result<(), Refused> {
        let holders = &self.server.holders;
        if self.holder.is_some() {
            return Err(Refused::invalid("this connection is a holder already; release first"));
        }
        let lock = holders.lock()?;
        let holder = holders.add(claim, stop_timeout).await?;
        self.send_status_with(lock).await?;
        self.holder = Some(holder);
        Ok(())
    }

    async fn send_status_with(&self, descriptor: BorrowedFd<'_>) -> Result<(), Refused> {
        self.outbox.is_sent().await;
        let (status, now) = self.server.handle.status();
        let sent = self.outbox.answer_with(line(&view::status(&status, now)), descriptor);
        sent.then_some(())
            .ok_or_else(|| RefusalKind::Busy.because("cannot send a descriptor just now; try again").into())
    }
}
