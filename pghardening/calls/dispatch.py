"""The path that every call in the table takes.

Checks see only metadata, so each distinct call is checked once. A repeat costs one look-up, and the
guards that the checks returned for it.
"""

from __future__ import annotations

import os
import sys
from operator import index
from threading import get_ident
from typing import Any, Callable, Iterator, Sequence

from .. import compiler
from ..errors import HardeningError, HardeningWarning
from ..guards import Invocation, Step, run
from ..patch import Guard, Patch, Target
from ..upstream import C10D, c10d, torch
from . import groups
from .call import Call, Outer
from .table import ABORT, BATCH, DESTROY, Spec

_REMEMBERED_CALLS = 2048
# Inside a coalescing manager these are only queued, and launched later in another form.
_DEFERRED = ("all_reduce", "all_gather_single", "reduce_scatter_single")

_checkers: list[Patch] = []
_calls: dict[Any, Call] = {}
_planners: dict[str, Callable[[Any, Any, Outer | None], Call | None]] = {}
busy: set[int] = set()  # threads inside a tensor call: what upstream calls from there is the same call
scopes: dict[int, Scope] = {}  # by thread


class Scope:
    """A call that is made of other calls: an object call, or a batch of sends and receives."""

    def __init__(self, name: str, call: Call | None = None) -> None:
        self.name, self.call = name, call
        self.stage = 0
        self.steps: list[Step] = []  # further guards for each call inside
        self.notes: dict[Patch, Any] = {}  # what a patch's guards tell each other during this call


def current_scope() -> Scope:
    """The call that this thread is in. Outside any, a scope whose `call` is None."""
    return scopes.get(get_ident()) or Scope("")


def configure(checkers: Sequence[Patch]) -> None:
    _checkers[:] = checkers
    forget()


def forget() -> None:
    _calls.clear()
    groups.forget()


def _describer() -> Callable[[Any], Any]:
    tensor_class, strided = torch.Tensor, torch.strided
    plain = {tensor_class}

    def describe(value: Any) -> Any:
        """Raises for what has no memory of its own to speak of: fx proxies, FakeTensors, DTensors."""
        kind = type(value)
        if kind in plain:
            return value.dtype, value.shape, value.stride() if value.layout is strided else None, value.device
        if kind is list or kind is tuple:
            return (list, *map(describe, value))
        if value is None:
            return None
        if not issubclass(kind, tensor_class) or not _only_holds_data(kind):
            raise TypeError(kind)
        plain.add(kind)
        return describe(value)

    return describe


def _only_holds_data(kind: Any) -> bool:
    """Whether a tensor subclass leaves every operator as it is, as Parameter does."""
    hooks = {"__torch_function__", "__torch_dispatch__"}
    return not any(hooks & set(vars(base)) for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)


def _key_reader(spec: Spec) -> Callable[..., tuple[Any, ...]]:
    """A function with upstream's parameters, since Signature.bind alone would cost more than all the rest."""

    def field(name: str, form: str = "{}") -> str:
        return form.format(name) if name in spec.parameters else "None"

    number, splits = "None if {0} is None else index({0})", "None if {0} is None else tuple(map(index, {0}))"
    tensors = "None" if spec.carries_objects else "describe({})"
    fields = [
        "default(c10d) if group is None else group",
        field("async_op"),
        field("op"),
        field(spec.peer, number),
        field(f"group_{spec.peer}", number),
        field("tag"),
        field(spec.reads, f"(source := {tensors})"),
        "source" if spec.reads and spec.reads == spec.writes else field(spec.writes, tensors),
        field("input_split_sizes", splits),
        field("output_split_sizes", splits),
    ]
    parameters = ", ".join(f"{name}=None" for name in spec.parameters)
    names = {
        "describe": _describer(),
        "index": index,
        "default": groups.default_getter(),
        "c10d": sys.modules[C10D],
    }
    reader: Callable[..., tuple[Any, ...]] = eval(
        f"lambda {parameters}, *_, **__: ({', '.join(fields)})", names
    )
    return reader


def _check(spec: Spec, key: tuple[Any, ...], outer: Outer | None) -> Call | None:
    try:
        group = groups.find(key[0])
        if group is None:
            return None
        call = Call(spec, group, key, outer)
    except Exception as fault:
        _checkers[0].fault(fault)
        return None
    quiet = True
    for patch in _checkers:
        fired = patch.fired
        try:
            guard = patch.check_call and patch.check_call(call)
            if guard:
                call.steps.append((patch, guard))
        except (HardeningError, HardeningWarning):
            raise
        except Exception as fault:
            patch.fault(fault)
        quiet = quiet and patch.fired == fired
    if quiet:  # a call that drew a warning may come again from another line
        if len(_calls) >= _REMEMBERED_CALLS:
            _calls.clear()
        _calls[spec, key, outer] = call
    return call


def handler(spec: Spec) -> Callable[[Any, Any, Any, Any], Any]:
    read_key, set_hook, names = _key_reader(spec), compiler.frame_hook_setter(), spec.parameters
    coalescing = groups.registry("pg_coalesce_state") if spec.kind in _DEFERRED else {}

    def plan(args: Any, kwargs: Any, outer: Outer | None) -> Call | None:
        try:
            key = read_key(*args, **kwargs)
            call = _calls.get((spec, key, outer))
        except Exception:  # not tensors that we know, or arguments that upstream will reject by itself
            return None
        if coalescing and key[0] in coalescing:
            return None
        return call or _check(spec, key, outer)

    def handle(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        thread = get_ident()
        if thread in busy:
            return function(*args, **kwargs)
        hook = set_hook(None)
        try:
            busy.add(thread)
            around = scopes.get(thread)
            call = plan(args, kwargs, around and Outer(around.name, around.stage))
            steps = call.steps if call else ()
            if around and around.call:
                steps = [*around.steps, *steps]
                around.stage += 1
            if not steps:
                return function(*args, **kwargs)
            return run(steps, Invocation(function, names, args, kwargs))
        finally:
            busy.discard(thread)
            set_hook(hook)

    def handle_objects(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        thread, hook = get_ident(), set_hook(None)
        around = scopes.get(thread)  # an object may make a call of its own while it is pickled
        try:
            call = plan(args, kwargs, None)
            scopes[thread] = Scope(spec.name, call)
            return run(call.steps if call else (), Invocation(function, names, args, kwargs))
        finally:
            _leave(thread, around)
            set_hook(hook)

    _planners[spec.name] = plan
    compiler.never_compile(handle, handle_objects)
    return handle_objects if spec.carries_objects else handle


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
    _calls.clear()
    busy.clear()
    scopes.clear()


GUARDS: list[tuple[Target, Guard]] = [(BATCH, _batch), (DESTROY, _release_groups), (ABORT, _release_groups)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
