//! Reads this host's file again and applies it, on a thread that may wait for the disk.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use quorum::{Answer, Config, Refusal, RefusalKind, Reply, Request};
use quorumd_config::{ConfigFile, Device, Loaded, Located, OwnLink};
use tokio::sync::{mpsc, watch};
use totem::{KeyId, NodeId};
use tracing::{info, warn};

use crate::handle::{Command, NodeHandle, Reload};
use crate::os::threads;

/// A key that a tool has just replaced is root's, until a unit has given it to the daemon's user.
const KEY_PATIENCE: Duration = Duration::from_secs(1);

pub struct Reloader {
    handle: NodeHandle,
    started: Config,
    first: Arc<Loaded>,
    loaded: watch::Sender<Arc<Loaded>>,
    /// This host's own, as the sockets have them.
    links: Vec<OwnLink>,
    /// Of the key file, as it was when it was last taken into use.
    key: KeyId,
}

impl Reloader {
    pub fn spawn(
        started: Config,
        first: Loaded,
        handle: NodeHandle,
        mut orders: mpsc::Receiver<Reload>,
    ) -> io::Result<watch::Receiver<Arc<Loaded>>> {
        let first = Arc::new(first);
        let (loaded, latest) = watch::channel(first.clone());
        let (links, key) = (first.file.own_links(&started), started.key.id());
        let mut reloader = Self { handle, links, key, started, first, loaded };
        threads::spawn("reload", move || {
            while let Some(Reload { dry_run, by_signal, answer: asker }) = orders.blocking_recv() {
                let answer = reloader.reload(dry_run, by_signal);
                match &answer {
                    _ if dry_run => {}
                    Ok(Reply::Done(lines)) if !lines.is_empty() => info!("reloaded: {}", lines.join("; ")),
                    Ok(_) => info!("reloaded: nothing changes"),
                    Err(refusal) => warn!("the reload failed: {refusal}"),
                }
                if let Some(asker) = asker {
                    let _ = asker.send(answer);
                }
            }
        })?;
        Ok(latest)
    }

    fn reload(&mut self, dry_run: bool, by_signal: bool) -> Answer {
        let file = ConfigFile::load(&self.first.file.path).map_err(|error| invalid(error.one_line()))?;
        if file.is_corosync_conf() != self.started.governs {
            return Err(invalid("a change between TOML and corosync.conf needs a restart".to_owned()));
        }
        if let Some(id) = self.other_id(&file) {
            return Err(invalid(format!("the file makes this host node {id}, which needs a restart")));
        }
        let config = match file.locate(None, Some(self.started.id)).map_err(|error| invalid(error.one_line()))? {
            Located::Found(identity) => file.node_config(&identity, self.started.key.clone()),
            Located::NotYet(why) => return Err(invalid(why)),
        };
        if config.cluster_name != self.started.cluster_name {
            let (old, new) = (&self.started.cluster_name, &config.cluster_name);
            return Err(invalid(format!("this host is in cluster {old:?}, not {new:?}; a cluster cannot be renamed")));
        }
        self.require_witness(&file)?;
        let handle = self.handle.clone();
        let ask = |dry_run| -> Answer {
            let request = Request::Reload { settings: config.settings.clone(), dry_run, by_signal };
            handle.ask_blocking(|answer| Command::Request(request, answer))?
        };
        // What is this host's alone applies without quorum: it may need its new address to regain it.
        let is_sound = |answer: &Answer| {
            answer
                .as_ref()
                .err()
                .is_none_or(|refusal| matches!(refusal.kind, RefusalKind::NoQuorum | RefusalKind::Unknown))
        };
        let links = file.own_links(&config);
        if !dry_run && links != self.links && is_sound(&ask(true)) {
            handle.send_blocking(Command::Rebind(links.clone()))?;
            self.links = links;
        }
        let mut answer = ask(dry_run);
        let mut notes = self.local_changes(&file, &config);
        let takes_file = !dry_run && is_sound(&answer);
        if let Some(uuid) = config.cluster_uuid.filter(|_| takes_file) {
            handle.send_blocking(Command::ClusterUuid(uuid))?;
        }
        if config.governs && takes_file {
            match self.rotate_key(&file) {
                Ok(changes) => notes.extend(changes),
                Err(refusal) => answer = answer.and(Err(refusal)),
            }
        }
        notes.extend(self.key_trouble(&file).filter(|_| !(config.governs && dry_run)));
        let (loaded, warnings) = Loaded::new(file);
        notes.extend(warnings);
        if takes_file {
            self.loaded.send_replace(Arc::new(loaded));
        }
        answer.map(|reply| match reply {
            Reply::Done(lines) => Reply::Done([lines, notes].concat()),
            other => other,
        })
    }

