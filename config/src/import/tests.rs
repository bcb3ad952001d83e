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
full_mesh = true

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
id = 1073742357
addresses = ["192.0.2.21", "[2001:db8::1]:6000"]
votes = 2

[[node]]
id = 4294967295
addresses = ["arbiter"]
votes = 2
witness = true
"#;

/// A host that knows a few names.
struct Resolver;

impl Machine for Resolver {
    fn interfaces(&self) -> nix::Result<Vec<crate::host::Interface>> {
        Ok(Vec::new())
    }

    fn host_name(&self) -> String {
        String::new()
    }

    fn resolve(&self, name: &str) -> Vec<std::net::IpAddr> {
        let found: &[&str] = match name {
            "cedar" => &["2001:db8::3", "127.0.1.1", "192.0.2.21", "10.0.0.3"],
            "debian" => &["127.0.1.1"],
            _ => &[],
        };
        found.iter().map(|ip| ip.parse().unwrap()).collect()
    }
}

fn import(text: &str) -> Result<Import, Error> {
    Import::from_source(&Source::new(Path::new("nowhere/corosync.conf"), text), &Resolver)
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
        ("192.0.2.21", "alder", 16, "no `nodeid`, and alder resolves to no IPv4 address"),
        ("192.0.2.21", "debian", 16, "resolves only to 127.0.1.1"),
        ("192.0.2.21", "2001:db8::2", 16, "only from an IPv4 address"),
        ("mcastport: 6000", "knet_link_priority: 256", 10, "bad `knet_link_priority`"),
        ("2001:db8::1", "2001:db8::1%eth0", 15, "only a link-local address"),
        ("2001:db8::1", "fe80::1%", 15, "not the name of an interface"),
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
    assert_eq!((import.document.token_timeout, import.document.nodes.len()), (Some(Duration::from_millis(6600)), 4));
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

#[test]
fn a_host_name_gives_the_id_of_its_first_ipv4_address() {
    let [named, literal] = ["cedar", "192.0.2.21"].map(|host| import(&TWO_LINKS.replace("192.0.2.21", host)).unwrap());
    assert_eq!(named.document.to_toml(), literal.document.to_toml().replace("192.0.2.21", "cedar"));
}

/// Links 1 and 3, with one address on two interfaces.
const LINK_LOCAL: &str = "totem {
interface {\nlinknumber: 0\nknet_link_priority: 9\n}
interface {\nlinknumber: 3\nknet_link_priority: 20\nmcastport: 6000\n}
}
nodelist {\nnode {\nnodeid: 1\nring1_addr: fe80::1%eth0\nring3_addr: fe80::1%eth0.7\n}\n}";

#[test]
fn zones_and_priorities_are_this_hosts_own_and_are_written_back() {
    let parse = |text: &str| ConfigFile::parse(Path::new("f"), text).unwrap();
    let (file, id) = (parse(LINK_LOCAL), totem::NodeId::new(1).unwrap());
    let toml = file.document.to_toml();
    assert!(toml.contains(r#"["fe80::1%eth0", "[fe80::1%eth0.7]:6000"]"#), "{toml}");
    assert_eq!(parse(&toml).document, file.document);
    assert_eq!(parse(&LINK_LOCAL.replace("eth0", "ens3")).settings_of(id).unwrap(), file.settings_of(id).unwrap());
    assert_eq!(file.document.link_priority, [1, 20]);
}

#[test]
fn links_keep_their_numbers_while_the_record_differs_from_the_file() {
    let file = ConfigFile::parse(Path::new("f"), LINK_LOCAL).unwrap();
    let numbers = |addresses: &[&str]| {
        let addresses: Vec<_> = addresses.iter().map(|text| crate::parse_address(text).unwrap()).collect();
        file.link_numbers(totem::NodeId::new(1).unwrap(), &addresses, addresses.len())
    };
    assert_eq!(numbers(&["fe80::1", "[fe80::1]:6000"]), [1, 3]);
    assert_eq!(numbers(&["192.0.2.1", "fe80::1", "[fe80::1]:6000"]), [0, 1, 3]);
    assert_eq!(numbers(&["[fe80::1]:6000"]), [3]);
    assert_eq!(numbers(&["fe80::9", "[fe80::1]:6000"]), [1, 3]);
}
