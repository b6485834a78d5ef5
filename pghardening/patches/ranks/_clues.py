"""What more can be said of a rank's error than its traceback does."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from ...core.finding import Finding


class Clues(NamedTuple):
    lines: Sequence[str] = ()
    fix: str = ""  # if it is better than the finding's

    def added_to(self, finding: Finding) -> Finding:
        return replace(finding, problem="\n".join([finding.problem, *self.lines]), fix=self.fix or finding.fix)
