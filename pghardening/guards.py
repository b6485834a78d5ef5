"""Runs guards around an upstream call, so that their faults stay their own and upstream runs once."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Sequence, Tuple

from .errors import HardeningError, HardeningWarning
from .patch import Guard, Patch

Step = Tuple[Patch, Guard]
Launch = Callable[[Any, Any, Any], Any]  # calls a function with args and kwargs
MEANT = (HardeningError, HardeningWarning)  # a warning is raised under `-W error`


class Invocation:
    """One call of an upstream function, with its arguments by name.

    Before its `yield` a guard may set arguments or `function`. After it, it may set `result` or `error`.
    """

    __slots__ = ("args", "error", "function", "kwargs", "names", "result")

    def __init__(self, function: Callable[..., Any], names: Sequence[str], args: Any, kwargs: Any) -> None:
        self.function, self.names, self.args, self.kwargs = function, names, args, kwargs
        self.result: Any = None
        self.error: BaseException | None = None

    def __getitem__(self, name: str) -> Any:
        """None for an argument that the caller left out."""
        if name in self.names[: len(self.args)]:
            return self.args[self.names.index(name)]
        return self.kwargs.get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.names[: len(self.args)]:
            index = self.names.index(name)
            self.args = (*self.args[:index], value, *self.args[index + 1 :])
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
            except MEANT:
                raise
            except Exception as fault:
                patch.fault(fault)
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
            next(rest, None)
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, MEANT):
                patch.fault(error)
            else:
                invocation.error = error
    if invocation.error is None:
        return invocation.result
    try:
        raise invocation.error
    finally:
        invocation.error = None  # its traceback holds this frame, and so the caller's tensors
