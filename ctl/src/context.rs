//! What every command shares: the way to the daemon, and to the user.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use quorumd_ipc::{Client, Error};
use serde::Serialize;
use serde_json::json;

use crate::text::printable;

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Context {
    /// The daemon's socket [default: $QUORUMD_SOCKET, or /run/quorumd/quorumd.sock]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// Give up after this long, such as 30s [default: 5s for the state, 60s for a change, never for a wait]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_time)]
    pub timeout: Option<Duration>,
}

pub fn parse_time(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim()).map_err(|_| "give a time with its unit, such as 500ms, 30s or 5m".into())
}

/// Whoever read the output has gone, as `head` does. That ends a command quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct OutputClosed;

impl Context {
    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(quorumd_ipc::socket_path)
    }

    pub fn connect(&self) -> Result<Client, Error> {
        let mut client = Client::connect(self.socket())?;
        if let Some(timeout) = self.timeout {
            client.set_timeout(timeout);
        }
        Ok(client)
    }

    /// Prints a command's result: `value` under `--json`, or else the text, with a newline unless it is empty.
    /// A closed output is no error here, so that the command keeps its own exit status.
    pub fn show(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        self.stream(value, text).or_else(|error| if error.is::<OutputClosed>() { Ok(()) } else { Err(error) })
    }

    /// As `show`, for one of many results: a closed output ends the command.
    pub fn stream(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> anyhow::Result<()> {
        let mut text = if self.json { serde_json::to_string(value)? } else { text() };
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        write_out(text.as_bytes())
    }

    /// Tells the user something on standard error, where it stays out of the result.
    pub fn note(&self, text: &str) {
        // There is nowhere left to report a failure to.
        let _ = writeln!(io::stderr(), "{text}");
    }

    pub fn fail(&self, error: &anyhow::Error) -> ExitCode {
        if error.is::<OutputClosed>() {
            return ExitCode::SUCCESS;
        }
        let message = format!("{error:#}");
        let cause = error.downcast_ref::<Error>();
        if self.json {
            let kind = match cause {
                Some(Error::Refused(refusal)) => json!(refusal.kind),
                Some(Error::Connect { .. }) => json!("no_daemon"),
                Some(Error::Closed | Error::Timeout(_)) => json!("unknown"),
                _ => json!("failed"),
            };
            let _ = self.show(&json!({ "error": message, "kind": kind }), String::new);
        }
        // A config error comes with its own heading.
        let lines: Vec<_> = message.strip_prefix("error: ").unwrap_or(&message).lines().map(printable).collect();
        self.note(&format!("error: {}", lines.join("\n")));
        if let Some(help) = cause.and_then(help) {
            self.note(&format!("help: {help}"));
        }
        ExitCode::FAILURE
    }
}

fn help(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::Connect { cause, .. } => match cause.kind() {
            ErrorKind::NotFound => {
                "start the daemon with `systemctl start quorumd`, or name its socket with --socket or QUORUMD_SOCKET"
            }
            ErrorKind::ConnectionRefused => "the daemon is not running; `journalctl -u quorumd` may say why",
            ErrorKind::PermissionDenied => "this user may not open the socket, or a folder above it",
            ErrorKind::WouldBlock => "the daemon accepts no connections: it may be frozen",
            _ => return None,
        },
        Error::Timeout(_) => "the daemon may be frozen or waiting for others; a change may yet take effect",
        _ => return None,
    })
}

/// Writes to standard output at once, as it is.
pub fn write_out(bytes: &[u8]) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}
