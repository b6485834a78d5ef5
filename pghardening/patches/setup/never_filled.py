from __future__ import annotations

import re
from typing import Any, Iterator
from weakref import ref

from ...core import callsite, text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import own_rank, torch
from ...ranks import facts, streams
from .._samples import Sample, readable
from .._steps import BEFORE_STEP, parameters
from .._tensors import Slot
from ._targets import TO_EMPTY, is_distributed, speaks

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A model that was built on the meta device computes garbage, or its tied weights train apart.",
    cause="`to_empty` gives every tensor new memory. A buffer or a layer that no checkpoint holds is never filled.",
    remedy="Reads a few elements of each tensor after `to_empty`, and again before the first step. Warns of those that "
    "nothing has written to, and of weights that were tied and no longer are.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/huggingface/transformers/issues/45902",
)
PATCH.probe(facts.require_audit)

_MOST_CALLS = 64
# Position tables, whose elements are never all equal once they have been filled.
_NEVER_EVEN = re.compile(r"freq|rope|rotary|position_ids|(^|_)(cos|sin)(_|$)")


def _is_judge() -> bool:
    """Only rank 0 looks for unfilled tensors. The others' may be filled by a broadcast, which leaves no trace."""
    return not own_rank()


def _stamp(slot: Slot) -> tuple[int, ...] | None:
    """Returns a value that changes when the tensor is replaced, and at any write that autograd sees."""
    tensor, part = slot.get(), readable(slot.get())
    if part is None or part.is_inference() or not part.numel():
        return None
    return part.data_ptr(), tensor._version, part._version


class _Emptied:
    """The tensors that one to_empty call has left uninitialised."""

    def __init__(self, slots: list[Slot], ties: list[list[Slot]]) -> None:
        self.where, self.ties = f"to_empty at {callsite.user_line()}", ties
        self._slots = slots
        stamps = {slot: _stamp(slot) for slot in slots if _is_judge()}
        self._stamps = {slot: stamp for slot, stamp in stamps.items() if stamp}
        self._excused: set[tuple[str, tuple[int, ...] | None]] = set()
        self._before = self._sample()
        self._after: Sample | None = None
        self._indices: list[int] = []  # for each tensor of the second sample, its index in the first

    def _sample(self) -> Sample | None:
        tensors = [readable(slot.get()) for slot in self._stamps]
        return Sample(tensors) if len({each.device for each in tensors}) == 1 else None

    def excuse(self, keys: set[str]) -> Iterator[None]:
        """Wraps a call that copies tensors onto themselves, so that it counts as filling only those named in `keys`."""
        untouched = [slot for slot in self._stamps if slot.name not in keys and self._is_untouched(slot)]
        yield
        self._excused.update((slot.name, _stamp(slot)) for slot in untouched)

    def _is_untouched(self, slot: Slot) -> bool:
        stamp = _stamp(slot)
        return stamp is not None and (stamp == self._stamps[slot] or (slot.name, stamp) in self._excused)

    def is_trained_by(self, optimizer: Any) -> bool:
        """Returns whether the optimizer holds any of these tensors. Another model, like an EMA, may be filled later."""
        return not {id(slot.get()) for slot in self._slots}.isdisjoint(map(id, parameters(optimizer)))

    def look_again(self) -> None:
        self._indices = [at for at, slot in enumerate(self._stamps) if self._is_untouched(slot)]
        self._stamps = {slot: stamp for slot, stamp in self._stamps.items() if self._is_untouched(slot)}
        self._after = self._sample() if self._before else None

    def unfilled(self) -> list[str] | None:
        """Returns the names of the tensors that were never filled, or None until the samples have reached the host."""
        if not (self._before and self._after):
            return []
        if not all(each.is_ready for each in (self._after, *state.old_buffers)):
            return None
        old = {digest for each in state.old_buffers for digest in each.digests()}
        before, found = (
            self._before.digests(),
            zip(self._stamps, self._indices, self._after.digests(), self._after.are_even()),
        )
        # A write through .data shows only in the values. A constant tensor is excused, since filling it with zeros or
        # ones may have changed no value.
        return [
            slot.name
            for slot, at, now, is_even in found
            if now == before[at] and now not in old and (not is_even or _NEVER_EVEN.search(slot.attribute))
        ]


