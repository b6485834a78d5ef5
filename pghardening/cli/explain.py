"""`pghardening explain WORD...`."""

from __future__ import annotations

import re
import sys
import textwrap
from difflib import get_close_matches

from ..core.patch import Kind, Patch, load_patches
from ..core.settings import KINDS, toggle


def facts(patch: Patch) -> dict[str, str]:
    return {
        "Kind": f"{patch.kind.value.capitalize()}{', so it is off by default' * (patch.kind is Kind.HINT)}.",
        "Harm": f"{patch.harm.value.capitalize()}.",
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        "The patch": patch.remedy,
        **{f"As a {part.kind.name.lower()}": part.remedy for part in patch.parts},
        "Affected": patch.affected,
        "Upstream": patch.link,
        "Turn off": f"{toggle(patch.name)}=off",
    }


def find(typed: str) -> int:
    patches = load_patches()
    name = typed.strip().lower().replace("-", "_").rpartition("/")[2]
    if name in patches:
        return _show(name)
    if name in KINDS:
        return _show_the_kind(Kind(name))
    found = _named_in(typed) or _seen_as(typed) or _described_by(typed)
    if len(found) == 1:
        return _show(found[0].name)
    for kind in Kind:
        _list(kind.value.capitalize(), [each for each in found if each.kind is kind])
    if found:
        print("`pghardening explain NAME` describes one of these.")
        return 0
    guesses = get_close_matches(name, patches, n=1)
    advice = f"Did you mean {guesses[0]}?" if guesses else "`pghardening status --all` lists every patch."
    print(f"pghardening explain: there is no patch or symptom {typed[:200]!r}. {advice}", file=sys.stderr)
    return 2


def _named_in(typed: str) -> list[Patch]:
    """For a message of our own."""
    return [each for each in load_patches().values() if f"pghardening[{each.name}]" in typed]


def _seen_as(typed: str) -> list[Patch]:
    return [each for each in load_patches().values() if each.pasted and re.search(each.pasted, typed, re.I)]


def _described_by(typed: str) -> list[Patch]:
    words = [re.compile(rf"(?<![a-z]){re.escape(word)}", re.I) for word in typed.split()]
    texts = {each: f"{each.name} {each.bug} {each.symptom}" for each in load_patches().values()}
    return [each for each, said in texts.items() if words and all(word.search(said) for word in words)]


def _list(title: str, patches: list[Patch]) -> None:
    if patches:
        print(title)
        for each in patches:
            print(textwrap.fill(each.symptom, 100, initial_indent=f"  {each.name:<23}", subsequent_indent=" " * 25))
        print()


def _show_the_kind(kind: Kind) -> int:
    patches = load_patches().values()
    _list(f"{kind.value.capitalize()}. {kind.promise}", [each for each in patches if each.kind is kind])
    others = [each.name for each in patches if any(part.kind is kind for part in each.parts)]
    if others:
        print(textwrap.fill(f"These patches of other kinds have a part that is one: {', '.join(others)}.", 100))
    print(f"{toggle(kind.value)}=MODE sets them all.")
    return 0


def _show(name: str) -> int:
    print(name)
    for label, fact in facts(load_patches()[name]).items():
        indents = f"  {label + ':':<13}", " " * 15
        wrapper = textwrap.TextWrapper(100, *indents, break_long_words=False, break_on_hyphens=False)
        print(wrapper.fill(fact))
    return 0
