//! The compatibility library for corosync's clients, called as C would, on real daemons. tests/lab/system/clients compares the two.

pub mod common;

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, slice, thread};

use common::{Cluster, PATIENCE, eventually};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SigHandler, Signal, signal};
use quorumd_corosync::abi::{Context, Handle, Out};
use quorumd_corosync::code::Code;
use quorumd_corosync::{cfg::*, cmap::*, cpg::*, quorum::*, votequorum::*};

const ONE: u32 = 1;
const BLOCKING: u32 = 3;
const NONBLOCKING: u32 = 4;
const CHANGES: u32 = 2;

/// What the callbacks were told.
static HEARD: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn hear(line: String) {
    HEARD.lock().unwrap().push(line);
}

fn heard() -> Vec<String> {
    std::mem::take(&mut HEARD.lock().unwrap())
}

/// The library finds its daemon by the environment, so the tests take turns.
#[allow(unsafe_code)]
fn on_first_node(start: impl FnOnce() -> Cluster) -> (Cluster, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let cluster = start();
    // SAFETY: all other threads of this program use the environment only through std, which locks it.
    unsafe { env::set_var(quorumd_ipc::SOCKET_VARIABLE, cluster.path(1, "socket")) };
    heard();
    (cluster, turn)
}

#[allow(unsafe_code)]
#[track_caller]
fn get<T>(call: impl FnOnce(Out<T>) -> Code) -> T {
    let mut out = MaybeUninit::uninit();
    assert_eq!(call(Some(&mut out)), Code::Ok);
    // SAFETY: a call that succeeds has written its result.
    unsafe { out.assume_init() }
}

#[allow(unsafe_code)]
fn items<T: Copy>(start: *const T, len: usize) -> Vec<T> {
    // SAFETY: a callback's array has the length that comes with it.
    unsafe { slice::from_raw_parts(start, len) }.to_vec()
}

#[allow(unsafe_code)]
fn shows(fd: i32, timeout: PollTimeout) -> PollFlags {
    // SAFETY: the descriptor lives as long as its handle.
    let mut fds = [PollFd::new(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::POLLIN)];
    poll(&mut fds, timeout).unwrap();
    fds[0].revents().unwrap()
}

extern "C" fn on_quorum(_: Handle, quorate: u32, _: u64, count: u32, members: *mut u32) {
    hear(format!("{quorate} {:?}", items(members, count as usize)));
}

fn track_quorum() -> Handle {
    let quorum = get(|out| quorum_initialize(out, Some(&Some(on_quorum)), Some(&mut MaybeUninit::uninit())));
    assert_eq!(quorum_trackstart(quorum, CHANGES), Code::Ok);
    quorum
}

#[test]
fn all_symbols_and_versions_are_there() {
    // Cargo builds each package in a folder of its own, with one subfolder for each set of flags.
    let builds = env::current_exe().unwrap().ancestors().nth(4).unwrap().join("quorumd-corosync");
    let built = builds.read_dir().unwrap().map(|build| build.unwrap().path().join("out/libquorumd_corosync.so"));
    let (_, library) = built.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max().unwrap();
    let list = |flag| common::said(&Command::new("readelf").args(["-W", flag]).arg(&library).output().unwrap());
    assert_eq!(
        list("--dyn-syms").lines().filter(|line| line.contains(" FUNC ") && !line.contains(" UND ")).count(),
        103
    );
    assert_eq!(list("--version-info").matches("Name: COROSYNC_").count(), 5);
}

