"""The path that every call in the table takes.

Checks see only metadata, so each distinct call is checked once. A repeat costs one look-up, and the
guards that the checks returned for it.
"""

from __future__ import annotations

import os
import sys
from threading import get_ident
from typing import Any, Callable, Iterator, Sequence

from .. import compiler
from ..guards import MEANT, Invocation, Step, run
from ..patch import Guard, Inspection, Patch, Target
from ..upstream import C10D, c10d
from . import groups, keys
from .call import Call, Outer
from .table import ABORT, BATCH, DESTROY, Spec

_REMEMBERED_CALLS = 1024  # of each function
# Inside a coalescing manager these are only queued, and launched later in another form.
_DEFERRED = ("all_reduce", "all_gather_single", "reduce_scatter_single")

_checkers: list[Patch] = []
_calls: dict[str, dict[Any, Call]] = {}  # by name, then by key
_planners: dict[str, Callable[[Any, Any, Outer | None], Call | None]] = {}
# Threads inside a tensor call, each with that call's entry in the ledger, if it has one. What upstream calls from
# there is the same call.
busy: dict[int, Any] = {}
on_first_async_call: list[Callable[[], None]] = []
scopes: dict[int, Scope] = {}  # by thread


class Scope:
    """A call that is made of other calls: an object call, or a batch of sends and receives."""

    def __init__(self, name: str, call: Call | None = None) -> None:
        self.name, self.call = name, call
        self.stage = 0  # how many calls an object call has made
        self.size_steps: list[Step] = []  # further guards for the first call inside, which brings the sizes
        self.notes: dict[Patch, Any] = {}  # what a patch's guards tell each other during this call

    def next_call(self) -> Outer:
        outer = tuple.__new__(Outer, (self.name, self.stage))
        self.stage += self.call is not None
        return outer


def current_scope() -> Scope:
    """The call that this thread is in. Outside any, a scope whose `call` is None."""
    return scopes.get(get_ident()) or Scope("")


def configure(checkers: Sequence[Patch]) -> None:
    _checkers[:] = checkers
    on_first_async_call.clear()
    _forget_calls()
    groups.forget(everything=True)


def forget() -> None:
    _forget_calls()
    groups.forget()


def _forget_calls() -> None:
    for known in _calls.values():
        known.clear()


def _check(spec: Spec, handle: Any, arguments: dict[str, Any], outer: Outer | None) -> tuple[Call | None, bool]:
    """Has every patch check a call. Also returns whether none of them had anything to say."""
    try:
        group = groups.find(handle)
        if group is None:
            return None, False
        call = Call(spec, group, arguments, outer)
        while call.is_async and on_first_async_call:
            on_first_async_call.pop()()
    except Exception as fault:
        _checkers[0].fault(fault)
        return None, False
    is_quiet = True
    for patch in _checkers:
        fired = patch.fired
        try:
            guard = patch.check_call(call) if patch.check_call else None
            if isinstance(guard, Inspection):
                call.inspections.append((patch, guard.look))
            elif guard:
                call.steps.append((patch, guard))
        except MEANT:
            raise
        except Exception as fault:
            patch.fault(fault)
        is_quiet = is_quiet and patch.fired == fired
    # A send is made of an isend, which must find this thread busy. A launch sees to that by itself.
    call.goes_straight = not (call.inspections or call.steps or (spec.is_p2p and not call.launch))
    return call, is_quiet


def handler(spec: Spec) -> Callable[[Any, Any, Any, Any], Any]:
    (read_usual_key, read_key), names = keys.readers(spec), spec.parameters
    coalescing = groups.registry("pg_coalesce_state") if spec.kind in _DEFERRED else {}
    known = _calls.setdefault(spec.name, {})

    def plan(args: Any, kwargs: Any, outer: Outer | None) -> Call | None:
        try:
            key = read_key(*args, **kwargs)
            call = known.get((key, outer) if outer else key)
        except Exception:  # not tensors that we know, or arguments that upstream will reject by itself
            return None
        if coalescing and key[0] in coalescing:
            return None
        if not call:
            call, is_quiet = _check(spec, key[0], {**dict(zip(names, args)), **kwargs}, outer)
            if call and is_quiet:  # one that drew a warning may come again from another line
                if len(known) >= _REMEMBERED_CALLS:
                    known.clear()
                known[(key, outer) if outer else key] = call
        return call

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        call = None
        if not (busy or scopes or coalescing):
            try:
                call = known[read_usual_key(*args, **kwargs)]
            except Exception:
                pass
            else:
                if call.goes_straight:
                    return call.launch(function, args, kwargs) if call.launch else function(*args, **kwargs)
        thread = get_ident()
        if thread in busy:
            return function(*args, **kwargs)
        try:
            busy[thread] = None
            if call:
                steps = call.steps
            else:
                around = scopes.get(thread)
                call = plan(args, kwargs, around.next_call() if around else None)
                if call is None:
                    return function(*args, **kwargs)
                steps = around.size_steps + call.steps if around and around.stage == 1 else call.steps
            for patch, look in call.inspections:
                try:
                    look(*args, **kwargs)
                except MEANT:
                    raise
                except Exception as fault:
                    patch.fault(fault)
            if steps:
                return run(steps, Invocation(function, names, args, kwargs), call.launch)
            return call.launch(function, args, kwargs) if call.launch else function(*args, **kwargs)
        finally:
            busy.pop(thread, None)

    def handle_objects(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        thread = get_ident()
        around = scopes.get(thread)  # an object may make a call of its own while it is pickled
        try:
            call = plan(args, kwargs, None)
            scopes[thread] = Scope(spec.name, call)
            return run(call.steps if call else (), Invocation(function, names, args, kwargs))
        finally:
            _leave(thread, around)

    _planners[spec.name] = plan
    return compiler.never_compile(handle_objects if spec.carries_objects else handle, nor_what_it_calls=True)


def _leave(thread: int, around: Scope | None) -> None:
    if around:
        scopes[thread] = around
    else:
        scopes.pop(thread, None)


def _batch(invocation: Invocation) -> Iterator[None]:
    """Checks every operation before the first is launched."""
    operations, thread = invocation["p2p_op_list"], get_ident()
    around = scopes.get(thread)
    for operation in operations if isinstance(operations, list) else ():
        if isinstance(operation, c10d.P2POp):
            name = "isend" if operation.op == c10d.isend else "irecv"
            # Upstream tests `op is isend`, and the caller may have taken isend before it was wrapped.
            operation.op = getattr(c10d, name)
            if name in _planners and not around:
                arguments = operation.tensor, operation.peer, operation.group, operation.tag
                _planners[name](arguments, {}, Outer(BATCH.path, 0))
    scopes[thread] = around or Scope(BATCH.path)
    yield
    _leave(thread, around)


def _release_groups(invocation: Invocation) -> Iterator[None]:
    yield
    forget()


def _after_fork() -> None:
    if C10D in sys.modules:
        groups.inherited.extend(groups.registry("pg_map"))
    _forget_calls()
    busy.clear()
    scopes.clear()


GUARDS: list[tuple[Target, Guard]] = [(BATCH, _batch), (DESTROY, _release_groups), (ABORT, _release_groups)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
