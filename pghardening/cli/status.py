"""`pghardening status`."""

from __future__ import annotations

import json
import os
import sys

from .. import status
from ..core import settings
from ..core.patch import load_patches
from . import libraries


def show(as_json: bool) -> int:
    patches = load_patches()
    missing = {each.name: libraries.load(patches[each.name]) for each in status() if each.state != "off"}
    records = status()
    for record in records:
        if missing.get(record.name) and record.state == "waiting":
            record["state"] = "failed" if libraries.is_installed(patches[record.name]) else "waiting"
            record["reason"] = "; ".join(filter(None, [missing[record.name], patches[record.name].proviso]))
    versions = libraries.versions()
    if as_json:
        print(json.dumps({"versions": versions, "patches": records}, indent=2))
        return 0
    print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    for record in records:
        print(f"{record.name:<20}{record.mode:<8}{record.state:<12}{record.reason}".rstrip())
    if not os.environ.get(settings.MASTER, "").strip():
        hint = f"Jobs get these with {settings.MASTER}=1, which is not set here, or if they import pghardening."
        print(hint, file=sys.stderr)
    return 0
