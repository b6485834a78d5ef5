"""Finds a thread that may yet make a call, and so end what looks like a deadlock. In doubt, a thread may."""

from __future__ import annotations

import os

from ..core import background, bytecode, callsite
from ..core.callsite import Place

_WAITS_FOR_THREADS = ("join", "_wait_for_tstate_lock", "_shutdown", "result")
_OF_THREADS = (f"{os.sep}threading.py", f"futures{os.sep}_base.py")
_MONITORS = {"tqdm", "wandb", "tensorboard", "tensorboardX", "mlflow", "sentry_sdk"}
# The helper threads of data loaders and of the compiler
_HELPERS = (
    f"multiprocessing{os.sep}queues.py",
    f"multiprocessing{os.sep}resource_sharer.py",
    f"_utils{os.sep}pin_memory.py",
    f"_inductor{os.sep}compile_worker",
)


def find(threads: list[int]) -> list[Place]:
    """Returns where one of these threads is that may go on and make a call, or nothing if none may."""
    stacks = {each: background.places_of(each) for each in threads}
    candidates = {thread: places for thread, places in stacks.items() if _may_make_a_call(places)}
    # We can't see which thread another has joined, so it may go on as long as any may.
    if all(_is_joining_for_good(thread, places) for thread, places in candidates.items()):
        return []
    return max(candidates.values(), key=callsite.has_user_code)


def _may_make_a_call(places: list[Place]) -> bool:
    """Even a thread with none of the job's code on its stack may have some queued, as an event loop has."""
    files = [code.co_filename for code, _ in places]
    if callsite.has_user_code(places) or any(f"{os.sep}torch{os.sep}distributed{os.sep}" in each for each in files):
        return True
    packages = {callsite.package_of(each) for each in files if callsite.owner_of(each) == callsite.FRAMEWORK}
    if packages:
        return not packages <= _MONITORS
    if not places or any(helper in file for file in files for helper in _HELPERS):
        return False
    return not _is_idle_in_a_pool(places)


def _is_idle_in_a_pool(places: list[Place]) -> bool:
    code, _ = places[0]
    return code.co_name == "_worker" and code.co_filename.endswith(f"futures{os.sep}thread.py")


def is_joining(places: list[Place]) -> bool:
    names = [code.co_name for code, _ in places[:2] if callsite.owner_of(code.co_filename) == callsite.PLUMBING]
    return any(name in _WAITS_FOR_THREADS for name in names)


def _is_joining_for_good(thread: int, places: list[Place]) -> bool:
    """Whether it waits for another thread with no timeout."""
    if not is_joining(places):
        return False
    for code, offset in background.instructions_of(thread):
        if code.co_name not in (*_WAITS_FOR_THREADS, "wait") or not code.co_filename.endswith(_OF_THREADS):
            return bytecode.method_in_progress(code, offset) in ("join", "result")
    return True  # the interpreter itself waits, since the main thread has ended
