//! `quorumctl attr`: the replicated attributes.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use quorum::MAX_ATTR_VALUE;
use quorumd_ipc::{Attr, AttrChange, Condition, Listing, Written};
use quorumd_state::store;

use super::text::printable;
use super::{Context, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write an attribute, and wait until it is durable on a quorum
    Set {
        key: String,
        #[arg(required_unless_present = "stdin", allow_negative_numbers = true)]
        value: Option<String>,
        /// Read the value from standard input, exactly as it comes
        #[arg(long, conflicts_with = "value")]
        stdin: bool,
        #[command(flatten)]
        only_if: OnlyIf,
    },
    /// Print an attribute's value; exit 1 if it is not set
    Get {
        key: String,
        #[command(flatten)]
        read: Reading,
    },
    /// Delete an attribute
    Del {
        key: String,
        #[command(flatten)]
        only_if: OnlyIf,
    },
    /// Print every key with its value
    List {
        /// Only the keys that begin with this
        prefix: Option<String>,
        /// Read a saved state, such as /var/lib/quorumd/state.saved-*, and ask no daemon
        #[arg(long, value_name = "FILE", conflicts_with = "stale")]
        from: Option<PathBuf>,
        #[command(flatten)]
        read: Reading,
    },
    /// Print the attributes, and then every change
    Watch {
        /// Only the keys that begin with this
        prefix: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Reading {
    /// Read what this node holds, even without quorum
    #[arg(long)]
    stale: bool,
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct OnlyIf {
    /// Only if it is not set
    #[arg(long)]
    if_absent: bool,
    /// Only if it has this value
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    if_value: Option<String>,
    /// Only if its last write had this revision, which --json shows
    #[arg(long, value_name = "REVISION")]
    if_revision: Option<u64>,
}

impl From<OnlyIf> for Condition {
    fn from(OnlyIf { if_absent, if_value, if_revision }: OnlyIf) -> Self {
        let given = if_value.map(Self::Value).or(if_revision.map(Self::Revision));
        given.unwrap_or(if if_absent { Self::Absent } else { Self::Always })
    }
}

pub fn run(command: Command, context: &Context) -> Outcome {
    match command {
        Command::Set { key, value, only_if, .. } => {
            let revision = context.connect()?.set_attr(&key, &value.map_or_else(read_value, Ok)?, only_if.into())?;
            context.show(&Written { revision }, String::new)?;
        }
        Command::Del { key, only_if } => {
            context.show(&Written { revision: context.connect()?.delete_attr(&key, only_if.into())? }, String::new)?;
        }
        Command::Get { key, read } => {
            let mut client = context.connect()?;
            let attr = if read.stale { client.stale_attr(&key) } else { client.attr(&key) };
            let attr = attr?.with_context(|| format!("{key:?} is not set"))?;
            context.show(&attr, || {
                // Scripts get the value as it is, and one newline.
                if io::stdout().is_terminal() {
                    attr.value.split('\n').map(|line| printable(line) + "\n").collect()
                } else {
                    format!("{}\n", attr.value)
                }
            })?;
        }
        Command::List { prefix, from, read } => {
            let prefix = prefix.unwrap_or_default();
            let attrs = match from {
                Some(file) => saved_attrs(&file, &prefix)?,
                None if read.stale => context.connect()?.stale_attrs(&prefix)?,
                None => context.connect()?.attrs(&prefix)?,
            };
            let listing = Listing { attrs };
            context.show(&listing, || listing.attrs.iter().map(|attr| row(&attr.key, &attr.value)).collect())?;
        }
        Command::Watch { prefix } => {
            let (now, watch) = context.connect()?.watch_attrs(&prefix.unwrap_or_default())?;
            let now =
                now.into_iter().map(|it| Ok(AttrChange { key: it.key, value: Some(it.value), revision: it.revision }));
            for change in now.chain(watch) {
                let change = change?;
                context.stream(&change, || match &change.value {
                    Some(value) => format!("set\t{}", row(&change.key, value)),
                    None => format!("del\t{}", printable(&change.key)),
                })?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn saved_attrs(file: &Path, prefix: &str) -> anyhow::Result<Vec<Attr>> {
    let stored = store::read_saved(file).with_context(|| format!("cannot read {} as a state file", file.display()))?;
    let wanted = stored.attrs().into_iter().flat_map(|attrs| attrs.with_prefix(prefix));
    let shown = |attr: &quorum::AttrChange| Attr {
        key: attr.key().into(),
        value: String::from_utf8_lossy(attr.value().unwrap_or_default()).into_owned(),
        revision: attr.revision(),
    };
    Ok(wanted.map(shown).collect())
}

fn row(key: &str, value: &str) -> String {
    format!("{}\t{}\n", printable(key), printable(value))
}

fn read_value() -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_ATTR_VALUE as u64 + 1).read_to_end(&mut bytes).context("cannot read standard input")?;
    ensure!(bytes.len() <= MAX_ATTR_VALUE, "a value may take {} KiB at most", MAX_ATTR_VALUE >> 10);
    String::from_utf8(bytes).context("a value must be UTF-8 text; encode other data, such as with base64")
}
