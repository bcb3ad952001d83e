"""What pcs, crmsh and Proxmox do to a corosync.conf. Each must end as it does on corosync."""

import os
import re

from lab.rig import Hosts, Rig, need, within
from lab.systems import build_c

ALL = "expect 1-3 quorate members=1-3"
TWO, THREE = {1: 1, 2: 2}, {1: 1, 2: 2, 3: 3}


def _reload(rig: Rig, host: int) -> None:
    status, said = rig.tool(host, "corosync-cfgtool -R")
    need(status == 0, f"corosync-cfgtool -R: {said}")


def _pair(hosts: Hosts, quorum: str = "", nodes: int = 2) -> Rig:
    rig = hosts(nodes)
    rig.conf([1, 2], TWO, quorum=quorum)
    rig.do("allow-split-brain", "start 1-2", "expect 1-2 quorate members=1-2")
    return rig


def _trio(hosts: Hosts, nodes: int = 3) -> Rig:
    rig = hosts(nodes)
    rig.conf([1, 2, 3], THREE)
    rig.do("allow-split-brain", "start 1-3", ALL)
    return rig


def the_token_is_raised_and_all_restart(hosts: Hosts) -> None:
    rig = _pair(hosts)
    rig.conf([1, 2], TWO, "token: 10000")
    rig.do("stop 1-2", "start 1-2", "sleep 5", "expect 1-2 quorate members=1-2", "sleep 2", "pause 2", "keep 6 1 members=1-2")


def a_file_without_a_token_bears_the_stall_that_it_did(hosts: Hosts) -> None:
    rig = hosts()
    rig.conf([1, 2, 3], THREE, totem="")
    rig.do("start 1-3", ALL, "sleep 1", "pause 2", "keep 4.5 1 members=1-3", "resume 2", "keep 2 1 members=1-3")


def two_node_is_set_while_all_are_stopped(hosts: Hosts) -> None:
    rig = _pair(hosts)
    rig.do("stop 1-2")
    rig.conf([1, 2], TWO, quorum="two_node: 1")
    rig.do("start 1-2", "expect 1-2 quorate members=1-2 quorum=1", "kill 2", "expect 1 quorate members=1")


def a_node_is_listed_and_each_restarts(hosts: Hosts) -> None:
    rig = _trio(hosts, 4)
    rig.conf([1, 2, 3, 4], THREE | {4: 4})
    rig.do(*(step for n in (1, 2, 3) for step in (f"stop {n}", f"start {n}", ALL)), "start 4", "expect 1-4 quorate members=1-4")


def each_host_first_ran_a_one_node_file(hosts: Hosts) -> None:
    rig = hosts()
    for host in (1, 2, 3):
        rig.conf([host], {1: host}, links=lambda _: {0: "127.0.0.1"})
    rig.do("allow-split-brain", "start 1-3", "expect 1-3 quorate", "stop 1-3")
    rig.conf([1, 2, 3], THREE)
    rig.do("start 1-3", ALL)


