"""Lays out a hang report from the ranks' snapshots. Pure: no store, no torch."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ..core import text
from .post import Message

FIX = (
    "start with the ranks that are absent or silent. If ranks wait for each other, give their collectives one order, "
    "and let one side of each send and recv go first."
)


def call_key(wait: Message) -> str:
    return f"{wait['channel']}/{wait['position']}"


def describe(wait: Message) -> str:
    number = "" if wait["position"] is None else f" #{wait['position'] + 1}"
    return f"{wait['call']}{number} {wait['label']}".strip()


def _is_behind(snapshot: Message, wait: Message) -> bool:
    if any(call_key(each) == call_key(wait) for each in snapshot["waits"]):
        return False
    return wait["position"] is None or bool(snapshot["positions"].get(wait["channel"], 0) <= wait["position"])


def lay_out(snapshots: Mapping[int, Message], cards: Mapping[int, Message], world: int) -> list[str]:
    """Its length does not grow with the number of ranks."""
    calls: dict[tuple[str, ...], list[tuple[int, Message]]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        for wait in snapshot["waits"]:
            calls.setdefault((call_key(wait), wait["call"], wait["label"]), []).append((rank, wait))

    needed: set[int] = set()
    lines: list[str] = []
    others: list[str] = []  # that lack no rank, such as the other parts of a batch
    for waiters in sorted(calls.values(), key=lambda each: -len(each)):
        wait = waiters[0][1]
        members = [
            rank for rank in text.unpack(wait["members"]) if rank not in snapshots or _is_behind(snapshots[rank], wait)
        ]
        needed.update(members)
        # Of a rank without pghardening we can't tell whether it has arrived.
        missing = [rank for rank in members if rank in cards]
        variants = list(dict.fromkeys(each["text"] for _, each in waiters))
        details = [
            " or ".join(variants[:2]),
            *sorted({each["site"] for _, each in waiters})[:2],
            wait["note"],
        ]
        who = text.ranks(rank for rank, _ in waiters)
        verb = "waits" if len({rank for rank, _ in waiters}) == 1 else "wait"
        whom = f" for {text.ranks(missing)}" if missing else ""
        line = "  ".join(filter(None, [f"  {who} {verb}{whom} in {describe(wait)}", *details]))
        (lines if members else others).append(line)
    lines = text.capped(lines + others, 6, "calls")

    absent = {rank: snapshots[rank] for rank in sorted(needed) if rank in snapshots and not snapshots[rank]["waits"]}
    if needed and not absent and needed <= set(snapshots):
        lines.append("  Each rank that is waited for is waiting too, as in a deadlock.")
    return lines + _stacks(absent) + _unheard([rank for rank in range(world) if rank not in snapshots], needed, cards)


def _stacks(absent: Mapping[int, Message]) -> list[str]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, snapshot in absent.items():
        alike.setdefault((*snapshot["stack"], *snapshot["notes"]), []).append(rank)
    ordered = sorted(alike.items(), key=lambda each: -len(each[1]))
    lines = []
    for stack, ranks in ordered[:3]:
        lines += [f"  {text.ranks(ranks)} {_be(ranks)} absent, at:", *(f"    {frame}" for frame in stack)]
    rest = [rank for _, ranks in ordered[3:] for rank in ranks]
    return lines + ([f"  {text.ranks(rest)} {_be(rest)} absent too, at other places"] if rest else [])


def _unheard(ranks: Sequence[int], needed: set[int], cards: Mapping[int, Message]) -> list[str]:
    reasons: dict[str, list[int]] = {}
    for rank in ranks:
        if rank in cards and "left" not in cards[rank]:
            reasons.setdefault("did not answer: dead or frozen", []).append(rank)
        elif rank in needed:
            reason = cards.get(rank, {}).get("left", "can't be asked: pghardening is off there")
            reasons.setdefault(reason, []).append(rank)
    return [f"  {text.ranks(same)} {reason}" for reason, same in reasons.items()]


def _be(ranks: Sequence[Any]) -> str:
    return "is" if len(ranks) == 1 else "are"