class _State:
    def __init__(self) -> None:
        self.emptied: list[_Emptied] = []
        # The buffers that to_empty has freed. A tensor that gets the memory of its twin has the right values at once.
        self.old_buffers: list[Sample] = []
        self.broadcasts = 0
        # Models emptied after the first step are not checked: they may reuse memory that already has the right values.
        self.has_stepped = False


state = PATCH.keeps(_State)


@PATCH.guard(TO_EMPTY)
def note_the_memory(invocation: Invocation) -> Iterator[None]:
    if state.has_stepped or len(state.emptied) >= _MOST_CALLS or streams.is_capturing():
        return
    root = invocation["self"]
    modules = root.named_modules() if invocation["recurse"] is not False else [("", root)]
    slots = [
        Slot(f"{path}.{name}".lstrip("."), ref(each), name)
        for path, each in modules
        for name in (*each._parameters.keys(), *each._buffers.keys())
    ]
    sharing: dict[int, list[Slot]] = {}
    for slot in (each for each in slots if getattr(each.get(), "requires_grad", False)):
        sharing.setdefault(id(slot.get()), []).append(slot)
    if _is_judge():
        state.old_buffers += _sample_the_buffers(slots)
    yield
    if invocation.error is None:
        state.emptied.append(_Emptied(slots, [each for each in sharing.values() if len(each) > 1]))


def _sample_the_buffers(slots: list[Slot]) -> list[Sample]:
    buffers = [readable(each.get()) for each in slots if not isinstance(each.get(), torch.nn.Parameter)]
    buffers = [each for each in buffers if each is not None and each.numel()]
    return [Sample([each for each in buffers if each.device == device]) for device in {each.device for each in buffers}]


@PATCH.guard(Target("torch.distributed.checkpoint.state_dict", "set_model_state_dict", "model model_state_dict", True))
def note_a_load(invocation: Invocation) -> Iterator[None] | None:
    given = invocation["model_state_dict"]
    return state.emptied[-1].excuse(set(given)) if state.emptied and given and not state.has_stepped else None


@PATCH.guard(Target("torch.distributed", "_broadcast_coalesced", optional=True))
def note_ddps_broadcast(invocation: Invocation) -> Iterator[None] | None:
    state.broadcasts += 1  # DDP broadcasts in each forward pass, so limit this for a job that never steps
    is_early = state.emptied and not state.has_stepped and state.broadcasts <= _MOST_CALLS
    return state.emptied[-1].excuse(set()) if is_early else None


@PATCH.on(BEFORE_STEP)
def check(optimizer: Any) -> None:
    is_first, state.has_stepped = not state.has_stepped, True
    if not state.emptied or streams.is_capturing():
        return
    waiting, state.emptied = state.emptied if is_distributed() else [], []
    for emptied in (each for each in waiting if not is_first or each.is_trained_by(optimizer)):
        if is_first:
            emptied.look_again()
            _check_the_ties(emptied)
        names = emptied.unfilled()
        state.emptied += [emptied] * (names is None)
        if names and _is_judge():
            PATCH.doubt(
                f"training has begun, and {text.names(names)} still hold{'s' * (len(names) == 1)} the "
                f"uninitialised memory of {emptied.where}",
                "fill them after to_empty. A checkpoint holds no buffer with persistent=False, and no new layer.",
                once="unfilled",
            )
    if not state.emptied:
        state.old_buffers.clear()


def _check_the_ties(emptied: _Emptied) -> None:
    for tie in emptied.ties:
        parts = [readable(slot.get()) for slot in tie]
        if all(each is not None for each in parts) and len({each.data_ptr() for each in parts}) > 1 and speaks(PATCH):
            first, second = (text.printable(slot.name) for slot in tie[:2])
            PATCH.doubt(
                f"`{first}` and `{second}` were tied before {emptied.where}, and are now trained as two tensors",
                f"tie them again after to_empty, as in `model.{second} = model.{first}`.",
                once="ties",
            )
