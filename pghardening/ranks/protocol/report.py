"""Lays out a hang report from the ranks' snapshots. Its length does not grow with the number of ranks."""

from __future__ import annotations

from typing import Iterable, Mapping, NamedTuple, Sequence

from ...core import text
from .actions import Message

LOST, LATE = "lost a connection", "timed out"
STILL_SECONDS = 1.0  # a rank that has launched anything more recently is getting on
_MOST_SUSPECTS = 64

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
    call: Message
    ranks: list[int]
    missing: list[int]
    details: list[str]


def _missing(call: Message, snapshots: Mapping[int, Message], states: Mapping[int, Message]) -> list[int]:
    """The members that are not known to have made the call."""

    def has_made(rank: int) -> bool:
        if call["position"] is None:
            return any(each["title"] == call["title"] for each in snapshots.get(rank, {}).get("calls", ()))
        if rank in snapshots:
            return bool(snapshots[rank]["positions"].get(call["channel"], 0) > call["position"])
        published = states.get(rank, {}).get("channels", {}).get(call["channel"], {})
        # A rank that has died may have launched the call, and will still never finish it.
        return "left" in states.get(rank, ()) and published.get("position", 0) > call["position"] + call["is_blocked"]

    return [rank for rank in text.unpack(call["members"]) if not has_made(rank)]


