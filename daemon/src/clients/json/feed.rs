//! Sending listings and changes of attributes. They go in small parts, one connection at a time, so that no other
//! client waits for more than one part, however many watch.

use std::rc::Rc;

use bytes::Bytes;
use quorum::Attrs;
use quorumd_ipc::{Refusal, RefusalKind};
use socket2::SockRef;
use tokio::task::{self, JoinHandle};

use super::Server;
use super::access::Peer;
use super::attr_log::Cursor;
use super::budget::FOR_CHANGES;
use super::outbox::Outbox;
use crate::clients::level::Level;

const PART: usize = 16 << 10;
/// The kernel holds about 200 KiB for a socket that is not read. Watchers beyond these get room for two parts.
const FULL_SIZE_SOCKETS: usize = 128;

/// A watch of attributes, which ends on drop.
pub struct Feed(JoinHandle<()>);

impl Feed {
    pub fn start(server: Rc<Server>, peer: Rc<Peer>, outbox: Rc<Outbox>, cursor: Cursor) -> Self {
        if server.attr_log.watchers() > FULL_SIZE_SOCKETS {
            let _ = SockRef::from(&outbox.stream).set_send_buffer_size(PART);
        }
        Self(task::spawn_local(async move {
            let Err(refusal) = send_changes(&server, &peer, &outbox, &cursor).await;
            outbox.close_because(&refusal);
        }))
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn too_slow() -> Refusal {
    let limit = FOR_CHANGES >> 20;
    RefusalKind::TooSlow.because(format!("this client fell more than {limit} MiB of changes behind; watch anew"))
}

async fn send_changes(
    server: &Server,
    peer: &Peer,
    outbox: &Outbox,
    cursor: &Cursor,
) -> Result<std::convert::Infallible, Refusal> {
    // How much of a long line has been sent. The log keeps the line until all of it has.
    let mut sent = 0;
    loop {
        cursor.falls_behind().await;
        match sent {
            0 => outbox.is_sent().await,
            _ => outbox.is_drained().await,
        }
        let _turn = server.feed_turn.lock().await;
        // A reload may have taken its rights away.
        server.level(peer).check(Level::Program, peer.uid)?;
        let unread = cursor.unread(PART).ok_or_else(too_slow)?;
        cursor.move_to(match &unread.lines[..] {
            _ if sent == 0 && !outbox.is_idle() => continue,
            [(place, line)] if line.len() > PART => {
                let end = line.len().min(sent + PART);
                outbox.answer_part(Bytes::copy_from_slice(&line[sent..end]));
                sent = end % line.len();
                if sent == 0 { unread.end } else { *place }
            }
            lines => {
                lines.get(outbox.offer(lines.iter().map(|(_, line)| line))).map_or(unread.end, |(place, _)| *place)
            }
        });
        task::yield_now().await;
    }
}

/// Sends a `quorumd_ipc::Listing`, which is never in memory as a whole.
pub async fn send_listing(server: &Server, outbox: &Outbox, attrs: &Attrs, prefix: &str) {
    outbox.is_sent().await;
    let (began, mut text) = (server.attr_log.total(), br#"{"attrs":["#.to_vec());
    let mut turn = None;
    for (nth, attr) in attrs.with_prefix(prefix).enumerate() {
        text.extend_from_slice(if nth == 0 { br#"{"key":""# } else { br#",{"key":""# });
        escape(attr.key(), &mut text);
        text.extend_from_slice(br#"","value":""#);
        let mut value = attr.value().unwrap_or_default();
        loop {
            if text.len() >= PART {
                outbox.answer_part(std::mem::take(&mut text).into());
                task::yield_now().await;
                turn.take();
                outbox.is_drained().await;
                turn = Some(server.feed_turn.lock().await);
                // The values that have been overwritten since are kept for this listing alone.
                if server.attr_log.total() - began > FOR_CHANGES as u64 {
                    return outbox.close_because(&too_slow());
                }
            }
            let Some(piece) = take_piece(&mut value) else { break };
            escape(&String::from_utf8_lossy(piece), &mut text);
        }
        text.extend_from_slice(format!(r#"","revision":{}}}"#, attr.revision()).as_bytes());
    }
    text.extend_from_slice(b"]}\n");
    outbox.answer_part(text.into());
}

/// About half a part, which ends with a whole character.
fn take_piece<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    let is_continuation = |byte: &&u8| **byte & 0xc0 == 0x80;
    let most = text.len().min(PART / 2);
    let length = most + text[most..].iter().take_while(is_continuation).count();
    text.split_off(..length).filter(|piece| !piece.is_empty())
}

/// Appends a JSON string, without its quotes.
fn escape(text: &str, out: &mut Vec<u8>) {
    let start = out.len();
    serde_json::to_writer(&mut *out, text).expect("a string is written to memory");
    out.pop();
    out.remove(start);
}
