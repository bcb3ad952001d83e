//! One client: its requests are answered one by one, in order, while its watches go on.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use quorum::Request as Order;
use quorumd_ipc::{Claim, Done, MAX_LINE, RefusalKind, Request};
use serde::Serialize;
use tokio::net::UnixStream;
use tokio::sync::SemaphorePermit;

use super::access::Peer;
use super::holders::Holder;
use super::hub::{Subscription, Topic};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::{LARGE_READ, Server, attrs, changes, corosync};
use crate::clients::answer::{Refused, line};
use crate::handle::Command;
use crate::view;

/// The longest line of a user who may only read.
const MAX_GUEST_LINE: usize = 16 << 10;

struct Connection<'a> {
    server: &'a Server,
    peer: Peer,
    outbox: Rc<Outbox>,
    status_watch: Option<Subscription<'a>>,
    attr_watch: Option<Subscription<'a>>,
    page_sent: bool,
    /// The protocol thread, or the client itself, has taken the socket over.
    handed_over: bool,
    holder: Option<Holder>,
}

pub async fn serve(server: Rc<Server>, stream: UnixStream, peer: Peer) {
    let admission = match server.accounts.admit(&peer) {
        Ok(admission) => admission,
        Err(refusal) => return Outbox::new(stream, Rc::default()).close_because(&refusal),
    };
    let outbox = Rc::new(Outbox::new(stream, admission.account.clone()));
    let mut connection = Connection {
        server: &server,
        peer,
        outbox: outbox.clone(),
        status_watch: None,
        attr_watch: None,
        page_sent: false,
        handed_over: false,
        holder: None,
    };
    tokio::select! {
        biased;
        () = connection.run() => {}
        () = outbox.pump() => {}
    }
}

impl<'a> Connection<'a> {
    async fn run(&mut self) {
        let mut inbox = Inbox::default();
        while !self.handed_over {
            self.outbox.has_room().await;
            let max_line = if self.may_change() { MAX_LINE } else { MAX_GUEST_LINE };
            let result = match inbox.next(&self.outbox.stream, max_line).await {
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

    /// Judged anew each time, so that a reload takes rights away from open connections too.
    fn may_change(&self) -> bool {
        self.peer.may_change(&self.server.config.borrow().allowed)
            || self.server.corosync.grants(self.peer.uid, &self.peer.gids)
    }

    /// The server, for a request that changes something.
    fn changer(&self) -> Result<&'a Server, Refused> {
        let uid = self.peer.uid;
        self.may_change().then_some(self.server).ok_or_else(|| {
            let advice = "run this as root, or name the user or one of its groups under [access] in the config";
            RefusalKind::Denied.because(format!("permission denied: user {uid} may only read; {advice}")).into()
        })
    }

    /// Users who may only read take turns, so that they cannot crowd out the ring's work or others' requests.
    async fn turn(&self, weight: u32) -> Option<SemaphorePermit<'a>> {
        if self.may_change() { None } else { self.server.guest_reads.acquire_many(weight).await.ok() }
    }

    fn answer(&self, value: &impl Serialize) {
        self.outbox.answer(line(value));
    }

    async fn handle(&mut self, request: Request) -> Result<(), Refused> {
        let Server { handle, hub, config, .. } = self.server;
        let _turn = match request {
            Request::AttrGet { .. } => self.turn(1).await,
            Request::Report
            | Request::Groups
            | Request::History { .. }
            | Request::OkToStop { .. }
            | Request::AttrList { .. }
            | Request::AttrWatch { .. } => self.turn(LARGE_READ).await,
            _ => None,
        };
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
                let mut report = handle.report().await?;
                let (current, now) = handle.status();
                // Only the lease can go out of date while the report is on its way.
                if current.ring.id == report.status.ring.id || current.lease.is_none() {
                    report.status.lease = report.status.lease.and(current.lease);
                }
                self.answer(&view::report(report, now, &config.borrow().file));
            }
            Request::History { last } => self.answer(&self.server.history.last(last)),
            Request::Hold { of } => self.hold(of).await?,
            Request::Release => {
                self.holder.take().ok_or_else(|| Refused::invalid("this connection holds nothing"))?.release();
                self.answer(&Done { changes: Vec::new() });
            }
            Request::OkToStop { nodes } => self.answer(&changes::ok_to_stop(handle, &nodes).await?),
            Request::AttrGet { key, stale } => self.answer(&attrs::get(handle, key, stale).await?),
            Request::AttrList { prefix, stale } => self.answer(&attrs::list(handle, &prefix, stale).await?),
            Request::AttrSet { key, value, only_if } => {
                self.answer(&attrs::write(&self.changer()?.handle, key, Some(value), only_if).await?);
            }
            Request::AttrDel { key, only_if } => {
                self.answer(&attrs::write(&self.changer()?.handle, key, None, only_if).await?);
            }
            Request::AttrWatch { prefix } => {
                self.attr_watch = None;
                hub.catch_up().await;
                let watch =
                    hub.subscribe(&self.outbox, Topic::Attrs { prefix: prefix.clone(), held: Some(Vec::new()) });
                let (listing, known_up_to) = attrs::list_for_watch(handle, &prefix).await?;
                hub.catch_up().await;
                self.answer(&listing);
                watch.release_after(known_up_to);
                self.attr_watch = Some(watch);
            }
            Request::Corosync { call } => {
                self.handed_over = !corosync::serve(self.changer()?, &self.outbox, call).await?;
            }
            Request::Add { node } => self.answer(&changes::add(self.changer()?, node).await?),
            Request::Remove { node } => {
                self.order(Order::Remove { id: changes::identify(&self.changer()?.handle, &node).await? }).await?;
            }
            Request::Votes { node, votes } => {
                let id = changes::identify(&self.changer()?.handle, &node).await?;
                self.order(Order::SetVotes { id, votes }).await?;
            }
            Request::ExpectedVotes { votes, force } => self.order(Order::SetExpectedVotes { votes, force }).await?,
            Request::Reload { dry_run } => self.answer(&changes::done(self.changer()?.handle.reload(dry_run).await)?),
            Request::Leave => self.order(Order::Leave).await?,
            Request::CancelLeave => self.order(Order::CancelLeave).await?,
            Request::StepDown => self.order(Order::StepDown).await?,
            Request::Unblock => self.order(Order::Unblock).await?,
            Request::RotateKey { key } => self.order(Order::RotateKey(changes::key(key)?)).await?,
        }
        Ok(())
    }

    async fn order(&self, order: Order) -> Result<(), Refused> {
        self.answer(&changes::done(self.changer()?.handle.request(order).await)?);
        Ok(())
    }

    async fn hand_over(&mut self) -> Result<(), Refused> {
        let handle = &self.changer()?.handle;
        let stream = self.outbox.stream.as_fd().try_clone_to_owned();
        let stream =
            stream.map_err(|error| RefusalKind::Busy.because(format!("cannot serve another member: {error}")))?;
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

    async fn hold(&mut self, claim: Claim) -> Result<(), Refused> {
        let holders = &self.changer()?.holders;
        if self.holder.is_some() {
            return Err(Refused::invalid("this connection is a holder already; release first"));
        }
        let lock = holders.lock()?;
        let holder = holders.add(claim).await?;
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
