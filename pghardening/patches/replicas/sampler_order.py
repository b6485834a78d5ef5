from __future__ import annotations

from typing import Any, Sequence
from weakref import WeakKeyDictionary, WeakSet

from ...calls.table import BACKWARD
from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import torch
from ...ranks import facts, lifetime, session
from ...ranks.protocol import rules
from ...ranks.protocol.actions import Message
from . import _optimizers
from ._diagnosis import by_value, listed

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
    order=10,
)
lifetime.watches_launches(PATCH)
PATCH.probe(facts.require_audit)
_optimizers.watched_by(PATCH)

_FIXES = {
    "dataset lengths": "give every rank the whole dataset; the sampler takes this rank's share.",
    "seeds": "pass the same `seed` on every rank; the sampler takes this rank's share.",
    "epochs": "call `set_epoch` on every rank, with the same number.",
}

_backward_passes = [0]
_series: list[facts.Series] = []
_passes: WeakKeyDictionary[Any, _Pass] = (
    WeakKeyDictionary()
)  # by a loader's iterator, until it is seen to feed training
_batches = [0]  # of all loaders
_told_their_epoch: WeakSet[Any] = WeakSet()  # samplers, since their last pass
_last_orders: dict[tuple[int, str], tuple[list[Any], set[int]]] = {}  # by dataset and line, with who was trained
_MOST_ORDERS = 64


class _Pass:
    """One pass over a loader."""

    def __init__(self, sampler: Any, offset: int) -> None:
        shuffled = [sampler.seed, sampler.epoch] if sampler.shuffle else [None, None]
        self.values = [len(sampler.dataset), *map(str, shuffled)]
        self.offset, self.batches = offset, 0
        self.has_set_epoch = sampler in _told_their_epoch
        _told_their_epoch.discard(sampler)
        self.last_launch = session.current and session.current.node.last
        self._backward_passes, self._batches, self._steps = _backward_passes[0], _batches[0], _optimizers.steps.copy()

    def trainers(self) -> set[int]:
        """The optimizers and models that its batches have fed. None if it is validation, or another loader's turn."""
        is_alone = _batches[0] - self._batches == self.batches
        is_fed = self.batches / 2 <= _backward_passes[0] - self._backward_passes <= 4 * self.batches
        return set(_optimizers.steps - self._steps) if is_alone and is_fed else set()


@PATCH.guard(BACKWARD)
def count(invocation: Invocation) -> None:
    _backward_passes[0] += 1


@PATCH.guard(Target("torch.utils.data.distributed", "DistributedSampler.set_epoch", "self epoch"))
def note_epoch(invocation: Invocation) -> None:
    _told_their_epoch.add(invocation["self"])


@PATCH.guard(Target("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", "self"))
def watch_batches(invocation: Invocation) -> None:
    _batches[0] += 1
    iterator, plain = invocation["self"], torch.utils.data.DistributedSampler
    sampler = getattr(getattr(iterator, "_index_sampler", None), "sampler", getattr(iterator, "_index_sampler", None))
    # A subclass may draw its order in its own way.
    if not isinstance(sampler, plain) or type(sampler).__iter__ is not plain.__iter__ or not torch.is_grad_enabled():
        return
    if session.current and not (_series and _series[0].is_of(session.current)):
        _series[:] = [facts.Series(PATCH, None, "samplers", _diagnose)]
    if not iterator._num_yielded:
        _passes[iterator] = _Pass(sampler, _series[0].launches if _series else 0)
    elif iterator in _passes:
        current = _passes[iterator]
        current.batches += 1
        trainers = current.trainers()
        if trainers:
            del _passes[iterator]
            _check(sampler, current, trainers)


def _check(sampler: Any, current: _Pass, trainers: set[int]) -> None:
    node = session.current and session.current.node
    # With fewer replicas than ranks, we don't know which ranks share a dataset.
    is_together = node and node.last is not current.last_launch  # unlike the members of an ensemble
    if node and _series and is_together and (sampler.num_replicas, sampler.rank) == (node.world, node.rank):
        _series[0].add(current.values, {"offset": current.offset}, is_urgent=True)
    key = id(sampler.dataset), callsite.user_line()
    order, trained = _last_orders.pop(key, (None, set()))
    is_repeat = sampler.shuffle and not current.has_set_epoch and order == current.values and trained & trainers
    if len(_last_orders) >= _MOST_ORDERS:
        _last_orders.clear()
    _last_orders[key] = current.values, trainers
    if is_repeat and sampler.num_replicas > 1 and (sampler.rank == 0 or PATCH.mode == "strict"):
        PATCH.doubt(
            f"the DistributedSampler at {callsite.user_line()} feeds training again in the same order: its epoch is "
            f"still {sampler.epoch}",
            "call `sampler.set_epoch(epoch)` before each epoch, or pass shuffle=False if one order is meant.",
        )


def _diagnose(earliest: Sequence[Message], latest: Sequence[Message]) -> Message | None:
    records = [{"rank": each["rank"], **dict(zip(_FIXES, each["values"]))} for each in latest]
    for what, fix in _FIXES.items():
        parties = by_value(records, what)
        if len(parties) > 1:
            problem = (
                f"the ranks' DistributedSamplers at {latest[0]['site']} have different {what}: {listed(parties)}\n"
                "  So their shares overlap: some samples come twice in an epoch, and some never"
            )
            return {"problem": problem, "fix": fix, "suspects": rules.minority(records, what)}
    return None
