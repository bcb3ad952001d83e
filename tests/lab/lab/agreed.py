"""Judge the logs of `quorumctl --json group listen` by G7. Each sender's messages begin with their numbers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lab.cluster import Failure

Member = tuple[int, int]
Ring = tuple[int, int]
Item = tuple[Any, ...]


def member(value: dict[str, int]) -> Member:
    return value["node"], value["pid"]


def events(log: Path) -> Iterator[dict[str, Any]]:
    """A listener that was killed may leave half a line, and one whose daemon was killed says so."""
    lines = log.read_bytes().split(b"\n")[:-1]
    return (event for event in map(json.loads, lines) if "event" in event)


class Judge:
    def __init__(self) -> None:
        self.ring_of: dict[tuple[Member, int], Ring] = {}
        self.passages: dict[tuple[Ring, Ring], list[Item]] = {}
        self.origins: dict[tuple[Member, Ring], Ring] = {}
        self.openings: dict[Ring, list[Member]] = {}
        self.compared = self.deliveries = 0

    def read(self, log: Path) -> None:
        ring: Ring | None = None
        view: dict[Member, int | None] = {}  # each member's next number, where it can be known
        items: list[Item] = []
        arrivals: set[Member] = set()
        for event in events(log):
            if event["event"] == "message":
                sender, number = member(event["from"]), int(event["data"].split()[0])
                if ring is None or view.get(sender, -1) not in (None, number):
                    raise Failure(f"{log.name}: message {number} of {sender}, where {view.get(sender, 'none')} was due")
                if self.ring_of.setdefault((sender, number), ring) != ring:
                    raise Failure(f"{log.name}: message {number} of {sender} was delivered in two rings")
                view[sender] = number + 1
                items.append((sender, number, len(event["data"])))
                self.deliveries += 1
            elif event["event"] == "change":
                members = [member(one) for one in event["members"]]
                left, joined = ([(member(one), one["reason"]) for one in event[key]] for key in ("left", "joined"))
                view = view or dict.fromkeys(set(members) - dict(joined).keys())
                fits = all(one in view for one, _ in left) and not any(one in view for one, _ in joined)
                view = {one: due for one, due in view.items() if one not in dict(left)}
                view |= {one: 0 if reason == "join" else None for one, reason in joined}
                if not fits or (left and joined) or sorted(view) != members:
                    raise Failure(f"{log.name}: {event} does not follow from the members before")
                arrivals |= {one for one, reason in joined if reason == "node_up"}
                items.append((left, joined))
            else:
                new = event["ring_id"]["seq"], event["ring_id"]["representative"]
                if ring is not None:
                    self.passed(log, ring, new, items, sorted(view), arrivals)
                    items, arrivals = [], set()
                ring = new

    def passed(self, log: Path, old: Ring, new: Ring, items: list[Item], view: list[Member], came: set[Member]) -> None:
        self.compared += (old, new) in self.passages
        short, long = sorted([items, self.passages.get((old, new), items)], key=len)
        self.passages[old, new] = long
        # Only one who joined in this ring may have missed its beginning.
        joined_late = bool(short) and len(short[0]) == 2 and [reason for _, reason in short[0][1]] == ["join"]
        if short != long[len(long) - len(short) :] or (len(short) < len(long) and not joined_late):
            raise Failure(f"{log.name}: other deliveries than another listener's, from ring {old} to {new}")
        if self.openings.setdefault(new, view) != view:
            raise Failure(f"{log.name}: other members than another listener's, as ring {new} begins")
        for one in set(view) - came:
            if self.origins.setdefault((one, new), old) != old:
                raise Failure(f"{log.name}: {one} was elsewhere before ring {new}, but not reported as left and joined")


def judge(logs: list[Path]) -> str:
    seen = Judge()
    for log in logs:
        seen.read(log)
    if not seen.compared or not seen.deliveries:
        raise Failure("the logs hold nothing to compare")
    counts = f"{len(seen.ring_of)} messages, {seen.deliveries} deliveries, {len(seen.openings)} rings"
    return f"{len(logs)} logs satisfy G7: {counts}, {seen.compared} shared passages compared"
