"""Lays out who waits for whom, in a hang or at start-up. Its length does not grow with the number of ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping, NamedTuple, Sequence

from ...core import text
from ...core.finding import Finding
from .records import HANG, HangReport, OpenCall, Process, Snapshot, Status

LOST, LATE = "lost a connection", "timed out"
STILL_SECONDS = 1.0  # a rank that has launched anything more recently is getting on
_MOST_SUSPECTS = _MOST_COVERED = 64

_ORDER_FIX = "give the ranks' collectives one order, and let one side of each send and recv go first."
_ABSENT_FIX = "see what holds up {} at the place shown: slow work, or a branch or a loop that the others don't share."
_DEAD_FIX = (
    "read the logs of {}, and of the host. A process that dies without a word was most likely killed for memory."
)
_LEFT_FIX = "make {} stay for the same calls as the others. If it left because of an error, that error is the cause."
_UNKNOWN_FIX = "read the log of {}. Give it the same world size and PGHARDENING as the others, to see it here."
_NETWORK_FIX = "every rank has made the call, so look at the network and the devices."
_STORE_FIX = "read the log of rank 0 or the launcher. A process that dies without a word was most likely killed."


class Wait(NamedTuple):
    call: OpenCall
    ranks: list[int]
    missing: list[int]
    details: list[str]


def _missing(call: OpenCall, snapshots: Mapping[int, Snapshot], statuses: Mapping[int, Status]) -> list[int]:
    """The members that are not known to have made the call."""

    def has_made(rank: int) -> bool:
        if call.position is None:
            return rank in snapshots and any(each.title == call.title for each in snapshots[rank].calls)
        status = snapshots[rank].status if rank in snapshots else statuses.get(rank)
        position = status.channels[call.channel].position if status and call.channel in status.channels else 0
        if rank in snapshots:
            return position > call.position
        # A rank that has died may have launched the call, and will still never finish it.
        return bool(status and status.left) and position > call.position + call.is_blocked

    return [rank for rank in text.unpack(call.members) if not has_made(rank)]


def find_waits(snapshots: Mapping[int, Snapshot], statuses: Mapping[int, Status]) -> list[Wait]:
    """For each channel, the earliest call that some ranks have been waiting for, and those ranks."""
    lacking: dict[tuple[str, int | None, bool], tuple[list[int], bool]] = {}
    by_channel: dict[str, list[tuple[int, OpenCall, list[int]]]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        for call in snapshot.calls:
            channel = call.channel or call.title
            key = channel, call.position, call.is_blocked
            if key not in lacking:
                missing = _missing(call, snapshots, statuses)
                lacking[key] = missing, any(each in snapshots for each in missing)
            missing, is_certain = lacking[key]
            is_old = call.seconds >= STILL_SECONDS / 2 or (snapshot.has_failed and call.is_last)
            # Whether a rank that gives no answer has made the call is unknown, so only the last one counts.
            is_lacking = is_certain or (
                call.is_last and any(each in statuses or snapshot.has_failed for each in missing)
            )
            if (call.is_blocked and (is_old or snapshot.has_failed)) or (is_old and is_lacking):
                by_channel.setdefault(channel, []).append((rank, call, missing))
    waits = []
    for waiters in by_channel.values():
        _, first, missing = min(waiters, key=lambda each: (not each[2], each[1].position or 0))
        same = [call for _, call, _ in waiters if call.position == first.position]
        titles = " and ".join(list(dict.fromkeys(call.title for call in same))[:2])
        texts, sites, notes = (list(dict.fromkeys(each))[:2] for each in zip(*(call.details for call in same)))
        ranks = sorted({rank for rank, _, _ in waiters} - set(missing))
        waits.append(Wait(replace(first, title=titles), ranks, missing, [" or ".join(texts), *sites, *notes]))
    return sorted(waits, key=lambda wait: (not wait.missing, -len(wait.ranks)))


def _deadlocked(waits: Sequence[Wait], snapshots: Mapping[int, Snapshot]) -> set[int]:
    """The ranks that stand still, and wait for a rank of which that is true as well."""
    stuck = {rank for rank, snapshot in snapshots.items() if snapshot.idle_seconds >= STILL_SECONDS}
    while True:
        # A receive from any rank is held up only if all are.
        holding = [
            wait
            for wait in waits
            if wait.call.holds_up and wait.missing
            if (all if wait.call.position is None else any)(rank in stuck for rank in wait.missing)
        ]
        remaining = stuck.intersection(rank for wait in holding for rank in wait.ranks)
        if remaining == stuck:
            return stuck
        stuck = remaining


def _wait_lines(waits: Sequence[Wait], statuses: Mapping[int, Status]) -> list[str]:
    lines = []
    for wait in waits:
        missing = [rank for rank in wait.missing if rank in statuses]  # of the others we can't tell
        verb, whom = "waits" if len(wait.ranks) == 1 else "wait", f" for {text.ranks(missing)}" if missing else ""
        head = f"  {text.ranks(wait.ranks)} {verb}{whom} in {wait.call.title}"
        lines.append("  ".join(filter(None, [head, *wait.details])))
    return text.capped(lines, 6, "calls")


def lay_out(snapshots: Mapping[int, Snapshot], published: Mapping[int, Status], world: int, failure: str) -> HangReport:
    """It has no finding if no rank waits."""
    statuses = {**published, **{rank: each.status for rank, each in snapshots.items()}}
    waits = find_waits(snapshots, statuses)
    needed = {rank for wait in waits for rank in wait.missing}
    deadlocked = _deadlocked(waits, snapshots)
    waiting = {rank for wait in waits if wait.call.holds_up or wait.missing for rank in wait.ranks}
    absent = sorted(needed & set(snapshots) - waiting) or sorted(needed & set(snapshots) - deadlocked)
    unheard = [rank for rank in range(world) if rank not in snapshots]
    dead = [rank for rank in unheard if rank in statuses and not statuses[rank].left]
    left = [rank for rank in unheard if rank in needed and rank in statuses and statuses[rank].left]
    unknown = [rank for rank in unheard if rank in needed and rank not in statuses]

    lines = _wait_lines(waits, statuses)
    if deadlocked:
        lines.append(f"  {text.ranks(deadlocked)} wait for each other and none has moved: a deadlock.")
    lines += _stacks({rank: snapshots[rank] for rank in absent}, statuses)
    lines += _dead_lines(dead, snapshots, statuses)
    for how in list(dict.fromkeys(statuses[rank].left for rank in left))[:3]:
        alike = [rank for rank in left if statuses[rank].left == how]
        lines.append(f"  {named(alike, statuses)} {how if len(alike) == 1 else how.replace('has', 'have', 1)}")
    if unknown:
        lines.append(
            f"  {text.ranks(unknown)} can't be asked: not started, of another world size, or without pghardening"
        )
        lines += next((each.observed.absentees for each in snapshots.values() if each.observed.absentees), [])

    is_absent = not deadlocked or not waiting.issuperset(absent)
    causes = [
        (dead, "{} has died" if failure == LOST else "{} is dead or frozen", _DEAD_FIX),
        (left, "{} has left the job", _LEFT_FIX),
        (absent if is_absent else [], "{} has not made the call", _ABSENT_FIX),
        (sorted(deadlocked), "the ranks are in a deadlock", _ORDER_FIX),
        (unknown, "", _UNKNOWN_FIX),
    ]
    suspects, cause, fix = next((each for each in causes if each[0]), ([], "", _NETWORK_FIX))
    cause = cause.replace("{} has", "{} have").replace("{} is", "{} are") if len(suspects) > 1 else cause
    ranks = sorted({*suspects, *(rank for wait in waits for rank in wait.ranks)})
    covered = [[wait.call.channel, wait.call.position] for wait in waits][:_MOST_COVERED]
    problem = [cause and f": {cause.format(text.ranks(suspects))}", *lines]
    finding = _finding(problem, fix.format(text.ranks(suspects)), ranks, suspects, statuses, failure)
    finding.kind, finding.identity = "death" if failure and dead else finding.kind, [problem[0], covered[:1]]
    has_finding = lines and (waits or (failure and suspects))
    return HangReport(finding=finding if has_finding else None, covered=covered, failure=failure)


def _finding(
    lines: list[str], fix: str, ranks: list[int], suspects: list[int], statuses: Mapping[int, Status], failure: str
) -> Finding:
    kind, suspects = {"": "stall", LATE: "timeout", LOST: "loss"}[failure], suspects[:_MOST_SUSPECTS]
    hosts = {str(rank): statuses[rank].process.host for rank in suspects if rank in statuses}
    return Finding("\n".join(lines), fix, kind, HANG, lines[0], text.runs(ranks), suspects, hosts)


def without_store(rank: int, snapshot: Snapshot, statuses: Mapping[int, Status], failure: str) -> HangReport:
    own = [call for call in snapshot.calls if call.is_blocked] or [call for call in snapshot.calls if call.is_last]
    lines = [": the store does not answer", *_wait_lines([Wait(call, [rank], [], call.details) for call in own], {})]
    host = named([0], statuses)
    lines.append(f"  No rank can be asked. The store's host, usually {host} or the launcher, may be dead or frozen.")
    if rank and 0 in statuses:
        lines.append(f"  rank 0 was last known to reach {statuses[0].last}")
    finding = _finding(lines, _STORE_FIX, [rank], [0] if rank else [], statuses, failure)
    return HangReport(finding=finding, failure=failure)


def named(ranks: Iterable[int], statuses: Mapping[int, Status]) -> str:
    ranks = list(ranks)
    return text.ranks_on_hosts(ranks, [statuses[rank].process.host for rank in ranks if rank in statuses])


def whereabouts(snapshot: Snapshot) -> tuple[str, ...]:
    """What a rank that waits for nobody is doing, and where. A busy rank's stack is another each moment."""
    if snapshot.is_busy:
        return "busy with other calls", snapshot.observed.place
    return "absent", *snapshot.observed.stack, *snapshot.observed.notes


