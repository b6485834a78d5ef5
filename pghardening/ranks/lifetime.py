"""Where the session attaches to upstream: it starts with the default group, follows its groups, and ends with it."""

from __future__ import annotations

import atexit
import logging
import os
import sys
from contextlib import suppress
from typing import Any, Callable, Iterator

from ..calls import groups, operators
from ..calls.dispatch import checks
from ..calls.table import ABORT, BACKWARD, DESTROY, INIT, NEW_GROUP, SPLIT_GROUP, WAIT
from ..core import callsite, text
from ..core.errors import HardeningError, HardeningWarning
from ..core.guards import Invocation
from ..core.patch import Patch, Target, Unsupported, contain
from ..core.upstream import C10D, torch_release
from . import launches, session, waits

# These processes end without the interpreter's exit hooks.
_CHILD = Target("multiprocessing.process", "BaseProcess.run", "self", optional=True)
_SPAWNED = Target("torch.multiprocessing.spawn", "_wrap", "fn", optional=True)

# Told of an exception that is on its way when the session ends, with whether it is known to be uncaught.
on_error: list[Callable[[BaseException, bool], None]] = []
before_end: list[Callable[[], None]] = []
_watchers: list[Patch] = []


def joins(patch: Patch) -> None:
    """For a patch that needs the session. Whichever of them are on, its guards run once."""
    session.users[patch.name] = patch
    patch.find_unchecked = session.unchecked
    patch.set_ups.append(_start)
    patch.tear_downs.append(_tear_down)
    patch.guard(INIT)(_on_init)
    patch.guard(NEW_GROUP, SPLIT_GROUP)(_on_group_made)
    patch.guard(DESTROY)(_before_destroy)
    patch.guard(DESTROY, ABORT)(_on_destroy)
    patch.guard(_SPAWNED)(_on_spawned)
    patch.guard(_CHILD)(_on_child)


def watches_launches(patch: Patch) -> None:
    """For a patch that also needs to see launches and waits."""
    joins(patch)
    _watchers.append(patch)
    patch.probe(require_store)
    checks(patch)(launches.check)
    patch.guard(NEW_GROUP)(launches.on_new_group)
    patch.guard(WAIT)(waits.on_wait)
    patch.guard(BACKWARD)(waits.on_backward)
    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):  # DDP's
        patch.guard(Target("torch.distributed", name, optional=True))(waits.on_hidden_wait)
    patch.guard(Target(C10D, "_time_estimator", "group", optional=True))(_on_estimate)


def require_store(module: Any) -> None:
    if torch_release() < (1, 10):
        raise Unsupported("needs the store of torch 1.10 or later")


def _start(given_store: Any = None) -> None:
    """Also for a job that has made its default group before it enables pghardening."""
    if session.active_users() and torch_release() >= (1, 10):
        session.start(given_store)
        watchers = [patch for patch in _watchers if patch.is_active(C10D)]
        if session.current and watchers and operators.is_possible():
            operators.install(watchers, launches.on_launch, waits.on_wait)


def _tear_down() -> None:
    session.stop()
    operators.uninstall()


def _on_init(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        session.stop()  # if the last default group went away behind our back
        _start(invocation["store"])


def _on_group_made(invocation: Invocation) -> Iterator[None]:
    yield
    if session.current and invocation.error is None:
        with session.current.lock:
            session.current.routes.adopt(invocation.result)


def _before_destroy(invocation: Invocation) -> None:
    group = groups.look_up(invocation["group"])
    if session.current and group and not group.is_default:
        session.current.finish_audit(group)


def _on_destroy(invocation: Invocation) -> Iterator[None]:
    now, group, passing = session.current, invocation["group"], sys.exc_info()[1]
    is_last = group is None or group is groups.default()
    yield
    if now and is_last:
        _end("has called destroy_process_group", passing, is_uncaught=False)
    elif now:
        with now.lock:
            now.routes.drop()
        now.settle()


def _end(how: str, error: BaseException | None, is_uncaught: bool) -> None:
    """Raises if the last audit finds a mismatch."""
    for prepare in before_end if session.current else ():
        prepare()
    for tell in on_error if isinstance(error, Exception) else ():
        tell(error, is_uncaught)  # type: ignore[arg-type]
    how += f" while handling {text.cause(error)}" if error and isinstance(error, Exception) and not is_uncaught else ""
    ended = session.stop(how, is_clean=not isinstance(error, Exception))
    if ended and not isinstance(error, Exception):
        ended.settle()


def _on_child(invocation: Invocation) -> Iterator[None]:
    yield
    if session.current and session.current.node.about["pid"] == invocation["self"].pid:
        _end_contained(invocation.error)


def _on_spawned(invocation: Invocation) -> None:
    """torch.multiprocessing.spawn catches the error before the process ends."""
    function = invocation["fn"]

    def run(*args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            _end_contained(error)
            raise

    invocation["fn"] = run


def _end_contained(error: BaseException | None) -> None:
    try:
        _end(
            f"has exited{f' with {type(error).__name__}' if isinstance(error, Exception) else ''}",
            error,
            is_uncaught=True,
        )
    except Exception as raised:
        contain(session.active_users(), raised)


@atexit.register
def _at_exit() -> None:
    try:
        _end_contained(callsite.uncaught_error())
    except (HardeningError, HardeningWarning) as verdict:
        print(verdict, file=sys.stderr)
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)  # nothing else can change the status now
    finally:
        operators.uninstall()  # Gloo's threads must not come back into an interpreter that is ending


def _on_estimate(invocation: Invocation) -> None:
    """NCCL only simulates these calls, and one rank may do that alone."""
    now, group = session.current, groups.find(invocation["group"])
    for channel in now.routes.of_group(group) if now and group else ():
        if now and channel.backend == "nccl":
            now.node.stop_comparing(channel, f"the time estimator has simulated calls of {channel.label}")
