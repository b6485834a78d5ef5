"""Finds the user's own line among the frames of torch, frameworks and this package."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from traceback import walk_tb
from types import FrameType
from typing import Iterator

from .settings import PACKAGE_FOLDER

_PACKAGE = PACKAGE_FOLDER + os.sep
_PYTHON = (
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(sys.executable or os.__file__) + os.sep,
    "<frozen",
)
_USER, _FRAMEWORK, _PLUMBING, _OURS = range(4)


@lru_cache(maxsize=4096)
def _owner(file: str) -> int:
    if file.startswith(_PACKAGE):
        return _OURS
    if any(f"{os.sep}{part}" in file for part in ("torch/distributed/", "torch/nn/", "torch/autograd/")):
        return _PLUMBING
    _, installed, inside = file.partition("-packages" + os.sep)
    if installed:
        return _PLUMBING if inside.split(os.sep)[0] in ("torch", "wrapt", "typing_extensions.py") else _FRAMEWORK
    return _PLUMBING if file.startswith(_PYTHON) else _USER


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def user_frame(frame: FrameType | None = None) -> FrameType:
    """The innermost frame of the user's code or, where all of it is installed, of the code above torch."""
    # Not this frame: held by its own variable, it would keep every caller's tensors alive.
    best = frame = frame or sys._getframe(1)
    nearest = _OURS
    while frame:
        owner = _owner(frame.f_code.co_filename)
        # A patch's reproduction stands for the user in `verify`.
        if owner == _USER or (owner == _OURS and frame.f_code.co_name == "reproduce"):
            return frame
        if owner < nearest:
            best, nearest = frame, owner
        frame = frame.f_back
    return best


def _place(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def user_line(frame: FrameType | None = None) -> str:
    return _place(user_frame(frame))


def stack(frame: FrameType, most: int = 6) -> list[str]:
    """Outermost first: the innermost frames, and as many of the user's as fit. No source, no values."""
    frames = [each for each in _outwards(frame) if _owner(each.f_code.co_filename) != _OURS]
    users = [each for each in frames if _owner(each.f_code.co_filename) == _USER]
    kept = list(dict.fromkeys([*frames[:2], *(users or frames)]))[:most]
    return [f"{_place(each)} in {each.f_code.co_name}" for each in reversed(frames) if each in kept]


def is_from_a_signal_handler(error: BaseException) -> bool:
    """Whether the job's own handler raised it, while our code happened to run. Only a handler is given its caller."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    for interrupted, frame in zip(frames, frames[1:]):
        values = [] if _owner(frame.f_code.co_filename) == _OURS else list(frame.f_locals.values())
        if any(each is interrupted for value in values for each in (value if type(value) is tuple else [value])):
            return True
    return False
