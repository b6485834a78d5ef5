"""How a reproduction says what its patch must achieve. It bears the patch's name, in the file named as its folder."""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

Program = Callable[[int], object]  # takes the rank. A wrong result is an AssertionError.


class Reproduction(NamedTuple):
    program: Program
    must_work: bool  # with the patch, every rank ends well. Otherwise the patch must warn or refuse.
    world: int
    seconds: float  # after which it counts as a hang


def works(world: int = 2, seconds: float = 15) -> Callable[[Program], Reproduction]:
    return partial(Reproduction, must_work=True, world=world, seconds=seconds)


def is_reported(world: int = 2, seconds: float = 15) -> Callable[[Program], Reproduction]:
    return partial(Reproduction, must_work=False, world=world, seconds=seconds)
