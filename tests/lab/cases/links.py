"""Messages take the link that the operator prefers, and each link takes the interface that it names."""

import json
import subprocess

from lab.rig import Hosts, Rig, need

ALL = "expect 1-3 quorate members=1-3"


def _ip(rig: Rig, host: int, words: str) -> str:
    return subprocess.check_output([*rig.network.enter(host), "ip", *words.split()], text=True)


def _edit(rig: Rig, old: str, new: str) -> None:
    for host in (1, 2, 3):
        rig.config(host).write_text(rig.config(host).read_text().replace(old, new))


def _messages_take(rig: Rig, link: int) -> None:
    def sent(on: int) -> int:
        devices = (json.loads(_ip(rig, host, f"-json -stats link show eth{on}"))[0] for host in (1, 2, 3))
        return sum(device["stats64"]["tx"]["bytes"] for device in devices)

    rig.do("sleep 1")
    before = [sent(0), sent(1)]
    rig.do("ctl 2 bench latency 50000 20 0")
    grown = [sent(0) - before[0], sent(1) - before[1]]
    need(grown[link] > 1_000_000 > 10 * grown[1 - link], f"the links carried {grown} bytes")


def messages_take_the_working_link_with_the_highest_priority(hosts: Hosts) -> None:
    rig = hosts(links=2)
    _edit(rig, "[totem]", "[totem]\nlink_priority = [10, 20]")
    rig.do("start 1-3", ALL, "mark")
    _messages_take(rig, 1)
    rig.do("unplug 1-3 link 1")
    _messages_take(rig, 0)
    rig.do("heal")
    _messages_take(rig, 1)
    _edit(rig, "[10, 20]", "[20, 20]")
    rig.do("reload 1-3")
    _messages_take(rig, 0)
    rig.do("rings 1-3 at-most 0")


def one_link_local_address_serves_on_two_interfaces(hosts: Hosts) -> None:
    rig = hosts(links=2)
    for host in (1, 2, 3):
        for link in (0, 1):
            _ip(rig, host, f"address add fe80::{host}/64 dev eth{link} nodad")
            _edit(rig, f'"{rig.network.address(host, link)}"', f'"fe80::{host}%eth{link}"')
    rig.do("start 1-3", ALL, "mark")
    _messages_take(rig, 0)
    rig.do("unplug 1-3 link 0")
    _messages_take(rig, 1)
    rig.do("rings 1-3 at-most 0")
