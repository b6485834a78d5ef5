"""The questions that ranks ask each other, and their envelope."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...core.finding import Finding
from .encoding import record
from .status import Process


@record
@dataclass
class Letter:
    """The envelope of a question, an outcome or a reply. A reply has no `reply_to`."""

    number: int
    body: Any
    reply_to: str = ""


@record
@dataclass
class Lead:
    """Says which rank leads an inquiry."""

    rank: int
    number: int


@record
@dataclass
class AskRecord:
    channel: str
    position: int


@record
@dataclass
class AskTrail:
    channel: str
    position: int


@record
@dataclass
class AskExcerpt:
    channel: str
    start: int
    most: int


@record
@dataclass
class AskDigests:
    fact: str


@record
@dataclass
class AskPosting:
    fact: str
    number: int


@record
@dataclass
class AskToPublish:
    pass


@record
@dataclass
class AskSnapshot:
    pass


@record
@dataclass
class AskFates:
    processes: dict[str, Process]  # by rank


@record
@dataclass
class AskProcess:
    """Asks for something that a patch looks up in the rank's process: see `events.QUESTIONED`."""

    topic: str
    subject: Any = None


@record
@dataclass
class Echo:
    """A finding about the whole job, for rank 0 to log too."""

    finding: Finding
    logs: list[str]  # that have it already


@record
@dataclass
class Roll:
    """The state of the roll call at start-up. Its caller raises `beat` in each round, to show that it is alive."""

    name: str
    beat: int = 0
    absentees: Finding | None = None
    is_certain: bool = False  # the ranks contradict each other, and are not just late
