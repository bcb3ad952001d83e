"""What a case needs beyond the scenario language: the manual's tasks, corosync.conf files, and the text of answers."""

import json
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lab.cluster import Cluster, Failure
from lab.steps import Run, describe
from lab.systems import Quorumd, Setup

Links = dict[int, str]


def need(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def within(seconds: float, test: Callable[[], object]) -> bool:
    end = time.monotonic() + seconds
    while not test():
        if time.monotonic() > end:
            return False
        time.sleep(0.02)
    return time.monotonic() <= end + 0.1


class Rig(Run):
    """Hosts as an operator gets them: empty state folders, and no permit to found."""

    def __init__(self, cleanup: ExitStack, nodes: int = 3, **setup: Any) -> None:
        setup = {"token_ms": 1000, "permits": False} | setup
        super().__init__(cleanup.enter_context(Cluster("quorumd", Setup(nodes, **setup))), verbose=False)
        cleanup.callback(self.referee.dismiss)
        assert isinstance(self.cluster.system, Quorumd)
        self.cleanup, self.network, self.system = cleanup, self.cluster.network, self.cluster.system

    def config(self, host: int) -> Path:
        return self.system.home(host) / "config"

    def state(self, host: int) -> Path:
        return self.system.home(host) / "state"

    def quorate(self, host: int) -> bool:
        return bool((self.cluster.status(host) or {}).get("quorate"))

    def picture(self) -> str:
        return "; ".join(describe(host, self.cluster.status(host)) for host in sorted(self.cluster.daemons))

    def ctl(self, host: int, words: str) -> tuple[int, str]:
        """The exit status of quorumctl, and all that it printed."""
        return self._run(self.system.control(host) + shlex.split(words))

    def ask(self, host: int, words: str) -> Any:
        status, said = self.ctl(host, f"--json {words}")
        need(status == 0, f"{words} on {host}: {said}")
        return json.loads(said.splitlines()[0])

    def tool(self, host: int, words: str) -> tuple[int, str]:
        """As `ctl`, for a program that is linked with corosync's libraries."""
        return self._run(self.system.client(host) + shlex.split(words))

    def shell(self, host: int, script: str) -> str:
        return subprocess.check_output([*self.network.enter(host), "sh", "-ec", script], text=True)

    def spawn(self, command: list[str], **options: Any) -> subprocess.Popen[Any]:
        process = subprocess.Popen(command, **options)
        self.cleanup.callback(self.cleanup.enter_context(process).kill)
        return process

    def init(self, hosts: list[int]) -> None:
        """The README: `init` on the first host, its two files copied to the others, and all started."""
        first = self.system.home(hosts[0])
        self.config(hosts[0]).unlink()
        listed = " ".join(f"n{host}={self.network.address(host)}" for host in hosts)
        self.do(f"ctl {hosts[0]} init --config {first}/config {listed}")
        for host in hosts[1:]:
            for name in ("config", "key"):
                shutil.copy(first / name, self.system.home(host) / name)
        self.cluster.start(hosts)
        self.cluster.await_ring(hosts, 20)

    def add(self, via: int, host: int, *more: str) -> None:
        """The manual's "Grow"."""
        command = [*self.system.control(via), "add", self.network.address(host), "--name", f"n{host}", *more]
        added = subprocess.run(command, capture_output=True, text=True, timeout=70, check=False)
        need(added.returncode == 0, f"add: {added.stderr}")
        self.config(host).write_text(added.stdout)
        shutil.copy(self.system.home(via) / "key", self.system.home(host) / "key")
        self.do(f"start {host}", f"expect {host} quorate")

    def small_disk(self, host: int) -> Callable[[], None]:
        """Puts the host's state on a small file system, and returns what fills it."""
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", self.state(host)], check=True)
        self.cleanup.callback(lambda: subprocess.run(["umount", "--lazy", self.state(host)], check=False))

        def fill() -> None:
            with suppress(OSError), open(self.state(host) / "ballast", "wb", buffering=0) as ballast:
                while ballast.write(bytes(1024)):
                    pass

        return fill

    def conf(
        self,
        hosts: Iterable[int],
        nodes: dict[int, int],
        totem: str = "token: 1000",
        quorum: str = "",
        name: str = "lab",
        links: Callable[[int], Links] | None = None,
    ) -> None:
        """Gives these hosts a corosync.conf. `nodes` maps each nodeid to its host."""
        crypto = f"crypto_cipher: aes256\ncrypto_hash: sha256\nkeyfile: {self.system.key}"
        for host in hosts:
            sections = {
                "totem": f"version: 2\ncluster_name: {name}\n{crypto}\n{totem}",
                "system": f"state_dir: {self.state(host)}",
                "logging": "to_stderr: yes\nto_syslog: no",
                "quorum": f"provider: corosync_votequorum\n{quorum}",
                "nodelist": "\n".join(self._node(nodeid, at, links) for nodeid, at in nodes.items()),
            }
            self.config(host).write_text("".join(f"{title} {{\n{body}\n}}\n" for title, body in sections.items()))

    def _node(self, nodeid: int, host: int, links: Callable[[int], Links] | None) -> str:
        addresses = links(host) if links else {0: self.network.address(host)}
        rings = "".join(f"ring{link}_addr: {address}\n" for link, address in addresses.items())
        return f"node {{\nnodeid: {nodeid}\nname: n{host}\n{rings}}}"

    @staticmethod
    def _run(command: list[str]) -> tuple[int, str]:
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=70, input="", check=False)
        except subprocess.TimeoutExpired:
            return -1, "no answer in 70 s"
        return done.returncode, (done.stdout + done.stderr).strip()


Hosts = Callable[..., Rig]
