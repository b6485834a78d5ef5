"""After an error about a missing or an existing path, asks the peers what they see there."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from functools import partial

from ...core import background, bytecode, callsite, reports, text
from ...core.limits import LIMITS
from ...peers import job
from ._clues import Clues

TOPIC = "path"
_ASKED = 8
_REMOVALS = {"rmtree", "remove", "unlink", "rmdir"}
_BY_ONE_RANK = "let one rank do that, between two barriers."


def clues(error: BaseException) -> Clues | None:
    if not isinstance(error, OSError) or not isinstance(error.filename, (str, os.PathLike)):
        return None
    if error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
        return None
    found: Clues | None = background.within(LIMITS.disk + LIMITS.telling, partial(_look, error))
    return found


def _look(error: OSError) -> Clues | None:
    path = os.fsdecode(error.filename)
    target = os.fsdecode(error.filename2) if error.filename2 else ""
    if "_execute_child" in _last_names(error) and os.sep not in path:  # a program, which is looked up in PATH
        return None
    if error.errno == errno.ENOTEMPTY and not target:
        return None
    if error.errno != errno.ENOENT:
        return _of_an_existing_path(target or path)
    if target and os.path.lexists(path):  # so the target's folder is what it lacks
        return _of_a_missing_path(os.path.dirname(target), error)
    if target and os.path.lexists(target):
        line = f"  {text.names([path])} is gone and {text.names([target])} exists, as if it had been renamed already"
        return Clues([line], f"if every rank renames it, {_BY_ONE_RANK}")
    return _of_a_missing_path(path, error)


def _of_a_missing_path(path: str, error: OSError) -> Clues | None:
    name = text.names([path])
    answers = job.ask_some_peers(TOPIC, path, far=_ASKED)
    if os.path.islink(path) and not os.path.exists(path):
        return Clues([f"  {name} is a link whose target this rank lacks"], "mend the link, or mount what it points to.")
    if os.path.exists(path):
        return Clues([f"  {name} exists by now"], "if another rank makes it, put a barrier between that and this use.")
    seeing = [rank for rank, exists in answers.items() if exists]
    if seeing:
        fix = "use a folder that is shared by all hosts, or let each rank read only what is on its own disk."
        return Clues([f"  {name} exists for {text.ranks(seeing)}, and not for this rank"], fix)
    if not answers:
        return None
    fix = f"if every rank removes it, {_BY_ONE_RANK}" if _REMOVALS & _last_names(error) else ""
    return Clues([f"  {name} is missing for {text.ranks(answers)} too"], fix)


def _last_names(error: OSError) -> set[str]:
    """Returns the functions that the error has come through, and the methods on the line that has raised it."""
    places = callsite.places_of(error)
    names = {code.co_name for code, _ in places}
    return names | bytecode.methods_on(*places[0]) if places else names


def _of_an_existing_path(path: str) -> Clues | None:
    name = text.names([path])
    with suppress(OSError):
        if os.lstat(path).st_ctime < reports.started - LIMITS.clock_skew:
            return Clues([f"  {name} has not changed since before init_process_group"])
        seeing = [rank for rank, exists in job.ask_some_peers(TOPIC, path, far=_ASKED).items() if exists]
        if seeing:
            line = f"  {name} was made or changed during this run, and exists for {text.ranks(seeing)} too"
            return Clues([line], f"if every rank makes it, pass exist_ok=True, or {_BY_ONE_RANK}")
    return None
