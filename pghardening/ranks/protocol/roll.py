"""The roll call, for ranks that have not met yet. One that is still waiting leads it, and the others sign in."""

from __future__ import annotations

from ...core import text
from .actions import Message, Procedure, Sleep, StoreDown, delete, put, read, swap
from .node import Node

RUN = "roll"  # no run has a name yet
_MISSED_BEATS = 4
_FURTHER_RANKS = 8  # beyond any world size that has been heard of


class Attendance:
    def __init__(self, node: Node, name: str) -> None:
        self.node, self._name = node, name
        self.has_joined = False  # once init_process_group has returned
        self.is_leading = False
        self.summary: Message | None = None  # the last that was heard
        self.pause = max(0.4, node.world / 500)
        self._signed = ""

    def attend(self) -> Procedure[None]:
        """Ends once this rank has joined and no other is calling the roll."""
        last, missed = None, 0
        while not self.has_joined or missed <= _MISSED_BEATS:
            missed += 1
            try:
                (heard,) = yield [read("call")]
                roll = self.node.decode(heard)
                if roll and last not in (None, heard):  # an earlier attempt's roll has no beat
                    missed, self.summary = 0, roll.get("summary") or self.summary
                    yield from self._sign(roll["name"])
                elif not self.has_joined and (not roll or missed > _MISSED_BEATS):
                    yield from self._lead(heard)
                last = heard
            except StoreDown:
                pass
            yield Sleep(self.pause)

    def _sign(self, name: str) -> Procedure[None]:
        mine = self.node.encode({**self.node.about, "world": self.node.world})
        for seat in range(2 * (self._signed != name)):
            if (yield [swap(f"{name}/{self.node.rank}/{seat}", "", mine)])[0] == mine:
                break
        self._signed = name

    def _lead(self, before: str) -> Procedure[None]:
        node, beat, world = self.node, 0, self.node.world
        seats: dict[tuple[int, int], Message] = {}
        opening = node.encode({"name": self._name})
        if (yield [swap("call", before, opening)])[0] != opening:
            return
        self.is_leading = True
        yield from self._sign(self._name)
        while not self.has_joined:
            empty = [
                (rank, seat) for rank in range(world + _FURTHER_RANKS) for seat in (0, 1) if (rank, seat) not in seats
            ]
            texts = yield [read(f"{self._name}/{rank}/{seat}") for rank, seat in empty]
            seats.update({place: each for place, each in zip(empty, map(node.decode, texts)) if each})
            world, beat = max([world, *(each["world"] for each in seats.values())]), beat + 1
            if beat > _MISSED_BEATS:  # by now all that are here have signed
                self.summary = summarise(seats)
            yield [put("call", node.encode({"name": self._name, "beat": beat, "summary": self.summary}))]
            yield Sleep(self.pause)
        self.is_leading = False
        yield [delete("call")]


def summarise(seats: dict[tuple[int, int], Message]) -> Message:
    by_world: dict[int, list[int]] = {}
    for (rank, _), each in sorted(seats.items()):
        by_world.setdefault(each["world"], []).append(rank)
    usual = max(by_world, key=lambda world: len(by_world[world]), default=0)
    missing = [rank for rank in range(usual) if (rank, 0) not in seats]
    twice = sorted(rank for rank, seat in seats if seat)
    odd = [rank for world, ranks in by_world.items() if world != usual for rank in ranks]

    def named(rank: int, seat: int = 0) -> str:
        return f"{seats[rank, seat]['host']} (pid {seats[rank, seat]['pid']})"

    lines = [
        f"  rank {rank} is taken twice: by {named(rank)} and by {named(rank, 1)}"
        for rank in twice
        if (rank, 0) in seats
    ]
    lines = text.capped(lines, 3, "ranks")
    if odd:
        lines += [f"  world size {world}: {text.ranks(ranks)}" for world, ranks in sorted(by_world.items())[:4]]
    if missing:
        lines.append(f"  not here, or without pghardening: {text.ranks(missing)}, of {usual}")
    causes = [
        (twice, "two processes have one rank", "give each process its own RANK; look at each node's node rank."),
        (odd, "the ranks' world sizes differ", "give every process the same WORLD_SIZE."),
        (missing, f"{text.ranks(missing)} did not come", "see that its node has started, and can reach the store."),
    ]
    nobody: tuple[list[int], str, str] = [], "every rank has come", "look at the network between the hosts."
    suspects, cause, fix = next((each for each in causes if each[0]), nobody)
    hosts = {str(rank): seats[rank, 0]["host"] for rank in suspects[:64] if (rank, 0) in seats}
    finding = {"suspects": suspects[:64], "hosts": hosts, "is_certain": bool(twice or odd)}
    return {"cause": cause, "lines": lines, "fix": fix, **finding}
