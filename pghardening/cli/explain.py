"""`pghardening explain PATCH`."""

from __future__ import annotations

import textwrap

from ..core.patch import Patch, load_patches
from ..core.settings import toggle


def facts(patch: Patch) -> dict[str, str]:
    return {
        "Harm": f"{patch.harm.value.capitalize()}.",
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        "The patch": patch.remedy,
        "Affected": patch.affected,
        "Upstream": patch.link,
        "Turn off": f"{toggle(patch.name)}=off",
    }


def show(name: str) -> int:
    print(name)
    for label, fact in facts(load_patches()[name]).items():
        indents = f"  {label + ':':<11}", " " * 13
        wrapper = textwrap.TextWrapper(100, *indents, break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(fact))
    return 0
