"""A running cluster: start and break its nodes, and observe them through their sockets."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from lab.network import Network
from lab.systems import SYSTEMS, Setup

Status = dict[str, Any]


class Failure(Exception):
    """The cluster did not do what was expected of it."""


class Cluster:
    def __init__(self, system: str, setup: Setup) -> None:
        self.setup = setup
        self.nodes = list(range(1, setup.nodes + 1))
        self.daemons: dict[int, subprocess.Popen[bytes]] = {}
        self.paused: set[int] = set()
        self.events: dict[int, list[tuple[float, Status]]] = {node: [] for node in self.nodes}
        self._companions: dict[int, subprocess.Popen[bytes]] = {}
        self.folder = Path(tempfile.mkdtemp(prefix="lab-"))
        self.network = Network(setup.nodes, setup.links, setup.ipv6, setup.delay_ms, setup.delayed)
        try:
            self.system = SYSTEMS[system](self.network, self.folder)
            for node in self.nodes:
                (self.system.home(node) / "state").mkdir(parents=True)
                self.system.configure(node, setup)
                if setup.permits:
                    self.system.permit(node)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.kill(list(self.daemons))
        self.network.close()
        if os.environ.get("LAB_KEEP"):
            print(f"logs and state are in {self.folder}")
        else:
            shutil.rmtree(self.folder)

    def start(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self.kill([node] if node in self.daemons else [])
            with open(self.system.home(node) / "log", "ab") as log:
                daemon = self.daemons[node] = subprocess.Popen(self.system.daemon(node), stdout=log, stderr=log)
                if companion := self.system.companion(node):
                    self._companions[node] = subprocess.Popen(companion, stdout=log, stderr=log)
            threading.Thread(target=self._watch, args=(node, daemon), daemon=True).start()

    def stop(self, nodes: Iterable[int]) -> None:
        self._end(list(nodes), signal.SIGTERM)

    def kill(self, nodes: Iterable[int]) -> None:
        self._end(list(nodes), signal.SIGKILL)

    def pause(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self.paused.add(node)
            self.daemons[node].send_signal(signal.SIGSTOP)

    def resume(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self.daemons[node].send_signal(signal.SIGCONT)
            self.paused.discard(node)

    def wipe(self, node: int) -> None:
        shutil.rmtree(self.system.home(node) / "state")
        (self.system.home(node) / "state").mkdir()

    def fill_history(self, node: int) -> None:
        """Gives a stopped quorumd as long a history as it keeps."""
        ring = {"event": "ring", "members": self.nodes, "joined": [1], "left": [{"id": 1, "reason": "restarted"}]}
        entries = [{"time_ms": seq, "ring_id": {"seq": seq, "representative": 1}, **ring} for seq in range(1000)]
        lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in [{"history_format": 1}, *entries]]
        (self.system.home(node) / "state" / "history").write_text("".join(lines))

    def split(self, *sides: list[int], replace: bool = False) -> None:
        self.network.cut(((a, b) for x in sides for y in sides if x is not y for a in x for b in y), replace)

    def status(self, node: int, timeout: float = 2.0) -> Status | None:
        """Ask a node now; None if it gives no answer."""
        try:
            with self.connect(node, timeout) as connection:
                connection.sendall(b'{"op":"status"}\n')
                return dict(json.loads(connection.makefile("rb").readline()))
        except (OSError, ValueError):
            return None

    def connect(self, node: int, timeout: float | None) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect(str(self.system.socket(node)))
        except OSError:
            connection.close()
            raise
        return connection

    def await_events(self, nodes: list[int], holds: Callable[[Status], bool], timeout: float) -> float:
        """Wait until each node's latest event holds; return when the last of them arrived."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            latest = [self.events[node][-1] for node in nodes if self.events[node]]
            if len(latest) == len(nodes) and all(holds(status) for _, status in latest):
                return max(at for at, _ in latest)
            time.sleep(0.02)
        raise Failure(f"not settled after {timeout:.0f} s")

    def await_ring(self, nodes: list[int], timeout: float = 120) -> float:
        return self.await_events(nodes, lambda s: s["quorate"] and sorted(s["members"]) == nodes, timeout)

    def representative(self) -> int:
        """As the first running node last reported it."""
        return int(self.events[min(self.daemons)][-1][1]["ring_id"]["representative"])

    def other_member(self) -> int:
        """The last running node that is not the representative."""
        return max(set(self.daemons) - {self.representative()})

    def go_dark(self, nodes: list[int]) -> float:
        """As a power cut: not even the kernel answers for them. Returns when they fell silent."""
        self.network.unplug(nodes, self.network.links)
        began = time.monotonic()
        self.kill(nodes)
        return began

    def bring_back(self, node: int) -> None:
        self.network.heal()
        self.start([node])
        self.await_ring(self.nodes)

    def time_failover(self, victim: int) -> float:
        """Seconds until every survivor reports a quorate ring without it. It is then brought back."""
        time.sleep(1 + random.random())
        began = self.go_dark([victim])
        took = self.await_ring(sorted(self.daemons)) - began
        self.bring_back(victim)
        return took

    def _end(self, nodes: list[int], how: signal.Signals) -> None:
        for node in nodes:
            self.daemons[node].send_signal(how)
        hung = []
        for node in nodes:
            daemon = self.daemons.pop(node)
            try:
                daemon.wait(30)
            except subprocess.TimeoutExpired:
                hung.append(node)
                daemon.kill()
                daemon.wait()
            if companion := self._companions.pop(node, None):
                companion.kill()
                companion.wait()
            for leftover in Path("/dev/shm").glob(f"qb-*{daemon.pid}-*"):
                if str(daemon.pid) in leftover.name.split("-")[1:3]:
                    shutil.rmtree(leftover, ignore_errors=True) if leftover.is_dir() else leftover.unlink(True)
            self.paused.discard(node)
            self.events[node] = []
        if hung:
            raise Failure(f"nodes {hung} were still running 30 s after {how.name}")

    def _watch(self, node: int, daemon: subprocess.Popen[bytes]) -> None:
        events = self.events[node]
        while self.daemons.get(node) is daemon and daemon.poll() is None:
            try:
                with self.connect(node, None) as connection:
                    connection.sendall(b'{"op":"watch"}\n')
                    for line in connection.makefile("rb"):
                        at, event = time.monotonic(), json.loads(line)
                        if "members" in event:
                            events.append((at, event))
            except (OSError, ValueError):
                pass
            time.sleep(0.005)