#[test]
fn a_frozen_daemons_lease_lapses_and_a_dead_one_hangs_up() {
    let (mut cluster, _turn) = on_first_node(|| Cluster::running(1));
    let (quorum, late_reader) = (track_quorum(), track_quorum());
    let fd = get(|out| quorum_fd_get(quorum, out));
    assert_eq!((shows(fd, PollTimeout::ZERO), quorum_dispatch(quorum, ONE)), (PollFlags::POLLIN, Code::Ok));
    assert_eq!(heard(), ["1 [1]"]);
    cluster.signal(1, Signal::SIGSTOP);
    assert_eq!(shows(fd, PATIENCE.try_into().unwrap()), PollFlags::POLLIN);
    assert_eq!([quorum, late_reader].map(|handle| quorum_dispatch(handle, ONE)), [Code::Ok; 2]);
    assert_eq!((heard(), get(|out| quorum_getquorate(quorum, out))), (vec!["0 [1]".to_owned(); 2], 0));
    assert_eq!(
        (shows(fd, PollTimeout::ZERO), quorum_dispatch(quorum, NONBLOCKING)),
        (PollFlags::empty(), Code::TryAgain)
    );
    cluster.signal(1, Signal::SIGCONT);
    assert_eq!((quorum_dispatch(quorum, ONE), heard()), (Code::Ok, vec!["1 [1]".to_owned()]));
    cluster.kill(1);
    assert_eq!((quorum_dispatch(quorum, BLOCKING), heard().pop()), (Code::Library, Some("0 [1]".to_owned())));
    assert!(shows(fd, PATIENCE.try_into().unwrap()).contains(PollFlags::POLLHUP));
    assert_eq!(quorum_getquorate(quorum, Some(&mut MaybeUninit::uninit())), Code::Library);
    assert_eq!([quorum_finalize(quorum), quorum_finalize(quorum)], [Code::Ok, Code::BadHandle]);
    assert_eq!(cmap_initialize(Some(&mut MaybeUninit::uninit())), Code::Library);
}

#[test]
fn witnesses_vote_unseen_and_nothing_forces_quorum() {
    let (mut cluster, _turn) = on_first_node(|| Cluster::with(3, |it| it.replace("\"n2\"", "\"n2\"\nwitness = true")));
    cluster.start(&[1, 2, 3]);
    cluster.await_quorum(&[1, 2, 3]);
    assert_eq!((quorum_dispatch(track_quorum(), ONE), heard()), (Code::Ok, vec!["1 [1, 3]".to_owned()]));
    let (cmap, votes) = (get(|out| cmap_initialize(out)), get(|out| votequorum_initialize(out, None)));
    assert_eq!(get(|out| cmap_get_uint32(cmap, c"nodelist.node.1.nodeid".into(), out)), 3);
    assert_eq!(cmap_get_uint32(cmap, c"nodelist.node.2.nodeid".into(), None), Code::NotExist);
    assert_eq!(votequorum_getinfo(votes, 2, None), Code::NotExist);
    assert_eq!(get(|out| votequorum_getinfo(votes, 0, out)).total_votes, 3);
    let cfg = get(|out| corosync_cfg_initialize(out, None));
    assert_eq!([2, 3].map(|id| corosync_cfg_kill_node(cfg, id, c"a test".into())), [Code::NotExist, Code::Ok]);
    assert_eq!(cluster.await_exit(3).code(), Some(69));
    cluster.kill(2);
    cluster.await_status(1, |status| status.members == [1]);
    assert_eq!(votequorum_setexpected(votes, 1), Code::FailedOperation);
    cluster.await_log(1, "quorumctl expected-votes 1 --force");
    assert!(!cluster.status(1).unwrap().quorate);
}

#[test]
fn a_reload_reaches_trackers_and_other_hosts() {
    extern "C" fn on_key(_: Handle, _: Handle, event: i32, _: *const u8, new: NotifyValue, _: NotifyValue, _: Context) {
        hear(format!("{event} {}", items(new.data, new.len).escape_ascii()));
    }
    let (cluster, _turn) = on_first_node(|| Cluster::running(2));
    let cmap = get(|out| cmap_initialize(out));
    get(|out| cmap_track_add(cmap, c"nodelist.node.1.name".into(), 7, Some(on_key), 0, out));
    cluster.edit(1, "\"n2\"", "\"birch\"");
    assert_eq!(corosync_cfg_reload_config(get(|out| corosync_cfg_initialize(out, None))), Code::Ok);
    assert_eq!((cmap_dispatch(cmap, ONE), heard()), (Code::Ok, vec![r"2 birch\x00".to_owned()]));
    cluster.await_log(2, "reloaded");
}

