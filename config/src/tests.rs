use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use quorum::TieBreaker;

use super::*;

const TWO_NODES: &str = r#"[cluster]
name = "web"
[[node]]
id = 1
name = "alder"
addresses = ["192.0.2.1"]
[[node]]
id = 2
name = "birch"
addresses = ["192.0.2.2"]
"#;

fn parse(text: &str) -> Result<ConfigFile, Error> {
    ConfigFile::parse(Path::new("conf/q.toml"), text)
}

fn with(more: &str) -> Result<ConfigFile, Error> {
    parse(&format!("{TWO_NODES}{more}\n"))
}

#[test]
fn every_example_loads_cleanly_and_is_written_back_the_same() {
    let examples = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../etc")).unwrap().map(|e| e.unwrap().path());
    let examples: Vec<_> = examples.filter(|path| path.extension().is_some_and(|end| end == "toml")).collect();
    assert!(examples.len() >= 4);
    for path in examples {
        let file = ConfigFile::load(&path).unwrap();
        assert!(file.warnings.is_empty(), "{}", file.warnings[0]);
        assert_eq!(parse(&file.document.to_toml()).unwrap().document, file.document);
    }
}

#[test]
fn an_error_gives_file_line_cause_and_fix() {
    let error = parse(&TWO_NODES.replace("id = 2", "id = 1")).unwrap_err();
    let expected = r#"error: node id 1 is used twice
 --> conf/q.toml:8:6
  |
8 | id = 1
  |      ^ "alder" has it, on line 4
  |
  = help: give each node its own id; 2 is free"#;
    assert_eq!(error.to_string(), expected);
}

#[test]
fn mistakes_are_named_on_their_line() {
    for (text, line, words) in [
        ("[totem]\ntoken_timout = 1000", 12, "did you mean `token_timeout`?"),
        ("[totem]\nmcastport = 1", 12, "did you mean `port`?"),
        ("[totem]\ntwo_node = 1", 12, "belongs under [quorum]"),
        ("[qourum]", 11, "did you mean [quorum]?"),
        ("[totem]\ntoken_timeout = 3", 12, "3ms is out of range"),
        ("[totem]\ntoken_timeout = 3s", 12, "in quotes: \"3s\""),
        ("[totem]\ntransport = unicast", 12, "in quotes: \"unicast\""),
        ("[totem]\ntransport = “unicast”", 12, "curly quotes"),
        ("[totem]\nport: 5405", 12, "`=` in place of `:`"),
        ("[totem]\nport = 65536", 12, "from 1 to 65535"),
        ("[totem]\nport = 1\nPort = 2", 13, "set twice"),
        ("[totem]\nmulticast_group = \"192.0.2.9\"", 12, "not a multicast address"),
        ("[totem]\ntransport = \"multicast\"\nmulticast_group = \"ff15::1\"", 13, "the other IPv6"),
        ("[quorum]\ntwo_node = 2", 12, "neither true nor false"),
        ("[quorum]\nauto_tie_breaker_node = []", 12, "list of node ids"),
        ("[[node]]\nid = 0", 12, "from 1 to 4294967295"),
        ("[[node]]\nid = 3", 11, "has no `addresses`"),
        ("[[node]]\nid = 3\naddresses = [\"192.0.2.1:5405\"]", 13, "192.0.2.1:5405 is used twice"),
        ("[[node]]\nid = 3\naddresses = [\"192.0.2.011\"]", 13, "neither an IP address nor a host name"),
        ("[[node]]\nid = 3\naddresses = [\"0.0.0.0\"]", 13, "not the address of one host"),
        ("[[node]]\nid = 3\nname = \"ALDER\"", 13, "used twice"),
        ("[[node]]\nid = 3\nname = \"a\\u001b[2J\"", 13, "control character"),
        ("[local]\naddresses = [\"192.0.2.3\"]", 11, "both a node list and [local]"),
    ] {
        let error = with(text).unwrap_err();
        assert!(error.one_line().contains(words), "{text}: {error}");
        assert_eq!(error.0.line, Some(line), "{error}");
    }
}

#[test]
fn keys_that_will_not_do_what_they_seem_to_get_a_warning() {
    for (text, words) in [
        ("[quorum]\ntwo_node = 1\nauto_tie_breaker = 1", "`auto_tie_breaker` overrides it"),
        ("[[node]]\nid = 3\naddresses = \"c\"\n[quorum]\ntwo_node = 1", "the file lists 3"),
        ("[quorum]\nexpected_votes = 1", "only the floor of `allow_downscale`"),
        ("[quorum]\nexpected_votes = 5", "cannot make a quorum"),
        ("[quorum]\nauto_tie_breaker = 1\nauto_tie_breaker_node = [2, 7]", "no node has: 7"),
        ("[quorum]\nlast_man_standing_window = 100", "without `last_man_standing = true`"),
        ("[[node]]\nid = 3\naddresses = \"127.0.1.1\"", "a loopback address"),
    ] {
        let warnings = with(text).unwrap().warnings;
        assert!(matches!(&warnings[..], [only] if only.message.contains(words)), "{text}: {warnings:?}");
    }
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let clean = format!("{TWO_NODES}[totem]\ntransport = \"multicast\"\ntoken_timeout = \"2s\"\n");
    let clean = clean + "[quorum]\ntwo_node = true\nwait_for_all = false\n";
    let expected = parse(&clean).unwrap().document;
    assert_eq!(expected.options().token_timeout, Duration::from_secs(2));
    assert_eq!((expected.options().two_node, expected.options().wait_for_all), (true, Some(false)));
    let mut variants = vec![format!("\u{feff}{clean}"), clean.trim_end().to_owned()];
    let switches = ["1", "yes", "On", "TRUE", "True # so", "\"yes\""].map(|word| ("true", word));
    let others = [("false", "0"), ("false", "no"), ("false", "OFF"), ("false", "False"), ("\n", "\r\n"), (" ", "\t")];
    let spellings =
        [("\"2s\"", "2000"), ("2s", "2000"), ("2s", "2 S"), ("multicast", " MultiCast"), ("[[node", "[[Node")];
    variants.extend(switches.iter().chain(&others).chain(&spellings).map(|(from, to)| clean.replace(from, to)));
    for variant in variants {
        assert_eq!(parse(&variant).unwrap_or_else(|error| panic!("{error}")).document, expected, "{variant}");
    }
}

