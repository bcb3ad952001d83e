"""Three virtual machines with a shared disk and a watchdog each, on a bridge that no packet can leave."""

import base64
import ctypes
import fcntl
import itertools
import json
import os
import platform
import shutil
import socket
import subprocess
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lab.cluster import Failure

FOLDER = Path(os.environ.get("VMS_DIR", "target/vms")).resolve()
NAMESPACE = f"vm-{zlib.crc32(bytes(FOLDER)):08x}"
ENTER = ["ip", "netns", "exec", NAMESPACE]
BRIDGE = "10.78.0.254"
ADDRESSES = {"alder": "10.78.0.1", "birch": "10.78.0.2", "cedar": "10.78.0.3"}
PATIENCE_S = 300
PACKAGES = """linux-image-amd64 tiny-initramfs systemd-sysv udev dbus kmod iproute2 procps util-linux-extra python3
    qemu-guest-agent corosync pacemaker pacemaker-cli-utils pacemaker-resource-agents sbd dlm-controld gfs2-utils"""
# A TSC that was calibrated on a busy host can run at a wrong rate. Without random addresses, translated code is reused.
KERNEL = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off clocksource=hpet norandmaps"
SET_UP = f"""
mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,crc32c_generic,ext4 $(ls /lib/modules)
printf '%s\\n' '127.0.0.1 localhost' {" ".join(f"'{ip} {name}'" for name, ip in ADDRESSES.items())} >/etc/hosts
rm -f /etc/hostname /etc/resolv.conf /etc/apt/sources.list /etc/systemd/system/*/*
sed -i '/^ExecStart/a LogLevelMax=notice' /lib/systemd/system/qemu-guest-agent.service
echo DefaultDeviceTimeoutSec={PATIENCE_S} >>/etc/systemd/system.conf
systemctl mask getty.target systemd-logind.service
printf '%s\\n' virtio_net virtio_console virtio_rng i6300esb >/etc/modules
sed -i -e '/^ExecStart/s/udevadm.*/udevadm trigger -c add -s net -s virtio-ports -s misc/' \\
    -e '/^Before/i After=systemd-modules-load.service' /lib/systemd/system/systemd-udev-trigger.service
cat >/etc/systemd/system/address.service <<'END'
[Unit]
Requires=sys-subsystem-net-devices-eth0.device
After=sys-subsystem-net-devices-eth0.device
Before=network.target qemu-guest-agent.service
Wants=network.target
[Service]
Type=oneshot
ExecStart=sh -c 'ip address add $ADDRESS/24 dev eth0 && ip link set eth0 up'
END
systemctl add-wants multi-user.target address.service
"""


