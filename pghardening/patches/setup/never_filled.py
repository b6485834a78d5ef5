from __future__ import annotations

import re
from typing import TYPE_CHECKING, Iterator

from ...core import callsite, device, text
from ...core.guards import Invocation
from ...core.modules import BUFFERS, Slot, slots_in
from ...core.patch import Harm, Kind, Patch, Target
from ...core.upstream import C10D, own_rank, torch
from ...peers import job
from ...steps.optimizers import BEFORE_STEP, parameters
from ...steps.samples import Sample, readable, sample
from ._targets import TO_EMPTY, is_distributed, speaks

if TYPE_CHECKING:
    from torch.optim import Optimizer

PATCH = Patch(
    __name__,
    kind=Kind.HINT,
    harm=Harm.WRONG,
    symptom="A model that was built on the meta device computes garbage, or its tied weights train apart.",
    cause="`to_empty` gives every tensor new memory. A buffer or a layer that no checkpoint holds is never filled.",
    remedy="Reads a few elements of each tensor after `to_empty`, and again before the first step. Warns of those that "
    "nothing has written to, on any rank, and of weights that were tied and no longer are.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/huggingface/transformers/issues/45902",
)
PATCH.uses(job.launches_and_waits)

_MOST_CALLS = 64
_MOST_RECEIVED = 1 << 16
# Position tables, whose elements are never all equal once they have been filled.
_NEVER_EVEN = re.compile(r"freq|rope|rotary|position_ids|(^|_)(cos|sin)(_|$)")


def _stamp(slot: Slot) -> tuple[int, ...] | None:
    """Returns a value that changes when the tensor is replaced, and at any write that autograd sees."""
    tensor = slot.get()
    part = readable(slot.get())
    if part is None or part.is_inference() or not part.numel():
        return None
    return part.data_ptr(), tensor._version, part._version


class _Emptied:
    """The tensors that one to_empty call has left uninitialised."""

    def __init__(self, slots: list[Slot], ties: list[list[Slot]]) -> None:
        self.where = f"to_empty at {callsite.user_line()}"
        self.ties = ties
        self._slots = {slot.name: slot for slot in slots}
        stamps = {slot.name: _stamp(slot) for slot in slots}
        self._stamps = {name: stamp for name, stamp in stamps.items() if stamp}  # of the tensors that may be unfilled
        self._excused: set[tuple[str, tuple[int, ...] | None]] = set()
        self._before = self._sample()
        self._after: Sample | None = None
        self._indices: list[int] = []  # for each tensor of the second sample, its index in the first

    def _sample(self) -> Sample | None:
        tensors = [readable(self._slots[name].get()) for name in self._stamps]
        return sample(tensors)

    def excuse(self, keys: set[str]) -> Iterator[None]:
        """Wraps a call that copies tensors onto themselves, so that it counts as filling only those named in `keys`."""
        untouched = [name for name in self._stamps if name not in keys and self._is_untouched(name)]
        yield
        self._excused.update((name, _stamp(self._slots[name])) for name in untouched)

    def _is_untouched(self, name: str) -> bool:
        stamp = _stamp(self._slots[name])
        if stamp is None or stamp[0] in state.received:
            return False
        return stamp == self._stamps[name] or (name, stamp) in self._excused

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        """Returns whether the optimizer holds any of these tensors. Another model, like an EMA, may be filled later."""
        return not {id(slot.get()) for slot in self._slots.values()}.isdisjoint(map(id, parameters(optimizer)))

    def look_again(self) -> None:
        self._indices = [at for at, name in enumerate(self._stamps) if self._is_untouched(name)]
        self._stamps = {name: stamp for name, stamp in self._stamps.items() if self._is_untouched(name)}
        self._after = self._sample() if self._before else None

    def unfilled(self) -> list[str] | None:
        """Returns the names of the tensors that were never filled, or None until the samples have reached the host."""
        if not (self._before and self._after):
            return []
        if not all(each.is_ready for each in (self._after, *state.old_buffers)):
            return None
        old = {digest for each in state.old_buffers for digest in each.digests()}
        before = self._before.digests()
        found = zip(self._stamps, self._indices, self._after.digests(), self._after.are_even())
        # A write through .data shows only in the values. A constant tensor is excused, since filling it with zeros or
        # ones may have changed no value.
        return [
            name
            for name, at, now, is_even in found
            if now == before[at] and now not in old and (not is_even or _NEVER_EVEN.search(self._slots[name].attribute))
        ]


