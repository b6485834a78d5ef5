"""`pghardening inspect HOST:PORT`."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from itertools import accumulate
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from ..core import text
from ..ranks.io import outside
from ..ranks.io.driver import Driver
from ..ranks.protocol import questions, records, waiting
from ..ranks.protocol.actions import Procedure, StoreDown, delete, read
from ..ranks.protocol.meeting import ROLL
from ..ranks.protocol.state import RankState

_ASKING_SECONDS, _MOST_SECONDS = 2.0, 4.5
_MOST_GROUPS = 12
_WATCHING_SECONDS = 2.0
_BAR = 20  # characters
_SHARES = {
    "work_share": ("#", "own work"),
    "loader_share": ("L", "loader"),
    "gc_share": ("G", "garbage collection"),
    "peers_share": (".", "waiting for peers"),
}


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


def _place(rank: int, snapshot: records.Snapshot | None, job: RankState, wait: waiting.Wait | None) -> dict[str, Any]:
    status = snapshot.status if snapshot else job.peers.get(rank)
    place: dict[str, Any] = {
        "rank": rank,
        "host": None,
        "pid": None,
        "last_call": None,
        "state": "unknown",
        "call": None,
    }
    place.update(stack=[], notes=[], idle_seconds=None, metrics={})
    if status:
        place.update(host=status.process.host, pid=status.process.pid, last_call=status.last)
        place.update(state="left" if status.left else "no answer", notes=[status.left] * bool(status.left))
    if snapshot:
        place.update(
            state="waiting" if wait else "moving" if snapshot.is_busy else "outside any call",
            call="  ".join(filter(None, [wait.call.title, *wait.details])) if wait else None,
            stack=[snapshot.observed.place] if snapshot.is_busy else snapshot.observed.stack,
            notes=snapshot.observed.notes,
            idle_seconds=round(snapshot.idle_seconds, 1),
            metrics=snapshot.observed.metrics,
        )
    return place


def _delete(keys: set[str]) -> Procedure[None]:
    yield list(map(delete, keys))


def _ask(job: RankState, driver: Driver) -> list[dict[str, Any]]:
    present = driver.run(job.present(range(job.world)))
    snapshots = driver.run(questions.ask(job, present, records.AskSnapshot(), _ASKING_SECONDS))
    driver.run(_delete(job.own_keys))
    waits = {rank: wait for wait in reversed(waiting.find_waits(snapshots, job.peers)) for rank in wait.ranks}
    return [_place(rank, snapshots.get(rank), job, waits.get(rank)) for rank in range(job.world)]


def fold(places: list[dict[str, Any]]) -> list[str]:
    """Ranks that are alike share their lines, and the fewest come first."""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for place in places:
        words = {
            "waiting": f"waiting in {place['call']}",
            "no answer": f"no answer (dead, or waiting in compiled code); last known to reach {place['last_call']}",
            "unknown": "not known: not started, or without pghardening",
        }.get(place["state"], place["state"])
        stack = place["stack"] if place["state"] != "waiting" else []
        alike.setdefault((words, *stack, *place["notes"]), []).append(place)
    lines = []
    groups = sorted(alike.items(), key=lambda each: len(each[1]))
    for (words, *details), same in groups[: _MOST_GROUPS - 1] + groups[_MOST_GROUPS - 1 :][-1:]:
        idle = [each["idle_seconds"] for each in same if each["idle_seconds"] is not None]
        named = text.ranks_on_hosts([each["rank"] for each in same], [each["host"] for each in same if each["host"]])
        lines.append(text.printable(f"{named}: {words}{f'; last moved {min(idle):.0f} s ago' if idle else ''}", 600))
        lines += [f"    {text.printable(each, 400)}" for each in details]
    return lines + [f"... and {len(groups) - _MOST_GROUPS} more kinds, which --json has"] * (len(groups) > _MOST_GROUPS)


def pace(places: list[dict[str, Any]]) -> list[str]:
    """Ranks whose shares differ by little have one line. Those that wait least hold the others up, and come first."""
    measured = sorted((each for each in places if each["metrics"]), key=lambda each: each["metrics"]["peers_share"])
    sets: list[list[dict[str, Any]]] = []
    for place in measured:
        like = (each for each in sets if all(abs(each[0]["metrics"][s] - place["metrics"][s]) < 0.07 for s in _SHARES))
        same = next(like, None)
        sets.append([place]) if same is None else same.append(place)
    lines = []
    for same in sets:
        mean = {name: fmean(each["metrics"][name] for each in same) for name in ("step_seconds", *_SHARES)}
        ends = [round(_BAR * each) for each in accumulate(mean[name] for name in _SHARES)]
        bar = "".join(sign * (end - start) for (sign, _), start, end in zip(_SHARES.values(), [0, *ends], ends))
        shares = ", ".join(f"{word} {mean[name]:.0%}" for name, (_, word) in _SHARES.items() if mean[name] >= 0.005)
        named = text.ranks_on_hosts([each["rank"] for each in same], [each["host"] for each in same])
        lines.append(text.printable(f"{mean['step_seconds'] * 1000:.0f} ms [{bar}] {named}: {shares}", 600))
    key = ", ".join(f"{sign} {word}" for sign, word in _SHARES.values())
    return (
        ["", f"A step ({key}):", *text.capped([f"  {each}" for each in lines], _MOST_GROUPS, "sets")] if lines else []
    )


def _no_job(address: tuple[str, int]) -> _Refusal:
    roll = records.decode(ROLL, outside.connect(address, ROLL).request([read("call")])[0], records.Roll)
    if roll and roll.absentees:
        lines = "\n  ".join(map(text.printable, roll.absentees.problem.splitlines()))
        return _Refusal(f"the job has not got through init_process_group: {lines}")
    return _Refusal("the store answers, but no job on it runs with pghardening on rank 0")


def _give_up(*_: object) -> None:
    raise _Refusal(f"no answer within {_MOST_SECONDS} s")


def watch(typed: str | None, as_json: bool) -> int:
    """Until the job ends, or Ctrl-C."""
    try:
        status = show(typed, as_json, is_update=True)
        while not status:
            sys.stdout.flush()
            time.sleep(_WATCHING_SECONDS)
            if show(typed, as_json, is_update=True):
                break
    except KeyboardInterrupt:
        return 0
    return status


def show(typed: str | None, as_json: bool, is_update: bool = False) -> int:
    signal.signal(signal.SIGALRM, _give_up)
    signal.setitimer(signal.ITIMER_REAL, _MOST_SECONDS)
    where = ""
    try:
        address = _address(typed)
        where = f"{address[0]}:{address[1]}: "
        job = outside.find_job(address)
        if not job:
            raise _no_job(address)
        try:
            places = _ask(*job)
        finally:
            job[1].stop()
    except (_Refusal, StoreDown) as reason:
        hint = ". Is that the address of a live job's TCPStore?" if isinstance(reason, StoreDown) else ""
        print(f"pghardening inspect: {where}{reason}{hint}", file=sys.stderr)
        return 1 if where else 2
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    if as_json:
        print(json.dumps({"world_size": len(places), "ranks": places}, indent=None if is_update else 1))
    else:
        clear = "\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n"
        print(clear * is_update + "\n".join([*fold(places), *pace(places)]))
    return 0
