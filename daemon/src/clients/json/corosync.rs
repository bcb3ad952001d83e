//! A connection of the compatibility library for corosync's clients.

use std::os::fd::AsFd;
use std::rc::Rc;

use quorumd_ipc::RefusalKind;
use quorumd_ipc::corosync::{Answer, Call};

use super::Server;
use super::outbox::Outbox;
use crate::clients::answer::{Refused, line};
use crate::clients::corosync::Client;
use crate::clients::level::Level;

/// Returns whether the connection goes on.
pub async fn serve<'a>(
    server: &'a Server,
    outbox: &Rc<Outbox>,
    call: Call,
    level: Level,
    client: &mut Option<Client<'a>>,
) -> Result<bool, Refused> {
    match call {
        Call::Ask(ask) => {
            server.hub.catch_up().await;
            outbox.answer(line(&Answer { ok: server.corosync.answer(ask, level).await? }));
            Ok(true)
        }
        Call::Introduce { service, pid, process_name } => {
            *client = Some(server.corosync.introduce(service, pid, &process_name));
            outbox.answer(line(&Answer { ok: server.handle.status().0.node_id.get() }));
            Ok(true)
        }
        Call::Listen => {
            let sink = outbox.clone();
            let listening = server.corosync.listen(level, move |notice| sink.answer(line(notice)));
            outbox.answer(line(&Answer { ok: listening.number }));
            outbox.linger();
            std::future::pending().await
        }
        Call::OtherEnd => {
            outbox.is_sent().await;
            let sent = outbox.answer_with(line(&Answer { ok: () }), outbox.stream.as_fd());
            sent.then_some(false).ok_or_else(|| RefusalKind::Busy.because("cannot pass a descriptor just now").into())
        }
    }
}
