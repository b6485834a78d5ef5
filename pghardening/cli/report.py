"""`pghardening report DIR`."""

from __future__ import annotations

import json
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from ..core import reports, text

_CAUSES = "kill", "failure", "mismatch", "start", "death"  # where a job's end begins
_FAILED_WAITS = "timeout", "loss"
_FIELDS: dict[str, Any] = {"run": str, "kind": str, "text": str, "time": (int, float), "suspects": list}
_LARGEST_FILE = 1 << 24


def _read(path: Path) -> dict[str, Any]:
    """Raises a ValueError that says why the file is no finding."""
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


def _tell(findings: list[dict[str, Any]]) -> None:
    """Peers notice a death before or after the launcher says what it was, so the kind counts before the time."""

    def precedence(finding: dict[str, Any]) -> int:
        kind = finding["kind"]
        return 0 if kind in _CAUSES[:4] else 1 if kind == "death" else 2 if kind in _FAILED_WAITS else 3

    # A stall that never ended is the story of a job that was killed from outside.
    open_stalls = sum((each["kind"] == "stall") - (each["kind"] == "recovery") for each in findings)
    endings = [each for each in findings if precedence(each) < 3]
    stalls = [each for each in findings if each["kind"] == "stall"][-1:] * (open_stalls > 0)
    first = min(endings or stalls, key=precedence, default=None)
    for finding in sorted(findings, key=lambda each: each is not first):
        is_later = first and finding["time"] >= first["time"] - 5 * (precedence(finding) < 3)
        title = "First cause" if finding is first else "Then" if is_later else "Earlier" if first else "Finding"
        moment = datetime.fromtimestamp(finding["time"], timezone.utc)
        print(f"\n{title}: {text.printable(finding['kind'])}, at {moment:%Y-%m-%d %H:%M:%S} UTC")
        for line in finding["text"].split("\n"):
            print(f"  {' ' * (len(line) - len(line.lstrip(' ')))}{text.printable(line, 2000)}")
        suspects = [
            f"rank {each.get('rank')} on {each.get('host') or 'an unknown host'}" for each in finding["suspects"]
        ]
        if suspects:
            print(f"  Suspects: {text.printable(', '.join(suspects), 600)}")


def show(folder: str) -> int:
    runs: dict[str, list[dict[str, Any]]] = {}
    findings = []
    try:
        paths = sorted(Path(folder).expanduser().iterdir())
    except OSError as error:
        print(f"pghardening report: {folder}: {error.strerror}. A job makes it at its first finding.", file=sys.stderr)
        return 1
    for path in paths:
        try:
            findings.append(_read(path))
        except (ValueError, OSError) as reason:
            print(f"pghardening report: skipped {text.printable(path.name)}: {reason}", file=sys.stderr)
    for finding in sorted(findings, key=lambda each: each["time"]):
        runs.setdefault(finding["run"], []).append(finding)
    for age, (run, story) in enumerate(sorted(runs.items(), key=lambda each: -each[1][-1]["time"])):
        print(f"{chr(10) * bool(age)}== {'An earlier' if age else 'The latest'} run, {text.printable(run)}")
        _tell(story)
    if not runs:
        print("No findings.")
    return 0
