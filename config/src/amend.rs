//! Changes the node list in a user's own file. Every other byte stays, line ends and spellings beyond TOML included.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use nix::fcntl::{Flock, FlockArg};
use quorum::NodeSpec;
use totem::NodeId;

use super::diagnostic::Span;
use super::tree::{Item, Value};
use super::{ConfigFile, import, syntax, write};

/// What a cluster's record says of its nodes.
pub struct Roster {
    pub listed: BTreeMap<NodeId, NodeSpec>,
    pub removed: BTreeSet<NodeId>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Amended {
    pub added: Vec<NodeId>,
    pub commented_out: Vec<NodeId>,
}

/// Appends the listed nodes that the file lacks, and comments out the removed ones, whose names and addresses may be
/// in use again. Other differences may be edits that await a reload, so they stay. On an error nothing has changed.
pub fn amend_file(path: &Path, roster: &Roster) -> io::Result<Amended> {
    let target = path.canonicalize()?;
    let folder = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    // Two at once would each undo the other's change.
    let lock = Flock::lock(File::open(folder)?, FlockArg::LockExclusive).map_err(|(_, errno)| errno)?;
    let (text, amended) = amend(path, &fs::read_to_string(&target)?, roster).map_err(io::Error::other)?;
    if amended != Amended::default() {
        let (old, mut draft) = (fs::metadata(&target)?, tempfile::NamedTempFile::new_in(folder)?);
        draft.write_all(text.as_bytes())?;
        fchown(draft.as_file(), Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
        draft.as_file().sync_all()?;
        draft.persist(&target)?;
        lock.sync_all()?;
    }
    Ok(amended)
}

fn amend(path: &Path, whole: &str, roster: &Roster) -> Result<(String, Amended), String> {
    let body = whole.trim_start_matches('\u{feff}');
    let mut wanted = ConfigFile::parse(path, body).map_err(|error| error.one_line())?.document;
    let amended = Amended {
        added: roster.listed.keys().filter(|id| !wanted.nodes.contains_key(id)).copied().collect(),
        commented_out: wanted.nodes.keys().filter(|id| roster.removed.contains(id)).copied().collect(),
    };
    if wanted.local.is_some() || amended == Amended::default() {
        return Ok((whole.to_owned(), Amended::default()));
    }
    if import::is_corosync_conf(body) {
        return Err("it is a corosync.conf, which is left to corosync's tools".to_owned());
    }

    let tree = syntax::parse(body).unwrap_or_default();
    let list = tree.iter().find(|item| item.key == "node");
    // To TOML, `[[Node]]` and `[[node]]` are two lists.
    let header = format!("[[{}]]", list.map_or("node", |list| &body[list.key_span.clone()]));
    let tables = list.map_or_else(Vec::new, |list| tables_of(list, &amended.commented_out));
    let (mut text, mut end) = (whole[..whole.len() - body.len()].to_owned(), 0);
    for line in body.split_inclusive('\n') {
        let start = end;
        end += line.len();
        let dropped = tables.iter().any(|table| table.start < end && start < table.end);
        text.extend([if dropped { "# " } else { "" }, line]);
    }
    let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
    if !text.ends_with('\n') {
        text += newline;
    }
    for id in &amended.added {
        text += &format!("\n{}", write::node(&header, *id, &roster.listed[id])).replace('\n', newline);
        wanted.nodes.insert(*id, roster.listed[id].clone());
    }
    wanted.nodes.retain(|id, _| !roster.removed.contains(id));
    wanted.zones.retain(|(id, _), _| id.is_none_or(|id| wanted.nodes.contains_key(&id)));

    match ConfigFile::parse(path, &text) {
        Ok(file) if file.document == wanted => Ok((text, amended)),
        Err(error) if syntax::parse(&text[whole.len() - body.len()..]).is_ok() => {
            Err(format!("the result would not be valid: {}", error.0.message))
        }
        _ => Err("its nodes are not written as [[node]] tables".to_owned()),
    }
}

/// Where these nodes stand, each from its header to its last value.
fn tables_of(list: &Item, ids: &[NodeId]) -> Vec<Span> {
    fn parts(item: &Item) -> &[Item] {
        match &item.value {
            Value::List(parts) | Value::Table(parts) => parts,
            Value::Text(_) => &[],
        }
    }
    let is_one =
        |key: &Item| key.key == "id" && key.number(1..=u32::MAX).is_ok_and(|id| ids.iter().any(|it| it.get() == id));
    let span = |node: &Item| Some(node.span.start..parts(node).iter().map(|key| key.span.end).max()?);
    parts(list).iter().filter(|node| parts(node).iter().any(is_one)).filter_map(span).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;
    use crate::parse_address;

    const HEAD: &str = "# ours\n[cluster]\nname = 'c'\n[quorum]\nwait_for_all = Yes # why\n[[Node]]\nid = 1\naddresses = ['10.0.0.1']\n";
    const OLD: &str = "[[Node]]\nID = '2'\nname = 'b'\naddresses = [\n  '10.0.0.2',\n] # rack 7\n";
    const NEW: &str = "\n[[node]]\nid = 3\nname = \"b\"\naddresses = [\"10.0.0.2\"]\n";

    /// Node 2 was removed, and node 3 has its name and address.
    fn roster() -> Roster {
        let [one, two, three] = [1, 2, 3].map(|id| NodeId::new(id).unwrap());
        let spec = |address| NodeSpec { addresses: vec![parse_address(address).unwrap()], ..NodeSpec::default() };
        let listed = [(one, spec("10.0.0.9")), (three, NodeSpec { name: Some("b".into()), ..spec("10.0.0.2") })];
        Roster { listed: listed.into(), removed: [two].into() }
    }

    fn amended(text: &str) -> Result<String, String> {
        amend(Path::new("file"), text, &roster()).map(|(text, _)| text)
    }

    #[test]
    fn nothing_changes_but_the_nodes_that_came_and_went() {
        let (head, old) = (HEAD.replace("Node", "node"), OLD.replace("Node", "node"));
        let commented: String = old.lines().map(|line| format!("# {line}\n")).collect();
        let (before, after) = (format!("{head}{old}# end"), format!("{head}{commented}# end\n{NEW}"));
        assert_eq!(amended(&before).unwrap(), after);
        assert_eq!(amended(&after).unwrap(), after);
        let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(amended(&windows(&before)).unwrap(), windows(&after));
    }

    #[test]
    fn new_tables_are_spelt_like_the_old() {
        assert_eq!(amended(HEAD).unwrap(), format!("{HEAD}{}", NEW.replace("node", "Node")));
    }

    #[test]
    fn what_cannot_be_amended_says_why() {
        let inline = "node = [{ id = 1, addresses = ['10.0.0.1'] }]\n[cluster]\nname = 'c'\n";
        assert!(amended(inline).unwrap_err().contains("[[node]] tables"));
        assert!(amended(&HEAD.replace("id = 1", "id = 1\nname = 'b'")).unwrap_err().contains("used twice"));
        let corosync = "totem {\ncluster_name: c\n}\nnodelist {\nnode {\nnodeid: 1\nring0_addr: 10.0.0.1\n}\n}\n";
        assert!(amended(corosync).unwrap_err().contains("corosync.conf"));
    }

    #[test]
    fn the_file_keeps_its_link_mode_and_owner() {
        let folder = tempfile::tempdir().unwrap();
        let (link, file) = (folder.path().join("link"), folder.path().join("file"));
        fs::write(&file, HEAD).unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        // Only root may give it away.
        let _ = std::os::unix::fs::chown(&file, Some(54_321), Some(54_322));
        symlink("file", &link).unwrap();
        let rights = || fs::metadata(&file).map(|it| (it.mode(), it.uid(), it.gid())).unwrap();
        let before = rights();
        amend_file(&link, &roster()).unwrap();
        assert!(link.is_symlink() && fs::read_to_string(&file).unwrap().contains("id = 3"));
        assert_eq!(rights(), before);
    }
}
