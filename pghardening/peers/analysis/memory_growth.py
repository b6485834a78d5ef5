"""Says whose memory has grown, from the samples in the ranks' last states."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple, Sequence

from ...core import text
from ..records.last_states import LastState, MemorySample

_LEAST_BYTES = 64 << 20
_LEAST_SHARE = 0.05


class _Growth(NamedTuple):
    rank: int
    before: MemorySample
    after: MemorySample

    @property
    def size(self) -> int:
        return _total(self.after) - _total(self.before)


def _total(sample: MemorySample) -> int:
    return sample.own + sample.workers


def _growth(state: LastState) -> _Growth:
    """Looks at the later half of the training, since every job grows while it starts."""
    samples = [each for each in state.memory if each.step] or state.memory
    middle = (samples[0].time + samples[-1].time) / 2
    before = [each for each in samples if each.time <= middle]
    return _Growth(state.rank, (before or samples)[-1], samples[-1])


def lines(states: Sequence[LastState]) -> list[str]:
    growths = sorted((_growth(each) for each in states if each.memory), key=lambda each: -each.size)
    if not growths or growths[0].size < max(_LEAST_BYTES, _LEAST_SHARE * _total(growths[0].before)):
        return []
    rank, before, after = growths[0]
    line = (
        f"  The memory of rank {rank} grew from {text.size(_total(before))} to {text.size(_total(after))} "
        f"in its last {after.time - before.time:.0f} s"
    )
    if after.workers > before.workers:
        line += f", and its workers' part from {text.size(before.workers)} to {text.size(after.workers)}"
    alike = [each.rank for each in growths[1:] if each.size >= growths[0].size / 2]
    rest = growths[1 + len(alike) :]
    if alike:
        line += f". On {text.ranks(alike)} it grew at least half as much"
    if rest:
        usual = median(_total(each.after) for each in rest)
        line += f". The other ranks typically had {text.size(usual)}"
    return [line]
