from __future__ import annotations

import dis
from typing import TYPE_CHECKING, Any, Hashable, NamedTuple

from ...calls.table import NEXT_BATCH
from ...core import callsite, device
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.parties import minority, parties
from ...core.patch import Harm, Kind, Patch, Phase, Target
from ...core.upstream import torch
from ...peers import facts, job
from ...steps import inputs, optimizers, passes
from ...steps.model_records import Model
from ...steps.model_weights import UPDATED
from ...steps.samples import Sample, Sums
from ...steps.turns import in_turns
from ..setup._targets import deals_to_every_rank
from ._diagnosis import listed

if TYPE_CHECKING:
    from torch.optim import Optimizer

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="Some samples come twice in an epoch and some never, or every epoch has the same order.",
    cause="Each rank's `DistributedSampler` takes its share of a permutation that it draws by itself, from its seed "
    "and from an epoch that only `set_epoch` changes.",
    remedy="Warns of samplers that feed training with different seeds, epochs or dataset lengths, and of a shuffling "
    "one without `set_epoch` whose first batches one optimizer is trained on a second time.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/data.html#torch.utils.data.distributed.DistributedSampler",
    phase=Phase.OBSERVE,
)
PATCH.uses(job.launches_and_waits, passes.counted)
HINTS = PATCH.part(
    Kind.HINT,
    "Also warns of a missing `set_epoch` where the model's inputs are not seen to repeat, as with augmentation.",
)

_FIXES = {
    "dataset lengths": "give every rank the whole dataset; the sampler takes this rank's share.",
    "seeds": "pass the same `seed` on every rank; the sampler takes this rank's share.",
    "epochs": "call `set_epoch` on every rank, with the same number.",
}

_MOST_ORDERS = 64
_COMPARED_BATCHES = 2


class _State:
    def __init__(self) -> None:
        self.batches = 0  # of all loaders
        self.evaluations = 0  # how often a model was put into eval mode, or run without gradients
        self.orders: facts.Fact | None = None
        self.passes: IdentityMap[_Pass] = IdentityMap()  # by iterator, until its pass has been judged
        self.told_their_epoch: IdentityMap[None] = IdentityMap()  # samplers with a set_epoch since their last pass
        self.last_passes: dict[Hashable, _Pass] = {}  # by line of code, length, seed and epoch


state = PATCH.keeps(_State)


class _Inputs(NamedTuple):
    """A fingerprint of one batch."""

    elements: Sample
    sums: Sums  # which tell apart sparse inputs, whose sampled elements may all be zero

    @property
    def is_ready(self) -> bool:
        return self.elements.is_ready and self.sums.is_ready

    def digests(self) -> list[int]:
        return [*self.elements.digests(), self.sums.digest()]


class _Pass:
    """One pass over a loader."""

    def __init__(self, sampler: Any, offset: int) -> None:
        shuffled = [sampler.seed, sampler.epoch] if sampler.shuffle else [None, None]
        self.values = [int(sampler.total_size), *map(str, shuffled)]
        self.offset = offset
        self.batches = 0
        self.has_set_epoch = sampler in state.told_their_epoch
        state.told_their_epoch.pop(sampler)
        self.calls_before = job.count_calls()
        self.is_compared = False  # with the other ranks' passes
        self.inputs: list[_Inputs] = []  # of the first forward passes with gradients
        self.optimizers: IdentityMap[None] = IdentityMap()  # those that have stepped meanwhile
        self.models: IdentityMap[None] = IdentityMap()  # those whose weights have changed meanwhile
        self._evaluations = state.evaluations
        self._backward_passes = passes.count.begun
        self._batches = state.batches

    @property
    def feeds_training(self) -> bool:
        """False if the pass is validation, or if another loader has given batches meanwhile."""
        is_alone = state.batches - self._batches == self.batches
        is_fed = self.batches / 2 <= passes.count.begun - self._backward_passes <= 4 * self.batches
        return is_alone and is_fed and bool(self.optimizers or self.models)

    @property
    def has_evaluated(self) -> bool:
        """If so, it may give one validation batch in each training step, which the counts can't tell from training."""
        return state.evaluations != self._evaluations

    def has_a_trainer_of(self, earlier: _Pass) -> bool:
        if self.optimizers or earlier.optimizers:
            return any(each in earlier.optimizers for each in self.optimizers)
        return any(each in earlier.models for each in self.models)  # the job updates its weights by hand

    def has_the_inputs_of(self, earlier: _Pass) -> bool:
        """Inputs that are constant from step to step come from no loader."""
        ours = [tuple(each.digests()) for each in self.inputs]
        return len(set(ours)) == _COMPARED_BATCHES and ours == [tuple(each.digests()) for each in earlier.inputs]


@PATCH.on(optimizers.AFTER_STEP)  # a job without a process group may use a sampler too, and gets no records
def note_the_optimizer(optimizer: Optimizer) -> None:
    for current in state.passes.values():
        current.optimizers.setdefault(optimizer, None)


@PATCH.on(UPDATED)
def note_the_model(model: Model) -> None:
    for current in state.passes.values():
        current.models.setdefault(model, None)