def _stacks(absent: Mapping[int, Snapshot], statuses: Mapping[int, Status]) -> list[str]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, snapshot in absent.items():
        alike.setdefault(whereabouts(snapshot), []).append(rank)
    ordered = sorted(alike.items(), key=lambda each: -len(each[1]))
    lines = []
    for (head, *stack), ranks in ordered[:3]:
        verb = "is" if len(ranks) == 1 else "are"
        lines += [f"  {named(ranks, statuses)} {verb} {head}, at:", *(f"    {frame}" for frame in stack)]
    rest = [rank for _, ranks in ordered[3:] for rank in ranks]
    return lines + ([f"  absent too, at other places: {text.ranks(rest)}"] if rest else [])


def _dead_lines(dead: Sequence[int], snapshots: Mapping[int, Snapshot], statuses: Mapping[int, Status]) -> list[str]:
    if not dead:
        return []
    first, host = statuses[dead[0]], statuses[dead[0]].process.host
    lines = [f"  {named(dead, statuses)} did not answer: dead or frozen"]
    lines.append(f"    rank {dead[0]} was last known to reach {first.last}")
    kills = max((each.observed.oom_kills for each in snapshots.values() if each.status.process.host == host), default=0)
    return lines + [f"    the kernel of {host} has killed {kills} for memory since this job began"] * bool(kills)


def absentees(seats: Mapping[tuple[int, int], Process]) -> tuple[Finding, bool]:
    """From who has signed the roll, by rank and seat. With whether the ranks contradict each other."""
    by_world: dict[int, list[int]] = {}
    for (rank, _), each in sorted(seats.items()):
        by_world.setdefault(each.world, []).append(rank)
    usual = max(by_world, key=lambda world: len(by_world[world]), default=0)
    missing = [rank for rank in range(usual) if (rank, 0) not in seats]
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
