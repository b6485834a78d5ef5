from __future__ import annotations

import dis
from typing import Any, Sequence
from weakref import WeakKeyDictionary, WeakSet

from ...calls.table import BACKWARD, NEXT_BATCH
from ...core import callsite
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Phase, Target
from ...core.upstream import torch
from ...ranks import facts, lifetime, session
from ...ranks.protocol import rules
from ...ranks.protocol.records import CallRecord
from . import _optimizers
from ._diagnosis import listed

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="Some samples come twice in an epoch and some never, or every epoch has the same order.",
    cause="Each rank's `DistributedSampler` takes its share of a permutation that it draws by itself, from its seed "
    "and from an epoch that only `set_epoch` changes.",
    remedy="Warns of samplers that feed training with different seeds, epochs or dataset lengths, and of a shuffling "
    "one that feeds it a second time without `set_epoch`.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/data.html#torch.utils.data.distributed.DistributedSampler",
    phase=Phase.OBSERVE,
)
PATCH.uses(lifetime.launches_and_waits)
PATCH.probe(facts.require_audit)
PATCH.uses(_optimizers.watched)

_FIXES = {
    "dataset lengths": "give every rank the whole dataset; the sampler takes this rank's share.",
    "seeds": "pass the same `seed` on every rank; the sampler takes this rank's share.",
    "epochs": "call `set_epoch` on every rank, with the same number.",
}

_MOST_ORDERS = 64


class _State:
    def __init__(self) -> None:
        self.backward_passes = self.batches = 0  # counted over all models and all loaders
        self.evaluations = 0  # how often a model was put into eval mode
        self.series: facts.Series | None = None
        self.passes: WeakKeyDictionary[Any, _Pass] = (
            WeakKeyDictionary()
        )  # by iterator, until its pass is seen to feed training
        self.told_their_epoch: WeakSet[Any] = WeakSet()  # samplers that have had set_epoch since their last pass
        # By dataset and line of code: the last pass's length, seed and epoch, and the optimizers and models that it
        # fed.
        self.last_orders: dict[tuple[int, str], tuple[list[Any], set[int]]] = {}


state = PATCH.keeps(_State)


class _Pass:
    """One pass over a loader."""

    def __init__(self, sampler: Any, offset: int) -> None:
        shuffled = [sampler.seed, sampler.epoch] if sampler.shuffle else [None, None]
        self.values = [len(sampler.dataset), *map(str, shuffled)]
        self.offset, self.batches = offset, 0
        self.has_set_epoch = sampler in state.told_their_epoch
        state.told_their_epoch.discard(sampler)
        self.last_launch = session.current and session.current.state.last
        self.evaluations = state.evaluations
        self._backward_passes, self._batches, self._steps = (
            state.backward_passes,
            state.batches,
            _optimizers.steps.copy(),
        )

    def trainers(self) -> set[int]:
        """Returns the ids of the optimizers and models that this pass's batches have trained.

        The set is empty if the pass is validation, or if another loader has given batches meanwhile.
        """
        is_alone = state.batches - self._batches == self.batches
        is_fed = self.batches / 2 <= state.backward_passes - self._backward_passes <= 4 * self.batches
        return set(_optimizers.steps - self._steps) if is_alone and is_fed else set()


@PATCH.guard(BACKWARD)
def count(invocation: Invocation) -> None:
    state.backward_passes += 1


@PATCH.guard(Target("torch.nn.modules.module", "Module.eval", "self"))
def note_evaluation(invocation: Invocation) -> None:
    state.evaluations += 1


@PATCH.guard(Target("torch.utils.data.distributed", "DistributedSampler.set_epoch", "self epoch"))
def note_epoch(invocation: Invocation) -> None:
    state.told_their_epoch.add(invocation["self"])


@PATCH.guard(NEXT_BATCH)
def watch_batches(invocation: Invocation) -> None:
    state.batches += 1
    iterator, plain = invocation["self"], torch.utils.data.DistributedSampler
    sampler = getattr(getattr(iterator, "_index_sampler", None), "sampler", getattr(iterator, "_index_sampler", None))
    # A subclass may draw its order in its own way.
    if not isinstance(sampler, plain) or type(sampler).__iter__ is not plain.__iter__ or not torch.is_grad_enabled():
        return
    if session.current and not (state.series and state.series.is_current):
        state.series = facts.Series(PATCH, None, "samplers", _diagnose)
    if not iterator._num_yielded:
        state.passes[iterator] = _Pass(sampler, state.series.launches if state.series else 0)
    elif iterator in state.passes:
        current = state.passes[iterator]
        current.batches += 1
        trainers = current.trainers()
        if trainers:
            del state.passes[iterator]
            _check(sampler, current, trainers)


def _check(sampler: Any, current: _Pass, trainers: set[int]) -> None:
    own = session.current and session.current.state
    # With fewer replicas than ranks, we don't know which ranks share a dataset.
    is_together = own and own.last is not current.last_launch  # an ensemble's members make no calls in a pass
    if own and state.series and is_together and (sampler.num_replicas, sampler.rank) == (own.world, own.rank):
        state.series.add(current.values, current.offset, {}, is_urgent=True)
    key = id(sampler.dataset), callsite.user_line()
    order, trained = state.last_orders.pop(key, (None, set()))
    is_repeat = sampler.shuffle and not current.has_set_epoch and order == current.values and trained & trainers
    if len(state.last_orders) >= _MOST_ORDERS:
        state.last_orders.clear()
    state.last_orders[key] = current.values, trainers
    # A loader that gives one validation batch in each training step sees the same backward passes and steps as the
    # training loader, so the counts can't tell them apart.
    may_be_validation = state.evaluations != current.evaluations or not _is_in_a_for_loop()
    if (
        is_repeat
        and not may_be_validation
        and sampler.num_replicas > 1
        and (sampler.rank == 0 or PATCH.mode == "strict")
    ):
        PATCH.doubt(
            f"the DistributedSampler at {callsite.user_line()} feeds training again in the same order: its epoch is "
            f"still {sampler.epoch}",
            "call `sampler.set_epoch(epoch)` before each epoch, or pass shuffle=False if one order is meant.",
        )


def _is_in_a_for_loop() -> bool:
    """Returns whether the job's own line loops over the loader with `for`, rather than calling next() on it."""
    frame = callsite.user_frame()
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("FOR_ITER", "EXTENDED_ARG")


def _diagnose(earliest: Sequence[CallRecord], latest: Sequence[CallRecord], is_exact: bool) -> Finding | None:
    for at, (what, fix) in enumerate(_FIXES.items()):
        values = {each.rank: (each.what.values or [])[at] for each in latest}
        if len(rules.parties(values)) > 1:
            problem = (
                f"the ranks' DistributedSamplers at {latest[0].site} have different {what}: "
                f"{listed(rules.parties(values))}\n"
                "  So their shares overlap: some samples come twice in an epoch, and some never"
            )
            return Finding(problem, fix, suspects=rules.minority(values))
    return None