#[test]
fn other_encodings_are_named_unless_only_a_comment_has_them() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        ConfigFile::load(file.path())
    };
    assert!(load(&[b"# caf\xe9\n", TWO_NODES.as_bytes()].concat()).is_ok());
    assert!(load(b"[cluster]\nname = \"caf\xe9\"").unwrap_err().0.message.contains("not UTF-8"));
    let wide: Vec<u8> = TWO_NODES.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load(&wide).unwrap_err().0.message.contains("UTF-16"));
}

#[test]
fn no_damage_to_a_file_causes_a_panic() {
    let text = format!("{TWO_NODES}[quorum]\ntwo_node = yes # é\n");
    for (at, _) in text.char_indices() {
        for inserted in ["", "é", "\r", "\"", "[", "{", "=", "\u{1b}", " on "] {
            for damaged in [format!("{}{inserted}", &text[..at]), format!("{}{inserted}{}", &text[..at], &text[at..])] {
                if let Err(error) = parse(&damaged) {
                    assert!(!error.to_string().contains(['\u{1b}', '\r']), "{damaged:?}");
                }
            }
        }
    }
}

#[test]
fn the_writer_keeps_text_as_text_and_settings_as_they_are() {
    let mut file = with(
        "[access]\nusers = [\"a'\\\"b\", 12]\nprogram_users = 7\nprogram_groups = \"web\"\n[metrics]\nlisten = 9405",
    )
    .unwrap();
    assert_eq!(file.document.metrics, Some("127.0.0.1:9405".parse().unwrap()));
    let Located::Found(identity) = file.locate(NodeId::new(1), None).unwrap() else { panic!("node 1 is listed") };
    let mut settings = file.settings(&identity);
    settings.options.tie_breaker = Some(TieBreaker::List(vec![identity.id]));
    settings.options.last_man_standing = Some(Duration::from_millis(1500));
    settings.nodes.get_mut(&identity.id).unwrap().name = Some("é\" # \\ ''' [[node]]".to_owned());
    file.document.set_settings(&settings);
    let again = parse(&file.document.to_toml()).unwrap();
    assert_eq!((again.settings(&identity), again.document), (settings, file.document));
}

#[test]
fn access_takes_names_and_numbers_and_warns_of_strangers() {
    let (allowed, warnings) =
        with("[access]\nusers = [\"root\", 77, \"no such\"]\ngroups = 5\nprogram_groups = [\"root\"]")
            .unwrap()
            .access();
    assert_eq!(allowed.admins, AllowedIds { uids: vec![0, 77], gids: vec![5] });
    assert_eq!(allowed.programs, AllowedIds { uids: vec![], gids: vec![0] });
    assert!(matches!(&warnings[..], [only] if only.message.contains("no such")));
}

#[test]
fn the_default_group_follows_the_name_and_the_family() {
    let group = |text: String| parse(&(text + "[totem]\ntransport = \"multicast\"")).unwrap().document.group().unwrap();
    let (web, db) = (group(TWO_NODES.to_owned()), group(TWO_NODES.replace("web", "db")));
    assert!(web.is_multicast() && web.is_ipv4() && web != db);
    assert!(group(TWO_NODES.replace("192.0.2.", "2001:db8::")).to_string().starts_with("ff15:"));
}

#[test]
fn a_key_is_private_never_overwritten_and_survives_an_editor() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/key");
    let made = key::create(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(key::create(&path).unwrap_err().0.message.contains("never overwritten"));
    assert!(matches!(key::read(&path), Ok((key, warnings)) if key == made && warnings.is_empty()));
    let text = fs::read_to_string(&path).unwrap();
    for edited in [text.replace('\n', "\r\n"), text.trim().to_owned(), format!("\u{feff} {text}\n")] {
        assert_eq!(key::from_contents(edited.as_bytes()).unwrap(), made);
    }
    assert!(!ConfigFile::load(&path).unwrap_err().to_string().contains(&text[..16]));

    fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
    assert_eq!(key::read(&path).unwrap().1.len(), 1);
    fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).unwrap();
    assert!(key::read(&path).unwrap_err().0.help.contains("chmod 600"));
}

#[test]
fn a_binary_key_counts_byte_for_byte_and_a_short_one_is_refused() {
    let binary = [0x80; 128];
    assert_ne!(key::from_contents(&binary), key::from_contents(&[&binary[..], b"\n"].concat()));
    assert!(key::from_contents(b"secret\n").unwrap_err().contains("too short"));
}
