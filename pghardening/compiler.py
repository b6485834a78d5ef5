"""Keeps torch.compile out of the guards: left alone, it compiles them at every graph break."""

from __future__ import annotations

import sys
from typing import Any, Callable


def _hook_api() -> Any:
    return getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)


def frame_hook_setter() -> Callable[[Any], Any]:
    """A function that sets this thread's compiler hook (None is off) and returns the one before."""
    return getattr(_hook_api(), "set_eval_frame", lambda hook: None)


def never_compile(*functions: Any) -> None:
    """For the frames that start before the hook can be switched off. What they call is compiled as ever."""
    api = _hook_api()
    for function in functions:
        if hasattr(api, "set_code_exec_strategy"):
            strategy = api._FrameExecStrategy(api._FrameAction.SKIP, api._FrameAction.DEFAULT)
            api.set_code_exec_strategy(function.__code__, strategy)
        elif hasattr(api, "skip_code"):
            api.skip_code(function.__code__)


def tracing_test() -> Callable[[], bool]:
    """A function that Dynamo takes for True while it traces, so that it follows only upstream's code."""
    torch: Any = sys.modules.get("torch")
    for home, name in (("compiler", "is_dynamo_compiling"), ("_utils", "is_compiling")):
        if hasattr(getattr(torch, home, None), name):
            test: Callable[[], bool] = getattr(getattr(torch, home), name)
            return test
    return bool
