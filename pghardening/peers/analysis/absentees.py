"""Says who has not come to the meeting at start-up, and who contradicts the others."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from ...core import text
from ...core.finding import Finding
from ..records.status import Process

_MOST_SUSPECTS = 64


class Seat(NamedTuple):
    rank: int
    number: int  # 1 for a second process with that rank


class Attendance(NamedTuple):
    finding: Finding
    is_contradictory: bool


def find(seats: Mapping[Seat, Process], is_host_silent: bool) -> Attendance:
    """`seats` holds the processes that have signed the roll.

    `is_host_silent` says that rank 0 hosts the store, and can't sign while it waits for the others. It is then named
    only if they have all come. Once it has signed, it has waited its time out, and others may have done so too.
    """
    by_world: dict[int, list[int]] = {}
    for seat in sorted(seats):
        by_world.setdefault(seats[seat].world, []).append(seat.rank)
    usual = max(by_world, key=lambda world: len(by_world[world]), default=0)
    missing = [rank for rank in range(usual) if Seat(rank, 0) not in seats]
    if is_host_silent and len(missing) > 1:
        missing = [rank for rank in missing if rank != 0]
    twice = sorted(seat.rank for seat in seats if seat.number)
    odd = [rank for world, ranks in by_world.items() if world != usual for rank in ranks]

    lines = text.capped([_taken_twice(rank, seats) for rank in twice if Seat(rank, 0) in seats], 3, "ranks")
    if odd:
        lines += [f"  world size {world}: {text.ranks(by_world[world])}" for world in sorted(by_world)[:4]]
    if missing:
        lines.append(f"  not here, or without pghardening: {text.ranks(missing)}, of {usual}")
    finding = _cause(twice, odd, missing, may_have_left=is_host_silent and Seat(0, 0) in seats)
    finding.identity = finding.problem
    finding.problem = "\n".join([finding.problem, *lines])
    del finding.suspects[_MOST_SUSPECTS:]
    finding.hosts = {str(rank): seats[Seat(rank, 0)].host for rank in finding.suspects if Seat(rank, 0) in seats}
    return Attendance(finding, bool(twice or odd))


def _taken_twice(rank: int, seats: Mapping[Seat, Process]) -> str:
    first = seats[Seat(rank, 0)]
    second = seats[Seat(rank, 1)]
    return f"  rank {rank} is taken twice: by {first.host} (pid {first.pid}) and by {second.host} (pid {second.pid})"


def _cause(twice: list[int], odd: list[int], missing: list[int], may_have_left: bool) -> Finding:
    if twice:
        fix = "give each process its own RANK; look at each node's node rank."
        return Finding("two processes have one rank", fix, suspects=list(twice))
    if odd:
        return Finding("the ranks' world sizes differ", "give every process the same WORLD_SIZE.", suspects=list(odd))
    if missing and may_have_left:
        fix = "read its log, if it has one. If not, see that its node has started, and can reach the store."
        return Finding(f"{text.ranks(missing)} did not come, or gave up before this roll call", fix, suspects=missing)
    if missing:
        fix = "see that its node has started, and can reach the store."
        return Finding(f"{text.ranks(missing)} did not come", fix, suspects=missing)
    return Finding("every rank has come", "look at the network between the hosts.")
