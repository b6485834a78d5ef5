"""`pghardening inspect HOST:PORT`."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import Any
from urllib.parse import urlsplit

from ..core import text
from ..ranks.io import visitor
from ..ranks.io.driver import Driver
from ..ranks.protocol import mail, report, roll
from ..ranks.protocol.actions import Message, StoreDown, read

_ASKING_SECONDS, _MOST_SECONDS = 2.0, 4.5
_MOST_GROUPS = 12


class _Refusal(Exception):
    pass


def _address(typed: str | None) -> tuple[str, int]:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if typed is None and not (host and port):
        raise _Refusal("give the job's store as HOST:PORT, or set MASTER_ADDR and MASTER_PORT")
    typed = typed.strip() if typed is not None else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        url = urlsplit(typed if "://" in typed else f"//{typed}")
        if url.hostname and url.port:
            url.hostname.encode("idna")
            return url.hostname, url.port
    except ValueError:
        pass
    raise _Refusal(f"{typed!r} is not HOST:PORT, as in node1:29500")


def _place(rank: int, snapshot: Message | None, state: Message, waits: dict[int, report.Wait]) -> dict[str, Any]:
    known = snapshot or state
    place = {"rank": rank, "host": known.get("host"), "pid": known.get("pid"), "last_call": known.get("last")}
    if not snapshot:
        word = "left" if "left" in state else "no answer" if state else "unknown"
        return {
            **place,
            "state": word,
            "call": None,
            "stack": [],
            "notes": [state["left"]] * (word == "left"),
            "idle_seconds": None,
        }
    wait, is_busy = waits.get(rank), snapshot["is_busy"]
    call = "  ".join(filter(None, [wait.call["title"], *wait.details])) if wait else None
    return {
        **place,
        "state": "waiting" if wait else "moving" if is_busy else "outside any call",
        "call": call,
        "stack": [snapshot["place"]] if is_busy else snapshot["stack"],
        "notes": snapshot["notes"],
        "idle_seconds": round(snapshot["idle"], 1),
    }


def _ask(job: Driver) -> list[dict[str, Any]]:
    node = job.node
    present = job.run(node.present(range(node.world)))
    snapshots = job.run(mail.ask(node, present, {"subject": "snapshot"}, _ASKING_SECONDS))
    waits = {rank: wait for wait in reversed(report.find_waits(snapshots, node.states)) for rank in wait.ranks}
    return [_place(rank, snapshots.get(rank), node.states.get(rank, {}), waits) for rank in range(node.world)]


def fold(places: list[dict[str, Any]]) -> list[str]:
    """Ranks that are alike share their lines, and the fewest come first."""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for place in places:
        words = {
            "waiting": f"waiting in {place['call']}",
            "no answer": f"no answer: dead or frozen, and last known to reach {place['last_call']}",
            "unknown": "not known: not started, or without pghardening",
        }.get(place["state"], place["state"])
        stack = place["stack"] if place["state"] != "waiting" else []
        alike.setdefault((words, *stack, *place["notes"]), []).append(place)
    lines = []
    groups = sorted(alike.items(), key=lambda each: len(each[1]))
    for (words, *details), same in groups[: _MOST_GROUPS - 1] + groups[_MOST_GROUPS - 1 :][-1:]:
        idle = [each["idle_seconds"] for each in same if each["idle_seconds"] is not None]
        named = report.named([each["rank"] for each in same], {each["rank"]: each for each in same if each["host"]})
        lines.append(text.printable(f"{named}: {words}{f'; last moved {min(idle):.0f} s ago' if idle else ''}", 600))
        lines += [f"    {text.printable(each, 400)}" for each in details]
    return lines + [f"... and {len(groups) - _MOST_GROUPS} more kinds, which --json has"] * (len(groups) > _MOST_GROUPS)


def _no_job(address: tuple[str, int]) -> _Refusal:
    driver = visitor.connect(address, roll.RUN)
    summary = (driver.node.decode(*driver.store.request([read("call")])) or {}).get("summary")
    if summary:
        lines = (f"  {text.printable(line)}" for line in summary["lines"])
        return _Refusal("\n".join([f"the job has not got through init_process_group: {summary['cause']}", *lines]))
    return _Refusal("the store answers, but no job on it runs with pghardening on rank 0")


def _give_up(*_: object) -> None:
    raise _Refusal(f"no answer within {_MOST_SECONDS} s")


def show(typed: str | None, as_json: bool) -> int:
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, _MOST_SECONDS)
    where = ""
    try:
        address = _address(typed)
        where = f"{address[0]}:{address[1]}: "
        job = visitor.find_job(address)
        if not job:
            raise _no_job(address)
        places = _ask(job)
    except (_Refusal, StoreDown) as reason:
        hint = ". Is that the address of a live job's TCPStore?" if isinstance(reason, StoreDown) else ""
        print(f"pghardening inspect: {where}{reason}{hint}", file=sys.stderr)
        return 1 if where else 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    print(json.dumps({"world_size": len(places), "ranks": places}, indent=1) if as_json else "\n".join(fold(places)))
    return 0
