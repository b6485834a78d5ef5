from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from ...core.identity import IdentityMap
from ...core.modules import name_of
from ...core.patch import Harm, Kind, Patch, Phase
from ...peers import facts, job
from ...steps import recorder
from ...steps.records import GRADIENTS, LOSS, Gradients, Step, Wants
from ...steps.weights import Position, Weights
from . import _origin

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.WRONG,
    symptom="The loss or the gradient norm turns NaN on every rank, and the job goes on and saves checkpoints.",
    cause="The reduction of the gradients gives one rank's NaN to all, after which nothing shows where it began.",
    remedy="Notes whether each rank's loss and gradients are finite before they are reduced. Once the weights hold "
    "NaN, one warning names the rank, the step, the line and a parameter. A step that is skipped draws no word.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/124348",
    phase=Phase.OBSERVE,
)

_ROUNDS_BACK = 4  # A rank that has had NaN for as many, with no harm to the weights, has it on purpose.
# The scores of ranks without a NaN of their own. The verdict goes by the highest, so one without evidence wins.
_CLEAN = -1e18
_NO_EVIDENCE = -1e17


class _Evidence(NamedTuple):
    score: float  # the earlier this rank had a NaN of its own, the higher
    details: dict[str, Any]


class _Round:
    def __init__(self, number: int) -> None:
        self.number = number
        self.own_nan: _Evidence | None = None
        self.was_read = False  # every reduction was, and there was one


class _State:
    def __init__(self) -> None:
        self.fact: facts.Fact | None = None
        self.rounds: deque[_Round] = deque(maxlen=_ROUNDS_BACK)
        # By selection: the NaNs that each parameter had when we first saw it. It may hold some as padding.
        self.baselines: IdentityMap[dict[Position, int]] = IdentityMap()
        self.has_posted = False


state = PATCH.keeps(_State)


@PATCH.on(job.OPENED)
def start_anew() -> None:
    PATCH.drop_state()


@PATCH.on(recorder.PREPARING)
def wants(coming_round: int) -> Wants:
    if not state.fact:
        rules = facts.Rules(on_overview=_origin.Judge(), is_logged=True, is_awaited=True)
        state.fact = facts.Fact(PATCH, "origin", rules=rules)
    return Wants(readings=not state.has_posted, weights=not state.has_posted)


@PATCH.on(recorder.RECORDED)
def check(step: Step) -> None:
    if state.has_posted or not state.fact:
        return
    _note_the_round(step)
    parameter = _first_spoilt(step)
    if parameter is None:
        return
    evidence = _evidence()
    is_stage = job.most_messages_from_one_rank() >= step.number
    details = {**evidence.details, "step": step.number, "parameter": parameter, "is_stage": is_stage}
    state.fact.post(None, details, score=evidence.score)
    state.fact.hasten()
    state.has_posted = True


def _note_the_round(step: Step) -> None:
    if not state.rounds or state.rounds[-1].number != step.round:
        state.rounds.append(_Round(step.round))
    latest = state.rounds[-1]
    gradients = step.gradients
    if not latest.own_nan:
        latest.own_nan = _own_nan(gradients, step)
    if gradients.sums.is_whole and any(each.what == GRADIENTS for each in gradients.readings):
        latest.was_read = True


def _own_nan(gradients: Gradients, step: Step) -> _Evidence | None:
    are_finite = list(map(math.isfinite, gradients.sums.read()))
    if all(are_finite):
        return None
    first = are_finite.index(False)
    kinds = {each.what for each in gradients.readings}
    details = {
        "what": gradients.readings[first].what,
        "line": gradients.readings[first].line,
        "began": step.number,
        "has_loss": LOSS in kinds,
        "was_reduced": GRADIENTS in kinds,
    }
    return _Evidence(-(step.round + first / recorder.MOST_READINGS / 2), details)


def _first_spoilt(step: Step) -> str | None:
    """Names the first parameter that has more NaN than it began with, if any. It is "" if the optimizer is gone."""
    weights = step.weights
    if not weights:
        return None
    if step.selection not in state.baselines:
        state.baselines[step.selection] = _nans_in(step.weights_at_first or weights)
    baseline = state.baselines[step.selection]
    spoilt = [place for place, count in _nans_in(weights).items() if count > baseline.setdefault(place, count)]
    if not spoilt:
        return None
    parameter = step.selection.parameters().get(spoilt[0])
    return "" if parameter is None else name_of(parameter)


def _nans_in(weights: Weights) -> dict[Position, int]:
    if not weights.sample.has_nan():
        return dict.fromkeys(weights.places, 0)
    return dict(zip(weights.places, weights.sample.count_nans()))


def _evidence() -> _Evidence:
    in_a_row = []
    for each in reversed(state.rounds):
        if not each.own_nan:
            break
        in_a_row.append(each.own_nan)
    if 0 < len(in_a_row) < _ROUNDS_BACK:
        return in_a_row[-1]
    if not in_a_row and state.rounds[-1].was_read:
        return _Evidence(_CLEAN, {"what": "", "was_clean": True})
    return _Evidence(_NO_EVIDENCE, {"what": "", "was_clean": False})
