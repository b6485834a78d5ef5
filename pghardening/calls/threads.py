"""What each thread is in the middle of."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from ..core.guards import Step
from ..core.patch import Patch
from .call import Call

# Threads inside a tensor call, each with that call's draft for the ledger, if it has one. What upstream calls from
# there is the same call.
busy: dict[int, Any] = {}
scopes: dict[int, Scope] = {}


class Scope:
    """A call that is made of other calls: an object call, or a batch of sends and receives."""

    def __init__(self, name: str, call: Call | None = None) -> None:
        self.call = call
        self.outer = name, 0  # for the next call inside, as in Outer
        self.size_steps: list[Step] = []  # further guards for the first call inside, which brings the sizes
        self.notes: dict[Patch, Any] = {}  # what a patch's guards tell each other during this call


def current_scope() -> Scope:
    """The call that this thread is in. Outside any, a scope whose `call` is None."""
    return scopes.get(get_ident()) or Scope("")


def swap_scope(scope: Scope | None) -> Scope | None:
    """Sets this thread's scope, and returns the one before."""
    thread = get_ident()
    before = scopes.pop(thread, None)
    if scope:
        scopes[thread] = scope
    return before
