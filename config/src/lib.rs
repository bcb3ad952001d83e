//! A host's config file: reading, checking and writing it, and finding the host in it.
//!
//! TOML and corosync.conf both become a tree, which one reader turns into a [`Document`], so both get the same
//! checks, with errors that point into the user's own file. All of this blocks: on the disk, NSS or DNS.

mod access;
mod amend;
mod check;
mod device;
pub mod diagnostic;
mod document;
mod host;
mod import;
pub mod key;
mod links;
mod locate;
mod read;
mod syntax;
#[cfg(test)]
mod tests;
mod tree;
mod value;
mod write;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use quorum::{Config, Settings};
use totem::{Key, NodeId};

pub use access::{Access, Allowed, AllowedIds};
pub use amend::{Amended, Roster, amend_file};
pub use device::{DEVICE_ID, Device, QNETD_PORT};
pub use diagnostic::{Diagnostic, Error};
pub use document::{DEFAULT_PORT, Document, Local, LocalAddress, QuorumTable, Transport, id_from_address};
pub use import::Import;
pub use links::OwnLink;
pub use locate::{Identity, Located};
pub use value::{check_name, format_duration, parse_address, parse_duration};

use diagnostic::Source;

pub const DEFAULT_PATH: &str = "/etc/quorumd/quorumd.toml";
pub const COROSYNC_PATH: &str = "/etc/corosync/corosync.conf";
pub const DEFAULT_KEY_PATH: &str = "/etc/quorumd/key";

/// A config that has passed every check that needs nothing but the file.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub document: Document,
    pub warnings: Vec<Diagnostic>,
    /// Of a corosync.conf: each key but the secret, with its value as written.
    pub corosync_keys: Vec<(String, String)>,
    /// Of a corosync.conf: the number that it gives each link.
    pub corosync_links: Vec<u8>,
}

impl ConfigFile {
    /// Reads a TOML file, or a corosync.conf.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::from_source(&Source::read(path)?)
    }

    /// As `load`, for text that is or will be at `path`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        Self::from_source(&Source::new(path, text))
    }

    fn from_source(source: &Source) -> Result<Self, Error> {
        let mut corosync_links = Vec::new();
        let (document, places, mut warnings, corosync_keys) = if import::is_corosync_conf(&source.text) {
            let mut import = Import::from_source(source, &host::ThisHost)?;
            corosync_links = import.links;
            import.document.key_file.get_or_insert_with(|| "authkey".into());
            (import.document, import.places, import.notes, import.keys)
        } else {
            let read = syntax::parse(&source.text).and_then(|tree| read::document(&tree));
            let (document, places) = read.map_err(|problem| source.error(problem))?;
            (document, places, Vec::new(), Vec::new())
        };
        warnings.extend(source.cross_check(&document, &places)?);
        Ok(Self { path: source.path.clone(), document, warnings, corosync_keys, corosync_links })
    }

    pub fn is_corosync_conf(&self) -> bool {
        !self.corosync_keys.is_empty()
    }

    /// The fingerprint of a corosync.conf's `cluster_uuid`.
    pub fn cluster_uuid(&self) -> Option<u64> {
        let (_, uuid) = self.corosync_keys.iter().rfind(|(key, _)| key == "totem.cluster_uuid")?;
        (!uuid.is_empty()).then(|| totem::fingerprint(uuid.to_lowercase().as_bytes()))
    }

    /// A relative `key_file` starts from the config's folder.
    pub fn key_path(&self) -> PathBuf {
        let written = self.document.key_file.as_deref().unwrap_or(Path::new(DEFAULT_KEY_PATH));
        self.path.parent().unwrap_or(Path::new("")).join(written)
    }

    pub fn read_key(&self) -> Result<(Key, Vec<Diagnostic>), Error> {
        key::read(&self.key_path())
    }

    /// Looks up the names in `[access]`. One that this host does not know gains nothing, and gets a warning.
    pub fn access(&self) -> (Allowed, Vec<Diagnostic>) {
        self.document.access.resolve(&self.path)
    }

    /// Finds this host's node: by `flag`, the id that it has stored, its addresses or its host name.
    pub fn locate(&self, flag: Option<NodeId>, stored: Option<NodeId>) -> Result<Located, Error> {
        locate::locate(&self.document, flag, stored, &host::ThisHost).map_err(|problem| problem.error_in(&self.path))
    }

    pub fn settings(&self, identity: &Identity) -> Settings {
        let nodes = match &identity.local {
            Some(spec) => [(identity.id, spec.clone())].into(),
            None => self.document.nodes.clone(),
        };
        Settings { options: self.document.options(), listed: identity.local.is_none(), nodes }
    }

    /// As `settings`, for a running node, which the list may have dropped. `None` while `[local]` matches no address.
    pub fn settings_of(&self, id: NodeId) -> Result<Option<Settings>, Error> {
        if self.document.local.is_none() {
            return Ok(Some(self.settings(&Identity { id, by: "its stored id", local: None })));
        }
        Ok(match self.locate(None, Some(id))? {
            Located::Found(identity) => Some(self.settings(&identity)),
            Located::NotYet(_) => None,
        })
    }

    pub fn node_config(&self, identity: &Identity, key: Key) -> Config {
        let document = &self.document;
        Config {
            id: identity.id,
            cluster_name: document.cluster_name.clone(),
            key,
            join_only: document.join_only,
            governs: self.is_corosync_conf(),
            cluster_uuid: self.cluster_uuid(),
            feature_level: quorum::FEATURE_LEVEL,
            port: document.port(),
            multicast: document.group().map(|group| SocketAddr::new(group, document.port())),
            settings: self.settings(identity),
        }
    }
}

/// A file that a daemon has accepted, with the names in `[access]` looked up.
pub struct Loaded {
    pub file: ConfigFile,
    pub allowed: Allowed,
}

impl Loaded {
    /// Also returns all that there is to warn of.
    pub fn new(file: ConfigFile) -> (Self, Vec<String>) {
        let (allowed, unknown) = file.access();
        let warnings = file.warnings.iter().chain(&unknown).map(Diagnostic::one_line).collect();
        (Self { file, allowed }, warnings)
    }
}
