"""`pghardening report DIR`."""

from __future__ import annotations

import json
import os
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core import reports, text
from ..peers.analysis.deaths import RUNNING, SILENCE
from ..peers.records.last_states import SUFFIX
from . import last_states

_CAUSE, _DEATH, _FAILED_WAIT, _STALL, _STOP, _NO_ENDING = range(6)
_PRECEDENCES = {
    **dict.fromkeys(("kill", "failure", "mismatch", "start"), _CAUSE),
    **dict.fromkeys(("death", SILENCE), _DEATH),
    **dict.fromkeys(("timeout", "loss"), _FAILED_WAIT),
    "stall": _STALL,
    "stop": _STOP,
}
_FIELDS: dict[str, Any] = {"run": str, "kind": str, "text": str, "time": (int, float), "suspects": list}
_LARGEST_FILE = 1 << 24


def _read(path: Path) -> dict[str, Any]:
    """Returns the finding in a report file, or raises a ValueError that says why the file holds none."""
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
        raise ValueError("not a finding")
    try:
        finding = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError("not JSON, or half written") from None
    if not isinstance(finding, dict) or not isinstance(finding.get("version"), int):
        raise ValueError("not a finding")
    if finding["version"] > reports.VERSION:
        raise ValueError(f"of version {finding['version']}, which needs a later pghardening")
    is_whole = all(isinstance(finding.get(name), kind) for name, kind in _FIELDS.items())
    if (
        not is_whole
        or not 0 <= finding["time"] < 1e11
        or not all(isinstance(each, dict) for each in finding["suspects"])
    ):
        raise ValueError("not a finding")
    return finding


def _precedence(finding: dict[str, Any]) -> int:
    """Ranks a finding as a candidate for the first cause; the lowest number wins.

    The kind counts before the time, since peers may notice a death before or after the launcher reports its cause.
    """
    kind = finding["kind"]
    if kind in ("kill", SILENCE) and not finding["suspects"]:  # such as by a watchdog, after a hang
        return _STOP
    return _PRECEDENCES.get(kind, _NO_ENDING)


def _first_cause(findings: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the finding that best explains the job's end, if any.

    A stall counts only if it never ended: it then explains a job that was stopped from outside.
    """
    open_stalls = sum((each["kind"] == "stall") - (each["kind"] == "recovery") for each in findings)
    endings = [each for each in findings if _precedence(each) not in (_STALL, _NO_ENDING)]
    if any(each["kind"] == "kill" for each in findings):  # the launcher has seen the signal
        endings = [each for each in endings if each["kind"] != SILENCE]
    stalls = [each for each in findings if each["kind"] == "stall"][-1:] * (open_stalls > 0)
    return min(endings + stalls, key=_precedence, default=None)


def _summary(run: str, findings: list[dict[str, Any]]) -> dict[str, Any]:
    """Summarises a run. Its command and start come from a rank's finding if possible, rather than the launcher's.

    Older report files lack these fields.
    """
    known = [each for each in findings if isinstance(each.get("started"), (int, float)) and 0 <= each["started"] < 1e11]
    best = min(known, key=lambda each: each["kind"] in ("kill", "stop"), default={})
    return {
        "run": run,
        "command": best.get("command"),
        "job": best.get("job"),
        "started": best.get("started"),
        "is_running": any(each["kind"] == RUNNING for each in findings),
        "first_cause": _first_cause(findings),
        "findings": findings,
    }


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _quotes(failure: dict[str, Any], finding: dict[str, Any]) -> bool:
    """Whether `failure` quotes the first line of `finding`. A rank that dies of one of our errors leaves both."""
    headline = finding["text"].partition("]: ")[2].partition("\n")[0]
    return failure["kind"] == "failure" and finding["kind"] == "error" and f": {headline}\n" in failure["text"]


def _tell(summary: dict[str, Any]) -> None:
    findings = summary["findings"]
    first = summary["first_cause"]
    what = f"A run of {summary['command']}" if summary["command"] else "A run"
    if summary["job"]:
        what += f" in job {summary['job']}"
    when = f"started {_moment(summary['started'])}" if summary["started"] else f"seen {_moment(findings[0]['time'])}"
    print(text.printable(f"== {what}, {when} ({summary['run']})"))
    for finding in sorted(findings, key=lambda each: each is not first):
        is_later = first and finding["time"] >= first["time"] - 5 * (_precedence(finding) < _STALL)
        title = "First cause" if finding is first else "Then" if is_later else "Earlier" if first else "Finding"
        lines = finding["text"].split("\n")
        if first and _quotes(first, finding):
            title = "Its details"
            lines = [line for line in lines[1:] if line.startswith(" ")]
            if not lines:
                continue
        print(f"\n{title}: {text.printable(finding['kind'])}, at {_moment(finding['time'])}")
        for line in lines:
            print(f"  {' ' * (len(line) - len(line.lstrip(' ')))}{text.printable(line, 2000)}")
        suspects = [
            f"rank {each.get('rank')} on {each.get('host') or 'an unknown host'}" for each in finding["suspects"]
        ]
        if suspects:
            print(f"  Suspects: {text.printable(', '.join(suspects), 600)}")


def _read_all(paths: list[Path]) -> list[dict[str, Any]]:
    findings = []
    states = []
    for path in paths:
        try:
            if path.suffix == SUFFIX:
                states.append(last_states.read(path))
            else:
                findings.append(_read(path))
        except (ValueError, OSError) as reason:
            print(f"pghardening report: skipped {text.printable(path.name)}: {reason}", file=sys.stderr)
    return findings + last_states.findings(states, {each["run"] for each in findings})


def show(folder: str, as_json: bool) -> int:
    runs: dict[str, list[dict[str, Any]]] = {}
    try:
        paths = sorted(Path(os.path.expanduser(folder)).iterdir())
    except OSError as error:
        print(f"pghardening report: {folder}: {error.strerror}. A job makes it when it starts.", file=sys.stderr)
        return 1
    for finding in sorted(_read_all(paths), key=lambda each: each["time"]):
        runs.setdefault(finding["run"], []).append(finding)
    summaries = [_summary(*each) for each in sorted(runs.items(), key=lambda each: -each[1][-1]["time"])]
    if as_json:
        print(json.dumps({"runs": summaries}, indent=1))
        return 0
    newest = "Runs with findings, the newest first. A healthy run leaves none, so the job may have run since."
    print(newest if runs else "No findings.")
    for summary in summaries:
        print()
        _tell(summary)
    return 0