@PATCH.on(inputs.FORWARD)
def note_the_inputs(forward: inputs.Forward) -> None:
    if not forward.has_gradients:
        state.evaluations += 1
    elif state.passes and forward.is_of_a_whole_model and not device.is_capturing():
        _keep_the_inputs(forward)


@in_turns
def _keep_the_inputs(forward: inputs.Forward) -> None:
    for current in state.passes.values():
        is_wanted = not current.has_set_epoch and len(current.inputs) < min(current.batches + 1, _COMPARED_BATCHES)
        elements = forward.elements() if is_wanted else None
        if elements:
            current.inputs.append(_Inputs(elements, forward.sums()))


@PATCH.guard(Target("torch.nn.modules.module", "Module.eval", "self"))
def note_evaluation(invocation: Invocation) -> None:
    state.evaluations += 1


@PATCH.guard(Target("torch.nn.modules.module", "Module.load_state_dict", "self state_dict"))
def forget_the_passes(invocation: Invocation) -> None:
    """A job that goes back to earlier weights, as after a search for its learning rate, starts afresh."""
    state.last_passes.clear()


@PATCH.guard(Target("torch.utils.data.distributed", "DistributedSampler.set_epoch", "self epoch"))
def note_epoch(invocation: Invocation) -> None:
    state.told_their_epoch[invocation["self"]] = None


def _plain_sampler(iterator: Any) -> Any:
    """Returns the loader's DistributedSampler, or None. A subclass may draw its order in its own way."""
    sampler = vars(iterator).get("_index_sampler")
    if isinstance(sampler, torch.utils.data.BatchSampler):
        sampler = vars(sampler).get("sampler")
    plain = torch.utils.data.DistributedSampler
    if not isinstance(sampler, plain) or type(sampler).__iter__ is not plain.__iter__:
        return None
    return sampler


@PATCH.guard(NEXT_BATCH)
@in_turns
def watch_batches(invocation: Invocation) -> None:
    state.batches += 1
    iterator = invocation["self"]
    sampler = _plain_sampler(iterator)
    if sampler is None or not torch.is_grad_enabled():
        return
    if not state.orders or not state.orders.is_current:
        state.orders = facts.Fact(PATCH, "samplers", rules=facts.Rules(on_disagreement=_diagnose))
    if not iterator._num_yielded:
        state.passes[iterator] = _Pass(sampler, state.orders.group.launches)
        return
    current = state.passes.get(iterator)
    if current is None:
        return
    current.batches += 1
    if not current.feeds_training:
        return
    if not current.is_compared:
        _compare_between_ranks(sampler, current)
    if current.batches >= _COMPARED_BATCHES and not device.is_capturing():
        is_late = current.batches > 2 * _COMPARED_BATCHES  # a framework may fetch a few batches ahead
        if (is_late or len(current.inputs) == _COMPARED_BATCHES) and all(each.is_ready for each in current.inputs):
            state.passes.pop(iterator)
            _compare_with_the_last_pass(sampler, current)


def _compare_between_ranks(sampler: Any, current: _Pass) -> None:
    current.is_compared = True
    is_together = job.count_calls() > current.calls_before  # an ensemble's members make no calls in a pass
    if state.orders and is_together and deals_to_every_rank(sampler):
        state.orders.post(current.values, offset=current.offset)
        state.orders.hasten()


def _compare_with_the_last_pass(sampler: Any, current: _Pass) -> None:
    key = callsite.user_line(), *current.values
    earlier = state.last_passes.pop(key, None)
    if len(state.last_passes) >= _MOST_ORDERS:
        state.last_passes.clear()
    state.last_passes[key] = current
    if not earlier or not current.has_a_trainer_of(earlier) or current.has_evaluated:
        return
    if not sampler.shuffle or current.has_set_epoch or sampler.num_replicas < 2:
        return
    problem = f"the DistributedSampler at {callsite.user_line()} is still at epoch {sampler.epoch}"
    fix = "call `sampler.set_epoch(epoch)` before each epoch, or pass shuffle=False if one order is meant."
    if current.has_the_inputs_of(earlier):
        if sampler.rank == 0 or PATCH.mode == "strict":
            PATCH.doubt(f"{problem}, and the model is trained again on the same first batches, in the same order", fix)
    elif _is_in_a_for_loop() and (sampler.rank == 0 or HINTS.mode == "strict"):
        HINTS.doubt(
            f"{problem}, so it repeats its order. That is harmless if the data is new, or is not trained on", fix
        )


def _is_in_a_for_loop() -> bool:
    """Returns whether the job's own line loops over the loader with `for`, rather than calling next() on it."""
    frame = callsite.user_frame()
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("FOR_ITER", "EXTENDED_ARG")


def _diagnose(disagreement: facts.Disagreement) -> Finding | None:
    latest = disagreement.latest
    for at, (what, fix) in enumerate(_FIXES.items()):
        values = {each.rank: each.value[at] for each in latest}
        if len(parties(values)) > 1:
            problem = (
                f"the ranks' DistributedSamplers at {latest[0].site} have different {what}: "
                f"{listed(parties(values))}{' (rounded to whole shares)' * (at == 0)}\n"
                "  Each rank takes its share of its own order. Unless that is meant, samples can come twice in an "
                "epoch, or never"
            )
            return Finding(problem, fix, "drift", suspects=minority(values))
    return None
