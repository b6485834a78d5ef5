"""What one rank finds out, and tells the others."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...core.finding import Finding
from .calls import CallRecord
from .encoding import record

# The topics of the protocol's own findings
MISMATCH = "mismatch"
HANG = "hang"
FAILURE = "failure"


@record
@dataclass
class Failure:
    finding: Finding
    is_uncaught: bool  # if not, the error is being handled and the job may yet survive it
    positions: dict[str, int] = field(default_factory=dict)  # of the failed rank, by channel
    rank: int = -1
    fingerprint: str = ""  # equal for the same bug on several ranks
    is_final: bool = False  # its rank has added what it could find out from its peers


@dataclass
class Outcome:
    """The result of an inquiry: see protocol/mail.py."""

    topic: str = ""
    leader: int = -1
    heard_at: float = 0.0  # by the receiver's clock
    finding: Finding | None = None


@record
@dataclass
class Verdict(Outcome):
    """The outcome of an inquiry into the calls at one position. Without a finding, the ranks that answered agree."""

    channel: str = ""
    position: int = -1
    ranks: list[list[int]] = field(default_factory=list)  # that have answered
    is_error: bool = False
    is_certain: bool = False  # the calls can't work together, whatever the mode makes of that
    is_held_back: bool = False  # at least one rank held the call back before its launch
    is_misaligned: bool = False  # the ranks' positions don't stand for the same calls
    ends_audit: bool = False
    launched: list[CallRecord] = field(default_factory=list)  # one record for each distinct call launched there


@record
@dataclass
class FactVerdict(Verdict):
    """The outcome of an inquiry into a fact. Without a finding, `ends_audit` says that the values differ on purpose."""

    fact: str = ""


@record
@dataclass
class HangReport(Outcome):
    """The outcome of an inquiry into a hang.

    The finding's `problem` holds the cause and the details. A rank puts its own words for the waiting call before it.
    """

    covered: list[list[Any]] = field(default_factory=list)  # the calls explained, as [channel, position]
    failure: str = ""
    is_expected: bool = False  # the job expects this wait, so the ranks look again later
    is_proven: bool = False  # a deadlock or a death, from which the job can't recover
    is_any_saving: bool = False
