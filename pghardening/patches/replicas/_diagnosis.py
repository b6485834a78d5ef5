"""Says what the ranks' digests show: which parameter differs, on which ranks, since when, and why."""

from __future__ import annotations

from typing import Sequence

from ...core import text
from ...ranks.protocol import rules
from ...ranks.protocol.actions import Message


def by_value(records: Sequence[Message], field: str) -> dict[str, list[int]]:
    """The ranks that have each value, the largest party first."""
    parties: dict[str, list[int]] = {}
    for record in sorted(records, key=lambda each: each["rank"]):
        parties.setdefault(str(record[field]), []).append(record["rank"])
    return dict(sorted(parties.items(), key=lambda party: -len(party[1])))


def listed(parties: dict[str, list[int]]) -> str:
    return "; ".join(f"{value} on {text.ranks(ranks)}" for value, ranks in list(parties.items())[:4])


def _cause(earliest: Sequence[Message], latest: Sequence[Message]) -> tuple[str, str]:
    if earliest[0]["position"] == 0 and earliest[0]["step"] == 1:
        return (
            "they never started equal",
            "seed every rank alike before the model is built, and load a checkpoint on every rank, or before DDP "
            "wraps the model. Unlike DDP, fully_shard and DTensor.from_local broadcast nothing.",
        )
    if not all(each["was_reduced"] for each in earliest):
        return (
            "their gradients were never reduced",
            "compute the loss by calling the DDP wrapper, not its .module, the unwrapped model or a method of that.",
        )
    for records in (earliest, latest):
        rates = by_value([each for each in records if each["rates"]], "rates")
        if len(rates) > 1:
            return (
                f"their learning rates differ: {listed(rates)}",
                "step the scheduler on every rank, and give it a metric that has been reduced over the ranks.",
            )
    steps = by_value(earliest, "updates")
    if len(steps) > 1:
        return (
            f"the ranks have taken different numbers of optimizer steps: {listed(steps)}",
            "decide whether to skip a step from a value that has been reduced over the ranks, not from the local loss.",
        )
    return (
        "not known: gradients were reduced, and steps and learning rates agree",
        "look for code that changes weights, gradients or optimizer state on some ranks only, or with local data.",
    )


def diagnose(
    names: Sequence[str], where: str, earliest: Sequence[Message], latest: Sequence[Message]
) -> Message | None:
    differing = [at for at in range(len(names)) if len({each["values"][at] for each in latest}) > 1]
    if not differing:
        return None
    records = [{"rank": each["rank"], "digest": each["values"][differing[0]]} for each in latest]
    usual, *others = by_value(records, "digest").values()
    odd = [rank for party in others for rank in party]
    first, (cause, fix) = earliest[0], _cause(earliest, latest)
    more = f", as do {len(differing) - 1} more of the {len(names)} compared" if len(differing) > 1 else ""
    when = f"between steps {first['step_before']} and {first['step']}" if first["step_before"] else "before step 1"
    when = f"by step {first['step']}" if first.get("is_bound") else when
    lines = [
        f"the replicas of {where} have drifted apart: {cause}",
        f"  `{names[differing[0]]}` differs on {text.ranks(odd)} from {text.ranks(usual)}{more}",
        f"  It began {when}, counting backward passes at {first['site']}",
    ]
    return {"problem": "\n".join(lines), "fix": fix, "suspects": rules.minority(records, "digest")}
