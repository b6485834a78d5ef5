"""Ends the session: with the default group, with the process, or when pghardening is disabled."""

from __future__ import annotations

import atexit
import sys
from functools import partial
from typing import Any, Iterator

from ..calls import groups, operators
from ..calls.table import ABORT
from ..core import callsite, device, errors, exit_status, guards, text
from ..core.errors import HardeningError, HardeningWarning
from ..core.guards import Invocation
from ..core.patch import contained
from ..core.upstream import c10d
from . import events, exits, session, startup, users
from .session import Session


def stop(how: str, has_last_audit: bool = False) -> Session | None:
    ended = session.current
    if ended:
        try:
            ended.close(how, has_last_audit)
        finally:
            session.current = None
            startup.history.note_the_end_of(ended.startup)
    return ended


def on_disable() -> None:
    startup.history.keep_the_agreement(groups.default)
    stop("has disabled pghardening")
    startup.history.drop()
    exit_status.reason = ""
    operators.uninstall()


def _end(how: str, error: Exception | None, is_uncaught: bool) -> None:
    """Ends the session. Raises if the last audit finds a mismatch, unless that would hide the job's own error."""
    is_dying = error is not None and is_uncaught
    if error and not is_uncaught:
        how += f" while handling {text.cause(error)}"
    ended = stop(how, has_last_audit=not is_dying)
    if not ended:
        return
    try:
        if not is_dying:
            ended.deliver_verdicts()
    except HardeningError:
        if not error:
            raise
    finally:
        refusal = ended.machine.verdicts.unmended
        if refusal and refusal.finding:
            speaker = users.speakers[refusal.finding.topic]
            exit_status.reason = errors.message(speaker.name, refusal.finding.problem, refusal.finding.fix)


# Groups


def on_destroy(invocation: Invocation) -> Iterator[None]:
    current = session.current
    error = exits.error_behind(sys.exc_info()[1])
    is_default = invocation["group"] is None or invocation["group"] is groups.default()
    if current and is_default:  # before the call, since torch may block behind one that never completes
        current.streams.catch_up()
        events.ENDING.emit(error, False)
    yield
    if current and is_default:
        _end("has called destroy_process_group", error, is_uncaught=False)
    elif is_default:
        startup.history.drop()
    elif current:
        with current.lock:
            current.routes.drop()
        current.deliver_verdicts()


def before_destroy(invocation: Invocation) -> None:
    current = session.current
    group = groups.look_up(groups.resolve(invocation["group"]))
    if not current or not group:
        return
    machine = current.machine
    if not group.is_default:
        current.runner.attempt(machine.group_is_ending(current.routes.with_messages(group), with_facts=False))
    elif current.streams.devices:
        current.runner.attempt(machine.group_is_ending(list(machine.calls.channels.values()), with_facts=True))
    # After a mismatch a call may never complete, and torch would hold the GPUs until the timeout.
    if not current.streams.devices or not machine.verdicts.has_an_open_mismatch():
        return
    if sys.exc_info()[1] is None:
        current.deliver_verdicts()
    if group.is_default and hasattr(c10d, ABORT.path):
        invocation.function = _abort_all


def _abort_all(*args: Any, **kwargs: Any) -> None:
    abort = getattr(c10d, ABORT.path)
    getattr(abort, "__wrapped__", abort)()


# The process


def _end_with_the_process(passing: BaseException | None) -> None:
    error = exits.error_behind(passing)
    exits.last.has_failed |= exits.is_a_failure(passing)
    how = f"has exited with {type(error).__name__}" if error else "has exited"
    device.stop(is_ending=True)
    events.ENDING.emit(error, True)
    contained(users.active(), _end, how, error, True)


def on_child(invocation: Invocation) -> None:
    """Processes that multiprocessing starts end without running the interpreter's exit hooks.

    This runs in the child, and guards the process object's own `run`, which a subclass may have replaced.
    """
    process = invocation["self"]
    if "run" not in vars(process):
        handle = guards.handler([(users.patches, partial(_on_run, process))], {})
        process.run = partial(handle, process.run, None, (), {})


def _on_run(process: Any, invocation: Invocation) -> Iterator[None]:
    del process.run  # the job may look at the object, or pickle it
    yield
    if session.current:
        _end_with_the_process(invocation.error)
    has_succeeded = invocation.error is None or getattr(invocation.error, "code", 1) in (None, 0)
    if exit_status.reason and has_succeeded:
        raise HardeningError(exit_status.reason)


def on_spawned(invocation: Invocation) -> None:
    """Wraps the function to see its error, which torch.multiprocessing.spawn catches before the process ends."""
    function = invocation["fn"]

    def run(*args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            _end_with_the_process(error)
            raise

    invocation["fn"] = run


@atexit.register
def _at_exit() -> None:
    error = callsite.uncaught_error() or exits.last.error
    try:
        _end_with_the_process(error)
    except (HardeningError, HardeningWarning) as verdict:  # a warning is raised under `-W error`
        exit_status.reason = str(verdict)
    finally:
        operators.uninstall()  # Gloo's threads must not come back into an interpreter that is ending
    exit_status.enforce(is_known=error is not None)
