"""A *path* is the job's stack at one moment, with the frames of frameworks and of torch, and without any variable."""

from __future__ import annotations

import os
import sys
import zlib
from functools import cached_property, lru_cache
from inspect import CO_NESTED
from types import FrameType
from typing import Hashable, NamedTuple, Sequence

from . import bytecode, callsite, text
from .callsite import FRAMEWORK, OURS, PLUMBING, USER, Place

TORCH = "torch"  # as a frame's package, it also stands for Python's own library
_MOST_PATHS = 4096
_MOST_FRAMES = 48
_FORWARDERS = ("__call__", "_call_impl", "_wrapped_call_impl")


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    package: str = ""  # empty for the user's own code
    loops: Sequence[int] = ()  # the first line of each loop that it is in

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_public(self) -> bool:
        return not any(part.startswith("_") for part in self.function.split("."))


class Path:
    """Equal stacks share one Path, so it is compared by identity."""

    def __init__(self, site: str, places: Sequence[Place] = (), is_in_backward: bool = False) -> None:
        self.site = site  # the user's own line, in words
        self.places = places  # the innermost first
        self.is_in_backward = is_in_backward

    @cached_property
    def digest(self) -> int:
        """Equal on ranks whose paths are."""
        return zlib.crc32(repr([(code.co_name, line) for code, line in self.places]).encode())

    @cached_property
    def frames(self) -> list[Frame]:
        """The frames that say something to a reader, the outermost first."""
        kept: list[Frame] = []
        for place in reversed(self.places):
            is_within_torch = bool(kept) and kept[-1].package == TORCH and _owner(place) == PLUMBING
            if _starts_a_process_or_thread(place):
                kept = []
            elif not is_within_torch and not _only_forwards(place):
                kept.append(_frame(place))
        return kept[:_MOST_FRAMES]


class _Known(NamedTuple):
    path: Path
    places: list[Place]  # holds the code objects, so that their ids are not reused


_known: dict[int, _Known] = {}
_places: dict[tuple[int, int], Place] = {}  # for the paths to share
_by_lines: dict[int, Path] = {}  # a job that calls `eval` has new code objects every time


def current(skip: int = 0, backward: Path | None = None) -> Path:
    """Returns the caller's path. Every launch asks for one, so a known stack costs one walk and one look-up.

    The `skip` innermost frames are not walked. `backward` is the path of the backward pass that the caller runs in.
    """
    parts: list[Hashable] = [backward]
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame:
        parts.append(id(frame.f_code))
        parts.append(frame.f_lasti)
        frame = frame.f_back
    key = hash(tuple(parts))  # a deep stack's parts are too many to keep
    known = _known.get(key)
    if not known:
        known = _remember(key, callsite.places_from(sys._getframe(skip + 1)), backward)
    return known.path


def _remember(key: int, places: list[Place], backward: Path | None) -> _Known:
    if len(_known) >= _MOST_PATHS:
        _known.clear()
        _by_lines.clear()
        _places.clear()
    places = [_places.setdefault((id(code), line), (code, line)) for code, line in places]
    path = of(places, backward)
    lines = hash((backward, *((code.co_filename, code.co_name, line) for code, line in path.places)))
    return _known.setdefault(key, _Known(_by_lines.setdefault(lines, path), places))


def of(places: Sequence[Place], backward: Path | None = None) -> Path:
    places = [each for each in places if _owner(each) != OURS]
    if not backward:
        return Path(_site(places), places)
    if places[-len(backward.places) :] != backward.places:  # autograd's own threads have no outer frames
        places += backward.places
    site = _site(places)
    if site == backward.site:
        site += " in backward()"
    return Path(site, places, is_in_backward=True)


@lru_cache(maxsize=_MOST_PATHS)
def inside(backward: Path) -> Path:
    """Returns the path of the launches that autograd makes from C++ during that backward pass."""
    return of(backward.places, backward)


def _owner(place: Place) -> int:
    return callsite.owner_of(place[0].co_filename)


def _site(places: Sequence[Place]) -> str:
    """Returns the innermost line of user code or, if all code is in installed packages, of the code above torch."""
    if not places:
        return ""
    code, line = min(places, key=_owner)
    return text.printable(f"{os.path.basename(code.co_filename)}:{line}")


def _starts_a_process_or_thread(place: Place) -> bool:
    return place[0].co_name == "_bootstrap" and _owner(place) == PLUMBING


def _only_forwards(place: Place) -> bool:
    """A library's nested function is nearly always a decorator's."""
    code, _ = place
    if _owner(place) == USER:
        return False
    if os.path.basename(code.co_filename) == "contextlib.py":
        return True
    return bool(code.co_flags & CO_NESTED) or code.co_name in _FORWARDERS


def _frame(place: Place) -> Frame:
    code, line = place
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    frame = Frame(text.printable(name), text.printable(os.path.basename(code.co_filename)), line or 0)
    if _owner(place) == PLUMBING:
        return frame._replace(package=TORCH)
    if _owner(place) == FRAMEWORK:
        frame = frame._replace(package=callsite.package_of(code.co_filename))
    return frame._replace(loops=bytecode.loops_round(code, frame.line))