class _State:
    def __init__(self) -> None:
        self.emptied: list[_Emptied] = []
        # The buffers that to_empty has freed. A tensor that gets the memory of its twin has the right values at once.
        self.old_buffers: list[Sample] = []
        self.broadcasts = 0
        self.received: set[int] = set()  # the addresses that a broadcast has filled, which autograd does not see
        # Models emptied after the first step are not checked: they may reuse memory that already has the right values.
        self.has_stepped = False


state = PATCH.keeps(_State)


@PATCH.guard(TO_EMPTY)
def note_the_memory(invocation: Invocation) -> Iterator[None]:
    if state.has_stepped or len(state.emptied) >= _MOST_CALLS or device.is_capturing():
        return
    root = invocation["self"]
    slots = [*slots_in(root), *slots_in(root, BUFFERS)]
    if invocation["recurse"] is False:
        slots = [slot for slot in slots if slot.module() is root]
    sharing: dict[int, list[Slot]] = {}
    for slot in (each for each in slots if getattr(each.get(), "requires_grad", False)):
        sharing.setdefault(id(slot.get()), []).append(slot)
    state.old_buffers += _sample_the_buffers(slots)
    yield
    if invocation.error is None:
        state.emptied.append(_Emptied(slots, [each for each in sharing.values() if len(each) > 1]))


def _sample_the_buffers(slots: list[Slot]) -> list[Sample]:
    buffers = [readable(each.get()) for each in slots if not isinstance(each.get(), torch.nn.Parameter)]
    buffers = [each for each in buffers if each is not None and each.numel()]
    devices = {each.device for each in buffers}
    return list(filter(None, (sample([each for each in buffers if each.device == where]) for where in devices)))


@PATCH.guard(Target("torch.distributed.checkpoint.state_dict", "set_model_state_dict", "model model_state_dict", True))
def note_a_load(invocation: Invocation) -> Iterator[None] | None:
    given = invocation["model_state_dict"]
    return state.emptied[-1].excuse(set(given)) if state.emptied and given and not state.has_stepped else None


@PATCH.guard(Target("torch.distributed", "_broadcast_coalesced", optional=True))
def note_ddps_broadcast(invocation: Invocation) -> Iterator[None] | None:
    state.broadcasts += 1  # DDP broadcasts in each forward pass, so limit this for a job that never steps
    is_early = state.emptied and not state.has_stepped and state.broadcasts <= _MOST_CALLS
    return state.emptied[-1].excuse(set()) if is_early and not own_rank() else None  # the others receive


@PATCH.guard(Target(C10D, "broadcast", "tensor src"))
def note_a_broadcast(invocation: Invocation) -> None:
    is_early = state.emptied and not state.has_stepped and len(state.received) < _MOST_RECEIVED
    tensor = readable(invocation["tensor"]) if is_early else None
    if tensor is not None and type(invocation["src"]) is int and invocation["src"] != own_rank():
        state.received.add(tensor.data_ptr())


@PATCH.on(BEFORE_STEP)
def check(optimizer: Optimizer) -> None:
    is_first = not state.has_stepped
    state.has_stepped = True
    if not state.emptied or device.is_capturing():
        return
    waiting = state.emptied if is_distributed() else []
    state.emptied = []
    for emptied in (each for each in waiting if not is_first or each.is_trained_by(optimizer)):
        if is_first:
            emptied.look_again()
            _check_the_ties(emptied)
        names = emptied.unfilled()
        state.emptied += [emptied] * (names is None)
        if names:
            PATCH.doubt(
                f"on rank {own_rank()}, at the first step {text.names(names)} held the same values as right after "
                f"{emptied.where}, which leaves memory uninitialised. That is harmless if nothing reads them yet",
                "fill them after to_empty. A checkpoint holds no buffer with persistent=False, and no new layer.",
                once="unfilled",
            )
    if not state.emptied:
        state.old_buffers.clear()


def _check_the_ties(emptied: _Emptied) -> None:
    for tie in emptied.ties:
        parts = [readable(slot.get()) for slot in tie]
        is_trained = any(getattr(slot.get(), "requires_grad", False) for slot in tie)
        if (
            is_trained
            and all(each is not None for each in parts)
            and len({each.data_ptr() for each in parts}) > 1
            and speaks(PATCH)
        ):
            first, second = (text.printable(slot.name) for slot in tie[:2])
            PATCH.doubt(
                f"`{first}` and `{second}` were tied before {emptied.where}, and are now two tensors. That may be "
                "meant",
                f"tie them again after to_empty, as in `model.{second} = model.{first}`.",
                once="ties",
            )
