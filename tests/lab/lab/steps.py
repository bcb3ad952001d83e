"""The steps of a scenario, and the referee that watches them."""

import copy
import itertools
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from lab.cluster import Cluster, Failure, Status
from lab.systems import Setup

TOKEN_MS = 1000
PATIENCE_S = 15.0
SETTLE_S = 0.3
FIELDS = {"expected": "expected_votes", "total": "total_votes", "quorum": "quorum", "leader": "leader"}


def ids(text: str) -> list[int]:
    """'1-3,7' is [1, 2, 3, 7]."""
    spans = ([int(end) for end in part.split("-")] for part in text.split(","))
    return sorted(node for span in spans for node in range(span[0], span[-1] + 1))


def settings(words: list[str]) -> dict[str, str]:
    return dict(word.split("=", 1) for word in words)


def change_setup(setup: Setup, words: list[str]) -> bool:
    """Apply a set-up line; False if the line is a step instead."""
    match words:
        case ["nodes", count]:
            setup.nodes = int(count)
        case ["transport", kind]:
            setup.transport = kind
        case ["listed", "none"]:
            setup.node_list = False
        case ["listed", nodes]:
            setup.listed = ids(nodes)
        case ["links", count]:
            setup.links = int(count)
        case ["no-permits"]:
            setup.permits = False
        case ["full-mesh"]:
            setup.full_mesh = True
        case ["ipv6"]:
            setup.ipv6 = True
        case ["token", ms]:
            setup.token_ms = None if ms == "default" else int(ms)
        case ["votes", *pairs]:
            setup.votes |= {int(node): int(votes) for node, votes in settings(pairs).items()}
        case ["witness", nodes]:
            setup.witnesses = ids(nodes)
        case ["quorum", *pairs]:
            setup.quorum |= settings(pairs)
        case _:
            return False
    return True


def meets(status: Status | None, condition: str) -> bool:
    if status is None or condition == "down":
        return status is None and condition == "down"
    key, _, value = condition.partition("=")
    if key in ("quorate", "inquorate"):
        return status["quorate"] is (key == "quorate")
    if key == "members":
        return sorted(status["members"]) == ids(value)
    if condition == "leader=any":
        return status.get("leader") in status["members"]
    return status.get(FIELDS[key]) == (None if value == "none" else int(value))


def describe(node: int, status: Status | None) -> str:
    if status is None:
        return f"{node}: no answer"
    fields = " ".join(f"{word}={status[key]}" for word, key in FIELDS.items() if key in status)
    members = ",".join(map(str, status["members"]))
    return f"{node}: {'quorate' if status['quorate'] else 'inquorate'} members={members} {fields}"


class Referee(threading.Thread):
    """Looks for split brain without relying on clocks.

    It asks the nodes in turn. If a quorate ring is reported without node X, and X, asked
    afterwards, is quorate on a ring that is no newer, both sides held quorum.
    """

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(daemon=True)
        self.cluster, self.active = cluster, True
        self.verdict: str | None = None
        self._excluded_by: dict[int, Status] = {}

    def run(self) -> None:
        while self.active:
            for node in list(self.cluster.daemons):
                if node not in self.cluster.paused:
                    self.judge(node, self.cluster.status(node, timeout=0.2))
            time.sleep(0.005)

    def dismiss(self) -> None:
        self.active = False
        self.join()

    def judge(self, node: int, status: Status | None) -> None:
        if not status or not status["quorate"]:
            return
        other = self._excluded_by.get(node)
        if other and not self.verdict and status["ring_id"]["seq"] <= other["ring_id"]["seq"]:
            self.verdict = f"split brain: {describe(other['node_id'], other)}; then {describe(node, status)}"
        for absent in set(self.cluster.nodes) - set(status["members"]):
            known = self._excluded_by.get(absent)
            if not known or known["ring_id"]["seq"] < status["ring_id"]["seq"]:
                self._excluded_by[absent] = status


