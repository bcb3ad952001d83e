"""How to configure and start each daemon that the lab can run."""

import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from lab.compiler import compile_c
from lab.network import Network

SONAMES = ("cfg.so.7", "cmap.so.4", "corosync_common.so.4", "cpg.so.4", "quorum.so.5", "votequorum.so.8")


@dataclass
class Setup:
    """One cluster's settings, in terms that both daemons share."""

    nodes: int
    transport: str = "unicast"
    node_list: bool = True
    listed: list[int] | None = None  # the ids in the node list; by default every host
    links: int = 1
    ipv6: bool = False
    full_mesh: bool = False
    delay_ms: float = 0  # one way, between any two hosts
    delayed: list[int] = field(default_factory=list)  # the hosts that it holds for; by default all
    token_ms: int | None = None  # None: the daemon's own default
    votes: dict[int, int] = field(default_factory=dict)
    witnesses: list[int] = field(default_factory=list)
    quorum: dict[str, str] = field(default_factory=dict)  # keys and values as in votequorum(5)
    corosync_totem: dict[str, str] = field(default_factory=dict)
    permits: bool = True  # each host starts with a permit to found the cluster
    c_library: bool = False  # benchmark quorumd by probe.c too

    def node_ids(self) -> list[int]:
        return (self.listed or list(range(1, self.nodes + 1))) if self.node_list else []


class System:
    name: str

    def __init__(self, network: Network, folder: Path) -> None:
        self.network, self.folder = network, folder

    def home(self, node: int) -> Path:
        return self.folder / str(node)

    def socket(self, node: int) -> Path:
        return self.home(node) / "socket"

    def configure(self, node: int, setup: Setup) -> None:
        raise NotImplementedError

    def daemon(self, node: int) -> list[str]:
        raise NotImplementedError

    def permit(self, node: int) -> None:
        """Lets a host with no state found the cluster."""

    def companion(self, node: int) -> list[str] | None:
        """A second process that lives as long as the daemon."""
        return None

    def control(self, node: int) -> list[str]:
        raise NotImplementedError(f"{self.name} has no quorumctl")

    def client_environment(self, node: int) -> dict[str, str]:
        """What a program that is linked with corosync's libraries needs to reach this node's daemon."""
        return {}

    def client(self, node: int) -> list[str]:
        return [*self.network.enter(node), "env", *map("=".join, self.client_environment(node).items())]

    def reload(self, node: int, daemon: subprocess.Popen[bytes]) -> None:
        daemon.send_signal(signal.SIGHUP)


