//! The state file, and the lock on its folder.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg, OFlag};
use quorum::journal::{self, Damage, Journal};
use quorum::{Stored, StoredError, Write, WriteKind};

use crate::stamp;

pub const DEFAULT_DIR: &str = "/var/lib/quorumd";
const STATE: &str = "state";
const DIVERGED: &str = "diverged";
const DRAFT: &str = "state.new";
/// Far above what the record's limits allow; it keeps a wrong file from filling the memory.
const MAX_FILE: u64 = 1 << 30;
/// A sync is much quicker where the file need not grow, so a busy file is extended with this many zeros at a time.
const ZEROS_AHEAD: usize = 256 << 10;
/// How many appends make a file busy.
const BUSY_APPENDS: u64 = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {cause}\nhelp: check that it exists, and its owner and mode, or name another folder with --state-dir", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("a running quorumd is using {}\nhelp: stop it first; each daemon needs a --state-dir of its own", .0.display())]
    InUse(PathBuf),
    #[error("a different version of quorumd wrote {}: {cause}\nhelp: run that version; {}", dir.join(STATE).display(), reset_advice(dir))]
    OtherFormat { dir: PathBuf, cause: Damage },
    #[error("a newer version of quorumd wrote {}: {cause}\nhelp: run that version; an older one cannot join this cluster any more", dir.join(STATE).display())]
    NewerFeatures { dir: PathBuf, cause: StoredError },
    #[error("{} is damaged: {cause}\nhelp: check the disk; {}", dir.join(STATE).display(), reset_advice(dir))]
    Damaged { dir: PathBuf, cause: String },
}

impl Error {
    /// Whether the file was read, and is of no use.
    pub fn is_about_contents(&self) -> bool {
        matches!(self, Self::OtherFormat { .. } | Self::NewerFeatures { .. } | Self::Damaged { .. })
    }
}

/// The way out for a host whose state cannot be used.
pub fn reset_advice(dir: &Path) -> String {
    format!(
        "`quorumctl reset --state-dir {}` sets the state aside, so that this host can join its cluster afresh",
        dir.display()
    )
}

/// A state folder, locked against every other process for as long as this lives.
pub struct Store {
    path: PathBuf,
    folder: Flock<File>,
    /// The file that this run wrote, unless a write has failed since.
    current: Option<Current>,
    appends: u64,
}

struct Current {
    file: File,
    journal: Journal,
    /// With the zeros after the last entry.
    length: u64,
}

