"""Hosts that boot a real systemd, each in a container on one of the lab's network namespaces."""

import argparse
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from lab.cluster import Failure
from lab.network import Network

NAMES = ("alder", "birch", "cedar")
SPARE = "dogwood"
PATIENCE_S = 60
MOST_EXPOSURE = 20  # systemd-analyze's rating, in tenths
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# The trees in which systemd tracks its services: that of cgroup v2, or those of the older layouts.
CGROUP = Path("/sys/fs/cgroup")
TREES = [CGROUP] if (CGROUP / "cgroup.procs").exists() else [CGROUP / "systemd", CGROUP / "unified"]


def require(holds: object, what: str) -> None:
    if not holds:
        raise Failure(what)


def eventually(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(Failure):
            if holds():
                return
        time.sleep(0.1)
    raise Failure(f"waited {PATIENCE_S} s for {what}")


class Host:
    """It boots `image`, which it leaves as it is, and is shut down by `cleanup`."""

    def __init__(self, number: int, network: Network, image: Path, folder: Path, cleanup: ExitStack) -> None:
        self.number, self.name, self.address = number, (*NAMES, SPARE)[number - 1], network.address(number)
        self.root = folder / self.name
        changes = folder / f"{self.name}.changes"
        for path in (self.root, changes / "files", changes / "work"):
            path.mkdir(parents=True)
        layers = f"lowerdir={image.resolve()},upperdir={changes}/files,workdir={changes}/work,volatile"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", self.root], check=True)
        cleanup.callback(lambda: subprocess.run(["umount", "--lazy", self.root], check=True))
        for name in ("machine-id", "hostname"):
            (self.root / "etc" / name).unlink(missing_ok=True)
        label = f"lab{os.getpid()}-{self.name}"
        # In one cgroup, each systemd would take the others' services for its own, and stop them.
        self._cgroups = [tree / label for tree in TREES if (tree / "cgroup.procs").exists()]
        for cgroup in self._cgroups:
            cgroup.mkdir()
        script = "".join(f"echo $$ >{cgroup}/cgroup.procs && " for cgroup in self._cgroups) + 'exec "$@"'
        boot = ["systemd-nspawn", "-qbD", str(self.root), "-M", label, "--hostname", self.name]
        boot += ["--register=no", "--keep-unit", "--console=passive", "--resolv-conf=off", "--link-journal=no"]
        words = ["sh", "-c", script, "sh", *network.enter(number), *boot]
        self._nspawn = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        cleanup.callback(self._shut_down)

    def _init(self) -> str:
        children = Path(f"/proc/{self._nspawn.pid}/task/{self._nspawn.pid}/children").read_text().split()
        booted = [child for child in children if Path(f"/proc/{child}/comm").read_text() == "systemd\n"]
        require(booted, f"{self.name} has not booted")
        return booted[0]

    def _shut_down(self) -> None:
        try:
            os.kill(int(self._init()), signal.SIGKILL)
        except (Failure, OSError):
            self._nspawn.terminate()
        self._nspawn.wait()
        for cgroup in self._cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)

    def command(self, line: str) -> list[str]:
        return ["nsenter", "-t", self._init(), "-a", "env", "-i", f"PATH={PATH}", "sh", "-ec", line]

    def run(self, line: str, stdin: bytes = b"") -> bytes:
        done = subprocess.run(self.command(line), input=stdin, capture_output=True, timeout=120, check=False)
        require(done.returncode == 0, f"{self.name}# {line}\n{(done.stdout + done.stderr).decode(errors='replace')}")
        return done.stdout


def add_image_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", type=Path, help="a Debian root with systemd, to boot; by default one is made")


def boot(count: int, image: Path | None, cleanup: ExitStack) -> list[Host]:
    return boot_on(Network(count), image, cleanup)


def boot_on(network: Network, image: Path | None, cleanup: ExitStack, *packages: str) -> list[Host]:
    cleanup.callback(network.close)
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lab-", dir="/var/tmp")))
    if not image:
        image = folder / "image"
        flags = ["--variant=minbase", ",".join(["--include=systemd,systemd-sysv,dbus", *packages])]
        subprocess.run(["debootstrap", *flags, "bookworm", image], check=True, stdout=subprocess.DEVNULL)
    hosts = [Host(number, network, image, folder, cleanup) for number in network.hosts]
    for host in hosts:
        eventually(partial(host.run, "systemctl is-active multi-user.target"), f"{host.name} to boot")
    return hosts
