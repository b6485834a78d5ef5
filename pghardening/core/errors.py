"""The error, the warning, and the shape of a message."""

from __future__ import annotations

from .settings import toggle


class HardeningWarning(UserWarning):
    """Something that may be deliberate, or that the mode `warn` lets through."""


class HardeningError(RuntimeError):
    """A call that is certainly wrong. It is also an instance of the error that upstream would raise."""

    _like: type[BaseException] = RuntimeError

    def __reduce__(self) -> tuple[object, ...]:
        return error_like, (self._like, str(self))


_subclasses: dict[type[BaseException], type[HardeningError]] = {}


def error_like(kind: type[BaseException], text: str) -> HardeningError:
    """A HardeningError that `except kind` catches too."""
    if issubclass(kind, HardeningError):
        kind = kind._like
    if issubclass(HardeningError, kind):
        return HardeningError(text)
    try:
        if kind not in _subclasses:
            # `kind` may want other arguments, or print them in its own way.
            body = {"_like": kind, "__init__": BaseException.__init__, "__str__": BaseException.__str__}
            _subclasses[kind] = type("HardeningError", (HardeningError, kind), {**body, "__module__": __name__})
        return _subclasses[kind](text)
    except TypeError:  # `kind` is final, or its __new__ wants other arguments
        return HardeningError(text)


def message(patch_name: str, problem: str, fix: str) -> str:
    return f"pghardening[{patch_name}]: {problem}\nFix: {fix}\nTurn off: {toggle(patch_name)}=off"
