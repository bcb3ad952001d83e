"""Busy and slow clients of the socket."""

import json
import os
import resource
import select
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lab.rig import Rig, need

LARGE_VALUE = 250_000
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def memory_mib(rig: Rig, host: int, field: str = "VmHWM") -> float:
    """By default the most that the daemon has had resident."""
    status = Path(f"/proc/{rig.cluster.daemons[host].pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


class Client:
    def __init__(self, rig: Rig, host: int) -> None:
        self.socket = rig.cleanup.enter_context(rig.cluster.connect(host, 60))
        self._answers = rig.cleanup.enter_context(self.socket.makefile("rb"))

    def send(self, op: str, **fields: Any) -> None:
        self.socket.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")

    def read(self) -> Any:
        return json.loads(self._answers.readline() or '{"error":"closed"}')

    def ask(self, op: str, **fields: Any) -> Any:
        self.send(op, **fields)
        return self.read()

    def close(self) -> None:
        self._answers.close()
        self.socket.close()


def fill(rig: Rig, host: int, mib: float) -> None:
    client = Client(rig, host)
    for number in range(int(mib * 2**20 / (LARGE_VALUE + 50))):
        answer = client.ask("attr_set", key=f"big/{number}", value=os.urandom(LARGE_VALUE // 2).hex())
        need("revision" in answer, str(answer))


def burst(rig: Rig, host: int, writes: int, keys: int = 100) -> None:
    """Tiny writes, over 100 connections."""
    clients = [Client(rig, host) for _ in range(100)]
    for first in range(0, writes, len(clients)):
        for number, client in enumerate(clients, first):
            client.send("attr_set", key=f"k{number % keys:07}", value="v")
        need(all("revision" in client.read() for client in clients), "a write failed")


def unfinished_requests(rig: Rig, host: int, count: int) -> list[Client]:
    clients = [Client(rig, host) for _ in range(count)]
    for client in clients:
        with suppress(OSError):
            client.socket.sendall(b'{"op":"attr_set","key":"a","value":"' + b"x" * 4_000_000)
    return clients


class Writer(threading.Thread):
    """Writes one value again and again."""

    def __init__(self, rig: Rig, host: int, value: str = "v") -> None:
        super().__init__(daemon=True)
        self._client, self._value, self._over = Client(rig, host), value, threading.Event()
        self._waits: list[float] = []
        self._errors: list[str] = []
        self.start()

    def run(self) -> None:
        while not self._over.wait(0.005):
            began, answer = time.monotonic(), self._client.ask("attr_set", key=self.name, value=self._value)
            self._waits.append(time.monotonic() - began)
            self._errors += [answer["error"]] if "error" in answer else []

    def finish(self) -> list[float]:
        """The seconds that each write took."""
        self._over.set()
        self.join()
        need(self._waits and not self._errors, f"writes failed: {self._errors[:1]}")
        return self._waits


def watchers(rig: Rig, host: int, count: int, chunk: int, pause_s: float) -> None:
    """Watchers of all attributes, each of which reads `chunk` bytes and then pauses."""
    poll, over = rig.cleanup.enter_context(select.epoll()), threading.Event()
    for client in (Client(rig, host) for _ in range(count)):
        client.ask("attr_watch")
        poll.register(client.socket, select.EPOLLIN)

    def drain() -> None:
        while not over.wait(pause_s):
            for descriptor, _ in poll.poll(0, count):
                if not os.read(descriptor, chunk):
                    poll.unregister(descriptor)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    rig.cleanup.callback(reader.join)
    rig.cleanup.callback(over.set)
