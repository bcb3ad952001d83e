//! Keeps the node told of the config file as it is on disk, so that it can tell an edit from a file that lags.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use quorum::Settings;
use quorumd_config::ConfigFile;
use quorumd_config::diagnostic::Source;
use totem::NodeId;

use crate::handle::{Command, NodeHandle};
use crate::os::folder_watcher::FolderWatcher;

pub struct ConfigWatcher {
    folder: FolderWatcher,
    /// The node is to be told even if the file is as it was.
    due: Arc<AtomicBool>,
}

impl ConfigWatcher {
    pub fn spawn(started: &ConfigFile, handle: NodeHandle) -> io::Result<Self> {
        let (path, cluster) = (std::path::absolute(&started.path)?, started.document.cluster_name.clone());
        let (folder, id) = (path.with_file_name("."), handle.status().0.node_id);
        let due = Arc::<AtomicBool>::default();
        let (is_due, mut last_text, mut settings) = (due.clone(), None, None);
        let look = move || {
            let asked = is_due.swap(false, SeqCst);
            let text = Source::read(&path).map(|source| source.text).map_err(|error| error.one_line());
            let changed = last_text.as_ref() != Some(&text);
            if changed {
                let parsed = last_text.insert(text).clone().and_then(|text| parse(&path, &text, &cluster, id));
                handle.files().config_error.store(Arc::new(parsed.as_ref().err().cloned()));
                settings = parsed.ok().flatten();
            }
            if changed || asked {
                let _ = handle.send_blocking(Command::File(settings.clone()));
            }
        };
        Ok(Self { folder: FolderWatcher::spawn("config", &folder, look)?, due })
    }

    /// The node compares each new record with a file that was read after it.
    pub fn record_changed(&self) {
        self.due.store(true, SeqCst);
        self.folder.wake();
    }

    /// Commands that are sent after this find the node up to date, unless the disk hangs.
    pub async fn catch_up(&self) {
        self.folder.catch_up().await;
    }
}

fn parse(path: &Path, text: &str, cluster: &str, id: NodeId) -> Result<Option<Settings>, String> {
    let file = ConfigFile::parse(path, text).map_err(|error| error.one_line())?;
    match &file.document.cluster_name {
        name if name == cluster => file.settings_of(id).map_err(|error| error.one_line()),
        name => Err(format!("{} names cluster {name:?}, but this host is in {cluster:?}", path.display())),
    }
}
