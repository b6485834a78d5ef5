"""Says what the ranks' digests show: which parameter differs, on which ranks, since when, and why."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ...core import text
from ...core.finding import Finding
from ...core.parties import minority, parties
from ...peers.facts import TOO_SMALL, Disagreement, Posting
from . import _rounding

_SAME_SETTINGS = "give every rank the same settings. Compare the command line and the configuration on each node."


def listed(by_value: dict[str, list[int]]) -> str:
    return "; ".join(f"{value} on {text.ranks(ranks)}" for value, ranks in list(by_value.items())[:4])


class _Cause(NamedTuple):
    words: str
    fix: str
    is_shown_by_weights_alone: bool = False  # so those must differ by more than rounding


def _cause(earliest: Sequence[Posting], latest: Sequence[Posting]) -> _Cause | None:
    """Returns None for parameters that may be meant to differ."""
    first = earliest[0]
    if first.details["outside"]:
        return _cause_outside_the_wrapper(first)
    if first.details.get("hidden_in") and not first.details["was_reduced"]:
        return _Cause(
            f"with static_graph=True, DDP finds no tensor in the {first.details['hidden_in']} that forward returns, so "
            "their gradients were never reduced",
            "return a tensor, a tuple or a plain dict from forward, or drop static_graph=True.",
        )
    if first.number == 0 and first.details["step"] == 1 and all(each.value for each in earliest):
        return _Cause(
            "they differed already in the first step",
            "seed every rank alike before the model is built, and load a checkpoint on every rank, or before DDP "
            "wraps the model. Unlike DDP, fully_shard and DTensor.from_local broadcast nothing. A forward pass that "
            "writes to weights, as an embedding with max_norm does, has the same effect.",
            is_shown_by_weights_alone=True,
        )
    if not all(each.details["was_reduced"] for each in earliest):
        return _Cause(
            "their gradients were never reduced",
            "compute the loss by calling the DDP wrapper, not its .module, the unwrapped model or a method of that.",
        )
    return _cause_in_the_optimizer(earliest, latest)


def _cause_outside_the_wrapper(first: Posting) -> _Cause | None:
    if first.details["outside"] == "DDP":
        return _Cause(
            "DDP does not reduce parameters that were unfrozen or added after the wrap",
            "wrap the model anew after that change. If each rank is to have its own, tell DDP to ignore them.",
        )
    if first.number == 0:  # these parameters differed from the start, so each rank may be meant to have its own
        return None
    return _Cause(
        "no FSDP module holds them, so FSDP does not reduce them",
        "if they should be equal, call `fully_shard` on the root module too. If each rank is meant to have its own, "
        "as with experts or a share of the classes, nothing is wrong.",
    )


def cause_in_the_rates(postings: Sequence[Posting]) -> _Cause | None:
    rates = _parties_by("rates", postings)
    if len(rates) < 2:
        return None
    first_rates = _parties_by("first_rates", postings)
    if len(first_rates) > 1:
        return _Cause(
            f"their learning rates differ, and were set differently: {listed(first_rates)}",
            _SAME_SETTINGS,
        )
    return _Cause(
        f"their learning rates differ, though they began equal: {listed(rates)}",
        "step the scheduler on every rank, with the same settings and a metric that has been reduced over the ranks.",
    )


def _parties_by(detail: str, postings: Sequence[Posting]) -> dict[str, list[int]]:
    return parties({each.rank: each.details[detail] for each in postings if each.details.get(detail)})


def _cause_in_the_optimizer(earliest: Sequence[Posting], latest: Sequence[Posting]) -> _Cause:
    in_the_rates = cause_in_the_rates(earliest) or cause_in_the_rates(latest)
    if in_the_rates:
        return in_the_rates
    updates = {each.rank: each.details["updates"] for each in earliest}
    if len(parties(updates)) > 1 and None not in updates.values():
        return _Cause(
            f"the ranks have taken different numbers of optimizer steps: {listed(parties(updates))}",
            "decide whether to skip a step from a value that has been reduced over the ranks, not from the local loss.",
        )
    return _cause_in_the_settings(latest) or _Cause(
        "the cause is not known: we saw no missed reduction, and no difference in steps or optimizer settings",
        "unless the ranks are meant to differ, look for code that changes weights, gradients or optimizer state on "
        "some ranks only, or with local data.",
        is_shown_by_weights_alone=True,
    )


def _cause_in_the_settings(postings: Sequence[Posting]) -> _Cause | None:
    """A setting such as `foreach` may change only the rounding."""
    settings = {each.rank: each.details.get("settings", {}) for each in postings}
    differing = []
    for name in settings[postings[0].rank]:
        values = parties({rank: each[name] for rank, each in settings.items() if name in each})
        if len(values) > 1:
            differing.append(f"{name} ({listed(values)})")
    if not differing:
        return None
    words = text.printable(f"their optimizers differ in {', '.join(differing[:3])}", 400)
    return _Cause(words, _SAME_SETTINGS, is_shown_by_weights_alone=True)


def _is_more_than_rounding(records: Sequence[Posting], at: int) -> bool:
    before = [each.details["sketches"] for each in records if each.value]
    after = [each.details["sketches_after"] for each in records if each.value]
    if not all(before) or _are_near(before, at):
        return False
    return not (all(after) and _are_near(after, at))


def _are_near(sketches: Sequence[Sequence[int]], at: int) -> bool:
    return all(_rounding.are_near(sketches[0][at], each[at]) for each in sketches)


def _when(disagreement: Disagreement) -> str:
    first = disagreement.earliest[0].details
    if not disagreement.is_start_known or not all(each.value for each in disagreement.earliest):
        return f"by step {first['step']}"
    if first["outside"] == "DDP":
        return "after that change"
    if not first["step_before"]:
        return "by step 1"
    return f"between steps {first['step_before']} and {first['step']}"


def diagnose(names: Sequence[str], where: str, disagreement: Disagreement) -> Finding | None:
    earliest, latest, _ = disagreement
    values = {each.rank: each.value or [] for each in latest}
    if any(each.details and not each.value for each in latest):  # a rank had no room for its sample
        return TOO_SMALL
    differing = [at for at, digests in enumerate(zip(*values.values())) if len(set(digests)) > 1]
    cause = _cause(earliest, latest) if differing else None
    if not cause:
        return None
    if cause.is_shown_by_weights_alone:
        differing = [at for at in differing if _is_more_than_rounding(latest, at)]
    if not differing:
        return TOO_SMALL
    digests = {rank: each[differing[0]] for rank, each in values.items()}
    usual, *others = parties(digests).values()
    odd = [rank for party in others for rank in party]
    more = f", as do {len(differing) - 1} more of the {len(names)} compared" if len(differing) > 1 else ""
    lines = [
        f"the replicas of {where} have drifted apart: {cause.words}",
        f"  `{names[differing[0]]}` differs on {text.ranks(odd)} from {text.ranks(usual)}{more}",
        f"  It began {_when(disagreement)}, counting backward passes at {earliest[0].site}",
    ]
    if cause.is_shown_by_weights_alone and not latest[0].details.get("is_at_rest"):
        lines.append("  They were read right after backward passes. That is harmless if they differ only for those.")
    return Finding("\n".join(lines), cause.fix, "drift", suspects=minority(digests))
