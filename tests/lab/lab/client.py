"""A connection to one daemon of a cluster, for many requests."""

import json
from typing import Any, Self

from lab.cluster import Cluster, Failure


class Client:
    def __init__(self, cluster: Cluster, node: int, timeout: float = 30) -> None:
        self.connection = cluster.connect(node, timeout)
        self.lines = self.connection.makefile("rb")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lines.close()
        self.connection.close()

    def read(self) -> dict[str, Any]:
        line = self.lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the daemon closed the connection")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise Failure(answer["error"])
        return answer

    def ask(self, op: str, **fields: object) -> dict[str, Any]:
        self.connection.sendall(json.dumps({"op": op, **fields}).encode() + b"\n")
        return self.read()
