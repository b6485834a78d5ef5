"""Runs the patches' checks once on each distinct call to torch.distributed, and their guards on every repeat."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator, Optional

from ..core.errors import HardeningError
from ..core.guards import Invocation, merged
from ..core.patch import STOPPING, Guard, Patch, Target, contain
from ..core.upstream import C10D, c10d, is_torchs_own, torch
from . import groups, known
from .call import Call, Outer
from .table import ABORT, BATCH, COALESCE, DESTROY, SPECS, Spec
from .threads import Scope, state, swap_scope

if TYPE_CHECKING:
    from torch import device as Device

Check = Callable[[Call], Optional[Guard]]

# In a coalescing manager, torch only queues these calls and launches them later in another form. On NCCL the other
# collectives are merged too.
_DEFERRED = ("all_reduce", "all_gather_single", "reduce_scatter_single")

checkers: dict[Patch, Check] = {}


def checks(patch: Patch) -> Callable[[Check], Check]:
    """Declares a function that sees each distinct call once, and may return a guard for it and its repeats."""

    def declare(check: Check) -> Check:
        checkers[patch] = check
        patch.holds_signals = True
        for target, guard in _GUARDS:
            patch.guard(target)(guard)
        patch.uses(releasing_groups)
        return check

    return declare


def releasing_groups(patch: Patch) -> None:
    """For a patch that looks groups up. A destroyed one that we held would keep its sockets and its store's server."""
    patch.guard(DESTROY, ABORT)(_release_groups)
    patch.on(STOPPING)(forget)


def forget() -> None:
    known.calls.clear()
    groups.forget(everything=True)


def _plan(spec: Spec, invocation: Invocation, outer: Outer | None) -> Call | None:
    """Returns the Call for this invocation, checked if it is new, or None if the call is to be left alone."""
    try:
        arguments = dict(zip(invocation.places, invocation.args), **invocation.kwargs)
        handle = groups.resolve(arguments.get("group"))
        key = (*known.key_of(spec, arguments), handle, arguments.get("op"), bool(arguments.get("async_op")), outer)
        call = known.calls.get(key)
    except Exception:
        return None
    group = call.group if call and not call.group.may_change else groups.find(handle)
    if not group:
        return None
    if handle in groups.registry("pg_coalesce_state") and _is_coalesced(spec, group):
        return None
    if not call and not torch._C._get_tracing_state():  # under torch.jit.trace, sizes are tensors
        call = Call(spec, group, arguments, outer)
        call.is_plain = is_torchs_own(invocation.function) and all(view.is_contiguous for view in call.views)
        if _check(call):  # a call that drew a warning is not cached: it may come again from another line
            known.remember(key, call)
    return call


def _is_coalesced(spec: Spec, group: groups.Group) -> bool:
    return spec.kind in _DEFERRED or ("nccl" in group.backends.values() and not spec.is_p2p)


def _check(call: Call) -> bool:
    """Runs the active patches' checks on the call, and returns True if none of them fired."""
    active = sorted((patch for patch in checkers if patch.is_active(C10D)), key=lambda patch: patch.phase)
    fired = _times_fired(active)
    for patches, check in merged((patch, checkers[patch]) for patch in active):
        try:
            guard = check(call)
            if guard:
                call.steps.append((patches, guard))
        except Exception as error:
            contain(patches, error)
    return fired == _times_fired(active)


def _times_fired(patches: list[Patch]) -> int:
    return sum(each.fired for patch in patches for each in patch.with_parts)


def _tensor_call(spec: Spec, invocation: Invocation) -> Iterator[None]:
    if state.is_in_call:
        return
    scope = state.scope
    outer = None
    if scope:
        outer = Outer(scope.name, scope.stage)
        if scope.call:
            invocation.steps += scope.size_steps
            scope.stage = scope.stage + 1
            scope.size_steps = []
    call = _plan(spec, invocation, outer)
    if call:
        invocation.steps += call.steps
    try:
        state.is_in_call = True
        state.last = None
        state.call = call
        state.unlaunched = call if call and call.is_plain else None
        yield
    finally:
        state.is_in_call = False
        state.call = None
        state.unlaunched = None


def _object_call(spec: Spec, invocation: Invocation) -> Iterator[None]:
    call = _plan(spec, invocation, None)
    if call:
        invocation.steps += call.steps
    around = swap_scope(Scope(spec.name, call))
    try:
        yield
    finally:
        swap_scope(around)


def _batch(invocation: Invocation) -> Iterator[None]:
    """Checks every operation before the first is launched."""
    operations = invocation["p2p_op_list"]
    around = state.scope
    if isinstance(operations, list):
        for operation in operations:
            if isinstance(operation, c10d.P2POp):
                _prepare_an_operation(operation, is_checked=not around)
    swap_scope(around or Scope(BATCH.path))
    try:
        yield
    finally:
        swap_scope(around)


def _prepare_an_operation(operation: Any, is_checked: bool) -> None:
    spec = _MESSAGES["isend" if operation.op == c10d.isend else "irecv"]
    # Upstream tests `op is isend`, and the caller may have taken isend before it was wrapped.
    operation.op = getattr(c10d, spec.name)
    if is_checked:
        arguments = operation.tensor, operation.peer, operation.group, operation.tag
        _plan(spec, Invocation(operation.op, spec.parameters, arguments, {}), Outer(BATCH.path, 0))


def _coalesce(invocation: Invocation) -> Iterator[None]:
    yield
    if not invocation.error:
        invocation.result = _closed_at_a_refusal(
            invocation.result, groups.resolve(invocation["group"]), invocation["device"]
        )


@contextmanager
def _closed_at_a_refusal(manager: Any, group: Any, device: Device) -> Iterator[Any]:
    """Wraps a coalescing manager, and ends the coalescing if we refuse a call inside it.

    Upstream has no `finally`, so every later call would otherwise be queued and never launched.
    """
    try:
        with manager as entered:
            yield entered
    except HardeningError as error:
        if error.is_refusal:
            groups.registry("pg_coalesce_state").pop(group, None)
            with suppress(RuntimeError):
                if device:
                    group._end_coalescing(device)
        raise


def _release_groups(invocation: Invocation) -> Iterator[None]:
    yield
    known.calls.clear()
    groups.forget()


def _after_fork() -> None:
    if C10D in sys.modules:
        groups.inherited.extend(groups.registry("pg_map"))
    known.calls.clear()


_MESSAGES = {spec.name: spec for spec in SPECS if spec.always_async}
_GUARDS: list[tuple[Target, Guard]] = [
    (spec.target, partial(_object_call if spec.carries_objects else _tensor_call, spec)) for spec in SPECS
]
_GUARDS += [(BATCH, _batch), (COALESCE, _coalesce)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
