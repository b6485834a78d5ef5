"""Has the patches check each distinct call once, and remembers what they want done on its repeats."""

from __future__ import annotations

from threading import RLock
from typing import Any, Callable, Sequence

from ..core import callsite
from ..core.patch import Inspection, Patch
from ..core.upstream import torch
from . import groups, keys
from .call import Call, Outer
from .table import Spec

_REMEMBERED_CALLS = 1024  # of each function
# Inside a coalescing manager these are only queued, and launched later in another form. NCCL also merges the others.
_DEFERRED = ("all_reduce", "all_gather_single", "reduce_scatter_single")

_lock = RLock()
_checkers: list[Patch] = []
planners: dict[str, Planner] = {}  # by the function's name
on_first_async_call: list[Callable[[], None]] = []


def configure(checkers: Sequence[Patch]) -> None:
    forget_calls()
    groups.forget(everything=True)
    _checkers[:] = checkers
    planners.clear()
    on_first_async_call.clear()


def forget_calls_and_destroyed_groups() -> None:
    forget_calls()
    groups.forget()


def forget_calls() -> None:
    for planner in planners.values():
        planner.known.clear()


def may_have_missed_a_message() -> bool:
    return any(planner.has_given_up for planner in list(planners.values()) if planner.spec.is_p2p)


class Planner:
    """The known calls of one function."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.known: dict[Any, Call] = {}  # by key
        # Made at the first call, to keep the import short.
        self._read_key: keys.Reader | None = None
        self._read_operands: keys.Reader | None = None
        self.has_given_up = False  # on the arguments of some call
        self.coalescing = groups.registry("pg_coalesce_state")

    def plan(self, args: Any, kwargs: Any, outer: tuple[str, int] | None) -> Call | None:
        """None for a call that is left alone."""
        read_key = self._read_key = self._read_key or keys.key_reader(self.spec)
        try:
            key = read_key(*args, **kwargs)
            call = self.known.get((key, outer) if outer else key)
        except Exception as error:  # not tensors that we know, or arguments that upstream will reject by itself
            if callsite.is_from_a_signal_handler(error):
                raise
            self.has_given_up = True
            return None
        if key[0] in self.coalescing and self._is_coalesced(key[0]):
            return None
        if not call:
            arguments = {**dict(zip(self.spec.parameters, args)), **kwargs}
            call = _describe(self.spec, key[0], arguments, Outer(*outer) if outer else None)
            if call and _check(call):  # one that drew a warning may come again from another line
                if len(self.known) >= _REMEMBERED_CALLS:
                    self.known.clear()
                self.known[(key, outer) if outer else key] = call
        return call

    def _is_coalesced(self, handle: Any) -> bool:
        group = groups.find(handle)
        return self.spec.kind in _DEFERRED or bool(group and "nccl" in group.backends.values() and not self.spec.is_p2p)

    def inspect(self, call: Call, args: Any, kwargs: Any) -> Any:
        """Runs the call's inspections, and returns its Splits if it has any."""
        read_operands = self._read_operands = self._read_operands or keys.operand_reader(self.spec)
        try:
            source, target, splits = read_operands(*args, **kwargs)
        except (TypeError, IndexError, AttributeError):  # upstream will reject these arguments by itself
            return None
        for patch, look in call.inspections:
            try:
                look(source, target, splits)
            except Exception as error:
                patch.contain(error)
        return splits


def _describe(spec: Spec, handle: Any, arguments: dict[str, Any], outer: Outer | None) -> Call | None:
    try:
        group = groups.find(handle)
        # Under torch.jit.trace, sizes are tensors.
        call = Call(spec, group, arguments, outer) if group and not torch._C._get_tracing_state() else None
        if call and call.is_async:
            with _lock:  # so that no thread gets its handle before this is done
                while on_first_async_call:
                    on_first_async_call.pop()()
    except Exception as error:
        _checkers[0].contain(error)
        return None
    return call


def _check(call: Call) -> bool:
    """Returns whether no patch had anything to say."""
    is_quiet = True
    for patch in _checkers:
        fired = patch.fired
        try:
            guard = patch.check_call(call) if patch.check_call else None
            if isinstance(guard, Inspection):
                call.inspections.append((patch, guard.look))
            elif guard:
                call.steps.append((patch, guard))
        except Exception as error:
            patch.contain(error)
        is_quiet = is_quiet and patch.fired == fired
    # A send is made of an isend, which must find this thread busy. A launch sees to that by itself.
    if not call.steps and (call.spec.has_parts or not call.inspections):
        call.shortcut = call.launch or (None if call.spec.is_p2p else _plainly)
    return is_quiet


def _plainly(function: Any, args: Any, kwargs: Any, splits: Any = None) -> Any:
    return function(*args, **kwargs)