def find_waits(snapshots: Mapping[int, Message], states: Mapping[int, Message]) -> list[Wait]:
    """For each channel, the earliest call that some ranks have been waiting for, and those ranks."""
    lacking: dict[tuple[str, int | None, bool], tuple[list[int], bool]] = {}
    by_channel: dict[str, list[tuple[int, Message, list[int]]]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        for call in snapshot["calls"]:
            channel = call["channel"] or call["title"]
            key = channel, call["position"], call["is_blocked"]
            if key not in lacking:
                missing = _missing(call, snapshots, states)
                lacking[key] = missing, any(each in snapshots for each in missing)
            missing, is_certain = lacking[key]
            is_old = call["seconds"] >= STILL_SECONDS / 2 or (snapshot["has_failed"] and call["is_last"])
            # Whether a rank that gives no answer has made the call is unknown, so only the last one counts.
            is_lacking = is_certain or (
                call["is_last"] and any(each in states or snapshot["has_failed"] for each in missing)
            )
            if (call["is_blocked"] and (is_old or snapshot["has_failed"])) or (is_old and is_lacking):
                by_channel.setdefault(channel, []).append((rank, call, missing))
    waits = []
    for waiters in by_channel.values():
        _, first, missing = min(waiters, key=lambda each: (not each[2], each[1]["position"] or 0))
        same = [call for _, call, _ in waiters if call["position"] == first["position"]]
        titles = " and ".join(list(dict.fromkeys(call["title"] for call in same))[:2])
        texts, sites, notes = (list(dict.fromkeys(each))[:2] for each in zip(*(call["details"] for call in same)))
        ranks = sorted({rank for rank, _, _ in waiters} - set(missing))
        waits.append(Wait({**first, "title": titles}, ranks, missing, [" or ".join(texts), *sites, *notes]))
    return sorted(waits, key=lambda wait: (not wait.missing, -len(wait.ranks)))


def _deadlocked(waits: Sequence[Wait], snapshots: Mapping[int, Message]) -> set[int]:
    """The ranks that stand still, and wait for a rank of which that is true as well."""
    stuck = {rank for rank, snapshot in snapshots.items() if snapshot["idle"] >= STILL_SECONDS}
    while True:
        # A receive from any rank is held up only if all are.
        holding = [
            wait
            for wait in waits
            if wait.call["holds_up"] and wait.missing
            if (all if wait.call["position"] is None else any)(rank in stuck for rank in wait.missing)
        ]
        remaining = stuck.intersection(rank for wait in holding for rank in wait.ranks)
        if remaining == stuck:
            return stuck
        stuck = remaining


def _wait_lines(waits: Sequence[Wait], states: Mapping[int, Message]) -> list[str]:
    lines = []
    for wait in waits:
        missing = [rank for rank in wait.missing if rank in states]  # of the others we can't tell
        verb, whom = "waits" if len(wait.ranks) == 1 else "wait", f" for {text.ranks(missing)}" if missing else ""
        head = f"  {text.ranks(wait.ranks)} {verb}{whom} in {wait.call['title']}"
        lines.append("  ".join(filter(None, [head, *wait.details])))
    return text.capped(lines, 6, "calls")


def lay_out(snapshots: Mapping[int, Message], states: Mapping[int, Message], world: int, failure: str) -> Message:
    """The lines, the cause for the first line, the fix, and the suspects. No lines if no rank waits."""
    waits = find_waits(snapshots, states)
    needed = {rank for wait in waits for rank in wait.missing}
    deadlocked = _deadlocked(waits, snapshots)
    waiting = {rank for wait in waits if wait.call["holds_up"] or wait.missing for rank in wait.ranks}
    absent = sorted(needed & set(snapshots) - waiting) or sorted(needed & set(snapshots) - deadlocked)
    unheard = [rank for rank in range(world) if rank not in snapshots]
    dead = [rank for rank in unheard if rank in states and "left" not in states[rank]]
    left = [rank for rank in unheard if rank in needed and "left" in states.get(rank, ())]
    unknown = [rank for rank in unheard if rank in needed and rank not in states]

    lines = _wait_lines(waits, states)
    if deadlocked:
        lines.append(f"  {text.ranks(deadlocked)} wait for each other and none has moved: a deadlock.")
    lines += _stacks({rank: snapshots[rank] for rank in absent}, states)
    lines += _dead_lines(dead, snapshots, states)
    for how in list(dict.fromkeys(states[rank]["left"] for rank in left))[:3]:
        alike = [rank for rank in left if states[rank]["left"] == how]
        lines.append(f"  {named(alike, states)} {how if len(alike) == 1 else how.replace('has', 'have', 1)}")
    if unknown:
        lines.append(
            f"  {text.ranks(unknown)} can't be asked: not started, of another world size, or without pghardening"
        )
        lines += next((each["remarks"] for each in snapshots.values() if each.get("remarks")), [])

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
    return {
        "lines": lines if waits or (failure and suspects) else [],
        "cause": cause and f": {cause.format(text.ranks(suspects))}",
        "fix": fix.format(text.ranks(suspects)),
        "ranks": text.runs(sorted({*suspects, *(rank for wait in waits for rank in wait.ranks)})),
        "suspects": suspects[:_MOST_SUSPECTS],
        "has_deaths": bool(dead),
        "covered": [[wait.call["channel"], wait.call["position"]] for wait in waits],
    }


def without_store(rank: int, snapshot: Message, states: Mapping[int, Message]) -> Message:
    own = [call for call in snapshot["calls"] if call["is_blocked"]] or [c for c in snapshot["calls"] if c["is_last"]]
    lines = _wait_lines([Wait(call, [rank], [], call["details"]) for call in own], {})
    host = named([0], states)
    lines.append(f"  No rank can be asked. The store's host, usually {host} or the launcher, may be dead or frozen.")
    if rank and "last" in states.get(0, ()):
        lines.append(f"  rank 0 was last known to reach {states[0]['last']}")
    outcome = {"lines": lines, "cause": ": the store does not answer", "fix": _STORE_FIX, "has_deaths": False}
    return {**outcome, "ranks": text.runs([rank]), "suspects": [0] if rank else [], "covered": []}


def named(ranks: Iterable[int], states: Mapping[int, Message]) -> str:
    ranks = list(ranks)
    hosts = list(dict.fromkeys(states[rank]["host"] for rank in ranks if "host" in states.get(rank, ())))
    more = f" and {len(hosts) - 3} more hosts" if len(hosts) > 3 else ""
    return f"{text.ranks(ranks)} ({', '.join(hosts[:3])}{more})" if hosts else text.ranks(ranks)


def whereabouts(snapshot: Message) -> tuple[str, ...]:
    """What a rank that waits for nobody is doing, and where. A busy rank's stack is another each moment."""
    if snapshot["is_busy"]:
        return "busy with other calls", snapshot["place"]
    return "absent", *snapshot["stack"], *snapshot["notes"]


def _stacks(absent: Mapping[int, Message], states: Mapping[int, Message]) -> list[str]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, snapshot in absent.items():
        alike.setdefault(whereabouts(snapshot), []).append(rank)
    ordered = sorted(alike.items(), key=lambda each: -len(each[1]))
    lines = []
    for (head, *stack), ranks in ordered[:3]:
        verb = "is" if len(ranks) == 1 else "are"
        lines += [f"  {named(ranks, states)} {verb} {head}, at:", *(f"    {frame}" for frame in stack)]
    rest = [rank for _, ranks in ordered[3:] for rank in ranks]
    return lines + ([f"  absent too, at other places: {text.ranks(rest)}"] if rest else [])


def _dead_lines(dead: Sequence[int], snapshots: Mapping[int, Message], states: Mapping[int, Message]) -> list[str]:
    if not dead:
        return []
    first = states[dead[0]]
    lines = [f"  {named(dead, states)} did not answer: dead or frozen"]
    if "last" in first:
        lines.append(f"    rank {dead[0]} was last known to reach {first['last']}")
    kills = max((each.get("oom_kills", 0) for each in snapshots.values() if each["host"] == first["host"]), default=0)
    if kills:
        lines.append(f"    the kernel of {first['host']} has killed {kills} for memory since this job began")
    return lines
