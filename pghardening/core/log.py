"""The logger `pghardening`. Each finding's record has the fields of its report file."""

from __future__ import annotations

import logging
import time
from typing import Any, Iterator

logger = logging.getLogger("pghardening")


def _formatters(start: logging.Logger | None) -> Iterator[logging.Formatter]:
    while start:
        yield from (each.formatter for each in start.handlers if each.formatter)
        start = start.parent if start.propagate else None


def _record(level: int, said: str, fields: dict[str, Any], error: Any = None) -> logging.LogRecord | None:
    """Builds a log record, or returns None if the job has turned that level off or filters the record out.

    It ignores `logger.disabled`, because `dictConfig` sets that by default on every logger that it doesn't name.
    """
    if level < logger.getEffectiveLevel() or level <= logger.manager.disable:
        return None
    details = (type(error), error, error.__traceback__) if error else None
    record = logger.makeRecord(logger.name, level, "", 0, "%s", (said,), details)
    for name, value in fields.items():
        vars(record).setdefault(name, value)  # the job's own record factory may have set the field
    return record if logger.filter(record) else None


def write(said: str, fields: dict[str, Any] | None = None, level: int = logging.WARNING, error: Any = None) -> None:
    """Logs a message, with the time in front unless the job's own log format shows the time."""
    shows_time = any("asctime" in str(getattr(each, "_fmt", "")) for each in _formatters(logger))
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
