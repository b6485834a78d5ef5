"""Predicts a channel's next call from its earlier ones. Ranks with the same history predict the same."""

from __future__ import annotations

_LONG_CONTEXT = 2**96 - 1  # a mask for the last 96 calls, since each call shifts the history by one bit
_MOST_CONTEXTS = 8192
_REPEATS_NEEDED = 2, 4  # the repeats that a prediction needs, given the last 96 calls and given the last two


class Predictor:
    def __init__(self) -> None:
        self.expected: int | None = None
        self._contexts: tuple[int, tuple[int, int]] = 0, (0, 0)
        self._followers: dict[object, tuple[int, int]] = {}  # by context: the call that came next, and how often

    def learn(self, call: int) -> None:
        followers = self._followers
        if len(followers) > _MOST_CONTEXTS:
            followers.clear()
        for context in self._contexts:
            follower, repeats = followers.get(context, (None, 0))
            followers[context] = call, repeats + 1 if follower == call else 1
        history, (_, last) = self._contexts
        self._contexts = (2 * history + call) & _LONG_CONTEXT, (last, call)
        self.expected = None
        for upcoming, needed in zip(self._contexts, _REPEATS_NEEDED):
            if upcoming in followers:
                follower, repeats = followers[upcoming]
                self.expected = follower if repeats >= needed else None
                break
