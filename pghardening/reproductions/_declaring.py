"""Decorators that declare what a reproduction's patch must achieve.

A reproduction has its patch's name, and is in the file named after the patch's folder.
"""

from __future__ import annotations

from functools import partial
from typing import Callable, NamedTuple

Program = Callable[[int], object]  # takes the rank. A wrong result is an AssertionError.


class Reproduction(NamedTuple):
    program: Program
    must_work: bool  # with the patch, every rank ends well. Otherwise the patch must warn or refuse.
    world: int
    seconds: float  # the time after which the program counts as hung
    beside: str = ""  # a patch that is on in both runs, whose message this one adds to


def works(world: int = 2, seconds: float = 15, beside: str = "") -> Callable[[Program], Reproduction]:
    return partial(Reproduction, must_work=True, world=world, seconds=seconds, beside=beside)


def is_reported(world: int = 2, seconds: float = 15) -> Callable[[Program], Reproduction]:
    return partial(Reproduction, must_work=False, world=world, seconds=seconds)
