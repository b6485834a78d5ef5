"""Runs guards around an upstream call, so that their faults stay their own and upstream runs once."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence, Tuple

from .patch import Guard, Patch

Step = Tuple[Patch, Guard]
Launch = Callable[..., Any]  # calls a function with args and kwargs; takes `splits` too, if the call has them
_NOWHERE = 1 << 20


class Invocation:
    """One call of an upstream function, with its arguments by name.

    Before its `yield` a guard may set arguments or `function`. After it, it may set `result` or `error`.
    """

    __slots__ = ("args", "error", "function", "kwargs", "places", "result")

    def __init__(self, function: Callable[..., Any], places: dict[str, int], args: Any, kwargs: Any) -> None:
        self.function = function
        self.places = places  # of upstream's parameters
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None
        self.error: BaseException | None = None

    def __getitem__(self, name: str) -> Any:
        """None for an argument that the caller left out."""
        args, place = self.args, self.places.get(name, _NOWHERE)
        return args[place] if place < len(args) else self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        place = self.places.get(name, _NOWHERE)
        if place < len(self.args):
            self.args = (*self.args[:place], value, *self.args[place + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}


def run(steps: Sequence[Step], invocation: Invocation, launch: Launch | None = None) -> Any:
    suspended: list[tuple[Patch, Iterator[None]]] = []
    try:
        for patch, guard in steps:
            untouched = invocation.function, invocation.args, invocation.kwargs
            try:
                rest = guard(invocation)
                if rest is not None and next(rest, True) is None:
                    suspended.append((patch, rest))
            except Exception as error:
                patch.contain(error)
                invocation.function, invocation.args, invocation.kwargs = untouched
        if launch:
            invocation.result = launch(invocation.function, invocation.args, invocation.kwargs)
        else:
            invocation.result = invocation.function(*invocation.args, **invocation.kwargs)
    except BaseException as error:
        invocation.error = error
    while suspended:
        patch, rest = suspended.pop()
        try:
            try:
                next(rest, None)
            except Exception as error:
                patch.contain(error)
        except BaseException as error:
            invocation.error = error
    if invocation.error is None:
        return invocation.result
    try:
        raise invocation.error
    finally:
        invocation.error = None  # its traceback holds this frame, and so the caller's tensors
