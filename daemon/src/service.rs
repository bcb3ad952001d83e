//! `quorumd`: the command line, start-up and exit.

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, anyhow};
use clap::Parser;
use quorum::{Config, Exit, Node, Seed, Stored};
use quorumd_config::{self as config, ConfigFile, Identity, Loaded, Located};
use quorumd_ipc::PageWriter;
use quorumd_state::store::{self, Store};
use ring::rand::SystemRandom;
use totem::NodeId;
use tracing::{error, info, warn};

use crate::clients::groups::Groups;
use crate::clients::{json, listener};
use crate::config_watcher::ConfigWatcher;
use crate::driver::{Driver, Narrator, Publisher, Reloader, Signals};
use crate::handle::{self, Command};
use crate::net::{Resolver, SocketBinder};
use crate::observe::{log, metrics};
use crate::os::systemd::{self, Notifier};
use crate::os::{clock, hardware_clock, memory, threads};
use crate::storage::{disk, history, holder_lock};

/// Starting again would not help; `EX_CONFIG` in sysexits.h. The units do not restart on it.
const NEEDS_A_PERSON: u8 = 78;
const EXIT_STATUS: &str = "Exit status: 0 stopped or removed, 1 failed, 2 usage, 69 killed by a peer, 78 the config, key or state needs attention.";
/// Each try may ask the name server for every node, so the pause grows from the first of these to the second.
const LOCATE_PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));

/// A quorum and membership daemon. It runs in the foreground; SIGTERM stops it, and SIGHUP reloads.
#[derive(Parser)]
#[command(name = "quorumd", version, after_help = EXIT_STATUS, args_conflicts_with_subcommands = true)]
pub struct Cli {
    /// The config: TOML, or a corosync.conf
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    /// Where this node keeps its state
    #[arg(long, value_name = "DIR", default_value = store::DEFAULT_DIR)]
    state_dir: PathBuf,
    /// The socket for local clients
    #[arg(long, value_name = "PATH", default_value = quorumd_ipc::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// This host's node id [default: found by its stored id, its addresses or its host name]
    #[arg(long, value_name = "ID")]
    node: Option<NodeId>,
    #[command(subcommand)]
    command: Option<Subcommand>,
}

#[derive(clap::Subcommand)]
enum Subcommand {
    /// Run five daemons on loopback, and take them through failures; it needs no root and no config
    Demo {
        /// Leave the cluster up to play with, until Ctrl-C
        #[arg(long)]
        keep: bool,
    },
}

/// The state folder holds another node's or another cluster's state.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ForeignState(String);

/// `demo` is given `--keep`.
pub fn main(demo: fn(bool) -> ExitCode) -> ExitCode {
    let cli = Cli::parse();
    if let Some(Subcommand::Demo { keep }) = cli.command {
        return demo(keep);
    }
    if let Err(cause) = log::start() {
        eprintln!("error: cannot start the log: {cause}");
        return ExitCode::FAILURE;
    }
    let status = match threads::or_exit(|| run(&cli)) {
        Ok(Exit::Stopped) => {
            info!("stopped");
            ExitCode::SUCCESS
        }
        Ok(Exit::Removed) => {
            let advice = match ConfigFile::load(&cli.config).is_ok_and(|file| file.is_corosync_conf()) {
                true => "just start it".to_owned(),
                false => store::reset_advice(&cli.state_dir),
            };
            warn!("this node has left its cluster, or was removed from it. If it is added again, {advice}");
            systemd::finish_early("removed from the cluster");
            ExitCode::SUCCESS
        }
        Err(error) => {
            let text = format!("{error:#}");
            log::last_words(format!("error: {}", text.strip_prefix("error: ").unwrap_or(&text)));
            let bad_state = error.downcast_ref().is_some_and(store::Error::is_about_contents);
            let lasting = bad_state || error.is::<config::Error>() || error.is::<ForeignState>();
            if lasting { NEEDS_A_PERSON.into() } else { ExitCode::FAILURE }
        }
    };
    log::flush();
    status
}

fn run(cli: &Cli) -> anyhow::Result<Exit> {
    let signals = Signals::catch()?;
    let activated = systemd::activated_socket()?;
    let outcome = start(cli, signals, activated.as_ref());
    if let Some(socket) = activated.filter(|_| !matches!(outcome, Ok(Exit::Stopped))) {
        listener::turn_away(&socket);
    }
    outcome
}

