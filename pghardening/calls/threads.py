"""What each thread is in the middle of."""

from __future__ import annotations

import threading
from typing import Any

from ..core import signals
from ..core.guards import Step
from ..core.patch import Patch
from .call import Call


class Scope:
    """A call that is made of other calls: an object call, or a batch of sends and receives."""

    def __init__(self, name: str, call: Call | None = None) -> None:
        self.name, self.call = name, call
        self.stage = 0  # of the next call inside
        self.size_steps: list[Step] = []  # further guards for the first call inside, which brings the sizes
        self.notes: dict[Patch, Any] = {}  # what a patch's guards tell each other during this call


class _State(threading.local):
    scope: Scope | None = None
    is_in_call = False  # what upstream calls from inside a tensor call is the same call
    call: Call | None = None  # that call, if we could read it
    unlaunched: Call | None = None  # the same if it is plain, until its first launch
    last: Any = None  # the session's entry for its latest launch
    waited = 0.0  # the seconds that it has spent in waits for calls
    label: tuple[str, str] | None = None  # what a patch says the launches are for, and the fix if they mismatch


state = _State()
signals.thread_states.append(state)


def current_scope() -> Scope:
    """The call that this thread is in. Outside any, a scope whose `call` is None."""
    return state.scope or Scope("")


def swap_scope(scope: Scope | None) -> Scope | None:
    """Sets this thread's scope, and returns the one before."""
    before, state.scope = state.scope, scope
    return before
