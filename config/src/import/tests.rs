use std::fs;

use super::*;
use crate::ConfigFile;

const TWO_LINKS: &str = "\
totem {
	version: 2
	cluster_name: café
	token: 1000
	token_coefficient: 100
	key: not-to-be-shown
	clear_node_high_bit: yes
	interface {
		linknumber: 1
		mcastport: 6000
	}
}
nodelist {
	node {
		ring1_addr: 2001:db8::1
		ring0_addr: 192.0.2.21
		quorum_votes: 2
	}
	node {
		name: birch
		nodeid: 1
	}
}
quorum {
	provider: corosync_votequorum
	wait_for_all: 1
	auto_tie_breaker_node: 3 1
	device {
		net {
			host: arbiter
			tls: on
		}
	}
}
uidgid {
	uid: hacluster
	gid: 189
}
";

const TWO_LINKS_AS_TOML: &str = r#"[cluster]
name = "café"

[totem]
transport = "unicast"
token_timeout = "2200ms"

[quorum]
auto_tie_breaker_node = [3, 1]
wait_for_all = true

[access]
users = ["hacluster"]
groups = ["189"]

[[node]]
id = 1
name = "birch"
addresses = ["birch"]

[[node]]
id = 2
addresses = ["arbiter"]
votes = 2
witness = true

[[node]]
id = 1073742357
addresses = ["192.0.2.21", "[2001:db8::1]:6000"]
votes = 2
"#;

fn import(text: &str) -> Result<Import, Error> {
    Import::from_source(&Source::new(Path::new("nowhere/corosync.conf"), text))
}

#[test]
fn a_file_becomes_its_equivalent_and_the_rest_is_named() {
    let import = import(TWO_LINKS).unwrap();
    assert_eq!(import.document.to_toml(), TWO_LINKS_AS_TOML);
    let notes: String = import.notes.iter().map(ToString::to_string).collect();
    for dropped in ["totem.token_coefficient", "totem.key", "quorum.device.net.tls"] {
        assert!(notes.contains(dropped), "{notes}");
    }
    assert!(!notes.contains("not-to-be-shown") && !notes.contains("wait_for_all"), "{notes}");
}

#[test]
fn files_as_people_save_them_import_like_the_clean_one() {
    for (from, to) in [
        ("\n", "\r\n"),
        ("totem {", "\u{feff}Totem: {"),
        ("\t", "\u{a0} "),
        (": ", " :\t"),
        ("yes", "YES"),
        ("wait_for_all: 1", "wait_for_all: On"),
        ("token: 1000", "token: 5\ntoken: 1000 # the last one counts {"),
    ] {
        assert_eq!(import(&TWO_LINKS.replace(from, to)).unwrap().document.to_toml(), TWO_LINKS_AS_TOML, "{to:?}");
    }
}

#[test]
fn mistakes_are_named_on_their_line_of_the_corosync_file() {
    for (from, to, line, words) in [
        ("token: 1000", "token: soon", 4, "not a whole number"),
        ("token: 1000", "token = 1000", 4, "neither opens a section"),
        ("linknumber: 1", "linknumber: 8", 9, "from 0 to 7"),
        ("192.0.2.21", "alder", 16, "no `nodeid`"),
        ("nodeid: 1", "nodeid: 1073742357", 21, "used twice"),
        ("189\n}", "189", 35, "never closed"),
        ("189\n}", "189\n}\n}", 39, "closes nothing"),
    ] {
        let error = import(&TWO_LINKS.replace(from, to)).unwrap_err();
        assert!(error.one_line().contains(words) && error.0.line == Some(line), "{error}");
    }
    assert!(import(&"a {\n".repeat(100_000)).unwrap_err().0.message.contains("255 bytes"));
}

#[test]
fn the_stall_counts_the_coefficient_and_members_are_nodes() {
    let members: String = (1..=4).map(|host| format!("member {{\nmemberaddr: 10.0.0.{host}\n}}\n")).collect();
    let import = import(&format!("totem {{\ntransport: udpu\ninterface {{\n{members}}}\n}}")).unwrap();
    assert_eq!(import.corosync_stall, Duration::from_millis((3000 + 2 * 650) * 22 / 10));
    assert_eq!((import.document.token_timeout, import.document.nodes.len()), (None, 4));
}

#[test]
fn the_daemon_loads_a_corosync_conf_with_the_files_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("corosync.conf");
    fs::write(&path, "totem {\ninterface {\nbindnetaddr: 192.0.2.0\n}\n}\nquorum {\nexpected_votes: 3\n}").unwrap();
    fs::create_dir(folder.path().join("uidgid.d")).unwrap();
    fs::write(folder.path().join("uidgid.d/pacemaker"), "uidgid {\ngid: haclient\n}").unwrap();
    let file = ConfigFile::load(&path).unwrap();
    assert_eq!(file.key_path(), folder.path().join("authkey"));
    assert_eq!(file.document.access.groups, ["haclient"]);
    assert!(file.document.group().is_some());
    assert_eq!(file.document.local.unwrap().addresses[0].to_string(), "192.0.2.0");
}

#[test]
fn a_file_that_says_too_little_is_imported_with_a_note() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "totem {\ninterface {\nbindnetaddr: 192.0.2.0\n}\n}").unwrap();
    assert!(Import::read(file.path()).unwrap().notes.last().unwrap().message.contains("`expected_votes` is needed"));
    assert!(ConfigFile::load(file.path()).is_err());
}