def _host(*words: str | Path, feed: str = "") -> str:
    return subprocess.run(words, input=feed, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def _connect(path: Path, timeout: float) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls QMP or the guest agent. Ids tell its answers from events and stale answers."""
    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as lines:
        peer.connect(str(path))
        peer.settimeout(timeout)

        def call(command: str, arguments: dict[str, Any] | None = None) -> Any:
            tag = os.urandom(8).hex()
            peer.sendall(json.dumps({"execute": command, "arguments": arguments or {}, "id": tag}).encode() + b"\n")
            for line in lines:
                if tag.encode() in line:
                    if "error" in (answer := json.loads(line)):
                        raise Failure(f"{command}: {answer['error']['desc']}")
                    return answer["return"]
            raise ConnectionError(f"{path.name} closed during {command}")

        yield call


def _build_image() -> None:
    """From the host's release and mirror."""
    root, suite = FOLDER / "root", platform.freedesktop_os_release()["VERSION_CODENAME"]
    shutil.rmtree(root, ignore_errors=True)
    mirror = _host("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {suite}").split()
    settings = _host("apt-config", "dump", "Acquire::http", "Acquire::Check-Date", "Acquire::Check-Valid-Until")
    options = [f"--aptopt={line}" for line in settings.splitlines()] + [f"--include={' '.join(PACKAGES.split())}"]
    _host("env", "INITRD=No", "mmdebstrap", "--variant=apt", "--dpkgopt=force-unsafe-io", *options, suite, root, mirror[0])
    _host("unshare", "--net", "chroot", root, "sh", "-e", feed=SET_UP)
    shutil.copy(next(root.glob("boot/vmlinuz-*")), FOLDER / "kernel")
    shutil.copy(root / "boot/initrd", FOLDER / "initrd")
    _host("mke2fs", "-qF", "-t", "ext4", "-d", root, FOLDER / "image.new", "3G")
    (FOLDER / "image.new").rename(FOLDER / "image")
    shutil.rmtree(root)


def up(files: list[Path]) -> None:
    """Boots all guests from fresh disks. Each finds `files` as a tar archive on /dev/vdc."""
    down()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not (FOLDER / "image").exists():
        _build_image()
    with tarfile.open(FOLDER / "files", "w") as archive:
        for file in files:
            archive.add(file, file.name)
    _host("ip", "netns", "add", NAMESPACE)
    lines = ["link set lo up", "link add br0 up type bridge", f"address add {BRIDGE}/24 dev br0"]
    for node in ADDRESSES:
        lines += [f"tuntap add {node} mode tap", f"link set {node} master br0 up"]
        _host("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", "image", FOLDER / f"{node}.qcow2")
        (FOLDER / f"{node}.console").write_text("")
    _host(*ENTER, "ip", "-batch", "-", feed="\n".join(lines))
    _host("qemu-img", "create", "-f", "raw", FOLDER / "shared", "1G")
    heal()
    with ThreadPoolExecutor() as pool:
        list(pool.map(start, ADDRESSES))


def down() -> None:
    """Cuts all power, and removes the network. The disks and the logs stay until the next `up`."""
    for node in ADDRESSES:
        kill(node)
    if NAMESPACE in _host("ip", "netns", "list"):
        _host("ip", "netns", "delete", NAMESPACE)


def start(node: str) -> None:
    """Powers a guest on, with its disk as it was left."""
    base, address = FOLDER / node, ADDRESSES[node]
    accelerator = os.environ.get("VMS_ACCEL", "tcg,tb-size=256")
    options = f"""-name {node} -accel {accelerator} -m 512 -nodefaults -display none -daemonize
        -kernel {FOLDER}/kernel -initrd {FOLDER}/initrd -pidfile {base}.pid
        -qmp unix:{base}.qmp,server=on,wait=off -qmp unix:{base}.events,server=on,wait=off
        -chardev file,id=console,path={base}.console,append=on -serial chardev:console
        -drive if=none,id=own,node-name=disk,file={base}.qcow2,cache=unsafe -device virtio-blk,drive=own
        -drive if=none,id=all,file={FOLDER}/shared,format=raw,cache=unsafe -device virtio-blk,drive=all,share-rw=on
        -drive if=none,id=files,file={FOLDER}/files,format=raw,readonly=on -device virtio-blk,drive=files
        -netdev tap,id=net,ifname={node},script=no,downscript=no
        -device virtio-net,netdev=net,romfile=,mac=02:78:00:00:00:0{address[-1]}
        -chardev socket,id=agent,path={base}.agent,server=on,wait=off
        -device virtio-serial -device virtserialport,chardev=agent,name=org.qemu.guest_agent.0
        -device virtio-rng -device i6300esb -action watchdog=reset"""
    kernel = f"{KERNEL} systemd.hostname={node} systemd.setenv=ADDRESS={address}"
    _host(*ENTER, "qemu-system-x86_64", *options.split(), "-append", kernel)
    wait(node)


def wait(node: str) -> None:
    """Waits until a guest takes commands, as after a reset."""
    for _ in range(PATIENCE_S // 2):
        with suppress(TimeoutError), _connect(FOLDER / f"{node}.agent", 2) as agent:
            agent("guest-ping")
            return
    raise Failure(f"{node} did not boot: see {FOLDER / node}.console")


def run(node: str, line: str, timeout: float = PATIENCE_S) -> str:
    """Runs bash as root in a guest, which takes one command at a time. Output and errors come back as one text."""
    deadline = time.monotonic() + timeout
    with _connect(FOLDER / f"{node}.agent", timeout) as agent:
        job = agent("guest-exec", {"path": "bash", "arg": ["-ec", f"exec 2>&1\n{line}"], "capture-output": True})
        while not (state := agent("guest-exec-status", job))["exited"]:
            if time.monotonic() > deadline:
                raise Failure(f"{node} still runs: {line}")
            time.sleep(0.2)
    output = base64.b64decode(state.get("out-data", "")).decode(errors="replace")
    if state.get("exitcode") != 0:
        raise Failure(f"{node}# {line}\n{output}")
    return output


def _qmp(node: str, command: str, arguments: dict[str, Any] | None = None) -> Any:
    with _connect(FOLDER / f"{node}.qmp", PATIENCE_S) as monitor:
        monitor("qmp_capabilities")
        return monitor(command, arguments)


def events(node: str) -> Iterator[tuple[float, str]]:
    """QEMU's events, such as WATCHDOG, with their times, until the guest is powered off."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as monitor:
        monitor.connect(str(FOLDER / f"{node}.events"))
        monitor.sendall(b'{"execute":"qmp_capabilities"}\n')
        for message in map(json.loads, monitor.makefile()):
            if stamp := message.get("timestamp"):
                yield stamp["seconds"] + stamp["microseconds"] / 1e6, message["event"]


def open_socket(family: socket.AddressFamily, kind: socket.SocketKind, protocol: int = 0) -> socket.socket:
    """A socket beside the bridge, where no cut reaches it."""

    def in_namespace() -> socket.socket:
        with open(f"/run/netns/{NAMESPACE}") as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                raise OSError(f"cannot enter the namespace {NAMESPACE}")
        return socket.socket(family, kind, protocol)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(in_namespace).result()


def cut(node: str, *others: str) -> None:
    """Drops all packets between a guest and the others named, or all."""
    peers = others or ADDRESSES.keys() - {node}
    pairs = (f'"{a}" . "{b}"' for peer in peers for a, b in itertools.permutations((node, peer)))
    _host(*ENTER, "nft", f"add rule bridge lab cuts iifname . oifname {{ {', '.join(pairs)} }} drop")


def heal() -> None:
    rules = "flush ruleset; add table bridge lab; add chain bridge lab cuts { type filter hook forward priority 0; }"
    _host(*ENTER, "nft", rules)


def pause(node: str) -> None:
    """Stops a guest's processor, and with it its watchdog and all its clocks but the hardware clock."""
    _qmp(node, "stop")


def resume(node: str) -> None:
    _qmp(node, "cont")


def kill(node: str) -> None:
    """Cuts a guest's power, if it has any."""
    with suppress(FileNotFoundError), (FOLDER / f"{node}.pid").open("r+") as held_by_qemu:
        with suppress(ConnectionError):
            _qmp(node, "quit")
        fcntl.lockf(held_by_qemu, fcntl.LOCK_EX)


def _snapshot(node: str, action: str, tag: str) -> None:
    _qmp(node, f"snapshot-{action}", {"job-id": "job", "tag": tag, "vmstate": "disk", "devices": ["disk"]})
    while (job := _qmp(node, "query-jobs")[0])["status"] != "concluded":
        time.sleep(0.1)
    _qmp(node, "job-dismiss", {"id": "job"})
    if "error" in job:
        raise Failure(job["error"])


def save(node: str, tag: str) -> None:
    """Takes a snapshot of a guest's memory and its own disk."""
    _snapshot(node, "save", tag)


def restore_memory(node: str, tag: str) -> None:
    _snapshot(node, "load", tag)


def restore_disk(node: str, tag: str) -> None:
    """Boots a guest from the disk of a snapshot."""
    kill(node)
    _host("qemu-img", "snapshot", "-a", tag, FOLDER / f"{node}.qcow2")
    start(node)
