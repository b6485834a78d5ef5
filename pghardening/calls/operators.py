"""Sees every launch, whoever makes it, through a kernel on each of the dispatcher's c10d operators."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Callable, Iterator, Optional, Sequence

from ..core import compiler, guards
from ..core.guards import Invocation
from ..core.patch import Guard, Patch
from ..core.upstream import dist, torch, torch_release
from . import groups, known
from .call import Call, Outer
from .table import OPERATORS, Spec
from .threads import state

Watcher = Callable[[Call, Invocation], Optional[Iterator[None]]]

_libraries: list[Any] = []  # a kernel stays registered while its library is alive


def is_possible() -> bool:
    return torch_release() >= (2, 4) and hasattr(dist.ProcessGroup, "unbox")


@lru_cache(maxsize=None)
def shows_reduce_ops() -> bool:
    """Those of torch 2.4 don't, so an op is known only where a wrapper has seen it."""
    return any("c10d.ReduceOp" in str(each) and each.name == "op" for each in torch._C._jit_get_custom_class_schemas())


def install(patches: Sequence[Patch], on_launch: Watcher, on_wait: Guard) -> None:
    """`on_launch` guards each launch on a known group, and `on_wait` each wait for a functional collective."""
    if not _libraries:
        _libraries.extend(torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
        for name, spec in OPERATORS.items():
            _register(
                _libraries[0], name, guards.handler([(patches, partial(_launch, spec, on_launch))], spec.parameters)
            )
        _register(_libraries[1], "wait_tensor", guards.handler([(patches, on_wait)], {}))


def uninstall() -> None:
    while _libraries:
        _libraries.pop()._destroy()


def _register(library: Any, name: str, handle: guards.Handler) -> None:
    operator, key = getattr(getattr(torch.ops, library.ns), name, None), torch._C.DispatchKey.BackendSelect
    if operator is None or torch._C._dispatch_has_kernel_for_dispatch_key(f"{library.ns}::{name}", "BackendSelect"):
        return
    redispatch, later_keys = operator.default._handle.redispatch_boxed, torch._C._dispatch_keyset_full_after(key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return handle(redispatch, None, (keys & later_keys, *args), kwargs)

    library.impl(name, compiler.transparent(kernel), "BackendSelect", with_keyset=True)


@lru_cache(maxsize=None)
def _op_names() -> dict[int, str]:
    return {int(op): name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _launch(spec: Spec, on_launch: Watcher, invocation: Invocation) -> Iterator[None] | None:
    arguments = invocation.arguments()
    group = groups.look_up(dist.ProcessGroup.unbox(arguments["group"]))
    if not group:
        return None
    wrapped, op = state.call, arguments.get("op")
    outer = wrapped.outer or Outer(wrapped.name, 0) if wrapped else None
    if op is not None:
        op = _op_names()[op.op()] if shows_reduce_ops() else wrapped.op if wrapped else "?"
    key = (*known.key_of(spec, arguments), group, op, outer)
    call = known.calls.get(key)
    if not call:
        call = Call(spec, group, {**arguments, "op": op}, outer)
        known.remember(key, call)
    return on_launch(call, invocation)
