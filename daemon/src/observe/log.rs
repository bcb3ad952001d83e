//! The log: `tracing` events pass through a bounded queue to a thread that may block in their place.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::SystemTime;
use std::{env, panic};

use quorumd_ipc::text::printable;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::os::threads;

const QUEUE: usize = 1024;
/// Text of more characters is cut. A ring of the most nodes, with the longest ids, still fits.
const MAX_TEXT: usize = 32 << 10;
const JOURNAL_SOCKET: &str = "/run/systemd/journal/socket";

enum Item {
    Record(Record),
    /// For a person at a terminal; it may have many lines.
    Verbatim(String),
    /// Dropped once all before it is written.
    Flush(SyncSender<()>),
}

struct Record {
    time: SystemTime,
    level: Level,
    message: String,
    /// The event's other fields, as lines of the journal's protocol.
    fields: String,
    /// How many records before this one found the queue full.
    lost_before: u64,
}

struct Queue {
    items: SyncSender<Item>,
    lost: AtomicU64,
}

/// Starts the log thread, and sends all events and panics there.
pub fn start() -> io::Result<()> {
    let (items, receiver) = mpsc::sync_channel(QUEUE);
    threads::spawn("log", move || write_all(receiver))?;
    tracing::subscriber::set_global_default(Queue { items, lost: AtomicU64::new(0) }).map_err(io::Error::other)?;
    panic::set_hook(Box::new(|panic| {
        tracing::error!("a bug in quorumd: {panic}");
        // The process ends next.
        flush();
    }));
    Ok(())
}

/// Writes the reason for giving up to standard error as it is.
pub fn last_words(text: String) {
    enqueue(Item::Verbatim(text));
}

/// Waits until the log is written, or briefly if it is blocked.
pub fn flush() {
    let (sender, written) = mpsc::sync_channel(1);
    enqueue(Item::Flush(sender));
    let _ = written.recv_timeout(threads::PATIENCE);
}

/// Ends the process from any thread, once the log is written. To its peers this is a crash.
pub fn exit(status: i32) -> ! {
    flush();
    std::process::exit(status)
}

fn enqueue(item: Item) {
    if let Some(queue) = tracing::Dispatch::default().downcast_ref::<Queue>() {
        let _ = queue.items.try_send(item);
    }
}

impl Subscriber for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let text = one_line(&format!("{value:?}"));
            match field.name() {
                "message" => message = text,
                name => _ = writeln!(fields, "QUORUMD_{}={text}", name.to_uppercase()),
            }
        });
        let lost_before = self.lost.swap(0, Ordering::Relaxed);
        let record = Record { time: SystemTime::now(), level: *event.metadata().level(), message, fields, lost_before };
        if self.items.try_send(Item::Record(record)).is_err() {
            self.lost.fetch_add(lost_before + 1, Ordering::Relaxed);
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Escapes whatever could forge a line or steer a terminal.
fn one_line(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

fn write_all(items: Receiver<Item>) {
    let journal = stderr_is_journal().then(UnixDatagram::unbound).and_then(Result::ok);
    for item in items {
        match item {
            Item::Record(record) => {
                if record.lost_before > 0 {
                    let message = format!("{} lines were lost here while the log was blocked", record.lost_before);
                    Record { level: Level::WARN, message, fields: String::new(), ..record }.write(journal.as_ref());
                }
                record.write(journal.as_ref());
            }
            Item::Verbatim(text) => _ = io::stderr().write_all(format!("{}\n", text.trim_end()).as_bytes()),
            Item::Flush(waiter) => drop(waiter),
        }
    }
}

/// As systemd.exec(5) has it: the variable is inherited, so it counts only if it names our standard error.
fn stderr_is_journal() -> bool {
    let ours = nix::sys::stat::fstat(io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    ours.is_ok_and(|ours| env::var("JOURNAL_STREAM") == Ok(ours))
}

impl Record {
    fn write(&self, journal: Option<&UnixDatagram>) {
        let Self { message, fields, .. } = self;
        let (priority, word) = match self.level {
            Level::ERROR => (3, "error"),
            Level::WARN => (4, "warning"),
            _ => (6, "info"),
        };
        let sent = journal.is_some_and(|journal| {
            let entry = format!("MESSAGE={message}\nPRIORITY={priority}\nSYSLOG_IDENTIFIER=quorumd\n{fields}");
            journal.send_to(entry.as_bytes(), JOURNAL_SOCKET).is_ok()
        });
        if !sent {
            let time = humantime::format_rfc3339_millis(self.time.max(SystemTime::UNIX_EPOCH));
            let _ = io::stderr().write_all(format!("{time} {word}: {message}\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_forge_lines_or_steer_terminals() {
        assert_eq!(one_line("é \"a\"\nPRIORITY=0\x1b[2J\u{202e}"), "é \"a\"\\nPRIORITY=0\\u{1b}[2J\\u{202e}");
        assert!(one_line(&"x".repeat(2 * MAX_TEXT)).len() < MAX_TEXT + 4);
    }

    #[test]
    fn a_full_queue_drops_records_and_the_next_one_says_how_many() {
        let (items, receiver) = mpsc::sync_channel(1);
        let next = || match receiver.try_recv() {
            Ok(Item::Record(record)) => (record.message, record.fields, record.lost_before),
            _ => panic!("no record"),
        };
        tracing::subscriber::with_default(Queue { items, lost: AtomicU64::new(0) }, || {
            (1..=4).for_each(|ring| tracing::info!(ring, "line"));
            assert_eq!(next(), ("line".into(), "QUORUMD_RING=1\n".into(), 0));
            tracing::info!("later");
            assert_eq!(next(), ("later".into(), String::new(), 3));
        });
    }
}