#[test]
fn a_tracking_client_can_refuse_a_shutdown() {
    extern "C" fn refuse(handle: Handle, _: u32) {
        corosync_cfg_replyto_shutdown(handle, 0);
    }
    let (mut cluster, _turn) = on_first_node(|| Cluster::running(1));
    let [voter, asker] = [(); 2].map(|()| get(|out| corosync_cfg_initialize(out, Some(&Some(refuse)))));
    assert_eq!([voter, asker].map(|handle| corosync_cfg_trackstart(handle, 0)), [Code::Ok; 2]);
    let voting = thread::spawn(move || corosync_cfg_dispatch(voter, BLOCKING));
    assert_eq!(corosync_cfg_try_shutdown(asker, 0), Code::Busy);
    assert_eq!((corosync_cfg_finalize(voter), voting.join().unwrap()), (Code::Ok, Code::BadHandle));
    assert_eq!(corosync_cfg_try_shutdown(asker, 0), Code::Ok);
    assert_eq!(cluster.await_exit(1).code(), Some(0));
}

#[test]
fn a_member_that_joins_again_misses_nothing() {
    extern "C" fn on_message(_: Handle, _: &Name, _: u32, _: u32, data: *mut u8, len: usize) {
        hear(format!("{} at {}", items(data, len).escape_ascii(), data.addr() % 8));
    }
    extern "C" fn on_change(
        _: Handle,
        _: &Name,
        _: Addresses,
        members: usize,
        _: Addresses,
        left: usize,
        _: Addresses,
        joined: usize,
    ) {
        hear(format!("{members} -{left} +{joined}"));
    }
    let (_cluster, _turn) = on_first_node(|| Cluster::running(1));
    let callbacks = quorumd_corosync::cpg::Callbacks { message: Some(on_message), change: Some(on_change) };
    let (cpg, name) = (get(|out| cpg_initialize(out, Some(&callbacks))), Name::new(b"group\0"));
    let send = |text: &[u8]| send(cpg, text);
    assert_eq!(
        [send(b"early"), cpg_join(cpg, Some(&name)), cpg_join(cpg, Some(&name))],
        [Code::NotExist, Code::Ok, Code::Exist]
    );
    assert_eq!([send(b"one"), send(b"two"), cpg_leave(cpg, Some(&name))], [Code::Ok; 3]);
    eventually(|| Some(cpg_join(cpg, Some(&name))).filter(|code| *code == Code::Ok).ok_or("leaving"));
    let fd = get(|out| cpg_fd_get(cpg, out));
    for _ in 0..5 {
        assert_eq!((shows(fd, PATIENCE.try_into().unwrap()), cpg_dispatch(cpg, ONE)), (PollFlags::POLLIN, Code::Ok));
    }
    assert_eq!(heard(), ["1 -0 +1", "one at 0", "two at 0", "0 -1 +0", "1 -0 +1"]);
    assert_eq!((shows(fd, PollTimeout::ZERO), cpg_finalize(cpg)), (PollFlags::empty(), Code::Ok));
}

type Addresses = *const quorumd_corosync::cpg::Address;

fn send(cpg: Handle, message: &[u8]) -> Code {
    cpg_mcast_joined(cpg, 2, [Part { base: message.into(), len: message.len() }][..].into(), 1)
}

fn join(callbacks: quorumd_corosync::cpg::Callbacks) -> Handle {
    let cpg = get(|out| cpg_initialize(out, Some(&callbacks)));
    assert_eq!(cpg_join(cpg, Some(&Name::new(b"group"))), Code::Ok);
    cpg
}