class Run:
    def __init__(self, cluster: Cluster, verbose: bool) -> None:
        self.cluster, self.verbose = cluster, verbose
        self.setups = {node: copy.deepcopy(cluster.setup) for node in cluster.nodes}
        self.marked = time.monotonic()
        self.referee = Referee(cluster)
        self.referee.start()

    def do(self, *lines: str) -> None:
        for line in lines:
            try:
                self.step(line.split())
            except Failure as failure:
                raise Failure(f"{line}: {failure}") from None

    def step(self, words: list[str]) -> None:
        cluster, network = self.cluster, self.cluster.network
        match words:
            case [("start" | "stop" | "kill" | "pause") as verb, nodes]:
                getattr(cluster, verb)(ids(nodes))
            case ["resume", nodes]:
                self.resume(ids(nodes))
            case ["wipe", nodes]:
                for node in ids(nodes):
                    cluster.wipe(node)
            case ["edit", nodes, *line]:
                for node in ids(nodes):
                    if not change_setup(self.setups[node], line):
                        raise SystemExit(f"not a set-up line: {' '.join(line)}")
                    cluster.system.configure(node, self.setups[node])
            case ["reload", nodes]:
                for node in ids(nodes):
                    cluster.system.reload(node, cluster.daemons[node])
            case ["split", *sides]:
                cluster.split(*(ids(side) for side in sides if side != "|"))
            case ["cut", a, ">", b]:
                network.cut(itertools.product(ids(a), ids(b)))
            case ["cut", a, b]:
                cluster.split(ids(a), ids(b))
            case ["lose", percent, nodes]:
                network.lose(float(percent.rstrip("%")), ids(nodes))
            case ["unplug", nodes, "link", link]:
                network.unplug(ids(nodes), [int(link)])
            case ["ifdown", nodes, "link", link]:
                network.take_down(ids(nodes), int(link))
            case ["ifup", nodes, "link", link]:
                network.bring_up(ids(nodes), int(link))
            case ["renumber"]:
                network.renumber()
                for node, setup in self.setups.items():
                    cluster.system.configure(node, setup)
            case ["drop-multicast"]:
                network.drop_multicast()
            case ["mtu", size]:
                network.drop_larger_than(int(size))
            case ["resplit", *sides]:
                cluster.split(*(ids(side) for side in sides if side != "|"), replace=True)
            case ["heal"]:
                network.heal()
            case ["sleep", seconds]:
                time.sleep(float(seconds))
            case ["expect", nodes, *conditions]:
                self.expect(ids(nodes), conditions)
            case ["keep", seconds, nodes, *conditions]:
                self.keep(float(seconds), ids(nodes), conditions)
            case ["mark"]:
                self.marked = time.monotonic()
            case ["rings", nodes, "at-most", count]:
                self.count_rings(ids(nodes), int(count))
            case ["never-inquorate", nodes]:
                if lost := [node for node in ids(nodes) if not all(e["quorate"] for e in self.since_mark(node))]:
                    raise Failure(f"nodes {lost} reported a loss of quorum")
            case ["allow-split-brain"]:
                self.referee.dismiss()
            case [("ctl" | "ctl-fails") as verb, node, *arguments]:
                self.control(int(node), arguments, succeeds=verb == "ctl")
            case ["show"]:
                print("\n".join("    " + describe(node, cluster.status(node)) for node in sorted(cluster.daemons)))
            case _:
                raise SystemExit(f"unknown step: {' '.join(words)}")
        if self.referee.verdict:
            raise Failure(self.referee.verdict)

    def resume(self, nodes: list[int]) -> None:
        """Queue a question first, so that it is answered as soon as the daemon wakes."""
        with ThreadPoolExecutor(len(nodes)) as pool:
            answers = [pool.submit(self.cluster.status, node) for node in nodes]
            time.sleep(0.05)
            self.cluster.resume(nodes)
            for node, answer in zip(nodes, answers):
                if self.referee.active:
                    self.referee.judge(node, answer.result())

    def mismatch(self, nodes: list[int], conditions: list[str]) -> str | None:
        statuses = {node: self.cluster.status(node) for node in nodes}
        for node, status in statuses.items():
            if not all(meets(status, condition) for condition in conditions):
                return describe(node, status)
        if "leader=any" in conditions and len({s["leader"] for s in statuses.values() if s}) > 1:
            return "the nodes name different leaders"
        return None

    def expect(self, nodes: list[int], conditions: list[str]) -> None:
        deadline, since, last = time.monotonic() + PATIENCE_S, None, None
        while since is None or time.monotonic() - since < SETTLE_S:
            if wrong := self.mismatch(nodes, conditions):
                since, last = None, wrong
            elif since is None:
                since = time.monotonic()
            if self.referee.verdict or time.monotonic() > deadline:
                raise Failure(self.referee.verdict or f"after {PATIENCE_S:.0f} s, found {last}")
            time.sleep(0.02)

    def keep(self, seconds: float, nodes: list[int], conditions: list[str]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if wrong := self.mismatch(nodes, conditions):
                raise Failure(f"found {wrong}")
            time.sleep(0.02)

    def since_mark(self, node: int) -> list[Status]:
        if not self.cluster.events[node]:
            raise Failure(f"node {node} sent no event to its watcher")
        return [event for at, event in self.cluster.events[node] if at >= self.marked]

    def count_rings(self, nodes: list[int], most: int) -> None:
        for node in nodes:
            before = {event["ring_id"]["seq"] for at, event in self.cluster.events[node] if at < self.marked}
            rings = {event["ring_id"]["seq"] for event in self.since_mark(node)} - before
            if len(rings) > most:
                raise Failure(f"node {node} went through {len(rings)} new rings")

    def control(self, node: int, arguments: list[str], succeeds: bool) -> None:
        wanted = None
        if "=>" in arguments:
            arguments, wanted = arguments[:-2], arguments[-1]
        command = self.cluster.system.control(node) + arguments
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=30, stdin=subprocess.DEVNULL, check=False
            )
        except subprocess.TimeoutExpired:
            raise Failure("no answer in 30 s") from None
        said = (result.stdout + result.stderr).strip()
        if (result.returncode == 0) != succeeds or (wanted is not None and wanted not in said):
            raise Failure(f"exit {result.returncode}: {said[:300]}")
