"""Test hosts: one network namespace each, joined by bridges in a switch namespace.

No namespace has a route beyond the bridges, so no packet can leave the lab.
"""

import os
import subprocess
from collections.abc import Iterable

from lab.compiler import compile_c


def _batch(command: list[str], lines: Iterable[str]) -> None:
    subprocess.run(command, input="\n".join(lines) + "\n", text=True, check=True)


class Network:
    def __init__(
        self, hosts: int, links: int = 1, ipv6: bool = False, delay_ms: float = 0, delayed: Iterable[int] = ()
    ) -> None:
        """What the `delayed` hosts send is `delay_ms` late; by default that is all of them."""
        self.hosts = range(1, hosts + 1)
        self.links = range(links)
        self.ipv6 = ipv6
        self._prefix = f"lab{os.getpid()}-{os.urandom(2).hex()}"
        self._switch = f"{self._prefix}-sw"
        self._rules: list[str] = []
        self._cuts: set[tuple[int, int]] = set()
        self._first_subnet = 0
        self._delay_ms = delay_ms
        self._delayed = (set(delayed) or set(self.hosts)) if delay_ms else set()
        self._relays: list[subprocess.Popen[bytes]] = []
        try:
            self._build()
        except BaseException:
            self.close()
            raise

    def address(self, host: int, link: int = 0) -> str:
        subnet = self._first_subnet + link
        return f"fd77:{subnet + 1}::{host:x}" if self.ipv6 else f"10.77.{subnet}.{host}"

    def enter(self, host: int) -> list[str]:
        """The words to put before a command to run it on a host."""
        return ["nsenter", f"--net=/run/netns/{self._prefix}-{host}"]

    def cut(self, pairs: Iterable[tuple[int, int]], replace: bool = False) -> None:
        """Drop all that goes from the first host of each pair to the second; `replace` lifts earlier cuts."""
        self._cuts = set(pairs) | (set() if replace else self._cuts)
        self._apply()

    def lose(self, percent: float, hosts: Iterable[int]) -> None:
        """Drop a share of the packets that go to or come from these hosts."""
        ports = self._ports(hosts, self.links)
        drop = "drop" if percent >= 100 else f"numgen random mod 1000 < {round(percent * 10)} drop"
        self._rules += [f"iifname {ports} {drop}", f"iifname != {ports} oifname {ports} {drop}"]
        self._apply()

    def unplug(self, hosts: Iterable[int], links: Iterable[int]) -> None:
        ports = self._ports(hosts, links)
        self._rules += [f"iifname {ports} drop", f"oifname {ports} drop"]
        self._apply()

    def throttle(self, host: int, rate: str, queue: str) -> None:
        """Both directions of that host's cable on link 0, in the units of tc."""
        for namespace, device in ((self._switch, f"p0h{host}"), (f"{self._prefix}-{host}", "eth0")):
            line = f"qdisc replace dev {device} root tbf rate {rate} burst 16kb latency {queue}"
            _batch(["tc", "-n", namespace, "-batch", "-"], [line])

    def drop_larger_than(self, size: int) -> None:
        """A path that silently drops IP packets above a size."""
        self._rules.append(f"meta length > {size} drop")
        self._apply()

    def drop_multicast(self) -> None:
        self._rules.append("ether daddr & 01:00:00:00:00:00 == 01:00:00:00:00:00 drop")
        self._apply()

    def take_down(self, hosts: Iterable[int], link: int) -> None:
        """As ifdown does: the interface goes down and loses its address."""
        for host in hosts:
            _batch(self.enter(host) + ["ip", "-batch", "-"], [f"addr flush dev eth{link}", f"link set eth{link} down"])

    def bring_up(self, hosts: Iterable[int], link: int) -> None:
        for host in hosts:
            _batch(self.enter(host) + ["ip", "-batch", "-"], self._link_setup(host, link))

    def renumber(self) -> None:
        """Move every host to new subnets."""
        self._first_subnet += len(self.links)
        for link in self.links:
            self.take_down(self.hosts, link)
            self.bring_up(self.hosts, link)

    def heal(self) -> None:
        self._rules, self._cuts = [], set()
        self._apply()

    def packets_sent(self) -> int:
        """Packets that the hosts have put on the wire so far."""
        command = ["nsenter", f"--net=/run/netns/{self._switch}", "cat", "/proc/net/dev"]
        rows = subprocess.check_output(command, text=True).splitlines()[2:]
        return sum(int(row.split(":")[1].split()[1]) for row in rows if row.strip().startswith("p"))

    def close(self) -> None:
        for relay in self._relays:
            relay.kill()
            relay.communicate()
        names = [self._switch] + [f"{self._prefix}-{host}" for host in self.hosts]
        present = (name for name in names if os.path.exists(f"/run/netns/{name}"))
        _batch(["ip", "-force", "-batch", "-"], (f"netns del {name}" for name in present))

    def _build(self) -> None:
        names = [self._switch] + [f"{self._prefix}-{host}" for host in self.hosts]
        _batch(["ip", "-batch", "-"], (f"netns add {name}" for name in names))
        switch = []
        for link in self.links:
            switch += [f"link add br{link} type bridge mcast_snooping 0"]
            switch += [f"link set br{link} addrgenmode none", f"link set br{link} up"]
            for host in self.hosts:
                port = f"p{link}h{host}"
                peer = f"name eth{link} address {self._mac(host, link)} netns {self._prefix}-{host}"
                is_slow = host in self._delayed
                switch += self._slow_cable(port, peer) if is_slow else [f"link add {port} type veth peer {peer}"]
                switch += [f"link set {port} addrgenmode none", f"link set {port} master br{link} up"]
        _batch(["ip", "-n", self._switch, "-batch", "-"], switch)
        for link in self.links:
            self.bring_up(self.hosts, link)

    def _slow_cable(self, port: str, peer: str) -> list[str]:
        """Starts a relay, and returns the commands that plug it into its host."""
        relay = ["chrt", "--rr", "99", str(compile_c("relay")), str(round(self._delay_ms * 1000)), f"h{port}", port]
        process = subprocess.Popen(["nsenter", f"--net=/run/netns/{self._switch}", *relay], stdout=subprocess.PIPE)
        self._relays.append(process)
        if not (process.stdout and process.stdout.readline()):
            raise OSError("the relay did not start")
        return [f"link set {port} txqueuelen 16384", f"link set h{port} txqueuelen 16384 {peer}"]

    def _link_setup(self, host: int, link: int) -> Iterable[str]:
        yield "link set lo up"
        device = f"dev eth{link}"
        if self.ipv6:
            yield f"addr add {self.address(host, link)}/64 {device} nodad"
        else:
            yield f"link set {device} addrgenmode none"
            yield f"addr add {self.address(host, link)}/24 {device}"
        yield f"link set {device} up"
        # Static neighbours keep ARP retries out of the timings.
        for other in self.hosts:
            if other != host:
                yield f"neigh replace {self.address(other, link)} lladdr {self._mac(other, link)} {device}"
        if not self.ipv6 and link == 0:
            yield "route add 239.0.0.0/8 dev eth0"

    @staticmethod
    def _mac(host: int, link: int) -> str:
        return f"02:77:00:00:{link:02x}:{host:02x}"

    @staticmethod
    def _ports(hosts: Iterable[int], links: Iterable[int]) -> str:
        return "{ " + ", ".join(f'"p{link}h{host}"' for host in hosts for link in links) + " }"

    def _apply(self) -> None:
        rules = list(self._rules)
        if self._cuts:
            pairs = (f'"p{link}h{a}" . "p{link}h{b}"' for a, b in self._cuts for link in self.links)
            rules.append("iifname . oifname { " + ", ".join(pairs) + " } drop")
        chain = "chain faults { type filter hook forward priority 0;"
        script = ["flush ruleset", "table bridge lab {", chain, *rules, "}", "}"]
        _batch(["nsenter", f"--net=/run/netns/{self._switch}", "nft", "-f", "-"], script)
