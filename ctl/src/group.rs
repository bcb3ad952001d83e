//! `quorumctl group`: ordered messages, to standard output and from standard input.

use std::ffi::OsString;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use anyhow::{Context as _, ensure};
use quorumd_ipc::group::{Event, Group, Join, Listings, MAX_MESSAGE, Process, Reason};
use quorumd_ipc::{Error, Request};
use serde_json::{Value, json};

use super::context::write_out;
use super::text::{id_list, printable, table};
use super::{Context, Outcome};

/// Output is written when no event waits, or when this much has gathered.
const OUTPUT_BATCH: usize = 64 << 10;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Join a group, and print each message as a line; joins, leaves and rings go to standard error
    Listen {
        name: OsString,
        /// Print each message's bytes as they are, with no newline after them
        #[arg(long, conflicts_with = "json")]
        raw: bool,
        /// Exit after this many messages
        #[arg(long, value_name = "N")]
        count: Option<u64>,
    },
    /// Send each line of standard input as a message, and exit once all are delivered
    Send {
        name: OsString,
        /// Send these instead of standard input
        messages: Vec<OsString>,
        /// Send all of standard input, as it is, as one message
        #[arg(long, conflicts_with = "messages")]
        whole: bool,
    },
    /// List the groups and their members
    List,
}

pub fn run(command: Command, context: &Context) -> Outcome {
    match command {
        Command::Listen { name, raw, count } => listen(&join(name.as_bytes(), context)?, raw, count, context)?,
        Command::Send { name, messages, whole } => send(join(name.as_bytes(), context)?, messages, whole)?,
        Command::List => list(context)?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn join(name: &[u8], context: &Context) -> Result<Group, Error> {
    Join::new(name).socket(context.socket()).announce_ring(true).open()
}

fn listen(group: &Group, raw: bool, mut count: Option<u64>, context: &Context) -> anyhow::Result<()> {
    let (mut out, terminal) = (Vec::new(), io::stdout().is_terminal());
    while count != Some(0) {
        let waiting = group.try_recv();
        if out.len() >= OUTPUT_BATCH || !matches!(waiting, Ok(Some(Event::Message { .. }))) {
            write_out(&out)?;
            out.clear();
        }
        let event = waiting?.map_or_else(|| group.recv(), Ok)?;
        if let Event::Message { .. } = event {
            count = count.map(|count| count - 1);
        }
        match event {
            event if context.json => writeln!(out, "{}", as_json(&event))?,
            Event::Message { data, .. } if raw => out.extend_from_slice(&data),
            Event::Message { data, .. } if terminal => writeln!(out, "{}", printable(&String::from_utf8_lossy(&data)))?,
            Event::Message { data, .. } => {
                out.extend_from_slice(&data);
                out.push(b'\n');
            }
            Event::Change { members, left, joined } => {
                let changes: Vec<_> = left.iter().chain(&joined).map(describe).collect();
                context.note(&format!("{}; members: {}", changes.join(", "), process_list(&members)));
            }
            Event::Ring { seq, members, .. } => context.note(&format!("ring {seq}; nodes: {}", id_list(&members))),
        }
    }
    write_out(&out)?;
    Ok(group.leave()?)
}

fn describe((process, reason): &(Process, Reason)) -> String {
    let what = match reason {
        Reason::Join => "joined",
        Reason::Leave => "left",
        Reason::ProcessDown => "left (its process ended)",
        Reason::NodeDown => "left (its node left the ring)",
        Reason::NodeUp => "joined (its node came from another ring)",
    };
    format!("{process} {what}")
}

fn process_list(processes: &[Process]) -> String {
    processes.iter().map(Process::to_string).collect::<Vec<_>>().join(" ")
}

fn as_json(event: &Event) -> Value {
    let with_reasons = |list: &[(Process, Reason)]| -> Value {
        list.iter()
            .map(|(Process { node, pid }, reason)| json!({ "node": node, "pid": pid, "reason": reason }))
            .collect()
    };
    match event {
        Event::Message { from, data } => json!({ "event": "message", "from": from, "data": text_or_bytes(data) }),
        Event::Change { members, left, joined } => {
            json!({ "event": "change", "members": members, "left": with_reasons(left), "joined": with_reasons(joined) })
        }
        Event::Ring { seq, representative, members } => {
            json!({ "event": "ring", "ring_id": { "seq": seq, "representative": representative }, "members": members })
        }
    }
}

fn text_or_bytes(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!(bytes), |text| json!(text))
}

/// The group's messages are read all the while, or a sender that waits for input would hold the group up.
fn send(group: Group, messages: Vec<OsString>, whole: bool) -> anyhow::Result<()> {
    let group = Arc::new(group);
    let member = group.clone();
    let sender = thread::spawn(move || {
        let sent = match messages.is_empty() {
            true => send_input(&member, whole),
            false => messages.iter().try_for_each(|message| Ok(member.send(message.as_bytes())?)),
        };
        let left = member.leave();
        sent.and(left.map_err(Into::into))
    });
    loop {
        match group.recv() {
            Ok(_) => {}
            Err(Error::Left) => return sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(error) => return Err(error.into()),
        }
    }
}

fn send_input(group: &Group, whole: bool) -> anyhow::Result<()> {
    let (mut input, mut buffer) = (io::stdin().lock(), Vec::new());
    loop {
        buffer.clear();
        // Enough to tell a message of the largest size, with its line ending, from one that is too large.
        let mut input = input.by_ref().take(MAX_MESSAGE as u64 + 3);
        let read = if whole { input.read_to_end(&mut buffer) } else { input.read_until(b'\n', &mut buffer) };
        if read.context("cannot read standard input")? == 0 && !whole {
            return Ok(());
        }
        let line = buffer.strip_suffix(b"\n").filter(|_| !whole);
        let message = line.map_or(&buffer[..], |line| line.strip_suffix(b"\r").unwrap_or(line));
        ensure!(
            message.len() <= MAX_MESSAGE,
            "a message is over the limit of {} MiB; send it in parts",
            MAX_MESSAGE >> 20
        );
        group.send(message)?;
        if whole {
            return Ok(());
        }
    }
}

fn list(context: &Context) -> anyhow::Result<()> {
    let Listings { groups } = context.connect()?.call(&Request::Groups)?;
    let values = groups.iter().map(|group| json!({ "name": text_or_bytes(&group.name), "members": group.members }));
    context.show(&json!({ "groups": values.collect::<Value>() }), || {
        let mut rows = vec![vec!["GROUP".to_owned(), "MEMBERS (NODE/PID)".to_owned()]];
        for group in &groups {
            rows.push(vec![printable(&String::from_utf8_lossy(&group.name)), process_list(&group.members)]);
        }
        if groups.is_empty() { "no groups".to_owned() } else { table(&rows) }
    })
}