#[test]
fn a_callback_may_send_a_whole_database_and_then_rest() {
    const MEBIBYTES: usize = 140;
    extern "C" fn on_message(_: Handle, _: &Name, _: u32, _: u32, data: *mut u8, _: usize) {
        hear(items(data, 1)[0].to_string());
    }
    extern "C" fn on_change(
        cpg: Handle,
        _: &Name,
        _: Addresses,
        _: usize,
        _: Addresses,
        _: usize,
        _: Addresses,
        _: usize,
    ) {
        for index in 0..MEBIBYTES {
            let message = vec![index as u8; 1 << 20];
            while send(cpg, &message) == Code::TryAgain {
                thread::sleep(Duration::from_millis(5));
            }
        }
        // Longer than the timeout.
        thread::sleep(Duration::from_millis(1500));
    }
    let (_cluster, _turn) = on_first_node(|| Cluster::running(1));
    let cpg = join(quorumd_corosync::cpg::Callbacks { message: Some(on_message), change: Some(on_change) });
    (0..=MEBIBYTES).for_each(|_| assert_eq!(cpg_dispatch(cpg, ONE), Code::Ok));
    assert_eq!(heard(), Vec::from_iter((0..MEBIBYTES).map(|index| index.to_string())));
    assert_eq!(cpg_finalize(cpg), Code::Ok);
}

#[test]
fn a_member_that_never_dispatches_is_disconnected_in_the_end() {
    let (cluster, _turn) = on_first_node(|| Cluster::running(1));
    let (cpg, message, mut sent) = (join(Default::default()), vec![0; 1 << 20], 0);
    while let code @ (Code::Ok | Code::TryAgain) = send(cpg, &message) {
        sent += usize::from(code == Code::Ok);
        assert!(sent < 400);
        thread::sleep(Duration::from_millis(1));
    }
    cluster.await_log(1, "disconnecting process");
    assert_eq!((sent >= 256, cpg_finalize(cpg)), (true, Code::Ok));
}

/// The test runs itself as the client, which is nearly always inside the library when the signal comes.
#[test]
#[allow(unsafe_code)]
fn a_signal_handler_may_finalize_and_exit() {
    const AS_CLIENT: &str = "QUORUMD_TEST_CLIENT";
    static CPG: AtomicU64 = AtomicU64::new(0);
    extern "C" fn on_signal(_: i32) {
        cpg_finalize(CPG.load(Relaxed));
        // SAFETY: it is what the programs that this test stands for do.
        unsafe { nix::libc::exit(7) }
    }
    if let Ok(finalizes) = env::var(AS_CLIENT) {
        let (cpg, this_thread) = (join(Default::default()), pthread_self());
        CPG.store(if finalizes == "true" { cpg } else { 0 }, Relaxed);
        // SAFETY: as above.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(on_signal)) }.unwrap();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(20));
            pthread_kill(this_thread, Signal::SIGUSR1)
        });
        loop {
            send(cpg, &[0; 2000]);
            cpg_dispatch(cpg, NONBLOCKING);
        }
    }
    let (_cluster, _turn) = on_first_node(|| Cluster::running(1));
    for round in 0..30 {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "a_signal_handler_may_finalize_and_exit"]).stdout(Stdio::null());
        let mut client = command.env(AS_CLIENT, (round % 2 == 0).to_string()).spawn().unwrap();
        let deadline = Instant::now() + PATIENCE;
        while client.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        client.kill().unwrap();
        assert_eq!(client.wait().unwrap().code(), Some(7));
    }
}

/// Two nodes with these links, on loopback.
fn corosync_conf(cluster: &Cluster, links: &[u32], more: &str) -> String {
    let port = |link| format!("interface {{\nlinknumber: {link}\nmcastport: {}\n}}\n", cluster.address(1).port());
    let node = |id: u32| {
        let address = |link: &u32| format!("ring{link}_addr: {}\n", cluster.address(10 * link + id).ip());
        format!("node {{\nnodeid: {id}\n{}}}\n", String::from_iter(links.iter().map(address)))
    };
    let totem = format!("cluster_name: test\nkeyfile: ../key\ntoken: 500\n{}{}", port(0), port(1));
    let quorum = format!("provider: corosync_votequorum\n{more}\n");
    format!("totem {{\n{totem}}}\nquorum {{\n{quorum}}}\nnodelist {{\n{}{}}}\n", node(1), node(2))
}

fn pair_with_two_links(more: &str) -> Cluster {
    let cluster = Cluster::new(2);
    (1..=2).for_each(|id| cluster.configure(id, &corosync_conf(&cluster, &[0, 1], more)));
    cluster
}

