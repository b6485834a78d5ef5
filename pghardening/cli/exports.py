"""Puts what `inspect` has found into the formats of Prometheus and of Perfetto."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from ..peers.analysis.places import STATES, Place
from ..peers.records.calls import RecentCall

_METRICS = {
    "jobs": ("gauge", "The jobs that have answered."),
    "rank_state": ("gauge", "1 for the state that the rank is in."),
    "idle_seconds": ("gauge", "The time since the rank's last call."),
    "step_seconds": ("gauge", "The rank's recent step time."),
    "step_share": ("gauge", "The share of a step that an activity takes."),
    "findings_total": ("counter", "The findings that the rank has reported."),
}


def prometheus(jobs: Mapping[str, Sequence[Place]]) -> str:
    """`jobs` is by the store's address."""
    samples: dict[str, list[str]] = {name: [] for name in _METRICS}
    samples["jobs"].append(f" {len(jobs)}")
    for address, places in jobs.items():
        for place in places:
            for name, labels, value in _samples(place):
                labels = {"store": address, "rank": str(place.rank), "host": place.host or "", **labels}
                samples[name].append(f"{{{_labels(labels)}}} {value}")
    lines = []
    for name, (kind, meaning) in _METRICS.items():
        lines += [f"# HELP pghardening_{name} {meaning}", f"# TYPE pghardening_{name} {kind}"]
        lines += [f"pghardening_{name}{each}" for each in samples[name]]
    return "\n".join(lines)


def _samples(place: Place) -> Iterator[tuple[str, dict[str, str], float]]:
    for state in STATES:
        yield "rank_state", {"state": state}, int(place.state == state)
    if place.idle_seconds is not None:
        yield "idle_seconds", {}, float(place.idle_seconds)
    for name, value in place.metrics.items():
        if name == "step_seconds":
            yield name, {}, float(value)
        elif name.endswith("_share"):
            yield "step_share", {"activity": name.rpartition("_")[0]}, float(value)
    for patch, count in place.findings.items():
        yield "findings_total", {"patch": patch}, int(count)


def _labels(labels: Mapping[str, str]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    return ",".join(f'{name}="{value.translate(escapes)}"' for name, value in labels.items())


def trace(calls: Mapping[int, Sequence[RecentCall]], hosts: Mapping[int, str | None]) -> dict[str, Any]:
    """Returns Chrome's trace format. Each rank has a track for each group, and `calls` is by rank.

    A call's slice begins at its launch, and lasts until the last rank has launched it, or this rank its next call.
    """
    last: dict[tuple[str, int], tuple[float, int]] = {}  # by channel and position: the latest launch, and its rank
    for rank, own in calls.items():
        for call in own:
            key = call.channel, call.position
            last[key] = max(last.get(key, (0, 0)), (call.time, rank))
    start = min((own[0].time for own in calls.values()), default=0)
    events = []
    for rank, own in sorted(calls.items()):
        events.append(_metadata("process_name", rank, 0, f"rank {rank} ({hosts.get(rank)})"))
        for track, channel in enumerate(dict.fromkeys(each.channel for each in own), start=1):
            on_it = [each for each in own if each.channel == channel]
            events.append(_metadata("thread_name", rank, track, on_it[0].title.split(" ", 3)[-1]))
            for call, next_time in zip(on_it, [*(each.time for each in on_it[1:]), float("inf")]):
                last_time, last_rank = last[channel, call.position]
                begin = round((call.time - start) * 1e6)
                end = round((min(last_time, next_time) - start) * 1e6)
                details = {"call": call.title, "arguments": call.arguments, "line": call.site, "step": call.step}
                event = {"ph": "X", "name": call.name, "ts": begin, "dur": max(1, end - begin)}
                events.append({**event, **_ids(rank, track), "args": {**details, "last rank": last_rank}})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _ids(rank: int, track: int) -> dict[str, int]:
    """Perfetto keeps 0 for the kernel's idle task, and wants no thread id in two processes."""
    return {"pid": rank + 1, "tid": (rank + 1) * 1024 + track}


def _metadata(kind: str, rank: int, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, **_ids(rank, track), "args": {"name": name}}
