"""Runs the benchmark client that fits a cluster's daemon: `quorumctl bench`, or probe.c."""

import json
import subprocess
import time
from collections.abc import Iterable
from typing import Self

from lab.cluster import Cluster, Failure
from lab.systems import build_c

Result = dict[str, float]


class Bench:
    """Ends the clients that it has started."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._clients: list[subprocess.Popen[bytes]] = []
        self._listeners: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients:
            client.kill()
            client.communicate()

    def start(self, node: int, *words: object, group: str = "probe") -> subprocess.Popen[bytes]:
        system = self.cluster.system
        if system.name == "corosync" or self.cluster.setup.c_library:
            tool = [*system.client(node), f"PROBE_GROUP={group}", str(build_c("probe"))]
        else:
            tool = [*system.control(node), "bench", "--group", group]
        self._clients.append(subprocess.Popen([*tool, *map(str, words)], stdout=subprocess.PIPE))
        return self._clients[-1]

    def finish(self, client: subprocess.Popen[bytes], timeout: float = 120) -> Result:
        try:
            output = client.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired as late:
            raise Failure(str(late)) from None
        self._clients.remove(client)
        if client.returncode:
            raise Failure(f"{client.args!r} failed")
        return dict(json.loads(output))

    def run(self, node: int, *words: object) -> Result:
        return self.finish(self.start(node, *words))

    def listen(self, nodes: Iterable[int]) -> None:
        self._listeners += [self.start(node, "listen") for node in nodes]
        time.sleep(1)

    def check_listeners(self, sent: float) -> None:
        """Ends them. Each must have had every message, in the same order."""
        time.sleep(1)
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.terminate()
        heard = [self.finish(listener) for listener in listeners]
        if any(one != heard[0] or one["delivered"] != sent for one in heard):
            raise Failure(f"{sent} messages were sent, but the listeners report {heard}")
