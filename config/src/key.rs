//! The key file.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use nix::unistd::{Uid, User};
use ring::rand::{SecureRandom, SystemRandom};
use totem::Key;
use zeroize::Zeroizing;

use super::DEFAULT_PATH;
use super::diagnostic::{Diagnostic, Error, Problem, read_up_to};

/// The user that the packaged service runs as.
pub const SERVICE_USER: &str = "quorumd";
const MIN_LENGTH: usize = 32;
const MAX_LENGTH: usize = 64 << 10;
const MAKE_ONE: &str = "copy it from a host of the cluster or, for a new cluster, make one with `quorumctl keygen`";

/// The contents of a new key file: 256 random bits, as a line of hex.
pub fn generate() -> Zeroizing<String> {
    let mut secret = Zeroizing::new([0; 32]);
    SystemRandom::new().fill(&mut *secret).expect("the kernel supplies random numbers");
    let mut text = Zeroizing::new(String::with_capacity(2 * secret.len() + 1));
    for byte in secret.iter() {
        write!(text, "{byte:02x}").expect("a string takes any text");
    }
    text.push('\n');
    text
}

/// Binary material counts byte for byte. In text, white space and a byte order mark do not: editors change those.
pub fn from_contents(contents: &[u8]) -> Result<Key, String> {
    let is_text = |text: &&str| text.chars().all(|c| c.is_ascii_whitespace() || !c.is_control());
    let mut material = Zeroizing::new(Vec::with_capacity(contents.len()));
    match str::from_utf8(contents).ok().filter(is_text) {
        Some(text) => material.extend(text.trim_start_matches('\u{feff}').bytes().filter(|b| !b.is_ascii_whitespace())),
        None => material.extend(contents),
    }
    match material.len() {
        _ if contents.len() > MAX_LENGTH => Err(format!("the key is longer than {} KiB", MAX_LENGTH >> 10)),
        length @ ..MIN_LENGTH => Err(format!("the key is too short: it has {length} bytes, and needs {MIN_LENGTH}")),
        _ => Ok(Key::from_material(&material)),
    }
}

pub fn read(path: &Path) -> Result<(Key, Vec<Diagnostic>), Error> {
    let mut contents = Zeroizing::new(Vec::with_capacity(MAX_LENGTH + 1));
    let mode = File::open(path).and_then(|file| {
        read_up_to(&file, MAX_LENGTH, &mut contents)?;
        Ok(file.metadata()?.mode())
    });
    let mode = mode.map_err(|error| {
        let help = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                format!("give the file to the user that runs the daemon; for the service: `chown {SERVICE_USER}: FILE`")
            }
            _ => MAKE_ONE.to_owned(),
        };
        Problem::new(format!("cannot read the key: {error}"), help).error_in(path)
    })?;
    let exposed = |verb| {
        let message = format!("every user of this host can {verb} the key, and so forge votes");
        Problem::new(message, "make it private with `chmod 600`")
    };
    if mode & 0o002 != 0 {
        return Err(exposed("change").error_in(path));
    }
    let key = from_contents(&contents).map_err(|cause| Problem::new(cause, MAKE_ONE).error_in(path))?;
    Ok((key, (mode & 0o004 != 0).then(|| exposed("read").warning_in(path)).into_iter().collect()))
}

/// Writes a new key that only its owner can read. It never overwrites.
pub fn create(path: &Path) -> Result<Key, Error> {
    let contents = generate();
    write_new(path, contents.as_bytes(), 0o600, service_user_for(path).as_ref()).map_err(|error| {
        let problem = match error.kind() {
            io::ErrorKind::AlreadyExists => Problem::new(
                "this file exists, and a key is never overwritten",
                "choose another name; `quorumctl key rotate` changes a running cluster's key",
            ),
            _ => Problem::new(format!("cannot write the key: {error}"), "choose a folder that this user may write to"),
        };
        problem.error_in(path)
    })?;
    Ok(from_contents(contents.as_bytes()).expect("a new key is long enough"))
}

/// A key that root makes in the service's folder is the service's, which could not read it otherwise.
fn service_user_for(path: &Path) -> Option<User> {
    let for_service = std::path::absolute(path).ok()?.starts_with(Path::new(DEFAULT_PATH).parent()?);
    (for_service && Uid::effective().is_root()).then(|| User::from_name(SERVICE_USER).ok()?)?
}

/// Creates a file and its folder. The file appears whole or not at all, and never in place of another.
pub fn write_new(path: &Path, contents: &[u8], mode: u32, owner: Option<&User>) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(contents)?;
    draft.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    if let Some(user) = owner {
        fchown(draft.as_file(), Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
    }
    draft.as_file().sync_all()?;
    draft.persist_noclobber(&path)?;
    File::open(folder)?.sync_all()
}
