from __future__ import annotations

from typing import Any

from ...core import callsite, device, text
from ...core.finding import Finding
from ...core.parties import minority, parties
from ...core.patch import Harm, Kind, Patch
from ...core.upstream import C10D, torch
from ...peers import facts, job
from . import _profile

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom="One rank fails, hangs or drifts, because its host has another package, checkout, variable or GPU.",
    cause="No rank knows what its peers run.",
    remedy="After a first failure, a mismatch, a drift or a hang, adds to that message the few things in which the "
    "suspect differs from some of its peers. Values are shown only for variables that are known to be harmless.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://docs.pytorch.org/docs/stable/torch_environment_variables.html",
)
PATCH.uses(job.meeting, job.speaking_of(job.PROFILE))
PATCH.probe(job.require_store)
HINT = PATCH.part(Kind.HINT, "Warns at the start if the ranks run different releases of torch or NCCL.")
HINT.uses(job.meeting)


class _State:
    def __init__(self) -> None:
        self.failed_at: list[callsite.Place] = []


state = PATCH.keeps(_State)


def note_a_failure(error: BaseException) -> None:
    """By the time of the question, the error's frames are on no stack."""
    state.failed_at = callsite.places_of(error)


@PATCH.on(job.QUESTIONED)
def give_the_profile(topic: str, wanted_sources: Any) -> job.Profile | None:
    if topic != job.PROFILE:
        return None
    return _profile.read(wanted_sources, [*state.failed_at, *job.places_of_the_work()])


@HINT.on(job.OPENED)
def compare_the_releases() -> None:
    if HINT.is_active(C10D):
        nccl = device.nccl_release()
        releases = f"torch {torch.__version__}, NCCL {nccl}" if nccl else f"torch {torch.__version__}"
        rules = facts.Rules(on_disagreement=_diagnose, is_error=False, is_logged=True)
        facts.Fact(HINT, "releases", rules=rules).post(text.printable(releases))


def _diagnose(disagreement: facts.Disagreement) -> Finding | None:
    releases = {each.rank: each.value for each in disagreement.latest}
    lines = [f"  {text.ranks(ranks)}  {each}" for each, ranks in parties(releases).items()]
    return Finding(
        "\n".join(["the ranks run different releases", *text.capped(lines, 4, "releases")]),
        "unless that is meant, give all hosts one environment.",
        "warning",
        suspects=minority(releases),
    )