    /// A quorum device that came in without its witness would cost the quorum at the next failure.
    fn require_witness(&self, file: &ConfigFile) -> Result<(), Refusal> {
        let Some(device) = Device::of(file).filter(|device| device.id != self.started.id) else { return Ok(()) };
        let nodes = self.handle.ask_blocking(Command::Report)?.nodes;
        let is_in =
            nodes.iter().any(|it| it.id == device.id && it.listed && it.spec.addresses.contains(device.address));
        if is_in { Ok(()) } else { device.check().map_err(|error| invalid(error.one_line())) }
    }

    /// The id that a corosync.conf now gives this host, if the first did not.
    fn other_id(&self, file: &ConfigFile) -> Option<NodeId> {
        let id_in = |file: &ConfigFile| match file.locate(None, None) {
            Ok(Located::Found(identity)) => Some(identity.id),
            Ok(Located::NotYet(_)) | Err(_) => None,
        };
        let id = self.started.governs.then(|| id_in(file))?.filter(|id| *id != self.started.id)?;
        (id_in(&self.first.file) != Some(id)).then_some(id)
    }

    /// Corosync's tools change the key by copying a new file and reloading. One that merely lags changes nothing.
    fn rotate_key(&mut self, file: &ConfigFile) -> Result<Vec<String>, Refusal> {
        let not_taken = |refusal: Refusal| Refusal { message: format!("the key is as it was: {refusal}"), ..refusal };
        let unreadable = |message| not_taken(Refusal { kind: RefusalKind::Invalid, message });
        let read_again = |_| {
            thread::sleep(KEY_PATIENCE);
            file.read_key()
        };
        let (key, _) = file.read_key().or_else(read_again).map_err(|error| unreadable(error.one_line()))?;
        let (id, mut changes) = (key.id(), Vec::new());
        if id != self.key && id != self.handle.ask_blocking(Command::Report)?.key {
            let answer = self.handle.ask_blocking(|answer| Command::Request(Request::RotateKey(key), answer))?;
            if let Reply::Done(lines) = answer.map_err(not_taken)? {
                changes = lines;
            }
        }
        self.key = id;
        Ok(changes)
    }

    /// A key that this reload has not taken into use, and that the next start would meet.
    fn key_trouble(&self, file: &ConfigFile) -> Option<String> {
        let id = match file.read_key() {
            Ok((key, _)) => key.id(),
            Err(error) => return Some(error.one_line()),
        };
        let is_new = id != self.started.key.id() && id != self.handle.ask_blocking(Command::Report).ok()?.key;
        let path = file.key_path();
        is_new.then(|| {
            format!("{} holds a key that is not in use; `quorumctl key rotate` changes the key", path.display())
        })
    }

    fn local_changes(&self, file: &ConfigFile, new: &Config) -> Vec<String> {
        let (old, first) = (&self.started, &self.first.file);
        let fixed = [
            ("port", old.port != new.port),
            ("transport", old.multicast.is_some() != new.multicast.is_some()),
            ("multicast_group", old.multicast.zip(new.multicast).is_some_and(|(old, new)| old.ip() != new.ip())),
            ("key_file", first.key_path() != file.key_path() && !old.governs),
            ("join_only", old.join_only != new.join_only),
            ("[metrics]", first.document.metrics != file.document.metrics),
        ];
        let changed = fixed.into_iter().filter(|(_, differs)| *differs);
        let mut lines: Vec<_> =
            changed.map(|(key, _)| format!("{key} takes effect only when this daemon restarts")).collect();
        if self.loaded.borrow().file.document.access != file.document.access {
            lines.push("[access] changes on this host".to_owned());
        }
        if self.loaded.borrow().file.document.link_priority != file.document.link_priority {
            lines.push("link_priority changes on this host".to_owned());
        }
        lines
    }
}

fn invalid(why: String) -> Refusal {
    Refusal { kind: RefusalKind::Invalid, message: format!("{why} (nothing was changed)") }
}
