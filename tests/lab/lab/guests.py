"""What the tests on virtual machines share: setting the guests up, and hearing from them by the host's clock."""

import argparse
import base64
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from lab import qemu
from lab.cluster import Failure

NODES = list(qemu.ADDRESSES)
NAMES = {address: name for name, address in qemu.ADDRESSES.items()}
PROGRAMS = Path(__file__).parents[1] / "vms/guest"
REPORT_PORT, JOURNAL_PORT = 9000, 514
# Emulated guests are slow. With `consensus`, either daemon keeps a silent node for 8.8 s.
TOKEN_MS = 4000
TOKEN_TIMEOUT_S = 5
JOURNAL_UNIT = f"""[Unit]
After=address.service
[Service]
ExecStart=bash -c 'journalctl -b -f -n30 -o short-monotonic --no-hostname >/dev/udp/{qemu.BRIDGE}/{JOURNAL_PORT}'
Restart=always
[Install]
WantedBy=multi-user.target
"""


class Report(NamedTuple):
    """A datagram that a program in a guest sent to the bridge."""

    at: float
    node: str
    words: list[str]


class Guests:
    def __init__(self, system: str) -> None:
        self.system = system
        self._reports: list[Report] = []
        self._log = (qemu.FOLDER / "journal").open("w", buffering=1)
        in_background(self._listen, REPORT_PORT, self._note)
        in_background(self._listen, JOURNAL_PORT, self.log)
        put("/etc/systemd/system/tell.service", JOURNAL_UNIT)
        install = "dpkg -i /root/quorumd_*.deb" if system == "quorumd" else ""
        everywhere(f"systemctl enable -q --no-reload --now tell; tar -C /root -xf /dev/vdc; {install}")

    def _listen(self, port: int, handle: Callable[[str, str], None]) -> None:
        listener = qemu.open_socket(socket.AF_INET, socket.SOCK_DGRAM)
        listener.bind((qemu.BRIDGE, port))
        while True:
            data, (address, _) = listener.recvfrom(65536)
            handle(NAMES[address], data.decode(errors="replace"))

    def _note(self, node: str, text: str) -> None:
        self._reports.append(Report(time.time(), node, text.split()))

    def log(self, node: str, text: str) -> None:
        self._log.write("".join(f"{time.time():.2f} {node} {line}\n" for line in text.splitlines()))

    def reports(self, kind: str, since: float = 0, node: str | None = None) -> list[Report]:
        """Those whose first word is `kind`, which is taken off."""
        wanted = (it for it in self._reports if it.words[0] == kind and it.at > since and node in (None, it.node))
        return [it._replace(words=it.words[1:]) for it in wanted]

    def set_up_corosync(self) -> None:
        """Both daemons run from the same corosync.conf."""
        nodes = "".join(f"node {{\nname: {name}\nnodeid: {ip[-1]}\nring0_addr: {ip}\n}}\n" for ip, name in NAMES.items())
        totem = f"version: 2\ncluster_name: lab\ntoken: {TOKEN_MS}\ntoken_coefficient: 0\nsecauth: on\n"
        rest = "logging {\nto_syslog: yes\n}\nquorum {\nprovider: corosync_votequorum\n}\n"
        put("/etc/corosync/corosync.conf", f"totem {{\n{totem}}}\n{rest}nodelist {{\n{nodes}}}\n")
        put("/etc/corosync/authkey", os.urandom(128).hex(), "400")
        if self.system == "quorumd":
            everywhere("dpkg -i /root/quorumd-corosync_*.deb")

    def require_library(self, program: str) -> None:
        for maps in everywhere(f"for pid in $(pidof {program}); do grep lib /proc/$pid/maps; done"):
            if ("libquorumd_corosync" in maps) != (self.system == "quorumd"):
                raise Failure(f"{program} has the wrong libraries")


def start_quorumd() -> None:
    """A new cluster, with a config of quorumd's own."""
    nodes = "".join(f"[[node]]\nid = {ip[-1]}\nname = '{name}'\naddresses = ['{ip}']\n" for ip, name in NAMES.items())
    everywhere("systemctl stop quorumd; rm -rf /var/lib/quorumd")
    put("/etc/quorumd/quorumd.toml", f"[cluster]\nname = 'lab'\n[totem]\ntoken_timeout = '{TOKEN_TIMEOUT_S}s'\n{nodes}")
    put("/etc/quorumd/key", os.urandom(32).hex(), "400")
    everywhere("systemctl enable -q --no-reload --now quorumd")
    await_whole()


def await_whole() -> None:
    everywhere("quorumctl --timeout 90s wait --quorate --members 3; sync")


def everywhere(line: str, nodes: Iterable[str] = NODES) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda node: qemu.run(node, line), nodes))


def put(path: str, text: str, mode: str = "644") -> None:
    everywhere(f"echo {base64.b64encode(text.encode()).decode()} | base64 -d | install -Dm {mode} /dev/stdin {path}")


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def until(holds: Callable[[], object], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise Failure(f"waited {seconds} s for {what}")
        time.sleep(0.2)


def main(
    about: str | None, test: Callable[[Guests, list[str]], Iterator[str]], steps: list[str], compares: bool = False
) -> int:
    """Boots the guests for `test`, which yields a line for each of the steps that it has found to hold."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("packages", type=Path, nargs=2, help="the two that packaging/build-deb made")
    parser.add_argument("--only", choices=steps, action="append")
    parser.set_defaults(system="quorumd")
    if compares:
        parser.add_argument("--system", choices=["quorumd", "corosync"])
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        qemu.up([*options.packages, *PROGRAMS.glob("*.py")])
        for line in test(Guests(options.system), options.only or steps):
            print(f"ok   {line}", flush=True)
    except Failure as failure:
        print(f"FAIL {failure}\nThe guests' logs are in {qemu.FOLDER / 'journal'}.")
        return 1
    finally:
        qemu.down()
    return 0
