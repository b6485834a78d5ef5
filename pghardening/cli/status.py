"""`pghardening status`."""

from __future__ import annotations

import json
import os
import sys

from .. import status
from ..core import settings
from ..core.patch import Harm, Status, load_patches
from . import libraries


def _sections(records: list[Status]) -> dict[str, list[Status]]:
    """The faults that this environment has come first, and the worst of those."""
    patches, titles = load_patches(), [f"This environment has these faults: {harm.value}" for harm in Harm]
    others = {"failed": "Could not be patched", "off": "Turned off", "not needed": "Not in these releases"}
    sections: dict[str, list[Status]] = {title: [] for title in (*titles, *others.values(), "Not installed")}
    for record in sorted(records, key=lambda each: patches[each.name].folder):
        own = titles[list(Harm).index(patches[record.name].harm)]
        sections[own if record.state == "active" else others.get(record.state, "Not installed")].append(record)
    return {title: listed for title, listed in sections.items() if listed}


def show(as_json: bool) -> int:
    patches = load_patches()
    missing = {each.name: libraries.load(patches[each.name]) for each in status() if each.state != "off"}
    records = status()
    for record in records:
        record.update(folder=patches[record.name].folder, harm=patches[record.name].harm.value)
        if missing.get(record.name) and record.state == "waiting":
            record["state"] = "failed" if libraries.is_installed(patches[record.name]) else "waiting"
            record["reason"] = "; ".join(filter(None, [missing[record.name], patches[record.name].proviso]))
    versions = libraries.versions()
    if as_json:
        print(json.dumps({"versions": versions, "patches": records}, indent=2))
        return 0
    print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    for title, listed in _sections(records).items():
        print(f"\n{title}")
        for record in listed:
            name = f"{patches[record.name].folder}/{record.name}"
            print(f"  {name:<40}{record.mode:<8}{record.state:<12}{record.reason}".rstrip())
    if not os.environ.get(settings.MASTER, "").strip():
        hint = f"Jobs get these with {settings.MASTER}=1, which is not set here, or if they import pghardening."
        print(hint, file=sys.stderr)
    return 0