class Quorumd(System):
    name = "quorumd"

    def __init__(self, network: Network, folder: Path) -> None:
        super().__init__(network, folder)
        self.bin = Path(os.environ.get("QUORUMD_BIN", "target/release")).resolve()
        if not (self.bin / "quorumd").exists():
            raise SystemExit("quorumd is not built: run `cargo build --release`, or set QUORUMD_BIN")
        self.wrappers: dict[int, list[str]] = {}  # for a node, a command that runs its daemon
        self.key = folder / "key"
        subprocess.run([self.bin / "quorumctl", "keygen", self.key], check=True, capture_output=True)

    def configure(self, node: int, setup: Setup) -> None:
        lines = ["[cluster]", 'name = "lab"', f'key_file = "{self.key}"']
        lines += ["[totem]", f'transport = "{setup.transport}"']
        if setup.transport == "multicast":
            lines.append(f'multicast_group = "{"ff15::77" if setup.ipv6 else "239.77.0.1"}"')
        if setup.full_mesh:
            lines.append("full_mesh = true")
        if setup.token_ms:
            lines.append(f'token_timeout = "{setup.token_ms}ms"')
        lines += ["[quorum]", *(f"{key} = {self._toml(key, value)}" for key, value in setup.quorum.items())]
        for other in setup.node_ids() or [node]:
            addresses = ", ".join(f'"{self.network.address(other, link)}"' for link in self.network.links)
            lines += ["[[node]]" if setup.node_list else "[local]", f"id = {other}", f'name = "n{other}"']
            lines += [f"addresses = [{addresses}]", f"votes = {setup.votes.get(other, 1)}"]
            if other in setup.witnesses:
                lines.append("witness = true")
        (self.home(node) / "config").write_text("\n".join(lines) + "\n")

    def permit(self, node: int) -> None:
        command = [f"{self.bin}/quorumctl", "found", "--state-dir", f"{self.home(node)}/state"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        # Status 2 is from an older release under comparison, which lacks the command and needs no permit.
        if done.returncode not in (0, 2):
            raise SystemExit(done.stderr)

    @staticmethod
    def _toml(key: str, value: str) -> str:
        if key == "auto_tie_breaker_node":
            return f'"{value}"' if value.isalpha() else f"[{value}]"
        if key in ("last_man_standing_window", "stop_grace"):
            return f'"{value}ms"'
        return value if key == "expected_votes" else {"0": "false", "1": "true"}[value]

    def daemon(self, node: int) -> list[str]:
        home = self.home(node)
        flags = ["--config", home / "config", "--state-dir", home / "state", "--socket", self.socket(node)]
        words = [*self.wrappers.get(node, []), self.bin / "quorumd", *flags]
        return self.network.enter(node) + [str(word) for word in words]

    def control(self, node: int) -> list[str]:
        return self.network.enter(node) + [str(self.bin / "quorumctl"), "--socket", str(self.socket(node))]

    def client_environment(self, node: int) -> dict[str, str]:
        library, folder = self.bin / "libquorumd_corosync.so", self.folder / "compat"
        if not folder.exists():
            folder.mkdir()
            shutil.copy(library, folder)
            for soname in SONAMES:
                (folder / f"lib{soname}").symlink_to(library.name)
            # For a user who cannot read these, the loader silently takes corosync's own.
            subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        return {"LD_LIBRARY_PATH": str(folder), "QUORUMD_SOCKET": str(self.socket(node))}


class Corosync(System):
    """Debian's corosync: knet with AES-256 and SHA-256 for unicast, plain udp for multicast."""

    name = "corosync"

    def __init__(self, network: Network, folder: Path) -> None:
        super().__init__(network, folder)
        self.key = folder / "authkey"
        if not self.key.exists():
            self.key.touch(0o600)
            self.key.write_bytes(os.urandom(256))
        self.probe = build_c("probe")

    def configure(self, node: int, setup: Setup) -> None:
        if not setup.node_list or setup.witnesses:
            raise NotImplementedError("the lab runs corosync only with a node list and no witness")
        home = self.home(node)
        totem = {"version": "2", "cluster_name": "lab", "ip_version": "ipv6" if setup.ipv6 else "ipv4"}
        interface: list[str] = []
        if setup.transport == "multicast":
            totem["transport"] = "udp"
            group = "ff15::77" if setup.ipv6 else "239.77.0.1"
            interface = ["interface {", "ringnumber: 0", f"mcastaddr: {group}"]
            interface += [f"bindnetaddr: {self.network.address(node)}", "}"]
        else:
            totem |= {"crypto_cipher": "aes256", "crypto_hash": "sha256", "keyfile": str(self.key)}
        if setup.token_ms:
            totem |= {"token": str(setup.token_ms), "token_coefficient": "0"}
        totem |= setup.corosync_totem
        lines = ["totem {", *(f"{key}: {value}" for key, value in totem.items()), *interface, "}"]
        lines += ["system {", f"state_dir: {home / 'state'}", "}"]
        lines += ["logging {", "to_stderr: yes", "to_syslog: no", "timestamp: hires", "}"]
        lines += ["quorum {", "provider: corosync_votequorum"]
        lines += [f"{key}: {value.replace(',', ' ')}" for key, value in setup.quorum.items()] + ["}"]
        lines.append("nodelist {")
        for other in setup.node_ids():
            lines += ["node {", f"nodeid: {other}", f"name: n{other}"]
            lines += [f"ring{link}_addr: {self.network.address(other, link)}" for link in self.network.links]
            lines += [f"quorum_votes: {setup.votes.get(other, 1)}", "}"]
        (home / "config").write_text("\n".join(lines) + "\n}\n")

    def daemon(self, node: int) -> list[str]:
        # Its pid file has a fixed path, so each node needs a /run of its own.
        script = 'mount -t tmpfs tmpfs /run && exec corosync -f -c "$0"'
        return self.network.enter(node) + ["unshare", "-m", "sh", "-c", script, str(self.home(node) / "config")]

    def companion(self, node: int) -> list[str]:
        return self.network.enter(node) + [str(self.probe), "serve", str(self.socket(node))]

    def reload(self, node: int, daemon: subprocess.Popen[bytes]) -> None:
        subprocess.run(self.network.enter(node) + ["corosync-cfgtool", "-R"], capture_output=True, check=False)


def build_c(name: str) -> Path:
    """Compile a C file of the lab against Debian's corosync client libraries."""
    return compile_c(name, (f"lib{soname}" for soname in SONAMES))


SYSTEMS = {system.name: system for system in (Quorumd, Corosync)}