fn start(cli: &Cli, signals: Signals, activated: Option<&UnixListener>) -> anyhow::Result<Exit> {
    let file = ConfigFile::load(&cli.config)?;
    let (key, key_warnings) = file.read_key()?;
    let mut store = Store::open_or_create(&cli.state_dir)?;
    let mut stored = store.load()?;
    if let Some(Superseded { cause, successor }) = superseded(cli, &file, &stored)? {
        let copy = store.keep_copy().context("cannot keep a copy of the old state, so it is left as it was")?;
        store.replace(&successor).with_context(|| format!("cannot write to {}", cli.state_dir.display()))?;
        let kept = copy.map(|copy| format!("; the old state is kept in {}", copy.display())).unwrap_or_default();
        warn!("{cause}, so it starts afresh{kept}");
        stored = store.load()?;
    }
    check_owner(cli, &file, &stored)?;
    if stored.is_removed() {
        return Ok(Exit::Removed);
    }
    let identity = locate(&file, cli.node, stored.owner().map(|(id, _)| id))?;
    let config = file.node_config(&identity, key);
    let (version, cluster) = (env!("CARGO_PKG_VERSION"), &config.cluster_name);
    info!("quorumd {version} starts as node {} of cluster {cluster:?}, known by {}", identity.id, identity.by);
    let (loaded, warnings) = Loaded::new(file);
    key_warnings.iter().map(|warning| warning.one_line()).chain(warnings).for_each(|warning| warn!("{warning}"));

    let options = &config.settings.options;
    let longest_hold = stored.horizon().unwrap_or(options.token_timeout + options.stop_grace);
    let holder_lock = holder_lock::take(&cli.state_dir, longest_hold);

    signals.started();
    let parts = Parts { cli, holder_lock, config, loaded, store, stored, signals };
    if let Some(socket) = activated {
        return serve(parts, socket.try_clone()?);
    }
    // Held until the file is gone, so that no new daemon can have bound it meanwhile.
    let socket = listener::bind(&cli.socket)?;
    let outcome = serve(parts, socket.try_clone()?);
    let path = cli.socket.clone();
    threads::spawn("unlink", move || _ = fs::remove_file(path).map(|()| socket))?.wait_briefly();
    outcome
}

struct Superseded {
    cause: String,
    /// The entry that takes the state's place.
    successor: Vec<u8>,
}

/// Corosync's tools know of no state folder, so under a corosync.conf the daemon clears up after them.
fn superseded(cli: &Cli, file: &ConfigFile, stored: &Stored) -> Result<Option<Superseded>, config::Error> {
    let Some((id, cluster)) = stored.owner().filter(|_| file.is_corosync_conf()) else { return Ok(None) };
    let afresh = |cause: String| Ok(Some(Superseded { cause, successor: Stored::blank_entry() }));
    if cluster != file.document.cluster_name {
        return afresh(format!("this host was in cluster {cluster:?}, and its file now names another"));
    }
    if stored.cluster_uuid().zip(file.cluster_uuid()).is_some_and(|(old, new)| old != new) {
        return afresh("this host's file has another cluster_uuid than it had".to_owned());
    }
    if stored.is_removed() {
        let cause = "this host was removed from its cluster".to_owned();
        return Ok(Some(Superseded { cause, successor: Stored::reset_entry() }));
    }
    // Where the file is in doubt, as with a floating address, the stored id decides.
    let now = match cli.node {
        Some(_) => id,
        None => locate(file, None, None).or_else(|_| locate(file, None, Some(id)))?.id,
    };
    if now == id { Ok(None) } else { afresh(format!("this host was node {id}, and its file now makes it node {now}")) }
}

fn check_owner(cli: &Cli, file: &ConfigFile, stored: &Stored) -> Result<(), ForeignState> {
    let Some((id, cluster)) = stored.owner() else { return Ok(()) };
    let (dir, wanted) = (cli.state_dir.display(), &file.document.cluster_name);
    let problem = match cli.node {
        _ if cluster != wanted => {
            format!("{dir} holds the state of cluster {cluster:?}, but the config names {wanted:?}")
        }
        Some(flag) if flag != id => format!("{dir} holds the state of node {id}, but --node says {flag}"),
        _ => return Ok(()),
    };
    let advice = store::reset_advice(&cli.state_dir);
    Err(ForeignState(format!("{problem}\nhelp: correct that, or name another folder with --state-dir; {advice}")))
}

