"""The file that holds one rank's last state. Only one thread uses it, and nothing waits for that thread."""

from __future__ import annotations

import os
from contextlib import suppress

from ...core import reports, sigterm_mark
from ...core.limits import LIMITS
from ...peers.records import last_states
from ...peers.records.last_states import LastState


class StateFile:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.path = ""
        self._descriptor: int | None = None
        self._writes = 0

    def write(self, state: LastState) -> None:
        """It never syncs: the kernel keeps what a dead process has written."""
        if not self.path and not self._may_make_the_folder(state):
            return
        path = os.path.join(self._folder, f"{state.run}-rank{state.rank}{last_states.SUFFIX}")
        try:
            if path != self.path:  # the rank may find that it had joined a dead attempt's run
                self.remove()
                self._create(path)
            if self._descriptor is not None:
                os.pwrite(self._descriptor, last_states.pack(state), self._writes % 2 * last_states.SLOT_BYTES)
                self._writes += 1
        except OSError as error:
            reports.complain(error)

    def _may_make_the_folder(self, state: LastState) -> bool:
        """The folder may lie in one that the job makes while it starts, and that must not exist before."""
        has_started = state.snapshot.status.counts.steps or state.time - state.started > LIMITS.set_up
        return bool(has_started) or os.path.exists(os.path.dirname(self._folder))

    def _create(self, path: str) -> None:
        os.makedirs(self._folder, exist_ok=True)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self.path = path
        os.pwrite(self._descriptor, b" " * last_states.FILE_BYTES, 0)
        os.lseek(self._descriptor, last_states.MARK_OFFSET, os.SEEK_SET)
        sigterm_mark.direct_to(self._descriptor)

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            sigterm_mark.silence()
            with suppress(OSError):
                os.close(descriptor)

    def remove(self) -> None:
        self.close()
        with suppress(OSError):
            os.remove(self.path)
        self.path = ""
