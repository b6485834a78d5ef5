"""Keeps our frames out of sight. Left alone, torch.compile would compile them at every graph break."""

from __future__ import annotations

import sys
from typing import Any, Callable, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def _hook_api() -> Any:
    return getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)


def frame_hook_setter() -> Callable[[Any], Any]:
    """A function that sets this thread's compiler hook (None is off) and returns the one before."""
    return getattr(_hook_api(), "set_eval_frame", lambda hook: None)


def transparent(function: Function) -> Function:
    """For a frame between the caller and upstream: neither torch.compile nor a warning's `stacklevel` will see it."""
    # Python skips only frames whose file name has these two words, which are those of its import system.
    code = function.__code__
    function.__code__ = code.replace(co_filename=f"{code.co_filename}#importlib_bootstrap")
    return uncompiled(function)


def uncompiled(function: Function) -> Function:
    api = _hook_api()
    if hasattr(api, "set_code_exec_strategy"):
        api.set_code_exec_strategy(
            function.__code__, api._FrameExecStrategy(api._FrameAction.SKIP, api._FrameAction.DEFAULT)
        )
    elif hasattr(api, "skip_code"):  # before torch 2.7
        api.skip_code(function.__code__)
    return function


# Dynamo takes torch's own test for True while it traces, and then follows only upstream's code.
is_tracing: Callable[[], bool] = bool


def adopt_tracing_test(torch_compiler: Any) -> None:
    """Called once torch.compiler is imported, which may be after the first wrapper is made."""
    global is_tracing
    older = getattr(sys.modules.get("torch._utils"), "is_compiling", bool)
    is_tracing = getattr(torch_compiler, "is_dynamo_compiling", older)
