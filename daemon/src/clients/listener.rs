//! The file that clients connect to.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, bail};
use socket2::{Domain, SockAddr, Socket, Type};

/// Binds the socket, in place of one that a killed daemon left.
pub fn bind(path: &Path) -> anyhow::Result<UnixListener> {
    let failed = || format!("cannot listen on {} (--socket names another place)", path.display());
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).with_context(failed)?;
    }
    if let Ok(found) = fs::symlink_metadata(path) {
        if !found.file_type().is_socket() {
            bail!("{} exists, and is not a socket\nhelp: move it, or name another place with --socket", path.display());
        }
        if has_listener(path).with_context(failed)? {
            bail!(
                "a running quorumd, or its socket unit, is using {}\nhelp: stop it first; each daemon needs a \
                 --socket of its own",
                path.display()
            );
        }
        fs::remove_file(path).with_context(failed)?;
    }
    let listener = UnixListener::bind(path).with_context(failed)?;
    // Anyone may read the state; changes are allowed by the peer's credentials.
    fs::set_permissions(path, Permissions::from_mode(0o666)).with_context(failed)?;
    Ok(listener)
}

fn has_listener(path: &Path) -> io::Result<bool> {
    // Without blocking, as the listener may be frozen with a full backlog.
    match Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&SockAddr::unix(path)?) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        Err(error) => Err(error),
    }
}

/// Hangs up on all who wait. A socket unit would otherwise start the daemon again for them, without end.
pub fn turn_away(listener: &UnixListener) {
    if listener.set_nonblocking(true).is_ok() {
        while listener.accept().is_ok() {}
    }
}
