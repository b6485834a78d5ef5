"""What pghardening has found, with the facts that a report file gives beside the text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Finding:
    problem: str
    fix: str
    kind: str = ""  # as in a report file; by default "error" or "warning"
    topic: str = ""  # which says what patch is to speak
    identity: Any = None  # the same on all ranks that find the same thing; by default the user's line
    ranks: list[list[int]] | None = None  # packed by text.runs; by default this rank
    suspects: list[int] = field(default_factory=list)
    hosts: dict[str, str] = field(default_factory=dict)  # by rank
    run: str = ""  # by default this process's
    gpus: dict[str, str] = field(default_factory=dict)  # by rank, where the device is the suspect
    is_pointer: bool = False  # to another rank's whole message, in the same log. It gets no report file.
    may_be_handled: bool = False  # by a correct job, so that it is only ever the text of upstream's error
    is_correction: bool = False  # of the report file that has its identity


BETWEEN_RANKS = Finding("", "")  # for such a warning that has no further facts
