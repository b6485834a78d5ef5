"""Says who has not come to the meeting at start-up, and who contradicts the others."""

from __future__ import annotations

from typing import Mapping

from ...core import text
from ...core.finding import Finding
from .records import Process


def find(seats: Mapping[tuple[int, int], Process], is_host_silent: bool) -> tuple[Finding, bool]:
    """Returns a finding on who is absent or at odds with the others, and whether the ranks contradict each other.

    `seats` holds the processes that have signed the roll, by rank and seat. `is_host_silent` says that rank 0 hosts
    the store, and can't sign while it waits for the others. It is then named only if they have all come.
    """
    by_world: dict[int, list[int]] = {}
    for (rank, _), each in sorted(seats.items()):
        by_world.setdefault(each.world, []).append(rank)
    usual = max(by_world, key=lambda world: len(by_world[world]), default=0)
    missing = [rank for rank in range(usual) if (rank, 0) not in seats]
    if is_host_silent and len(missing) > 1:
        missing = [rank for rank in missing if rank]
    twice = sorted(rank for rank, seat in seats if seat)
    odd = [rank for world, ranks in by_world.items() if world != usual for rank in ranks]

    def signer(rank: int, seat: int = 0) -> str:
        return f"{seats[rank, seat].host} (pid {seats[rank, seat].pid})"

    lines = [
        f"  rank {rank} is taken twice: by {signer(rank)} and by {signer(rank, 1)}"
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
    hosts = {str(rank): seats[rank, 0].host for rank in suspects[:64] if (rank, 0) in seats}
    finding = Finding("\n".join([cause, *lines]), fix, identity=cause, suspects=suspects[:64], hosts=hosts)
    return finding, bool(twice or odd)
