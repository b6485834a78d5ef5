"""`pghardening verify [PATCH...]`."""

from __future__ import annotations

import os
import textwrap
import warnings
from functools import partial
from importlib import import_module
from itertools import zip_longest
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from .. import disable, enable, status
from ..core import log, settings
from ..core.errors import HardeningWarning
from ..core.limits import LIMITS
from ..core.patch import Patch, Unsupported, load_patches
from ..core.upstream import dist, torch
from ..reproductions._declaring import Reproduction
from ..testbed.ranks import Outcome, join, run_ranks
from . import libraries

_COLUMN = 54
_LOGGED = "nan", "straggler"  # the kinds of warning that go to the log


class Verdict(NamedTuple):
    word: str  # "holds", "FAILS", "not needed" or "can't run"
    reason: str = ""
    unpatched: Outcome | None = None
    patched: Outcome | None = None


def _switch_on(*names: str) -> None:
    """Enables only the named patches, whatever the user's settings are."""
    disable()
    for variable in [each for each in os.environ if each.upper().startswith(settings.MASTER)]:
        if variable not in (settings.NCCLX_AFFECTED, settings.PATIENCE):
            del os.environ[variable]
    os.environ.update({settings.toggle(each): "on" if each in names else "off" for each in settings.patch_names()})
    enable()


def _reproduction_of(patch: Patch) -> Reproduction | None:
    return getattr(import_module(f"..reproductions.{patch.folder}", __package__), patch.name, None)


def _rank(patch: Patch, reproduction: Reproduction, is_patched: bool, rank: int, folder: Path) -> Any:
    _switch_on(patch.needs or reproduction.beside, patch.name if is_patched else "")
    torch.set_num_threads(1)
    join(rank, reproduction.world, folder, 60)
    dist.barrier()
    logged = BufferingHandler(100)
    log.logger.addHandler(logged)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HardeningWarning)
        try:
            result = reproduction.program(rank)
        finally:
            said = [each.message for each in caught if isinstance(each.message, HardeningWarning)]
            said += [HardeningWarning(each["text"]) for each in map(vars, logged.buffer) if each.get("kind") in _LOGGED]
            if said and not reproduction.must_work:  # the result is as wrong as upstream's, but the job was warned
                raise said[0]
    dist.barrier()
    for record in status():
        assert record.state != "failed" or record.name != patch.name, record.reason
    return result


def _attempt(patch: Patch, reproduction: Reproduction, is_patched: bool) -> Outcome:
    """Runs the reproduction, and returns the most informative of the ranks' outcomes.

    With the patch on, a rank that hangs outweighs a peer's clear message.
    """
    body = partial(_rank, patch, reproduction, is_patched)
    seconds = reproduction.seconds
    if is_patched:
        seconds *= LIMITS.patience  # only without the patch may it hang
        outcomes = run_ranks(body, reproduction.world, seconds, grace=seconds)
        order = ("died", "hung", "refused", "wrong", "raised", "returned")
    else:
        outcomes = run_ranks(body, reproduction.world, seconds)
        order = ("died", "wrong", "refused", "raised", "hung", "returned")
    return min(outcomes, key=lambda each: (order.index(each.ending), "by peer" in str(each.value)))


def judge(patch: Patch) -> Verdict:
    _switch_on(patch.name)
    missing = libraries.load(patch)
    record = next(each for each in status() if each.name == patch.name)
    disable()
    reproduction = _reproduction_of(patch)
    if missing or patch.unsupported or not reproduction:
        return Verdict("can't run", missing or record.reason or "it has no reproduction")
    if record.state != "active":
        return Verdict("not needed" if record.state == "not needed" else "FAILS", record.reason)
    unpatched = _attempt(patch, reproduction, False)
    if unpatched.error_class == Unsupported.__name__:
        return Verdict("can't run", unpatched.value)
    if "Numpy is not available" in str(unpatched.value):
        return Verdict("can't run", "torch's object calls need NumPy, which is not installed")
    patched = _attempt(patch, reproduction, True)
    if unpatched.ending == patched.ending == "returned":
        return Verdict("not needed", "upstream gets this right by itself", unpatched, patched)
    if unpatched.ending == "returned" or patched.ending != ("returned" if reproduction.must_work else "refused"):
        return Verdict("FAILS", "", unpatched, patched)
    return Verdict("holds", "", unpatched, patched)


def _column(title: str, outcome: Outcome) -> list[str]:
    text = {
        "returned": f"works{f': {outcome.value}' if outcome.value else ''}",
        "refused": str(outcome.value).partition("\nFix:")[0].partition("\n  The original error:")[0],
        "wrong": f"wrong: {outcome.value}",
        "raised": f"{outcome.error_class}: {str(outcome.value)[:200]}",
        "died": f"the process dies: {outcome.value}",
        "hung": "hangs",
    }[outcome.ending]
    return [title, *(part for line in text.splitlines() for part in textwrap.wrap(line, _COLUMN))]


def show(names: list[str]) -> int:
    chosen = [load_patches()[name] for name in dict.fromkeys(names or settings.patch_names())]
    chosen.sort(key=lambda patch: patch.folder == "megatron")  # last: importing it can break torch's checkpoint loads
    print(", ".join(f"{name} {version}" for name, version in libraries.versions().items() if version))
    words = []
    for number, patch in enumerate(chosen, 1):
        print(f"\n[{number}/{len(chosen)}] {patch.name}: ", end="", flush=True)
        verdict = judge(patch)
        print(f"{verdict.word} ({verdict.reason})" if verdict.reason else verdict.word, flush=True)
        if verdict.unpatched and verdict.patched:
            columns = _column("UNPATCHED", verdict.unpatched), _column("PATCHED", verdict.patched)
            for left, right in zip_longest(*columns, fillvalue=""):
                print(f"  {left:<{_COLUMN}} | {right}".rstrip())
        words.append(verdict.word)
    print("\n" + ", ".join(f"{word}: {words.count(word)}" for word in dict.fromkeys(words)))
    return int("FAILS" in words or (bool(names) and "can't run" in words))
