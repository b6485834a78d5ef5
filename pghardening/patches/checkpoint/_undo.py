"""Takes back the step that upstream makes on an optimizer whose starting state we don't know.

The state has to stay until the first real step, because a job may load a checkpoint straight into its tensors.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from functools import partial
from typing import Any, Callable, Iterator, Tuple

from ...core.guards import Invocation
from ...core.patch import Patch
from ...core.upstream import torch
from ._upstream import StepHook, is_plain, local, parameters

Change = Tuple[int, str, Any]  # the place among _namespaces, the name, and the value before the step
Announce = Callable[[Any], None]

_MISSING = object()
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_LEFT_ALONE = ("lr", "state", "param_groups", "_opt_called", "_step_count", *_HOOKS)
_pending: weakref.WeakKeyDictionary[Any, tuple[StepHook, list[Any]]] = weakref.WeakKeyDictionary()


def _namespaces(optimizer: Any) -> list[dict[str, Any]]:
    return [vars(optimizer), *optimizer.param_groups]


def around_the_step(patch: Patch, optimizer: Any, announce: Announce) -> Iterator[None]:
    weights = [
        weight for weight in (local(each) for each in parameters(optimizer) if each.requires_grad) if is_plain(weight)
    ]
    copies = [weight.to("cpu", copy=True) for weight in weights]  # the device may have no room
    before = [dict(each) for each in _namespaces(optimizer)]
    hooks = {name: before[0][name] for name in _HOOKS if name in before[0]}
    vars(optimizer).update({name: OrderedDict() for name in hooks})
    yield
    vars(optimizer).update(hooks)
    has_moved = False
    for weight, copy in zip(weights, copies):
        if not torch.equal(weight.cpu(), copy):
            has_moved = True
            weight.copy_(copy)
    changes = [
        (place, name, old.get(name, _MISSING))
        for place, (old, new) in enumerate(zip(before, _namespaces(optimizer)))
        for name in new
        if name not in _LEFT_ALONE and new[name] is not old.get(name, _MISSING)
    ]
    if optimizer.state:
        at_the_first_step(patch, optimizer, changes, announce, matters=has_moved or _is_not_blank(optimizer))
        return
    # Unless it only counted, the step has made state elsewhere, which state_dict() is about to read.
    if all(type(value) is int for _, _, value in changes):
        _revert(optimizer, changes)
    if has_moved:  # a load, which gives the optimizer new groups, may be about to replace the weights anyway
        StepHook(patch, optimizer, partial(_announce_unless_loaded, optimizer.param_groups, announce))


def _announce_unless_loaded(groups: Any, announce: Announce, optimizer: Any) -> bool:
    if optimizer.param_groups is groups:
        announce(optimizer)
    return True


def _revert(optimizer: Any, changes: list[Change]) -> None:
    for place, name, value in changes:
        if value is _MISSING:
            _namespaces(optimizer)[place].pop(name, None)
        else:
            _namespaces(optimizer)[place][name] = value


def _values(optimizer: Any) -> list[Any]:
    entries = (optimizer.state.get(each, {}) for each in parameters(optimizer))
    values = (entry[name] for entry in entries for name in sorted(entry, key=str))
    return [local(value) if isinstance(value, torch.Tensor) else value for value in values]


def _fingerprint(optimizer: Any) -> list[Any] | None:
    """Changes when real state is loaded. None for a state that we can't read, and so must not drop."""
    values = _values(optimizer)
    tensors = [value for value in values if is_plain(value) and "float8" not in str(value.dtype)]
    scalars = [value for value in values if value is None or isinstance(value, (int, float, str))]
    if len(tensors) + len(scalars) < len(values) or not all(isinstance(key, torch.Tensor) for key in optimizer.state):
        return None
    counts = [tensor.count_nonzero().item() for tensor in tensors]
    found = [scalars, counts, [tensor.sum().item() for tensor in tensors]]
    # Any real gradient would show in a moment that is still zero. Without one, real state may look like this too.
    has_blank = any(tensor.dim() and tensor.numel() and not count for tensor, count in zip(tensors, counts))
    return found if has_blank else [*found, id(optimizer.param_groups), [tensor._version for tensor in tensors]]


def _is_not_blank(optimizer: Any) -> bool:
    scalars, counts, *_ = _fingerprint(optimizer) or ([], [])
    return any(scalars) or any(counts)


def at_the_first_step(
    patch: Patch, optimizer: Any, changes: list[Change], announce: Announce, matters: bool = True
) -> None:
    fingerprint = _fingerprint(optimizer)
    if not fingerprint:
        return

    def drop(optimizer: Any, groups: Any = optimizer.param_groups) -> bool:  # held, so that no other list gets its id
        if _fingerprint(optimizer) == fingerprint:
            every = parameters(optimizer)
            stepping = [each for each in every if each.grad is not None] or every  # a closure makes them later
            _follow(patch, optimizer, {each: optimizer.state.pop(each, {}) for each in stepping})
            _revert(optimizer, changes)
            if matters:
                announce(optimizer)
        return True

    _pending[optimizer] = StepHook(patch, optimizer, drop), fingerprint


def _follow(patch: Patch, optimizer: Any, dropped: dict[Any, dict[str, Any]]) -> None:
    """A job may ask once, and save that same dict again and again. Its tensors must go on showing the state."""
    held = [
        (parameter, name, weakref.ref(value))
        for parameter, entry in dropped.items()
        for name, value in entry.items()
        if isinstance(value, torch.Tensor)
    ]

    def share(optimizer: Any) -> bool:
        for parameter, name, reference in held:
            old, new = reference(), optimizer.state.get(parameter, {}).get(name)
            if old is None or new is None or type(old) is not type(new):
                continue
            if (old.dtype, old.device) == (new.dtype, new.device):
                getattr(old, "_local_tensor", old).data = local(new)
        return True

    StepHook(patch, optimizer, share, "post")


def keep_what_was_loaded(invocation: Invocation) -> Iterator[None]:
    """Decides at the end of a resume, to spare its first step the host sync."""
    yield
    for optimizer in invocation["optimizers"]:
        if optimizer in _pending:
            hook, fingerprint = _pending.pop(optimizer)
            if hook.act and _fingerprint(optimizer) != fingerprint:
                hook.act = None