impl Store {
    pub fn open_or_create(path: &Path) -> Result<Self, Error> {
        if !path.exists() {
            // Unless the folder's own entry is durable, a power loss could take all that it holds.
            let parent = path.join("..");
            let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
            made.and_then(|()| File::open(parent)?.sync_all()).map_err(failed_at(path))?;
        }
        Self::open(path)
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let folder = OpenOptions::new().read(true).custom_flags(OFlag::O_DIRECTORY.bits()).open(path);
        // Locking the folder itself takes no write, so it works on a full or read-only disk.
        match Flock::lock(folder.map_err(failed_at(path))?, FlockArg::LockExclusiveNonblock) {
            Ok(folder) => Ok(Self { path: path.to_owned(), folder, current: None, appends: 0 }),
            Err((_, Errno::EWOULDBLOCK)) => Err(Error::InUse(path.to_owned())),
            Err((_, errno)) => Err(failed_at(path)(errno.into())),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Only a folder without a state file is a first start.
    pub fn load(&self) -> Result<Stored, Error> {
        let Some((file, bytes)) = self.read().map_err(failed_at(&self.path.join(STATE)))? else {
            return Ok(Stored::default());
        };
        let dir = self.path.clone();
        let contents = match journal::read(&bytes) {
            Ok(contents) => contents,
            Err(cause @ Damage::OtherFormat(_)) => return Err(Error::OtherFormat { dir, cause }),
            Err(cause) => return Err(Error::Damaged { dir, cause: cause.to_string() }),
        };
        // The last run may have been killed before its sync, and the node will vouch for all that it is given.
        // A disk that refuses these has nothing unwritten that it could still save.
        if contents.unmarked {
            let _ = file.sync_data();
        }
        let _ = self.folder.sync_all();
        let stamp = stamp::of(&file).map_err(failed_at(&self.path.join(STATE)))?;
        let stored = Stored::from_journal(&contents, stamp);
        stored.and_then(|stored| stored.within_feature_level(quorum::FEATURE_LEVEL)).map_err(|cause| match cause {
            StoredError::NewerFeatures { .. } => Error::NewerFeatures { dir, cause },
            StoredError::Entry(_) => Error::Damaged { dir, cause: cause.to_string() },
        })
    }

    /// Copies the state file, sound or not; `None` if there is none.
    pub fn keep_copy(&self) -> io::Result<Option<PathBuf>> {
        self.save("")
    }

    fn save(&self, extension: &str) -> io::Result<Option<PathBuf>> {
        let Some((_, bytes)) = self.read()? else { return Ok(None) };
        // Named by content, so a retry makes no second copy, and none overwrites a different one.
        let name = format!("{STATE}.saved-{:016x}", totem::fingerprint(&bytes));
        let path = self.path.join(name).with_added_extension(extension);
        self.publish(&self.new_draft()?, &bytes, &path)?;
        Ok(Some(path))
    }

    pub fn replace(&mut self, entry: &[u8]) -> io::Result<()> {
        self.current = None;
        let file = self.new_draft()?;
        let (journal, bytes) = Journal::create(entry, stamp::of(&file)?);
        self.publish(&file, &bytes, &self.path.join(STATE))?;
        self.current = Some(Current { file, journal, length: journal.end() });
        Ok(())
    }

    fn append(&mut self, entry: &[u8]) -> io::Result<()> {
        // After a failed sync nothing about the file is certain, so it is put back only on success.
        let mut current = self.current.take().ok_or_else(|| io::Error::other("there is no file to append to"))?;
        let (offset, frame) = current.journal.append(entry);
        current.file.write_all_at(&frame, offset)?;
        self.appends += 1;
        let end = current.journal.end();
        if end > current.length {
            current.length = end;
            if self.appends >= BUSY_APPENDS && frame.len() < ZEROS_AHEAD / 8 {
                // A disk with no room for the zeros may still have room for entries.
                current.length += current.file.write_at(&vec![0; ZEROS_AHEAD], end).unwrap_or(0) as u64;
            }
        }
        current.file.sync_data()?;
        current.file.write_all_at(&current.journal.header(), 0)?;
        self.current = Some(current);
        Ok(())
    }

    /// Gives the copy that it kept of the old state, if it kept one.
    pub fn apply(&mut self, write: &Write) -> io::Result<Option<PathBuf>> {
        let copy = match write.kind {
            WriteKind::Append => return self.append(&write.entry).map(|()| None),
            WriteKind::Replace => None,
            WriteKind::ReplaceKeepingCopy => self.keep_copy()?,
            WriteKind::ReplaceDiverged => self.save(DIVERGED)?,
        };
        self.replace(&write.entry).map(|()| copy)
    }

    /// Leaves a file in which every byte is under a checksum.
    pub fn trim(&self) {
        if let Some(current) = self.current.as_ref().filter(|current| current.length > current.journal.end()) {
            let _ = current.file.set_len(current.journal.end());
        }
    }

    fn read(&self) -> io::Result<Option<(File, Vec<u8>)>> {
        // Root reads this in a folder that the daemon's user controls, so no link is followed, and no pipe awaited.
        let flags = (OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits();
        let file = match OpenOptions::new().read(true).custom_flags(flags).open(self.path.join(STATE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        if file.metadata()?.len() > MAX_FILE {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let mut bytes = Vec::new();
        (&file).read_to_end(&mut bytes)?;
        Ok(Some((file, bytes)))
    }

    fn new_draft(&self) -> io::Result<File> {
        let draft = self.path.join(DRAFT);
        let _ = fs::remove_file(&draft);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        if nix::unistd::geteuid().is_root() {
            // After a reset by root, the daemon's user must still be able to read its state.
            let folder = self.folder.metadata()?;
            if folder.uid() != file.metadata()?.uid() {
                fchown(&file, Some(folder.uid()), Some(folder.gid()))?;
            }
        }
        Ok(file)
    }

    /// Fills the draft, and renames it to `path`.
    fn publish(&self, file: &File, bytes: &[u8], path: &Path) -> io::Result<()> {
        let draft = self.path.join(DRAFT);
        // Half a draft would keep a full disk full.
        file.write_all_at(bytes, 0).and_then(|()| file.sync_all()).inspect_err(|_| _ = fs::remove_file(&draft))?;
        fs::rename(&draft, path)?;
        self.folder.sync_all()
    }
}

/// The saved states in this folder that have changes which the cluster lacks.
pub fn diverged_files(folder: &Path) -> Vec<PathBuf> {
    let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = Vec::from_iter(files.filter(|path| path.extension().is_some_and(|it| it == DIVERGED)));
    files.sort();
    files
}

/// Reads a saved state, wherever it now is.
pub fn read_saved(path: &Path) -> io::Result<Stored> {
    let mut bytes = Vec::new();
    OpenOptions::new()
        .read(true)
        .custom_flags(OFlag::O_NONBLOCK.bits())
        .open(path)?
        .take(MAX_FILE)
        .read_to_end(&mut bytes)?;
    let contents = journal::read(&bytes).map_err(io::Error::other)?;
    Stored::from_journal(&contents, contents.place.unwrap_or(0)).map_err(io::Error::other)
}

fn failed_at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { path: path.to_owned(), cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(dir: &Path) -> Vec<Vec<u8>> {
        let bytes = fs::read(dir.join(STATE)).unwrap();
        let contents = journal::read(&bytes).unwrap();
        assert!(!contents.unmarked);
        contents.entries.into_iter().map(Vec::from).collect()
    }

    #[test]
    fn a_busy_file_is_extended_ahead_and_trimmed_at_the_end() {
        let dir = tempfile::tempdir().unwrap();
        let size = || fs::metadata(dir.path().join(STATE)).unwrap().len();
        let mut store = Store::open(dir.path()).unwrap();
        let written: Vec<_> = (0..BUSY_APPENDS as u8 + 3).map(|byte| vec![byte; 10]).collect();
        store.replace(&written[0]).unwrap();
        written[1..].iter().for_each(|entry| store.append(entry).unwrap());
        assert!(size() > ZEROS_AHEAD as u64);
        assert_eq!(entries(dir.path()), written);
        store.trim();
        assert!(size() < 1000);
        assert_eq!(entries(dir.path()), written);
    }

    #[test]
    fn a_forced_replace_keeps_a_private_copy() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = Store::open(dir.path()).unwrap();
        store.replace(b"old").unwrap();
        let old = fs::read(dir.path().join(STATE)).unwrap();
        store.apply(&Write { kind: WriteKind::ReplaceKeepingCopy, entry: b"new".to_vec() }).unwrap();
        assert_eq!(entries(dir.path()), [b"new"]);
        let files: Vec<_> = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(files.len(), 2);
        assert!(files.iter().any(|file| fs::read(file).unwrap() == old));
        assert!(files.iter().all(|file| fs::metadata(file).unwrap().mode() & 0o777 == 0o600));
    }

    #[test]
    fn a_folder_has_one_user_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let first = Store::open(dir.path()).unwrap();
        assert!(matches!(Store::open(dir.path()), Err(Error::InUse(_))));
        drop(first);
        assert!(Store::open(dir.path()).is_ok());
    }

    #[test]
    fn a_dangling_link_is_no_first_start_but_a_leftover_draft_is() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).unwrap();
        fs::write(dir.path().join(DRAFT), b"half").unwrap();
        assert!(store.load().is_ok());
        std::os::unix::fs::symlink("gone", dir.path().join(STATE)).unwrap();
        assert!(store.load().is_err());
    }
}
