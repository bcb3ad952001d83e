//! Reads a corosync.conf, of corosync 2 or 3, as a config.

mod dropped;
mod syntax;
#[cfg(test)]
mod tests;
mod translate;

use std::path::Path;
use std::time::Duration;

pub(crate) use syntax::is_corosync_conf;

use crate::diagnostic::{Problem, Source};
use crate::host::{Machine, ThisHost};
use crate::read::{self, Places};
use crate::{Access, Diagnostic, Document, Error, check_name};
use syntax::Conf;

#[derive(Debug)]
pub struct Import {
    pub document: Document,
    /// What was dropped, or changed its meaning.
    pub notes: Vec<Diagnostic>,
    /// How long corosync keeps a stalled node under this file.
    pub corosync_stall: Duration,
    pub(crate) places: Places,
    pub(crate) keys: Vec<(String, String)>,
    pub(crate) links: Vec<u8>,
}

impl Import {
    /// A file that says too little to run on is still imported, with a note on what to add.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let source = Source::read(path)?;
        let mut import = Self::from_source(&source, &ThisHost)?;
        match source.cross_check(&import.document, &import.places) {
            Ok(warnings) => import.notes.extend(warnings),
            Err(Error(fault)) => {
                let message = format!("the result needs an edit: {}", fault.message);
                import.notes.push(Problem::new(message, fault.help).warning_in(path));
            }
        }
        Ok(import)
    }

    pub(crate) fn from_source(source: &Source, machine: &dyn Machine) -> Result<Self, Error> {
        let error = |problem| source.error(problem);
        let conf = Conf::parse(&source.text).map_err(error)?;
        let translation = translate::translate(&conf, machine).map_err(error)?;
        let (mut document, places) = read::document(&translation.tree).map_err(error)?;
        grant(&conf, &mut document.access).map_err(error)?;
        let notes = translation.notes.into_iter().chain(dropped::notes(&conf));
        let mut notes: Vec<_> = notes.map(|note| source.warning(note)).collect();
        notes.extend(grant_from_folder(&source.path.with_file_name("uidgid.d"), &mut document.access));
        if document.access != Access::default() {
            let help = "those users and groups may change the cluster; anyone may see its state";
            notes.push(source.warning(Problem::new("`uidgid` becomes [access]", help)));
        }
        let public = conf.entries.iter().filter(|entry| entry.path != "totem.key");
        let keys = public.map(|entry| (entry.path.clone(), entry.value.clone())).collect();
        Ok(Self { document, notes, corosync_stall: translation.stall, places, keys, links: translation.links })
    }
}

fn grant(conf: &Conf, access: &mut Access) -> Result<(), Problem> {
    for block in conf.blocks("uidgid") {
        for (key, names) in [("uid", &mut access.users), ("gid", &mut access.groups)] {
            for entry in block.all(key) {
                names.push(entry.take().parsed("write a name or a number", check_name)?);
            }
        }
    }
    Ok(())
}

/// Corosync also reads `uidgid` sections from every file in this folder. One that cannot be read grants nothing.
fn grant_from_folder(folder: &Path, access: &mut Access) -> Vec<Diagnostic> {
    let files = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = files.filter(|path| path.is_file()).collect();
    files.sort();
    let mut grant_from = |path: &Path| {
        let source = Source::read(path)?;
        Conf::parse(&source.text).and_then(|conf| grant(&conf, access)).map_err(|problem| source.error(problem))
    };
    files.iter().filter_map(|path| grant_from(path).err()).map(Error::into_warning).collect()
}
