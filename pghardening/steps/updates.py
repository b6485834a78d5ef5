"""Counts how often a model's weights have changed, and notices steps on gradients that were never reduced."""

from __future__ import annotations


class Updates:
    def __init__(self) -> None:
        self.are_local = False  # the weights have changed after passes under no_sync alone, as in local SGD
        self._count = 0
        self._has_missed_one = False  # perhaps
        self._digests: list[int] = []
        self._has_synced = True  # a pass outside no_sync has run since the weights last changed

    @property
    def count(self) -> int | None:
        return None if self._has_missed_one else self._count

    def note(self, digests: list[int], is_synced: bool, unread_steps: int | None) -> bool:
        """Takes the next reading, and returns whether the weights have changed since the last."""
        before = self._digests
        self._digests = digests
        has_changed = bool(before and digests) and digests != before
        if not digests:
            self._has_missed_one = True
            self._has_synced = True
        elif unread_steps is not None:
            self._count += unread_steps
            self._has_synced = False
        elif has_changed:
            self.are_local |= not self._has_synced
            self._count += 1
            self._has_synced = False
        if is_synced:
            self._has_synced = True
        elif not before:
            self._has_synced = False
        return has_changed
