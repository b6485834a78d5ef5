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
_USER, _FRAMEWORK, _PLUMBING, _OURS = range(4)
_MOST_LINES = 4096
_lines: dict[tuple[str, int], str] = {}


@lru_cache(maxsize=4096)
def _owner(file: str) -> int:
    if file.startswith(f"{_PACKAGE}reproductions{os.sep}"):  # these count as user code in `verify`
        return _USER
    if file.startswith(_PACKAGE):
        return _OURS
    if any(f"{os.sep}{part}" in file for part in ("torch/distributed/", "torch/nn/", "torch/autograd/")):
        return _PLUMBING
    _, installed, inside = file.partition("-packages" + os.sep)
    if installed:
        return _PLUMBING if inside.split(os.sep)[0] in ("torch", "wrapt", "typing_extensions.py") else _FRAMEWORK
    return _PLUMBING if file.startswith(_PYTHON) else _USER


def is_ours(file: str) -> bool:
    return _owner(file) == _OURS


def is_a_patch(file: str) -> bool:
    return file.startswith(f"{_PACKAGE}patches{os.sep}")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def user_frame(frame: FrameType | None = None) -> FrameType:
    """Returns the innermost frame of user code or, if all code is in installed packages, of the code above torch."""
    # Start at the caller. A variable that held this frame would form a cycle, and keep every caller's tensors alive.
    best = frame = frame or sys._getframe(1)
    nearest = _OURS
    while frame:
        owner = _owner(frame.f_code.co_filename)
        if owner == _USER:
            return frame
        if owner < nearest:
            best, nearest = frame, owner
        frame = frame.f_back
    return best


def has_user_code(places: Sequence[Place]) -> bool:
    return any(_owner(code.co_filename) == _USER for code, _ in places)


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def user_line() -> str:
    """Returns the user's line as `file:line`. The strings are cached, because every launch asks for one."""
    user = user_frame(sys._getframe(1))
    key = user.f_code.co_filename, user.f_lineno
    return _lines.get(key) or (_lines.setdefault(key, _place(user)) if len(_lines) < _MOST_LINES else _place(user))


def calling_file_of_torch() -> str:
    """Returns the name of the file that called the guarded function, or "" if that file is not torch's."""
    files = (frame.f_code.co_filename for frame in _outwards(sys._getframe(1)))
    file = next((each for each in files if _owner(each) != _OURS), "")
    return os.path.basename(file) if _owner(file) == _PLUMBING and f"{os.sep}torch{os.sep}" in file else ""


def user_place(places: Sequence[Place]) -> str:
    """Returns the line and function that `user_frame` would find."""
    return _described(*min(places, key=lambda each: _owner(each[0].co_filename))) if places else ""


def _described(code: CodeType, line: int) -> str:
    return text.printable(f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}")


def stack(places: Sequence[Place], most: int = 6) -> list[str]:
    """Lists the two innermost frames and as many user frames as fit, outermost first, without source or values."""
    owners = [_owner(code.co_filename) for code, _ in places]
    others = [depth for depth, owner in enumerate(owners) if owner != _OURS]
    users = [depth for depth, owner in enumerate(owners) if owner == _USER]
    kept = sorted(list(dict.fromkeys([*others[:2], *(users or others)]))[:most], reverse=True)
    return [_described(*places[depth]) for depth in kept]


def stack_of(error: BaseException) -> list[str]:
    return stack([(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)][::-1])


def uncaught_error() -> BaseException | None:
    """Returns the exception that ended the main thread, if any. Test runners and shells set `sys.last_value` too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    outermost = error.__traceback__.tb_frame if error and error.__traceback__ else None
    is_main = outermost and not outermost.f_back and outermost.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_main and not hasattr(sys, "ps1") else None


def was_raised_in_torch_distributed(error: BaseException) -> bool:
    files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
    return bool(files) and any(
        f"{os.sep}torch{os.sep}{part}" in files[-1] for part in ("distributed", "nn/parallel", "futures")
    )
