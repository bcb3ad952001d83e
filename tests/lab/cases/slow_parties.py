"""One slow host, link or client costs only itself. How little it costs the others is timed by bench/slow."""

import os
import subprocess
import time

from lab import load
from lab.rig import Hosts, need, within

ALL, FIVE = "expect 1-3 quorate members=1-3", "expect 1-5 quorate members=1-5"


def a_write_does_not_wait_for_a_dark_member_to_be_dropped(hosts: Hosts) -> None:
    rig = hosts(token_ms=None)
    rig.do("start 1-3", ALL)
    writer = rig.cluster.representative()
    rig.cluster.go_dark([rig.cluster.other_member()])
    rig.do(f"ctl {writer} attr set key value")
    need(rig.ask(writer, "status")["members"] == [1, 2, 3], "the write waited for a new ring")


def a_far_member_does_not_stay_the_representative(hosts: Hosts) -> None:
    rig = hosts(5, token_ms=None, delay_ms=100, delayed=[1])
    rig.do("start 1-5", FIVE, "split 2 | 3 | 4 | 5")
    need(within(30, lambda: rig.ask(1, "status")["ring_id"]["representative"] == 1), "the hub does not represent")
    rig.do(FIVE, "mark", "heal")
    need(within(30, lambda: rig.ask(1, "status")["ring_id"]["representative"] != 1), "the far node still represents")
    rig.do(FIVE, "never-inquorate 1-5")


def a_witness_catches_up_beside_writes_and_shows_its_progress(hosts: Hosts) -> None:
    rig = hosts(token_ms=None, witnesses=[3])
    rig.do("start 1-3", ALL, "stop 3")
    load.fill(rig, 1, 6)
    rig.network.throttle(3, "10mbit", "50ms")
    rig.do("start 3", "expect 1 quorate members=1-3", "ctl 2 attr set key value")
    hosts_that_know = (3, rig.cluster.representative())
    shown = within(3, lambda: all("is catching up: it has" in rig.ctl(host, "status")[1] for host in hosts_that_know))
    need(shown, "no progress is shown")
    need(within(30, lambda: "catching" not in rig.ctl(3, "status")[1]), "it never caught up")


def large_writes_on_a_slow_link_keep_the_ring(hosts: Hosts) -> None:
    rig = hosts(5)
    rig.do("start 1-5", FIVE, "mark")
    rig.network.throttle(rig.cluster.representative(), "10mbit", "2s")
    writer = load.Writer(rig, rig.cluster.other_member(), os.urandom(load.LARGE_VALUE // 2).hex())
    time.sleep(8)
    writer.finish()
    rig.do("never-inquorate 1-5", "rings 1-5 at-most 0")


def watchers_do_not_get_a_command_killed(hosts: Hosts) -> None:
    rig = hosts(1, token_ms=None)
    rig.do("start 1", "expect 1 quorate")
    runs = rig.cluster.folder / "runs"
    script = f"echo $$ >>{runs}; exec sleep 60"
    rig.spawn([*rig.system.control(1), "run", "--", "sh", "-c", script], stderr=subprocess.DEVNULL)
    need(within(15, runs.exists), "the command did not start")
    load.watchers(rig, 1, 3000, 2**20, 0.02)
    load.burst(rig, 1, 5000)
    time.sleep(4)
    pids = runs.read_text().split()
    need(len(pids) == 1 and os.path.exists(f"/proc/{pids[0]}"), f"the command ran as {pids}")


def slow_watchers_take_little_memory(hosts: Hosts) -> None:
    rig = hosts(1, token_ms=None)
    rig.do("start 1", "expect 1 quorate")
    load.watchers(rig, 1, 300, 8192, 1)
    load.burst(rig, 1, 40_000)
    need((peak := load.memory_mib(rig, 1)) < 40, f"the daemon grew to {peak:.0f} MiB")


def unfinished_requests_take_the_budget_and_give_it_back(hosts: Hosts) -> None:
    rig = hosts(1)
    rig.do("start 1", "expect 1 quorate")
    clients = load.unfinished_requests(rig, 1, 200)
    need((peak := load.memory_mib(rig, 1)) < 100, f"the daemon grew to {peak:.0f} MiB")
    rig.do("ctl 1 attr set key value")
    for client in clients:
        client.close()
    need(within(15, lambda: load.memory_mib(rig, 1, "VmRSS") < 20), "the memory was not given back")


def a_long_request_leaves_no_memory_behind(hosts: Hosts) -> None:
    rig = hosts(1)
    rig.do("start 1", "expect 1 quorate")
    for client in (load.Client(rig, 1) for _ in range(20)):
        client.socket.sendall(b'{"op":"attr_watch","prefix":"' + b"x" * 4_000_000 + b'"}\n{"op":')
        need(client.read() == {"attrs": []}, "the watch did not begin")
    need((peak := load.memory_mib(rig, 1)) < 40, f"the daemon grew to {peak:.0f} MiB")


def twelve_listings_at_once_all_succeed(hosts: Hosts) -> None:
    rig = hosts(1)
    rig.do("start 1", "expect 1 quorate")
    load.fill(rig, 1, 15.5)
    command = [*rig.system.control(1), "attr", "list"]
    listings = [rig.spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(12)]
    need(not (failed := sum(one.wait() != 0 for one in listings)), f"{failed} of 12 failed")
