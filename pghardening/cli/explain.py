"""`pghardening explain WORD...`."""

from __future__ import annotations

import re
import sys
import textwrap

from ..core.patch import Patch, load_patches
from ..core.settings import nearest, toggle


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


def find(typed: str) -> int:
    patches, name = load_patches(), typed.strip().lower().replace("-", "_").rpartition("/")[2]
    if name in patches:
        return _show(name)
    words = [re.compile(rf"(?<![a-z]){re.escape(word)}", re.I) for word in typed.split()]
    texts = {each: f"{each.name} {each.bug} {each.symptom}" for each in patches.values()}
    found = [each for each, said in texts.items() if words and all(word.search(said) for word in words)]
    if len(found) == 1:
        return _show(found[0].name)
    for each in found:
        print(textwrap.fill(each.symptom, 100, initial_indent=f"{each.name:<23}", subsequent_indent=" " * 23))
    if found:
        print("\n`pghardening explain NAME` describes one of these.")
        return 0
    guess = nearest(name, patches)
    print(f"pghardening explain: there is no patch or symptom {typed!r}. Did you mean {guess}?", file=sys.stderr)
    return 2


def _show(name: str) -> int:
    print(name)
    for label, fact in facts(load_patches()[name]).items():
        indents = f"  {label + ':':<11}", " " * 13
        wrapper = textwrap.TextWrapper(100, *indents, break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(fact))
    return 0
