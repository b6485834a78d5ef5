"""Says in which steps the replicas are read. It goes by the step's number, so that all ranks choose alike."""

from __future__ import annotations

from typing import NamedTuple

BURST = 3  # steps in a row. A shorter difference is taken as deliberate, such as a perturbation.
_EVERY_STEP_UNTIL = 48
_YOUNG_UNTIL = 256
_YOUNG_PERIOD = 8
_STEADY_PERIOD = 16
_LONGEST_PERIOD = 90


class Schedule(NamedTuple):
    """A burst of steps is read once in every `period`."""

    period: int

    def is_due(self, step: int) -> bool:
        return (step - 1) % self.period < BURST

    def readings_with_a_whole_burst(self, step: int) -> int:
        """How many of the readings up to that step's it takes to include a whole burst."""
        if self.period <= BURST:
            return BURST
        return BURST + ((step - 1) % self.period + 1) % BURST


EVERY_STEP = Schedule(1)


def of_a_few_parameters(step: int) -> Schedule:
    """For a job whose gradients are being reduced, and whose optimizer we see."""
    if step <= _EVERY_STEP_UNTIL:
        return EVERY_STEP
    return Schedule(_YOUNG_PERIOD if step <= _YOUNG_UNTIL else _STEADY_PERIOD)


def of_all_parameters(count: int, step: int) -> Schedule:
    """The more there are, the rarer."""
    least = 4 if step <= _EVERY_STEP_UNTIL else 2 * _STEADY_PERIOD
    return Schedule(min(_LONGEST_PERIOD, max(count // 8, least)))