fn keys(cmap: Handle, prefix: &CStr) -> Vec<String> {
    let iterator = get(|out| cmap_iter_init(cmap, prefix.into(), out));
    let next = || {
        let mut key = [0; 256];
        let found = cmap_iter_next(cmap, iterator, key.as_mut_slice().into(), None, None) == Code::Ok;
        found.then(|| CStr::from_bytes_until_nul(&key).unwrap().to_str().unwrap()[prefix.count_bytes()..].to_owned())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn the_runtime_keys_say_what_is_in_force() {
    let (mut cluster, _turn) = on_first_node(|| pair_with_two_links("two_node: 1"));
    cluster.start(&[1]);
    drop(cluster.client(1));
    let cmap = get(|out| cmap_initialize(out));
    let times = [c"runtime.config.totem.token", c"runtime.config.totem.consensus"];
    assert_eq!(times.map(|key| get(|out| cmap_get_uint32(cmap, key.into(), out))), [500, 600]);
    let waiting = || get(|out| cmap_get_uint8(cmap, c"runtime.votequorum.wait_for_all_status".into(), out));
    assert_eq!(waiting(), 1);
    assert_eq!(cmap_set_uint8(cmap, c"quorum.cancel_wait_for_all".into(), 1), Code::Ok);
    cluster.await_status(1, |status| status.quorate);
    assert_eq!(waiting(), 0);
}

#[test]
fn link_one_keeps_its_number_when_link_zero_goes() {
    let (mut cluster, _turn) = on_first_node(|| pair_with_two_links(""));
    cluster.start(&[1, 2]);
    cluster.await_quorum(&[1, 2]);
    (1..=2).for_each(|id| cluster.configure(id, &corosync_conf(&cluster, &[1], "")));
    assert_eq!(corosync_cfg_reload_config(get(|out| corosync_cfg_initialize(out, None))), Code::Ok);
    let [cmap, stats] = [0, 1].map(|map| get(|out| cmap_initialize_map(out, map)));
    eventually(|| {
        let mut links = keys(stats, c"stats.knet.");
        links.retain(|key| key.ends_with("connected"));
        (links == ["node1.link1.connected", "node2.link1.connected"]).then_some(()).ok_or(links)
    });
    assert_eq!(keys(cmap, c"nodelist.node.1.ring"), ["1_addr"]);
    cluster.await_quorum(&[1, 2]);
}

#[test]
fn the_stats_map_tells_of_links_and_clients() {
    extern "C" fn on_key(
        _: Handle,
        _: Handle,
        event: i32,
        key: *const u8,
        new: NotifyValue,
        _: NotifyValue,
        _: Context,
    ) {
        assert!(!new.data.is_null());
        hear(format!("{event} {}", items(key, "stats.ipcs.service2".len()).escape_ascii()));
    }
    let (mut cluster, _turn) = on_first_node(|| Cluster::running(2));
    let (stats, link) = (get(|out| cmap_initialize_map(out, 1)), c"stats.knet.node2.link0.connected");
    let connected = || get(|out| cmap_get_uint8(stats, link.into(), out));
    assert_eq!((connected(), cmap_set_uint8(stats, link.into(), 0)), (1, Code::Access));
    get(|out| cmap_track_add(stats, link.into(), 2, Some(on_key), 0, out));
    get(|out| cmap_track_add(stats, c"stats.ipcs.".into(), 1 | 4 | 8, Some(on_key), 0, out));
    assert_eq!(cpg_finalize(join(Default::default())), Code::Ok);
    cluster.kill(2);
    let fd = get(|out| cmap_fd_get(stats, out));
    for _ in 0..3 {
        assert_eq!((shows(fd, PATIENCE.try_into().unwrap()), cmap_dispatch(stats, ONE)), (PollFlags::POLLIN, Code::Ok));
    }
    assert_eq!(heard(), ["4 stats.ipcs.service2", "1 stats.ipcs.service2", "2 stats.knet.node2.li"]);
    assert_eq!(connected(), 0);
}