def the_cluster_is_destroyed_and_set_up_anew(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.do("stop 1-3")
    rig.system.key.write_bytes(os.urandom(256))
    rig.conf([1, 2], TWO, quorum="two_node: 1", name="other")
    rig.do("start 1-2", "expect 1-2 quorate members=1-2 expected=2 quorum=1")


def a_new_authkey_is_copied_and_reloaded(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.system.key.write_bytes(os.urandom(256))
    _reload(rig, 1)
    rig.do("sleep 2", ALL, "stop 3", "start 3", ALL)


def a_removed_host_is_listed_again(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.conf([1, 2], TWO)
    _reload(rig, 1)
    rig.do("sleep 2", "stop 3")
    rig.conf([1, 2, 3], THREE)
    _reload(rig, 1)
    rig.do("start 3", ALL)


def the_dead_peer_of_two_is_replaced(hosts: Hosts) -> None:
    rig = _pair(hosts, "two_node: 1", nodes=3)
    rig.do("kill 2", "expect 1 quorate members=1")
    rig.conf([1], {1: 1})
    _reload(rig, 1)
    rig.conf([1, 3], {1: 1, 3: 3}, quorum="two_node: 1")
    _reload(rig, 1)
    rig.do("start 3", "expect 1,3 quorate members=1,3")


def the_survivor_expects_one_vote(hosts: Hosts) -> None:
    rig = _pair(hosts)
    rig.do("kill 2", "expect 1 inquorate members=1")
    rig.tool(1, "corosync-quorumtool -e 1")
    rig.do("expect 1 quorate", "start 2", "expect 1-2 quorate members=1-2 expected=2")


def waiting_for_all_shows_in_cmap(hosts: Hosts) -> None:
    rig = _pair(hosts, "wait_for_all: 1\ntwo_node: 1")
    rig.do("stop 1-2", "start 1", "expect 1 inquorate")
    said = rig.tool(1, "corosync-cmapctl -g runtime.votequorum.wait_for_all_status")[1]
    need(said.endswith("= 1"), said)


def link_zero_is_deleted(hosts: Hosts) -> None:
    rig = hosts(links=2)
    rig.conf([1, 2, 3], THREE, links=lambda host: {link: rig.network.address(host, link) for link in (0, 1)})
    rig.do("start 1-3", ALL)
    rig.conf([1, 2, 3], THREE, links=lambda host: {1: rig.network.address(host, 1)})
    _reload(rig, 1)

    def shown() -> list[str]:
        return re.findall(r"LINK ID (\d)", rig.tool(1, "corosync-cfgtool -s")[1])

    need(within(5, lambda: shown() == ["1"]), f"corosync-cfgtool -s shows links {shown()}")


def link_local_addresses_name_their_interface(hosts: Hosts) -> None:
    rig = hosts()
    for host in (1, 2, 3):
        rig.shell(host, f"ip addr add fe80::{host}/64 dev eth0 nodad")
    rig.conf([1, 2, 3], THREE, "token: 1000\nip_version: ipv6", links=lambda host: {0: f"fe80::{host}%eth0"})
    rig.do("start 1-3", ALL)


def a_client_sends_forty_megabytes_from_a_callback(hosts: Hosts) -> None:
    rig = _trio(hosts)
    status, said = rig.tool(1, f"{build_c('burst')} 800 50000")
    need(status == 0, said)


def one_of_two_members_that_cannot_talk_is_left_out(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.do("cut 2 3")

    def settled() -> bool:
        return rig.quorate(1) and rig.quorate(2) != rig.quorate(3)

    need(within(12, settled), rig.picture())
    rig.do("heal", ALL)


def _write(rig: Rig) -> None:
    rig.do("ctl 1 attr set note old", "sleep 0.2")


def _has_note(rig: Rig) -> bool:
    return "old" in rig.ctl(1, "attr get note")[1].split()


def _was_set_aside(rig: Rig, host: int) -> bool:
    return any(rig.state(host).glob("state.saved-*"))


def a_tie_breaker_is_set_while_all_are_stopped(hosts: Hosts) -> None:
    rig = _pair(hosts, "two_node: 1")
    rig.do("stop 1-2")
    rig.conf([1, 2], TWO, quorum="auto_tie_breaker: 1")
    rig.do("start 1-2", "expect 1-2 quorate members=1-2 quorum=2", "split 1 | 2")
    rig.do("expect 2 inquorate members=2", "expect 1 quorate members=1")


def waiting_for_all_is_set_while_all_are_stopped(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.do("stop 1-3")
    rig.conf([1, 2, 3], THREE, quorum="wait_for_all: 1")
    rig.do("start 1-2", "expect 1-2 members=1-2", "keep 4 1-2 inquorate")
    said = rig.tool(1, "corosync-cmapctl -g runtime.votequorum.wait_for_all_status")[1]
    need(said.endswith("= 1"), said)
    rig.tool(1, "corosync-cmapctl -s quorum.cancel_wait_for_all u8 1")
    rig.do("expect 1-2 quorate members=1-2")


def nodes_are_stopped_and_removed_down_to_one(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.do("stop 3")
    rig.conf([1, 2], TWO, quorum="two_node: 1")
    _reload(rig, 1)
    rig.do("expect 1-2 quorate expected=2 quorum=1", "stop 2")
    rig.conf([1], {1: 1})
    _reload(rig, 1)
    rig.do("keep 1 1 quorate expected=1", "stop 1", "start 1", "expect 1 quorate expected=1")


def a_minority_drops_the_dead_nodes_from_its_files(hosts: Hosts) -> None:
    rig = hosts(5)
    rig.conf(range(1, 6), {host: host for host in range(1, 6)})
    rig.do("allow-split-brain", "start 1-5", "expect 1-5 quorate members=1-5", "kill 3-5", "expect 1-2 members=1-2")
    rig.conf([1, 2], TWO)
    _reload(rig, 2)
    rig.do("expect 1-2 quorate members=1-2 expected=2")


def a_survivor_that_was_only_cut_off_takes_the_others_state(hosts: Hosts) -> None:
    rig = _trio(hosts)
    rig.do("split 1 | 2-3", "expect 1 inquorate members=1", "expect 2-3 quorate members=2-3")
    need(rig.tool(1, "corosync-quorumtool -e 1")[0] == 0, "the force failed")
    rig.do("ctl 2 attr set note old", "mark", "heal", f"{ALL} expected=3", "never-inquorate 2-3")
    need(_has_note(rig), "the majority's write is lost")


def a_cluster_of_the_same_name_has_another_uuid(hosts: Hosts) -> None:
    rig = _trio(hosts)
    _write(rig)
    for uuid, reloads, is_new in (("0a", False, False), ("0b", True, False), ("0c", False, True)):
        rig.conf([1, 2, 3], THREE, f"token: 1000\ncluster_uuid: {uuid}")
        if reloads:
            _reload(rig, 1)
        rig.do("sleep 1", "stop 1-3", "start 1-3", ALL)
        need(_has_note(rig) != is_new and _was_set_aside(rig, 2) == is_new, f"the wrong state under uuid {uuid}")


def a_cluster_without_a_uuid_is_set_up_anew_under_its_name(hosts: Hosts) -> None:
    rig = _trio(hosts, 4)
    rig.do("stop 1-3")
    rig.system.key.write_bytes(os.urandom(256))
    rig.conf([3, 4], {1: 3, 2: 4}, quorum="two_node: 1")
    rig.do("start 3-4", "expect 3-4 quorate members=1-2 expected=2 quorum=1")


def two_hosts_swap_their_ids(hosts: Hosts) -> None:
    rig = _trio(hosts)
    _write(rig)
    rig.conf([1, 2, 3], {1: 1, 2: 3, 3: 2})
    need(rig.tool(2, "corosync-cfgtool -R")[0] != 0, "a reload claims to have changed the id")
    rig.do("stop 1-3", "start 1-3", ALL)
    need(_has_note(rig) and _was_set_aside(rig, 2), "the wrong state")


def the_survivor_of_two_gets_a_new_authkey(hosts: Hosts) -> None:
    rig = _pair(hosts, "two_node: 1")
    rig.do("kill 2", "expect 1 quorate members=1")
    rig.system.key.write_bytes(os.urandom(256))
    _reload(rig, 1)
    rig.do("start 2", "expect 1-2 quorate members=1-2")


def a_reload_fails_if_the_authkey_cannot_be_read(hosts: Hosts) -> None:
    rig = _pair(hosts)
    rig.system.key.unlink()
    need(rig.tool(1, "corosync-cfgtool -R")[0] != 0, "the reload claims success")
    rig.do("keep 1 1-2 quorate members=1-2")
