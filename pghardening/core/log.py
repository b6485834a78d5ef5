"""The logger `pghardening`. Each finding's record has the fields of its report file."""

from __future__ import annotations

import logging
import os
import sys
import time
from contextlib import suppress
from typing import Any, Iterator

from . import host

logger = logging.getLogger("pghardening")


def _handlers() -> Iterator[logging.Handler]:
    current: logging.Logger | None = logger
    while current:
        yield from current.handlers
        current = current.parent if current.propagate else None


def _is_muted(level: int) -> bool:
    return level < logger.getEffectiveLevel() or level <= logger.manager.disable


def destinations() -> list[str]:
    """Identifies the files, pipes and terminals to which `write` sends a message."""
    if _is_muted(logging.WARNING):
        return []
    handlers = list(_handlers())
    if not handlers:
        return standard_error()
    streams = [getattr(each, "stream", None) for each in handlers if each.level <= logging.WARNING]
    return [name for each in streams for name in _identified(each)]


def standard_error() -> list[str]:
    return _identified(sys.stderr)


def _identified(stream: Any) -> list[str]:
    with suppress(AttributeError, OSError, ValueError):  # it is no file, or closed
        status = os.fstat(stream.fileno())
        return [f"{host.pid_space()}:{status.st_dev}:{status.st_ino}"]
    return []


def _record(level: int, said: str, fields: dict[str, Any], error: Any = None) -> logging.LogRecord | None:
    """Builds a log record, or returns None if the job has turned that level off or filters the record out.

    It ignores `logger.disabled`, because `dictConfig` sets that by default on every logger that it doesn't name.
    """
    if _is_muted(level):
        return None
    details = (type(error), error, error.__traceback__) if error else None
    record = logger.makeRecord(logger.name, level, "", 0, "%s", (said,), details)
    for name, value in fields.items():
        vars(record).setdefault(name, value)  # the job's own record factory may have set the field
    return record if logger.filter(record) else None


def write(said: str, fields: dict[str, Any] | None = None, level: int = logging.WARNING, error: Any = None) -> None:
    """Logs a message, with the time in front unless the job's own log format shows the time."""
    shows_time = any("asctime" in str(getattr(each.formatter, "_fmt", "")) for each in _handlers())
    stamp = "" if shows_time else time.strftime("%Y-%m-%d %H:%M:%S ")
    record = _record(level, stamp + said, {**(fields or {}), "is_shown_elsewhere": False}, error)
    if record:
        logger.callHandlers(record)


def notify(said: str, fields: dict[str, Any], level: int) -> None:
    """Passes an error or a warning to the handlers on our own logger only, since Python prints it anyway."""
    record = _record(level, said, {**fields, "is_shown_elsewhere": True}) if logger.handlers else None
    for handler in logger.handlers:
        if record and level >= handler.level:
            handler.handle(record)
