"""Keeps torch.compile out of the guards: left alone, it compiles them at every graph break."""

from __future__ import annotations

import sys
from typing import Any, Callable


def _hook_api() -> Any:
    return getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)


def frame_hook_setter() -> Callable[[Any], Any]:
    """A function that sets this thread's compiler hook (None is off) and returns the one before."""
    return getattr(_hook_api(), "set_eval_frame", lambda hook: None)


def never_compile(function: Callable[..., Any], nor_what_it_calls: bool = False) -> Callable[..., Any]:
    """Returns the function to use in its place."""
    api = _hook_api()
    if hasattr(api, "set_code_exec_strategy"):
        below = api._FrameAction.SKIP if nor_what_it_calls else api._FrameAction.DEFAULT
        api.set_code_exec_strategy(function.__code__, api._FrameExecStrategy(api._FrameAction.SKIP, below))
    elif hasattr(api, "skip_code"):  # before torch 2.7
        function = _with_hook_off(function) if nor_what_it_calls else function
        api.skip_code(function.__code__)
    return function


def _with_hook_off(function: Any) -> Any:
    set_hook = frame_hook_setter()

    def unhooked(*args: Any) -> Any:
        hook = set_hook(None)
        try:
            return function(*args)
        finally:
            set_hook(hook)

    return unhooked


# Dynamo takes torch's own test for True while it traces, and then follows only upstream's code.
is_tracing: Callable[[], bool] = bool


def adopt_tracing_test(torch_compiler: Any) -> None:
    """Called once torch.compiler is imported, which may be after the first wrapper is made."""
    global is_tracing
    older = getattr(sys.modules.get("torch._utils"), "is_compiling", bool)
    is_tracing = getattr(torch_compiler, "is_dynamo_compiling", older)