/// Waits for as long as this host has no address or name that the file knows.
fn locate(file: &ConfigFile, flag: Option<NodeId>, stored: Option<NodeId>) -> Result<Identity, config::Error> {
    let (mut said, mut pause) = (String::new(), LOCATE_PAUSES.0);
    loop {
        match file.locate(flag, stored)? {
            Located::Found(identity) => return Ok(identity),
            Located::NotYet(why) if why != said => {
                warn!("waiting to learn which node this is: {why}");
                said = why;
            }
            Located::NotYet(_) => {}
        }
        thread::sleep(pause);
        pause = (pause + LOCATE_PAUSES.0).min(LOCATE_PAUSES.1);
    }
}

struct Parts<'a> {
    cli: &'a Cli,
    holder_lock: io::Result<fs::File>,
    config: Config,
    loaded: Loaded,
    store: Store,
    stored: Stored,
    signals: Signals,
}

/// Starts the other threads, and runs the node on this one.
fn serve(parts: Parts<'_>, listener: UnixListener) -> anyhow::Result<Exit> {
    let Parts { cli, holder_lock, config, loaded, store, stored, signals } = parts;
    memory::keep_spare_heap();
    if !memory::lock_memory() {
        info!("running without locked memory, which needs CAP_IPC_LOCK or an unlimited RLIMIT_MEMLOCK");
    }
    let seed = ring::rand::generate(&SystemRandom::new()).map_err(|_| anyhow!("the kernel gives no random numbers"))?;
    let node = Node::new(config.clone(), stored, Seed(u64::from_ne_bytes(seed.expose())), clock::now());
    let status = node.status(clock::now());
    let handle::Ends { handle, port, changes, reloads } = handle::open(status.clone())?;
    let (binder, sockets) = SocketBinder::spawn(&config, loaded.file.own_links(&config), {
        let handle = handle.clone();
        move |sockets| handle.send_blocking(Command::Sockets(sockets)).is_ok()
    })?;
    let (page_writer, page) = PageWriter::create().context("cannot make the page that clients map")?;
    let publisher = Publisher::new(port, page_writer, status);
    let (recorder, history, history_thread) = history::start(&cli.state_dir, &cli.socket, handle.clone())?;
    let (disk, disk_thread) = disk::spawn(store, handle.clone(), recorder.queue())?;
    if let Some(address) = loaded.file.document.metrics {
        metrics::spawn(address, config.cluster_name.clone(), handle.clone())?;
    }
    let config_watcher = ConfigWatcher::spawn(&loaded.file, handle.clone())?;
    let config = Reloader::spawn(config, loaded, handle.clone(), reloads)?;
    let setup =
        json::Setup { listener, handle: handle.clone(), changes, page, config, config_watcher, history, holder_lock };
    let server_thread = threads::spawn("server", move || {
        if let Err(cause) = json::run(setup) {
            error!("cannot serve clients: {cause}");
            log::exit(1);
        }
    })?;
    let (notifier, systemd_thread) = Notifier::spawn({
        let handle = handle.clone();
        move || handle.ask_blocking(Command::Ping).is_ok()
    })?;
    let resolver = Resolver::spawn({
        let handle = handle.clone();
        move |name, addresses| handle.send_blocking(Command::Resolved(name, addresses)).is_ok()
    })?;
    hardware_clock::spawn({
        let handle = handle.clone();
        move |lost| handle.send_blocking(Command::ClockStopped(lost)).is_ok()
    })?;
    let narrator = Narrator::new(notifier);
    let groups = Groups::new()?;
    let exit = Driver { node, handle, publisher, narrator, recorder, signals, sockets, groups, binder, resolver, disk }
        .run()
        .context("the protocol loop failed")?;
    [server_thread, disk_thread, history_thread, systemd_thread].into_iter().for_each(threads::Running::wait_briefly);
    Ok(exit)
}
