"""Ordinary administration, on default settings, must not split the cluster, lose a write or leak a key."""

import hashlib
import shutil
import subprocess
import sys
import time

from lab.compiler import compile_c
from lab.rig import Hosts, Rig, need, within

ALL = "expect 1-3 quorate members=1-3"


def _list_node(rig: Rig, on: int, host: int) -> None:
    with open(rig.config(on), "a") as config:
        if f'"n{host}"' not in rig.config(on).read_text():
            config.write(f'\n[[node]]\nid = {host}\nname = "n{host}"\naddresses = ["{rig.network.address(host)}"]\n')


def all_blank_hosts_found_by_themselves(hosts: Hosts) -> None:
    hosts().do("start 1-3", ALL)


def a_blank_majority_founds_only_when_told(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-2", "expect 1-2 members=1-2", "keep 4 1-2 inquorate")
    need("quorumctl found" in rig.ctl(1, "why")[1], "why does not name the way on")
    rig.do("ctl 1 found", "expect 1-2 quorate members=1-2 expected=3", "start 3", ALL)


def hosts_that_were_all_reset_can_found_again(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-3", ALL, "stop 1-3", *(f"ctl {n} reset --state-dir {rig.state(n)}" for n in (1, 2, 3)))
    rig.do("allow-split-brain", "start 1-3", "expect 1-3 members=1-3", "keep 2 1-3 inquorate", "ctl 1 found", ALL)


def new_hosts_start_before_the_reload(hosts: Hosts) -> None:
    rig = hosts(5, listed=[1, 2, 3])
    rig.do("start 1-3", ALL, "edit 1,4,5 listed 1,4,5", "start 4,5")
    rig.do("expect 4,5 inquorate", "keep 5 4,5 inquorate", ALL)


def one_node_grows_to_three_by_a_restart(hosts: Hosts) -> None:
    rig = hosts(listed=[1])
    rig.do("start 1", "expect 1 quorate", "ctl 1 attr set k kept", "edit 1-3 listed 1-3", "stop 1", "start 1-3")
    rig.do(f"{ALL} expected=3", "ctl 3 attr get k => kept")


def the_first_host_loses_its_state(hosts: Hosts) -> None:
    rig = hosts()
    rig.init([1])
    rig.add(1, 2)
    rig.add(1, 3)
    rig.do(ALL, "ctl 1 attr set k kept", "kill 1", "expect 2,3 quorate members=2,3", "wipe 1", "start 1")
    rig.do(ALL, "ctl 1 attr get k => kept")


def two_rebuilt_hosts_boot_before_the_one_with_the_data(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-3", ALL, "ctl 1 attr set k kept", "kill 1-3", "wipe 2,3", "start 2,3", "expect 2,3 members=2,3")
    rig.do("keep 4 2,3 inquorate", "start 1", "expect 1-3 members=1-3", "sleep 2")
    if not rig.quorate(1):
        rig.do("ctl 1 expected-votes 1 --force")
    rig.do(ALL, "ctl 2 attr get k => kept")


def a_removed_host_is_powered_on_during_a_split(hosts: Hosts) -> None:
    rig = hosts(4)
    rig.init([1, 2, 3])
    rig.do("allow-split-brain", "kill 3", "expect 1,2 quorate members=1,2", "ctl 1 remove n3")
    for host in (1, 2):
        rig.config(host).write_text(rig.config(host).read_text().split("[[node]]\nid = 3")[0])
    rig.do("ctl 1 reload", "stop 1", "start 1", "expect 1,2 quorate members=1,2")
    rig.add(1, 4)
    rig.do("sleep 1", "split 1,4 | 2,3", "start 3", "expect 2 inquorate")
    need(not within(8, lambda: rig.quorate(2)), f"both sides are quorate: {rig.picture()}")


def a_state_folder_is_restored_from_a_backup(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("allow-split-brain", "start 1-3", ALL, "ctl 1 attr set k old")
    backup = shutil.copytree(rig.state(2), rig.cluster.folder / "backup", symlinks=True)
    rig.do("stop 3", "expect 1,2 quorate members=1,2", "ctl 1 attr set k new", "kill 1,2")
    shutil.rmtree(rig.state(2))
    shutil.copytree(backup, rig.state(2), symlinks=True)
    rig.do("start 2,3", "expect 2,3 members=2,3", "keep 4 2,3 inquorate", "start 1", ALL, "ctl 2 attr get k => new")


def every_state_folder_moves_to_a_new_disk(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-3", ALL, "ctl 1 attr set k kept", "stop 1-3")
    for host in (1, 2, 3):
        old = rig.state(host).rename(rig.state(host).with_name("old-disk"))
        shutil.copytree(old, rig.state(host), symlinks=True)
    rig.do("start 1-3", ALL, "ctl 3 attr get k => kept")


def the_term_rises_through_a_force(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("allow-split-brain", "start 1-3", ALL, "split 1 | 2,3", "expect 2,3 quorate members=2,3")
    rig.do("stop 3", "start 3", "expect 2,3 quorate members=2,3")
    before = rig.ask(2, "status")["term"]
    rig.do("kill 2,3", "ctl 1 expected-votes 1 --force", "expect 1 quorate leader=1")
    need((after := rig.ask(1, "status")["term"]) > before, f"the term fell from {before} to {after}")


def a_paused_machine_wakes_and_hears_the_new_ring(hosts: Hosts) -> None:
    """Its clocks stood still, and its own packets do not get through yet."""
    rig = hosts(token_ms=None, permits=True)
    lost, shim = rig.cluster.folder / "lost", compile_c("stopped_clock", shared=True)
    lost.write_bytes(bytes(8))
    rig.system.wrappers[1] = ["env", f"LD_PRELOAD={shim}", f"LOST_NS={lost}"]
    rig.do("allow-split-brain", "start 1-3", f"{ALL} leader=1", "sleep 1", "pause 1", "cut 1 > 2,3")
    began = time.monotonic_ns()
    rig.do("expect 2,3 quorate members=2,3", "sleep 2")
    with open(lost, "r+b") as file:
        file.write((time.monotonic_ns() - began).to_bytes(8, sys.byteorder))
    rig.cluster.resume([1])
    need(within(0.05, lambda: not rig.quorate(1)), "50 ms after waking, it still leads beside the new leader")


def a_signal_does_not_bring_back_a_removed_node(hosts: Hosts) -> None:
    rig = hosts(4)
    rig.init([1, 2, 3])
    rig.add(1, 4)
    _list_node(rig, 1, 4)
    rig.do("kill 4", ALL, "ctl 1 remove n4", "expect 1-3 expected=3", "reload 1", "keep 3 1-3 quorate expected=3")


def an_edit_on_every_host_applies_after_restarts(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-3", ALL, "edit 1 votes 2=2", "stop 1", "start 1", ALL, "keep 2 1-3 expected=3")
    rig.do("edit 2,3 votes 2=2", "stop 2", "start 2", ALL, "stop 3", "start 3", f"{ALL} expected=4")


def ok_to_stop_knows_of_a_full_disk(hosts: Hosts) -> None:
    rig = hosts()
    fill = rig.small_disk(1)
    rig.do("start 1-3", ALL)
    fill()
    rig.do(*[f"ctl 2 attr set k {'x' * 100_000}"] * 4)
    rig.do("sleep 3", "ctl-fails 3 ok-to-stop 3 => disk", "ctl 3 ok-to-stop 1", "ctl 2 status => disk")


def a_removed_host_never_gets_the_new_key(hosts: Hosts) -> None:
    rig = hosts(quorum={"stop_grace": "5000"})
    rig.do("start 1-3", ALL)
    slow = "trap 'sleep 3; exit' TERM; while :; do sleep 0.2; done"
    rig.spawn([*rig.system.control(3), "run", "--", "sh", "-c", slow], stderr=subprocess.DEVNULL)
    rig.do("sleep 1", "ctl 1 remove n3", "ctl 1 key rotate", "expect 3 down")
    key = hashlib.sha256(b"quorumd key\0" + rig.system.key.read_bytes().strip()).digest()
    holds = {host: key in (rig.state(host) / "state").read_bytes() for host in (1, 3)}
    need(holds[1], "the case no longer finds a key in a state file")
    need(not holds[3], "the removed host has stored the new key")


def attributes_are_not_for_strangers_or_witnesses(hosts: Hosts) -> None:
    rig = hosts(witnesses=[3])
    rig.do("start 1-3", ALL, "ctl 1 attr set k private")
    rig.cluster.folder.chmod(0o755)
    tool = shutil.copy(rig.system.bin / "quorumctl", rig.cluster.folder)
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", tool, "--socket", rig.system.socket(1)]
    status = subprocess.run([*nobody, "status"], capture_output=True, check=False)
    need(status.returncode == 0, "anyone may see the state")
    listing = subprocess.run([*nobody, "attr", "list"], capture_output=True, check=False)
    need(b"private" not in listing.stdout, "any user reads attributes")
    rig.do("ctl-fails 3 attr get k", "ctl-fails 3 remove n2")


def a_step_down_lets_the_command_finish(hosts: Hosts) -> None:
    rig = hosts()
    rig.do("start 1-3", f"{ALL} leader=1")
    saved = rig.cluster.folder / "saved"
    service = f"trap 'sleep 1; touch {saved}; exit' TERM; while :; do sleep 0.1; done"
    rig.spawn([*rig.system.control(1), "run", "--leader", "--", "sh", "-c", service], stderr=subprocess.DEVNULL)
    rig.do("sleep 1", "ctl 1 step-down")
    need(saved.exists(), "a planned hand-over killed the command before it could save")
