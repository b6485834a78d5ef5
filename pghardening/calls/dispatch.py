"""The path that every call in the table takes. A repeat costs one look-up, and what its plan asks for."""

from __future__ import annotations

import os
import sys
from functools import partial
from threading import get_ident
from typing import Any, Callable, Iterator

from ..core import callsite, compiler
from ..core.guards import Invocation, Launch, Step, run
from ..core.patch import Guard, Target
from ..core.upstream import C10D, c10d
from . import groups, keys, plans
from .call import Call
from .plans import Planner
from .table import ABORT, BATCH, DESTROY, Spec
from .threads import Scope, busy, scopes, swap_scope

Handler = Callable[[Any, Any, Any, Any], Any]  # wrapt's: the function, its instance, args and kwargs


def handler(spec: Spec) -> Handler:
    planner = plans.planners.setdefault(spec.name, Planner(spec))
    make = _object_handler if spec.carries_objects else _operand_handler if spec.has_parts else _key_handler
    return compiler.never_compile(make(planner), nor_what_it_calls=True)


def _key_handler(planner: Planner) -> Handler:
    """A shortcut to `_tensor_call` for the usual repeat. Twenty bytecodes cost 1% of a small collective."""
    known, coalescing = planner.known, planner.coalescing
    read = keys.quick_reader(planner.spec)

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if busy or coalescing:
            return _tensor_call(planner, function, args, kwargs)
        try:
            shortcut = _in_scope(known, read(*args, **kwargs)) if scopes else known[read(*args, **kwargs)].shortcut
        except Exception as error:  # a new call, or an odd one
            if callsite.is_from_a_signal_handler(error):
                raise
            shortcut = None
        if not shortcut:
            return _tensor_call(planner, function, args, kwargs)
        return shortcut(function, args, kwargs)

    return handle


def _in_scope(known: dict[Any, Call], key: Any) -> Launch | None:
    """The shortcut of a repeat inside an object call, with the guards that the scope has for it."""
    around = scopes[get_ident()]
    name, stage = around.outer
    call = known[key, around.outer]
    shortcut = call.shortcut
    if not (around.call and shortcut):
        return None
    around.outer, steps, around.size_steps = (name, stage + 1), around.size_steps, []
    return partial(_guarded, steps, call.spec.parameters, shortcut) if steps else shortcut


def _guarded(steps: list[Step], places: dict[str, int], launch: Launch, function: Any, args: Any, kwargs: Any) -> Any:
    return run(steps, Invocation(function, places, args, kwargs), launch)


def _operand_handler(planner: Planner) -> Handler:
    """The same for calls whose parts, which the key can't describe, are inspected on each repeat."""
    known, coalescing = planner.known, planner.coalescing
    read = keys.quick_reader(planner.spec)

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if busy or scopes or coalescing:
            return _tensor_call(planner, function, args, kwargs)
        try:
            key, source, target, splits = read(*args, **kwargs)
            call = known[key]
            shortcut = call.shortcut
        except Exception as error:
            if callsite.is_from_a_signal_handler(error):
                raise
            shortcut = None
        if not shortcut:
            return _tensor_call(planner, function, args, kwargs)
        for patch, look in call.inspections:
            try:
                look(source, target, splits)
            except Exception as error:
                patch.contain(error)
        return shortcut(function, args, kwargs, splits)

    return handle


def _tensor_call(planner: Planner, function: Any, args: Any, kwargs: Any) -> Any:
    thread = get_ident()
    if thread in busy:
        return function(*args, **kwargs)
    around, outer = scopes.get(thread), None
    steps: list[Step] = []
    if around:
        name, stage = outer = around.outer
        if around.call:
            around.outer, steps, around.size_steps = (name, stage + 1), around.size_steps, []
    call = planner.plan(args, kwargs, outer)
    try:
        busy[thread] = None
        if call is None:
            return function(*args, **kwargs)
        splits = planner.inspect(call, args, kwargs) if call.inspections or call.spec.has_splits else None
        launch = partial(call.launch, splits=splits) if splits and call.launch else call.launch
        if steps or call.steps:
            return run(steps + call.steps, Invocation(function, call.spec.parameters, args, kwargs), launch)
        return launch(function, args, kwargs) if launch else function(*args, **kwargs)
    finally:
        busy.pop(thread, None)


def _object_handler(planner: Planner) -> Handler:
    name, places = planner.spec.name, planner.spec.parameters

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        call = planner.plan(args, kwargs, None)
        around = swap_scope(Scope(name, call))
        try:
            return run(call.steps if call else (), Invocation(function, places, args, kwargs))
        finally:
            swap_scope(around)

    return handle


def _batch(invocation: Invocation) -> Iterator[None]:
    """Checks every operation before the first is launched."""
    operations, around = invocation["p2p_op_list"], scopes.get(get_ident())
    for operation in operations if isinstance(operations, list) else ():
        if isinstance(operation, c10d.P2POp):
            name = "isend" if operation.op == c10d.isend else "irecv"
            # Upstream tests `op is isend`, and the caller may have taken isend before it was wrapped.
            operation.op = getattr(c10d, name)
            if name in plans.planners and not around:
                arguments = operation.tensor, operation.peer, operation.group, operation.tag
                plans.planners[name].plan(arguments, {}, (BATCH.path, 0))
    swap_scope(around or Scope(BATCH.path))
    yield
    swap_scope(around)


def _release_groups(invocation: Invocation) -> Iterator[None]:
    yield
    plans.forget_calls_and_destroyed_groups()


def _after_fork() -> None:
    if C10D in sys.modules:
        groups.inherited.extend(groups.registry("pg_map"))
    plans.forget_calls()
    busy.clear()
    scopes.clear()


GUARDS: list[tuple[Target, Guard]] = [(BATCH, _batch), (DESTROY, _release_groups), (ABORT, _release_groups)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
