"""Finds the user's own line among the frames of torch, frameworks and this package."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Iterator, Sequence, Tuple

from . import text
from .settings import PACKAGE_FOLDER

Place = Tuple[CodeType, int]  # a frame's code and line. Lists of places go from the innermost outwards.

_PACKAGE = PACKAGE_FOLDER + os.sep
_PYTHON = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(sys.executable or os.__file__) + os.sep, "<frozen")
# Whose code a frame runs. The lower, the more it says to the user.
USER = 0
FRAMEWORK = 1
PLUMBING = 2  # torch and Python
OURS = 3


@lru_cache(maxsize=4096)
def owner_of(file: str) -> int:
    if file.startswith(f"{_PACKAGE}reproductions{os.sep}"):  # these count as user code in `verify`
        return USER
    if file.startswith(_PACKAGE):
        return OURS
    if any(f"{os.sep}{part}" in file for part in ("torch/distributed/", "torch/nn/", "torch/autograd/")):
        return PLUMBING
    package = package_of(file)
    if package:
        return PLUMBING if package in ("torch", "wrapt", "typing_extensions.py") else FRAMEWORK
    return PLUMBING if file.startswith(_PYTHON) else USER


def package_of(file: str) -> str:
    """Returns the installed package that holds the file, if any."""
    return file.partition("-packages" + os.sep)[2].partition(os.sep)[0]


def is_ours(file: str) -> bool:
    return owner_of(file) == OURS


def is_a_patch(file: str) -> bool:
    return file.startswith(f"{_PACKAGE}patches{os.sep}")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def places_from(frame: FrameType) -> list[Place]:
    return [(each.f_code, each.f_lineno) for each in _outwards(frame)]


def user_frame(frame: FrameType | None = None) -> FrameType:
    """Returns the innermost frame of user code or, if all code is in installed packages, of the code above torch."""
    # Start at the caller. A variable that held this frame would form a cycle, and keep every caller's tensors alive.
    frame = frame or sys._getframe(1)
    best = frame
    nearest = OURS
    while frame:
        owner = owner_of(frame.f_code.co_filename)
        if owner == USER:
            return frame
        if owner < nearest:
            best = frame
            nearest = owner
        frame = frame.f_back
    return best


def has_user_code(places: Sequence[Place]) -> bool:
    return any(owner_of(code.co_filename) == USER for code, _ in places)


def user_line() -> str:
    """Returns the user's line as `file:line`."""
    user = user_frame(sys._getframe(1))
    return f"{user.f_code.co_filename.rpartition(os.sep)[2]}:{user.f_lineno}"


def calling_file_of_torch() -> str:
    """Returns the name of the file that called the guarded function, or "" if that file is not torch's."""
    files = (frame.f_code.co_filename for frame in _outwards(sys._getframe(1)))
    file = next((each for each in files if owner_of(each) != OURS), "")
    if owner_of(file) != PLUMBING or f"{os.sep}torch{os.sep}" not in file:
        return ""
    return os.path.basename(file)


def user_place(places: Sequence[Place]) -> str:
    """Returns the line and function that `user_frame` would find."""
    return _described(*min(places, key=lambda each: owner_of(each[0].co_filename))) if places else ""


def _described(code: CodeType, line: int) -> str:
    return text.printable(f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}")


def stack(places: Sequence[Place], most: int = 6) -> list[str]:
    """Lists the two innermost frames and as many user frames as fit, outermost first, without source or values."""
    owners = [owner_of(code.co_filename) for code, _ in places]
    others = [depth for depth, owner in enumerate(owners) if owner != OURS]
    users = [depth for depth, owner in enumerate(owners) if owner == USER]
    kept = sorted(list(dict.fromkeys([*others[:2], *(users or others)]))[:most], reverse=True)
    return [_described(*places[depth]) for depth in kept]


def places_of(error: BaseException) -> list[Place]:
    return [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)][::-1]


def stack_of(error: BaseException) -> list[str]:
    return stack(places_of(error))


def uncaught_error() -> BaseException | None:
    """Returns the exception that ended the main thread, if any. Test runners and shells set `sys.last_value` too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    outermost = error.__traceback__.tb_frame
    if outermost.f_back or outermost.f_globals.get("__name__") not in ("__main__", "runpy"):
        return None
    return error


def was_raised_in_torch_distributed(error: BaseException) -> bool:
    places = places_of(error)
    file = places[0][0].co_filename if places else ""
    return any(f"{os.sep}torch{os.sep}{part}" in file for part in ("distributed", "nn/parallel", "futures"))
