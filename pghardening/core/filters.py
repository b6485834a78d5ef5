"""Says what Python's warning filters will do with a warning of ours."""

from __future__ import annotations

import re
import warnings
from enum import Enum, auto

from .errors import HardeningWarning


class Treatment(Enum):
    SHOWN = auto()
    IGNORED_BY_NAME = auto()
    IGNORED_WITH_ALL = auto()  # by a filter that does not name pghardening


def treatment(said: str, module: str, line: int) -> Treatment:
    for action, words, category, modules, number in warnings.filters:
        if number not in (0, line) or not issubclass(HardeningWarning, category):
            continue
        if modules is not None and not re.match(modules, module):
            continue
        if words is not None and not words.match(said):
            continue
        if action != "ignore":
            return Treatment.SHOWN
        names_our_words = words is not None and not words.match("any other warning")
        if category is HardeningWarning or names_our_words:
            return Treatment.IGNORED_BY_NAME
        return Treatment.IGNORED_WITH_ALL
    return Treatment.SHOWN
