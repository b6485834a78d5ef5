"""Says in what a suspect's profile differs from those of some ranks that are well."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ...core import text
from ..records.profiles import Profile

_MOST_LINES = 6


def lines(rank: int, suspect: Profile, witnesses: Mapping[int, Profile]) -> list[str]:
    others = list(witnesses.values())
    found = [
        *_versions(suspect, others),
        *_sources(suspect, others),
        *_harmless_variables(suspect, others),
        *_other_variables(suspect, others),
    ]
    if not found:
        return []
    rows = [f"    {text.printable(each, 300)}" for each in found]
    return [f"  Rank {rank} differs from {text.ranks(witnesses)} in this:", *text.capped(rows, _MOST_LINES, "things")]


def _differing(own: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys on which the others agree, and the suspect does not. What varies among them is no clue."""
    keys = sorted({*own, *others[0]})
    agreed = [key for key in keys if all(each.get(key) == others[0].get(key) for each in others)]
    return [key for key in agreed if own.get(key) != others[0].get(key)]


def _differing_on_both(own: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> list[str]:
    """Ranks may well import different modules."""
    return [key for key in _differing(own, others) if key in own and key in others[0]]


def _versions(suspect: Profile, others: Sequence[Profile]) -> list[str]:
    names = _differing_on_both(suspect.versions, [each.versions for each in others])
    return [f"{name} is {suspect.versions[name]}, against {others[0].versions[name]}" for name in names]


def _sources(suspect: Profile, others: Sequence[Profile]) -> list[str]:
    keys = _differing_on_both(suspect.sources, [each.sources for each in others])
    files = [key.partition(" ")[2] for key in keys]
    return [f"its copy of {text.names(files)} has other content"] if files else []


def _harmless_variables(suspect: Profile, others: Sequence[Profile]) -> list[str]:
    own = suspect.harmless_variables
    usual = others[0].harmless_variables
    names = _differing(own, [each.harmless_variables for each in others])
    return [f"{name} is {own.get(name, 'unset')}, against {usual.get(name, 'unset')}" for name in names]


def _other_variables(suspect: Profile, others: Sequence[Profile]) -> list[str]:
    names = _differing(suspect.other_variables, [each.other_variables for each in others])
    return [f"the environment's {text.names(names, 6)} (values are not shown)"] if names else []
