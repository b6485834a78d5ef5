"""`pghardening run -- COMMAND`."""

from __future__ import annotations

import os
import signal
import sys

_AUTOLOAD = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "autoload")


def execute(command: list[str]) -> int:
    """Replaces this process with the command, so that the command gets the signals and sets the exit status."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        print(
            "pghardening run: the command is missing, as in: pghardening run -- torchrun train.py",
            file=sys.stderr,
        )
        return 2
    path = os.pathsep.join(filter(None, [_AUTOLOAD, os.environ.get("PYTHONPATH")]))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": path})
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        print(
            f"pghardening run: {command[0]}: {'command not found' if missing else error.strerror}",
            file=sys.stderr,
        )
        return 127 if missing else 126
