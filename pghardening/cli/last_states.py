"""Turns the ranks' last states in a report folder into one finding for each run."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any, Container, Sequence

from ..core import host, reports
from ..peers.analysis import deaths
from ..peers.records import last_states
from ..peers.records.last_states import LastState, Stored

_PATCH = "last_state"


def read(path: Path) -> Stored:
    """Raises a ValueError that says why the file holds no state."""
    if not path.is_file():
        raise ValueError("not a last state")
    with path.open("rb") as file:
        return last_states.unpack(file.read(last_states.FILE_BYTES))


def findings(files: Sequence[Stored], told: Container[str]) -> list[dict[str, Any]]:
    """Returns them with the fields of report files. `told` are the runs that have other findings."""
    runs: dict[str, list[Stored]] = {}
    for file in sorted(files, key=lambda each: each.state.rank):
        runs.setdefault(file.state.run, []).append(file)
    found = [_finding(own, run in told) for run, own in runs.items()]
    return [each for each in found if each]


def _finding(files: list[Stored], has_findings: bool) -> dict[str, Any] | None:
    states = [each.state for each in files]
    run = deaths.Run(files, _alive(states), time.time())
    found = deaths.explain(run, has_findings)
    if not found:
        return None
    fix = f"\nFix: {found.fix}" if found.fix else ""
    return {
        **reports.fields(_PATCH, found.kind, f"pghardening[{_PATCH}]: {found.problem}{fix}", found),
        "run": states[0].run,
        "command": states[0].command,
        "job": states[0].job,
        "started": states[0].started,
        "time": max(each.time for each in run.first() or states),
        "hosts": found.hosts,  # without this process's own
    }


def _alive(states: Sequence[LastState]) -> dict[int, bool]:
    """Looks up the processes of this host."""
    space = host.pid_space()
    alive = {}
    for state in states:
        process = state.snapshot.status.process
        if space and process.pid_space == space:
            alive[state.rank] = host.is_alive(process.pid, state.start_ticks)
    return alive
